"""JSON and JSON Lines, told apart by their content. Lines and arrays are streamed."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.columns import is_known
from rubric_rm.readers.files.split_names import SPLIT_NAMES
from rubric_rm.readers.files.text import open_text
from rubric_rm.readers.rows import (
    MAX_BLANK_ROWS,
    MAX_ROW_VALUES,
    MAX_STORED_CHARACTERS,
    TOO_LARGE_TO_READ,
    TOO_MANY_BLANKS,
    TOO_MANY_VALUES,
    Placed,
    Rejection,
    count_values,
    has_more_values,
)

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_CHUNK = 1 << 20
_MAX_LEADING_LINES = 50
# What an object that holds all the rows may take in memory, as text and parsed.
_MAX_DOCUMENT_BYTES = 700_000_000
_BYTES_A_VALUE = 80
_TOO_LARGE_A_DOCUMENT = f"The object that starts here would take over {_MAX_DOCUMENT_BYTES:,} bytes of memory to read."


def read_json(path: Path, encoding: str | None, split: str | None = None) -> Iterator[Placed | Rejection]:
    """`split` picks a key of a file shaped like `{"train": [...], "test": [...]}`."""
    if _is_lines(path, encoding):
        with open_text(path, encoding, "surrogateescape") as text:
            yield from _lines(text, str(path))
        return
    with open_text(path, encoding) as text:
        for number, (value, size, in_array) in enumerate(_values(text, path), 1):
            place = f"{path}, row {number}"
            if not in_array and _holds_rows(value):
                yield from _grouped({split: value[split]} if split and _splits(value) else value, str(path))
            else:
                yield (
                    Rejection(place, "too_large", TOO_LARGE_TO_READ)
                    if size > MAX_STORED_CHARACTERS
                    else _row(place, value)
                )


def json_splits(path: Path, encoding: str | None) -> list[str]:
    with open_text(path, encoding, "replace") as text:
        head = text.read(4096)
    if not re.match(r"\s*\{", head) or not re.search(rf'"(?:{"|".join(SPLIT_NAMES)})"\s*:\s*\[', head):
        return []
    if _is_lines(path, encoding):
        return []
    with open_text(path, encoding) as text:
        return _splits(next(_values(text, path))[0])


def _splits(document: dict[str, Any]) -> list[str]:
    lists = [key for key, value in document.items() if isinstance(value, list)]
    return lists if set(lists) <= set(SPLIT_NAMES) else []


def _is_lines(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding, "replace") as text:
        head = islice(iter(lambda: text.readline(MAX_STORED_CHARACTERS), ""), _MAX_LEADING_LINES)
        lines = list(islice(filter(str.strip, head), 2))
    first = lines[0].strip() if lines else ""
    if first == "{" or first.startswith("["):
        return False
    if {".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)):
        return True
    return len(lines) > 1 and first.endswith("}") and lines[1].startswith("{")


def _lines(text: TextIO, name: str) -> Iterator[Placed | Rejection]:
    number = last_filled = 0
    while line := text.readline(MAX_STORED_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_STORED_CHARACTERS and line.isspace():
            if number - last_filled > MAX_BLANK_ROWS:
                raise RubricRMError(f"{name}, line {last_filled + 1}: {TOO_MANY_BLANKS}")
            continue
        place, last_filled = f"{name}, line {number}", number
        if len(line) > MAX_STORED_CHARACTERS and line[-1] != "\n":
            while (rest := text.readline(_CHUNK)) and rest[-1] != "\n":
                pass
            yield Rejection(place, "too_large", TOO_LARGE_TO_READ)
            continue
        if has_more_values(line):
            yield Rejection(place, "too_large", TOO_MANY_VALUES)
            continue
        try:
            value = from_json(line)
        except (ValueError, TypeError):
            line = line.strip().strip("\ufeff\x1a").removesuffix(",")
            if not line:
                continue
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield Rejection(place, "malformed", f"The line is not JSON: {getattr(error, 'msg', 'too deep')}.")
                continue
        yield _row(place, value)


def _values(text: TextIO, path: Path) -> Iterator[tuple[Any, int, bool]]:
    """Each item of a top-level array, or else each top-level value, with its size and which of the two it is."""
    buffer, position, lines_before, in_array = "", 0, 0, False
    while True:
        position = _BETWEEN_ROWS.match(buffer, position).end()  # type: ignore[union-attr]
        if buffer[position : position + 1] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            in_string, pending = error.msg.startswith("Unterminated"), len(buffer) - position
            wants_more = in_string or error.pos > len(buffer) - 16
            line, problem = lines_before + error.lineno, error.msg
            string_size = len(buffer) - error.pos if in_string else 0
        except (RecursionError, ValueError):
            raise RubricRMError(f"{path} has a value too deeply nested or too long to read. Remove that row.") from None
        else:
            size, position = end - position, end
            if size > _CHUNK:  # Its text need not stay in memory beside it.
                lines_before += buffer.count("\n", 0, position)
                buffer, position = buffer[position:], 0
            yield value, size, in_array
            continue
        if wants_more:
            lines_before += buffer.count("\n", 0, position)
            buffer, position = buffer[position:], 0
            buffer = _extended(buffer, text, in_array, string_size, f"{path}, line {lines_before + 1}")
            if len(buffer) > pending:
                continue
            if not pending and not in_array:
                return
            problem = "the file ends before its last row does"
        raise RubricRMError(f"{path}, line {line} is not valid JSON: {problem}. Mend it, or save it again.")


def _extended(start: str, text: TextIO, is_row: bool, string_size: int, place: str) -> str:
    """The `start` of a value with as much text again, or as much as the limits allow. It is refused if none is."""
    pieces, size, values, width = [start], len(start), count_values(start), _width(start)
    while True:
        cause = None
        if string_size > MAX_STORED_CHARACTERS or (is_row and size > MAX_STORED_CHARACTERS):
            cause = TOO_LARGE_TO_READ
        elif is_row and values > MAX_ROW_VALUES:
            cause = TOO_MANY_VALUES
        elif size * (1.5 * width + 1) + values * _BYTES_A_VALUE > _MAX_DOCUMENT_BYTES:
            cause = _TOO_LARGE_A_DOCUMENT
        if cause and len(pieces) == 1:
            raise RubricRMError(f"{place}: {cause} Remove it, or save the rows as JSON Lines.")
        if cause or size > 2 * len(start) or not (piece := text.read(_CHUNK)):
            return "".join(pieces)
        pieces.append(piece)
        size, values, width = size + len(piece), values + count_values(piece), max(width, _width(piece))


def _width(text: str) -> int:
    """Bytes a character. One emoji makes all of a string take four."""
    return 1 if text.isascii() else min(sys.getsizeof(text) // len(text), 4)


def _row(place: str, value: Any) -> Placed | Rejection:
    if isinstance(value, dict):
        return place, value
    return Rejection(place, "malformed", f"The row is {value!r:.60}, not an object with named fields.")


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _holds_rows(value: Any) -> bool:
    """Whether a top-level object is a container of rows rather than one row."""
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("data"), dict) and isinstance(value.get("annotations"), list):
        return False  # One task of Label Studio's.
    if sum(map(is_known, value)) < 2:
        return any(_is_rows(item) or isinstance(item, dict) for item in value.values())
    return _by_column(value) is not None or any(_is_rows(value.get(key)) for key in ("data", "rows", "records"))


def _by_column(document: dict[str, Any]) -> Iterator[dict[str, Any]] | None:
    """The rows of a table saved column by column, as pandas and `Dataset.to_dict` do."""
    columns = [
        list(column.values()) if isinstance(column, dict) and all(map(str.isdigit, column)) else column
        for column in document.values()
    ]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    if all(map(_is_rows, columns)):
        return None
    return (dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True))


def _grouped(document: dict[str, Any], name: str, source: str | None = None) -> Iterator[Placed | Rejection]:
    """Rows under keys. A key over a list is its rows' source where there are several, and a key over a row its id."""
    if (table := _by_column(document)) is not None:
        yield from (_row(f"{name}, row {number}", row) for number, row in enumerate(table, 1))
        return
    lists = {key: value for key, value in document.items() if _is_rows(value)}
    for key, rows in lists.items():
        inherited = {"category": source or key} if source or len(lists) > 1 else {}
        for number, row in enumerate(rows, 1):
            yield _row(f"{name}, {key!r}, row {number}", {**inherited, **row} if isinstance(row, dict) else row)
    for key, value in () if lists else document.items():
        if _holds_rows(value):
            yield from _grouped(value, f"{name}, {key!r}", source or key)
        elif isinstance(value, dict):
            yield f"{name}, {key!r}", {"id": key, **({"category": source} if source else {}), **value}
