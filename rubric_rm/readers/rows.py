"""What reading yields, its limits, and cells as people type them."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.core.parts import BadMessage

# About half a million tokens: beyond any judge's context, and small enough to hold a batch of in memory.
MAX_ROW_CHARACTERS = 2_000_000
TOO_LARGE = f"The row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
# As stored, where images in base64 count too.
MAX_STORED_CHARACTERS = 16_000_000
TOO_LARGE_TO_READ = f"The row is longer than the limit of {MAX_STORED_CHARACTERS:,} characters, images included."
# Parsed, a list of empty objects takes 25 times the room of its text.
MAX_ROW_VALUES = 1_000_000
TOO_MANY_VALUES = f"The row holds more than the limit of {MAX_ROW_VALUES:,} values."
# A spreadsheet can be saved with all of its 1,048,576 rows.
MAX_BLANK_ROWS = 1_100_000
TOO_MANY_BLANKS = f"Over {MAX_BLANK_ROWS:,} consecutive rows are blank. Remove them."

# In the order in which an evaluation prefers them.
HELD_OUT = ("test", "test_prefs", "heldout", "holdout", "validation", "valid", "val", "dev", "eval")
SPLIT_NAMES = ("train", *HELD_OUT)

DECIMAL_MARKS = {"point": ".", "comma": ","}
_TRUTH = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
# The mark before exactly three digits may be a decimal point, or may separate thousands.
_TWO_WAYS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,. '’])\d{3}(?:\2\d{3})*)(?:(?!\2)([.,])(\d+))?")

RawRow = dict[str, Any]
Placed = tuple[str, RawRow]


@dataclass(slots=True)
class Row:
    """A labelled pair. `place` names its file and row, and `source` is its own source column, else the file's name."""

    pair: Pair
    place: str
    source: str
    id: str
    weight: float = 1.0
    rubric_saw_label: bool = False
    is_model_labelled: bool = False


@dataclass(slots=True)
class Rejection:
    """A row that gave no pair. `reason` is a short name to count by, and `detail` is a sentence for people."""

    place: str
    reason: str
    detail: str
    id: str = field(default="", compare=False)


class Unusable(Exception):
    """Raised where a row's fault is found, and turned into a `Rejection` where its place is known."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


# All that costs one row, and not the whole source.
ROW_FAULTS = (Unusable, BadMessage, RecursionError)


def rejection(place: str, problem: Exception, id: str = "") -> Rejection:
    if isinstance(problem, Unusable | BadMessage):
        return Rejection(place, problem.reason, str(problem), id)
    return Rejection(place, "malformed", "The row is nested too deeply.", id)


def readable(item: Placed | Rejection) -> Placed:
    """For a file in which every row is needed."""
    if isinstance(item, Rejection):
        raise RubricRMError(f"{item.place}: {item.detail} Mend or remove it.")
    return item


def count_values(text: str) -> int:
    """An upper bound on the number of values in `text`, if it is JSON."""
    return text.count(",") + text.count("{") + text.count("[")


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def valid_text(text: str) -> str:
    """For what only describes a row, where half of a character is not worth the loss of the row."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def short_name(value: Any) -> str:
    return "" if is_blank(value) else valid_text(str(value).strip()[:200])


def number(value: Any, decimal: str | None = None) -> float | None:
    """A finite number however it was typed, with true as 1 and false as 0.

    `decimal` settles 1.200 and 1,200. Without it the first is 1.2, and the second is no number.
    """
    if isinstance(value, str):
        return _typed_number(value, decimal) if len(value) <= 80 else None
    try:
        return amount if value is not None and math.isfinite(amount := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def is_truth(value: Any) -> bool:
    return isinstance(value, bool) or (isinstance(value, str) and _tidy(value[:80]) in _TRUTH)


def open_mark(value: Any) -> str | None:
    """The mark in a number such as 1.200, which can be read in two ways."""
    return match[1] if isinstance(value, str) and (match := _TWO_WAYS.fullmatch(_tidy(value[:80]))) else None


@lru_cache(maxsize=4096)
def _tidy(typed: str) -> str:
    text = unicodedata.normalize("NFKC", typed).strip().lower().replace("−", "-")
    return re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)


@lru_cache(maxsize=4096)
def _typed_number(typed: str, decimal: str | None) -> float | None:
    text = _tidy(typed)
    if match := _TWO_WAYS.fullmatch(text):
        text = text if decimal is None else text.replace(match[1], "." if match[1] == decimal else "")
    elif match := _GROUPED.fullmatch(text):
        text = f"{match[1].replace(match[2], '')}.{match[4] or 0}"
    else:
        text = text.replace(",", ".")
    try:
        return number(float(_TRUTH.get(text, text)))
    except ValueError:
        return None
