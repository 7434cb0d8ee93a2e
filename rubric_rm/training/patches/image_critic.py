"""A critic for vision-language models: an image-text-to-text backbone with a scalar head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, PreTrainedConfig
from transformers.utils import cached_file

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import check_version
from rubric_rm.vision import merge_image_inputs, with_token_types

HEAD_FILE = "value_head.safetensors"
_VERSION = 1


@dataclass(frozen=True)
class TokensWithImages:
    """Goes where OpenRLHF hands its critic a batch of tokens, which is all that it will hand it.

    `images` are each row's inputs from the processor, or None for a row without any.
    """

    tokens: torch.Tensor
    images: list[Any]

    def to(self, device: Any) -> TokensWithImages:
        return TokensWithImages(self.tokens.to(device), self.images)


class ImageCritic(torch.nn.Module):  # type: ignore[misc]
    """Has the call and the attributes of OpenRLHF's text critic."""

    is_vlm = True  # makes OpenRLHF save the whole processor beside it

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone, self.config = backbone, backbone.config
        size = self.config.get_text_config().hidden_size
        self.score = torch.nn.Linear(size, 1, bias=False, dtype=backbone.dtype)
        torch.nn.init.normal_(self.score.weight, std=1 / (size + 1))
        # OpenRLHF prints these. They are a reward model's statistics, and this critic never starts from one.
        self.mean, self.std = 0.0, 1.0

    @classmethod
    def load(cls, model: str | Path, *, freeze_vision: bool = False, **options: Any) -> ImageCritic:
        """From a vision-language model, with a new head, or from a saved critic. `options` go to `from_pretrained`."""
        config = _without_dropout(AutoConfig.from_pretrained(model, trust_remote_code=True))
        config.use_cache = config.get_text_config().use_cache = False
        backbone, report = AutoModel.from_pretrained(
            model, config=config, trust_remote_code=True, output_loading_info=True, **options
        )
        if missing := sorted(report["missing_keys"]):
            raise RubricRMError(f"{model} lacks weights that its critic needs, such as {missing[0]}. Check the files.")
        critic = cls(backbone)
        if head := cached_file(str(model), HEAD_FILE, _raise_exceptions_for_missing_entries=False):
            critic.score.load_state_dict(_read_head(head))
        for name, weight in backbone.named_parameters():
            weight.requires_grad = not freeze_vision or "language_model" in name
        for layer in backbone.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
        return critic

    def forward(
        self,
        batch: TokensWithImages | torch.Tensor,
        action_mask: torch.Tensor,
        attention_mask: torch.Tensor,
        return_output: bool = False,
        **_: Any,
    ) -> Any:
        """The value of the state before each action, and 0 where `action_mask` is."""
        tokens, images = (batch.tokens, batch.images) if isinstance(batch, TokensWithImages) else (batch, [])
        inputs = with_token_types(self.backbone, tokens, merge_image_inputs(images, tokens.device))
        # Positions are left to the backbone, since M-RoPE takes them from the images' shapes.
        output = self.backbone(input_ids=tokens, attention_mask=attention_mask, use_cache=False, **inputs)
        before_actions = output.last_hidden_state[:, -action_mask.shape[1] - 1 : -1]
        values = self.score(before_actions).squeeze(-1) * action_mask.float()
        return (values, output) if return_output else values

    def gradient_checkpointing_enable(self, **options: Any) -> None:
        self.backbone.gradient_checkpointing_enable(**options)

    def save_pretrained(self, folder: str | Path, state_dict: Mapping[str, torch.Tensor] | None = None) -> None:
        """The backbone as transformers saves it, and the head beside it. Under ZeRO-3 only `state_dict` is whole."""
        weights = dict(state_dict or self.state_dict())
        head = {"weight": weights.pop("score.weight").contiguous()}
        self.backbone.save_pretrained(folder, state_dict={k.removeprefix("backbone."): v for k, v in weights.items()})
        save_file(head, Path(folder, HEAD_FILE), metadata={"version": str(_VERSION)})


def _read_head(path: str) -> dict[str, torch.Tensor]:
    with safe_open(path, "pt") as file:
        check_version(path, int((file.metadata() or {}).get("version", _VERSION)), _VERSION)
    return dict(load_file(path))


def _without_dropout(config: Any) -> Any:
    """PPO clips a new value against the old one, which means nothing if the two differ by chance."""
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            _without_dropout(value)
        elif isinstance(value, float) and any(word in name for word in ("dropout", "drop_path", "pdrop", "layerdrop")):
            setattr(config, name, 0.0)
    return config
