"""Many calls to one model, a bounded number at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
_CALLS_BETWEEN_PAUSES = 64


async def work_through(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    """Start `work` on the items in order. The first error ends all of it."""
    waiting = iter(items)

    async def worker(first: T) -> None:
        await work(first)
        for done, item in enumerate(waiting, 1):
            await work(item)
            if done % _CALLS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)  # cached answers never wait, and would keep Ctrl-C out

    workers = [asyncio.create_task(worker(item)) for item in islice(waiting, concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
