"""Any number of runs in one table, and judges against benchmarks in another."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from urllib.parse import quote

from rubric_rm.analysis.findings import Finding
from rubric_rm.analysis.pages import render
from rubric_rm.core.errors import RubricRMError, printable

PAGE_FILE, MARKDOWN_FILE = "comparison.html", "comparison.md"
_SIGNATURE = "<!-- rubric-rm compare -->"
_MOST_SECTIONS, _MOST_LINKS = 8, 100
_SEED = re.compile(r"[-_./]?(?<![a-z])seed[-_=]?\d+", re.IGNORECASE)
_SAME_JUDGE = ("judge", "temperature", "top_p", "max_new_tokens", "votes", "rubric")


@dataclass(frozen=True, kw_only=True)
class Standings:
    """Runs, each scored on the items that all runs on its `benchmark` have finished.

    Each of `runs` has its `name`, the main fields of its `Summary`, `brier` and `tokens_per_item`. Its paired
    `difference` from the first run has a 95% `difference_interval`, and is `significant` if that leaves out 0.

    With several benchmarks or seeds, `judges` has each judge's `name` and its `mean` over the benchmarks. Its `scores`
    give, for each benchmark, the `mean` and the standard deviation (`spread`) over its `runs`. Where the runs
    were just made, `usage` counts their `calls`, those `reused`, and their tokens.
    """

    title: str
    items: int
    runs: list[dict[str, Any]]
    findings: list[Finding]
    notes: list[str]
    judges: list[dict[str, Any]] = field(default_factory=list)
    changes: list[Any] = field(default_factory=list, repr=False)
    usage: dict[str, int] = field(default_factory=dict, repr=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr} | self.usage

    @property
    def caption(self) -> str:
        """What stands under the table."""
        first = "the first run" + " on each benchmark" * (len(self._benchmarks) > 1)
        seeds = any(score["runs"] > 1 for judge in self.judges for score in judge["scores"].values())
        caption = f"{self.title}, {self.items:,} items. Changes are from {first}, and paired. Intervals are 95%."
        return caption + " After ± is the standard deviation over seeds, and in brackets their number." * seeds

    def table(self) -> list[list[str]]:
        """The headings, and a row for each run. A column that no run has a figure for is left out."""
        rows = [list(_cells(run, len(self._benchmarks) == 1)) for run in self.runs]
        columns = [column for column in zip(*rows, strict=True) if any(text for _, text in column)]
        return [[column[0][0] for column in columns], *([c[n][1] for c in columns] for n in range(len(rows)))]

    def judges_table(self) -> list[list[str]]:
        """The headings, and a row for each judge. It is empty where there is only one benchmark and one seed."""
        has_mean, rows = len(self._benchmarks) > 1, []
        for judge in self.judges:
            scores = (_over_seeds(judge["scores"].get(benchmark)) for benchmark in self._benchmarks)
            rows.append([judge["name"], *scores, *[_figure(judge["mean"], "{:.2f}")] * has_mean])
        return [["Judge", *self._benchmarks, *["Mean"] * has_mean], *rows] if rows else []

    def markdown(self) -> str:
        """The findings, the tables and the notes as Markdown."""
        blocks = ["\n".join(f"- {_escaped(finding)}" for finding in self.findings)]
        for table in filter(None, (self.judges_table(), self.table())):
            headings, *rows = ([_escaped(cell) for cell in row] for row in table)
            lines = (headings, ["---", *["---:"] * len(headings[1:])], *rows)
            blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        return "\n\n".join(filter(None, [*blocks, *map(_escaped, (self.caption, *self.notes))])) + "\n"

    def write(self, out: Path) -> list[Path]:
        """Write a .html or a .md file, or else both into a folder. Only an earlier comparison is replaced."""
        is_file = out.suffix.lower() in (".html", ".htm", ".md")
        paths = [out] if is_file else [out / PAGE_FILE, out / MARKDOWN_FILE]
        try:
            for path in paths:
                if path.exists() and not path.read_bytes().rstrip().endswith(_SIGNATURE.encode()):
                    raise RubricRMError(f"{path} exists, and is not a comparison. Choose another --out.")
            paths[0].parent.mkdir(parents=True, exist_ok=True)
            for path in paths:
                page = render(__package__, "comparison.html.j2", standings=self, moved=self._moved(path.parent))
                text = self.markdown() if path.suffix.lower() == ".md" else "".join(page)
                path.write_text(f"{text}\n{_SIGNATURE}\n", encoding="utf-8", errors="replace")
        except OSError as error:
            raise RubricRMError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
        return paths

    @property
    def _benchmarks(self) -> list[str]:
        return list(dict.fromkeys(run["benchmark"] for run in self.runs))

    def _moved(self, folder: Path) -> Iterator[dict[str, Any]]:
        """The items that each run fixed and broke, with the addresses of both runs' pages as seen from `folder`."""
        firsts: dict[str, dict[str, Any]] = {}
        later = [run for run in self.runs if firsts.setdefault(run["benchmark"], run) is not run]
        for run, change in zip(later, self.changes, strict=False):
            sides = (firsts[run["benchmark"]], run)
            pages = [quote(os.path.relpath(Path(side["folder"], "report.html"), folder)) for side in sides]
            for verb, items in (("fixed", change.fixed), ("broke", change.broken)):
                yield {"title": f"{run['name']} {verb} {len(items):,}", "changes": items[:_MOST_LINKS], "pages": pages}


