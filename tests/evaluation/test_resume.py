import asyncio
import json
import subprocess
import sys
import threading
import zlib
from collections import Counter

import pytest
from aiohttp import web

from rubric_rm import Failure, RubricRMError
from rubric_rm.clients import Completion, Sampling
from rubric_rm.core.folders import locked
from rubric_rm.evaluation import evaluate, rescore
from tests.evaluation.conftest import pairs, read_lines, scripted, write_lines
from tests.scripted_server import ScriptedServer, error, judgment, prefers_good

LOST = Completion(failure=Failure.UNREACHABLE, detail="HTTP 503")


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "pairs.jsonl", pairs(60))


def erratic(call):
    """Right, wrong or unparsable, but always the same for one prompt."""
    return (prefers_good(call), prefers_good(call), judgment("A"), "Hm.")[zlib.crc32(call.shown.encode()) % 4]


def test_faults_and_a_kill_leave_the_result_of_an_undisturbed_run(rubric_rm, data, tmp_path):
    attempts, answered, halfway = Counter(), [], threading.Event()
    faults = [
        lambda: error(429, Retry_After=0.1),
        lambda: error(500),
        lambda: web.json_response({"choices": []}),
        lambda: asyncio.sleep(60),
    ]

    def faulty(call):
        attempts[call.shown] += 1
        if attempts[call.shown] == 1 and len(attempts) % 3 == 0:
            return faults[len(attempts) % 4]()
        if len(answered) == 60 and not halfway.is_set():
            return asyncio.sleep(60)  # so that the run cannot finish before it is killed
        answered.append(call.shown)
        return erratic(call)

    with ScriptedServer(erratic) as server:
        command = [
            "eval",
            str(data),
            "--judge",
            server.url,
            "--timeout",
            "0.7",
            "--concurrency",
            "16",
            "--json",
            "--out",
        ]
        calm = json.loads(rubric_rm(*command, tmp_path / "calm").stdout)
        server.script, log = faulty, tmp_path / "rough" / "calls.jsonl"
        with subprocess.Popen([sys.executable, "-m", "rubric_rm", *command, log.parent]) as process:
            while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") >= 55):
                halfway.wait(0.01)
            process.kill()
        saved = len(read_lines(log))
        assert process.returncode == -9 and 55 <= saved <= 60
        with log.open("a") as file:
            file.write('{"key": "59')
        halfway.set()
        answered.clear()
        rough = json.loads(rubric_rm(*command, log.parent).stdout)
    own = dict.fromkeys(("report", "calls", "reused"))
    assert rough | own == calm | own and 0 < calm["score"] < 100 and calm["failures"]
    assert len(set(answered)) == 120 - saved
    assert (log.parent / "judgments.jsonl").read_text() == (tmp_path / "calm/judgments.jsonl").read_text()
    data.unlink()
    assert json.loads(rubric_rm("eval", log.parent, "--rescore", "--json").stdout).items() <= rough.items()


def test_other_settings_are_refused_and_nothing_is_touched(data, tmp_path):
    out = tmp_path / "out"
    first = evaluate(data, scripted(erratic), out)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    another = scripted(erratic)
    another.client.identity = "retrained"
    for source, judge, options, change in (
        (data, another, {}, "judge was 'scripted' and is 'retrained'"),
        (data, scripted(erratic, "direct"), {}, "format was 'rubric'"),
        (data, scripted(erratic, None, Sampling(max_new_tokens=9)), {}, "max_new_tokens was 4096"),
        (data, scripted(erratic), {"limit": 5}, "finished result for 60 rows"),
        (write_lines(tmp_path / "other.jsonl", pairs(61)[1:]), scripted(erratic), {}, "the data was"),
    ):
        with pytest.raises(RubricRMError, match=change):
            evaluate(source, judge, out, **options)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    idle = scripted(erratic)
    assert evaluate(data, idle, out) == first and not idle.client.calls


