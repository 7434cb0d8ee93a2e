"""The two passes of `prepare`. The first pools the pairs that pass the checks which need no other pair. The second
chooses among them, and audits and writes those that are kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rubric_rm.core.progress import Progress
from rubric_rm.data.auditing import Audit, spread
from rubric_rm.data.duplicates import Benchmarks, NearDuplicates
from rubric_rm.data.pool import Indices, Pool, beyond_quota, held_out, quotas, repeats
from rubric_rm.data.tokens import TokenCounter, Trimmer
from rubric_rm.data.writer import DatasetWriter, Example, Ledger, extra_columns
from rubric_rm.readers import Rejection, Row
from rubric_rm.readers.rows import Unusable
from rubric_rm.readers.sources import Source

_BATCH_ROWS = 64


@dataclass
class Intake:
    pool: Pool
    ledger: Ledger
    drop_sources: Collection[str]
    special_tokens: str
    counter: TokenCounter | None
    max_tokens: int | None
    both_orders: bool
    benchmarks: Benchmarks | None
    drop_overlap: bool
    near_duplicates: NearDuplicates | None

    extra_columns: set[str] = field(default_factory=set)
    trimmed: Counter[str] = field(default_factory=Counter)
    sources_dropped: set[str] = field(default_factory=set)
    # Benchmark names: those that pooled pairs overlap with, and how many pairs were dropped for each.
    overlapping: dict[int, tuple[str, ...]] = field(default_factory=dict)
    overlap_dropped: Counter[str] = field(default_factory=Counter)

    def take(self, items: Iterable[Row | Rejection], origin: int) -> Iterator[None]:
        """Pool one source's pairs, yielding now and then so that the caller can show progress."""
        trimmer = (
            None if self.special_tokens == "escape" else Trimmer(self.counter.special_tokens if self.counter else ())
        )
        batch: list[tuple[Row, tuple[str, ...]]] = []
        for item in items:
            if isinstance(item, Rejection):
                self.ledger.drop(item.place, item.reason, item.detail)
                continue
            try:
                batch.append((item, self._screen(item, trimmer)))
            except Unusable as problem:
                self.ledger.drop(item.place, problem.reason, problem.detail)
            if len(batch) == _BATCH_ROWS:
                self._pool(batch, origin)
                batch = []
                yield
        if batch:
            self._pool(batch, origin)

    def _screen(self, row: Row, trimmer: Trimmer | None) -> tuple[str, ...]:
        """The benchmarks that a row to keep overlaps with."""
        if row.source in self.drop_sources:
            self.sources_dropped.add(row.source)
            raise Unusable("dropped_source", f"The source {row.source!r} was left out.")
        if trimmer and (pair := trimmer.trimmed(row.pair)) is not row.pair:
            if self.special_tokens == "drop":
                raise Unusable("special_token", "A response holds a chat-template token.")
            row.pair = pair
            self.trimmed[row.source] += 1
        matches = self.benchmarks.matches(row.pair.conversation) if self.benchmarks else {}
        if matches and self.drop_overlap:
            self.overlap_dropped.update(matches.keys())
            raise Unusable("benchmark_overlap", f"The prompt is also at {next(iter(matches.values()))}.")
        return tuple(matches)

    def _pool(self, batch: list[tuple[Row, tuple[str, ...]]], origin: int) -> None:
        hashes = [self.pool.place(row) for row, _ in batch]
        lengths = [0] * len(batch)
        if self.counter:
            lengths = self.counter.count([row.pair for row, _ in batch])
            if self.both_orders:
                lengths = list(map(max, lengths, self.counter.count([row.pair.swapped() for row, _ in batch])))
        for (row, overlaps), its_hashes, length in zip(batch, hashes, lengths, strict=True):
            if self.max_tokens and length > self.max_tokens:
                self.ledger.drop(row.place, "too_long", f"The prompt has {length:,} tokens, over {self.max_tokens:,}.")
                continue
            if overlaps:
                self.overlapping[len(self.pool)] = overlaps
            if self.near_duplicates:
                self.near_duplicates.add(row.pair)
            if row.pair.images or row.pair.rubric or row.pair.reference:
                self.extra_columns |= extra_columns(row.pair, row.rubric_saw_label)
            self.pool.add(row, its_hashes, origin, length)


