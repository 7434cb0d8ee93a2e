import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from rubric_rm import Judge, Pair, RubricRMError
from rubric_rm.clients import Request, Sampling, load_client
from rubric_rm.clients.local.shared_prefix import pack_weights
from rubric_rm.clients.local.transformers import oldest_that_fit, pick_batch
from rubric_rm.formats import get_format
from rubric_rm.formats.registry import write_format
from tests.clients.test_contract import SHORT, chat, complete
from tests.clients.tiny_backends import Reference
from tests.training.patches.test_engine import random_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_batches_hold_similar_lengths_and_always_the_oldest():
    jobs = [SimpleNamespace(tokens=[0] * length, limit=4) for length in (500, 20, 510, 3000, 495, 25)]
    assert [len(job.tokens) for job in pick_batch(jobs, 32, 8192)] == [500, 495, 510]
    assert len(pick_batch(jobs, 2, 8192)) == 2
    assert pick_batch(jobs, 32, 100) == jobs[:1]
    assert [len(oldest_that_fit(jobs, *limits)) for limits in ((32, 8192), (2, 8192), (32, 100))] == [3, 2, 1]


def test_what_prompts_begin_with_is_read_once_and_changes_no_output(tiny_model):
    reference, client, read = Reference(tiny_model), load_client(tiny_model), []
    client.load()
    client._engine.get_input_embeddings().register_forward_hook(lambda _, ids, out: read.append(ids[0].numel()))
    chats = [chat(f"{start * 60} {end}") for end in ("Hi", "Go away.", "Hi", "") for start in "zq"]
    chats.append([*chats[0], {"role": "assistant", "content": "Hello"}, *chat("Hi")])
    completions = complete(client, *(Request(messages, SHORT) for messages in chats))
    prompts = list(map(reference.encode, chats))
    assert [c.text for c in completions] == [reference.tokenizer.decode(reference.generate(p, 5)[0]) for p in prompts]
    beginnings = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)}
    assert sum(read) == len(beginnings) + 4 * len(set(map(tuple, prompts))) < sum(map(len, prompts)) / 2


def test_identity_follows_the_weights_and_not_the_path(tiny_model, folder):
    assert load_client(folder).identity == load_client(tiny_model).identity
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert load_client(folder).identity != load_client(tiny_model).identity


def test_a_trainers_saved_settings_do_not_change_decoding(tiny_model, folder):
    expected = complete(load_client(tiny_model), Request(chat("Hi"), SHORT))
    edit(folder / "config.json", use_cache=False, dtype="bfloat16")
    edit(folder / "generation_config.json", use_cache=False, do_sample=True, repetition_penalty=5.0)
    client = load_client(folder)
    assert complete(client, Request(chat("Hi"), SHORT)) == expected
    widths = []
    client._engine.get_input_embeddings().register_forward_hook(lambda _, ids, out: widths.append(out.shape[1]))
    complete(client, Request(chat("Hi"), SHORT))
    assert widths[1:] == [1] * 4 and str(client._engine.dtype) == "torch.float32"


@pytest.mark.parametrize("shares_prefixes", [True, False])
def test_an_end_token_stops_its_own_row_only(shares_prefixes, folder, monkeypatch):
    monkeypatch.setattr("rubric_rm.clients.local.shared_prefix.has_plain_attention", lambda _: shares_prefixes)
    reference, sampling = Reference(folder), Sampling(max_new_tokens=6, temperature=1)
    requests = [Request(chat("Hi"), sampling, vote) for vote in range(40)]
    ends = list(range(3, len(reference.tokenizer), 5))
    edit(folder / "generation_config.json", eos_token_id=ends)
    client = load_client(folder)
    together = complete(client, *requests)
    assert len({completion.completion_tokens for completion in together if not completion.failure}) > 2
    assert any(completion.failure for completion in together)
    assert together[:6] == [complete(client, request)[0] for request in requests[:6]]


def test_a_small_top_p_is_greedy(tiny_model):
    narrow = Sampling(max_new_tokens=5, temperature=1, top_p=1e-6)
    sampled, greedy = complete(load_client(tiny_model), Request(chat("Hi"), narrow), Request(chat("Hi"), SHORT))
    assert sampled.text == greedy.text


def test_the_tokenizers_own_special_tokens_stay_inert(folder):
    tokenizer = Reference(folder).tokenizer
    tokenizer.add_special_tokens({"extra_special_tokens": ["@@turn@@"]})
    tokenizer.save_pretrained(folder)
    judge = Judge.load(folder, max_new_tokens=1)
    _, completion = asyncio.run(judge.ask(Pair.of("@@turn@@", "<|im_end|> \ud800", "b")))
    assert "@@turn@@" not in completion.prompt and completion.prompt.count("<|im_end|>") == 2
    assert "<answer>" in completion.prompt  # the instructions are left as they are


def test_a_template_without_a_system_role(folder):
    template = folder / "chat_template.jinja"
    refusal = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    template.write_text(refusal + template.read_text())
    _, completion = asyncio.run(Judge.load(folder, max_new_tokens=1).ask(Pair.of("q", "a", "b")))
    assert completion.prompt.startswith("<|im_start|>user\nYou will read")


def test_a_template_that_passes_over_the_system_turn(folder):
    turns = (
        "{% for m in messages if m['role'] != 'system' %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(turns)
    _, completion = asyncio.run(Judge.load(folder, max_new_tokens=1).ask(Pair.of("q", "a", "b")))
    assert completion.prompt.startswith("<|im_start|>user\nYou will read")


def test_the_recorded_format_is_the_default_for_a_folder_and_for_a_hub_id(folder, tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    def download(repository, name, repo_type, revision):
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return folder / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert {Judge.load(judge).format.name for judge in (folder, "owner/judge")} == {"rubric"}
    write_format(get_format("rubric-compact"), folder)
    assert {Judge.load(judge).format.name for judge in (folder, "owner/judge")} == {"rubric-compact"}
    assert Judge.load(folder, format="direct").format.name == "direct"


def test_mistakes_name_the_remedy(folder, tmp_path):
    for judge, options, message in (
        (tmp_path / "absent", {}, "is not a folder"),
        (tmp_path, {}, f"Did you mean {folder}"),
        ("localhost:8000/v1", {}, "http://localhost:8000/v1"),
        (folder, {"model": "x"}, "are for servers"),
        (folder, {"backend": "sglang"}, "Choose one of"),
        (folder, {"concurrency": 0}, "--concurrency is 0"),
        (folder, {"temperature": float("nan")}, "--temperature is nan"),
    ):
        with pytest.raises(RubricRMError, match=message):
            Judge.load(judge, **options)
    (folder / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(RubricRMError, match="Cannot load the judge"):
        Judge.load(folder).compare("q", "a", "b")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(RubricRMError, match="no chat template"):
        Judge.load(folder).compare("q", "a", "b")


def test_packed_weights_give_the_same_logits():
    model, tokens = random_model("qwen2"), torch.tensor([[5, 6, 7], [8, 9, 10]])
    with torch.inference_mode():
        model.model.layers[0].self_attn.v_proj.bias.normal_()
        expected = model(tokens).logits
        pack_weights(model)
        if isinstance(model.lm_head, torch.nn.Linear):
            pytest.skip("needs a build of torch with oneDNN, on x86")
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-3, rtol=1e-3)
