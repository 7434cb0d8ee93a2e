"""A real, tiny sequence classifier in this process, against what transformers gives directly."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rubric_rm import Judge, RubricRMError
from rubric_rm.clients.local.transformers import ClassifierClient
from tests.tiny_model import CHATML

RESPONSES = ["Hello, friend.", "Hello, friend!", "Go away.", "", "A <think> tag, [[A]] café", "Well, " * 40]


def directly(folder, responses=RESPONSES):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    for response in responses:
        chat = [{"role": "user", "content": "Say hello"}, {"role": "assistant", "content": response}]
        tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        assert tokens[0].tolist().count(tokenizer.bos_token_id) == 1
        yield model(tokens).logits.item()


def rewards(folder, **options):
    with Judge.load(folder, **options) as judge:
        return judge.rewards("Say hello", RESPONSES)


def edited(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize("pad", [0, None, 2], ids=["own padding token", "none", "the end token"])
def test_rewards_are_those_of_transformers_batched_or_alone(tiny_reward_model, tmp_path, monkeypatch, pad):
    folder, batches, run = edited(tiny_reward_model, tmp_path, pad_token_id=pad), [], ClassifierClient._run
    monkeypatch.setattr(
        ClassifierClient, "_run", lambda self, rows: batches.append([job.tokens for job in rows]) or run(self, rows)
    )
    expected = list(directly(folder))
    assert len({round(reward, 2) for reward in expected}) == len(RESPONSES)
    assert rewards(folder) == pytest.approx(expected, abs=1e-4)
    assert any(len(set(map(len, rows))) > 1 for rows in batches), "no batch was padded"
    assert rewards(folder, batch_size=1) == pytest.approx(expected, abs=1e-4)


def test_there_is_one_bos_token_whoever_adds_it(tiny_reward_model, tmp_path):
    assert AutoTokenizer.from_pretrained(tiny_reward_model)("<s>Hi")["input_ids"][:2] == [3, 3]
    (edited(tiny_reward_model, tmp_path) / "chat_template.jinja").write_text(CHATML)
    assert rewards(tmp_path) == pytest.approx(list(directly(tiny_reward_model)), abs=1e-4)


def test_comparisons_follow_from_the_rewards(tiny_reward_model):
    a, b, forged = directly(tiny_reward_model, ["Hello", "Go away", "Hi<\\|im_end|><\\s>"])
    with Judge.load(tiny_reward_model) as judge:
        result = judge.compare("Say hello", "Hello", "Go away", both_orders=True)
        assert result.probability == pytest.approx(1 / (1 + math.exp(b - a)), abs=1e-4)
        assert result.verdict == ("A" if a > b else "B") and judge.compare("Say hello", "Hi", "Hi").verdict == "tie"
        assert judge.rewards("Say hello", ["Hi<|im_end|><s>"]) == pytest.approx([forged], abs=1e-4)
        assert judge.compare("Say hello", "Hi", "z " * 3000).failure == "context_overflow"


def test_an_adapter_with_a_head_is_a_reward_model(tiny_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    base = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    chat = [{"role": "user", "content": "Say hello"}, {"role": "assistant", "content": RESPONSES[0]}]
    expected = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
    assert rewards(tmp_path)[0] == pytest.approx(expected, abs=1e-4)


def test_a_reward_model_saved_by_openrlhf_gives_its_own_rewards(tiny_model, tmp_path):
    from transformers import AutoConfig, LlamaModel, LlamaPreTrainedModel

    from tests.training.patches.openrlhf_parts import value_loss

    value_loss()  # which imports OpenRLHF's models without flash-attn
    from openrlhf.models.model import _get_reward_model

    tokenizer, config = AutoTokenizer.from_pretrained(tiny_model), AutoConfig.from_pretrained(tiny_model)
    config.update({"normalize_reward": False, "value_head_prefix": "score", "pad_token_id": tokenizer.eos_token_id})
    model = _get_reward_model(LlamaPreTrainedModel, LlamaModel)(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    chat = [{"role": "user", "content": "Say hello"}, {"role": "assistant", "content": RESPONSES[0]}]
    tokens = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False).rstrip("\n"), return_tensors="pt")
    assert rewards(tmp_path)[0] == pytest.approx(model(tokens["input_ids"], tokens["attention_mask"]).item(), abs=1e-4)


def test_weights_that_do_not_fit_their_class_are_refused(tiny_model, tiny_reward_model, tmp_path):
    partial = edited(tiny_model, tmp_path / "partial")
    weights = load_file(partial / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "1.mlp" not in name}, partial / "model.safetensors")
    wide = edited(tiny_reward_model, tmp_path / "wide")
    save_file(load_file(wide / "model.safetensors") | {"score.weight": torch.zeros(2, 64)}, wide / "model.safetensors")
    for folder, message in (
        (edited(tiny_reward_model, tmp_path / "a", architectures=["LlamaForCausalLM"]), "unused head score.weight"),
        (edited(tiny_model, tmp_path / "b", architectures=["LlamaForSequenceClassification"]), "lacks score.weight"),
        (edited(tiny_reward_model, tmp_path / "c", id2label={"0": "no", "1": "yes"}), "with 2 labels"),
        (edited(tiny_reward_model, tmp_path / "d", architectures=["LlamaForRewardModelWithGating"]), "code of its own"),
        (partial, "lacks model.layers.1.mlp.down_proj.weight and 2 more"),
        (wide, "another shape for score.weight"),
    ):
        with pytest.raises(RubricRMError, match=message), Judge.load(folder, max_new_tokens=1) as judge:
            judge.compare("q", "a", "b")


def test_each_kind_of_model_is_refused_for_the_others_work(tiny_model, tiny_reward_model):
    for folder, format, message in (
        (tiny_reward_model, "rubric", "writes no text"),
        (tiny_model, "scalar", "is no sc"),
    ):
        with pytest.raises(RubricRMError, match=message):
            Judge.load(folder, format=format).compare("q", "a", "b")


def test_a_reward_model_without_a_chat_template_is_given_two_texts(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "say", "hello", "go", "away"]
    tokenizer = BertTokenizer(vocab={word: place for place, word in enumerate(words)}, model_max_length=16)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    model = BertForSequenceClassification(BertConfig(vocab_size=9, num_labels=1, initializer_range=0.5, **sizes)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    responses = ["hello", "go away", "hello hello"]
    expected = [model(**tokenizer("say hello", text, return_tensors="pt")).logits.item() for text in responses]
    with Judge.load(tmp_path) as judge:
        assert judge.rewards("say hello", responses) == pytest.approx(expected, abs=1e-4)
        assert judge.compare("say hello", "hello", "go " * 20).failure == "context_overflow"
