"""Any folders of results to standings: which belong in one table, and what differs by more than noise."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rubric_rm.analysis.findings import Finding
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import PathLike
from rubric_rm.evaluation.differences import (
    GRADES_HEADER,
    SAME_SAMPLE,
    Difference,
    evaluations_table,
    grades_table,
)
from rubric_rm.evaluation.folder import EVALUATIONS, Evaluation, Outlines
from rubric_rm.evaluation.standings import Standings, by_judge

_MOST_NAMED = 3
_FROM_DIFFERENCE = {
    "difference": "difference",
    "difference_interval": "interval",
    "difference_bounds": "bounds",
    "significant": "significant",
}


def compare_runs(before: PathLike, after: PathLike) -> Difference:
    """Compare two folders written by `evaluate`, or two written by `grade`. Items are matched by their content."""
    standings, difference = compare([before, after], one_benchmark=True)
    if difference is None:
        raise RubricRMError(f"{before} and {after} hold {len(standings.runs)} evaluations. Use compare_many.")
    return replace(difference, findings=standings.findings, notes=standings.notes)


def compare_many(runs: Sequence[PathLike], out: PathLike | None = None) -> Standings:
    """One table of two or more folders. `out` is a .html or .md file, or a folder for both.

    Evaluations on several benchmarks, or with several seeds, also give a table of judges against benchmarks.
    """
    standings = compare(runs)[0]
    if out is not None:
        standings.write(Path(out).expanduser())
    return standings


def compare(
    runs: Sequence[PathLike], *, one_benchmark: bool = False, are_parts: bool = False
) -> tuple[Standings, Difference | None]:
    """The standings, and the difference if these are two runs on one benchmark."""
    given = [] if isinstance(runs, str) else [Path(run).expanduser() for run in runs]
    parts = [sorted(path.parent for path in folder.glob(f"*/{EVALUATIONS.header}")) for folder in given]
    folders = [path for folder, inside in zip(given, parts, strict=True) for path in inside or [folder]]
    if len(folders) < (1 if are_parts else 2):
        raise RubricRMError("There is nothing to compare. Give the --out of two or more evaluations.")
    names = dict(zip(folders, _short_names(folders), strict=True))
    if any((folder / GRADES_HEADER).is_file() for folder in folders):
        tables = [grades_table(folders, names)]
    else:
        siblings = set(folders) if are_parts else {path for inside in parts for path in inside}
        groups = _by_benchmark(folders, siblings)
        titles = _titles([group[0] for group in groups])
        is_unrelated = not siblings and all(len(group) == 1 and not group[0].settings["benchmark"] for group in groups)
        if len(groups) > 1 and (one_benchmark or is_unrelated or len(set(titles)) < len(titles)):
            repeated = [group for group, title in zip(groups, titles, strict=True) if titles.count(title) > 1]
            (first, *_), (other, *_), *_ = repeated or groups
            raise RubricRMError(
                f"{first.folder} is scored as {first.benchmark.title} and {other.folder} as {other.benchmark.title}, "
                f"and they have no item in common. {SAME_SAMPLE}"
            )
        tables = [evaluations_table(group, names, title) for group, title in zip(groups, titles, strict=True)]
    findings, changes = [finding for table in tables for finding in table.findings], list[Difference]()
    for table in tables:
        found = {(0, later): table.difference(0, later) for later in range(1, len(table.rows))}
        changes += found.values()
        best, *second = sorted(sorted(range(len(table.rows)), key=lambda n: -(table.rows[n]["score"] or 0))[:2])
        if best:
            found[best, second[0]] = table.difference(best, second[0])
        for later, row in enumerate(table.rows):
            change = found.get((0, later))
            row |= {key: change and getattr(change, name) for key, name in _FROM_DIFFERENCE.items()}
            row["benchmark"] = table.title
        named = [(table.rows[a]["name"], table.rows[b]["name"], change) for (a, b), change in found.items()]
        findings += _within_noise([each for each in named if each[2].interval and not each[2].significant])
    rows = [row for table in tables for row in table.rows]
    standings = Standings(
        title=", ".join(table.title for table in tables),
        items=sum(table.rows[0]["items"] for table in tables),
        runs=rows,
        findings=[*findings, *_faults(rows)],
        notes=[note for table in tables for note in table.notes],
        judges=by_judge(rows),
        changes=changes,
    )
    return standings, changes[0] if len(rows) == 2 and changes else None


def _by_benchmark(folders: Sequence[Path], siblings: set[Path]) -> list[list[Evaluation]]:
    """A run joins the group of its benchmark whose items are most like its own, if any has an item in common.

    `siblings` lie in the folder of one command. One judge's runs on different files there stay apart, even if the files
    share rows.
    """

    def is_apart(one: Evaluation, other: Evaluation) -> bool:
        is_beside = one.folder in siblings and one.folder.parent == other.folder.parent
        is_one_judge = one.settings.get("judge") == other.settings.get("judge")
        is_other_file = Path(one.about["data"]).name != Path(other.about["data"]).name
        return one.benchmark.name != other.benchmark.name or (is_beside and is_one_judge and is_other_file)

    groups: list[tuple[list[Evaluation], set[int]]] = []
    known: Outlines = {}
    for run in (Evaluation.read(folder, known=known) for folder in folders):
        keys = {result.item.key for result in run.results.values()}
        fits = [each for each in groups if keys & each[1] and not any(is_apart(run, other) for other in each[0])]
        if fits:
            group, shared = max(fits, key=lambda each: len(keys & each[1]) / len(keys | each[1]))
            group.append(run)
            shared &= keys
        else:
            groups.append(([run], keys))
    return [group for group, _ in groups]


def _titles(firsts: Sequence[Evaluation]) -> list[str]:
    """A name for each group, by its first run. Where two would be the same, the data and the split are added."""
    plain = [
        run.benchmark.title if len(firsts) == 1 or run.settings["benchmark"] else Path(run.about["data"]).name
        for run in firsts
    ]
    files = _short_names([Path(run.about["data"]) for run in firsts])
    places = (", ".join(filter(None, (file, run.settings["split"]))) for file, run in zip(files, firsts, strict=True))
    return [f"{name} ({place})" if plain.count(name) > 1 else name for name, place in zip(plain, places, strict=True)]


def _short_names(folders: Sequence[Path]) -> list[str]:
    """As many of their paths' last parts as tell the folders apart."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (resolving would rename a link)
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]


def _within_noise(close: Sequence[tuple[str, str, Any]]) -> list[Finding]:
    if not close:
        return []
    gaps = "; ".join(
        f"{new} scores {change.after:.1f} and {old} {change.before:.1f} (95% interval {change.interval[0]:+.1f} to "
        f"{change.interval[1]:+.1f})"
        for old, new, change in close[:_MOST_NAMED]
    )
    more = f"; likewise for {len(close) - _MOST_NAMED} more" * (len(close) > _MOST_NAMED)
    evidence = f"The difference is within the noise, on {close[0][2].items:,} items: {gaps}{more}."
    remedy = "Do not rank them by it, or use more prompts: four times as many halve the interval."
    return [Finding("within_noise", "note", evidence, remedy)]


def _faults(rows: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    """Each kind of finding once, with the evidence of the first run that has it."""
    faults: dict[str, list[tuple[str, Finding]]] = defaultdict(list)
    for row in rows:
        for finding in row["findings"]:
            faults[finding.code].append((row["name"], finding))
    for (name, finding), *others in faults.values():
        also = f" Also seen in {', '.join(name for name, _ in others)}." * bool(others)
        yield Finding(finding.code, finding.severity, f"{name}: {finding.evidence}", finding.remedy + also)
