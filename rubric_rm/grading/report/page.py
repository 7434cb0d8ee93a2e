"""Fill the page's template. Rows wait in a scratch file until the scores are known."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from rubric_rm.analysis.pages import asset, embedded_json, template, write_page
from rubric_rm.core.images import read_images
from rubric_rm.evaluation import report as evaluation_report
from rubric_rm.formats.grading import public_turns
from rubric_rm.grading.submissions import Submission
from rubric_rm.grading.summary import GradeSummary

REPORT_FILE = "report.html"
# Room for HealthBench's 5,000 rows, which a browser opens in a second or two.
MOST_CHARACTERS = 64_000_000
_PREVIEW_PIXELS = 400 * 400


class ReportPage:
    def __init__(self, folder: Path) -> None:
        self._path, self._count, self._size = folder / REPORT_FILE, 0, 0
        self._rows = tempfile.TemporaryFile("w+", encoding="ascii", dir=folder)  # noqa: SIM115

    def add(self, row: Submission, line: dict[str, Any]) -> None:
        """Add a line of the grades, with the text that the grader was shown."""
        if self._size >= MOST_CHARACTERS:
            return
        shown = {"conversation": public_turns(row.prompt.conversation), "response": public_turns(row.response)}
        images = read_images(row.prompt.images, max_pixels=_PREVIEW_PIXELS)
        text = embedded_json(line | shown | {"images": images})
        self._size += self._rows.write(f"{',' * bool(self._count)}{text}\n")
        self._count += 1

    def write(self, summary: GradeSummary, data: str) -> None:
        self._rows.seek(0)
        page = template(__package__, "report.html.j2").generate(
            summary=summary,
            data=data,
            rows=self._rows,
            shown=self._count,
            script=asset(evaluation_report.__name__, "pager.js") + asset(__package__, "report.js"),
            style=asset(evaluation_report.__name__, "report.css") + asset(__package__, "report.css"),
        )
        write_page(self._path, page)

    def close(self) -> None:
        self._rows.close()
