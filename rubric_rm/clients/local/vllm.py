"""A model in this process through vLLM. Written against the source of vLLM 0.29.0."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from typing import Any

from rubric_rm.clients.base import Completion
from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.clients.local.queue import Job, LocalClient
from rubric_rm.clients.replies import ALTERNATIVES
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure

_HIGHEST_TEMPERATURE = 2
# How long the engine runs before it looks for new and cancelled calls.
_TURN_S = 0.1


class VllmClient(LocalClient):
    """Steps the engine as `LLM.generate` does, but lets calls join and leave, so none waits for the slowest."""

    def __init__(self, checkpoint: Checkpoint, *, concurrency: int, engine_args: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, concurrency)
        self._engine_args = dict(engine_args)
        self._running: dict[str, Job] = {}
        self._names = map(str, itertools.count())
        if engine_args:
            self.full_identity += f" with {sorted(self._engine_args.items())}"

    def _load(self) -> Any:
        from vllm import LLM

        self._running.clear()
        revision = self._checkpoint.revision
        # At -1 vLLM fits the context to the memory. By default it does not start without cache for the whole context.
        arguments = {"revision": revision, "tokenizer_revision": revision, "max_model_len": -1} | self._engine_args
        return LLM(model=self._checkpoint.source, **arguments).llm_engine

    def _context_length(self) -> int | None:
        return int(self._engine.model_config.max_model_len)

    def _generate(self, jobs: list[Job]) -> list[Job]:
        if abandoned := [name for name, job in self._running.items() if job.future.done()]:
            self._engine.abort_request(abandoned)
            for name in abandoned:
                del self._running[name]
        started = set(self._running.values())
        for job in jobs:
            if job not in started:
                self._start(job)
        turn_ends = time.monotonic() + _TURN_S
        while self._running and time.monotonic() < turn_ends:
            for output in self._engine.step():
                if output.finished:
                    self._deliver(self._running.pop(output.request_id), output.outputs[0])
        return list(self._running.values())

    def _start(self, job: Job) -> None:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = job.request.sampling
        if sampling.temperature > _HIGHEST_TEMPERATURE:
            raise RubricRMError(f"--temperature is {sampling.temperature}. vLLM takes at most {_HIGHEST_TEMPERATURE}.")
        parameters = SamplingParams(
            max_tokens=job.limit,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=job.request.seed if sampling.temperature else None,
            detokenize=False,
            logprobs=ALTERNATIVES if job.request.wants_chance and not job.allowed else None,
            allowed_token_ids=list(job.allowed) or None,
            logprob_token_ids=list(job.allowed) or None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        name = next(self._names)
        prompt = tokens_input(job.tokens)
        if job.images:
            # vLLM expands each placeholder itself.
            prompt = {"prompt_token_ids": self._encode(job.prompt), "multi_modal_data": {"image": job.images}}
        self._engine.add_request(name, prompt, parameters)
        self._running[name] = job

    def _deliver(self, job: Job, choice: Any) -> None:
        if choice.finish_reason in ("abort", "error"):
            job.settle(Completion(failure=Failure.UNREACHABLE, detail=f"vLLM ended with {choice.finish_reason!r}"))
        else:
            steps = choice.logprobs if job.request.wants_chance or job.allowed else ()
            top_logprobs = [{token: entry.logprob for token, entry in step.items()} for step in steps]
            self._finish(job, list(choice.token_ids), top_logprobs, stopped=choice.finish_reason == "stop")
