"""A source as users write it: `LOCATION`, or `LOCATION::key=value,key=value`."""

from __future__ import annotations

import codecs
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.rubric import Pitfalls
from rubric_rm.readers.columns import ROLES
from rubric_rm.readers.labels.numbers import DECIMAL_MARKS

_TEXT_OPTIONS = ("split", "config", "revision", "encoding", "labels", "decimal", "pitfalls")


@dataclass(frozen=True)
class Source:
    """Where rows come from and how to read them. `count` and `share` say how much of it goes into a mix."""

    location: str
    split: str | None = None
    config: str | None = None
    revision: str | None = None
    encoding: str | None = None
    labels: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    count: int | None = None
    share: float | None = None
    max_pixels: int | None = None
    decimal: str | None = None
    pitfalls: Pitfalls = "faults"

    @property
    def is_local(self) -> bool:
        return os.path.exists(self.location) or any(sign in self.location for sign in "*?[")  # noqa: PTH110

    @property
    def name(self) -> str:
        """A name that is safe to publish: a hub id, or the end of a path or a glob."""
        if not self.is_local:
            return self.location
        path = Path(self.location).resolve()
        return path.name if path.exists() else f"{path.parent.name}/{path.name}"


def parse_source(text: str | os.PathLike[str], columns: Mapping[str, str] | None = None, **options: Any) -> Source:
    """Options written after `::` take the place of those passed here, and both take that of a folder's own."""
    location, written = os.path.expanduser(text), ""  # noqa: PTH111
    if "::" in location and not os.path.exists(location):  # noqa: PTH110
        location, _, written = location.rpartition("::")
    if not location:
        raise RubricRMError("The source is an empty string. Give a file, a folder, a glob or a hub id.")
    recorded = _recorded_reading(Path(location))
    columns = {**recorded.pop("columns", {}), **(columns or {})}
    options |= {key: value for key, value in recorded.items() if not options.get(key)}
    for option in filter(None, written.split(",")):
        key, equals, value = (part.strip() for part in option.partition("="))
        if equals and key in _TEXT_OPTIONS:
            options[key] = value
        elif equals and key in ("count", "weight", "max_pixels"):
            options["share" if key == "weight" else key] = _amount(key, value, location)
        elif equals and key in ROLES:
            columns[key] = value
        else:
            raise RubricRMError(
                f"{location}: {option!r} is not a source option. Write KEY=VALUE, where KEY is count, weight, "
                f"max_pixels, {', '.join(_TEXT_OPTIONS)} or a column's role ({', '.join(ROLES)})."
            )
    for role in columns.keys() - set(ROLES):
        raise RubricRMError(f"--column {role}=... names no role. Use one of {', '.join(ROLES)}.")
    source = replace(Source(location, columns=columns), **options)
    if source.decimal not in (None, *DECIMAL_MARKS):
        raise RubricRMError(f"{location}: decimal is {source.decimal!r}. Give {' or '.join(DECIMAL_MARKS)}.")
    if source.pitfalls not in get_args(Pitfalls):
        raise RubricRMError(f"--pitfalls is {source.pitfalls!r}. Give {' or '.join(get_args(Pitfalls))}.")
    try:
        codecs.lookup(source.encoding or "utf-8")
    except LookupError:
        raise RubricRMError(f"There is no encoding {source.encoding!r}. Give one such as cp1252 or gbk.") from None
    return source


def reading_of(source: Source) -> dict[str, Any]:
    """What a copy of the rows with new rubrics has to be read by. A reference is shown only to those who ask for it."""
    columns = {role: name for role, name in source.columns.items() if role not in ("rubric", "reference")}
    return {"columns": columns, "labels": source.labels, "decimal": source.decimal}


def _recorded_reading(path: Path) -> dict[str, Any]:
    """The `reading_of` the source whose rows `rubrics` has copied to `path`."""
    header = (path.parent if path.name == "rubrics.jsonl" else path) / "rubrics.json"
    try:
        with header.open("rb") as file:
            # The user's own data may have that name.
            is_ours = re.match(rb'\{\s*"version": 1,\s*"command": "rubrics"', file.read(100))
    except (OSError, ValueError):
        return {}
    try:
        return dict(json.loads(header.read_bytes()).get("reading", {})) if is_ours else {}
    except ValueError:
        raise RubricRMError(f"{header} is damaged. Run rubric-rm rubrics again, with a new --out.") from None


def _amount(key: str, value: str, location: str) -> float:
    try:
        amount = float(value) if key == "weight" else int(value)
    except ValueError:
        amount = 0
    if not 0 < amount < math.inf:
        kind = "number" if key == "weight" else "whole number"
        raise RubricRMError(f"{location}: {key} is {value!r}. Give a {kind} above 0.")
    return amount
