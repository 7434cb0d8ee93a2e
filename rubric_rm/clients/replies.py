"""What replies mean: a server's completions, rewards and errors, and any model's log-probabilities."""

from __future__ import annotations

import json
import math
import re
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from email.utils import parsedate_to_datetime
from itertools import accumulate
from typing import Any, NamedTuple

from rubric_rm.clients.base import CONTEXT_FULL, Completion, Request, rewarded, with_answer
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import without_thinking
from rubric_rm.core.pair import Failure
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

ALTERNATIVES = 5  # the most that every server with log-probabilities returns
# Our own formats' verdicts, from the surest sign: an answer block, a first line with the letter alone, double brackets.
_VERDICTS = (
    re.compile(r"<answer>\s*\[\[([AB])\]\]"),
    re.compile(r"\A\W*(?:(?:Response|Assistant|Chatbot)\W*)?([AB])[^\w\n]*$", re.MULTILINE),
    re.compile(r"(?:\A|\[\[)([AB])\]\]"),
)
_WORD = re.compile(r"\W*(\w+)\W*")
_SHARES = {"A": 1.0, "B": 0.0}

# The likeliest tokens at a position, each with its log-probability.
Alternatives = Callable[[int], Iterable[tuple[str, Any]]]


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
    if (chosen := share_of_a(match[1])) is None or not (mass := _masses(alternatives(position), share_of_a, chosen)):
        return None
    # In "A>B" and "A=B" the first token is the same, and the sign tells a win from a tie.
    if ">" in match[1] and (sign := bisect_right(ends, offset + match[1].index(">"))) != position:
        signs = [(token.strip()[:1], _chance(logprob) or 0) for token, logprob in alternatives(sign)]
        if wins := sum(chance for mark, chance in signs if mark == ">"):
            tied = mass[chosen] * (1 - wins / sum(chance for mark, chance in signs if mark in (">", "=")))
            mass[chosen], mass[0.5] = mass[chosen] - tied, mass[0.5] + tied
    return (mass[1] + mass[0.5] / 2) / (mass[1] + mass[0.5] + mass[0])


def probability_of_first(choices: Sequence[str], written: str, alternatives: Iterable[tuple[str, Any]]) -> float | None:
    """That a reply of one token is the first of two `choices`, in any case. None if the one `written` is neither."""

    def share_of_first(word: str) -> float | None:
        # A tokenizer may have no single token for the whole word.
        first, second = (choice.lower().startswith(word.lower()) for choice in choices)
        return 1.0 if first else 0.0 if second else None

    chosen = share_of_first(word[1]) if (word := _WORD.fullmatch(written)) else None
    if chosen is None or not (mass := _masses(alternatives, share_of_first, chosen)):
        return None
    return mass[1] / (mass[1] + mass[0])


def _masses(
    alternatives: Iterable[tuple[str, Any]], share_of: Callable[[str], float | None], chosen: float
) -> dict[float, float] | None:
    """The probability of each verdict, by its share for A. None if one of them, or the one `chosen`, has no figure."""
    mass: dict[float, float] = defaultdict(float)
    listed = []
    for token, logprob in alternatives:
        share, chance = share_of(word[1]) if (word := _WORD.fullmatch(token)) else None, _chance(logprob)
        if chance is not None:
            listed.append(chance)
        if share is not None:
            if chance is None:
                return None
            mass[share] += chance
    if not mass[chosen]:
        return None
    if chosen != 0.5 and 1 - chosen not in mass:
        # The other side is not among the likeliest tokens. It gets the most that it can have, and not nothing.
        mass[1 - chosen] = max(min(*listed, 1 - sum(listed)), 0)
    return mass


def _chance(logprob: Any) -> float | None:
    return math.exp(min(logprob, 0)) if isinstance(logprob, int | float) and not math.isnan(logprob) else None
