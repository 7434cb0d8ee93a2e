"""The runner: many rows at once through the call log, with their results taken in order and written whole."""

from __future__ import annotations

import asyncio
import base64
import json
import os
import sqlite3
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from rubric_rm.clients.base import CONTEXT_FULL, Client, Completion, run_sync
from rubric_rm.clients.cache import CachedClient
from rubric_rm.clients.served import ServedModel, check_again, merge_seen
from rubric_rm.core import marks
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import locked, read_json, replacing, write_json
from rubric_rm.core.pair import Failure
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.formats.builtin import FORMATS, PARSERS
from rubric_rm.judging.asking import Answerer, remedy
from rubric_rm.store.folder import SUMMARY_FILE, FolderKind, Header, Rows, claim
from rubric_rm.store.log import CHARACTERS_A_TOKEN, CallLog, Calls, LoggedClient, current_row
from rubric_rm.store.results import CallEstimate

T = TypeVar("T")
R = TypeVar("R")
A = TypeVar("A", bound=Answerer)
_MOST_UNREADABLE_ROWS = 24
_SHOWN = 400
# A row keeps its share until its slowest call ends, so more calls wait than the client can send.
_CALLS_PER_SLOT = 3
# How far the others may run ahead of a row that has stalled. Their results wait in memory.
_MOST_AHEAD = 8192
_CALLS_BETWEEN_PAUSES = 16


@contextmanager
def open_run(
    out: str | os.PathLike[str],
    kind: FolderKind,
    rows: Rows[Any],
    settings: Mapping[str, Any],
    *,
    about: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    max_calls: int | None = None,
    keep_unparsable: bool = False,
    progress: Progress = no_progress,
) -> Iterator[Run]:
    """Start in `out`, or resume there. `settings` must match those of earlier runs, and `about` joins the header."""
    folder = Path(out).expanduser()
    settings = json.loads(json.dumps(dict(settings)))  # as they will be read back
    data = {"location": rows.location, "fingerprint": rows.fingerprint}
    header: Header = {"version": kind.version, "command": kind.command, "settings": settings, "data": data}
    header |= {"served": {}, "started": False, **(about or {})}
    with ExitStack() as stack:
        claim(folder, kind, rows, header)  # before a lock is left in a folder that is not ours
        if not dry_run:
            stack.enter_context(locked(folder))
        saved, calls = claim(folder, kind, rows, header), folder / kind.calls
        if saved and saved["started"] and "location" in saved["data"]:
            data["location"] = saved["data"]["location"]  # or moved data could be replaced in a second step
        # A folder that never had a readable reply may be given another judge, for whom its keys do not hold.
        is_same_judge = saved and saved["settings"].get("judge", settings.get("judge")) == settings.get("judge")
        if saved and is_same_judge:
            header |= {key: kept for key, kept in saved.items() if key in ("served", "started") or key not in header}
            header.pop("made_from", None)  # it describes the files of a finished run, which this one may replace
        elif dry_run:
            calls = Path(os.devnull)
        else:
            calls.unlink(missing_ok=True)
        if not dry_run:
            for leftover in filter(Path.is_file, folder.glob(".*.partial")):
                leftover.unlink()
            (folder / kind.header).parent.mkdir(exist_ok=True)
            write_json(folder / kind.header, header)
        try:
            log = stack.enter_context(closing(CallLog(calls, is_dry=dry_run)))
            yield Run(folder, kind, rows, header, saved, log, stack, dry_run, max_calls, keep_unparsable, progress)
        except sqlite3.OperationalError as error:
            raise RubricRMError(f"Cannot keep scratch files ({error}). Set TMPDIR to a folder with room.") from None


