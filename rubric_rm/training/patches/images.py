"""Gets images through to a critic, inside OpenRLHF's own critic worker and trainer. Its losses are not touched."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rubric_rm.training.patches.table import current_options
from rubric_rm.vision import is_processor, load_tokenizer, merge_image_inputs

_Call = Callable[..., Any]


def restore_limit(get_strategy: _Call, _: None, args: Any, kwargs: Any) -> Any:
    args[0].data.max_images_per_prompt = current_options().images
    return get_strategy(*args, **kwargs)


def build_critic(build: _Call, _: None, args: Any, kwargs: Any) -> Any:
    return _load(args[0], current_options().freeze_vision, **kwargs) if args[1] == "critic" else build(*args, **kwargs)


def merge_images(_: _Call, __: None, args: Any, kwargs: Any) -> Any:
    return merge_image_inputs(*args, **kwargs)


def _load(model: str, freeze_vision: bool, *, ds_config: Any, param_dtype: str, **options: Any) -> Any:
    from openrlhf.models.actor import _patch_zero3_weight_mapping
    from openrlhf.models.utils import set_z3_leaf_modules
    from openrlhf.utils.utils import convert_to_torch_dtype
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    from rubric_rm.training.patches.image_critic import ImageCritic

    sharding = None
    if ds_config["zero_optimization"]["stage"] == 3:
        _patch_zero3_weight_mapping()
        sharding = HfDeepSpeedConfig(ds_config)  # transformers loads into shards for as long as this lives
    chosen = {name: options[name] for name in ("attn_implementation", "experts_implementation") if options.get(name)}
    critic = ImageCritic.load(model, freeze_vision=freeze_vision, dtype=convert_to_torch_dtype(param_dtype), **chosen)
    del sharding
    set_z3_leaf_modules(critic.backbone, detect_hybrid=False)
    return critic


def save_with_processor(save: _Call, strategy: Any, args: Any, kwargs: Any) -> Any:
    model, tokenizer, *rest = args
    if not is_processor(tokenizer):
        tokenizer = load_tokenizer(strategy.args.actor.model_name_or_path, trust_remote_code=True)
    return save(model, tokenizer, *rest, **kwargs)


def remember_images(make: _Call, maker: Any, args: Any, kwargs: Any) -> Any:
    maker.images = [batch.mm_train_inputs for batch in args[0]]
    try:
        return make(*args, **kwargs)
    finally:
        del maker.images


def send_images(dispatch: _Call, maker: Any, args: Any, kwargs: Any) -> Any:
    from rubric_rm.training.patches.image_critic import TokensWithImages

    if args[0] is maker.critic_model_group:
        kwargs = kwargs | {"sequences": list(map(TokensWithImages, kwargs["sequences"], maker.images))}
    return dispatch(*args, **kwargs)


def train_on_images(step: _Call, _: Any, args: Any, kwargs: Any) -> Any:
    from rubric_rm.training.patches.image_critic import TokensWithImages

    batch, *rest = args
    return step(replace(batch, sequences=TokensWithImages(batch.sequences, batch.mm_train_inputs)), *rest, **kwargs)
