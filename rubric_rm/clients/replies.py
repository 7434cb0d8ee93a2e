"""What a model's replies mean: a server's completions and errors, and a verdict's log-probabilities."""

from __future__ import annotations

import json
import math
import re
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from email.utils import parsedate_to_datetime
from itertools import accumulate
from typing import Any, NamedTuple

from rubric_rm.clients.base import Completion
from rubric_rm.core.judgment import Failure
from rubric_rm.core.marks import is_blank, without_thinking
from rubric_rm.formats.builtin.published import GRAMMARS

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


def read_reply(body: bytes, grammar: str = "") -> Reading:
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
        completion = Completion(
            text=_text(message.get("content")),
            reasoning=_text(next(filter(None, map(message.get, _REASONING)), "")),
            failure=Failure.REFUSED if refusal or finish == "content_filter" else failure,
            detail=refusal,
            prompt_tokens=int(usage.get("prompt_tokens") or 0),
            completion_tokens=int(usage.get("completion_tokens") or 0),
            chance_of_a=_probability(choice["logprobs"], grammar) if choice.get("logprobs") else None,
        )
        is_ollama = reply.get("system_fingerprint") == "fp_ollama"
        return Reading(with_answer(completion), _text(reply.get("model")), is_ollama)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return Reading()


def with_answer(completion: Completion) -> Completion:
    """A reasoning parser files all that a model wrote as reasoning if the model never opened a think block.

    That is the answer only where the model ended by itself. Reasoning that was cut off is a draft.
    """
    if completion.reasoning and not completion.failure and is_blank(completion.text):
        return replace(completion, text=completion.reasoning, reasoning="")
    return completion


def is_empty(completion: Completion) -> bool:
    """Whether a server said nothing and gave no reason. A local model, whose `prompt` is known, means its silence."""
    return not (completion.failure or completion.prompt) and completion.reward is None and is_blank(completion.text)


def _probability(logprobs: Any, grammar: str) -> float | None:
    try:
        steps = logprobs["content"]
        return probability_of_a(
            [step["token"] for step in steps],
            lambda position: [(other["token"], other["logprob"]) for other in steps[position]["top_logprobs"]],
            grammar,
        )
    except (LookupError, TypeError):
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


ALTERNATIVES = 5  # the most that every server with log-probabilities returns
# Our own formats' verdicts, from the surest sign: an answer block, a first line with the letter alone, double brackets.
_VERDICTS = (
    re.compile(r"<answer>\s*\[\[([AB])\]\]"),
    re.compile(r"\A\W*(?:(?:Response|Assistant|Chatbot)\W*)?([AB])[^\w\n]*$", re.MULTILINE),
    re.compile(r"(?:\A|\[\[)([AB])\]\]"),
)
_SHARES = {"A": 1.0, "B": 0.0}

# The likeliest tokens at a position, each with its log-probability.
Alternatives = Callable[[int], Iterable[tuple[str, float]]]


def probability_of_a(tokens: Sequence[str], alternatives: Alternatives, grammar: str = "") -> float | None:
    """At the token that begins the verdict, outside thinking. A tie among the alternatives counts half for each."""
    text = "".join(tokens)
    reply, rules = without_thinking(text, "").strip(), GRAMMARS.get(grammar)
    if grammar:
        match = rules.last_match(reply) if rules else None
    else:
        match = next((found[-1] for verdict in _VERDICTS if (found := list(verdict.finditer(reply)))), None)
    # Thinking may also interrupt the reply, so the verdict is found again by the text that it stands in.
    if match is None or (start := text.rfind(reply[match.start() :])) < 0:
        return None
    ends, offset = list(accumulate(map(len, tokens))), start + match.start(1) - match.start()
    position = bisect_right(ends, offset)
    share_of_a = rules.share_of_a if rules else _SHARES.get
    mass: dict[float | None, float] = defaultdict(float)
    for token, logprob in alternatives(position):
        if word := re.fullmatch(r"\W*(\w+)\W*", token):
            mass[share_of_a(word[1])] += math.exp(min(logprob, 0))
    if (chosen := share_of_a(match[1])) is None or not mass[chosen]:
        return None
    # In "A>B" and "A=B" the first token is the same, and the sign tells a win from a tie.
    if ">" in match[1] and (sign := bisect_right(ends, offset + match[1].index(">"))) != position:
        signs = [(token.strip()[:1], math.exp(min(logprob, 0))) for token, logprob in alternatives(sign)]
        if wins := sum(chance for mark, chance in signs if mark == ">"):
            tied = mass[chosen] * (1 - wins / sum(chance for mark, chance in signs if mark in (">", "=")))
            mass[chosen], mass[0.5] = mass[chosen] - tied, mass[0.5] + tied
    return (mass[1] + mass[0.5] / 2) / (mass[1] + mass[0.5] + mass[0])
