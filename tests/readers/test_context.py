"""Nothing that the judge needs is lost, however deep it lies. All rows are synthetic."""

import json
from dataclasses import replace

import pytest

from rubric_rm import Pair, RubricRMError
from rubric_rm.core.episode import public
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import PairReader
from tests.data.look_alikes import chat, jsonl
from tests.readers.test_layouts import RM_R1, outcomes

ANSWERS = {"chosen": "good", "rejected": "bad"}
PAIR = Pair.of("Q", "bad", "good", "B")


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"prompt": "Q", "context": "P"}, ["Q\n\nP"]),
        ({"prompt": "Q", "input": 5}, ["Q\n\n5"]),
        ({"prompt": "Categorise", "input": "Cat"}, ["Categorise\n\nCat"]),
        ({"prompt": "Given P  and R, Q", "context": "P and R"}, ["Given P  and R, Q"]),
        ({"prompt": "Q", "context": "", "documents": []}, ["Q"]),
        ({"prompt": "Q", "reference": "good", "rationale": "It is."}, ["Q"]),
        ({"prompt": "Do this.", "question": "Q"}, ["Do this.\n\nQ"]),
        ({"question": "Q", "input": "I", "context": "P"}, ["Q\n\nI\n\nP"]),
        ({"query": "Q", "passages": ["P", {"title": "T"}]}, ['Q\n\nP\n\n{"title": "T"}']),
        ({"prompt": chat("Hi", "Hello", "Q"), "article": "P"}, ["Hi", "Hello", "Q\n\nP"]),
        ({"prompt": "Q", "context": chat("Hi", "Hello")}, ["Hi", "Hello", "Q"]),
        ({"prompt": "More", "context": chat("More tea?", "Yes")}, ["More tea?", "Yes", "More"]),
        ({"question": "Q", "context": json.dumps(chat("Hi", "Hello"))}, ["Hi", "Hello", "Q"]),
        ({"prompt": "Q", "history": "\n\nHuman: Hi\n\nAssistant: Hello"}, ["Hi", "Hello", "Q"]),
        ({"prompt": "Q", "messages": chat("Hi", "Hello", "Q", "good")}, ["Hi", "Hello", "Q"]),
        ({"passage": "P", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")}, ["Q\n\nP"]),
        ({"prompt": "P", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")}, ["P", "Q"]),
    ],
)
def test_context_reaches_the_prompt_once(row, turns, read):
    [found] = read(ANSWERS | row)
    assert [content for _, content in found.pair.conversation] == turns
    assert outcomes([found]) == [("good", "bad")]


def test_context_can_be_named_or_ignored(read):
    row = {"prompt": "Q", "context": "P", "menu": "M", "hours": "H", **ANSWERS}
    assert read(row, columns={"context": "menu+hours"})[0].pair.conversation == (("user", "Q\n\nM\n\nH"),)
    assert read(row, columns={"context": ""})[0].pair.conversation == (("user", "Q"),)


def test_rated_responses_to_other_passages_are_not_compared(read):
    rows = [{"prompt": "Q", "context": p, "response": text, "score": score} for p, text, score in ("Px1", "Rz4", "Py2")]
    assert outcomes(read(*rows)) == [("y", "x"), "unpaired"]


@pytest.mark.parametrize("write", ["Human: hi\n\nAssistant: {}".format, lambda text: json.dumps(chat("hi", text))])
def test_a_dialogue_that_was_asked_for_stays_a_response(write, read):
    [row] = read({"prompt": "Write a dialogue.", "chosen": write("good"), "rejected": write("bad")})
    assert row.pair == Pair.of("Write a dialogue.", write("good"), write("bad"), "A")
    [row] = read({"prompt": "hi", "chosen": write("good"), "rejected": write("bad")})
    assert row.pair == Pair.of("hi", "good", "bad", "A")


@pytest.mark.parametrize("first", [0, 1])
def test_a_vote_is_on_its_own_turn(first, read):
    sides = {"conversation_a": chat("Q", "a1", "R", "a2"), "conversation_b": chat("Q", "b1", "R", "b2")}
    alike = {**sides, "conversation_b": chat("Q", "a1", "R", "b2")}
    votes = [(sides, 1, "model_b"), (sides, 0, "model_a"), (alike, 0, "model_a")]
    found = read(*({**row, "turn": first + turn, "winner": winner} for row, turn, winner in votes))
    assert outcomes(found) == [("b2", "a2"), ("a1", "b1"), "same_at_turn"]
    assert found[1].pair == Pair.of("Q", "a1", "b1", "A")


def test_tools_stay_beside_a_conversations_own_system_turn(read):
    system = {"role": "system", "content": "S"}
    [row] = read({"tools": ["sum"], "chosen": [system, *chat("Q", "x")], "rejected": [system, *chat("Q", "y")]})
    assert row.pair.conversation == (("system", 'Tools: ["sum"]'), ("system", "S"), ("user", "Q"))


CALLS = {
    "responses": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "c", "name": "sum", "arguments": '{"n": 2}'},
        {"type": "function_call_output", "call_id": "c", "output": '{"text": "ok", "total": 4}'},
    ],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "sum", "input": {"n": 2}}]},
        {"role": "user", "content": [{"type": "tool_result", "content": {"text": "ok", "total": 4}}]},
    ],
    "chat completions": [
        {"role": "assistant", "tool_calls": [{"function": {"name": "sum", "arguments": '{"n": 2}'}}]},
        {"role": "tool", "content": {"text": "ok", "total": 4}},
    ],
}


