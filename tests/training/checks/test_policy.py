"""What a policy's run says and refuses before it starts."""

import json

import pytest

from rubric_rm import RubricRMError
from rubric_rm.data import prepare
from rubric_rm.training import train
from tests.scripted_server import ScriptedServer, error
from tests.test_grader import has_the_word

RUBRIC = [{"criterion": "Greets", "points": 2}, {"criterion": "Is rude", "points": -1}]
PITFALL = [{"description": "Pitfall Criteria: Is rude", "weight": -1}]


@pytest.fixture
def dry_run(tiny_model, tmp_path):
    def run(recipe, rows, *flags):
        data, said = tmp_path / "rows.jsonl", []
        data.write_text("".join(json.dumps({"prompt": f"Hi {n}", **row}) + "\n" for n, row in enumerate(rows)))
        options = {"model": tiny_model, "data": data, "out": tmp_path / "run", "dry_run": True, "notify": said.append}
        train(recipe, flags=list(map(str, flags)), **options)
        return "\n".join(said)

    return run


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"rubrics": [{"criterion": "Greets", "points": 0}]}, "line 1200: The rubric has weights that are all zero"),
        ({"rubrics": [{"criterion": "Greets", "points": float("inf")}]}, "line 1200: The rubric, criterion 1"),
        ({}, "line 1200: The rubric is missing"),
    ],
)
def test_a_bad_rubric_in_any_row_is_refused_before_any_call(dry_run, last, message):
    rows = [{"rubrics": [f"Says {n}"]} for n in range(1199)] + [last]
    with ScriptedServer(has_the_word) as server, pytest.raises(RubricRMError, match=message):
        dry_run("policy_criteria", rows, "--judge", server.url)
    assert server.calls == []


def test_criteria_come_from_verls_place_or_from_one_file(dry_run, tmp_path, monkeypatch):
    (tmp_path / "all.json").write_text(json.dumps(RUBRIC))
    monkeypatch.chdir(tmp_path)
    with ScriptedServer(has_the_word) as server:
        said = dry_run("policy_criteria", [{"reward_model": {"rubrics": PITFALL}}] * 8, "--judge", server.url)
        assert "--data.label_key reward_model.rubrics" in said and said.count("meeting a negative one subtracts") == 1
        said = dry_run("policy_criteria", [{}] * 8, "--judge", server.url, "--judge.rubric_file", "all.json")
        assert not any(words in said for words in ("label_key", "will not be used", "trial question"))
    assert len(server.calls) == 2 and all("[Criterion]" in call.shown for call in server.calls)


@pytest.mark.parametrize(
    ("recipe", "flags", "is_used"),
    [
        ("policy_grpo", [], True),
        ("policy_grpo", ["--judge.format", "genrm"], False),
        ("policy_dapo_verifier", [], False),
    ],
)
def test_a_run_says_whether_its_judge_sees_the_rubrics(dry_run, recipe, flags, is_used):
    with ScriptedServer() as server:
        server.script = lambda _: "Hm."
        said = dry_run(
            recipe, [{"reference": "Hi"}] * 7 + [{"reference": "Hi", "rubrics": RUBRIC}], "--judge", server.url, *flags
        )
    assert ("is shown each row's rubric" in said, "rubrics will not be used" in said) == (is_used, not is_used)
    assert "a trial question was of no use (unparsable). It wrote 'Hm.'" in said


@pytest.mark.parametrize("recipe", ["policy_grpo", "policy_dapo_verifier", "policy_criteria"])
def test_a_judge_that_lists_its_model_but_cannot_answer_stops_the_run(dry_run, recipe, monkeypatch):
    monkeypatch.setattr("rubric_rm.clients.base.FIRST_BACKOFF_S", 0.001)
    refusal = pytest.raises(RubricRMError, match="no answer to a trial question")
    with ScriptedServer(lambda _: error(500, "engine dead")) as server, refusal:
        dry_run(recipe, [{"reference": "Hi", "rubrics": RUBRIC}] * 8, "--judge", server.url)


def test_a_writer_needs_a_shared_rubric_folder(tiny_model, tmp_path):
    rows = [{"prompt": f"Greet guest {n}", "chosen": "Hello.", "rejected": "Go."} for n in range(16)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    data = prepare(tmp_path / "pairs.json", tmp_path / "data", format="rubric-compact", validation=0).out
    with pytest.raises(RubricRMError, match=r"1: .*prepare --format shared-rubric"):
        train(
            "rubric_writer", model=tiny_model, data=data, out=tmp_path, flags=["--judge", str(tiny_model)], dry_run=True
        )
