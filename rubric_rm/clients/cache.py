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

from rubric_rm.clients.base import Client, Completion, Request
from rubric_rm.clients.replies import is_empty, with_answer
from rubric_rm.clients.served import Seen, merge_seen
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import NO_SPACE, is_nearly_full
from rubric_rm.core.judgment import Failure
from rubric_rm.formats import Format

_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"RbRM", "big")


class CachedClient(Client):
    """Answers from the file at `path` when the model, prompt, sampling and vote all match. Outages are not kept.

    It refuses to go on once a server has another model behind the name whose answers it holds.
    """

    def __init__(self, client: Client, path: str | os.PathLike[str]) -> None:
        self.name, self.identity, self.concurrency = client.name, client.identity, client.concurrency
        self._client, self._path = client, Path(path).expanduser()
        self._connection: sqlite3.Connection | None = None
        self._lock = Lock()
        self._servers, self._model_key = client._servers, hashlib.sha256(self.identity.encode()).hexdigest()
        with self._database() as database:  # a file that cannot be a cache is refused before any call is made
            has_models = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'models'").fetchone()
            row = (
                has_models and database.execute("SELECT seen FROM models WHERE key = ?", (self._model_key,)).fetchone()
            )
        self._seen: Seen = json.loads(row[0]) if row else {}
        self._is_seen_saved = True

    async def _complete(self, request: Request) -> Completion:
        if self._seen:
            for server in self._servers:
                await server.check()  # a run that is answered wholly from here would never hear of a new model
            self._check_model()
        key = hashlib.sha256(f"{self.identity}\n{request.digest}".encode()).hexdigest()
        with self._database() as database:
            row = database.execute("SELECT completion FROM completions WHERE key = ?", (key,)).fetchone()
        if row:
            fields = json.loads(row[0])
            stored = with_answer(Completion(**fields | {"failure": fields["failure"] and Failure(fields["failure"])}))
            # Caches of earlier releases hold empty replies.
            if request.prefill or not is_empty(stored):
                return stored
        completion = await self._client.complete(request)
        self._check_model()
        # A server's context length is no part of its identity, and an overflow costs nothing to find again.
        if completion.failure not in (Failure.UNREACHABLE, Failure.CONTEXT_OVERFLOW):
            with self._database() as database:
                if not self._is_seen_saved:
                    database.execute("CREATE TABLE IF NOT EXISTS models (key TEXT PRIMARY KEY, seen TEXT NOT NULL)")
                    database.execute("REPLACE INTO models VALUES (?, ?)", (self._model_key, json.dumps(self._seen)))
                    self._is_seen_saved = True
                stored_fields = {k: v for k, v in vars(completion).items() if k != "reward" or v is not None}
                database.execute("REPLACE INTO completions VALUES (?, ?)", (key, json.dumps(stored_fields)))
        return completion

    def _check_model(self) -> None:
        if merge_seen(self._seen, self._servers, self._path, "use another --cache or --out"):
            self._is_seen_saved = False

    def special_tokens(self) -> tuple[str, ...]:
        return self._client.special_tokens()

    def recorded_format(self) -> Format | None:
        return self._client.recorded_format()

    def close(self) -> None:
        self._client.close()
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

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
            if database.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                raise RubricRMError(f"{self._path} was written by a newer rubric-rm. Upgrade rubric-rm to read it.")
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            database.close()
            raise
        return database
