"""What every model back end provides, and the event loop on which all calls run."""

from __future__ import annotations

import asyncio
import hashlib
import json
import math
import os
import random
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

from rubric_rm.clients.served import ServedModel
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import is_blank
from rubric_rm.core.pair import Failure, Judgment
from rubric_rm.formats import Format

T = TypeVar("T")
DEFAULT_MAX_NEW_TOKENS = 4096
FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.5, 16
# The `detail` of a reply that was cut off before it reached `max_new_tokens`.
CONTEXT_FULL = "the context filled up during the reply"
_THREAD, _starting = "rubric-rm-clients", threading.Lock()
_TYPED_OPTIONS = re.compile(r" with ([\[{].*)", re.DOTALL)


def require_at_least(flag: str, value: float, least: float) -> None:
    if not least <= value < math.inf:
        raise RubricRMError(f"{flag} is {value}. Give {least} or more.")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to decode. A temperature of 0 is greedy."""

    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least("--max-new-tokens", self.max_new_tokens, 1)
        require_at_least("--temperature", self.temperature, 0)
        if not 0 < self.top_p <= 1:
            raise RubricRMError(f"--top-p is {self.top_p}. Give a number above 0 and at most 1.")
        # 0 and 0.0 must name the same cache entry.
        object.__setattr__(self, "temperature", float(self.temperature))
        object.__setattr__(self, "top_p", float(self.top_p))


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What came back. `failure` is any but `unparsable`, and `detail` says more about it.

    `reasoning` is what a server returned apart from the text. `prompt` is the chat as the model saw it, template
    included, where the back end knows it. `chance_of_a` is how likely the model was to write A and not B where it wrote
    its verdict, or the first of the request's `choices`. `reward` is all that a scalar reward model gives, and
    `judgment` is what a judge of your own gave.
    """

    text: str = ""
    reasoning: str = ""
    failure: Failure | None = None
    detail: str = ""
    prompt: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    chance_of_a: float | None = None
    reward: float | None = None
    judgment: Judgment | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        # Here it also covers NaN from a user's own client or judge, and from calls that were saved.
        if self.chance_of_a is not None and not 0 <= self.chance_of_a <= 1:
            object.__setattr__(self, "chance_of_a", None)

    def after(self, earlier: Completion) -> Completion:
        """This completion, with the tokens of an `earlier` call that it needed counted in."""
        return replace(
            self,
            prompt_tokens=self.prompt_tokens + earlier.prompt_tokens,
            completion_tokens=self.completion_tokens + earlier.completion_tokens,
        )

    @property
    def full_text(self) -> str:
        """The output with separate reasoning back in a think block, from which no parser takes a verdict."""
        return f"<think>{self.reasoning}</think>\n{self.text}" if self.reasoning else self.text

    @property
    def is_empty(self) -> bool:
        """Whether a server said nothing and gave no reason. A local model's silence is its answer."""
        return not (self.failure or self.prompt or self.judgment) and self.reward is None and is_blank(self.text)

    def to_json(self) -> dict[str, Any]:
        """The fields that say something, as a call log keeps them."""
        if self.judgment is None:
            return _filled(self)
        return {**_filled(self.judgment), "detail": self.detail, "completion": _filled(replace(self, judgment=None))}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Completion:
        """What `to_json` wrote."""
        fields = {**fields, "failure": fields.get("failure") and Failure(fields["failure"])}
        if "completion" not in fields:
            return with_answer(cls(**fields))
        judgment = Judgment(**{name: value for name, value in fields.items() if name not in ("detail", "completion")})
        return with_judgment(cls.from_json(fields["completion"]), judgment)


def _filled(value: Completion | Judgment) -> dict[str, Any]:
    return {name: each for name, each in vars(value).items() if each is not None and each != ""}


def with_answer(completion: Completion) -> Completion:
    """A server's reasoning parser files all that a model wrote as reasoning if the model never opened a think block.

    That is the answer only where the model ended by itself. Reasoning that was cut off is a draft.
    """
    if completion.reasoning and not completion.failure and is_blank(completion.text):
        return replace(completion, text=completion.reasoning, reasoning="")
    return completion


def with_judgment(completion: Completion, judgment: Judgment) -> Completion:
    failure = None if judgment.failure is Failure.UNPARSABLE else judgment.failure
    return replace(completion, judgment=judgment, failure=failure)


def rewarded(reward: float, tokens: int) -> Completion:
    if not math.isfinite(reward):
        return Completion(failure=Failure.REFUSED, detail=f"the reward is {reward}", prompt_tokens=tokens)
    return Completion(reward=reward, prompt_tokens=tokens)


