"""A comparison's probability, from log-probabilities, votes or rewards, and when votes stop."""

import asyncio
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rubric_rm import Failure, Judge, Judgment, Pair
from rubric_rm.clients import Completion, Request
from rubric_rm.clients.replies import probability_of_a
from rubric_rm.judging.tournament import compare
from tests.scripted_server import ScriptedServer, judgment, prefers_longer, quality, with_logprobs


def leans_to_the_first(call):
    a, b = map(quality, call.responses)
    return with_logprobs(0.8 + (a - b) / 100) if call.body.get("logprobs") else judgment("A")


def test_the_orders_are_averaged_before_deciding():
    with ScriptedServer(leans_to_the_first) as server, Judge.load(server.url) as judge:
        results = [judge.compare("q", a, b, both_orders=True, probabilities=True) for a, b in ("19", "91", "55")]
        assert [(r.verdict, r.probability) for r in results] == [("B", 0.42), ("A", 0.58), ("tie", 0.5)]
        assert results[0].swapped and not results[1].swapped
        assert judge.compare("q", "1", "9", probabilities=True).probability == 0.72
        assert judge.compare("q", "1", "9", both_orders=True).verdict == "tie"
        assert judge.compare("q", "1", "9").probability is None


def test_requests_keep_their_cache_keys():
    chat = [{"role": "user", "content": "Hi"}]
    assert [Request(chat, wants_chance=wanted).digest[:12] for wanted in (False, True)] == [
        "7a96c1cfba92",
        "bfcaaf9cc0f2",
    ]


def test_votes_stop_once_the_verdict_is_certain():
    with ScriptedServer(prefers_longer) as server, Judge.load(server.url, temperature=1) as judge:
        for options, calls in (({}, 3), ({"both_orders": True}, 6), ({"all_votes": True}, 5)):
            server.calls.clear()
            result = judge.compare("q", "a", "longer", votes=5, **options)
            assert (result.verdict, result.probability, len(server.calls)) == ("B", 0, calls)


class Replay:
    name = "replay"

    def __init__(self, votes):
        self.votes = votes

    async def ask(self, pair, vote=0):
        p = self.votes[vote][pair.a[0].content == "b"]
        if p is None or p == 0.5:
            return Judgment(tie=True) if p else Judgment(failure=Failure.UNPARSABLE), Completion()
        return Judgment(verdict="A" if p > 0.5 else "B"), Completion(chance_of_a=p)


def replay(votes, both_orders=True, **options):
    judge, pair = Judge.of(Replay(votes)), Pair.of("q", "a", "b")
    return asyncio.run(compare(judge, pair, both_orders=both_orders, votes=len(votes), **options))


_VOTE = st.sampled_from([None, 0, 0.3, 0.5, 0.7, 1])


@settings(deadline=None, max_examples=300)
@given(st.lists(st.tuples(_VOTE, _VOTE), min_size=1, max_size=7), st.booleans(), st.booleans())
def test_stopping_changes_no_verdict(votes, both_orders, probabilities):
    early, whole = (replay(votes, both_orders, probabilities=probabilities, all_votes=every) for every in (False, True))
    assert early.verdict == whole.verdict
    if not probabilities and whole.verdict:
        lead = whole.votes["A"] - whole.votes["B"]
        assert whole.verdict == ("A" if lead > 0 else "B" if lead else "tie")


def test_a_tie_is_half_a_vote_and_a_failure_none():
    tied, half, failed = replay([(0.5, 0.5)]), replay([(1, 0.5)]), replay([(None, None)])
    assert (tied.verdict, tied.failure, tied.votes) == ("tie", None, {"A": 0, "B": 0, "failed": 0, "tie": 2})
    assert (half.verdict, half.share, half.probability) == ("A", 0.75, None)
    assert (failed.verdict, failed.probability, failed.failure) == (None, None, "unparsable")
    assert replay([(0.7, 0.3), (None, 0.3), (None, 0.3)], probabilities=True).probability == 0.7
    with pytest.raises(ValueError, match="either"):
        Judgment(tie=True, failure=Failure.UNPARSABLE)


def test_two_agreeing_letters_are_no_probability_and_a_missing_one_outweighs_nothing():
    with ScriptedServer(prefers_longer) as server, Judge.load(server.url) as judge:
        result = judge.compare("q", "longer", "b", both_orders=True, probabilities=True)
        assert (result.verdict, result.probability, result.probability_from) == ("A", None, None)
        server.script = lambda call: with_logprobs(0.6) if call.responses[0] == "a" else judgment("A")
        result = judge.compare("q", "a", "b", both_orders=True, probabilities=True)
        assert (result.verdict, result.probability) == ("tie", None)
    assert replay([(1, 0), (1, 1)], all_votes=True).probability_from == "votes"
    assert Completion(chance_of_a=math.nan).chance_of_a is None


@pytest.mark.parametrize(
    ("logprobs", "expected"),
    [
        ({"A": math.log(0.55), "B": math.log(0.45), "C": None}, 0.55),
        ({"A": math.log(0.55), "B": math.log(0.45), "C": math.nan}, 0.55),
        ({"A": math.nan, "B": math.log(0.45)}, None),
        ({"A": math.log(0.55), "B": math.nan}, None),
        ({"A": math.log(0.55), "B": None}, None),
        ({}, None),
        ({"A": math.log(0.55)}, 0.55),
        ({"A": math.log(0.8), "The": math.log(0.05)}, 0.8 / 0.85),
        ({"A": math.log(0.5), "B": -math.inf}, 1),
    ],
)
def test_a_figure_that_is_missing_is_never_read_as_certainty(logprobs, expected):
    found = probability_of_a(["[[", "A", "]]"], lambda _: logprobs.items())
    assert found == (expected and pytest.approx(expected))


def test_the_sign_of_an_arena_hard_verdict_tells_a_win_from_a_tie():
    tokens, chances = ["[[", "A", ">B", "]]"], {1: {"A": 0.9, "B": 0.1}, 2: {">B": 0.4, ">>": 0.2, "=B": 0.4}}

    def alternatives(position):
        return [(token, math.log(chance)) for token, chance in chances[position].items()]

    assert probability_of_a(tokens, alternatives, "arena-hard") == pytest.approx(0.9 * (0.6 + 0.4 / 2))
