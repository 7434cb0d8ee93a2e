"""Several judgments to one result: a tournament within a group, votes on a pair, and a knockout."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from rubric_rm.core.episode import public
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure, Judgment, Message, Pair, Prompt, Turns, as_messages, opposite
from rubric_rm.formats.builtin.genrm import EVEN_RANKING
from rubric_rm.judging import schedules
from rubric_rm.judging.asking import DEADLINE, Answer, gather
from rubric_rm.judging.schedules import Graded, Match, Schedule, mean_over_orders

if TYPE_CHECKING:
    from rubric_rm.judging.judge import Judge

Response = tuple[Message, ...]
# NeMo Gym's score_1, score_2 and ranking.
PairScores = tuple[float, float, float]
_LOST = Judgment(failure=Failure.UNREACHABLE)


@dataclass(frozen=True)
class Decision(Answer[PairScores]):
    """One match. `probability` is the judge's own that the response shown first is better, where it gave one."""

    judgment: Judgment = _LOST
    probability: float | None = None

    @classmethod
    def of(cls, judgment: Judgment, asked: Answer[Any], probability: float | None = None) -> Decision:
        if judgment.failure:
            failure = DEADLINE if asked.failure == DEADLINE else Failure(judgment.failure).value
            return cls(None, failure, asked.completion, asked.calls, judgment)
        scores = _pair_scores(schedules.vote_for_first(judgment, probability))
        return cls(scores, None, asked.completion, asked.calls, judgment, probability)

    @property
    def share(self) -> float | None:
        """The first response's share of the win: `probability`, or else 1, a half or 0."""
        return schedules.vote_for_first(self.judgment, self.probability)


@dataclass(frozen=True)
class Standings:
    """A group's result. A judge that scores each response has `singles`, and plays no `matches`."""

    scores: list[float | None]
    comparisons: list[Graded] = field(default_factory=list)
    matches: dict[Match, Decision] = field(default_factory=dict)
    singles: list[Answer[float]] = field(default_factory=list)
    rounds: int = 1

    @property
    def answers(self) -> list[Answer[Any]]:
        return [*self.matches.values(), *self.singles]


