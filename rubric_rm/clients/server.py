"""Any server that speaks OpenAI's chat-completions protocol, or has a reward model behind `/classify`.

This uses aiohttp and not the openai package, whose cost per call caps one process well below what a few judge replicas
can serve: benchmarks/client_throughput.py measures both.
"""

from __future__ import annotations

import asyncio
import atexit
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from rubric_rm.clients.base import LONGEST_BACKOFF_S, Client, Completion, Request, back_off, check_kind, run_sync
from rubric_rm.clients.dialect import CLASSIFY_FIELDS, Changes, ClassifyDialect, CutPrompts, Dialect, is_about_roles
from rubric_rm.clients.local.checkpoint import is_scalar, read_config
from rubric_rm.clients.replies import failure_of, read_classification, read_reply, read_reward, retry_after
from rubric_rm.clients.served import ServedModel
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure
from rubric_rm.formats import Format
from rubric_rm.formats.base import SCALAR
from rubric_rm.formats.registry import read_format

_LONGEST_RETRY_AFTER_S = 300
_LARGEST_REPLY = 32 << 20
_CONNECT_TIMEOUT_S = 30
_LISTING_TIMEOUT_S = 5
_STARTS_AT_ONCE = 4
_CLASSIFY = "classify"
_OPENAI_KEY = "OPENAI_API_KEY"


class _Reply(NamedTuple):
    status: int  # 0 where nothing came back, and then the body says why
    body: bytes
    wait: float | None = None
    is_about_prompt: bool = False  # turned down, by a server that takes other prompts

    @property
    def is_passing(self) -> bool:
        return self.status in (0, 200, 408, 409, 429) or self.status >= 500


