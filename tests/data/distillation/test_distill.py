"""`rubric-rm distill` against scripted teachers on loopback."""

import asyncio
import json
import os
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.data import prepare, push_dataset
from rubric_rm.data.distillation import distill
from rubric_rm.formats import get_format
from rubric_rm.readers import read_pairs
from rubric_rm.store import CallLimitError
from tests.hub_stand_in import HubStandIn
from tests.scripted_server import ScriptedServer, completion, error, judgment, prefers_good


def write_pairs(path, count=40):
    rows = [{"prompt": f"Question {n} here", "chosen": f"good {n}", "rejected": f"bad {n}"} for n in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def number(call):
    return int(call.responses[0].split()[1])


def is_hinted(call):
    return "Private note" in call.shown


def wrong(call):
    return judgment("B" if call.responses[0].startswith("good") else "A")


def misses_every_fourth(call):
    return wrong(call) if number(call) % 4 == 0 and not is_hinted(call) else prefers_good(call)


def rows_of(folder):
    return pq.read_table(folder / "data").to_pylist()


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "pairs.jsonl")


@pytest.fixture
def server():
    with ScriptedServer(misses_every_fourth) as server:
        yield server


@pytest.fixture
def run(server, pairs, tmp_path):
    def run(data=pairs, out="out", judge=None, **options):
        with Judge.load(server.url, retries=0, **(judge or {})) as teacher:
            return distill(data, teacher, tmp_path / out, **options)

    return run


def test_two_teachers_two_passes_and_two_keys(rubric_rm, pairs, tmp_path):
    def first(call):
        misses = {0: wrong(call), 1: wrong(call), 2: wrong(call), 3: "A, I think.", 4: completion("<rubric>", "length")}
        return misses.get(number(call)) or completion(f"Sure!\n```\n{prefers_good(call)}\n```", reasoning="SECRET")

    def second(call):
        verdict = "A" if "Private note: Response A" in call.shown else "B"
        told = judgment(verdict, reasoning=f"I was told that Response {verdict} wins.")
        thinks_of_it = f"<think>The private note says {verdict}.</think>{judgment(verdict, rubric='Second.')}"
        return {0: wrong(call), 1: told}.get(number(call), thinks_of_it)

    out, keys = tmp_path / "out", {"RUBRIC_RM_API_KEY": "first-key-123", "RUBRIC_RM_SECOND_API_KEY": "second-key-123"}
    with ScriptedServer(first, ["/models/one"]) as one, ScriptedServer(second, ["two"]) as two:
        flags = ["--judge", one.url, "--second-teacher", two.url, "--extra-body", '{"api_key": "third-key-123"}']
        done = rubric_rm("distill", pairs, *flags, "--out", out, "--json", env=keys)
    result = json.loads(done.stdout)
    assert "To make: 40 blind calls" in done.stderr
    assert result["kept"] == {"blind": 35, "hinted": 3}
    assert result["dropped"] == {"wrong_verdict": 1, "mentions_hint": 1}
    assert result["first_pass_misses"] == {"wrong_verdict": 3, "malformed": 1, "truncated": 1}
    assert len(one.calls) == 40 and not any(map(is_hinted, one.calls))
    assert sorted(map(number, two.calls)) == [0, 1, 2, 3, 4]
    assert {call.headers["Authorization"] for call in one.calls} == {"Bearer first-key-123"}
    assert {call.headers["Authorization"] for call in two.calls} == {"Bearer second-key-123"}

    rows, blind_prompts = rows_of(out), [call.body["messages"] for call in one.calls]
    passes = [json.loads(line)["pass"] for line in (out / "passes.jsonl").read_text().splitlines()]
    for row, written_in in zip(rows, passes, strict=True):
        expected = judgment(row["winner"][-1].upper(), rubric="Second." if written_in == 2 else "Is correct.")
        assert row["target"] == [{"role": "assistant", "content": expected}]
        assert row["context_messages"] in blind_prompts
    manifest = json.loads((out / "dataset.json").read_text())
    assert manifest["targets"] == "teacher"
    assert [(t["pass"], t["model"], t["calls"]) for t in manifest["teachers"]] == [(1, "one", 40), (2, "two", 5)]
    assert not any(b"key-123" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert "127.0.0.1" not in (out / "README.md").read_text() + json.dumps(manifest)


def test_a_key_stays_with_its_server_and_a_failed_second_teacher_can_be_changed(rubric_rm, server, pairs, tmp_path):
    command = ["distill", pairs, "--judge", server.url, "--out", tmp_path / "out"]
    with ScriptedServer(lambda call: error(401)) as other:
        done = rubric_rm(*command, "--second-teacher", other.url, ok=False, env={"OPENAI_API_KEY": "first-key-123"})
    assert other.calls and not any("Authorization" in call.headers for call in other.calls)
    assert "RUBRIC_RM_SECOND_API_KEY" in done.stderr
    assert "30 blind, 10 from the second pass" in rubric_rm(*command, "--second-teacher-model", "bigger").stdout
    assert [call.body["model"] for call in server.calls] == ["scripted"] * 40 + ["bigger"] * 10


def test_a_killed_run_resumes_without_repeating_a_call(rubric_rm, server, run, pairs, tmp_path):
    async def stalls(call):
        if len(server.calls) > 43:
            await asyncio.sleep(60)
        return misses_every_fourth(call)

    server.script, out = stalls, tmp_path / "killed"
    command = ["distill", pairs, "--judge", server.url, "--out", out, "--concurrency", "1"]
    with subprocess.Popen([sys.executable, "-m", "rubric_rm", *command], stderr=subprocess.DEVNULL) as process:
        while len(server.calls) < 44 and process.poll() is None:
            time.sleep(0.02)
        try:
            with pytest.raises(RubricRMError, match="Another run"):
                run(out="killed", judge={"max_new_tokens": 8192})
        finally:
            process.kill()
    assert not (out / "dataset.json").exists()
    answered, server.script, server.calls = [c.shown for c in server.calls[:43]], misses_every_fourth, []
    result = json.loads(rubric_rm(*command, "--json").stdout)
    estimate = result["estimate"]
    assert (estimate["saved_calls"], estimate["first_pass_calls"], estimate["most_second_pass_calls"]) == (43, 0, 7)
    assert len(server.calls) == 7 and not any(call.shown in answered for call in server.calls)
    assert result["fingerprint"] == run().fingerprint


def test_a_dry_run_makes_no_call_and_no_folder(rubric_rm, server, pairs, tmp_path):
    flags = ["--judge", server.url, "--out", tmp_path / "out", "--share", "0.25", "--dry-run", "--json"]
    estimate = json.loads(rubric_rm("distill", pairs, *flags).stdout)["estimate"]
    assert (estimate["pairs"], estimate["available"], estimate["first_pass_calls"]) == (10, 40, 10)
    assert not server.calls and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"count": 5}, "it has 40 pairs"),
        ({"seed": 1}, "sample_seed"),
        ({"format": "evidence"}, "format"),
        ({"blind_only": True}, "its second pass"),
        ({"judge": {"temperature": 1}}, "temperature"),
        ({"judge": {"model": "other"}}, "teacher was 'scripted"),
    ],
)
def test_other_settings_are_refused(change, named, run, server, tmp_path):
    run()
    before = (tmp_path / "out" / "dataset.json").read_bytes()
    with pytest.raises(RubricRMError, match=f"other settings: .*{named}"):
        run(**change)
    run()
    assert len(server.calls) == 50 and (tmp_path / "out" / "dataset.json").read_bytes() == before


