"""The shared pass for one of OpenRLHF's `Actor` models, and the check that decides whether the model may take it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rubric_rm.clients.local.shared_prefix import has_plain_attention
from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import SHARING_FLAG
from rubric_rm.training.patches.sharing import NOTICE
from rubric_rm.training.patches.sharing.prefix_tree import TokenScores, attend_over_trees, score_tokens

# The mean difference in log-probability that rounding explains. Attending to the wrong tokens gives about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.1}

# OpenRLHF's own pass: sequences, action mask and attention mask to log-probabilities.
PlainPass = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class SharedPass:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self.is_verified: bool | None = None

    def __call__(self, sequences: torch.Tensor, wanted: torch.Tensor, *, entropy: bool = False) -> TokenScores:
        return score_tokens(self._actor.model, sequences, wanted, temperature=self._actor.temperature, entropy=entropy)

    def takes(self, plain: PlainPass, sequences: torch.Tensor, wanted: torch.Tensor, attention: torch.Tensor) -> bool:
        """Decided on the first batch, which is also read plainly: the two results must agree."""
        if self.is_verified is None:
            reason = _unsupported(self._actor) or self._disagreement(plain, sequences, wanted, attention)
            self.is_verified = reason is None
            if reason:
                print(f"{NOTICE}{reason}. OpenRLHF's own passes run instead.", flush=True)
        if self.is_verified and (attention[:, :-1] < attention[:, 1:]).any():
            raise RubricRMError(f"A batch is padded on the left, unlike the first. Add --{SHARING_FLAG} false.")
        return self.is_verified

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


def _has_dropout(actor: Any) -> bool:
    model = _transformer(actor)
    rates = [value for key, value in model.config.get_text_config().to_dict().items() if "drop" in key]
    rates += [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _unsupported(actor: Any) -> str | None:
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
