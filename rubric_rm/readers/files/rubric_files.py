"""One rubric for all prompts, from a file."""

import json
import os
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.rubric import MAX_CRITERIA, Pitfalls, Rubric
from rubric_rm.formats.registry import MAX_BYTES, read_text_file
from rubric_rm.readers.columns import normal
from rubric_rm.readers.labels.numbers import is_truth, number
from rubric_rm.readers.opening import read_file
from rubric_rm.readers.rows import Placed, Rejection
from rubric_rm.readers.turns import unpack

_YAML, _ROWS = (".yaml", ".yml"), (".jsonl", ".csv", ".tsv", ".xlsx")
_TOTALS = ("total", "totals", "sum", "total_points", "grand_total")
_DATA = (".json", *_YAML, *_ROWS)


def read_rubric_file(file: str | os.PathLike[str], *, pitfalls: Pitfalls = "faults") -> Rubric:
    """JSON or YAML holds a list of criteria, JSON Lines or a table one in each row, and other files a numbered list."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise RubricRMError(f"There is no rubric file {path}. Give a JSON, YAML, CSV or text file of criteria.")
    if path.stat().st_size > MAX_BYTES:
        raise RubricRMError(f"{path} is over {MAX_BYTES:,} bytes. Give a file that holds one rubric.")
    if (suffix := path.suffix.lower()) == ".toml":
        raise RubricRMError(f"{path} is not read as a rubric. Save it as JSON, YAML, CSV or a numbered list.")
    value: Any
    if suffix in _ROWS:
        value = list(map(_criterion_in, islice(read_file(path, None), MAX_CRITERIA + 1)))
    else:
        value = read_text_file(str(path), "rubric")
    try:
        value = json.loads(value) if suffix == ".json" else yaml.safe_load(value) if suffix in _YAML else value
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise RubricRMError(f"{path} cannot be read: {error}. Mend the file.") from None
    rubric = Rubric.of(value, f"The rubric in {path}", pitfalls=pitfalls)
    if normal(last := rubric.criteria[-1].text) in _TOTALS:
        raise RubricRMError(f"The rubric in {path} ends with {last!r}, which would be graded. Remove that row.")
    return rubric


def read_given_rubric(file: Path | None, pitfalls: Any = "faults") -> Rubric | str | None:
    """`--rubric` for a judge of pairs, which is shown a text file as it stands, with its headings and asides."""
    if file is None:
        return None
    if file.suffix.lower() in _DATA:
        return read_rubric_file(file, pitfalls=pitfalls)
    return read_text_file(str(file), "rubric")


def _criterion_in(row: Placed | Rejection) -> dict[str, Any]:
    if isinstance(row, Rejection):
        raise RubricRMError(f"{row.place}: {row.detail}")
    fields = {normal(name): cell for name, cell in row[1].items()}
    for name in fields.keys() & {"points", "weight"}:
        if isinstance(cell := fields[name], str) and not is_truth(cell) and (typed := number(cell)) is not None:
            fields[name] = typed
    return fields | {"tags": unpack(fields.get("tags")) or None}
