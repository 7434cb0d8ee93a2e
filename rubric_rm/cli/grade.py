"""`rubric-rm grade`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, cast

from rubric_rm.cli import console, ending, judging, options
from rubric_rm.cli.options import argument, option

if TYPE_CHECKING:
    from rubric_rm.core.rubric import Pitfalls
    from rubric_rm.grading import GradeSummary
    from rubric_rm.judging.grader import Mode

_TAGS_SHOWN, _MISSED_SHOWN = 12, 3


@judging.tuned()
def command(
    tuning: judging.Tuning,
    data: Annotated[
        str, argument("DATA", "Rows with a prompt, a response and a rubric, in a file, a folder or a hub id.")
    ],
    judge: judging.JudgeName,
    folder: options.ResumedOut,
    rubric: options.Rubric = None,
    pitfalls: options.Pitfalls = "faults",
    mode: Annotated[
        str, judging.mode("`criteria` asks for a verdict on each criterion, and `rating` for one number from 1 to 10.")
    ] = "criteria",
    per_call: Annotated[int, option("N", "How many criteria one call asks about.")] = 1,
    reask: judging.Reask = 0,
    split: options.Split = None,
    column: options.Column = None,
    limit: Annotated[int | None, options.limit("It counts responses.")] = None,
    judge_model: judging.JudgeModel = None,
    as_json: options.Json = False,
) -> None:
    """Grade each response against a rubric of weighted criteria.

    It writes the grades, a summary and a page. Where the data has human labels for the criteria, it also says how well
    the judge agrees with them.

    Example: rubric-rm grade answers.jsonl --judge http://localhost:8000/v1 --out grades/mine
    """
    from rubric_rm.grading import grade
    from rubric_rm.grading.report import REPORT_FILE
    from rubric_rm.grading.running import GRADES_FILE
    from rubric_rm.judging.grader import Grader, check_mode

    check_mode(mode, per_call)
    with console.result(as_json) as fields:
        with console.progress_display() as progress, tuning.open(judge, model=judge_model) as loaded:
            summary = grade(
                data,
                Grader(loaded.client, loaded.sampling, mode=cast("Mode", mode), per_call=per_call, retries=reask),
                folder,
                rubric=rubric,
                pitfalls=cast("Pitfalls", pitfalls),
                split=split,
                columns=options.column_roles(column),
                limit=limit,
                seed=tuning.seed,
                progress=progress,
            )
        fields.update(summary.to_json(), grades=str(folder / GRADES_FILE), report=str(folder / REPORT_FILE))
        console.show_notes([*summary.findings, *summary.notes], as_json)
        if not as_json:
            console.show_table(_figures(summary))
        outputs = {"Grades": folder / GRADES_FILE, "Report": folder / REPORT_FILE}
        ending.finish(as_json, outputs, "open the report to read each response beside its criteria.")


def _figures(summary: GradeSummary) -> list[tuple[str, str]]:
    score = console.with_interval(summary.score or 0, summary.interval) if summary.interval else "none"
    rows = [("Score", f"{score}, over {summary.scored:,} of {summary.responses:,} responses")]
    commonest = sorted(summary.tags, key=lambda name: -summary.tags[name]["count"])[:_TAGS_SHOWN]
    for name, tag in summary.tags.items():
        if name in commonest:
            rows.append((f"  {name}", f"{console.with_interval(tag['score'], tag['interval'])}, over {tag['count']:,}"))
    if more := len(summary.tags) - len(commonest):
        rows.append((f"  and {more} more tags", ""))
    if agreement := summary.agreement:
        people = (
            ""
            if agreement.human_balanced_f1 is None
            else f". People among themselves: {agreement.human_balanced_f1:.2f}"
        )
        figure = console.with_interval(agreement.balanced_f1, agreement.interval)
        rows.append(("Balanced F1", f"{figure}, against {agreement.labels:,} human labels{people}"))
    for place, missed in enumerate(summary.most_missed[:_MISSED_SHOWN]):
        text = f"{'(a fault) ' * missed['fault']}{' '.join(missed['criterion'].split()):.80}"
        rows.append(("" if place else "Most missed", f"{missed['missed']:,} of {missed['graded']:,}: {text}"))
    return [
        *rows,
        ("Failures", f"{sum(summary.failures.values()):,}"),
        console.calls_made(summary.calls, summary.reused),
    ]
