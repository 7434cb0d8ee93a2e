"""Calls to a judge that a training run depends on: in the order of their cohorts, and watched for an outage."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rubric_rm.clients import Sampling
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.judging.asking import Answer, Asker, Slot
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.policy_rewards.config import PolicyRewardConfig

T = TypeVar("T")
_SECONDS_BETWEEN_WARNINGS = 60

logger = logging.getLogger("rubric_rm.policy_rewards")


def model_asker(judge: Judge, config: PolicyRewardConfig) -> tuple[Asker, Sampling]:
    """How `config` has the judge's model asked."""
    retries, sleep_s = config.genrm_parse_retries, config.genrm_parse_retry_sleep_s
    asker = judge._asker.with_options(retries=retries, retry_sleep_s=sleep_s, log=config.debug_logging)
    chosen = config.model_dump(include={"max_new_tokens", "temperature", "top_p"}, exclude_none=True)
    return asker, replace(judge.sampling, **chosen)


class JudgeCalls:
    """Use it on the clients' loop only."""

    def __init__(self, judge: PairJudge, config: PolicyRewardConfig) -> None:
        self._config, self._watch = config, OutageWatch(judge.name, config.outage_timeout_s)
        self._slots = PrioritySemaphore(traits_of(judge).concurrency)
        self._warned = -float("inf")

    async def ask(self, call: Callable[[Slot], Awaitable[Answer[T]]], prompt: Hashable, *, rank: int = 0) -> Answer[T]:
        """`prompt` is what the policy was asked. Of the calls that wait, those of the lowest `rank` go first."""
        started = time.monotonic()
        try:
            answer = await call(partial(self._slots.holding, rank))
        except RubricRMError as error:
            self._watch.message = str(error)
            raise
        if answer.failure:
            detail = answer.completion.detail or repr(answer.completion.text[-200:])
            self._failed(answer.failure, detail, prompt, started)
        else:
            self._watch.succeeded()
        return answer

    async def ask_in_time(self, call: Callable[[Slot], Awaitable[Answer[T]]], prompt: Hashable) -> Answer[T]:
        """`ask`, for a call that has `judge_timeout_s` to itself."""
        try:
            return await asyncio.wait_for(self.ask(call, prompt), self._config.judge_timeout_s)
        except asyncio.TimeoutError:
            return self.timed_out()

    def timed_out(self) -> Answer[Any]:
        """The answer to a call that its caller has given up on after `judge_timeout_s`."""
        seconds = self._config.judge_timeout_s
        self._failed(DEADLINE, f"no judgment within judge_timeout_s, {seconds:g} s", None, time.monotonic() - seconds)
        return Answer(failure=DEADLINE)

    @property
    def outage(self) -> str | None:
        return self._watch.message

    def require_judge(self) -> None:
        if self.outage:
            raise RubricRMError(self.outage)

    def _failed(self, failure: str, detail: str, prompt: Hashable, started: float) -> None:
        self._watch.failed(failure, detail, prompt, started)
        # A trainer's own figures leave out the cohorts that dynamic filtering drops, which are those that failed.
        if time.monotonic() - self._warned > _SECONDS_BETWEEN_WARNINGS:
            self._warned = time.monotonic()
            logger.warning("A judgment failed (%s, %s). This is said once a minute at most.", failure, detail)


class PrioritySemaphore:
    """Lets the oldest cohort's calls go first. In order of arrival, a shuffled batch's would all end together."""

    def __init__(self, value: int) -> None:
        self._free = value
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def holding(self, rank: int) -> AsyncIterator[None]:
        await self.acquire(rank)
        try:
            yield
        finally:
            self.release()

    async def acquire(self, rank: int) -> None:
        """Wait for a place. The lowest `rank` gets the next."""
        if self._free:
            self._free -= 1
            return
        admitted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), admitted))
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            admitted = heapq.heappop(self._waiting)[2]
            if not admitted.done():
                admitted.set_result(None)
                return
        self._free += 1


DEADLINE = "deadline"
# What the text that a judge is shown can cause. No answer at all is always put down to the judge.
TEXT_FAILURES = frozenset(failure.value for failure in Failure if failure is not Failure.UNREACHABLE)
_FEWEST_UNANSWERED = 8
# Outputs that are unreadable take the most tries, so a healthy batch ends with all its hard prompts in a row.
_FEWEST_PROMPTS = 64


class OutageWatch:
    """Follows the failures since the last usable judgment."""

    def __init__(self, judge: str, patience_s: float) -> None:
        self._judge, self._patience_s = judge, patience_s
        self._prompts: set[int] = set()
        self.succeeded()
        self._last_success = -float("inf")

    def succeeded(self) -> None:
        self._prompts.clear()
        self._failures = self._unanswered = 0
        self._last_success = time.monotonic()
        # What to tell the user while the outage lasts.
        self.message: str | None = None

    def failed(self, failure: str, detail: str, prompt: Hashable, started: float) -> None:
        if not self._failures:
            self._since = max(started, self._last_success)
        self._failures += 1
        if failure in (Failure.UNREACHABLE.value, DEADLINE):
            self._unanswered += 1
        elif len(self._prompts) < _FEWEST_PROMPTS:
            self._prompts.add(hash(prompt))
        seconds = time.monotonic() - self._since
        is_widespread = self._unanswered >= _FEWEST_UNANSWERED or len(self._prompts) >= _FEWEST_PROMPTS
        if is_widespread and seconds >= self._patience_s:
            self.message = (
                f"The judge {self._judge} has given nothing usable for {seconds:.0f} s, {self._failures} calls in a "
                f"row (the last: {failure}, {detail}). Check that it is running, and that its context, the format "
                "and max_new_tokens suit the task."
            )
