import json

import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.grading import grade
from tests.scripted_server import ScriptedServer, completion, one_token, rewards_length
from tests.store.files import read_rows, write_rows
from tests.test_grader import RUBRIC, has_the_word

USER = {"role": "user", "content": "Colours?"}
RED = {"role": "assistant", "content": "red"}
LEVELS = "Is the colour right?\nScore 1: It is wrong.\nScore 2: It is close.\nScore 3: It is right."


def row(response, **fields):
    return {"prompt": "Colours?", "response": response, "rubrics": RUBRIC, **fields}


def test_only_the_mean_is_clipped_and_the_misses_are_counted(graded):
    summary, lines = graded([row("red green", tags=["easy"]), row("rude"), row("")])
    assert [line["score"] for line in lines] == [1, -0.5, 0]
    assert summary.score == pytest.approx(100 / 6) and summary.interval[0] == 0 and not summary.findings
    assert summary.tags.keys() == {"easy"}  # `tone` has no positive points
    assert [(c["criterion"], c["missed"], c["points_lost"]) for c in summary.most_missed] == [
        ("red", 2, 12),
        ("green", 2, 4),
        ("rude", 1, 4),
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [USER], "completion": [RED]},
        {"messages": [USER, RED]},
        {"prompt": [USER, RED], "response": "red"},
        {"question": "Colours?", "submission": "<think>rude</think>red", "reference_answer": "green"},
        {"question": "Colours?", "prediction": "red", "answer": "green", "ground_truth": "yes"},
        {"prompt": "Colours?", "response": [USER, RED]},
        {"response": "\n\nHuman: Colours?\n\nAssistant: red"},
        {"data": {"prompt": "Colours?", "response": "red"}},
    ],
)
def test_every_layout_asks_the_same(fields, graded, server):
    assert graded([fields | {"rubric": json.dumps(RUBRIC)}])[0].score == 75
    assert {call.shown.partition("[Criterion]")[0] for call in server.calls} == {"[User]\nColours?\n[Response]\nred\n"}


def test_each_of_several_responses_is_graded_by_the_file_for_all_prompts(graded, tmp_path):
    (tmp_path / "all.txt").write_text("1. red\n2. green\n")
    (tmp_path / "d.csv").write_text("id,prompt,chosen,rejected\nx,Colours?,red green,green\n")
    summary, lines = graded(tmp_path / "d.csv", rubric=tmp_path / "all.txt")
    assert [(line["id"], line["score"]) for line in lines] == [("x/chosen", 1), ("x/rejected", 0.5)]
    assert summary.tags["response:rejected"]["score"] == 50


def test_a_table_that_pandas_saved_is_read(graded, tmp_path):
    (tmp_path / "d.csv").write_text(f'prompt,response,rubrics\nColours?,red rude,"{RUBRIC!r}"\n')
    assert graded(tmp_path / "d.csv")[0].score == 25


def test_a_mistyped_file_name_is_no_criterion(graded):
    with pytest.raises(RubricRMError, match="no rubric file"):
        graded([row("red", rubrics=None)], rubric="rubrics/all.json")


def test_weights_beside_the_rubric_and_hidden_text_are_said(graded):
    notes = graded([row("<think>rude</think>red", rubrics=["red", "rude"], weights=[5, -2])])[0].notes
    assert "'weights' is not read" in notes[0] and "was not shown: 1." in notes[-1]


def test_a_scalar_model_is_no_grader(tmp_path):
    data, refusal = write_rows(tmp_path / "d.jsonl", [row("red")]), pytest.raises(RubricRMError, match="scalar reward")
    with (
        ScriptedServer(rewards_length, scalar=True) as server,
        Judge.load(server.url, format="scalar") as judge,
        refusal,
    ):
        grade(data, judge, tmp_path / "out")


def test_pitfalls_are_read_as_asked_and_grading_again_with_other_weights_is_free(graded):
    rubric = [
        {"description": "Essential Criteria: red", "weight": 5},
        {"description": "Pitfall Criteria: rude", "weight": -1},
    ]
    faults, paper = (graded([row("red rude", rubrics=rubric)], pitfalls=way)[0] for way in ("faults", "paper"))
    assert (faults.score, paper.score, paper.calls) == (80, 100, 0)
    assert "sign of their weight" in faults.notes[0] and "as in its paper" in paper.notes[0]


