"""The rewards that have one pair judged in both orders: a response against a baseline, and a writer's rubric."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from operator import sub
from statistics import fmean
from typing import Any

from rubric_rm.clients import Completion
from rubric_rm.core.episode import OWN_ROLES, Episode, Message, answer_of, is_silent
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import without_end_tokens
from rubric_rm.core.messages import read_cell
from rubric_rm.core.pair import Prompt
from rubric_rm.formats.builtin.rubric import SHARED_RUBRIC
from rubric_rm.judging.asking import Answer
from rubric_rm.judging.schedules import Schedule, broken_tie
from rubric_rm.policy_rewards.base import Judged, Label, PairReward, Say, Task, warn_once
from rubric_rm.policy_rewards.calls import NO_ANSWER
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.rewards.scoring import Score

_WIDEST_GAP = 4
_PAIR_COLUMNS = ("prompt", "chosen", "rejected")
_HARMLESS_RUBRIC = "1. Answers the request correctly."


class _BothOrders(PairReward):
    """One order alone would show the judge's liking for a side."""

    def calls(self, label: Any, samples: int) -> int:
        return samples * self._schedule.calls(self._judge.scores_responses)

    @property
    def _schedule(self) -> Schedule:
        return Schedule("circular", 2, self.config.num_judges_per_comparison)

    async def _leads(self, task: Task, first: Episode, second: Episode) -> Answer[list[float]]:
        """By how much `first` leads in each comparison, from -1 to +1. If any call fails, all of it does."""
        with closing(self._tournament(task, self._schedule)) as tournament:
            tournament.enter(0, first)
            tournament.enter(1, second)
            standings = await tournament.standings()
        # A lost call is the one to report, and after that any other failure.
        told = min(standings.answers, key=lambda answer: (answer.failure not in NO_ANSWER, not answer.failure))
        cost = Completion(text=told.detail, prompt_tokens=sum(answer.tokens for answer in standings.answers))
        if told.failure:
            return Answer(None, told.failure, cost)
        if standings.singles:
            return Answer([2 * self._judge.chance(sub(*standings.scores)) - 1], None, cost)
        leads = [(-1) ** each.response_i * sub(*broken_tie(each)) / _WIDEST_GAP for each in standings.comparisons]
        return Answer(leads, None, cost)

    async def _judged(self, answer: Answer[Any], score: Score, control: Callable[[], Awaitable[Any]]) -> Judged:
        is_scored = not answer.failure or await self._is_at_fault([answer.failure], control)
        logs = {"failure_rate": float(bool(answer.failure)), "judge_tokens": float(answer.tokens)}
        details = {"reason": answer.detail, "failure": answer.failure}
        return Judged(score._replace(logs=score.logs | logs), details, is_scored)


class BaselineReward(_BothOrders):
    """+1 for beating the label's response in both orders. -1 for losing in both, silence or breaking the judge."""

    _TRIAL = ("It is five.", ["It is four."])

    def task(self, prompt: Prompt, label: Label, say: Say = warn_once) -> Task:
        return super().task(prompt, label, say)._replace(target=_read_baseline(label.value))

    async def _judge_one(self, task: Task, response: Episode) -> Judged:
        # A judge that likes brevity would pay for saying nothing.
        answer = Answer([-1.0]) if is_silent(response) else await self._leads(task, response, task.target)
        reward = round(min(max(fmean(answer.value or [-1]), -1.0), 1.0), 12)
        score = Score(reward, (reward + 1) / 2, {"win_rate": float(reward > 0) if reward else 0.5})
        # The control is short, so that filling the room beside a long baseline cannot cancel a loss.
        control = (Message("assistant", f"{answer_of(task.target)[:20]}..."),)
        judged = await self._judged(answer, score, partial(self._leads, task, control, task.target))
        judged.score.logs["broke_judge"] = float(bool(answer.failure) and judged.is_scored)
        return judged


def _read_baseline(label: object) -> Episode:
    """A string, or a list of messages that ends in the response, as a prepared folder's `chosen` column does.

    It comes from a file, where a lone closing mark ends thinking.
    """
    said = label if isinstance(label, list) else [label]
    if said and all(isinstance(message, dict) for message in said):
        # The response is all that follows the last user turn, tool calls and results included.
        turns = read_cell(said, "assistant")
        asked = (index + 1 for index, turn in enumerate(turns) if turn.role not in (*OWN_ROLES, "tool"))
        baseline = turns[max(asked, default=0) :]
    else:
        is_text = said and isinstance(said[-1], str | int | float)
        baseline = read_cell(without_end_tokens(str(said[-1])), "assistant") if is_text else ()
    if is_silent(baseline):
        raise RubricRMError(f"The baseline is {label!r:.60}. Give a response to compare with, in --data.label_key.")
    return baseline


class WriterReward(_BothOrders):
    """1 for a rubric with which the judge picks the preferred response in both orders, and otherwise 0."""

    _TRIAL = ({"prompt": "Add 2 and 2.", "chosen": "4", "rejected": "5"}, ["<rubric>Says that it is four.</rubric>"])

    def __init__(self, judge: Any, config: PolicyRewardConfig) -> None:
        super().__init__(
            judge, config.model_copy(update={"verdict_probabilities": False, "num_judges_per_comparison": 1})
        )
        self._judge.check_rubric("")
        self._in_flight: dict[Task, asyncio.Task[Answer[list[float]]]] = {}

    def task(self, prompt: Prompt, label: Label, say: Say = warn_once) -> Task:
        row = label.value
        if not (isinstance(row, Mapping) and all(map(row.get, _PAIR_COLUMNS))):
            raise RubricRMError(f"The label is {row!r:.60}, and no pair. Use --remote_rm_url writer, by that name.")
        responses = tuple(read_cell(row[side], "assistant") for side in ("chosen", "rejected"))
        return Task(Prompt(read_cell(row["prompt"], "user"), rubric=_HARMLESS_RUBRIC), responses)

    async def _judge_one(self, task: Task, response: Episode) -> Judged:
        rubric = SHARED_RUBRIC.read_rubric(answer_of(response))
        answer = await self._shared(Task(replace(task.prompt, rubric=rubric), task.target)) if rubric else Answer()
        accuracy = fmean(lead > 0 for lead in answer.value or [0])
        paid, logs = float(accuracy == 1), {"accuracy": accuracy, "format": float(rubric is not None)}
        return await self._judged(answer, Score(paid, paid, logs), partial(self._shared, task))

    async def _shared(self, task: Task) -> Answer[list[float]]:
        """A prompt's samples arrive together, and those with equal rubrics share their calls."""
        if task in self._in_flight:
            answer = await asyncio.shield(self._in_flight[task])
            return replace(answer, completion=Completion(text=answer.detail))
        call = self._in_flight[task] = asyncio.create_task(self._leads(task, *task.target))
        call.add_done_callback(lambda _: self._in_flight.pop(task))
        return await asyncio.shield(call)


def writer_sample(row: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The chat that asks for a rubric, which holds neither response, and the pair as its label."""
    if row.get("images"):
        raise RubricRMError("A rubric writer's judge is shown no images, so it would be blind. Use text pairs.")
    if not all(map(row.get, ("transcript", *_PAIR_COLUMNS))):
        raise RubricRMError("A rubric writer trains on a folder from `rubric-rm prepare --format shared-rubric`.")
    roles = [turn["role"] for turn in row["transcript"]]
    return row["transcript"][: roles.index("assistant")], {column: row[column] for column in _PAIR_COLUMNS}
