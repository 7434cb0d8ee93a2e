"""Rewards for the responses to one prompt, from a judge that compares them in pairs."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

from rubric_rm.clients.loop import on_client_loop, run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Prompt, Turns
from rubric_rm.judging.asking import Answer, Slot
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.judging.schedules import Graded, Match, fitted_scores, mean_scores, next_round, schedule, score_metrics
from rubric_rm.policy_rewards.calls import DEADLINE, TEXT_FAILURES, JudgeCalls
from rubric_rm.policy_rewards.cohort.blame import Inquiry
from rubric_rm.policy_rewards.cohort.grading import EVEN, ModelScorer, PairScores, pair_scorer
from rubric_rm.policy_rewards.cohort.rewards import CohortRewards, shaped_rewards
from rubric_rm.policy_rewards.cohort.scalar import ScalarCohort, ScalarScorer
from rubric_rm.policy_rewards.config import LARGEST_COHORT, PolicyRewardConfig
from rubric_rm.policy_rewards.responses import Response, Said, read_response
from rubric_rm.policy_rewards.turns import read_conversation, without_thoughts

T = TypeVar("T")

_SWISS_CALLS_PER_RESPONSE = 3
_RANKS = itertools.count()


class CohortJudge:
    """Turns n responses to one prompt into n rewards.

    >>> CohortJudge(Judge.load("judges/mine")).score("What is 7 x 8?", ["54", "56", "58"]).rewards
    [3.0, 5.0, 1.0]
    """

    def __init__(self, judge: PairJudge, config: PolicyRewardConfig | None = None) -> None:
        self.judge, self.config = judge, config or PolicyRewardConfig()
        self._calls = JudgeCalls(judge, self.config)
        self._traits = traits_of(judge)
        self._rubric = self.config.rubric_for_pairs()
        self._traits.check_rubric(self._rubric)
        self._scorer = pair_scorer(judge, self.config)
        if self.config.use_principle and not isinstance(self._scorer, ModelScorer):
            raise RubricRMError(
                f"Only a Judge that writes can be shown a principle, not {judge.name}. Drop use_principle."
            )
        is_scalar = isinstance(judge, Judge) and judge.is_scalar
        self._scalar = ScalarScorer(cast(Judge, judge), self.config, self._calls) if is_scalar else None

    def score(
        self,
        prompt: Turns,
        responses: Sequence[Said],
        *,
        principle: str | None = None,
        images: Sequence[Any] = (),
        rubric: str | None = None,
    ) -> CohortRewards:
        """Raises RubricRMError in a lasting outage. `principle` counts only if the config has `use_principle`.

        A response is a text, or a list of messages with tool calls and results. `images` and `rubric` are as for
        `Judge.compare`.
        """
        return run_sync(self.ascore(prompt, responses, principle=principle, images=images, rubric=rubric))

    async def ascore(
        self,
        prompt: Turns,
        responses: Sequence[Said],
        *,
        principle: str | None = None,
        images: Sequence[Any] = (),
        rubric: str | None = None,
    ) -> CohortRewards:
        """`score`, to be awaited."""
        if isinstance(responses, str) or len(responses) > LARGEST_COHORT:
            raise RubricRMError(f"A cohort is a list of at most {LARGEST_COHORT} responses. Split it.")
        self._traits.check_rubric(rubric)
        asked = Prompt.of(read_conversation(prompt), images, rubric)
        return await on_client_loop(self._score(asked, list(map(read_response, responses)), principle))

    @property
    def outage(self) -> str | None:
        """What is wrong, while the judge has given nothing usable for `outage_timeout_s`."""
        return self._calls.outage

    def _open(self, asked: Prompt, size: int, principle: str | None) -> Cohort | ScalarCohort:
        asked = replace(asked, conversation=without_thoughts(asked.conversation), rubric=asked.rubric or self._rubric)
        return ScalarCohort(self._scalar, asked) if self._scalar else Cohort(self, asked, size, principle)

    async def _score(self, asked: Prompt, responses: Sequence[Response], principle: str | None) -> CohortRewards:
        cohort = self._open(asked, len(responses), principle)
        for seat, response in enumerate(responses):
            cohort.seat(seat, response)
        return await cohort.rewards()


class Cohort:
    """A cohort that may still be filling: each comparison starts as soon as both its responses are there.

    Only `swiss` waits for all, since its rounds depend on one another.

    Use it on the clients' loop only.
    """

    def __init__(self, owner: CohortJudge, asked: Prompt, size: int, principle: str | None) -> None:
        self._scorer, self._config, self._calls = owner._scorer, owner.config, owner._calls
        self._asked, self._size, self._shares_rubric = asked, size, owner._traits.shares_rubric
        self._rank = next(_RANKS)
        self._rubric: asyncio.Task[Answer[str]] | None = None
        self._principle = (principle or self._config.default_principle) if self._config.use_principle else None
        self._responses: dict[int, Response] = {}
        self._tasks: dict[Match, asyncio.Task[Answer[PairScores] | Exception]] = {}

    def seat(self, seat: int, response: Response) -> None:
        """Put `response` at a place in the schedule, instead of any that was there."""
        self._responses[seat] = response
        plan = _matches_by_seat(self._config.comparison_strategy, self._size, self._config.num_judges_per_comparison)
        for match in plan[seat]:
            if match.first in self._responses and match.second in self._responses:
                self._start(match)

    async def rewards(self) -> CohortRewards:
        """Finish with the responses that are there, in the order of their seats."""
        seats = sorted(self._responses)
        is_swiss = self._config.comparison_strategy == "swiss"
        started, rounds = time.monotonic(), 0
        deadline = started + self._config.judge_timeout_s
        place = {seat: index for index, seat in enumerate(seats)}
        played: list[Match] = []
        answers: list[Answer[PairScores]] = []
        comparisons: list[Graded] = []
        at_fault: dict[int, str] = {}
        further: dict[Match, Answer[PairScores]] = {}
        try:
            matches = self._swiss_round(seats, played, comparisons) if is_swiss else self._final_matches(seats)
            while matches:
                rounds += 1
                await asyncio.wait([self._tasks[match] for match in matches], timeout=deadline - time.monotonic())
                for match in matches:
                    played.append(Match(place[match.first], place[match.second], match.judge_pass))
                    answers.append(answer := self._answer(match))
                    if answer.value:
                        comparisons.append(Graded(*played[-1], *answer.value))
                goes_on = is_swiss and time.monotonic() < deadline
                matches = self._swiss_round(seats, played, comparisons) if goes_on else []
            if any(answer.failure in TEXT_FAILURES and answer.calls for answer in answers):
                texts, play = [self._responses[seat].answer for seat in seats], partial(self._play, seats, deadline)
                inquiry = Inquiry(texts, dict(zip(played, answers, strict=True)), play)
                at_fault, further = await inquiry.at_fault(), inquiry.further
                comparisons += _first_comparisons(further, comparisons)
        finally:
            for task in filter(None, (*self._tasks.values(), self._rubric)):
                task.cancel()
        is_written = self._rubric and self._rubric.done() and not self._rubric.cancelled()
        paid: list[Answer[Any]] = [*answers, *further.values()]
        paid += [self._rubric.result()] if self._rubric and is_written else []
        failures = Counter(answer.failure for answer in answers if answer.failure)
        if failures:
            self._calls.require_judge()
        scores = (fitted_scores if is_swiss else mean_scores)(len(seats), comparisons)
        scores = [None if index in at_fault else score for index, score in enumerate(scores)]
        return CohortRewards(
            rewards=shaped_rewards(scores, [self._responses[seat] for seat in seats], self._config, at_fault),
            base_scores=scores,
            comparisons=comparisons,
            failures=dict(failures),
            metrics=score_metrics(comparisons) | ({"failure_rate": failures.total() / len(played)} if played else {}),
            calls=sum(answer.calls for answer in paid),
            tokens=sum(answer.tokens for answer in paid),
            rounds=rounds + bool(is_written) + len({match.judge_pass for match in further}),
            seconds=time.monotonic() - started,
            at_fault=at_fault,
        )

    async def _play(self, seats: list[int], deadline: float, by_place: list[Match]) -> list[Answer[PairScores]]:
        """Comparisons outside the schedule. One that the deadline cuts short is no sign of an outage."""
        matches = [Match(seats[i], seats[j], turn) for i, j, turn in by_place]
        for match in matches:
            self._start(match)
        await asyncio.wait([self._tasks[match] for match in matches], timeout=deadline - time.monotonic())
        return [self._answer(match) if self._tasks[match].done() else Answer(failure=DEADLINE) for match in matches]

    def _swiss_round(self, seats: list[int], played: list[Match], comparisons: list[Graded]) -> list[Match]:
        """Start the next round. `played` and `comparisons` count by place among `seats`."""
        size = len(seats)
        budget = _swiss_budget(self._config, size)
        matches = [Match(seats[i], seats[j], turn) for i, j, turn in next_round(size, played, comparisons, budget)]
        for match in matches:
            self._start(match)
        return matches

    def _final_matches(self, seats: list[int]) -> list[Match]:
        """The schedule for those who came. A circle closes over its gaps, and all pairs have started already."""
        strategy, passes = self._config.comparison_strategy, self._config.num_judges_per_comparison
        if strategy == "all_pairs" or len(seats) < 2:
            return sorted(self._tasks, key=lambda match: (match.judge_pass, sorted(match[:2])))
        matches = [Match(seats[i], seats[j], turn) for i, j, turn in schedule(strategy, len(seats), passes)]
        for match in matches:
            if match not in self._tasks:
                self._start(match)
        return matches

    def _start(self, match: Match) -> None:
        if match in self._tasks:
            self._tasks[match].cancel()
        self._tasks[match] = asyncio.create_task(self._compare(match))

    def _answer(self, match: Match) -> Answer[PairScores]:
        if not self._tasks[match].done():
            return self._calls.timed_out()
        if isinstance(answer := self._tasks[match].result(), Exception):
            raise answer
        return answer

    async def _compare(self, match: Match) -> Answer[PairScores] | Exception:
        """An error is returned, so that it is reported once for the cohort and not once for each of its tasks."""
        a, b = self._responses[match.first].answer, self._responses[match.second].answer
        scorer, asked = self._scorer, self._asked
        if a == b and match.first != match.second and not scorer.writes_scores:
            return Answer(EVEN)  # a judge that must choose could only show its liking for one side
        try:
            if asked.rubric is None and self._shares_rubric and isinstance(scorer, ModelScorer):
                self._rubric = self._rubric or asyncio.create_task(self._ask(partial(scorer.write_rubric, asked)))
                if (written := await asyncio.shield(self._rubric)).value is None:
                    return Answer(failure=written.failure)
                asked = replace(asked, rubric=written.value)
            return await self._ask(partial(scorer.score, asked.pair(a, b), match.judge_pass))
        except Exception as error:
            return error

    async def _ask(self, call: Callable[[str | None, Slot], Awaitable[Answer[T]]]) -> Answer[T]:
        return await self._calls.ask(partial(call, self._principle), self._asked.conversation, rank=self._rank)


def _swiss_budget(config: PolicyRewardConfig, size: int) -> int:
    # More than every pair in both orders would only repeat calls.
    return config.comparison_budget or min(_SWISS_CALLS_PER_RESPONSE * size, size * (size - 1))


def comparisons_per_cohort(judge: Judge, config: PolicyRewardConfig, size: int) -> int:
    """The calls for one cohort in which nothing fails, with that for a shared rubric."""
    if judge.is_scalar:
        return size
    strategy, passes = config.comparison_strategy, config.num_judges_per_comparison
    calls = _swiss_budget(config, size) if strategy == "swiss" else len(list(schedule(strategy, size, passes)))
    return calls + (judge.shares_rubric and not (config.rubric or config.rubric_file))


def _first_comparisons(further: dict[Match, Answer[PairScores]], comparisons: list[Graded]) -> list[Graded]:
    """Of an inquiry's comparisons, those that score a response which the schedule had left without any."""
    scored = {place for graded in comparisons for place in graded[:2]}
    usable = (Graded(*match, *answer.value) for match, answer in further.items() if answer.value)
    return [graded for graded in usable if graded.response_i != graded.response_j and not scored >= set(graded[:2])]


@lru_cache(maxsize=8)
def _matches_by_seat(strategy: str, size: int, passes: int) -> list[list[Match]]:
    by_seat: list[list[Match]] = [[] for _ in range(size)]
    for match in schedule(strategy, size, passes) if size > 1 and strategy != "swiss" else ():
        by_seat[match.first].append(match)
        by_seat[match.second].append(match)
    return by_seat
