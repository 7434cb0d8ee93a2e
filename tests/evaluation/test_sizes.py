"""Samples that grow, limits on calls, and data too large to hold."""

import json

import pytest

from rubric_rm import Failure, Judge, RubricRMError
from rubric_rm.analysis import pages
from rubric_rm.clients import Completion
from rubric_rm.evaluation import compare_runs, evaluate, own_pairs, rescore
from rubric_rm.probing import probe
from rubric_rm.store import CallLimitError
from tests.evaluation.conftest import pairs, read_lines, scripted, write_lines
from tests.scripted_server import ScriptedServer, judgment, prefers_good, prefers_longer


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "pairs.jsonl", pairs(300))


@pytest.mark.parametrize("most_hashed", [5000, 100])
def test_a_larger_limit_continues_and_ends_as_a_fresh_run_would(most_hashed, data, tmp_path, monkeypatch):
    monkeypatch.setattr(own_pairs, "_MOST_ROWS_HASHED", most_hashed)
    judge = scripted(prefers_longer)
    for limit in (10, 30, None):
        grown = evaluate(data, judge, tmp_path / "out", limit=limit)
        assert len(judge.client.calls) == 2 * grown.items == 2 * (limit or 300)
        assert grown == evaluate(data, scripted(prefers_longer), tmp_path / f"fresh-{limit}", limit=limit)
    with pytest.raises(RubricRMError, match="at least as large"):
        evaluate(data, judge, tmp_path / "out", limit=10)


def test_a_sample_of_a_large_file_is_full_and_nested_with_lists_and_ties(tmp_path, monkeypatch):
    monkeypatch.setattr(own_pairs, "_MOST_ROWS_HASHED", 100)
    scores = [[1, 1, 1]] * 19 + [[3, 2, 1]]
    rows = [{"prompt": f"q{n}", "responses": ["good", "so so", "bad"], "scores": scores[n % 20]} for n in range(1000)]
    data, judge = write_lines(tmp_path / "lists.jsonl", rows), scripted(prefers_good)
    assert [evaluate(data, judge, tmp_path / "out", limit=limit).items for limit in (7, 40)] == [7, 40]
    assert len(judge.client.calls) == 80


def test_a_dry_run_counts_the_calls_and_a_cap_stops_at_its_number(data, tmp_path):
    judge, out = scripted(prefers_good), tmp_path / "out"
    planned = evaluate(data, judge, out, limit=20, dry_run=True)
    assert (planned.calls, planned.rows) == (40, 20) and planned.prompt_tokens > 1000 and not out.exists()
    with pytest.raises(CallLimitError):
        evaluate(data, judge, out, limit=20, max_calls=30)
    assert len(judge.client.calls) == 30 and evaluate(data, judge, out, limit=20, dry_run=True).calls == 10
    done = evaluate(data, judge, out, limit=20)
    assert (done.score, done.usage["calls"], done.usage["reused"]) == (100, 10, 30)
    with pytest.raises(CallLimitError):
        evaluate(data, judge, out, limit=40, max_calls=5)
    assert rescore(out) == done


def patchy(every):
    lost = Completion(failure=Failure.UNREACHABLE)
    return scripted(lambda call: lost if int(call.shown.split()[2]) % every == 0 else prefers_good(call))


def test_lost_calls_that_could_move_the_score_leave_only_bounds(data, tmp_path, rubric_rm):
    many = evaluate(data, patchy(4), tmp_path / "many")
    assert (many.score, many.interval, many.sections, many.bounds) == (None, None, {"pairs": None}, (75, 100))
    assert json.loads((tmp_path / "many/summary.json").read_text())["score"] is None
    assert "between 75.0 and 100.0" in rubric_rm("eval", tmp_path / "many", "--rescore").stdout
    assert "75.0 to 100.0</span>" in (tmp_path / "many/report.html").read_text()
    evaluate(data, patchy(300), tmp_path / "few")
    change = compare_runs(tmp_path / "few", tmp_path / "many")
    assert (change.difference, change.significant) == (None, False) and change.bounds == pytest.approx((-25, 1 / 3))
    assert not change.broken


def test_a_few_lost_calls_are_not_the_judges_mistakes(data, tmp_path):
    few = evaluate(data, patchy(300), tmp_path / "few")
    assert (few.score, few.accuracy["all"], few.format_rate) == (100, 100, 100)
    assert few.bounds == pytest.approx((100 - 1 / 3, 100))
    assert '"wrong":true' not in (tmp_path / "few/report.html").read_text()
    assert probe(data, patchy(4), tmp_path / "probe", limit=12, only=["empty"]).accuracy == 100


def test_a_section_that_was_lost_whole_has_no_score(tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [row | {"source": "xy"[n % 2]} for n, row in enumerate(pairs(12))])
    assert evaluate(data, patchy(2), tmp_path / "lost").sections == {"x": None, "y": 100}
    evaluate(data, scripted(prefers_good), tmp_path / "whole")
    sections = compare_runs(tmp_path / "whole", tmp_path / "lost").sections
    assert (sections["x"]["difference"], sections["y"]["difference"]) == (None, 0)


def test_a_limit_above_the_rows_of_lists_still_holds_the_smaller_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(own_pairs, "_MOST_ROWS_HASHED", 10)
    rows = [{"prompt": f"q{n}", "responses": ["good", "so so", "bad"], "scores": [3, 2, 1]} for n in range(20)]
    data, judge = write_lines(tmp_path / "lists.jsonl", rows), scripted(prefers_good)
    found = [evaluate(data, judge, tmp_path / "out", limit=limit) for limit in (15, 25)]
    assert len(judge.client.calls) == 50 and found[1].partial


def test_a_full_page_keeps_room_for_wrong_items(data, tmp_path, monkeypatch):
    monkeypatch.setattr(pages.PageRows.__init__, "__defaults__", (20_000,))
    evaluate(
        data, scripted(lambda c: judgment("A") if "question 299" in c.shown else prefers_good(c)), tmp_path / "out"
    )
    page = (tmp_path / "out/report.html").read_text()
    assert len(page) < 60_000 and "question 299" in page and "question 298" not in page and "of the 300" in page


def test_no_file_holds_the_extra_body(data, tmp_path):
    with ScriptedServer(prefers_good) as server, Judge.load(server.url, extra_body={"token": "dummy-123"}) as judge:
        evaluate(data, judge, tmp_path / "out", limit=2)
    assert not any(b"dummy-123" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_thinking_is_neither_shown_nor_counted_as_length(tmp_path):
    rows = [row | {"rejected": "<think>" + "PRIVATE " * 50 + "</think>bad"} for row in pairs(4)]
    judge = scripted(prefers_good)
    summary = evaluate(write_lines(tmp_path / "rows.jsonl", rows), judge, tmp_path / "out")
    assert "PRIVATE" not in json.dumps([call.body for call in judge.client.calls])
    assert summary.longer_answer_baseline == 100 and len(read_lines(tmp_path / "out/judgments.jsonl")) == 8
