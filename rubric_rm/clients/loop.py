"""The one event loop on which all model calls run.

Connections and queues belong to the loop that made them. Keeping ours on its own thread lets one client serve scripts,
notebooks, threads and any number of callers' loops, under one bound on concurrency.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_THREAD = "rubric-rm-clients"
_starting = threading.Lock()


def _new_loop() -> asyncio.AbstractEventLoop:
    """asyncio's own accepts every waiting connection in one turn, so a rollout batch holds up the judge's calls."""
    try:
        from uvloop import new_event_loop
    except ImportError:  # it is not made for Windows
        return asyncio.new_event_loop()
    return new_event_loop()


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    # Keyed by process, because a forked child inherits the loop without its thread.
    loop = _new_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop


def client_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _loop_of(os.getpid())


async def on_client_loop(work: Coroutine[Any, Any, T]) -> T:
    """Await `work` from any event loop."""
    loop = client_loop()
    if asyncio.get_running_loop() is loop:
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Block until `work` is done, even under a running loop. Ctrl-C cancels it and lets it clean up."""
    if threading.current_thread().name == _THREAD:
        work.close()
        raise RuntimeError("A blocking call from a client or a progress callback would wait for itself. Await it.")
    ended = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(watched(), client_loop())
    try:
        return future.result()
    except BaseException:
        future.cancel()
        ended.wait(5)
        raise
