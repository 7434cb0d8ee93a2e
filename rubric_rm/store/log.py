"""The call log, which saves each reply as it arrives, and the rules that decide whether a call is made."""

from __future__ import annotations

import asyncio
import hashlib
import io
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from rubric_rm.clients.base import CONTEXT_FULL, Client, Completion, ProxyClient, Request
from rubric_rm.clients.cache import PASSING_FAILURES, CachedClient
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure

_KEY_LENGTH = 32
# This many calls in a row, each lost after all its retries, is an outage and not bad luck.
_OUTAGE_CALLS = 32
CHARACTERS_A_TOKEN = 4
_KEY = slice(len('{"key": "'), len('{"key": "') + _KEY_LENGTH)
# The number of the row for which a call is made.
current_row = ContextVar("current_row", default=0)


class CallLimitError(RubricRMError):
    """A run has made the `max_calls` that it was allowed, and resumes if it is repeated. `usage` counts its calls."""

    def __init__(self, message: str, usage: dict[str, int] | None = None) -> None:
        super().__init__(message)
        self.usage = usage or {}


class CallLog:
    """Completions by key, one on each line of a file. A call costs one write, where a cache takes a transaction.

    The index is a scratch database, of which SQLite keeps a few megabytes in memory. A dry log leaves the file alone.
    """

    def __init__(self, path: Path, *, is_dry: bool) -> None:
        self._writer = None if is_dry else path.open("ab")
        self._reader: BinaryIO = path.open("rb") if path.exists() else io.BytesIO()
        self._end = 0
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index.execute("CREATE TABLE calls (key PRIMARY KEY, position, is_used) WITHOUT ROWID")
        self._index.executemany("REPLACE INTO calls VALUES (?, ?, 0)", self._positions())
        if self._writer:
            self._writer.truncate(self._end)  # a line that a crash cut off

    def find(self, key: str) -> tuple[Completion | None, bool]:
        """The last completion under `key`, and whether this run has used that key already."""
        row = self._index.execute("SELECT position, is_used FROM calls WHERE key = ?", (key.encode(),)).fetchone()
        if row is None or row[0] is None:
            return None, row is not None
        self._reader.seek(row[0])
        try:
            fields = json.loads(self._reader.readline())
            del fields["key"]
            return Completion.from_json(fields), bool(row[1])
        except (ValueError, TypeError, KeyError):  # a damaged line costs one call
            return None, False

    def clear(self) -> None:
        self._index.execute("DELETE FROM calls")
        if self._writer:
            self._end = self._writer.truncate(0)
            self._reader.close()  # its buffer holds lines that are gone
            self._reader = Path(self._writer.name).open("rb")  # noqa: SIM115

    def mark_used(self, key: str) -> None:
        self._index.execute("UPDATE calls SET is_used = 1 WHERE key = ?", (key.encode(),))

    def save(self, key: str, completion: Completion) -> None:
        """Once this returns, killing the process does not lose the completion."""
        position = self._end if self._writer else None
        self._index.execute("REPLACE INTO calls VALUES (?, ?, 1)", (key.encode(), position))
        if self._writer:
            self._end += self._writer.write(json.dumps({"key": key, **completion.to_json()}).encode() + b"\n")
            self._writer.flush()

    def close(self) -> None:
        self._index.close()
        self._reader.close()
        if self._writer:
            with self._writer:
                os.fsync(self._writer.fileno())

    def _positions(self) -> Iterator[tuple[bytes, int]]:
        for line in self._reader:
            if line.endswith(b"\n"):
                yield line[_KEY], self._end
                self._end += len(line)


