"""A scalar reward model in this process, through transformers."""

from __future__ import annotations

from functools import cached_property
from itertools import count
from typing import Any

from rubric_rm.clients.base import Completion
from rubric_rm.clients.classify import adds_bos
from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.clients.local.queue import Job, LocalClient
from rubric_rm.clients.local.transformers import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS, pick_batch
from rubric_rm.clients.local.weights import load_weights
from rubric_rm.core.judgment import Failure
from rubric_rm.judging.scalar import rewarded


class ClassifierClient(LocalClient):
    def __init__(self, checkpoint: Checkpoint, *, concurrency: int, batch_size: int) -> None:
        super().__init__(checkpoint, concurrency)
        self._batch_size = batch_size

    def _load(self) -> Any:
        from transformers import AutoModelForSequenceClassification

        base = self._checkpoint.config.get("base_model_name_or_path")
        weights = Checkpoint.find(base) if base else self._checkpoint
        model = load_weights(AutoModelForSequenceClassification, weights, with_head=not base, num_labels=1)
        if base:
            from peft import PeftModel  # transformers' own loading of an adapter leaves its head random

            model = PeftModel.from_pretrained(model, self._checkpoint.source, revision=self._checkpoint.revision).eval()
        config = model.config.get_text_config()
        config.use_cache = False
        # OpenRLHF trains its head on the last token, even where that is also the padding token.
        self._pad = None if self._checkpoint.is_from_openrlhf else config.pad_token_id
        return model

    def _context_length(self) -> int | None:
        return getattr(self._engine.config.get_text_config(), "max_position_embeddings", None)

    def _prepare(self, job: Job) -> bool:
        tokenizer, text = self._tokenizer, self._render(job.request)
        if self._checkpoint.is_from_openrlhf:  # as its RewardDataset ends a text
            text = text.rstrip("\n")
            text += "" if text.endswith(tokenizer.eos_token) else f" {tokenizer.eos_token}"
        job.tokens, job.limit = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], 1
        if job.tokens[0] != tokenizer.bos_token_id and adds_bos(tokenizer) and not self._checkpoint.is_from_openrlhf:
            job.tokens.insert(0, tokenizer.bos_token_id)
        if (context := self._context_length()) and len(job.tokens) > context:
            self._overflow(job, context)
            return False
        return True

    def _generate(self, jobs: list[Job]) -> list[Job]:
        import torch

        budget = CPU_BATCH_TOKENS if self._engine.device.type == "cpu" else GPU_BATCH_TOKENS
        batch = pick_batch(jobs, self._batch_size, budget)
        try:
            for job, reward in zip(batch, self._rewards([job.tokens for job in batch]), strict=True):
                job.settle(rewarded(reward, len(job.tokens)))
        except torch.OutOfMemoryError:
            if len(batch) > 1:
                self._batch_size = len(batch) // 2
                return jobs
            batch[0].settle(Completion(failure=Failure.CONTEXT_OVERFLOW, detail="the prompt does not fit in memory"))
        return [job for job in jobs if job not in batch]

    def _rewards(self, rows: list[list[int]]) -> list[float]:
        import torch

        model, width, last = self._engine, max(map(len, rows)), {row[-1] for row in rows}
        # The model reads its reward at the last token that is not padding. Where it names none, any token will do that
        # ends no row.
        pad = next(token for token in count() if token not in last) if self._pad is None else self._pad
        model.config.get_text_config().pad_token_id = pad
        tokens = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=model.device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=model.device)
        with torch.inference_mode():
            return list(model(input_ids=tokens, attention_mask=mask).logits[:, 0].float().tolist())

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        """Only those that could forge a turn. The model was trained on plain markup, such as <think>, as it stands."""
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        return tuple(sorted(token for token in {*added, *self._tokenizer.all_special_tokens} if token.strip()))
