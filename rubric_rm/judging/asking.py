"""Asking a model something and reading its reply, whatever the question is about."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Generic, TypeVar

from rubric_rm.clients.base import Client, Completion, Request
from rubric_rm.clients.loop import on_client_loop
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure

T = TypeVar("T")
Reader = Callable[[Completion], T | None]
Slot = Callable[[], AbstractAsyncContextManager[None]]

UNREACHABLE = Failure.UNREACHABLE.value
# This many calls in a row, each lost after all its retries, is an outage and not bad luck.
OUTAGE_CALLS = 32
# A greedy model would only repeat its unreadable output.
_RETRY_TEMPERATURE = 0.6
_MOST_REMEMBERED = 8192
_CALLS_BETWEEN_PAUSES = 64

logger = logging.getLogger("rubric_rm.policy_rewards")


@dataclass(frozen=True)
class Answer(Generic[T]):
    """What was read, or why nothing was. `completion` is the last of the `calls`, and counts the tokens of all."""

    value: T | None = None
    failure: str | None = None
    completion: Completion = field(default_factory=Completion)
    calls: int = 0

    @property
    def tokens(self) -> int:
        return self.completion.prompt_tokens + self.completion.completion_tokens


class Asker:
    """Sends a request, asks again while the reply is unreadable, and counts what fails.

    The client below it retries a lost connection, and may keep completions on disk.
    """

    def __init__(self, client: Client, *, retries: int = 0, retry_sleep_s: float = 0, log: bool = False) -> None:
        self.client, self._tries, self._retry_sleep_s, self._logs = client, retries + 1, retry_sleep_s, log
        self.failures: Counter[str] = Counter()
        self._remembered: OrderedDict[str, asyncio.Task[Completion]] = OrderedDict()

    def with_options(self, **options: Any) -> Asker:
        """Another asker, which shares with this one what is asked once."""
        other = Asker(self.client, **options)
        other._remembered = self._remembered
        return other

    async def ask(
        self, build: Callable[[], Request], read: Reader[T], *, once: bool = False, slot: Slot = nullcontext
    ) -> Answer[T]:
        """Each try holds a `slot`, and the request is built only then, since thousands may be waiting.

        With `once`, all who ask the same share one call, whose tokens count for the first of them.
        """
        completion = Completion()
        for tried in range(self._tries):
            if tried:
                await asyncio.sleep(self._retry_sleep_s)
            async with slot():
                request = self._for_try(build(), tried) if self._tries > 1 else build()
                reply = await (on_client_loop(self._send_once(request)) if once else self.client.complete(request))
            if self._logs:
                logger.warning("The judge was shown %r and wrote %r", request.messages, reply.full_text)
            completion = reply.after(completion) if tried else reply
            if reply.failure not in (None, Failure.TRUNCATED):
                break
            if (value := read(reply)) is not None:
                return Answer(value, None, completion, tried + 1)
        self.failures[failure := (completion.failure or Failure.UNPARSABLE).value] += 1
        return Answer(None, failure, completion, tried + 1)

    def _for_try(self, request: Request, tried: int) -> Request:
        sampling = request.sampling
        if tried and not sampling.temperature:
            sampling = replace(sampling, temperature=_RETRY_TEMPERATURE)
        return replace(request, sampling=sampling, vote=request.vote * self._tries + tried)

    async def _send_once(self, request: Request) -> Completion:
        key = request.digest
        if is_first := key not in self._remembered:
            self._remembered[key] = asyncio.create_task(self.client.complete(request))
            self._remembered[key].add_done_callback(lambda call: self._forget_failure(key, call))
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.popitem(last=False)
        self._remembered.move_to_end(key)
        # Shielded, so that one caller's deadline does not end the call for the others.
        completion = await asyncio.shield(self._remembered[key])
        return completion if is_first else replace(completion, prompt_tokens=0, completion_tokens=0)

    def _forget_failure(self, key: str, call: asyncio.Task[Completion]) -> None:
        if call.cancelled() or call.exception() or call.result().failure is Failure.UNREACHABLE:
            self._remembered.pop(key, None)


def outage(name: str, detail: str, role: str = "judge") -> RubricRMError:
    return RubricRMError(
        f"The {role} {name} is unreachable ({detail}). Its answers so far are saved: run the same command to "
        "resume once it is back. If it is only slow, raise --timeout or lower --concurrency."
    )


async def work_through(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    """Start `work` on the items in order. The first error ends all of it."""
    waiting = iter(items)

    async def worker(first: T) -> None:
        await work(first)
        for done, item in enumerate(waiting, 1):
            await work(item)
            if done % _CALLS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)  # cached answers never wait, and would keep Ctrl-C out

    workers = [asyncio.create_task(worker(item)) for item in islice(waiting, concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
