import asyncio
import time
from contextlib import closing
from email.utils import formatdate

import pytest
from aiohttp import web

from rubric_rm import Failure, Judge, RubricRMError
from rubric_rm.clients import Request, Sampling, load_client
from rubric_rm.clients.replies import retry_after
from rubric_rm.clients.server import takes_openai_key
from tests.clients.test_contract import chat, complete
from tests.scripted_server import ScriptedServer, completion, error, judgment, with_logprobs

KEY = "scripted-key-0123456789"


def ask(answers, sampling=None, **options):
    """One call to a server that gives `answers` in turn, and then repeats the last."""
    with ScriptedServer(lambda call: answers[min(len(server.calls), len(answers)) - 1]()) as server:  # noqa: SIM117
        with closing(load_client(server.url, **options)) as client:
            return complete(client, Request(chat("Hi"), sampling or Sampling()))[0], server.calls


def fine():
    return "fine"


@pytest.mark.parametrize(
    "fault",
    [
        lambda: error(429),
        lambda: error(500),
        lambda: error(503, Retry_After="soon"),
        lambda: web.json_response({"choices": []}),
        lambda: web.json_response({"choices": [None]}),
        lambda: web.Response(text="<html>gateway</html>"),
        lambda: completion("half", "abort"),
        lambda: completion(""),
        lambda: completion(None),
        lambda: completion([]),
        lambda: completion(" \n", None, reasoning_content="\n"),
        lambda: completion("", "length", usage={"prompt_tokens": 10, "completion_tokens": 0}),
        lambda: asyncio.sleep(30),
    ],
)
def test_passing_faults_are_retried_and_then_named(fault):
    assert ask([fault, fine], timeout=0.3)[0].text == "fine"
    lost, calls = ask([fault], timeout=0.15, retries=1)
    assert (lost.failure, len(calls)) == (Failure.UNREACHABLE, 2) and lost.detail


def test_retry_after_is_honoured():
    _, calls = ask([lambda: error(429, Retry_After=0.4), fine])
    assert calls[1].time - calls[0].time >= 0.4
    assert 8 < retry_after({"Retry-After": formatdate(time.time() + 10, usegmt=True)}) <= 10


def test_a_wait_of_hours_is_an_outage_and_not_a_hang():
    lost, calls = ask([lambda: error(429, Retry_After=7200)])
    assert (lost.failure, len(calls)) == (Failure.UNREACHABLE, 1)


@pytest.mark.parametrize(
    ("answer", "failure"),
    [
        (lambda: error(400, "This model's maximum context length is 512 tokens."), Failure.CONTEXT_OVERFLOW),
        (lambda: error(400, "the request exceeds the available context size"), Failure.CONTEXT_OVERFLOW),
        (lambda: error(413), Failure.CONTEXT_OVERFLOW),
        (lambda: completion("It was", "length"), Failure.TRUNCATED),
        (lambda: completion("It was", "model_length"), Failure.TRUNCATED),
        (lambda: completion("", "length"), Failure.TRUNCATED),
        (lambda: completion(None, refusal="I cannot help."), Failure.REFUSED),
        (lambda: completion(None, "content_filter"), Failure.REFUSED),
        (lambda: error(400, "Blocked by the content_filter"), Failure.REFUSED),
    ],
)
def test_lasting_failures_are_told_apart_and_not_retried(answer, failure):
    result, calls = ask([answer])
    assert (result.failure, len(calls)) == (failure, 1)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_separate_reasoning(field):
    result, _ = ask([lambda: completion([{"type": "text", "text": "Yes."}], **{field: "Hm."})])
    assert (result.text, result.reasoning, result.prompt_tokens) == ("Yes.", "Hm.", 10)


