"""The judge's own Ray resource pool: replicas in a placement group apart from the trainer's."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rubric_rm.clients import Client, Completion, Request, load_client
from rubric_rm.clients.base import ProxyClient
from rubric_rm.clients.loading import BalancedClient
from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.clients.local.queue import LocalClient
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure
from rubric_rm.policy_rewards.config import PolicyRewardConfig, call_timeout_s, engine_arguments

# Enough to outlast the reloading of a large model. judge_timeout_s is what ends the wait.
_RETRIES = 100
_PLACEMENT_S = 600
_RELOADING_S = 1800
_PULSE_S = 1.0
_BUSY_SHARE = 0.05
_HUNG = "A judge replica has answered nothing for %g s, and is replaced."

logger = logging.getLogger("rubric_rm.policy_rewards")


@contextmanager
def judge_pool(judge: str, config: PolicyRewardConfig, *, on_gpu: bool) -> Iterator[None]:
    """Run the replicas in the current Ray job. They belong to this process, and end with it however it ends."""
    gpus = config.tensor_parallel_size
    group = ray.util.placement_group([{"CPU": 1, "GPU": gpus}] * config.replicas, strategy="PACK", name="judge")
    if not group.wait(_PLACEMENT_S):
        raise RubricRMError(
            f"Ray found no room in {_PLACEMENT_S} s for {config.replicas} judge replicas with {gpus} GPUs each on one "
            "node. Lower --judge.replicas or --judge.tensor_parallel_size, or free the cluster."
        )
    on_vllm = on_gpu and not Checkpoint.find(judge).is_scalar
    options = {"backend": "vllm", "engine_args": engine_arguments(config)} if on_vllm else {"backend": "transformers"}
    replicas = [
        ray.remote(JudgeReplica)
        .options(
            name=_name(index),
            num_cpus=1,
            num_gpus=gpus,
            max_restarts=-1,
            max_concurrency=100_000,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index),
        )
        .remote(judge, options)
        for index in range(config.replicas)
    ]
    ended, patience_s = threading.Event(), call_timeout_s(config, has_second_try=True)
    watchers = [threading.Thread(target=_watch, args=(replica, patience_s, ended), daemon=True) for replica in replicas]
    try:
        _await_loading(replicas)
        for watcher in watchers:
            watcher.start()
        yield
    finally:
        ended.set()
        for watcher in filter(threading.Thread.is_alive, watchers):
            watcher.join()
        ray.util.remove_placement_group(group)


def _await_loading(replicas: list[Any]) -> None:
    try:
        ray.get([replica.load.remote() for replica in replicas])
    except ray.exceptions.RayError as error:
        raise RubricRMError(f"The judge's pool did not start. {getattr(error, 'cause', error)}") from None


def _watch(replica: Any, patience_s: float, ended: threading.Event) -> None:
    """Ray restarts a replica that dies, and takes a frozen one for alive. Ending it frees its calls for a retry."""
    is_loaded = True
    while not ended.is_set():
        call = replica.pulse.remote(patience_s) if is_loaded else replica.load.remote()
        # The margin lets a replica whose engine alone is stuck end itself, which takes its child processes along.
        deadline = time.monotonic() + (patience_s + 3 * _PULSE_S if is_loaded else _RELOADING_S)
        while not ray.wait([call], timeout=_PULSE_S)[0] and time.monotonic() < deadline:
            if ended.is_set():
                return
        try:
            is_loaded = ray.get(call, timeout=_PULSE_S)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.GetTimeoutError):
                logger.warning(_HUNG, patience_s if is_loaded else _RELOADING_S)
                ray.kill(replica, no_restart=False)
            is_loaded = False
            ended.wait(_PULSE_S)


def pool_client(judge: str, config: PolicyRewardConfig) -> Client:
    """A client for any worker of the job that runs the pool."""
    # Never called, so it loads no weights: it only knows the model's tokens and format.
    described = load_client(judge, backend="transformers")
    replicas = [_ReplicaClient(ray.get_actor(_name(index)), described) for index in range(config.replicas)]
    return BalancedClient(replicas, concurrency=config.concurrency * config.replicas, retries=_RETRIES)


class JudgeReplica:
    def __init__(self, judge: str, options: dict[str, Any]) -> None:
        if os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"):  # OpenRLHF advises it on some clusters
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        self._client = load_client(judge, **options)
        self._is_loaded, self._uses_cpu = False, options["backend"] == "transformers"
        self._answered = asyncio.Event()
        self._latest: Request | None = None
        self._in_flight = 0

    def load(self) -> bool:
        assert isinstance(self._client, LocalClient)
        self._client.load()
        self._is_loaded = True
        return True

    async def pulse(self, patience_s: float) -> bool:
        """Whether the weights are loaded. It returns once the engine is idle or has answered, or ends the process."""
        await asyncio.sleep(_PULSE_S)
        if not (self._is_loaded and self._in_flight and self._latest):
            return self._is_loaded
        self._answered.clear()
        if not await self._answers_within(patience_s / 2):
            # Long judgments are no hang, so the engine is asked for a single token beside them.
            brief = replace(self._latest, sampling=replace(self._latest.sampling, max_new_tokens=1))
            probe = asyncio.create_task(self.complete(brief))
            worked_s = time.process_time()
            is_answered = await self._answers_within(patience_s / 2)
            # On a CPU nothing joins a batch that is under way, so there it is the work that shows life.
            if not (is_answered or (self._uses_cpu and time.process_time() - worked_s > patience_s * _BUSY_SHARE)):
                logger.warning(_HUNG, patience_s)
                _end_process()
            probe.cancel()
        return True

    async def complete(self, request: Request) -> Completion:
        self._latest, self._in_flight = request, self._in_flight + 1
        try:
            completion = await self._client.complete(request)
        except RubricRMError:
            self._answered.set()
            raise
        except Exception:
            # An engine that has crashed inside a living process would never be restarted.
            traceback.print_exc()
            _end_process()
        finally:
            self._in_flight -= 1
        self._answered.set()
        return completion

    async def _answers_within(self, seconds: float) -> bool:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._answered.wait(), seconds)
        return self._answered.is_set()


def _end_process() -> NoReturn:
    for child in psutil.Process().children(recursive=True):  # vLLM's workers hold the GPU's memory
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)


class _ReplicaClient(ProxyClient):
    def __init__(self, actor: Any, described: Client) -> None:
        super().__init__(described)
        self._actor = actor

    async def _complete(self, request: Request) -> Completion:
        call = self._actor.complete.remote(request)
        try:
            completion: Completion = await call
        except asyncio.CancelledError:
            ray.cancel(call)
            raise
        except RubricRMError as error:
            raise getattr(error, "cause", error) from None  # without Ray's traceback in its message
        except ray.exceptions.RayError as error:
            return Completion(failure=Failure.UNREACHABLE, detail=f"the replica is down ({type(error).__name__})")
        return completion


def _name(index: int) -> str:
    return f"rubric-rm-judge-{index}"
