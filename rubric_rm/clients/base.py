"""What every model back end provides."""

from __future__ import annotations

import asyncio
import hashlib
import json
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rubric_rm.clients.loop import on_client_loop
from rubric_rm.clients.served import ServedModel
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.formats import Format

DEFAULT_MAX_NEW_TOKENS = 4096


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


@dataclass(frozen=True)
class Request:
    """One chat to complete. Requests that differ only in `vote` are separate samples.

    `images` are data URIs, one for each `<image>` in the user turns. `prefill` is how the reply begins, and is not
    repeated in the completion. `wants_chance` asks for `Completion.chance_of_a`, at the verdict of the published
    `grammar` if one is named. `wants_reward` asks a scalar reward model for `Completion.reward`, and for no text.
    """

    messages: Sequence[Mapping[str, Any]]
    sampling: Sampling = Sampling()
    vote: int = 0
    images: tuple[str, ...] = ()
    prefill: str = ""
    wants_chance: bool = False
    grammar: str = ""
    wants_reward: bool = False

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


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What came back. `failure` is any but `unparsable`, and `detail` says more about it.

    `reasoning` is what a server returned apart from the text. `prompt` is the chat as the model saw it, template
    included, where the back end knows it. `chance_of_a` is how likely the model was to write A, and not B, where it
    wrote its verdict. `reward` is all that a scalar reward model gives.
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


class Client(ABC):
    """A model that completes chats. Subclasses set the three attributes and write `_complete`."""

    name: str  # for people
    identity: str  # changes when the model does: it keys the cache and guards a resumed run
    concurrency: int  # how many calls a caller should keep in flight
    _servers: tuple[ServedModel, ...] = ()

    async def complete(self, request: Request) -> Completion:
        """Complete one chat, from any event loop.

        What goes wrong with one call is returned as a failure. Only what would spoil every call, such as a wrong key,
        raises RubricRMError.
        """
        return await on_client_loop(self._complete(request))

    @abstractmethod
    async def _complete(self, request: Request) -> Completion:
        """Always runs on the clients' own loop."""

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
        self.name, self.identity, self.concurrency = client.name, client.identity, client.concurrency
        self._servers = client._servers

    def special_tokens(self) -> tuple[str, ...]:
        return self._client.special_tokens()

    def recorded_format(self) -> Format | None:
        return self._client.recorded_format()


FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 16


async def back_off(attempt: int, at_least: float | None = None) -> None:
    backoff = min(FIRST_BACKOFF_S * 2.0 ** min(attempt, 16), LONGEST_BACKOFF_S) * random.uniform(0.5, 1)
    await asyncio.sleep(max(at_least or 0, backoff))
