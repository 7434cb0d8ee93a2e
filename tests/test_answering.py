"""Two policies answer the same prompts, and the other commands say which did better."""

import json
import shutil
from pathlib import Path

import pytest

from rubric_rm import Judge, RubricRMError
from rubric_rm.answering import answer
from rubric_rm.evaluation import compare_runs
from rubric_rm.grading import grade
from rubric_rm.labelling import label
from tests.conftest import REPOSITORY
from tests.scripted_server import ScriptedClient, ScriptedServer, completion, error, prefers_good
from tests.store.files import write_rows

RUBRIC = [{"criterion": "Is good", "points": 3, "tags": ["quality"]}, {"criterion": "Is rude", "points": -1}]


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"Topic {n}?", "rubrics": RUBRIC, "reference": "SECRET", "tags": ["easy"]} for n in range(20)]
    write_rows(Path("prompts.jsonl"), rows)


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def grades_good(call):
    is_met = "[Response]\ngood" in call.shown and "[Criterion]\nIs good" in call.shown
    return f"So. <answer>[[{'YES' if is_met else 'NO'}]]</answer>"


def test_before_and_after_give_a_paired_difference_and_a_win_rate():
    with ScriptedServer(lambda call: "bad") as before:
        assert answer("prompts.jsonl", before.url, "before").pairs == 0
    with ScriptedServer(lambda call: "bad" if "Topic 1" in call.shown else "<think>Hm.</think>good") as after:
        assert answer("before", after.url, "after").pairs == 20
    for server in (before, after):  # neither the rubric, the reference nor the earlier answer
        asked = sorted(json.dumps(call.body["messages"]) for call in server.calls)
        assert asked == sorted(json.dumps([{"role": "user", "content": f"Topic {n}?"}]) for n in range(20))
    assert {call.body["seed"] for call in before.calls}.isdisjoint(call.body["seed"] for call in after.calls)
    graded = [grade(name, Judge(ScriptedClient(grades_good)), f"grades/{name}") for name in ("before", "after")]
    assert graded[1].tags["quality"]["score"] == graded[1].tags["easy"]["score"] == pytest.approx(45)
    change = compare_runs("grades/before", "grades/after")
    assert (change.difference, change.items, change.significant) == (pytest.approx(45), 20, True)
    rate = label("after/pairs.jsonl", Judge(ScriptedClient(prefers_good)), "labels").win_rate
    assert (rate.system, rate.against, rate.estimate) == ("after", "before", pytest.approx(72.5))


def test_an_answer_that_is_cut_off_is_kept_and_a_prompt_that_fails_is_named():
    def script(call):
        if "Topic 7" in call.shown:
            return error(400, "This model's maximum context length is 8 tokens.")
        return completion("It goes on and", finish_reason="length" if "Topic 3" in call.shown else "stop")

    with ScriptedServer(script) as server:
        summary = answer("prompts.jsonl", server.url, "out")
        assert (summary.answered, summary.truncated, summary.left_out) == (19, 1, {"context_overflow": 1})
        assert "line 8" in summary.notes[-1] and "line 8" in lines("out/left_out.jsonl")[0]["place"]
        with pytest.raises(RubricRMError, match=r"answered no prompt.*context_overflow"):
            answer(write_rows(Path("long.jsonl"), [{"prompt": "Topic 7?"}]), server.url, "none")


def test_a_conversation_that_ends_with_a_tools_result_is_answered_from_there():
    call = {"type": "function", "function": {"name": "add", "arguments": "{}"}}
    turns = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    write_rows(Path("tools.jsonl"), [{"messages": [*turns, {"role": "tool", "content": "56"}]}])
    with ScriptedServer(lambda call: "It is 56.") as server:
        assert answer("tools.jsonl", server.url, "before").pairs == 0
        assert answer("before", server.url, "after").pairs == 1
    first, second = (call.body["messages"] for call in server.calls)
    assert first == second and first[-1]["content"] == "Tool result: 56"


@pytest.mark.parametrize("stored", [list, json.dumps, lambda criteria: {"criteria": criteria}])
def test_peoples_labels_of_the_earlier_response_do_not_pass_to_the_new_one(stored):
    criteria = [each | {"human": True, "raters": ["Ann"]} for each in RUBRIC]
    data = write_rows(Path("labelled.jsonl"), [{"prompt": "Topic?", "response": "good", "rubrics": stored(criteria)}])
    answer(data, ScriptedClient(lambda call: "bad"), "out")
    old, new = (grade(name, Judge(ScriptedClient(grades_good)), f"grades/{name}") for name in (data, "out"))
    assert old.agreement and new.agreement is None and new.tags["quality"]["score"] == 0


@pytest.mark.parametrize(
    ("policy", "message"), [("no/such/folder", "The policy 'no/"), ("http://me:hush@127.0.0.1:1", "in --policy holds")]
)
def test_a_mistake_names_the_policy(policy, message):
    with pytest.raises(RubricRMError, match=message):
        answer("prompts.jsonl", policy, "out")


def test_one_of_a_servers_models_is_named_as_the_policys(rubric_rm):
    with ScriptedServer(lambda call: "good", models=("base", "tuned")) as server:
        command = "answer", "prompts.jsonl", "--policy", server.url, "--out", "out"
        assert "Name one with --policy-model" in rubric_rm(*command, ok=False).stderr
        rubric_rm(*command, "--policy-model", "tuned")
    assert {call.body["model"] for call in server.calls} == {"tuned"}


def test_a_local_model_answers(tiny_model):
    summary = answer("prompts.jsonl", tiny_model, "out", limit=3, max_new_tokens=4)
    assert summary.answered == len(lines("out/answers.jsonl")) == 3 and 0 < summary.completion_tokens <= 12


def test_stored_answers_open_whole_and_cost_no_call():
    shutil.copytree(REPOSITORY / "tests/stored/answers", "stored")
    summary = answer("stored/prompts.jsonl", ScriptedClient(lambda call: "Another."), "stored/out")
    assert (summary.calls, summary.reused) == (0, 2)
    for name in ("answers.jsonl", "pairs.jsonl"):
        assert lines(f"stored/out/{name}") == lines(REPOSITORY / f"tests/stored/answers/out/{name}")


def test_a_policy_that_says_nothing_has_answered():
    with ScriptedServer(lambda call: "" if "Topic 1" in call.shown else "good") as policy:
        first, again = (answer("prompts.jsonl", policy.url, "answers") for _ in range(2))
    assert (first.answered, first.left_out, again.answered, len(policy.calls)) == (20, {}, 20, 20)
    assert grade("answers", Judge(ScriptedClient(grades_good)), "grades").score == pytest.approx(45)
