"""The grader against people's labels, by HealthBench's balanced F1."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from rubric_rm.analysis.estimates import balanced_f1, f1_of
from rubric_rm.analysis.findings import Finding
from rubric_rm.judging.grader import CriterionGrade
from rubric_rm.readers.rubrics import Label

# Four counts, at 2 x the prediction + the label.
Table = list[int]
# Guessing scores at most 50.
WEAK_BELOW, FAR_BELOW_PEOPLE = 60, 10
_MOST_GROUPS, _PROMPT_BINS = 200, 1024


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """Figures run from 0 to 100. The grader's verdict is paired with each person's label, and no majority is taken.

    `human_balanced_f1` holds each person against the others who labelled that criterion. `by_tag` has both figures.
    `usual_label_f1` is what giving each criterion its commonest label would score, where criteria repeat.
    """

    balanced_f1: float
    interval: tuple[float, float]
    labels: int
    human_balanced_f1: float | None
    usual_label_f1: float | None
    grader_met: float
    human_met: float
    weak: bool
    by_tag: dict[str, dict[str, Any]]
    by_rater: dict[str, float]

    def findings(self) -> list[Finding]:
        if not self.weak:
            return []
        people, usual = self.human_balanced_f1, self.usual_label_f1
        beside = "guessing scores up to 50" + (f", people {people:.1f} among themselves" if people is not None else "")
        beside += f", and each criterion's usual label {usual:.1f} without reading the response" if usual else ""
        evidence = (
            f"The grader is weak: its balanced F1 against {self.labels:,} human labels is {self.balanced_f1:.1f}, "
            f"where {beside}. It finds {self.grader_met:.0f}% of criteria met, and people {self.human_met:.0f}%."
        )
        remedy = "Do not rely on these scores: use a stronger grader, reword the criteria, or train it on the labels."
        return [Finding("weak_grader", "warning", evidence, remedy)]


class AgreementCounts:
    def __init__(self) -> None:
        self._by_prompt: dict[int, Table] = defaultdict(_table)
        self._people = _table()
        self._by_tag: dict[str, tuple[Table, Table]] = {}
        self._by_rater: dict[str, Table] = defaultdict(_table)
        self._by_criterion: dict[str, Counter[bool]] | None = defaultdict(Counter)

    def add(self, prompt: int, tags: Sequence[str], grade: CriterionGrade, labels: Sequence[Label]) -> None:
        if grade.met is None or not labels:
            return
        # Prompts share a fixed number of bins, which are then the draws of the bootstrap.
        tables = [(self._by_prompt[prompt % _PROMPT_BINS], self._people)]
        for tag in dict.fromkeys((*tags, *grade.criterion.tags)):
            if tag in self._by_tag or len(self._by_tag) < _MOST_GROUPS:
                tables.append(self._by_tag.setdefault(tag, (_table(), _table())))
        for graders, people in tables:
            for label in labels:
                graders[2 * grade.met + label.met] += 1
            for one, other in permutations(labels, 2):
                people[2 * one.met + other.met] += 1
        for one, other in permutations(labels, 2):
            if one.rater and (one.rater in self._by_rater or len(self._by_rater) < 5 * _MOST_GROUPS):
                self._by_rater[one.rater][2 * one.met + other.met] += 1
        if self._by_criterion is not None:
            self._by_criterion[grade.criterion.text].update(label.met for label in labels)
            if len(self._by_criterion) > _MOST_GROUPS:
                self._by_criterion = None

    def result(self) -> Agreement | None:
        if not self._by_prompt:
            return None
        bins = [table for _, table in sorted(self._by_prompt.items())]
        found, total = balanced_f1(bins).percent, np.sum(bins, 0)
        score, people, usual = found.mean, _figure(self._people), self._usual_label_f1()
        # A grader that is nearly always right is sound, however easy the labels are to guess.
        is_idle = usual is not None and score <= usual and score < 90
        return Agreement(
            balanced_f1=score,
            interval=found.interval,
            labels=int(total.sum()),
            human_balanced_f1=people,
            usual_label_f1=usual,
            grader_met=float(100 * total[2:].sum() / total.sum()),
            human_met=float(100 * total[1::2].sum() / total.sum()),
            weak=bool(is_idle or score < WEAK_BELOW or found.high < (people or 0) - FAR_BELOW_PEOPLE),
            by_tag={
                tag: {"balanced_f1": _figure(graders), "human_balanced_f1": _figure(people), "labels": sum(graders)}
                for tag, (graders, people) in sorted(self._by_tag.items())
            },
            by_rater={rater: _figure(table) or 0.0 for rater, table in sorted(self._by_rater.items())},
        )

    def _usual_label_f1(self) -> float | None:
        """Criteria that differ in how often they are met lift the pooled F1 of a grader that reads nothing."""
        counts = list((self._by_criterion or {}).values())
        if len(counts) < 2 or min(count.total() for count in counts) < 20:
            return None
        table = _table()
        for count in counts:
            for met, labels in count.items():
                table[2 * (count[True] >= count[False]) + met] += labels
        return _figure(table)


def _table() -> Table:
    return [0, 0, 0, 0]


def _figure(table: Table) -> float | None:
    return 100 * float(f1_of(np.array(table))) if any(table) else None
