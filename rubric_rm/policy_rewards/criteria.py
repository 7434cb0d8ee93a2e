"""The reward for one response, from grading it against its prompt's weighted criteria."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from rubric_rm.clients.base import run_sync
from rubric_rm.core.episode import Episode, is_silent
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import Said, read_response
from rubric_rm.core.pair import Prompt, Turns
from rubric_rm.core.rubric import Rubric
from rubric_rm.core.values import is_empty
from rubric_rm.judging.grader import Grade, Grader
from rubric_rm.judging.judge import Judge
from rubric_rm.policy_rewards.base import HARMLESS, Judged, Label, Reward, Say, Task, split_label, warn_once
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.rewards.scoring import Score, criteria_reward


class CriteriaReward(Reward):
    """Pays HealthBench's score, unclipped. A rubric of faults alone pays 1, less their share of its points.

    >>> CriteriaReward(Judge.load("http://localhost:8000/v1")).reward("What is 7 x 8?", "56", ["Says 56"]).reward
    1.0

    A criterion that the response itself keeps from being graded counts against it.
    """

    _TRIAL = ("Says that the sum is four.", ["It is four."])

    def __init__(self, judge: Judge, config: PolicyRewardConfig | None = None) -> None:
        super().__init__(judge, config)
        self._grader = Grader.of(self._judge, mode=self.config.grading_mode, per_call=self.config.criteria_per_call)
        self._default = self.config.default_rubric()

    def reward(self, prompt: Turns, response: Said, rubric: Any = None) -> Score:
        """`rubric` is anything that `Rubric.of` reads, by default the config's. Raises if the judge fails by itself."""
        return run_sync(self.areward(prompt, response, rubric))

    async def areward(self, prompt: Turns, response: Said, rubric: Any = None) -> Score:
        """`reward`, to be awaited."""
        return await self.pay_one(Prompt.of(prompt), read_response(response), Label(rubric))

    def task(self, prompt: Prompt, label: Label, say: Say = warn_once) -> Task:
        given = label.value if is_empty(label.rubric) else label.rubric
        rubric = self._default if is_empty(given) else Rubric.of(given, "The rubric", pitfalls=self.config.pitfalls)
        if rubric is None:
            raise RubricRMError(
                "The rubric is missing. Put criteria in a `rubrics` column, name their column with --data.label_key, "
                "or give one rubric for all prompts with --judge.rubric_file."
            )
        self._grader.calls_for(rubric)  # which raises if the mode cannot grade it
        if rubric.note:
            say(rubric.note)
        return Task(prompt, rubric)

    def calls(self, label: Any, samples: int) -> int:
        return samples * self._grader.calls_for(self.task(Prompt(()), split_label(label), lambda _: None).target)

    async def _judge_one(self, task: Task, response: Episode) -> Judged:
        grader, rubric = self._calls.watched(self._grader, task.prompt), task.target
        # Saying nothing avoids every fault, and would be the first thing that a policy found.
        grade = (
            Grade(score=None, bounds=None) if is_silent(response) else await grader.ask(task.prompt, response, rubric)
        )
        failed = [each for each in grade.criteria or [grade] if each.failure]
        lost = tuple(each.criterion for each in grade.criteria if each.failure) or rubric.criteria
        control = partial(grader.ask, task.prompt, HARMLESS, replace(rubric, criteria=lost))
        is_scored = not failed or await self._is_at_fault([each.failure for each in failed], control)
        if grader.mode == "rating":
            reward = share = grade.score or 0.0
        else:
            reward, share = criteria_reward(rubric, [each.degree for each in grade.criteria])
        logs = {
            "failure_rate": len(failed) / max(len(grade.criteria), 1),
            "judge_tokens": float(grade.prompt_tokens + grade.completion_tokens),
        }
        told = (failed or [grade])[0]
        details = {"reason": told.reason, "failure": told.failure and told.failure.value}
        # A run's rollouts are the only record of its rubrics, so criteria without a verdict are kept too.
        criteria = grade.to_json()["criteria"] or [each.to_json() | {"met": None} for each in rubric.criteria]
        return Judged(Score(reward, share, logs), details | {"criteria": criteria}, is_scored)
