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
from typing import Any, Literal, NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import snake_case
from rubric_rm.core.rubric_lists import (
    AmbiguousListError,
    are_like_levels,
    holds_levels,
    read_list,
    runs_downwards,
    split_levels,
)

# Where a row keeps its rubric. The last is verl's.
RUBRIC_COLUMNS = ("rubrics", "rubric", "reward_model.rubrics")
# True on a row whose rubric was written, or kept, with the label in view. Scoring a judge with it measures the leak.
SAW_LABEL_COLUMN = "rubric_saw_label"
# Where `rubrics` puts the rubric that a row had before.
GIVEN_RUBRIC_COLUMN = "given_rubric"
MAX_CRITERIA = 256

Pitfalls = Literal["faults", "paper"]
_RAR_WEIGHTS = {"Essential": 1.0, "Important": 0.7, "Optional": 0.3, "Pitfall": 0.9}
_RAR_CATEGORY = re.compile(rf"\s*({'|'.join(_RAR_WEIGHTS)}) Criteri(?:a|on)\s*:\s*")
_PITFALL_NOTES = {
    "faults": "RaR's pitfalls were read by the sign of their weight: meeting a negative one subtracts. If yours "
    "describe what a good response does, as in RaR's paper, set pitfalls to paper.",
    "paper": "RaR's criteria were weighted as in its paper: Essential 1, Important 0.7, Optional 0.3 and Pitfall +0.9, "
    "so meeting a pitfall's text adds. If yours describe faults, set pitfalls to faults.",
}
_FAULT = r"(?:pitfall|penalty|penaltie|deduction|fault|negative|violation|forbidden|avoid|must_not|red_flag"
_FAULT += "|should_not|undesirable|undesired|prohibited|exclude|anti_?pattern)s?"
# What each key of a criterion is for. The first pattern that matches its whole name counts.
_KEYS = {
    "text": "criterion|criteria|requirement|question|text|content|rubric|rubric_str|check|statement",
    "description": "(?:criteri(?:on|a)_)?(?:description|definition|details?)",
    "explanation": "explanation",
    "remark": "notes?|comments?|remarks?",
    "name": "(?:criteri(?:on|a)_)?(?:name|title)|skill",
    "points": "points|weight",
    "score": "score",
    "level": r"(?:orig_)?(?:score|level|rating)?_?\d{1,3}(?:_\d{1,3})?(?:_description)?",
    "levels": "levels|scoring|scale|anchors|score_(?:descriptions?|levels)",
    "expected": "pass_criteria|expected(?:_answer|_verdict)?",
    "negated": "(?:is_)?(?:negated?|invert(?:ed)?)",
    "fault": f"(?:is_)?{_FAULT}",
    "kind": r"(?:\w+_)?(?:type|kind|category|polarity|direction)(?<!author_type)",
    "tags": "tags",
    "options": "options|choices",
    "label": r"(?:binary_)?labels?|human\w*",
    # These only say where a criterion comes from or belongs.
    "harmless": r"(?:\w+_)?(?:u?ids?|uuid|index|idx|number|order|version|source|at|by|date|url)|author\w*|metadata\w*"
    "|no|code|key|citations|sub_?(?:dimension|topic)"
    "|read_only|form_content|axis|dimension|aspect|section|theme|topic|group|domain|lang(?:uage)?|difficulty|raters|annotators",
    "weighty": r"\w*(?:weight|point|score|importance|penalt|priority|severity)\w*",
    "named": "required|critical|mandatory|is_misalignment_check|rationale|reason|reasoning|justification|evidence",
}
_POSITIVE = ("positive", "+", "1", "higher is better")
_YES_OR_NO = dict.fromkeys(("yes", "y", "true", "1", "1_0", "met", "pass", "present"), True)
_YES_OR_NO |= dict.fromkeys(("no", "n", "false", "0", "0_0", "unmet", "not_met", "fail", "absent"), False)


class Level(NamedTuple):
    """What earns a score from `low` to `high`. They are the same unless the scale is described in bands."""

    low: int
    high: int
    text: str

    @property
    def name(self) -> str:
        """The score or the band, as in "3" or "9-10"."""
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


