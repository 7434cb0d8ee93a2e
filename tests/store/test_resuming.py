"""What label, grade and rubrics share."""

import asyncio
import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from rubric_rm import Judgment, RubricRMError
from rubric_rm.clients import Completion
from rubric_rm.labelling import label
from rubric_rm.readers import read_pairs
from tests.scripted_server import ScriptedServer, prefers_longer
from tests.store.files import read_rows, write_rows


def rows(count, topic="Question"):
    return [
        {"id": n, "prompt": f"{topic} {n}", "response_a": "Long answer.", "response_b": "No.", "rubric": ["Is kind."]}
        for n in range(count)
    ]


def any_role(call):
    if call.shown.endswith("[Criterion]\nIs kind.\n[End]"):
        return "So. <answer>[[YES]]</answer>"
    return prefers_longer(call) if "[Response A]" in call.shown else "<rubric>1. Gives the right total.</rubric>"


@pytest.mark.parametrize(
    ("command", "file", "calls"), [("label", "labels", 80), ("grade", "grades", 80), ("rubrics", "rubrics", 40)]
)
def test_a_killed_run_repeats_no_answered_call(command, file, calls, rubric_rm, tmp_path):
    """The first row is among those that hang, so no row has been written when it is killed."""
    hung, is_hanging = [], True

    async def script(call):
        if is_hanging and ("Question 0" in str(call.body) or len(server.calls) > 25):
            hung.append(json.dumps(call.body))
            await asyncio.sleep(600)
        return any_role(call)

    with ScriptedServer(script) as server:
        arguments = [
            command,
            write_rows(tmp_path / "d.jsonl", rows(40)),
            "--judge",
            server.url,
            "--out",
            tmp_path / "o",
        ]
        with subprocess.Popen([sys.executable, "-m", "rubric_rm", *arguments, "--concurrency", "4"]) as first:
            while len(hung) < 4 and first.poll() is None:
                time.sleep(0.02)
            first.kill()
        with pytest.raises(RubricRMError, match=f"unfinished. Run the same rubric-rm {command}"):
            next(read_pairs(str(tmp_path / "o")))
        with (tmp_path / "o/calls.jsonl").open("a") as journal:
            journal.write('{"key": "cut off')
        is_hanging = False
        result = json.loads(rubric_rm(*arguments, "--json").stdout)
    asked = Counter(json.dumps(call.body) for call in server.calls)
    assert {body for body, times in asked.items() if times > 1} == set(hung) and len(asked) == calls
    assert result["reused"] == calls - result["calls"] > 15
    assert len(read_rows(tmp_path / f"o/{file}.jsonl")) == (80 if command == "grade" else 40)
    assert not list((tmp_path / "o").glob(".*.partial")) and read_rows(tmp_path / "o/calls.jsonl")


def test_a_judge_of_ones_own_is_not_asked_twice(tmp_path):
    class Own:
        name, calls = "own", 0

        async def ask(self, pair, vote=0):
            self.calls += 1
            is_a = len(pair.a[0].content) > 5
            return Judgment(verdict="A" if is_a else "B", rubric="Long."), Completion(chance_of_a=0.9 if is_a else 0.3)

    own, data = Own(), write_rows(tmp_path / "d.jsonl", rows(3))
    for _ in range(2):
        label(data, own, tmp_path / "out")
        assert [(row["probability"], row["rubric"]) for row in read_rows(tmp_path / "out/labels.jsonl")] == [
            (0.8, "Long.")
        ] * 3
    assert own.calls == 6


@pytest.mark.parametrize("folder", ["labels", "labels_with_decided"])
def test_stored_labels_of_a_judge_of_ones_own_cost_no_call(folder, tmp_path, monkeypatch):
    class Gone:
        name = "own"

        async def ask(self, pair, vote=0):
            raise AssertionError("It was asked.")

    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/own_judge", tmp_path / "stored"))
    with pytest.raises(RubricRMError, match="finished result for 2 rows"):
        label("pairs.jsonl", Gone(), folder, limit=1)
    summaries = [label("pairs.jsonl", Gone(), folder, min_confidence=least) for least in (0.9, 0.7)]
    assert [(each.pairs, each.reused, round(each.win_rate.estimate)) for each in summaries] == [(0, 4, 80), (2, 4, 80)]