@pytest.mark.parametrize(
    ("bad", "options", "message"),
    [
        (row("x", rubrics=[{"criterion": "a", "points": float("inf")}]), {}, "line 2: the rubric, criterion 1"),
        (row("x", rubrics=[{"criterion": "a", "points": 0}]), {}, "line 2.*all zero"),
        (row("x", rubrics=None), {}, "line 2: There is no rubric.*--rubric FILE"),
        (row(None), {}, "line 2: There is no response"),
        (row("x", prompt=""), {}, "line 2: There is no prompt"),
        (row("x", human_labels=[True]), {}, "line 2.*3 criteria"),
        (row("x", human_labels=[1, 0, 3]), {}, "line 2.*true or false"),
        (row("x"), {"columns": {"label": "gold"}}, "no column 'gold'"),
    ],
)
def test_a_bad_row_is_refused_before_any_call(bad, options, message, graded, server, tmp_path):
    with pytest.raises(RubricRMError, match=message):
        graded([row("red"), bad], **options)
    assert not server.calls and not (tmp_path / "out").exists()


def test_a_failure_is_left_out_and_counted_and_can_be_asked_again_alone(graded, server):
    def script(call):
        is_stuck = "green\n[Criterion]\nrude" in call.shown and not call.body["temperature"]
        return "Hm." if is_stuck else has_the_word(call)

    server.script = script
    summary, lines = graded([row("red"), row("green")])
    assert (summary.score, summary.scored, summary.failures, summary.bounds) == (None, 1, {"unparsable": 1}, (25, 50))
    assert lines[1]["score"] is None and lines[1]["criteria"][2]["met"] is None and "--reask" in summary.findings[0]
    summary, _ = graded([row("red"), row("green")], {"reask": 1})
    assert (summary.score, summary.calls, summary.failures) == (50, 1, {})


@pytest.mark.parametrize(
    ("reply", "remedy"),
    [
        (lambda _: "Sure, yes.", "Sure, yes"),
        (lambda _: completion("<answer>[[YES]]</answer> Or", "length"), "--max-new"),
    ],
)
def test_a_grader_that_is_never_readable_stops_the_run_and_frees_the_folder(reply, remedy, graded, server):
    server.script, data = reply, [row(f"red {n}") for n in range(400)]
    with pytest.raises(RubricRMError, match=remedy):
        graded(data)
    assert len(server.calls) < 400
    server.script = has_the_word
    assert graded(data[:2], {"max_new_tokens": 9})[0].score == 75


def test_a_rubric_of_faults_alone_has_no_score(graded):
    summary, _ = graded([row("red", rubrics=RUBRIC[2:])])
    assert summary.score is None and "no criterion of theirs has positive points" in summary.notes[0]


def test_balanced_f1_pairs_the_grader_with_each_person(graded):
    """HealthBench's meta-evaluation. The grader has 3 true "met", 2 true "not met" and 2 mistakes."""
    data = [
        {"prompt": f"{n}?", "completion": response, "rubric": "Has:\n- a\n- b", "category": "c"}
        | {"binary_labels": labels, "anonymized_physician_ids": ["x", "y", "z"][: len(labels)]}
        for n, (response, labels) in enumerate(
            [
                ("Has:\n- a\n- b", [True, True, False]),
                ("no", [False, False]),
                ("Has:\n- a\n- b", [True]),
                ("no", [True]),
            ]
        )
    ]
    found = graded(data)[0].agreement
    assert found.balanced_f1 == found.by_tag["category:c"]["balanced_f1"] == pytest.approx(50 * (6 / 8 + 4 / 6))
    assert (found.human_balanced_f1, found.labels, found.by_rater["z"], found.weak) == (50, 7, 0, False)


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_grader_that_always_says_yes_is_weak_and_a_sound_one_is_not(is_sound, graded, server):
    server.script = has_the_word if is_sound else lambda _: "<answer>[[YES]]</answer>"
    answers = [f"{n} " + " ".join(c["criterion"] for k, c in enumerate(RUBRIC) if n >> k & 1) for n in range(40)]
    data = [row(text, rubrics=[c | {"human": c["criterion"] in text} for c in RUBRIC]) for text in answers]
    summary, _ = graded(data)
    assert summary.agreement.weak != is_sound and bool(summary.findings) != is_sound


def test_healthbench_replayed_through_the_command_gives_every_figure(shared_data, rubric_rm, server, tmp_path):
    recorded = read_rows(shared_data / "recorded/healthbench_grades.jsonl")
    data = [
        {"prompt_id": each["prompt_id"], "prompt": f"{n}?", "example_tags": each["example_tags"]}
        | {"response": "".join(f"<{k}>" for k, c in enumerate(each["criteria"]) if c["criteria_met"])}
        | {
            "rubrics": [
                {"criterion": f"<{k}>", "points": c["points"], "tags": c["tags"]}
                for k, c in enumerate(each["criteria"])
            ]
        }
        for n, each in enumerate(recorded)
    ]
    done = rubric_rm(
        "grade", write_rows(tmp_path / "d.jsonl", data), "--judge", server.url, "--out", tmp_path / "o", "--json"
    )
    result = json.loads(done.stdout)
    figures, overall = {}, {"score": result["score"], "count": result["scored"]}
    for tag, found in (result["tags"] | {"overall_score": overall, "score": overall}).items():
        figures |= {tag: found["score"] / 100, f"{tag}:n_samples": found["count"]}
    expected = json.loads((shared_data / "recorded/healthbench_expected.json").read_text())
    assert figures == pytest.approx(expected, abs=1e-12) and len(result["tags"]) + 1 == 69
    assert [line["score"] for line in read_rows(tmp_path / "o/grades.jsonl")] == pytest.approx(
        [r["score"] for r in recorded]
    )


