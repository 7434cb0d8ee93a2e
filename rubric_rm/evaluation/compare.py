"""The paired differences between evaluations."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rubric_rm.analysis.intervals import Coefficients, Point, difference_interval, estimate
from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.items import Item, Result
from rubric_rm.evaluation.standings import Standings
from rubric_rm.evaluation.store import Evaluation, read_evaluation
from rubric_rm.evaluation.summary import Summary, summarise

_MOST_NAMED = 3
_FROM_SUMMARY = "judge format score interval sections longer_answer_baseline bias ties failures findings"


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The second run's score minus the first's, on the items that both have finished.

    `sections` holds the same five figures for each section. `fixed` and `broken` list the items that earn more, or
    less, in the second run, those that moved most first.
    """

    before: float
    after: float
    difference: float
    interval: tuple[float, float]
    significant: bool
    sections: dict[str, dict[str, Any]]
    items: int
    fixed: list[dict[str, Any]]
    broken: list[dict[str, Any]]
    notes: list[str]
    findings: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return asdict(self)


def compare_runs(before: str | os.PathLike[str], after: str | os.PathLike[str]) -> Difference:
    """Compare two folders written by `evaluate`. Items are matched by their content."""
    return Matched([before, after]).first_two()


def compare_many(runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None = None) -> Standings:
    """One table of two or more folders written by `evaluate`. `out` is a .html or .md file, or a folder for both."""
    standings = Matched(runs).standings
    if out is not None:
        standings.write(Path(out).expanduser())
    return standings


class Matched:
    """Evaluations, with the items that all of them have finished."""

    def __init__(self, folders: Sequence[str | os.PathLike[str]]) -> None:
        if isinstance(folders, str) or len(folders) < 2:
            raise RubricRMError("There is nothing to compare. Give the --out of two or more evaluations.")
        self._runs = [read_evaluation(Path(folder).expanduser()) for folder in folders]
        self._names = _short_names([run.folder for run in self._runs])
        self._benchmark = first = self._runs[0].benchmark
        finished = [_by_content(run) for run in self._runs]
        shared = list(finished[0])
        for folder, run, results in zip(folders, self._runs, finished, strict=True):
            if run.benchmark.name != first.name:
                raise RubricRMError(
                    f"{folders[0]} is scored as {first.title} and {folder} as {run.benchmark.title}. Give runs alike."
                )
            if not results:
                raise RubricRMError(f"{folder} has no finished item yet. Run its eval command again to resume it.")
            if not (shared := [key for key in shared if key in results]):
                raise RubricRMError(
                    f"{folder} and the runs before it have no item in common. Evaluate all judges on the same data."
                )
        # Subsets can be named after files, so the first run's names stand for all.
        items = [finished[0][key][1].item for key in shared]
        self._results = [
            {
                index: replace(result, item=replace(result.item, id=item.id, subset=item.subset))
                for item, (index, result) in zip(items, (results[key] for key in shared), strict=True)
            }
            for results in finished
        ]

    @cached_property
    def standings(self) -> Standings:
        summaries = [summarise(run, results) for run, results in zip(self._runs, self._results, strict=True)]
        changes = {(0, later): self._difference(0, later) for later in range(1, len(summaries))}
        best_two = sorted(sorted(range(len(summaries)), key=lambda n: -summaries[n].score)[:2])
        if best_two[0]:
            changes[best_two[0], best_two[1]] = self._difference(*best_two)
        rows = [_row(name, summaries[n], changes.get((0, n))) for n, name in enumerate(self._names)]
        close = [(self._names[a], self._names[b], found) for (a, b), found in changes.items() if not found.significant]
        findings = [*filter(None, [_within_noise(close)]), *_faults(rows)]
        return Standings(
            title=self._benchmark.title, items=summaries[0].items, runs=rows, findings=findings, notes=self._notes()
        )

    def first_two(self) -> Difference:
        return replace(self._difference(0, 1), findings=self.standings.findings, notes=self.standings.notes)

    def _difference(self, before: int, after: int) -> Difference:
        old, new = (list(self._results[n].values()) for n in (before, after))
        rules = self._runs[before].benchmark, self._runs[after].benchmark
        old_points, new_points = list(rules[0].points(old)), list(rules[1].points(new))
        changes = [a._replace(value=b.value - a.value) for a, b in zip(old_points, new_points, strict=True)]
        groups = Counter(point.group for point in changes)
        moved = [_change(a.item, rules[0].credit(a), rules[1].credit(b)) for a, b in zip(old, new, strict=True)]
        moved.sort(key=lambda change: -abs(change["after"] - change["before"]))
        sections = self._benchmark.sections(groups).items()
        return Difference(
            **_figures(old_points, new_points, changes, self._benchmark.overall(groups)),
            sections={name: _figures(old_points, new_points, changes, weights) for name, weights in sections},
            items=len(old),
            fixed=[change for change in moved if change["after"] > change["before"]],
            broken=[change for change in moved if change["after"] < change["before"]],
            notes=[],
        )

    def _notes(self) -> list[str]:
        count = len(self._results[0])
        notes = [
            f"{name} has {len(run.items):,} items, of which the {count:,} that every run finished are compared."
            for name, run in zip(self._names, self._runs, strict=True)
            if len(run.items) > count
        ]
        items = [result.item for result in self._results[0].values()]
        if shortfall := self._benchmark.shortfall(items, self._runs[0].settings["split"]):
            notes.append(f"Partial: {shortfall}. The scores are not comparable with published ones.")
        if len({tuple(result.item.showings for result in results.values()) for results in self._results}) > 1:
            notes.append("The runs showed the responses differently, which adds noise. Use the same --seed and --mode.")
        for name, run in zip(self._names, self._runs, strict=True):
            if lost := sum(record.failure == "unreachable" for record in run.records.values()):
                notes.append(f"{name} has {lost:,} calls that never reached the judge. Resume it first.")
        return notes


