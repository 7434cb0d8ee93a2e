"""`rubric-rm label`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, cast

from rubric_rm.cli import console, ending, judging, options
from rubric_rm.cli.options import argument, option

if TYPE_CHECKING:
    from rubric_rm.core.rubric import Pitfalls
    from rubric_rm.labelling import LabelSummary

_SYSTEMS_SHOWN = 20


@judging.tuned()
def command(
    tuning: judging.Tuning,
    data: Annotated[
        str, argument("DATA", "Pairs or lists of responses, labelled or not, in a file, a folder or a hub id.")
    ],
    judge: judging.JudgeName,
    folder: options.ResumedOut,
    min_confidence: Annotated[
        float | None, option("X", "Keep a training pair only if its winner has at least this probability, such as 0.9.")
    ] = None,
    comparison_strategy: Annotated[
        str,
        option(
            "NAME", "How a list is ranked: `swiss` holds a tournament, and `all_pairs` judges each pair in both orders."
        ),
    ] = "swiss",
    comparison_budget: Annotated[
        int | None, option("N", "How many calls one Swiss tournament may make.", default="3 for each response")
    ] = None,
    probabilities: judging.Probabilities = True,
    votes: judging.Votes = 1,
    all_votes: judging.AllVotes = False,
    rubric: options.Rubric = None,
    pitfalls: options.Pitfalls = "faults",
    split: options.Split = None,
    column: options.Column = None,
    labels: options.Labels = None,
    limit: options.Limit = None,
    keep_unparsable: judging.KeepUnparsable = False,
    judge_model: judging.JudgeModel = None,
    format: judging.FormatName = None,
    as_json: options.Json = False,
) -> None:
    """Label pairs, rank lists of responses, find doubtful labels, or measure a win rate.

    Each pair is judged in both orders. It writes a verdict for each row, and training pairs that `prepare` reads.

    Example: rubric-rm label pairs.jsonl --judge judges/mine --out labels/mine --min-confidence 0.9
    """
    from rubric_rm.labelling import running
    from rubric_rm.readers.files.rubric_files import read_given_rubric

    with console.result(as_json) as fields:
        with console.progress_display() as progress, tuning.open(judge, model=judge_model, format=format) as loaded:
            summary = running.label(
                data,
                loaded,
                folder,
                min_confidence=min_confidence,
                votes=votes,
                all_votes=all_votes,
                probabilities=probabilities,
                comparison_strategy=comparison_strategy,
                comparison_budget=comparison_budget,
                rubric=read_given_rubric(rubric, pitfalls),
                pitfalls=cast("Pitfalls", pitfalls),
                split=split,
                columns=options.column_roles(column),
                labels=labels,
                limit=limit,
                keep_unparsable=keep_unparsable,
                seed=tuning.seed,
                progress=progress,
            )
        fields.update(summary.to_json(), out=str(folder))
        console.show_notes(summary.notes, as_json)
        if as_json:
            return
        console.show_table(_figures(summary))
        outputs = {"Verdicts": folder / running.LABELS_FILE, "Pairs": folder / running.PAIRS_FILE}
        if summary.labelled:
            outputs["Doubtful labels"] = folder / running.REVIEW_FILE
        step = ending.shell("rubric-rm", "prepare", folder, "--out", ending.unused("datasets", folder))
        ending.finish(as_json, outputs, step if summary.pairs else "read the verdicts to see why no pair was kept.")


def _figures(summary: LabelSummary) -> list[tuple[str, str]]:
    without = summary.rows - summary.decided - summary.ties
    rows = [
        ("Rows", f"{summary.rows:,}: {summary.decided:,} decided, {summary.ties:,} tied, {without:,} without a verdict")
    ]
    if rate := summary.win_rate:
        basis = {
            "judge": "by the judge alone",
            "ppi++": f"by PPI++ with {rate.labels:,} human labels. The judge alone gives {rate.judge_alone:.2f}",
            "labels": f"by the rows' own labels. The judge gives {rate.judge_alone:.2f}",
        }[rate.method]
        figure = console.with_interval(rate.estimate, rate.interval)
        rows.append(("Win rate", f"{figure} for {rate.system} against {rate.against}, {basis}"))
    elif summary.systems:
        rows.append(("Share of wins", ""))
        for name, system in list(summary.systems.items())[:_SYSTEMS_SHOWN]:
            rows.append((f"  {name}", console.with_interval(system["score"], system["interval"])))
    if summary.agreement is not None:
        rows.append(("Agreement", f"{summary.agreement:.2f}% of {summary.labelled:,} labelled pairs"))
    if summary.labelled:
        rows.append(("To review", f"{summary.to_review:,} doubtful labels"))
    return [*rows, ("Training pairs", f"{summary.pairs:,}"), console.calls_made(summary.calls, summary.reused)]
