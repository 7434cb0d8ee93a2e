"""What reading yields: a labelled pair, or the reason why a row gave none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rubric_rm.core.pair import Pair, Verdict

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
TOO_MANY_BLANKS = f"Over {MAX_BLANK_ROWS:,} rows in a run are blank. Remove them."


def count_values(text: str) -> int:
    """An upper bound on the number of values in `text`, if it is JSON."""
    return text.count(",") + text.count("{") + text.count("[")


def has_more_values(text: str) -> bool:
    return len(text) > MAX_ROW_VALUES and count_values(text) > MAX_ROW_VALUES


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


@dataclass(slots=True)
class Row:
    """A labelled pair. `place` names its file and row, and `source` is its own source column, else the file's name."""

    pair: Pair
    place: str
    source: str
    id: str
    weight: float = 1.0
    rubric_saw_label: bool = False


@dataclass(slots=True)
class Rejection:
    """A row that gave no pair. `reason` is a short name to count by, and `detail` is a sentence for people."""

    place: str
    reason: str
    detail: str


class Unusable(Exception):
    """Raised where a row's fault is found, and turned into a `Rejection` where its place is known.

    `winner` is the label of two responses that are the same, or of which one is empty.
    """

    def __init__(self, reason: str, detail: str, winner: Verdict | None = None) -> None:
        self.reason, self.detail, self.winner = reason, detail, winner


RawRow = dict[str, Any]
Placed = tuple[str, RawRow]