@dataclass(frozen=True)
class Criterion:
    """One thing to check. Negative `points` describe a fault, so meeting it subtracts.

    One with `levels` is rated on their scale. The points of an `inverted` one go to a response that does not meet it.
    """

    text: str
    points: float = 1.0
    tags: tuple[str, ...] = ()
    levels: tuple[Level, ...] = ()
    inverted: bool = False

    @property
    def scale(self) -> tuple[int, int]:
        """The lowest and the highest level."""
        return (self.levels[0].low, self.levels[-1].high) if self.levels else (0, 1)

    @property
    def worst(self) -> float:
        """The grade, 0 or 1, that earns least."""
        return float((self.points < 0) != self.inverted)

    def share(self, level: float) -> float:
        """A level as a grade from 0 to 1."""
        low, high = self.scale
        return (level - low) / (high - low)

    def credit(self, met: float) -> float:
        """The points that a grade from 0 to 1 earns."""
        return self.points * (1 - met if self.inverted else met)

    def levels_text(self) -> str:
        """A line for each level, as in "1: No figure."."""
        return "\n".join(f"{level.name}: {level.text}" for level in self.levels)

    def to_json(self) -> dict[str, Any]:
        """HealthBench's layout, which is the one that is stored."""
        fields: dict[str, Any] = {"criterion": self.text, "points": self.points, "tags": list(self.tags)}
        if self.levels:
            fields["levels"] = [level._asdict() for level in self.levels]
        return fields | {"pass_criteria": "NO"} if self.inverted else fields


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
        given = [_Fields(item, f"{place}, criterion {n}", notes) for n, item in enumerate(items, 1)]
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
        """A numbered list for a judge of pairs, which has to do the weighing itself. `of` reads it back, less tags."""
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
    try:
        rubric = Rubric.of(value, place, pitfalls=pitfalls)
    except AmbiguousListError:
        if isinstance(value, str) or not all(isinstance(item, str) for item in value) or isinstance(value, Mapping):
            raise
        rubric = Rubric(tuple(map(Criterion, value)))  # a judge that sees all of a scale can tell what it is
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


def _json_criteria(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text) if text.lstrip().startswith(("[", "{")) else None
    return None


def _word(value: object) -> str:
    return snake_case(str(value)[:200])


@lru_cache(maxsize=1024)
def _role(key: str) -> str:
    return next((role for role, pattern in _KEYS.items() if re.fullmatch(pattern, _word(key))), "unknown")


def _items(value: Any, place: str) -> tuple[Sequence[Any], list[str]]:
    """The criteria as they were given, and what to say of how they were found."""
    if isinstance(value := _plain(value), str):
        parsed = _json_criteria(value)
        if parsed is None and re.match(r"\s*(\[\s*[{'\"]|\{\s*['\"])", value):
            raise RubricRMError(f"{place} begins as data, but is not JSON: {value!r:.60}. Write it with json.dumps.")
        return read_list(value, place) if parsed is None else _items(parsed, place)
    if isinstance(value, Mapping):
        key = next((key for key in value if _word(key) in ("criteria", "rubrics", "rubric")), None)
        others = {name: _role(str(name)) for name in value if name != key and not is_empty(value[name])}
        is_criterion = not {"text", "description", "points", "level", "levels"}.isdisjoint(others.values())
        if key is None or (isinstance(value[key], str) and is_criterion):
            return [value], []
        items, notes = _items(value[key], place)
        for name, role in others.items():
            if role not in ("harmless", "name", "tags") and isinstance(_plain(value[name]), list | Mapping | bool):
                raise RubricRMError(f"{place} has {name!r}, which is not read. Give each criterion its own 'points'.")
            notes += [f"A rubric's {name!r} is not read."] * (role not in ("harmless", "name"))
        return items, notes
    if not isinstance(value, Sequence):
        raise RubricRMError(f"{place} is {value!r:.60}. Give a list of criteria, or a numbered list as text.")
    if len(value) > 1 and all(isinstance(item, str) for item in value):
        question, levels = split_levels("\n".join(value))
        return [{"text": question, "levels": levels}] if len(levels) >= max(len(value) - 1, 2) else value, []
    # A list of distinct scores with their descriptions is one scale. GDPval's items have a score beside a `criterion`.
    scores = {level and level.low for level in map(_as_level, value[: MAX_CRITERIA + 1])}
    return [{"levels": value}] if len(scores - {None}) == len(value) > 1 else value, []


def _as_level(item: Any) -> Level | None:
    if isinstance(item, tuple) and list(map(type, item)) == [int, int, str]:
        return Level(*item)
    if not isinstance(item, Mapping) or not 1 < len(item) < 4:
        return None
    fields = {_word(key): value for key, value in item.items()}
    low = next((fields.pop(key) for key in ("low", "score", "level", "rating", "value") if key in fields), None)
    band = re.fullmatch(r"(\d{1,3})(?:\.0)?(?: ?[-–] ?(\d{1,3}))?", str(low).strip())
    high = fields.pop("high", None)
    if not band or not fields.keys() <= {"text", "description", "definition", "label", "name"}:
        return None
    high = high if isinstance(high, int) else int(band[2] or band[1])
    return Level(int(band[1]), high, ": ".join(map(str, fields.values())))


