"""The reward for one response, from grading it against its prompt's weighted criteria."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rubric_rm.clients import Completion
from rubric_rm.clients.loop import on_client_loop, run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import is_blank
from rubric_rm.core.pair import Message, Prompt, Turns
from rubric_rm.core.rubric import Rubric, is_empty
from rubric_rm.judging.asking import Answer, Slot
from rubric_rm.judging.grader import Grade, Grader
from rubric_rm.judging.judge import Judge
from rubric_rm.policy_rewards.calls import JudgeCalls, model_asker
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.responses import Said, read_response
from rubric_rm.policy_rewards.row_rubrics import warn_once
from rubric_rm.policy_rewards.turns import read_conversation
from rubric_rm.rewards.scoring import Score


class CriteriaReward:
    """Pays HealthBench's score, unclipped. A rubric of faults alone pays 1, less their share of its points.

    >>> CriteriaReward(Judge.load("http://localhost:8000/v1")).reward("What is 7 x 8?", "56", ["Says 56"]).reward
    1.0

    Whatever is not graded counts against the response: a criterion as unmet, and a fault as present.
    """

    def __init__(self, judge: Judge, config: PolicyRewardConfig | None = None) -> None:
        self.judge, self.config = judge, config or PolicyRewardConfig()
        if not isinstance(judge, Judge) or judge.is_scalar:
            raise RubricRMError("Criteria are graded by a language model that writes. Give such a Judge.")
        self._grader = configured_grader(judge, self.config)
        self._calls, self._default = JudgeCalls(judge, self.config), self.config.default_rubric()

    def reward(self, prompt: Turns, response: Said, rubric: Any = None) -> Score:
        """`rubric` is anything that `Rubric.of` reads, by default the config's. Raises in a lasting outage."""
        return run_sync(self.areward(prompt, response, rubric))

    async def areward(self, prompt: Turns, response: Said, rubric: Any = None) -> Score:
        """`reward`, to be awaited."""
        criteria = rubric_or_default(rubric, self._default, self.config)
        if criteria.note:
            warn_once(criteria.note)
        if is_blank(text := read_response(response).answer):
            # Saying nothing avoids every fault, and would be the first thing that a policy found.
            return self._score(criteria, Answer())
        answer = await on_client_loop(self._grade(read_conversation(prompt), text, criteria))
        if answer.failure:
            self._calls.require_judge()
        return self._score(criteria, answer)

    @property
    def outage(self) -> str | None:
        """What is wrong, while the judge has given nothing usable for `outage_timeout_s`."""
        return self._calls.outage

    async def _grade(self, conversation: tuple[Message, ...], text: str, rubric: Rubric) -> Answer[Grade]:
        return await grade_in_time(self._grader, self._calls, Prompt(conversation), text, rubric)

    def _score(self, rubric: Rubric, answer: Answer[Grade]) -> Score:
        grade, points = answer.value, [criterion.points for criterion in rubric.criteria]
        if self.config.grading_mode == "rating":
            reward = share = (grade and grade.score) or 0.0
        else:
            reward, share = _paid(points, [each.met for each in grade.criteria] if grade else [None] * len(points))
        logs = {
            "failure_rate": grade.failures / max(len(grade.criteria), 1) if grade else float(bool(answer.failure)),
            "judge_tokens": float(grade.prompt_tokens + grade.completion_tokens if grade else 0),
        }
        return Score(reward, share, logs)


def configured_grader(judge: Judge, config: PolicyRewardConfig) -> Grader:
    return Grader(
        judge.client,
        model_asker(judge, config)[1],
        mode=config.grading_mode,
        per_call=config.criteria_per_call,
        retries=config.genrm_parse_retries,
        retry_sleep_s=config.genrm_parse_retry_sleep_s,
        log=config.debug_logging,
    )


async def grade_in_time(grader: Grader, calls: JudgeCalls, prompt: Prompt, text: str, rubric: Rubric) -> Answer[Grade]:
    """The answer is a failure only if nothing of the grade could be read."""

    async def call(slot: Slot) -> Answer[Grade]:
        grade = await grader.ask(prompt, [Message("assistant", text)], rubric, slot=slot)
        failure, said = grade.loss or (None, "")
        return Answer(grade, failure and failure.value, Completion(detail=said[-200:]), grade.calls)

    return await calls.ask_in_time(call, prompt.conversation)


def _paid(points: Sequence[float], met: Sequence[bool | None]) -> tuple[float, float]:
    """The reward, and its place from 0 to 1 between the worst and the best, which dynamic filtering needs."""
    earned = sum(own for own, is_met in zip(points, met, strict=True) if (own < 0 if is_met is None else is_met))
    best, worst = sum(own for own in points if own > 0), sum(own for own in points if own < 0)
    share = (earned - worst) / (best - worst)
    return earned / best if best else share, share


def rubric_or_default(
    given: Any, default: Rubric | None, config: PolicyRewardConfig, place: str = "A row's rubric"
) -> Rubric:
    if not is_empty(given):
        return Rubric.of(given, place, pitfalls=config.pitfalls)
    if default is None:
        raise RubricRMError(
            f"{place} is missing. Put criteria in a `rubrics` column, name their column with --data.label_key, or give "
            "one rubric for all prompts with --judge.rubric_file."
        )
    return default
