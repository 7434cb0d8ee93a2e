"""The one decoding loop, for local judges and for CPU rollouts.

Samples share a row until they differ, and leave when they end.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from rubric_rm.clients.local.shared_prefix import Prompts, SharedPrefixDecoder, can_share_prefixes, common_length
from rubric_rm.vision import with_token_types


@dataclass(frozen=True)
class DecodingParams:
    """As in vLLM's `SamplingParams`. `top_logprobs` is how many of the likeliest tokens are noted at each position.

    If any tokens are `allowed`, no other can be drawn.
    """

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_tokens: int = 0
    top_logprobs: int = 0
    allowed: tuple[int, ...] = ()


@dataclass(eq=False)
class Generation:
    """One completion as it is written. Like vLLM's, it includes the end token that stopped it.

    With a generator of its own, it does not depend on which others share its batch.
    """

    prompt: tuple[int, ...]
    params: DecodingParams
    random: torch.Generator
    is_cancelled: Callable[[], bool] = lambda: False
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def decode(decoder: Decoder, generations: Sequence[Generation], end_tokens: Collection[int]) -> Iterator[Generation]:
    """Write the generations, and yield each as it ends."""
    prompts = {prompt: index for index, prompt in enumerate(dict.fromkeys(each.prompt for each in generations))}
    alike: dict[object, list[Generation]] = {}
    for generation in generations:
        alike.setdefault((generation.prompt, generation.params), []).append(generation)
    # Each row of the decoder serves all the generations that have drawn the same tokens so far.
    rows, longest = list(alike.values()), max(each.params.max_tokens for each in generations)
    logits = decoder.prefill(list(prompts), [prompts[row[0].prompt] for row in rows], longest)
    for written in range(1, longest + 1):
        branches: dict[tuple[int, int], list[Generation]] = {}
        for row, members in enumerate(rows):
            if written <= members[0].params.min_tokens:
                logits[row, list(end_tokens)] = -torch.inf
            _sample_next_token(members, logits[row])
            for each in members:
                if each.tokens[-1] in end_tokens or written >= each.params.max_tokens or each.is_cancelled():
                    yield each
                else:
                    branches.setdefault((row, each.tokens[-1]), []).append(each)
        if not branches:
            return
        if (parents := [row for row, _ in branches]) != list(range(len(rows))):
            decoder.keep(torch.tensor(parents))
        rows = list(branches.values())
        logits = decoder.step(torch.tensor([token for _, token in branches]))


def _sample_next_token(generations: Sequence[Generation], logits: torch.Tensor) -> None:
    """Add an independent token to each, with its log-probability under the distribution that it was drawn from."""
    params = generations[0].params
    if allowed := list(params.allowed):
        logits, own = torch.full_like(logits, -torch.inf), logits[allowed]
        logits[allowed] = own
    tokens = logits.argmax().repeat(len(generations))
    if params.top_logprobs:
        values, likeliest = logits.log_softmax(-1).topk(params.top_logprobs)
        for generation in generations:
            generation.top_logprobs.append(dict(zip(likeliest.tolist(), values.tolist(), strict=True)))
    if params.temperature:
        logits = (logits.double() - logits.max()) / params.temperature
        if 0 < params.top_k < len(logits):
            logits[logits < logits.topk(params.top_k).values[-1]] = -torch.inf
        if params.top_p < 1:
            ordered, order = logits.softmax(-1).sort(descending=True)
            logits[order[ordered.cumsum(-1) - ordered >= params.top_p]] = -torch.inf
        # One uniform draw against the running total; torch.multinomial would draw one number for each token.
        totals = logits.softmax(-1).cumsum(-1)
        draws = torch.stack([torch.rand((), generator=each.random, dtype=torch.float64) for each in generations])
        tokens = torch.searchsorted(totals, draws.to(totals.device) * totals[-1], right=True)
        tokens.clamp_(max=len(logits) - 1)  # NaN logits would index past the end, which is fatal on a GPU
    logprobs = logits.log_softmax(-1)[tokens]
    for generation, token, logprob in zip(generations, tokens.tolist(), logprobs.tolist(), strict=True):
        generation.tokens.append(token)
        generation.logprobs.append(logprob)


def decoder_for(model: Any, image_inputs: Mapping[str, Any] | None = None) -> Decoder:
    return SharedPrefixDecoder(model) if can_share_prefixes(model) else CopiedPrefixDecoder(model, image_inputs)


def reads_shared_start_once(model: Any) -> bool:
    """Recurrent and convolutional layers can go on from a cache by one token only."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return kinds <= {"full_attention", "sliding_attention"} and not getattr(model, "_is_stateful", False)


