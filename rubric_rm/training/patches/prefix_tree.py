"""Log-probabilities for a batch from one pass over its prefix tree, where rows that begin alike share those tokens.

A causal model gives a token the same state in every row that reaches it by the same tokens. So a system prompt, a
prompt with many samples, and samples that are equal in part or whole are each read once, and their gradients add up.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import distributed
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rubric_rm.training.patches import LOGITS_AT_ONCE

# The mean difference in log-probability that rounding explains. Attending to the wrong tokens gives about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.1}
# OpenRLHF's own pass: sequences, action mask and attention mask to log-probabilities.
PlainPass = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class TokenScores(NamedTuple):
    """Each is laid out like `wanted`, and is zero elsewhere."""

    log_probs: torch.Tensor
    entropy: torch.Tensor | None


class PrefixTree:
    """The distinct prefixes of `sequences`, as one row of nodes. Each sequence adds a branch: its tokens that are new.

    `wanted[row, place]` asks for the log-probability of `sequences[row, place + 1]`. Padding must be on the right.
    """

    def __init__(self, sequences: torch.Tensor, wanted: torch.Tensor) -> None:
        device = sequences.device
        # Nothing after a row's last wanted place can affect what is wanted.
        ends = (wanted * torch.arange(1, wanted.shape[1] + 1, device=device)).amax(1).tolist()
        # DeepSpeed's ranks wait for each other, so even a batch with nothing wanted makes a pass.
        ends[0] = ends[0] if any(ends) else 1
        rows = [row[:end] for row, end in zip(sequences.tolist(), ends, strict=True)]
        nodes = torch.zeros(wanted.shape, dtype=torch.long)
        tokens: list[int] = []
        positions: list[int] = []
        paths, self._branch_lengths = [], []
        # Sorted, no earlier row begins with more of the same tokens than the one just before.
        order = sorted(range(len(rows)), key=rows.__getitem__)
        for previous, row in zip([None, *order], order, strict=False):
            known, end = 0 if previous is None else _common_length(rows[previous], rows[row]), ends[row]
            nodes[row, :known] = nodes[previous or 0, :known]
            if known < end:
                nodes[row, known:end] = torch.arange(len(tokens), len(tokens) + end - known)
                tokens += rows[row][known:]
                positions += range(known, end)
                paths.append(nodes[row, :end])
                self._branch_lengths.append(end - known)
        self.tokens, self.positions = torch.tensor([tokens], device=device), torch.tensor([positions], device=device)
        self.nodes = nodes.to(device)
        self._paths, self._path_lengths = torch.cat(paths).to(device), [len(path) for path in paths]
        bounds = [[0, *accumulate(lengths)] for lengths in (self._branch_lengths, self._path_lengths)]
        self._bounds = [torch.tensor(each, dtype=torch.int32, device=device) for each in bounds]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
        """Each branch attends to its path from the root. One mask for the whole tree would be quadratic in its size."""
        if query.is_cpu and torch.is_autocast_enabled("cpu"):  # whose attention in bf16 has a slow backward pass
            with torch.autocast("cpu", enabled=False):
                return self.attend(query.float(), key.float(), value.float(), scale)
        if query.is_cuda and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True)):
            return self._attend_at_once(query, key, value, scale)
        queries = query.split(self._branch_lengths, 2)
        keys, values = (tensor.index_select(2, self._paths).split(self._path_lengths, 2) for tensor in (key, value))
        mixed = [
            functional.scaled_dot_product_attention(
                q, k, v, causal_lower_right(q.shape[2], k.shape[2]), scale=scale, enable_gqa=True
            )
            for q, k, v in zip(queries, keys, values, strict=True)
        ]
        return torch.cat([branch.transpose(1, 2) for branch in mixed], 1)

    def _attend_at_once(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """With a kernel for each branch, many short samples would take a GPU longer than sharing nothing.

        This is the operator behind `varlen_attn`, which takes grouped keys only in the newest versions of torch.
        """
        keys, values = (tensor[0].transpose(0, 1).index_select(0, self._paths) for tensor in (key, value))
        longest = max(self._branch_lengths), max(self._path_lengths)
        mixed, *_ = torch.ops.aten._flash_attention_forward(
            query[0].transpose(0, 1), keys, values, *self._bounds, *longest, 0.0, True, False, scale=scale
        )
        return mixed[None]


def _common_length(one: list[int], other: list[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def score_tokens(
    model: Any, sequences: torch.Tensor, wanted: torch.Tensor, *, temperature: float = 1.0, entropy: bool = False
) -> TokenScores:
    """`model` is a transformers model that `attend_over_trees` has prepared, or DeepSpeed's engine around one."""
    tree = PrefixTree(sequences, wanted)
    # Each node with each token that follows it, once however many rows have the two.
    steps = torch.stack([tree.nodes[wanted], sequences[:, 1:][wanted]])
    steps, places = steps.unique(dim=1, return_inverse=True) if wanted.any() else (steps.new_zeros(2, 1), steps[0])
    asked, following = steps
    head = getattr(model, "module", model).get_output_embeddings()
    with mock.patch.object(head, "forward", _in_chunks(head, following, temperature, entropy)):
        scores = model(
            tree.tokens,
            position_ids=tree.positions,
            # Given any mask of four dimensions, transformers builds none of its own.
            attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=sequences.device),
            logits_to_keep=asked,
            use_cache=False,
            prefix_tree=tree,
        ).logits[0, places]
    blank = torch.zeros(wanted.shape, device=sequences.device)
    return TokenScores(
        blank.masked_scatter(wanted, scores[:, 0]), blank.masked_scatter(wanted, scores[:, 1]) if entropy else None
    )


