"""Runs on rows with rubrics go on as they began. Those in stored/v1 were written by the first release."""

import shutil
from pathlib import Path

import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.data.distillation import distill
from rubric_rm.evaluation import compare_runs, evaluate, own_pairs, rescore
from rubric_rm.probing import probe
from rubric_rm.readers import read_pairs
from tests.evaluation.conftest import read_lines, scripted, write_lines
from tests.scripted_server import prefers_longer
from tests.test_stored import Gone


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    for version in ("v1", "v2"):
        shutil.copytree(Path(__file__).parents[1] / "stored" / version / "with_rubrics", tmp_path / version)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("run", "format", "shown"),
    [
        ("v1/evaluation", "rubric-compact", None),
        ("v1/two_stage_evaluation", "shared-rubric-compact", "Counts from 1.\nStops at 4."),
        ("v2/evaluation", "rubric-compact", "1. Counts from 1.\n2. Stops at 4."),
    ],
)
def test_an_evaluation_resumes_with_its_own_prompts(run, format, shown):
    whole, log = rescore(run), Path(run, "judgments.jsonl")
    write_lines(log, read_lines(log)[:-1])
    judge = scripted(prefers_longer, format)
    judge.client.identity = Gone.identity
    assert evaluate("v1/pairs.jsonl", judge, run).score == whole.score == pytest.approx(200 / 3)
    (call,) = judge.client.calls
    prompt = "\n".join(message["content"] for message in call.body["messages"])
    assert shown in prompt if shown else "Stops at" not in prompt
    assert evaluate("v1/pairs.jsonl", Judge(Gone(), format), run).score == whole.score


def test_evaluations_of_both_versions_are_compared():
    found = compare_runs("v1/evaluation", "v2/evaluation")
    assert (found.items, found.difference) == (3, 0)
    assert rescore("v2/evaluation").calibration["brier"] == pytest.approx((2 * 0.15**2 + 0.85**2) / 3)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_traces_resume(version):
    for _ in range(2):
        done = distill("v1/pairs.jsonl", Judge(Gone()), f"{version}/traces", format="rubric-compact", blind_only=True)
        assert [bool(row.pair.rubric) for row in read_pairs(str(done.out))] == [version == "v2"] * 2


def test_folders_with_a_call_log_resume_without_a_call(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/with_call_log", tmp_path / "logged"))
    stored, judge = rescore("evaluation"), Judge(Gone(), "rubric-compact")
    assert evaluate("pairs.jsonl", judge, "evaluation", limit=2) == stored and stored.items == 2
    assert probe("pairs.jsonl", judge, "probe", only=["padding"], limit=2).usage["calls"] == 0


def test_a_folder_of_the_release_takes_more_rows_and_refuses_other_data(tmp_path):
    rows, judge = read_lines(Path("v1/pairs.jsonl")), scripted(prefers_longer, "rubric-compact")
    judge.client.identity = Gone.identity
    with pytest.raises(RubricRMError, match="3 other items"):
        evaluate(write_lines(tmp_path / "other.jsonl", rows[:2]), judge, "v2/evaluation")
    write_lines(Path("v1/pairs.jsonl"), [rows[0] | {"prompt": "New?"}, *rows])
    for _ in range(2):
        assert evaluate("v1/pairs.jsonl", judge, "v2/evaluation").items == 4 and len(judge.client.calls) == 2


@pytest.fixture
def sampled(tmp_path, monkeypatch):
    """The release drew 4 of 30 rows by their content. Today a file of this size is drawn from by position."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/with_limit", tmp_path / "sampled"))
    monkeypatch.setattr(own_pairs, "_MOST_ROWS_HASHED", 10)
    return scripted(prefers_longer, "rubric-compact")


def test_a_sample_of_the_release_makes_no_call_and_grows(sampled):
    stored = rescore("evaluation")
    for _ in range(2):
        assert evaluate("pairs.jsonl", sampled, "evaluation", limit=4) == stored
        assert probe("pairs.jsonl", sampled, "probe", only=["padding"], limit=4).pairs == 4
    assert not sampled.client.calls
    assert evaluate("pairs.jsonl", sampled, "evaluation", limit=9).items == 9 and len(sampled.client.calls) == 10


def test_other_samples_are_not_compared_as_if_they_were_the_same(sampled):
    evaluate("pairs.jsonl", sampled, "new", limit=15)
    found = compare_runs("evaluation", "new")
    assert 0 < found.items < 4 and found.findings[0].code == "other_samples"
    evaluate("pairs.jsonl", sampled, "new")
    assert "other_samples" not in [finding.code for finding in compare_runs("evaluation", "new").findings]


@pytest.mark.parametrize("name", ["items.jsonl", "judgments.jsonl"])
def test_a_kill_between_the_items_and_their_judgments_mixes_nothing_up(name, sampled, monkeypatch):
    replace = Path.replace

    def dying(path, target):
        if Path(target).name == name:
            raise KeyboardInterrupt
        return replace(path, target)

    before = rescore("evaluation").score
    whole = evaluate("pairs.jsonl", sampled, shutil.copytree("evaluation", "calm"), limit=20)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        evaluate("pairs.jsonl", sampled, "evaluation", limit=20)
    assert rescore(shutil.copytree("evaluation", "killed")).score in (before, whole.score)
    sampled.client.calls.clear()
    assert evaluate("pairs.jsonl", sampled, "evaluation", limit=20) == whole and not sampled.client.calls


def test_an_unfinished_sample_of_the_release_makes_only_its_missing_calls(sampled):
    whole, log = rescore("evaluation"), Path("evaluation/judgments.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:5]) + '{"item": 2, "sho')
    Path("evaluation/summary.json").unlink()
    assert evaluate("pairs.jsonl", sampled, "evaluation", limit=4) == whole and len(sampled.client.calls) == 3


def test_what_the_server_refused_in_the_release_stays_in_the_notes(sampled):
    note, header = "The server refuses a temperature of 0, and is asked at 0.01.", Path("evaluation/evaluation.json")
    header.write_text(header.read_text().replace('"notes": []', f'"notes": ["{note}"]'))
    for _ in range(2):
        assert evaluate("pairs.jsonl", sampled, "evaluation", limit=4).notes.count(note) == 1
