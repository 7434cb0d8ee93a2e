import asyncio

import pytest

from rubric_rm import Failure, Message, Rubric, RubricRMError
from rubric_rm.core.pair import Prompt
from rubric_rm.judging.grader import Grader
from tests.scripted_server import ScriptedServer, error

RUBRIC = [
    {"criterion": "red", "points": 6},
    {"criterion": "green", "points": 2},
    {"criterion": "rude", "points": -4, "tags": ["tone"]},
]


def has_the_word(call):
    """Meets a criterion if the response holds its text."""
    response, _, criterion = call.shown.partition("[Response]\n")[2].partition("\n[Criterion]\n")
    word = criterion.removesuffix("\n[End]")
    return f"Looked for {word}.\n<answer>[[{'YES' if word in response else 'NO'}]]</answer>"


def test_one_call_a_criterion_gives_an_unclipped_score():
    with ScriptedServer(has_the_word) as server, Grader.load(server.url) as grader:
        grade = grader.grade("Colours?", "green and rude", RUBRIC)
        assert asyncio.run(grader.agrade("Colours?", "red", RUBRIC)).score == 0.75
    assert (grade.score, grade.bounds, grade.failures, grade.calls) == (-0.25, (-0.25, -0.25), 0, 3)
    assert grade.to_json()["criteria"][2] == RUBRIC[2] | {"met": True, "reason": "Looked for rude.", "failure": None}


@pytest.mark.parametrize(("fault", "failure"), [(lambda: "Hm.", "unparsable"), (lambda: error(500), "unreachable")])
def test_a_failed_call_is_neither_met_nor_unmet(fault, failure):
    script = lambda call: fault() if "rude" in call.shown else has_the_word(call)  # noqa: E731
    with ScriptedServer(script) as server, Grader.load(server.url, retries=0) as grader:
        grade = grader.grade("Colours?", "red", RUBRIC)
    assert [criterion.met for criterion in grade.criteria] == [True, False, None]
    assert (grade.score, grade.bounds, grade.failures, grade.failure) == (None, (0.25, 0.75), 1, Failure(failure))


def test_several_criteria_share_a_call_and_asking_again_fills_the_gaps():
    replies = ["1. Is red. <answer>1: [[YES]]</answer>", "<answer>2: [[NO]]</answer>"]

    def script(call):
        return "<answer>1: [[YES]]</answer>" if "rude" in call.shown else replies.pop(0)

    with ScriptedServer(script) as server, Grader.load(server.url, per_call=2, reask=1) as grader:
        grade = grader.grade("Colours?", "x", RUBRIC)
    assert (grade.score, grade.calls, grade.criteria[0].reason) == (0.25, 3, "Is red.")


@pytest.mark.parametrize("hedge", ["[[YES]] or [[NO]]", "yes/no", "No errors, so [[YES]]"])
def test_one_of_several_criteria_that_is_answered_both_ways_has_no_verdict(hedge):
    reply = f"<answer>1: {hedge}\n2: [[YES]], with no doubt</answer>"
    with ScriptedServer(lambda _: reply) as server, Grader.load(server.url, per_call=2) as grader:
        assert [each.met for each in grader.grade("Colours?", "x", RUBRIC[:2]).criteria] == [None, True]


def test_a_rating_is_scaled_and_a_failed_one_has_no_score():
    replies = ["Fair. <answer>[[4]]</answer>", "<answer>[[12]]</answer>"]
    with ScriptedServer(lambda _: replies.pop(0)) as server, Grader.load(server.url, mode="rating") as grader:
        good, bad = (grader.grade("Colours?", "x", RUBRIC) for _ in range(2))
    assert (good.score, good.rating, good.reason, good.failures) == (1 / 3, 4, "Fair.", 0)
    assert (bad.score, bad.bounds, bad.failures) == (None, (0, 1), 1)


def test_each_call_holds_a_slot():
    async def slow(call):
        await asyncio.sleep(0.01)
        return has_the_word(call)

    async def graded(grader):
        one = asyncio.Semaphore(1)
        return await grader.ask(Prompt.of("?"), [Message("assistant", "red")], Rubric.of(RUBRIC), slot=lambda: one)

    with ScriptedServer(slow) as server, Grader.load(server.url) as grader:
        assert asyncio.run(graded(grader)).score == 0.75
    assert server.most_in_flight == 1


def test_bad_settings_and_weights_are_refused_before_any_call():
    with ScriptedServer() as server, Grader.load(server.url) as grader:
        with pytest.raises(RubricRMError, match="finite"):
            grader.grade("?", "x", [{"criterion": "a", "points": float("nan")}])
        with pytest.raises(RubricRMError, match="--per-call"):
            Grader(grader.client, mode="rating", per_call=3)
    assert not server.calls
