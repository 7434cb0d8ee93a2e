"""The one decoding loop against transformers' own, on architectures whose caches differ."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rubric_rm.clients.local.decoding import DecodingParams, Generation, decode, decoder_for

SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
PROMPTS = [(*range(5, 25), *ending) for ending in ((1,), (30, 31, 32), (33, 34))]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mistral", {"sliding_window": 4}), ("lfm2", {"layer_types": ["conv", "full_attention"]}), ("mamba", {})],
)
@pytest.mark.parametrize("limit", [1, 4])
def test_a_batch_writes_what_each_prompt_would_alone(kind, options, limit):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **options, num_key_value_heads=2, initializer_range=0.3)
    model = AutoModelForCausalLM.from_config(config).eval()
    generations = [Generation(prompt, DecodingParams(limit, temperature=0), None) for prompt in PROMPTS]
    for each in decode(decoder_for(model), generations, ()):
        with torch.inference_mode():
            expected = model(torch.tensor([[*each.prompt, *each.tokens]])).logits[0, -limit - 1 : -1].log_softmax(-1)
        assert each.tokens == expected.argmax(-1).tolist()
        assert each.logprobs == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)


@pytest.mark.parametrize(("prompts", "limit"), [(PROMPTS, 1), ([PROMPTS[0][:18]], 6)])
def test_longrope_gives_the_same_logits_on_both_sides_of_its_short_context(prompts, limit):
    torch.manual_seed(0)
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    lengths = {"original_max_position_embeddings": 20, "max_position_embeddings": 64}
    config = AutoConfig.for_model(
        "phi3", **SIZES, **lengths, rope_parameters=rope, pad_token_id=0, initializer_range=0.3
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    generations = [Generation(prompt, DecodingParams(limit, temperature=0), None) for prompt in prompts]
    for each in decode(decoder_for(model), generations, ()):
        with torch.inference_mode():
            steps = [model(torch.tensor([[*each.prompt, *each.tokens[:at]]])).logits[0, -1] for at in range(limit)]
        assert each.logprobs == pytest.approx([step.log_softmax(-1).max().item() for step in steps], abs=1e-4)
