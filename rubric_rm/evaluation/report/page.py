"""Fill the report's template."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from rubric_rm.analysis.intervals import estimate
from rubric_rm.analysis.pages import asset, embedded_json, template, write_page
from rubric_rm.core.images import read_images
from rubric_rm.evaluation.items import TIE, Result, Showing
from rubric_rm.evaluation.store import REPORT_FILE, Evaluation
from rubric_rm.evaluation.summary import Summary, longer_answer_points, side_figures

# Transcripts are parsed a chunk at a time, when one is opened, so a large report starts as fast as a small one.
_CHUNK = 50
_PREVIEW = 110
_PREVIEW_PIXELS = 400 * 400  # a page holds every row's images


def write_report(run: Evaluation, summary: Summary) -> None:
    script = asset(__package__, "pager.js") + asset(__package__, "report.js")
    results, data = run.results(), PurePath(run.about["data"])
    entries = _entries(results)
    chunks = (entries[start : start + _CHUNK] for start in range(0, len(entries), _CHUNK))
    page = template(__package__, "report.html.j2").generate(
        summary=summary,
        title=run.benchmark.title,
        data=data.name if data.is_absolute() else data,
        bars=_bars(run, summary, list(results.values())),
        figures=side_figures(summary),
        index=embedded_json({"chunk": _CHUNK, "rows": [_row(run, results[index], index, s) for index, s in entries]}),
        chunks=(embedded_json(_chunk(run, chunk)) for chunk in chunks),
        script=script,
    )
    write_page(run.folder / REPORT_FILE, page)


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
    request = next((turn.content for turn in reversed(item.conversation) if turn.role == "user"), "")
    return {
        "id": item.id,
        "subset": item.subset,
        "prompt": " ".join(request[: 2 * _PREVIEW].split())[:_PREVIEW],
        "wrong": run.benchmark.credit(result) < 1 if is_rated else not all(map(result.is_right, showings)),
        "flip": not is_rated and len(set(outcomes) - {None, TIE}) > 1,
        "failure": any(call["failure"] for call in _calls(run, index, showings)),
    }


def _chunk(run: Evaluation, entries: Sequence[tuple[int, list[Showing]]]) -> dict[str, Any]:
    items = {index: run.items[index] for index, _ in entries}
    return {
        "items": {
            index: {
                "conversation": item.conversation,
                "responses": item.responses,
                "right": item.right,
                "rubric": item.rubric,
                "reference": item.reference,
                "images": read_images(item.images, max_pixels=_PREVIEW_PIXELS),
            }
            for index, item in items.items()
        },
        "calls": [[_compact(call) for call in _calls(run, index, showings)] for index, showings in entries],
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


def _bars(run: Evaluation, summary: Summary, results: Sequence[Result]) -> list[dict[str, Any]]:
    points = list(longer_answer_points(run.benchmark, results))
    coefficients = run.benchmark.sections(Counter(point.group for point in points))
    rows = [("Score", summary.score, summary.interval, summary.longer_answer_baseline)]
    for name, score in summary.sections.items():
        rows.append((name, score, summary.section_intervals[name], 100 * estimate(points, coefficients[name]).mean))
    return [dict(zip(("name", "score", "interval", "baseline"), row, strict=True)) for row in rows]
