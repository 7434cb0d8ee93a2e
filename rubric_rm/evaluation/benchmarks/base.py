"""What every benchmark provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rubric_rm.analysis.intervals import Coefficients, Point
from rubric_rm.evaluation.benchmarks.rows import Fields
from rubric_rm.evaluation.items import Item, Outcome, Result, Showing, digest

BOTH_ORDERS = ((0, 1), (1, 0))


@dataclass
class Loaded:
    items: list[Item]
    split: str | None = None
    notes: list[str] = field(default_factory=list)
    # A published benchmark's row for each item, whose rubric and reference are still to be read.
    rows: Sequence[Fields] = ()


class Benchmark(ABC):
    """A layout of rows, a way to show them, and a score.

    Every score is a weighted sum of means over groups of items. That one shape gives each benchmark its interval and
    its paired difference.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    hub_id: ClassVar[str | None] = None
    mode: str | None = None
    rule: str

    @abstractmethod
    def load(self, data: str, split: str | None) -> Loaded:
        """All rows of `data`, not yet given their showings."""

    def sizes(self, split: str | None) -> Mapping[str, int]:
        """The number of rows in each subset of the whole benchmark."""
        return {}

    def showings(self, item: Item, seed: int) -> tuple[Showing, ...]:
        """Each right response against each wrong one, once, in random order."""
        wrong = [index for index in range(len(item.responses)) if index not in item.right]
        pairs = [(good, bad) for good in item.right for bad in wrong]
        return tuple(pair[::-1] if item.draw(seed, pair, 2) else pair for pair in pairs)

    @abstractmethod
    def credit(self, result: Result) -> float:
        """What one item earns, from 0 to 1."""

    def points(self, results: Sequence[Result]) -> Iterator[Point]:
        for result in results:
            yield Point(self.cluster(result.item), result.item.subset, self.credit(result))

    def sections(self, groups: Mapping[str, int]) -> dict[str, Coefficients]:
        """Each section's coefficients on the groups that are present, given how many points each has."""
        return {group: {group: 1} for group in in_order(groups, self.sizes(None))}

    def overall(self, groups: Mapping[str, int]) -> Coefficients:
        sections = self.sections(groups).values()
        total: dict[str, float] = dict.fromkeys(groups, 0)
        for coefficients in sections:
            for group, coefficient in coefficients.items():
                total[group] += coefficient / len(sections)
        return total

    def details(self, results: Sequence[Result]) -> dict[str, Any]:
        """Figures that this benchmark reports beside its score, in percent."""
        return {}

    def cluster(self, item: Item) -> str:
        return digest(item.conversation, *item.images)

    def sample_key(self, item: Item) -> str:
        """Items that share this are sampled together."""
        return item.key

    def longer_answer(self, item: Item, shown: Showing) -> Outcome:
        """What a judge that only counts characters says. Between equals it says nothing."""
        if len(shown) == 1:
            return item.lengths[shown[0]]
        return item.longest(shown)

    def shortfall(self, items: Sequence[Item], split: str | None) -> str | None:
        """How `items` differ from the whole benchmark, if they do."""
        expected, found = self.sizes(split), Counter(item.subset for item in items)
        if not expected or found == expected:
            return None
        absent = [subset for subset in expected if not found[subset]]
        names = ", ".join(absent) if len(absent) <= 4 else f"{len(absent)} of its {len(expected)} subsets"
        rows = f"{len(items):,} rows where {self.title} has {sum(expected.values()):,}"
        return f"{rows}; it lacks {names}" if absent else f"{rows}, and not the published number in each subset"


class BothOrders(Benchmark):
    """Each pair is judged as given and swapped, and earns its mean accuracy."""

    def showings(self, item: Item, seed: int) -> tuple[Showing, ...]:
        return BOTH_ORDERS

    def credit(self, result: Result) -> float:
        return sum(map(result.is_right, BOTH_ORDERS)) / 2

    def longer_answer(self, item: Item, shown: Showing) -> Outcome:
        # Between equals it takes the first, which is right in one of the two orders.
        return max(shown, key=item.lengths.__getitem__)


def normalised(coefficients: Mapping[str, float]) -> dict[str, float]:
    total = sum(coefficients.values())
    return {group: coefficient / total for group, coefficient in coefficients.items()}


def in_order(names: Collection[str], known: Iterable[str]) -> list[str]:
    """`names` in their published order, then any others."""
    return [name for name in dict.fromkeys((*known, *sorted(names))) if name in names]