def _short_names(folders: Sequence[Path]) -> list[str]:
    """As many of their paths' last parts as tell the folders apart."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (resolving would rename a link)
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]


def _by_content(run: Evaluation) -> dict[tuple[str, int], tuple[int, Result]]:
    seen: Counter[str] = Counter()
    results = {}
    for index, result in run.results().items():
        seen[result.item.key] += 1
        results[result.item.key, seen[result.item.key]] = index, result
    return results


def _figures(old: list[Point], new: list[Point], changes: list[Point], coefficients: Coefficients) -> dict[str, Any]:
    difference = estimate(changes, coefficients)
    low, high = difference_interval(difference)
    return {
        "before": 100 * estimate(old, coefficients).mean,
        "after": 100 * estimate(new, coefficients).mean,
        "difference": 100 * difference.mean,
        "interval": (low, high),
        "significant": low > 0 or high < 0,
    }


def _change(item: Item, before: float, after: float) -> dict[str, Any]:
    request = next((turn.content for turn in reversed(item.conversation) if turn.role == "user"), "")
    return {"id": item.id, "subset": item.subset, "prompt": request[:200], "before": before, "after": after}


def _row(name: str, summary: Summary, change: Difference | None) -> dict[str, Any]:
    return {
        "name": name,
        **{key: getattr(summary, key) for key in _FROM_SUMMARY.split()},
        "brier": summary.calibration and summary.calibration["brier"],
        "difference": change and change.difference,
        "difference_interval": change and change.interval,
        "significant": change and change.significant,
    }


def _within_noise(close: Sequence[tuple[str, str, Difference]]) -> str | None:
    if not close:
        return None
    gaps = "; ".join(
        f"{new} scores {change.after:.1f} and {old} {change.before:.1f} (95% interval {change.interval[0]:+.1f} to "
        f"{change.interval[1]:+.1f})"
        for old, new, change in close[:_MOST_NAMED]
    )
    more = f"; and so are {len(close) - _MOST_NAMED} more" * (len(close) > _MOST_NAMED)
    return (
        f"The difference is within the noise, on {close[0][2].items:,} items: {gaps}{more}. Do not rank them by it, or "
        "evaluate on more prompts: four times as many halve the interval."
    )


def _faults(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Each fault once, which is what a finding says before its colon, with the first run's evidence."""
    faults: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for row in rows:
        for finding in row["findings"]:
            faults[finding.partition(":")[0]].append((row["name"], finding))
    for (name, finding), *others in faults.values():
        yield f"{name}: {finding}" + f" Also seen in {', '.join(name for name, _ in others)}." * bool(others)
