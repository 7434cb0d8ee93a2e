"""How a pair is written out for the judge, and read back from what the judge was shown."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

from rubric_rm.core.pair import IMAGE_MARKER, Message, Pair, Prompt
from rubric_rm.formats.inert import make_inert

_Shown = TypeVar("_Shown", bound=Pair | Prompt)
_END = "[End]"
_HEADING = re.compile(r"\[(System|User|Assistant|Tool|Response A|Response B)\]\n")


def render_pair(pair: Pair) -> str:
    """The conversation, then both responses, each turn under a heading that judged text cannot forge."""
    sections = [render_turns(pair.conversation)]
    for side, response in (("A", pair.a), ("B", pair.b)):
        turns = list(response)
        opening = turns.pop(0).content if turns and turns[0].role == "assistant" else ""
        sections.append(_section(f"Response {side}", opening))
        sections.append(render_turns(turns))
    return "".join(sections) + _END


def render_turns(turns: Sequence[Message]) -> str:
    return "".join([_section(turn.role.capitalize(), turn.content) for turn in turns])


def escaped(pair: Pair, tokens: Sequence[str], pattern: re.Pattern[str] | None = None) -> Pair:
    """`pair` with all markup made inert, and `tokens` too, such as a tokenizer's own.

    A backslash also goes after each match of `pattern`.
    """
    if not (tokens or pattern):
        return pair

    def inert(text: str) -> str:
        text = make_inert(text, tokens)
        return pattern.sub(r"\g<0>\\", text) if pattern else text

    pair = referring_to_images(pair)
    sides = (pair.conversation, pair.a, pair.b)
    conversation, a, b = (tuple(Message(role, inert(text)) for role, text in turns) for turns in sides)
    rubric, reference = (text and inert(text) for text in (pair.rubric, pair.reference))
    return replace(pair, conversation=conversation, a=a, b=b, rubric=rubric, reference=reference)


def inert_turns(turns: Sequence[Message], tokens: Sequence[str]) -> tuple[Message, ...]:
    return tuple(Message(role, make_inert(text, tokens)) for role, text in turns)


def referring_to_images(pair: _Shown) -> _Shown:
    """Images are shown before all text, so where there are several their markers become numbers."""
    if not pair.images:
        return pair
    numbers = count(1)

    def refer(text: str) -> str:
        referred = re.sub(IMAGE_MARKER, lambda _: f"(image {next(numbers)})" * (len(pair.images) > 1), text)
        return text if referred == text else referred.strip()

    turns = tuple(Message(role, refer(text) if role == "user" else text) for role, text in pair.conversation)
    return replace(pair, conversation=turns)


def with_image_markers(messages: list[dict[str, str]], images: int) -> list[dict[str, str]]:
    """`messages` with a marker for each image at the head of the first user turn. No judged text can add one."""
    if not images:
        return messages
    first = next(index for index, message in enumerate(messages) if message["role"] == "user")
    block = "".join(f"Image {number}: " * (images > 1) + f"{IMAGE_MARKER}\n" for number in range(1, images + 1))
    return [*messages[:first], {"role": "user", "content": block + messages[first]["content"]}, *messages[first + 1 :]]


def swap_responses(shown: str) -> str | None:
    """A text that holds `render_pair`'s output, as it would be for the swapped pair. None for any other layout."""
    if (responses := shown_responses(shown)) is None:
        return None
    old, new = (f"[Response A]\n{a}\n[Response B]\n{b}\n{_END}" for a, b in (responses, responses[::-1]))
    before, _, after = shown.rpartition(old)
    return before + new + after


def recover_pair(shown: str) -> Pair | None:
    """The unlabelled pair inside a text that holds `render_pair`'s output, with its markup still inert."""
    _, *parts = _HEADING.split(shown[: shown.rfind(f"\n{_END}") + 1])
    groups: list[list[Message]] = [[]]
    for heading, body in zip(parts[::2], parts[1::2], strict=True):
        is_response = heading.startswith("Response")
        if is_response:
            groups.append([])
        groups[-1].append(Message("assistant" if is_response else heading.lower(), body.removesuffix("\n")))
    if len(groups) != 3:
        return None
    return Pair(tuple(groups[0]), tuple(groups[1]), tuple(groups[2]))


def shown_responses(shown: str) -> tuple[str, str] | None:
    """All that `render_pair` wrote for each response, without the cost of splitting it into turns."""
    a = shown.rfind("[Response A]\n")
    b = shown.find("\n[Response B]\n", a)
    end = shown.find(f"\n{_END}", b)
    if min(a, b, end) < 0:
        return None
    return shown[a + len("[Response A]\n") : b], shown[b + len("\n[Response B]\n") : end]


def _section(heading: str, content: str) -> str:
    return f"[{heading}]\n{make_inert(content)}\n"
