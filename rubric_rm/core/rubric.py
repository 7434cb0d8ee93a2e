"""A rubric as data: weighted criteria, the layouts that they are published in, and the score that they give."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from rubric_rm.core.errors import RubricRMError

# Where a row keeps its rubric. The last is verl's.
RUBRIC_COLUMNS = ("rubrics", "rubric", "reward_model.rubrics")
# True on a row whose rubric was written, or kept, with the label in view. Scoring a judge with it measures the leak.
SAW_LABEL_COLUMN = "rubric_saw_label"
# Where `rubrics` puts the rubric that a row had before.
GIVEN_RUBRIC_COLUMN = "given_rubric"
MAX_CRITERIA = 256

Pitfalls = Literal["faults", "paper"]
_TEXT_KEYS = ("criterion", "requirement", "description", "text", "question")
_POINTS_KEYS = ("points", "weight")
_RAR_WEIGHTS = {"Essential": 1.0, "Important": 0.7, "Optional": 0.3, "Pitfall": 0.9}
_RAR_CATEGORY = re.compile(rf"\s*({'|'.join(_RAR_WEIGHTS)}) Criteri(?:a|on)\s*:\s*")
_PITFALL_NOTES = {
    "faults": "RaR's pitfalls were read by the sign of their weight: meeting a negative one subtracts. If yours "
    "describe what a good response does, as in RaR's paper, set pitfalls to paper.",
    "paper": "RaR's criteria were weighted as in its paper: Essential 1, Important 0.7, Optional 0.3 and Pitfall +0.9, "
    "so meeting a pitfall's text adds. If yours describe faults, set pitfalls to faults.",
}
_ITEM = re.compile(r"^([ \t\xa0]*)(\d{1,3}[.)]|[-*•])(?:[ \t\xa0]+|(?<=[.)])(?=[A-Z]))", re.MULTILINE)
_OPENRUBRICS_TAG = re.compile(r"\[(Hard Rule|Principle)\]\.?$", re.IGNORECASE)
_WEIGHT_KEY = re.compile("weight|point|score|importance|penalt", re.IGNORECASE)
_NUMBER, _UNIT = r"[-+−–]?\d{1,20}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?", r"(?:points?|pts?)\b"
_SIGNED = r"[-+−–]\d{1,3}(?:\.\d{1,3})?"
_POINTS = re.compile(
    rf"\s?[(\[](?:({_NUMBER})\s?{_UNIT}|(?:weight|points):?\s?({_NUMBER})|(?=-)({_NUMBER}) points: a fault)[)\]]",
    re.IGNORECASE,
)
# Any of these may be a weight or a part of the criterion. Taken for text, a fault would earn a point.
_LIKE_POINTS = re.compile(
    rf"[(\[][^()\[\]]{{0,20}}\d ?{_UNIT}[^()\[\]]{{0,20}}[)\]]"
    rf"|[(\[](?:penalty|deduct\w*|bonus|score):? ?{_NUMBER}[)\]]"
    rf"|\A(?:\[{_NUMBER}\]|\(?[-+−]\d{{1,3}}[):]|{_NUMBER} ?{_UNIT} ?[-:–—])"
    rf"|(?:[(\[]{_SIGNED}[)\]]|[-:–—|,] {_NUMBER} ?{_UNIT}|(?:weight|points) ?[:=] ?{_NUMBER})\.?\Z",
    re.IGNORECASE,
)
_SIGNED_ENDING = re.compile(rf"[:–—|] ?{_SIGNED}\.?\Z")
_HEADING = re.compile(r"#.*|\*\*.*\*\*|\S.*:")
# A short line without a full stop, after a blank line or a whole sentence. It may also be the end of an item.
_PLAIN_HEADING = re.compile(r"(?:\n|[.)\]][ \t]*)\n[A-Z][^\n.!?]{0,40}\Z")
_KIND_KEYS, _FAULT_KINDS = ("type", "kind", "category", "polarity"), ("penalty", "deduction", "fault", "negative")
_TURNS_THE_SIGN = re.compile(
    r"\b(?:not|never|avoid|penal\w*|deduct\w*|faults?|pitfalls?|negative)\b|n['’]ts?\b|^\+ ",
    re.IGNORECASE | re.MULTILINE,
)
_OFFERS_A_CHOICE = re.compile(r"\b(?:(?:one|two|three|any|\d) of|either)\b", re.IGNORECASE)
_HEADING_NOTE = "A rubric's headings are not shown to the grader, so each item has to be clear by itself."
_ONE_CRITERION_NOTE = "A rubric of several lines that is no list was read as one criterion. Number them to grade each."


class AmbiguousListError(RubricRMError):
    """Text that a judge of pairs can be shown as it stands, but that cannot safely be taken apart into criteria."""


@dataclass(frozen=True)
class Criterion:
    """One thing to check. Negative `points` describe a fault, so meeting it subtracts."""

    text: str
    points: float = 1.0
    tags: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """HealthBench's layout, which is the one that is stored."""
        return {"criterion": self.text, "points": self.points, "tags": list(self.tags)}


