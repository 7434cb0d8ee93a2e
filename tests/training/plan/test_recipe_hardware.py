"""What the shipped recipes ask of their GPUs. The memory figures are the estimator's, and need no network."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from rubric_rm.runs.flags import DATA_FLAG, MODEL_FLAG
from rubric_rm.runs.folder import RunRecord, claim
from rubric_rm.training.plan.flags import merge, read_flags, shares_prompts
from rubric_rm.training.plan.memory import GIB, Footprint, MicroBatch, Workload, engine_gib, estimate_memory
from rubric_rm.training.plan.model import KNOWN_SHAPES
from rubric_rm.training.plan.planning import make_plan
from rubric_rm.training.plan.recipe import Recipe, fitted, load_recipe, shipped_recipes
from rubric_rm.training.plan.settings import gpus_needed, resolve_settings
from tests.training.plan.test_recipes import script_arguments

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The flags of the first release's recipes, and those that replaced them in CPU mode.
RELEASED = json.loads(Path(__file__).with_name("released_recipes.json").read_text())


def on_gpus(name, line=""):
    recipe = load_recipe(name)
    given, reward = read_flags(recipe.trainer, line.split()), {"reward.remote_url": ["reward.py"]}
    flags = merge(reward if recipe.trainer == "ppo" else {}, fitted(recipe, given, "gpu").flags, given)
    shape = KNOWN_SHAPES[flags.get(MODEL_FLAG[recipe.trainer], [DEMO_MODEL])[0]]
    settings, shares = resolve_settings(recipe.trainer, flags), shares_prompts(recipe.trainer, flags, "gpu")
    return Workload(recipe.trainer, settings, shape, gpus=recipe.gpus or 1, share_prompts=shares)


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_recipe_stays_10_gib_under_its_card_at_its_longest_sample(name):
    recipe = load_recipe(name)
    card = recipe.gpu_memory_gib
    for line in ("", "--train.colocate_all false") if recipe.apart else ("",):
        work = on_gpus(name, line)
        assert max(estimate_memory(work, card).values()) <= card - 10
        # The run goes on without sharing if its check fails.
        assert max(estimate_memory(replace(work, share_prompts=False), card).values()) <= 0.9 * card
        if recipe.trainer == "ppo":
            vllm, longest = work.settings.vllm, work.settings.data.max_len
            assert engine_gib(work.model, longest, vllm.tensor_parallel_size) <= vllm.gpu_memory_utilization * card


@pytest.mark.parametrize(
    ("prompts", "samples", "prompt", "output", "gib_on_an_h100"),
    [(1, 7, 1500, 800, 5.55), (1, 7, 6000, 800, 6.48), (8, 8, 300, 100, 5.90), (1, 7, 100, 2000, 7.11)],
)
def test_the_shared_pass_is_estimated_as_it_was_measured(prompts, samples, prompt, output, gib_on_an_h100):
    """The peaks are those of benchmarks/gpu_shared_pass.py."""
    work, outputs = on_gpus("grpo_kl_1e-3_qwen", "--ds.zero_stage 2"), prompts * samples * output
    batch = MicroBatch(
        prompts * prompt + outputs, outputs, prompts * samples * (prompt + output), prompt + output, True
    )
    estimate = Footprint(work.model, work.settings, on_gpu=True).backward(batch, checkpointing=True)
    assert estimate / GIB == pytest.approx(gib_on_an_h100, rel=0.1)


def test_the_released_layout_did_not():
    flags = merge(read_flags("ppo", shlex.split(RELEASED["grpo_kl_1e-3_qwen"]["gpu"] + " --remote_rm_url reward.py")))
    work = Workload("ppo", resolve_settings("ppo", flags), KNOWN_SHAPES[flags[MODEL_FLAG["ppo"]][0]])
    assert max(estimate_memory(work, 80).values()) > 70


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if not name.startswith(("demo", "criteria"))])
def test_a_recipe_keeps_its_gpus_busy_and_its_gradients_precise(name):
    settings = on_gpus(name).settings
    assert settings.ds.grad_accum_dtype == "fp32"
    if load_recipe(name).trainer == "ppo":
        assert settings.vllm.enable_prefix_caching and set(gpus_needed(settings)) <= {"actor", "judge"}
        assert settings.actor.num_nodes * settings.actor.num_gpus_per_node == (
            settings.vllm.num_engines * settings.vllm.tensor_parallel_size
        )
    if name.startswith("multimodal"):  # each sample holds about 50 MB of pixels
        assert settings.rollout.batch_size * settings.rollout.n_samples_per_prompt <= 256


def test_colocated_roles_follow_the_actor_unless_the_user_places_them(tmp_path):
    settings = on_gpus("ppo", "--actor.num_gpus_per_node 4 --vllm.tensor_parallel_size 2").settings
    assert (settings.ref.num_gpus_per_node, settings.critic.num_gpus_per_node, settings.vllm.num_engines) == (4, 4, 2)
    (tmp_path / "mine.yaml").write_text(
        "extends: grpo_kl_1e-3\nflags: {actor_num_gpus_per_node: 2, vllm_num_engines: 1}"
    )
    for name, line in (
        (str(tmp_path / "mine.yaml"), ""),
        ("grpo_kl_1e-3", "--actor.num_gpus_per_node 2 --vllm.num_engines 1"),
    ):
        settings = on_gpus(name, line).settings
        assert gpus_needed(settings) == {"actor": 2, "vllm": 1, "ref": 2} and settings.ds.adam_offload


@pytest.mark.parametrize(
    ("name", "line", "is_dynamic"),
    [
        ("grpo_kl_free", "", True),
        ("grpo_kl_free", "--micro_train_batch_size 1", False),
        ("grpo_kl_free", "--ds.packing_samples false", False),
        ("grpo_24gb", "--zero_stage 2", False),
        ("grpo_kl_free", "--zero_stage 2", False),
        ("dapo", "--micro_train_batch_size 1", True),
    ],
)
def test_dynamic_batches_yield_to_flags_that_they_would_undo(name, line, is_dynamic):
    assert on_gpus(name, line).settings.train.dynamic_batch_enable == is_dynamic


def test_a_recipe_drops_what_deepspeed_refuses_without_zero():
    assert on_gpus("sft_traces", "--zero_stage 0").settings.ds.grad_accum_dtype is None
    ds = on_gpus("grpo_one_gpu", "--zero_stage 0").settings.ds
    assert (ds.grad_accum_dtype, ds.enable_sleep) == (None, False)


def record_of(recipe, overrides, device, out):
    plan = make_plan(recipe, overrides, out, device, None)
    known = {"recipe": recipe.name, "trainer": recipe.trainer, "device": device, "flags": plan.flags}
    return RunRecord(**known, model="", data=[], data_fingerprint="", command=[], versions={}, steps=9)


def assert_resumes(old, new, overrides, device, data, out):
    named = {DATA_FLAG[old.trainer]: [str(data)], MODEL_FLAG[old.trainer]: [DEMO_MODEL]}
    if "multimodal" in old.name:
        named["data.max_images_per_prompt"] = ["1"]
    if "verifier" in old.name:
        named["data.label_key"] = ["winner"]
    before = record_of(old, named, device, out)
    state = out / "checkpoints" / ("_actor" if old.trainer == "ppo" else "")
    state.mkdir(parents=True)
    (state / "latest").write_text("global_step2")
    before.save(out)
    after = record_of(new, {**overrides, **named}, device, out)
    assert claim(out, after) is False
    # These may change on a resume, but they decide how many GPUs are taken and which last rows are left out.
    for name in ("vllm.num_engines", "judge.replicas", "train.micro_batch_size", "rollout.micro_batch_size"):
        assert after.flags.get(name) == before.flags.get(name)


@pytest.mark.parametrize("device", ["gpu", "cpu"])
@pytest.mark.parametrize("name", RELEASED)
def test_a_run_that_was_started_with_a_released_recipe_resumes(name, device, greetings, tmp_path):
    new = load_recipe(name)
    flags, cpu = (read_flags(new.trainer, shlex.split(RELEASED[name][section])) for section in ("gpu", "cpu"))
    assert_resumes(Recipe(name=name, trainer=new.trainer, flags=flags, cpu=cpu), new, {}, device, greetings, tmp_path)


@pytest.mark.parametrize("device", ["gpu", "cpu"])
@pytest.mark.parametrize("name", ["grpo_kl_free", "grpo_kl_1e-3"])
def test_so_does_one_from_a_script_that_spelled_out_its_flags(name, device, greetings, tmp_path):
    old = Recipe(name="custom", trainer="ppo", flags=read_flags("ppo", shlex.split(RELEASED[name]["gpu"])))
    spelled_out = read_flags("ppo", script_arguments(name, tmp_path)[11:])
    assert_resumes(old, load_recipe(name), spelled_out, device, greetings, tmp_path / "run")
