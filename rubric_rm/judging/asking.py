"""The one way to put a question to a model, whatever the question is about."""

from __future__ import annotations

import asyncio
import logging
import os
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, closing, nullcontext
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from rubric_rm.clients.base import CONTEXT_FULL, Client, Completion, Request, Sampling, on_client_loop
from rubric_rm.clients.served import ServedModel
from rubric_rm.core.pair import Failure

T = TypeVar("T")
_Self = TypeVar("_Self", bound="Answerer")
Chat = list[dict[str, str]]
# Each call holds a slot, such as a place in a semaphore.
Slot = Callable[[], AbstractAsyncContextManager[None]]
# Is given a function that asks a question once it has a slot, and may call it as often as it likes.
Hook = Callable[[Callable[[Slot], Awaitable["Answer[Any]"]]], Awaitable["Answer[Any]"]]

UNREACHABLE = Failure.UNREACHABLE.value
# The failure of a call that its caller gave up waiting for.
DEADLINE = "deadline"
# A greedy model would only repeat its unreadable output.
_RETRY_TEMPERATURE = 0.6
_MOST_REMEMBERED = 8192
_NO_REPLY = Completion()
_OPTIONS = ("sampling", "reask", "reask_sleep_s", "log", "shares_calls", "principle", "through")
_MORE_CONTEXT = "Use a model with a longer context, or raise the server's (--max-model-len, OLLAMA_CONTEXT_LENGTH)."
_REMEDIES: dict[str, str] = {
    Failure.UNPARSABLE: "Check --format, and that the model was trained for it.",
    Failure.TRUNCATED: "Raise --max-new-tokens.",
    Failure.CONTEXT_OVERFLOW: _MORE_CONTEXT,
    Failure.REFUSED: "Check the server's content filter, or use another judge.",
}

logger = logging.getLogger("rubric_rm.policy_rewards")


class Question(ABC, Generic[T]):
    """What a model is shown, and how its reply is read. It may have `images`.

    All who ask a question that `is_shared` share one call.
    """

    is_shared: ClassVar[bool] = False

    @abstractmethod
    def messages(self, tokens: Sequence[str]) -> Chat:
        """The chat, in which judged text cannot act as one of the model's special `tokens`."""

    @abstractmethod
    def parse(self, reply: Completion, shown: str) -> T | None:
        """None if the reply cannot be read. It may be truncated, but has no other failure. `shown` is the prompt."""

    def stand_in(self) -> Completion:
        """A reply that `parse` can read, with which a dry run counts the calls that would follow."""
        return Completion()

    def request(self, tokens: Sequence[str], sampling: Sampling, vote: int, **more: Any) -> Request:
        images = getattr(self, "images", ())
        return Request(self.messages(tokens), sampling, vote, images, stand_in=self.stand_in, **more)


@dataclass(frozen=True)
class Answer(Generic[T]):
    """What was read, or why nothing was. `completion` is the last of the `calls`, and counts the tokens of all."""

    value: T | None = None
    failure: str | None = None
    completion: Completion = _NO_REPLY
    calls: int = 0

    @property
    def tokens(self) -> int:
        return self.completion.prompt_tokens + self.completion.completion_tokens

    @property
    def detail(self) -> str:
        """What came back in place of an answer."""
        return self.completion.full_text or self.completion.detail

    def after(self, earlier: Answer[Any]) -> Answer[T]:
        """This answer, with the cost of an `earlier` one that it needed counted in."""
        return Answer(self.value, self.failure, self.completion.after(earlier.completion), self.calls + earlier.calls)

    @property
    def named_failure(self) -> Failure | None:
        return None if self.failure is None else Failure(UNREACHABLE if self.failure == DEADLINE else self.failure)


@dataclass
class _SharedCall:
    task: asyncio.Task[Completion]
    waiting: int = 0


