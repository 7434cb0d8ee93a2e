"""Rows that belong together stay together, from one command to the next. All labels here are synthetic."""

import json
import re

import pyarrow.parquet as pq
import pytest
from PIL import Image

from rubric_rm import RubricRMError
from rubric_rm.data import prepare
from rubric_rm.data.distillation import distill
from rubric_rm.evaluation import evaluate
from rubric_rm.labelling import label
from rubric_rm.rubric_writing import write_rubrics
from rubric_rm.tuning import tune
from tests.evaluation.conftest import pairs, scripted, write_lines
from tests.scripted_server import ScriptedServer, prefers_good, prefers_longer


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def steps(dialogues, count, opening=()):
    return [
        {"prompt": chat(*opening, f"topic {n}.", *["Go on", "And then?"] * step), "chosen": "good", "rejected": "bad"}
        for n in range(dialogues)
        for step in range(count)
    ]


def rows_in(folder, split):
    return [row for path in folder.glob(f"data/{split}-*") for row in pq.read_table(path).to_pylist()]


def rated(number, response, score, **more):
    return {"prompt": f"question {number}", "response": response, "score": score, **more}


SHAPES = {
    "long dialogues": steps(40, 21),
    "dialogues after a greeting": steps(40, 3, ("Hi", "Hello")),
    "a fixed example first": steps(40, 1, ("Add 1 and 1.", "2", "Add 2 and 2.", "4")),
    "a few long dialogues": steps(40, 1) + steps(4, 60),
    "many rubrics": [row | {"rubric": f"Is of kind {kind}"} for row in steps(40, 1) for kind in range(25)],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_no_topic_is_in_both_splits(shape, tmp_path):
    out = prepare(write_lines(tmp_path / "rows.jsonl", SHAPES[shape]), tmp_path / "out", validation=0.25).out
    trained, held_out = (set(re.findall(r"topic \d+", str(rows_in(out, split)))) for split in ("train", "validation"))
    assert (len(trained), len(held_out)) == (30, 10) and not trained & held_out


def test_chats_that_only_share_a_greeting_are_not_held_out_as_one(tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", steps(60, 1, ("Hi", "Hello")) + steps(40, 1))
    assert prepare(data, tmp_path / "out", validation=0.1).splits["validation"] == 10


def test_a_few_fixed_examples_do_not_leave_too_few_groups(tmp_path):
    rows = [row for shot in range(12) for row in steps(50, 1, (f"Example {shot}", "Done"))]
    assert prepare(write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "out").splits["validation"] == 30


def test_tune_counts_a_dialogue_once(tmp_path):
    with ScriptedServer(prefers_good) as server, pytest.raises(RubricRMError, match="gives 12 prompts"):
        tune(write_lines(tmp_path / "rows.jsonl", steps(12, 10)), server.url, tmp_path / "out")


def test_a_pair_counts_once_however_many_rated_it(tmp_path):
    rows = [rated(0, text, score + rater) for rater in range(5) for text, score in (("long and good", 5), ("bad", 1))]
    rows += [rated(n, text, score) for n in range(1, 11) for text, score in (("good", 5), ("long and bad", 1))]
    summary = evaluate(write_lines(tmp_path / "rows.jsonl", rows), scripted(prefers_longer), tmp_path / "out")
    assert (summary.items, summary.score) == (11, pytest.approx(100 / 11))


def test_rated_rows_are_gathered_across_files(tmp_path):
    for score in range(3):
        write_lines(tmp_path / f"rows/model_{score}.jsonl", [rated(n, f"answer {score}", score) for n in range(10)])
    assert prepare(tmp_path / "rows", tmp_path / "out").pairs == 30


def test_rated_rows_about_different_pictures_of_one_name_stay_apart(tmp_path):
    for colour in ("red", "blue"):
        rows = [rated(0, f"{colour} {score}", score, image="1.png") for score in (1, 2)]
        write_lines(tmp_path / f"rows/{colour}/rated.jsonl", rows)
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"rows/{colour}/1.png")
    assert prepare(tmp_path / "rows", tmp_path / "out").pairs == 2


@pytest.mark.parametrize("best", ["good", "<think>Hm.</think>\nvery  good"])
def test_a_rubric_from_a_reference_that_is_a_rated_response_has_seen_the_label(best, tmp_path):
    rows = [rated(n, text, score, reference=best) for n in range(5) for text, score in (("bad", 1), (best, 5))]
    writer = scripted(lambda call: "<rubric>1. Is as the reference.</rubric>")
    write_rubrics(write_lines(tmp_path / "rows.jsonl", rows), writer, tmp_path / "rubrics", basis="reference")
    with pytest.raises(RubricRMError, match="label"):
        evaluate(tmp_path / "rubrics", scripted(prefers_good), tmp_path / "out")


def test_a_judges_labels_are_marked_and_never_outvote_the_datas_own(tmp_path):
    row = {"prompt": "question", "response_a": "short", "response_b": "the longer one"}
    rows = [row | {"winner": None}] * 2 + [row | {"winner": "A"}, row | {"prompt": "another", "winner": None}]
    label(write_lines(tmp_path / "rows.jsonl", rows), scripted(prefers_longer), tmp_path / "labels")
    out = prepare(tmp_path / "labels", tmp_path / "out", validation=0).out
    chosen = {row["prompt"][0]["content"]: row["chosen"][0]["content"] for row in rows_in(out, "train")}
    assert chosen == {"question": "short", "another": "the longer one"}
    assert json.loads((out / "dataset.json").read_text())["labels"] == "model-labelled"
    (out / "dataset.json").write_text(re.sub(r'"labels": "model-labelled",', "", (out / "dataset.json").read_text()))
    assert prepare(tmp_path / "labels", out, validation=0).pairs == 2, "as an earlier release wrote it"
    assert "model-labelled" in str(evaluate(tmp_path / "labels", scripted(prefers_longer), tmp_path / "eval").notes)


def test_preparing_a_folder_of_traces_says_that_they_are_left_behind(tmp_path):
    first = prepare(write_lines(tmp_path / "rows.jsonl", pairs(20)), tmp_path / "pairs", validation=0)
    distill(first.out, scripted(prefers_good), tmp_path / "traces")
    warned = [
        "its traces" in str(prepare(tmp_path / name, tmp_path / f"{name}2").warnings) for name in ("pairs", "traces")
    ]
    assert warned == [False, True]


def test_an_output_inside_the_datas_folder_does_not_become_data(tmp_path):
    write_lines(tmp_path / "data/rows.jsonl", pairs(20))
    for _ in range(2):
        assert prepare(tmp_path / "data", tmp_path / "data/prepared").pairs == 20
        assert evaluate(tmp_path / "data", scripted(prefers_good), tmp_path / "data/out/eval").items == 20
    with pytest.raises(RubricRMError, match="holds only what commands wrote"):
        prepare(tmp_path / "data/out", tmp_path / "again")


def test_other_data_that_begins_alike_does_not_replace_an_evaluation(tmp_path):
    evaluate(write_lines(tmp_path / "all.jsonl", pairs(60)), scripted(prefers_good), tmp_path / "out")
    with pytest.raises(RubricRMError, match="the data was"):
        evaluate(write_lines(tmp_path / "part.jsonl", pairs(30)), scripted(prefers_good), tmp_path / "out")
    assert (
        evaluate(write_lines(tmp_path / "more.jsonl", pairs(70)), scripted(prefers_good), tmp_path / "out").usage[
            "reused"
        ]
        == 120
    )
