"""The routes for anyone's program: `/judge` compares two responses, and `/grade` holds one against criteria."""

from __future__ import annotations

from copy import copy
from typing import Any, TypeVar

from rubric_rm.clients import Completion
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Message, Prompt
from rubric_rm.core.rubric import Rubric, is_empty
from rubric_rm.judging.asking import UNREACHABLE, Answer, Slot
from rubric_rm.judging.comparison import Comparison, compare
from rubric_rm.judging.grader import Grade, Grader
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge
from rubric_rm.policy_rewards.calls import JudgeCalls, model_asker
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.serving import wire
from rubric_rm.serving.admission import Refusal, as_bad_request

T = TypeVar("T")
_REPLY = ("verdict", "probability", "rubric", "reasoning", "swapped", "votes", "failure", "detail")


class PlainRoutes:
    def __init__(self, judge: PairJudge, config: PolicyRewardConfig) -> None:
        if isinstance(judge, Judge):
            judge = copy(judge)
            judge.sampling = model_asker(judge, config)[1]
        self._judge, self._config, self._calls = judge, config, JudgeCalls(judge, config)
        self._criteria = config.default_rubric() if config.rubric_file else config.rubric

    @property
    def outage(self) -> str | None:
        return self._calls.outage

    async def judge(self, body: wire.JudgePair, asked: Prompt) -> dict[str, Any]:
        pair = asked.pair(wire.said(body.a), wire.said(body.b))

        async def call(slot: Slot) -> Answer[Comparison]:
            async with slot():
                result = await compare(
                    self._judge, pair, body.both_orders, body.votes, probabilities=body.probabilities, balanced=True
                )
            return Answer(result, result.failure and result.failure.value, Completion(detail=result.detail))

        result = self._answered(await self._calls.ask_in_time(call, asked.conversation))
        return {name: getattr(result, name) for name in _REPLY} | {"rubric": result.rubric or asked.rubric or ""}

    async def grade(self, body: wire.GradeResponse, asked: Prompt) -> dict[str, Any]:
        judge, config = self._judge, self._config
        if not isinstance(judge, Judge) or judge.is_scalar:
            raise Refusal(422, f"Criteria are graded by a language model, and {judge.name} is none. Use /judge.")
        with as_bad_request():
            if is_empty(given := self._criteria if body.criteria is None else body.criteria):
                raise RubricRMError("`rubric` is missing. Give a list of criteria, or set rubric_file in --config.")
            rubric = Rubric.of(given, "`rubric`", pitfalls=config.pitfalls)
        grader = Grader(
            judge.client,
            judge.sampling,
            mode=config.grading_mode,
            per_call=config.criteria_per_call,
            retries=config.genrm_parse_retries,
            retry_sleep_s=config.genrm_parse_retry_sleep_s,
        )
        response = [Message("assistant", wire.said(body.response))]

        async def call(slot: Slot) -> Answer[Grade]:
            grade = await grader.ask(asked, response, rubric, slot=slot)
            is_lost = grade.failures == max(len(grade.criteria), 1)
            said = Completion(detail=(grade.criteria[0].reason if grade.criteria else grade.reason)[-200:])
            return Answer(grade, grade.failure.value if grade.failure and is_lost else None, said)

        grade = self._answered(await self._calls.ask_in_time(call, asked.conversation))
        return grade.to_json() | ({"note": rubric.note} if rubric.note else {})

    def _answered(self, answer: Answer[T]) -> T:
        """A reply that cannot be read is a result, with its failure named. No reply at all is worth another try."""
        if answer.value is None or answer.failure == UNREACHABLE:
            reason = ": ".join(filter(None, (answer.failure, answer.completion.detail)))
            raise Refusal(503, f"The judge {self._judge.name} gave no answer ({reason}). Try again once it is back.")
        return answer.value