class ServerClient(Client):
    def __init__(
        self,
        url: str,
        model: str | None,
        *,
        concurrency: int,
        timeout: float,
        retries: int,
        extra: Mapping[str, Any],
        key_variables: Sequence[str],
    ) -> None:
        self._url, self._key_variable = base_url(url, key_variables[0]), key_variables[0]
        self._is_scalar = url.rstrip("/").endswith(f"/{_CLASSIFY}")
        self._timeout, self._retries, self._extra = timeout, retries, dict(extra)
        usable = [name for name in key_variables if name != _OPENAI_KEY or takes_openai_key(self._url)]
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in usable)), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise RubricRMError(f"The key in {' or '.join(usable)} holds a stray character. Set it again.")
        address = urlsplit(self._url)
        is_direct = address.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(address.netloc)
        self._proxy = None if is_direct else getproxies().get(address.scheme)
        self._session: aiohttp.ClientSession | None = None
        self._slots = asyncio.Semaphore(concurrency)
        self._starts = asyncio.Semaphore(_STARTS_AT_ONCE)
        self.concurrency, self._has_answered, self._gives_logprobs = concurrency, False, False
        try:
            self._model, self._folder = (model, model) if model else run_sync(self._only_model())
        except BaseException:
            self.close()
            raise
        self._dialect, self._cut_prompts = Dialect(self._model, self._extra), CutPrompts()
        self._classifier, self._trying = ClassifyDialect(self._model, self._folder, self._extra), asyncio.Lock()
        self._served = ServedModel(self._url, self._model, self._listing)
        self.servers = (self._served,)
        if not model:
            self._served.listed({self._model: self._folder})
        self.name = f"{self._model} at {self._url}"
        self.full_identity = self.name + (f" with {json.dumps(self._extra, sort_keys=True)}" if self._extra else "")

    def recorded_format(self) -> Format | None:
        # vLLM and transformers name a model after its folder, which is often on this machine too.
        folder = Path(self._folder) if os.path.isdir(self._folder) else None  # noqa: PTH112
        if not self._is_scalar and folder and (recorded := read_format(folder)):
            return recorded
        self._is_scalar |= bool(folder and is_scalar(read_config(folder)))
        self._is_scalar = self._is_scalar or run_sync(self._classifies())
        return SCALAR if self._is_scalar else None

    async def _classifies(self) -> bool:
        """Only a server that has the route is sent a trial: it turns a GET down as the wrong method."""
        reply = await self._send(_CLASSIFY, None, min(self._timeout, _LISTING_TIMEOUT_S))
        return reply.status == 405 and await self._try_classifier() is None

    async def _try_classifier(self) -> _Reply | None:
        """Find the field that `/classify` answers to. If there is none, return the most telling refusal."""
        refusals = []
        async with self._trying:
            for field in () if self._classifier.field else CLASSIFY_FIELDS:
                reply = await self._send(_CLASSIFY, self._classifier.trial(field), self._timeout)
                if reply.status == 200 and read_classification(reply.body):
                    self._classifier.field = field
                    return None
                if reply.status not in (200, 400, 422, 500):
                    return reply
                refusals.append(reply)
        return refusals[0] if refusals else None

    async def _send_to_classifier(self, request: Request) -> tuple[_Reply, Changes]:
        if refusal := await self._try_classifier():
            return refusal, frozenset()
        reply = await self._send(_CLASSIFY, self._classifier.body(request.messages), self._timeout)
        # The server has taken the trial, which differs only in its text.
        return reply._replace(is_about_prompt=reply.status in (400, 422)), frozenset()

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            atexit.unregister(self.close)
            run_sync(session.close())

    async def _complete(self, request: Request) -> Completion:
        check_kind(self.name, self._is_scalar, request)
        send = self._send_to_classifier if request.wants_reward else self._send_reworded
        # A call keeps its slot while it backs off, so a struggling server sees less traffic and not more.
        async with self._slots:
            # The event loop takes calls that start together through each stage together, so all would wait for the
            # last, round after round. Letting a few start at a time spreads them out, and they stay spread.
            async with self._starts:
                await asyncio.sleep(0)
            attempt = 0
            while True:
                reply, changes = await send(request)
                if reply.status == 500 and request.wants_chance and attempt == min(self._retries, 1):
                    reply, changes = await self._test_logprobs(request, changes, reply)
                is_last = attempt == self._retries or (reply.wait or 0) > _LONGEST_RETRY_AFTER_S
                # A gateway answers 404 while it restarts a model.
                is_restarting = reply.status == 404 and self._has_answered
                if reply.status == 200:
                    self._has_answered = True
                    completion = await self._accept(request, changes, reply, is_last)
                elif failure := failure_of(reply.status, message := self._describe(reply)):
                    completion = Completion(failure=failure, detail=message)
                elif reply.is_about_prompt:
                    completion = Completion(failure=Failure.REFUSED, detail=message)
                elif is_restarting or (reply.is_passing and not is_about_roles(reply.status, message)):
                    completion = Completion(failure=Failure.UNREACHABLE, detail=message)
                else:
                    raise self._rejection(reply, request.wants_reward)
                if completion.failure is not Failure.UNREACHABLE:
                    return completion
                self._served.doubt()
                if is_last:
                    return completion
                await back_off(attempt, reply.wait)
                attempt += 1

    async def _send_reworded(self, request: Request) -> tuple[_Reply, Changes]:
        """Send `request`, and again in other words for as long as the server turns down its wording."""
        dialect, changes = self._dialect, self._dialect.learned
        while True:
            reply = await self._send_chat(request, changes)
            if reply.status == 200:
                if changes is not dialect.learned and (note := dialect.learn(changes)):
                    self._note(note)
                return reply, changes
            message = self._describe(reply)
            more = dialect.remedy(request, changes, reply.status, message)
            if not more and reply.status in (400, 422) and not failure_of(reply.status, message):
                if request.prefill or await self._takes_other_text(dialect.body(request, changes)):
                    return reply._replace(is_about_prompt=True), changes
                more = dialect.optional(request, changes)  # not every server names the field that it does not know
            if not more:
                return reply, changes
            changes |= more

    async def _test_logprobs(self, request: Request, changes: Changes, failed: _Reply) -> tuple[_Reply, Changes]:
        """Some servers fail only on log-probabilities. That is the cause if the call works without, and not with."""
        without = changes | {"logprobs"}
        if "logprobs" in changes or "logprobs" in self._extra or failure_of(failed.status, self._describe(failed)):
            return failed, changes
        if (plain := await self._send_chat(request, without)).status != 200:
            return failed, changes
        if (again := await self._send_chat(request, changes)).status != 500:
            return again, changes
        self._note("fails when it is asked for log-probabilities. Those calls were made without, and have none.")
        if not self._gives_logprobs:
            self._dialect.learn(without)
        return plain, without

    async def _send_chat(self, request: Request, changes: Changes) -> _Reply:
        return await self._send("chat/completions", self._dialect.body(request, changes), self._timeout)

    async def _accept(self, request: Request, changes: Changes, reply: _Reply, is_last: bool) -> Completion:
        """The completion in a successful reply, unless it is empty, another model's, or about a part of the prompt."""
        if request.wants_reward:
            await self._served.check()
            return read_reward(reply.body, self.name)
        completion, model, is_ollama = read_reply(reply.body, request)
        if completion is None:
            return Completion(failure=Failure.UNREACHABLE, detail=self._describe(reply))
        # A model may have nothing to add to a reply that was begun for it.
        if completion.is_empty and not (request.may_be_empty or (request.prefill and is_last)):
            return Completion(failure=Failure.UNREACHABLE, detail="an empty reply")
        await self._served.check(model)
        self._gives_logprobs |= completion.chance_of_a is not None
        tokens = completion.prompt_tokens
        if self._cut_prompts.suspects(request, tokens, is_ollama=is_ollama):
            was_cut = await self._cut_prompts.confirm(request, tokens, partial(self._count_tokens, changes))
            if was_cut is None:
                return Completion(failure=Failure.UNREACHABLE, detail="no reply to the test for a cut prompt")
            if was_cut:
                self._note(
                    "cuts long prompts without saying so, and those calls fail as context_overflow. Give it a longer "
                    "context, which for Ollama is OLLAMA_CONTEXT_LENGTH."
                )
                detail = f"the server cut the prompt to {tokens} tokens; raise its context (OLLAMA_CONTEXT_LENGTH)"
                return Completion(failure=Failure.CONTEXT_OVERFLOW, detail=detail, prompt_tokens=tokens)
        return completion

    async def _count_tokens(self, changes: Changes, request: Request) -> int | None:
        reply = await self._send_chat(request, changes)
        if reply.status == 200 and (completion := read_reply(reply.body, request).completion):
            return completion.prompt_tokens
        return None if reply.is_passing and not failure_of(reply.status, self._describe(reply)) else 0

    def _note(self, finding: str) -> None:
        if (note := f"{self.name} {finding}") not in self._served.notes:
            self._served.notes.append(note)
            warnings.warn(note, stacklevel=1)

    async def _takes_other_text(self, body: dict[str, Any]) -> bool:
        """Whether a bad request is down to its prompt, which must not stop a run, and not to the settings."""
        plain = [{**message, "content": "Reply with one word."} for message in body["messages"]]
        return (await self._send("chat/completions", body | {"messages": plain}, self._timeout)).status == 200

    async def _only_model(self) -> tuple[str, str]:
        """The name and the folder of the one model that the server lists."""
        for attempt in range(min(self._retries, 3) + 1):
            reply = await self._send("models", None, min(self._timeout, _CONNECT_TIMEOUT_S))
            if reply.status == 200 or not reply.is_passing or attempt == min(self._retries, 3):
                break
            await back_off(attempt, min(reply.wait or 0, LONGEST_BACKOFF_S))
        if reply.status == 0:
            raise RubricRMError(f"Cannot reach {self._url} ({self._describe(reply)}). Check --judge and the server.")
        if reply.status in (401, 403):
            raise self._rejection(reply)
        models = _models_in(reply.body)
        if len(models) == 1:
            return models.popitem()
        found = f"has several models: {', '.join(list(models)[:8])!r:.400}" if models else "lists no models"
        raise RubricRMError(f"{self._url} {found}. Name one with --judge-model (model= in Python).")

    async def _listing(self) -> dict[str, str] | None:
        reply = await self._send("models", None, min(self._timeout, _LISTING_TIMEOUT_S))
        return None if reply.status != 200 and reply.is_passing else _models_in(reply.body)

    async def _send(self, path: str, body: dict[str, Any] | None, timeout: float) -> _Reply:
        if self._session is None:
            headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), headers=headers, cookie_jar=aiohttp.DummyCookieJar()
            )
            atexit.register(self.close)
        try:
            async with self._session.request(
                "POST" if body else "GET",
                f"{self._url.removesuffix('/v1') if path == _CLASSIFY else self._url}/{path}",
                json=body,
                proxy=self._proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_TIMEOUT_S),
            ) as response:
                received = bytearray()
                while chunk := await response.content.readany():
                    received += chunk
                    if len(received) > _LARGEST_REPLY:
                        return _Reply(0, b"the reply is over 32 MiB")
                wait = retry_after(response.headers) if "Retry-After" in response.headers else None
                return _Reply(response.status, bytes(received), wait)
        except asyncio.TimeoutError:
            return _Reply(0, f"no reply within {timeout:g} s".encode())
        except (aiohttp.ClientError, OSError) as error:
            # The text of an HTTP error from a proxy would show the proxy's address, password included.
            reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            return _Reply(0, reason.encode())

    def _describe(self, reply: _Reply) -> str:
        """One printable line, without the key, which some servers echo."""
        text = reply.body[:8192].decode(errors="replace")
        if len(self._key) >= 8:  # shorter ones are placeholders, such as EMPTY
            text = text.replace(self._key, "[key]")
        text = "".join(c if c.isprintable() else " " for c in " ".join(text.split())[:600])
        if reply.status == 200:
            return f"a reply without a completion: {text}"
        return f"HTTP {reply.status}: {text}" if reply.status else text

    def _rejection(self, reply: _Reply, wants_reward: bool = False) -> RubricRMError:
        remedy = "Check --judge-model, the sampling flags and --extra-body."
        if reply.status in (401, 403):
            remedy = f"Put a valid key in the environment variable {self._key_variable}."
            if not self._key and os.environ.get(_OPENAI_KEY):
                remedy += f" {_OPENAI_KEY} is sent only to OpenAI, or to the server in OPENAI_BASE_URL."
        elif wants_reward:
            remedy = "Check that it serves a reward model at /classify, for which SGLang needs --is-embedding."
        elif is_about_roles(reply.status, self._describe(reply)):
            remedy = "Its chat template does not take this format's roles. Try another --format."
        elif reply.status in (404, 405) or reply.status < 400:
            remedy = (
                "Check --judge-model, and that --judge is the server's base URL, which usually ends in /v1. For a "
                "scalar reward model, pass --format scalar."
            )
        return RubricRMError(f"{self._url} turned the request down ({self._describe(reply)}). {remedy}")


