"""Tokens, markers and turn counts that give the label away, found by statistics rather than from a list.

A feature counts in a pair when just one response has it. It is a leak when that response is nearly always the same
one, in enough pairs to matter, and more often than chance and the responses' lengths explain. The test is corrected
for the number of features tried, so that clean data raises an alarm about once in a thousand data sets.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rubric_rm.core.pair import Message

_FALSE_ALARMS = 0.001
_ACCURACY = 0.9
# A word in a few pairs is usually a real sign of quality, such as an apology. Markup never is.
_MARKUP_COVERAGE, _WORD_COVERAGE = 0.002, 0.1
# Tags and shapes are cheap to find, so all pairs are searched. Words and symbols are counted in a random sample.
_SAMPLE_PER_SOURCE, _SAMPLE_IN_ALL = 500, 6000
_MIN_PAIRS = 5

_TAG = re.compile(r"<[^\s<>]{1,48}>")
_TOKEN = re.compile(r"\[[^\s\[\]]{1,32}\]|\w{1,40}|[^\w\s]{1,8}")
# Shapes have spaces in their names, so no token can be taken for one.
_MORE_TURNS, _LEADING, _TRAILING = "more turns", "leading white space", "trailing white space"


@dataclass
class _Tally:
    pairs: int = 0
    chosen: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    # For sampled pairs: the features of just one side, as text to keep them small, and the chosen side's share of them.
    sample: list[tuple[str, float]] = field(default_factory=list)

    def add(self, chosen: set[str], rejected: set[str], sampled: bool = False) -> None:
        self.pairs += 1
        if chosen != rejected:
            chosen, rejected = chosen - rejected, rejected - chosen
            self.chosen.update(chosen)
            self.rejected.update(rejected)
            if sampled:
                self.sample.append((f" {' '.join(chosen | rejected)} ", len(chosen) / (len(chosen) + len(rejected))))


class LeakFinder:
    """Add pairs in a random order."""

    def __init__(self) -> None:
        self._markup: dict[str, _Tally] = defaultdict(_Tally)
        self._words: dict[str, _Tally] = defaultdict(_Tally)
        self._sampled = 0

    def add(self, source: str, chosen: tuple[Message, ...], rejected: tuple[Message, ...]) -> None:
        good, bad = _text(chosen), _text(rejected)
        good_markup, bad_markup = _markup(good), _markup(bad)
        if len(chosen) != len(rejected):
            (good_markup if len(chosen) > len(rejected) else bad_markup).add(_MORE_TURNS)
        self._markup[source].add(good_markup, bad_markup)
        if self._sampled < _SAMPLE_IN_ALL and self._words[source].pairs < _SAMPLE_PER_SOURCE:
            self._sampled += 1
            self._words[source].add(_tokens(good), _tokens(bad), sampled=True)

    def leaks(self) -> list[dict[str, Any]]:
        """The strongest first. `source` is None for a leak that shows only in all sources together."""
        scopes: list[tuple[str | None, _Tally]] = [*self._markup.items(), *self._words.items()]
        if len(self._markup) > 1:
            scopes += [(None, _pooled(tallies.values())) for tallies in (self._markup, self._words)]
        tested = [
            (source, tally, feature)
            for source, tally in scopes
            for feature in {f for side in (tally.chosen, tally.rejected) for f, n in side.items() if n >= _MIN_PAIRS}
        ]
        found = [leak for case in tested if (leak := _test(*case, _FALSE_ALARMS / (2 * len(tested))))]
        located = {leak["feature"] for leak in found if leak["source"] is not None}
        found = [leak for leak in found if leak["source"] is not None or leak["feature"] not in located]
        return sorted(found, key=lambda leak: (leak["kind"] == "token", -leak["coverage"], leak["feature"], str(leak)))


def _text(turns: tuple[Message, ...]) -> str:
    return turns[0].content if len(turns) == 1 else "\n".join(turn.content for turn in turns)


def _markup(text: str) -> set[str]:
    features = set(_TAG.findall(text)) if "<" in text else set()
    if text[:1].isspace():
        features.add(_LEADING)
    if text[-1:].isspace():
        features.add(_TRAILING)
    return features


def _tokens(text: str) -> set[str]:
    chunks = set((_TAG.sub(" ", text) if "<" in text else text).split())
    words = set(filter(str.isalnum, chunks))
    return words.union(_TOKEN.findall(" ".join(chunks - words)))


def _pooled(tallies: Iterable[_Tally]) -> _Tally:
    pooled = _Tally()
    for tally in tallies:
        pooled.pairs += tally.pairs
        pooled.chosen.update(tally.chosen)
        pooled.rejected.update(tally.rejected)
        pooled.sample += tally.sample
    return pooled


def _test(source: str | None, tally: _Tally, feature: str, level: float) -> dict[str, Any] | None:
    chosen, rejected = tally.chosen[feature], tally.rejected[feature]
    count, hits = chosen + rejected, max(chosen, rejected)
    if hits < _ACCURACY * count or count < (_WORD_COVERAGE if tally.sample else _MARKUP_COVERAGE) * tally.pairs:
        return None
    null_rate = 0.5
    if tally.sample and _tail(hits, count, null_rate) <= level:
        # The wordier response is likelier to hold any word, so a bias for length must not indict the dictionary.
        needle = f" {feature} "
        shares = [share if chosen > rejected else 1 - share for features, share in tally.sample if needle in features]
        null_rate = max(null_rate, sum(shares) / count, sum(share > 2 / 3 for share in shares) / count)
    if _tail(hits, count, null_rate) > level:
        return None
    return {
        "source": source,
        "feature": feature,
        "kind": "token" if tally.sample else "shape" if " " in feature else "marker",
        "side": "chosen" if chosen > rejected else "rejected",
        "accuracy": round(hits / count, 4),
        "coverage": round(count / tally.pairs, 4),
        "pairs_checked": tally.pairs,
    }


def _tail(hits: int, count: int, null_rate: float) -> float:
    """Chernoff's bound on the probability of so many hits. It holds also where each pair has its own."""
    rate = hits / count
    if rate <= null_rate:
        return 1.0
    misses = (1 - rate) * math.log((1 - rate) / (1 - null_rate)) if rate < 1 else 0.0
    return math.exp(-count * (rate * math.log(rate / null_rate) + misses))
