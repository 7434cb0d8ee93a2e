"""Numbers as people type them, and which mark a file uses as its decimal point."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rubric_rm.core.errors import RubricRMError

DECIMAL_MARKS = {"point": ".", "comma": ","}
_TRUTH = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
# The mark before exactly three digits may be a decimal point, or may separate thousands.
_TWO_WAYS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,. '’])\d{3}(?:\2\d{3})*)(?:(?!\2)([.,])(\d+))?")


def number(value: Any, decimal: str | None = None) -> float | None:
    """A finite number however it was typed, with true as 1 and false as 0.

    `decimal` settles 1.200 and 1,200. Without it the first is 1.2, and the second is no number.
    """
    if isinstance(value, str):
        return _typed_number(value, decimal) if len(value) <= 80 else None
    return None if value is None else _finite(value)


def _finite(value: Any) -> float | None:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def is_truth(value: Any) -> bool:
    return isinstance(value, bool) or (isinstance(value, str) and _tidy(value[:80]) in _TRUTH)


def reads_two_ways(value: Any) -> bool:
    return isinstance(value, str) and bool(_TWO_WAYS.fullmatch(_tidy(value[:80])))


@lru_cache(maxsize=4096)
def _tidy(typed: str) -> str:
    text = unicodedata.normalize("NFKC", typed).strip().lower().replace("−", "-")
    return re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)


@lru_cache(maxsize=4096)
def _typed_number(typed: str, decimal: str | None) -> float | None:
    return _finite(_plain_number(typed, decimal))


def _plain_number(typed: str, decimal: str | None) -> str | float:
    text = _tidy(typed)
    if match := _TWO_WAYS.fullmatch(text):
        return text if decimal is None else text.replace(match[1], "." if match[1] == decimal else "")
    if match := _GROUPED.fullmatch(text):
        return f"{match[1].replace(match[2], '')}.{match[4] or 0}"
    return _TRUTH.get(text, text.replace(",", "."))


@dataclass
class Separators:
    """What all the scores that one file holds as text show of its decimal mark."""

    shown: set[str] = field(default_factory=set)
    # For each mark, the place and the text of the first score that it leaves open.
    open: dict[str, tuple[str, str]] = field(default_factory=dict)
    open_count: int = 0
    largest_whole: float | None = None
    has_padding: bool = False

    def add(self, value: Any, place: str) -> None:
        if not isinstance(value, str):
            return
        text = _tidy(value[:80])
        if match := _TWO_WAYS.fullmatch(text):
            self.open.setdefault(match[1], (place, value))
            self.open_count += 1
            self.has_padding |= text.endswith("0")
        elif (amount := number(value)) is not None:
            if marks := re.findall("[.,]", text):
                repeats = marks.count(marks[-1]) > 1
                self.shown.add(".,".replace(marks[-1], "") if repeats else marks[-1])
            else:
                self.largest_whole = max(self.largest_whole or 0, abs(amount))

    def decimal(self, location: str) -> str | None:
        """None where the only score in doubt is better dropped than asked about."""
        if len(self.shown) == 1:
            return next(iter(self.shown))
        if not self.shown and self.open.keys() == {","} and self.open_count == 1:
            return None
        # What writes 95 without decimals does not write 1.2 as 1.200, and a scale that reaches 950 has few 1.2s.
        suggests_thousands = self.largest_whole is not None and (self.has_padding or self.largest_whole >= 100)
        if not self.shown and "," not in self.open and not suggests_thousands:
            return "."
        place, typed = next(iter(self.open.values()))
        readings = [
            f"  {location}::decimal={name}  reads it as {number(typed, mark):g}" for name, mark in DECIMAL_MARKS.items()
        ]
        opening = f"{place}: the score {typed!r} can be read in two ways, and the other scores do not settle which."
        raise RubricRMError("\n".join([opening, *readings, "Give the source in the form that is right."]))
