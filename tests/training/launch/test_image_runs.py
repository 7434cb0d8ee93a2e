"""Vision-language judges in OpenRLHF: the preflight, the CPU engine, and real runs."""

import asyncio
import json
import os

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from rubric_rm import Judge, RubricRMError
from rubric_rm.data import prepare
from rubric_rm.readers import read_pairs
from rubric_rm.runs.history import read_metrics, read_rollouts
from rubric_rm.training import train
from rubric_rm.training.checks.data import check_image_run
from rubric_rm.training.patches.cpu import SamplingParams
from rubric_rm.training.patches.cpu_engine import CpuEngine
from rubric_rm.training.patches.image_critic import ImageCritic
from rubric_rm.training.plan.flags import merge, read_flags
from rubric_rm.training.plan.recipe import load_recipe
from rubric_rm.training.plan.settings import resolve_settings
from rubric_rm.vision import load_tokenizer, process, render_chat
from tests.conftest import REPOSITORY
from tests.tiny_vision_models import colour_pairs
from tests.training.launch.processes import Watched
from tests.training.launch.test_real_runs import SCRIPTS
from tests.training.patches.test_critic import batch, sample

SHORT = ["--rollout.max_new_tokens", "3", "--actor.adam.lr", "1e-4", "--eval.steps", "-1"]


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    (folder / "pairs.json").write_text(json.dumps(list(colour_pairs(32))))
    (folder / "prompt.txt").write_text("{pair}")
    prepare(folder / "pairs.json", folder / "data", format=f"custom:direct:{folder / 'prompt.txt'}", validation=0)
    return folder / "data"


