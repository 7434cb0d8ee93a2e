import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rubric_rm import Pair, RubricRMError
from rubric_rm.formats import get_format
from rubric_rm.readers import Rejection, Row
from tests.data.look_alikes import chat


def outcomes(items):
    """A reason, or the better and the worse response's text."""
    pairs = [item.reason if isinstance(item, Rejection) else item.pair for item in items]
    pairs = [pair.swapped() if getattr(pair, "winner", None) == "B" else pair for pair in pairs]
    return [pair if isinstance(pair, str) else (pair.a[-1].content, pair.b[-1].content) for pair in pairs]


def parts(text):
    return [{"type": "text", "text": text}]


SIDES = {"prompt": "Q", "response_a": "bad", "response_b": "good"}
NUMBERED = {"prompt": "Q", "response1": "bad", "response2": "good"}
RUBRIC_RM = (
    "[The following is the conversation between Assistant A and the user]\nUser: Q\nAssistant A: bad\n\n"
    "[The following is the conversation between Assistant B and the user]\nUser: Q\nAssistant B: good\n"
)
RM_R1 = (
    "[Client Question]\nQ\n\n[The Start of Chatbot A's Response]\nbad\n[The End of Chatbot A's Response]\n\n"
    "[The Start of Chatbot B's Response]\ngood\n[The End of Chatbot B's Response]"
)
RM_R1_TURNS = (
    "[The Start of the Conversation between Chatbot A and the Client]\nUser: Q\nChatbot A: good\n"
    "[The End of the Conversation between Chatbot A and the Client]\n\n"
    "[The Start of the Conversation between Chatbot B and the Client]\nUser: Q\nChabot B: bad\n"
    "[The End of the Conversation between Chatbot B and the Client]"
)
LAYOUTS = {
    "whole conversations": {"chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
    "with the prompt again": {
        "prompt": "Q",
        "chosen": chat("Q", "good"),
        "rejected": chat("Q", "bad"),
        "messages": chat("Q", "good"),
    },
    "beside an sft column": {"messages": chat("Q", "good"), "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
    "strings beside an sft column": {"messages": chat("Q", "good"), "chosen": "good", "rejected": "bad"},
    "sft with a worse answer": {"messages": chat("Q", "good"), "rejected_response": "bad"},
    "with a blank prompt": {"prompt": "", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
    "strings": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "messages": {"prompt": chat("Q"), "chosen": chat("", "good")[1:], "rejected": chat("", "bad")[1:]},
    "synonyms": {"Question": "Q", "Preferred Answer": "good", "rejectedResponse": "bad"},
    "hh": {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
    "hh prompt": {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "good", "rejected": "bad"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "alpaca": {"instruction": "Q", "input": "", "output": "other", "chosen": "good", "rejected": "bad"},
    "openai": {
        "input": {"messages": chat("Q"), "tools": []},
        "preferred_output": chat("", "good")[1:],
        "non_preferred_output": chat("", "bad")[1:],
    },
    "content parts": {"chosen": chat(parts("Q"), parts("good")), "rejected": chat(parts("Q"), parts("bad"))},
    "lists in cells": {"chosen": json.dumps(chat("Q", "good")), "rejected": repr(chat("Q", "bad"))},
    "arena": {"conversation_a": chat("Q", "bad"), "conversation_b": chat("Q", "good"), "winner": "model_b"},
    "arena one-hot": {
        "prompt": '["Q"]',
        "response_a": '["bad"]',
        "response_b": '["good"]',
        "winner_model_a": 0,
        "winner_model_b": 1,
        "winner_tie": 0,
    },
    "model name": {**SIDES, "model_a": "x-1", "model_b": "y-2", "winner": "y-2"},
    "from zero": {"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1},
    "helpsteer3": {
        "domain": "general",
        "context": chat("Q"),
        "response1": "bad",
        "response2": "good",
        "overall_preference": 1,
    },
    "helpsteer2": {
        "prompt": "Q",
        "response_1": "bad",
        "response_2": "good",
        "preference_strength": 1,
        "preference_statement": "",
    },
    "a strength beside scores": {**NUMBERED, "score1": 1, "score2": 2, "preference_strength": 1},
    "nemo rl": {
        "context": chat("Q"),
        "completions": [
            {"rank": 1, "completion": chat("", "bad")[1:]},
            {"rank": 0, "completion": chat("", "good")[1:]},
        ],
    },
    "answers with authors": {
        "question": "Q",
        "answers": [
            {"text": "good", "pm_score": 4, "author": "human"},
            {"text": "bad", "pm_score": 0, "author": "kim"},
        ],
    },
    "chat completions": {
        "prompt": "Q",
        "chosen": {"choices": [{"message": {"role": "assistant", "content": "good"}}]},
        "rejected": {"choices": [{"message": {"role": "assistant", "content": "bad"}}]},
    },
    "letters in chosen": {**SIDES, "chosen": "B", "rejected": "A"},
    "models in chosen": {**SIDES, "model_a": "x-1", "model_b": "y-2", "chosen": "y-2", "rejected": "x-1"},
    "places in chosen": {"prompt": "Q", "responses": ["other", "bad", "good"], "chosen": 3, "rejected": 2},
    "texts in chosen": {**SIDES, "chosen": "good", "rejected": "bad"},
    "a copy as the label": {**SIDES, "chosen": "good"},
    "a column as the label": {"prompt": "Q", "summary_1": "bad", "summary_2": "good", "winner": "summary_2"},
    "two scores": {**SIDES, "score_a": 2, "score_b": "7,5"},
    "scores settle a bare label": {
        "history": "Q",
        "human_ref_A": "bad",
        "human_ref_B": "good",
        "score_A": 1,
        "score_B": 9,
        "labels": 0,
    },
    "scores": {"prompt": "Q", "responses": ["bad", "good"], "scores": [1, 2]},
    "ranks": {"prompt": "Q", "responses": ["bad", "good"], "ranks": [2, 1]},
    "scored objects": {
        "instruction": "Q",
        "completions": [{"response": "bad", "overall_score": 1}, {"response": "good", "overall_score": 8}],
    },
    "ranked objects": {"prompt": "Q", "answers": [{"answer": "bad", "rank": 2}, {"answer": "good", "rank": 1}]},
    "rater columns": {**NUMBERED, "annotator1": 2, "annotator2": 1, "annotator3": 2},
    "rater list": {**SIDES, "votes": ["B", "tie", "b"]},
    "rater objects": {**SIDES, "annotations": [{"rater": "x", "label": "B"}, {"rater": "y", "label": "B"}]},
    "rubric-rm rl": {
        "context_messages": [{"role": "system", "content": "Judge."}, *chat(RUBRIC_RM)],
        "winner": "model_b",
    },
    "rubric-rm sft": {"context_messages": chat(RUBRIC_RM), "winner": "B"},
    "rubric-rm sft message": {
        "context_messages": chat(RUBRIC_RM),
        "winner": [{"role": "assistant", "content": "<answer>[[B]]</answer>"}],
    },
    "rm-r1": {"context_messages": chat(RM_R1), "winner": "model_b"},
    "rm-r1 misspelt speaker": {"context_messages": chat(RM_R1_TURNS), "winner": "model_a"},
    "our prompt alone": {
        "context_messages": get_format("rubric").messages(Pair.of("Q", "bad", "good")),
        "winner": "model_b",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair(layout, read):
    [row] = read(LAYOUTS[layout])
    assert Pair.of("Q", "good", "bad", "A") in (row.pair, row.pair.swapped())


@pytest.mark.parametrize(
    "label",
    [
        "B",
        " b ",
        "Model B",
        "[[B]]",
        "B>A",
        "A<<B",
        "right",
        "Response 2",
        "b-is-better",
        "B is better than A",
        2,
        "2.0",
    ],
)
def test_label_spellings(label, read):
    assert outcomes(read({**NUMBERED, "label": label})) == [("good", "bad")]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**SIDES, "winner": "tie (bothbad)"}, "tie"),
        ({**SIDES, "winner": "A=B"}, "tie"),
        ({**SIDES, "winner": "a is worse"}, "unknown_label"),
        *(
            ({**SIDES, "winner": label}, "unknown_label")
            for label in ("A更差", "A хуже", "A ✗", "-A", "A?", "A 👎", "!A")
        ),
        ({**LAYOUTS["arena one-hot"], "response_a": "[null]"}, "empty_response"),
        ({"prompt": '["Q", "R"]', "chosen": '["x", "y"]', "rejected": '["z", null]'}, "empty_response"),
        ({**SIDES, "winner": None}, "missing_label"),
        ({**SIDES, "votes": ["A", "B"]}, "no_majority"),
        ({**LAYOUTS["strings"], "score_chosen": 3, "score_rejected": 3.0}, "tie"),
        ({**LAYOUTS["strings"], "score_chosen": 1, "score_rejected": 3}, "scores_disagree"),
        ({**LAYOUTS["strings"], "rejected": " good\n"}, "identical_responses"),
        ({**LAYOUTS["strings"], "rejected": " "}, "empty_response"),
        ({**LAYOUTS["strings"], "chosen": None}, "empty_response"),
        ({**LAYOUTS["strings"], "prompt": ""}, "missing_prompt"),
        ({**LAYOUTS["strings"], "prompt": "\ud83d"}, "bad_encoding"),
        ({**LAYOUTS["strings"], "magnitude": 7}, "bad_weight"),
        ({**LAYOUTS["strings"], "prompt": chat([{"type": "image_url", "image_url": {"url": "x"}}])}, "missing_image"),
        ({**LAYOUTS["strings"], "prompt": chat([{"type": "input_audio", "input_audio": {}}])}, "not_text"),
        ({**LAYOUTS["strings"], "prompt": [{"role": "narrator", "content": "Q"}]}, "unknown_role"),
        ({"chosen": chat("Q", "good"), "rejected": chat("R", "bad")}, "different_prompts"),
        ({"prompt": "Q", "chosen": "good"}, "unpaired"),
        ([1, 2], "malformed"),
    ],
)
def test_a_bad_row_is_rejected_with_its_place_and_reason(row, reason, read):
    good, bad = read(LAYOUTS["strings"], row)
    assert isinstance(good, Row)
    assert (bad.reason, bad.place.rsplit("/", 1)[1]) == (reason, "rows.jsonl, line 2")


def test_turns_keep_their_roles_and_conversations_may_part_early(read):
    [row] = read({"system": "S", "chosen": chat("Q", "one", "R", "two"), "rejected": chat("Q", "uno", "R", "dos")})
    assert row.pair.conversation == (("system", "S"), ("user", "Q"))
    assert row.pair.b == (("assistant", "uno"), ("user", "R"), ("assistant", "dos"))


def test_alpaca_joins_input_and_history(read):
    [row] = read({"instruction": "Do", "input": "this", "history": [["Hi", "Hello"]], "chosen": "x", "rejected": "y"})
    assert row.pair.conversation == (("user", "Hi"), ("assistant", "Hello"), ("user", "Do\n\nthis"))


def test_tool_turns_are_shown_and_their_ids_do_not_part_the_sides(read):
    def side(id, answer):
        call = {"id": id, "type": "function", "function": {"name": "sum", "arguments": '{"n": 2}'}}
        turns = [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": "4"},
        ]
        return [*chat("Q"), *turns, {"role": "assistant", "content": answer}]

    [row] = read({"chosen": side("c1", "four"), "rejected": side("c2", "five")})
    assert row.pair.conversation[1:] == (("tool_call", 'sum({"n": 2})'), ("tool", "4"))


def test_a_long_cell_as_python_prints_it_is_still_messages(read):
    long = 'It\'s "good",\n' * 30_000
    assert outcomes(read({"chosen": repr(chat("Q", long)), "rejected": repr(chat("Q", "bad"))})) == [(long, "bad")]


def test_a_response_that_is_json_stays_text(read):
    assert outcomes(read({"prompt": "Q", "chosen": '{"value": 3}', "rejected": "[1, 2]"})) == [
        ('{"value": 3}', "[1, 2]")
    ]


def test_lists_give_every_pair_or_the_extremes(read):
    row = {"prompt": "Q", "responses": ["x", "y", "z"], "scores": [1, 5, 1]}
    assert outcomes(read(row)) == [("y", "x"), "tie", ("y", "z")]
    assert outcomes(read(row, best_and_worst=True)) == [("y", "x")]
    assert outcomes(read({"prompt": "Q", "chosen": ["x"], "rejected": ["y", "z"]})) == [("x", "y"), ("x", "z")]
    assert outcomes(read({"prompt": "Q", "responses": ["x"] * 65, "scores": [1] * 65})) == ["too_many_responses"]


@pytest.mark.parametrize(
    ("low", "high"), [("(2.5)", "1.5-"), ("−3", "２"), ("999", "1,200.5"), ("999,9", "1.200,5"), ("0,125", "1 200,5")]
)
def test_scores_as_people_type_them(low, high, read):
    assert outcomes(read({**SIDES, "score_a": low, "score_b": high})) == [("good", "bad")]


def test_a_score_that_is_no_sure_number_is_not_guessed(read):
    row = {"prompt": "Q", "responses": ["x", "y", "z"], "scores": [1, "1,200", 3]}
    assert outcomes(read(row)) == ["missing_label", ("z", "x")]


def test_rated_responses_are_grouped_by_prompt(read):
    rows = [{"prompt": prompt, "response": text, "score": score} for prompt, text, score in ("Qx1", "Rz4", "Qy2")]
    assert outcomes(read(*rows)) == [("y", "x"), "unpaired"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "x", "label": True},
        {"messages": chat("Q", "x")},
        {"instruction": "Q", "output": "x"},
    ],
)
def test_unpaired_data_is_refused(row, read):
    with pytest.raises(RubricRMError, match="unpaired"):
        read(row)


def test_labels_that_could_mean_either_side_are_not_guessed(read):
    rows = [{**SIDES, "label": 1}, {**SIDES, "label": 0}]
    with pytest.raises(RubricRMError, match="--labels"):
        read(*rows)
    assert outcomes(read(*rows, labels="0/1")) == [("good", "bad"), ("bad", "good")]


def test_columns_are_mapped_where_names_say_nothing(read):
    row = {"x": "Q", "start": "so ", "y": "good", "z": "bad", "pick": "left"}
    with pytest.raises(RubricRMError, match=r"--column.*'x', 'start'"):
        read(row)
    assert outcomes(read(row, columns={"prompt": "x", "chosen": "start+y", "rejected": "z"})) == [("so good", "bad")]
    assert outcomes(read(row, columns={"prompt": "x", "a": "y", "b": "z", "label": "pick"})) == [("good", "bad")]
    with pytest.raises(RubricRMError, match="no column 'w'"):
        read(row, columns={"prompt": "w"})


def test_margins_become_weights(read):
    rows = [{**LAYOUTS["strings"], "magnitude": magnitude} for magnitude in (1, 3, 10)]
    rows += [{**SIDES, "preference": "b-is-slightly-better"}, {**LAYOUTS["rm-r1"], "winner": '["model_b", 0.8]'}]
    assert [row.weight for row in read(*rows)] == [1.0, 0.8, 0.5, 0.5, 0.8]


KEYS = st.sampled_from(
    ["role", "content", "from", "value", "type", "text", "tool_calls", "messages", "score", "label", "function"]
)
WORDS = st.sampled_from(["user", "assistant", "A", "[]", "[1]", "{}", '[{"role": 1}]']) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 3) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(LAYOUTS.values())), st.data())
def test_no_value_in_any_column_crashes_a_reader(read, row, data):
    damaged = {**row, data.draw(st.sampled_from([*row, "system", "tools", "history", "weight"])): data.draw(VALUES)}
    try:
        items = read(row, damaged)
    except RubricRMError as error:
        assert "--labels" in str(error)
    else:
        assert len(items) >= 2
