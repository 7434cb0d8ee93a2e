"""`python -m rubric_rm.train_ppo_ray`, as someone who comes from Rubric-RM uses it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rubric_rm import RubricRMError
from rubric_rm.rewards.openrlhf import as_result
from rubric_rm.runs.history import append_metrics, read_metrics, read_rollouts
from rubric_rm.training import entry
from rubric_rm.training.launch import ray_head
from rubric_rm.training.patches.table import Options, current_options
from tests.training.launch.test_real_runs import weights_differ

# The original's manner: it searches prompt and completion together, and returns a bare tensor.
OLD_REWARD = """
import torch

def reward_func(queries, prompts, labels):
    rewards = []
    for query, label in zip(queries, labels):
        tail = query.split("</eval>")[-1].strip()
        right, wrong = {"model_a": ("[[A]]", "[[B]]"), "model_b": ("[[B]]", "[[A]]")}[label]
        rewards.append(1.0 if right in tail and wrong not in tail else -1.0)
    return torch.tensor(rewards)
"""
OLD_FLAGS = """--ref_num_nodes 1 --ref_num_gpus_per_node 2 --actor_num_nodes 1 --actor_num_gpus_per_node 4
    --vllm_num_engines 4 --vllm_tensor_parallel_size 1 --micro_train_batch_size 4 --train_batch_size 32
    --micro_rollout_batch_size 8 --rollout_batch_size 8 --n_samples_per_prompt 4 --max_epochs 1 --prompt_max_len 200
    --generate_max_len 80 --max_samples 16 --zero_stage 3 --bf16 --actor_learning_rate 1e-3 --init_kl_coef 0
    --advantage_estimator group_norm --input_key context_messages --label_key winner --apply_chat_template
    --normalize_reward --packing_samples --adam_offload --gradient_checkpointing --save_steps -1"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--remote_rm_url flexible --actor_lerning_rate 1", "no flag --actor_lerning_rate"),
        ("--actor.adam.rl 1", "Did you mean --actor.adam.lr"),
        ("--remote_rm_url flexible --train_batch_size many", "invalid int"),
        ("--remote_rm_url gone.py", "gone.py does not exist"),
        ("--remote_rm_url flexibel", "flexibel does not exist"),
        ("--agent_func_path gone.py", "gone.py does not exist"),
        ("--remote_rm_url empty.py", "must load and define reward_func"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(flags, message, tmp_path, monkeypatch):
    (tmp_path / "empty.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train_ppo_ray", *OLD_FLAGS.split(), *flags.split(), "--dry-run"])
    with pytest.raises(SystemExit, match=message):
        entry.main("ppo")


@pytest.mark.parametrize("verbose", ["", "--verbose_training"])
def test_a_job_that_is_submitted_by_hand_and_takes_no_step_fails(verbose, tmp_path, monkeypatch):
    step = {"reward": 0, "samples": 4, "optimizer_steps": 0, "trainer": {}}
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(entry, "_patch", Options.export)
    monkeypatch.setattr(entry, "_join_ray", lambda *_: None)
    monkeypatch.setattr(
        entry, "_run_script", lambda *_: append_metrics(Path(current_options().run_folder), "train", 1, step)
    )
    flags = f"--recipe dapo --remote_rm_url flexible {verbose} --verbose_directory {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["train_ppo_ray", *flags.split()])
    with pytest.raises(SystemExit, match=r"Nothing was learned.*filtering kept 4 samples"):
        entry.main("ppo")


def test_a_bare_reward_of_any_kind_is_read():
    import numpy as np
    import torch

    for bare in (torch.tensor([0]), torch.tensor([[0.0]]), [torch.tensor(0.0)], np.zeros(1), [0.0], 0):
        assert as_result(bare) == {"rewards": 0.0}
    for wrong in (None, torch.zeros(2), [float("nan")], "1", []):
        with pytest.raises(ValueError, match="not one finite number"):
            as_result(wrong)


def test_the_logs_of_a_ray_that_fails_to_start_are_kept(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text(
        "import pathlib, sys\n"
        "folder = next(word for word in sys.argv if word.startswith('--temp-dir=')).partition('=')[2]\n"
        "(logs := pathlib.Path(folder, 'session_latest/logs')).mkdir(parents=True)\n"
        "(logs / 'raylet.err').write_text('too slow')\n"
        "sys.exit('The current node timed out during startup')\n"
    )
    monkeypatch.setattr(ray_head, "RAY_COMMAND", (sys.executable, str(tmp_path / "ray.py")))
    with pytest.raises(RubricRMError, match="timed out") as failure, ray_head.local_head("cpu", 1, tmp_path):
        pass
    log = Path(re.search(r"Its log is (\S+),", str(failure.value))[1])
    assert log.is_relative_to(tmp_path) and "timed out" in log.read_text()
    assert log.with_name("raylet.err").read_text() == "too slow"


@pytest.mark.slow
def test_an_original_reward_file_trains_by_ray_job_submit_with_the_old_flags(cold_start, greetings, tmp_path):
    (tmp_path / "reward_function.py").write_text(OLD_REWARD)
    job = [sys.executable, "-m", "rubric_rm.train_ppo_ray", *OLD_FLAGS.split(), "--pretrain", cold_start / "model"]
    job += ["--prompt_data", greetings, "--remote_rm_url", tmp_path / "reward_function.py"]
    job += ["--save_path", tmp_path / "model", "--ckpt_path", tmp_path / "checkpoints"]
    job += ["--verbose_training", "--verbose_directory", tmp_path]
    with ray_head.local_head("cpu", workers=2) as head:
        submit = [*ray_head.RAY_COMMAND, "job", "submit", f"--address={head.dashboard_url}", "--"]
        environment = {**os.environ, **head.client_environment}
        done = subprocess.run([*submit, *job], env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:]
    assert len(read_metrics(tmp_path)) == 2
    assert {sample["reward"] for cohort in read_rollouts(tmp_path, 1) for sample in cohort["samples"]} == {1, -1}
    assert weights_differ(cold_start / "model", tmp_path / "model")
