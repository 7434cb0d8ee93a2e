"""What a model's config says of it: its dimensions, and whether its samples may be packed."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rubric_rm import vision as vision_models
from rubric_rm.core.errors import RubricRMError, explained
from rubric_rm.runs.flags import Flags, value_of

SHAREABLE_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3"})
_NEEDS_ACCESS = "A gated model needs its terms accepted, and HF_TOKEN set."
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu")
# Any other kind of layer, and any setting with such a name, means a state that is carried from token to token.
_ATTENTION_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention", "attention"})
_STATEFUL_SETTING = re.compile(r"(?:^|_)(?:s?conv(?:1d)?|mamba|ssm|lru|linear_attn|cca)(?:_|$)")


@dataclass(frozen=True)
class ModelShape:
    """A decoder-only transformer. For a mixture of experts, `intermediate` is one expert's."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int
    tied: bool = False
    gated: bool = True
    experts: int = 1
    active_experts: int = 1
    attention_dropout: bool = False
    vision_parameters: int = 0
    # Whether --share_prompts would take it.
    shareable: bool = True
    # Of the language model where it could be built, since the sizes above miss state-space layers and shared experts.
    counted_parameters: int = 0

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        attention = 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        mlp = (3 if self.gated else 2) * self.hidden * self.intermediate * self.experts
        text = self.counted_parameters or self.layers * (attention + mlp) + self.embedding_parameters
        return text + self.vision_parameters

    @property
    def active_parameters(self) -> int:
        """Those that a token passes through."""
        idle = (3 if self.gated else 2) * self.hidden * self.intermediate * max(self.experts - self.active_experts, 0)
        return max(self.parameters - self.layers * idle, self.embedding_parameters)

    def lora_parameters(self, rank: int) -> int:
        """With an adapter on every linear layer, which is OpenRLHF's default."""
        attention = 4 * self.hidden + 2 * self.head_dim * (self.heads + self.kv_heads)
        mlp = (3 if self.gated else 2) * (self.hidden + self.intermediate) * self.experts
        return rank * self.layers * (attention + mlp)


_LLAMA_8B = ModelShape(32, 4096, 32, 8, 128, 14336, 128256)
_QWEN_7B = ModelShape(28, 3584, 28, 4, 128, 18944, 152064)
# The recipes' models and their siblings, so that a run can be planned offline, or before a gated model is granted.
KNOWN_SHAPES = {
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA_8B,
    "gaotang/llama3-skywork-v02-sft": _LLAMA_8B,
    "HuggingFaceTB/SmolLM2-135M-Instruct": ModelShape(30, 576, 9, 3, 64, 1536, 49152, tied=True),
    "Qwen/Qwen2.5-0.5B-Instruct": ModelShape(24, 896, 14, 2, 64, 4864, 151936, tied=True),
    "Qwen/Qwen2.5-1.5B-Instruct": ModelShape(28, 1536, 12, 2, 128, 8960, 151936, tied=True),
    "Qwen/Qwen2.5-3B-Instruct": ModelShape(36, 2048, 16, 2, 128, 11008, 151936, tied=True),
    "Qwen/Qwen2.5-7B-Instruct": _QWEN_7B,
    "Qwen/Qwen2.5-14B-Instruct": ModelShape(48, 5120, 40, 8, 128, 13824, 152064),
    "Qwen/Qwen2.5-32B-Instruct": ModelShape(64, 5120, 40, 8, 128, 27648, 152064),
    "Qwen/Qwen2.5-72B-Instruct": ModelShape(80, 8192, 64, 8, 128, 29568, 152064),
    "Qwen/Qwen2.5-VL-7B-Instruct": replace(_QWEN_7B, vision_parameters=677_000_000, shareable=False),
}


def read_shape(model: str, flag: str = "--model") -> ModelShape | None:
    """Refuses a model that cannot be found. None for one whose config does not give the usual sizes."""
    return KNOWN_SHAPES[model] if _is_known(model) else shape_of(_read_config(model, flag))


def without_leaky_packing(flags: Flags, given: Collection[str], notify: Callable[[str], None]) -> Flags:
    """OpenRLHF marks where a packed sample begins only by its positions, which a layer with a state does not read.

    Each sample would start from the state of the one before. `given` are the flags that the user has set.
    """
    packing = flags.keys() & {"ds.packing_samples", "train.dynamic_batch_enable"}  # the second turns the first on
    has_ring = value_of(flags, "ds.ring_attn_size") not in (None, "1")
    models = dict.fromkeys(values[0] for name, values in flags.items() if values and name.endswith("name_or_path"))
    if not (packing or has_ring) or not (model := next(filter(_carries_a_state, models), None)):
        return flags
    cause = f"{model} has recurrent or convolutional layers, through which packed samples leak into each other."
    if has_ring:
        raise RubricRMError(f"{cause} Ring attention needs packing, so drop --ds.ring_attn_size.")
    notify(f"{cause} Going without --{' and --'.join(sorted(packing))}.")
    # One sample at a time needs no padding, and lets any rollout that filtering has cut short split evenly.
    sizes = {"train.micro_batch_size", "rollout.micro_batch_size"} if "train.dynamic_batch_enable" in flags else set()
    singly = {name: ["1"] for name in sorted(sizes) if name not in given}
    return {name: values for name, values in flags.items() if name not in packing} | singly


