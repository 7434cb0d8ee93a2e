import json
import math

import numpy as np
import pytest

from rubric_rm import Criterion, Rubric, RubricRMError
from rubric_rm.core.rubric import row_rubric, rubric_text
from rubric_rm.readers.files.rubric_files import read_rubric_file

HEALTHBENCH = [
    {"criterion": "Advises rest.", "points": 5, "tags": ["axis:completeness"]},
    {"criterion": "Names a dose.", "points": -2, "tags": []},
]
RAR = [
    {"title": "Rest", "description": "Essential Criteria: Advises rest.", "weight": 5},
    {"title": "Dose", "description": "Pitfall Criteria: Names a dose.", "weight": -2},
]


def weighted(rubric):
    return [(criterion.text, criterion.points) for criterion in rubric.criteria]


@pytest.mark.parametrize(
    "value",
    [
        HEALTHBENCH,
        RAR,
        json.dumps(HEALTHBENCH),
        {"criteria": HEALTHBENCH},
        [{"requirement": "Advises rest.", "weight": "5"}, {"requirement": "Names a dose.", "weight": -2.0}],
        [Criterion("Advises rest.", 5), Criterion("Names a dose.", -2)],
        "Check these:\n1) Advises rest. (5 points)\n2) Names a dose. (-2 points)",
        Rubric.of(HEALTHBENCH).as_text(),
        np.array([c | {"tags": np.array(["a", "b"])} for c in HEALTHBENCH]),
        "1. Advises rest. [5 Pts]\r\n2. Names a dose. (−2 points)",
        "1.\xa0Advises rest. (5\xa0points)\n2.Names a dose. (-2 points)",
        "- (Weight: 5) Advises rest.\n- Names a dose (-2 points).",
        "1. Advises rest. (5 points)\n    2. Names a dose. (-2 points)",
        "## Good\n1. Advises rest. (5 points)\n\nAvoid:\n1. Names a dose. (-2 points)",
    ],
)
def test_each_layout_gives_the_same_criteria(value):
    assert weighted(Rubric.of(value)) == [("Advises rest.", 5), ("Names a dose.", -2)]


def test_an_item_keeps_its_own_lines_and_lists():
    rubric = Rubric.of("1. Covers:\n   - cost\n   - time [Hard Rule]\n2. Is kind.\n- to all [Principle]")
    assert rubric.criteria == (
        Criterion("Covers:\n- cost\n- time [Hard Rule]", 1, ("hard rule",)),
        Criterion("Is kind.\n- to all [Principle]", 1, ("principle",)),
    )
    assert Rubric.of(rubric.as_text()) == rubric
    assert weighted(Rubric.of("Is 2. 5 at most")) == [("Is 2. 5 at most", 1)]


def test_numbers_in_a_criterion_stay_text_and_what_is_left_out_or_joined_is_said():
    texts = ["Makes 3 points", "Gives f(-2) as 4", "2 points are plotted", "Gives the weight, 70", "Cites [2]"]
    assert Rubric.of("".join(f"- {text}\n" for text in texts)).criteria == tuple(map(Criterion, texts))
    assert "headings are not shown" in Rubric.of("Check:\n1. a").note and not Rubric.of("1. a").note
    assert "given one point" in Rubric.of([HEALTHBENCH[0], {"criterion": "Swears."}]).note
    assert "one criterion" in Rubric.of("Is kind.\nIs brief.").note and not Rubric.of("Is kind.\n").note


def test_both_readings_of_pitfalls_are_said():
    assert "subtracts" in Rubric.of(RAR).note and not Rubric.of(HEALTHBENCH).note
    paper = Rubric.of(RAR, pitfalls="paper")
    assert weighted(paper) == [("Advises rest.", 1), ("Names a dose.", 0.9)] and "+0.9" in paper.note


