"""The plan of `train --dry-run`, and what it refuses."""

import json
import os
import re
import shutil
import socket
from types import SimpleNamespace

import pytest
from transformers import AutoConfig, AutoTokenizer

from rubric_rm import RubricRMError
from rubric_rm.training import installation, machine
from rubric_rm.training.launch import train as launch
from rubric_rm.training.plan.model import KNOWN_SHAPES
from rubric_rm.training.plan.policy import dropped_settings
from rubric_rm.training.plan.recipe import load_recipe
from tests.scripted_server import ScriptedServer, error, prefers_longer
from tests.training.plan.test_recipe_hardware import record_of

# Rubric-RM's own layout and sizes, whatever the shipped recipes make of them.
PUBLISHED = """
trainer: ppo
flags:
  algo: {advantage.estimator: group_norm, kl.init_coef: 1e-3, kl.use_loss: true}
  rollout: {n_samples_per_prompt: 7, batch_size: 1024, micro_batch_size: 8, max_new_tokens: 8000}
  train: {batch_size: 128, micro_batch_size: 4}
  data.max_len: 10048
  actor: {num_gpus_per_node: 4, gradient_checkpointing_enable: true}
  ref.num_gpus_per_node: 2
  vllm.num_engines: 2
  ds: {zero_stage: 3, packing_samples: true, adam_offload: true}
  ckpt: {save_steps: 10, save_hf: true}
  eval.steps: 10
"""


@pytest.fixture
def published(tmp_path):
    (tmp_path / "published.yaml").write_text(PUBLISHED)
    return str(tmp_path / "published.yaml")


