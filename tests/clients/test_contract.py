"""What every client promises, on the same tiny model."""

import asyncio
from contextlib import ExitStack, closing

import pytest

from rubric_rm import Failure
from rubric_rm.clients import Request, Sampling, load_client
from rubric_rm.judging.asking import remedy
from tests.clients.tiny_backends import CONTEXT, Reference, install_vllm
from tests.scripted_server import ScriptedServer

SHORT = Sampling(max_new_tokens=5)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return Reference(tiny_model)


@pytest.fixture(params=["server", "transformers", "copied caches", "vllm stand-in", "cached"])
def client(request, tiny_model, reference, monkeypatch, tmp_path):
    with ExitStack() as stack:
        if request.param == "server":
            made = load_client(stack.enter_context(ScriptedServer(reference.serve)).url)
        elif request.param == "vllm stand-in":
            install_vllm(monkeypatch, reference)
            made = load_client(tiny_model, backend="vllm")
        else:
            if request.param == "copied caches":  # as on a GPU, or with another architecture
                monkeypatch.setattr("rubric_rm.clients.local.shared_prefix.has_plain_attention", lambda _: False)
            cache = tmp_path / "cache.db" if request.param == "cached" else None
            made = load_client(tiny_model, backend="transformers", cache=cache)
        yield stack.enter_context(closing(made))


def chat(text):
    return [{"role": "user", "content": text}]


def complete(client, *requests):
    async def all_at_once():
        return await asyncio.gather(*map(client.complete, requests))

    return asyncio.run(all_at_once())


def test_calls_made_together_get_what_each_would_get_alone(client, reference):
    chats = [chat(text) for text in ("Hi", "Say hello " * 3, "zq", "Go away. " * 40, "Which response?")]
    expected = [reference.tokenizer.decode(reference.generate(reference.encode(c), 5)[0]) for c in chats]
    completions = complete(client, *(Request(messages, SHORT) for messages in chats))
    assert [completion.text for completion in completions] == expected
    assert all(c.failure is Failure.TRUNCATED and c.completion_tokens == 5 and c.prompt_tokens for c in completions)


def test_an_overflow_fails_only_its_own_call(client):
    long, short = complete(client, Request(chat("z" * CONTEXT), SHORT), Request(chat("Hi"), SHORT))
    assert (long.failure, short.failure) == (Failure.CONTEXT_OVERFLOW, Failure.TRUNCATED)
    assert str(CONTEXT) in long.detail


def test_a_prompt_that_fits_is_answered_in_the_room_that_is_left(client, reference):
    text = "z" * (CONTEXT - len(reference.encode(chat(""))) - 2)
    (completion,) = complete(client, Request(chat(text), Sampling(max_new_tokens=500)))
    assert completion.failure is Failure.TRUNCATED and completion.text
    assert "longer context" in remedy(completion.failure, completion.detail)
    (short,) = complete(client, Request(chat("Hi"), SHORT))
    assert remedy(short.failure, short.detail) == "Raise --max-new-tokens."


def test_votes_differ_from_each_other_and_repeat_in_any_company(client):
    votes = [Request(chat("Hi"), Sampling(max_new_tokens=5, temperature=1), vote) for vote in range(3)]
    together = [completion.text for completion in complete(client, *votes)]
    assert len(set(together)) == 3
    assert complete(client, votes[2])[0].text == together[2]


def test_a_closed_client_works_again(client):
    before = complete(client, Request(chat("Hi"), SHORT))
    client.close()
    assert complete(client, Request(chat("Hi"), SHORT)) == before


def test_a_cancelled_call_does_not_disturb_the_next(client):
    async def cancel_one():
        first, second = (asyncio.ensure_future(client.complete(Request(chat(text), SHORT))) for text in "xy")
        await asyncio.sleep(0.01)
        first.cancel()
        return await second

    assert asyncio.run(cancel_one()).completion_tokens == 5