_REPEATS = {"duplicate": "repeats", "contradictory": "has the opposite label of", "near_duplicate": "nearly repeats"}


class Build:
    def __init__(self, intake: Intake, progress: Progress) -> None:
        self._intake = intake
        self._progress = progress
        self._facts = intake.pool.columns()
        self._keep = np.ones(len(intake.pool), bool)
        self._audit = Audit()
        self._near_duplicates: int | None = None
        self._winners: Counter[str | None] = Counter()

    @property
    def kept(self) -> Indices:
        return np.flatnonzero(self._keep)

    def kept_by_source(self, sources: int) -> list[int]:
        return [int(n) for n in np.bincount(self._facts["origin"][self._keep].astype(np.intp), minlength=sources)]

    def choose(self, sources: Sequence[Source], drop_near_duplicates: bool) -> None:
        """Repeats go before counts are taken, so that a source gives as many pairs as were asked of it."""
        for index, reason, other in repeats(self._facts["content"], self._facts["lesser_won"]):
            self._drop_repeat(index, reason, other)
        if drop_near_duplicates:
            for index, other in self._find_near_duplicates().items():
                self._drop_repeat(index, "near_duplicate", other)
        for origin, quota in enumerate(quotas(sources, self.kept_by_source(len(sources)))):
            candidates = np.flatnonzero(self._keep & (self._facts["origin"] == origin))
            for index in beyond_quota(candidates, self._facts["draw"], quota).tolist():
                self._drop(index, "not_sampled", f"The mix takes {quota:,} pairs from this source.")
        if not drop_near_duplicates:
            self._find_near_duplicates()

    def write(self, writer: DatasetWriter, validation: float) -> None:
        # Ordered by hash, the first rows of a mix are a fair sample of it.
        kept = self.kept[np.argsort(self._facts["content"][self._keep])]
        is_held_out = held_out(self._facts["opening"][kept], self._facts["prompt"][kept], validation)
        writer.write("train", self._examples(kept[~is_held_out], "train"))
        writer.write("validation", self._examples(kept[is_held_out], "validation"))

    def findings(self, drop_near_duplicates: bool) -> dict[str, Any]:
        intake = self._intake
        overlap = Counter(name for index, names in intake.overlapping.items() if self._keep[index] for name in names)
        overlap += intake.overlap_dropped
        return {
            "pairs": len(self.kept),
            "a_wins": round(self._winners["A"] / self._winners.total(), 4),
            **self._audit.findings(),
            "tokens": spread(self._facts["tokens"][self._keep]) if intake.counter else None,
            "duplicates": intake.ledger.counts["duplicate"],
            "contradictory": intake.ledger.counts["contradictory"],
            "near_duplicates": self._near_duplicates,
            "near_duplicates_dropped": drop_near_duplicates,
            "overlap": {name: overlap[name] for name in (intake.benchmarks.names if intake.benchmarks else ())},
            "overlap_dropped": intake.drop_overlap,
            "trimmed": dict(intake.trimmed),
        }

    def _find_near_duplicates(self) -> dict[int, int]:
        if self._intake.near_duplicates is None:
            return {}
        self._progress("Searching for near duplicates", 0, None)
        found = self._intake.near_duplicates.find(self.kept)
        self._near_duplicates = len(found)
        return found

    def _drop(self, index: int, reason: str, detail: str) -> None:
        self._keep[index] = False
        self._intake.ledger.drop(self._intake.pool[index].place, reason, detail)

    def _drop_repeat(self, index: int, reason: str, other: int) -> None:
        self._drop(index, reason, f"The pair {_REPEATS[reason]} {self._intake.pool[other].place}.")

    def _examples(self, indices: Indices, split: str) -> Iterator[Example]:
        for done, index in enumerate(indices.tolist()):
            if done % 256 == 0:
                self._progress(f"Writing {split}", done, len(indices))
            row = self._intake.pool[index]
            self._audit.add(row)
            for pair in (row.pair, row.pair.swapped()) if self._intake.both_orders else (row.pair,):
                self._winners[pair.winner] += 1
                yield Example(pair, row.source, row.id, row.weight, None, row.rubric_saw_label)
