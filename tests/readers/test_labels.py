"""Labels are read from the whole column, or asked for. All rows are synthetic."""

import csv
import json
import random
import re
from collections import Counter

import pytest

from rubric_rm import RubricRMError
from rubric_rm.data import prepare
from rubric_rm.readers import read_pairs
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import PairReader
from tests.data.look_alikes import jsonl, parquet_bytes, stored_rows
from tests.readers.test_layouts import outcomes

FIRST, SECOND = ("x", "y"), ("y", "x")
NUMBERED = {"prompt": "Q", "response_1": "x", "response_2": "y"}
LETTERED = {"prompt": "Q", "response_a": "x", "response_b": "y"}
FROM_ZERO = {"prompt": "Q", "response_0": "x", "response_1": "y"}
AUTO_J = {"scenario": "s", "prompt": "Q", "response 1": "x", "response 2": "y"}
ALPACA_EVAL = {"instruction": "Q", "output_1": "x", "output_2": "y", "generator_1": "m", "generator_2": "o"}
HELPSTEER3 = {"domain": "d", "context": "Q", "response1": "x", "response2": "y"}
LISTED = {"prompt": "Q", "responses": ["x", "y"]}


@pytest.mark.parametrize(
    ("row", "column", "meanings"),
    [
        (AUTO_J, "label", {0: FIRST, 1: SECOND, 2: "tie"}),
        (AUTO_J, "label", {1: SECOND}),
        (ALPACA_EVAL, "preference", {1: FIRST, 2: SECOND, 0: "tie", 1.5: "tie", 1.4999999: FIRST}),
        (HELPSTEER3, "overall_preference", {1: SECOND, 2: SECOND}),
        (HELPSTEER3, "overall_preference", {-1: FIRST, 0: "tie", 3: SECOND}),
        (NUMBERED, "overall_preference", {1: FIRST, 2: SECOND}),
        (NUMBERED, "preference", {1.0000002: FIRST, 1.97: SECOND}),
        (LETTERED, "label", {"1": FIRST, "2.0": SECOND, "tie": "tie", "skip": "unknown_label"}),
        (LETTERED, "label", {"response_0": FIRST, "response_1": SECOND}),
        (LETTERED, "label", {"A": FIRST, "B": SECOND, 7: "unknown_label"}),
        (FROM_ZERO, "label", {0: FIRST, 1: SECOND, 0.5: "tie"}),
        ({**LETTERED, "model_a": 12, "model_b": 7}, "winner", {12: FIRST, 7: SECOND}),
        (LISTED, "best", {0: FIRST, 1: SECOND}),
        (LISTED, "best", {1: FIRST, 2: SECOND}),
        (LISTED, "best", {"A": FIRST, "B": SECOND}),
    ],
)
def test_evidence_settles_the_reading(row, column, meanings, read):
    assert outcomes(read(*({**row, column: label} for label in meanings))) == list(meanings.values())


