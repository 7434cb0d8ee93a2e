"""The fast path on a CPU: what prompts have in common is read once, and weights are laid out once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers import AttentionInterface

_ATTENTION_NAME = "rubric_rm_shared_prefix"
# Their attention is plain causal softmax, with nothing added to the scores.
_PLAIN_ATTENTION = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3"})
_FIRST_ROOM = 16
_PASS_TOKENS = 256
_USUAL_ROWS = 32

Prompts = Sequence[tuple[int, ...]]


class _Span(NamedTuple):
    """A prompt of `end` tokens, whose first `known` are those of the prompt `previous`."""

    prompt: int
    previous: int
    known: int
    end: int


def has_plain_attention(config: Any) -> bool:
    return config.model_type in _PLAIN_ATTENTION and not getattr(config, "sliding_window", None)


def can_share_prefixes(model: Any) -> bool:
    return has_plain_attention(model.config) and model.device.type == "cpu"


class SharedPrefixDecoder:
    """Keeps one copy of each prompt's keys and values, which all its samples attend to in one matrix product.

    Where prompts begin alike, as under one system prompt or in one group, that part is read only once.
    Decoding on a CPU is bound by memory traffic, and transformers' own cache is copied whole at every token.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        # By layer: [prompt, head, position, dimension] for prompts, and [row, ...] for what has been generated.
        self._prefix: dict[int, list[torch.Tensor]] = {}
        self._suffix: dict[int, list[torch.Tensor]] = {}

    def prefill(self, prompts: Prompts, owners: Sequence[int], max_tokens: int) -> torch.Tensor:
        self._lengths = torch.tensor([len(prompt) for prompt in prompts])
        self._padding = torch.arange(int(self._lengths.max())) >= self._lengths[:, None]
        self._assign(list(owners))
        self._max_tokens, self._generated = max_tokens, 0
        logits: dict[int, torch.Tensor] = {}
        for self._spans in _passes(prompts):
            tokens = [token for span in self._spans for token in prompts[span.prompt][span.known :]]
            positions = torch.cat([torch.arange(span.known, span.end) for span in self._spans])
            lasts = torch.tensor([span.end - span.known for span in self._spans]).cumsum(0) - 1
            firsts = self._forward(torch.tensor([tokens]), positions[None], lasts)[0]
            logits.update(zip((span.prompt for span in self._spans), firsts, strict=True))
        return torch.stack([logits[owner] for owner in owners])

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = self._lengths[self._owners] + self._generated
        self._generated += 1
        return self._forward(tokens[:, None], positions[:, None], 1)[:, 0]

    def keep(self, rows: torch.Tensor) -> None:
        self._assign(self._owners[rows].tolist())
        for tensors in self._suffix.values():
            for place, tensor in enumerate(tensors):
                if len(rows) > len(tensor):
                    tensors[place] = tensor[rows]
                else:
                    tensor[: len(rows), :, : self._generated] = tensor[rows, :, : self._generated]

    def _assign(self, owners: list[int]) -> None:
        self._owners = torch.tensor(owners)
        self._slots = torch.tensor([owners[:row].count(owner) for row, owner in enumerate(owners)])

    def attend(self, layer: int, query: torch.Tensor, new: list[torch.Tensor], scale: float) -> torch.Tensor:
        """Attention for one layer, given the keys and values of the tokens being read."""
        if self._generated:
            return self._attend_while_decoding(layer, query * scale, new)
        _, heads, _, size = new[0].shape
        if layer not in self._prefix:
            kept = len(self._lengths) if self._max_tokens > 1 else 1
            self._prefix[layer] = [torch.zeros(kept, heads, self._padding.shape[1], size) for _ in new]
            self._suffix[layer] = [torch.empty(len(self._owners), heads, 0, size) for _ in new]
        lengths = [span.end - span.known for span in self._spans]
        pieces = zip(self._spans, *(tensor.split(lengths, 2) for tensor in (query, *new)), strict=True)
        return torch.cat([self._attend_in_span(layer, span, asked, own, scale) for span, asked, *own in pieces], 2)

    def _attend_in_span(
        self, layer: int, span: _Span, query: torch.Tensor, new: list[torch.Tensor], scale: float
    ) -> torch.Tensor:
        prompt, previous, known, end = span
        if self._max_tokens == 1:  # nothing is decoded, so each prompt can write over the one before
            prompt = previous = 0
        for stored, tensor in zip(self._prefix[layer], new, strict=True):
            if prompt != previous:
                stored[prompt, :, :known] = stored[previous, :, :known]
            stored[prompt, :, known:end] = tensor[0]
        keys, values = (stored[None, prompt, :, :end] for stored in self._prefix[layer])
        seen = torch.ones(end - known, end, dtype=torch.bool).tril(known) if known else None
        return functional.scaled_dot_product_attention(
            query, keys, values, seen, is_causal=not known, scale=scale, enable_gqa=True
        )

    def _attend_while_decoding(self, layer: int, query: torch.Tensor, new: list[torch.Tensor]) -> torch.Tensor:
        rows, heads, _, size = new[0].shape
        if (room := self._suffix[layer][0].shape[2]) < self._generated:
            # Room for the whole token limit would be gigabytes, where most outputs are far shorter.
            more = min(max(room, _FIRST_ROOM), self._max_tokens - room)
            self._suffix[layer] = [functional.pad(stored[:rows], (0, 0, 0, more)) for stored in self._suffix[layer]]
        for stored, tensor in zip(self._suffix[layer], new, strict=True):
            stored[:rows, :, self._generated - 1] = tensor[:, :, 0]
        keys, values = (stored[:rows, :, : self._generated] for stored in self._suffix[layer])
        prefix_keys, prefix_values = self._prefix[layer]
        query = query.reshape(rows, heads, -1, size)
        on_prefix = self._times_prefix(query, prefix_keys.transpose(2, 3))
        on_prefix.masked_fill_(self._padding[self._owners, None, None], -torch.inf)
        weights = torch.cat((on_prefix, query @ keys.transpose(2, 3)), -1).softmax(-1)
        width = on_prefix.shape[-1]
        mixed = self._times_prefix(weights[..., :width], prefix_values) + weights[..., width:] @ values
        return mixed.reshape(rows, -1, 1, size)

    def _times_prefix(self, by_row: torch.Tensor, by_prompt: torch.Tensor) -> torch.Tensor:
        """Multiply each row's matrices by its prompt's, without making a copy of the latter for each row."""
        _, heads, group, size = by_row.shape
        stacked = by_row.new_zeros(len(by_prompt), heads, int(self._slots.max()) + 1, group, size)
        stacked[self._owners, :, self._slots] = by_row
        product = (stacked.flatten(2, 3) @ by_prompt).unflatten(2, (-1, group))
        return product[self._owners, :, self._slots]

    def _forward(self, tokens: torch.Tensor, positions: torch.Tensor, kept: torch.Tensor | int) -> torch.Tensor:
        config = self._model.config
        usual, config._attn_implementation = config._attn_implementation, _ATTENTION_NAME
        try:
            output = self._model(
                tokens, position_ids=positions, use_cache=False, logits_to_keep=kept, shared_prefix=self
            )
        finally:
            config._attn_implementation = usual
        return output.logits