class Answerer:
    """A model and the way that it is asked: what `Judge` and `Grader` have in common.

    A reply that cannot be read is asked for `reask` more times. The client below retries a lost connection.
    """

    # The judges that this one is made of, if any.
    parts: tuple[Any, ...] = ()
    reask, reask_sleep_s, log = 0, 0.0, False
    # Whether every question counts as shared.
    shares_calls = False
    principle: str | None = None
    through: Hook | None = None
    # Whether `sampling` has any bearing on the answers.
    samples = True

    def __init__(self, client: Client, sampling: Sampling | None = None) -> None:
        self.client, self.sampling, self.name = client, sampling or Sampling(), client.name
        # Copies share these two.
        self._shared: OrderedDict[tuple[Client, str], _SharedCall] = OrderedDict()
        self._notes: dict[str, None] = {}

    @classmethod
    def of(cls: type[_Self], given: Any, **options: Any) -> _Self:
        raise NotImplementedError

    @classmethod
    def opened(cls: type[_Self], given: Any, **options: Any) -> AbstractContextManager[_Self]:
        """`of` for a `with` block, which closes a model only if it was loaded here."""
        found = cls.of(given, **options)
        return closing(found) if isinstance(given, str | os.PathLike) else nullcontext(found)

    async def answer(self, question: Question[T], *, vote: int = 0, slot: Slot = nullcontext) -> Answer[T]:
        """Ask `question` and read the reply. Answers that differ in `vote` are separate samples."""
        if self.through:
            return await self.through(partial(self._answer, question, vote))
        return await self._answer(question, vote, slot)

    def using(self: _Self, **options: Any) -> _Self:
        """A copy with other values for any of `_OPTIONS`."""
        other = copy(self)
        vars(other).update(options, parts=tuple(part.using(**options) for part in self.parts))
        return other

    def asked_like(self: _Self, other: Answerer) -> _Self:
        """A copy with the sampling and the options of `other`, whose calls and notes it shares."""
        return self.using(**{name: getattr(other, name) for name in (*_OPTIONS, "_shared", "_notes")})

    def with_clients(self: _Self, wrap: Callable[[Client], Client]) -> _Self:
        """A copy that makes every call through `wrap(client)`."""
        other = copy(self)
        other.parts = tuple(part.with_clients(wrap) for part in self.parts)
        other.client = other.parts[-1].client if other.parts else wrap(self.client)
        return other

    def require_writer(self, purpose: str) -> None:
        """Raise unless there is a language model behind this, which can be asked any `Question`."""

    @property
    def clients(self) -> tuple[Client, ...]:
        return tuple(client for part in self.parts for client in part.clients) or (self.client,)

    @property
    def servers(self) -> tuple[ServedModel, ...]:
        return tuple(server for client in self.clients for server in client.servers)

    @property
    def concurrency(self) -> int:
        return max(client.concurrency for client in self.clients)

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the answers, and so must be the same when a run resumes."""
        return {"judge": self.client.identity, **(asdict(self.sampling) if self.samples else {})}

    @property
    def notes(self) -> list[str]:
        """What a run's summary should say about the answers so far."""
        of_parts = [note for part in self.parts for note in part.notes]
        of_servers = [note for server in self.servers for note in server.notes]
        return list(dict.fromkeys([*of_servers, *of_parts, *self._notes]))

    def close(self) -> None:
        """Free the connections or the weights."""
        for client in self.clients:
            client.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _answer(self, question: Question[T], vote: int, slot: Slot) -> Answer[T]:
        completion, calls = _NO_REPLY, 0
        for tried in range(self.reask + 1):
            if tried:
                await asyncio.sleep(self.reask_sleep_s)
            if question.is_shared or self.shares_calls:
                request = self._request(question, vote, tried)
                reply, is_new = await on_client_loop(self._send_shared(request, slot))
            else:
                async with slot():  # the request is written only now, since thousands may be waiting
                    request = self._request(question, vote, tried)
                    reply, is_new = await self.client.complete(request), True
            if self.log:
                logger.warning("The judge was shown %r and wrote %r", request.messages, reply.full_text)
            completion, calls = reply.after(completion) if tried else reply, calls + is_new
            if reply.failure not in (None, Failure.TRUNCATED):
                break
            if (value := question.parse(reply, shown_text(reply, request.messages))) is not None:
                return Answer(value, None, completion, calls)
        if completion.detail == CONTEXT_FULL:
            self._notes[f"Some replies of {self.name} were cut off. {remedy(Failure.TRUNCATED, CONTEXT_FULL)}"] = None
        return Answer(None, (completion.failure or Failure.UNPARSABLE).value, completion, calls)

    def _request(self, question: Question[Any], vote: int, tried: int) -> Request:
        sampling = self.sampling
        if tried and not sampling.temperature:
            sampling = replace(sampling, temperature=_RETRY_TEMPERATURE)
        return question.request(self.client.special_tokens(), sampling, vote * (self.reask + 1) + tried)

    async def _send_shared(self, request: Request, slot: Slot) -> tuple[Completion, bool]:
        """The completion, and whether this caller is the first, for whom alone its tokens count."""
        key = self.client, request.digest

        async def send() -> Completion:
            async with slot():
                return await key[0].complete(request)

        if is_first := key not in self._shared:
            self._shared[key] = _SharedCall(asyncio.create_task(send()))
            if len(self._shared) > _MOST_REMEMBERED:
                self._shared.popitem(last=False)
        self._shared.move_to_end(key)
        call, is_lost = self._shared[key], True
        call.waiting += 1
        try:
            # Shielded, so that one caller's deadline does not end the call for the others.
            completion = await asyncio.shield(call.task)
            is_lost = completion.failure is Failure.UNREACHABLE
        finally:
            call.waiting -= 1
            if is_lost and (call.task.done() or not call.waiting):
                call.task.cancel()
                if self._shared.get(key) is call:
                    del self._shared[key]
        return completion if is_first else replace(completion, prompt_tokens=0, completion_tokens=0), is_first


def shown_text(reply: Completion, messages: Sequence[Any]) -> str:
    return reply.prompt or "\n".join([message["content"] for message in messages])


def remedy(failure: str, detail: str = "") -> str:
    """What to do about a failure."""
    if detail == CONTEXT_FULL:
        afresh = "Such replies are saved, so then use another --out and --cache."
        return f"The context filled up during the reply, so more --max-new-tokens cannot help. {_MORE_CONTEXT} {afresh}"
    return _REMEDIES.get(failure, "Check the server. If it is only slow, raise --timeout or lower --concurrency.")


async def gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, but the first error ends the other calls."""
    if len(calls := list(calls)) == 1:  # one needs no task
        return [await calls[0]]
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