def test_requests_are_reworded_for_stricter_servers():
    answers = [lambda: error(400, "Use max_completion_tokens instead."), lambda: error(400, "Unknown name: seed"), fine]
    result, calls = ask(answers, Sampling(max_new_tokens=7, temperature=1), extra_body={"reasoning_effort": "low"})
    assert result.text == "fine"
    assert calls[-1].body == {
        "model": "scripted",
        "messages": chat("Hi"),
        "temperature": 1,
        **{"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1},
        "max_completion_tokens": 7,
        "reasoning_effort": "low",
    }


def test_a_server_that_refuses_the_system_role_gets_it_folded_in():
    def script(call):
        return call.shown if len(call.body["messages"]) == 1 else error(400, "System role not supported")

    with ScriptedServer(script) as server, closing(load_client(server.url)) as client:
        (result,) = complete(client, Request([{"role": "system", "content": "Judge."}, *chat("Hi")]))
    assert result.text == "Judge.\n\nHi"


def test_a_bad_request_is_one_calls_failure_unless_every_prompt_gets_it():
    refused, _ = ask([lambda: error(400, "Cannot read this text."), fine])
    assert refused.failure is Failure.REFUSED and "Cannot read this text." in refused.detail
    with pytest.raises(RubricRMError, match=r"Unsupported temperature.*sampling flags"):
        ask([lambda: error(400, "Unsupported temperature.")])


def test_concurrency_is_bounded():
    with (
        ScriptedServer(lambda call: asyncio.sleep(0.05, "fine")) as server,
        closing(load_client(server.url, concurrency=4)) as client,
    ):
        complete(client, *[Request(chat("Hi"))] * 16)
    assert server.most_in_flight == 4


def test_the_key_is_sent_and_never_repeated(monkeypatch):
    monkeypatch.setenv("RUBRIC_RM_API_KEY", KEY + "\n")
    lost, calls = ask([lambda: error(500, f"echo {KEY}")], retries=0)
    assert calls[0].headers["Authorization"] == f"Bearer {KEY}"
    assert "echo [key]" in lost.detail
    with pytest.raises(RubricRMError, match="RUBRIC_RM_API_KEY") as refusal:
        ask([lambda: error(401, f"bad key {KEY} \x1b[2J")])
    assert KEY not in str(refusal.value)


def test_openais_key_goes_only_to_the_server_that_was_named_for_it(monkeypatch):
    monkeypatch.delenv("RUBRIC_RM_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ScriptedServer(lambda _: "fine") as named, ScriptedServer(lambda _: error(401)) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", named.url)
        with closing(load_client(named.url)) as client:
            complete(client, Request(chat("Hi")))
        with closing(load_client(other.url)) as client, pytest.raises(RubricRMError, match="sent only to OpenAI"):
            complete(client, Request(chat("Hi")))
    assert named.calls[0].headers["Authorization"] == f"Bearer {KEY}"
    assert "Authorization" not in other.calls[0].headers


@pytest.mark.parametrize(
    ("url", "is_taken"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com:443/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://myapi.openai.com/v1", False),
        ("https://judge.example/api.openai.com", False),
    ],
)
def test_which_addresses_are_openais(url, is_taken, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert takes_openai_key(url) is is_taken  # the rule alone: nothing is contacted


def test_no_identity_holds_the_extra_body_as_typed():
    with ScriptedServer() as server, Judge.load(server.url, extra_body={"api_key": KEY}) as judge:
        assert KEY not in f"{judge.client.identity} {judge.settings} {judge!r} {judge.client.loaded_from}"
        assert judge.client.full_identity == f'scripted at {server.url} with {{"api_key": "{KEY}"}}'
        with Judge.load(server.url, extra_body={"api_key": "another"}) as other:
            assert other.settings != judge.settings


@pytest.mark.parametrize("retries", [0, 1, 6])
def test_a_server_that_fails_only_on_log_probabilities_is_asked_without(retries):
    def script(call):
        return error(500, "Internal Server Error") if call.body.get("logprobs") else judgment("B")

    with ScriptedServer(script) as server, Judge.load(server.url, retries=retries) as judge:
        with pytest.warns(UserWarning, match="fails when it is asked for log-probabilities"):
            result = judge.compare("q", "a", "b", probabilities=True)
        assert (result.verdict, result.probability, len(judge.notes)) == ("B", None, 1)
        server.calls.clear()
        assert judge.compare("q", "c", "d", probabilities=True).verdict == "B" and len(server.calls) == 1


def test_errors_that_pass_cost_no_probability():
    with ScriptedServer(lambda _: error(500) if len(server.calls) < 3 else with_logprobs(0.7)) as server:  # noqa: SIM117
        with Judge.load(server.url) as judge:
            assert (judge.compare("q", "a", "b", probabilities=True).probability, judge.notes) == (0.7, [])


def test_a_404_is_tried_again_only_where_the_address_has_answered():
    with pytest.raises(RubricRMError, match="base URL"):
        ask([lambda: error(404)])
    with ScriptedServer(lambda _: error(404) if len(server.calls) == 2 else "fine") as server:  # noqa: SIM117
        with closing(load_client(server.url)) as client:
            assert [complete(client, Request(chat(text)))[0].text for text in "ab"] == ["fine", "fine"]


def test_a_redirect_is_not_followed():
    with ScriptedServer() as other, pytest.raises(RubricRMError, match="base URL"):
        ask([lambda: error(307, Location=f"{other.url}/chat/completions")])
    assert not other.calls


def test_choosing_the_model():
    with ScriptedServer(models=("small", "large")) as server:
        with pytest.raises(RubricRMError, match=r"small, large.*--judge-model"):
            load_client(server.url)
        spellings = (server.url, f"{server.url}/", server.url.removesuffix("/v1"), f"{server.url}/chat/completions")
        assert {load_client(url, model="large").identity for url in spellings} == {f"large at {server.url}"}
    with pytest.raises(RubricRMError, match="Cannot reach"):
        load_client(server.url)


@pytest.mark.parametrize("url", ["http://me:hunter2@127.0.0.1:1/v1", "http://127.0.0.1:1/v1?key=hunter2"])
def test_a_secret_in_the_url_is_refused_without_being_shown(url):
    with pytest.raises(RubricRMError, match="environment") as refusal:
        load_client(url)
    assert "hunter2" not in str(refusal.value)


def test_replicas_of_different_models_are_refused():
    def served(name):
        return ScriptedServer(lambda _: completion(judgment("A"), model=name))

    with served("new") as new, served("old") as old, Judge.load(f"{new.url},{old.url}") as judge:  # noqa: SIM117
        with pytest.raises(RubricRMError, match="replicas differ"):
            for number in range(40):
                judge.compare(f"Question {number}", "a", "bb")