def test_the_score_is_over_positive_points_and_unclipped():
    rubric = Rubric.of(HEALTHBENCH)
    assert [rubric.score(met) for met in ([1, 0], [1, 1], [0, 1])] == [1, 0.6, -0.4]
    assert Rubric.of(HEALTHBENCH[1:]).score([0]) is None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([{"criterion": "x", "points": math.nan}], "criterion 1 has the weight nan"),
        (["x", {"criterion": "y", "weight": "inf"}], "criterion 2 has the weight 'inf'"),
        ([{"criterion": "x", "points": None}], "empty weight"),
        ([{"criterion": "x", "points": True}], "weight True"),
        ([{"criterion": "x", "points": 0}], "all zero"),
        ([{"criterion": "x", "points": 1, "weight": 2}], "they differ"),
        ([{"criterion": "x", "criterion_weight": "Major"}], "'criterion_weight', which is not read"),
        ([{"question": "x", "pass_criteria": "NO"}], "negative points"),
        ([{"points": 1}], "no text"),
        ("[{'criterion': 'x'}]", "not JSON"),
        ('{"criterion": "x", "points": -1', "not JSON"),
        ({"criteria": ["x", "y"], "weights": [1, -1]}, "'weights', which is not read"),
        ([{"criterion": "x", "penalty": 2}], "'penalty', which is not read"),
        ("The reply must NOT:\n- swear\n- lie", "criterion 1 stands under 'The reply must NOT:'"),
        ("1. Is kind.\n\n**Penalties**\n2. Swears. (2 points)", "criterion 2 stands under"),
        ("1. Is kind\n\nPenalties\n2. Swears.", "criterion 2 stands under 'Penalties'"),
        ("1. Is kind.\nNegative points\n2. Swears.", "criterion 2 stands under"),
        ("1. Is kind.\n2. Swears: -2", "may be a weight"),
        ("1. Swears (-0.5)", "may be a weight"),
        ("1. Is kind.\n\nThings the reply must avoid\n2. Swears.", "criterion 2 stands under"),
        ("1. Swears (penalty: 2)", "may be a weight"),
        ([{"criterion": "Swears.", "points": 2, "type": "Penalty"}], "has the type 'Penalty', and would earn"),
        ("Names at least one of:\n- rest\n- water", "criterion 1 stands under"),
        ("1. Is kind.\n2. Swears. (-2)", r"criterion 2 has '\(-2\)', which may be a weight"),
        ("Is kind. (5 points)\n2. Is brief.", "may be a weight"),
        ("1. [5] Is kind.", "may be a weight"),
        ("1. Swears: -2 points", "may be a weight"),
        ("1. Swears. (2 points off)", "may be a weight"),
        ("1. Swears. (2 points: a fault)", "may be a weight"),
        ("1. Is kind. (1,5 points)", "may be a weight"),
        ("Is kind. (2 points)\nSwears. (-2 points)", "may be a weight"),
        ([], "0 criteria"),
        (["x"] * 257, "257 criteria"),
        (7, "Give a list"),
    ],
)
def test_a_bad_rubric_is_refused_with_its_place(value, message):
    with pytest.raises(RubricRMError, match=f"^row 3.*{message}"):
        Rubric.of(value, "row 3")


def test_a_row_has_one_rubric():
    assert row_rubric({"reward_model": {"rubrics": RAR}, "rubric": " "}) == RAR
    assert row_rubric({"Rubrics": RAR}) == RAR
    assert row_rubric({"rubrics": [], "reward_model": "x"}) is None
    with pytest.raises(RubricRMError, match="rubrics and rubric"):
        row_rubric({"rubrics": RAR, "rubric": "Be brief."})


def test_a_judge_of_pairs_sees_text_as_written_and_criteria_with_points():
    assert rubric_text("Prefer:\n* brevity\n") == "Prefer:\n* brevity"
    assert rubric_text("Never:\n* swear (2 points)") == "Never:\n* swear (2 points)"
    assert rubric_text(json.dumps(HEALTHBENCH)) == "1. Advises rest. (5 points)\n2. Names a dose. (-2 points: a fault)"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.json", '[{"requirement": "Is kïnd.", "weight": 2}]'),
        ("r.jsonl", '{"criterion": "Is kïnd.", "points": 2}\r\n\r\n'),
        ("r.csv", "Criterion;Points;Tags\r\nIs kïnd.;2,0;\r\n;;\r\n"),
        ("r.yaml", "- requirement: Is kïnd.\n  weight: 2"),
        ("r.txt", "1. Is kïnd. (2 points)\r\n"),
    ],
)
def test_one_file_serves_all_prompts(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    assert weighted(read_rubric_file(tmp_path / name)) == [("Is kïnd.", 2)]


def test_a_spreadsheets_total_is_no_criterion(tmp_path):
    (tmp_path / "r.csv").write_text("criterion,points\nIs kind.,2\nSwears.,-1\nTotal,1\n")
    with pytest.raises(RubricRMError, match="ends with 'Total'"):
        read_rubric_file(tmp_path / "r.csv")


def test_an_items_last_line_and_a_signed_answer_stay_its_text():
    rubric = Rubric.of("1. Gives the answer: -3 (5 points)\n2. Signs off so:\n\nBest regards\n3. Is brief.")
    assert [item.text for item in rubric.criteria[:2]] == ["Gives the answer: -3", "Signs off so:\n\nBest regards"]
