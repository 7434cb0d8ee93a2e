"""A policy's prompt files: what `train` says of them, and what OpenRLHF's own dataset then holds."""

import gzip
import json
from datetime import date
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rubric_rm import RubricRMError
from rubric_rm.training.launch import train as launch
from rubric_rm.training.patches import driver
from rubric_rm.training.patches.table import Options
from rubric_rm.training.plan.prompts import open_prompts, write_prompts
from tests.scripted_server import ScriptedServer

ASKED = [{"role": "user", "content": "Hi"}]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def dry_run(tiny_model, tmp_path):
    def run(recipe, text, *flags, name="rows.jsonl", **options):
        (tmp_path / name).write_text(text)
        said = []
        options.update(model=tiny_model, data=tmp_path / name, out=tmp_path / "run", dry_run=True, notify=said.append)
        command = launch.train(recipe, flags=["--judge", judge.url, *map(str, flags)], **options).command
        return " ".join(command), "\n".join(said)

    # A dry run puts one trial question to the judge, of whichever kind its reward asks.
    with ScriptedServer(lambda _: "Hm.") as judge:
        yield run


def read(path, input_key="prompt", label_key="reference"):
    """The prompts and labels that OpenRLHF's dataset is handed."""
    flags = {"reward.remote_url": ["verifier"], "data.input_key": [input_key], "data.label_key": [label_key or ""]}
    flags |= {"data.apply_chat_template": [], "data.prompt_dataset": [str(path)]}
    write_prompts(flags, path.parent, open_prompts(flags, str(path), None))
    with mock.patch.dict("os.environ", Options(policy_prompts=str(path.parent)).as_variable()):
        rows = driver.load_samples(None, None, ("json",), {"data_files": "train-0.jsonl"})
    keys, dataset, handed = (
        SimpleNamespace(input_key=input_key, label_key=label_key, image_key="images"),
        mock.Mock(),
        [],
    )
    arguments = (rows, None, SimpleNamespace(args=SimpleNamespace(data=keys)))
    driver.unpack_samples(lambda rows, *_: handed.extend(rows), dataset, arguments, {})
    return [(row[input_key], label) for row, label in zip(handed, dataset.labels, strict=True)]


@pytest.mark.parametrize(
    ("name", "text", "references"),
    [
        ("a.jsonl", lines({"prompt": "Q", "reference": "2021-03-11"}), ["2021-03-11"]),
        ("a.jsonl", lines({"prompt": "Q", "reference": ["2021-03-11T08:00:00"]}), [["2021-03-11T08:00:00"]]),
        ("a.jsonl", lines(*({"prompt": "Q", "reference": x} for x in (1, 2.5, "x", 10**30))), [1, 2.5, "x", 10**30]),
        ("a.json", '[{"prompt": "Q", "reference": 3.10},\n {"prompt": "Q", "reference": 1e3}]', ["3.10", "1e3"]),
        ("a.csv", "\ufeffprompt,reference\r\nQ,007\r\nQ,1.50\r\nQ,NA\r\nQ,TRUE\r\n", ["007", "1.50", "NA", "TRUE"]),
        ("a.csv", "prompt,reference\nQ,7\nQ,2.5\n", [7, 2.5]),
    ],
)
def test_references_stay_as_they_were_written(name, text, references, tmp_path):
    (tmp_path / name).write_text(text)
    assert repr([label for _, label in read(tmp_path / name)]) == repr(references)


