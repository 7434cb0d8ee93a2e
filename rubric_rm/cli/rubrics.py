"""`rubric-rm rubrics`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, cast

from rubric_rm.cli import console, ending, judging, options
from rubric_rm.cli.options import argument, option
from rubric_rm.core.errors import RubricRMError

if TYPE_CHECKING:
    from rubric_rm.rubric_writing.writer import Basis


@judging.tuned()
def command(
    tuning: judging.Tuning,
    data: Annotated[str, argument("DATA", "Prompts, with any other columns, in a file, a folder or a hub id.")],
    judge: judging.JudgeName,
    folder: options.ResumedOut,
    basis: Annotated[
        str,
        option(
            "BASIS",
            "What the judge writes from: the `prompt` alone, also the row's `reference` answer, or also the `ranking` "
            "of its responses.",
            "--from",
        ),
    ] = "prompt",
    min_agreement: Annotated[
        float,
        option(
            "SHARE", "With --from ranking, keep a rubric only if it leads the judge to this share of the row's labels."
        ),
    ] = 0.5,
    reask: judging.Reask = 0,
    split: options.Split = None,
    column: options.Column = None,
    labels: options.Labels = None,
    limit: options.Limit = None,
    judge_model: judging.JudgeModel = None,
    format: Annotated[
        str | None, options.format("the judge's own, else shared-rubric", "Here it must be a shared-rubric format.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a rubric for each prompt.

    The rows are written again with a `rubric` column, and `grade`, `label`, `prepare` and `train` read that folder.

    Example: rubric-rm rubrics prompts.jsonl --judge http://localhost:8000/v1 --out rubrics/mine --from reference
    """
    from rubric_rm.rubric_writing.running import LEFT_OUT_FILE, RUBRICS_FILE, write_rubrics

    with console.result(as_json) as fields:
        with console.progress_display() as progress, tuning.open(judge, model=judge_model, format=format) as loaded:
            if format and not loaded.shares_rubric:
                raise RubricRMError(f"The format {format} writes no rubric by itself. Use --format shared-rubric.")
            summary = write_rubrics(
                data,
                loaded,
                folder,
                basis=cast("Basis", basis),
                min_agreement=min_agreement,
                reask=reask,
                split=split,
                columns=options.column_roles(column),
                labels=labels,
                limit=limit,
                seed=tuning.seed,
                progress=progress,
            )
        fields.update(summary.to_json(), out=str(folder))
        console.show_notes(summary.notes, as_json)
        if as_json:
            return
        outputs = {"Rows with rubrics": folder / RUBRICS_FILE}
        rows = [("Rubrics", f"{summary.written:,} for {summary.rows:,} rows")]
        if summary.criteria:
            rows.append(("Criteria", f"{summary.criteria:.1f} in a rubric, on average"))
        causes = summary.failures | summary.skipped | {"not_recovered": summary.not_recovered}
        if left_out := ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count):
            rows.append(("Left out", left_out))
            outputs["Rows left out"] = folder / LEFT_OUT_FILE
        if summary.saw_label:
            rows.append(("Saw the label", f"{summary.saw_label:,}. Train on these, and never score a judge with them"))
        console.show_table([*rows, console.calls_made(summary.calls, summary.reused)])
        step = f"give {ending.shell(folder)} to `rubric-rm grade`, `label`, `prepare` or `train`."
        ending.finish(as_json, outputs, step if summary.written else "read why the rows were left out.")
