"""A run that leaves its model as it was is not a success."""

import json
import subprocess
import sys
from contextlib import nullcontext

import pytest

from rubric_rm import RubricRMError
from rubric_rm.runs.folder import read_run
from rubric_rm.runs.history import append_metrics, optimizer_steps, read_metrics
from rubric_rm.training.launch.advice import require_learning
from rubric_rm.training.patches.recorder import rotate_exports
from rubric_rm.training.plan.flags import read_flags
from rubric_rm.training.plan.settings import count_steps, resolve_settings
from tests.conftest import REPOSITORY
from tests.training.launch import dynamic_batches
from tests.training.launch.test_real_runs import planned_and_taken
from tests.training.patches.actor_rollouts import GRPO


def settings_with(flags):
    flags = f"{GRPO} {dynamic_batches.SIZES} --actor.num_gpus_per_node 1 --vllm.num_engines 1 {flags}"
    return resolve_settings("ppo", read_flags("ppo", flags.split()))


def in_dynamic_batches(model, cases):
    command = [sys.executable, "-m", dynamic_batches.__name__, model, json.dumps(cases)]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('[{"')))


@pytest.mark.slow
def test_dynamic_batches_keep_their_gradients_under_zero_3_and_not_under_zero_2(tiny_model):
    """If the last comparison fails, DeepSpeed has changed, and `check_layout` can allow stage 2."""
    results = in_dynamic_batches(tiny_model, [([2], stage) for stage in (0, 2, 3)])
    plain, second, third = (result["trainer"]["actor_grad_norm"] for result in results)
    assert third == pytest.approx(plain, rel=1e-3) and second != pytest.approx(plain, rel=0.05)


@pytest.mark.slow
def test_dynamic_batches_take_the_planned_steps_and_too_few_fail_the_run(tiny_model, tmp_path):
    cases = [[1], [3], [4, 1], [4, 4, 3]]
    results = in_dynamic_batches(tiny_model, [(kept, 0) for kept in cases])
    taken = [(result["optimizer_steps"], result["has_changed"]) for result in results]
    assert taken == [(0, False), (1, False), (2, True), (5, True)]

    settings = settings_with("--train.dynamic_batch_enable --algo.dynamic_filtering_enable")
    for kept, result in zip(cases, results, strict=True):
        assert count_steps("ppo", settings, sum(kept)).optimizer_steps == result["optimizer_steps"]
        append_metrics(tmp_path, "train", 1, {"reward": 0, "samples": 8 * sum(kept), **result})
        if result["has_changed"]:
            require_learning(tmp_path, "ppo", settings)
            continue
        with pytest.raises(RubricRMError, match=f"Nothing was learned.*filtering kept {8 * sum(kept)} samples"):
            require_learning(tmp_path, "ppo", settings)


def test_a_run_without_any_gradient_fails_with_the_cause(rubric_rm, tiny_model, greetings, tmp_path):
    options = ["--model", tiny_model, "--data", greetings, "--out", tmp_path, "--rollout.max_new_tokens", "4"]
    # Each episode ends in a short rollout, whose micro-batches DeepSpeed carries over into the next.
    flags = "--data.max_samples 9 --train.batch_size 8 --train.num_episodes 2 --train.max_epochs 3"
    said = rubric_rm("train", "grpo_kl_free", *options, *flags.split(), "--ckpt.save_steps", "-1", ok=False).stderr
    assert "Nothing was learned" in said and "all earned the same reward" in said
    assert planned_and_taken(tmp_path) == (6, 27) and not read_run(tmp_path).finished
    shown = " ".join(rubric_rm("report", tmp_path).stdout.split())
    assert shown.startswith("Nothing was learned") and "failed after 6 steps" in shown
    export = ("export", tmp_path, "--out", tmp_path / "judge")
    assert "Nothing was learned" in rubric_rm(*export, ok=False).stderr
    rubric_rm(*export, "--step", "6")
    assert (tmp_path / "judge/config.json").is_file()


@pytest.mark.parametrize(
    ("flags", "optimizer_steps"),
    [("--critic.freezing_steps 1", 8), ("--critic.freezing_steps 1 --train.dynamic_batch_enable", 4)],
)
def test_a_frozen_actor_later_trains_on_what_it_was_given_meanwhile(flags, optimizer_steps):
    assert count_steps("ppo", settings_with(flags), 16).optimizer_steps == optimizer_steps
    assert count_steps("ppo", settings_with(flags), 8).optimizer_steps == 0


FLAT = {"policy_loss": 0.0, "actor_grad_norm": 1e-3, "group_reward_std": 0, "rollout/reward_std": 0}
PPO = "--algo.advantage.estimator gae --rollout.n_samples_per_prompt 1 --rollout.batch_size 16"


@pytest.mark.parametrize(
    ("flags", "last", "message"),
    [
        # Rounding gives a KL loss a gradient, and a short last rollout takes no step.
        ("", {"rollout/reward_std": 0}, "no sample had an advantage"),
        ("", FLAT | {"rollout/reward_std": 1}, "no sample had an advantage"),
        ("", FLAT | {"group_reward_std": 0.1}, None),
        (PPO, FLAT, "no sample had an advantage"),
        (PPO, FLAT | {"rollout/reward_std": 1}, None),
        ("", FLAT | {"group_reward_std": 0.1, "policy_loss": float("nan")}, "diverged"),
    ],
)
def test_a_gradient_alone_is_not_learning(flags, last, message, tmp_path):
    for step, logs in enumerate((FLAT, last), 1):
        figures = {"reward": -1, "zero_variance": 1, "grad_norm": logs.get("actor_grad_norm"), "optimizer_steps": 2}
        append_metrics(tmp_path, "train", step, {**figures, "trainer": {"rollout/reward_mean": -1, **logs}})
    with pytest.raises(RubricRMError, match=message) if message else nullcontext():
        require_learning(tmp_path, "ppo", settings_with(flags))


def test_records_from_before_the_count_still_show_steps():
    assert optimizer_steps(read_metrics(REPOSITORY / "tests/stored/v1/run")) == 3
    assert optimizer_steps([{"reward": 1, "trainer": {}}]) == 0


def test_exports_rotate_and_those_from_before_stay(tmp_path):
    (tmp_path / "global_step1_hf").mkdir()
    for name in (
        "global_step6",
        "global_step7",
        "global_step8",
        "best_global_step8",
        "global_step9",
        "best_global_step9",
        "global_step10",
    ):
        (tmp_path / f"{name}_hf").mkdir()
        rotate_exports(tmp_path / f"{name}_hf", 2, best_steps=[6])
    left = {path.name.removesuffix("_hf") for path in tmp_path.iterdir()}
    assert left == {"global_step1", "global_step6", "global_step9", "global_step10", "best_global_step9"}