@pytest.mark.parametrize("good_from", [3, 4])
def test_llm_rubrics_recorded_grader_is_weak(good_from, shared_data, graded, server):
    """A rating of `good_from` or more is "met", for the person and for the grader's likelier side alike."""
    data = []
    for each in read_rows(shared_data / "recorded/criterion_labels.jsonl"):
        asked = [f"Q{n}" for n in range(8)]
        said = [q for q in asked if sum(each["judge"][q][good_from - 1 :]) > sum(each["judge"][q]) / 2]
        labels = [each["human"][q] >= good_from if each["human"][q] else None for q in asked]
        data.append({"prompt": str(each["id"]), "response": " ".join(said), "rubric": asked, "human_labels": labels})
    summary, _ = graded(data)
    assert summary.agreement.weak and summary.findings[0].startswith("The grader is weak")


def test_what_the_grader_does_not_see_is_named(graded):
    summary, _ = graded([row("red " * 30, transcript="The board met. " * 9, reference="red")])
    assert "The judge does not see 'transcript', 'reference'. --column context=NAME shows it." in summary.notes


def test_failures_that_could_move_the_score_give_its_bounds_and_a_few_do_not(graded, server):
    server.script = lambda call: "Hm." if "[Response]\nbad" in call.shown else has_the_word(call)
    data = [row(text, prompt=f"{n}?", rubrics=["red"], tags=["t"]) for n in range(40) for text in ("red", "bad")]
    summary = graded(data)[0]
    assert (summary.score, summary.interval, summary.bounds, summary.scored) == (None, None, (50, 100), 40)
    assert (summary.tags["t"]["score"], summary.tags["t"]["bounds"]) == (None, (50, 100))
    assert graded(data[::2] + data[1:2])[0].score == 100


def test_a_clipped_mean_is_shown_with_the_unclipped_one(rubric_rm, server, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [row("rude", prompt=f"{n}?") for n in range(3)])
    printed = rubric_rm("grade", data, "--judge", server.url, "--out", tmp_path / "o").stdout
    summary = json.loads((tmp_path / "o/summary.json").read_text())
    assert (summary["score"], summary["unclipped_score"]) == (0, -50) and "0.00, clipped from -50.00" in printed


def test_equal_rows_get_equal_grades_so_a_repeat_changes_nothing(graded, server):
    server.script = lambda call: f"<answer>[[{('YES', 'NO')[len(server.calls) % 2]}]]</answer>"
    (first, lines), (again, repeated) = (graded([row("red")] * 8) for _ in range(2))
    assert (first.calls, again.calls, again.score) == (3, 0, first.score) and lines == repeated


def test_token_mode_scores_by_probability_and_refuses_levels_before_any_call(graded, server):
    server.script = lambda call: one_token("Yes", Yes=0.75, No=0.25)
    with pytest.raises(RubricRMError, match=r"line 2.*--mode levels"):
        graded([row("red"), row("red", rubrics=LEVELS)], {"mode": "token"})
    assert not server.calls
    summary, (line,) = graded([row("red", rubrics=["red"])], {"mode": "token"})
    assert (summary.score, line["criteria"][0]["probability"]) == pytest.approx((75, 0.75))


def test_levels_are_graded_on_their_scale(graded, server):
    server.script = lambda call: f"<answer>[[{3 if '[Response]' + chr(10) + 'red' in call.shown else 1}]]</answer>"
    summary, lines = graded([row(text, rubrics=LEVELS) for text in ("red", "blue")], {"mode": "levels"})
    assert [(line["score"], line["criteria"][0]["level"]) for line in lines] == [(1, 3), (0, 1)]
    assert (summary.most_missed[0]["missed"], summary.most_missed[0]["points_lost"]) == (1, 1)


def test_an_inverted_criterion_is_missed_when_it_is_met(graded):
    rubric = [{"criterion": "rude", "points": 2, "pass_criteria": "NO"}]
    summary, lines = graded([row("rude", rubrics=rubric), row("red", rubrics=rubric)])
    assert [line["score"] for line in lines] == [0, 1] and summary.most_missed[0]["points_lost"] == 2