@pytest.mark.parametrize(
    ("row", "column", "flag", "meanings"),
    [
        (NUMBERED, "label", "0/1/2", {0: FIRST, 1: SECOND, 2: "tie"}),
        (NUMBERED, "label", "1/2/0", {0: "tie", 1: FIRST, 2: SECOND}),
        (NUMBERED, "label", "0/1", {1: SECOND}),
        (LETTERED, "label", "0/1/2", {1: SECOND, 2: "tie"}),
        (LISTED, "choice", "0/1/2", {1: SECOND, 2: "tie"}),
        (NUMBERED, "label", "0/1", {"response_0": FIRST, "response_1": SECOND}),
        (NUMBERED, "preference", "1/3/2", {1: FIRST, 2: "tie", 3: SECOND}),
        (NUMBERED, "preference", "2..-2", {2: FIRST, 0: "tie", -1: SECOND, -2: SECOND}),
        (NUMBERED, "overall_preference", "1/-1/0", {1: FIRST, -1: SECOND}),
        (LETTERED, "label", "1..5", {1: FIRST, 2: FIRST, 3: "tie", 5: SECOND}),
        (LETTERED, "label", "1..0", {0.9: FIRST, 0.5: "tie", 0.2: SECOND}),
        (LETTERED, "label", "right/wrong", {"right": FIRST, "wrong": SECOND}),
        (FROM_ZERO, "label", "1/0", {True: FIRST, False: SECOND}),
        (FROM_ZERO, "label", "1/2", {1: FIRST, 2: SECOND}),
        (AUTO_J, "label", "1/2/3", {1: FIRST, 2: SECOND, 3: "tie"}),
        ({**LETTERED, "model_a": 2, "model_b": 1}, "winner", "models", {2: FIRST, 1: SECOND}),
        (LISTED, "best", "0/1", {1: SECOND}),
        (LISTED, "best", "1/2/0", {0: "tie", 1: FIRST, 2: SECOND}),
    ],
)
def test_where_two_readings_fit_the_flag_that_is_offered_gives_the_truth(row, column, flag, meanings, read):
    rows = [{**row, column: label} for label in meanings]
    with pytest.raises(
        RubricRMError, match=rf"(?s)rows.jsonl, line \d, the prompt is 'Q'.*--labels {re.escape(flag)} "
    ):
        read(*rows)
    assert outcomes(read(*rows, labels=flag)) == list(meanings.values())


def test_the_question_shows_what_each_reading_prefers(read):
    with pytest.raises(RubricRMError) as asked:
        read({**LETTERED, "label": 1}, {**LETTERED, "label": 0})
    assert str(asked.value).splitlines()[1:3] == [
        "  --labels 0/1     prefers 'response_b': 'y'",
        "  --labels 1/0     prefers 'response_a': 'x'",
    ]


def test_a_side_may_have_several_spellings(read):
    rows = [{**LETTERED, "winner": label} for label in ("A更好", "B更差", "A更差")]
    assert outcomes(read(*rows, labels="A更好|B更差/A更差")) == [FIRST, FIRST, SECOND]


def test_an_index_among_more_responses(read):
    row = {"prompt": "Q", "responses": ["x", "y", "z"]}
    with pytest.raises(RubricRMError, match="--labels 1/2  prefers response number 1"):
        read({**row, "best": 1}, {**row, "best": 2})
    assert outcomes(read({**row, "best": 1}, labels="1/2")) == [("x", "y"), ("x", "z"), "tie"]
    assert outcomes(read({**row, "best": 3})) == ["tie", ("z", "x"), ("z", "y")]


def test_the_last_row_of_the_last_shard_can_refute_a_reading(tmp_path):
    jsonl(tmp_path / "0.jsonl", [{**NUMBERED, "label": 1 + n % 2} for n in range(600)])
    jsonl(tmp_path / "1.jsonl", [{**NUMBERED, "label": 0, "remark": "late"}])
    with pytest.raises(RubricRMError, match="--labels 0/1/2"):
        next(read_pairs(str(tmp_path)))


def test_the_reading_names_its_ground(tmp_path):
    reader = PairReader(parse_source(jsonl(tmp_path / "f.jsonl", [{**AUTO_J, "label": n} for n in range(3)])))
    list(reader)
    assert reader.sentences[:1] == [
        "In 'label', going by Auto-J's columns: 0 means 'response 1'; 1 means 'response 2'; 2 means a tie."
    ]


def scored(*scores):
    return [{**LETTERED, "score_a": a, "score_b": b} for a, b in scores]


def test_the_other_scores_say_which_mark_is_the_decimal_point(read):
    assert outcomes(read(*scored(("1.200", "950"), ("3,667", "4,333"), ("1", "2,5")))) == [FIRST, SECOND, SECOND]
    assert outcomes(read(*scored(("1.200", "950"), ("1,200", "950"), ("1", "2.5")))) == [SECOND, FIRST, SECOND]
    assert outcomes(read(*scored(("3.667", "4"), ("1.333", "1")))) == [SECOND, FIRST]