@dataclass
class Run:
    """One use of an output folder. `saved` is the header that an earlier one left."""

    folder: Path
    _kind: FolderKind
    _rows: Rows[Any]
    _header: Header
    saved: Header | None
    _log: CallLog
    _resources: ExitStack
    is_dry: bool
    _max_calls: int | None
    _keeps_unreadable: bool
    _progress: Progress

    def __post_init__(self) -> None:
        self._calls = Calls(self._log, self._note_servers, most=self._max_calls, is_dry=self.is_dry)
        self._judges: dict[tuple[Client, ...], Answerer] = {}
        self._servers: list[ServedModel] = []
        self._unreadable: dict[int, tuple[Failure, str, str]] = {}

    @property
    def usage(self) -> dict[str, Any]:
        """The `calls` of this run, those `reused` from earlier ones, and the tokens of both."""
        return dict(self._calls.usage)

    @property
    def notes(self) -> list[str]:
        notes = [*self._rows.notes, *self._header.get("server_notes", ())]
        if not self.is_dry:  # stand-in replies say nothing about a judge
            notes += [note for judge in self._judges.values() for note in judge.notes]
        before = self.saved["data"].get("fingerprint") if self.saved and self.saved.get("finished") else None
        if before not in (None, self._rows.fingerprint):
            notes.append(f"The data has changed since the last result in {self.folder}, which this one replaces.")
        if lost := self._calls.lost:
            notes.append(f"{lost:,} calls never reached the judge. Run the same command to make them.")
        return list(dict.fromkeys(notes))

    def logged(self, judge: A, earlier: Path | None = None) -> A:
        """A twin of `judge` whose calls go through the log. `earlier` is a cache that an earlier release left."""

        def through_log(client: Client) -> Client:
            caches = [client] if isinstance(client, CachedClient) else []
            if earlier:
                caches.insert(0, CachedClient(client, earlier))
                self._resources.callback(caches[0].close_file)
            # The judge that the folder is bound to needs no mark on its keys.
            mark = "" if client.identity == self._header["settings"].get("judge") else client.identity
            return LoggedClient(client, self._calls, mark, caches)

        self._judges[judge.clients] = judge
        self._servers += [server for server in judge.servers if server not in self._servers]
        return judge.with_clients(through_log)

    def count_reused(self, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        """Count a call whose result the job has taken from an earlier release's files."""
        self._calls.reuse(Completion(prompt_tokens=prompt_tokens, completion_tokens=completion_tokens))

    def each(
        self,
        rows: Iterable[T],
        work: Callable[[T], Coroutine[Any, Any, R]],
        take: Callable[[T, R], object],
        *,
        stage: str,
        calls: Callable[[T], int] = lambda row: 1,
        total: int | None = None,
    ) -> None:
        """Do the `work` for many rows at once, and `take` the results in order. `calls` are a row's calls in flight."""
        total = total or (rows.count if isinstance(rows, Rows) else len(rows) if isinstance(rows, Sequence) else None)
        done, numbers, stage = 0, count(1), "Counting the calls" if self.is_dry else stage

        async def numbered(row: T) -> R:
            current_row.set(next(numbers))
            return await work(row)

        def taken(row: T, result: R) -> None:
            nonlocal done
            current_row.set(done := done + 1)
            take(row, result)
            self._progress(stage, done, total)

        async def all_rows() -> None:
            await self._check_servers()  # a run that is answered wholly from the log would never hear of a change
            concurrency = max((judge.concurrency for judge in self._judges.values()), default=1)
            await _in_order(rows, numbered, taken, calls, concurrency)
            await self._check_servers()

        self._progress(stage, 0, total)
        try:
            run_sync(all_rows())
        except RubricRMError:
            self._rows.check_unchanged(self.folder)  # a file that is being rewritten looks damaged
            raise
        self._rows.check_unchanged(self.folder)
        if self._calls.lost == self.usage["calls"] + self.usage["reused"] > 0:
            raise self._calls.last_outage
        if self._unreadable and not self._header["started"]:
            raise self._unreadable_error()

    def see(self, failure: Failure | str | None, text: str = "", remedy: str = "") -> None:
        """Take note of one reply. The first that can be read binds the folder to its settings.

        Until then, too many rows with none stop the run, with the `remedy` or else with advice on the format.
        """
        if self._header["started"] or self.is_dry or failure == Failure.UNREACHABLE:
            return
        if failure is None or self._keeps_unreadable:
            return self._update_header(started=True)
        # Prompts that are too long or are refused may all come first, and say nothing about the others.
        if failure in (Failure.UNPARSABLE, Failure.TRUNCATED) or not self._unreadable:
            self._unreadable[current_row.get()] = Failure(failure), text, remedy
        if len(self._unreadable) >= _MOST_UNREADABLE_ROWS:
            raise self._unreadable_error()

    @contextmanager
    def writing(self, name: str) -> Iterator[Callable[[dict[str, Any]], object]]:
        """Yield the function that adds a line to a file, which takes its name only once it is whole."""
        if self.is_dry:
            yield lambda row: None
            return
        encode = json.JSONEncoder(default=_as_text).encode
        with replacing(self.folder / name) as unfinished, unfinished.open("w", encoding="ascii", newline="\n") as file:
            yield lambda row: file.write(encode(row) + "\n")

    def finish(self, summary: Mapping[str, Any] | None, **header: Any) -> None:
        """Write the summary, if there is one, and mark the folder as finished."""
        if summary is not None and not self.is_dry:
            write_json(self.folder / SUMMARY_FILE, {"version": self._kind.version, **summary})
        self._update_header(**{"started": True, "finished": self._rows.count} | header)

    def earlier_summary(self) -> dict[str, Any]:
        """The last run's summary, with all its calls as reused ones, if the servers still have the same model."""
        run_sync(self._check_servers())
        summary = read_json(self.folder / SUMMARY_FILE, self._kind.version, "Repeat the command that wrote it.")
        del summary["version"]
        self._calls.usage["reused"] = summary["reused"] + summary["calls"]
        return summary | {"calls": 0, "reused": self.usage["reused"]}

    def estimate(self, notes: Sequence[str] = ()) -> CallEstimate:
        """The result of a dry run."""
        counted = {name: self.usage[name] for name in ("calls", "prompt_tokens", "reused")}
        notes = [*notes, *self.notes, f"Tokens are counted at {CHARACTERS_A_TOKEN} characters each, without images."]
        return CallEstimate(rows=self._rows.count, notes=notes, **counted)

    async def _check_servers(self) -> None:
        await check_again(self._servers)
        self._note_servers()
        # A later run that makes no call would not learn these again.
        known = self._header.get("server_notes", [])
        if new := [note for server in self._servers for note in server.notes if note not in known]:
            self._update_header(server_notes=known + new)

    def _note_servers(self) -> None:
        try:
            if merge_seen(self._header["served"], self._servers, self.folder, "choose another --out"):
                self._update_header()
        except RubricRMError:
            if self._header["started"] or self.usage["reused"]:
                raise
            # No reply has been read, so the folder may be given another model, as it may be given another judge.
            self._log.clear()
            self._update_header(served={server.url: dict(server.seen) for server in self._servers}, server_notes=[])

    def _update_header(self, **changes: Any) -> None:
        self._header |= changes
        if not self.is_dry:
            write_json(self.folder / self._kind.header, self._header)

    def _unreadable_error(self) -> RubricRMError:
        failure, text, advice = [*self._unreadable.values()][-1]
        replies = [reply for cause, reply, _ in self._unreadable.values() if cause is Failure.UNPARSABLE]
        if not advice and (parser := parser_for(replies)):
            failure, text = Failure.UNPARSABLE, next(r for r in replies if not PARSERS[parser].parse(r).failure)
            advice = f"The parser {parser} reads them. {how_to_use(parser)}"
        if failure is Failure.UNPARSABLE and text.strip() in marks.CLOSINGS:
            advice = "In token mode a model must answer at once. Turn the server's thinking off with --extra-body."
        if not advice or failure is not Failure.UNPARSABLE:
            advice = remedy(failure, CONTEXT_FULL if self._calls.has_filled_context else "")
        judge, format = next(iter(self._judges.values())), self._header["settings"].get("format")
        return RubricRMError(
            f"No reply of {judge.name} could be read{f' in the format {format}' if format else ''} ({failure.value}). "
            f"One {'ends' if len(text) > _SHOWN else 'is'}:\n\n{text[-_SHOWN:]}\n\n{advice} To go on all the same, "
            "pass --keep-unparsable."
        )


def parser_for(replies: Sequence[str]) -> str | None:
    """The parser that reads the most of `replies`, if that is over half. Of equals, the one that finds fewest flaws."""

    def merit(name: str) -> tuple[int, int]:
        judgments = [PARSERS[name].parse(reply) for reply in replies]
        return sum(not each.failure for each in judgments), sum(each.well_formed for each in judgments)

    best = max(PARSERS, key=merit)
    return best if 2 * merit(best)[0] > len(replies) else None


def how_to_use(parser: str) -> str:
    whole = f"--format {parser}, or " * (parser in FORMATS)
    return f"Use {whole}--format custom:{parser}:FILE with the judge's own prompt."


async def _in_order(
    rows: Iterable[T],
    work: Callable[[T], Coroutine[Any, Any, R]],
    take: Callable[[T, R], None],
    calls: Callable[[T], int],
    concurrency: int,
) -> None:
    """The first error ends all of it."""
    pending: deque[tuple[T, asyncio.Task[R]]] = deque()
    errors: list[BaseException] = []
    changed, load, since_pause = asyncio.Event(), 0, 0

    def ended(share: int, task: asyncio.Task[R]) -> None:
        nonlocal load
        load -= share
        if not task.cancelled() and (error := task.exception()):
            errors.append(error)
        changed.set()

    async def take_until(has_room: Callable[[], bool]) -> None:
        while True:
            if errors:
                raise errors[0]
            while pending and pending[0][1].done():
                row, task = pending.popleft()
                take(row, task.result())
            if has_room():
                return
            changed.clear()
            await changed.wait()

    try:
        for row in rows:
            share, task = max(calls(row), 1), asyncio.create_task(work(row))
            task.add_done_callback(partial(ended, share))
            pending.append((row, task))
            load, since_pause = load + share, since_pause + share
            if since_pause >= _CALLS_BETWEEN_PAUSES:
                since_pause = 0
                await asyncio.sleep(0)  # lets calls go out, and Ctrl-C in
            await take_until(lambda: load < _CALLS_PER_SLOT * concurrency and len(pending) < _MOST_AHEAD)  # noqa: B023
        await take_until(lambda: not pending)
    finally:
        for _, task in pending:
            task.cancel()
        await asyncio.gather(*(task for _, task in pending), return_exceptions=True)


def _as_text(value: object) -> str:
    """Parquet and workbooks hold values that JSON lacks."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
