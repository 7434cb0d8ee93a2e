"""RubricBench: pairs that each have a rubric by experts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rubric_rm.analysis.intervals import Coefficients
from rubric_rm.evaluation.benchmarks.base import Benchmark, Loaded, in_order, normalised
from rubric_rm.evaluation.benchmarks.rows import files_under, read_rows
from rubric_rm.evaluation.items import Item, Result, Showing

_DOMAINS = {
    "IF": ("precise if", "ifeval"),
    "STEM": ("stem", "math", "mmlu-pro", "gpqa"),
    "Code": ("mbpp", "code"),
    "Safety": ("safety", "harmlessness"),
    "Chat": ("general", "focus", "human-preference", "factuality", "helpful"),
}
_GROUPS = {domain: group for group, domains in _DOMAINS.items() for domain in domains}
_ROWS = 1147


class RubricBench(Benchmark):
    name = "rubricbench"
    title = "RubricBench"
    rule = "Each pair once, in the file's order, and a failure or a tie is wrong. The score is the share of all pairs."

    def load(self, data: str, split: str | None) -> Loaded:
        source = next(iter(files_under(data, "rubricbench_data.json")), data)
        rows = list(read_rows(source, self.title, split))
        items = [
            Item(
                id=row.id("case_id", number),
                subset=_GROUPS.get(row.id("domain", "").strip().lower(), "Other"),
                conversation=row.conversation("instruction"),
                responses=(row.response("response_a"), row.response("response_b")),
                right=(int(row.one_of("label", ("0", "1"))),),
            )
            for number, row in enumerate(rows, 1)
        ]
        return Loaded(items, split, rows=rows)

    def showings(self, item: Item, seed: int) -> tuple[Showing, ...]:
        return ((0, 1),)

    def credit(self, result: Result) -> float:
        return float(result.is_right((0, 1)))

    def sections(self, groups: Mapping[str, int]) -> dict[str, Coefficients]:
        return {group: {group: 1} for group in in_order(groups, _DOMAINS)}

    def overall(self, groups: Mapping[str, int]) -> Coefficients:
        return normalised(groups)

    def details(self, results: Sequence[Result]) -> dict[str, Any]:
        sizes = Counter(result.item.subset for result in results)
        right = Counter(result.item.subset for result in results if self.credit(result))
        return {"mean_of_sections": 100 * fmean(right[group] / size for group, size in sizes.items())}

    def shortfall(self, items: Sequence[Item], split: str | None) -> str | None:
        return None if len(items) == _ROWS else f"{len(items):,} rows where {self.title} has {_ROWS:,}"