def guessing_judge(model_folder, colours, out):
    """The model, taught to answer A or B at random and stop."""
    from rubric_rm.core.images import open_image
    from rubric_rm.formats import get_format

    processor, model = load_tokenizer(str(model_folder)), AutoModelForImageTextToText.from_pretrained(model_folder)
    model.config.text_config.attention_dropout = 0.0
    optimizer, pairs = torch.optim.Adam(model.parameters(), lr=3e-3), [row.pair for row in read_pairs(str(colours))]
    for pair in pairs * 2:
        prompt = render_chat(processor, get_format(str(colours)).messages(pair), 1, open_turn=True)
        texts, images = [f"{prompt}{letter}<|im_end|>" for letter in "AB"], [[open_image(pair.images[0])]] * 2
        inputs = processor(text=texts, images=images, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[:, -2:] = inputs["input_ids"][:, -2:]
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for part in (model, processor):
        part.save_pretrained(out)
    return out


def test_the_engine_draws_what_the_trainer_will_score(vision_model):
    engine, processor = CpuEngine(str(vision_model), seed=0, max_length=200), load_tokenizer(str(vision_model))
    model = AutoModelForImageTextToText.from_pretrained(vision_model).eval()

    async def check(colour, size):
        images = [Image.new("RGB", size, colour)] if colour else []
        prompt = render_chat(
            processor, [{"role": "user", "content": "<image>" * len(images) + "?"}], len(images), open_turn=True
        )
        tokens, inputs = process(processor, prompt, images) if images else (processor.tokenizer.encode(prompt), {})
        request = {"prompt_token_ids": tokens, "multi_modal_data": {"image": images} if images else None}
        (output,) = (await anext(engine.generate(request, SamplingParams(6, min_tokens=0), "id"))).outputs
        whole = torch.tensor([tokens + output.token_ids])
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (whole == model.config.image_token_id).int()
        logits = model(whole, **inputs).logits[0, len(tokens) - 1 : -1].detach()
        logits[:, model.config.image_token_id] = -torch.inf
        expected = logits.log_softmax(-1)[range(len(logits)), output.token_ids].tolist()
        assert [next(iter(step.values())).logprob for step in output.logprobs] == pytest.approx(expected, abs=1e-4)

    async def check_all():
        cases = [("red", (32, 32)), ("blue", (32, 32)), ("red", (32, 32)), (None, None), ("red", (32, 16))]
        await asyncio.gather(*(check(*case) for case in cases))

    asyncio.run(check_all())


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("multimodal_ppo", "--ds.packing_samples", "--ds.packing_samples does not work with images"),
        ("multimodal_ppo", "--train.dynamic_batch_enable", "--train.dynamic_batch_enable does not work"),
        ("multimodal_ppo", "--ds.lora.rank 8", "does not work with a critic for images"),
        ("multimodal_ppo", "--critic.model_name_or_path TEXT --train.batch_size 32", "cannot see"),
        ("multimodal_grpo", "--pretrain TEXT", "cannot see"),
        ("multimodal_grpo", "--actor.freeze_visual_encoder", "all but the last layer"),
        ("multimodal_grpo", "--actor.freeze_visual_encoder false --data.max_len 2090", "rows are longer than the 42"),
        (
            "policy_grpo",
            "--judge TEXT --ds.packing_samples false --train.dynamic_batch_enable false",
            "Use a vision-language --judge",
        ),
        ("grpo_kl_free", "", "with images. Add `--train.dynamic_batch_enable false --ds.packing_samples false`"),
        ("sft_traces", "", "would train blind"),
    ],
)
def test_unsupported_runs_are_refused_before_launch(
    recipe, flags, message, vision_models, tiny_model, colours, tmp_path
):
    options = {"model": vision_models["idefics3"], "data": colours, "out": tmp_path, "device": "gpu", "dry_run": True}
    with pytest.raises(RubricRMError, match=message):
        train(recipe, flags=flags.replace("TEXT", str(tiny_model)).split(), **options)


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_rows_without_images_are_refused_where_a_role_has_several_ranks(role):
    given = ["--actor.num_gpus_per_node", "1", "--critic.num_gpus_per_node", "1", "--pretrain", "any"]
    given += ["--reward.remote_url", "reward.py", "--algo.kl.init_coef", "0"]
    flags = merge(load_recipe("multimodal_ppo").flags_for("gpu"), read_flags("ppo", given))
    settings = resolve_settings("ppo", flags)
    settings.actor.freeze_visual_encoder = False
    check_image_run(settings, None, is_mixed=True)
    getattr(settings, role).num_gpus_per_node = 2
    check_image_run(settings, None, is_mixed=False)
    with pytest.raises(RubricRMError, match="leaves the others waiting"):
        check_image_run(settings, None, is_mixed=True)


def test_an_image_that_openrlhf_would_skip_is_refused(vision_models, tmp_path):
    rows = [{"context_messages": "<image>A or B?", "winner": "model_a", "images": ["gone.png"]}] * 16
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with pytest.raises(RubricRMError, match=r"row 1: The image 'gone\.png' is no file"):
        train(
            "multimodal_ppo",
            model=vision_models["qwen2_vl"],
            data=tmp_path / "rows.json",
            out=tmp_path / "run",
            dry_run=True,
        )


