import json
import os
import shlex
import subprocess

import pytest

from rubric_rm import RubricRMError, with_ray
from rubric_rm.runs.flags import MODEL_FLAG
from rubric_rm.training import train
from rubric_rm.training.plan.flags import merge, read_flags
from rubric_rm.training.plan.recipe import load_recipe, shipped_recipes
from rubric_rm.training.plan.settings import gpus_needed, resolve_settings
from tests.conftest import REPOSITORY

FOR_USERS = [name for name in shipped_recipes() if not name.startswith(("demo", "criteria"))]
# Their data is not plain pairs. test_recipe_hardware.py gives their flags to OpenRLHF.
WITH_OWN_DATA = ("grader_grpo", "grader_token", "policy_criteria", "rubric_writer")
GPUS = {"grpo_one_gpu": 1, "grpo_24gb": 1, "rm_r1_14b": 16, "rm_r1_32b": 32}


def planned(recipe, device, model, data, out):
    flags = ["--judge", str(model)] if recipe.startswith("policy") else []
    flags += ["--data.label_key", "winner"] if recipe.endswith("verifier") else []
    command = train(recipe, model=model, data=data, out=out, flags=flags, device=device, dry_run=True).command
    trainer = load_recipe(recipe).trainer
    module = next(index for index, word in enumerate(command) if word.startswith("rubric_rm."))
    return resolve_settings(trainer, read_flags(trainer, command[module + 1 :]))


@pytest.mark.parametrize("device", ["gpu", "cpu"])
@pytest.mark.parametrize("recipe", [name for name in shipped_recipes() if name not in WITH_OWN_DATA])
def test_openrlhf_and_the_preflight_accept_every_shipped_recipe(recipe, device, tiny_model, greetings, tmp_path):
    settings = planned(recipe, device, tiny_model, greetings, tmp_path / "run")
    assert settings.ds.attn_implementation == {"gpu": "flash_attention_2", "cpu": "sdpa"}[device]
    assert not (tmp_path / "run").exists()
    if load_recipe(recipe).trainer == "ppo" and device == "gpu":
        assert sum(gpus_needed(settings).values()) == GPUS.get(recipe, 8 if recipe in FOR_USERS else 1)
        assert settings.vllm.sync_backend == "nccl"
    elif device == "cpu" and recipe in FOR_USERS:
        assert settings.train.batch_size <= 32


