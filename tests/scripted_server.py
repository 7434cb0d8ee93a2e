"""An OpenAI-compatible server on loopback whose answers a test writes."""

import asyncio
import inspect
import json
import math
import threading
import time
from dataclasses import dataclass

from aiohttp import web

from rubric_rm.clients import Client, Completion
from rubric_rm.formats.render import recover_pair


@dataclass
class Call:
    body: dict
    headers: dict
    time: float

    @property
    def shown(self):
        return self.body["messages"][-1]["content"]

    @property
    def responses(self):
        """The texts of Response A and Response B."""
        if self.body["messages"][-1]["role"] == "response_2":
            return tuple(message["content"] for message in self.body["messages"][-2:])
        pair = recover_pair(self.shown)
        return pair.a[0].content, pair.b[0].content


def judgment(verdict, rubric="Is correct.", reasoning="One of them is."):
    return f"<rubric>{rubric}</rubric>\n<eval>{reasoning}</eval>\n<answer>[[{verdict}]]</answer>"


def completion(content, finish_reason="stop", *, model=None, usage=None, **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content, **message},
        "finish_reason": finish_reason,
    }
    usage = usage or {"prompt_tokens": 10, "completion_tokens": 5}
    return web.json_response({"choices": [choice], "usage": usage} | ({"model": model} if model else {}))


def error(status, message="scripted", **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def prefers_longer(call):
    a, b = call.responses
    return judgment("A" if len(a) >= len(b) else "B")


def prefers_good(call):
    """An oracle for pairs whose better response starts with "good"."""
    return judgment("A" if call.responses[0].startswith("good") else "B")


def quality(text):
    """The digit that a test's response starts with."""
    return int(text[0])


def grades_by_digit(call):
    """A GenRM judge that scores each response with its own first digit."""
    a, b = map(quality, call.responses)
    return json.dumps({"score_1": a, "score_2": b, "ranking": 3.5 if a == b else 2 if a > b else 5})


def with_logprobs(probability_of_a):
    """A judgment for the likelier side, with the log-probabilities of both letters at its verdict."""
    letter = "A" if probability_of_a >= 0.5 else "B"
    before, _, after = judgment(letter).rpartition(letter)
    shares = {"A": probability_of_a, "B": 1 - probability_of_a}
    top = [{"token": token, "logprob": math.log(share)} for token, share in shares.items() if share]
    steps = [{"token": token, "top_logprobs": top * (token == letter)} for token in (before, letter, after)]
    choice = {"message": {"content": judgment(letter)}, "finish_reason": "stop", "logprobs": {"content": steps}}
    return web.json_response({"choices": [choice]})


def rewards_length(call):
    """A scalar reward model, for a ScriptedServer with `scalar=True`."""
    return len(call.shown) / 10


class ScriptedServer:
    """`script(call)` returns a completion's text or any aiohttp response, and may be async. Use it with `with`.

    A `scalar` one is a reward model behind vLLM's /classify, and its script may return a number.
    """

    def __init__(self, script=prefers_longer, models=("scripted",), *, scalar=False):
        self.script, self.models, self.weights = script, models, None
        self._route = "/classify" if scalar else "/v1/chat/completions"
        self.calls, self.in_flight, self.most_in_flight = [], 0, 0

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        app = web.Application(client_max_size=64 << 20)
        app.add_routes([web.post(self._route, self._complete), web.get("/v1/models", self._list)])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def _list(self, request):
        return web.json_response({"data": [{"id": name, "root": self.weights} for name in self.models]})

    async def _complete(self, request):
        call = Call(await request.json(), dict(request.headers), time.monotonic())
        self.calls.append(call)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            answer = self.script(call)
            if inspect.isawaitable(answer):
                answer = await answer
            if isinstance(answer, int | float):
                return web.json_response({"data": [{"probs": [answer]}], "usage": {"prompt_tokens": 10}})
            return completion(answer) if isinstance(answer, str) else answer
        finally:
            self.in_flight -= 1


class ScriptedClient(Client):
    """A scripted server's scripts without the HTTP. One may also return a Completion."""

    name = identity = "scripted"
    concurrency = 4

    def __init__(self, script):
        self.script, self.calls = script, []

    async def _complete(self, request):
        self.calls.append(Call({"messages": request.messages, "vote": request.vote}, {}, 0))
        answer = self.script(self.calls[-1])
        return Completion(text=answer, prompt_tokens=10, completion_tokens=5) if isinstance(answer, str) else answer


def one_token(token, **chances):
    """A reply of one token, with the probabilities of the likeliest."""
    top = [{"token": other, "logprob": math.log(chance)} for other, chance in chances.items()]
    logprobs = {"content": [{"token": token, "top_logprobs": top}]} if top else None
    choice = {"message": {"content": token}, "finish_reason": "length", "logprobs": logprobs}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 1}})
