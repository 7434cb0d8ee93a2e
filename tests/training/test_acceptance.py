import subprocess
import sys

import pytest

from rubric_rm import acceptance
from rubric_rm.demo import shop
from rubric_rm.demo.stages import FORMAT
from rubric_rm.formats import get_format
from rubric_rm.formats.registry import write_format
from rubric_rm.training.plan.flags import merge, read_flags
from rubric_rm.training.plan.recipe import fitted, load_recipe
from rubric_rm.training.plan.settings import gpus_needed, resolve_settings
from tests import tiny_model

COMMAND = [sys.executable, "-m", "rubric_rm.acceptance"]


def test_it_does_not_pass_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([*COMMAND, "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and "no GPU" in done.stderr and not done.stdout


def test_on_a_gpu_its_stages_use_offloading_dynamic_batches_and_shared_prompts(tmp_path, monkeypatch):
    def note(_, recipe, name, model, data, flags):
        given = read_flags("ppo", [*flags, "--remote_rm_url", "reward.py"])
        asked[name] = merge(fitted(load_recipe(recipe), given, "gpu").flags, given)
        raise InterruptedError

    asked, stages = {}, acceptance._Stages(tmp_path, "unused", "gpu")
    monkeypatch.setattr(acceptance.Stages, "train", note)
    for stage in (stages.grpo, stages.grpo_on_two_gpus, stages.grpo_offloaded_and_shared):
        with pytest.raises(InterruptedError):
            stage()
    runs = [resolve_settings("ppo", flags) for flags in asked.values()]
    assert [(sum(gpus_needed(run).values()), run.ds.adam_offload) for run in runs] == [(1, False), (2, True), (1, True)]
    assert all(run.train.dynamic_batch_enable and run.vllm.enable_prefix_caching for run in runs)
    # A rollout without an optimizer step logs none of the figures that a stage reads.
    assert not any(run.data.max_samples % run.rollout.batch_size for run in runs)
    assert asked["grpo_shared"]["share_prompts"] == ["true"]


@pytest.fixture
def shop_model(tmp_path):
    """Random, with a tokenizer in which the demo's traces are short."""
    from transformers import LlamaForCausalLM

    format = get_format(FORMAT)
    rows = list(shop.applied_rubrics(120, seed=0))
    texts = [text for row in rows for text in (row.target, *(m["content"] for m in format.messages(row.pair)))]
    tokenizer = tiny_model.build_tokenizer().train_new_from_iterator(texts, 1024, show_progress=False)
    write_format(format, folder := tiny_model._save(tmp_path / "random", LlamaForCausalLM, tokenizer))
    return folder


@pytest.mark.slow
def test_a_rehearsal_runs_what_it_can_and_fails_without_a_gain(shop_model, tmp_path, monkeypatch, capsys):
    """The tiny model gets a longer cold start, and two GRPO steps that are too small to change a verdict."""
    small = acceptance._SMALL
    monkeypatch.setitem(small, "sft", f"{small['sft']} --adam.lr 5e-3 --train.max_epochs 10 --train.micro_batch_size 9")
    monkeypatch.setitem(small, "ppo", f"{small['ppo']} --data.max_samples 24")
    options = ["--out", tmp_path / "out", "--device", "cpu", "--model", shop_model]
    monkeypatch.setattr(sys, "argv", ["acceptance", *map(str, options)])
    with pytest.raises(SystemExit, match=r"FAILED gain: .* interval of the gain"):
        acceptance.main()
    lines = capsys.readouterr().out.splitlines()
    outcomes = [line.split()[0] for line in lines if line.startswith(("PASSED", "SKIPPED"))]
    assert outcomes == ["PASSED", "SKIPPED", "PASSED", "SKIPPED", "SKIPPED", "PASSED"]
    stages = acceptance._Stages(tmp_path / "out", "unused", "cpu")
    assert "went from 0.0 to" in stages.improves(shop_model, tmp_path / "out/judge")
