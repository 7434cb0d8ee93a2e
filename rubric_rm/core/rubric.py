"""A rubric as data: weighted criteria, the layouts that they are published in, and the score that they give."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

from rubric_rm.core.criterion import Criterion, GivenCriterion, Pitfalls, as_level, key_role
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.rubric_lists import (
    AmbiguousListError,
    are_like_levels,
    holds_levels,
    read_list,
    split_levels,
)
from rubric_rm.core.values import is_empty, plain, snake_case

# Where a row keeps its rubric. The last is verl's.
RUBRIC_COLUMNS = ("rubrics", "rubric", "reward_model.rubrics")
# True on a row whose rubric was written, or kept, with the label in view. Scoring a judge with it measures the leak.
SAW_LABEL_COLUMN = "rubric_saw_label"
# Where `rubrics` puts the rubric that a row had before.
GIVEN_RUBRIC_COLUMN = "given_rubric"
MAX_CRITERIA = 256

_PITFALL_NOTES = {
    "faults": "Pitfalls were read by the sign of their weight: meeting a negative one subtracts. If yours "
    "describe what a good response does, as in the paper Rubrics as Rewards, set pitfalls to paper.",
    "paper": "Rubrics as Rewards' categories were weighted as in its paper: Essential 1, Important 0.7, Optional 0.3 "
    "and Pitfall +0.9, so meeting a pitfall's text adds. If yours describe faults, set pitfalls to faults.",
}


@dataclass(frozen=True)
class Rubric:
    """The criteria for one prompt. `note` says how a layout that can be read in two ways was read: show it once."""

    criteria: tuple[Criterion, ...]
    note: str = field(default="", compare=False)

    @classmethod
    def of(cls, value: Any, place: str = "The rubric", *, pitfalls: Pitfalls = "faults") -> Rubric:
        """Read a list of criteria, the same as JSON, a numbered list, or a scale's levels. Other text is one criterion.

        `place` begins any error message, as in "data.jsonl, row 3: the rubric".
        """
        if isinstance(value, Rubric):
            return value
        if pitfalls not in _PITFALL_NOTES:
            raise RubricRMError(f"pitfalls is {pitfalls!r}. Use faults or paper.")
        items, notes = _items(value, place)
        if not 0 < len(items) <= MAX_CRITERIA:
            raise RubricRMError(f"{place} has {len(items):,} criteria. Give from 1 to {MAX_CRITERIA}.")
        given = [GivenCriterion(item, f"{place}, criterion {n}", notes) for n, item in enumerate(items, 1)]
        criteria = tuple(fields.criterion(pitfalls) for fields in given)
        if not 0 < sum(abs(criterion.points) for criterion in criteria) < math.inf:
            raise RubricRMError(f"{place} has weights that are all zero, or too large to add. Give one some points.")
        _refuse_unmarked_levels(criteria, [fields.points for fields in given], place)
        categories = {tag for criterion in criteria for tag in criterion.tags if tag.startswith("category:")}
        if "category:pitfall" in categories or (categories and pitfalls == "paper"):
            notes.append(_PITFALL_NOTES[pitfalls])
        if len({fields.points is None for fields in given}) > 1 and not categories:
            notes.append("Some criteria have no weight where others do. Each was given one point, so none is a fault.")
        return cls(criteria, " ".join(dict.fromkeys(notes)))

    @property
    def has_levels(self) -> bool:
        """Whether any criterion is rated on a scale of its own."""
        return any(criterion.levels for criterion in self.criteria)

    def score(self, met: Sequence[float]) -> float | None:
        """HealthBench's: the points earned over the positive points, unclipped. None where no points are positive."""
        possible = sum(criterion.points for criterion in self.criteria if criterion.points > 0)
        earned = sum(criterion.credit(grade) for criterion, grade in zip(self.criteria, met, strict=True))
        return earned / possible if possible else None

    def as_text(self) -> str:
        """A numbered list for a judge of pairs, which has to do the weighing itself."""
        is_even = all(criterion.points == 1 and not criterion.inverted for criterion in self.criteria)
        items = []
        for number, criterion in enumerate(self.criteria, 1):
            sense = " if not met" if criterion.inverted else ": a fault" if criterion.points < 0 else ""
            points = "" if is_even else f" ({criterion.points:g} points{sense})"
            levels = "".join(f"\nScore {level.name}: {level.text}" for level in criterion.levels)
            items.append(f"{number}. {criterion.text}{points}{levels}".replace("\n", "\n   "))
        return "\n".join(items)


