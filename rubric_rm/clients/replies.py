"""What a server's replies mean: its completions, its rewards and its errors."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from rubric_rm.clients.base import CONTEXT_FULL, Completion, Request, rewarded
from rubric_rm.clients.base import with_answer as with_answer
from rubric_rm.clients.probability import probability_of_a, probability_of_first
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure

# The protocol has no code for these that all servers share, so their wording has to do.
_OVERFLOW = re.compile(
    r"context[ _](?:length|window|size)|maximum model length|max_model_len|(?:prompt|input) is too long"
    r"|too many (?:input )?tokens|exceeds the maximum (?:number of tokens|allowed length)|`inputs` tokens",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content[ _](?:filter|policy|management)|usage policy|invalid_prompt", re.IGNORECASE)
_REASONING = ("reasoning", "reasoning_content")
_OUT_OF_TOKENS = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")


class Reading(NamedTuple):
    """A successful reply. It has no `completion` where no choice was finished, which is worth another try."""

    completion: Completion | None = None
    model: str = ""
    is_ollama: bool = False


def read_reply(body: bytes, request: Request) -> Reading:
    try:
        reply = json.loads(body)
        choice = reply["choices"][0]
        message, finish = choice["message"], choice.get("finish_reason")
        if finish in _BROKEN_OFF:
            return Reading()
        refusal, usage = _text(message.get("refusal")), reply.get("usage") or {}
        # A model can spend its whole limit on hidden reasoning, but one that wrote no token has reached no limit.
        has_written = usage.get("completion_tokens") != 0 or any(map(message.get, ("content", *_REASONING)))
        failure = Failure.TRUNCATED if finish in _OUT_OF_TOKENS and has_written else None
        is_full = failure and 0 < int(usage.get("completion_tokens") or 0) < request.sampling.max_new_tokens
        completion = Completion(
            text=_text(message.get("content")),
            reasoning=_text(next(filter(None, map(message.get, _REASONING)), "")),
            failure=Failure.REFUSED if refusal or finish == "content_filter" else failure,
            detail=refusal or (CONTEXT_FULL if is_full else ""),
            prompt_tokens=int(usage.get("prompt_tokens") or 0),
            completion_tokens=int(usage.get("completion_tokens") or 0),
            chance_of_a=_probability(choice["logprobs"], request) if choice.get("logprobs") else None,
        )
        is_ollama = reply.get("system_fingerprint") == "fp_ollama"
        return Reading(with_answer(completion), _text(reply.get("model")), is_ollama)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return Reading()


def is_empty(completion: Completion) -> bool:
    return completion.is_empty


def _probability(logprobs: Any, request: Request) -> float | None:
    try:
        steps = logprobs["content"]

        def alternatives(position: int) -> list[tuple[str, Any]]:
            return [(other["token"], other.get("logprob")) for other in steps[position]["top_logprobs"]]

        if request.choices and request.sampling.max_new_tokens == 1:
            return probability_of_first(request.choices, steps[0]["token"], alternatives(0))
        return probability_of_a([step["token"] for step in steps], alternatives, request.grammar)
    except (LookupError, TypeError, AttributeError):
        return None  # the verdict itself is still good


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content if isinstance(content, str) else ""


def failure_of(status: int, message: str) -> Failure | None:
    """The failure that an error stands for, if it is about this one prompt and would only happen again."""
    if status == 413 or (status in (400, 422, 500) and _OVERFLOW.search(message)):
        return Failure.CONTEXT_OVERFLOW
    return Failure.REFUSED if status in (400, 422) and _FILTERED.search(message) else None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks us to wait, given as a number or as a date."""
    value = headers.get("Retry-After", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(seconds, 0) if math.isfinite(seconds) else None


def read_classification(body: bytes) -> tuple[list[float], int] | None:
    """The model's outputs and the count of tokens, in either server's reply."""
    try:
        reply = json.loads(body)
        reply = reply[0] if isinstance(reply, list) else reply
        outputs = reply["embedding"] if "embedding" in reply else reply["data"][0]["probs"]
        usage = reply.get("usage") or reply.get("meta_info") or {}
        numbers = [float(output) for output in (outputs if isinstance(outputs, list) else [outputs])]
        return numbers, int(usage.get("prompt_tokens") or 0)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def read_reward(body: bytes, name: str) -> Completion:
    if (found := read_classification(body)) is None:
        return Completion(failure=Failure.UNREACHABLE, detail="a reply without a reward")
    outputs, tokens = found
    if len(outputs) != 1:
        raise RubricRMError(
            f"{name} gives {len(outputs):,} numbers for a response, and a reward model gives one. Serve a sequence "
            "classifier with one label."
        )
    return rewarded(outputs[0], tokens)
