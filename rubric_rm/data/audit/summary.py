"""What a judge could learn from the pairs instead of judging them."""

from __future__ import annotations

import math
from array import array
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rubric_rm.core.pair import Message
from rubric_rm.data.audit.leaks import LeakFinder
from rubric_rm.readers import Row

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
        chosen, rejected = (pair.a, pair.b) if pair.winner == "A" else (pair.b, pair.a)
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