def by_judge(runs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Runs are one judge's if they differ only in their benchmark and their seed.

    The seed is eval's own, or one of training that the folder's name gives, as in `grpo-seed1`.
    """
    judges: dict[Hashable, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    # RewardBench 2 has prompts of its own, and does not record the judge's format.
    formats = {run["judge"]: _format(run) for run in reversed(runs) if not run.get("settings", {"mode": 1})["mode"]}
    seen: Counter[Hashable] = Counter()
    for run in runs:
        if "settings" not in run:
            return []
        format = formats.get(run["judge"]) if run["settings"]["mode"] else _format(run)
        settings = run.pop("settings")
        judge: Hashable = (format, *(settings.get(name) for name in _SAME_JUDGE))
        # The name of a run's folder, less the benchmark or the file that it may be named after. The judge may share
        # that name, as in `mine-seed1/mine`, so only the last mention goes.
        part = rf"(?<![^\W_]){re.escape(settings['part'])}(?![^\W_])"
        without_part = partial(re.sub, rf"[-_./]?{part}(?!.*{part})", "")
        if seed := _SEED.search(without_part(run["name"])):
            # The name alone may have lost the parent folder that tells two judges apart.
            judge = _SEED.sub("", without_part(os.path.abspath(run["folder"]))), format  # noqa: PTH100
        # Runs that differ in something else, such as the rubric mode, get rows of their own.
        repeat = judge, run["benchmark"], settings.get("seed"), settings.get("order_seed"), seed and seed[0]
        seen[repeat] += 1
        judges[judge, seen[repeat]][run["benchmark"]].append(run)
    benchmarks = {run["benchmark"] for run in runs}
    if len(benchmarks) == 1 and len(judges) == len(runs):
        return []
    rows = []
    for cells in judges.values():
        own = [run for cell in cells.values() for run in cell]
        name = os.path.commonprefix(list(names := {_SEED.sub("", run["name"]) for run in own}))  # noqa: RUF071
        name = name if len(names) == 1 else re.sub(r"[^-_./]*$", "", name)
        known = {title: [run["score"] for run in cell if run["score"] is not None] for title, cell in cells.items()}
        scores: dict[str, dict[str, Any]] = {
            title: {"mean": fmean(each), "spread": stdev(each) if len(each) > 1 else None, "runs": len(each)}
            for title, each in known.items()
            if each
        }
        mean = fmean(score["mean"] for score in scores.values()) if scores.keys() == benchmarks else None
        rows.append({"name": name.strip("-_./") or own[0]["judge"], "scores": scores, "mean": mean})
    return rows


def _format(run: dict[str, Any]) -> tuple[str, str | None]:
    """Two prompts, or two modes of grading, may go by one name."""
    return run["format"], run["settings"].get("prompt_hash")


def _over_seeds(score: dict[str, Any] | None) -> str:
    if score is None:
        return ""
    return f"{score['mean']:.2f}" + (f" ± {score['spread']:.2f} ({score['runs']})" if score["runs"] > 1 else "")


def _figure(value: Any, form: str) -> str:
    return "" if value is None else form.format(*value) if isinstance(value, tuple) else form.format(value)


def _cells(run: dict[str, Any], is_one_benchmark: bool) -> Iterator[tuple[str, str]]:
    """Bounds stand in the place of a figure that failed rows have left unsettled."""
    yield "Run", run["name"]
    yield "Benchmark", "" if is_one_benchmark else run["benchmark"]
    yield "Score", _figure(run["score"], "{:.2f}") or _figure(run["bounds"], "between {:.1f} and {:.1f}")
    yield "Interval", _figure(run["interval"], "{:.1f} to {:.1f}")
    yield "Tokens per item", _figure(run["tokens_per_item"], "{:,.0f}")
    change = _figure(run["difference"], "{:+.2f}")
    yield "Change", change or _figure(run["difference_bounds"], "between {:+.1f} and {:+.1f}")
    yield "Change interval", _figure(run["difference_interval"], "{:+.1f} to {:+.1f}")
    yield "Picks first", _figure(run.get("bias", {}).get("picks_first"), "{:.0f}%")
    yield "Flips", _figure(run.get("bias", {}).get("order_flips"), "{:.0f}%")
    yield "Brier", _figure(run.get("brier"), "{:.4f}")
    yield "Ties", _figure(run.get("ties") or None, "{:,}")
    yield "Failures", f"{sum(run['failures'].values()):,}"
    if is_one_benchmark and 1 < len(run.get("sections", ())) <= _MOST_SECTIONS:
        yield from ((name, f"{score:.1f}") for name, score in run["sections"].items())


def _escaped(text: str) -> str:
    """Names and rubrics come from users and models, and must not act as Markdown or HTML."""
    inert = printable(" ".join(text.split())).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", inert)
