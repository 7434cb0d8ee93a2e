"""How servers differ: the wording that each takes, which is learned from its refusals, and whether it cuts prompts."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rubric_rm.clients.base import Request
from rubric_rm.clients.replies import ALTERNATIVES, failure_of
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure
from rubric_rm.vision import adds_bos, render_chat, with_image_parts

# Each is the name of a field to leave out, or of one of the changes below.
Changes = frozenset[str]
_NEW_LIMIT, _NO_LIMIT = "max_completion_tokens", "no limit"
_NO_SYSTEM, _ALTERNATE = "no system role", "alternating roles"
_NOT_ZERO = "temperature above 0"
_ABOUT_ONE_PROMPT = frozenset({_NO_LIMIT, _ALTERNATE})

# vLLM and SGLang take what a request leaves unsaid from the checkpoint's generation_config.json, which a local
# judge ignores. These values turn each setting off.
_NEUTRAL = {"top_p": 1.0, "repetition_penalty": 1.0}
_NEUTRAL_SAMPLED = _NEUTRAL | {"top_k": -1, "min_p": 0.0}
_NEARLY_GREEDY = 0.01
# At /classify, vLLM applies the chat template itself. SGLang takes rendered `text`, and an older vLLM `input`.
CLASSIFY_FIELDS = ("messages", "text", "input")

_LOGPROBS = re.compile(r"log[ _-]?prob", re.IGNORECASE)
_POSITIVE = re.compile(r"positive|greater than 0|> ?0|\(0(?:\.0)?, ?\d", re.IGNORECASE)
_UNSUPPORTED = re.compile(r"unsupported|not support|n't support|only (?:the default|1)|deprecated", re.IGNORECASE)
_TEMPLATE = re.compile(r"\balternat(?:e|ing)|system (?:role|message|prompt)|\broles\b", re.IGNORECASE)
_ROLE = re.compile(r"\broles?\b|\bsystem\b|developer instruction", re.IGNORECASE)


def is_about_roles(status: int, message: str) -> bool:
    """llama.cpp reports a chat template's refusal as its own error."""
    return bool(status in (400, 422, 500) and _TEMPLATE.search(message))


