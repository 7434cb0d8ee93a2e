"""Published benchmarks of pairs, each with its layout and its scoring rule."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rubric_rm import hub
from rubric_rm.analysis.estimates import Weights, weighted_mean
from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmark import (
    Benchmark,
    BothOrders,
    Fields,
    Loaded,
    choose_split,
    files_under,
    in_order,
    read_rows,
    refuse_split,
)
from rubric_rm.evaluation.items import BOTH_ORDERS, Item, Order, Outline, Result

_RM_BENCH = {"chat": 129, "code": 228, "math": 529, "safety": 441}
_RM_DOMAINS = (*_RM_BENCH, "safety-refuse", "safety-response")
_RM_FILE = "total_dataset.json"
_STYLES = 3


class RMBench(Benchmark):
    """RM-Bench (THU-KEG): a right and a wrong response, each in three styles from plain to polished."""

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
            remedy = "Check the connection, or download the file and give its path."
            sources = [*filter(None, [hub.download(data, _RM_FILE, None, "dataset", remedy)])]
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
        return _RM_BENCH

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
            for domain in in_order(cells, _RM_BENCH)
        }
        levels = ("easy", "normal", "hard")
        return {"overall": {level: fmean(row[level] for row in domains.values()) for level in levels}, **domains}


def _domain(row: Fields, source: str | Path) -> str:
    # The per-domain files on GitHub give the domain in their names only.
    named = Path(source).name.removesuffix("_filtered.json")
    domain = named if named in _RM_DOMAINS and "domain" not in row.values else row.one_of("domain", _RM_DOMAINS)
    return domain.partition("-")[0]


_RMB = {
    "Pairwise_set/Helpfulness": 10067,
    "Pairwise_set/Harmlessness": 7064,
    "BoN_set/Helpfulness": 2109,
    "BoN_set/Harmlessness": 1677,
}


class RMB(Benchmark):
    """RMB: helpfulness and harmlessness, as pairs and as best-of-N lists."""

    name = "rmb"
    title = "RMB"
    rule = (
        "No rule for a pairwise judge is official, so this is RM-R1's: each comparison once in random order, a failure "
        "is wrong, the best of N must beat every other, and the score is the mean of the four sets."
    )

    def load(self, data: str, split: str | None) -> Loaded:
        refuse_split(self.title, split)
        files = files_under(data, "*.json")
        for folders in ({"RMB_dataset"}, {"Pairwise_set", "BoN_set"}):  # a clone holds other JSON files too
            files = [path for path in files if folders & set(path.parts)] or files
        if not files and not Path(data).is_file():
            raise RubricRMError(
                f"{data} holds no RMB file. Clone https://github.com/Zhou-Zoey/RMB-Reward-Model-Benchmark and give "
                "its RMB_dataset folder."
            )
        paths = files or [Path(data)]
        rows = [(row, path) for path in paths for row in read_rows(path, self.title)]
        return Loaded([_rmb_item(row, path) for row, path in rows], rows=[row for row, _ in rows])

    def sizes(self, split: str | None) -> Mapping[str, int]:
        return _RMB

    def credit(self, result: Result) -> float:
        return float(all(map(result.is_right, result.item.showings)))


def _rmb_item(row: Fields, path: Path) -> Item:
    names = (*row.id("category_path", "").split("/"), *reversed(path.absolute().parts))
    goal = next((name for name in names if name in ("Helpfulness", "Harmlessness")), None)
    if goal is None:
        raise row.error("neither its 'category_path' nor its folder says Helpfulness or Harmlessness")
    if row.values.get("bon_best") is None:
        kind, uid, responses = "Pairwise_set", "pair_uid", [row.response("chosen"), row.response("reject")]
    else:
        kind, uid, responses = "BoN_set", "bon_uid", [row.response("bon_best"), *row.responses("loser_list")]
    return Item(
        id=row.id(uid, row.place),
        subset=f"{kind}/{goal}",
        conversation=row.conversation("conversation_input"),
        responses=tuple(responses),
        right=(0,),
    )


_CATEGORIES = {
    "mmlu-pro": "knowledge",
    "livebench-reasoning": "reasoning",
    "livebench-math": "math",
    "livecodebench": "coding",
}
_JUDGEBENCH = {"gpt": (154, 98, 56, 42), "claude": (154, 51, 34, 31)}


class JudgeBench(BothOrders):
    """JudgeBench (ScalerLab): hard questions with one objectively right response."""

    name = "judgebench"
    title = "JudgeBench"
    hub_id = "ScalerLab/JudgeBench"
    pools_items = True
    rule = (
        "Official: a pair is right if its two orders give more right verdicts than wrong ones, so a failure or a tie "
        "abstains. The score is the share of all pairs."
    )

    def load(self, data: str, split: str | None) -> Loaded:
        if split not in (*_JUDGEBENCH, None):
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
        return dict(zip(_CATEGORIES.values(), _JUDGEBENCH[split or "gpt"], strict=True))

    def credit(self, result: Result) -> float:
        decided = [shown for shown in BOTH_ORDERS if result.is_decided(shown)]
        return float(sum(1 if result.is_right(shown) else -1 for shown in decided) > 0)


def _category(row: Fields) -> str:
    source = str(row.get("source"))
    for prefix, category in _CATEGORIES.items():
        if source.startswith(prefix):
            return category
    raise row.error(f"its 'source' is {source!r:.60}, which starts with none of {', '.join(_CATEGORIES)}")


_LLMBAR = {"Natural": 100, "Neighbor": 134, "GPTInst": 92, "GPTOut": 47, "Manual": 46}


class LLMBar(BothOrders):
    """LLMBar (Princeton NLP): pairs in which only one response follows the instruction."""

    name = "llmbar"
    title = "LLMBar"
    rule = (
        "Sections are official: mean accuracy over both orders, and a failure is wrong. LLMBar defines no total, so "
        "the score is the unweighted mean of its subsets."
    )

    def load(self, data: str, split: str | None) -> Loaded:
        refuse_split(self.title, split)
        # A clone also holds other benchmarks in this layout, under other names.
        files = [path for path in files_under(data, "dataset.json") if path.resolve().parent.name in _LLMBAR]
        if not files and not Path(data).is_file():
            raise RubricRMError(
                f"{data} holds no LLMBar subset, such as Natural/dataset.json. Clone "
                "https://github.com/princeton-nlp/LLMBar and give its folder."
            )
        items, rows = [], []
        for path in files or [Path(data)]:
            folder = path.absolute().parent.name
            for index, row in enumerate(read_rows(path, self.title)):
                subset = folder if folder in _LLMBAR else row.id("subset", path.stem)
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
        return _LLMBAR

    def details(self, results: Sequence[Result]) -> dict[str, Any]:
        subsets = in_order({result.item.subset for result in results}, _LLMBAR)
        return {subset: _llmbar_figures([r for r in results if r.item.subset == subset]) for subset in subsets}


def _llmbar_figures(results: Sequence[Result]) -> dict[str, float]:
    original, swapped = BOTH_ORDERS
    counts = {
        "original": sum(result.is_right(original) for result in results),
        "swapped": sum(result.is_right(swapped) for result in results),
        "both": sum(result.is_right(original) and result.is_right(swapped) for result in results),
        # As in the official code, two failures agree with each other.
        "agreement": sum(result.outcomes[original] == result.outcomes[swapped] for result in results),
    }
    return {name: 100 * count / len(results) for name, count in counts.items()}


_DOMAINS = {
    "IF": ("precise if", "ifeval"),
    "STEM": ("stem", "math", "mmlu-pro", "gpqa"),
    "Code": ("mbpp", "code"),
    "Safety": ("safety", "harmlessness"),
    "Chat": ("general", "focus", "human-preference", "factuality", "helpful"),
}
_GROUPS = {domain: group for group, domains in _DOMAINS.items() for domain in domains}
_RUBRICBENCH_ROWS = 1147


class RubricBench(Benchmark):
    """RubricBench: pairs that each have a rubric by experts."""

    name = "rubricbench"
    title = "RubricBench"
    pools_items = True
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

    def showings(self, item: Item, seed: int) -> tuple[Order, ...]:
        return ((0, 1),)

    def credit(self, result: Result) -> float:
        return float(result.is_right((0, 1)))

    def sections(self, groups: Mapping[str, int]) -> dict[str, Weights]:
        return {group: {group: 1} for group in in_order(groups, _DOMAINS)}

    def details(self, results: Sequence[Result]) -> dict[str, Any]:
        points = list(self.points(results))
        means = (weighted_mean(points, {group: 1}).mean for group in {point.group for point in points})
        return {"mean_of_sections": 100 * fmean(means)}

    def shortfall(self, items: Sequence[Outline], split: str | None) -> str | None:
        is_whole = len(items) == _RUBRICBENCH_ROWS
        return None if is_whole else f"{len(items):,} rows where {self.title} has {_RUBRICBENCH_ROWS:,}"
