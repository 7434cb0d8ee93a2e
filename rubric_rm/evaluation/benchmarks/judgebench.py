"""JudgeBench (ScalerLab): hard questions with one objectively right response."""

from __future__ import annotations

import re
from collections.abc import Mapping

from rubric_rm.analysis.intervals import Coefficients
from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmarks.base import BOTH_ORDERS, BothOrders, Loaded, normalised
from rubric_rm.evaluation.benchmarks.rows import Fields, choose_split, files_under, read_rows
from rubric_rm.evaluation.items import Item, Result

_CATEGORIES = {
    "mmlu-pro": "knowledge",
    "livebench-reasoning": "reasoning",
    "livebench-math": "math",
    "livecodebench": "coding",
}
_SIZES = {"gpt": (154, 98, 56, 42), "claude": (154, 51, 34, 31)}


class JudgeBench(BothOrders):
    name = "judgebench"
    title = "JudgeBench"
    hub_id = "ScalerLab/JudgeBench"
    rule = (
        "Official: a pair is right if its two orders give more right verdicts than wrong ones, so a failure or a tie "
        "abstains. The score is the share of all pairs."
    )

    def load(self, data: str, split: str | None) -> Loaded:
        if split not in (*_SIZES, None):
            raise RubricRMError(f"JudgeBench has no split {split!r}. Choose gpt or claude.")
        # The hub names its files after the split, and the GitHub repository after the model that wrote the responses.
        own_file = re.compile(f"(^|response_model=){split or 'gpt'}")
        if files := [path for path in files_under(data, "*.jsonl") if own_file.search(path.name)]:
            rows = list(read_rows(min(files, key=lambda path: len(path.name)), self.title))
        else:
            rows = list(read_rows(data, self.title, choose_split(data, split, "gpt")))
        by_claude = all(row.id("response_model", "").startswith("claude") for row in rows)
        items = [
            Item(
                id=row.id("pair_id", number),
                subset=_category(row),
                conversation=row.conversation("question"),
                responses=(row.response("response_A"), row.response("response_B")),
                right=(0 if row.one_of("label", ("A>B", "B>A")) == "A>B" else 1,),
            )
            for number, row in enumerate(rows, 1)
        ]
        return Loaded(items, split or ("claude" if by_claude else "gpt"), rows=rows)

    def sizes(self, split: str | None) -> Mapping[str, int]:
        return dict(zip(_CATEGORIES.values(), _SIZES[split or "gpt"], strict=True))

    def credit(self, result: Result) -> float:
        decided = [shown for shown in BOTH_ORDERS if result.is_decided(shown)]
        return float(sum(1 if result.is_right(shown) else -1 for shown in decided) > 0)

    def overall(self, groups: Mapping[str, int]) -> Coefficients:
        return normalised(groups)


def _category(row: Fields) -> str:
    source = str(row.get("source"))
    for prefix, category in _CATEGORIES.items():
        if source.startswith(prefix):
            return category
    raise row.error(f"its 'source' is {source!r:.60}, which starts with none of {', '.join(_CATEGORIES)}")
