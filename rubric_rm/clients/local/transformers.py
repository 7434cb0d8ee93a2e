"""A language model or a scalar reward model in this process, through transformers, on a CPU or GPUs."""

from __future__ import annotations

from abc import abstractmethod
from importlib.util import find_spec
from itertools import accumulate, count, pairwise, takewhile
from typing import Any

from rubric_rm.clients.base import Completion, rewarded
from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.clients.local.queue import Job, LocalClient
from rubric_rm.clients.replies import ALTERNATIVES
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import encodable
from rubric_rm.core.pair import Failure
from rubric_rm.vision import adds_bos, is_processor, merge_image_inputs, process

# Prompt tokens in one batch, padding included. A CPU gains nothing from more, and it delays the first results.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 8192, 65536
# An image takes the memory of this many rows of a batch, and this many calls for one token take that of one row.
_IMAGE_ROWS = _BRIEF_ROWS = 8
_REWARD_HEADS = ("score.", "classifier.")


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


def _beginning_alike(jobs: list[Job]) -> list[Job]:
    """The oldest jobs that want one token and share most of their prompt, as a response's criteria do."""
    half = jobs[0].tokens[: len(jobs[0].tokens) // 2]
    return list(takewhile(lambda job: job.limit == 1 and not job.images and job.tokens[: len(half)] == half, jobs))


class _BatchingClient(LocalClient):
    def __init__(self, checkpoint: Checkpoint, *, concurrency: int, batch_size: int) -> None:
        super().__init__(checkpoint, concurrency)
        self._batch_size = batch_size

    @abstractmethod
    def _run(self, batch: list[Job]) -> None:
        """Settle all of `batch`."""

    def _pick(self, jobs: list[Job], token_budget: int) -> list[Job]:
        return pick_batch(jobs, self._batch_size, token_budget)

    def _context_length(self) -> int | None:
        return getattr(self._engine.config.get_text_config(), "max_position_embeddings", None)

    def _generate(self, jobs: list[Job]) -> list[Job]:
        import torch

        batch = self._pick(jobs, _CPU_BATCH_TOKENS if self._engine.device.type == "cpu" else _GPU_BATCH_TOKENS)
        try:
            self._run(batch)
        except torch.OutOfMemoryError:
            if len(batch) > 1:
                self._batch_size = len(batch) // 2
                return jobs
            batch[0].settle(Completion(failure=Failure.CONTEXT_OVERFLOW, detail="the prompt does not fit in memory"))
        return [job for job in jobs if job not in batch]


class TransformersClient(_BatchingClient):
    def _load(self) -> Any:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        from rubric_rm.clients.local.shared_prefix import can_share_prefixes, pack_weights

        auto_class = AutoModelForImageTextToText if is_processor(self._processor) else AutoModelForCausalLM
        model = _load_weights(auto_class, self._checkpoint)
        listed = model.generation_config.eos_token_id
        self._ends = {*(listed if isinstance(listed, list) else [listed]), self._tokenizer.eos_token_id} - {None}
        if can_share_prefixes(model):
            pack_weights(model)
        return model

    def _pick(self, jobs: list[Job], token_budget: int) -> list[Job]:
        from rubric_rm.clients.local.shared_prefix import can_share_prefixes, common_length

        if can_share_prefixes(self._engine):
            if not (brief := list(takewhile(lambda job: job.limit == 1, jobs[: _BRIEF_ROWS * self._batch_size]))):
                return oldest_that_fit(jobs, self._batch_size, token_budget)
            # These keep no cache, so only the tokens that are new count. One response's criteria stay together.
            new = accumulate(len(b.tokens) - common_length(a.tokens, b.tokens) for a, b in pairwise(brief))
            last = sum(1 for _ in takewhile(lambda total: total < token_budget // 4, new))
            return brief[:last] + _beginning_alike(brief[last:])
        if len(alike := _beginning_alike(jobs)) > 1:
            return oldest_that_fit(alike, self._batch_size, token_budget)
        batch = pick_batch(jobs, max(self._batch_size // (_IMAGE_ROWS if jobs[0].images else 1), 1), token_budget)
        # The decoder tells prompts apart by their tokens, which are the same for two images of one size.
        images_of = {tuple(job.tokens): job.request.images for job in reversed(batch)}
        return [job for job in batch if images_of[tuple(job.tokens)] == job.request.images]

    def _run(self, batch: list[Job]) -> None:
        import torch

        from rubric_rm.clients.local.decoding import DecodingParams, Generation, decode, decoder_for

        owners = {}
        for job in batch:
            sampling, noted = job.request.sampling, len(job.allowed) or ALTERNATIVES * job.request.wants_chance
            params = DecodingParams(
                job.limit, sampling.temperature, sampling.top_p, top_logprobs=noted, allowed=job.allowed
            )
            random = torch.Generator().manual_seed(job.request.seed if sampling.temperature else 0)
            owners[Generation(tuple(job.tokens), params, random, job.future.cancelled)] = job
        distinct = {generation.prompt: job for generation, job in owners.items()}.values()
        pictured = [process(self._processor, job.prompt, job.images)[1] for job in distinct if job.images]
        decoder = decoder_for(self._engine, merge_image_inputs(pictured, self._engine.device))
        for done in decode(decoder, list(owners), self._ends):
            self._finish(owners[done], done.tokens, done.top_logprobs, stopped=done.tokens[-1] in self._ends)


class ClassifierClient(_BatchingClient):
    """A reward model without a chat template is given two texts, the prompt and the response, as a cross-encoder is."""

    def _load(self) -> Any:
        from transformers import AutoModelForSequenceClassification

        base = self._checkpoint.config.get("base_model_name_or_path")
        weights = Checkpoint.find(base) if base else self._checkpoint
        model = _load_weights(AutoModelForSequenceClassification, weights, with_head=not base, num_labels=1)
        if base:
            from peft import PeftModel  # transformers' own loading of an adapter leaves its head random

            model = PeftModel.from_pretrained(model, self._checkpoint.source, revision=self._checkpoint.revision).eval()
        config = model.config.get_text_config()
        config.use_cache = False
        # OpenRLHF trains its head on the last token, even where that is also the padding token.
        self._pad = None if self._checkpoint.is_from_openrlhf else config.pad_token_id
        return model

    def _prepare(self, job: Job) -> bool:
        tokenizer, context, job.limit = self._tokenizer, self._context_length(), 1
        if tokenizer.chat_template:
            job.tokens = self._encode_chat(self._render(job.request.messages, 0, open_turn=False))
        else:
            turns = job.request.messages
            asked = max((place + 1 for place, turn in enumerate(turns) if turn["role"] == "user"), default=0)
            texts = ["\n\n".join(turn["content"] for turn in part) for part in (turns[:asked], turns[asked:])]
            encoded = tokenizer(*([encodable(text)] for text in texts), verbose=False)
            job.tokens, job.segments = encoded["input_ids"][0], encoded.get("token_type_ids", [[]])[0]
            context = min(context or tokenizer.model_max_length, tokenizer.model_max_length)
        if context and len(job.tokens) > context:
            self._overflow(job, context)
            return False
        return True

    def _encode_chat(self, text: str) -> list[int]:
        tokenizer = self._tokenizer
        if self._checkpoint.is_from_openrlhf:  # as its RewardDataset ends a text
            text = text.rstrip("\n")
            return self._encode(text if text.endswith(tokenizer.eos_token) else f"{text} {tokenizer.eos_token}")
        tokens = self._encode(text)
        lacks_bos = tokens[0] != tokenizer.bos_token_id and adds_bos(tokenizer)
        return [tokenizer.bos_token_id, *tokens] if lacks_bos else tokens

    def _run(self, batch: list[Job]) -> None:
        import torch

        model, width, last = self._engine, max(len(job.tokens) for job in batch), {job.tokens[-1] for job in batch}
        # The model reads its reward at the last token that is not padding. Where it names none, any token will do that
        # ends no row.
        pad = next(token for token in count() if token not in last) if self._pad is None else self._pad
        model.config.get_text_config().pad_token_id = pad

        def padded(rows: list[list[int]], filler: int) -> Any:
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=model.device)

        inputs = {"attention_mask": padded([[1] * len(job.tokens) for job in batch], 0)}
        if batch[0].segments:
            inputs["token_type_ids"] = padded([job.segments for job in batch], 0)
        with torch.inference_mode():
            logits = model(input_ids=padded([job.tokens for job in batch], pad), **inputs).logits
        for job, reward in zip(batch, logits[:, 0].float().tolist(), strict=True):
            job.settle(rewarded(reward, len(job.tokens)))


def _load_weights(auto_class: Any, checkpoint: Checkpoint, *, with_head: bool = True, **options: Any) -> Any:
    """transformers would fill a gap in the weights with random numbers. An adapter brings the reward head."""
    import torch
    from transformers.utils import logging

    on_gpu = torch.cuda.is_available()
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()  # they would tear the caller's own
    logging.set_verbosity_error()  # its table of odd weights would stand above the error below
    try:
        model, report = auto_class.from_pretrained(
            checkpoint.source,
            revision=checkpoint.revision,
            trust_remote_code=False,
            # Most CPUs have no fast bfloat16.
            dtype="auto" if on_gpu else torch.float32,
            device_map="auto" if on_gpu and find_spec("accelerate") else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    # Other weights that are left over, such as a value head or a draft model's layers, do no harm.
    misfits = {
        "lacks": [name for name in report["missing_keys"] if with_head or not name.startswith(_REWARD_HEADS)],
        "has another shape for": [name for name, *_ in report["mismatched_keys"]],
        "has the unused head": [name for name in report["unexpected_keys"] if name.startswith(_REWARD_HEADS)],
    }
    for problem, names in misfits.items():
        if names:
            raise RubricRMError(
                f"The weights of {checkpoint.source} do not fit {type(model).__name__}: the checkpoint {problem} "
                f"{min(names)}{f' and {len(names) - 1} more' * (len(names) > 1)}, so its verdicts would be random. "
                "Check that its files are whole, and that `architectures` in config.json is the class that saved it."
            )
    if on_gpu and model.device.type == "cpu" and not find_spec("accelerate"):
        model.cuda()
    return model.eval()
