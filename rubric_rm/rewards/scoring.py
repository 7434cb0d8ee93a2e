"""The reward for one judgment, apart from any trainer's calling convention."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import has_end_token
from rubric_rm.core.pair import Verdict
from rubric_rm.core.rubric import Rubric
from rubric_rm.formats import Format, get_format
from rubric_rm.formats.builtin import PARSERS

LOG_KEYS = ("format", "accuracy", "verdict_a", "truncation", "bad_label")


class Score(NamedTuple):
    """What a trainer gets for one sample: its reward, a score to filter by, and the figures to log."""

    reward: float
    # 0 or 1, because dynamic filtering keeps the groups whose mean lies strictly between those two.
    score: float
    # The same keys for every sample, or OpenRLHF fails when it splits the batch.
    logs: dict[str, float]


def criteria_reward(rubric: Rubric, met: Sequence[float | None]) -> tuple[float, float]:
    """The reward, and its place from 0 to 1 between the worst and the best, which dynamic filtering needs.

    A criterion without a grade earns its worst, as all do if `met` is empty.
    """
    criteria, grades = rubric.criteria, met or [None] * len(rubric.criteria)
    earned = sum(each.credit(each.worst if own is None else own) for each, own in zip(criteria, grades, strict=True))
    worst = sum(each.credit(each.worst) for each in criteria)
    best = sum(each.credit(1 - each.worst) for each in criteria)
    share = (earned - worst) / (best - worst)
    return earned / best if best else share, share


def _joint(well_formed: bool, correct: bool, weight: float) -> float:
    return 1.0 if well_formed and correct else -1.0


def _separate(well_formed: bool, correct: bool, weight: float) -> float:
    return float(well_formed) + float(correct)


def _weighted(well_formed: bool, correct: bool, weight: float) -> float:
    if not well_formed:
        return -1.0
    return weight if correct else -0.5


RULES: dict[str, Callable[[bool, bool, float], float]] = {"joint": _joint, "separate": _separate, "weighted": _weighted}


def make_scorer(format: str | Format, *, strict: bool, rule: str) -> Callable[[str, str, object], Score]:
    """`score_completion` with its settings checked and filled in."""
    if rule not in RULES:
        raise RubricRMError(f"There is no reward rule {rule!r}. Choose one of {', '.join(RULES)}.")
    chosen = PARSERS[format] if isinstance(format, str) and format in PARSERS else get_format(format)
    return partial(score_completion, chosen, strict=strict, rule=rule)


def score_completion(
    format: Format, completion: str, prompt: str, label: object, *, strict: bool = False, rule: str = "joint"
) -> Score:
    """What `rule` pays for the layout and the verdict. An unreadable label earns the least that the rule gives."""
    winner, weight = (read_weighted_label(label) or (None, 0.0)) if rule == "weighted" else (read_label(label), 1.0)
    judgment = format.parse(completion, prompt, strict=strict)
    well_formed = judgment.well_formed
    correct = winner is not None and judgment.verdict == winner
    logs = {
        "format": float(well_formed),
        "accuracy": float(correct),
        "verdict_a": float(judgment.verdict == "A"),
        # Rewards are not told why generation ended, and text from a chat API never has an end token.
        "truncation": float(not well_formed and not has_end_token(completion)),
        "bad_label": float(winner is None),
    }
    return Score(RULES[rule](well_formed and winner is not None, correct, weight), float(well_formed and correct), logs)


WINNER_LABELS: dict[Verdict, str] = {"A": "model_a", "B": "model_b"}
_SPELLINGS: dict[str, Verdict] = {"model_a": "A", "a": "A", "[[a]]": "A", "model_b": "B", "b": "B", "[[b]]": "B"}
# Far above any real margin, and far below what overflows when a trainer squares it in 32 bits.
_MAX_WEIGHT = 1e6
_LONGEST_LABEL = 100


def read_label(label: object) -> Verdict | None:
    """The better side, or None for a tie, a blank or a number: 1 means A in some datasets and B in others."""
    if winner := _read_side(label):
        return winner
    weighted = read_weighted_label(label)
    return weighted[0] if weighted else None


def read_weighted_label(label: object) -> tuple[Verdict, float] | None:
    """The better side and its weight, from `["model_a", 0.8]` as a list or as JSON. The weight may be a string."""
    try:
        fields = _parsed(label) if isinstance(label, str) and len(label) <= _LONGEST_LABEL else label
        if not isinstance(fields, list | tuple) or len(fields) != 2 or isinstance(fields[1], bool):
            return None
        winner, weight = _read_side(fields[0]), float(fields[1])
    except (ValueError, TypeError, OverflowError):
        return None
    return (winner, weight) if winner and 0 <= weight <= _MAX_WEIGHT else None


# A dataset has few distinct labels, and parsing one is a twentieth of a reward's time.
_parsed = lru_cache(maxsize=256)(json.loads)


def _read_side(label: object) -> Verdict | None:
    return _SPELLINGS.get(label.strip().lower()) if isinstance(label, str) else None
