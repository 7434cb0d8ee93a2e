"""An evaluation's folder: its settings, its items and their judgments. It is read one item at a time."""

from __future__ import annotations

import io
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged
from rubric_rm.core.marks import is_blank
from rubric_rm.evaluation.benchmark import Benchmark
from rubric_rm.evaluation.items import TIE, CallRecord, Item, Outline, Result, votes_to_ask
from rubric_rm.evaluation.own_pairs import OwnPairs
from rubric_rm.evaluation.published import RMB, JudgeBench, LLMBar, RMBench, RubricBench
from rubric_rm.evaluation.rewardbench import RewardBench, RewardBench2
from rubric_rm.store import FolderKind, Run, read_header

ITEMS_FILE, JUDGMENTS_FILE, SUMMARY_FILE, REPORT_FILE = "items.jsonl", "judgments.jsonl", "summary.json", "report.html"
BENCHMARKS: dict[str, type[Benchmark]] = {
    kind.name: kind for kind in (RewardBench, RewardBench2, RMBench, RMB, JudgeBench, LLMBar, RubricBench)
}
Outlines = dict[Outline, Outline]
_RESTORE = "Restore it, or evaluate into another --out."
# The names under which a new result waits until both of its files are whole. The judgments come last.
_STAGED = {name: f".{name}.new" for name in (ITEMS_FILE, JUDGMENTS_FILE)}
_RUBRICS_KEPT = 2000  # enough to tell whether a judge writes one rubric for all prompts
_RECORD = TypeAdapter(CallRecord)


def _upgrade(header: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Up to version 2 there was no call log, so `began_in` marks a folder whose judgments are its saved calls."""
    if header["version"] > 2:
        return header
    failures = Judgments(folder, header).failures
    is_started = bool(failures - {"unreachable", "unparsable"}) or (folder / SUMMARY_FILE).exists()
    count = int(header["settings"].pop("items").split()[0])
    header["settings"].setdefault("probabilities", False)
    header["about"]["items"] = count
    # What a server refused stood among the other notes, and a run that makes no call cannot learn it again.
    header["server_notes"] = [note for note in header["about"]["notes"] if " refuses " in note]
    return header | {"started": is_started} | ({"began_in": header["version"], "finished": count} if is_started else {})


EVALUATIONS = FolderKind("eval", header="evaluation.json", version=3, upgrade=_upgrade)


def saved_header(folder: Path) -> dict[str, Any] | None:
    """The folder's header, once any result that a killed run left half moved in is in place."""
    _move_in(folder)
    return read_header(folder, EVALUATIONS)


def _move_in(folder: Path) -> None:
    """Judgments name their items by place, so neither file may be read beside an older version of the other."""
    if (folder / _STAGED[JUDGMENTS_FILE]).exists():
        for name, staged in _STAGED.items():
            with suppress(FileNotFoundError):  # it was moved before the kill, or by another reader
                (folder / staged).replace(folder / name)


def get_benchmark(name: str | None, mode: str | None = None) -> Benchmark:
    """The benchmark called `name`, or the rule for a user's own pairs."""
    if name is not None and name not in BENCHMARKS:
        raise RubricRMError(f"There is no benchmark {name!r}. Choose one of {', '.join(BENCHMARKS)}.")
    if name == RewardBench2.name:
        return RewardBench2(mode or "ranking")
    if mode is not None:
        raise RubricRMError("--mode applies to --benchmark rewardbench2 only. Drop it.")
    return BENCHMARKS[name]() if name else OwnPairs()


@dataclass
class Evaluation:
    """`results` are those of the items whose judgments are all in, by their place among the `count` items.

    `probabilities_from` is "judge", "votes" or None. `rubrics` are some that the judge wrote, each with its item.
    """

    folder: Path
    settings: dict[str, Any]
    about: dict[str, Any]
    probabilities_from: str | None = None
    count: int = 0
    results: dict[int, Result] = field(default_factory=dict)
    rubrics: list[tuple[int, str]] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path, header: dict[str, Any] | None = None, known: Outlines | None = None) -> Evaluation:
        """Runs that are read with the same `known` share the outlines of their items, which saves memory."""
        if not (header := header or saved_header(folder)):
            raise RubricRMError(
                f"{folder} is not an evaluation: it has no {EVALUATIONS.header}. Give the --out of rubric-rm eval."
            )
        with damaged(folder / EVALUATIONS.header, _RESTORE):
            run, judgments = cls(folder, header["settings"], header["about"]), Judgments(folder, header)
            votes, *_ = itemgetter("votes", "benchmark", "mode", "split", "both_orders", "format")(run.settings)
            itemgetter("data", "judge", "rows", "items", "notes")(run.about)
        run.probabilities_from = "judge" if judgments.has_probability else "votes" if votes > 1 else None
        run.add(((item, judgments.of(index, item)) for index, item in enumerate(read_items(folder))), known)
        judgments.require_within(run.count)
        if not run.results:
            raise RubricRMError(f"{folder} has no finished item yet. Run its eval command again to resume it.")
        return run

    @property
    def benchmark(self) -> Benchmark:
        return get_benchmark(self.settings["benchmark"], self.settings["mode"])

    def add(self, judged: Iterable[tuple[Item, Sequence[CallRecord]]], known: Outlines | None = None) -> None:
        stride = self.about["items"] // _RUBRICS_KEPT + 1
        for index, (item, records) in enumerate(judged):
            self.count += 1
            orders = item.orders(self.settings["both_orders"])
            votes = {order: [record for record in records if record.shown == order] for order in orders}
            if not any(votes_to_ask(cast, order, self.settings["votes"]) for order, cast in votes.items()):
                self.results[index] = result = Result.of(item, votes, self.probabilities_from)
                result.item = result.item if known is None else known.setdefault(result.item, result.item)
                if index % stride == 0 and not item.rubric:
                    self.rubrics += [(index, record.rubric) for record in records if record.rubric]
        has_verdict = any(not call.failure for result in self.results.values() for call in result.calls)
        for result in self.results.values():
            result.pays_failures = has_verdict


