"""Several judgments to one result: votes on a pair, and a knockout among responses."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rubric_rm.clients import Completion
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.pair import Pair, Prompt, Turns, as_messages, opposite
from rubric_rm.judging.pair_judge import PairJudge, ask
from rubric_rm.judging.schedules import mean_over_orders, rounds_needed, share_of_votes, vote_for_first, winner

Answer = tuple[Judgment, Completion]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The outcome of one or more judgments of a pair.

    `verdict` is the majority's, "tie" where they split evenly, and None where all failed, for the reason in `failure`.
    `rubric`, `reasoning` and `text` come from one judgment that agrees with it. If `swapped` is true, that one saw the
    responses in the other order, so its "A" is your `b`. The same holds for all of `swapped_judgments`.

    `probability` is that `a` is better. One plain verdict gives none. Where the judge's own probabilities were asked
    for, their mean over the orders decides the verdict, and not the majority.
    """

    verdict: Literal["A", "B", "tie"] | None
    failure: Failure | None
    detail: str
    rubric: str
    reasoning: str
    text: str
    swapped: bool
    votes: dict[str, int]
    judgments: tuple[Judgment, ...]
    swapped_judgments: tuple[Judgment, ...]
    probability: float | None = None


@dataclass(frozen=True, kw_only=True)
class Best:
    """The winner of a knockout. `undecided` counts the matches that split or failed, where the earlier one went on."""

    index: int
    response: Turns
    matches: int
    undecided: int
    rounds: int


async def compare(
    judge: PairJudge,
    pair: Pair,
    both_orders: bool,
    votes: int,
    *,
    probabilities: bool = False,
    all_votes: bool = False,
    balanced: bool = False,
) -> Comparison:
    """Votes stop once the rest cannot change the verdict, unless `all_votes` are wanted for the probability's sake.

    If `balanced`, failures cannot pass a liking for one position off as a verdict: the orders weigh the same, and both
    must have a vote.
    """
    if getattr(judge, "scores_responses", False):
        probabilities, votes = True, 1
    shown = (pair, pair.swapped()) if both_orders else (pair,)
    combine = mean_over_orders if probabilities or balanced else share_of_votes
    answers: list[list[Answer]] = [[] for _ in shown]
    cast: list[list[float | None]] = [[] for _ in shown]
    done, is_measured = 0, False
    while done < votes and (rounds := votes if all_votes or votes == 1 else rounds_needed(cast, votes - done, combine)):
        ballots = [(swap, vote) for swap in range(len(shown)) for vote in range(done, done + rounds)]
        calls = [ask(judge, shown[swap], vote=vote, probabilities=probabilities) for swap, vote in ballots]
        replies = await asyncio.gather(*calls) if len(calls) > 1 else [await calls[0]]
        for (swap, _), (judgment, completion) in zip(ballots, replies, strict=True):
            own = completion.chance_of_a if probabilities and not judgment.failure else None
            answers[swap].append((judgment, completion))
            cast[swap].append(vote_for_first(judgment, own))
            is_measured |= own is not None
        done += rounds
    is_lopsided = balanced and any(combine(order) is None for order in cast)
    return _tally(answers, None if is_lopsided else combine(*cast), is_measured)


async def knockout(judge: PairJudge, prompt: Prompt, responses: Sequence[Turns]) -> Best:
    if isinstance(responses, str) or not responses:
        raise RubricRMError("best_of needs a list of one or more responses.")
    turns = [as_messages(response, "assistant", "a response") for response in responses]
    left, played, rounds = [index for index, response in enumerate(turns) if turns.index(response) == index], [], 0

    async def play(first: int, second: int) -> int:
        played.append(result := await compare(judge, prompt.pair(turns[first], turns[second]), True, 1))
        return {"A": first, "B": second}.get(result.verdict or "", min(first, second))

    while len(left) > 1:
        # Whoever sits a round out goes first in the next, so that nobody does so twice running.
        left = left[len(left) // 2 * 2 :] + await asyncio.gather(*map(play, left[0::2], left[1::2]))
        rounds += 1
    if played and all(result.failure for result in played):
        reason = " ".join(filter(None, (played[0].failure, played[0].detail)))
        raise RubricRMError(f"The judge gave no verdict in any match ({reason}). Check the judge and its format.")
    undecided = sum(result.verdict not in ("A", "B") for result in played)
    return Best(index=left[0], response=responses[left[0]], matches=len(played), undecided=undecided, rounds=rounds)


def _tally(orders: Sequence[Sequence[Answer]], probability: float | None, is_measured: bool) -> Comparison:
    results = [(swap, *answer) for swap, answers in enumerate(orders) for answer in answers]
    said = [
        "failed" if j.failure else "tie" if not j.verdict else opposite(j.verdict) if swap else j.verdict
        for swap, j, _ in results
    ]
    verdict = winner(probability)
    wanted = verdict or "failed"
    # A tie, or the mean probability, can be what no judgment said.
    speaker = said.index(wanted) if wanted in said else next(i for i, own in enumerate(said) if own != "failed")
    swap, judgment, completion = results[speaker]
    return Comparison(
        verdict=verdict,
        failure=judgment.failure,
        detail=completion.detail,
        rubric=judgment.rubric,
        reasoning=judgment.reasoning,
        text=judgment.text,
        swapped=bool(swap),
        votes={"A": 0, "B": 0, "failed": 0} | {own: said.count(own) for own in said},
        judgments=tuple(j for swap, j, _ in results if not swap),
        swapped_judgments=tuple(j for swap, j, _ in results if swap),
        probability=probability if is_measured or len(said) - said.count("failed") > 1 else None,
    )