class CopiedPrefixDecoder:
    """Works for any causal model on any device: each row gets its own copy of its prompt's cache.

    `image_inputs` are the processor's, for the prompts in their order.
    """

    def __init__(self, model: Any, image_inputs: Mapping[str, Any] | None = None) -> None:
        self._model, self._image_inputs = model, image_inputs or {}
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        # Past this length, Phi's LongRoPE places every token anew, so keys from the other side of it are of no use.
        is_switched = rope.get("rope_type") == "longrope" and not image_inputs  # only tokens can be read again
        self._short_context, self._is_long = is_switched and rope["original_max_position_embeddings"], False

    def prefill(self, prompts: Prompts, owners: Sequence[int], max_tokens: int) -> torch.Tensor:
        """Read each prompt once. Row `i` continues `prompts[owners[i]]`. Returns each row's first logits."""
        self._cache: Any = None
        self._offsets = self._tensor([[0]] * len(prompts))
        if max_tokens == 1 and len(prompts) > 1 and not self._image_inputs and reads_shared_start_once(self._model):
            shared = min(common_length(prompts[0][:-1], prompt[:-1]) for prompt in prompts)
            if 2 * shared > max(map(len, prompts)):
                return self._read_endings(prompts, shared)[list(owners)]
        width = max(map(len, prompts))
        self._tokens = self._tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
        self._mask = self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        inputs = with_token_types(self._model, self._tokens, self._image_inputs)
        if "image_grid_thw" in inputs:
            # M-RoPE gives an image fewer positions than tokens. The model works them out, and notes each row's offset.
            logits = self._forward(width, position_ids=None, **inputs)
            self._offsets = self._model.base_model.rope_deltas.to(self._model.device)
        else:
            logits = self._forward(width, **inputs)
        if max_tokens > 1:
            self.keep(torch.tensor(owners))
        return logits[list(owners), -1]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """Add one token to each row, and return the next logits."""
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        self._tokens = torch.cat((self._tokens, tokens[:, None].to(self._model.device)), 1)
        return self._forward(1)[:, -1]

    def keep(self, rows: torch.Tensor) -> None:
        """Go on with these rows alone. One that is named twice becomes two."""
        rows = rows.to(self._model.device)
        self._tokens, self._mask, self._offsets = self._tokens[rows], self._mask[rows], self._offsets[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def _read_endings(self, prompts: Prompts, shared: int) -> torch.Tensor:
        """The next logits of prompts whose first `shared` tokens are read once. No token sees the padding."""
        self._tokens, self._offsets = self._tensor([prompts[0][:shared]]), self._offsets[:1]
        self._mask = torch.ones_like(self._tokens)
        self._forward(shared)
        self.keep(torch.zeros(len(prompts), dtype=torch.long))
        width = max(map(len, prompts))
        self._tokens = self._tensor([prompt + (0,) * (width - len(prompt)) for prompt in prompts])
        self._mask = torch.ones_like(self._tokens)
        lasts, places = self._tensor([len(prompt) - 1 - width for prompt in prompts]).unique(return_inverse=True)
        # A tensor could not index the last layer's output where that lies on another GPU.
        return self._forward(width - shared, logits_to_keep=lasts.tolist())[range(len(prompts)), places]

    def _forward(self, new: int, **inputs: Any) -> torch.Tensor:
        """Read each row's last `new` tokens. Without a cache, as in a state-space model, the rows are read whole."""
        if self._short_context and self._is_long != (is_long := bool(self._mask.sum(-1).max() > self._short_context)):
            self._cache, self._is_long = None, is_long
        tokens = self._tokens if self._cache is None else self._tokens[:, -new:]
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :] + self._offsets
        inputs = {"position_ids": positions, "logits_to_keep": 1} | inputs
        output = self._model(
            input_ids=tokens, attention_mask=self._mask, past_key_values=self._cache, use_cache=True, **inputs
        )
        self._cache, logits = output.get("past_key_values"), output.logits.float()
        if (image_token := getattr(self._model.config, "image_token_id", None)) is not None:
            # In a response, the trainer would take this token for a part of an image, and fail.
            logits = logits.masked_fill(torch.arange(logits.shape[-1], device=logits.device) == image_token, -torch.inf)
        return logits

    def _tensor(self, rows: Any) -> torch.Tensor:
        return torch.tensor(rows, device=self._model.device)


Decoder = SharedPrefixDecoder | CopiedPrefixDecoder