@dataclass(frozen=True)
class Rubric:
    """The criteria for one prompt. `note` says how a layout that can be read in two ways was read: show it once."""

    criteria: tuple[Criterion, ...]
    note: str = field(default="", compare=False)

    @classmethod
    def of(cls, value: Any, place: str = "The rubric", *, pitfalls: Pitfalls = "faults") -> Rubric:
        """Read a list of criteria, the same as JSON, or a numbered list. Other text is one criterion.

        `place` begins any error message, as in "data.jsonl, row 3: the rubric".
        """
        if isinstance(value, Rubric):
            return value
        if pitfalls not in _PITFALL_NOTES:
            raise RubricRMError(f"pitfalls is {pitfalls!r}. Use faults or paper.")
        items, notes = _items(value, place)
        if not 0 < len(items) <= MAX_CRITERIA:
            raise RubricRMError(f"{place} has {len(items):,} criteria. Give from 1 to {MAX_CRITERIA}.")
        criteria = tuple(_criterion(item, f"{place}, criterion {n}", pitfalls) for n, item in enumerate(items, 1))
        if not 0 < sum(abs(criterion.points) for criterion in criteria) < math.inf:
            raise RubricRMError(f"{place} has weights that are all zero, or too large to add. Give one some points.")
        categories = {tag for criterion in criteria for tag in criterion.tags if tag.startswith("category:")}
        if "category:pitfall" in categories or (categories and pitfalls == "paper"):
            notes.append(_PITFALL_NOTES[pitfalls])
        if any(map(_has_points, items)) and not all(map(_has_points, items)) and not categories:
            notes.append("Some criteria have no weight where others do. Each was given one point, so none is a fault.")
        return cls(criteria, " ".join(notes))

    def score(self, met: Sequence[float]) -> float | None:
        """HealthBench's: the points earned over the positive points, unclipped. None where no points are positive."""
        possible = sum(criterion.points for criterion in self.criteria if criterion.points > 0)
        earned = sum(criterion.points * grade for criterion, grade in zip(self.criteria, met, strict=True))
        return earned / possible if possible else None

    def as_text(self) -> str:
        """A numbered list for a judge of pairs, which has to do the weighing itself. `of` reads it back, less tags."""
        is_even = all(criterion.points == 1 for criterion in self.criteria)
        lines = []
        for number, criterion in enumerate(self.criteria, 1):
            points = f" ({criterion.points:g} points{': a fault' if criterion.points < 0 else ''})"
            text = criterion.text.replace("\n", "\n   ")
            lines.append(f"{number}. {text}{'' if is_even else points}")
        return "\n".join(lines)


