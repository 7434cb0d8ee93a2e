"""The second pass: choose among the pooled pairs, then audit and write those that are kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rubric_rm.core.progress import Progress
from rubric_rm.data.audit.summary import Audit, spread
from rubric_rm.data.dataset.writer import DatasetWriter, Example
from rubric_rm.data.preparing import selection
from rubric_rm.data.preparing.intake import Intake
from rubric_rm.data.preparing.pool import Indices
from rubric_rm.readers.sources import Source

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
        for index, reason, other in selection.repeats(self._facts["content"], self._facts["lesser_won"]):
            self._drop_repeat(index, reason, other)
        if drop_near_duplicates:
            for index, other in self._find_near_duplicates().items():
                self._drop_repeat(index, "near_duplicate", other)
        for origin, quota in enumerate(selection.quotas(sources, self.kept_by_source(len(sources)))):
            candidates = np.flatnonzero(self._keep & (self._facts["origin"] == origin))
            for index in selection.beyond_quota(candidates, self._facts["draw"], quota).tolist():
                self._drop(index, "not_sampled", f"The mix takes {quota:,} pairs from this source.")
        if not drop_near_duplicates:
            self._find_near_duplicates()

    def write(self, writer: DatasetWriter, validation: float) -> None:
        # Ordered by hash, the first rows of a mix are a fair sample of it.
        kept = self.kept[np.argsort(self._facts["content"][self._keep])]
        held_out = selection.held_out(self._facts["opening"][kept], self._facts["prompt"][kept], validation)
        writer.write("train", self._examples(kept[~held_out], "train"))
        writer.write("validation", self._examples(kept[held_out], "validation"))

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
