import re

import pytest

from rubric_rm import RubricRMError
from rubric_rm.grading import prepare_grader
from rubric_rm.training.launch.train import train
from tests.store.files import read_rows, write_rows

CRITERIA = [{"criterion": "water", "points": 5}, {"criterion": "butter", "points": -3}]


def row(number, labels):
    return {"prompt": f"Burn {number}", "response": "Use water.", "rubrics": CRITERIA, "human_labels": labels}


def test_a_grader_trains_on_the_prompts_that_grade_shows(graded, server, tmp_path):
    rows = [row(0, [[True, True, False], False]), row(1, [[True, False], None])]
    made = prepare_grader(write_rows(tmp_path / "labelled.jsonl", rows), tmp_path / "data", validation=0)
    assert (made.train, made.met, made.undecided, made.unlabelled) == (2, 1, 1, 1)
    written = read_rows(tmp_path / "data/train.jsonl")
    assert [line["met"] for line in written] == [pytest.approx(2 / 3), 0]
    assert [line["target"][0]["content"].rpartition("[[")[2] for line in written] == ["YES]]</answer>", "NO]]</answer>"]
    graded(rows)
    assert all(line["context_messages"] in [call.body["messages"] for call in server.calls] for line in written)


def test_a_prompt_is_held_out_whole(tmp_path):
    rows = [row(number % 40, [True, False]) for number in range(80)]
    prepare_grader(write_rows(tmp_path / "labelled.jsonl", rows), tmp_path / "data", validation=0.3)
    trained, held_out = (
        set(re.findall(r"Burn \d+", (tmp_path / f"data/{name}.jsonl").read_text())) for name in ("train", "validation")
    )
    assert len(held_out) > 4 and not trained & held_out


def test_grade_measures_a_grader_on_the_held_out_labels(graded, server, tmp_path):
    rows = [row(number, [[True, True, False], [True, False]]) for number in range(20)]
    made = prepare_grader(write_rows(tmp_path / "labelled.jsonl", rows), tmp_path / "data", validation=0.3)
    assert graded(tmp_path / "data/held_out.jsonl")[0].agreement.labels == 5 * made.validation > 0
    asked = [call.body["messages"] for call in server.calls]
    assert all(line["context_messages"] in asked for line in read_rows(tmp_path / "data/validation.jsonl"))
    assert not any(line["context_messages"] in asked for line in read_rows(tmp_path / "data/train.jsonl"))


def test_rows_without_labels_leave_nothing_behind(tmp_path):
    with pytest.raises(RubricRMError, match="--column label=NAME"):
        prepare_grader(write_rows(tmp_path / "unlabelled.jsonl", [row(0, None)]), tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_the_command_writes_what_the_graders_recipes_take(rubric_rm, tiny_model, tmp_path):
    file = write_rows(tmp_path / "labelled.jsonl", [row(number, [True, False]) for number in range(40)])
    done = rubric_rm("prepare-grader", file, "--out", tmp_path / "data", "--validation", 0.2)
    assert "train grader_grpo" in done.stdout and (tmp_path / "data/held_out.jsonl").exists()
    for recipe in ("sft_traces", "grader_grpo"):
        options = {"model": tiny_model, "data": tmp_path / "data", "out": tmp_path / "run", "device": "cpu"}
        assert train(recipe, **options, dry_run=True).plan.optimizer_steps > 0


def test_a_faultless_grader_on_few_labels_is_not_called_certain(graded, tmp_path):
    rows = [row(number, [True, False]) for number in range(20)]
    prepare_grader(write_rows(tmp_path / "labelled.jsonl", rows), tmp_path / "data", validation=0.5)
    summary = graded(tmp_path / "data/held_out.jsonl")[0]
    assert summary.agreement.balanced_f1 == 100 and summary.agreement.interval[0] < 90
    assert not summary.most_missed  # the fault is absent
