"""OpenRLHF's own trainers under real Ray and DeepSpeed, on a tiny model."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from rubric_rm.formats.registry import read_format
from rubric_rm.runs.folder import read_run
from rubric_rm.runs.history import read_metrics, read_rollouts
from rubric_rm.training import train
from rubric_rm.training.plan.flags import to_arguments
from rubric_rm.training.plan.recipe import Recipe
from tests.conftest import REPOSITORY
from tests.training.launch.processes import Watched

pytestmark = pytest.mark.slow

SCRIPTS = REPOSITORY / "run_scripts"
TRAIN = [sys.executable, "-m", "rubric_rm", "train"]
SHORT = ["--rollout.max_new_tokens", "80"]
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def weights_differ(before, after):
    old, new = (load_file(folder / "model.safetensors") for folder in (before, after))
    return all(not old[name].equal(new[name]) for name in old)


def planned_and_taken(run):
    """The rollouts and optimizer steps of a dry run with the run's flags, which DeepSpeed's own count must equal."""
    record, history = read_run(run), read_metrics(run)
    recipe, flags = Recipe(name="same", trainer=record.trainer), to_arguments(record.flags)
    plan = train(recipe, flags=flags, out=run, dry_run=True, notify=str).plan
    taken = sum("reward" in step for step in history), history[-1]["optimizer_steps"]
    assert (plan.rollouts, plan.optimizer_steps) == taken
    return taken


def test_cold_start_lowers_the_loss_and_records_its_format(cold_start, tiny_model):
    losses = [record["loss"] for record in read_metrics(cold_start)]
    assert planned_and_taken(cold_start) == (0, len(losses)) == (0, read_run(cold_start).steps)
    assert losses[-1] < losses[0] / 10
    assert weights_differ(tiny_model, cold_start / "model")
    assert read_format(cold_start / "model").name == "rubric-compact"


def test_run_script_trains_with_our_reward_and_updates_the_engine(cold_start, greetings, tmp_path):
    out, secret = tmp_path / "a run; $HOME", "f" * 40
    environment = {
        **os.environ,
        **{"MODEL": str(cold_start / "model"), "DATA": str(greetings), "OUT": str(out), "LEARNING_RATE": "1e-3"},
        **{"ROLLOUT_BATCH_SIZE": "8", "SAMPLES_PER_PROMPT": "4", "TRAIN_BATCH_SIZE": "32", "MAX_SAMPLES": "32"},
        **{"MAX_NEW_TOKENS": "80", "SAVE_STEPS": "2", "WANDB_PROJECT": "test", "WANDB_API_KEY": secret},
        "WANDB_DIR": str(tmp_path),
    }
    # With this on, OpenRLHF compares the engine's log-probabilities with the actor's, and logs the gap as vllm_kl.
    flags = ["--algo.advantage.is_correction_level", "token", "--eval.steps", "2", "--actor.lr_warmup_ratio", "0"]
    flags += ["--ckpt.save_hf", "--ckpt.max_num", "1"]
    # Greedy outputs can all be right, and would then show nothing about how accuracy relates to the reward.
    flags += ["--eval.temperature", "1", "--eval.n_samples_per_prompt", "4"]
    with Watched([SCRIPTS / "grpo_kl_1e-3.sh", *flags], tmp_path / "log", env=environment) as run:
        assert run.finish() == 0, run.output
    assert run.survivors() == []
    assert run.listening and run.listening <= LOOPBACK
    assert run.output.count("CPU mode") == 1 and re.search(r"step [23]/4 .* \d+ min left", run.output)
    assert len(run.output.splitlines()) < 40

    steps = read_metrics(out)
    samples = [sample for step in steps for cohort in read_rollouts(out, step["step"]) for sample in cohort["samples"]]
    assert len(samples) == 4 * 32 and planned_and_taken(out) == (4, 4)
    assert {sample["reward"] for sample in samples} == {1, -1}
    assert all((s["reward"] == 1) == (s["logs"]["format"] == s["logs"]["accuracy"] == 1) for s in samples)
    assert weights_differ(cold_start / "model", out / "model")
    # The actor has moved away from the starting weights, and the engine has moved with it.
    assert max(step["trainer"]["kl"] for step in steps) > 1e-3
    assert max(abs(step["trainer"]["vllm_kl"]) for step in steps) < 1e-5

    assert [record["step"] for record in read_metrics(out, "eval")] == [2, 4]
    for held_out in read_metrics(out, "eval"):
        # OpenRLHF's own pass1 is the mean reward, and +1 goes to what is both right and well-formed.
        (reward,) = (value for key, value in held_out["trainer"].items() if key.endswith("_pass1"))
        right, well_formed = held_out["accuracy"], held_out["format"]
        assert right + well_formed - 1 - 1e-6 <= (reward + 1) / 2 <= min(right, well_formed) + 1e-6
        assert 0 < (reward + 1) / 2 < 1
    assert [path.name for path in out.glob("checkpoints/global_*_hf")] == ["global_step4_hf"]
    assert len(list(out.glob("checkpoints/best_*_hf"))) == 1
    assert read_format(out / "checkpoints/global_step4_hf") == read_format(out / "model") == read_format(greetings)
    (wandb_file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"eval_accuracy" in wandb_file.read_bytes() and b"zero_variance_groups" in wandb_file.read_bytes()
    assert list(out.glob("tensorboard/*/events.*"))
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in written if secret.encode() in path.read_bytes()]
    assert not [line for line in run.command_lines if secret in line]


def test_ppo_with_a_critic_resumes_after_a_kill_with_the_right_prompts(cold_start, greetings, tmp_path, rubric_rm):
    out = tmp_path / "run"
    arguments = ["ppo", "--model", cold_start / "model", "--data", greetings, "--out", out, *SHORT]
    arguments += ["--ckpt.save_steps", "2", "--eval.steps", "-1", "--data.max_samples", "128"]
    arguments += ["--train.batch_size", "8", "--critic.freezing_steps", "0"]
    with Watched([*TRAIN, *arguments], tmp_path / "log") as run:
        run.until(lambda: len(read_metrics(out)) >= 3)
        run.process.kill()
    assert run.survivors(wait=30) == []
    before = {step: list(read_rollouts(out, step)) for step in (1, 2)}

    resumed = rubric_rm("train", *arguments).stderr
    checkpoint = int(re.search(r"Resuming from global_step(\d+)", resumed)[1])
    assert 2 <= checkpoint < 8
    assert re.search(r"step (\d+)/8", resumed)[1] == str(checkpoint + 1)
    steps = read_metrics(out)
    assert [step["step"] for step in steps] == list(range(1, 9)) and planned_and_taken(out) == (8, 16)
    assert {step: list(read_rollouts(out, step)) for step in before} == before
    prompts = [cohort["prompt"] for step in range(1, 9) for cohort in read_rollouts(out, step)]
    assert len(prompts) == len(set(prompts)) == 128
    saved = [out / f"checkpoints/_critic/global_step{step}/mp_rank_00_model_states.pt" for step in (6, 8)]
    earlier, later = (torch.load(path, weights_only=False)["module"]["score.weight"] for path in saved)
    assert not earlier.equal(later)
    assert weights_differ(cold_start / "model", out / "model")

    assert "already finished" in rubric_rm("train", *arguments).stderr
    refusal = rubric_rm("train", *arguments, "--actor.adam.lr", "1e-3", ok=False).stderr
    assert "--actor.adam.lr was 1e-6, now 1e-3" in refusal


def test_dapo_from_flat_flags_reaches_for_nothing_beyond_the_loopback(cold_start, greetings, tmp_path):
    """It runs in a namespace that has only a loopback, so that a stray request would be seen and go nowhere."""
    if not all(map(shutil.which, ("unshare", "strace", "ip"))) or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs strace, ip and the right to make a network namespace")
    out, trace = tmp_path / "run", tmp_path / "trace"
    command = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", trace]
    command += [sys.executable, "-m", "rubric_rm.train_ppo_ray", "--recipe", "dapo", "--pretrain", cold_start / "model"]
    command += ["--prompt_data", greetings, "--input_key", "context_messages", "--label_key", "winner"]
    command += ["--apply_chat_template", "--remote_rm_url", REPOSITORY / "reward_functions/reward_function_strict.py"]
    command += ["--prompt_max_len", "200", "--generate_max_len", "80", "--max_samples", "32", "--bf16"]
    command += ["--actor_learning_rate", "1e-3", "--save_path", out / "model", "--ckpt_path", out / "checkpoints"]
    with Watched([*command, "--verbose_training", "--verbose_directory", out], tmp_path / "log") as run:
        assert run.finish() == 0, run.output[-3000:]
    assert run.survivors() == []
    connections = set(re.findall(r'port=htons\((\d+)\).*?"([^"]+)"', trace.read_text()))
    # torch asks the resolver for the name of its loopback peer.
    assert connections and {address for port, address in connections if port != "53"} <= LOOPBACK

    cohorts = [cohort for step in read_metrics(out) for cohort in read_rollouts(out, step["step"])]
    assert cohorts and all({sample["reward"] for sample in cohort["samples"]} == {1, -1} for cohort in cohorts)
    assert weights_differ(cold_start / "model", out / "model")
    assert read_format(out / "model").name == "rubric-compact"


def test_ctrl_c_leaves_no_process(cold_start, greetings, tmp_path):
    out = tmp_path / "run"
    command = [*TRAIN, "grpo_kl_free", "--model", cold_start / "model", "--data", greetings, "--out", out]
    with Watched(command, tmp_path / "log", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        run.until(lambda: any(line.startswith("ray::RolloutRayActor") for line in run.command_lines))
        run.process.send_signal(signal.SIGINT)
        assert run.finish() == 130
    assert "Traceback" not in run.output
    assert run.survivors() == []


def test_a_failed_job_names_its_error_and_leaves_no_process(cold_start, greetings, tmp_path):
    (tmp_path / "agent.py").write_text("raise RuntimeError('this agent is broken')")
    command = [*TRAIN, "grpo_kl_free", "--model", cold_start / "model", "--data", greetings, "--out", tmp_path / "run"]
    with Watched([*command, "--train.agent_func_path", tmp_path / "agent.py"], tmp_path / "log") as run:
        assert run.finish() == 1
    assert "this agent is broken" in run.output and "train.log" in run.output and "Traceback" not in run.output
    assert run.survivors() == []


def test_dpo_raises_the_chosen_response(tiny_model, greetings, tmp_path):
    environment = {"MODEL": str(tiny_model), "DATA": str(greetings), "OUT": str(tmp_path), "LEARNING_RATE": "1e-3"}
    flags = ["--data.max_samples", "37", "--train.max_epochs", "2"]
    subprocess.run([SCRIPTS / "dpo.sh", *flags], env={**os.environ, **environment}, check=True)
    assert planned_and_taken(tmp_path) == (0, 9), "a step may take rows of both epochs"
    losses = [record["loss"] for record in read_metrics(tmp_path)]
    assert losses[0] == pytest.approx(0.693, abs=0.01) and losses[-1] < 0.5
    assert read_format(tmp_path / "model") is None


def test_lora_run_exports_as_a_whole_model(tiny_model, greetings, tmp_path, rubric_rm):
    options = ["--model", tiny_model, "--data", greetings, "--out", tmp_path / "run", "--data.max_samples", "32"]
    checkpoint = json.loads(rubric_rm("train", "sft_lora", *options, "--json").stdout)["checkpoint"]
    assert checkpoint == str(tmp_path / "run/model")
    rubric_rm("export", tmp_path / "run", "--out", tmp_path / "judge")
    old, new = (load_file(folder / "model.safetensors") for folder in (tiny_model, tmp_path / "judge"))
    changed = {name for name in old if not old[name].equal(new[name])}
    assert changed == {name for name in old if "_proj" in name}


def test_keep_order_trains_on_the_rows_as_they_are_stored(tiny_model, tmp_path, rubric_rm):
    """With nothing learned, a step's loss depends on its rows alone, and these alternate between two kinds."""
    turns = [[{"role": "assistant", "content": text}] for text in ("Hello, friend.", "Go away.")]
    rows = [{"context_messages": [{"role": "user", "content": "Hi"}], "target": turns[n % 2]} for n in range(16)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = ["--keep_order", "--adam.lr", "1e-30", "--train.batch_size", "1", "--train.micro_batch_size", "1"]
    rubric_rm(
        "train",
        "sft_traces",
        "--model",
        tiny_model,
        "--data",
        tmp_path / "rows.json",
        "--out",
        tmp_path / "run",
        *flags,
    )
    losses = [record["loss"] for record in read_metrics(tmp_path / "run")]
    assert losses[0] != pytest.approx(losses[1]) and losses == pytest.approx(losses[:2] * 8)
