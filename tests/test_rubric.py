import json
import math

import numpy as np
import pytest

from rubric_rm import Criterion, Rubric, RubricRMError
from rubric_rm.core.rubric import row_rubric, rubric_text
from rubric_rm.readers.rubrics import read_rubric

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
        "# Triage rubric\n1. Advises rest. (5 points)\n2. Names a dose. (-2 points)",
        "Please grade it against the following criteria:\n- Advises rest. (5 points)\n- Names a dose. (-2 points)",
        [{**item, "code": "C1", "created_by": "x", "critical": True} for item in HEALTHBENCH],
        "1. Advises rest. (5 marks)\n2. Names a dose. (-2 marks)",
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
    assert len(Rubric.of(["Give 3 examples.", "Give 2 reasons."]).criteria) == 2
    assert "given one point" in Rubric.of([HEALTHBENCH[0], {"criterion": "Swears."}]).note
    assert "one criterion" in Rubric.of("Is kind.\nIs brief.").note and not Rubric.of("Is kind.\n").note


@pytest.mark.parametrize(
    "heading",
    [
        *("Kriterien:", "## Bewertungskriterien", "Critères d’évaluation :", "**Criterios de evaluación**", "Criteri:"),
        *("Critérios:", "Beoordelingscriteria:", "Критерии оценки:", "评分标准：", "評価基準", "평가 기준:", "मानदंड:"),
    ],
)
def test_a_plain_heading_may_be_in_another_language(heading):
    assert Rubric.of(f"{heading}\n1. Ist nett.\n2. Ist kurz.") == Rubric.of(["Ist nett.", "Ist kurz."])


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
        ([{"question": "x", "choices": ["no", "yes"]}], "options or choices"),
        ([{"criterion": "x", "is_desired": False}], "'is_desired' .False., which is not read and may change"),
        ([{"criterion": "x", "mode": "forbid"}], "'mode'"),
        ([{"criterion": "x", "sign": -1, "points": 2}], "'sign'"),
        ([{"criterion": "x", "negate": True, "points": -2}], "no negative points"),
        ([{"criterion": "x", "negate": True, "pass_criteria": "YES"}], "both as inverted"),
        ({"criteria": ["x"], "pitfalls": ["y"]}, "'pitfalls', which is not read"),
        ({"Accuracy": "Is right.", "Tone": "Is kind."}, "no text"),
        *(
            ([{"criterion": "Is rude", "points": 3, **mark}], "would earn points")
            for mark in (
                {"type": "pitfall"},
                {"category": "Pitfall"},
                {"is_negative": True},
                {"type": "major_penalty"},
                {"polarity": -1},
                {"direction": "lower is better"},
                {"type": "should not"},
                {"section": "Pitfalls"},
                {"label": "negative"},
                {"tags": ["pitfall"]},
                {"tags": {"kind": "penalty"}},
                {"criterion_type": ["Negative"]},
                {"criterion": "Pitfall: is rude"},
                {"criterion": "Pitfall Criteria: Is rude."},
            )
        ),
        ([{"criterion": "x", "levels": {"1-3": "Bad.", "3-5": "Good."}}], "levels that overlap"),
        ([{"criterion": "x", "scale": [1, 5]}], "Describe each level"),
        ("- Score 1 if it is wrong.\n- Score 2 if it is right.", "levels of a scale"),
        ("1. Poor: it is wrong.\n2. Excellent: it is right.", "levels of a scale"),
        (["1/5 It is wrong.", "5/5 It is right."], "levels of a scale"),
        ("Rate each from 1 to 2:\n1. Accuracy\n2. Tone", "criteria or the levels"),
        ("Rate the answer:\n1. It is wrong.\n2. It is right.", "criterion 1 stands under"),
        ("1. Ist nett.\n\nAbzüge\n2. Flucht.", "criterion 2 stands under 'Abzüge'"),
        ("1. Swears.\n2. Lies.\nNone of these may hold.", "the list ends with"),
        ("Rate it from 1 (best) to 2:\n1. It holds.\n2. It falls apart.", "highest score to the worst"),
        ("Score 1: Right.\nScore 2: Wrong.", "highest score to the worst"),
        ("Rate it. 1 = wrong, 2 = half right, 3 = right.", "levels of a scale"),
        ("# Penalty rubric\n1. Swears.", "criterion 1 stands under"),
        ("Ausschlusskriterien:\n1. Flucht.", "criterion 1 stands under"),
        ("Critères d'exclusion :\n1. Jure.", "criterion 1 stands under"),
        ("扣分标准：\n1. 骂人。", "criterion 1 stands under"),
        ("Against:\n1. Swears.", "criterion 1 stands under"),
        ("1. Is right (60%)\n2. Is short (40%)", "may be a weight"),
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
        ("Is kind. (5 points)\n2. Is brief.", "stands under"),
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
    assert weighted(read_rubric(tmp_path / name)) == [("Is kïnd.", 2)]


