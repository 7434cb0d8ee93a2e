"""`rubric-rm doctor`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from itertools import groupby
from operator import attrgetter
from typing import Annotated

import typer

from rubric_rm.cli import ending, options
from rubric_rm.cli.console import notify, out, result
from rubric_rm.cli.options import option, switch


def command(
    install: Annotated[bool, switch("--install", "First install what training needs, with pip.")] = False,
    device: options.Device = "auto",
    flash_attn_wheel: Annotated[
        str | None,
        option(
            "WHEEL",
            "Install flash-attn from this path or URL, and do not compile it.",
            envvar="RUBRIC_RM_FLASH_ATTN_WHEEL",
        ),
    ] = None,
    patches: Annotated[
        bool, switch("--patches", "List what is patched in OpenRLHF and why, and check nothing.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check that this machine can train, and install what is missing.

    It checks the packages, CUDA and Ray, and prints a remedy for each fault. It exits with 1 if training would fail.

    Example: rubric-rm doctor --install
    """
    from rubric_rm.training import installation
    from rubric_rm.training.installation import check_health
    from rubric_rm.training.machine import choose_device, count_gpus

    if patches:
        return _show_patches(as_json)
    with result(as_json) as fields:
        chosen = choose_device(device)
        if install:
            installation.install(chosen, flash_attn_wheel, notify)
        packages = installation.survey(chosen)
        cures = [shlex.join(cure) for cure in installation.cures(chosen)]
        checks = check_health(chosen)
        is_ready = not cures and all(check.status != "failed" for check in checks)
        fields.update(ok=is_ready, device=chosen, gpus=count_gpus(), cures=cures)
        fields.update(packages=list(map(asdict, packages)), checks=list(map(asdict, checks)))
        if not as_json:
            out.print(f"GPUs: {count_gpus()}. Checking for training on a {chosen.upper()}.")
            for package in packages:
                verdict = "ok" if package.ok else f"needs {package.name}{package.wanted}"
                out.print(f"  {package.name:<17}{package.installed or 'missing':<14}{verdict}")
            for check in checks:
                lines = (f"  {check.name:<17}{check.status}: {check.found}", check.cure)
                out.print("\n    ".join(filter(None, lines)))
            if cures:
                out.print("\n  ".join(["To mend the packages, run `rubric-rm doctor --install`, which does:", *cures]))
            out.print("Ready to train." if is_ready else "Not ready to train.")
    step = ending.shell("rubric-rm", "demo", "--out", "runs/demo")
    ending.finish(as_json, {}, step if is_ready else "apply the remedies above, and run this again.")
    if not is_ready:
        raise typer.Exit(1)


def _show_patches(as_json: bool) -> None:
    from rubric_rm.training.patches.table import patches

    with result(as_json) as fields:
        fields["patches"] = list(map(asdict, patches()))
        for (applies, retired_by), group in groupby(() if as_json else patches(), attrgetter("applies", "retired_by")):
            out.print(f"\nPatched {applies}. Needed until: {retired_by}", style="bold")
            for patch in group:
                out.print(f"  {patch.target}\n    {patch.reason}")
