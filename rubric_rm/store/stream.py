"""Work on many rows at once, and take the results in the rows' order."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
# A row keeps its share until its slowest call ends, so more calls wait than the client can send.
_CALLS_PER_SLOT = 3
# How far the others may run ahead of a row that has stalled. Their results wait in memory.
_MOST_AHEAD = 8192
_CALLS_BETWEEN_PAUSES = 16


async def in_order(
    rows: Iterable[T],
    work: Callable[[T], Coroutine[Any, Any, R]],
    take: Callable[[T, R], None],
    calls: Callable[[T], int],
    concurrency: int,
) -> None:
    """`calls` says how many calls a row makes at a time. The first error ends all of it."""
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
