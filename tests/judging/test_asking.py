"""The one way to ask, and the one interface of every kind of judge."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from rubric_rm import Failure, Grader, Judge, Judgment, Pair, RubricRMError
from rubric_rm.clients import Completion, Sampling
from rubric_rm.clients.base import ProxyClient
from rubric_rm.clients.loading import second_key_variables
from rubric_rm.judging.asking import Question
from rubric_rm.labelling import label
from tests.scripted_server import ScriptedClient, ScriptedServer, judgment, prefers_longer
from tests.store.files import write_rows


@dataclass(frozen=True)
class HowMany(Question):
    def messages(self, tokens):
        return [{"role": "user", "content": "How many?"}]

    def parse(self, reply, shown):
        return int(reply.text) if reply.text.isdigit() else None


class HowManyOnce(HowMany):
    is_shared = True


def replying(*replies, **options):
    left = iter(replies)
    return Judge(ScriptedClient(lambda _: next(left))).using(**options)


def test_an_unreadable_reply_is_asked_for_again_and_every_try_is_paid_for():
    judge = replying("many", "a few", "0", reask=3)
    answer = asyncio.run(judge.answer(HowMany(), vote=1))
    assert (answer.value, answer.failure, answer.calls, answer.tokens) == (0, None, 3, 45)
    assert [call.body["vote"] for call in judge.client.calls] == [4, 5, 6], "no try of one vote repeats another's"


def test_a_lost_call_is_not_asked_again():
    judge = replying(Completion(failure=Failure.UNREACHABLE), "many", "many", reask=1)
    answers = [asyncio.run(judge.answer(HowMany())) for _ in range(2)]
    assert [(answer.failure, answer.calls) for answer in answers] == [("unreachable", 1), ("unparsable", 2)]


def test_those_who_ask_a_shared_question_share_a_call_unless_it_was_lost():
    judge = replying(Completion(failure=Failure.UNREACHABLE), "7")
    answers = [asyncio.run(judge.answer(HowManyOnce())) for _ in range(3)]
    assert [(answer.value, answer.tokens, answer.calls) for answer in answers] == [(None, 0, 1), (7, 15, 1), (7, 0, 0)]


def test_a_shared_call_ends_only_with_the_last_who_waits_for_it():
    async def run(judge):
        first, second = (asyncio.ensure_future(judge.answer(HowManyOnce())) for _ in range(2))
        while not server.in_flight:
            await asyncio.sleep(0.005)
        for waiting, left in ((first, 1), (second, 0)):
            waiting.cancel()
            for _ in range(20 if left else 1000):
                await asyncio.sleep(0.005 * bool(server.in_flight))
            assert server.in_flight == left
        server.script = lambda _: "7"
        return await judge.answer(HowManyOnce())

    with ScriptedServer(lambda _: asyncio.sleep(30)) as server, Judge.load(server.url) as judge:
        assert (asyncio.run(run(judge)).value, len(server.calls)) == (7, 2)


def test_each_try_is_logged_and_holds_a_slot_of_its_own(caplog):
    events = []

    @asynccontextmanager
    async def slot():
        events.append("taken")
        yield
        events.append("freed")

    asyncio.run(replying("many", "3", reask=1, log=True, through=lambda call: call(slot)).answer(HowMany()))
    assert events == ["taken", "freed"] * 2 and "wrote 'many'" in caplog.text and "wrote '3'" in caplog.text


def test_a_judge_asks_the_client_that_it_was_given_last():
    judge = replying(judgment("A"))
    judge.client = ScriptedClient(lambda _: judgment("B"))
    assert judge.compare("?", "a", "b").verdict == "B"


class Own:
    name = "own"

    async def ask(self, pair, vote=0):
        raise AssertionError("a dry run calls no judge")


class Measuring(ProxyClient):
    async def _complete(self, request):
        return Completion(text=judgment("A"), chance_of_a=0.8 if request.wants_chance else None)


class DryRun(ProxyClient):
    async def _complete(self, request):
        return Completion.from_json(request.stand_in().to_json())


@pytest.mark.parametrize(
    "kind",
    ["own", "scalar", "rubric", "shared-rubric", "direct", "genrm", "criteria"]
    + [f"criteria:{mode}" for mode in ("token", "rating", "together")],
)
def test_every_kind_of_judge_makes_all_calls_through_its_clients_and_reads_their_stand_ins(kind):
    judge = Judge.of(Own()) if kind == "own" else Judge(ScriptedClient(None), kind)
    rubric = "1. Is red.\n2. Is round." if judge.needs_rubric else None
    result = judge.with_clients(DryRun).compare("Name a fruit.", "Apple.", "Cod.", both_orders=True, rubric=rubric)
    assert (result.verdict, result.failure) == ("tie", None)
    assert judge.settings["format"] == kind.partition(":")[0] and ("seed" in judge.settings) != (kind in "own scalar")


def test_a_judge_of_your_own_is_saved_with_its_failures():
    class Down(Own):
        async def ask(self, pair, vote=0):
            return Judgment(failure=Failure.UNREACHABLE), Completion(detail="down")

    _, completion = asyncio.run(Judge.of(Down()).ask(Pair.of("?", "a", "b")))
    saved = Completion.from_json(completion.to_json())
    assert (saved.failure, saved.detail, saved.judgment.failure) == ("unreachable", "down", "unreachable")


def test_a_subclass_with_its_own_ask_is_asked_through_it():
    class Contrary(Judge):
        async def ask(self, pair, vote=0):
            return await super().ask(pair.swapped(), vote=vote)

    judge = Contrary(ScriptedClient(prefers_longer))
    assert Judge.of(judge).compare("?", "longer", "b").verdict == judge.compare("?", "longer", "b").verdict == "B"
    assert judge.best_of("?", ["longer", "b"]).response == "b"


def test_a_subclass_with_its_own_ask_is_shown_rubrics_and_binds_a_folder_to_its_sampling(tmp_path):
    class Passing(Judge):
        async def ask(self, pair, vote=0):
            return await super().ask(pair, vote=vote)

    row = {"prompt": "?", "chosen": "longer", "rejected": "b"}
    data, client = write_rows(tmp_path / "d.jsonl", [row | {"rubric": "Is kind."}, row]), ScriptedClient(prefers_longer)
    label(data, Passing(client), tmp_path / "out", rubric="Is brief.")
    assert [sum(text in str(call.body) for call in client.calls) for text in ("Is kind.", "Is brief.")] == [2, 2]
    with pytest.raises(RubricRMError, match=r"temperature was 0\.0"):
        label(data, Passing(client, sampling=Sampling(temperature=1)), tmp_path / "out")
    with pytest.raises(RubricRMError, match="takes no rubric"):
        label(data, Passing(client, "genrm"), tmp_path / "other", rubric="Is brief.")


def test_a_subclass_with_its_own_ask_is_asked_for_probabilities():
    class Passing(Judge):
        async def ask(self, pair, **options):
            return await super().ask(pair, **options)

    judge = Judge.of(Passing(ScriptedClient(None)).with_clients(Measuring))
    assert [judge.compare("?", "a", "b", probabilities=each).probability for each in (False, True)] == [None, 0.8]


def test_a_second_judge_gets_the_first_ones_key_only_if_all_its_replicas_are_on_the_same_hosts():
    first = "http://localhost:1/v1,http://localhost:2/v1"
    assert "RUBRIC_RM_API_KEY" in second_key_variables(first, "http://localhost:2/other/v1")
    assert second_key_variables(first, "http://localhost:1/v1, http://localhost:3/v1") == ("RUBRIC_RM_SECOND_API_KEY",)


def test_only_a_language_model_grades():
    for judge in (Own(), Judge.of(Own()), Judge(ScriptedClient(None), "scalar")):
        with pytest.raises(RubricRMError, match="needs a language model"):
            Grader.of(judge)
    with pytest.raises(RubricRMError, match="is no judge"):
        Judge.of(object())
