"""What the in-process back ends share: the chat template, the context limit, and a queue that forms batches."""

from __future__ import annotations

import asyncio
import gc
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rubric_rm.clients.base import CONTEXT_FULL, Client, Completion, Request, check_kind
from rubric_rm.clients.dialect import render_any_roles
from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.clients.replies import probability_of_a
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import open_image
from rubric_rm.core.marks import encodable
from rubric_rm.core.pair import Failure
from rubric_rm.formats import Format
from rubric_rm.vision import is_processor, load_tokenizer, process, text_side

# The log-probabilities of the likeliest tokens at one position.
TopLogprobs = Mapping[int, float]
_REPLY = "RubricRMReplyBeginsHere"
_TAIL = 32


@dataclass(eq=False)
class Job:
    """A request waiting for the model. The worker thread fills in the fields after `future`."""

    request: Request
    future: asyncio.Future[Completion]
    prompt: str = ""
    tokens: list[int] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    limit: int = 0  # new tokens: the request's limit, or what is left of the context
    allowed: tuple[int, ...] = ()  # the first token of each of the request's choices
    segments: list[int] = field(default_factory=list)  # which of two texts each token is from

    def settle(self, completion: Completion) -> None:
        """Hand over the result, from any thread."""

        def deliver() -> None:
            if not self.future.done():
                self.future.set_result(completion)

        self.future.get_loop().call_soon_threadsafe(deliver)


