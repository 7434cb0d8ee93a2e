"""Completions kept in SQLite, so that no call is paid for twice."""

from __future__ import annotations

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from rubric_rm.clients.base import Client, Completion, ProxyClient, Request
from rubric_rm.clients.served import Seen, merge_seen
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import NO_SPACE, check_version, is_nearly_full
from rubric_rm.core.pair import Failure

_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"RbRM", "big")
# Such a call is made again. A server's context length is no part of its identity, and an overflow costs nothing.
PASSING_FAILURES = (Failure.UNREACHABLE, Failure.CONTEXT_OVERFLOW)


class CachedClient(ProxyClient):
    """Answers from the file at `path` when the model, prompt, sampling and vote all match. Outages are not kept.

    It refuses to go on once a server has another model behind the name whose answers it holds.
    """

    def __init__(self, client: Client, path: str | os.PathLike[str]) -> None:
        super().__init__(client)
        self._path, self._model_key = Path(path).expanduser(), hashlib.sha256(self.full_identity.encode()).hexdigest()
        self._connection: sqlite3.Connection | None = None
        self._lock, self._is_seen_saved = Lock(), True
        has_models = self._select("SELECT 1 FROM sqlite_master WHERE name = ?", "models")
        seen = has_models and self._select("SELECT seen FROM models WHERE key = ?", self._model_key)
        self._seen: Seen = json.loads(seen) if seen else {}

    async def find(self, request: Request) -> Completion | None:
        """The saved reply, if there is one. This makes no call, and creates no file."""
        if self._seen:
            for server in self.servers:
                await server.check()  # a run that is answered wholly from here would never hear of a new model
            self._check_model()
        if not (fields := self._select("SELECT completion FROM completions WHERE key = ?", self._key(request))):
            return None
        saved = Completion.from_json(json.loads(fields))
        # Caches of earlier releases hold empty replies.
        return saved if request.prefill or request.may_be_empty or not saved.is_empty else None

    async def _complete(self, request: Request) -> Completion:
        with self._database():  # a file that cannot be made is refused before a call is paid for
            pass
        if saved := await self.find(request):
            return saved
        completion = await self._client.complete(request)
        self._check_model()
        if completion.failure not in PASSING_FAILURES:
            with self._database() as database:
                if not self._is_seen_saved:
                    database.execute("CREATE TABLE IF NOT EXISTS models (key TEXT PRIMARY KEY, seen TEXT NOT NULL)")
                    database.execute("REPLACE INTO models VALUES (?, ?)", (self._model_key, json.dumps(self._seen)))
                    self._is_seen_saved = True
                # A cache may be shared with an earlier release, which expects to find `failure`.
                fields = json.dumps({"failure": None} | completion.to_json())
                database.execute("REPLACE INTO completions VALUES (?, ?)", (self._key(request), fields))
        return completion

    def close(self) -> None:
        self._client.close()
        self.close_file()

    def close_file(self) -> None:
        """Close the cache, and leave the model open."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _key(self, request: Request) -> str:
        return hashlib.sha256(f"{self.full_identity}\n{request.digest}".encode()).hexdigest()

    def _check_model(self) -> None:
        if merge_seen(self._seen, self.servers, self._path, "use another --cache or --out"):
            self._is_seen_saved = False

    def _select(self, query: str, key: str) -> Any:
        if not (self._connection or self._path.exists()):
            return None
        with self._database() as database:
            row = database.execute(query, (key,)).fetchone()
        return row and row[0]

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                self._connection = self._connection or self._open()
                yield self._connection
        except (sqlite3.Error, OSError) as error:
            if is_nearly_full(self._path.parent):
                raise RubricRMError(f"Cannot write to {self._path}. {NO_SPACE}") from None
            raise RubricRMError(f"Cannot use {self._path} as a cache: {error}. Choose another --cache file.") from None

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self._path, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {_VERSION}")
                database.execute("CREATE TABLE completions (key TEXT PRIMARY KEY, completion TEXT NOT NULL)")
            database.execute("COMMIT")
            if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise sqlite3.DatabaseError("it is another program's database")
            check_version(self._path, database.execute("PRAGMA user_version").fetchone()[0], _VERSION)
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            database.close()
            raise
        return database
