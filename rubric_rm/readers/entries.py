"""Rows that hold a prompt, in any spelling that `prepare` reads, with no response, one or many."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import DEFAULT_MAX_PIXELS
from rubric_rm.core.pair import Message, Pair, Prompt
from rubric_rm.readers.assembly import build_pair, checked, join_turns, prompt_of
from rubric_rm.readers.columns import Columns, find_columns, normal
from rubric_rm.readers.context import with_context
from rubric_rm.readers.nested import flattened
from rubric_rm.readers.old_layouts import responses_of
from rubric_rm.readers.pictures import has_image_parts, row_images, with_images
from rubric_rm.readers.row_rubrics import rubric_cell
from rubric_rm.readers.rows import RawRow, Rejection, Unusable, is_blank
from rubric_rm.readers.sources import Part, Source
from rubric_rm.readers.turns import Messages, is_transcript, to_turns, transcript_turns, unpack

T = TypeVar("T")
# The readers complete and check a conversation as part of a pair, so these stand in for the sides that a row lacks.
_FIRST, _SECOND = (Message("assistant", "\0a"),), (Message("assistant", "\0b"),)
# A row of JSON may simply lack these, though --column names them.
OPTIONAL_ROLES = ("label", "rubric", "reference", "id", "source")


@dataclass(slots=True)
class Skipped(Rejection):
    """A row that nobody is asked about."""

    id: str


@dataclass(slots=True)
class Entry:
    """`record` is the row as stored, and `fields` may have its nested fields too. Methods raise `Unusable`."""

    place: str
    id: str
    record: RawRow
    fields: RawRow
    columns: Columns
    folders: Sequence[Path]
    max_pixels: int
    _images: tuple[str, ...] | None = None

    def get(self, role: str) -> Any:
        return self.columns.get(self.fields, role)

    def named(self, *names: str) -> Any:
        """The first of these columns that is filled."""
        cells = (self.fields[self.columns.names[name]] for name in names if name in self.columns.names)
        return next((cell for cell in cells if not is_blank(cell)), None)

    def rubric(self) -> Any:
        """The rubric's cell, as it stands. None if it is empty."""
        return rubric_cell(self.fields, self.columns, self.place)

    def responses(self) -> dict[str, Any]:
        """Each response's cell, by its column or else its number. None is found where the conversation ends with it."""
        columns = self.columns
        if "responses" in columns and isinstance(named := unpack(self.get("responses")), dict):
            return named
        if columns.sides or "responses" in columns:
            cells = responses_of(self.fields, columns)
            return dict(zip(columns.sides.values() or map(str, range(1, len(cells) + 1)), cells, strict=True))
        roles = ("chosen", "rejected") if "chosen" in columns and "rejected" in columns else ("response",)
        return {columns.roles[role][0]: self.get(role) for role in roles if role in columns}

    def prompt(self) -> Prompt:
        """What the responses answer, as a judge of their pairs sees it."""
        turns, cells = prompt_of(self.fields, self.columns), list(self.responses().values())
        try:
            if len(cells) > 1:
                return prompt_in(self.completed(build_pair(turns, cells[0], cells[1], "A")))
        except Unusable:
            if not turns:
                raise
        return prompt_in(self.completed(checked(Pair(_parted(turns)[0], _FIRST, _SECOND))))

    def exchange(self, cell: Any = ...) -> tuple[Prompt, Messages]:
        """The prompt and the turns of one response, which may say nothing. Without a `cell`, it ends the prompt."""
        turns = prompt_of(self.fields, self.columns)
        if cell is ...:
            turns, answer = _parted(turns)
        elif (answer := _turns(cell, turns)) and answer[0].role != "assistant":
            whole, answer = _parted(answer)
            turns = join_turns(turns, whole + _FIRST, whole + _SECOND, "A").conversation
        elif answer and turns[-1:] == answer[-1:]:
            turns = turns[:-1]
        if not answer:
            raise Unusable(
                "missing_response", "There is no response. If a column holds it, pass --column response=NAME."
            )
        return prompt_in(self.completed(checked(Pair(turns, answer + _FIRST, _SECOND)))), answer

    def completed(self, pair: Pair) -> Pair:
        """`pair` with the row's context and images."""
        if self.columns.context or self.columns.chats:
            pair = with_context(pair, self.fields, self.columns)
        if (has_parts := has_image_parts(pair)) or "images" in self.columns:
            if self._images is None:
                self._images = row_images(self.fields, self.columns, self.folders, self.max_pixels)
            pair = with_images(pair, self._images) if self._images or has_parts else pair
        return pair


def prompt_in(pair: Pair) -> Prompt:
    return Prompt(pair.conversation, pair.images)


def read_entries(source: Source, parts: Sequence[Part], read: Callable[[Entry], Sequence[T]]) -> Iterator[T | Skipped]:
    """All that `read` makes of each row, or why it made nothing."""
    paths = [path for name in source.columns.values() for path in name.split("+") if "." in path]
    number, unseen = 0, {role: name for role, name in source.columns.items() if name}

    @lru_cache(maxsize=1000)
    def columns_of(keys: tuple[str, ...]) -> Columns:
        names = set(find_columns(keys, {}).names)
        mapping = {
            role: "" if role in OPTIONAL_ROLES and names.isdisjoint(map(normal, (name, *name.split("+")))) else name
            for role, name in source.columns.items()
        }
        columns = find_columns(keys, mapping)
        for role in filter(mapping.get, mapping):
            unseen.pop(role, None)
        if "response" in source.columns:
            columns.sides = {}
            columns.roles.pop("responses", None)
        return columns

    for part in parts:
        for item in part.read():
            id = f"{part.name}:{(number := number + 1)}"
            if isinstance(item, Rejection):
                yield Skipped(item.place, item.reason, item.detail, id)
                continue
            place, record = item
            try:
                is_flat = not paths and "prompt" in columns_of(tuple(record))
                fields = record if is_flat else flattened(record, paths)
                columns = columns_of(tuple(fields))
                id = id if is_blank(own := columns.get(fields, "id")) else str(own).strip()[:200]
                pixels = source.max_pixels or DEFAULT_MAX_PIXELS
                yield from read(Entry(place, id, record, fields, columns, part.folders, pixels))
            except Unusable as problem:
                listing = f" Its columns are {list(record)!r:.300}." * problem.reason.startswith("missing_")
                yield Skipped(place, problem.reason, problem.detail + listing, id)
            except RecursionError:
                yield Skipped(place, "malformed", "The row is nested too deeply.", id)
    for role, name in unseen.items() if number else ():
        raise RubricRMError(f"{source.location} has no column {name!r}. Check --column {role}={name}.")


def _turns(cell: Any, prompt: Messages) -> Messages:
    """Beside a prompt, text that reads as a conversation is a response that was asked to write one."""
    if prompt and isinstance(cell, str):
        turns = to_turns(cell, "assistant")
        return turns if turns[0].role == "assistant" or prompt[-1] in turns else (Message("assistant", cell),)
    return transcript_turns(cell) if is_transcript(cell) else to_turns(cell, "assistant")


def _parted(turns: Messages) -> tuple[Messages, Messages]:
    """The turns up to the user's last, and those that answer it."""
    end = max((index for index, turn in enumerate(turns, 1) if turn.role == "user"), default=0)
    end = next((index for index in range(end, len(turns)) if turns[index].role == "assistant"), len(turns))
    return turns[:end], turns[end:]