@pytest.mark.slow
def test_ppo_trains_an_actor_and_a_critic_on_images_and_resumes(vision_models, colours, tmp_path, rubric_rm):
    start, out = guessing_judge(vision_models["idefics3"], colours, tmp_path / "start"), tmp_path / "run"
    arguments = [
        "multimodal_ppo",
        "--model",
        start,
        "--data",
        colours,
        "--out",
        out,
        *SHORT,
        "--algo.kl.init_coef",
        "0",
    ]
    arguments += ["--rollout.batch_size", "8", "--train.batch_size", "8", "--train.micro_batch_size", "2"]
    arguments += ["--critic.adam.lr", "1e-3", "--critic.save_value_network", "--ckpt.save_steps", "2"]
    arguments += ["--critic.lr_warmup_ratio", "0", "--actor.lr_warmup_ratio", "0"]
    rubric_rm("train", *arguments)
    steps = read_metrics(out)
    assert len(steps) == 4 and all(step["trainer"]["critic_loss"] > 0 for step in steps)
    assert {s["reward"] for n in range(1, 5) for c in read_rollouts(out, n) for s in c["samples"]} == {1, -1}
    before, after = ImageCritic.load(start), ImageCritic.load(out / "model_critic")
    moved = {
        name
        for name, weight in after.backbone.state_dict().items()
        if not weight.equal(before.backbone.state_dict()[name])
    }
    # Only pixels can give the vision encoder a gradient.
    assert any("vision_model" in name for name in moved) and any("text_model" in name for name in moved)
    actors = [AutoModelForImageTextToText.from_pretrained(folder).lm_head.weight for folder in (start, out / "model")]
    assert not actors[0].equal(actors[1])
    processor = load_tokenizer(str(out / "model_critic"))
    assert not after(*batch([sample(processor, "red")])).equal(after(*batch([sample(processor, "blue")])))

    # As if it had been killed just after its last checkpoint: what is saved then can only have been restored.
    record = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps({**record, "finished": False}))
    (out / "model_critic").rename(tmp_path / "first_critic")
    saved = torch.load(out / "checkpoints/_critic/global_step2/mp_rank_00_model_states.pt", weights_only=False)
    for role in ("_actor", "_critic"):
        (out / "checkpoints" / role / "latest").write_text("global_step2")
    assert "Resuming from global_step2" in rubric_rm("train", *arguments).stderr
    assert [step["step"] for step in read_metrics(out)] == [1, 2, 3, 4]
    resumed = ImageCritic.load(out / "model_critic").score.weight
    # Two steps of Adam move a weight by about twice the rate at most. A new head would lie anywhere.
    assert 0 < (resumed - saved["module"]["score.weight"]).abs().max() < 3e-3

    rubric_rm("export", out, "--out", tmp_path / "judge")
    with Judge.load(tmp_path / "judge", max_new_tokens=3) as judge:
        assert judge.compare("Which colour?", "red", "blue", images=[Image.new("RGB", (32, 32), "red")]).verdict


@pytest.mark.slow
def test_grpo_trains_a_model_with_m_rope_in_both_orders(vision_models, colours, tmp_path):
    start, out = guessing_judge(vision_models["qwen2_vl"], colours, tmp_path / "start"), tmp_path / "run"
    variables = {"MODEL": str(start), "DATA": str(colours), "OUT": str(out), "MAX_SAMPLES": "12"}
    flags = [
        *SHORT,
        "--position_consistency",
        "--algo.advantage.is_correction_level",
        "token",
        "--algo.kl.init_coef",
        "0",
    ]
    flags += ["--algo.kl.use_loss", "false", "--actor.freeze_visual_encoder"]
    with Watched(
        [SCRIPTS / "multimodal_grpo.sh", *flags], tmp_path / "log", env={**os.environ, **variables}, cwd=REPOSITORY
    ) as run:
        assert run.finish() == 0, run.output
    steps = read_metrics(out)
    # OpenRLHF has the engine forbid an end token first, to which this barely trained model gives about 0.4%.
    assert len(steps) == 3 and all(0 < step["trainer"]["vllm_kl"] < 5e-3 for step in steps)
    couples = [c["samples"][i : i + 2] for n in (1, 2, 3) for c in read_rollouts(out, n) for i in (0, 2)]
    assert {sum(sample["logs"]["accuracy"] for sample in couple) for couple in couples} == {0, 1, 2}
    for couple in couples:
        both_right = all(sample["logs"]["accuracy"] and sample["logs"]["format"] for sample in couple)
        assert [sample["reward"] for sample in couple] == [1 if both_right else -1] * 2
        assert not both_right or {sample["verdict"] for sample in couple} == {"A", "B"}
    old, new = (AutoModelForImageTextToText.from_pretrained(folder).state_dict() for folder in (start, out / "model"))
    moved = [name for name in old if not old[name].equal(new[name])]
    assert moved and not any("visual" in name for name in moved)
