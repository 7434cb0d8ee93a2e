"""`rubric-rm demo`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from rubric_rm.cli import ending
from rubric_rm.cli.commands import Run, command
from rubric_rm.cli.console import out, show_table, signed

if TYPE_CHECKING:
    from rubric_rm.demo import DemoResult

_STAGES = {"before": "starting model", "cold_start": "after cold start", "after": "after GRPO"}


@command("rubric_rm.demo:run_demo")
def demo(run: Run) -> None:
    """Train a small judge on this machine, and show its scores before and after.

    A supervised cold start teaches the judge its format, and GRPO then trains it on preferences. No GPU is needed.

    Example: rubric-rm demo --out runs/demo
    """
    started, done = time.monotonic(), run()
    run.fields.update({stage: summary.to_json() for stage, summary in done.scores.items()})
    run.fields.update(checkpoint=done.checkpoint, at_chance=done.at_chance, conclusions=list(done.conclusions()))
    _show(done)
    out.print(f"The demo took {(time.monotonic() - started) / 60:.1f} minutes.")
    run.finish({"Judge": done.checkpoint}, ending.shell("rubric-rm", "report", run["out"]))


def _show(demo: DemoResult) -> None:
    from rubric_rm.formats.render import render_pair

    example = demo.example
    title = "The first held-out pair whose verdict GRPO changed" if example.verdict_changed else "A held-out pair"
    out.print(f"\n{title} (the label is {example.pair.winner}):", style="bold")
    out.print(render_pair(example.pair))
    for when, trace in (("Before", example.cold_start), ("After", example.after)):
        out.print(f"\n{when} GRPO:", style="bold")
        out.print(trace)
    rows = [
        (f"{demo.scores['after'].items} held-out pairs", "well-formed", "accuracy (95% interval)", "change (paired)")
    ]
    for stage, summary in demo.scores.items():
        accuracy, change = "-", demo.changes.get(stage)
        if summary.score is not None and summary.interval:
            accuracy = "{:.1f}% ({:.1f} to {:.1f})".format(summary.score, *summary.interval)
        moved = signed(change.difference, change.interval) if change else ""
        rows.append((_STAGES[stage], f"{summary.format_rate:.1f}%", accuracy, moved))
    out.print()
    show_table(rows, right=True)
    verdicts = "no verdicts" if demo.verdict_a is None else f"{demo.verdict_a:.0%} of verdicts were A"
    out.print(f"\nGRPO rollouts: {verdicts}, and {demo.unequal_cohorts:.0%} of groups had unequal rewards.")
    for conclusion in demo.conclusions():
        out.print(conclusion)