@pytest.mark.parametrize("api", CALLS)
def test_nemo_gyms_rollouts_keep_their_calls_and_results(api, read):
    def rollout(output, text, reward):
        said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        return {
            "responses_create_params": {"input": chat("Q"), "instructions": "S", "tools": [{"name": "sum"}]},
            "response": {"id": text, "text": {"format": {"type": "text"}}, "output": [*output, said]},
            "reward": reward,
        }

    [row] = read(rollout(CALLS[api], "four", 1.0), rollout([], "five", 0.0))
    assert replace(row.pair, a=public(row.pair.a)) == Pair(
        (("system", "S"), ("system", 'Tools: [{"name": "sum"}]'), ("user", "Q")),
        (("tool_call", 'sum({"n": 2})'), ("tool", '{"text": "ok", "total": 4}'), ("assistant", "four")),
        (("assistant", "five"),),
        "A",
    )


def task(*annotations):
    return {"id": 1, "data": {"prompt": "Q", "answer1": "bad", "answer2": "good"}, "annotations": list(annotations)}


def annotation(*values, **more):
    return {"result": [{"value": value} for value in values], **more}


RIGHT, LEFT = {"selected": "right"}, {"selected": "left"}
VERL = {"data_source": "s", "prompt": chat("Q"), "reward_model": {"style": "rule", "ground_truth": "model_b"}}
NESTED = {
    "label studio": task(annotation({"text": ["Close."]}, RIGHT), annotation(LEFT, was_cancelled=True)),
    "label studio raters": task(annotation(RIGHT), annotation(LEFT), annotation(RIGHT)),
    "label studio choices": task(annotation({"choices": ["Polite"]}, {"choices": ["Answer 2"]})),
    "verl": {**VERL, "extra_info": {"index": 0, "response_a": "bad", "response_b": "good"}},
    "verl with a judge's prompt": {**VERL, "prompt": chat(RM_R1)},
    "verl with both": {
        **VERL,
        "prompt": chat("Which is better for Q, bad or good?"),
        "extra_info": {"question": "Q", "response_a": "bad", "response_b": "good"},
    },
    "nemo gym": {
        "responses_create_params": {"input": chat("Q"), "metadata": {"response_1": "bad", "response_2": "good"}},
        "score_1": 2,
        "score_2": 5,
        "ranking": 6,
    },
    "by letter": {"prompt": "Q", "responses": {"a": "bad", "b": "good"}, "scores": {"a": 1, "b": 2}},
    "a label with remarks": {"prompt": "Q", "a": "bad", "b": "good", "label": {"winner": "B", "confidence": 1}},
    "dotted headings": {"data.prompt": "Q", "data.answer1": "bad", "data.answer2": "good", "review.winner": "B"},
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_fields_are_found(name, read):
    assert [row.pair for row in read(NESTED[name])] == [PAIR]


def test_a_task_without_one_answer_is_not_guessed(read):
    rows = task(), task(annotation(RIGHT, LEFT))
    assert outcomes(read(*rows)) == ["missing_label", "unknown_label"]
    columns = {"label": "annotations.result.0.value.selected"}
    assert outcomes(read(*rows, columns=columns)) == ["missing_label", ("good", "bad")]


def test_nested_fields_are_named_with_dots(read):
    row = {"job": {"ask": "Q"}, "runs": [{"said": "bad", "marks": {"fun": 1}}, {"said": "good", "marks": {"fun": 2}}]}
    with pytest.raises(RubricRMError, match=r"'job\.ask'"):
        read(row)
    by_place = {"prompt": "job.ask", "chosen": "runs.1.said", "rejected": "runs.0.said"}
    assert read(row, columns=by_place)[0].pair == PAIR.swapped()
    assert (
        read(row, columns={"prompt": "job.ask", "responses": "runs.said", "scores": "runs.marks.fun"})[0].pair == PAIR
    )
    with pytest.raises(RubricRMError, match=r"no column 'job\.asks'"):
        read(row, columns={**by_place, "prompt": "job.asks"})


def test_two_nested_labels_are_not_chosen_between(read):
    row = {"prompt": "Q", "a": "bad", "b": "good", "person": {"winner": "B"}, "model": {"winner": "A"}}
    with pytest.raises(RubricRMError, match=r"--column label=NAME.*person\.winner"):
        read(row)
    assert read(row, columns={"label": "person.winner"})[0].pair == PAIR


def test_a_reader_gives_the_context_and_says_how_it_read_the_labels(tmp_path):
    rows = [
        {"prompt": "Q", "context": "P", "output_1": "x", "output_2": text, "label": n}
        for n, text in ((1, "y"), (2, "z"))
    ]
    reader = PairReader(parse_source(jsonl(tmp_path / "rows.jsonl", rows)))
    assert [(row.pair.conversation, row.pair.winner) for row in reader] == [((("user", "Q\n\nP"),), n) for n in "AB"]
    assert "1 means 'output_1'; 2 means 'output_2'" in reader.notes[0]
