"""CSV, TSV and Excel workbooks, as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.values import snake_case
from rubric_rm.readers import rows as limits
from rubric_rm.readers.columns import is_known
from rubric_rm.readers.rows import MAX_STORED_CHARACTERS, SPLIT_NAMES, Placed, Rejection

_DELIMITERS = ",\t;|"
_MAX_TITLE_ROWS = 30
# A whole sheet is loaded before its first row.
_MAX_UNPACKED_BYTES = 150_000_000


def read_table(path: Path, text: TextIO) -> Iterator[Placed | Rejection]:
    """Rows are numbered as a spreadsheet shows them. Every cell stays a string."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_STORED_CHARACTERS))
    delimiter, header_number, padded = _find_header(text.read(1 << 18))
    text.seek(0)
    return _rows_under_header(_cells(text, path, delimiter, padded), header_number, str(path))


def is_workbook(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()
    return False


def data_sheets(path: Path) -> list[str]:
    """The visible sheets whose headings are known column names."""
    with _sheets(path) as sheets:
        return [name for name, sheet in sheets.items() if _sheet_header(sheet)[0][0]]


def read_workbook(path: Path, only: str | None) -> Iterator[Placed | Rejection]:
    """The rows of the sheet `only`, or else of every data sheet, or else of the first sheet that has cells."""
    with _sheets(path) as sheets:
        headers = {name: _sheet_header(sheet) for name, sheet in sheets.items() if only in (None, name)}
        names = [name for name, (fit, _) in headers.items() if fit[0]]
        for name in names or [name for name, (fit, _) in headers.items() if fit[1]][:1]:
            number = headers[name][1]
            yield from _rows_under_header(_sheet_rows(sheets[name], number), number, f"{path}, sheet {name!r}")


def _rows_under_header(rows: Iterable[list[Any]], header_number: int, name: str) -> Iterator[Placed | Rejection]:
    """Blank rows and repeats of the header are skipped."""
    header: list[str] = []
    last_filled = 0
    for number, cells in enumerate(rows, 1):
        texts = [str(cell).strip() for cell in cells]
        if not any(texts):
            if number - last_filled > limits.MAX_BLANK_ROWS:
                raise RubricRMError(f"{name}, row {last_filled + 1}: {limits.TOO_MANY_BLANKS}")
            continue
        last_filled = number
        if number == header_number:
            header = texts
            for column, count in Counter(map(snake_case, header)).items():
                if count > 1 and is_known(column):
                    raise RubricRMError(f"{name} has {count} columns named {column!r}. Rename or delete all but one.")
        elif header and texts != header:
            yield _row(f"{name}, row {number}", header, cells, texts)


def _header_fit(cells: Sequence[Any]) -> tuple[int, int]:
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
            if size > MAX_STORED_CHARACTERS or delimiters > limits.MAX_ROW_VALUES:
                cause = limits.TOO_LARGE_TO_READ if size > MAX_STORED_CHARACTERS else limits.TOO_MANY_VALUES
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
            for number, cells in enumerate(islice(rows, _MAX_TITLE_ROWS), 1):
                fit = _header_fit(cells)
                # A file of prompts may have one known name, and more commas or semicolons in its texts than above them.
                fit = max(fit, (number == 1 and any(map(is_known, cells)), fit[1]))
                if fit > best:
                    best, found = fit, (delimiter, number, len(cells) > 1 and all(c[:1] == " " for c in cells[1:]))
    return found


def _row(place: str, header: list[str], cells: list[Any], texts: list[str]) -> Placed | Rejection:
    if any(texts[len(header) :]):
        detail = f"The row has {len(cells)} cells under {len(header)} headings. Quote cells that hold the delimiter."
        return Rejection(place, "malformed", detail)
    cells += [""] * (len(header) - len(cells))
    # A first column without a heading is the index that pandas writes.
    named = enumerate(zip(header, cells, strict=False), 1)
    return place, {name or f"column {n}": cell for n, (name, cell) in named if name or (n > 1 and cell != "")}


@contextmanager
def _sheets(path: Path) -> Iterator[dict[str, Any]]:
    import python_calamine as calamine

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename)
        if size > _MAX_UNPACKED_BYTES:
            raise RubricRMError(f"{path} unpacks to over {_MAX_UNPACKED_BYTES:,} bytes. Save the sheet as CSV.")
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            shown = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
            titles = [each.name for each in book.sheets_metadata if (each.typ, each.visible) == shown]
            sheets = {title: book.get_sheet_by_name(title, load_merged_cells=True) for title in titles}
            yield {title.lower() if title.lower() in SPLIT_NAMES else title: sheets[title] for title in titles}
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise RubricRMError(f"{path} is not a whole workbook ({error!r:.200}). Save it again, or as CSV.") from None


def _sheet_header(sheet: Any) -> tuple[tuple[int, int], int]:
    """How well the sheet's best row serves as its headings, and that row's number."""
    head = sheet.to_python(skip_empty_area=False, nrows=_MAX_TITLE_ROWS)
    fits = [(_header_fit(cells), number) for number, cells in enumerate(head, 1)]
    return max(fits, key=lambda found: found[0], default=((0, 0), 1))


def _sheet_rows(sheet: Any, header: int) -> Iterator[list[Any]]:
    """Numbers stay numbers. A cell that is merged over several rows belongs to each, but is stored in the first."""
    rows = sheet.to_python(skip_empty_area=False)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        for cells in rows[first + 1 : last + 1] if first >= header else ():
            if column < len(cells) and any(cell != "" for cell in cells):
                cells[column] = rows[first][column]
    return (list(map(_typed, cells)) for cells in rows)


def _typed(cell: Any) -> Any:
    """A workbook holds 7 as 7.0, and a date as an object."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 1e16 else cell
    return cell if isinstance(cell, int) else str(cell)
