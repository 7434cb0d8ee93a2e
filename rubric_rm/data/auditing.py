"""What a judge could learn from the pairs instead of judging them: their lengths, and leaks of the label.

A token, a marker or a shape counts in a pair when just one response has it. It is a leak when that response is nearly
always the same one, in enough pairs to matter, and more often than chance and the responses' lengths explain. The test
is corrected for the number of features tried, so clean data raises an alarm about once in a thousand data sets.
"""

from __future__ import annotations

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rubric_rm.core.episode import public
from rubric_rm.core.pair import Message
from rubric_rm.readers import Row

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


# People and models do prefer longer answers, some 55% to 70% of the time. Beyond this, length alone makes a good judge.
_LENGTH_BIAS = 0.75
# Sets with several similar responses to each prompt are sound, and have a tenth or so.
_NEAR_DUPLICATES = 0.2
_FEATURES_NAMED = 4
_SOURCES_LISTED = 50
# A source column may hold an address for each row.
_MAX_SOURCES = 1000


class Audit:
    """Add each pair that is kept, in a random order."""

    def __init__(self) -> None:
        self._leaks = LeakFinder()
        self._pairs: Counter[str] = Counter()
        self._longer_wins: Counter[str] = Counter()
        self._characters = array("L")

    def add(self, row: Row) -> None:
        pair = row.pair
        chosen, rejected = map(public, (pair.a, pair.b) if pair.winner == "A" else (pair.b, pair.a))
        shared, good, bad = _length(pair.conversation), _length(chosen), _length(rejected)
        source = row.source if len(self._pairs) < _MAX_SOURCES or row.source in self._pairs else "(other sources)"
        self._pairs[source] += 1
        # In halves, since equal lengths are a coin toss.
        self._longer_wins[source] += (good > bad) + (good >= bad)
        self._characters.append(shared + good + bad)
        self._leaks.add(source, chosen, rejected)

    def findings(self) -> dict[str, Any]:
        return {
            "longer_wins": round(self._longer_wins.total() / 2 / self._pairs.total(), 4),
            "sources": {
                source: {"pairs": pairs, "longer_wins": round(self._longer_wins[source] / 2 / pairs, 4)}
                for source, pairs in self._pairs.most_common(_SOURCES_LISTED)
            },
            "leaks": self._leaks.leaks(),
            "characters": spread(self._characters),
        }


def _length(turns: tuple[Message, ...]) -> int:
    return len(turns[0].content) if len(turns) == 1 else sum(len(turn.content) for turn in turns)


def spread(lengths: ArrayLike) -> dict[str, int]:
    values = np.percentile(np.asarray(lengths), [50, 95, 99, 100], method="higher")
    return dict(zip(("median", "p95", "p99", "max"), map(int, values), strict=True))


def audit_warnings(audit: Mapping[str, Any]) -> list[str]:
    warnings = []
    for source in dict.fromkeys(leak["source"] for leak in audit["leaks"]):
        leaks = [leak for leak in audit["leaks"] if leak["source"] == source]
        named = "; ".join(map(_leak_phrase, leaks[:_FEATURES_NAMED]))
        more = f"; and {len(leaks) - _FEATURES_NAMED} more" if len(leaks) > _FEATURES_NAMED else ""
        remedy = "A judge can learn this instead of judging"
        if source is not None and len(audit["sources"]) > 1:
            remedy += f". --drop-source {source!r} leaves that source out"
        if any(leak["kind"] == "marker" for leak in leaks):
            remedy += ". For chat-template tokens, --special-tokens trim removes the leak; escaping does not"
        warnings.append(f"Label leak in {source or 'all sources together'}: {named}{more}. {remedy}.")
    for source, facts in audit["sources"].items():
        rate = max(facts["longer_wins"], 1 - facts["longer_wins"])
        if rate - 3 * math.sqrt(_LENGTH_BIAS * (1 - _LENGTH_BIAS) / facts["pairs"]) > _LENGTH_BIAS:
            which = "longer" if facts["longer_wins"] > 0.5 else "shorter"
            warnings.append(
                f"Length bias in {source}: the {which} response wins {rate:.1%} of {facts['pairs']:,} pairs, so a "
                "judge can score well by length alone. Mix in pairs where it loses."
            )
    for name, count in audit["overlap"].items():
        if count and not audit["overlap_dropped"]:
            warnings.append(f"Overlap with {name}: {count:,} of the pairs ask its prompts. Pass --drop-overlap.")
    if not audit["near_duplicates_dropped"] and (audit["near_duplicates"] or 0) > _NEAR_DUPLICATES * audit["pairs"]:
        warnings.append(
            f"Near duplicates: {audit['near_duplicates']:,} of {audit['pairs']:,} pairs nearly repeat another. "
            "Pass --near-duplicates drop."
        )
    return warnings


def _leak_phrase(leak: Mapping[str, Any]) -> str:
    feature = leak["feature"] if leak["kind"] == "shape" else repr(leak["feature"])
    figures = f"{leak['accuracy']:.0%} right, in {leak['coverage']:.1%} of pairs"
    return f"{feature} marks the {leak['side']} response ({figures})"


def audit_table(audit: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The findings as the terminal and the card show them."""
    near = audit["near_duplicates"]
    rows = [
        ("Position balance", f"A wins {audit['a_wins']:.1%} of rows"),
        ("Longer wins", f"{audit['longer_wins']:.1%} of pairs"),
        ("Label leaks", f"{len(audit['leaks'])} found" if audit["leaks"] else "none found"),
        ("Exact duplicates", f"{audit['duplicates']:,} dropped"),
        ("Contradictory pairs", f"{audit['contradictory']:,} dropped"),
        ("Near duplicates", "not searched" if near is None else f"{near:,} {_fate(audit['near_duplicates_dropped'])}"),
    ]
    rows += [
        (f"Overlap with {name}", f"{n:,} {_fate(audit['overlap_dropped'])}") for name, n in audit["overlap"].items()
    ]
    if trimmed := sum(audit["trimmed"].values()):
        rows.append(("Special tokens", f"{trimmed:,} pairs trimmed"))
    for label, key in (("Characters in a pair", "characters"), ("Tokens in a prompt", "tokens")):
        lengths = ", ".join(f"{name} {value:,}" for name, value in (audit[key] or {}).items())
        rows.append((label, lengths or "not counted (needs --tokenizer)"))
    return rows


def _fate(dropped: bool) -> str:
    return "dropped" if dropped else "found"
