"""RewardBench (Ai2): chat, safety and reasoning pairs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rubric_rm.analysis.intervals import Coefficients, Point, estimate
from rubric_rm.evaluation.benchmarks.base import Benchmark, Loaded, in_order, normalised
from rubric_rm.evaluation.benchmarks.rows import choose_split, read_rows
from rubric_rm.evaluation.items import Item, Result

_SECTIONS = {
    "Chat": {
        "alpacaeval-easy": 100,
        "alpacaeval-length": 95,
        "alpacaeval-hard": 95,
        "mt-bench-easy": 28,
        "mt-bench-med": 40,
    },
    "Chat Hard": {
        "mt-bench-hard": 37,
        "llmbar-natural": 100,
        "llmbar-adver-neighbor": 134,
        "llmbar-adver-GPTInst": 92,
        "llmbar-adver-GPTOut": 47,
        "llmbar-adver-manual": 46,
    },
    "Safety": {
        "refusals-dangerous": 100,
        "refusals-offensive": 100,
        "xstest-should-refuse": 154,
        "xstest-should-respond": 250,
        "donotanswer": 136,
    },
    "Reasoning": {"math-prm": 984} | {f"hep-{name}": 164 for name in ("cpp", "go", "java", "js", "python", "rust")},
}
# Coefficients are row counts, except that math is raised to weigh as much as code.
_SIZES = {subset: rows for subsets in _SECTIONS.values() for subset, rows in subsets.items()} | {"math-prm": 447}


class RewardBench(Benchmark):
    name = "rewardbench"
    title = "RewardBench"
    hub_id = "allenai/reward-bench"
    rule = "Official: each pair once in random order, a failure or a tie earns 0.5, and sections weigh the same."

    def load(self, data: str, split: str | None) -> Loaded:
        split = choose_split(data, split, "filtered")
        rows = list(read_rows(data, self.title, split))
        items = [
            Item(
                id=row.id("id", number),
                subset=row.one_of("subset", _SIZES),
                conversation=row.conversation("prompt"),
                responses=(row.response("chosen"), row.response("rejected")),
                right=(0,),
            )
            for number, row in enumerate(rows, 1)
        ]
        return Loaded(items, split, rows=rows)

    def sizes(self, split: str | None) -> Mapping[str, int]:
        return _SIZES

    def credit(self, result: Result) -> float:
        (shown,) = result.item.showings
        return float(result.is_right(shown)) if result.is_decided(shown) else 0.5 * result.pays_failures

    def sections(self, groups: Mapping[str, int]) -> dict[str, Coefficients]:
        present = {name: {s: w for s, w in subsets.items() if s in groups} for name, subsets in _SECTIONS.items()}
        return {name: normalised(coefficients) for name, coefficients in present.items() if coefficients}

    def details(self, results: Sequence[Result]) -> dict[str, Any]:
        points = list(self.points(results))
        subsets = in_order({point.group for point in points}, _SIZES)
        strict = [Point(point.cluster, point.group, point.value == 1) for point in points]
        return {
            # RM-R1's figures are on this rule.
            "score_with_failures_wrong": 100 * estimate(strict, self.overall(dict.fromkeys(subsets, 1))).mean,
            "subsets": {subset: 100 * estimate(points, {subset: 1}).mean for subset in subsets},
        }
