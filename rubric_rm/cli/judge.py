"""`rubric-rm judge`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from rubric_rm.cli import ending, judging, options
from rubric_rm.cli.console import notify, out, progress_display, result
from rubric_rm.cli.options import option
from rubric_rm.core.errors import RubricRMError

if TYPE_CHECKING:
    from rubric_rm import Comparison


@judging.tuned()
def command(
    tuning: judging.Tuning,
    judge: judging.JudgeName,
    prompt: Annotated[str, option("TEXT", "What the user asked.")],
    a: Annotated[str, option("TEXT", "The first response.", "--a")],
    b: Annotated[str, option("TEXT", "The second response.", "--b")],
    both_orders: Annotated[bool, options.both_orders("That cancels a judge's liking for one position.")] = False,
    image: Annotated[list[str] | None, option("FILE", "An image that goes with the prompt. Repeatable.")] = None,
    rubric: options.Rubric = None,
    pitfalls: options.Pitfalls = "faults",
    reference: Annotated[
        str | None, option("TEXT", "A good answer, for the judge to check both responses against.")
    ] = None,
    votes: judging.Votes = 1,
    all_votes: judging.AllVotes = False,
    probabilities: judging.Probabilities = False,
    judge_model: judging.JudgeModel = None,
    format: judging.FormatName = None,
    as_json: options.Json = False,
) -> None:
    """Judge one pair, and show the rubric, the reasoning and the verdict.

    Example: rubric-rm judge --judge http://localhost:8000/v1 --prompt "What is 7 x 8?" --a 54 --b 56
    """
    from rubric_rm.judging.unparsable import how_to_use, parser_for
    from rubric_rm.readers.files.rubric_files import read_given_rubric

    with result(as_json) as fields:
        if note := getattr(given := read_given_rubric(rubric, pitfalls), "note", ""):
            notify(note)
        with progress_display() as progress, tuning.open(judge, model=judge_model, format=format) as loaded:
            progress("Judging", 0, None)
            comparison = loaded.compare(
                prompt,
                a,
                b,
                both_orders=both_orders,
                votes=votes,
                images=image or (),
                rubric=given,
                reference=reference,
                probabilities=probabilities,
                all_votes=all_votes,
            )
        if comparison.failure == "unreachable":
            raise RubricRMError(
                f"The judge {loaded.client.name} is unreachable ({comparison.detail}). Check --judge and the server."
            )
        fields.update(asdict(comparison))
        if not as_json:
            _show(comparison)
        if comparison.failure == "unparsable" and (parser := parser_for([comparison.text])):
            notify(f"The parser {parser} reads this output. {how_to_use(parser)}")
        elif probabilities and comparison.verdict and comparison.probability is None:
            notify("The judge gave no log-probabilities for its verdict. Use --votes with --temperature instead.")
        ending.finish(as_json, {}, "`rubric-rm label` judges a whole file, and `rubric-rm eval` scores the judge.")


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
        out.print(f"Probability that A is better: {comparison.probability:.3f}")
    out.print(
        f"Verdict: {verdict}" + (f" (votes: {tally})" if sum(comparison.votes.values()) > 1 else ""), style="bold"
    )
