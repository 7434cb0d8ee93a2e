"""Position consistency, around OpenRLHF's own executor. test_image_runs.py takes real steps with it."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings

from rubric_rm import RubricRMError
from rubric_rm.formats import get_format
from rubric_rm.rewards.openrlhf import shipped_reward_files
from rubric_rm.training import train
from rubric_rm.training.patches import rewards as consistency
from rubric_rm.training.patches.rewards import in_both_orders, mirrored
from rubric_rm.training.patches.table import Options
from tests.formats.examples import MULTI_TURN, PAIR, chatml, hostile_pairs


@settings(deadline=None, max_examples=50)
@given(hostile_pairs)
def test_a_mirrored_prompt_is_the_prompt_of_the_swapped_pair(pair):
    for format in map(get_format, ("rubric", "reasoning", "shared-rubric")):
        for shown in (pair, MULTI_TURN):
            assert mirrored(chatml(format, shown), "model_a") == (chatml(format, shown.swapped()), "model_b")
    assert mirrored(chatml(format, pair), '["model_b", 0.8]')[1] == '["model_a", 0.8]'


@pytest.mark.parametrize(
    ("soft", "letters", "rewards"),
    [
        (False, "AAAA", [-1] * 4),
        (False, "ABBA", [1, 1, -1, -1]),
        (False, "A?AB", [-1, -1, 1, 1]),
        (False, "A", [1]),
        (True, "ABAB", [1] * 4),
        (True, "AAAA", [-1 / 3, -1] * 2),
        # The lone B is right, and earns more than an A that is right.
        (True, "AAAB", [1 / 3, -1, 1 / 3, 1]),
        # The swapped order is always wrong. Couples would all get -1, and teach nothing.
        (True, "AA?A", [-1 / 3, -1, -1, -1]),
        (True, "A", [1]),
    ],
)
def test_a_sample_is_paid_by_how_the_other_order_does(soft, letters, rewards, tiny_model, monkeypatch):
    from openrlhf.utils.agent import SingleTurnAgentExecutor
    from transformers import AutoTokenizer

    tokenizer, answers = AutoTokenizer.from_pretrained(tiny_model), iter(letters)
    executor = SingleTurnAgentExecutor(str(shipped_reward_files()["direct"]))

    async def generate(*_, **__):
        tokens = tokenizer.encode(f"{next(answers)}<|im_end|>")
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=tokens, finish_reason="stop", logprobs=None)])

    call = {"prompt": chatml(get_format("direct"), PAIR), "label": "model_a", "max_length": 2000}
    call |= {"sampling_params": SimpleNamespace(max_tokens=5, logprobs=None), "hf_tokenizer": tokenizer}
    call["llm_engine"] = SimpleNamespace(generate=generate)

    async def roll_out():
        return await asyncio.gather(*(in_both_orders(executor.execute, None, (), call) for _ in letters))

    monkeypatch.setattr(consistency, "current_options", lambda: Options(consistency="soft" if soft else "hard"))
    outputs = asyncio.run(roll_out())
    assert [output["reward"] for output in outputs] == pytest.approx(rewards)
    assert [output["label"] for output in outputs] == ["model_a", "model_b", "model_a", "model_b"][: len(letters)]


@pytest.mark.parametrize("samples", ["2", "7"])
def test_samples_that_do_not_make_two_couples_are_refused(samples, tiny_model, greetings, tmp_path):
    flags = ["--rollout.n_samples_per_prompt", samples]
    with pytest.raises(RubricRMError, match="even number of 4 or more"):
        train("grpo_consistency", model=tiny_model, data=greetings, out=tmp_path, flags=flags, dry_run=True)


def test_an_unknown_form_is_refused(tiny_model, greetings, tmp_path):
    flags = ["--position_consistency", "gentle"]
    with pytest.raises(RubricRMError, match="Give hard, soft"):
        train("grpo_consistency", model=tiny_model, data=greetings, out=tmp_path, flags=flags, dry_run=True)
