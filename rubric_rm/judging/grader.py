"""A client plus a way of asking: the grader of one response against weighted criteria."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_args

from rubric_rm.clients import Client, Completion, Request, Sampling, load_client
from rubric_rm.clients.base import DEFAULT_MAX_NEW_TOKENS, require_at_least
from rubric_rm.clients.loop import on_client_loop, run_sync
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.core.pair import Message, Prompt, Turns, as_messages
from rubric_rm.core.rubric import MAX_CRITERIA, Criterion, Rubric
from rubric_rm.formats import grading
from rubric_rm.formats.grading import HIGHEST_RATING, LOWEST_RATING, Chat, GradedResponse, GraderReply
from rubric_rm.judging.asking import Answer, Asker, Slot

Mode = Literal["criteria", "rating"]


@dataclass(frozen=True)
class CriterionGrade:
    """`met` is None where there is no verdict. `failure` then says why, and `reason` holds what came back instead."""

    criterion: Criterion
    met: bool | None
    reason: str = ""
    failure: Failure | None = None


@dataclass(frozen=True, kw_only=True)
class Grade:
    """One response's result on a rubric.

    `score` is HealthBench's, unclipped, or the rating scaled from 0 to 1. It is None if anything failed, for the first
    reason in `failure`, and also if no criterion has positive points. `bounds` are the scores if all that failed went
    against the response, and for it. A rating has a `reason`, and no `criteria`.
    """

    score: float | None
    bounds: tuple[float, float] | None
    criteria: tuple[CriterionGrade, ...] = ()
    rating: int | None = None
    reason: str = ""
    failure: Failure | None = None
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def failures(self) -> int:
        """How many criteria have no verdict. A failed rating counts once."""
        return sum(grade.met is None for grade in self.criteria) if self.criteria else int(self.rating is None)

    @property
    def loss(self) -> tuple[Failure, str] | None:
        """Where nothing at all could be read: the first failure, and what came back instead."""
        first = self.criteria[0] if self.criteria else self
        return (first.failure, first.reason) if first.failure and self.failures >= len(self.criteria) else None

    def to_json(self) -> dict[str, Any]:
        """As a line of `grades.jsonl` has it."""
        criteria = [
            g.criterion.to_json() | {"met": g.met, "reason": g.reason, "failure": g.failure and g.failure.value}
            for g in self.criteria
        ]
        failure = self.failure and self.failure.value
        rating = {} if criteria else {"rating": self.rating, "reason": self.reason, "failure": failure}
        return {"score": self.score, "criteria": criteria, "failures": self.failures, "bounds": self.bounds, **rating}


class Grader:
    """Grades one response against a rubric.

    >>> grader = Grader.load("http://localhost:8000/v1")
    >>> grader.grade("What is 7 x 8?", "56", [{"criterion": "Says 56", "points": 5}]).score
    1.0

    `mode` is `criteria`, for a verdict on each with `per_call` of them in a call, or `rating`, for one rating of the
    whole. A reply that cannot be read is asked for `retries` more times.
    """

    def __init__(
        self,
        client: Client,
        sampling: Sampling | None = None,
        *,
        mode: Mode = "criteria",
        per_call: int = 1,
        retries: int = 0,
        retry_sleep_s: float = 0,
        log: bool = False,
    ) -> None:
        check_mode(mode, per_call)
        require_at_least("--reask", retries, 0)
        self.sampling, self.mode, self.per_call = sampling or Sampling(), mode, min(per_call, MAX_CRITERIA)
        self.client, self.retries = client, retries
        self.asker = Asker(client, retries=retries, retry_sleep_s=retry_sleep_s, log=log)

    @classmethod
    def load(
        cls,
        judge: str | os.PathLike[str],
        *,
        mode: Annotated[
            Mode,
            options.mode("`criteria` asks for a verdict on each criterion, and `rating` for one number from 1 to 10."),
        ] = "criteria",
        per_call: Annotated[int, options.Option("N", "How many criteria one call asks about.", least=1)] = 1,
        reask: options.Reask = 0,
        max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
        temperature: options.Temperature = 0.0,
        top_p: options.TopP = 1.0,
        seed: options.Seed = 0,
        **client_options: Annotated[Any, options.OptionsOf(load_client)],
    ) -> Grader:
        """Load a model as `Judge.load` does. There, as here, `retries` are for lost calls, and `reask` for replies."""
        check_mode(mode, per_call)
        sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
        return cls(load_client(judge, **client_options), sampling, mode=mode, per_call=per_call, retries=reask)

    def grade(self, prompt: Turns, response: Turns, rubric: Any, *, images: Sequence[Any] = ()) -> Grade:
        """`prompt` and `response` are strings or lists of messages. `rubric` is anything that `Rubric.of` reads."""
        return run_sync(self.agrade(prompt, response, rubric, images=images))

    async def agrade(self, prompt: Turns, response: Turns, rubric: Any, *, images: Sequence[Any] = ()) -> Grade:
        """`grade`, to be awaited. Gather many of these: the client bounds and batches the calls."""
        turns = as_messages(response, "assistant", "response")
        return await on_client_loop(self.ask(Prompt.of(prompt, images), turns, Rubric.of(rubric)))

    async def ask(
        self, prompt: Prompt, response: Sequence[Message], rubric: Rubric, *, vote: int = 0, slot: Slot = nullcontext
    ) -> Grade:
        """`agrade` for what is already read. Each call holds a `slot`. Grades that differ in `vote` are resamples."""
        # Written out only once a call has its slot, since thousands may be waiting.
        shown = cache(lambda: GradedResponse(prompt, response, self.client.special_tokens()))

        async def call(chat: Callable[[], Chat], read: Callable[[str, str], list[GraderReply]]) -> _Call:
            replies: list[GraderReply] = []

            def whole(reply: Completion) -> bool | None:
                # The last answer counts, and in an output that was cut short it may be a draft.
                if reply.failure and not reply.text.rstrip().endswith("</answer>"):
                    return None
                latest = read(reply.full_text, reply.prompt)
                replies[:] = [a if a.value is not None else b for a, b in zip(replies or latest, latest, strict=True)]
                return all(reply.value is not None for reply in replies) or None

            answer = await self.asker.ask(lambda: Request(chat(), self.sampling, vote, prompt.images), whole, slot=slot)
            return _Call(replies, answer)

        if self.mode == "rating":
            return _rated(await call(lambda: shown().for_rating(rubric), lambda *r: [grading.read_rating(*r)]))

        async def about(group: Sequence[Criterion]) -> _Call:
            if self.per_call == 1:
                return await call(lambda: shown().about(group[0].text), lambda *r: [grading.read_criterion(*r)])
            texts = [criterion.text for criterion in group]
            return await call(lambda: shown().about_each(texts), lambda t, p: grading.read_criteria(t, len(texts), p))

        groups = [rubric.criteria[at : at + self.per_call] for at in range(0, len(rubric.criteria), self.per_call)]
        tasks = [asyncio.ensure_future(about(group)) for group in groups]
        try:
            return _scored(rubric, groups, await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        """Free the connections or the weights."""
        self.client.close()

    def __enter__(self) -> Grader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Grader({self.client.name!r}, mode={self.mode!r}, per_call={self.per_call})"


def check_mode(mode: str, per_call: int) -> None:
    if mode not in get_args(Mode):
        raise RubricRMError(f"--mode is {mode!r:.40}. Use criteria or rating.")
    require_at_least("--per-call", per_call, 1)
    if mode == "rating" and per_call != 1:
        raise RubricRMError("A rating covers the whole rubric in one call. Drop --per-call, or --mode rating.")


@dataclass
class _Call:
    replies: list[GraderReply]  # empty if no reply came whole
    answer: Answer[bool]

    def outcome(self, index: int) -> tuple[Any, str, Failure | None]:
        if self.replies and (reply := self.replies[index]).value is not None:
            return reply.value, reply.reason, None
        completion = self.answer.completion
        return None, completion.full_text or completion.detail, Failure(self.answer.failure)


def _cost(calls: Sequence[_Call]) -> dict[str, Any]:
    return {
        "calls": sum(call.answer.calls for call in calls),
        "prompt_tokens": sum(call.answer.completion.prompt_tokens for call in calls),
        "completion_tokens": sum(call.answer.completion.completion_tokens for call in calls),
    }


def _rated(call: _Call) -> Grade:
    rating, reason, failure = call.outcome(0)
    score = None if rating is None else (rating - LOWEST_RATING) / (HIGHEST_RATING - LOWEST_RATING)
    bounds = (0.0, 1.0) if score is None else (score, score)
    return Grade(score=score, bounds=bounds, rating=rating, reason=reason, failure=failure, **_cost([call]))


def _scored(rubric: Rubric, groups: Sequence[Sequence[Criterion]], calls: Sequence[_Call]) -> Grade:
    grades = tuple(
        CriterionGrade(criterion, *call.outcome(index))
        for group, call in zip(groups, calls, strict=True)
        for index, criterion in enumerate(group)
    )
    failure = next((grade.failure for grade in grades if grade.failure), None)
    low = rubric.score([g.criterion.points < 0 if g.met is None else g.met for g in grades])
    high = rubric.score([g.criterion.points > 0 if g.met is None else g.met for g in grades]) if failure else low
    bounds = None if low is None or high is None else (low, high)
    return Grade(score=None if failure else low, bounds=bounds, criteria=grades, failure=failure, **_cost(calls))
