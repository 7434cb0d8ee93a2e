"""CSV and TSV as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.columns import is_known, normal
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
)

_DELIMITERS = ",\t;|"
MAX_TITLE_ROWS = 30


def read_table(path: Path, encoding: str | None) -> Iterator[Placed | Rejection]:
    """Rows are numbered as a spreadsheet shows them. Every cell stays a string."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_STORED_CHARACTERS))
    with open_text(path, encoding) as text:
        delimiter, header_number, padded = _find_header(text.read(1 << 18))
        text.seek(0)
        yield from rows_under_header(_cells(text, path, delimiter, padded), header_number, str(path))


def rows_under_header(rows: Iterable[list[Any]], header_number: int, name: str) -> Iterator[Placed | Rejection]:
    """Blank rows and repeats of the header are skipped."""
    header: list[str] = []
    last_filled = 0
    for number, cells in enumerate(rows, 1):
        texts = [str(cell).strip() for cell in cells]
        if not any(texts):
            if number - last_filled > MAX_BLANK_ROWS:
                raise RubricRMError(f"{name}, row {last_filled + 1}: {TOO_MANY_BLANKS}")
            continue
        last_filled = number
        if number == header_number:
            header = _header(texts, name)
        elif header and texts != header:
            yield _row(f"{name}, row {number}", header, cells, texts)


def header_fit(cells: Sequence[Any]) -> tuple[int, int]:
    """How many known column names a row has, if it has several, and how many names in all."""
    names = {name for cell in cells if 0 < len(name := str(cell).strip()) < 64}
    known = sum(map(is_known, names))
    return known if known > 1 else 0, len(names)


def _cells(text: TextIO, path: Path, delimiter: str, padded: bool) -> Iterator[list[str]]:
    number, size, delimiters = 1, 0, 0

    def lines() -> Iterator[str]:
        # The csv module limits a cell, but only after it has taken a whole line, and it does not limit a row.
        nonlocal size, delimiters
        while line := text.readline(MAX_STORED_CHARACTERS + 1):
            size, delimiters = size + len(line), delimiters + line.count(delimiter)
            if size > MAX_STORED_CHARACTERS or delimiters > MAX_ROW_VALUES:
                cause = TOO_LARGE_TO_READ if size > MAX_STORED_CHARACTERS else TOO_MANY_VALUES
                raise RubricRMError(f"{path}, row {number}: {cause} Remove it, or close the quote that it leaves open.")
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=padded, strict=True):
            yield cells
            number, size, delimiters = number + 1, 0, 0
    except csv.Error as error:
        # After a stray quote, no later row's boundaries can be trusted.
        raise RubricRMError(
            f"{path}, row {number}: A quote is unclosed or misplaced ({error}). Mend that row, or save the file again "
            "as CSV."
        ) from None


def _find_header(head: str) -> tuple[str, int, bool]:
    """The delimiter and row that give the most known column names, then the most cells; and if spaces follow it."""
    best, found = (0, 0), (",", 1, False)
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = csv.reader(io.StringIO(head), delimiter=delimiter)
            for number, cells in enumerate(islice(rows, MAX_TITLE_ROWS), 1):
                if (fit := header_fit(cells)) > best:
                    best, found = fit, (delimiter, number, len(cells) > 1 and all(c[:1] == " " for c in cells[1:]))
    return found


def _header(names: list[str], place: str) -> list[str]:
    for name, count in Counter(map(normal, names)).items():
        if count > 1 and is_known(name):
            raise RubricRMError(f"{place} has {count} columns named {name!r}. Rename or delete all but one.")
    return names


def _row(place: str, header: list[str], cells: list[Any], texts: list[str]) -> Placed | Rejection:
    if any(texts[len(header) :]):
        detail = f"The row has {len(cells)} cells under {len(header)} headings. Quote cells that hold the delimiter."
        return Rejection(place, "malformed", detail)
    cells += [""] * (len(header) - len(cells))
    return place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