def script_arguments(name, tmp_path, *flags, **variables):
    """What the script hands to Python, caught by a stand-in for it."""
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "python").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "VIRTUAL_ENV": "active", "DATA": "d", **variables}
    script = REPOSITORY / "run_scripts" / f"{name}.sh"
    done = subprocess.run([script, *flags], env=environment, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


@pytest.mark.parametrize("recipe", FOR_USERS)
def test_every_recipe_has_a_run_script_that_says_the_same(recipe, tmp_path):
    words = script_arguments(recipe, tmp_path)
    if load_recipe(recipe).trainer != "ppo":
        assert words == ["-m", "rubric_rm", "train", recipe, "--data", "d", "--out", f"runs/{recipe}"]
        return
    assert shlex.join(words[2:9]) == "ray job submit -- python -m rubric_rm.train_ppo_ray"
    flags = read_flags("ppo", words[9:])
    assert (flags.pop("data.prompt_dataset"), flags.pop("verbose_training")) == (["d"], [])
    assert flags.pop("verbose_directory") == [f"runs/{recipe}"]
    assert flags.pop("recipe") == [recipe] and flags.items() <= merge(load_recipe(recipe).flags).items()


def test_variables_override_a_scripts_flags(tmp_path):
    words = script_arguments("grpo_kl_free", tmp_path, MODEL="my model", LEARNING_RATE="3e-6", WANDB_API_KEY="hush")
    flags = read_flags("ppo", words[9:])
    assert (flags[MODEL_FLAG["ppo"]], flags["actor.adam.lr"]) == (["my model"], ["3e-6"])
    assert "hush" not in words


def test_every_stage_from_criteria_to_a_judge_takes_the_flags_and_the_variables(tmp_path):
    def trainings(*flags, **variables):
        calls = " ".join(script_arguments("criteria_to_judge", tmp_path, *flags, **variables)).split("-m rubric_rm ")
        return [call for call in calls if call.startswith("train ")]

    grader, cold_start, grpo = trainings(
        "--device", "cpu", MAX_LEN="999", MAX_NEW_TOKENS="77", GRPO_ROWS="5", MODEL="m"
    )
    assert all("--device cpu" in each and "--data.max_len 999" in each for each in (grader, cold_start, grpo))
    assert "--rollout.max_new_tokens 77" in grpo and "--data.max_samples 5" in grpo and "max_samples" not in cold_start
    assert "--model m " in grader and " m " not in cold_start + grpo
    (only,) = trainings("--dry-run")
    assert only.startswith("train grader_token") and "--dry-run" in only


def test_alternating_ends_with_the_first_rehearsal_and_needs_a_number_of_rounds(tmp_path):
    assert script_arguments("alternate", tmp_path, MODEL="m").count("--recipe") == 4
    assert script_arguments("alternate", tmp_path, "--dry-run", MODEL="m").count("--recipe") == 1
    with pytest.raises(subprocess.CalledProcessError):
        script_arguments("alternate", tmp_path, MODEL="m", ROUNDS="two")


def test_a_script_takes_the_flags_of_a_plan(tiny_model, greetings, tmp_path, capsys):
    words = script_arguments(
        "grpo_kl_1e-3", tmp_path, MODEL=str(tiny_model), DATA=str(greetings), OUT=str(tmp_path / "r")
    )
    words = [*words[2:], "--dry-run", "--gpu-memory", "1"]
    with pytest.raises(RubricRMError, match="--skip-memory-check"):
        with_ray.main(words)
    with_ray.main([*words, "--skip-memory-check"])
    assert "--train.colocate_all" in capsys.readouterr().out


def test_a_users_recipe_extends_a_shipped_one_on_either_device(tmp_path, tiny_model, greetings):
    path = tmp_path / "mine.yaml"
    text = (
        "extends: grpo_kl_1e-3\nflags:\n  rollout: {batch_size: 128}\n  actor_learning_rate: 2e-6\n  adam_offload: no\n"
    )
    path.write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    for device in ("gpu", "cpu"):
        settings = planned(str(path), device, tiny_model, greetings, tmp_path / "run")
        assert (settings.rollout.batch_size, settings.actor.adam.lr, settings.algo.kl.init_coef) == (128, 2e-6, 1e-3)
        assert not settings.ds.adam_offload


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: ppo\nlearning_rate: 1", "unknown key `learning_rate`"),
        ("extends: ppo\nflags: {actor.adam.rl: 1}", "no flag --actor.adam.rl"),
        ("extends: ppo\ncpu: {actor.adam.rl: 1}", "no flag --actor.adam.rl"),
        ("extends: ppo\nflags: {actor.adam.lr: }", "`flags.actor.adam.lr` cannot be None"),
        ("extends: ppo\ntrainer: sft", "set `trainer`"),
        ("trainer: grpo", "`trainer` cannot be 'grpo'"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: nothing", "no recipe 'nothing'"),
        ("version: 2\nextends: ppo", "newer rubric-rm"),
        ("flags: [", "not valid YAML"),
        ("", "holds no `key: value` lines"),
    ],
)
def test_a_bad_recipe_is_refused_with_the_reason(text, message, tmp_path, tiny_model, greetings):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(RubricRMError, match=message):
        planned(str(tmp_path / "mine.yaml"), "cpu", tiny_model, greetings, tmp_path / "run")


def test_dry_run_prints_one_json_object(rubric_rm, tiny_model, greetings, tmp_path):
    options = ["--model", tiny_model, "--data", greetings, "--out", tmp_path, "--dry-run", "--json"]
    command = json.loads(rubric_rm("train", "grpo_kl_free", *options, "--init_kl_coef", "0.5").stdout)["command"]
    assert command[:3] == ["ray", "job", "submit"]
    assert command[command.index("--algo.kl.init_coef") + 1] == "0.5"
    assert command[command.index("--reward.remote_url") + 1].endswith("/reward_function_flexible.py")
