"""How a request is worded for one server, which is learned from what that server turns down."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from rubric_rm.clients.base import Request
from rubric_rm.clients.replies import ALTERNATIVES, failure_of
from rubric_rm.clients.roles import alternating
from rubric_rm.core.judgment import Failure
from rubric_rm.vision import with_image_parts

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

    def cure(self, request: Request, changes: Changes, status: int, message: str) -> Changes:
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
