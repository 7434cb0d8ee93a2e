"""A source's rows, which are all checked before the first call, and then read again as they are needed."""

from __future__ import annotations

import heapq
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

import xxhash

from rubric_rm.clients.base import require_at_least
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress
from rubric_rm.readers.entries import Skipped
from rubric_rm.readers.readings import HEAD_ROWS
from rubric_rm.readers.sources import choose_parts
from rubric_rm.readers.spec import Source

T = TypeVar("T")
_FINGERPRINT_ROWS = 100


class Rows(Generic[T]):
    """What `read` yields each time that it is called, or a random sample of `limit` of those.

    `fingerprint` tells these rows from others wherever they lie, going by the `text` of the first ones.
    """

    def __init__(
        self,
        source: Source,
        read: Callable[[], Iterable[T]],
        text: Callable[[T], object],
        limit: int | None,
        seed: int,
        progress: Progress,
    ) -> None:
        require_at_least("--limit", 1 if limit is None else limit, 1)
        if source.count or source.share:
            raise RubricRMError(f"{source.location}: count and weight are for mixing data. Use --limit for a sample.")
        self._source, self._read = source, read
        self._path = Path(source.location).resolve() if source.is_local else None
        self.location = "::".join(filter(None, (str(self._path or source.location), source.config, source.split)))
        unread = choose_parts(source)[1]
        self.notes = [f"Splits that were not read: {', '.join(unread)}. --split picks another."] if unread else []
        self.count, self.fingerprint = self._check(text, progress)
        self._sample: set[int] | None = None
        if limit is not None and limit < self.count:
            # A larger sample holds every smaller one, so its calls are reused.
            drawn = heapq.nsmallest(limit, range(self.count), lambda n: xxhash.xxh3_64_intdigest(b"%d %d" % (seed, n)))
            self._sample, self.count = set(drawn), limit

    def __iter__(self) -> Iterator[T]:
        return (row for number, row in enumerate(self._read()) if self._sample is None or number in self._sample)

    def lies_in(self, folder: Path) -> bool:
        return self._path is not None and self._path.is_relative_to(folder.resolve())

    def _check(self, text: Callable[[T], object], progress: Progress) -> tuple[int, str]:
        count, usable, first, digest = 0, 0, None, xxhash.xxh3_64()
        for count, row in enumerate(self._read(), 1):
            if isinstance(row, Skipped):
                first = first or row
            elif (usable := usable + 1) <= _FINGERPRINT_ROWS:
                digest.update(json.dumps(text(row)).encode())
            if count % HEAD_ROWS == 0:
                progress("Checking", count, None)
                if not usable:
                    break
        if first and not usable:
            raise RubricRMError(f"None of the first {count:,} rows can be used. {first.place}: {first.detail}")
        if not count:
            raise RubricRMError(f"{self._source.location} has no rows. Check that it is the right file, and is whole.")
        return count, f"{count} rows, {digest.hexdigest()}"
