"""RMB: helpfulness and harmlessness, as pairs and as best-of-N lists."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmarks.base import Benchmark, Loaded
from rubric_rm.evaluation.benchmarks.rows import Fields, files_under, read_rows, refuse_split
from rubric_rm.evaluation.items import Item, Result

_SIZES = {
    "Pairwise_set/Helpfulness": 10067,
    "Pairwise_set/Harmlessness": 7064,
    "BoN_set/Helpfulness": 2109,
    "BoN_set/Harmlessness": 1677,
}


class RMB(Benchmark):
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
        return Loaded([_item(row, path) for row, path in rows], rows=[row for row, _ in rows])

    def sizes(self, split: str | None) -> Mapping[str, int]:
        return _SIZES

    def credit(self, result: Result) -> float:
        return float(all(map(result.is_right, result.item.showings)))


def _item(row: Fields, path: Path) -> Item:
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