class Tournament:
    """Plays matches among the responses to one prompt, each match once. Use it on the clients' loop only.

    With a `schedule`, responses may enter one by one, and a match starts as soon as both are there. Only `swiss` waits
    for all, since its rounds depend on one another. `defaults` stand for a score and a ranking that GenRM leaves out.
    """

    def __init__(
        self,
        judge: Judge,
        prompt: Prompt,
        responses: Iterable[Response] = (),
        *,
        probabilities: bool = False,
        schedule: Schedule | None = None,
        defaults: tuple[float, float] = (3.0, EVEN_RANKING),
    ) -> None:
        self.responses, self._prompt = dict(enumerate(responses)), prompt
        self._judge, self._probabilities, self._schedule, self._defaults = judge, probabilities, schedule, defaults
        # By the responses' indices. A lone index stands for the scoring of that response.
        self._tasks: dict[Match | int, asyncio.Task[Any]] = {}
        self._deadline = math.inf

    def enter(self, index: int, response: Response) -> None:
        """Put `response` at a place in the schedule, instead of any that was there."""
        assert self._schedule
        self.responses[index] = response
        if self._judge.scores_responses:
            return self._start(index)
        for match in _matches_of_each(self._schedule)[index]:
            if match.first in self.responses and match.second in self.responses:
                self._start(match)

    async def play(self, matches: Iterable[Match]) -> list[Decision]:
        """Matches name responses by their place among those that have entered."""
        indices = sorted(self.responses)
        keys = [Match(indices[first], indices[second], turn) for first, second, turn in matches]
        return await self._results(keys, Decision(failure=DEADLINE))

    async def score_each(self) -> list[Answer[float]]:
        return await self._results(sorted(self.responses), Answer(failure=DEADLINE))

    async def swiss(self, budget: int, *, votes: int = 0) -> Standings:
        """Rounds until `budget` matches are drawn or the time is up.

        With `votes`, each match is the mean of so many, and one that is drawn a second time is not played again.
        """
        size = len(self.responses)
        played: dict[Match, Decision] = {}
        comparisons: list[Graded] = []
        met: list[Match] = []
        rounds = 0
        while matches := schedules.next_round(size, met, comparisons, budget):
            orders = [(first, second) for first, second, turn in matches if not turn]
            ballots = [Match(*order, vote) for order in orders for vote in range(votes)] if votes else matches
            decisions = await self.play(ballots)
            played.update(zip(ballots, decisions, strict=True))
            for at in range(0, len(ballots), votes or 1):
                share = mean_over_orders([decision.share for decision in decisions[at : at + votes]])
                if scores := _pair_scores(share) if votes else decisions[at].value:
                    comparisons.append(Graded(*ballots[at], *scores))
            met, rounds = met + matches, rounds + 1
            if time.monotonic() >= self._deadline:
                break
        return Standings(schedules.fitted_scores(size, comparisons), comparisons, played, rounds=rounds)

    async def standings(self, timeout_s: float = math.inf) -> Standings:
        """Finish the schedule with the responses that are there. A circle closes over its gaps.

        `timeout_s` also covers the matches that are played afterwards.
        """
        assert self._schedule
        self._deadline = time.monotonic() + timeout_s
        plan = replace(self._schedule, size=len(self.responses))
        if self._judge.scores_responses:
            singles = await self.score_each()
            return Standings([answer.value for answer in singles], singles=singles)
        if plan.strategy == "swiss":
            return await self.swiss(plan.swiss_calls)
        if plan.strategy == "all_pairs" or plan.size < 2:  # these have all started, each in its order
            place = {index: place for place, index in enumerate(sorted(self.responses))}
            matches = [Match(place[key[0]], place[key[1]], key[2]) for key in self._tasks if isinstance(key, Match)]
            matches.sort(key=lambda match: (match.judge_pass, sorted(match[:2])))
        else:
            matches = schedules.schedule(plan.strategy, plan.size, plan.passes)
        played = dict(zip(matches, await self.play(matches), strict=True))
        comparisons = [Graded(*match, *decision.value) for match, decision in played.items() if decision.value]
        return Standings(schedules.mean_scores(plan.size, comparisons), comparisons, played, rounds=int(bool(played)))

    def close(self) -> None:
        """End the calls that are still in flight."""
        for task in self._tasks.values():
            if not task.cancel() and not task.cancelled():
                task.exception()  # one error is reported for the group, and not one for each match

    def _start(self, key: Match | int) -> None:
        if key in self._tasks:
            self._tasks[key].cancel()
        work = self._decide(key) if isinstance(key, Match) else self._judge.score(self._prompt, self.responses[key])
        self._tasks[key] = asyncio.create_task(work)

    async def _results(self, keys: Sequence[Match | int], late: Any) -> list[Any]:
        for key in keys:
            if key not in self._tasks:
                self._start(key)
        tasks = [self._tasks[key] for key in keys]
        if waiting := [task for task in tasks if not task.done()]:
            left = None if self._deadline == math.inf else self._deadline - time.monotonic()
            _, unfinished = await asyncio.wait(waiting, timeout=left, return_when=asyncio.FIRST_EXCEPTION)
            if unfinished:  # the time is up, even if the loop's coarser timer rang before the clock says so
                self._deadline = -math.inf
        return [task.result() if task.done() else late for task in tasks]

    async def _decide(self, match: Match) -> Decision:
        a, b = self.responses[match.first], self.responses[match.second]
        judge, pair = self._judge, self._prompt.between(a, b)
        if self._schedule and judge.writes_scores:
            return await judge.write_scores(pair, match.judge_pass, self._defaults)
        if self._schedule and match.first != match.second and public(a) == public(b):
            # A judge that must choose between identical responses could only show its liking for one side.
            return Decision.of(Judgment(tie=True), Answer())
        return await judge.decide(pair, vote=match.judge_pass, probabilities=self._probabilities)


@lru_cache(maxsize=8)
def _matches_of_each(plan: Schedule) -> list[list[Match]]:
    by_index: list[list[Match]] = [[] for _ in range(plan.size)]
    if plan.size > 1 and plan.strategy != "swiss":
        for match in schedules.schedule(plan.strategy, plan.size, plan.passes):
            by_index[match.first].append(match)
            by_index[match.second].append(match)
    return by_index


def _pair_scores(share: float | None) -> PairScores | None:
    return None if share is None else (1 + 4 * share, 5 - 4 * share, 6 - 5 * share)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The outcome of one or more judgments of a pair.

    `verdict` is the majority's, "tie" where they split evenly, and None where all failed, for the reason in `failure`.
    `rubric`, `reasoning` and `text` come from one judgment that agrees with it. If `swapped` is true, that one saw the
    responses in the other order, so its "A" is your `b`. The same holds for all of `swapped_judgments`.

    `share` is how much of the win goes to `a`, and decides the verdict. Where the judge gave probabilities, it is their
    mean over the orders. `probability` is the same figure if it comes from the judge or from several votes in an order,
    as `probability_from` says. One plain verdict in each order gives none.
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
    probability_from: Literal["judge", "votes"] | None = None
    share: float | None = None


