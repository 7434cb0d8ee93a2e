"""Linear layers laid out once for oneDNN. torch's default lays the weights out again for every token."""

from __future__ import annotations

from typing import Any

import torch

_USUAL_ROWS = 32


class _PackedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, linear: Any) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _USUAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, "none", [], "")


def pack_weights(model: Any) -> None:
    """For a model on a CPU that is only run from now on: it can no longer be trained or saved."""
    # These are the operators of torch's own compiler, and not every build has them.
    has_operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    if not has_operators or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return
    if getattr(model, "peft_config", None):  # an adapter reads its layer's `weight`
        return
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        model.set_submodule(name, _PackedLinear(model.get_submodule(name)))
