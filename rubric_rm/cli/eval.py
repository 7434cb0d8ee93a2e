"""`rubric-rm eval`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rubric_rm.cli import ending, judging, options
from rubric_rm.cli.compare import show_findings, show_standings
from rubric_rm.cli.console import out, printable, progress_display, result, show_notes
from rubric_rm.cli.options import argument, option, switch
from rubric_rm.core.errors import RubricRMError

if TYPE_CHECKING:
    from rubric_rm.evaluation import Standings, Summary


@judging.tuned()
def command(
    tuning: judging.Tuning,
    data: Annotated[
        str, argument("DATA", "Labelled pairs in a file, a folder or a hub id, or the name of a benchmark on the Hub.")
    ],
    judge: Annotated[str | None, judging.judge("It is required, except with --rescore.")] = None,
    folder: Annotated[
        Path | None,
        options.out("After an interruption, the same command resumes there. It is required, except with --rescore."),
    ] = None,
    benchmark: Annotated[
        str | None,
        option(
            "NAME",
            "Score local files by the rule of `rewardbench`, `rewardbench2`, `rm-bench`, `rmb`, `judgebench`, `llmbar` "
            "or `rubricbench`.",
        ),
    ] = None,
    split: Annotated[str | None, options.split("the held-out one, or the benchmark's own")] = None,
    limit: options.Limit = None,
    column: options.Column = None,
    labels: options.Labels = None,
    mode: Annotated[
        str | None,
        judging.mode(
            "It applies only to RewardBench 2, where `ranking` shows four responses together and `rating` each alone.",
            "ranking",
        ),
    ] = None,
    both_orders: Annotated[
        bool,
        options.both_orders(
            "On a benchmark that is scored in one order, this measures flips and leaves the score alone."
        ),
    ] = False,
    rescore: Annotated[
        bool,
        switch(
            "--rescore", "Take DATA as an earlier evaluation's folder, and score its saved judgments without a judge."
        ),
    ] = False,
    rubric: options.Rubric = None,
    rubric_mode: Annotated[
        str | None,
        option(
            "MODE",
            "Which rubric the judge uses: the `given` one, its `own`, or `none`. `all` compares the three.",
            default="the given one, where there is one",
        ),
    ] = None,
    pitfalls: options.Pitfalls = "faults",
    allow_leaked_rubrics: Annotated[
        bool,
        switch(
            "--allow-leaked-rubrics",
            "Accept rubrics that were written with the label in view, which inflate the score.",
        ),
    ] = False,
    probabilities: Annotated[
        bool | None, judging.probabilities("They show the judge's calibration. This is on unless you give --cache.")
    ] = None,
    votes: judging.Votes = 1,
    all_votes: judging.AllVotes = False,
    keep_unparsable: judging.KeepUnparsable = False,
    judge_model: judging.JudgeModel = None,
    format: judging.FormatName = None,
    as_json: options.Json = False,
) -> None:
    """Score a judge on your own pairs or a benchmark, and say what is wrong with it.

    It saves every judgment, and writes a summary with 95% intervals and a page with the transcripts.

    Example: rubric-rm eval pairs.jsonl --judge http://localhost:8000/v1 --out evals/mine
    """
    given = judge, folder, benchmark, split, limit, column, labels, mode, format, rubric, rubric_mode, both_orders
    if rescore and (any(given) or votes != 1 or all_votes or probabilities is not None):
        raise RubricRMError(
            "--rescore uses the run's own settings. Give only its folder: rubric-rm eval RUN --rescore."
        )
    if not rescore and not (judge and folder):
        raise RubricRMError(
            f"{'--out' if judge else '--judge'} is missing. Use: rubric-rm eval DATA --judge J --out DIR."
        )
    with result(as_json) as fields:
        from rubric_rm import evaluation
        from rubric_rm.evaluation.standings import PAGE_FILE
        from rubric_rm.evaluation.store import is_first_release, saved_settings
        from rubric_rm.formats.registry import read_text_file
        from rubric_rm.readers.files.rubric_files import read_given_rubric

        if not (judge and folder):
            fields.update(present(evaluation.rescore(data), Path(data), as_json))
            return
        # The first release showed the file as it stands, whatever its kind.
        is_raw = rubric and is_first_release(saved_settings(folder.expanduser()))
        settings: dict[str, Any] = {
            "benchmark": benchmark,
            "split": split,
            "limit": limit,
            "votes": votes,
            "both_orders": both_orders,
            "mode": mode,
            "columns": options.column_roles(column),
            "labels": labels,
            "rubric": read_text_file(str(rubric), "rubric") if is_raw else read_given_rubric(rubric, pitfalls),
            "pitfalls": pitfalls,
            "allow_leaked_rubrics": allow_leaked_rubrics,
            "probabilities": probabilities,
            "all_votes": all_votes,
            "keep_unparsable": keep_unparsable,
            "seed": tuning.seed,
        }
        done: Summary | Standings
        with progress_display() as progress, tuning.open(judge, model=judge_model, format=format) as loaded:
            if rubric_mode == "all":
                done = evaluation.compare_rubric_modes(data, loaded, folder, progress=progress, **settings)
            else:
                done = evaluation.evaluate(data, loaded, folder, rubric_mode=rubric_mode, progress=progress, **settings)
        if isinstance(done, evaluation.Summary):
            fields.update(present(done, folder, as_json))
            return
        fields.update(done.to_json(), report=str(folder / PAGE_FILE))
        if not as_json:
            show_standings(done)
        step = "open the page. Each of the three runs has its own report in a folder beside it."
        ending.finish(as_json, {"Page": folder / PAGE_FILE}, step)


def present(summary: Summary, folder: Path, as_json: bool) -> dict[str, Any]:
    """Print an evaluation's result, and return its fields for --json."""
    report = folder / "report.html"
    if not as_json:
        show_findings(summary.findings)
        _show(summary)
    show_notes(summary.notes, as_json)
    ending.finish(as_json, {"Report": report}, "open the report, and read the judgments that were wrong.")
    return summary.to_json() | {"report": str(report)}


def _show(summary: Summary) -> None:
    from rubric_rm.evaluation.summary import side_figures

    sections = [
        (f"  {printable(name)}", "{:.2f}  ({:.1f} to {:.1f})".format(score, *summary.section_intervals[name]))
        for name, score in summary.sections.items()
    ]
    rows = [*(sections if len(sections) > 1 or summary.benchmark else ()), *side_figures(summary)]
    width = max(len(label) for label, _ in rows) + 2
    heading = f"Score{' (partial)' if summary.partial else ''}"
    interval = "95% interval {:.1f} to {:.1f}".format(*summary.interval)
    out.print(f"{heading:<{width}}{summary.score:.2f}  ({interval}; {summary.items:,} items)", style="bold")
    for label, value in rows:
        out.print(f"{label:<{width}}{value}")
    out.print(f"\n{summary.rule}")
