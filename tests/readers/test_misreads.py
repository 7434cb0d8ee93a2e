"""Rows that could be read the wrong way round, or with a part left out. All are synthetic."""

import itertools
import json

import pytest

from rubric_rm import RubricRMError
from rubric_rm.readers import Rejection
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import PairReader, ResponseReader
from tests.data.look_alikes import jsonl

PAIR = {"prompt": "Name a tree.", "chosen": "Oak.", "rejected": "Cod."}
BATTLE = {"prompt": "Name a tree.", "response_a": "Oak.", "response_b": "Cod."}


def turn(role, text):
    return {"role": role, "content": text}


def result(item):
    """The winner's text, or why there is no pair."""
    if isinstance(item, Rejection):
        return item.reason
    return (item.pair.a if item.pair.winner == "A" else item.pair.b)[-1].content


@pytest.fixture
def reader(tmp_path):
    def reader(*rows, view=PairReader, **options):
        guidance = Guidance(fallback=["Is right."] if view is ResponseReader else None)
        return view(parse_source(jsonl(tmp_path / "rows.jsonl", rows), **options), guidance)

    return reader


def test_plain_rows_give_what_the_general_rules_give(reader):
    question, system = turn("user", "Q"), turn("system", "Be brief.")
    texts = ["x", " x ", "y", "", "<think>t</think>x", "t</think>y", "prompt", '["x"]', "Human: Q\n\nAssistant: x"]
    openings = [[], [question], [system, question], [turn("assistant", "Hi"), question], [turn("user", " ")]]
    cells = [None, ["x"], *texts, *([*opening, turn("assistant", text)] for opening in openings for text in "xy")]
    prompts = [None, "Q", "Other", '["Q"]', [system, question], ["Q", "x"], [question, turn("assistant", "x")]]
    rows = [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}
        for prompt, chosen, rejected in itertools.product(prompts, cells, cells)
        for more in ({}, {"messages": chosen})
    ]
    # An empty list of tools changes nothing, but takes a row off the short path.
    short, general = (
        [getattr(item, "reason", item) for item in reader(*(row | more for row in rows))]
        for more in ({}, {"tools": []})
    )
    assert short == general and sum(not isinstance(item, str) for item in short) > 500


@pytest.mark.parametrize(
    "withdrawn", [{"Status": "Draft"}, {"state": "discarded"}, {"is_draft": True}, {"submitted": False}]
)
def test_a_vote_that_was_not_handed_in_does_not_count(withdrawn, read):
    votes = [{"label": "A"}, {"label": "B", **withdrawn}, {"label": "B", **withdrawn}]
    assert list(map(result, read({**BATTLE, "votes": votes}))) == ["Oak."]


def test_each_raters_column_may_have_a_status(read):
    votes = {"rater_1": "A", "rater_2": "B", "rater_3": "B", "rater_2_status": "draft", "rater_3_status": "draft"}
    assert list(map(result, read(BATTLE | votes))) == ["Oak."]


@pytest.mark.parametrize("row", [PAIR, {**BATTLE, "score_a": 2, "score_b": 1}, {**BATTLE, "winner": "A"}])
def test_a_rows_status_withdraws_any_kind_of_preference(row, read):
    rows = ({**row, "status": status} for status in ("submitted", "discarded", "skipped"))
    assert list(map(result, read(*rows))) == ["Oak.", "missing_label", "missing_label"]


def test_a_discarded_rating_is_in_no_pair(read):
    rated = [("Oak.", 5, "submitted"), ("Eel.", 9, "discarded"), ("Cod.", 1, "submitted")]
    rows = ({"prompt": "Q", "response": text, "score": score, "status": status} for text, score, status in rated)
    assert list(map(result, read(*rows))) == ["missing_label", "Oak."]


def test_a_response_that_several_raters_score_has_their_mean(read):
    rated = [("Oak.", 5), ("Cod.", 4), ("Oak.", 3), ("Cod.", 1)]
    rows = ({"prompt": "Q", "response": text, "score": score} for text, score in rated)
    assert list(map(result, read(*rows))) == ["Oak."]


def test_a_label_goes_by_the_ids_of_listed_responses(read):
    def row(first, second, best):
        return {
            "prompt": "Q",
            "responses": [{"id": first, "text": "Cod."}, {"id": second, "text": "Oak."}],
            "best": best,
        }

    assert list(map(result, read(row("B", "A", "A"), row("A", "B", "B")))) == ["Oak.", "Oak."]
    assert list(map(result, read(row(1, 0, 0), row(0, 1, 1)))) == ["unknown_label", "Oak."]