@pytest.fixture
def qwen(tiny_model, tmp_path):
    """A folder with the config of a Qwen2.5 model, the tiny tokenizer and no weights."""

    def build(size):
        shape, folder = KNOWN_SHAPES[f"Qwen/Qwen2.5-{size}-Instruct"], tmp_path / size
        shutil.copytree(tiny_model, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
        sizes = {"hidden_size": shape.hidden, "intermediate_size": shape.intermediate, "vocab_size": shape.vocabulary}
        AutoConfig.for_model("llama", num_hidden_layers=shape.layers, **heads, **sizes).save_pretrained(folder)
        return folder

    return build


@pytest.fixture
def dry_run(tiny_model, greetings, tmp_path):
    def run(recipe, flags="", **options):
        options = {"model": tiny_model, "data": greetings, "out": tmp_path / "run", "dry_run": True, **options}
        return launch.train(recipe, flags=flags.split(), notify=str, **options)

    yield run
    assert not (tmp_path / "run").exists()


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Puts a fake nvidia-smi on the PATH."""

    def install(*mebibytes):
        listing = "".join(f"GPU {number}: Fake\\n" for number in range(len(mebibytes)))
        sizes = "".join(f"{size}\\n" for size in mebibytes)
        (script := tmp_path / "nvidia-smi").write_text(
            f'#!/bin/sh\ncase "$1" in --list-gpus) printf "{listing}";; *) printf "{sizes}";; esac\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(installation, "require_training_packages", lambda *_: None)
        monkeypatch.setattr(launch, "start_job", lambda *_: pytest.fail("the job was started"))
        machine._installed_gpus.cache_clear()

    yield install
    machine._installed_gpus.cache_clear()


def rows_file(folder, count):
    chats = [[{"role": "user", "content": "word " * (1 + number % 9)}] for number in range(count)]
    (folder / "rows.json").write_text(json.dumps([{"context_messages": chat, "winner": "model_a"} for chat in chats]))
    return folder / "rows.json", chats


def test_a_short_run_is_named_as_one(rubric_rm, published, tiny_model, tmp_path):
    data, chats = rows_file(tmp_path, 3554)
    options = ["--model", tiny_model, "--data", data, "--out", tmp_path / "run", "--dry-run", "--gpu-memory", "80"]
    plan = json.loads(rubric_rm("train", published, *options, "--json").stdout)["plan"]
    assert [plan[key] for key in ("rows", "rollouts", "optimizer_steps", "checkpoints")] == [3552, 4, 194, 0]
    assert plan["gpu_memory_gib"].keys() == {"actor", "ref", "vllm"} and plan["gpus"] == 8
    for warning in ("only 4 rollouts", "No checkpoint", "No evaluation"):
        assert warning in " ".join(plan["warnings"])
    tokens = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(chats[:3552], add_generation_prompt=True)
    lengths = list(map(len, tokens["input_ids"]))
    assert (plan["tokens"]["longest_row"], plan["tokens"]["data"]) == (max(lengths), sum(lengths))


@pytest.mark.parametrize(
    ("recipe", "flags", "interval", "checkpoints"),
    [
        (None, "--rollout.batch_size 32 --rollout.n_samples_per_prompt 8 --train.batch_size 16", 2, 2),
        (None, "--rollout.batch_size 32 --train.batch_size 32 --train.num_episodes 40", 16, 10),
        ("sft_traces", "--train.batch_size 8 --train.max_epochs 100", 50, 32),
    ],
)
def test_auto_scales_checkpoints_and_evaluations(recipe, flags, interval, checkpoints, dry_run, published, tmp_path):
    done = dry_run(
        recipe or published, f"{flags} --data.max_samples 128 --ckpt.save_steps auto --eval.steps auto", gpus=8
    )
    assert f"--ckpt.save_steps {interval} " in " ".join(done.command) and "auto" not in done.command
    assert done.plan.checkpoints == checkpoints
    assert done.plan.evaluations == (0 if recipe else done.plan.checkpoints)


def test_disk_counts_the_checkpoints_that_are_kept(dry_run, qwen):
    flags = "--train.batch_size 8 --ckpt.save_steps 1 --ckpt.max_num 2 --ckpt.save_hf --ds.zero_stage 3"
    plan = dry_run("sft_traces", flags, model=qwen("7B"), gpus=8).plan
    assert plan.disk_gib == pytest.approx(7.61e9 * (2 * 12 + 3 * 2) / 2**30, rel=0.01)


@pytest.mark.parametrize(
    ("recipe", "size", "card", "gpus", "remedy"),
    [
        (None, "7B", 40, None, "--train.micro_batch_size"),
        (None, "72B", 80, None, "--vllm.tensor_parallel_size"),
        ("grpo_one_gpu", "72B", 80, None, "--actor.num_gpus_per_node"),
        ("grpo_one_gpu", "3B", 24, None, "--ds.adam_offload"),
        ("dapo", "7B", 24, None, "--train.max_tokens_per_gpu"),
        ("ppo", "32B", 80, None, "--"),
        ("sft_traces", "7B", 80, 1, "--ds.adam_offload"),
        ("sft_traces", "32B", 48, 1, "--gpus"),
        ("dpo", "14B", 80, 2, "--"),
    ],
)
def test_what_cannot_fit_is_refused_with_flags_that_do(recipe, size, card, gpus, remedy, dry_run, published, qwen):
    options = {"model": qwen(size), "gpu_memory": card, "gpus": gpus}
    with pytest.raises(RubricRMError, match=rf"does not fit \w+ cards? of {card} GiB") as refusal:
        dry_run(recipe or published, plain := "--share_prompts false", **options)
    flags = f"{plain} " + re.search(r"`(--.*?)`", str(refusal.value))[1]
    assert remedy in flags
    if more := re.search(r"--gpus (\d+)", flags):
        flags, options["gpus"] = flags.replace(more[0], ""), int(more[1])
    assert max(dry_run(recipe or published, flags, **options).plan.gpu_memory_gib.values()) <= 0.9 * card


def test_the_estimate_can_be_overridden(dry_run, qwen):
    with pytest.raises(RubricRMError, match=r"assumed.*--skip-memory-check"):
        dry_run("grpo_one_gpu", model=qwen("72B"), device="gpu")
    plan = dry_run("grpo_one_gpu", model=qwen("72B"), device="gpu", skip_memory_check=True).plan
    assert plan.gpu_memory_gib["actor"] > 135 and "does not fit" in " ".join(plan.warnings)
    with pytest.raises(RubricRMError, match="In CPU mode this needs"):
        dry_run("grpo_one_gpu", model=qwen("72B"))


def test_a_run_that_has_a_checkpoint_is_not_refused_on_an_estimate(qwen, greetings, tmp_path):
    out, model = tmp_path / "run", qwen("7B")
    named = {"model.model_name_or_path": [str(model)], "data.dataset": [str(greetings)]}
    (out / "checkpoints").mkdir(parents=True)
    record_of(load_recipe("sft_traces"), named, "gpu", out).save(out)
    options = {"model": model, "data": greetings, "out": out, "gpus": 1, "dry_run": True, "notify": str}
    with pytest.raises(RubricRMError, match="does not fit"):
        launch.train("sft_traces", **options)
    (out / "checkpoints/latest").write_text("global_step1")
    assert "does not fit" in " ".join(launch.train("sft_traces", **options).plan.warnings)


@pytest.mark.parametrize(("ram_gib", "is_warned"), [(32, True), (64, False)])
def test_an_offloaded_adam_is_held_against_main_memory(ram_gib, is_warned, cards, dry_run, monkeypatch):
    cards(24564)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=ram_gib * 2**30 - 2**30))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    warnings = " ".join(dry_run("grpo_24gb", model=None, device="gpu").plan.warnings)
    assert ("take about 32 GiB of main memory" in warnings) == is_warned


def test_what_dynamic_filtering_would_get_wrong_is_said(dry_run, tmp_path):
    def warnings(flags):
        return " ".join(dry_run("dapo", flags, device="gpu").plan.warnings)

    (tmp_path / "old.py").write_text("def reward_func(queries, prompts, labels):\n    return [-1.0]\n")
    old = f"--remote_rm_url {tmp_path}/old.py"
    assert "add --algo.dynamic_filtering_range -1 1" in warnings(old)
    assert "a multiple of 2 prompts" in warnings("--train.dynamic_batch_enable false")
    for flags in ("", f"{old} --algo.dynamic_filtering_range -1 1"):
        assert not re.search("returns no `scores`|a multiple of", warnings(flags))


def test_a_judges_config_is_not_said_to_replace_what_it_keeps(tmp_path):
    (tmp_path / "judge.yaml").write_text("judge_timeout_s: 1800")
    (notice,) = dropped_settings(load_recipe("policy_grpo").flags, {"judge.config": [str(tmp_path / "judge.yaml")]})
    assert "--judge.replicas 4" in notice and "judge.judge_timeout_s" not in notice


def test_memory_follows_the_rows_and_not_only_the_limit(dry_run, qwen, tmp_path):
    def peak(words):
        turns = {"context_messages": "Hi", "target": "word " * words}
        (tmp_path / f"{words}.json").write_text(json.dumps([turns] * 128))
        plan = dry_run("sft_traces", model=qwen("7B"), data=tmp_path / f"{words}.json", gpus=8).plan
        return plan.gpu_memory_gib["actor"], plan.tokens["longest_row"]

    (short, few), (long, many) = peak(900), peak(1800)
    # Ten bytes a logit, and each layer's input in bf16.
    assert long - short == pytest.approx((many - few) * (10 * 152064 + 2 * 28 * 3584) / 2**30, rel=0.01)


@pytest.mark.parametrize("recipe", ["sft_traces", "dpo"])
def test_a_supervised_run_is_held_against_this_machines_gpus(recipe, cards, dry_run, qwen):
    (qwen("7B") / "model.safetensors").touch()
    options = {"model": qwen("7B"), "device": "gpu", "dry_run": False}
    cards(81559, 24564)
    with pytest.raises(RubricRMError, match="does not fit 2 cards of 24 GiB:"):
        dry_run(recipe, **options)
    with pytest.raises(RubricRMError, match="planned for 4, and it has 2"):
        dry_run(recipe, gpus=4, **options)
    assert machine.first_gpus(1) == {"CUDA_VISIBLE_DEVICES": "0"} and not machine.first_gpus(2)
    cards()
    with pytest.raises(RubricRMError, match="it has none"):
        dry_run(recipe, **options)


def test_a_plan_says_when_this_machine_has_too_few_gpus(cards, dry_run, published):
    cards(49140)
    plan = dry_run(published, device="gpu").plan
    assert plan.card_gib == 48 and "too_few_gpus" in [warning.code for warning in plan.warnings]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ref.num_gpus_per_node 3", "x 3 data-parallel ranks of --ref.num_gpus_per_node"),
        ("--train.colocate_actor_ref", "Add --ref.num_nodes 1 --ref.num_gpus_per_node 4"),
        ("--train.colocate_all --ref.num_gpus_per_node 4", "must equal the actor's GPUs"),
        ("--train.dynamic_batch_enable --ds.zero_stage 2", "loses the gradients"),
        ("--train.dynamic_batch_enable --ds.zero_stage 2 --ds.adam_offload false", "loses the gradients"),
        ("--ckpt.save_steps 0", "--ckpt.save_steps is 0"),
        ("--eval.steps 0", "--eval.steps is 0"),
        ("--vllm.tensor_parallel_size 0", "--vllm.tensor_parallel_size is 0"),
        ("--rollout.temperature 0", "--rollout.temperature is 0"),
        ("--ds.zero_stage 5", "Give 0, 1, 2 or 3"),
        ("--actor.adam.lr 0", "nothing would be learned"),
    ],
)
def test_a_layout_that_would_fail_after_loading(flags, message, dry_run, published):
    with pytest.raises(RubricRMError, match=message):
        dry_run(published, flags, device="gpu")


def test_two_supervised_runs_get_ports_of_their_own(dry_run):
    def port():
        return int(dry_run("sft_traces", device="gpu").command[1].removeprefix("--master_port="))

    with socket.create_server(("127.0.0.1", first := port())):
        assert port() != first


def test_a_single_optimizer_step_is_not_spent_on_the_warm_up(dry_run):
    assert "--actor.lr_warmup_ratio 0" in " ".join(dry_run("grpo_kl_free", "--data.max_samples 4").command)
    assert "--actor.lr_warmup_ratio" not in dry_run("grpo_kl_free", "--data.max_samples 8").command


def test_a_missing_model_is_an_error(dry_run, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for model, message in (
        (tmp_path / "nothing", "does not exist"),
        (qwen("7B").parent, "has no config.json. Did you mean .*7B"),
        ("nobody/no-such-model", "the hub did not give its config.json"),
    ):
        with pytest.raises(RubricRMError, match=message):
            dry_run("grpo_kl_free", model=model)
    with pytest.raises(RubricRMError, match=r"Give --critic\.model_name_or_path"):
        dry_run("ppo", f"--critic.model_name_or_path {tmp_path}/nothing")
    with pytest.raises(RubricRMError, match="no weights"):
        dry_run("grpo_kl_free", model=qwen("0.5B"), dry_run=False)


def test_a_recipes_own_model_is_planned_offline(dry_run, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plan = dry_run("sft_direct", model=None, gpus=8).plan
    assert plan.gpu_memory_gib["actor"] > 16 * 8.03e9 / 8 / 2**30 and "lengths were not checked" in plan.warnings[0]
    assert 0 < plan.hours[0] < plan.hours[1]


def test_a_policys_judge_is_asked_once_and_its_calls_are_counted(dry_run):
    with ScriptedServer(prefers_longer) as judge:
        plan = dry_run("policy_grpo", f"--judge {judge.url} --judge.comparison_strategy all_pairs").plan
    assert len(judge.calls) == 1 and plan.judge_calls_per_step == 4 * 6
    with ScriptedServer(lambda _: error(500, "out of order")) as judge, pytest.raises(RubricRMError, match="of order"):
        dry_run("policy_grpo", f"--judge {judge.url}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory": 0}, "--gpu-memory is 0"),
        ({"gpu_memory": float("nan")}, "--gpu-memory is nan"),
        ({"gpus": 0}, "--gpus is 0"),
        ({"gpus": 2}, "needs 8 GPUs.*Lower --actor.num_gpus_per_node or --vllm.num_engines or --ref.num_gpus"),
        ({"gpu_memory": 80, "device": "cpu"}, "drop --device cpu"),
    ],
)
def test_hardware_that_makes_no_sense(options, message, dry_run, published):
    with pytest.raises(RubricRMError, match=message):
        dry_run(published, **options)


@pytest.mark.parametrize("recipe", ["grpo_kl_free", "dapo", "dpo", "sft_traces"])
def test_samples_are_not_packed_for_a_model_with_recurrent_layers(recipe, dry_run, qwen):
    assert "--ds.packing_samples" in dry_run(recipe, device="gpu").command
    AutoConfig.for_model("qwen3_next", num_hidden_layers=4, num_experts=2).save_pretrained(model := qwen("0.5B"))
    done = dry_run(recipe, "--packing_samples", model=model, device="gpu")
    assert not {"--ds.packing_samples", "--train.dynamic_batch_enable"} & set(done.command)
    assert "uneven_rollout" not in [warning.code for warning in done.plan.warnings]
    with pytest.raises(RubricRMError, match=r"leak into each other.*drop --ds\.ring_attn_size"):
        dry_run(recipe, "--ds.ring_attn_size 2", model=model, device="gpu")


@pytest.mark.parametrize(
    ("recipe", "flags", "gpus", "layout"),
    [
        ("grpo_kl_1e-3", "", 4, "--actor.num_gpus_per_node 4|--ref.num_gpus_per_node 4|--vllm.num_engines 4"),
        ("ppo", "", 16, "--actor.num_nodes 2|--critic.num_nodes 2|--ref.num_nodes 2|--vllm.num_engines 16"),
        ("rm_r1_14b", "", 8, "--actor.num_nodes 1|--vllm.num_engines 4|--vllm.tensor_parallel_size 2"),
        ("grpo_one_gpu", "", 2, "--actor.num_gpus_per_node 2|--train.colocate_all"),
        ("grpo_kl_1e-3", "--train.colocate_all false", 4, "--actor.num_gpus_per_node 2|--vllm.num_engines 1"),
        ("policy_grpo", "--judge MODEL", 4, "--actor.num_gpus_per_node 2|--judge.replicas 2"),
    ],
)
def test_gpus_resizes_a_recipe_and_keeps_its_batches(recipe, flags, gpus, layout, dry_run, tiny_model):
    flags = flags.replace("MODEL", str(tiny_model))
    done, usual = dry_run(recipe, flags, gpus=gpus), dry_run(recipe, flags, device="gpu")
    assert done.plan.gpus == gpus and all(f"{words} " in " ".join(done.command) for words in layout.split("|"))
    assert done.plan.optimizer_steps == usual.plan.optimizer_steps


def test_a_layout_that_the_user_gives_is_not_resized(dry_run):
    assert dry_run("grpo_kl_free", "--actor.num_gpus_per_node 2", gpus=4).plan.gpus == 2
    with pytest.raises(RubricRMError, match="needs 8 GPUs"):
        dry_run("grpo_kl_free", "--actor.num_gpus_per_node 8", gpus=4)


def test_the_plan_says_what_sharing_saves_and_how_long_the_run_takes(dry_run, qwen, tmp_path):
    row = {"context_messages": [{"role": "user", "content": "word " * 400}], "winner": "model_a"}
    (tmp_path / "long.json").write_text(json.dumps([row] * 256))

    def plan(flags="", **options):
        flags = f"--rollout.max_new_tokens 1000 --train.num_episodes 400 {flags}"
        return dry_run("grpo_kl_1e-3_qwen", flags, model=qwen("7B"), data=tmp_path / "long.json", **options).plan

    shared, plain, wider = plan(gpus=8), plan("--share_prompts false", gpus=8), plan(gpus=16)
    # A rank's 16 samples have three prompts, and the mean output is taken to be 450 tokens.
    prompt = shared.tokens["mean_row"]
    assert shared.sharing["tokens_saved"] == pytest.approx(13 * prompt / (16 * (prompt + 450)), abs=0.02)
    assert shared.sharing["enabled"] and plain.sharing == {"enabled": False, "tokens_saved": 0}
    assert shared.hours[0] < shared.hours[1] and shared.gpu_hours == tuple(8 * end for end in shared.hours)
    assert all(wider.hours[end] < shared.hours[end] < plain.hours[end] for end in (0, 1))
    # No faster than eight operations for each parameter and token, at the H100's published peak.
    assert plain.hours[0] > 8 * 7.6e9 * 256 * 400 * 7 * prompt / (8 * 989e12) / 3600
    assert "GPU-hours" in "".join(shared.lines()) and "H100" in shared.assumptions


def test_a_users_agent_is_refused_beside_a_reward_that_it_would_displace(dry_run, tmp_path):
    for name in ("agent.py", "reward.py"):
        (tmp_path / name).touch()
    flags = f"--agent_func_path {tmp_path}/agent.py"
    with ScriptedServer(prefers_longer) as judge:
        assert dry_run("policy_grpo", f"{flags} --judge {judge.url}").plan.judge_calls_per_step
        with pytest.raises(RubricRMError, match=r"would never call .*reward\.py"):
            dry_run("policy_grpo", f"{flags} --judge {judge.url} --remote_rm_url {tmp_path}/reward.py")
