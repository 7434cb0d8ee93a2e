"""Each call's result, appended to a file as it arrives, so that a later run need not make it again.

The cache in `clients` does this with a transaction for each call. Here a call costs one write, and only a run that
resumes builds an index, on disk.
"""

from __future__ import annotations

import copy
import hashlib
import json
import os
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from rubric_rm.clients.base import Client, Completion, ProxyClient, Request
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.pair import Pair
from rubric_rm.judging.asking import OUTAGE_CALLS, UNREACHABLE, outage
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge

Result = dict[str, Any]
KEY_LENGTH = 32
_KEY = slice(len('{"key": "'), len('{"key": "') + KEY_LENGTH)
# A server's context length is no part of its identity, and an overflow costs nothing to find again.
_PASSING = (UNREACHABLE, Failure.CONTEXT_OVERFLOW.value)


def scratch_database() -> sqlite3.Connection:
    """For what grows with the data. SQLite keeps a few megabytes in memory, and deletes its file with the process."""
    return sqlite3.connect("", check_same_thread=False)


class Journal:
    """`made` and `reused` count this run's calls. `check` may raise, before a new result is saved."""

    def __init__(self, path: Path, judge: str, check: Callable[[], None]) -> None:
        self.made = self.reused = 0
        self._judge, self._check = judge, check
        self._latest_answered, self._lost = 0, list[int]()
        self._file, self._earlier, self._index = path.open("ab"), path.open("rb"), scratch_database()
        self._index.execute("CREATE TABLE calls (key, position)")
        self._is_resumed = self._index.executemany("INSERT INTO calls VALUES (?, ?)", self._positions()).rowcount > 0
        self._index.execute("CREATE INDEX keys ON calls (key, position)")

    async def once(self, key: str, call: Callable[[], Awaitable[Result]]) -> Result:
        """What `call` gave in an earlier run, or else gives now. Its `failure` and `detail` say if it was lost."""
        saved = self._find(key := key[:KEY_LENGTH]) if self._is_resumed else None
        if saved is not None and saved.get("failure") not in _PASSING:
            self.reused += 1
            return saved
        self.made = number = self.made + 1
        result = await call()
        self._check()
        self._file.write(json.dumps({"key": key[:KEY_LENGTH], **result}).encode() + b"\n")
        self._file.flush()
        if result.get("failure") != UNREACHABLE:
            self._latest_answered = max(self._latest_answered, number)
        elif saved is None:
            # Calls that a server always fails on end last, all together, and come up again in every later run.
            self._lost = [lost for lost in (*self._lost, number) if lost > self._latest_answered]
            if len(self._lost) >= OUTAGE_CALLS:
                raise outage(self._judge, result.get("detail", ""))
        return result

    def close(self) -> None:
        self._index.close()
        self._earlier.close()
        with self._file:
            os.fsync(self._file.fileno())

    def _positions(self) -> Iterator[tuple[bytes, int]]:
        position = 0
        for line in self._earlier:
            if line.endswith(b"\n"):
                yield line[_KEY], position
                position += len(line)
        self._file.truncate(position)  # a line cut off by a crash

    def _find(self, key: str) -> Result | None:
        (position,) = self._index.execute("SELECT max(position) FROM calls WHERE key = ?", (key.encode(),)).fetchone()
        if position is None:
            return None
        self._earlier.seek(position)
        try:
            result: Result = json.loads(self._earlier.readline())
        except ValueError:  # a damaged line costs one call
            return None
        del result["key"]
        return result


class JournalClient(ProxyClient):
    def __init__(self, client: Client, journal: Journal) -> None:
        super().__init__(client)
        self._journal = journal

    async def _complete(self, request: Request) -> Completion:
        async def call() -> Result:
            return _stored(await self._client.complete(request))

        return Completion(**_restored(await self._journal.once(request.digest, call)))


class _JournalJudge:
    """A judge of the user's own has no client, so its judgments are what is kept."""

    def __init__(self, judge: PairJudge, journal: Journal) -> None:
        self.name, self._judge, self._journal = judge.name, judge, journal

    async def ask(self, pair: Pair, *, vote: int = 0) -> tuple[Judgment, Completion]:
        async def call() -> Result:
            judgment, completion = await self._judge.ask(pair, vote=vote)
            return {**_stored(judgment), "detail": completion.detail, "completion": _stored(completion)}

        key = hashlib.sha256(json.dumps([*astuple(pair), vote]).encode()).hexdigest()
        result = await self._journal.once(key, call)
        del result["detail"]
        completion = Completion(**_restored(result.pop("completion")))
        return Judgment(**_restored(result)), completion


def journalled(judge: PairJudge, journal: Journal) -> PairJudge:
    """`judge`, making no call that is in `journal`."""
    if not isinstance(judge, Judge):
        return _JournalJudge(judge, journal)
    twin = copy.copy(judge)
    twin.client = JournalClient(judge.client, journal)
    return twin


def _stored(value: Any) -> Result:
    """The fields of a completion or a judgment that say something."""
    return {name: field for name, field in vars(value).items() if field is not None and field != ""}


def _restored(result: Result) -> Result:
    return result | {"failure": Failure(result["failure"])} if "failure" in result else result
