"""A score is one model's, on all the pairs."""

import json
from collections import Counter

import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.evaluation import evaluate, rescore
from tests.evaluation.conftest import pairs, read_lines, write_lines
from tests.scripted_server import ScriptedServer, completion, error, judgment, prefers_good


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("rubric_rm.clients.base.FIRST_BACKOFF_S", 0.001)
    with ScriptedServer(prefers_good) as running:
        yield running


@pytest.fixture
def run(server, tmp_path):
    data = write_lines(tmp_path / "pairs.jsonl", pairs(10))

    def run(**options):
        with Judge.load(server.url, concurrency=1, **options) as judge:
            return evaluate(data, judge, tmp_path / "out")

    return run


def test_empty_replies_are_retried_at_once(server, run):
    tries = Counter()

    def struggling(call):
        tries[call.shown] += 1
        return prefers_good(call) if tries[call.shown] > 2 else ""

    server.script = struggling
    summary = run()
    assert (summary.score, summary.failures) == (100, {})


def test_empty_replies_that_outlast_the_retries_are_made_again_on_resuming(server, run, tmp_path):
    server.script = lambda call: "" if "question 3" in call.shown else prefers_good(call)
    summary = run(retries=1, cache=tmp_path / "cache.db")
    assert summary.failures == {"unreachable": 2} and "came back empty" in summary.notes[1]
    server.script, server.calls = prefers_good, []
    assert run(cache=tmp_path / "cache.db").score == 100 and len(server.calls) == 2


def test_empty_replies_that_an_earlier_release_stored_are_made_again(server, run, tmp_path):
    run()
    path, header = tmp_path / "out/judgments.jsonl", tmp_path / "out/evaluation.json"
    empty, unclear, *rest = read_lines(path)
    failed = {"outcome": None, "failure": "unparsable", "flaw": "missing_rubric"}
    write_lines(path, [empty | failed | {"text": ""}, unclear | failed | {"text": "Hm."}, *rest])
    saved = json.loads(header.read_text())
    header.write_text(
        json.dumps({"version": 1, "settings": saved["settings"] | {"items": "10"}, "about": saved["about"]})
    )
    (tmp_path / "out/calls.jsonl").unlink()
    assert rescore(tmp_path / "out").failures == {"unparsable": 1, "unreachable": 1}
    server.calls.clear()
    assert run().failures == {"unparsable": 1} and len(server.calls) == 1


def test_a_run_stops_at_another_models_reply_and_resumes_only_with_the_first(server, run, tmp_path):
    def old(call):
        return completion(prefers_good(call), model="old")

    server.script = lambda call: old(call) if len(server.calls) <= 6 else completion(judgment("A"), model="new")
    for message in ("changed during the run, from 'old' to 'new'", "holds answers of 'old'.*changed to 'new'"):
        with pytest.raises(RubricRMError, match=message):
            run()
        assert len(read_lines(tmp_path / "out/calls.jsonl")) == 6
    server.script = old
    assert run().score == 100


@pytest.mark.parametrize("model", [None, "scripted"])
def test_a_restart_with_other_weights_under_the_same_name_adds_no_judgment(model, server, run, tmp_path):
    def restarting(call):
        if len(server.calls) != 7:
            return prefers_good(call)
        server.weights = "/runs/new"
        return error(503)

    server.script, server.weights = restarting, "/runs/old"
    for _ in range(2):
        with pytest.raises(RubricRMError, match=r"'/runs/old'.*'/runs/new'"):
            run(model=model)
        assert len(read_lines(tmp_path / "out/calls.jsonl")) == 6


def test_a_swap_that_loses_no_call_gives_no_score(server, run, tmp_path):
    def swapping(call):
        server.models = ("scripted",) if len(server.calls) < 15 else ("another",)
        return prefers_good(call)

    server.script = swapping
    with pytest.raises(RubricRMError, match="from 'scripted' to 'another'"):
        run()
    assert not (tmp_path / "out/summary.json").exists()


def test_a_refused_temperature_is_in_the_notes_for_good(server, run, tmp_path):
    server.script = lambda call: error(400, "No temperature.") if "temperature" in call.body else prefers_good(call)
    with pytest.warns(UserWarning, match="temperature"):
        summary = run()
    assert summary.score == 100 and "samples at its own" in summary.notes[0]
    assert run().notes == rescore(tmp_path / "out").notes == summary.notes
