"""Fill the report's template."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from rubric_rm.analysis.intervals import estimate
from rubric_rm.analysis.pages import PREVIEW_PIXELS, PageRows, write_page
from rubric_rm.core.images import read_images
from rubric_rm.evaluation.items import TIE, Result, Showing
from rubric_rm.evaluation.store import REPORT_FILE, Evaluation
from rubric_rm.evaluation.summary import Summary, longer_answer_points, side_figures


def write_report(run: Evaluation, summary: Summary) -> None:
    results, data, rows = run.results(), PurePath(run.about["data"]), PageRows()
    entries = _entries(results)
    for index, showings in entries:
        row = _row(run, results[index], index, showings)
        rows.add(row, row["wrong"])
    write_page(
        run.folder / REPORT_FILE,
        __package__,
        "report.html.j2",
        script="report.js",
        summary=summary,
        title=run.benchmark.title,
        data=data.name if data.is_absolute() else data,
        bars=_bars(run, summary, list(results.values())),
        figures=side_figures(summary),
        rows=rows,
        entries=len(entries),
    )


def _entries(results: dict[int, Result]) -> list[tuple[int, list[Showing]]]:
    """What the list shows as one row: both orders of a pair, a choice of four, or all ratings of an item."""
    grouped: dict[tuple[int, Showing], list[Showing]] = {}
    for index, result in results.items():
        for shown in result.outcomes:
            grouped.setdefault((index, tuple(sorted(shown)) if len(shown) > 1 else ()), []).append(shown)
    return [(index, showings) for (index, _), showings in grouped.items()]


def _calls(run: Evaluation, index: int, showings: Sequence[Showing]) -> Iterator[dict[str, Any]]:
    return (vars(record) for shown in showings for record in run.votes(index, shown))


def _row(run: Evaluation, result: Result, index: int, showings: Sequence[Showing]) -> dict[str, Any]:
    item = result.item
    outcomes = [result.outcomes[shown] for shown in showings]
    is_rated = len(showings[0]) == 1
    return {
        "id": item.id,
        "subset": item.subset,
        "conversation": item.conversation,
        "responses": item.responses,
        "right": item.right,
        "rubric": item.rubric,
        "reference": item.reference,
        "images": read_images(item.images, max_pixels=PREVIEW_PIXELS),
        "calls": [_compact(call) for call in _calls(run, index, showings)],
        "wrong": run.benchmark.credit(result) < 1 if is_rated else not all(map(result.is_right, showings)),
        "flip": not is_rated and len(set(outcomes) - {None, TIE}) > 1,
        "failure": any(call["failure"] for call in _calls(run, index, showings)),
    }


def _compact(call: dict[str, Any]) -> dict[str, Any]:
    """`call` with the rubric and the reasoning as spans of the output that holds them, which halves the file."""
    text = call["text"]

    def span(part: str) -> str | list[int]:
        start = text.find(part)
        if start < 0 or len(part) < 16:
            return part
        # JavaScript counts in UTF-16 units.
        before, inside = (len(piece.encode("utf-16-le", "surrogatepass")) // 2 for piece in (text[:start], part))
        return [before, before + inside]

    return call | {"rubric": span(call["rubric"]), "reasoning": span(call["reasoning"])}


def _bars(run: Evaluation, summary: Summary, results: Sequence[Result]) -> list[Any]:
    points = list(longer_answer_points(run.benchmark, results))
    coefficients = run.benchmark.sections(Counter(point.group for point in points))
    rows = [("Score", summary.score, summary.interval, summary.longer_answer_baseline)]
    for name, score in summary.sections.items():
        rows.append((name, score, summary.section_intervals[name], 100 * estimate(points, coefficients[name]).mean))
    return rows
