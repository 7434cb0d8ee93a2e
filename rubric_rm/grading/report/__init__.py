"""The page that shows each response with its criteria."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rubric_rm.analysis.pages import PREVIEW_PIXELS, PageRows, write_page
from rubric_rm.core.episode import public
from rubric_rm.core.images import read_images

REPORT_FILE = "report.html"
# Room for HealthBench's 5,000 rows, which a browser opens in a second or two.
MOST_CHARACTERS = 64_000_000


class ReportPage:
    def __init__(self, folder: Path) -> None:
        self._path, self._rows = folder / REPORT_FILE, PageRows(MOST_CHARACTERS)

    def add(self, row: Any, line: dict[str, Any]) -> None:
        """Add a line of the grades, with the prompt and the response of its `row` as the grader saw them."""
        if self._rows.has_room():
            shown = {"conversation": public(row.prompt.conversation), "response": public(row.response)}
            self._rows.add(line | shown | {"images": read_images(row.prompt.images, max_pixels=PREVIEW_PIXELS)})

    def write(self, summary: Any, data: str) -> None:
        values = {"summary": summary, "data": data, "rows": self._rows}
        write_page(self._path, __package__, "report.html.j2", script="report.js", **values)