class Calls:
    """One run's calls. None is made twice, and equal requests share one. `check` may raise before a reply is saved."""

    def __init__(self, log: CallLog, check: Callable[[], None], *, most: int | None, is_dry: bool) -> None:
        self._log, self._check, self._most, self._is_dry = log, check, most, is_dry
        self.usage = {"calls": 0, "reused": 0, "prompt_tokens": 0, "completion_tokens": 0}
        self.lost, self.last_outage, self.has_filled_context = 0, RubricRMError(), False
        self._in_flight: dict[str, asyncio.Event] = {}
        self._sent: set[asyncio.Event] = set()
        self._failed_again, self._latest_answered, self._lost_since = 0, 0, dict[int, int]()

    async def complete(self, key: str, request: Request, client: Client, caches: Sequence[CachedClient]) -> Completion:
        """The reply from the log, from one of the `caches`, or else from `client`."""
        while key in self._in_flight:
            await self._in_flight[key].wait()
        saved, is_shared = self._log.find(key)
        if is_shared:
            return saved or request.stand_in()
        if saved and saved.failure not in PASSING_FAILURES:
            self._log.mark_used(key)
            return self.reuse(saved)
        self._in_flight[key] = ended = asyncio.Event()
        try:
            for cache in caches:
                if (earlier := await cache.find(request)) and earlier.failure not in PASSING_FAILURES:
                    self._log.save(key, earlier)
                    return self.reuse(earlier)
            if self._is_dry:
                return self._count(key, request)
            await self._stay_within_limit()
            self._sent.add(ended)
            return await self._call(key, request, client, is_new=saved is None)
        finally:
            del self._in_flight[key]
            self._sent.discard(ended)
            ended.set()

    def reuse(self, completion: Completion) -> Completion:
        self.usage["reused"] += 1
        if not self._is_dry:
            self._account_for(completion)
        return completion

    async def _stay_within_limit(self) -> None:
        # Calls that fail as they did before are not counted, or they could use up the limit of every run.
        while self._most is not None and self.usage["calls"] - self._failed_again >= self._most:
            if not self._sent:
                stop = f"Stopped at --max-calls {self._most}. The replies are saved: run the same command to go on."
                raise CallLimitError(stop, self.usage)
            await next(iter(self._sent)).wait()  # it is paid for

    async def _call(self, key: str, request: Request, client: Client, *, is_new: bool) -> Completion:
        self.usage["calls"] = number = self.usage["calls"] + 1
        completion = await client.complete(request)
        self._check()
        self._log.save(key, completion)
        self._account_for(completion)
        self._failed_again += not is_new and completion.failure in PASSING_FAILURES
        if completion.failure is not Failure.UNREACHABLE:
            self._latest_answered = max(self._latest_answered, number)
            return completion
        self.lost += 1
        self.last_outage = RubricRMError(
            f"The judge {client.name} is unreachable ({completion.detail}). Its answers so far are saved: run the same "
            "command to resume once it is back. If it is only slow, raise --timeout or lower --concurrency."
        )
        # Calls that a server always fails on are no outage. They end last, all together, so only those count that
        # began after the last one that was answered. They also come up again in every run, and may all be one row's.
        if is_new:
            lost = self._lost_since | {number: current_row.get()}
            self._lost_since = {call: row for call, row in lost.items() if call > self._latest_answered}
            if len(self._lost_since) >= _OUTAGE_CALLS and len(set(self._lost_since.values())) > 1:
                raise self.last_outage
        return completion

    def _count(self, key: str, request: Request) -> Completion:
        characters = sum(len(message["content"]) for message in request.messages) + len(request.prefill)
        self.usage["calls"] += 1
        self.usage["prompt_tokens"] += -(-characters // CHARACTERS_A_TOKEN)
        self._log.save(key, stand_in := request.stand_in())
        return stand_in

    def _account_for(self, completion: Completion) -> None:
        self.has_filled_context |= completion.detail == CONTEXT_FULL
        self.usage["prompt_tokens"] += completion.prompt_tokens
        self.usage["completion_tokens"] += completion.completion_tokens


class LoggedClient(ProxyClient):
    """Makes its calls through `calls`. The `mark` keeps its keys apart from those of the folder's other models."""

    def __init__(self, client: Client, calls: Calls, mark: str, caches: Sequence[CachedClient]) -> None:
        super().__init__(client)
        self._calls, self._mark, self._caches = calls, mark, caches

    async def _complete(self, request: Request) -> Completion:
        key = hashlib.sha256(f"{self._mark}\n{request.digest}".encode()).hexdigest() if self._mark else request.digest
        return await self._calls.complete(key[:_KEY_LENGTH], request, self._client, self._caches)