def test_a_larger_sample_reuses_a_smaller_ones_answers(run, server, tmp_path):
    def ids(done):
        return {row["id"] for row in rows_of(done.out)}

    small, large = ids(run(count=10)), ids(run(share=0.5))
    assert sum(not is_hinted(call) for call in server.calls) == 20
    assert small < large and small != ids(run(count=10, seed=1, out="other"))


def test_a_capped_run_goes_on_where_it_stopped(run, server):
    with pytest.raises(CallLimitError):
        run(max_calls=45)
    done = run()
    assert (done.calls, done.reused, len(server.calls), done.kept) == (5, 45, 50, {"blind": 30, "hinted": 10})


def test_a_prepared_folder_gives_its_format_and_both_orders_but_not_its_held_out_pairs(run, server, pairs, tmp_path):
    data = prepare(pairs, tmp_path / "data", format="rubric-compact", both_orders=True, validation=0.25).out
    done = run(data)
    assert (done.estimate.format, done.estimate.pairs, done.estimate.rows) == ("rubric-compact", 30, 60)
    assert {row.pair for row in read_pairs(str(done.out))} == {row.pair for row in read_pairs(str(data), split="train")}
    held_out = {int(row.pair.a[0].content.split()[1]) for row in read_pairs(str(data), split="validation")}
    assert held_out and not held_out & set(map(number, server.calls))


def test_the_better_response_is_not_always_shown_first(run, tmp_path):
    done = run(write_pairs(tmp_path / "many.jsonl", 600), blind_only=True)
    rows = rows_of(done.out)
    assert 0.43 < sum(row["winner"] == "model_a" for row in rows) / len(rows) < 0.57


def test_a_lone_test_split_has_to_be_asked_for(run, tmp_path):
    (tmp_path / "set").mkdir()
    write_pairs(tmp_path / "set" / "test.jsonl", 4)
    with pytest.raises(RubricRMError, match="--split test"):
        run(tmp_path / "set")
    assert run(tmp_path / "set", split="test").estimate.pairs == 4


