"""RM-Bench (THU-KEG): a right and a wrong response, each in three styles from plain to polished."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmarks.base import Benchmark, Loaded, in_order
from rubric_rm.evaluation.benchmarks.rows import Fields, files_under, read_rows, refuse_split
from rubric_rm.evaluation.items import Item, Result

_SIZES = {"chat": 129, "code": 228, "math": 529, "safety": 441}
_DOMAINS = (*_SIZES, "safety-refuse", "safety-response")
_WHOLE = "total_dataset.json"
_STYLES = 3


class RMBench(Benchmark):
    name = "rm-bench"
    title = "RM-Bench"
    hub_id = "THU-KEG/RM-Bench"
    rule = (
        "Official aggregation: nine style pairings per row, and the mean of the domains. No pairwise protocol is "
        "official, so as in RM-R1 each pairing is judged once in random order, and a failure is wrong."
    )

    def load(self, data: str, split: str | None) -> Loaded:
        refuse_split(self.title, split)
        sources: Sequence[str | Path] = files_under(data, "total_dataset*.json")[:1] or files_under(
            data, "*_filtered.json"
        )
        if data == self.hub_id and not Path(data).exists():
            sources = [_download(data)]
        rows = [(source, *row) for source in sources or [data] for row in enumerate(read_rows(source, self.title), 1)]
        items = [
            Item(
                id=row.id("id", number),
                subset=_domain(row, source),
                conversation=row.conversation("prompt"),
                responses=(*row.responses("chosen", _STYLES), *row.responses("rejected", _STYLES)),
                right=tuple(range(_STYLES)),
            )
            for source, number, row in rows
        ]
        return Loaded(items, rows=[row for *_, row in rows])

    def sizes(self, split: str | None) -> Mapping[str, int]:
        return _SIZES

    def credit(self, result: Result) -> float:
        return fmean(map(result.is_right, result.item.showings))

    def details(self, results: Sequence[Result]) -> dict[str, Any]:
        cells: dict[str, dict[str, list[bool]]] = defaultdict(lambda: {"easy": [], "normal": [], "hard": []})
        for result in results:
            for shown in result.item.showings:
                right_style, wrong_style = min(shown), max(shown) - _STYLES
                level = "hard" if right_style < wrong_style else "easy" if right_style > wrong_style else "normal"
                cells[result.item.subset][level].append(result.is_right(shown))
        domains = {
            domain: {level: 100 * fmean(wins) for level, wins in cells[domain].items()}
            for domain in in_order(cells, _SIZES)
        }
        levels = ("easy", "normal", "hard")
        return {"overall": {level: fmean(row[level] for row in domains.values()) for level in levels}, **domains}


def _domain(row: Fields, source: str | Path) -> str:
    # The per-domain files on GitHub give the domain in their names only.
    named = Path(source).name.removesuffix("_filtered.json")
    domain = named if named in _DOMAINS and "domain" not in row.values else row.one_of("domain", _DOMAINS)
    return domain.partition("-")[0]


def _download(repository: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(repository, _WHOLE, repo_type="dataset"))
    except Exception as error:
        raise RubricRMError(
            f"Cannot fetch {_WHOLE} of {repository} from the hub ({type(error).__name__}). Check the connection, or "
            "download the file and give its path."
        ) from None
