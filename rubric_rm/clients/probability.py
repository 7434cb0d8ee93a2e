"""From the log-probabilities of a reply's tokens to the probability of its verdict."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

from rubric_rm.core.marks import without_thinking
from rubric_rm.formats.builtin.published import GRAMMARS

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
        return next(
            (share for share, each in zip((1.0, 0.0), choices, strict=True) if each.lower().startswith(word.lower())),
            None,
        )

    word = _WORD.fullmatch(written)
    if (chosen := word and share_of_first(word[1])) is None or not (
        mass := _masses(alternatives, share_of_first, chosen)
    ):
        return None
    return mass[1] / (mass[1] + mass[0])


def _masses(
    alternatives: Iterable[tuple[str, Any]], share_of: Callable[[str], float | None], chosen: float
) -> dict[float, float] | None:
    """The probability of each verdict, by its share for A. None if one of them, or the one `chosen`, has no figure."""
    mass: dict[float, float] = defaultdict(float)
    listed = []
    for token, logprob in alternatives:
        share, chance = (word := _WORD.fullmatch(token)) and share_of(word[1]), _chance(logprob)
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
