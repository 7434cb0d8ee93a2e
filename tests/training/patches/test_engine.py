"""The CPU rollout engine, against transformers' own generation."""

import asyncio
from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rubric_rm.clients.local.decoding import (
    CopiedPrefixDecoder,
    DecodingParams,
    Generation,
    SharedPrefixDecoder,
    decode,
    decoder_for,
)
from rubric_rm.training.patches.cpu import SamplingParams
from rubric_rm.training.patches.cpu_engine import CpuEngine

SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
PROMPTS = [(5, 6, 7, 8, 9, 10, 11), (12, 13), (5, 6, 7, 8, 9, 10, 11), (20, 21, 22, 23), (12, 13), (30,)]
PROMPTS += [(5, 6, 7), (5, 6, 7, 8, 31, 32), (12, 14)]


def random_model(kind, **options):
    torch.manual_seed(0)
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = AutoConfig.for_model(kind, **SIZES, **tokens, num_key_value_heads=2, initializer_range=0.5, **options)
    return AutoModelForCausalLM.from_config(config).eval()


def draw(model, params, count=1, end_tokens=()):
    random = torch.Generator().manual_seed(0)
    return list(decode(decoder_for(model), [Generation(PROMPTS[0], params, random) for _ in range(count)], end_tokens))


@pytest.mark.parametrize(
    ("kind", "options", "decoder"),
    [
        ("llama", {}, SharedPrefixDecoder),
        ("qwen2", {}, SharedPrefixDecoder),
        ("qwen3", {"head_dim": 16}, SharedPrefixDecoder),
        ("smollm3", {}, SharedPrefixDecoder),
        ("mistral", {"sliding_window": None}, SharedPrefixDecoder),
        ("mistral", {"sliding_window": 4}, CopiedPrefixDecoder),
        ("gpt2", {}, CopiedPrefixDecoder),
    ],
)
def test_greedy_output_equals_generate(kind, options, decoder):
    model, end_tokens = random_model(kind, **options), [1, 2, 3]
    assert isinstance(decoder_for(model), decoder)
    asked = [Generation(p, DecodingParams(6 + 4 * row, temperature=0), None) for row, p in enumerate(PROMPTS)]
    completions = list(decode(decoder_for(model), asked, end_tokens))
    assert set(completions) == set(asked)
    assert len({len(completion.tokens) for completion in completions}) > 1, "no row left the batch early"
    for completion in completions:
        prompt = torch.tensor([completion.prompt])
        expected = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=completion.params.max_tokens,
            eos_token_id=end_tokens,
        )
        assert completion.tokens == expected[0, len(completion.prompt) :].tolist()


def test_samples_of_one_prompt_keep_their_own_histories():
    model = random_model("llama")
    completions = draw(model, DecodingParams(12, temperature=2), count=8, end_tokens=[1, 2, 3])
    assert len({tuple(completion.tokens) for completion in completions}) > 4
    for completion in completions:
        logits = model(torch.tensor([[*PROMPTS[0], *completion.tokens]])).logits[0, len(PROMPTS[0]) - 1 : -1]
        expected = (logits / 2).log_softmax(-1)[range(len(logits)), completion.tokens]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_prompts_that_take_several_passes_are_read_as_each_alone():
    model, shared = random_model("llama"), tuple(range(40)) * 4
    prompts = [shared[: 30 * row] + (39 - row,) * 100 for row in range(6)]
    logits = SharedPrefixDecoder(model).prefill(prompts, [5, 0, 0, 3, 1, 2, 4], 1)
    expected = [model(torch.tensor([prompts[row]])).logits[0, -1] for row in (5, 0, 0, 3, 1, 2, 4)]
    torch.testing.assert_close(logits, torch.stack(expected), atol=1e-3, rtol=0)


def test_memory_follows_the_tokens_written_and_not_their_limit():
    model = random_model("llama")
    bounded, unbounded = (draw(model, DecodingParams(limit, temperature=5), 8, [1]) for limit in (2000, 10**14))
    assert max(len(completion.tokens) for completion in bounded) > 32
    assert [each.tokens for each in unbounded] == [each.tokens for each in bounded]


def test_sampling_follows_the_distribution_and_its_cut_offs():
    model = random_model("llama")
    expected = (model(torch.tensor([PROMPTS[0]])).logits[0, -1] / 3).softmax(-1)

    def counts(**options):
        return Counter(done.tokens[0] for done in draw(model, DecodingParams(1, temperature=3, **options), count=2000))

    seen = counts()
    assert [seen[token] / 2000 for token in range(40)] == pytest.approx(expected.tolist(), abs=0.03)
    top = expected.topk(3)
    assert set(counts(top_k=3)) == set(counts(top_p=top.values[:2].sum().item() + 1e-4)) == set(top.indices.tolist())


def test_min_tokens_holds_back_the_end_token():
    model = random_model("llama")
    first = draw(model, DecodingParams(1, temperature=0))[0].tokens
    assert draw(model, DecodingParams(5, temperature=0), end_tokens=first)[0].tokens == first
    assert draw(model, DecodingParams(5, temperature=0, min_tokens=1), end_tokens=first)[0].tokens[:1] != first


def test_engine_answers_more_requests_than_fit_a_batch_and_reports_errors(tiny_model):
    engine = CpuEngine(str(tiny_model), seed=0, max_length=10)

    async def ask(tokens):
        async for output in engine.generate({"prompt_token_ids": tokens}, SamplingParams(None, min_tokens=9), "id"):
            return output.outputs[0]

    async def run():
        outputs = await asyncio.gather(*(ask([5] * (1 + number % 7)) for number in range(300)))
        assert [len(output.token_ids) for output in outputs] == [9 - number % 7 for number in range(300)]
        assert {output.finish_reason for output in outputs} == {"length"}
        with pytest.raises(IndexError):
            await ask([10**6])
        assert engine.output_processor.get_num_unfinished_requests() == 0

    asyncio.run(run())
