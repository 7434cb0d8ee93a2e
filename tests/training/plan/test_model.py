"""A model's dimensions against the model that transformers builds from the same config."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rubric_rm.clients.local.shared_prefix import has_plain_attention
from rubric_rm.training.plan.model import KNOWN_SHAPES, SHAREABLE_TYPES, has_stateful_layers, read_shape, shape_of


@pytest.mark.parametrize(
    "family", [*sorted(SHAREABLE_TYPES), "gpt2", "gpt_neox", "phi3", "gemma2", "olmo2", "mixtral", "qwen3_moe"]
)
def test_parameters_are_counted_from_the_config_alone(family, tmp_path):
    config = AutoConfig.for_model(family)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config).num_parameters()
    shape = read_shape(str(tmp_path))
    assert replace(shape, counted_parameters=0).parameters == pytest.approx(built, rel=0.01)
    assert shape.shareable == has_plain_attention(config)


@pytest.mark.parametrize(("family", "billions"), [("jamba", 52), ("deepseek_v3", 671), ("qwen3_next", 80)])
def test_other_architectures_have_their_published_sizes(family, billions):
    assert round(shape_of(AutoConfig.for_model(family)).parameters / 1e9) == billions


def test_a_model_that_is_no_transformer_has_no_shape():
    assert shape_of(AutoConfig.for_model("mamba")) is None


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("meta-llama/Llama-3.1-8B", 8.03),
        ("Qwen/Qwen2.5-1.5B", 1.54),
        ("Qwen/Qwen2.5-7B", 7.61),
        ("Qwen/Qwen2.5-72B", 72.7),
    ],
)
def test_known_models_have_their_published_sizes(name, billions):
    assert KNOWN_SHAPES[f"{name}-Instruct"].parameters == pytest.approx(billions * 1e9, abs=1e7)


@pytest.mark.parametrize(
    "family",
    [
        "bamba",
        "deepseek_v4",
        "falcon_h1",
        "falcon_mamba",
        "granitemoehybrid",
        "jamba",
        "lfm2",
        "mamba",
        "mamba2",
        "minimax",
        "nemotron_h",
        "olmo_hybrid",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_next",
        "recurrent_gemma",
        "rwkv",
        "xlstm",
        "zamba",
        "zamba2",
        "zaya",
    ],
)
def test_layers_that_carry_a_state_are_recognised(family):
    assert has_stateful_layers(AutoConfig.for_model(family))


@pytest.mark.parametrize("family", [*sorted(SHAREABLE_TYPES), "gpt2", "gemma3", "gpt_oss", "llama4", "qwen2_5_vl"])
def test_attention_alone_carries_none(family):
    assert not has_stateful_layers(AutoConfig.for_model(family))
