"""A user's own pairs, in any layout that `prepare` reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from rubric_rm.analysis.intervals import Coefficients
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.evaluation.benchmarks.base import BOTH_ORDERS, BothOrders, Loaded, normalised
from rubric_rm.evaluation.items import TIE, Item, Result
from rubric_rm.readers import Rejection, Row, list_splits
from rubric_rm.readers.pairs import PairReader
from rubric_rm.readers.row_rubrics import RowRubrics
from rubric_rm.readers.sources import HELD_OUT, output_rows, parse_source

_MOST_SECTIONS = 100
_NEARLY_ALL = 0.95


class OwnPairs(BothOrders):
    name = "pairs"
    title = "Pairs"
    rule = "Mean accuracy over both orders of every pair. A tie earns half, and a failure is wrong."

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        labels: str | None = None,
        rubrics: RowRubrics | None = None,
        pitfalls: str = "faults",
    ) -> None:
        self._columns, self._labels, self._pitfalls = columns, labels, pitfalls
        self._rubrics = rubrics or RowRubrics(references=False)

    def load(self, data: str, split: str | None) -> Loaded:
        source = parse_source(data, split=split)
        if source.count or source.share:
            raise RubricRMError(f"{data}: count and weight are for mixing training data. Use --limit for a sample.")
        split, notes = source.split, []
        if split is None:
            splits, path = list_splits(data), Path(source.location)
            split = next((name for name in HELD_OUT if name in splits), None)
            if split:
                notes.append(f"Scored on the held-out split {split!r}. --split picks another.")
            elif "train" in splits and not (path.is_file() or output_rows(path)):
                notes.append("The data has no held-out split. A judge that was trained on it will score too high.")
        rows, first_dropped = [], ""
        dropped: Counter[str] = Counter()
        source = parse_source(data, self._columns, split=split, labels=self._labels, pitfalls=self._pitfalls)
        reader = PairReader(source, rubrics=self._rubrics)
        for row in reader:
            if isinstance(row, Rejection):
                dropped[row.reason] += 1
                first_dropped = first_dropped or row.place
            else:
                rows.append(row)
        rows = _in_one_order(rows)
        if dropped:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
            left_out = f"Rows left out: {reasons}. The first is {first_dropped}."
            if not rows:
                raise RubricRMError(f"{data} holds no labelled pair. {left_out} For a benchmark, pass --benchmark.")
            notes.append(left_out)
        notes += reader.readings.inferred
        # A column with a value for each row or so is not a division into sections.
        has_sections = len({row.source for row in rows}) <= _MOST_SECTIONS
        items = [
            Item(
                id=str(row.id or number),
                subset=(has_sections and row.source) or "all",
                conversation=row.pair.conversation,
                responses=(row.pair.a, row.pair.b),
                right=(0 if row.pair.winner == "A" else 1,),
                images=row.pair.images,
                rubric=row.pair.rubric,
                reference=row.pair.reference,
                rubric_saw_label=row.rubric_saw_label,
            )
            for number, row in enumerate(rows, 1)
        ]
        return Loaded(items, split, notes)

    def credit(self, result: Result) -> float:
        return super().credit(result) + sum(result.outcomes[shown] == TIE for shown in BOTH_ORDERS) / 4

    def overall(self, groups: Mapping[str, int]) -> Coefficients:
        return normalised(groups)


def _in_one_order(rows: list[Row]) -> list[Row]:
    """Half of the rows where nearly all stand in both orders, as after `prepare --both-orders`: both are judged anyway.

    Elsewhere a row in the other order is another rater's vote, and counts.
    """
    counts = Counter(row.pair for row in rows)
    if sum(count for pair, count in counts.items() if counts[pair.swapped()] == count) < _NEARLY_ALL * len(rows):
        return rows
    kept: set[Pair] = set()
    for pair in counts:
        if pair.swapped() not in kept:
            kept.add(pair)
    return [row for row in rows if row.pair in kept]
