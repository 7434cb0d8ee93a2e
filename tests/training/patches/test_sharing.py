"""`--share_prompts` against OpenRLHF's own passes."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rubric_rm import RubricRMError
from rubric_rm.runs.history import read_metrics
from rubric_rm.training import train
from rubric_rm.training.launch.ray_head import LOOPBACK_ONLY
from rubric_rm.training.patches.prefix_tree import PrefixTree, SharedPass
from rubric_rm.training.patches.sharing import NOTICE
from rubric_rm.training.plan.flags import shares_prompts
from rubric_rm.training.plan.recipe import load_recipe
from tests.conftest import REPOSITORY
from tests.training.patches.actor_rollouts import padded

KL = "--algo.kl.init_coef 0.5 --algo.kl.use_loss --algo.kl.estimator k3"
SETTINGS = {
    "no-kl": "",
    "kl": KL,
    "entropy-and-checkpointing": "--actor.entropy_coef 0.1 --rollout.temperature 0.7 "
    "--actor.gradient_checkpointing_enable",
    # Both epochs take all rows in one step, so that OpenRLHF's shuffle makes no difference.
    "two-epochs": "--train.max_epochs 2",
}
CASES = [(family, name, 0) for family in ("llama", "qwen2") for name in SETTINGS]
CASES += [("llama", "no-kl", 2), ("qwen2", "no-kl", 3), ("llama", "kl", 3)]
DYNAMIC = f"{KL} --rollout.n_samples_per_prompt 7 --rollout.batch_size 4 --train.max_tokens_per_gpu 150"
DYNAMIC += " --train.micro_batch_size 1 --actor.gradient_checkpointing_enable"
# OpenRLHF's own dealer gives a step other samples than ours, unless the rollout is one step.
DYNAMIC_CASES = {
    "one step": (("plain", "shared", "declined"), "--train.batch_size 28"),
    "steps that split a group": (("dealt", "shared"), "--train.batch_size 4"),
    "two steps": (("dealt", "shared"), "--train.batch_size 14"),
}


def small_model(family, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    # Weights this large make a token depend on what it attends to.
    config = AutoConfig.for_model(family, initializer_range=0.2, **sizes, **heads, **options)
    return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


@pytest.fixture(scope="module", params=[1, 2], ids=["one-rank", "two-ranks"])
def ranks(request, tiny_model, tmp_path_factory):
    """What each rank measured."""
    count, folder = request.param, tmp_path_factory.mktemp("ranks")
    for family in ("llama", "qwen2"):
        small_model(family).save_pretrained(folder / family)
        AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder / family)
    # Adam's first step has the same size for a gradient that is only rounding, unless its epsilon is large.
    sizes = f"--rollout.batch_size {2 * count} --train.batch_size {16 * count} --train.micro_batch_size 8"
    sizes += " --actor.adam.lr 1e-2 --actor.adam.eps 1e-2"
    cases = {str(c): (("plain", "shared"), str(folder / c[0]), f"{sizes} {SETTINGS[c[1]]}", c[2]) for c in CASES}
    for name, (ways, flags) in DYNAMIC_CASES.items():
        cases[name] = (ways, str(folder / "qwen2"), f"{sizes} {DYNAMIC} {flags}", 3)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    group = {**os.environ, **LOOPBACK_ONLY, "WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"}
    command = [sys.executable, "-m", "tests.training.patches.actor_rollouts", json.dumps(cases), folder]
    with (folder / "log").open("w") as log:
        own = [{"MASTER_PORT": str(port), "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        jobs = [subprocess.Popen(command, env=group | env, cwd=REPOSITORY, stdout=log, stderr=log) for env in own]
        try:
            assert not any(job.wait(600) for job in jobs), (folder / "log").read_text()[-4000:]
        finally:
            for job in jobs:
                job.kill()
    # From each rank's actor and reference, in the one case in which the last rank declines.
    assert (folder / "log").read_text().count(NOTICE) == 2 * count
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


@pytest.mark.slow
def test_losses_and_gradients_are_those_of_the_plain_passes(ranks):
    for rank in ranks:
        for case in CASES:
            plain, shared = (rank[way][str(case)] for way in ("plain", "shared"))
            assert len(plain["gradients"]) == (4 if case[1] == "two-epochs" else 2)
            for expected, found in zip(plain["gradients"], shared["gradients"], strict=True):
                assert (found - expected).norm() < 1e-4 * expected.norm(), case
            assert shared["losses"] == pytest.approx(plain["losses"], rel=1e-4), case
            assert shared["logs"][1]["actor_grad_norm"] == pytest.approx(float(expected.norm()), rel=1e-4), case
            if case[1] == "kl":
                assert min(plain["logs"][1]["kl"], shared["logs"][1]["kl"]) > 1e-4
            assert shared["tokens"]["training"] < plain["tokens"]["training"] / 3, case
            assert ("old" in shared["tokens"]) == (case[1] == "two-epochs"), case
    without_kl, with_kl = (ranks[-1]["shared"][str(("llama", name, 0))]["tokens"] for name in ("no-kl", "kl"))
    assert without_kl["training"] < with_kl["training"] * 0.6, "a group without advantages was read"


@pytest.mark.slow
@pytest.mark.parametrize("case", DYNAMIC_CASES)
def test_so_they_are_in_dynamic_batches_and_a_rank_that_declines_stalls_nobody(case, ranks):
    first, *others = DYNAMIC_CASES[case][0]

    def losses(way):  # the ranks hold other samples each way
        return [sum(step) for step in zip(*(rank[way][case]["losses"] for rank in ranks), strict=True)]

    def tokens(way):
        return sum(rank[way][case]["tokens"]["training"] for rank in ranks)

    for way in others:
        assert losses(way) == pytest.approx(losses(first), rel=1e-4)
        for expected, found in zip(*(ranks[0][name][case]["gradients"] for name in (first, way)), strict=True):
            assert (found - expected).norm() < 1e-4 * expected.norm()
        assert (tokens(way) < 0.7 * tokens(first)) == (way == "shared")
    assert ranks[0]["shared"][case]["logs"][1]["kl"] > 1e-4


@settings(deadline=None, max_examples=200)
@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=6), min_size=1, max_size=6))
def test_a_tree_holds_each_prefix_once(outputs):
    sequences, _, wanted = padded([7, 8], outputs)
    prefixes = {(7, 8, *output)[:end] for output in outputs for end in range(1, len(output) + 2)}
    tree = PrefixTree(sequences, wanted)
    assert tree.tokens.shape[1] == len(prefixes)
    assert tree.tokens[0, tree.nodes[wanted]].equal(sequences[:, :-1][wanted])


def attention_inputs(device, dtype):
    sequences, _, wanted = padded([5, 6, 7], [[8, 9], [10], [8, 11, 12]])
    tree = PrefixTree(sequences.to(device), wanted.to(device))
    return tree, [torch.randn(1, heads, tree.tokens.shape[1], 64, device=device, dtype=dtype) for heads in (4, 2, 2)]


def test_this_torch_has_the_operator_that_a_gpu_attends_with():
    tree, tensors = attention_inputs("cpu", torch.bfloat16)
    on_gpu = tree._attend_at_once(*(tensor.to("meta") for tensor in tensors), 0.1)
    assert on_gpu.shape == tree.attend(*tensors, 0.1).shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_attends_as_a_cpu_does():
    (tree, tensors), (on_cpu, _) = attention_inputs("cuda", torch.bfloat16), attention_inputs("cpu", torch.float32)
    expected = on_cpu.attend(*(tensor.float().cpu() for tensor in tensors), 0.1)
    assert torch.allclose(tree.attend(*tensors, 0.1).float().cpu(), expected, atol=0.03)


def first_batch(model, *, shift=0.0):
    sequences, attention, wanted = padded([5, 6, 7], [[8, 9], [10], [8, 11, 12]])

    def plain(rows, mask, attention):
        log_probs = model(rows, attention_mask=attention).logits[:, :-1].log_softmax(-1)
        return (log_probs.gather(2, rows[:, 1:, None])[..., 0] + shift) * mask

    return SharedPass(SimpleNamespace(model=model, temperature=1.0)).decide(plain, sequences, wanted, attention)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_first_batch_is_checked_against_the_plain_pass(family):
    assert first_batch(small_model(family)) is None
    assert "differed from the plain one by 0.01" in first_batch(small_model(family), shift=0.01)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [("mistral", {"sliding_window": 64}, "full attention"), ("llama", {"attention_dropout": 0.1}, "dropout")],
)
def test_what_a_short_batch_would_not_expose_is_refused(family, options, reason):
    assert reason in first_batch(small_model(family, **options).eval())


def test_it_is_on_by_default_wherever_it_saves_work(tiny_model, greetings, tmp_path):
    assert [shares_prompts("ppo", {}, device) for device in ("cpu", "gpu")] == [True, False]
    assert shares_prompts("ppo", load_recipe("grpo_kl_free").flags, "gpu")
    assert not any(shares_prompts(r.trainer, r.flags, "gpu") for r in map(load_recipe, ("ppo", "sft_traces")))
    assert shares_prompts("sft", {"share_prompts": []}, "gpu") and not shares_prompts("dpo", {}, "cpu")
    for recipe, value, error in (("sft_traces", "maybe", "Give true or false"), ("dpo", "true", "DPO cannot")):
        with pytest.raises(RubricRMError, match=error):
            train(
                recipe, model=tiny_model, data=greetings, out=tmp_path, flags=["--share_prompts", value], dry_run=True
            )


def test_a_cold_start_is_the_same_with_and_without_it(rubric_rm, tiny_model, greetings, tmp_path):
    def run(name, *flags):
        options = ["--model", tiny_model, "--data", greetings, "--out", tmp_path / name, "--data.max_samples", "48"]
        done = rubric_rm("train", "demo_sft", *options, "--train.batch_size", "8", *flags)
        return done.stderr, [step[key] for step in read_metrics(tmp_path / name) for key in ("loss", "grad_norm")]

    (said, shared), (_, plain) = run("shared"), run("plain", "--share_prompts", "false")
    assert NOTICE not in said and min(plain) > 0
    assert shared == pytest.approx(plain, rel=1e-4)
    assert shared != plain, "the flag changed nothing, not even the rounding"
    assert f"{NOTICE}dropout" in run("dropout", "--ds.lora.rank", "2", "--ds.lora.dropout", "0.1")[0]
