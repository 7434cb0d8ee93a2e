"""Calls to a judge that a training run depends on: in the order of their groups, and asked again in an outage."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rubric_rm.clients.base import Completion, back_off
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure, Prompt
from rubric_rm.judging.asking import DEADLINE, Answer, Answerer, Slot
from rubric_rm.judging.judge import Judge
from rubric_rm.policy_rewards.config import PolicyRewardConfig

A = TypeVar("A", bound=Answerer)
_Call = Callable[[Slot], Awaitable[Answer[Any]]]
# The text that a judge is shown can cause any failure but these.
NO_ANSWER = (Failure.UNREACHABLE.value, DEADLINE)
_SECONDS_BETWEEN_WARNINGS = 60
_FEWEST_UNANSWERED = 8
# Outputs that are unreadable take the most tries, so a healthy batch ends with all its hard prompts in a row.
_FEWEST_PROMPTS = 64

logger = logging.getLogger("rubric_rm.policy_rewards")


class JudgeCalls:
    """`judge` is the given one with the config's settings. If `waits`, it asks again for a call that is lost.

    Use it on the clients' loop only.
    """

    def __init__(self, judge: Any, config: PolicyRewardConfig, *, waits: bool = True) -> None:
        judge = Judge.of(judge)
        chosen = config.model_dump(include={"max_new_tokens", "temperature", "top_p"}, exclude_none=True)
        self.judge: Judge = judge.using(
            sampling=replace(judge.sampling, **chosen),
            reask=config.genrm_parse_retries,
            reask_sleep_s=config.genrm_parse_retry_sleep_s,
            log=config.debug_logging,
        )
        self._patience_s = min(config.outage_timeout_s, config.judge_timeout_s / 2) if waits else 0
        self._config, self._slots = config, _PrioritySemaphore(judge.concurrency)
        self._ranks = itertools.count()
        self._warned = self._last_success = -math.inf
        # The failures since the last usable answer.
        self._failures = self._unanswered = 0
        self._prompts: set[int] = set()
        # What to tell the user, while the judge has given nothing usable for `outage_timeout_s`.
        self.outage: str | None = None

    def watched(self, answerer: A, prompt: Prompt, *, has_deadline: bool = True) -> A:
        """A judge or grader for the questions about one prompt. Each has `judge_timeout_s`, if it `has_deadline`."""
        ask = self._ask_in_time if has_deadline else self._ask
        return answerer.using(through=partial(ask, prompt.conversation, next(self._ranks)))

    async def _ask(self, prompt: Hashable, rank: int, call: _Call) -> Answer[Any]:
        """The client has made its own retries. Here a lost call goes on until the patience ends or the run stops."""
        started, slot = time.monotonic(), partial(self._slots.holding, rank)
        try:
            answer = await call(slot)
            attempt, until = 0, time.monotonic() + self._patience_s
            while answer.failure == Failure.UNREACHABLE and not self.outage and time.monotonic() < until:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(back_off(attempt), until - time.monotonic())
                attempt, answer = attempt + 1, await call(slot)
        except RubricRMError as error:
            self.outage = str(error)
            raise
        if answer.failure:
            self._failed(answer.failure, answer.detail[-200:], prompt, started)
        else:
            self._prompts.clear()
            self._failures, self._unanswered, self._last_success, self.outage = 0, 0, time.monotonic(), None
        return answer

    async def _ask_in_time(self, prompt: Hashable, rank: int, call: _Call) -> Answer[Any]:
        try:
            return await asyncio.wait_for(self._ask(prompt, rank, call), self._config.judge_timeout_s)
        except asyncio.TimeoutError:
            return self.timed_out()

    def timed_out(self) -> Answer[Any]:
        """The answer to a call that its caller has given up on after `judge_timeout_s`."""
        seconds = self._config.judge_timeout_s
        detail = f"no judgment within judge_timeout_s, {seconds:g} s"
        self._failed(DEADLINE, detail, None, time.monotonic() - seconds)
        return Answer(None, DEADLINE, Completion(detail=detail))

    def require_judge(self, since: float = math.inf) -> None:
        """Raise in an outage. An answer `since` a group began shows that only some of its calls are being lost."""
        if self.outage and self._last_success < since:
            raise RubricRMError(self.outage)

    def _failed(self, failure: str, detail: str, prompt: Hashable, started: float) -> None:
        now = time.monotonic()
        if not self._failures:
            self._since = max(started, self._last_success)
        self._failures += 1
        if failure in NO_ANSWER:
            self._unanswered += 1
        elif len(self._prompts) < _FEWEST_PROMPTS:
            self._prompts.add(hash(prompt))
        is_widespread = self._unanswered >= _FEWEST_UNANSWERED or len(self._prompts) >= _FEWEST_PROMPTS
        if is_widespread and now - self._since >= self._config.outage_timeout_s:
            self.outage = (
                f"The judge {self.judge.name} has given nothing usable for {now - self._since:.0f} s, {self._failures} "
                f"calls in a row (the last: {failure}, {detail!r}). Check that it is running, and that its context, "
                "the format and max_new_tokens suit the task."
            )
        # A trainer's own figures leave out the groups that dynamic filtering drops, which are those that failed.
        if now - self._warned > _SECONDS_BETWEEN_WARNINGS:
            self._warned = now
            logger.warning("A judgment failed (%s, %r). This is said once a minute at most.", failure, detail)


class _PrioritySemaphore:
    """Lets the oldest group's calls go first. In order of arrival, a shuffled batch's would all end together."""

    def __init__(self, value: int) -> None:
        self._free = value
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def holding(self, rank: int) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            admitted = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (rank, next(self._arrivals), admitted))
            try:
                await admitted
            except asyncio.CancelledError:
                if not admitted.cancelled():
                    self._release()
                raise
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        while self._waiting:
            admitted = heapq.heappop(self._waiting)[2]
            if not admitted.done():
                admitted.set_result(None)
                return
        self._free += 1