class Dialect:
    """`learned` holds the changes that have turned a refusal into an answer. The user's `extra` is never changed."""

    def __init__(self, model: str, extra: Mapping[str, Any]) -> None:
        self._model, self._extra = model, extra
        self.learned: Changes = frozenset()

    def body(self, request: Request, changes: Changes) -> dict[str, Any]:
        sampling, messages = request.sampling, request.messages
        if request.images:
            parts = [{"type": "image_url", "image_url": {"url": uri}} for uri in request.images]
            messages = with_image_parts(messages, parts)
        if _NO_SYSTEM in changes or _ALTERNATE in changes:
            messages = alternating(messages)
        body: dict[str, Any] = {
            "model": self._model,
            "messages": list(map(dict, messages)),
            "temperature": sampling.temperature or (_NEARLY_GREEDY if _NOT_ZERO in changes else 0.0),
            **(_NEUTRAL_SAMPLED if sampling.temperature else _NEUTRAL),
        }
        if sampling.temperature or _NOT_ZERO in changes or "temperature" in changes:
            body["seed"] = request.seed
        if request.wants_chance and "logprobs" not in changes:
            body.update(logprobs=True, top_logprobs=ALTERNATIVES)
        for name in changes:
            body.pop(name, None)
        if sampling.top_p < 1:
            body["top_p"] = sampling.top_p
        if _NO_LIMIT not in changes:
            body[_NEW_LIMIT if _NEW_LIMIT in changes else "max_tokens"] = sampling.max_new_tokens
        if request.prefill:
            body["messages"].append({"role": "assistant", "content": request.prefill})
            body.update(continue_final_message=True, add_generation_prompt=False)  # vLLM's and SGLang's spelling
        if not self._extra:
            return body
        return {name: value for name, value in {**body, **self._extra}.items() if value is not None}

    def remedy(self, request: Request, changes: Changes, status: int, message: str) -> Changes:
        """The further changes that an error asks for, if any."""
        ours = {name: value for name, value in self.body(request, changes).items() if name not in self._extra}
        if "logprobs" in ours and (status == 403 or (status in (400, 422, 500, 501) and _LOGPROBS.search(message))):
            return frozenset({"logprobs"})
        if failure := failure_of(status, message):
            # The prompt may fit although our limit on top of it does not. Then the context is the tighter limit.
            names_limit = status in (400, 422) and str(request.sampling.max_new_tokens) in message
            return frozenset({_NO_LIMIT} if failure is Failure.CONTEXT_OVERFLOW and names_limit else ()) - changes
        if status in (400, 422):
            if "max_tokens" in ours and _NEW_LIMIT in message:
                return frozenset({_NEW_LIMIT})
            optional = self.optional(request, changes) | (ours.keys() & {"seed"})
            if named := frozenset(name for name in optional if name in message):
                return named
            if "temperature" in ours and "temperature" in message.lower():
                if not ours["temperature"] and _POSITIVE.search(message):
                    return frozenset({_NOT_ZERO})
                if not request.sampling.temperature or _UNSUPPORTED.search(message):
                    return frozenset({"temperature"})
        if is_about_roles(status, message) or (status in (400, 422) and _ROLE.search(message)):
            roles = [turn["role"] for turn in request.messages]
            if len(roles) > len(alternating(request.messages)) or {"system", "tool"} & set(roles):
                return frozenset({_NO_SYSTEM if roles == ["system", "user"] else _ALTERNATE}) - changes
        return frozenset()

    def optional(self, request: Request, changes: Changes) -> Changes:
        """The fields in this request that only turn a server's defaults off."""
        body = self.body(request, changes)
        neutral = (name for name, value in _NEUTRAL_SAMPLED.items() if body.get(name) == value)
        return frozenset(name for name in neutral if name not in self._extra)

    def learn(self, changes: Changes) -> str | None:
        """Keep the `changes` that led to an answer. Return what the user should know of them, the first time."""
        new = changes - self.learned - _ABOUT_ONE_PROMPT
        self.learned |= new
        if "temperature" in new:
            return "refuses the temperature that was asked for, and samples at its own. Its verdicts may not repeat."
        return f"refuses a temperature of 0, and is asked at {_NEARLY_GREEDY}." if _NOT_ZERO in new else None


class ClassifyDialect:
    """For a reward model behind `/classify`. `weights` is the folder or hub id where its tokenizer can be found."""

    def __init__(self, model: str, weights: str, extra: Mapping[str, Any]) -> None:
        self._model, self._weights, self._extra = model, weights, extra
        # The one of CLASSIFY_FIELDS that the server has answered to.
        self.field: str | None = None

    def trial(self, field: str) -> dict[str, Any]:
        """A request that needs no tokenizer."""
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
        return self._body(field, chat if field == "messages" else "Hello.")

    def body(self, messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        assert self.field
        chat = list(map(dict, messages))
        return self._body(self.field, chat if self.field == "messages" else self._render(chat))

    def _body(self, field: str, value: Any) -> dict[str, Any]:
        # With its activation, vLLM would squash every large reward to 1.
        settings = {} if field == "text" else {"model": self._model, "use_activation": False}
        if field == "input":
            settings["activation"] = False
        return {name: value for name, value in {field: value, **settings, **self._extra}.items() if value is not None}

    def _render(self, chat: list[dict[str, Any]]) -> str:
        text = render_any_roles(self._weights, self._tokenizer, chat, 0, open_turn=False)
        # The server's tokenizer would add a second.
        return text.removeprefix(self._tokenizer.bos_token) if adds_bos(self._tokenizer) else text

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self._weights, trust_remote_code=False)
            tokenizer.get_chat_template()
        except Exception as error:  # the hub's client and each tokenizer's reader have errors of their own
            raise RubricRMError(
                f"This server takes rendered text, and no chat template could be loaded from {self._weights!r:.200} "
                f"({type(error).__name__}). Give --judge-model the model's hub id, or its folder on this machine."
            ) from None
        return tokenizer


