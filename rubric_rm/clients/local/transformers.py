"""A model in this process through transformers, on a CPU or GPUs, in batches."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

from rubric_rm.clients.base import Completion
from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.clients.local.queue import Job, LocalClient
from rubric_rm.clients.local.weights import load_weights
from rubric_rm.clients.replies import ALTERNATIVES
from rubric_rm.core.judgment import Failure
from rubric_rm.vision import is_processor, merge_image_inputs, process, with_token_types

# Prompt tokens in one batch, padding included. A CPU gains nothing from more, and it delays the first results.
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 8192, 65536
_IMAGE_ROWS = 8


def pick_batch(jobs: list[Job], size: int, token_budget: int) -> list[Job]:
    """The oldest job, so that none starves, and those nearest to it in length, while padding stays cheap."""
    oldest = jobs[0]
    batch, width, used = [oldest], len(oldest.tokens), len(oldest.tokens)
    for job in sorted(jobs[1:], key=lambda job: abs(len(job.tokens) - len(oldest.tokens)))[: size - 1]:
        width, used = max(width, len(job.tokens)), used + len(job.tokens)
        padded = width * (len(batch) + 1)
        # Each row that joins saves decoding steps of its own, so long outputs justify more padding.
        if padded > token_budget or padded - used > used / 20 + 4 * len(batch) * min(job.limit, 256):
            break
        batch.append(job)
    return batch


def oldest_that_fit(jobs: list[Job], size: int, token_budget: int) -> list[Job]:
    """Calls that were made together tend to begin alike, so where prefixes are shared they stay together."""
    widths = enumerate(accumulate((len(job.tokens) for job in jobs[:size]), max), start=1)
    return jobs[: sum(rows * width <= token_budget for rows, width in widths) or 1]


class TransformersClient(LocalClient):
    def __init__(self, checkpoint: Checkpoint, *, concurrency: int, batch_size: int) -> None:
        super().__init__(checkpoint, concurrency)
        self._batch_size = batch_size

    def _load(self) -> Any:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

        from rubric_rm.clients.local.packed_weights import pack_weights
        from rubric_rm.clients.local.shared_prefix import can_share_prefixes

        auto_class = AutoModelForImageTextToText if is_processor(self._processor) else AutoModelForCausalLM
        model = load_weights(auto_class, self._checkpoint)
        listed = model.generation_config.eos_token_id
        ends = sorted({*(listed if isinstance(listed, list) else [listed]), self._tokenizer.eos_token_id} - {None})
        # The checkpoint's own top-k and repetition penalty would change results unasked, and trainers save
        # use_cache=False, which makes decoding quadratic.
        model.generation_config = GenerationConfig(
            eos_token_id=ends or None, pad_token_id=ends[0] if ends else 0, do_sample=False, use_cache=True
        )
        model.config.use_cache = True
        if can_share_prefixes(model):
            pack_weights(model)
        return model

    def _context_length(self) -> int | None:
        return getattr(self._engine.config.get_text_config(), "max_position_embeddings", None)

    def _generate(self, jobs: list[Job]) -> list[Job]:
        import torch

        from rubric_rm.clients.local.decoding import decode
        from rubric_rm.clients.local.shared_prefix import SharedPrefixDecoder, can_share_prefixes

        if can_share_prefixes(self._engine):
            batch = oldest_that_fit(jobs, self._batch_size, CPU_BATCH_TOKENS)
            ends, owners = self._engine.generation_config.eos_token_id or [], {_generation(job): job for job in batch}
            for done in decode(SharedPrefixDecoder(self._engine), list(owners), ends):
                self._finish(owners[done], done.tokens, done.top_logprobs, stopped=done.tokens[-1] in ends)
            return jobs[len(batch) :]
        budget = CPU_BATCH_TOKENS if self._engine.device.type == "cpu" else GPU_BATCH_TOKENS
        # One image can hold more memory than thousands of tokens.
        batch = pick_batch(jobs, self._batch_size // _IMAGE_ROWS or 1 if jobs[0].images else self._batch_size, budget)
        if (context := self._context_length()) and max(len(j.tokens) for j in batch) + max(
            j.limit for j in batch
        ) > context:
            # Rows go on being fed after they end, and learned position tables have no entry past the context.
            batch = batch if hasattr(self._engine.config.get_text_config(), "rope_parameters") else batch[:1]
        try:
            self._decode(batch)
        except torch.OutOfMemoryError:
            if len(batch) > 1:
                self._batch_size = len(batch) // 2
                return jobs
            batch[0].settle(Completion(failure=Failure.CONTEXT_OVERFLOW, detail="the prompt does not fit in memory"))
        return [job for job in jobs if job not in batch]

    def _decode(self, batch: list[Job]) -> None:
        import torch

        from rubric_rm.clients.local.decoding import sample_next_token

        model, width = self._engine, max(len(job.tokens) for job in batch)
        ends, pad = model.generation_config.eos_token_id or [], model.generation_config.pad_token_id
        ids = [[pad] * (width - len(job.tokens)) + job.tokens for job in batch]
        mask = [[0] * (width - len(job.tokens)) + [1] * len(job.tokens) for job in batch]
        done, generations = [False] * len(batch), list(map(_generation, batch))
        tokens = torch.tensor(ids, device=model.device)
        pictured = [process(self._processor, job.prompt, job.images)[1] for job in batch if job.images]
        images = with_token_types(model, tokens, merge_image_inputs(pictured, model.device))

        def sample(_: Any, scores: Any) -> Any:
            """`generate` takes the likeliest token, so the one that is drawn is left as the only one."""
            for row, generation in enumerate(generations):
                if generation.params.temperature or generation.params.top_logprobs:
                    sample_next_token([generation], scores[row])
                    scores[row] = -torch.inf
                    scores[row, generation.tokens[-1]] = 0
            return scores

        def settle_finished(sequences: Any, scores: Any, **_: Any) -> Any:
            for row, (job, last) in enumerate(zip(batch, sequences[:, -1].tolist(), strict=True)):
                if not done[row] and (last in ends or sequences.shape[1] - width >= job.limit):
                    self._finish(
                        job, sequences[row, width:].tolist(), generations[row].top_logprobs, stopped=last in ends
                    )
                    done[row] = True
                done[row] |= job.future.cancelled()
            return torch.tensor(done, device=sequences.device)

        with torch.inference_mode():
            model.generate(
                input_ids=tokens,
                attention_mask=torch.tensor(mask, device=model.device),
                max_new_tokens=max(job.limit for job in batch),
                logits_processor=[sample],
                stopping_criteria=[settle_finished],
                **images,
            )


def _generation(job: Job) -> Any:
    import torch

    from rubric_rm.clients.local.decoding import DecodingParams, Generation

    sampling, noted = job.request.sampling, ALTERNATIVES * job.request.wants_chance
    params = DecodingParams(job.limit, sampling.temperature, sampling.top_p, top_logprobs=noted)
    return Generation(tuple(job.tokens), params, torch.Generator().manual_seed(job.request.seed), job.future.cancelled)