def test_lost_calls_are_asked_again_blind(run, server):
    server.script = lambda call: error(503) if number(call) == 1 else misses_every_fourth(call)
    done = run()
    assert done.dropped == {"unreachable": 1} and "same command" in done.warnings[0]
    server.script, server.calls = misses_every_fourth, []
    assert run().kept == {"blind": 30, "hinted": 10}
    assert len(server.calls) == 1 and len(rows_of(done.out)) == 40


@pytest.mark.parametrize(("answer", "message"), [(lambda: error(503), "unreachable"), (lambda: "Hm.", "could be read")])
def test_a_useless_teacher_is_not_paid_to_the_end(answer, message, run, server, tmp_path):
    server.script = lambda call: answer()
    with pytest.raises(RubricRMError, match=message):
        run(write_pairs(tmp_path / "many.jsonl", 400))
    assert len(server.calls) < 150 and not (tmp_path / "out" / "dataset.json").exists()


def test_a_teacher_that_favours_one_side_is_warned_of(run, server, tmp_path):
    server.script = lambda call: judgment("A")
    done = run(write_pairs(tmp_path / "many.jsonl", 140), blind_only=True)
    assert len(server.calls) == 140 and "100% of the kept traces choose A" in done.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 12}, "from 0 to 1"),
        ({"share": float("nan")}, "--share"),
        ({"count": 0}, "--limit"),
        ({"count": 1, "share": 0.5}, "Keep one"),
        ({"format": "direct"}, "sft_direct"),
        ({"max_tokens": 10}, "--tokenizer"),
        ({"out": "."}, "holds other files"),
        ({"out": "pairs.jsonl"}, "is a file"),
    ],
)
def test_mistakes_are_found_before_any_call(options, message, run, server):
    with pytest.raises(RubricRMError, match=message):
        run(**options)
    assert not server.calls


def test_a_newer_folder_is_refused(run, tmp_path):
    run(count=2)
    (tmp_path / "out" / ".distill" / "settings.json").write_text('{"version": 99}')
    with pytest.raises(RubricRMError, match="newer"):
        run(count=2)


def test_from_the_hub_and_back_without_the_saved_answers(run, pairs, tmp_path, monkeypatch):
    with HubStandIn() as hub:
        hub.connect(monkeypatch, tmp_path)
        push_dataset(prepare(pairs, tmp_path / "data", format="rubric-compact").out, "me/pairs")
        done = run("me/pairs")
        push_dataset(done.out, "me/traces")
        names = {name.partition("/")[0] for name in hub.repos["dataset", "me/traces"].files}
    assert done.estimate.format == "rubric-compact"
    assert names - {".gitattributes"} == {"README.md", "data", "dataset.json", "judge_format.json"}


def test_long_rows_are_dropped_afterwards_at_no_cost(run, server, tiny_model):
    server.script = lambda call: prefers_good(call).replace("correct", "correct " * (500 if number(call) == 3 else 1))
    assert not run(format="rubric-compact").dropped
    assert run(format="rubric-compact", tokenizer=tiny_model, max_tokens=400).dropped == {"too_long": 1}
    assert len(server.calls) == 40


_SFT_DATASET = """
import sys
from types import SimpleNamespace as Names
from rubric_rm.training.patches.table import apply_group
apply_group("cpu")
from datasets import load_dataset
from openrlhf.datasets import SFTDataset
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
strategy = Names(args=Names(data=Names(input_key="context_messages", output_key="target", apply_chat_template=True)))
data = SFTDataset(load_dataset(sys.argv[1])["train"], tokenizer, 2048, strategy, num_processors=None)
for ids, _, learned in data:
    print("LEARNS", repr(tokenizer.decode(ids[0, 1:][learned[0, :-1].bool()]).strip()))
"""


@pytest.mark.slow
def test_openrlhf_learns_the_traces_as_they_are(rubric_rm, run, tiny_model, tmp_path):
    pytest.importorskip("openrlhf")
    out, env = run().out, {"OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    flags = ["--model", tiny_model, "--data", out, "--out", tmp_path / "sft", "--dry-run"]
    done = rubric_rm("train", "sft_traces", *flags, env=env)
    assert "train_sft" in done.stdout and "Warning" not in done.stderr and "templated" not in done.stderr
    command = [sys.executable, "-c", _SFT_DATASET, out, tiny_model]
    printed = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, check=True).stdout
    expected = [f"LEARNS {row['target'][0]['content'] + '<|im_end|>'!r}" for row in rows_of(out)]
    assert [line for line in printed.splitlines() if line.startswith("LEARNS")] == expected
    assert get_format(str(out)).name == "rubric"