def render_any_roles(
    model: str, tokenizer: Any, messages: Sequence[Mapping[str, Any]], images: int, *, open_turn: bool
) -> str:
    """`render_chat`, with the turns made to alternate if the template refuses them or passes over the system's."""
    from jinja2 import TemplateError

    instructions = [turn["content"].strip()[:40] for turn in messages[:1] if turn["role"] == "system"]
    for chat in (messages, alternating(messages)):
        try:
            text = render_chat(tokenizer, chat, images, open_turn=open_turn)
        except TemplateError as error:
            problem = error
        else:
            if chat is not messages or all(each in text for each in instructions):
                return text
    raise RubricRMError(f"The chat template of {model} refuses the prompt: {problem}. Try another --format.")


def alternating(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """For templates that have no system role, or that need user and assistant to take turns.

    It is the same text, with system and tool turns given to the user, and neighbours of one role joined.
    """
    turns: list[Mapping[str, Any]] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = _joined("Tool result:", content, " ")
        if role in ("system", "tool"):
            role = "user"
        if turns and turns[-1]["role"] == role:
            content = _joined(turns.pop()["content"], content, "\n\n")
        turns.append({**message, "role": role, "content": content})
    return turns


def _joined(first: Any, second: Any, gap: str) -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return first + gap + second
    sides = ([{"type": "text", "text": side}] if isinstance(side, str) else side for side in (first, second))
    return [part for side in sides for part in side]


# No context is so small that a cut leaves fewer tokens.
_FEWEST_KEPT = 250
# Prose and code take three to five characters a token.
_MOST_CHARACTERS_A_TOKEN = 6
# What is kept is the context or half of it, give or take a few tokens.
_ROUND, _SLACK = 1024, 5
_PADDING = "\n1 2 3 4 5 6 7 8"
_TEST_TOKENS = 16

# The server's count for a request: 0 if it gives none, and None if it could not be reached.
Count = Callable[[Request], Awaitable[int | None]]


class CutPrompts:
    """Finds out that a server has cut a prompt to fit its context and answered all the same, as Ollama does.

    The only sign is its count of the prompt's tokens, and the model's tokenizer is not at hand. So a count that looks
    like a cut is tested: with a few words added, a prompt that is read whole has another count, and a cut one the same.
    """

    def __init__(self) -> None:
        self._cut_at: set[int] = set()
        self._most_tokens = self._longest_whole = 0
        self._counts_tokens = True

    def suspects(self, request: Request, tokens: int, *, is_ollama: bool) -> bool:
        if tokens < _FEWEST_KEPT or not self._counts_tokens:
            return False
        self._most_tokens = max(self._most_tokens, tokens)
        if self._most_tokens > 2 * (tokens + _SLACK):
            return False  # the context has held a prompt of twice the size
        length, near = _length(request), tokens + _SLACK
        is_round = near % (_ROUND if near > _ROUND else _ROUND // 4) <= 2 * _SLACK
        is_untried = is_ollama and length > self._longest_whole
        return is_round or is_untried or tokens in self._cut_at or length > _MOST_CHARACTERS_A_TOKEN * tokens

    async def confirm(self, request: Request, tokens: int, count: Count) -> bool | None:
        """Whether the prompt was cut, or None if the server did not answer the test."""
        brief = replace(request.sampling, max_new_tokens=_TEST_TOKENS)
        # Ollama drops whole turns first, the earliest but the system's, so that is where the words go.
        turns = list(request.messages)
        first = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), 0)
        turns[first] = {**turns[first], "content": _joined(turns[first]["content"], _PADDING, "")}
        padded = await count(replace(request, messages=turns, sampling=brief, wants_chance=False))
        if padded is None:
            return None
        if padded != tokens:
            self._longest_whole = max(self._longest_whole, _length(request))
            return False
        if not self._cut_at:
            # A gateway that reports one count for every prompt has cut nothing.
            short = await count(Request([{**turn, "content": "Hi"} for turn in turns], brief))
            if short is None:
                return None
            if short == tokens:
                self._counts_tokens = False
                return False
        self._cut_at.add(tokens)
        return True


def _length(request: Request) -> int:
    return sum(len(turn["content"]) for turn in request.messages)
