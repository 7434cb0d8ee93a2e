"""Which model a server really runs, so that two models' answers never pass for one's."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from rubric_rm.core.errors import RubricRMError

SECONDS_BETWEEN_LOOKS = 5.0
_SECONDS_AFTER_NO_LISTING = 60.0
_NAME, _WEIGHTS = "model", "weights"
_RELEASE = re.compile(r"(?:-\d{4}-\d\d-\d\d|-\d{8}|:latest)$")

# Each model that the server lists, with the folder or hub id of its weights. None if it could not be reached.
Listing = Callable[[], Awaitable[Mapping[str, str] | None]]
# For each server's URL, what it has said of its model.
Seen = dict[str, dict[str, str]]


class ServedModel:
    """What one server says of its model: the name in its replies, and the weights in its list of models.

    `system_fingerprint` is no evidence, since a hosted model has several at a time. `notes` are for a run's report.
    """

    def __init__(self, url: str, model: str, listing: Listing) -> None:
        self.url, self._model, self._listing = url, model, listing
        self.seen: dict[str, str] = {}
        self.notes: list[str] = []
        self._weights: str | None = None
        self._next_look, self._looking = 0.0, asyncio.Lock()

    def listed(self, models: Mapping[str, str]) -> None:
        # A server with one model may answer to any name.
        weights = next(iter(models.values())) if len(models) == 1 else models.get(self._model)
        if weights and (len(models) == 1 or weights != self._model or _WEIGHTS in self.seen):
            self._weights = weights
            self.seen.setdefault(_WEIGHTS, weights)
        # A hosted catalogue is long, and says nothing of the weights.
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS if self.seen.get(_WEIGHTS) else math.inf

    def doubt(self) -> None:
        """The server may have been restarted, so its list is read again before another reply counts."""
        if self._next_look < math.inf:
            self._next_look = 0

    async def check(self, name: str = "") -> None:
        """Raise if the model has changed. `name` is the one that a reply gave."""
        if time.monotonic() >= self._next_look:
            async with self._looking:
                if time.monotonic() >= self._next_look:
                    if (models := await self._listing()) is None:
                        self._next_look = time.monotonic() + _SECONDS_AFTER_NO_LISTING
                    else:
                        self.listed(models)
        for kind, now in ((_NAME, name), (_WEIGHTS, self._weights)):
            if now and now != (before := self.seen.setdefault(kind, now)):
                if not _is_same(kind, before, now):
                    raise RubricRMError(
                        f"The model at {self.url} changed during the run, from {before!r:.200} to {now!r:.200}. Serve "
                        "the first again to go on, or start afresh with the second, in another --out."
                    )
                self.seen[kind] = max(before, now, key=len)


def merge_seen(saved: Seen, servers: Sequence[ServedModel], place: object, remedy: str) -> bool:
    """Add what `servers` have said to what is `saved` at `place`, and return whether that changed it.

    Raises if the answers there are another model's.
    """
    has_changed = False
    for server in servers:
        known = saved.get(server.url, {})
        if server.seen.items() <= known.items():
            continue
        merged = dict(known)
        for kind, now in server.seen.items():
            if not _is_same(kind, before := known.get(kind, now), now):
                raise RubricRMError(
                    f"{place} holds answers of {before!r:.200}, and the model at {server.url} has changed to "
                    f"{now!r:.200}. Serve the first again, or {remedy}."
                )
            merged[kind] = max(before, now, key=len)
        saved[server.url], has_changed = merged, has_changed or merged != known
    return has_changed


def require_one_model(replicas: Sequence[ServedModel]) -> None:
    """Raise if they give different names. The same weights may lie under another path on each machine."""
    for kind in (_NAME, _WEIGHTS):
        known = [server for server in replicas if kind in server.seen]
        for first, other in ((known[0], server) for server in known[1:]):
            if not _is_same(kind, one := first.seen[kind], two := other.seen[kind]):
                found = f"The replicas differ: {first.url} serves {one!r:.200}, and {other.url} serves {two!r:.200}."
                if kind == _NAME:
                    raise RubricRMError(f"{found} Serve one model on all of them, under one name.")
                if (note := f"{found} Check that these are the same weights.") not in other.notes:
                    other.notes.append(note)


async def check_again(servers: Sequence[ServedModel]) -> None:
    """For the end of a run, whose last replies came after the last look at the list."""
    for server in servers:
        server.doubt()
        await server.check()


def _is_same(kind: str, first: str, second: str) -> bool:
    """A gateway may call one model by its alias in one reply, and by its dated release in the next."""
    short, long = sorted((first.rstrip("/"), second.rstrip("/")), key=len)
    return short == long or (kind == _NAME and short == _RELEASE.sub("", long))
