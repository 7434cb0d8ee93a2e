"""The images of a row, from a column of their own or from inside its messages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rubric_rm.core.images import BadImage, read_images
from rubric_rm.core.pair import IMAGE_MARKER, Message, Pair
from rubric_rm.readers.columns import Columns
from rubric_rm.readers.rows import RawRow, Unusable, is_blank
from rubric_rm.readers.turns import IMAGE_PART, is_image_part, unpack


def has_image_parts(pair: Pair) -> bool:
    for _, content in pair.conversation + pair.a + pair.b:  # noqa: SIM110 (a generator costs more, on every row)
        if IMAGE_PART in content:
            return True
    return False


def row_images(record: RawRow, columns: Columns, folders: Sequence[Path], max_pixels: int) -> tuple[str, ...]:
    """Whole conversations each repeat the prompt's images, so those of the first column that has any count."""
    cell = unpack(columns.get(record, "images"))
    values = [value for value in (cell if isinstance(cell, list) else [cell]) if not is_blank(value)]
    for value in () if values else record.values():
        if values := list(_inline(unpack(value))):
            break
    try:
        return read_images(values, folders, max_pixels)
    except BadImage as problem:
        raise Unusable(problem.reason, str(problem)) from None


def with_images(pair: Pair, images: tuple[str, ...]) -> Pair:
    """`pair` with `images`, and with one marker for each in its user turns, which is how OpenRLHF wants a prompt."""
    others = [turn for turn in pair.conversation if turn.role != "user"]
    if any(IMAGE_PART in turn.content for turn in (*others, *pair.a, *pair.b)):
        raise Unusable("not_text", "An image stands outside the user's turns that both responses answer.")
    turns = [Message(role, text.replace(IMAGE_PART, IMAGE_MARKER)) for role, text in pair.conversation]
    markers = sum(text.count(IMAGE_MARKER) for role, text in turns if role == "user")
    if markers > len(images):
        raise Unusable("missing_image", f"The prompt has places for {markers} images, and the row has {len(images)}.")
    if 0 < markers < len(images):
        raise Unusable("malformed", f"The row has {len(images)} images, and the prompt has places for {markers}.")
    if not markers:
        first = next(index for index, turn in enumerate(turns) if turn.role == "user")
        turns[first] = Message("user", f"{IMAGE_MARKER}\n" * len(images) + turns[first].content)
    return replace(pair, conversation=tuple(turns), images=images)


def _inline(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and is_image_part(value):
        names = ("image_url", "image", "source", "url", "path", "base64")
        yield from [value[name] for name in names if value.get(name) is not None][:1]
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _inline(inner)
