"""What an output folder is bound to: its kind, its settings and its rows. A run that differs in these is refused."""

from __future__ import annotations

import glob
import heapq
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from xxhash import xxh3_64, xxh3_64_intdigest

from rubric_rm.clients.base import redacted
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged, is_unused, read_json
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.readers import Rejection
from rubric_rm.readers.records import HEAD_ROWS, Reader, Record
from rubric_rm.readers.sources import Source, choose_parts

T = TypeVar("T")
Header = dict[str, Any]
SUMMARY_FILE = "summary.json"
_FINGERPRINT_ROWS, _ROWS_BETWEEN_REPORTS = 100, 1000
_ANOTHER_OUT = "Restore it, or choose another --out."


@dataclass(frozen=True)
class FolderKind:
    """`header` and `calls` are paths inside the folder. `upgrade` gives an earlier release's header today's shape."""

    command: str
    header: str
    version: int
    calls: str = "calls.jsonl"
    upgrade: Callable[[Header, Path], Header] | None = None


class Rows(Generic[T]):
    """What `read` yields each time that it is called. The rows are checked once, and then streamed as they are needed.

    `limit` takes a random sample, which holds every smaller one. The `text` of the first rows makes the `fingerprint`,
    which tells this data from other data wherever it lies. A `reader` adds its notes, and skips to a sample's rows.
    """

    def __init__(
        self,
        source: Source | str | os.PathLike[str],
        read: Callable[..., Iterable[T]],
        text: Callable[[T], object],
        limit: int | None = None,
        seed: int = 0,
        progress: Progress = no_progress,
        reader: Reader[Any] | None = None,
    ) -> None:
        self._unread = reader.unread_splits if reader else choose_parts(source)[1] if isinstance(source, Source) else []
        source = source if isinstance(source, Source) else Source(os.fspath(source))
        if source.count or source.share:
            raise RubricRMError(f"{source.location}: count and weight are for mixing data. Use --limit for a sample.")
        self._name, self._read, self._reader = source.location, read, reader
        self.path = Path(source.location).resolve() if source.is_local else None
        self.location = "::".join(filter(None, (str(self.path or source.location), source.config, source.split)))
        self._stamps = {file: _stamp(file) for file in _files(self.path)} if self.path else {}
        self._openings = self._digests(text)
        self.total = reader.count() if reader and limit else _check(read(), progress)
        # `size` is the data's, also for a job that counts `total` in items of its own.
        self.count, self.size = min(limit or self.total, self.total), self.total
        self._sample = None
        if self.count < self.total:
            drawn = heapq.nsmallest(self.count, range(self.total), lambda n: xxh3_64_intdigest(b"%d %d" % (seed, n)))
            self._sample = set(drawn)
        if reader and limit:
            _check(self, progress)

    @classmethod
    def of(
        cls,
        reader: Reader[T],
        text: Callable[[Record], object],
        limit: int | None,
        seed: int,
        progress: Progress,
        view: Callable[[Record], object] | None = None,
    ) -> Rows[T]:
        """The rows of `reader`. `view` sees each record. If it returns a rejection, that takes the record's place."""

        def read(sample: set[int] | None = None) -> Iterator[Any]:
            for row in reader if sample is None else reader.only(sample):
                seen = view(row) if view and isinstance(row, Record) else None
                yield seen if isinstance(seen, Rejection) else row

        return cls(reader.source, read, cast(Any, text), limit, seed, progress, reader)

    @property
    def fingerprint(self) -> str:
        return f"{self.size} rows, {self._openings[-1]}"

    @property
    def notes(self) -> list[str]:
        unread = [f"Splits that were not read: {', '.join(self._unread)}. --split picks another."] * bool(self._unread)
        return [*(self._reader.notes if self._reader else ()), *unread]

    def __iter__(self) -> Iterator[T]:
        if self._sample is None:
            return iter(self._read())
        if self._reader:
            return iter(self._read(self._sample))
        return (row for number, row in enumerate(self._read()) if number in self._sample)

    def extends(self, fingerprint: str) -> bool:
        """Whether this is the data with that fingerprint, or the same with rows added at its end."""
        total, _, digest = fingerprint.partition(" rows, ")
        return digest in self._openings and int(total) <= self.size

    def check_unchanged(self, out: Path) -> None:
        """Raise if a file was written to since the rows were counted. Those in `out` are a run's own."""
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp and not file.is_relative_to(out.resolve()):
                raise RubricRMError(
                    f"{file} changed during the run, so no result was written. The replies so far are saved: run the "
                    "same command again once the data is as you want it."
                ) from None

    def _digests(self, text: Callable[[T], object]) -> list[str]:
        """That of the first usable row, that of the first two, and so on."""
        count, first, digest, usable = 0, None, xxh3_64(), list[str]()
        for count, row in enumerate(self._read(), 1):
            if isinstance(row, Rejection):
                first = first or row
            else:
                digest.update(json.dumps(text(row)).encode())
                usable.append(digest.hexdigest())
            if len(usable) == _FINGERPRINT_ROWS or (count == HEAD_ROWS and not usable):
                break
        if first and not usable:
            raise RubricRMError(f"None of the first {count:,} rows can be used. {first.place}: {first.detail}")
        if not count:
            raise RubricRMError(f"{self._name} has no rows. Check that it is the right file, and is whole.")
        return usable