def test_an_outage_stops_the_run_and_lost_calls_are_made_again(data, tmp_path):
    dying = scripted(lambda call: prefers_good(call) if len(dying.client.calls) <= 20 else LOST)
    with pytest.raises(RubricRMError, match=r"unreachable \(HTTP 503\).*resume"):
        evaluate(data, dying, tmp_path / "out")
    assert len(dying.client.calls) < 70
    assert "Partial: the run stopped after" in rescore(tmp_path / "out").notes[0]
    patchy = scripted(lambda call: LOST if "question 59" in call.shown else prefers_good(call))
    assert evaluate(data, patchy, tmp_path / "out").failures == {"unreachable": 2} and len(patchy.client.calls) == 100
    healthy = scripted(prefers_good)
    assert evaluate(data, healthy, tmp_path / "out").score == 100 and len(healthy.client.calls) == 2


def test_a_judge_that_never_answered_has_no_score_and_can_be_replaced(data, tmp_path):
    with pytest.raises(RubricRMError, match="unreachable"):
        evaluate(data, scripted(lambda call: LOST), tmp_path / "out", limit=2)
    assert evaluate(data, scripted(prefers_good, "rubric-compact"), tmp_path / "out").score == 100


def test_folders_in_use_are_refused(data, tmp_path):
    with pytest.raises(RubricRMError, match="holds other files"):
        evaluate(data, scripted(erratic), tmp_path)
    with locked(tmp_path / "out"), pytest.raises(RubricRMError, match="Another run"):
        evaluate(data, scripted(erratic), tmp_path / "out")
    with pytest.raises(RubricRMError, match="is not an evaluation"):
        rescore(tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("evaluation.json", '"version": 3', '"version": 4', "newer rubric-rm"),
        ("evaluation.json", '"votes"', '"vetos"', "evaluation.json is damaged"),
        ("items.jsonl", '"right"', "", "items.jsonl is damaged"),
        ("judgments.jsonl", '"item": 0', '"item": 99', "line 1, is damaged"),
        ("judgments.jsonl", '"prompt_tokens": 10', '"prompt_tokens": "ten"', "line 1, is damaged"),
    ],
)
def test_damaged_and_newer_runs_are_refused(name, old, new, message, data, tmp_path):
    evaluate(data, scripted(erratic), tmp_path / "out", limit=2)
    path = tmp_path / "out" / name
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(RubricRMError, match=message):
        rescore(tmp_path / "out")


@pytest.mark.slow
def test_a_local_model_through_the_command(rubric_rm, tiny_model, data, tmp_path):
    flags = "--max-new-tokens", 2, "--limit", 3, "--keep-unparsable"
    shown = rubric_rm("eval", data, "--judge", tiny_model, *flags, "--out", tmp_path / "out")
    assert "Score (partial)" in shown.stdout and "6 truncated" in shown.stdout and ", 12 written" in shown.stdout


def test_an_outage_after_the_last_call_has_started_stops_the_run_too(data, tmp_path):
    dying = scripted(lambda call: prefers_good(call) if len(dying.client.calls) <= 88 else LOST)
    with pytest.raises(RubricRMError, match="unreachable"):
        evaluate(data, dying, tmp_path / "out")
    assert evaluate(data, scripted(lambda _: LOST), tmp_path / "out").failures == {"unreachable": 32}


def test_corrected_subsets_count_without_another_call(tmp_path):
    def run(judge, *subsets):
        rows = [row | {"subset": subset} for row, subset in zip(pairs(2), subsets, strict=True)]
        return evaluate(write_lines(tmp_path / "rows.jsonl", rows), judge, tmp_path / "out")

    run(scripted(lambda call: prefers_good(call) if "question 0" in call.shown else judgment("A")), "x", "x")
    idle = scripted(prefers_good)
    assert run(idle, "x", "y").sections == rescore(tmp_path / "out").sections == {"x": 100, "y": 50}
    assert not idle.client.calls