@pytest.mark.parametrize(
    "scores", [[("1.200", "950")], [("1.200", "9"), ("1,5", "2.5")], [("1,200", "950"), ("1,300", "2")]]
)
def test_a_mark_that_they_leave_open_is_asked_for(scores, tmp_path):
    path = jsonl(tmp_path / "f.jsonl", scored(*scores))
    with pytest.raises(RubricRMError, match=r"(?s)line 1: the score.*decimal=point.*decimal=comma"):
        list(read_pairs(path))
    assert {outcomes(read_pairs(f"{path}::decimal={mark}"))[0] for mark in ("point", "comma")} == {FIRST, SECOND}


# The flag that describes a convention, and its labels for the first side, the second and a tie.
CONVENTIONS = {
    **{flag: [[label] for label in json.loads(f"[{flag.replace('/', ',')}]")] for flag in (
        "0/1", "1/2", "1/2/0", "0/1/2", "1/2/3", "1/3/2", "-1/1/0", "1/-1/0", "0/1/-1", "0/1/0.5", "1/2/-1",
    )},
    "1/0": [[True], [False]],
    "1..2": [[1.0, 1.0003, 1.4], [1.6, 1.9999999], [1.5]],
    "1..0": [[0.97, 0.6], [0.4, 0.01], [0.5]],
    "1..5": [[1, 2], [4, 5], [3]],
    "7..1": [[7, 6, 5], [3, 2, 1], [4]],
    "-3..3": [[-3, -2, -1], [1, 2, 3], [0]],
    "2..-2": [[2, 1], [-1, -2], [0]],
    "A/B/tie": [["A"], ["B"], ["tie"]],
    "model_a/model_b": [["model_a"], ["model_b"]],
    "Response 0/Response 1": [["Response 0"], ["Response 1"]],
    "Response 1/Response 2": [["Response 1"], ["Response 2"]],
    "right/wrong": [["right"], ["wrong"]],
    "A更好/A更差": [["A更好"], ["A更差"]],
    "A/not A": [["A"], ["not A"]],
    "A ✓/A ✗": [["A ✓"], ["A ✗"]],
}  # fmt: skip
SHAPES = [
    lambda a, b, label: {"response_a": a, "response_b": b, "winner": label},
    lambda a, b, label: {"Response 1": a, "Response 2": b, "label": label},
    lambda a, b, label: {"output_1": a, "output_2": b, "preference": label},
    lambda a, b, label: {"answer_0": a, "answer_1": b, "choice": label},
    lambda a, b, label: {"left": a, "right": b, "annotator1": label, "annotator2": label, "annotator3": label},
    lambda a, b, label: {"responses": [a, b], "best": label},
    lambda a, b, label: {"texts": {"response1": a, "response2": b}, "review": {"verdict": label}},
]


def write(rows, folder, rng):
    kinds = ["jsonl", "json", "shards", "parquet"] + ["csv"] * ("texts" not in rows[0])
    path = folder / f"rows.{(kind := rng.choice(kinds))}"
    folder.mkdir()
    if kind == "shards":
        for start in range(0, len(rows), 5):
            jsonl(path / f"{start:03}.jsonl", rows[start : start + 5])
    elif kind == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=rng.choice(",;\t")).writerows([rows[0], *(row.values() for row in rows)])
    elif kind == "jsonl":
        jsonl(path, rows)
    else:
        path.write_bytes(parquet_bytes(rows) if kind == "parquet" else json.dumps(rows).encode())
    return path