@dataclass(frozen=True)
class Request:
    """One chat to complete. Requests that differ only in `vote` are separate samples.

    `images` are data URIs, one for each `<image>` in the user turns. `prefill` is how the reply begins, and is not
    repeated in the completion. `wants_chance` asks for `Completion.chance_of_a`, at the verdict of the published
    `grammar` if one is named. `wants_reward` asks a scalar reward model for `Completion.reward`, and for no text.
    `choices` are the only two replies that the messages allow, and a local model is held to them. `stand_in` gives a
    dry run a reply that can be read. With `may_be_empty`, a server's empty reply is an answer, and no fault.
    """

    messages: Sequence[Mapping[str, Any]]
    sampling: Sampling = Sampling()
    vote: int = 0
    images: tuple[str, ...] = ()
    prefill: str = ""
    wants_chance: bool = False
    grammar: str = ""
    wants_reward: bool = False
    choices: tuple[str, ...] = ()
    stand_in: Callable[[], Completion] = field(default=Completion, compare=False, repr=False)
    may_be_empty: bool = False

    @property
    def digest(self) -> str:
        """A hash of all that decides the reply, by which a cache knows the request."""
        fields = [[dict(message) for message in self.messages], vars(self.sampling), self.vote]
        if self.images or self.prefill or self.wants_chance:
            fields.append([self.images, self.prefill, self.wants_chance])
        if self.grammar or self.wants_reward:
            fields.append([self.grammar, self.wants_reward])
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    @property
    def seed(self) -> int:
        """Repeatable, yet unrelated between prompts: one seed for all would give them all the same luck."""
        return int(self.digest[:8], 16) >> 1


class Client(ABC):
    """A model that completes chats. Subclasses set the three attributes and write `_complete`."""

    name: str  # for people
    identity: str  # changes when the model does: it keys the cache and guards a resumed run
    concurrency: int  # how many calls a caller should keep in flight
    servers: tuple[ServedModel, ...] = ()
    # What `load_client` was given: `judge`, `model` and the names in `extra_body`.
    loaded_from: dict[str, Any] | None = None
    _typed_identity = ""

    async def complete(self, request: Request) -> Completion:
        """Complete one chat, from any event loop.

        What goes wrong with one call is returned as a failure. Only what would spoil every call, such as a wrong key,
        raises RubricRMError.
        """
        return await on_client_loop(self._complete(request))

    @abstractmethod
    async def _complete(self, request: Request) -> Completion:
        """Always runs on the clients' own loop."""

    @property
    def full_identity(self) -> str:
        """`identity` with `extra_body` or `engine_args` as typed. They may hold a key, so only store a hash of this."""
        return self._typed_identity or self.identity

    @full_identity.setter
    def full_identity(self, typed: str) -> None:
        self.identity = redacted(typed)
        self._typed_identity = "" if typed == self.identity else typed

    def special_tokens(self) -> tuple[str, ...]:
        """Strings that the model's tokenizer would read as control tokens, where they are known."""
        return ()

    def recorded_format(self) -> Format | None:
        """The format that the model was trained on, where it says. For a reward model that is `scalar`."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free connections and weights. A later call takes them up again."""


class ProxyClient(Client):
    """Stands in front of `client`, and says of the model what that does."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.name, self.full_identity, self.concurrency = client.name, client.full_identity, client.concurrency
        self.servers, self.loaded_from = client.servers, client.loaded_from

    def special_tokens(self) -> tuple[str, ...]:
        return self._client.special_tokens()

    def recorded_format(self) -> Format | None:
        return self._client.recorded_format()


def redacted(identity: str) -> str:
    """`identity` with a hash in place of any `--extra-body` or `--engine-args`."""
    return _TYPED_OPTIONS.sub(
        lambda typed: f" with the settings {hashlib.sha256(typed[1].encode()).hexdigest()[:16]}", identity
    )


def check_kind(name: str, is_scalar: bool, request: Request) -> None:
    if is_scalar and not request.wants_reward:
        raise RubricRMError(
            f"{name} is a scalar reward model, and writes no text. To compare responses with it, drop --format. For "
            "anything else, use a language model."
        )


async def back_off(attempt: int, at_least: float | None = None) -> None:
    backoff = min(FIRST_BACKOFF_S * 2.0 ** min(attempt, 16), LONGEST_BACKOFF_S) * random.uniform(0.5, 1)
    await asyncio.sleep(max(at_least or 0, backoff))


def _new_loop() -> asyncio.AbstractEventLoop:
    """asyncio's own accepts every waiting connection in one turn, so a rollout batch holds up the judge's calls."""
    try:
        from uvloop import new_event_loop
    except ImportError:  # it is not made for Windows
        return asyncio.new_event_loop()
    return new_event_loop()


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    # Keyed by process, because a forked child inherits the loop without its thread.
    loop = _new_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop


def client_loop() -> asyncio.AbstractEventLoop:
    """Connections and queues belong to the loop that made them.

    With ours on its own thread, one client serves scripts, notebooks, threads and any number of callers' loops, under
    one bound on concurrency.
    """
    with _starting:
        return _loop_of(os.getpid())


def _is_on_client_loop() -> bool:
    return threading.current_thread().name == _THREAD


async def on_client_loop(work: Coroutine[Any, Any, T]) -> T:
    """Await `work` from any event loop."""
    if _is_on_client_loop():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, client_loop()))


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Block until `work` is done, even under a running loop. Ctrl-C cancels it and lets it clean up."""
    if _is_on_client_loop():
        work.close()
        raise RuntimeError("A blocking call from a client or a progress callback would wait for itself. Await it.")
    ended = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(watched(), client_loop())
    try:
        return future.result()
    except BaseException:
        future.cancel()
        ended.wait(5)
        raise