def test_a_label_that_does_not_decide_is_named_and_its_tie_is_obeyed(reader):
    pairs = reader({**PAIR, "winner": "tie"}, {**PAIR, "winner": "A"})
    assert list(map(result, pairs)) == ["tie", "Oak."] and "'winner' does not decide" in pairs.notes[0]


@pytest.mark.parametrize(
    "columns", [("gpt-4", "llama"), ("output_gpt4", "output_llama"), ("chosen_text", "rejected_text")]
)
def test_names_of_systems_are_never_taken_for_the_responses(columns, read):
    row = {"prompt": "Q", "chosen": "GPT-4", "rejected": "Llama", **dict(zip(columns, ("Oak.", "Cod."), strict=True))}
    with pytest.raises(RubricRMError, match="may only point at a response"):
        read(row)
    assert list(map(result, read(row, columns={"chosen": "chosen"}))) == ["GPT-4"]
    assert list(map(result, read(row, {**row, "chosen": "It is an oak."}))) == ["GPT-4", "It is an oak."]


@pytest.mark.parametrize(
    "more", [{"answers": ["oak", "elm"]}, {"option_a": "oak", "option_b": "cod"}, {"A": 1, "B": 2}]
)
def test_a_questions_options_and_right_answers_are_no_responses(more, read, reader):
    assert list(map(result, read(PAIR | more))) == ["Oak."]
    graded = reader({"question": "Name a tree.", "prediction": "Oak.", **more}, view=ResponseReader)
    assert [record.response[-1].content for record in graded] == ["Oak."]
    assert repr(next(iter(more))) in graded.notes[-1]


@pytest.mark.parametrize("name", ["request", "body"])
def test_the_judge_sees_the_request_that_the_model_saw(name, read):
    messages = [turn("system", "Be brief."), turn("user", "Oaks are trees. Name a tree.")]
    [row] = read({name: {"messages": messages}, "question": "Name a tree.", "chosen": "Oak.", "rejected": "Cod."})
    assert [step._asdict() for step in row.pair.conversation] == messages


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"source": ["Oaks are trees."]}, "source"),
        ({"prompt": {"text": "Name a tree.", "passages": ["Oaks are trees."]}}, "prompt.passages"),
        ({"chosen": {"text": "Oak.", "citations": ["A book of trees."]}}, "chosen.citations"),
    ],
)
def test_passages_that_no_judge_sees_are_named(more, name, reader):
    pairs = reader(PAIR | more)
    assert list(map(result, pairs)) == ["Oak."] and f"does not see {name!r}" in pairs.notes[0]


def test_a_models_name_is_no_system_prompt(reader):
    rated = [("gpt-4", "Oak.", 5), ("llama", "Cod.", 1)]
    pairs = reader(*({"system": name, "prompt": "Q", "response": text, "score": n} for name, text, n in rated))
    assert [row.pair.conversation for row in pairs] == [(("user", "Q"),)] and "seems to name models" in pairs.notes[0]
    named = {**PAIR, "system": "gpt-4"}
    assert [len(row.pair.conversation) for row in reader(named, {**PAIR, "system": "Be brief."})] == [2, 2]
    assert [len(row.pair.conversation) for row in reader(named, columns={"system": "system"})] == [2]


def test_scores_are_not_joined_by_position_to_responses_under_names(read):
    row = {"prompt": "Q", "responses": {"y": "Oak.", "x": "Cod."}}
    assert list(map(result, read({**row, "scores": {"x": 1, "y": 5}}, {**row, "scores": [1, 5]}))) == [
        "Oak.",
        "malformed",
    ]


def test_short_answers_beside_the_right_one_are_responses(read):
    row = {"question": "2 + 2?", "chosen": "4", "rejected": "5", "answer": "4", "solution": "2 + 2 = 4"}
    assert list(map(result, read(row))) == ["4"]


def test_lists_of_prompts_are_no_conversation(read):
    prompts = {"prompt": ["Name a tree.", "Name a fish."]}
    by_column = {**prompts, "chosen": ["Oak.", "Cod."], "rejected": ["Cod.", "Oak."]}
    assert list(map(result, read(PAIR | prompts, by_column))) == ["malformed", "malformed"]


def test_nothing_beside_a_files_rows_is_lost(tmp_path):
    document = {"name": "trees", "system_prompt": "Be brief.", "kept": [PAIR], "more": {"later": [PAIR]}}
    (path := tmp_path / "rows.json").write_text(json.dumps(document))
    pairs = PairReader(parse_source(path))
    assert len(list(pairs)) == 2 and "'header_system_prompt'" in pairs.notes[0]
    shown = PairReader(parse_source(path, {"system": "header_system_prompt"}))
    assert [row.pair.conversation[0] for row in shown] == [("system", "Be brief.")] * 2
