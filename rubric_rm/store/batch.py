"""A batch's folder: the settings that a resumed run must match, the journal, and files that appear whole."""

from __future__ import annotations

import base64
import json
import os
import sqlite3
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rubric_rm.clients.loop import run_sync
from rubric_rm.clients.served import ServedModel, check_again, merge_seen
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import is_unused, locked, replacing, write_json
from rubric_rm.core.judgment import Failure
from rubric_rm.core.progress import Progress
from rubric_rm.judging.asking import outage
from rubric_rm.readers.sources import OUTPUT_VERSION
from rubric_rm.store.folder import Rows
from rubric_rm.store.journal import Journal
from rubric_rm.store.stream import in_order

T = TypeVar("T")
R = TypeVar("R")
Write = Callable[[dict[str, Any]], object]
# Readers know a folder by its header.
HEADERS = {"label": "labelling.json", "grade": "grading.json", "rubrics": "rubrics.json"}
CALLS_FILE, SUMMARY_FILE = "calls.jsonl", "summary.json"
_UNREADABLE_ROWS = 24


class Batch:
    """`notes` are for the summary."""

    def __init__(self, folder: Path, header: dict[str, Any], judge: str, servers: Sequence[ServedModel]) -> None:
        self.folder, self._header, self._judge, self._servers = folder, header, judge, servers
        self.notes: list[str] = []
        self._unreadable = 0
        self._hopeless: RubricRMError | None = None
        self.journal = Journal(folder / CALLS_FILE, judge, self._note_servers)

    def run(
        self,
        rows: Rows[T],
        work: Callable[[T], Coroutine[Any, Any, R]],
        take: Callable[[T, R], None],
        *,
        calls: Callable[[T], int],
        concurrency: int,
        stage: str,
        progress: Progress,
        at_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Do the `work` for each row, and `take` the results in order.

        Raises if the model gave nothing of use, unless `at_end` has raised with a better reason.
        """
        done = 0

        def taken(row: T, result: R) -> None:
            nonlocal done
            take(row, result)
            progress(stage, done := done + 1, rows.count)

        async def all_rows() -> None:
            await self._check_servers()  # a run that is answered wholly from the journal would never hear of a change
            await in_order(rows, work, taken, calls, concurrency)
            await self._check_servers()

        progress(stage, 0, rows.count)
        run_sync(all_rows())
        at_end()
        if self._hopeless and not self._header["started"]:
            raise self._hopeless
        self.notes += [note for server in self._servers for note in server.notes]

    def succeeded(self) -> None:
        """Say that a reply could be read. From then on the folder belongs to these settings."""
        if not self._header["started"]:
            self._header["started"] = True
            self._write_header()

    def failed(self, failure: Failure, text: str, remedy: str) -> None:
        """Say that a row got no reply that could be read. Stops a run whose first rows all go so."""
        if self._header["started"]:
            return
        if failure is Failure.UNREACHABLE:
            self._hopeless = self._hopeless or outage(self._judge, text)
            return
        advice = {
            Failure.UNPARSABLE: remedy,
            Failure.TRUNCATED: "Raise --max-new-tokens.",
            Failure.CONTEXT_OVERFLOW: "Use a model with a longer context, or lower --max-new-tokens.",
        }.get(failure, "Try another judge.")
        shown = text if len(text) <= 600 else f"{text[:300]} [...] {text[-300:]}"
        self._hopeless = RubricRMError(
            f"No reply of {self._judge} could be read ({failure.value}). One was:\n{shown}\n{advice}"
        )
        self._unreadable += failure in (Failure.UNPARSABLE, Failure.TRUNCATED)
        if self._unreadable >= _UNREADABLE_ROWS:
            raise self._hopeless

    @contextmanager
    def writing(self, name: str) -> Iterator[Write]:
        """Yield the function that adds a line to a file, which takes its name only once it is whole."""
        encode = json.JSONEncoder(default=_as_text).encode
        with replacing(self.folder / name) as partial, partial.open("w", encoding="ascii", newline="\n") as file:
            yield lambda row: file.write(encode(row) + "\n")

    def finish(self, summary: dict[str, Any]) -> None:
        write_json(self.folder / SUMMARY_FILE, {"version": OUTPUT_VERSION, **summary})

    async def _check_servers(self) -> None:
        await check_again(self._servers)
        self._note_servers()

    def _note_servers(self) -> None:
        if merge_seen(self._header["served"], self._servers, self.folder, "choose another --out"):
            self._write_header()

    def _write_header(self) -> None:
        write_json(self.folder / HEADERS[self._header["command"]], self._header)


@contextmanager
def open_batch(
    out: str | os.PathLike[str],
    command: str,
    rows: Rows[Any],
    settings: dict[str, Any],
    judge: str,
    servers: Sequence[ServedModel] = (),
    reading: dict[str, Any] | None = None,
) -> Iterator[Batch]:
    """Start in `out`, or resume there. `settings` say who is asked and how, and must match those of earlier runs.

    `reading` is for an output that holds the source's own columns, and tells its readers what they mean.
    """
    folder = Path(out).expanduser()
    data = {"location": rows.location, "fingerprint": rows.fingerprint}
    header = {
        "version": OUTPUT_VERSION,
        "command": command,
        "settings": settings,
        "data": data,
        "served": {},
        "started": False,
        **({"reading": reading} if reading else {}),
    }
    with locked(folder):
        saved = _read_header(path := folder / HEADERS[command])
        if saved is None and not is_unused(folder):
            raise RubricRMError(f"{folder} holds other files. Choose an empty or new folder for --out.")
        if rows.path and rows.path.is_relative_to(folder.resolve()):
            raise RubricRMError(f"The data is inside {folder}, and would be written over. Choose another --out.")
        if saved and saved["started"]:
            _require_same(folder, saved, header)
        elif saved and saved["settings"] != settings:
            # Nothing there was of use, and the user is probably here to correct a flag.
            (folder / CALLS_FILE).unlink(missing_ok=True)
            saved = None
        header |= {key: saved[key] for key in ("served", "started")} if saved else {}
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        write_json(path, header)
        try:
            batch = Batch(folder, header, judge, servers)
            with closing(batch.journal):
                yield batch
        except sqlite3.OperationalError as error:
            raise RubricRMError(f"Cannot keep scratch files ({error}). Set TMPDIR to a folder with room.") from None


def _read_header(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        header: dict[str, Any] = json.loads(path.read_bytes())
        if header["version"] > OUTPUT_VERSION:
            raise RubricRMError(f"{path} was written by a newer rubric-rm. Upgrade rubric-rm to read it.")
        parts = {key: dict(header[key]) for key in ("settings", "data", "served")}
        return {"started": header["started"], "reading": dict(header.get("reading", {})), **parts}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise RubricRMError(f"{path} is damaged, or is not a run's header. Choose another --out.") from None


def _require_same(folder: Path, saved: dict[str, Any], header: dict[str, Any]) -> None:
    """Data may be edited or moved, though not both: then it is other data, whose output would replace this."""
    before = saved["settings"]
    changes = [
        f"{name} was {before.get(name)!r} and is {value!r}"
        for name, value in header["settings"].items()
        if before.get(name) != value
    ]
    # A reading may be corrected. One that is merely left out would give the output's readers a guess in its place.
    reading = header.get("reading", {})
    changes += [f"{name} was {value!r}" for name, value in saved["reading"].items() if value and not reading.get(name)]
    if not saved["data"].items() & header["data"].items():
        changes.append(f"the data was {saved['data'].get('location')}")
    if changes:
        raise RubricRMError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. Use the same settings to resume it, or "
            "choose another --out."
        )


def _as_text(value: object) -> str:
    """Parquet and workbooks hold values that JSON lacks."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
