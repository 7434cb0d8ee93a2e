"""A conversation with two responses, and what a judge said about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from rubric_rm.core.episode import Episode, Response
from rubric_rm.core.episode import Message as Message
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import read_images
from rubric_rm.core.messages import IMAGE_MARKER as IMAGE_MARKER
from rubric_rm.core.messages import read_response, read_turns
from rubric_rm.core.parts import IMAGE_PART, BadMessage, image_parts

Verdict = Literal["A", "B"]
Turns = str | Sequence[Message | Mapping[str, Any]]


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
        return replace(Prompt.of(prompt, images, rubric, reference).pair(a, b), winner=winner)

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
        cls,
        prompt: Turns,
        images: Sequence[Any] = (),
        rubric: str | None = None,
        reference: str | None = None,
        *,
        folders: Sequence[Path] | None = None,
    ) -> Prompt:
        """Images are `images`, or the prompt's own image parts. A path is read under `folders`, by default here."""
        conversation = as_messages(prompt)
        sources = list(images) if isinstance(images, list | tuple) else [images] if images else []
        if any(IMAGE_PART in turn.content for turn in conversation):
            sources = sources or list(image_parts(prompt))
            conversation = tuple(Message(role, text.replace(IMAGE_PART, IMAGE_MARKER)) for role, text in conversation)
        shown = read_images(sources, [Path.cwd()] if folders is None else folders) if sources else ()
        return cls(conversation, shown, rubric, reference)

    def pair(self, a: Turns, b: Turns) -> Pair:
        return self.between(as_messages(a, "assistant", "a"), as_messages(b, "assistant", "b"))

    def between(self, a: Episode, b: Episode) -> Pair:
        """`pair`, for responses that have been read."""
        return Pair(self.conversation, a, b, None, self.images, self.rubric, self.reference)


def as_messages(value: Turns, default_role: str = "user", argument: str = "prompt") -> Episode:
    """A prompt or a response as a program gives it. Its text is kept as it is, end tokens and whitespace included."""
    if isinstance(value, Response):
        return read_response(value)
    if not (steps := read_turns(value, default_role, argument)):
        raise RubricRMError(f"{argument} is {value!r:.60}. Give a string or a non-empty list of messages.")
    misplaced = (text for role, text in steps if role != "user" or default_role != "user")
    if any(IMAGE_PART in text for text in misplaced) and list(image_parts(value)):
        raise BadMessage("not_text", f"{argument} has an image part outside the prompt's user turns. Leave it out.")
    return steps


class Failure(str, Enum):
    """Why there is no verdict. A failure is never a tie."""

    UNPARSABLE = "unparsable"
    TRUNCATED = "truncated"
    CONTEXT_OVERFLOW = "context_overflow"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"


@dataclass(frozen=True, kw_only=True)
class Judgment:
    """A verdict, a tie or a named failure, and only one of them.

    A tie has neither `verdict` nor `failure`. It comes from a grammar that can say so, or from two equal rewards.

    `flaw` names the first departure from the format's layout, such as `missing_rubric`. An output can have a flaw and
    still state one clear verdict, which is why format rate and accuracy are separate figures.
    """

    verdict: Verdict | None = None
    failure: Failure | None = None
    flaw: str | None = None
    rubric: str = ""
    reasoning: str = ""
    text: str = ""
    tie: bool = False

    def __post_init__(self) -> None:
        if (self.verdict is not None) + (self.failure is not None) + self.tie != 1:
            raise ValueError("A judgment holds either a verdict or a failure, or else tie=True.")
        if self.verdict not in ("A", "B", None):
            raise ValueError(f"A verdict is 'A' or 'B', not {self.verdict!r}. Else give tie=True, or a failure.")

    @property
    def well_formed(self) -> bool:
        """Whether the output has a verdict, and no flaw in its layout."""
        return self.failure is None and self.flaw is None
