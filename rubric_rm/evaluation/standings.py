"""Any number of evaluations in one table."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rubric_rm.analysis.pages import render
from rubric_rm.core.errors import RubricRMError, printable
from rubric_rm.evaluation import report

PAGE_FILE, MARKDOWN_FILE = "comparison.html", "comparison.md"
_SIGNATURE = "<!-- rubric-rm compare -->"
_MOST_SECTIONS = 8


@dataclass(frozen=True, kw_only=True)
class Standings:
    """Runs scored on the items that all of them have finished.

    Each of `runs` has its `name`, the main fields of its `Summary`, and `brier`. Its paired `difference` from the first
    run has a 95% `difference_interval`, and is `significant` if that leaves out 0.
    """

    title: str
    items: int
    runs: list[dict[str, Any]]
    findings: list[str]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return asdict(self)

    @property
    def caption(self) -> str:
        """What stands under the table."""
        return f"{self.title}, {self.items:,} items. Changes are from the first run, and paired. Intervals are 95%."

    def table(self) -> list[list[str]]:
        """The headings, and a row for each run. A column that no run has a figure for is left out."""
        rows = [list(_cells(run)) for run in self.runs]
        columns = [column for column in zip(*rows, strict=True) if any(text for _, text in column)]
        return [[column[0][0] for column in columns], *([c[n][1] for c in columns] for n in range(len(rows)))]

    def markdown(self) -> str:
        """The findings, the table and the notes as Markdown."""
        headings, *rows = ([_escaped(cell) for cell in row] for row in self.table())
        lines = (f"| {' | '.join(row)} |" for row in (headings, ["---", *["---:"] * len(headings[1:])], *rows))
        findings = "\n".join(f"- {_escaped(finding)}" for finding in self.findings)
        blocks = [findings, "\n".join(lines), *map(_escaped, (self.caption, *self.notes))]
        return "\n\n".join(filter(None, blocks)) + "\n"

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
                page = render(report.__name__, "comparison.html.j2", standings=self)
                text = self.markdown() if path.suffix.lower() == ".md" else "".join(page)
                path.write_text(f"{text}\n{_SIGNATURE}\n", encoding="utf-8", errors="replace")
        except OSError as error:
            raise RubricRMError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
        return paths


def _cells(run: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    yield "Run", run["name"]
    yield "Score", f"{run['score']:.2f}"
    yield "Interval", "{:.1f} to {:.1f}".format(*run["interval"])
    yield "Change", figure(run["difference"], "{:+.2f}")
    yield "Its interval", "{:+.1f} to {:+.1f}".format(*run["difference_interval"]) if run["difference_interval"] else ""
    if 1 < len(run["sections"]) <= _MOST_SECTIONS:
        yield from ((name, f"{score:.1f}") for name, score in run["sections"].items())
    yield "Picks first", figure(run["bias"]["picks_first"], "{:.0f}%")
    yield "Flips", figure(run["bias"]["order_flips"], "{:.0f}%")
    yield "Brier", figure(run["brier"], "{:.4f}")
    yield "Ties", figure(run["ties"] or None, "{:,}")
    yield "Failures", f"{sum(run['failures'].values()):,}"


def _escaped(text: str) -> str:
    """Names and rubrics come from users and models, and must not act as Markdown or HTML."""
    inert = printable(" ".join(text.split())).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", inert)
