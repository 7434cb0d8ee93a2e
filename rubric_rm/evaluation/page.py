"""An evaluation's page: one file of bounded size, with its plots and transcripts."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

from rubric_rm.analysis.pages import PREVIEW_PIXELS, PageRows, write_page
from rubric_rm.core.episode import public
from rubric_rm.core.images import read_images
from rubric_rm.evaluation.folder import REPORT_FILE, Evaluation, Judgments, read_items
from rubric_rm.evaluation.items import TIE, Order, Result
from rubric_rm.evaluation.summary import Summary, answered, side_figures


def write_report(run: Evaluation, summary: Summary) -> None:
    data, rows = PurePath(run.about["data"]), _rows(run)
    values = {"summary": summary, "title": run.benchmark.title, "data": data.name if data.is_absolute() else data}
    values |= {"bars": _bars(run, summary), "figures": side_figures(summary), "rows": rows}
    values["entries"] = sum(len(_entries(result)) for result in run.results.values())
    write_page(run.folder / REPORT_FILE, __package__, "report.html.j2", script="report.js", **values)


def _rows(run: Evaluation) -> PageRows:
    rows, benchmark = PageRows(), run.benchmark
    judgments = Judgments(run.folder, {"settings": run.settings, "about": run.about})

    def has_room(index: int) -> bool:
        return index in run.results and rows.has_room(benchmark.credit(run.results[index]) < 1)

    for index, item in enumerate(read_items(run.folder, has_room)):
        if item is None:
            continue
        records, result = judgments.of(index, item), run.results[index]
        shown = item.to_json() | {"conversation": public(item.conversation)}
        shown["images"] = read_images(item.images, max_pixels=PREVIEW_PIXELS)
        for orders in _entries(result):
            calls = [_compact(vars(record)) for record in records if record.shown in orders]
            is_rated, is_lost = len(orders[0]) == 1, any(order in result.lost for order in orders)
            is_wrong = benchmark.credit(result) < 1 if is_rated else not all(map(result.is_right, orders))
            flags = {
                "lost": is_lost,
                "wrong": is_wrong and not is_lost,
                "flip": not is_rated and len({result.outcomes[order] for order in orders} - {None, TIE}) > 1,
                "failure": any(call["failure"] for call in calls),
            }
            # RM-Bench has nine entries for an item, each about two of its six responses.
            responses = [
                public(turns) if any(n in order for order in orders) else [] for n, turns in enumerate(item.responses)
            ]
            rows.add(shown | flags | {"responses": responses, "calls": calls}, flags["wrong"])
    return rows


def _entries(result: Result) -> list[list[Order]]:
    """What the list shows as one row: both orders of a pair, a choice of four, or all ratings of an item."""
    grouped: dict[Order, list[Order]] = {}
    for order in result.outcomes:
        grouped.setdefault(tuple(sorted(order)) if len(order) > 1 else (), []).append(order)
    return list(grouped.values())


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


def _bars(run: Evaluation, summary: Summary) -> list[tuple[Any, ...]]:
    longer = answered(run)[0].longer_answer()
    baselines = {name: 100 * longer.of(name).mean for name in longer.sections}
    bars = [("Score", summary.score, summary.interval or summary.bounds, baselines[None])]
    return bars + [
        (name, score, summary.section_intervals[name], baselines.get(name)) for name, score in summary.sections.items()
    ]