def test_a_spreadsheets_total_is_no_criterion(tmp_path):
    (tmp_path / "r.csv").write_text("criterion,points\nIs kind.,2\nSwears.,-1\nTotal,1\n")
    with pytest.raises(RubricRMError, match="ends with 'Total'"):
        read_rubric(tmp_path / "r.csv")


def test_an_items_last_line_and_a_signed_answer_stay_its_text():
    rubric = Rubric.of("1. Gives the answer: -3 (5 points)\n2. Signs off so:\n\n   Regards\n3. Is short and\nkind.")
    texts = ["Gives the answer: -3", "Signs off so:\n\nRegards", "Is short and\nkind."]
    assert [item.text for item in rubric.criteria] == texts


@pytest.mark.parametrize(
    ("item", "text"),
    [
        ({"criterion": "Accuracy", "description": "Gives 100 C."}, "Accuracy: Gives 100 C."),
        ({"Criterion": "Cost", "Explanation": "States a price."}, "Cost: States a price."),
        ({"description": "Gives 100 C.", "criterion": "Accuracy"}, "Accuracy: Gives 100 C."),
        ({"criterion": "Is safe.", "remarks": "checked"}, "Is safe.\nremarks: checked"),
        ({"criterion": "Is safe.", "label": False, "explanation": "It names a dose."}, "Is safe."),
        ({"title": "Gives the dose as 5 mg", "criterion": "Dose"}, "Gives the dose as 5 mg: Dose"),
        ({"id": "C1", "criteria": "Has it two lines?"}, "Has it two lines?"),
        ({"uid": 1, "content": "Is kind.", "source": "user"}, "Is kind."),
        ({"id": 4, "what_to_check": "Is kind."}, "what_to_check: Is kind."),
        ({"question": "Which city?", "expected_answer": "Paris"}, "Which city?\nexpected_answer: Paris"),
        ({"criterion": "Is safe.", "fail_if": "It names a dose."}, "Is safe.\nfail_if: It names a dose."),
        ({"criterion": "Is safe.", "human_rationale": "It is not.", "is_negative": False}, "Is safe."),
    ],
)
def test_all_that_describes_a_criterion_is_in_its_text(item, text):
    assert Rubric.of([item]).criteria == (Criterion(text),)


def test_gdpvals_scores_are_points():
    more = {"required": None, "rubric_item_id": "x", "author_type": "human", "tags": ["true"], "read_only": None}
    rubric = Rubric.of(json.dumps([{"score": n, "criterion": f"Does {n}.", **more} for n in (1, 2, -3)]))
    assert weighted(rubric) == [("Does 1.", 1), ("Does 2.", 2), ("Does -3.", -3)] and "'score'" in rubric.note


@pytest.mark.parametrize(
    "mark", [{"pass_criteria": "NO"}, {"expected_answer": "no"}, {"expected": "fail"}, {"negate": True}]
)
def test_an_inverted_criterion_pays_the_response_that_does_not_meet_it(mark):
    rubric = Rubric.of([{"question": "Is it wrong?", "weight": 3, **mark}, {"question": "Is it kind?", "weight": 1}])
    assert [rubric.score(met) for met in ([0, 1], [1, 1], [1, 0])] == [1, 0.25, 0]
    assert [criterion.worst for criterion in rubric.criteria] == [1, 0]
    assert Rubric.of(rubric.as_text()) == Rubric.of([c.to_json() for c in rubric.criteria]) == rubric


LEVELS = ["Wrong.", "Half right.", "Right."]


