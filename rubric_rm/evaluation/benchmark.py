"""What every benchmark provides, and how its rows are read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rubric_rm.analysis.estimates import Point, Weights
from rubric_rm.core.episode import Episode
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import as_messages
from rubric_rm.evaluation.items import BOTH_ORDERS, Item, Order, Outcome, Outline, Result
from rubric_rm.readers import list_splits, read_records


@dataclass
class Loaded:
    """`total` is how many items the data holds, if these are a sample. `fingerprint` is the same for any sample."""

    items: Sequence[Item]
    split: str | None = None
    notes: list[str] = field(default_factory=list)
    # A published benchmark's row for each item, whose rubric and reference are still to be read.
    rows: Sequence[Fields] = ()
    total: int = 0
    fingerprint: str = ""
    # How many rows the data has, where `fingerprint` covers only the first.
    rows_read: int = 1


class Benchmark(ABC):
    """A layout of rows, a way to show them, and a score.

    Every score is a weighted sum of means over groups of items. That one shape gives each benchmark its interval and
    its paired difference.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    hub_id: ClassVar[str | None] = None
    pools_items: ClassVar[bool] = False  # the score is the mean of all items, and not of the sections
    mode: str | None = None
    rule: str

    def load(self, data: str, split: str | None) -> Loaded:
        """All rows of a published benchmark, not yet given their showings."""
        raise NotImplementedError

    def sizes(self, split: str | None) -> Mapping[str, int]:
        """The number of rows in each subset of the whole benchmark."""
        return {}

    def showings(self, item: Item, seed: int) -> tuple[Order, ...]:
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

    def sections(self, groups: Mapping[str, int]) -> dict[str, Weights]:
        """Each section's coefficients on the groups that are present, given how many points each has."""
        return {group: {group: 1} for group in in_order(groups, self.sizes(None))}

    def overall(self, groups: Mapping[str, int]) -> Weights:
        if self.pools_items:
            return normalised(groups)
        sections = self.sections(groups).values()
        total: dict[str, float] = dict.fromkeys(groups, 0)
        for coefficients in sections:
            for group, coefficient in coefficients.items():
                total[group] += coefficient / len(sections)
        return total

    def details(self, results: Sequence[Result]) -> dict[str, Any]:
        """Figures that this benchmark reports beside its score, in percent."""
        return {}

    def cluster(self, item: Outline) -> Hashable:
        return item.prompt

    def sample_key(self, item: Item) -> str:
        """Items that share this are sampled together."""
        return item.key

    def longer_answer(self, item: Outline, shown: Order) -> Outcome:
        """What a judge that only counts characters says. Between equals it says nothing."""
        if len(shown) == 1:
            return item.lengths[shown[0]]
        return item.longest(shown)

    def shortfall(self, items: Sequence[Outline], split: str | None) -> str | None:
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

    def showings(self, item: Item, seed: int) -> tuple[Order, ...]:
        return BOTH_ORDERS

    def credit(self, result: Result) -> float:
        return sum(map(result.is_right, BOTH_ORDERS)) / 2

    def longer_answer(self, item: Outline, shown: Order) -> Outcome:
        # Between equals it takes the first, which is right in one of the two orders.
        return max(shown, key=item.lengths.__getitem__)


def normalised(coefficients: Mapping[str, float]) -> dict[str, float]:
    total = sum(coefficients.values())
    return {group: coefficient / total for group, coefficient in coefficients.items()}


def in_order(names: Collection[str], known: Iterable[str]) -> list[str]:
    """`names` in their published order, then any others."""
    return [name for name in dict.fromkeys((*known, *sorted(names))) if name in names]


@dataclass(frozen=True)
class Fields:
    """A benchmark's row, read strictly: one that is dropped or guessed at would change the official score."""

    place: str
    values: Mapping[str, Any]
    title: str

    def error(self, problem: str) -> RubricRMError:
        return RubricRMError(
            f"{self.place}: {problem}, so it is not a row of {self.title}. Give the benchmark's own files, or drop "
            "--benchmark to score them as plain pairs."
        )

    def get(self, name: str) -> Any:
        if self.values.get(name) is None:
            raise self.error(f"it has no {name!r}")
        return self.values[name]

    def id(self, name: str, fallback: object) -> str:
        return str(fallback if self.values.get(name) is None else self.values[name])

    def one_of(self, name: str, allowed: Collection[str]) -> str:
        value = str(self.get(name)).removesuffix(".0")  # as pandas writes whole numbers
        if value not in allowed:
            raise self.error(f"its {name!r} is {value!r:.60} and not one of {', '.join(allowed)}")
        return value

    def conversation(self, name: str) -> Episode:
        value = self.get(name)
        try:
            return as_messages(value)
        except RubricRMError:
            raise self.error(f"its {name!r} is neither text nor a list of messages") from None

    def response(self, name: str) -> Episode:
        return self._response(self.get(name), name)

    def responses(self, name: str, count: int | None = None) -> tuple[Episode, ...]:
        values = self.get(name)
        if not isinstance(values, list) or not values or count not in (None, len(values)):
            raise self.error(f"its {name!r} is not a list of {count or 'one or more'} responses")
        return tuple(self._response(value, name) for value in values)

    def _response(self, value: object, name: str) -> Episode:
        text = value.get("answer") if isinstance(value, Mapping) else value
        if not isinstance(text, str):
            raise self.error(f"its {name!r} holds {value!r:.60} in place of text")
        return as_messages(text, "assistant")


def read_rows(source: str | Path, title: str, split: str | None = None) -> Iterator[Fields]:
    for place, values in read_records(str(source), split=split):
        fields = Fields(str(place), values, title)
        if not isinstance(values, Mapping):
            raise fields.error("it cannot be read as an object")
        yield fields


def choose_split(data: str, asked: str | None, official: str) -> str | None:
    """The split asked for, else the official one where `data` has it."""
    if asked or Path(data).is_file():
        return asked
    return official if official in list_splits(data) else None


def files_under(data: str, pattern: str) -> list[Path]:
    """The files in a local folder that match `pattern`, at any depth, less the hidden ones that archivers leave."""
    found = sorted(Path(data).rglob(pattern)) if Path(data).is_dir() else []
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(data).parts)]


def refuse_split(title: str, split: str | None) -> None:
    if split:
        raise RubricRMError(f"{title} has no splits. Drop --split, or give the file of the part that you want.")
