"""Read a benchmark's rows strictly: one that is dropped or guessed at would change the official score."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Message, as_messages
from rubric_rm.readers import list_splits, read_records

Response = tuple[Message, ...]


@dataclass(frozen=True)
class Fields:
    """One row, whose getters name the place of anything amiss."""

    place: str
    values: Mapping[str, Any]
    title: str

    def error(self, problem: str) -> RubricRMError:
        return RubricRMError(
            f"{self.place}: {problem}, so it is not a row of {self.title}. Give the benchmark's own files, or drop "
            "--benchmark to score them as plain pairs."
        )

    def get(self, name: str) -> Any:
        if self.values.get(name) is None:
            raise self.error(f"it has no {name!r}")
        return self.values[name]

    def id(self, name: str, fallback: object) -> str:
        return str(fallback if self.values.get(name) is None else self.values[name])

    def one_of(self, name: str, allowed: Collection[str]) -> str:
        value = str(self.get(name)).removesuffix(".0")  # as pandas writes whole numbers
        if value not in allowed:
            raise self.error(f"its {name!r} is {value!r:.60} and not one of {', '.join(allowed)}")
        return value

    def conversation(self, name: str) -> tuple[Message, ...]:
        value = self.get(name)
        try:
            return as_messages(value)
        except RubricRMError:
            raise self.error(f"its {name!r} is neither text nor a list of messages") from None

    def response(self, name: str) -> Response:
        return self._response(self.get(name), name)

    def responses(self, name: str, count: int | None = None) -> tuple[Response, ...]:
        values = self.get(name)
        if not isinstance(values, list) or not values or count not in (None, len(values)):
            raise self.error(f"its {name!r} is not a list of {count or 'one or more'} responses")
        return tuple(self._response(value, name) for value in values)

    def _response(self, value: object, name: str) -> Response:
        text = value.get("answer") if isinstance(value, Mapping) else value
        if not isinstance(text, str):
            raise self.error(f"its {name!r} holds {value!r:.60} in place of text")
        return (Message("assistant", text),)


def read_rows(source: str | Path, title: str, split: str | None = None) -> Iterator[Fields]:
    for place, values in read_records(str(source), split=split):
        fields = Fields(str(place), values, title)
        if not isinstance(values, Mapping):
            raise fields.error("it cannot be read as an object")
        yield fields


def choose_split(data: str, asked: str | None, official: str) -> str | None:
    """The split asked for, else the official one where `data` has it."""
    if asked or Path(data).is_file():
        return asked
    return official if official in list_splits(data) else None


def files_under(data: str, pattern: str) -> list[Path]:
    """The files in a local folder that match `pattern`, at any depth, less the hidden ones that archivers leave."""
    found = sorted(Path(data).rglob(pattern)) if Path(data).is_dir() else []
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(data).parts)]


def refuse_split(title: str, split: str | None) -> None:
    if split:
        raise RubricRMError(f"{title} has no splits. Drop --split, or give the file of the part that you want.")
