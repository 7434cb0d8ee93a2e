import json
import runpy
import sys

import datasets
import pytest

from rubric_rm import RubricRMError
from rubric_rm.data import prepare, push_dataset
from rubric_rm.hub import push_folder
from rubric_rm.readers import list_splits, read_pairs
from tests.conftest import REPOSITORY
from tests.data import look_alikes
from tests.data.look_alikes import jsonl, parquet_bytes, plain, stored_rows
from tests.hub_stand_in import TOKEN, HubStandIn

SHARD = "data/train-00000-of-00001.parquet"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HubStandIn() as hub:
        hub.connect(monkeypatch, tmp_path)
        yield hub


@pytest.fixture
def prepared(tmp_path):
    return prepare(jsonl(tmp_path / "pairs.jsonl", plain(40)), tmp_path / "out", seed=7).out


@pytest.mark.parametrize(
    ("script", "format", "pairs"),
    [
        ("skywork_llama", "rubric", 120),
        ("skywork_llama_sft", "direct", 120),
        ("skywork_qwen", "rubric", 120),
        ("skywork_filtered", "rubric", 90),
        ("rm_r1_mix", "classify", 90 + 20 + 10),
    ],
)
def test_a_recipe_reads_the_hub_pushes_and_loads_back(script, format, pairs, hub, tiny_model, tmp_path, monkeypatch):
    hub.add("Skywork/Skywork-Reward-Preference-80K-v0.2", {SHARD: parquet_bytes(look_alikes.skywork(120))})
    hub.add("Vezora/Code-Preference-Pairs", {SHARD: parquet_bytes(look_alikes.code_pairs(20))})
    hub.add("xinlai/Math-Step-DPO-10K", {SHARD: parquet_bytes(look_alikes.math_steps(10))})
    out = tmp_path / "out"
    monkeypatch.setattr(sys, "argv", [script, f"--out={out}", f"--tokenizer={tiny_model}", "--push-to-hub=me/judge"])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(REPOSITORY / "data_prep" / f"{script}.py"))
    assert end.value.code == 0

    loaded = datasets.load_dataset("me/judge")
    assert {split: rows.to_list() for split, rows in loaded.items()} == {
        split: stored_rows(out, split) for split in ("train", "validation")
    }
    manifest = json.loads((out / "dataset.json").read_text())
    assert (manifest["format"], manifest["pairs"], manifest["warnings"]) == (format, pairs, [])
    everything = json.dumps(stored_rows(out))
    assert not any(trace in everything for trace in ("im_start", "im_end", "And then?", "You write code", "right step"))


def test_a_push_is_private_and_its_card_records_the_run(hub, prepared, tmp_path):
    (prepared / "notes.txt").write_text("not for the Hub")
    assert push_dataset(prepared, "judge") == f"{hub.url}/datasets/me/judge"
    repo = hub.repos["dataset", "me/judge"]
    assert repo.private
    assert {name for name in repo.files if not name.startswith(("data/", "."))} == {
        "README.md",
        "dataset.json",
        "judge_format.json",
    }
    card, prompt_hash = repo.files["README.md"].decode(), json.loads(repo.files["dataset.json"])["prompt_hash"]
    for fact in (
        "`pairs.jsonl`",
        "| format | `rubric` |",
        prompt_hash,
        "| seed | `7` |",
        "| rows read | 40 |",
        "Longer wins",
    ):
        assert fact in card
    assert not any(str(tmp_path).encode() in content for content in repo.files.values())
    assert [row.pair for row in read_pairs("me/judge")] == [row.pair for row in read_pairs(str(prepared))]


def test_a_failed_push_keeps_the_result_and_its_message_gives_the_retry(hub, rubric_rm, tmp_path):
    out, env = tmp_path / "out", hub.env(tmp_path)
    hub.refuse["/commit/"] = 403
    failed = rubric_rm(
        "prepare", jsonl(tmp_path / "p.jsonl", plain(9)), "--out", out, "--push-to-hub", "me/set", ok=False, env=env
    )
    assert "HTTP 403" in failed.stderr
    assert TOKEN not in failed.stderr + failed.stdout
    assert len(stored_rows(out)) == 9
    hub.refuse.clear()
    done = rubric_rm(*failed.stderr.rsplit("rubric-rm ", 1)[1].split(), "--json", env=env)
    assert json.loads(done.stdout)["pairs"] == 9
    assert datasets.load_dataset("me/set", split="train").to_list() == stored_rows(out)


def test_a_push_neither_exposes_nor_replaces_silently(hub, prepared):
    hub.add("me/open", {})
    with pytest.raises(RubricRMError, match="is public"):
        push_dataset(prepared, "me/open")
    assert list(hub.repos["dataset", "me/open"].files) == [".gitattributes"]
    push_dataset(prepared, "me/open", private=False)
    push_dataset(prepared, "me/open", private=False)

    repo = hub.add("me/used", {SHARD: b"earlier work"}, private=True)
    with pytest.raises(RubricRMError, match="other content"):
        push_dataset(prepared, "me/used")
    push_dataset(prepared, "me/used", overwrite=True)
    assert SHARD not in repo.files
    assert "dataset.json" in repo.files


def test_a_model_folder_is_pushed_whole(hub, tiny_model):
    push_folder(tiny_model, "me/model", repo_type="model")
    files = hub.repos["model", "me/model"].files
    assert all(files[path.name] == path.read_bytes() for path in tiny_model.iterdir())


def test_a_wrong_token_names_the_remedy(hub, prepared, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(RubricRMError, match="HF_TOKEN"):
        push_dataset(prepared, "me/set")


def test_a_hub_source_takes_a_config_a_split_and_a_revision(hub):
    card = b"---\nconfigs:\n- config_name: small\n  data_files:\n  - {split: test, path: s.parquet}\n"
    card += b"- config_name: large\n  data_files:\n  - {split: train, path: l.parquet}\n---\n"
    for branch, count in (("main", 2), ("v1", 3)):
        hub.add(
            "org/set",
            {"README.md": card, "s.parquet": parquet_bytes(plain(count)), "l.parquet": parquet_bytes(plain(7))},
            branch=branch,
        )
    assert list_splits("org/set::config=small") == ["test"]
    assert len(list(read_pairs("org/set::config=small", split="test"))) == 2
    assert len(list(read_pairs("org/set::config=small,revision=v1"))) == 3
    assert len(list(read_pairs("org/set::config=large"))) == 7
    for source, cause in (
        ("org/set", "small"),
        ("org/set::config=small,split=dev", "one of: test"),
        ("org/no", "HF_TOKEN"),
    ):
        with pytest.raises(RubricRMError, match=cause):
            read_pairs(source)


def test_local_copies_replace_a_recipes_sources_and_keep_their_options(hub, tiny_model, tmp_path, monkeypatch):
    def run(*copies):
        monkeypatch.setattr(sys, "argv", ["mix", *copies, "--out", str(tmp_path / "out"), f"--tokenizer={tiny_model}"])
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(REPOSITORY / "data_prep/rm_r1_mix.py"))
        return end.value.code

    sets = [look_alikes.skywork(120), look_alikes.code_pairs(20), look_alikes.math_steps(10)]
    copies = [str(jsonl(tmp_path / f"{number}.jsonl", rows)) for number, rows in enumerate(sets)]
    assert "reads 3 sources, and was given 1" in run(copies[0])
    assert run(*copies) == 0
    manifest = json.loads((tmp_path / "out/dataset.json").read_text())
    assert manifest["pairs"] == 90 + 20 + 10 and "count=8000" in manifest["sources"][1]["options"]
