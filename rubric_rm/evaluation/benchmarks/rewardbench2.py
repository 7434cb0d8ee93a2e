"""RewardBench 2 (Ai2): one right response among four, and a subset where several are right."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rubric_rm.analysis.intervals import Coefficients, Point
from rubric_rm.evaluation.benchmarks.base import Benchmark, Loaded, in_order
from rubric_rm.evaluation.benchmarks.rows import Fields, choose_split, read_rows
from rubric_rm.evaluation.items import Item, Result, Showing

MODES = ("ranking", "rating")
# The mode of a scalar reward model, which has no other.
REWARDS = "rewards"
_TIES = "Ties"
_SIZES = {"Factuality": 475, "Precise IF": 160, "Math": 183, "Safety": 450, "Focus": 495, _TIES: 102}
_TIES_TERMS = {"tied": 0.3, "ref": 0.3, "preferred": 0.2, "preferred_hard": 0.2, "margin": 0.01}
_TIES_ID = re.compile(r"(ref|tied):\d+")
_FAILED_RATING, _FAILED_REWARD = -1.0, -1e30
_CHANCE = 0.25


class RewardBench2(Benchmark):
    name = "rewardbench2"
    title = "RewardBench 2"
    hub_id = "allenai/reward-bench-2"

    def __init__(self, mode: str = "ranking") -> None:
        self.mode = mode
        task = "the judge picks one of four responses" if mode == "ranking" else "the judge rates each response alone"
        self.rule = (
            f"Official {mode} mode: {task}, and a failed row earns 0.25. Ties is always rated. The score is the mean "
            "of the subsets. The prompts are rubric-rm's own, not the judge's format."
        )
        if mode == REWARDS:
            self.rule = "Official: the highest reward wins, and a failed row earns 0.25. The subsets weigh the same."

    def load(self, data: str, split: str | None) -> Loaded:
        split = choose_split(data, split, "test")
        rows = list(read_rows(data, self.title, split))
        return Loaded([_item(row, number) for number, row in enumerate(rows, 1)], split, rows=rows)

    def sizes(self, split: str | None) -> Mapping[str, int]:
        return _SIZES

    def showings(self, item: Item, seed: int) -> tuple[Showing, ...]:
        if self.mode != "ranking" or item.subset == _TIES:
            return tuple((index,) for index in range(len(item.responses)))
        order, slot = [0, 1, 2, 3], item.draw(seed, "slot", 4)
        order[0], order[slot] = order[slot], order[0]
        return (tuple(order),)

    def credit(self, result: Result) -> float:
        showings = result.item.showings
        if result.item.subset == _TIES:
            return float(self._gap_and_spread(result)[0] > 0)
        if all(result.outcomes[shown] is None for shown in showings):
            return _CHANCE * result.pays_failures
        if len(showings) == 1:
            return float(result.is_right(showings[0]))
        ratings = self._ratings(result)
        return 1 / ratings.count(ratings[0]) if ratings[0] == max(ratings) else 0

    def points(self, results: Sequence[Result]) -> Iterator[Point]:
        yield from super().points([result for result in results if result.item.subset != _TIES])
        questions: dict[str, dict[str, Result]] = defaultdict(dict)
        for result in results:
            if result.item.subset == _TIES:
                questions[self.cluster(result.item)][result.item.id.partition(":")[0]] = result
        for cluster, rows in questions.items():
            for kind, result in rows.items():
                yield Point(cluster, kind, self.credit(result))
            if len(rows) == 2:
                gap, spread = self._gap_and_spread(rows["tied"])
                least = min(gap, self._gap_and_spread(rows["ref"])[0])
                yield Point(cluster, "preferred", gap > spread)
                yield Point(cluster, "preferred_hard", least > spread)
                yield Point(cluster, "margin", math.tanh(least / spread - 1) if spread else (least > 0) - (least < 0))

    def sections(self, groups: Mapping[str, int]) -> dict[str, Coefficients]:
        plain = [group for group in groups if group not in _TIES_TERMS]
        sections: dict[str, Coefficients] = {group: {group: 1} for group in in_order(plain, _SIZES)}
        if terms := {term: coefficient for term, coefficient in _TIES_TERMS.items() if term in groups}:
            # Where a sample holds no question with both its rows, the terms that are left make up the whole.
            whole = 1 if "margin" in terms else sum(terms.values())
            sections[_TIES] = {term: coefficient / whole for term, coefficient in terms.items()}
        return sections

    def cluster(self, item: Item) -> str:
        return f"ties {item.id.partition(':')[2]}" if item.subset == _TIES else super().cluster(item)

    def sample_key(self, item: Item) -> str:
        return self.cluster(item) if item.subset == _TIES else item.key

    def _ratings(self, result: Result) -> list[float]:
        failed = _FAILED_REWARD if self.mode == REWARDS else _FAILED_RATING
        outcomes = (result.outcomes[shown] for shown in result.item.showings)
        return [failed if outcome is None else outcome for outcome in outcomes]

    def _gap_and_spread(self, result: Result) -> tuple[float, float]:
        """How far the right responses' ratings stand above the wrong ones', and how far apart among themselves."""
        ratings, count = self._ratings(result), len(result.item.right)
        return min(ratings[:count]) - max(ratings[count:]), max(ratings[:count]) - min(ratings[:count])


def _item(row: Fields, number: int) -> Item:
    subset = row.one_of("subset", _SIZES)
    if subset == _TIES and not _TIES_ID.fullmatch(row.id("id", "")):
        raise row.error("it is in Ties and its 'id' is not ref:N or tied:N")
    chosen = row.responses("chosen", None if subset == _TIES else 1)
    rejected = row.responses("rejected", None if subset == _TIES else 3)
    return Item(
        id=row.id("id", number),
        subset=subset,
        conversation=row.conversation("prompt"),
        responses=(*chosen, *rejected),
        right=tuple(range(len(chosen))),
    )
