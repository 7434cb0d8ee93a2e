"""The paired differences between evaluations, or between folders of grades."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm.analysis.estimates import Estimate, Interval, mean, text_key
from rubric_rm.analysis.findings import Finding
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged, read_json
from rubric_rm.evaluation.evaluating import part_name
from rubric_rm.evaluation.folder import SUMMARY_FILE, Evaluation, read_items
from rubric_rm.evaluation.summary import answered, extremes, summarise
from rubric_rm.store.results import JobResult

SAME_SAMPLE = "Evaluate all judges on the same data, without --limit, or into new folders with one --limit and --seed."
_MOSTLY_SHARED = 0.9
GRADES_HEADER, _GRADES_VERSION = "grading.json", 1
_FROM_SUMMARY = "judge format score interval sections longer_answer_baseline bias ties failures findings items bounds"


@dataclass(frozen=True, kw_only=True)
class Difference(JobResult):
    """The second run's score minus the first's, on the items that both have finished.

    `sections` holds the same figures for each section. `fixed` and `broken` list the items that earn more, or less, in
    the second run, those that moved most first. Where calls or grades were lost, `bounds` are the least and the most
    that the difference could be. If they exceed its margin, `difference` and `interval` are None.
    """

    before: float
    after: float
    difference: float | None
    interval: Interval | None
    significant: bool
    sections: dict[str, dict[str, Any]]
    items: int
    fixed: list[dict[str, Any]]
    broken: list[dict[str, Any]]
    notes: list[str]
    findings: list[Finding] = field(default_factory=list)
    bounds: Interval | None = None


class Table(NamedTuple):
    """Runs on the same items. `difference` takes the places of two of the `rows`."""

    title: str
    rows: list[dict[str, Any]]
    notes: list[str]
    findings: list[Finding]
    difference: Callable[[int, int], Difference]


def _other_samples(shared: int, fewest: int) -> list[Finding]:
    if shared >= _MOSTLY_SHARED * fewest:
        return []
    evidence = (
        f"The runs are on different samples: they share {shared:,} items, where the smallest has {fewest:,}. These "
        "scores are on the shared ones alone, and are not the runs' own."
    )
    return [Finding("other_samples", "warning", evidence, SAME_SAMPLE)]


def _figures(before: float, after: float, change: Estimate) -> dict[str, Any]:
    change = change.percent
    return {
        "before": 100 * before,
        "after": 100 * after,
        "difference": change.headline,
        "interval": change.headline_interval,
        "bounds": change.bounds,
        "significant": change.excludes_zero and not change.is_unsettled,
    }


def _moved(changes: list[dict[str, Any]]) -> dict[str, Any]:
    changes.sort(key=lambda change: -abs(change["after"] - change["before"]))
    fixed = [change for change in changes if change["after"] > change["before"]]
    return {"fixed": fixed, "broken": [change for change in changes if change["after"] < change["before"]]}


def _by_content(run: Evaluation) -> dict[Hashable, int]:
    """Each result's place, by its item's content. Items that are equal are told apart by their order."""
    places: dict[Hashable, int] = {}
    repeats: Counter[int] = Counter()
    for index, result in run.results.items():
        if (key := result.item.key) in places:
            repeats[key] += 1
        places[(key, repeats[key]) if key in repeats else key] = index
    return places


def evaluations_table(runs: list[Evaluation], names: dict[Path, str], title: str) -> Table:
    places = [_by_content(run) for run in runs]
    shared = [key for key in places[0] if all(key in others for others in places)]
    findings = _other_samples(len(shared), min(map(len, places)))
    for run, own in zip(runs, places, strict=True):
        run.results = {own[key]: run.results[own[key]] for key in shared}
        # Subsets can be named after files, so the first run's items stand for all.
        for result, first in zip(run.results.values(), runs[0].results.values(), strict=True):
            showings = result.item.showings
            result.item = first.item if showings == first.item.showings else first.item._replace(showings=showings)
    del places
    count, benchmark, rows, notes = len(shared), runs[0].benchmark, [], []
    for run in runs:
        summary, name = summarise(run), names[run.folder]
        rows.append(
            {
                "name": name,
                "folder": str(run.folder),
                **{key: getattr(summary, key) for key in _FROM_SUMMARY.split()},
                "brier": summary.calibration and summary.calibration["brier"],
                "tokens_per_item": sum(summary.tokens.values()) / count or None,
                "settings": run.settings | {"part": part_name(run.about["data"], run.settings["benchmark"])},
            }
        )
        if run.count > count:
            notes.append(f"{name} has {run.count:,} items, of which the {count:,} that all finished are compared.")
        if lost := summary.failures.get("unreachable"):
            notes.append(f"{name} has {lost:,} calls that never reached the judge. Resume it first.")
    items = [result.item for result in runs[0].results.values()]
    if shortfall := benchmark.shortfall(items, runs[0].settings["split"]):
        notes.append(f"Partial: {shortfall}. A partial score is not comparable with published ones.")
    if len({tuple(result.item.showings for result in run.results.values()) for run in runs}) > 1:
        notes.append("The runs showed the responses differently, which adds noise. Use the same --seed and --mode.")
    return Table(title, rows, notes, findings, lambda before, after: _evaluation_difference(runs[before], runs[after]))


def _evaluation_difference(before: Evaluation, after: Evaluation) -> Difference:
    kept, ends = answered(before, after), extremes(before, after)

    def figures(section: str | None) -> dict[str, Any]:
        old, new = kept if section in kept[0].sections else ends[::2]  # it was lost whole
        change = new.lead_over(old, section)
        if ends:
            old_low, old_high, new_low, new_high = (end.of(section).mean for end in ends)
            change = change._replace(bounds=(new_low - old_high, new_high - old_low))
        return _figures(old.of(section).mean, new.of(section).mean, change)

    moved, credits = {}, (before.benchmark.credit, after.benchmark.credit)
    for (index, one), other in zip(before.results.items(), after.results.values(), strict=True):
        if not (one.lost or other.lost) and credits[0](one) != credits[1](other):
            moved[index] = {"before": credits[0](one), "after": credits[1](other)}
    changes = []
    for index, item in enumerate(read_items(before.folder, moved.__contains__)):
        if item:
            request = next((turn.content for turn in reversed(item.conversation) if turn.role == "user"), "")
            changes.append({"id": item.id, "subset": item.subset, "prompt": request[:200], **moved[index]})
    sections = {name: figures(name) for name in (ends or kept)[0].sections}
    return Difference(**sections.pop(None), sections=sections, items=len(before.results), notes=[], **_moved(changes))


class _Grade(NamedTuple):
    id: str
    prompt: str
    score: float | None
    bounds: Interval


def grades_table(folders: Sequence[Path], names: dict[Path, str]) -> Table:
    """Responses are matched by their prompt and their criteria, in order, so two policies' answers can be compared."""
    if strays := [folder for folder in folders if not (folder / "grades.jsonl").is_file()]:
        raise RubricRMError(f"{strays[0]} holds no finished grades. Compare evaluations, or grades, but not both.")
    remedy = "Run its grade command again."
    headers = [read_json(folder / GRADES_HEADER, _GRADES_VERSION, remedy) for folder in folders]
    has_prompts = all("prompt_key" in next(_lines(folder)) for folder in folders)
    runs = [_read_grades(folder, has_prompts) for folder in folders]
    if not (shared := [key for key in runs[0] if all(key in run for run in runs)]):
        raise RubricRMError("The grades have no prompt with the same rubric in common. Grade answers to the same rows.")
    columns, rows, notes = [[run[key] for key in shared] for run in runs], [], []
    prompts = [grade.prompt for grade in columns[0]]
    for folder, run, grades in zip(folders, runs, columns, strict=True):
        failed = [grade.bounds for grade in grades if grade.score is None]
        if not (score := mean([grade.score for grade in grades], prompts, limits=failed)):
            raise RubricRMError(f"{folder} has no score for any of the shared responses. {remedy}")
        summary, score = read_json(folder / SUMMARY_FILE, _GRADES_VERSION, remedy), score.percent
        tokens = (summary["prompt_tokens"] + summary["completion_tokens"]) / summary["responses"]
        rows.append({"name": names[folder], "folder": str(folder), "judge": summary["judge"], "items": len(shared)})
        rows[-1] |= {"score": score.headline, "interval": score.headline_interval, "bounds": score.bounds}
        rows[-1] |= {"failures": {"failed": len(failed)}, "findings": [], "tokens_per_item": tokens or None}
        if len(run) > len(shared):
            notes.append(f"{names[folder]} has {len(run):,} responses, of which {len(shared):,} are compared.")
    if not has_prompts:
        notes.append("Some grades do not record their prompts, so rows are matched by id. Repeat their grade command.")
    if any(header["settings"] != headers[0]["settings"] for header in headers):
        notes.append("The folders were graded with different graders or settings, which is part of the difference.")
    if any((row["score"] or 0) < 0 for row in rows):
        notes.append("The scores are not clipped at 0 here, so that a change below 0 shows.")

    def difference(before: int, after: int) -> Difference:
        pairs = list(zip(columns[before], columns[after], strict=True))
        gaps = [None if a.score is None or b.score is None else b.score - a.score for a, b in pairs]
        failed = (pair for pair, gap in zip(pairs, gaps, strict=True) if gap is None)
        limits = [(b.bounds[0] - a.bounds[1], b.bounds[1] - a.bounds[0]) for a, b in failed]
        if not (change := mean(gaps, prompts, span=(-1, 1), limits=limits)):
            raise RubricRMError(f"No response has a score in both {folders[before]} and {folders[after]}. {remedy}")
        known = [(a.id, a.score, b.score) for a, b in pairs if a.score is not None and b.score is not None]
        start = sum(score for _, score, _ in known) / len(known)
        changes = [{"id": id, "subset": "", "prompt": "", "before": a, "after": b} for id, a, b in known if a != b]
        figures = _figures(start, start + change.mean, change) | _moved(changes)
        return Difference(**figures, sections={}, items=len(pairs), notes=[])

    return Table("Grades", rows, notes, _other_samples(len(shared), min(map(len, runs))), difference)


def _lines(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / "grades.jsonl").open("rb") as file, damaged(file.name, "Run its grade command again."):
        yield from map(json.loads, file)


def _read_grades(folder: Path, has_prompts: bool) -> dict[Hashable, _Grade]:
    """Grades that do not record their prompts are matched by id, less the file's name that begins a default one."""
    grades, seen = dict[Hashable, _Grade](), Counter[Hashable]()
    for line in _lines(folder):
        if line["bounds"]:
            prompt = line["prompt_key"] if has_prompts else str(line["id"]).rpartition(":")[2]
            seen[key := text_key(json.dumps([prompt, [each["criterion"] for each in line["criteria"]]]))] += 1
            grades[key, seen[key]] = _Grade(line["id"], prompt, line["score"], line["bounds"])
    return grades