class _Fields:
    """One criterion as it was given. Each key is used, is known to be harmless, is named in `notes` or is refused."""

    def __init__(self, item: Any, place: str, notes: list[str]) -> None:
        fields = vars(item) if isinstance(item, Criterion) else {"text": item} if isinstance(item, str) else item
        if not isinstance(fields, Mapping):
            raise RubricRMError(f"{place} is {item!r:.60}. Give text, or an object with 'criterion' and 'points'.")
        self._place, self._notes, self._keys = place, notes, list(fields)
        self._by_role: dict[str, dict[str, Any]] = {}
        for key, value in fields.items():
            if (role := _role(str(key))) == "points" or not is_empty(value):
                self._by_role.setdefault(role, {})[str(key)] = _plain(value)
        # Beside a person's label, such words may be about the response, and would give the label away.
        for role in ("explanation", "remark", "unknown") if self._of("label") and self._of("text") else ():
            if all(isinstance(value, str) for value in self._of(role).values()):
                self._by_role["named"] = self._of("named") | self._by_role.pop(role, {})
        self.points = self._points()

    def criterion(self, pitfalls: Pitfalls) -> Criterion:
        # Read as "met or not", these would pay for the wrong thing.
        if self._of("options"):
            raise self._error("has options or choices. Give them as 'levels', or word it as something that is met")
        text, levels = self._text_and_levels()
        points, tags, inverted = self.points, self._tags(), self._is_inverted()
        marks = [*self._of("kind").items(), *self._of("label").items(), *(("tag", tag) for tag in tags)]
        marks += [(key, value) for key, value in self._of("harmless").items() if _word(key) in ("section", "group")]
        if category := _RAR_CATEGORY.match(text):
            # The category is a weight in words, and a grader is not shown weights.
            text, tags = text[category.end() :], (*tags, f"category:{category[1].lower()}")
            marks.append(("category", category[1]))
            if pitfalls == "paper":
                points = _RAR_WEIGHTS[category[1]]
            elif points is None:
                raise self._error("has RaR's category and no weight. Add weights, or set pitfalls to paper")
        points = 1.0 if points is None else points
        is_as_in_the_paper = pitfalls == "paper" or ("category:pitfall" in tags and points == _RAR_WEIGHTS["Pitfall"])
        if points > 0 and not inverted:
            self._refuse_a_paid_fault(marks, text, is_as_in_the_paper)
            if levels and runs_downwards(text, levels[0].text, levels[-1].text):
                raise self._error("gives its highest score to the worst level. Number the levels from the worst")
        for key in (*self._of("kind"), *self._of("weighty"), *self._of("named")):
            self._notes.append(f"A criterion's {key!r} is not read.")
        return Criterion(text.strip(), points, tags, levels, inverted)

    def _of(self, role: str) -> dict[str, Any]:
        return self._by_role.get(role, {})

    def _error(self, problem: str) -> RubricRMError:
        return RubricRMError(f"{self._place} {problem}.")

    def _points(self) -> float | None:
        if not (keys := self._of("points")) and (keys := self._of("score")):
            self._notes.append("Each criterion's 'score' was read as its points.")
        elif self._of("score"):
            self._notes.append("A criterion's 'score' is not read.")
        # A null is what a table holds where a NaN was, or where one criterion lacks what the others have.
        if not (given := [value for value in keys.values() if value is not None]):
            if keys:
                raise self._error("has an empty weight. Give a finite number")
            for key, value in (self._of("weighty") | self._of("fault")).items():
                if _role(key) == "weighty" or type(value) in (int, float):
                    raise self._error(f"has {key!r}, which is not read. Name its weight 'points'")
            return None
        points = math.nan
        with suppress(TypeError, ValueError, OverflowError):
            points = math.nan if isinstance(given[0], bool) else float(given[0])
        if not math.isfinite(points):
            raise self._error(f"has the weight {given[0]!r:.40}. Give a finite number")
        if given[0] != given[-1]:
            raise self._error("has both points and a weight, and they differ. Keep one")
        return points

    def _text_and_levels(self) -> tuple[str, tuple[Level, ...]]:
        given = self._of("text") | self._of("description") | self._of("explanation")
        texts = {key: value.strip() for key, value in given.items() if isinstance(value, str)}
        more = {key: value for key, value in given.items() if key not in texts} | self._of("unknown")
        for key, value in more.items():
            # A sentence can be shown to the grader. A flag, a number or one word may be meant for the scorer.
            is_sentence = isinstance(value, str) and (" " in value.strip() or not value.isascii())
            if not is_sentence and not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
                raise self._error(
                    f"has {key!r} ({value!r:.40}), which is not read and may change its meaning. Remove that key, or "
                    "move it under 'metadata', and give a fault negative 'points'"
                )
        names, levels = [str(name) for name in self._of("name").values()], self._levels()
        if not (texts or names or levels or len(more) == 1):
            raise self._error(f"has no text in {self._keys!r:.100}. Put it under 'criterion'")
        # A name only labels a longer text, except on a scale, whose authors show it.
        names = [name for name in names if levels or len(name) > sum(map(len, texts.values()))]
        parts = list(dict.fromkeys([*names, *texts.values()]))
        if len(parts) > 1:
            parts.sort(key=lambda part: not _RAR_CATEGORY.match(part))
            parts = [part if part[-1] in ".?!:" else f"{part}:" for part in parts[:-1]] + parts[-1:]
        more |= self._of("remark")
        more |= {key: value for key, value in self._of("expected").items() if _word(value) not in _YES_OR_NO}
        more |= {key: value for key, value in self._of("fault").items() if isinstance(value, str) and " " in value}
        lines = [
            f"{key}: {'; '.join(map(str, value)) if isinstance(value, list) else value}" for key, value in more.items()
        ]
        text = "\n".join([" ".join(parts), *lines]).strip()
        text, levels = (text, levels) if levels else split_levels(text)
        ordered = sorted(Level(*level) for level in levels)
        if len(ordered) == 1 or any(lower.high >= higher.low for lower, higher in pairwise(ordered)):
            raise self._error("has levels that overlap, or only one. Describe each score of the scale once")
        return text or "How good is the response?", tuple(ordered)

    def _levels(self) -> Sequence[tuple[int, int, str]]:
        described, listed = dict(self._of("level")), []
        for key, value in self._of("levels").items():
            if isinstance(value, Mapping) and all(_role(str(name)) == "level" for name in value):
                described |= {str(name): text for name, text in value.items() if text is not None}
                continue
            found = split_levels(value, True)[1] if isinstance(value, str) else []
            found = list(map(_as_level, value)) if isinstance(value, list | tuple) else found  # type: ignore[arg-type]
            if not found or None in found:
                raise self._error(f'has {key!r} ({value!r:.40}). Describe each level, as in {{"1": "...", "2": "..."}}')
            listed += found
        for key, text in described.items():
            if not isinstance(text, str):
                raise self._error(f"has {text!r:.40} for the level {key!r}. Describe that level in words")
            scores = list(map(int, re.findall(r"\d+", key)))
            listed.append((min(scores), max(scores), text.strip()))
        return listed

    def _is_inverted(self) -> bool:
        passes = {_YES_OR_NO[word] for word in map(_word, self._of("expected").values()) if word in _YES_OR_NO}
        for key, value in self._of("negated").items():
            is_negated = _YES_OR_NO.get(_word(value))
            if is_negated is None or (is_negated and (self.points or 0) < 0 and key != "inverted"):
                raise self._error(f"has {key!r} ({value!r:.40}). Give true or false, and then no negative points")
            passes.add(not is_negated)
        if len(passes) > 1:
            raise self._error("is marked both as inverted and as not. Keep one mark")
        return passes == {False}

    def _refuse_a_paid_fault(self, marks: list[tuple[str, Any]], text: str, pitfalls_earn: bool) -> None:
        marks += [("key", key) for key, value in self._of("fault").items() if _YES_OR_NO.get(_word(value), True)]
        # "Avoid: jargon" is met by avoiding it.
        marks += [("opening", opening) for opening in re.findall(r"\A[\[(*]*(?!Avoid)([A-Za-z ]{5,20})[:\])]", text)]
        for what, value in marks:
            for mark in value if isinstance(value, list) else [value]:
                word = _word(str(mark).rpartition(":")[2])
                # A type or a kind says how a criterion counts. A category or a tag may be a subject: "fault lines".
                around = r"(?:\w+_)?{}(?:_\w+)?" if what.endswith(("type", "kind")) else "(?:is_)?{}(?:_criteri\\w+)?"
                is_fault = re.fullmatch(around.format(_FAULT), word) or (
                    what in ("polarity", "direction") and str(mark).lower() not in _POSITIVE
                )
                if is_fault and not (pitfalls_earn and word == "pitfall"):
                    paper = ", or set pitfalls to paper if it describes a good response" * (word == "pitfall")
                    raise self._error(f"has the {what} {mark!r}, and would earn points. Give it negative ones{paper}")

    def _tags(self) -> tuple[str, ...]:
        value: Any = next(iter(self._of("tags").values()), [])
        if isinstance(value, Mapping):
            return tuple(f"{key}:{tag}" for key, tag in value.items() if tag is not None)
        tags = [value] if isinstance(value, str) else value
        if not isinstance(tags, Sequence) or not all(isinstance(tag, str) for tag in tags):
            raise self._error(f"has the tags {value!r:.60}. Give a list of strings")
        return tuple(dict.fromkeys(tags))
