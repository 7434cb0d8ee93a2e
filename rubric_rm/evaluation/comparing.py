"""The paired differences between evaluations, or between folders of grades."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from rubric_rm.analysis.estimates import Estimate, Interval, mean, text_key
from rubric_rm.analysis.findings import Finding
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged, read_json
from rubric_rm.core.options import OptionsOf, PathLike
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.evaluation.evaluating import RUBRIC_MODES, evaluate, resolve
from rubric_rm.evaluation.folder import EVALUATIONS, SUMMARY_FILE, Evaluation, Outlines, read_items
from rubric_rm.evaluation.standings import MARKDOWN_FILE, PAGE_FILE, Standings, by_judge
from rubric_rm.evaluation.summary import answered, extremes, summarise
from rubric_rm.judging.judge import Judge, PairJudge
from rubric_rm.store import CallEstimate, CallLimitError
from rubric_rm.store.results import JobResult

_Options = Annotated[Any, OptionsOf(evaluate)]
_MOST_NAMED, _MOSTLY_SHARED = 3, 0.9
_SAME_SAMPLE = "Evaluate all judges on the same data, without --limit, or into new folders with one --limit and --seed."
_GRADES_HEADER, _GRADES_VERSION = "grading.json", 1
_FROM_SUMMARY = "judge format score interval sections longer_answer_baseline bias ties failures findings items bounds"
_FROM_DIFFERENCE = {
    "difference": "difference",
    "difference_interval": "interval",
    "difference_bounds": "bounds",
    "significant": "significant",
}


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


def compare_rubric_modes(
    data: PathLike, judge: PairJudge, out: PathLike, *, progress: Progress = no_progress, **options: _Options
) -> Standings | CallEstimate:
    """Evaluate `judge` with no rubric, its own and the given one, each in a folder of `out`, and compare the three.

    `options` are those of `evaluate`.
    """
    # The given rubrics go first, so that what is wrong with them is found before any call.
    runs = {mode: {"data": data, "rubric_mode": mode, "rubric": None} for mode in reversed(RUBRIC_MODES)}
    runs["given"]["rubric"] = options.get("rubric")
    return _evaluate_each(runs, RUBRIC_MODES, judge, out, options | {"progress": progress})


def evaluate_many(
    data: Sequence[PathLike], judge: PairJudge, out: PathLike, *, progress: Progress = no_progress, **options: _Options
) -> Standings | CallEstimate:
    """Evaluate `judge` on each of several benchmarks or files, in a folder of `out` that is named after it.

    `options` are those of `evaluate`. `compare_many` takes `out` as it is.
    """
    names = [_part_name(*resolve(os.fspath(each), None)) for each in data]
    if len(set(names)) < len(names) or not all(names):
        raise RubricRMError(f"The data have no distinct names ({', '.join(names)}). Evaluate each into its own --out.")
    runs = {name: {"data": each} for name, each in zip(names, data, strict=True)}
    return _evaluate_each(runs, names, judge, out, options | {"progress": progress})


def _part_name(data: str, benchmark: str | None) -> str:
    return benchmark or Path(data).name.partition(".")[0]


def _evaluate_each(
    runs: dict[str, dict[str, Any]], order: Sequence[str], judge: PairJudge, out: PathLike, options: dict[str, Any]
) -> Standings | CallEstimate:
    folder, usage, notes = Path(out).expanduser(), Counter[str](), list[str]()
    others = (path for path in folder.glob("[!.]*") if path.name not in (*runs, PAGE_FILE, MARKDOWN_FILE))
    if folder.is_file() or not all((path / EVALUATIONS.header).is_file() for path in others):
        raise RubricRMError(f"{folder} holds other files. Choose an empty or new folder for --out.")
    with Judge.opened(judge) as opened:

        def run(name: str, **changes: Any) -> Any:
            return evaluate(judge=opened, out=folder / name, **options | runs[name] | changes)

        # What is wrong with the last run's data or flags is found before the first is paid for.
        plans = {name: run(name, dry_run=True) for name in runs}
        if options.get("dry_run"):
            counts = ("calls", "prompt_tokens", "reused", "rows")
            totals = {count: sum(getattr(plan, count) for plan in plans.values()) for count in counts}
            return CallEstimate(notes=list(dict.fromkeys(n for plan in plans.values() for n in plan.notes)), **totals)
        most = options.get("max_calls")
        left = most or 0
        stop = f"Stopped at --max-calls {most}. The replies are saved: run the same command to go on."
        for name, plan in plans.items():
            if most and left < 1 and plan.calls:
                raise CallLimitError(stop, dict(usage))
            try:
                done = run(name, max_calls=most and max(left, 1))
            except CallLimitError as error:
                usage.update(error.usage)
                raise CallLimitError(stop, dict(usage)) from None
            usage.update(done.usage)
            notes += done.notes
            # Calls that are lost in every run must not keep the later benchmarks from ever starting.
            left -= max(done.usage["calls"] - done.failures.get("unreachable", 0), 0)
    standings = compare([folder / name for name in order], are_parts=True)[0]
    standings = replace(standings, notes=list(dict.fromkeys(notes + standings.notes)), usage=dict(usage))
    standings.write(folder)
    return standings


class _Table(NamedTuple):
    """Runs on the same items. `difference` takes the places of two of the `rows`."""

    title: str
    rows: list[dict[str, Any]]
    notes: list[str]
    findings: list[Finding]
    difference: Callable[[int, int], Difference]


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
    if any((folder / _GRADES_HEADER).is_file() for folder in folders):
        tables = [_grades(folders, names)]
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
                f"and they have no item in common. {_SAME_SAMPLE}"
            )
        tables = [_evaluations(group, names, title) for group, title in zip(groups, titles, strict=True)]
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


def _by_content(run: Evaluation) -> dict[Hashable, int]:
    """Each result's place, by its item's content. Items that are equal are told apart by their order."""
    places: dict[Hashable, int] = {}
    repeats: Counter[int] = Counter()
    for index, result in run.results.items():
        if (key := result.item.key) in places:
            repeats[key] += 1
        places[(key, repeats[key]) if key in repeats else key] = index
    return places


def _evaluations(runs: list[Evaluation], names: dict[Path, str], title: str) -> _Table:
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
                "settings": run.settings | {"part": _part_name(run.about["data"], run.settings["benchmark"])},
            }
        )
        if run.count > count:
            notes.append(f"{name} has {run.count:,} items, of which the {count:,} that all finished are compared.")
        if lost := summary.failures.get("unreachable"):
            notes.append(f"{name} has {lost:,} calls that never reached the judge. Resume it first.")
    items = [result.item for result in runs[0].results.values()]
    if shortfall := benchmark.shortfall(items, runs[0].settings["split"]):
        notes.append(f"Partial: {shortfall}. The scores are not comparable with published ones.")
    if len({tuple(result.item.showings for result in run.results.values()) for run in runs}) > 1:
        notes.append("The runs showed the responses differently, which adds noise. Use the same --seed and --mode.")
    return _Table(title, rows, notes, findings, lambda before, after: _evaluation_difference(runs[before], runs[after]))


def _other_samples(shared: int, fewest: int) -> list[Finding]:
    if shared >= _MOSTLY_SHARED * fewest:
        return []
    evidence = (
        f"The runs are on different samples: they share {shared:,} items, where the smallest has {fewest:,}. These "
        "scores are on the shared ones alone, and are not the runs' own."
    )
    return [Finding("other_samples", "warning", evidence, _SAME_SAMPLE)]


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


def _grades(folders: Sequence[Path], names: dict[Path, str]) -> _Table:
    """Responses are matched by their prompt and their criteria, in order, so two policies' answers can be compared."""
    if strays := [folder for folder in folders if not (folder / "grades.jsonl").is_file()]:
        raise RubricRMError(f"{strays[0]} holds no finished grades. Compare evaluations, or grades, but not both.")
    remedy = "Run its grade command again."
    headers = [read_json(folder / _GRADES_HEADER, _GRADES_VERSION, remedy) for folder in folders]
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

    return _Table("Grades", rows, notes, _other_samples(len(shared), min(map(len, runs))), difference)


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
    more = f"; and so are {len(close) - _MOST_NAMED} more" * (len(close) > _MOST_NAMED)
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
