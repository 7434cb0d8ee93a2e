"""`rubric-rm judge`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

from rubric_rm.cli.commands import Run, command
from rubric_rm.cli.console import notify, out

if TYPE_CHECKING:
    from rubric_rm import Comparison


@command("rubric_rm.judging.ranking:judge_pair")
def judge(run: Run) -> None:
    """Judge one pair, and show the rubric, the reasoning and the verdict.

    Example: rubric-rm judge --judge http://localhost:8000/v1 --prompt "What is 7 x 8?" --a 54 --b 56
    """
    from rubric_rm.judging.asking import remedy
    from rubric_rm.store.runner import how_to_use, parser_for

    comparison = run()
    run.fields.update(asdict(comparison))
    if not run.as_json:
        _show(comparison)
    if comparison.failure == "unparsable" and (parser := parser_for([comparison.text])):
        notify(f"The parser {parser} reads this output. {how_to_use(parser)}")
    elif comparison.failure:
        notify(remedy(comparison.failure, comparison.detail))
    elif run["probabilities"] and comparison.probability is None:
        notify("The judge gave no log-probabilities for its verdict. Use --votes with --temperature instead.")
    run.finish({}, "`rubric-rm label` judges a whole file, and `rubric-rm eval` scores the judge.")


def _show(comparison: Comparison) -> None:
    if comparison.swapped:
        out.print("This judgment saw the responses swapped: its A is your --b.\n", style="yellow")
    parts = {"Rubric": comparison.rubric, "Reasoning": comparison.reasoning}
    if comparison.failure or not any(parts.values()):
        parts = {"Output": comparison.text, "What went wrong": comparison.detail}
    for heading, text in parts.items():
        if text:
            out.print(heading, style="bold")
            out.print(text, end="\n\n")
    verdict = f"none ({comparison.failure.value})" if comparison.failure else comparison.verdict
    tally = ", ".join(f"{name} {count}" for name, count in comparison.votes.items() if count)
    if comparison.probability is not None:
        label = "A's share of the votes" if comparison.probability_from == "votes" else "Probability that A is better"
        out.print(f"{label}: {comparison.probability:.3f}")
    out.print(
        f"Verdict: {verdict}" + (f" (votes: {tally})" if sum(comparison.votes.values()) > 1 else ""), style="bold"
    )
