"""The reward for a model that writes rubrics: whether a fixed judge that is given one finds the preferred response."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from rubric_rm.clients.loop import on_client_loop
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.formats.builtin.rubric import SHARED_RUBRIC
from rubric_rm.judging.asking import Answer
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.policy_rewards.calls import JudgeCalls
from rubric_rm.policy_rewards.cohort.grading import PairScores, pair_scorer
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.rewards.scoring import Score

_PAIR_COLUMNS = ("prompt", "chosen", "rejected")


def writer_sample(row: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The chat that asks for a rubric, which holds neither response, and the pair as its label."""
    if row.get("images"):
        raise RubricRMError("OpenRLHF sends no images to a reward file, so the judge would be blind. Use text pairs.")
    if not all(map(row.get, ("transcript", *_PAIR_COLUMNS))):
        raise RubricRMError("A rubric writer trains on a folder from `rubric-rm prepare --format shared-rubric`.")
    roles = [turn["role"] for turn in row["transcript"]]
    return row["transcript"][: roles.index("assistant")], {column: row[column] for column in _PAIR_COLUMNS}


def read_pair(label: Any, rubric: str) -> Pair:
    if not (isinstance(label, Mapping) and all(map(label.get, _PAIR_COLUMNS))):
        raise RubricRMError(f"The label is {label!r:.60}, and no pair. Use --remote_rm_url writer, by that name.")
    return Pair.of(label["prompt"], label["chosen"], label["rejected"], "A", rubric=rubric)


class WriterReward:
    """1 for a rubric with which the judge picks the preferred response in both orders, and otherwise 0.

    One order would pay a rubric that only says which letter to answer.
    """

    def __init__(self, judge: PairJudge, config: PolicyRewardConfig) -> None:
        traits_of(judge).check_rubric("")
        self._calls = JudgeCalls(judge, config)
        self._scorer = pair_scorer(judge, config.model_copy(update={"verdict_probabilities": False}))
        self._in_flight: dict[Pair, asyncio.Task[Answer[PairScores]]] = {}

    async def areward(self, prompt: str, output: str, label: Any) -> Score:
        rubric = SHARED_RUBRIC.read_rubric(output, prompt)
        answers = await on_client_loop(self._both_orders(read_pair(label, rubric))) if rubric else []
        wins = [
            bool(answer.value and answer.value[place] > answer.value[1 - place]) for place, answer in enumerate(answers)
        ]
        paid = float(wins == [True, True])
        logs = {
            "accuracy": sum(wins) / 2,
            "format": float(rubric is not None),
            "failure_rate": sum(answer.failure is not None for answer in answers) / 2,
            "judge_tokens": float(sum(answer.tokens for answer in answers)),
        }
        return Score(paid, paid, logs)

    async def _both_orders(self, pair: Pair) -> list[Answer[PairScores]]:
        answers = await asyncio.gather(*map(self._shared, (pair, pair.swapped())))
        if any(answer.failure for answer in answers):
            self._calls.require_judge()
        return answers

    async def _shared(self, pair: Pair) -> Answer[PairScores]:
        """A prompt's samples arrive together, and those with equal rubrics share their calls."""
        if pair in self._in_flight:
            answer = await asyncio.shield(self._in_flight[pair])
            return Answer(answer.value, answer.failure)
        call = self._calls.ask_in_time(partial(self._scorer.score, pair, 0, None), pair.conversation)
        task = self._in_flight[pair] = asyncio.create_task(call)
        task.add_done_callback(lambda _: self._in_flight.pop(pair))
        return await asyncio.shield(task)