def _refuse_unmarked_levels(criteria: Sequence[Criterion], weights: Sequence[float | None], place: str) -> None:
    """Graded as criteria, the levels of a scale would pay a response for being wrong."""
    steps = {second.points - first.points for first, second in pairwise(criteria)}
    # Levels have no weights, or have their scores in the place of weights.
    may_be_scale = set(weights) == {None} or (len(criteria) > 2 and len(steps) == 1 and steps != {0})
    is_plain = not any(each.tags or each.levels or each.worst for each in criteria)
    inside = (each.text for each, weight in zip(criteria, weights, strict=True) if weight is None and not each.levels)
    if are_like_levels([each.text for each in criteria], may_be_scale and is_plain) or any(map(holds_levels, inside)):
        raise AmbiguousListError(
            f"{place} seems to list the levels of a scale, each of which would earn points. Begin them with "
            "'Score 1:', 'Score 2:' and so on, from the worst. If they are criteria, give each its points, as in "
            "(2 points), and a fault negative ones."
        )


def row_rubric(row: Mapping[str, Any], place: str = "A row") -> Any:
    """The value in a row's rubric column, or None where it is missing or empty."""
    found, row = {}, {str(name).lower(): cell for name, cell in row.items()}
    for column in RUBRIC_COLUMNS:
        outer, _, inner = column.partition(".")
        value = row.get(column, row.get(outer) if not inner else None)
        if value is None and inner and isinstance(row.get(outer), Mapping):
            value = row[outer].get(inner)
        if not is_empty(value):
            found[column] = plain(value)
    first, *others = [*found.values()] or [None]
    if any(other != first for other in others):
        raise RubricRMError(f"{place} has different rubrics in {' and '.join(found)}. Remove or rename all but one.")
    return first


def rubric_text(
    value: Any, place: str = "The rubric", *, pitfalls: Pitfalls = "faults", say: Callable[[str], object] | None = None
) -> str:
    """What a judge of pairs is shown: the user's own text as it stands, or their criteria as a numbered list.

    `say` is given any note on how the criteria were read.
    """
    if isinstance(value, str) and _json_criteria(value) is None and not re.match(r"\s*\[\s*\{", value):
        if "points)" in value:
            with suppress(AmbiguousListError):
                Rubric.of(value, place)  # its weights are checked all the same
        return value.strip()
    try:
        rubric = Rubric.of(value, place, pitfalls=pitfalls)
    except AmbiguousListError:
        if isinstance(value, str) or not all(isinstance(item, str) for item in value) or isinstance(value, Mapping):
            raise
        return Rubric(tuple(map(Criterion, value))).as_text()  # a judge that sees all of a scale can tell what it is
    if say and rubric.note:
        say(rubric.note)
    return _faithful_text(rubric)


@lru_cache(maxsize=256)
def _faithful_text(rubric: Rubric) -> str:
    """A grader reads this text back. So it is JSON where a list would mislead, as with "It fell (-250 points)"."""

    def meaning(read: Rubric) -> list[object]:
        return [(each.text.split(), f"{each.points:g}", each.inverted, len(each.levels)) for each in read.criteria]

    with suppress(RubricRMError):
        if meaning(Rubric.of(text := rubric.as_text())) == meaning(rubric):
            return text
    return json.dumps([each.to_json() for each in rubric.criteria], ensure_ascii=False)


def _json_criteria(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text) if text.lstrip().startswith(("[", "{")) else None
    return None


def _items(value: Any, place: str) -> tuple[Sequence[Any], list[str]]:
    """The criteria as they were given, and what to say of how they were found."""
    if isinstance(value := plain(value), str):
        parsed = _json_criteria(value)
        if parsed is None and re.match(r"\s*(\[\s*[{'\"]|\{\s*['\"])", value):
            raise RubricRMError(f"{place} begins as data, but is not JSON: {value!r:.60}. Write it with json.dumps.")
        return read_list(value, place) if parsed is None else _items(parsed, place)
    if isinstance(value, Mapping):
        key = next((key for key in value if snake_case(key) in ("criteria", "rubrics", "rubric")), None)
        others = {name: key_role(str(name)) for name in value if name != key and not is_empty(value[name])}
        is_criterion = not {"text", "description", "points", "level", "levels"}.isdisjoint(others.values())
        if key is None or (isinstance(value[key], str) and is_criterion):
            return [value], []
        items, notes = _items(value[key], place)
        for name, role in others.items():
            if role not in ("harmless", "name", "tags") and isinstance(plain(value[name]), list | Mapping | bool):
                raise RubricRMError(f"{place} has {name!r}, which is not read. Give each criterion its own 'points'.")
            notes += [f"A rubric's {name!r} is not read."] * (role not in ("harmless", "name"))
        return items, notes
    if not isinstance(value, Sequence):
        raise RubricRMError(f"{place} is {value!r:.60}. Give a list of criteria, or a numbered list as text.")
    if len(value) > 1 and all(isinstance(item, str) for item in value):
        question, levels = split_levels("\n".join(value))
        return [{"text": question, "levels": levels}] if len(levels) >= max(len(value) - 1, 2) else value, []
    # A list of distinct scores with their descriptions is one scale. GDPval's items have a score beside a `criterion`.
    scores = {level and level.low for level in map(as_level, value[: MAX_CRITERIA + 1])}
    return [{"levels": value}] if len(scores - {None}) == len(value) > 1 else value, []
