import random
import re

import pytest
from datasets import load_dataset

from rubric_rm import RubricRMError
from rubric_rm.formats import get_format
from rubric_rm.grading import prepare_grader
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import ResponseReader
from rubric_rm.training import train
from tests.scripted_server import one_token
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


@pytest.mark.parametrize("is_fixed", [False, True])
def test_the_turns_of_a_dialogue_are_held_out_together_unless_all_open_alike(is_fixed, tmp_path):
    rows = []
    for number in range(40):
        turns = [("user", "Help me."), ("assistant", "Gladly.")] * is_fixed + [("user", f"Burn {number}")]
        for prompt in (turns, [*turns, ("assistant", "Use water."), ("user", "And then?")]):
            rows.append(row(number, [True, False]) | {"prompt": [{"role": r, "content": c} for r, c in prompt]})
    made = prepare_grader(write_rows(tmp_path / "labelled.jsonl", rows), tmp_path / "data", validation=0.3)
    texts = [(tmp_path / f"data/{name}.jsonl").read_text() for name in ("train", "validation")]
    trained, held_out = (set(re.findall(r"Burn \d+", text)) for text in texts)
    assert [made.train, made.validation] == [text.count("\n") for text in texts]
    assert len(held_out) > 4 and len(trained) > 20 and (is_fixed or not trained & held_out)


def test_a_row_for_each_rater_gives_the_same_data_as_a_list_of_votes(tmp_path):
    votes = [[True, True], [True, False], [False, None]]
    files = {"rows": [row(0, own) for own in votes], "lists": [row(0, list(zip(*votes, strict=True)))]}
    for name, rows in files.items():
        made = prepare_grader(write_rows(tmp_path / f"{name}.jsonl", rows), tmp_path / name, validation=0)
        (line,) = read_rows(tmp_path / name / "train.jsonl")
        assert (made.train, made.undecided, made.unlabelled, line["met"]) == (1, 1, 0, pytest.approx(2 / 3))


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


def test_token_mode_keeps_a_responses_criteria_together_and_trains_on_what_grade_asks(graded, server, tmp_path):
    file = write_rows(tmp_path / "labelled.jsonl", rows := [row(number, [True, False]) for number in range(20)])
    prepare_grader(file, tmp_path / "data", mode="token", validation=0)
    written = read_rows(tmp_path / "data/train.jsonl")
    assert [line["target"][0]["content"] for line in written] == ["Yes", "No"] * 20
    order = [int(line["id"].rpartition(":")[2]) for line in written]
    assert order[::2] == order[1::2] != sorted(order[::2])
    assert get_format(str(tmp_path / "data")) == get_format("criteria:token")
    server.script = lambda call: one_token("Yes", Yes=0.8, No=0.2)
    graded(rows, {"mode": "token"})
    assert all(line["context_messages"] in [call.body["messages"] for call in server.calls] for line in written)


def test_a_graders_verdicts_train_a_student_and_are_recorded_as_a_models(graded, server, tmp_path):
    server.script = lambda call: one_token("Yes", Yes=0.8, No=0.2) if call.shown.endswith("water") else one_token("No")
    graded([row(number, [False, True]) for number in range(20)], {"mode": "token"})
    made = prepare_grader(tmp_path / "out", tmp_path / "data", mode="token", validation=0.3)
    assert made.labelled_by == "scripted" and made.train + made.validation == 40 and "model-labelled" in made.notes[0]
    assert [line["met"] for line in read_rows(tmp_path / "data/train.jsonl")[:2]] == [pytest.approx(0.8), 0]
    record = (tmp_path / "data/grader_data.json").read_text()
    assert '"labels": "model-labelled"' in record and "127.0.0.1" not in record
    assert all(line["tags"] == ["model-labelled"] for line in read_rows(tmp_path / "data/held_out.jsonl"))
    (tmp_path / "out/responses.jsonl").unlink()
    with pytest.raises(RubricRMError, match="Repeat its `rubric-rm grade`"):
        prepare_grader(tmp_path / "out", tmp_path / "other")


def test_a_long_response_is_stored_about_once_for_all_its_criteria(tmp_path):
    draw, criteria = random.Random(0), [f"Names tree {number}" for number in range(200)]
    texts = [" ".join(draw.choices([f"w{n}" for n in range(5000)], k=17_000)) for _ in range(2)]
    rows = [{"prompt": "Hi", "response": text, "rubrics": criteria, "human_labels": [True] * 200} for text in texts]
    prepare_grader(file := write_rows(tmp_path / "labelled.jsonl", rows), tmp_path / "data", validation=0)
    assert sum(path.stat().st_size for path in (tmp_path / "data").iterdir()) < 4 * file.stat().st_size
    stored = load_dataset(str(tmp_path / "data"), cache_dir=str(tmp_path / "cache"))["train"]
    assert len(stored) == 400 and texts[1] in stored[399]["context_messages"][1]["content"]


def test_a_dataset_is_kept_when_repeated_and_replaced_only_on_request(tmp_path):
    file = write_rows(tmp_path / "labelled.jsonl", [row(0, [True, False])])
    assert prepare_grader(file, tmp_path / "data", validation=0) == prepare_grader(
        file, tmp_path / "data", validation=0
    )
    with pytest.raises(RubricRMError, match="--overwrite"):
        prepare_grader(file, tmp_path / "data", mode="token", validation=0)
    prepare_grader(file, tmp_path / "data", mode="token", validation=0, overwrite=True)
    assert read_rows(tmp_path / "data/train.jsonl")[0]["target"][0]["content"] == "Yes"


LEVELS = {"criterion": "Is it right?", "levels": {"1": "No.", "3": "Partly.", "5": "Yes."}}


@pytest.mark.parametrize(
    ("criterion", "labels", "met"),
    [
        (LEVELS, [1, 3, 4, 5, True], [False, False, True, True, True]),
        (CRITERIA[0], ["pass", "fail", 1, "met"], [True, False, True, True]),
        (CRITERIA[1], ["pass", "fail", 1, "met"], [False, True, True, True]),
    ],
)
def test_a_label_is_read_by_the_kind_of_its_criterion(criterion, labels, met, tmp_path):
    rows = [{"prompt": "Q", "response": "A", "rubric": [criterion], "label": label} for label in labels]
    records = ResponseReader(parse_source(write_rows(tmp_path / "rows.jsonl", rows)))
    assert [record.labels[0][0].met for record in records] == met


def test_a_column_of_ratings_gives_no_label_even_where_it_says_1(tmp_path):
    rows = [{"prompt": "Q", "response": "A", "rubric": ["water"], "label": rating} for rating in (1, 4)]
    assert [row.labels for row in ResponseReader(parse_source(write_rows(tmp_path / "rows.jsonl", rows)))] == [[], []]
