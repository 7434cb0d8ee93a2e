"""One file's rows, whatever its kind, its compression and its encoding."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.json_files import json_splits, read_json
from rubric_rm.readers.rows import Placed, Rejection
from rubric_rm.readers.tables import data_sheets, is_workbook, read_table, read_workbook

_KINDS = {"parquet": "parquet", "arrow": "arrow", "csv": "table", "tsv": "table"}
_KINDS |= dict.fromkeys(("xlsx", "xlsm"), "workbook")
_KINDS |= dict.fromkeys(("json", "jsonl", "ndjson"), "json")
_BATCH_ROWS = 256
_COMPRESSED: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_COMPRESSED |= {b"BZh%d" % level: bz2.open for level in range(1, 10)}
# A file that names its own encoding overrides --encoding, which covers all the sources of one command.
_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_NOT_DATA = {
    b"PK\x03\x04": "is a zip archive, or no whole .xlsx workbook. Unpack it, or save the sheet as .xlsx or as CSV",
    b"\xd0\xcf\x11\xe0": "is an .xls workbook, or one with a password. Save the sheet as plain .xlsx or as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it with `zstd -d`",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`",
}


def kind_by_name(path: Path) -> str | None:
    parts = [part for part in path.name.lower().split(".")[1:] if part not in ("gz", "bz2", "xz")]
    return _KINDS.get(parts[-1]) if parts else None


def read_file(
    path: Path, encoding: str | None, split: str | None = None, parse_float: Callable[[str], Any] | None = None
) -> Iterator[Placed | Rejection]:
    kind = _kind(path, encoding)
    if kind == "json":
        yield from read_json(path, partial(_open_text, path, encoding), split, parse_float)
    elif kind == "table":
        with _open_text(path, encoding) as text:
            yield from read_table(path, text)
    else:
        yield from read_workbook(path, split) if kind == "workbook" else _read_columnar(path, kind)


def file_splits(path: Path, encoding: str | None) -> list[str]:
    """The splits that one file holds under keys, or as sheets. Most hold none."""
    kind = _kind(path, encoding)
    if kind == "workbook":
        return sheets if len(sheets := data_sheets(path)) > 1 else []
    return json_splits(path, partial(_open_text, path, encoding)) if kind == "json" else []


def is_data_file(path: Path) -> bool:
    """Whether a file that lies in a folder is to be read. A workbook there may hold only notes, or be a lock file."""
    kind = kind_by_name(path) if path.is_file() else None
    return is_workbook(path) and bool(data_sheets(path)) if kind == "workbook" else kind is not None


def _kind(path: Path, encoding: str | None) -> str:
    if not path.is_file():
        raise RubricRMError(f"{path} is a pipe or a device. Save its rows to a file, and give that.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return "parquet"
    if magic == b"PK\x03\x04" and is_workbook(path):
        return "workbook"
    if (kind := kind_by_name(path)) and kind != "workbook":
        return kind
    with _open_text(path, encoding, "replace") as text:
        head = text.read(4096).lstrip()
    if "\0" in head:
        raise RubricRMError(f"{path} is not a data file. Give JSON, JSON Lines, CSV, TSV, Parquet or .xlsx.")
    return "json" if head.startswith(("{", "[")) else "table"


@contextmanager
def _open_text(path: Path, encoding: str | None, errors: str = "strict") -> Iterator[TextIO]:
    """Line ends arrive as `\\n`. Damage found while reading is raised as a `RubricRMError`."""
    with path.open("rb") as file:
        magic = file.read(6)
    opener = next((opener for start, opener in _COMPRESSED.items() if magic.startswith(start)), open)
    try:
        with opener(path, "rb") as binary:
            head = binary.read(64)
            binary.seek(0)
            for start, problem in _NOT_DATA.items():
                if head.startswith(start):
                    raise RubricRMError(f"{path} {problem}.")
            if not encoding or json.detect_encoding(head) in _WITH_BOM:
                encoding = json.detect_encoding(head)
            with io.TextIOWrapper(binary, encoding, errors) as text:
                # The default of 8 KB makes a long line of many small reads.
                text._CHUNK_SIZE = 1 << 18  # type: ignore[attr-defined]
                yield text
    except UnicodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 10] if isinstance(error, UnicodeDecodeError) else b""
        raise RubricRMError(
            f"{path} is not in the encoding {encoding}, near {near!r}. Save it as UTF-8, or name its encoding, as in "
            f"{path.name}::encoding=cp1252 (Excel on Western Windows) or encoding=utf-16-le."
        ) from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        # gzip and bz2 report damage as an OSError that has no number. One that has is the system's.
        if getattr(error, "errno", None):
            raise
        raise RubricRMError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None


def _read_columnar(path: Path, kind: str) -> Iterator[Placed]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        with pa.OSFile(str(path)) as file:
            if kind == "parquet":
                batches = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_BATCH_ROWS)
            elif file.read_at(6, 0) == b"ARROW1":
                batches = pa.ipc.open_file(file).read_all().to_batches(_BATCH_ROWS)
            else:
                file.seek(0)
                batches = pa.ipc.open_stream(file)
            name = str(path)
            for batch in batches:
                for record in batch.to_pylist():
                    number += 1
                    yield f"{name}, row {number}", record
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise RubricRMError(f"{path} is not a whole {kind} file ({error}). Copy or download it again.") from None
