"""Several replicas of one model behind one client."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rubric_rm.clients.base import Client, Completion, ProxyClient, Request, back_off
from rubric_rm.core.judgment import Failure

# A dead replica fails at once, so it would always look the least busy. It is left alone for a while instead,
# and then given one call at a time until one succeeds.
_FAILURES_BEFORE_REST, _REST_S = 3, 2.0


@dataclass(eq=False)
class _Replica:
    client: Client
    in_flight: int = 0
    failures: int = 0
    rests_until: float = 0

    def is_avoided(self, now: float) -> bool:
        return self.failures >= _FAILURES_BEFORE_REST and (now < self.rests_until or self.in_flight > 0)


class BalancedClient(ProxyClient):
    """Sends each call to the least busy replica, and a call that one cannot answer to another."""

    def __init__(self, clients: Sequence[Client], *, concurrency: int, retries: int) -> None:
        super().__init__(clients[0])
        self._replicas, self._retries = [_Replica(client) for client in clients], retries
        self._slots = asyncio.Semaphore(concurrency)
        self.name += f" and {len(clients) - 1} more" if len(clients) > 1 else ""
        self.concurrency = concurrency
        self._servers = self.servers = tuple(server for client in clients for server in client.servers)

    def close(self) -> None:
        for replica in self._replicas:
            replica.client.close()

    async def _complete(self, request: Request) -> Completion:
        async with self._slots:
            for attempt in range(self._retries + 1):
                if attempt:
                    await back_off(attempt - 1)
                untried = list(self._replicas)
                while untried:
                    now = time.monotonic()
                    replica = min(untried, key=lambda r: (r.is_avoided(now), r.in_flight, random.random()))
                    untried.remove(replica)
                    completion = await _call(replica, request)
                    if completion.failure is not Failure.UNREACHABLE:
                        return completion
        return completion


async def _call(replica: _Replica, request: Request) -> Completion:
    replica.in_flight += 1
    try:
        completion = await replica.client.complete(request)
    finally:
        replica.in_flight -= 1
    replica.failures = replica.failures + 1 if completion.failure is Failure.UNREACHABLE else 0
    replica.rests_until = time.monotonic() + _REST_S
    return completion
