"""What label, grade and rubrics share."""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter

import pytest

from rubric_rm import Judge, Judgment, RubricRMError
from rubric_rm.analysis.intervals import Point, estimate, share_interval
from rubric_rm.analysis.means import Means
from rubric_rm.clients import Completion
from rubric_rm.labelling import label
from rubric_rm.readers import read_pairs
from rubric_rm.store import stream
from tests.scripted_server import ScriptedServer, error, prefers_longer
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


@pytest.fixture
def run(tmp_path):
    with ScriptedServer(any_role) as server:

        def labelled(data, name="data.jsonl", **options):
            with Judge.load(server.url, retries=0, temperature=options.pop("temperature", 0)) as judge:
                return label(write_rows(tmp_path / name, data), judge, tmp_path / "out", **options)

        labelled.server = server
        yield labelled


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


def test_more_rows_a_larger_sample_and_moved_data_cost_only_the_new_calls(run):
    assert [run(rows(10), limit=4).calls, run(rows(10), limit=7).calls, run(rows(12)).calls] == [8, 6, 10]
    assert run(rows(12), "moved.jsonl").calls == 0


def test_a_folder_refuses_other_data_other_settings_and_another_model(run, tmp_path):
    run(rows(2))
    before = (tmp_path / "out/labels.jsonl").read_bytes()
    with pytest.raises(RubricRMError, match=r"the data was .*data\.jsonl"):
        run(rows(2, "Other"), "other.jsonl")
    with pytest.raises(RubricRMError, match=r"temperature was 0\.0 and is 0\.5"):
        run(rows(2), temperature=0.5)
    with pytest.raises(RubricRMError, match="inside"):
        run(rows(2), "out/data.jsonl")
    run.server.weights = "other-weights"
    with pytest.raises(RubricRMError, match="has changed to 'other-weights'"):
        run(rows(2))
    assert (tmp_path / "out/labels.jsonl").read_bytes() == before


def test_a_folder_with_other_files_or_a_newer_version_is_left_alone(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/pairs.jsonl").write_text("mine")
    with pytest.raises(RubricRMError, match="holds other files"):
        run(rows(1))
    (tmp_path / "out/labelling.json").write_text('{"version": 2, "command": "label"}')
    for opening in (lambda: run(rows(1)), lambda: read_pairs(str(tmp_path / "out"))):
        with pytest.raises(RubricRMError, match="newer rubric-rm"):
            opening()


def test_an_outage_stops_the_run_and_lost_calls_are_made_again(run):
    run.server.script = lambda call: any_role(call) if len(run.server.calls) <= 20 else error(503)
    with pytest.raises(RubricRMError, match="unreachable"):
        run(rows(500))
    assert len(run.server.calls) < 300
    run.server.script = any_role
    summary = run(rows(500))
    assert (summary.reused, summary.calls, summary.failures) == (20, 980, {})


def test_calls_that_always_fail_are_no_outage_even_when_they_end_last_or_come_up_again(run):
    async def script(call):
        if "1\n" in call.shown:
            await asyncio.sleep(0.05)
            return error(500)
        return any_role(call)

    run.server.script = script
    assert [run(rows(200)).failures for _ in range(2)] == [{"unreachable": 20}] * 2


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


def test_rows_are_taken_in_order_and_run_only_so_far_ahead_of_a_stalled_one(monkeypatch):
    monkeypatch.setattr(stream, "_MOST_AHEAD", 50)
    started, taken = [], []

    async def work(row):
        started.append(row)
        await asyncio.sleep(0.1 * (row == 0))
        return len(started)

    asyncio.run(stream.in_order(range(200), work, lambda *both: taken.append(both), lambda _: 1, 2))
    assert [row for row, _ in taken] == list(range(200)) and taken[0][1] == 50


def test_means_on_disk_have_the_intervals_of_eval():
    points, means = [Point(str(n // 3 % 17), "all", n * 7 % 10 / 10) for n in range(90)], Means()
    for point in points:
        means.add(int(point.cluster), {"all": point.value})
    assert means.result()["all"].interval == pytest.approx(share_interval(estimate(points, {"all": 1})))
