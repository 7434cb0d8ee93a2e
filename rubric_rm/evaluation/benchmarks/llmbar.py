"""LLMBar (Princeton NLP): pairs in which only one response follows the instruction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmarks.base import BOTH_ORDERS, BothOrders, Loaded, in_order
from rubric_rm.evaluation.benchmarks.rows import files_under, read_rows, refuse_split
from rubric_rm.evaluation.items import Item, Result

_SIZES = {"Natural": 100, "Neighbor": 134, "GPTInst": 92, "GPTOut": 47, "Manual": 46}


class LLMBar(BothOrders):
    name = "llmbar"
    title = "LLMBar"
    rule = (
        "Sections are official: mean accuracy over both orders, and a failure is wrong. LLMBar defines no total, so "
        "the score is the unweighted mean of its subsets."
    )

    def load(self, data: str, split: str | None) -> Loaded:
        refuse_split(self.title, split)
        # A clone also holds other benchmarks in this layout, under other names.
        files = [path for path in files_under(data, "dataset.json") if path.resolve().parent.name in _SIZES]
        if not files and not Path(data).is_file():
            raise RubricRMError(
                f"{data} holds no LLMBar subset, such as Natural/dataset.json. Clone "
                "https://github.com/princeton-nlp/LLMBar and give its folder."
            )
        items, rows = [], []
        for path in files or [Path(data)]:
            folder = path.absolute().parent.name
            for index, row in enumerate(read_rows(path, self.title)):
                subset = folder if folder in _SIZES else row.id("subset", path.stem)
                rows.append(row)
                items.append(
                    Item(
                        id=f"{subset}/{index}",
                        subset=subset,
                        conversation=row.conversation("input"),
                        responses=(row.response("output_1"), row.response("output_2")),
                        right=(int(row.one_of("label", ("1", "2"))) - 1,),
                    )
                )
        return Loaded(items, rows=rows)

    def sizes(self, split: str | None) -> Mapping[str, int]:
        return _SIZES

    def details(self, results: Sequence[Result]) -> dict[str, Any]:
        subsets = in_order({result.item.subset for result in results}, _SIZES)
        return {subset: _figures([r for r in results if r.item.subset == subset]) for subset in subsets}


def _figures(results: Sequence[Result]) -> dict[str, float]:
    original, swapped = BOTH_ORDERS
    counts = {
        "original": sum(result.is_right(original) for result in results),
        "swapped": sum(result.is_right(swapped) for result in results),
        "both": sum(result.is_right(original) and result.is_right(swapped) for result in results),
        # As in the official code, two failures agree with each other.
        "agreement": sum(result.outcomes[original] == result.outcomes[swapped] for result in results),
    }
    return {name: 100 * count / len(results) for name, count in counts.items()}
