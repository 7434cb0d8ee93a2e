"""JSON and JSON Lines, told apart by their content. Lines and arrays are streamed.

Arrays go through the standard decoder, because streaming parsers refuse the NaN that Python and pandas write.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.transcripts import holds_turns
from rubric_rm.readers import rows as limits
from rubric_rm.readers.columns import is_content, is_for_the_judge, is_known
from rubric_rm.readers.rows import MAX_STORED_CHARACTERS, SPLIT_NAMES, Placed, RawRow, Rejection

# Opens a file as text, given what to do with bytes that are not in its encoding.
OpenText = Callable[[str], AbstractContextManager[TextIO]]

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_CHUNK = 1 << 20
_MAX_LEADING_LINES = 50
# What an object that holds all the rows may take in memory, as text and parsed.
_MAX_DOCUMENT_BYTES = 700_000_000
_BYTES_A_VALUE = 80
_TOO_LARGE_A_DOCUMENT = f"The object that starts here would take over {_MAX_DOCUMENT_BYTES:,} bytes of memory to read."


def read_json(
    path: Path, open_text: OpenText, split: str | None, parse_float: Callable[[str], Any] | None = None
) -> Iterator[Placed | Rejection]:
    """`split` picks a key of a file shaped like `{"train": [...], "test": [...]}`."""
    decoder = json.JSONDecoder(strict=False, parse_float=parse_float)
    if _is_lines(path, open_text):
        with open_text("surrogateescape") as text:
            yield from _lines(text, str(path), decoder.decode if parse_float else from_json, decoder)
        return
    with open_text("strict") as text:
        for number, (value, size, in_array) in enumerate(_values(text, path, decoder), 1):
            if not in_array and _holds_rows(value):
                yield from _grouped({split: value[split]} if split and _splits(value) else value, str(path), None, {})
            elif size > MAX_STORED_CHARACTERS:
                yield Rejection(f"{path}, row {number}", "too_large", limits.TOO_LARGE_TO_READ)
            else:
                yield _row(f"{path}, row {number}", value)


def json_splits(path: Path, open_text: OpenText) -> list[str]:
    with open_text("replace") as text:
        names_a_split = re.match(rf'(?s)\s*\{{.*"(?:{"|".join(SPLIT_NAMES)})"\s*:\s*\[', text.read(4096))
    if not names_a_split or _is_lines(path, open_text):
        return []
    with open_text("strict") as text:
        return _splits(next(_values(text, path, json.JSONDecoder(strict=False)))[0])


def _splits(document: RawRow) -> list[str]:
    lists = [key for key, value in _without_header(document).items() if isinstance(value, list)]
    return lists if set(lists) <= set(SPLIT_NAMES) else []


def _is_lines(path: Path, open_text: OpenText) -> bool:
    with open_text("replace") as text:
        head = islice(iter(lambda: text.readline(MAX_STORED_CHARACTERS), ""), _MAX_LEADING_LINES)
        lines = list(islice(filter(str.strip, head), 2))
    first = lines[0].strip() if lines else ""
    if first == "{" or first.startswith("["):
        return False
    if {".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)):
        return True
    return len(lines) > 1 and first.endswith("}") and lines[1].startswith("{")


def _lines(
    text: TextIO, name: str, parse: Callable[[str], Any], lenient: json.JSONDecoder
) -> Iterator[Placed | Rejection]:
    number = last_filled = 0
    while line := text.readline(MAX_STORED_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_STORED_CHARACTERS and line.isspace():
            if number - last_filled > limits.MAX_BLANK_ROWS:
                raise RubricRMError(f"{name}, line {last_filled + 1}: {limits.TOO_MANY_BLANKS}")
            continue
        place, last_filled = f"{name}, line {number}", number
        if len(line) > MAX_STORED_CHARACTERS and line[-1] != "\n":
            while (rest := text.readline(_CHUNK)) and rest[-1] != "\n":
                pass
            yield Rejection(place, "too_large", limits.TOO_LARGE_TO_READ)
            continue
        if len(line) > limits.MAX_ROW_VALUES and limits.count_values(line) > limits.MAX_ROW_VALUES:
            yield Rejection(place, "too_large", limits.TOO_MANY_VALUES)
            continue
        try:
            value = parse(line)
        except (ValueError, TypeError, RecursionError):
            line = line.strip().strip("\ufeff\x1a").removesuffix(",")
            if not line:
                continue
            try:
                value = lenient.decode(line)
            except (ValueError, RecursionError) as error:
                yield Rejection(place, "malformed", f"The line is not JSON: {getattr(error, 'msg', 'too deep')}.")
                continue
        yield _row(place, value)


def _values(text: TextIO, path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[Any, int, bool]]:
    """Each item of a top-level array, or else each top-level value, with its size and which of the two it is."""
    buffer, position, lines_before, in_array = "", 0, 0, False
    while True:
        position = _BETWEEN_ROWS.match(buffer, position).end()  # type: ignore[union-attr]
        if buffer[position : position + 1] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, end = decoder.raw_decode(buffer, position)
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
    pieces, size, values, width = [start], len(start), limits.count_values(start), _width(start)
    while True:
        cause = None
        if string_size > MAX_STORED_CHARACTERS or (is_row and size > MAX_STORED_CHARACTERS):
            cause = limits.TOO_LARGE_TO_READ
        elif is_row and values > limits.MAX_ROW_VALUES:
            cause = limits.TOO_MANY_VALUES
        elif size * (1.5 * width + 1) + values * _BYTES_A_VALUE > _MAX_DOCUMENT_BYTES:
            cause = _TOO_LARGE_A_DOCUMENT
        if cause and len(pieces) == 1:
            raise RubricRMError(f"{place}: {cause} Remove it, or save the rows as JSON Lines.")
        if cause or size > 2 * len(start) or not (piece := text.read(_CHUNK)):
            return "".join(pieces)
        pieces.append(piece)
        size, values, width = size + len(piece), values + limits.count_values(piece), max(width, _width(piece))


def _width(text: str) -> int:
    """Bytes a character. One emoji makes all of a string take four."""
    return 1 if text.isascii() else min(sys.getsizeof(text) // len(text), 4)


def _row(place: str, value: Any) -> Placed | Rejection:
    if isinstance(value, dict):
        return place, value
    return Rejection(place, "malformed", f"The row is {value!r:.60}, not an object with named fields.")


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _content_inside(value: Any, depth: int = 3) -> int:
    """The most prompts and responses that one of the first rows of any collection in `value` names."""
    items = [*islice(value.values() if isinstance(value, dict) else value if isinstance(value, list) else (), 100)]
    own = [sum(map(is_content, item)) for item in items if isinstance(item, dict)]
    inner = [_content_inside(item, depth - 1) for item in items] if isinstance(value, dict) and depth else []
    return max([0, *own, *inner])


def _without_header(document: RawRow) -> RawRow:
    """Where a file describes itself beside its rows, whatever holds no prompt or response belongs to that header."""
    has_header = any(is_known(key) or not isinstance(value, list | dict) for key, value in document.items())
    kept = {key: value for key, value in document.items() if _content_inside({key: value})} if has_header else {}
    return kept or document


def _holds_rows(value: Any) -> bool:
    """Whether an object is a container of rows, perhaps under a header, and not one row."""
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("data"), dict) and isinstance(value.get("annotations"), list):
        return False  # One task of Label Studio's.
    if sum(map(is_known, value)) < 2:
        return any(_is_rows(item) or isinstance(item, dict) for item in value.values())
    if _by_column(value) is not None or any(_is_rows(value.get(key)) for key in ("data", "rows", "records")):
        return True
    return max(map(_content_inside, value.values())) > sum(map(is_content, value))


def _by_column(document: RawRow) -> Iterator[RawRow] | None:
    """The rows of a table saved column by column, as pandas and `Dataset.to_dict` do. Cells are joined by their key."""
    given = list(document.values())
    if not all(isinstance(column, list | dict) for column in given) or all(map(_is_rows, given)):
        return None
    columns = {
        name: cells if isinstance(cells, dict) else {str(index): cell for index, cell in enumerate(cells)}
        for name, cells in document.items()
    }
    keys = dict.fromkeys(key for cells in columns.values() for key in cells)
    is_whole = all(len(cells) == len(keys) for cells in columns.values())
    if all(map(str.isdigit, keys)):
        is_table = is_whole or all(isinstance(cells, dict) for cells in given)
    else:
        # One row whose fields are messages, or other objects of one shape, looks much the same.
        is_table = (
            is_whole and sum(map(is_content, document)) > 1 and not (any(map(is_known, keys)) or holds_turns(given))
        )
    return ({name: cells.get(key) for name, cells in columns.items()} for key in keys) if is_table else None


def _grouped(document: RawRow, name: str, source: str | None, header: RawRow) -> Iterator[Placed | Rejection]:
    """Rows under keys. A key over a list is its rows' source where there are several, and a key over a row its id."""
    if (table := _by_column(document)) is not None:
        yield from (_row(f"{name}, row {number}", row) for number, row in enumerate(table, 1))
        return
    whole, document = document, _without_header(document)
    # A header's system prompt or rubric may be meant for every row. As a column it is named, and can be given a role.
    header = header | {f"header_{key}": whole[key] for key in whole if key not in document and is_for_the_judge(key)}
    lists = {key: value for key, value in document.items() if _is_rows(value)}
    for key, rows in lists.items():
        inherited = header | ({"category": source or key} if source or len(lists) > 1 else {})
        for number, row in enumerate(rows, 1):
            yield _row(f"{name}, {key!r}, row {number}", {**inherited, **row} if isinstance(row, dict) else row)
    for key, value in document.items():
        if lists and (key in lists or not _content_inside({key: value})):
            continue
        if _holds_rows(value):
            yield from _grouped(value, f"{name}, {key!r}", source or key, header)
        elif isinstance(value, dict):
            yield f"{name}, {key!r}", {"id": key, **header, **({"category": source} if source else {}), **value}