def _in_chunks(head: Any, following: torch.Tensor, temperature: float, entropy: bool) -> Callable[..., torch.Tensor]:
    """A forward pass for the output layer that gives each state's log-probability of `following`, and its entropy.

    Only one chunk's logits exist at a time, and the backward pass computes them again. The chunks are made inside the
    layer's one call, because ZeRO-3 gathers its weight for each call, and the ranks would differ in their number.
    """
    project = head.forward
    # An adapter's own layers would be called for each chunk.
    size = len(following) if any(head.children()) else max(LOGITS_AT_ONCE // head.out_features, 1)

    def score(states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        logits = project(states).float()
        log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        chosen = log_probs.gather(1, tokens[:, None])
        return torch.cat([chosen, -(log_probs.exp() * log_probs).sum(1, keepdim=True)], 1) if entropy else chosen

    def forward(states: torch.Tensor) -> torch.Tensor:
        if len(following) <= size:
            return score(states[0], following)[None]
        chunks = zip(states[0].split(size), following.split(size), strict=True)
        return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])[None]

    return forward


@cache
def attend_over_trees(implementation: str) -> None:
    """Have one of transformers' attention functions hand over the calls that carry a tree, in this process.

    Switching the model's implementation for one call would not last until gradient checkpointing repeats the call.
    """
    usual: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS[implementation]

    def attention(module: Any, *tensors: Any, prefix_tree: PrefixTree | None = None, **options: Any) -> Any:
        if prefix_tree is None:
            return usual(module, *tensors, **options)
        query, key, value = tensors[:3]
        return prefix_tree.attend(query, key, value, options["scaling"]), None

    ALL_ATTENTION_FUNCTIONS[implementation] = attention


def autocast_if_fast(is_asked: bool) -> Any:
    """Other CPUs multiply bf16 matrices many times slower than float32 ones."""
    return torch.autocast("cpu", torch.bfloat16, enabled=is_asked and torch.cpu._is_avx512_bf16_supported())


class SharedPass:
    """The shared pass for one of OpenRLHF's `Actor` models, and the check that decides whether it may take it."""

    def __init__(self, actor: Any, *, is_split: bool = False, cpu_autocast: bool = False) -> None:
        self._actor, self._is_split = actor, is_split
        self._autocasts = cpu_autocast
        self.is_verified = False

    def __call__(self, sequences: torch.Tensor, wanted: torch.Tensor, *, entropy: bool = False) -> TokenScores:
        actor = self._actor
        with autocast_if_fast(self._autocasts and self.is_verified):
            return score_tokens(actor.model, sequences, wanted, temperature=actor.temperature, entropy=entropy)

    def decide(self, plain: PlainPass, *batch: torch.Tensor) -> str | None:
        """Read a batch both ways, and return the reason not to share if any rank has one.

        A rank that shares makes other passes than one that does not, and under ZeRO-3 they would wait for each other.
        """
        unsupported = "ring attention splits each sequence" if self._is_split else _unsupported(self._actor)
        reason = _of_any_rank(unsupported) or _of_any_rank(self._disagreement(plain, *batch))
        self.is_verified = reason is None
        return reason

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _disagreement(
        self, plain: PlainPass, sequences: torch.Tensor, wanted: torch.Tensor, attention: torch.Tensor
    ) -> str | None:
        # A whole batch of plain logits is what may not fit in memory.
        rows = [0, -1]
        expected = plain(sequences[rows], wanted[rows], attention[rows])
        try:
            attend_over_trees(_transformer(self._actor).config._attn_implementation)
            found = self(sequences, wanted).log_probs[rows]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's code can refuse the tree in any way
            return f"the shared pass failed with {error!r:.200}"
        gap = float((found - expected).abs().sum() / wanted[rows].sum().clamp(min=1))
        if gap <= _TOLERANCE[_transformer(self._actor).dtype]:
            return None
        return f"the shared pass differed from the plain one by {gap:.2g} in log-probability"


def _of_any_rank(reason: str | None) -> str | None:
    reasons = [reason] * (distributed.get_world_size() if distributed.is_initialized() else 1)
    if len(reasons) > 1:
        distributed.all_gather_object(reasons, reason)
    return next(filter(None, reasons), None)


def _has_dropout(actor: Any) -> bool:
    model = _transformer(actor)
    rates = [value for key, value in model.config.get_text_config().to_dict().items() if "drop" in key]
    rates += [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _unsupported(actor: Any) -> str | None:
    from rubric_rm.clients.local.shared_prefix import has_plain_attention

    config = _transformer(actor).config
    if getattr(actor, "is_vlm", False):
        return "the model takes images"
    if not has_plain_attention(config):
        return f"this {config.model_type} model is not known to have full attention in every layer"
    if config._attn_implementation == "eager":
        return "eager attention cannot be replaced"
    if _has_dropout(actor):
        return "dropout would have to differ between samples"
    if getattr(actor.model, "autotp_size", lambda: 0)() > 1:
        return "the model is split by tensor parallelism"
    return None


def _transformer(actor: Any) -> Any:
    """The model inside DeepSpeed's engine."""
    return getattr(actor.model, "module", actor.model)