def read_items(folder: Path, wanted: Callable[[int], bool] = lambda index: True) -> Iterator[Any]:
    """Each item, or None in the place of one that is not `wanted`."""
    if (path := folder / ITEMS_FILE).exists():
        with path.open("rb") as file:
            for index, line in enumerate(file):
                with damaged(path, _RESTORE):
                    item = Item.from_json(json.loads(line)) if wanted(index) else None
                yield item


class Judgments:
    """The stored judgments, in any order. The last line for a call counts, since a lost call is made again.

    Only their places are kept, with the `failures` that occur and whether any `has_probability`.
    """

    def __init__(self, folder: Path, header: dict[str, Any]) -> None:
        self._path, self._header = folder / JUDGMENTS_FILE, header
        self.failures, self.has_probability = set[str | None](), False
        places, start = array("q"), 0
        with self._path.open("rb") if self._path.exists() else io.BytesIO() as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") and not line.isspace():  # a crash may have cut the last line off
                    record = self._record(line, number)
                    self.failures.add(record.failure)
                    self.has_probability |= record.probability is not None
                    places.extend((record.item, number, start))
                start += len(line)
        table = np.reshape(places, (-1, 3))
        self._items, self._numbers, self._starts = table[table[:, 0].argsort(kind="stable")].T.copy()

    def of(self, index: int, item: Item) -> list[CallRecord]:
        records, settings = {}, self._header["settings"]
        orders, places = item.orders(settings["both_orders"]), range(*self._items.searchsorted((index, index + 1)))
        with self._path.open("rb") if places else io.BytesIO() as file:
            for place in places:
                file.seek(self._starts[place])
                record = self._record(file.readline(), self._numbers[place])
                if record.shown not in orders or record.vote >= settings["votes"]:
                    self._refuse(self._numbers[place])
                records[orders.index(record.shown), record.vote] = record
        return [records[call] for call in sorted(records)]

    def require_within(self, count: int) -> None:
        for number in self._numbers[self._items >= count]:
            self._refuse(number)

    def _record(self, line: bytes, number: int) -> CallRecord:
        with self._reading(number):
            record = _RECORD.validate_python(json.loads(line))
            if len(record.shown) > 1 and record.outcome not in (*record.shown, TIE, None):
                raise ValueError("its outcome is not a response that was shown")
        if not 0 <= (record.probability or 0) <= 1:  # version 2 could store NaN
            record = replace(record, probability=None)
        # Version 1 stored a server's empty reply as the model's answer.
        if record.failure == "unparsable" and is_blank(record.text) and " at http" in self._header["about"]["judge"]:
            return replace(record, failure="unreachable", flaw=None, detail="an empty reply")
        return record

    def _refuse(self, number: int) -> None:
        with self._reading(number):
            raise ValueError(f"it names no item of {ITEMS_FILE}")

    def _reading(self, number: int) -> Any:
        return damaged(f"{self._path}, line {number},", "Delete that line, and run the eval command again.")


@contextmanager
def writing_judgments(run: Run, items: Iterable[Item]) -> Iterator[Callable[[dict[str, Any]], object]]:
    """Write the items, and yield the function that adds a judgment.

    An earlier result stays until the new one is whole. Otherwise each is written at once, so that a run which has
    stopped can be scored as far as it got.
    """
    is_aside = run.is_dry or bool(run.saved and run.saved.get("finished"))
    if not is_aside:
        (run.folder / JUDGMENTS_FILE).unlink(missing_ok=True)
    with run.writing(_STAGED[ITEMS_FILE] if is_aside else ITEMS_FILE) as write:
        for item in items:
            write(item.to_json())
    if is_aside:
        with run.writing(_STAGED[JUDGMENTS_FILE]) as write:
            yield write
        _move_in(run.folder)
    else:
        with (run.folder / JUDGMENTS_FILE).open("w", encoding="ascii", buffering=1) as file:
            yield lambda row: file.write(json.dumps(row) + "\n")
