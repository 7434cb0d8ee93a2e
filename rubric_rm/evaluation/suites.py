"""Several evaluations of one judge in one command: on several benchmarks, or with each kind of rubric."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import OptionsOf, PathLike
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.evaluation.comparing import compare
from rubric_rm.evaluation.evaluating import RUBRIC_MODES, evaluate, part_name, resolve
from rubric_rm.evaluation.folder import EVALUATIONS
from rubric_rm.evaluation.standings import MARKDOWN_FILE, PAGE_FILE, Standings
from rubric_rm.judging.judge import Judge, PairJudge
from rubric_rm.store import CallEstimate, CallLimitError

_Options = Annotated[Any, OptionsOf(evaluate)]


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
    names = [part_name(*resolve(os.fspath(each), None)) for each in data]
    if len(set(names)) < len(names) or not all(names):
        raise RubricRMError(f"The data have no distinct names ({', '.join(names)}). Evaluate each into its own --out.")
    runs = {name: {"data": each} for name, each in zip(names, data, strict=True)}
    return _evaluate_each(runs, names, judge, out, options | {"progress": progress})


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
