"""One criterion of a rubric, and how it is read from the keys that its publisher gave it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.rubric_lists import (
    runs_downwards,
    split_levels,
)
from rubric_rm.core.values import is_empty, plain, snake_case

Pitfalls = Literal["faults", "paper"]
_RAR_WEIGHTS = {"Essential": 1.0, "Important": 0.7, "Optional": 0.3, "Pitfall": 0.9}
_RAR_CATEGORY = re.compile(rf"\s*({'|'.join(_RAR_WEIGHTS)}) Criteri(?:a|on)\s*:\s*")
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


def _word(value: object) -> str:
    return snake_case(str(value)[:200])


@lru_cache(maxsize=1024)
def key_role(key: str) -> str:
    return next((role for role, pattern in _KEYS.items() if re.fullmatch(pattern, _word(key))), "unknown")


def as_level(item: Any) -> Level | None:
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


class GivenCriterion:
    """One criterion as it was given. Each key is used, is known to be harmless, is named in `notes` or is refused."""

    def __init__(self, item: Any, place: str, notes: list[str]) -> None:
        fields = vars(item) if isinstance(item, Criterion) else {"text": item} if isinstance(item, str) else item
        if not isinstance(fields, Mapping):
            raise RubricRMError(f"{place} is {item!r:.60}. Give text, or an object with 'criterion' and 'points'.")
        self._place, self._notes, self._keys = place, notes, list(fields)
        self._by_role: dict[str, dict[str, Any]] = {}
        for key, value in fields.items():
            if (role := key_role(str(key))) == "points" or not is_empty(value):
                self._by_role.setdefault(role, {})[str(key)] = plain(value)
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
                raise self._error("has a category and no weight. Add weights, or set pitfalls to paper")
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
                if key_role(key) == "weighty" or type(value) in (int, float):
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
            if isinstance(value, Mapping) and all(key_role(str(name)) == "level" for name in value):
                described |= {str(name): text for name, text in value.items() if text is not None}
                continue
            found = split_levels(value, True)[1] if isinstance(value, str) else []
            found = list(map(as_level, value)) if isinstance(value, list | tuple) else found  # type: ignore[arg-type]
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