def _check(rows: Iterable[object], progress: Progress) -> int:
    """Read every row, so that a bad one is found before a call is paid for, and return their number."""
    count = 0
    for count, _ in enumerate(rows, 1):
        if count % _ROWS_BETWEEN_REPORTS == 0:
            progress("Checking", count, None)
    return count


def _files(path: Path) -> Iterator[Path]:
    pattern = glob.escape(str(path)) + "/**" * path.is_dir() if path.exists() else str(path)
    return filter(Path.is_file, map(Path, glob.iglob(pattern, recursive=True)))  # noqa: PTH207 (it takes whole patterns)


def _stamp(file: Path) -> tuple[int, int] | None:
    return ((status := file.stat()).st_size, status.st_mtime_ns) if file.exists() else None


def read_header(folder: Path, kind: FolderKind) -> Header | None:
    """The header that `folder` has, in today's shape."""
    if not (path := folder / kind.header).is_file():
        return None
    header = read_json(path, kind.version, _ANOTHER_OUT)
    with damaged(path, _ANOTHER_OUT):
        header = kind.upgrade(header, folder) if kind.upgrade else header
        header = {"data": {}, "served": {}, "started": True, **header}
        header |= {key: dict(header[key]) for key in ("settings", "data", "served")}
        if "judge" in header["settings"]:
            header["settings"]["judge"] = redacted(header["settings"]["judge"])
    return header


def count_finished(header: Header, folder: Path) -> Header:
    """The upgrade for `label`, `grade` and `rubrics`, whose headers once left it to the summary to count the rows."""
    if "finished" in header or not (folder / SUMMARY_FILE).is_file():
        return header
    summary = read_json(folder / SUMMARY_FILE, header["version"], "Delete it, and the run will write it again.")
    return header | {"finished": summary.get("rows", summary.get("responses"))}


def claim(folder: Path, kind: FolderKind, rows: Rows[Any], header: Header) -> Header | None:
    """Refuse a folder that the run with `header` would spoil. Returns the header that the folder has."""
    if folder.exists() and not folder.is_dir():
        raise RubricRMError(f"{folder} is a file. Give --out a new or empty folder.")
    saved = read_header(folder, kind)
    if saved is None and folder.exists() and not is_unused(folder, *Path(kind.header).parts[:-1]):
        raise RubricRMError(f"{folder} holds other files. Choose an empty or new folder for --out.")
    if rows.path and rows.path.is_relative_to(folder.resolve()):
        raise RubricRMError(f"The data is inside {folder}, and would be written over. Choose another --out.")
    # Until a reply has been read, the user may well be here to correct a flag.
    if not (saved and saved["started"]):
        return saved
    if changes := list(_changes(saved, header, rows)):
        raise RubricRMError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. Use the same settings to resume it, or "
            "choose another --out."
        )
    if rows.count < min(rows.total, saved.get("finished") or 0):
        raise RubricRMError(
            f"{folder} holds a finished result for {saved['finished']:,} rows, which --limit {rows.count} would "
            "replace. Give a limit that is at least as large, or choose another --out."
        )
    return saved


def _changes(saved: Header, header: Header, rows: Rows[Any]) -> Iterator[str]:
    for name, value in header["settings"].items():
        if (before := saved["settings"].get(name, value)) != value:
            yield f"{name} was {before!r} and is {value!r}"
    # A reading may be corrected. One that is merely left out would give the output's readers a guess in its place.
    for name, value in saved.get("reading", {}).items():
        if value and not header.get("reading", {}).get(name):
            yield f"{name} was {value!r}"
    # Data may be edited where it was first read, or moved and added to. Other data's result would replace this one.
    location, fingerprint = (saved["data"].get(key, "") for key in ("location", "fingerprint"))
    if saved["data"] and location != rows.location and not rows.extends(fingerprint):
        yield f"the data was {location}"
