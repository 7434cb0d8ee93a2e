"""A cohort's rewards from a scalar reward model, which needs one call for each response and no comparison."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from rubric_rm.core.judgment import Failure
from rubric_rm.core.pair import Prompt
from rubric_rm.judging.asking import Answer, Slot
from rubric_rm.judging.judge import Judge
from rubric_rm.policy_rewards.calls import TEXT_FAILURES, JudgeCalls
from rubric_rm.policy_rewards.cohort.rewards import CohortRewards, shaped_rewards
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.responses import Response

_PENALTY = 1.0


class ScalarScorer:
    """Remembers the range of the model's rewards, which have no fixed scale, for a response that fails alone."""

    def __init__(self, judge: Judge, config: PolicyRewardConfig, calls: JudgeCalls) -> None:
        self.config, self.calls, self._judge = config, calls, judge
        self.lowest, self.mean, self._count = math.inf, 0.0, 0

    async def score(self, asked: Prompt, text: str, slot: Slot) -> Answer[float]:
        async with slot():
            completion = await self._judge.ask_reward(asked, text)
        if (reward := completion.reward) is None:
            return Answer(None, (completion.failure or Failure.UNPARSABLE).value, completion, 1)
        self._count += 1
        self.lowest, self.mean = min(self.lowest, reward), self.mean + (reward - self.mean) / self._count
        return Answer(reward, None, completion, 1)


class ScalarCohort:
    """Takes the place of `Cohort`. The base scores are the model's own rewards."""

    def __init__(self, scorer: ScalarScorer, asked: Prompt) -> None:
        self._scorer, self._asked = scorer, asked
        self._responses: dict[int, Response] = {}
        self._tasks: dict[int, asyncio.Task[Answer[float]]] = {}

    def seat(self, seat: int, response: Response) -> None:
        if seat in self._tasks:
            self._tasks[seat].cancel()
        call = partial(self._scorer.score, self._asked, response.answer)
        self._responses[seat] = response
        self._tasks[seat] = asyncio.create_task(self._scorer.calls.ask_in_time(call, self._asked.conversation))

    async def rewards(self) -> CohortRewards:
        scorer, seats, started = self._scorer, sorted(self._responses), time.monotonic()
        try:
            answers = await asyncio.gather(*(self._tasks[seat] for seat in seats))
        finally:
            for task in self._tasks.values():
                task.cancel()
        if failures := Counter(answer.failure for answer in answers if answer.failure):
            scorer.calls.require_judge()
        scores = [answer.value for answer in answers]
        # The model reads one response and writes nothing, so what its text can cause is that response's doing.
        at_fault = {place: str(a.failure) for place, a in enumerate(answers) if a.failure in TEXT_FAILURES}
        result = CohortRewards(
            rewards=shaped_rewards(scores, [self._responses[seat] for seat in seats], scorer.config, at_fault),
            base_scores=scores,
            comparisons=[],
            failures=dict(failures),
            metrics={"failure_rate": failures.total() / len(seats)} if seats else {},
            calls=sum(answer.calls for answer in answers),
            tokens=sum(answer.tokens for answer in answers),
            rounds=1,
            seconds=time.monotonic() - started,
            at_fault=at_fault,
        )
        if failures.total() < len(seats):
            return result
        last = min(scorer.lowest, scorer.mean) - _PENALTY
        return replace(result, rewards=[last if place in at_fault else scorer.mean for place in range(len(seats))])