def test_a_stored_date_is_its_iso_text(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"q": "Q", "a": {"b": [date(2021, 3, 11)]}}]), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", "q", "a.b.0") == [("Q", "2021-03-11")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,reference\nCafé?,007\n".encode("utf-16")),
        ("a.csv", "prompt;reference\nCafé?;007\n".encode()),
        ("a.tsv", "prompt\treference\nCafé?\t007\n".encode()),
        ("a.jsonl.gz", gzip.compress(lines({"prompt": "Café?", "reference": "007"}).encode())),
        ("a.json", json.dumps({"data": [{"question": "Café?", "reference": "007"}]}).encode()),
    ],
)
def test_a_policy_takes_the_files_that_other_commands_read(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == [("Café?", "007")]


@pytest.mark.parametrize(
    "text", ["  Indented\n", '{"a": 1}', "[1, 2]", "Say <think> or </think>.", "Human: hi", "Write <|im_end|>."]
)
def test_a_prompts_text_is_left_as_it_is(text, tmp_path):
    chat = [{"role": "system", "content": text}, {"role": "user", "content": text}]
    (tmp_path / "a.jsonl").write_text(lines(*({"prompt": prompt, "reference": "1"} for prompt in (text, chat))))
    assert read(tmp_path / "a.jsonl") == [(text, "1"), (chat, "1")]


def test_a_label_stays_out_of_the_prompt_whatever_its_column_is_called(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines({"prompt": "Hi", "context": "The answer is 4."}))
    assert read(tmp_path / "a.jsonl", label_key="context") == [("Hi", "The answer is 4.")]


def test_a_system_prompt_reaches_the_policy_and_an_unread_column_is_named(dry_run, tmp_path):
    row = {"system": "Be brief.", "prompt": "Hi", "reference": "Hello", "retrieved": "The guest is called Ann. " * 9}
    _, said = dry_run("policy_dapo_verifier", lines(*[row] * 8))
    assert "retrieved" in said and "'reference'" not in said
    assert read(tmp_path / "rows.jsonl")[0][0] == [{"role": "system", "content": "Be brief."}, *ASKED]


@pytest.mark.parametrize(
    ("recipe", "row", "flags", "found"),
    [
        (
            "policy_dapo_verifier",
            {"prompt": ASKED, "reward_model": {"ground_truth": "2"}},
            [],
            "reward_model.ground_truth",
        ),
        ("policy_grpo", {"responses_create_params": {"input": ASKED}}, [], "responses_create_params.input"),
        ("policy_grpo", {"prompt": "Hi", "expected_answer": "2"}, ["--remote_rm_url", "verifier"], "expected_answer"),
    ],
)
def test_verls_and_gyms_fields_are_found_and_named(recipe, row, flags, found, dry_run):
    command, said = dry_run(recipe, lines(*[row] * 8), *flags)
    assert f"_key {found}" in command and f"_key {found}." in said


def test_fields_are_named_with_dots_in_rows_that_are_not_alike(dry_run, tmp_path):
    rows = [{"task": {"text": "Hi", "answers": [answer]}, "extra": answer} for answer in (1, "x", [2], {"a": 3})] * 2
    flags = ["--data.input_key", "task.text", "--data.label_key", "task.answers.0"]
    assert "Reading the data" not in dry_run("policy_dapo_verifier", lines(*rows), *flags)[1]
    assert read(tmp_path / "rows.jsonl", *flags[1::2])[:3] == [("Hi", 1), ("Hi", "x"), ("Hi", [2])]


def test_a_gym_request_keeps_its_instructions_tools_and_calls(dry_run, tmp_path):
    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "function_call", "name": "look", "arguments": '{"at": 1}'},
        {"type": "function_call_output", "output": "rain"},
    ]
    requests = [{"input": items, "instructions": "Be brief.", "tools": [{"name": "look"}]}, {"input": "Hi"}]
    _, said = dry_run("policy_grpo", lines(*({"responses_create_params": request} for request in requests * 4)))
    assert "leaves out the prompts' tool calls" in said
    (first, _), (second, _), *_ = read(tmp_path / "rows.jsonl", "responses_create_params.input", None)
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": 1}}}
    assert second == "Hi" and first == [
        {"role": "system", "content": 'Be brief.\n\nTools: [{"name": "look"}]\n\nBe kind.'},
        ASKED[0],
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "rain"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines({"task": {"text": "Hi"}}) * 8, "no column 'reference', only task.text. Name the right one with --data"),
        (lines({"tusk": "Hi", "reference": "1"}) * 8, "line 1: There is no prompt.*--data.input_key"),
        (lines({"prompt": "Hi", "reference": "1"}) * 7 + lines({"prompt": "Hi"}), "line 8: The reference is None"),
        (lines({"prompt": "Hi", "reference": "1"}) * 7 + lines({"reference": "1"}), "line 8: There is no prompt"),
        (lines({"prompt": "Hi", "reference": "1"}) + '{"prompt": Hi}', "rows.jsonl, line 2"),
        (lines("Hi"), "line 1: The row is 'Hi'"),
        ("", "has no rows"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(text, message, dry_run):
    with pytest.raises(RubricRMError, match=message):
        dry_run("policy_dapo_verifier", text)


def test_the_run_says_which_of_the_recipes_settings_a_file_replaces(dry_run, tmp_path):
    rows, config = lines({"prompt": "Hi"}) * 128, tmp_path / "judge.yaml"
    config.write_text("answer_bonus: 0.1")
    _, said = dry_run("policy_grpo", rows, "--judge.config", config, device="gpu")
    assert (
        "the recipe's --judge.replicas 4 (now 1), --judge.judge_timeout_s 1800 (now 540), "
        "--judge.judge_request_timeout_s 270 (now None), --judge.comparison_strategy swiss (now circular)."
    ) in said
    config.write_text("comparison_strategy: swiss")
    kept = "--judge.replicas", 1, "--judge.judge_timeout_s", 1800, "--judge.judge_request_timeout_s", 270
    assert "replaces" not in dry_run("policy_grpo", rows, "--judge.config", config, *kept, device="gpu")[1]
