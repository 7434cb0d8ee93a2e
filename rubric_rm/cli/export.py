"""`rubric-rm export`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rubric_rm.cli import ending, options
from rubric_rm.cli.console import notify, out, progress_display, result
from rubric_rm.cli.options import argument, option
from rubric_rm.core.errors import RubricRMError


def command(
    run: Annotated[Path, argument("RUN", "The folder that `train` or `demo` wrote.")],
    folder: Annotated[Path, options.out()],
    step: Annotated[
        int | None,
        option("N", "Export the model of this step, from a run with --ckpt.save_hf.", default="the final model"),
    ] = None,
    base_model: Annotated[
        str | None, option("MODEL", "The model to merge a LoRA adapter into.", default="the run's own")
    ] = None,
    push_to_hub: Annotated[str | None, options.push_to_hub()] = None,
    public: options.Public = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a run's model as a folder to load, serve or publish.

    The folder holds the weights, with any LoRA adapter merged in, the judge's format and a model card.

    Example: rubric-rm export runs/judge --out judges/mine --push-to-hub me/judge
    """
    from rubric_rm.runs.export.exporting import export, push_export

    options.check_push(push_to_hub, public)
    with result(as_json) as fields:
        with progress_display() as progress:
            done = export(run, folder, step=step, base_model=base_model, overwrite=overwrite, progress=progress)
        fields.update(asdict(done))
        what = f"{done.source} (step {done.step}{', adapter merged' if done.merged_adapter else ''})"
        out.print(f"{done.out} already holds {what}." if done.unchanged else f"Exported {what}.")
        for warning in done.warnings:
            notify(warning)
        if push_to_hub:
            try:
                fields["url"] = push_export(done.out, push_to_hub, private=not public, overwrite=overwrite)
            except RubricRMError as error:
                raise RubricRMError(f"{error}\nRunning the command again only pushes.") from None
            out.print(f"Pushed to {fields['url']} ({'public' if public else 'private'}).")
        server = ("rubric-rm", "serve", "--judge") if done.format else ("vllm", "serve")
        ending.finish(as_json, {"Model": done.out}, ending.shell(*server, done.out))
