"""A rollout engine on transformers, with the methods of vLLM's AsyncLLMEngine that OpenRLHF calls."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rubric_rm.clients.local.decoding import DecodingParams, Generation, decode, decoder_for
from rubric_rm.clients.local.shared_prefix import can_share_prefixes, pack_weights
from rubric_rm.core.pair import IMAGE_MARKER
from rubric_rm.vision import is_processor, load_tokenizer, process, render_chat, text_side

_T = TypeVar("_T")
# OpenRLHF sends a step's prompts one call at a time. A pause this long means that the last has come.
_GATHER_SECONDS = 0.25
_BATCH_SEQUENCES = 256
# Room for that many samples of 128 tokens beside their prompts. Each further batch fetches all weights for each token.
_BATCH_TOKENS = 49_152


class _Request(NamedTuple):
    generation: Generation
    images: tuple[Any, ...]
    written: asyncio.Future[None]


class CpuEngine:
    def __init__(self, model: str, *, seed: int, max_length: int, weight_group: Any = None) -> None:
        """`weight_group` is the class through which the actor's weights will come."""
        self._weight_group = weight_group
        self._tokenizer = load_tokenizer(model, trust_remote_code=True)
        kind = AutoModelForImageTextToText if is_processor(self._tokenizer) else AutoModelForCausalLM
        self._model = kind.from_pretrained(model, dtype=torch.float32, trust_remote_code=True).eval()
        configured = self._model.generation_config.eos_token_id
        own = text_side(self._tokenizer).eos_token_id
        self._end_tokens = {own, *(configured if isinstance(configured, list) else [configured])} - {None}
        self._max_length, self._is_packed = max_length, False
        self._random = torch.Generator().manual_seed(seed)
        # One thread owns the model, so a weight update never lands in the middle of a batch.
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._waiting: list[_Request] = []
        self._server: asyncio.Task[None] | None = None
        self._unfinished = 0
        self.output_processor = SimpleNamespace(get_num_unfinished_requests=lambda: self._unfinished)

    async def generate(self, prompt: dict[str, Any], params: Any, request_id: str) -> AsyncIterator[Any]:
        images = tuple((prompt.get("multi_modal_data") or {}).get("image", ()))
        tokens = tuple(prompt["prompt_token_ids"])
        room = max(self._max_length - len(tokens), 1)
        limit = min(params.max_tokens or room, room)
        drawn = DecodingParams(limit, params.temperature, params.top_p, params.top_k, params.min_tokens)
        completion, future = Generation(tokens, drawn, self._random), asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(completion, images, future))
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        self._unfinished += 1
        try:
            await future
        finally:
            self._unfinished -= 1
        chosen = zip(completion.tokens, completion.logprobs, strict=True)
        said = [token for token in completion.tokens if token not in self._end_tokens]
        output = SimpleNamespace(
            token_ids=completion.tokens,
            # An agent reads it. vLLM leaves the end token out.
            text=text_side(self._tokenizer).decode(said, skip_special_tokens=params.skip_special_tokens),
            finish_reason="stop" if completion.tokens[-1] in self._end_tokens else "length",
            logprobs=[{token: SimpleNamespace(logprob=logprob)} for token, logprob in chosen],
        )
        yield SimpleNamespace(request_id=request_id, outputs=[output])

    async def collective_rpc(self, method: str, args: tuple[Any, ...]) -> None:
        calls: dict[str, Callable[..., None]] = {"init_process_group": self._join, "update_weight": self._receive}
        await self._on_model_thread(lambda: calls[method](*args))

    async def is_sleeping(self) -> bool:
        return False

    async def reset_prefix_cache(self) -> None:
        """No prefix outlives its batch."""

    async def pause_generation(self, mode: str) -> None:
        """Weight updates already wait for the running batch."""

    async def resume_generation(self) -> None:
        """See `pause_generation`."""

    async def _serve(self) -> None:
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < _BATCH_SEQUENCES:
                seen = len(self._waiting)
                await asyncio.sleep(_GATHER_SECONDS)
            await self._run(self._take_batch())

    def _take_batch(self) -> list[_Request]:
        prompts: set[tuple[int, ...]] = set()
        size = budget = 0
        for request, _, _ in self._waiting[:_BATCH_SEQUENCES]:
            budget += request.params.max_tokens + (0 if request.prompt in prompts else len(request.prompt))
            if size and budget > _BATCH_TOKENS:
                break
            prompts.add(request.prompt)
            size += 1
        batch, self._waiting = self._waiting[:size], self._waiting[size:]
        return batch

    async def _run(self, batch: list[_Request]) -> None:
        try:
            await self._on_model_thread(lambda: self._sample(batch))
        except Exception as error:  # the callers must hear of it, or the run would hang
            for written in [request.written for request in batch if not request.written.done()]:
                written.set_exception(error)
        for written in [request.written for request in batch if not request.written.done()]:
            written.set_result(None)

    def _sample(self, batch: list[_Request]) -> None:
        if not self._is_packed and can_share_prefixes(self._model):
            pack_weights(self._model, keep_plain=True)
            self._is_packed = True
        sees_images, groups = is_processor(self._tokenizer), defaultdict(list)
        for request in batch:
            pictures = tuple((image.size, hash(image.convert("RGB").tobytes())) for image in request.images)
            groups[(request.generation.prompt, pictures) if sees_images else None].append(request)
        for group in groups.values():
            inputs = self._image_inputs(group[0].images)
            decoder = decoder_for(self._model, inputs)
            list(decode(decoder, [request.generation for request in group], self._end_tokens))

    def _image_inputs(self, images: tuple[Any, ...]) -> dict[str, Any]:
        if not images:
            return {}
        chat = [{"role": "user", "content": IMAGE_MARKER * len(images)}]
        return process(self._tokenizer, render_chat(self._tokenizer, chat, len(images), open_turn=True), images)[1]

    async def _on_model_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _join(self, address: str, port: int, rank: int, world_size: int, *_: Any) -> None:
        self._weights = self._weight_group(address, port, rank, world_size)

    def _receive(self, name: str, dtype: torch.dtype, shape: torch.Size, *_: Any) -> None:
        weight = torch.empty(shape, dtype=dtype)
        self._weights.broadcast(weight, src=0)
        self._model.get_parameter(name).data.copy_(weight)
        self._is_packed = False
