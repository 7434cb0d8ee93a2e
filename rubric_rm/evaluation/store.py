"""An evaluation's folder: its settings, its items, and each judgment as it arrives."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from rubric_rm.clients.served import Seen, ServedModel, merge_seen
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import is_unused, replacing, write_json
from rubric_rm.core.marks import is_blank
from rubric_rm.core.pair import Message
from rubric_rm.evaluation.benchmarks import get_benchmark
from rubric_rm.evaluation.benchmarks.base import Benchmark
from rubric_rm.evaluation.items import TIE, CallRecord, Item, Result, Showing, count_votes
from rubric_rm.judging.schedules import rounds_needed

VERSION = 2
RUN_FILE, ITEMS_FILE, JUDGMENTS_FILE = "evaluation.json", "items.jsonl", "judgments.jsonl"
SUMMARY_FILE, REPORT_FILE = "summary.json", "report.html"
Call = tuple[int, Showing, int]

_KINDS: dict[str, Any] = {
    **dict.fromkeys(("outcome", "probability"), int | float | None),
    **dict.fromkeys(("failure", "flaw"), str | None),
    **dict.fromkeys(("detail", "rubric", "reasoning", "text"), str),
    **dict.fromkeys(("item", "prompt_tokens", "completion_tokens"), int),
}


@dataclass
class Evaluation:
    """`settings` decide the judgments and must match to resume. `about` only describes the run."""

    folder: Path
    settings: dict[str, Any]
    about: dict[str, Any]
    items: list[Item]
    records: dict[Call, CallRecord] = field(default_factory=dict)
    served: Seen = field(default_factory=dict)

    @property
    def benchmark(self) -> Benchmark:
        return get_benchmark(self.settings["benchmark"], self.settings["mode"])

    def showings(self, item: Item) -> tuple[Showing, ...]:
        """The item's own showings, which the score uses, then their mirrors if the run asked for both orders."""
        if not self.settings["both_orders"]:
            return item.showings
        return tuple(dict.fromkeys((*item.showings, *(shown[::-1] for shown in item.showings if len(shown) == 2))))

    def calls(self) -> Iterator[Call]:
        """Every call that the run may make."""
        for index, item in enumerate(self.items):
            for shown in self.showings(item):
                for vote in range(self.settings["votes"]):
                    yield index, shown, vote

    def votes(self, index: int, shown: Showing) -> list[CallRecord]:
        found = (self.records.get((index, shown, vote)) for vote in range(self.settings["votes"]))
        return [record for record in found if record]

    def votes_to_ask(self, index: int, shown: Showing, all_votes: bool = False) -> list[int]:
        """The fewest further votes that could settle a showing: none, once the rest cannot change a pair's winner."""
        missing = [vote for vote in range(self.settings["votes"]) if (index, shown, vote) not in self.records]
        if not missing or all_votes or len(shown) != 2 or self.settings["votes"] == 1:
            return missing
        return missing[: rounds_needed([[record.plain_vote for record in self.votes(index, shown)]], len(missing))]

    def results(self) -> dict[int, Result]:
        """Each item whose judgments are all in, by its index."""
        results, has_verdict = {}, self.has_verdict
        for index, item in enumerate(self.items):
            showings = self.showings(item)
            if not any(self.votes_to_ask(index, shown) for shown in showings):
                outcomes = {s: count_votes(s, [record.outcome for record in self.votes(index, s)]) for s in showings}
                results[index] = Result(item, outcomes, has_verdict)
        return results

    @property
    def has_verdict(self) -> bool:
        return any(not record.failure for record in self.records.values())

    @property
    def has_probabilities(self) -> bool:
        return any(record.probability is not None for record in self.records.values())

    def note_servers(self, servers: Sequence[ServedModel]) -> None:
        """Keep what the judge's servers have said of their model. Raises if another model made the saved judgments."""
        has_changed = merge_seen(self.served, servers, self.folder, "choose another --out")
        self.note([note for server in servers for note in server.notes])
        if has_changed:
            self.write_header()

    def note(self, notes: Sequence[str]) -> None:
        if new := [note for note in notes if note not in self.about["notes"]]:
            self.about["notes"] = [*self.about["notes"], *new]
            self.write_header()

    def write_header(self) -> None:
        served = {"served": self.served} if self.served else {}
        write_json(
            self.folder / RUN_FILE, {"version": VERSION, "settings": self.settings, "about": self.about} | served
        )

    @contextmanager
    def saving(self) -> Iterator[Callable[[CallRecord], None]]:
        """Yield the function that saves a record. Once it returns, killing this process does not lose the record."""
        with (self.folder / JUDGMENTS_FILE).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))  # a line cut off by a crash

            def save(record: CallRecord) -> None:
                file.write(json.dumps(vars(record)).encode() + b"\n")
                file.flush()
                self.records[record.call] = record

            yield save
            os.fsync(file.fileno())