def row_rubric(row: Mapping[str, Any], place: str = "A row") -> Any:
    """The value in a row's rubric column, or None where it is missing or empty."""
    found, row = {}, {str(name).lower(): cell for name, cell in row.items()}
    for column in RUBRIC_COLUMNS:
        outer, _, inner = column.partition(".")
        value = row.get(column, row.get(outer) if not inner else None)
        if value is None and inner and isinstance(row.get(outer), Mapping):
            value = row[outer].get(inner)
        if not is_empty(value):
            found[column] = _plain(value)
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
    rubric = Rubric.of(value, place, pitfalls=pitfalls)
    if say and rubric.note:
        say(rubric.note)
    return rubric.as_text()


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    return value is None or (isinstance(value, float) and math.isnan(value)) or _plain(value) in ([], (), {})


def _plain(value: Any) -> Any:
    """pandas holds a Parquet file's lists as NumPy arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def _items(value: Any, place: str) -> tuple[Sequence[Any], list[str]]:
    """The criteria as they were given, and what to say of how they were found."""
    if isinstance(value := _plain(value), str):
        parsed = _json_criteria(value)
        if parsed is None and re.match(r"\s*(\[\s*[{'\"]|\{\s*['\"])", value):
            raise RubricRMError(f"{place} begins as data, but is not JSON: {value!r:.60}. Write it with json.dumps.")
        return _listed(value, place) if parsed is None else _items(parsed, place)
    if isinstance(value, Mapping):
        inner = next((value[key] for key in ("criteria", "rubrics", "rubric") if key in value), None)
        if inner is None:
            return [value], []
        items, notes = _items(inner, place)
        if not any(map(_has_points, items)) and (unread := [key for key in value if _WEIGHT_KEY.search(str(key))]):
            raise RubricRMError(f"{place} has {unread[0]!r}, which is not read. Give each criterion its own 'points'.")
        return items, notes
    if not isinstance(value, Sequence):
        raise RubricRMError(f"{place} is {value!r:.60}. Give a list of criteria, or a numbered list as text.")
    return value, []


def _has_points(item: Any) -> bool:
    return isinstance(item, Criterion) or (isinstance(item, Mapping) and any(key in item for key in _POINTS_KEYS))


def _json_criteria(text: str) -> Any:
    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _listed(text: str, place: str) -> tuple[list[dict[str, Any]], list[str]]:
    """An item runs on to the next of its own depth and kind, or to a heading that stands before that."""
    text = text.replace("\r\n", "\n")
    if not (marks := list(_ITEM.finditer(text))):
        text = text.strip()
        return [_item(text, "", place)] if text else [], [_ONE_CRITERION_NOTE] * ("\n" in text)
    # Stripping an indented list takes the indent of its first item only.
    depth = max(len(m[1]) for m in marks[: 2 if [m[2][:-1] for m in marks[:2]] == ["1", "2"] else 1])
    marks = [m for m in marks if len(m[1]) <= depth and m[2][0].isdigit() == marks[0][2][0].isdigit()]
    headings = [text[: marks[0].start()].strip()]
    items: list[Any] = []
    for mark, end in zip(marks, [*(m.start() for m in marks[1:]), len(text)], strict=True):
        body, heading = text[mark.end() : end].strip(), headings[-1]
        before, _, last = body.rpartition("\n")
        heads_faults = _PLAIN_HEADING.search(body[-100:]) and _TURNS_THE_SIGN.search(last)
        if before and end < len(text) and (_HEADING.fullmatch(last) or heads_faults):
            body = before.rstrip()
            headings.append(last)
        items.append(_item(body.replace("\n   ", "\n"), heading[-300:], f"{place}, criterion {len(items) + 1}"))
    return items, [_HEADING_NOTE] * any(headings)


def _item(text: str, heading: str, place: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if len(found := list(_POINTS.finditer(text))) == 1:
        fields["points"] = float(re.sub("[−–]", "-", "".join(found[0].groups(""))))
        text = (text[: found[0].start()] + text[found[0].end() :]).strip()
    like = _POINTS.search(text) or _LIKE_POINTS.search(text) or _POINTS.search(heading)
    if like := like or (None if fields else _SIGNED_ENDING.search(text)):
        raise AmbiguousListError(
            f"{place} has {like[0].strip()!r}, which may be a weight. End each item of a numbered list with one, as "
            "in (5 points) or (-2 points), or give the criteria as JSON."
        )
    if _OFFERS_A_CHOICE.search(heading) or (_TURNS_THE_SIGN.search(heading) and fields.get("points", 1) > 0):
        raise AmbiguousListError(
            f"{place} stands under {heading!r:.80}, and would earn points without it. Word each item to stand alone "
            "and end a fault with (-1 points), or give the criteria as JSON."
        )
    tag = _OPENRUBRICS_TAG.search(text[-20:])
    return fields | {"text": text, "tags": tag and tag[1].lower()}


def _criterion(item: Any, place: str, pitfalls: Pitfalls) -> Criterion:
    if isinstance(item, Criterion):
        item = vars(item)
    fields = {"text": item} if isinstance(item, str) else item
    if not isinstance(fields, Mapping):
        raise RubricRMError(f"{place} is {item!r:.60}. Give text, or an object with 'criterion' and 'points'.")
    text = next((fields[key] for key in _TEXT_KEYS if fields.get(key) is not None), None)
    if not isinstance(text, str) or not text.strip():
        raise RubricRMError(f"{place} has no text in {list(fields)!r:.100}. Use one of {', '.join(_TEXT_KEYS)}.")
    # Read as "met or not", these would pay for the wrong thing.
    if fields.get("options") or fields.get("choices") or str(fields.get("pass_criteria") or "YES").upper() != "YES":
        raise RubricRMError(
            f"{place} has options, choices or a pass_criteria other than YES. Word it as something that is met or "
            "not, with negative points if it is a fault."
        )
    points, tags = _points(fields, place), _tags(_plain(fields.get("tags")), place)
    if category := _RAR_CATEGORY.match(text):
        # The category is a weight in words, and a grader is not shown weights.
        text, tags = text[category.end() :], (*tags, f"category:{category[1].lower()}")
        if pitfalls == "paper":
            points = _RAR_WEIGHTS[category[1]]
        elif points is None:
            raise RubricRMError(f"{place} has RaR's category and no weight. Add weights, or set pitfalls to paper.")
    for key in _KIND_KEYS:
        if (points is None or points > 0) and str(fields.get(key)).strip().lower() in _FAULT_KINDS:
            raise RubricRMError(f"{place} has the {key} {fields[key]!r}, and would earn points. Give it negative ones.")
    return Criterion(text.strip(), 1.0 if points is None else points, tags)


def _points(fields: Mapping[str, Any], place: str) -> float | None:
    given = [fields[key] for key in _POINTS_KEYS if fields.get(key) is not None]
    if not given:
        # A null is what a table holds where a NaN was, or where one criterion lacks what the others have.
        if any(key in fields for key in _POINTS_KEYS):
            raise RubricRMError(f"{place} has an empty weight. Give a finite number.")
        if unread := [key for key in fields if _WEIGHT_KEY.search(str(key))]:
            raise RubricRMError(f"{place} has {unread[0]!r}, which is not read. Name its weight 'points'.")
        return None
    try:
        points = math.nan if isinstance(given[0], bool) else float(given[0])
    except (TypeError, ValueError, OverflowError):
        points = math.nan
    if not math.isfinite(points):
        raise RubricRMError(f"{place} has the weight {given[0]!r:.40}. Give a finite number.")
    if given[0] != given[-1]:
        raise RubricRMError(f"{place} has both points and a weight, and they differ. Keep one.")
    return points


def _tags(value: Any, place: str) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{key}:{tag}" for key, tag in value.items() if tag is not None)
    tags = [value] if isinstance(value, str) else value or []
    if not isinstance(tags, Sequence) or not all(isinstance(tag, str) for tag in tags):
        raise RubricRMError(f"{place} has the tags {value!r:.60}. Give a list of strings.")
    return tuple(dict.fromkeys(tags))