class LocalClient(Client):
    """Loads on the first call, so that a run which is refused, finished or cached never pays for the weights."""

    def __init__(self, checkpoint: Checkpoint, concurrency: int) -> None:
        self.name, self.identity, self.concurrency = checkpoint.source, checkpoint.identity, concurrency
        self._checkpoint = checkpoint
        self._engine: Any = None
        self._waiting: list[Job] = []
        self._draining: asyncio.Task[None] | None = None
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="rubric-rm-model")

    @abstractmethod
    def _load(self) -> Any:
        """The engine."""

    @abstractmethod
    def _context_length(self) -> int | None: ...

    @abstractmethod
    def _generate(self, jobs: list[Job]) -> list[Job]:
        """Work on `jobs`, oldest first, for a while. Return those that are not settled."""

    def recorded_format(self) -> Format | None:
        return self._checkpoint.recorded_format()

    def special_tokens(self) -> tuple[str, ...]:
        return self._special_tokens

    def load(self) -> None:
        """Load the weights now, and not at the first call."""
        self._worker.submit(self._require_engine).result()

    def close(self) -> None:
        if self._engine is not None:
            self._worker.submit(setattr, self, "_engine", None).result()
            gc.collect()

    async def _complete(self, request: Request) -> Completion:
        if request.wants_reward and not self._checkpoint.is_scalar:
            raise RubricRMError(f"{self.name} is no scalar reward model, by its config.json. Drop --format scalar.")
        check_kind(self.name, self._checkpoint.is_scalar, request)
        if request.images and not is_processor(self._processor):
            raise RubricRMError(f"{self.name} cannot see images. Use a vision-language model as the judge.")
        job = Job(request, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await job.future

    async def _drain(self) -> None:
        while self._waiting:
            await asyncio.sleep(0.005)  # calls that were started together should share a batch
            jobs = [job for job in self._waiting[: self.concurrency] if not job.future.done()]
            del self._waiting[: self.concurrency]
            try:
                if jobs:
                    self._waiting[:0] = await asyncio.get_running_loop().run_in_executor(self._worker, self._step, jobs)
            except Exception as error:
                for job in jobs:
                    if not job.future.done():
                        job.future.set_exception(error)

    def _require_engine(self) -> None:
        if self._engine is None:
            with self._loading():
                self._engine = self._load()

    def _step(self, jobs: list[Job]) -> list[Job]:
        self._require_engine()
        fitting = [job for job in jobs if job.tokens or self._prepare(job)]
        return self._generate(fitting) if fitting else []

    def _prepare(self, job: Job) -> bool:
        request, job.images = job.request, list(map(open_image, job.request.images))
        if request.choices:
            job.prompt = self._render_up_to_reply(request)
            # The prompt is encoded with an answer behind it, since a tokenizer may join a space to the next word.
            first, second = (self._encode(job.prompt[-_TAIL:] + choice) for choice in request.choices)
            at = next((at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), None)
            if at is None:
                answers = " from ".join(request.choices)
                raise RubricRMError(f"The tokenizer of {self.name} cannot tell {answers}. Use another model.")
            job.tokens = self._encode(job.prompt + request.choices[0], job.images)[: at - len(first)]
            job.allowed, job.limit = (first[at], second[at]), 1
        else:
            opened = self._render(request.messages, len(job.images), open_turn=True)
            job.prompt = opened + encodable(request.prefill)
            job.tokens, job.limit = self._encode(job.prompt, job.images), request.sampling.max_new_tokens
        if context := self._context_length():
            job.limit = min(job.limit, context - len(job.tokens))
        if job.limit < 1:
            self._overflow(job, context)
        return job.limit >= 1

    def _encode(self, text: str, images: Sequence[Any] = ()) -> list[int]:
        if images:  # their pixels are made again for each batch, since hundreds of waiting calls could not hold them
            return process(self._processor, text, images)[0]
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _overflow(self, job: Job, context: int | None) -> None:
        detail = f"the prompt has {len(job.tokens)} tokens, and the model's context holds {context}"
        job.settle(Completion(failure=Failure.CONTEXT_OVERFLOW, detail=detail))

    def _finish(
        self, job: Job, tokens: Sequence[int], top_logprobs: Sequence[TopLogprobs] = (), *, stopped: bool
    ) -> None:
        """Settle `job` with `tokens`, whose last is the end token if the model `stopped` by itself."""
        request, decode = job.request, self._tokenizer.decode
        done = Completion(prompt=job.prompt, prompt_tokens=len(job.tokens), completion_tokens=len(tokens))
        if job.allowed:
            first, second = (top_logprobs[0].get(token, math.nan) for token in job.allowed)
            share = (1 + math.tanh((first - second) / 2)) / 2
            # Broken weights give NaN, and so no answer.
            text = "" if math.isnan(share) else request.choices[job.allowed.index(tokens[0])]
            return job.settle(replace(done, text=text, chance_of_a=share if request.wants_chance else None))
        if top_logprobs and request.wants_chance:
            chance = probability_of_a(
                [decode([token]) for token in tokens],
                lambda position: [(decode([token]), logprob) for token, logprob in top_logprobs[position].items()],
                request.grammar,
            )
            done = replace(done, chance_of_a=chance)
        if not stopped:
            detail = CONTEXT_FULL if len(tokens) < request.sampling.max_new_tokens else ""
            done = replace(done, failure=Failure.TRUNCATED, detail=detail)
        # Special tokens stay, because some models mark their private reasoning with them.
        job.settle(replace(done, text=decode(tokens[:-1] if stopped else tokens, skip_special_tokens=False)))

    def _render_up_to_reply(self, request: Request) -> str:
        """All that stands before the answer in a finished chat, as in training. A thinking model's has no thinking."""
        answered = [*request.messages, {"role": "assistant", "content": _REPLY}]
        before = self._render(answered, len(request.images), open_turn=False).rpartition(_REPLY)[0]
        return before or self._render(request.messages, len(request.images), open_turn=True)

    def _render(self, messages: Sequence[Mapping[str, Any]], images: int, *, open_turn: bool) -> str:
        return encodable(render_any_roles(self.name, self._processor, messages, images, open_turn=open_turn))

    @property
    def _tokenizer(self) -> Any:
        return text_side(self._processor)

    @cached_property
    def _processor(self) -> Any:
        """The tokenizer itself, for a model that sees no images."""
        with self._loading():
            tokenizer = load_tokenizer(
                self._checkpoint.source, revision=self._checkpoint.revision, trust_remote_code=False
            )
        if not (tokenizer.chat_template or self._checkpoint.is_scalar):
            raise RubricRMError(f"{self.name} has no chat template. Use an instruction-tuned model as the judge.")
        return tokenizer

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        # Added tokens that are not marked special can still be markup, as Qwen's <tool_call> is. A reward model was
        # trained on such markup as it stands, so for it only the tokens that could forge a turn count.
        added, openings = (
            self._tokenizer.added_tokens_decoder.values(),
            () if self._checkpoint.is_scalar else ("<", "["),
        )
        marked = {token.content for token in added if token.special or token.content.startswith(openings)}
        return tuple(sorted(token for token in {*marked, *self._tokenizer.all_special_tokens} if token.strip()))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except RubricRMError:
            raise
        except Exception as error:  # a damaged checkpoint raises whatever its file's reader does
            reason = " ".join(str(error).split())[:400]
            raise RubricRMError(
                f"Cannot load the judge {self.name} ({type(error).__name__}: {reason}). Check that it is a complete "
                "model that fits in memory, or serve it and pass its URL. vLLM takes max_model_len and "
                "gpu_memory_utilization in --engine-args."
            ) from error
