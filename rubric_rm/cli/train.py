"""`rubric-rm train`, `recipes` and `doctor`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from itertools import groupby
from operator import attrgetter
from typing import Annotated

from rubric_rm.cli import ending
from rubric_rm.cli.commands import Run, command
from rubric_rm.cli.console import notify, out, show_table
from rubric_rm.core import options
from rubric_rm.core.options import Option, switch


@command("rubric_rm.training:train", passes_on=True)
def train(run: Run) -> None:
    """Train a judge or a policy on OpenRLHF, after checking the recipe against the data.

    Any other flag overrides the recipe and goes to OpenRLHF's trainer, in the dotted or the older flat spelling.
    `--FLAG false` turns off a flag that the recipe sets. A policy's recipe also needs `--judge JUDGE`, and takes reward
    settings as `--judge.KEY VALUE`. With `--eval.dataset FILE --audit.judge JUDGE`, a second judge watches it.

    Example: rubric-rm train grpo_one_gpu --data datasets/mine --out runs/judge --actor.adam.lr 5e-7

    Example: rubric-rm train policy_grpo --judge judges/mine --data prompts.jsonl --out runs/policy
    """
    trained = run(flags=run.extra)
    run.fields.update(asdict(trained))
    if not (trained.dry_run or trained.pilot):
        run.finish({"Model": trained.checkpoint}, ending.shell("rubric-rm", "report", run["out"]))
        return
    for line in trained.lines():
        out.print(line)
    rehearsal = " and ".join(["--dry-run"] * trained.dry_run + ["--pilot"] * bool(trained.pilot))
    step = f"run the same command without {rehearsal}."
    if trained.pilot and trained.pilot.advice != "go_ahead":
        step = "follow that advice, and run the pilot again."
    run.finish({}, step)


@command()
def recipes(run: Run) -> None:
    """List the recipes that `train` knows by name.

    Example: rubric-rm recipes
    """
    from rubric_rm.training.plan.recipe import load_recipe, shipped_recipes

    run.fields["recipes"] = {name: load_recipe(name).description for name in shipped_recipes()}
    show_table([("Recipe", "What it does"), *run.fields["recipes"].items()])
    run.finish({}, "give one to `rubric-rm train`, with --dry-run to see its plan.")


@command()
def doctor(
    run: Run,
    install: Annotated[bool, switch("First install what training needs, with pip.")] = False,
    device: options.Device = "auto",
    flash_attn_wheel: Annotated[
        str | None,
        Option(
            "WHEEL",
            "Install flash-attn from this path or URL, and do not compile it.",
            envvar="RUBRIC_RM_FLASH_ATTN_WHEEL",
        ),
    ] = None,
    patches: Annotated[bool, switch("List what is patched in OpenRLHF and why, and check nothing.")] = False,
) -> int:
    """Check that this machine can train, and install what is missing.

    It checks the packages, CUDA and Ray, and prints a remedy for each fault. It exits with 1 if training would fail.

    Example: rubric-rm doctor --install
    """
    from rubric_rm.training import installation
    from rubric_rm.training.machine import choose_device, count_gpus

    if patches:
        _show_patches(run)
        return 0
    chosen = choose_device(device)
    if install:
        installation.install(chosen, flash_attn_wheel, notify)
    packages, checks = installation.survey(chosen), installation.check_health(chosen)
    remedies = list(map(shlex.join, installation.remedies(chosen)))
    is_ready = not remedies and all(check.status != "failed" for check in checks)
    run.fields.update(ok=is_ready, device=chosen, gpus=count_gpus(), remedies=remedies)
    run.fields.update(packages=list(map(asdict, packages)), checks=list(map(asdict, checks)))
    out.print(f"GPUs: {count_gpus()}. Checking for training on a {chosen.upper()}.")
    for package in packages:
        verdict = "ok" if package.ok else f"needs {package.name}{package.wanted}"
        out.print(f"  {package.name:<17}{package.installed or 'missing':<14}{verdict}")
    for check in checks:
        out.print("\n    ".join(filter(None, (f"  {check.name:<17}{check.status}: {check.found}", check.remedy))))
    if remedies:
        out.print("\n  ".join(["To mend the packages, run `rubric-rm doctor --install`, which does:", *remedies]))
    out.print("Ready to train." if is_ready else "Not ready to train.")
    run.finish({}, "rubric-rm demo --out runs/demo" if is_ready else "apply the remedies above, and run this again.")
    return int(not is_ready)


def _show_patches(run: Run) -> None:
    from rubric_rm.training.patches.table import patches

    run.fields["patches"] = list(map(asdict, patches()))
    for (applies, retired_by), group in groupby(patches(), attrgetter("applies", "retired_by")):
        out.print(f"\nPatched {applies}. Needed until: {retired_by}", style="bold")
        for patch in group:
            out.print(f"  {patch.target}\n    {patch.reason}")
