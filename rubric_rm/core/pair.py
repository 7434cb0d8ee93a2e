"""A conversation with two responses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rubric_rm.core.errors import RubricRMError

Verdict = Literal["A", "B"]
# Where an image stands in a user turn, in OpenRLHF's spelling.
IMAGE_MARKER = "<image>"
ROLES = ("system", "user", "assistant", "tool")


class Message(NamedTuple):
    """One turn. `role` is one of system, user, assistant and tool."""

    role: str
    content: str


Turns = str | Sequence[Message | Mapping[str, str]]


def opposite(verdict: Verdict) -> Verdict:
    return "B" if verdict == "A" else "A"


@dataclass(frozen=True)
class Pair:
    """The turns that both sides share, each side's continuation, and the better side where it is known.

    A response is usually one assistant turn. It has several when two conversations part before their last turn.
    `images` belong to the conversation, as data URIs. `rubric` is the standard to judge by, and `reference` an answer
    that is known to be good.
    """

    conversation: tuple[Message, ...]
    a: tuple[Message, ...]
    b: tuple[Message, ...]
    winner: Verdict | None = None
    images: tuple[str, ...] = ()
    rubric: str | None = None
    reference: str | None = None

    @classmethod
    def of(
        cls,
        prompt: Turns,
        a: Turns,
        b: Turns,
        winner: Verdict | None = None,
        *,
        images: Sequence[Any] = (),
        rubric: str | None = None,
        reference: str | None = None,
    ) -> Pair:
        """Build a pair from plain strings or lists of `{"role": ..., "content": ...}`.

        An image is a path, bytes, base64 or a PIL image.
        """
        if winner not in ("A", "B", None):
            raise RubricRMError(f"winner is {winner!r}. Use 'A', 'B' or None.")
        turns = as_messages(prompt), as_messages(a, "assistant", "a"), as_messages(b, "assistant", "b")
        return cls(*turns, winner, _images(images), rubric, reference)

    def swapped(self) -> Pair:
        """The same pair in the other order, with its label flipped to match."""
        winner = self.winner and opposite(self.winner)
        return Pair(self.conversation, self.b, self.a, winner, self.images, self.rubric, self.reference)


@dataclass(frozen=True)
class Prompt:
    """What responses answer: the part of a `Pair` that is neither side's."""

    conversation: tuple[Message, ...]
    images: tuple[str, ...] = ()
    rubric: str | None = None
    reference: str | None = None

    @classmethod
    def of(
        cls, prompt: Turns, images: Sequence[Any] = (), rubric: str | None = None, reference: str | None = None
    ) -> Prompt:
        return cls(as_messages(prompt), _images(images), rubric, reference)

    def pair(self, a: Turns, b: Turns) -> Pair:
        sides = as_messages(a, "assistant", "a"), as_messages(b, "assistant", "b")
        return Pair(self.conversation, *sides, None, self.images, self.rubric, self.reference)


def _images(images: Any) -> tuple[str, ...]:
    if not images:
        return ()
    # Imported here, since a reward file must load in milliseconds.
    from pathlib import Path

    from rubric_rm.core.images import read_images

    return read_images(images if isinstance(images, list | tuple) else [images], [Path.cwd()])


def as_messages(value: Turns, default_role: str = "user", argument: str = "prompt") -> tuple[Message, ...]:
    if isinstance(value, str):
        return (Message(default_role, value),)
    if not isinstance(value, Sequence) or not value:
        raise RubricRMError(f"{argument} is {value!r:.60}. Give a string or a non-empty list of messages.")
    return tuple(_message(turn, f"{argument}[{index}]") for index, turn in enumerate(value))


def _message(turn: object, place: str) -> Message:
    fields = turn._asdict() if isinstance(turn, Message) else turn
    if not isinstance(fields, Mapping) or not isinstance(fields.get("content"), str):
        raise RubricRMError(f"{place} is {turn!r:.60}. A message needs a 'role' and a string 'content'.")
    role = "system" if fields.get("role") == "developer" else fields.get("role")
    if role not in ROLES:
        raise RubricRMError(f"{place} has the role {role!r}. Use one of {', '.join(ROLES)}.")
    return Message(role, fields["content"])