def _carries_a_state(model: str) -> bool:
    with suppress(RubricRMError):  # a model that cannot be found is refused where its flag is known
        return not _is_known(model) and has_stateful_layers(_read_config(model, "--model"))
    return False


def has_stateful_layers(config: Any) -> bool:
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ())
    has_setting = any(value and _STATEFUL_SETTING.search(name) for name, value in text.to_dict().items())
    is_rnn = text.model_type.startswith(("rwkv", "xlstm"))
    return is_rnn or has_setting or not kinds <= _ATTENTION_LAYERS


def _is_known(model: str) -> bool:
    return model in KNOWN_SHAPES and not Path(model).exists()


def _read_config(model: str, flag: str) -> Any:
    if Path(model).exists() and not Path(model, "config.json").is_file():
        inside = sorted(Path(model).glob("*/config.json"))
        hint = f"Did you mean {inside[-1].parent}?" if inside else f"Give {flag} a whole model's folder, or a hub id."
        raise RubricRMError(f"{model} holds no model: it has no config.json. {hint}")
    if not Path(model).exists() and (model.count("/") > 1 or model[0] in "/.~"):
        raise RubricRMError(f"The model folder {model} does not exist. Give {flag} a folder or a hub id.")
    from transformers import AutoConfig

    problem, remedy = f"Cannot read {model}/config.json", "Restore the file."
    if not Path(model).exists():
        problem = f"The model {model} is no folder, and the hub did not give its config.json"
        remedy = f"Check {flag} and the network. {_NEEDS_ACCESS}"
    with explained(problem, remedy):
        return AutoConfig.from_pretrained(model, trust_remote_code=True)  # as OpenRLHF is about to


def load_tokenizer(model: str) -> Any:
    with explained(f"Cannot load the tokenizer of {model}", f"Check the name and the network. {_NEEDS_ACCESS}"):
        return vision_models.load_tokenizer(model, trust_remote_code=True)  # as OpenRLHF is about to


def shape_of(config: Any) -> ModelShape | None:
    """`config` is one of transformers'."""
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    sizes = [_size(text, name) for name in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")]
    if not all(sizes):
        return None
    layers, hidden, heads, vocabulary = sizes
    experts = _size(text, "num_local_experts", "num_experts", "n_routed_experts") or 1
    width = _size(text, "moe_intermediate_size") if experts > 1 else 0
    dropouts = {name: rate for name, rate in text.to_dict().items() if "drop" in name and isinstance(rate, float)}
    is_plain = config.model_type in SHAREABLE_TYPES and not getattr(config, "sliding_window", None)
    return ModelShape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=_size(text, "num_key_value_heads") or heads,
        head_dim=_size(text, "head_dim") or hidden // heads,
        intermediate=width or _size(text, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden,
        vocabulary=vocabulary,
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        gated=getattr(text, "hidden_act", "") in _GATED_ACTIVATIONS or "gemma" in text.model_type,
        experts=experts,
        active_experts=_size(text, "num_experts_per_tok") or 1,
        attention_dropout=any(rate for name, rate in dropouts.items() if name.startswith("att")),
        vision_parameters=_vision_parameters(vision) if vision else 0,
        shareable=is_plain and not any(dropouts.values()),
        counted_parameters=0 if config.model_type in SHAREABLE_TYPES else _count_parameters(text),
    )


def _count_parameters(config: Any) -> int:
    """Of the model built without any weights, or 0 if it cannot be built here."""
    try:
        import torch
        from transformers import AutoModelForCausalLM

        with torch.device("meta"):
            return int(AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters())
    except Exception:  # a model's own code may want a package or a GPU that only the cluster has
        return 0


def _vision_parameters(config: Any) -> int:
    width = _size(config, "embed_dim", "hidden_size")
    matrices = 3 if getattr(config, "hidden_act", "") in _GATED_ACTIVATIONS else 2
    mlp = matrices * (_size(config, "intermediate_size") or 4 * width)
    return _size(config, "depth", "num_hidden_layers") * width * (4 * width + mlp)


def _size(config: Any, *names: str) -> int:
    """The first of `names` that the config has as a positive whole number, or 0."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
