"""Which pairs the teacher is asked about, and in which order it sees their responses."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from rubric_rm import hub
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress
from rubric_rm.data.preparing.pool import Pool
from rubric_rm.data.preparing.selection import repeats
from rubric_rm.formats import Format
from rubric_rm.formats.registry import read_format
from rubric_rm.readers import Rejection, Row
from rubric_rm.readers.pairs import PairReader
from rubric_rm.readers.row_rubrics import RowRubrics
from rubric_rm.readers.sources import Source, splits_of


@dataclass(frozen=True)
class Sample:
    source: Source
    # A pair that the data holds in both orders has two rows.
    rows: list[Row]
    pairs: int
    available: int
    skipped: dict[str, int]
    readings: list[str]

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows:
            pair = row.pair
            extras = filter(None, (pair.images, pair.rubric, pair.reference))
            digest.update(json.dumps([pair.conversation, pair.a, pair.b, pair.winner, *extras]).encode())
        return digest.hexdigest()[:16]


def take_sample(
    source: Source, rubrics: RowRubrics, *, share: float | None, count: int | None, seed: int, progress: Progress
) -> Sample:
    """A larger sample holds every smaller one with the same seed, and neither depends on the order of the rows."""
    count = source.count if count is None else count
    _check_amounts(share, count, source)
    reader = PairReader(source, rubrics=rubrics)
    if not source.split and not reader.unread_splits and (names := list(splits_of(source))) != ["train"]:
        raise RubricRMError(
            f"{source.location} has no split 'train', and {names[0]!r} may be held out. To train on it all the same, "
            f"pass --split {names[0]}."
        )
    skipped: Counter[str] = Counter()
    flipped: list[bool] = []
    with TemporaryFile() as spill:
        pool = Pool(spill, seed)
        for item in reader:
            progress(f"Reading {source.name}", reader.rows_read, None)
            if isinstance(item, Rejection):
                skipped[item.reason] += 1
                continue
            stored = item.pair.winner
            # Raw data often has the better response first, and traces of that would teach the student to say A.
            pool.add(item, pool.place(item), 0, 0)
            flipped.append(item.pair.winner != stored)
        if not len(pool):
            reasons = ", ".join(f"{reason}: {number:,}" for reason, number in skipped.items())
            raise RubricRMError(f"{source.location} gives no pair ({reasons}). `rubric-rm prepare` names each row.")
        facts, keep, mirrored = pool.columns(), np.ones(len(pool), bool), set()
        for index, reason, other in repeats(facts["content"], facts["lesser_won"]):
            keep[index] = False
            if reason == "duplicate" and flipped[index] != flipped[other] and other not in mirrored:
                mirrored.add(other)
            else:
                skipped[reason] += 1
        kept = np.flatnonzero(keep)
        if not len(kept):
            raise RubricRMError(f"Every pair in {source.location} also has the opposite label. Check the labels.")
        wanted = max(round(share * len(kept)), 1) if share else count
        chosen = kept[np.argsort(facts["draw"][kept])][:wanted].tolist()
        rows = []
        for index in chosen:
            row = pool[index]
            rows += [row, replace(row, pair=row.pair.swapped())] if index in mirrored else [row]
    return Sample(source, rows, len(chosen), len(kept), dict(skipped), reader.readings.inferred)


def recorded_format(source: Source) -> Format | None:
    if source.is_local:
        return read_format(Path(source.location))
    return hub.recorded_format(source.location, source.revision, repo_type="dataset", remedy="Pass --format.")


def _check_amounts(share: float | None, count: int | None, source: Source) -> None:
    if source.share:
        raise RubricRMError("A weight is for mixing sources in `rubric-rm prepare`. Pass --share here.")
    if share is not None and count is not None:
        raise RubricRMError("--share and --count both say how much to take. Keep one.")
    if share is not None and not 0 < share <= 1:
        raise RubricRMError(f"--share is {share:g}. Give a number above 0 and at most 1, such as 0.12 for 12%.")
    if count is not None and count < 1:
        raise RubricRMError(f"--count is {count}. Give 1 or more.")