def start_or_resume(run: Evaluation) -> Evaluation:
    """Write `run` to its folder, or take up the judgments of the same run where it stopped."""
    folder = run.folder
    if (folder / RUN_FILE).exists():
        header = _read_header(folder)
        saved = header["settings"]
        changed = [name for name, value in run.settings.items() if saved.get(name) != value]
        # A run that was stopped because nothing parsed is here for its --format to be corrected.
        if _holds_work(folder, unparsable=not changed or (folder / SUMMARY_FILE).exists()):
            if changed:
                changes = "; ".join(f"{name} was {saved.get(name)!r} and is {run.settings[name]!r}" for name in changed)
                raise RubricRMError(
                    f"{folder} holds an evaluation with other settings: {changes}. Use the same settings to resume it, "
                    "or choose another --out."
                )
            # The settings cover all that the judge saw. A row's id or subset may have been corrected since.
            before = _read_items(folder)
            with _reading(folder / ITEMS_FILE, "Restore it, or evaluate into another --out."):
                both = zip(before, run.items, strict=True)
                run.items = [replace(old, id=new.id, subset=new.subset) for old, new in both]
            if run.items != before:
                _write_items(run)
            run.served = header["served"]
            run.about["notes"] = list(dict.fromkeys([*run.about["notes"], *header["about"]["notes"]]))
            run.records = _read_records(run)
            return run
    elif not is_unused(folder):
        raise RubricRMError(f"{folder} holds other files. Choose an empty or new folder for --out.")
    # The header comes first and marks the folder as ours. Until the judge has answered, all is written anew.
    (folder / JUDGMENTS_FILE).unlink(missing_ok=True)
    run.write_header()
    _write_items(run)
    return run


def _write_items(run: Evaluation) -> None:
    with replacing(run.folder / ITEMS_FILE) as partial, partial.open("w", encoding="utf-8") as file:
        for item in run.items:
            file.write(json.dumps({entry.name: getattr(item, entry.name) for entry in fields(item)}) + "\n")


def saved_settings(folder: Path) -> dict[str, Any] | None:
    """The settings of the run that `folder` holds, if it holds any work."""
    return _read_header(folder)["settings"] if (folder / RUN_FILE).exists() and _holds_work(folder) else None


def is_first_release(settings: Mapping[str, Any] | None) -> bool:
    """Whether a run was begun before probabilities were asked for, and rubrics were shown in every format."""
    return settings is not None and settings.get("probabilities") is None


def read_evaluation(folder: Path) -> Evaluation:
    header = _read_header(folder)
    run = Evaluation(folder, header["settings"], header["about"], _read_items(folder), served=header["served"])
    run.records = _read_records(run)
    return run


def _holds_work(folder: Path, *, unparsable: bool = True) -> bool:
    """Whether any call reached the judge. If none did, the user is probably here to correct --judge."""
    if not (path := folder / JUDGMENTS_FILE).exists():
        return False
    worthless = re.compile(rb'"failure": "unreachable"' if unparsable else rb'"failure": "un(?:reachable|parsable)"')
    with path.open("rb") as file:
        return not all(map(worthless.search, file))


def _read_header(folder: Path) -> dict[str, Any]:
    path = folder / RUN_FILE
    if not path.is_file():
        raise RubricRMError(f"{folder} is not an evaluation: it has no {RUN_FILE}. Give the --out of rubric-rm eval.")
    with _reading(path, "Restore it, or evaluate into another --out."):
        header: dict[str, Any] = json.loads(path.read_bytes())
        if header["version"] > VERSION:
            raise RubricRMError(f"{path} was written by a newer rubric-rm. Upgrade rubric-rm to read it.")
        for name in ("benchmark", "mode", "split", "votes", "both_orders", "format"):
            header["settings"][name]
        for name in ("judge", "data", "notes", "rows"):
            header["about"][name]
        header["served"] = {url: dict(seen) for url, seen in dict(header.get("served", {})).items()}
        return header


def _read_items(folder: Path) -> list[Item]:
    def turns(stored: list[list[str]]) -> tuple[Message, ...]:
        return tuple(Message(*turn) for turn in stored)

    path = folder / ITEMS_FILE
    with path.open("rb") as file, _reading(path, "Restore it, or evaluate into another --out."):
        return [
            Item(
                id=row["id"],
                subset=row["subset"],
                conversation=turns(row["conversation"]),
                responses=tuple(map(turns, row["responses"])),
                right=tuple(row["right"]),
                showings=tuple(map(tuple, row["showings"])),
                images=tuple(row.get("images", ())),
                rubric=row.get("rubric"),
                reference=row.get("reference"),
                rubric_saw_label=bool(row.get("rubric_saw_label")),
            )
            for row in map(json.loads, file)
        ]


def _read_records(run: Evaluation) -> dict[Call, CallRecord]:
    """The last record of each call, since an unreachable one is made again."""
    path, planned = run.folder / JUDGMENTS_FILE, set(run.calls())
    records: dict[Call, CallRecord] = {}
    if not path.exists():
        return records
    is_served = " at http" in run.about["judge"]
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or line.isspace():
                continue
            with _reading(f"{path}, line {number},", "Delete that line, and the run will make the call again."):
                row = json.loads(line)
                record = CallRecord(**row | {"shown": tuple(row["shown"])})
                if wrong := [name for name, kind in _KINDS.items() if not isinstance(getattr(record, name), kind)]:
                    raise ValueError(f"its {wrong[0]} has the wrong type")
                if record.call not in planned:
                    raise ValueError(f"it is about nothing in {ITEMS_FILE}")
                if len(record.shown) > 1 and record.outcome not in (*record.shown, TIE, None):
                    raise ValueError("its outcome is not a response that was shown")
                if not 0 <= (record.probability or 0) <= 1:
                    raise ValueError("its probability is not from 0 to 1")
                # Earlier releases stored a server's empty reply as the model's answer.
                if is_served and record.failure == "unparsable" and is_blank(record.text):
                    record = replace(record, failure="unreachable", flaw=None, detail="an empty reply")
                records[record.call] = record
    return records


@contextmanager
def _reading(place: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise RubricRMError(f"{place} is damaged ({error!r:.200}). {remedy}") from None
