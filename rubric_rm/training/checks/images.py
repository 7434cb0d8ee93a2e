"""What a run with images cannot do, and images that OpenRLHF would skip without a word."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import BadImage, read_images
from rubric_rm.core.pair import IMAGE_MARKER
from rubric_rm.vision import is_processor, sees_images

_UNSCALED = 2**62


def check_image_run(settings: Any, tokenizer: Any, *, is_mixed: bool) -> None:
    """`is_mixed` says that some rows have no image."""
    actor, critic = settings.actor, settings.critic.model_name_or_path
    is_frozen = actor.freeze_visual_encoder
    ranks = max(role.num_nodes * role.num_gpus_per_node for role in ((actor, settings.critic) if critic else (actor,)))
    if is_mixed and ranks > 1 and (settings.ds.zero_stage == 3 or not is_frozen):
        raise RubricRMError(
            "Some rows have no image. A rank that skips the vision encoder leaves the others waiting for ever. Train "
            "on the image rows alone, or add --actor.freeze_visual_encoder --ds.zero_stage 2."
        )
    if tokenizer is None:
        return
    blind = actor.model_name_or_path if not is_processor(tokenizer) else None
    if blind := blind or (critic and not sees_images(critic, trust_remote_code=True) and critic):
        raise RubricRMError(f"The data has images, which {blind} cannot see. Use a vision-language model.")
    if is_frozen and not _has_language_model(actor.model_name_or_path):
        raise RubricRMError(
            "--actor.freeze_visual_encoder freezes every weight without `language_model` in its name, which for "
            f"{actor.model_name_or_path} is all but the last layer. Add `--actor.freeze_visual_encoder false`."
        )


def checked_images(place: str, chat: Sequence[Any], cell: Any, limit: int, *, prepared: bool) -> Sequence[str]:
    """A row's images. Those that `prepare` wrote have been decoded once already."""
    images = [image for image in (cell if isinstance(cell, list) else [cell]) if image]
    markers = sum(turn["content"].count(IMAGE_MARKER) for turn in chat if isinstance(turn["content"], str))
    if markers != len(images) or len(images) > limit:
        raise RubricRMError(
            f"{place} has {len(images)} images and {markers} {IMAGE_MARKER} markers, with --data.max_images_per_prompt "
            f"at {limit}. Convert the data with `rubric-rm prepare`, which matches them."
        )
    try:
        # A job does not start in the user's folder, so only an absolute path will be found.
        return images if prepared else read_images(images, [Path("/")], _UNSCALED)
    except BadImage as problem:
        raise RubricRMError(f"{place}: {problem} `rubric-rm prepare` embeds images, and drops such rows.") from None


def _has_language_model(model: str) -> bool:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.device("meta"):
        config = AutoConfig.from_pretrained(model, trust_remote_code=True)
        empty = AutoModelForImageTextToText.from_config(config, trust_remote_code=True)
    return any("language_model" in name for name, _ in empty.named_parameters())