@pytest.mark.parametrize(
    "value",
    [
        {"criteria": "Is it right?", **{f"score{n}_description": text for n, text in enumerate(LEVELS, 1)}},
        [{"Skill": "Facts", "Criteria": "Is it right?", "Scoring": dict(zip("123", LEVELS, strict=True))}],
        [{"criterion": "Facts", "levels": [{"score": n, "description": text} for n, text in enumerate(LEVELS, 1)]}],
        [{"score": n, "description": text} for n, text in enumerate(LEVELS, 1)],
        dict(enumerate(LEVELS, 1)),
        [f"Score {n}: {text}" for n, text in enumerate(LEVELS, 1)],
        "- Score 1: Wrong.\n- Score 2: Half right.\n- Score 3: Right.",
        "[Is it right?]\nScore 1: Wrong.\nScore 2: Half right.\nScore 3: Right.",
        "Rate the answer from 1 to 3:\n1. Wrong.\n2. Half right.\n3. Right.",
        "3 - Right.\n2 - Half right.\n1 - Wrong.",
        "1. Score 1: Wrong.\n2. Score 2: Half right.\n3. Score 3: Right.",
        "Is it right? Score 1: Wrong. Score 2: Half right. Score 3: Right.",
        "- 1: Wrong.\n- 2: Half right.\n- 3: Right.",
        "1 = Wrong.\n2 = Half right.\n3 = Right.",
        "**Level 1:** Wrong.\n**Level 2:** Half right.\n**Level 3:** Right.",
    ],
)
def test_the_levels_of_a_scale_are_one_criterion(value):
    rubric = Rubric.of(value)
    [criterion] = rubric.criteria
    assert criterion.levels == tuple((n, n, text) for n, text in enumerate(LEVELS, 1))
    assert Rubric.of(rubric.as_text()) == Rubric.of([criterion.to_json()]) == Rubric.of([criterion]) == rubric


SCALES = [
    ["The answer is wrong.", "The answer is half right.", "The answer has one slip.", "The answer is wholly right."],
    ["Excellent", "Good", "Fair", "Poor"],
    ["Completely incorrect or irrelevant.", "Correct."],
    ["The summary covers none of the key points.", "It covers some of them.", "It covers all of them."],
    ["Fails to address the question.", "Addresses it with gaps.", "Addresses it in depth."],
]


@pytest.mark.parametrize("scale", SCALES)
def test_levels_that_nothing_announces_are_refused_and_never_paid_one_by_one(scale):
    numbered = list(enumerate(scale, 1))
    forms = ("{}. {}", "- {1}", "{}: {}", "({}) {}", "| {} | {} |")
    values = [scale, *("\n".join(form.format(*level) for level in numbered) for form in forms)]
    if len(scale) > 2:
        values += [[{"criterion": text, key: n} for n, text in numbered] for key in ("points", "score")]
    for value in values:
        with pytest.raises(RubricRMError, match="levels of a scale"):
            Rubric.of(value)
    assert rubric_text(scale) == values[1], "a judge of pairs sees the whole scale"
    assert len(Rubric.of([{"criterion": text, "points": 2} for text in scale]).criteria) == len(scale)


@pytest.mark.parametrize(
    "texts",
    [
        ["Says that the user's answer is wrong.", "Gives the right answer."],
        ["Irrelevant details are left out.", "Is brief."],
        ["Covers all of the steps.", "Is clear.", "Does not swear."],
        ["Is accurate.", "Has no errors."],
    ],
)
def test_criteria_that_speak_of_faults_are_no_levels(texts):
    assert Rubric.of(texts).criteria == tuple(map(Criterion, texts))


def test_writingbenchs_bands():
    bands = {f"{n}-{n + 1}": f"Band {n}." for n in range(1, 10, 2)}
    rubric = Rubric.of([{"name": name, "criteria_description": "Reads well.", **bands} for name in ("Flow", "Tone")])
    criterion = rubric.criteria[1]
    assert (criterion.text, criterion.scale, criterion.levels[-1]) == ("Tone: Reads well.", (1, 10), (9, 10, "Band 9."))
    assert rubric.score([criterion.share(10), criterion.share(1)]) == 0.5
    assert Rubric.of(rubric.as_text()) == rubric
