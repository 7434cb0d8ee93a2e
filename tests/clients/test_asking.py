import asyncio
from contextlib import asynccontextmanager

from rubric_rm import Failure, Judge
from rubric_rm.clients import Completion, Request
from rubric_rm.judging.asking import Asker
from tests.evaluation.conftest import ScriptedClient
from tests.scripted_server import judgment


def question():
    return Request([{"role": "user", "content": "How many?"}], vote=1)


def number(completion):
    return int(completion.text) if completion.text.isdigit() else None


def test_an_unreadable_reply_is_asked_for_again_and_every_try_is_paid_for():
    replies = iter(["many", "a few", "0"])
    client = ScriptedClient(lambda _: next(replies))
    answer = asyncio.run(Asker(client, retries=3).ask(question, number))
    assert (answer.value, answer.failure, answer.calls, answer.tokens) == (0, None, 3, 45)
    assert [call.body["vote"] for call in client.calls] == [4, 5, 6], "no try of one vote repeats another's"


def test_failures_are_counted_by_kind_and_a_lost_call_is_not_asked_again():
    lost = Completion(failure=Failure.UNREACHABLE)
    replies = iter([lost, "many", "many", lost, lost])
    asker = Asker(ScriptedClient(lambda _: next(replies)), retries=1)
    assert [asyncio.run(asker.ask(question, number)).calls for _ in range(4)] == [1, 2, 1, 1]
    assert asker.failures == {"unreachable": 3, "unparsable": 1}


def test_those_who_ask_once_share_a_call_unless_it_was_lost():
    replies = iter([Completion(failure=Failure.UNREACHABLE), "7"])
    asker = Asker(ScriptedClient(lambda _: next(replies)))
    answers = [asyncio.run(asker.ask(question, number, once=True)) for _ in range(3)]
    assert [(answer.value, answer.tokens) for answer in answers] == [(None, 0), (7, 15), (7, 0)]


def test_each_try_is_logged_and_holds_a_slot_of_its_own(caplog):
    replies, events = iter(["many", "3"]), []

    @asynccontextmanager
    async def slot():
        events.append("taken")
        yield
        events.append("freed")

    asyncio.run(Asker(ScriptedClient(lambda _: next(replies)), retries=1, log=True).ask(question, number, slot=slot))
    assert events == ["taken", "freed"] * 2 and "wrote 'many'" in caplog.text and "wrote '3'" in caplog.text


def test_a_judge_asks_the_client_that_it_was_given_last():
    judge = Judge(ScriptedClient(lambda _: judgment("A")))
    judge.client = ScriptedClient(lambda _: judgment("B"))
    assert judge.compare("?", "a", "b").verdict == "B"
