"""From what a user calls a judge to the client that runs it, which may be several replicas."""

from __future__ import annotations

import asyncio
import os
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from rubric_rm.clients.base import Client, Completion, ProxyClient, Request, back_off
from rubric_rm.clients.cache import CachedClient
from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.clients.served import require_one_model
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure

KEY_VARIABLES = ("RUBRIC_RM_API_KEY", "OPENAI_API_KEY")
SECOND_KEY_VARIABLE = "RUBRIC_RM_SECOND_API_KEY"
_BACKENDS = ("auto", "transformers", "vllm")
# A dead replica fails at once, so it would always look the least busy. It is left alone for a while instead,
# and then given one call at a time until one succeeds.
_FAILURES_BEFORE_REST, _REST_S = 3, 2.0


@options.checked
def load_client(
    judge: str | os.PathLike[str],
    *,
    model: options.JudgeModel = None,
    backend: options.Backend = "auto",
    concurrency: options.Concurrency = None,
    batch_size: options.BatchSize = 32,
    timeout: options.Timeout = 600,
    retries: options.Retries = 6,
    extra_body: options.ExtraBody = None,
    key_variables: Sequence[str] = KEY_VARIABLES,
    engine_args: options.EngineArgs = None,
    cache: options.Cache = None,
) -> Client:
    """The client for a model folder, a hub id or an OpenAI-compatible base URL.

    Several URLs with commas between them are replicas of one model, each given about `concurrency` calls.
    `model`, `timeout` (seconds per attempt), `retries` and `extra_body` are for servers, `batch_size` is for
    transformers, and `engine_args` go to `vllm.LLM`. `cache` is a SQLite file. A server's key is read from the first
    of the environment variables `key_variables` that is set. OPENAI_API_KEY counts only for OpenAI's host, and for
    the server in OPENAI_BASE_URL.
    """
    judge = os.fspath(judge)
    if backend not in _BACKENDS:
        raise RubricRMError(f"There is no back end {backend!r}. Choose one of {', '.join(_BACKENDS)}.")
    client: Client
    if is_url(judge):
        if backend != "auto" or engine_args:
            raise RubricRMError("--backend and --engine-args are for local models, and the judge is a URL. Drop them.")
        client = _server_client(
            judge,
            model,
            concurrency or 32,
            retries,
            timeout=timeout,
            extra=extra_body or {},
            key_variables=key_variables,
        )
    elif model or extra_body:
        raise RubricRMError("--judge-model and --extra-body are for servers, and the judge is not a URL. Drop them.")
    else:
        client = _local_client(judge, backend, concurrency, batch_size, engine_args or {})
    location = os.path.abspath(os.path.expanduser(judge))  # noqa: PTH100, PTH111 (a link stays a link)
    is_folder = not is_url(judge) and os.path.isdir(location)  # noqa: PTH112
    client.loaded_from = {
        "judge": location if is_folder else judge,
        "model": model,
        "extra_body": sorted(extra_body or ()),
    }
    return client if cache is None else CachedClient(client, cache)


def is_url(judge: str) -> bool:
    return judge.lower().startswith(("http://", "https://"))


def second_key_variables(first: str, second: str) -> tuple[str, ...]:
    """Where the key of a second judge is read from. One provider's key must not go to another."""
    own, others = ({tuple(url.strip().lower().split("/")[:3]) for url in each.split(",")} for each in (first, second))
    is_shared = not is_url(first) or others <= own
    return (SECOND_KEY_VARIABLE, *KEY_VARIABLES) if is_shared else (SECOND_KEY_VARIABLE,)


def _server_client(judge: str, model: str | None, concurrency: int, retries: int, **settings: Any) -> Client:
    from rubric_rm.clients.server import ServerClient

    urls = [url.strip() for url in judge.split(",")]
    if len(urls) == 1:
        return ServerClient(judge, model, concurrency=concurrency, retries=retries, **settings)
    if not all(map(is_url, urls)):
        raise RubricRMError("Only servers can be replicas. Give each --judge as a URL, or give one local model.")
    # A replica does not try again itself, since another may answer at once.
    total = concurrency * len(urls)
    replicas = [ServerClient(url, model, concurrency=total, retries=0, **settings) for url in urls]
    return BalancedClient(replicas, concurrency=total, retries=retries)


def _local_client(
    judge: str, backend: str, concurrency: int | None, batch_size: int, engine_args: Mapping[str, Any]
) -> Client:
    checkpoint = Checkpoint.find(judge)
    checkpoint.check_head()
    if not find_spec("torch"):
        raise RubricRMError(
            "A local judge needs PyTorch. In rubric-rm's folder run `pip install '.[cpu]'`, or `pip install '.[gpu]'` "
            "for vLLM, or pass a server's URL."
        )
    if checkpoint.is_scalar:
        from rubric_rm.clients.local.transformers import ClassifierClient

        if backend == "vllm" or engine_args:
            raise RubricRMError(
                f"{judge} is a scalar reward model, which runs here on transformers. Drop --backend and --engine-args, "
                "or serve it with vLLM and pass the URL."
            )
        return ClassifierClient(checkpoint, concurrency=concurrency or 512, batch_size=batch_size)
    if backend == "vllm" or (backend == "auto" and find_spec("vllm") and _has_gpu()):
        from rubric_rm.clients.local.vllm import VllmClient

        if not find_spec("vllm"):
            raise RubricRMError(
                "vLLM is not installed. In rubric-rm's folder run `pip install '.[gpu]'`, or drop --backend vllm."
            )
        return VllmClient(checkpoint, concurrency=concurrency or 512, engine_args=engine_args)
    from rubric_rm.clients.local.transformers import TransformersClient

    if engine_args:
        raise RubricRMError("--engine-args are for vLLM, and this judge runs on transformers. Drop them.")
    return TransformersClient(checkpoint, concurrency=concurrency or 512, batch_size=batch_size)


def _has_gpu() -> bool:
    import torch

    # Counting does not initialise CUDA, which would stop vLLM from forking its workers.
    return bool(torch.cuda.device_count())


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
        self.servers = tuple(server for client in clients for server in client.servers)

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
                        require_one_model(self.servers)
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
