"""One file's rows, whatever its kind."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.files.json_files import json_splits, read_json
from rubric_rm.readers.files.tables import read_table
from rubric_rm.readers.files.text import open_text
from rubric_rm.readers.files.workbooks import data_sheets, is_workbook, read_workbook
from rubric_rm.readers.rows import Placed, Rejection

_KINDS = {"parquet": "parquet", "arrow": "arrow", "csv": "table", "tsv": "table"}
_KINDS |= dict.fromkeys(("xlsx", "xlsm"), "workbook")
_KINDS |= dict.fromkeys(("json", "jsonl", "ndjson"), "json")
_BATCH_ROWS = 256


def kind_by_name(path: Path) -> str | None:
    parts = [part for part in path.name.lower().split(".")[1:] if part not in ("gz", "bz2", "xz")]
    return _KINDS.get(parts[-1]) if parts else None


def read_file(path: Path, encoding: str | None, split: str | None = None) -> Iterator[Placed | Rejection]:
    kind = _kind(path, encoding)
    if kind == "json":
        return read_json(path, encoding, split)
    if kind == "workbook":
        return read_workbook(path, split)
    return read_table(path, encoding) if kind == "table" else _read_columnar(path, kind)


def file_splits(path: Path, encoding: str | None) -> list[str]:
    """The splits that one file holds under keys, or as sheets. Most hold none."""
    kind = _kind(path, encoding)
    if kind == "workbook":
        return sheets if len(sheets := data_sheets(path)) > 1 else []
    return json_splits(path, encoding) if kind == "json" else []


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
    with open_text(path, encoding, "replace") as text:
        head = text.read(4096).lstrip()
    if "\0" in head:
        raise RubricRMError(f"{path} is not a data file. Give JSON, JSON Lines, CSV, TSV, Parquet or .xlsx.")
    return "json" if head.startswith(("{", "[")) else "table"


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