def takes_openai_key(url: str) -> bool:
    """Whether `url` is OpenAI's, or the server that the user has named for that key in OPENAI_BASE_URL."""

    def origin(address: str) -> tuple[str, str, int | None]:
        parts = urlsplit(address.strip())
        return parts.scheme, parts.hostname or "", parts.port or {"http": 80, "https": 443}.get(parts.scheme)

    scheme, host, port = origin(url)
    with suppress(ValueError):
        if (scheme, host, port) == origin(os.environ.get("OPENAI_BASE_URL", "")):
            return True
    # Regional hosts are named as eu.api.openai.com is.
    return (scheme, port) == ("https", 443) and f".{host}".endswith(".api.openai.com")


def _models_in(listing: bytes) -> dict[str, str]:
    try:
        return {str(model["id"]): str(model.get("root") or model["id"]) for model in json.loads(listing)["data"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}


def base_url(url: str, key_variable: str, flag: str = "--judge") -> str:
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise RubricRMError(f"{flag} is not a valid URL. Give a base URL such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query:
        raise RubricRMError(
            f"The URL in {flag} holds a login or a query, which would be saved with the results. Remove it, and put "
            f"the key in the environment variable {key_variable}."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions") if parts.path.strip("/") else "/v1"
    if path.endswith(f"/{_CLASSIFY}"):
        path = path.removesuffix(f"/{_CLASSIFY}").removesuffix("/v1") + "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"
