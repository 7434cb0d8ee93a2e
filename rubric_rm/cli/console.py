"""What all commands share: where text goes, `--json`, and progress bars."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rubric_rm.core.errors import printable as printable
from rubric_rm.core.progress import Progress

_SECONDS_BETWEEN_LINES = 30


class _InertConsole(Console):
    """Spells out the control characters of every string, whichever command prints it."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


# Markup and emoji codes are off, so that brackets and colons in users' and models' text stay as they are.
out = _InertConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _InertConsole(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def notify(line: str) -> None:
    """A line of news from a running job."""
    err.print(line)


@contextmanager
def result(as_json: bool) -> Iterator[dict[str, Any]]:
    """Yield the dict to fill with a command's result, which is printed at the end under `--json`.

    Until then all that is printed, by libraries and child processes too, goes to standard error.
    """
    fields: dict[str, Any] = {}
    if not as_json:
        yield fields
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield fields
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
    print(json.dumps(fields, default=str, allow_nan=False), flush=True)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar for the current stage on a terminal, and a line now and then in a log."""
    if not err.is_terminal:
        yield _progress_lines()
        return
    from rich import progress as bars

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=err, transient=True, redirect_stdout=out.is_terminal) as display:

        def show(stage: str, done: int, total: int | None) -> None:
            stage = printable(stage)
            if not display.tasks or display.tasks[0].description != stage:
                for task in display.task_ids:
                    display.remove_task(task)
                display.add_task(stage, total=total)
            display.update(display.task_ids[0], completed=done, total=total)

        yield show


def _progress_lines() -> Progress:
    last, shown = time.monotonic(), ""

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal last, shown
        if time.monotonic() - last < _SECONDS_BETWEEN_LINES:
            return
        line = f"{stage}: {done}/{total}" if total else f"{stage}: {done}" if done else stage
        if line != shown:
            last, shown = time.monotonic(), line
            err.print(line)

    return show


def show_table(rows: Sequence[Sequence[str]], *, right: bool = False) -> None:
    """Rows in aligned columns, all but the first to the `right` if asked. The first row is the heading or headline."""
    table = Table.grid(padding=(0, 2))
    for column in range(max(map(len, rows))):
        table.add_column(justify="right" if right and column else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(" ".join(cell.expandtabs().splitlines()))) for cell in row))
    # Wider than any terminal, since a figure that is cut or wrapped can be misread.
    lines = out.render_lines(table, out.options.update(width=100_000), pad=False)
    for number, line in enumerate(lines):
        out.print("".join(segment.text for segment in line).rstrip(), style=None if number else "bold")


def with_interval(score: float, interval: Sequence[float]) -> str:
    return f"{score:.2f}  ({interval[0]:.1f} to {interval[1]:.1f})"


def signed(change: float | None, interval: Sequence[float] | None) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(change, *interval) if change is not None and interval else ""


def show_findings(findings: Sequence[str]) -> None:
    for finding in findings:
        out.print(f"{finding}\n", style="red")


def calls_made(made: int, reused: int) -> tuple[str, str]:
    return "Calls", f"{made:,}" + f", and {reused:,} from earlier runs" * bool(reused)


def usage(fields: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The rows that say what a job cost, from its summary's fields."""
    read, written = fields["prompt_tokens"], fields["completion_tokens"]
    tokens = [("Tokens", f"{read:,} in prompts, {written:,} in replies")] if read or written else []
    return [calls_made(fields["calls"], fields["reused"]), *tokens]