@pytest.mark.parametrize("flag", CONVENTIONS)
def test_prepare_gives_the_truth_or_stops_and_never_flips_a_pair(flag, tmp_path):
    rng, labels, ends = random.Random(flag), CONVENTIONS[flag], Counter()
    for number, shape in enumerate(SHAPES * 2):
        # Every label occurs, since no reader can tell a column that lacks some from another convention's.
        votes = [(side, label) for side, its in enumerate(labels) for label in its]
        votes += rng.choices(votes, k=rng.randrange(12))
        rng.shuffle(votes)
        if rng.random() < 0.5:
            votes.sort(key=lambda vote: vote[0], reverse=rng.random() < 0.5)
        texts = [("GOOD", "BAD"), ("BAD", "GOOD"), ("TIE one", "TIE two")]
        rows = [{"prompt": f"Q{n}", **shape(*texts[side], label)} for n, (side, label) in enumerate(votes)]
        path, out = write(rows, tmp_path / str(number), rng), tmp_path / f"out{number}"
        try:
            prepare(path, out, near_duplicates="skip")
            ends["read"] += 1
        except RubricRMError as error:
            assert "--labels" in str(error)
            prepare(path, out, near_duplicates="skip", labels=flag)
        found = {row["prompt"][0]["content"]: row["chosen"][0]["content"] for row in stored_rows(out)}
        assert found == {f"Q{n}": "GOOD" for n, (side, _) in enumerate(votes) if side < 2}, rows
    if flag in ("A/B/tie", "model_a/model_b"):
        assert ends["read"] == 2 * len(SHAPES)


def test_two_of_three_responses_keep_their_own_scores_and_letters(read):
    row, picked = {**LETTERED, "response_c": "z"}, {"columns": {"a": "response_a", "b": "response_c"}}
    assert outcomes(read(row | {"score_a": 3, "score_b": 2, "score_c": 9}, **picked)) == [("z", "x")]
    votes = (row | {"winner": letter} for letter in "ABC")
    assert outcomes(read(*votes, **picked)) == [("x", "z"), "unknown_label", ("z", "x")]
    with pytest.raises(RubricRMError, match="No column says"):
        read(row | {"score_a": 3, "score_b": 2}, **picked)


@pytest.mark.parametrize(
    "label", [{"winner": "A"}, {"winner": "model_a"}, {"score_a": 2, "score_b": 1}, {"winner_a": 1, "winner_b": 0}]
)
def test_naming_the_columns_crosswise_flips_no_label(label, read):
    assert outcomes(read(LETTERED | label, columns={"a": "response_b", "b": "response_a"})) == [FIRST]


def test_systems_that_are_called_a_and_b_are_asked_about(read):
    rows = [{**LETTERED, "model_a": first, "model_b": second, "winner": "A"} for first, second in ("AB", "BA")]
    assert outcomes(read(rows[0])) == [FIRST]
    with pytest.raises(RubricRMError, match=r"A/B +prefers 'response_a'.*\n.*models +prefers 'response_b'"):
        read(*rows)
    assert outcomes(read(*rows, labels="A/B")) == [FIRST, FIRST]
    assert outcomes(read(*rows, labels="models")) == [FIRST, SECOND]
    assert outcomes(read(*(rows[1] | {"winner": side} for side in ("model_a", "Response A", "A>B")))) == [FIRST] * 3


def test_a_remark_with_a_word_for_a_tie_is_no_tie(read):
    ties = ["tie (both bad)", "a tie", "both are not good", "neither A nor B is better", "A and B are equal"]
    others = ["A is better, but both are wrong", "not equal", "both fine, prefer B", "not quite the same"]
    others += ["B, same facts but clearer", "A, though both work", "same as B but longer", "draw? no, A"]
    found = outcomes(read(*(LETTERED | {"winner": label} for label in ("A", "B", *ties, *others))))
    assert found[2:] == ["tie"] * len(ties) + ["unknown_label"] * len(others)


def test_scores_are_compared_only_under_one_rubric(read):
    rated = [("Brief?", "long", 1), ("Brief?", "short", 3), ("Thorough?", "long", 5), ("Thorough?", "short", 2)]
    rows = [{"prompt": "Q", "rubric": rubric, "response": text, "score": score} for rubric, text, score in rated]
    found = read(*rows)
    assert [row.pair.rubric for row in found] == ["Brief?", "Thorough?"]
    assert outcomes(found) == [("short", "long"), ("long", "short")]
    with pytest.raises(RubricRMError, match="different rubrics are not compared"):
        read(rows[0], rows[3])
    typed_once = [rows[0], rows[1] | {"rubric": ""}, rows[2] | {"rubric": "Brief? ", "response": "mid"}]
    assert [row.pair.rubric for row in read(*typed_once)] == ["Brief?"] * 3