def _passes(prompts: Prompts) -> Iterator[list[_Span]]:
    """What is new in each prompt, several to a pass: a few tokens alone would not pay for fetching the weights."""
    # Sorted, no earlier prompt begins with more of the same tokens than the one just before.
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    spans = [_Span(order[0], order[0], 0, len(prompts[order[0]]))]
    for previous, prompt in pairwise(order):
        if sum(span.end - span.known for span in spans) >= _PASS_TOKENS:
            yield spans
            spans = []
        known = common_length(prompts[previous], prompts[prompt][:-1])
        spans.append(_Span(prompt, previous, known, len(prompts[prompt])))
    yield spans


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens both begin with."""
    shorter = min(len(one), len(other))
    return next((position for position in range(shorter) if one[position] != other[position]), shorter)


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    mixed = options["shared_prefix"].attend(module.layer_idx, query, [key, value], options["scaling"])
    return mixed.transpose(1, 2), None


AttentionInterface.register(_ATTENTION_NAME, _attention)


class _PackedLinear(torch.nn.Module):  # type: ignore[misc]
    """A linear layer laid out once for oneDNN. torch's default lays the weights out again for every token."""

    def __init__(self, linear: Any, keep_plain: bool) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _USUAL_ROWS)
        self.weight, self.bias = linear.weight if keep_plain else None, linear.bias

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.detach()
        return torch.ops.mkldnn._linear_pointwise(rows, self._packed, bias, "none", [], "")


def pack_weights(model: Any, *, keep_plain: bool = False) -> None:
    """For a model on a CPU that is only run from now on: it can no longer be trained or saved.

    With `keep_plain` its parameters stay, at twice the memory, and a change to them counts once it is packed again.
    """
    # These are the operators of torch's own compiler, and not every build has them.
    has_operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    if not has_operators or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return
    if getattr(model, "peft_config", None):  # an adapter reads its layer's `weight`
        return
    for name in [name for name, module in model.named_modules() if type(module) in (torch.nn.Linear, _PackedLinear)]:
        model.set_submodule(name, _PackedLinear(model.get_submodule(name), keep_plain))
