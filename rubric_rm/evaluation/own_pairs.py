"""A user's own pairs, in any layout that `prepare` reads. They wait in a scratch file, and not in memory."""

from __future__ import annotations

import os
import pickle
import random
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from rubric_rm.analysis.findings import listed
from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmark import BothOrders, Loaded
from rubric_rm.evaluation.items import BOTH_ORDERS, TIE, Item, Result, digest
from rubric_rm.readers import Rejection, Row
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import HELD_OUT, list_splits, output_rows, parse_source
from rubric_rm.readers.views import PairReader
from rubric_rm.store import Rows

_MOST_SECTIONS = 100
_NEARLY_ALL = 0.95
# Up to this many rows, a sample is drawn by content, so it is the same in any order. Beyond, only it is parsed.
_MOST_ROWS_HASHED = 5000


class OwnPairs(BothOrders):
    name = "pairs"
    title = "Pairs"
    pools_items = True
    rule = "Mean accuracy over both orders of every pair. A tie earns half, and a failure is wrong."

    def credit(self, result: Result) -> float:
        return super().credit(result) + sum(result.outcomes[order] == TIE for order in BOTH_ORDERS) / 4


def load_pairs(
    data: str, guidance: Guidance, *, split: str | None, limit: int | None, seed: int, by_content: bool, **layout: Any
) -> Loaded:
    """The labelled pairs of the held-out split, or `limit` of them. A larger sample holds every smaller one.

    `by_content` draws from data of any size as earlier releases did, whose folders go on with their own sample.
    """
    split, notes = held_out_split(data, split)
    reader = PairReader(parse_source(data, split=split, **layout), guidance)
    first = [row.pair for row in islice(reader, 20) if isinstance(row, Row)]
    total = reader.count() if limit and not by_content else 0
    if limit and total > _MOST_ROWS_HASHED and (items := _by_position(reader, total, limit, seed)):
        total = max(total, items.parsed)  # a row that ranks a list gives several pairs
    else:
        items = _Items(enumerate(reader))
        items.keep_one_order()
        total = len(items)
        if limit and limit < total:
            items.keep_first([digest(seed, item.key) for item in items], limit)
    if items.dropped:
        notes.append(f"Rows left out: {listed(items.dropped)}. The first is {items.first_dropped}.")
        if not items:
            raise RubricRMError(f"{data} holds no labelled pair. {notes[-1]} For a benchmark, pass --benchmark.")
    data_id: dict[str, Any] = {"fingerprint": digest(*map(repr, first)), "rows_read": reader.rows_read}
    return Loaded(items, split, [*notes, *reader.notes], total=total, **data_id)


def held_out_split(data: str, split: str | None) -> tuple[str | None, list[str]]:
    source = parse_source(data, split=split)
    if source.count or source.share:
        raise RubricRMError(f"{data}: count and weight are for mixing training data. Use --limit for a sample.")
    if source.split is not None:
        return source.split, []
    splits, path = list_splits(data), Path(source.location)
    if held_out := next((name for name in HELD_OUT if name in splits), None):
        return held_out, [f"Scored on the held-out split {held_out!r}. --split picks another."]
    if "train" in splits and not (path.is_file() or output_rows(path)):
        return None, ["The data has no held-out split. A judge that was trained on it will score too high."]
    return None, []


def _by_position(reader: PairReader, total: int, limit: int, seed: int) -> _Items | None:
    """None if the data has no more than `limit` pairs."""
    drawn = random.Random(seed).sample(range(total), total)
    taken = limit + limit // 4 + 50  # some rows give no pair
    while True:
        ranks = {number: rank for rank, number in enumerate(drawn[:taken])}
        rows = groupby(reader.only(ranks), lambda row: row.place.rsplit(", pair ", 1)[0])
        items = _Items((number, row) for (_, pairs), number in zip(rows, sorted(ranks), strict=False) for row in pairs)
        if len(items) > limit:
            items.keep_first([ranks[number] for number in items.numbers], limit)
            return items
        if taken >= total:
            return None
        taken *= 4


class _Items(Sequence[Item]):
    """`numbers` stand in for the ids that rows lack."""

    def __init__(self, rows: Iterable[tuple[int, Row | Rejection]]) -> None:
        self.dropped: Counter[str] = Counter()
        self.first_dropped = ""
        self.numbers: Sequence[int] = (numbers := array("q"))
        self._file, self._ends = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        self._hashes, self._swapped, self._sources = array("q"), array("q"), set[str]()
        weakref.finalize(self, self._file.close)
        for number, row in rows:
            if isinstance(row, Rejection):
                self.dropped[row.reason] += 1
                self.first_dropped = self.first_dropped or row.place
                continue
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(row)))
            self._hashes.append(hash(row.pair))
            self._swapped.append(hash(row.pair.swapped()))
            self._sources.add(row.source)
            numbers.append(number)
        self._file.flush()
        self.parsed = len(numbers)
        self._kept: Sequence[int] = range(self.parsed)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: Any) -> Any:
        start, end = self._ends[self._kept[index]], self._ends[self._kept[index] + 1]
        row: Row = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return Item(
            id=str(row.id or self.numbers[index] + 1),
            # A column with a value for each row or so is not a division into sections.
            subset=(len(self._sources) <= _MOST_SECTIONS and row.source) or "all",
            conversation=row.pair.conversation,
            responses=(row.pair.a, row.pair.b),
            right=(0 if row.pair.winner == "A" else 1,),
            showings=BOTH_ORDERS,
            images=row.pair.images,
            rubric=row.pair.rubric,
            reference=row.pair.reference,
            rubric_saw_label=row.rubric_saw_label,
        )

    def keep_first(self, ranks: Sequence[Any], count: int) -> None:
        places = sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:count])
        self._kept, self.numbers = [self._kept[n] for n in places], [self.numbers[n] for n in places]

    def keep_one_order(self) -> None:
        """Drop half of the rows if nearly all stand in both orders, as after `prepare --both-orders`.

        Both are judged anyway. Elsewhere a row in the other order is another rater's vote, and counts.
        """
        counts, pairs = Counter(self._hashes), list(zip(self._hashes, self._swapped, strict=True))
        if sum(counts[own] == counts[swapped] for own, swapped in pairs) >= _NEARLY_ALL * len(pairs):
            first: dict[int, int] = {}
            self._kept = [n for n, both in enumerate(pairs) if first.setdefault(min(both), both[0]) == both[0]]
        self.numbers = range(len(self._kept))


def rows_of(source: str, found: Loaded) -> Rows[str]:
    """What binds a folder to the data, for items that have been read and sampled already."""
    rows = Rows(source.partition("::")[0], lambda: [found.fingerprint], str)
    rows.count, rows.total, rows.size = len(found.items), found.total, found.rows_read
    return rows
