"""`rubric-rm export`, on real tiny models saved the way OpenRLHF saves them."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rubric_rm import Judge, RubricRMError
from rubric_rm.data import prepare
from rubric_rm.data.distillation import distill
from rubric_rm.formats import get_format
from rubric_rm.formats.registry import write_format
from rubric_rm.runs import history
from rubric_rm.runs.exporting import export, push_export
from tests.conftest import REPOSITORY
from tests.data.distillation.test_distill import write_pairs
from tests.hub_stand_in import HubStandIn
from tests.runs.test_report import record_run, take_step
from tests.scripted_server import ScriptedServer, prefers_good

FORMAT = get_format("rubric-compact")
TOKENS = torch.tensor([[5, 40, 77, 130, 9]])


def save_like_openrlhf(model, tiny_model, folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer("A text", max_length=16, truncation=True)
    model.config.use_cache = False
    model.save_pretrained(folder)
    model.config.to_json_file(folder / "config.json")
    tokenizer.save_pretrained(folder)


def trained(tiny_model, scale):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.model.norm.weight.data *= scale
    return model


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def run(tiny_model, tmp_path):
    flags = {"actor.adam.lr": "1e-6", "reward.remote_url": "http://me:hunter2@rewards/x", "logger.wandb.key": "hunter2"}
    folder = record_run(tmp_path / "demo" / "grpo", model=tmp_path / "demo" / "sft" / "model", steps=4, flags=flags)
    write_format(FORMAT, folder)
    for step in range(1, 5):
        take_step(folder, step, "A" * 4 * (step - 1) + "B" * 4 * (5 - step))
        history.append_metrics(folder, "eval", step, {"accuracy": step / 10})
    save_like_openrlhf(trained(tiny_model, 2), tiny_model, folder / "model")
    save_like_openrlhf(trained(tiny_model, 3), tiny_model, folder / "checkpoints" / "global_step2_hf")
    return folder


def test_a_moved_demo_is_exported_and_pushed_after_a_failure(rubric_rm, run, tmp_path):
    data = prepare(write_pairs(tmp_path / "pairs.jsonl"), run.parent / "data", format=FORMAT).out
    write_format(FORMAT, record_run(run.parent / "sft", "sft", data=data))
    (run.parent / "sft" / "model").mkdir()
    edit(run / "model" / "tokenizer_config.json", tokenizer_file=str(run / "model" / "tokenizer.json"))
    demo, out = run.parent.rename(tmp_path / "moved"), tmp_path / "out"
    with HubStandIn() as hub:
        command, env = ["export", demo, "--out", out, "--push-to-hub", "me/judge", "--json"], hub.env(tmp_path)
        hub.refuse["/commit/"] = 403
        assert "only pushes" in rubric_rm(*command, env=env, ok=False).stderr
        hub.refuse.clear()
        (out / "notes.txt").write_text("mine")
        result = json.loads(rubric_rm(*command, env=env).stdout)
    repo = hub.repos["model", "me/judge"]
    assert result["unchanged"] and result["step"] == 4 and result["url"].endswith("me/judge") and repo.private
    assert set(repo.files) - {".gitattributes"} == {path.name for path in out.iterdir()} - {"notes.txt"}
    assert not [
        name for name, body in repo.files.items() if str(tmp_path.parent).encode() in body or b"hunter2" in body
    ]
    assert torch.equal(logits(out), logits(demo / "grpo" / "model"))
    card = (out / "README.md").read_text()
    for fact in ("base_model: org/base", "`my_sft`", "`my_ppo`", "0123456789abcdef", FORMAT.prompt_hash, "`0.11.2`"):
        assert fact in card
    assert "templated from the labels" in card and "| `--actor.adam.lr` | `1e-6` |" in card
    assert "| Accuracy | 0.0% | 75.0% | 40.0% at step 4 |" in card


def test_the_cards_own_examples_run(run, tmp_path):
    out = export(run, tmp_path / "out").out
    code = "\n".join(re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL))
    code = code.replace('load("MODEL"', 'load("MODEL", max_new_tokens=4').replace("4096", "4")
    names = {}
    exec(code.replace("MODEL", str(out)), names)
    assert names["judge"].format == FORMAT and names["result"].text
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]


def test_the_card_names_the_teacher_of_distilled_targets(run, tmp_path):
    with ScriptedServer(prefers_good, ["org/teacher"]) as server, Judge.load(server.url) as teacher:
        data = distill(write_pairs(tmp_path / "pairs.jsonl", 4), teacher, tmp_path / "traces", format=FORMAT).out
    edit(run / "run.json", trainer="sft", data=[str(data)])
    card = (export(run, tmp_path / "out").out / "README.md").read_text()
    assert "| Targets | written by a teacher model (`org/teacher`) |" in card


def test_what_training_left_behind_is_undone(run, tmp_path):
    model = run / "model"
    assert json.loads((model / "tokenizer.json").read_text())["truncation"]
    # A base model ends on <|endoftext|>, while its chat template closes turns with <|im_end|>.
    edit(model / "tokenizer_config.json", eos_token="<|endoftext|>")
    edit(model / "config.json", eos_token_id=0)
    edit(model / "generation_config.json", eos_token_id=0, repetition_penalty=1.05)
    out = export(run, tmp_path / "out").out
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert loaded.config.use_cache and loaded.generation_config.eos_token_id == [0, 2]
    assert "repetition_penalty" not in (out / "generation_config.json").read_text()
    assert json.loads((out / "tokenizer.json").read_text())["truncation"] is None
    assert not json.loads((model / "config.json").read_text())["use_cache"]


def test_a_step_of_an_unfinished_run(run, tmp_path):
    shutil.rmtree(run / "model")
    edit(run / "run.json", finished=False)
    for step, message in ((None, "has not finished"), (3, "no model of step 3")):
        with pytest.raises(RubricRMError, match=f"{message}.*--step with one of 2"):
            export(run, tmp_path / "out", step=step)
    out = export(run, tmp_path / "out", step=2).out
    assert torch.equal(logits(out), logits(run / "checkpoints" / "global_step2_hf"))
    assert "| Accuracy | 0.0% | 25.0% | 20.0% at step 2 |" in (out / "README.md").read_text()


def test_a_copy_exports_its_own_sharded_model(run, tiny_model, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "model" / "model.safetensors").unlink()
    trained(tiny_model, 5).bfloat16().save_pretrained(copy / "model", max_shard_size="100KB")
    out = export(copy, tmp_path / "out").out
    assert len(list(out.glob("*.safetensors"))) > 1 and torch.equal(logits(out), logits(copy / "model"))


@pytest.mark.parametrize("safetensors", [True, False])  # under ZeRO-3, OpenRLHF writes adapter_model.bin
def test_an_adapter_is_merged(safetensors, tiny_model, tmp_path):
    peft = pytest.importorskip("peft")
    base = shutil.copytree(tiny_model, tmp_path / "base")
    run = record_run(tmp_path / "run", "sft", model=base)
    write_format(FORMAT, run)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    save_like_openrlhf(model, tiny_model, run / "model")
    if not safetensors:
        torch.save(peft.get_peft_model_state_dict(model), run / "model" / "adapter_model.bin")
        (run / "model" / "adapter_model.safetensors").unlink()
    out = export(run, tmp_path / "out").out
    assert torch.allclose(logits(out), model(TOKENS).logits, atol=1e-4)
    assert not torch.allclose(logits(out), logits(base), atol=1e-2)
    assert not list(out.glob("adapter*")) and not any(str(base).encode() in p.read_bytes() for p in out.iterdir())
    assert Judge.load(out).format == FORMAT
    shutil.rmtree(base)
    with pytest.raises(RubricRMError, match="--base-model"):
        export(run, tmp_path / "again")
    assert torch.equal(logits(export(run, tmp_path / "again", base_model=str(tiny_model)).out), logits(out))


def test_nothing_is_replaced_unasked(run, tmp_path):
    out = export(run, tmp_path / "out").out
    (out / "README.md").write_text("My own card")
    assert export(run, out, overwrite=True).unchanged and (out / "README.md").read_text() == "My own card"
    with pytest.raises(RubricRMError, match="--overwrite"):
        export(run, out, step=2)
    (out / "notes.txt").write_text("mine")
    for folder in (out, run, run / "model"):
        with pytest.raises(RubricRMError, match="no part of an export"):
            export(run, folder, step=2, overwrite=True)
    (out / "notes.txt").unlink()
    assert torch.equal(
        logits(export(run, out, step=2, overwrite=True).out), logits(run / "checkpoints/global_step2_hf")
    )
    edit(out / "export.json", version=2)
    with pytest.raises(RubricRMError, match="newer"):
        export(run, out, overwrite=True)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json", "chat_template.jinja"])
def test_a_half_saved_model_leaves_the_earlier_export(name, run, tmp_path):
    out = export(run, tmp_path / "exports" / "out", step=2).out
    before, path = {p.name: p.read_bytes() for p in out.iterdir()}, run / "model" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(RubricRMError, match="Cannot read the model"):
        export(run, out, overwrite=True)
    assert {p.name: p.read_bytes() for p in out.iterdir()} == before and list(out.parent.iterdir()) == [out]


def test_a_dpo_model_is_no_judge_and_an_unrecorded_format_is_not_guessed(run, tmp_path):
    (run / "judge_format.json").unlink()
    assert "recorded no judge format" in export(run, tmp_path / "judge").warnings[0]
    edit(run / "run.json", trainer="dpo")
    done = export(run, tmp_path / "policy")
    assert not done.warnings and "Judge" not in (done.out / "README.md").read_text()
    assert not list(tmp_path.glob("*/judge_format.json"))


def test_public_only_when_asked(run, tmp_path, monkeypatch):
    with HubStandIn() as hub:
        hub.connect(monkeypatch, tmp_path)
        push_export(export(run, tmp_path / "out").out, "me/judge", private=False)
        with pytest.raises(RubricRMError, match="is public"):
            push_export(tmp_path / "out", "me/judge")
        assert Judge.load("me/judge").format == FORMAT


def test_an_audits_warning_is_named_unless_the_step_came_before_the_fault(run, tmp_path):
    edit(run / "run.json", trainer="dpo")
    audited = {"best_step": 2, "last_step": 4, "findings": {"score_falls": "The score fell."}}
    (run / "audits.json").write_text(json.dumps({"version": 1, "audits": {"audit": audited}}))
    assert export(run, tmp_path / "last").warnings == ["Warning: The audit in audit found a fault. The score fell."]
    assert export(run, tmp_path / "best", step=2).warnings == []


def test_a_graders_card_shows_how_to_grade_and_says_that_a_model_gave_its_labels(run, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "grader_data.json").write_text(json.dumps({"labels": "model-labelled"}))
    edit(run / "run.json", data=[str(data)])
    write_format(get_format("criteria"), run)
    card = (export(run, tmp_path / "out").out / "README.md").read_text()
    assert 'Grader.load("MODEL").grade(' in card and "| Labels | model-labelled" in card
    assert "compare(" not in card and "format.messages" not in card


def test_a_rubric_writer_keeps_its_format(run, tmp_path):
    edit(run / "run.json", flags=json.loads((run / "run.json").read_text())["flags"] | {"judge": ["judges/mine"]})
    write_format(get_format("shared-rubric-compact"), run)
    done = export(run, tmp_path / "out")
    assert done.format == get_format(str(done.out)).name == "shared-rubric-compact"
    assert "# Rubric writer" in (done.out / "README.md").read_text()


def test_the_first_releases_run_is_exported_with_its_figures(tiny_model, tmp_path):
    run = shutil.copytree(REPOSITORY / "tests/stored/v1/run", tmp_path / "run")
    shutil.copytree(tiny_model, run / "model")
    done = export(run, tmp_path / "out")
    assert (done.step, done.format, done.warnings) == (3, "rubric-compact", [])
    assert "| Accuracy | 37.5% | 40.6% |" in (done.out / "README.md").read_text()