async def compare(
    judge: Judge,
    pair: Pair,
    *,
    both_orders: bool = False,
    votes: int = 1,
    probabilities: bool = False,
    all_votes: bool = False,
    balanced: bool = False,
) -> Comparison:
    """Votes stop once the rest cannot change the verdict, unless `all_votes` are wanted for the probability's sake.

    If `balanced`, failures cannot pass a liking for one position off as a verdict: the orders weigh the same, and both
    must have a vote.
    """
    if judge.scores_responses:
        probabilities, votes = True, 1
    shown = (pair, pair.swapped()) if both_orders else (pair,)
    orders: list[list[Decision]] = [[] for _ in shown]
    combine = mean_over_orders if probabilities or balanced else schedules.share_of_votes
    while left := votes - (done := len(orders[0])):
        rounds = left if all_votes or votes == 1 else schedules.rounds_needed(shares(orders), left, combine)
        if not rounds:
            break
        ballots = [(swap, done + vote) for swap in range(len(shown)) for vote in range(rounds)]
        calls = [judge.decide(shown[swap], vote=vote, probabilities=probabilities) for swap, vote in ballots]
        for (swap, _), decision in zip(ballots, await gather(calls), strict=True):
            orders[swap].append(decision)
    cast = shares(orders)
    is_lopsided = balanced and any(combine(order) is None for order in cast)
    return _tally(orders, None if is_lopsided else combine(*cast))


def shares(orders: Sequence[Sequence[Decision]]) -> list[list[float | None]]:
    """Each vote's share. Probabilities count only if all have one, since a bare verdict would outweigh the others."""
    is_measured = probability_source(orders) == "judge"
    return [[schedules.vote_for_first(d.judgment, d.probability if is_measured else None) for d in o] for o in orders]


def probability_source(orders: Sequence[Sequence[Decision]]) -> Literal["judge", "votes"] | None:
    figures = [d.probability for order in orders for d in order if d.probability is not None or d.judgment.verdict]
    if figures and None not in figures:
        return "judge"
    has_several = any(sum(not d.failure for d in order) > 1 for order in orders if len(order) > 1)
    return "votes" if has_several else None


def _tally(orders: Sequence[Sequence[Decision]], share: float | None) -> Comparison:
    results = [(swap, decision) for swap, order in enumerate(orders) for decision in order]
    said = [_said(decision.judgment, swap) for swap, decision in results]
    verdict, source = schedules.winner(share), None if share is None else probability_source(orders)
    wanted = verdict or "failed"
    # A tie, or the mean probability, can be what no judgment said.
    speaker = said.index(wanted) if wanted in said else next(i for i, own in enumerate(said) if own != "failed")
    swap, decision = results[speaker]
    judgment, (straight, *swapped) = decision.judgment, orders
    return Comparison(
        verdict=verdict,
        failure=judgment.failure,
        detail=decision.completion.detail,
        rubric=judgment.rubric,
        reasoning=judgment.reasoning,
        text=judgment.text,
        swapped=bool(swap),
        votes={"A": 0, "B": 0, "failed": 0} | {own: said.count(own) for own in said},
        judgments=tuple([each.judgment for each in straight]),
        swapped_judgments=tuple([each.judgment for order in swapped for each in order]),
        probability=share if source else None,
        probability_from=source,
        share=share,
    )


def _said(judgment: Judgment, swap: int) -> str:
    if judgment.verdict:
        return opposite(judgment.verdict) if swap else judgment.verdict
    return "failed" if judgment.failure else "tie"


@dataclass(frozen=True, kw_only=True)
class Best:
    """The winner of a knockout. `undecided` counts the matches that split or failed, where the earlier one went on."""

    index: int
    response: Turns
    matches: int
    undecided: int
    rounds: int


async def knockout(judge: Judge, prompt: Prompt, responses: Sequence[Turns]) -> Best:
    if isinstance(responses, str) or not responses:
        raise RubricRMError("best_of needs a list of one or more responses.")
    turns = [as_messages(response, "assistant", "a response") for response in responses]
    shown = list(map(public, turns))
    left, played, rounds = [index for index, response in enumerate(shown) if shown.index(response) == index], [], 0

    async def play(first: int, second: int) -> int:
        played.append(result := await compare(judge, prompt.pair(turns[first], turns[second]), both_orders=True))
        return {"A": first, "B": second}.get(result.verdict or "", min(first, second))

    while len(left) > 1:
        # Whoever sits a round out goes first in the next, so that nobody does so twice running.
        left = left[len(left) // 2 * 2 :] + await gather(map(play, left[0::2], left[1::2]))
        rounds += 1
    if played and all(result.failure for result in played):
        reason = " ".join(filter(None, (played[0].failure, played[0].detail)))
        raise RubricRMError(f"The judge gave no verdict in any match ({reason}). Check the judge and its format.")
    undecided = sum(result.verdict not in ("A", "B") for result in played)
    return Best(index=left[0], response=responses[left[0]], matches=len(played), undecided=undecided, rounds=rounds)
