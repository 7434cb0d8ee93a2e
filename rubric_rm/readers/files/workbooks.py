"""Excel workbooks. A sheet is read as a table is, but its numbers stay numbers."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.files.split_names import SPLIT_NAMES
from rubric_rm.readers.files.tables import MAX_TITLE_ROWS, header_fit, rows_under_header
from rubric_rm.readers.rows import Placed, Rejection

# All of a workbook's text is loaded before its first row, at up to four bytes a character.
_MAX_UNPACKED_BYTES = 150_000_000
_MERGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def data_sheets(path: Path) -> list[str]:
    """The visible sheets whose headings are known column names."""
    with _opened(path) as sheets:
        return [name for name, sheet in sheets.items() if _header(sheet)[0][0]]


def read_workbook(path: Path, only: str | None = None) -> Iterator[Placed | Rejection]:
    """The rows of the sheet `only`, or else of every data sheet, or else of the first sheet that has cells."""
    with _opened(path) as sheets:
        headers = {name: _header(sheet) for name, sheet in sheets.items() if only in (None, name)}
        names = [name for name, (fit, _) in headers.items() if fit[0]]
        for name in names or [name for name, (fit, _) in headers.items() if fit[1]][:1]:
            sheet, number = sheets[name], headers[name][1]
            # A cell to the right of the headings is a remark, since no cell of a workbook spills into the next.
            width = len(next(islice(_rows(sheet), number - 1, None)))
            rows = _unmerged(_rows(sheet, width), _merges(sheet, number))
            yield from rows_under_header(rows, number, f"{path}, sheet {name!r}")


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, Any]]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename)
        if size > _MAX_UNPACKED_BYTES:
            raise RubricRMError(f"{path} unpacks to over {_MAX_UNPACKED_BYTES:,} bytes. Save the sheet as CSV.")
        with path.open("rb") as file:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about styles and drawings.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                yield {_name(sheet.title): sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except (RubricRMError, PermissionError):
        raise
    except Exception as error:  # The library passes on whatever the zip and XML parsers raise.
        raise RubricRMError(f"{path} is not a whole workbook ({error!r:.200}). Save it again, or as CSV.") from None


def _name(title: str) -> str:
    return title.lower() if title.lower() in SPLIT_NAMES else title


def _header(sheet: Any) -> tuple[tuple[int, int], int]:
    """How well the sheet's best row serves as its headings, and that row's number."""
    fits = [(header_fit(cells), number) for number, cells in enumerate(islice(_rows(sheet), MAX_TITLE_ROWS), 1)]
    return max(fits, key=lambda found: found[0], default=((0, 0), 1))


def _rows(sheet: Any, width: int | None = None) -> Iterator[list[Any]]:
    # Some writers record a size that is smaller than the sheet.
    sheet.reset_dimensions()
    return (list(map(_value, row[:width])) for row in sheet.iter_rows())


def _merges(sheet: Any, header: int) -> dict[int, list[tuple[int, int]]]:
    """By the first row of each merged range under the headings, its column from 0 and its last row.

    A sheet that is streamed does not list them.
    """
    from openpyxl.utils import range_boundaries

    ranges, window = set(), b""
    with sheet._get_source() as xml:
        while chunk := xml.read(1 << 20):
            ranges.update(_MERGE.findall(window := window[-100:] + chunk))
    found = defaultdict(list)
    for column, first, _, last in (range_boundaries(cells.decode()) for cells in ranges):
        if header < first < last:
            found[first].append((column - 1, last))
    return found


def _unmerged(rows: Iterator[list[Any]], merges: dict[int, list[tuple[int, int]]]) -> Iterator[list[Any]]:
    """A cell that is merged over several rows belongs to each, and is stored only in the first."""
    above: dict[int, tuple[Any, int]] = {}
    for number, cells in enumerate(rows, 1):
        above |= {column: (cells[column], last) for column, last in merges.get(number, ()) if column < len(cells)}
        above = {column: held for column, held in above.items() if number <= held[1]}
        if above and any(cell != "" for cell in cells):
            cells += [""] * (max(above) + 1 - len(cells))
            for column, (value, _) in above.items():
                cells[column] = value
        yield cells


def _value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":  # "#NAME?" is what is left of text that began with "=".
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return value if isinstance(value, int | float) else unescape(str(value))
