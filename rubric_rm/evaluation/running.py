"""Score a judge on pairs or on a benchmark."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rubric_rm.clients import CachedClient
from rubric_rm.clients.base import require_at_least, run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import locked, write_json
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.evaluation import guidance, prompts
from rubric_rm.evaluation.benchmarks import BENCHMARKS, get_benchmark
from rubric_rm.evaluation.benchmarks.base import Benchmark, BothOrders
from rubric_rm.evaluation.benchmarks.own_pairs import OwnPairs
from rubric_rm.evaluation.benchmarks.rewardbench2 import REWARDS
from rubric_rm.evaluation.calls import make_calls
from rubric_rm.evaluation.compare import compare_many
from rubric_rm.evaluation.items import Item, digest
from rubric_rm.evaluation.report.page import write_report
from rubric_rm.evaluation.standings import MARKDOWN_FILE, PAGE_FILE, Standings
from rubric_rm.evaluation.store import (
    SUMMARY_FILE,
    Evaluation,
    is_first_release,
    read_evaluation,
    saved_settings,
    start_or_resume,
)
from rubric_rm.evaluation.summary import Summary, summarise
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.readers.row_rubrics import RowRubrics


def evaluate(
    data: str | os.PathLike[str],
    judge: PairJudge | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    benchmark: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    votes: int = 1,
    both_orders: bool = False,
    mode: str | None = None,
    columns: Mapping[str, str] | None = None,
    labels: str | None = None,
    rubric: Any = None,
    rubric_mode: str | None = None,
    pitfalls: str = "faults",
    allow_leaked_rubrics: bool = False,
    probabilities: bool | None = None,
    all_votes: bool = False,
    keep_unparsable: bool = False,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Summary:
    """Judge `data` and write the judgments, the summary and the report to `out`. Calling it again resumes.

    `data` is a file, a folder, a hub id or a benchmark's name. Without `split`, the held-out one is used. `limit` takes
    a random sample of rows. `seed` fixes that sample and the order in which responses are shown. `both_orders` also
    judges the other order on benchmarks that use only one, without changing their score. `mode` is RewardBench 2's.
    `columns` and `labels` describe a file of pairs whose layout is not recognised, as they do for `prepare`.
    `rubric` is text or a list of criteria, for the rows that have none. `rubric_mode` is "given", "own" or "none".
    The other arguments are the flags of the same name.
    """
    if isinstance(judge, str | os.PathLike):
        arguments: dict[str, Any] = dict(locals())
        with Judge.load(judge) as loaded:
            arguments["judge"] = loaded
            return evaluate(**arguments)
    folder, asked_for = Path(out).expanduser(), traits_of(judge)
    saved = saved_settings(folder)
    judge, rubrics = guidance.for_mode(judge, rubric_mode, rubric, saved)
    traits = traits_of(judge)
    require_at_least("--votes", votes, 1)
    if isinstance(judge, Judge):
        judge.check_votes(votes)
    require_at_least("--limit", 1 if limit is None else limit, 1)
    source, benchmark = _resolve(os.path.expanduser(data), benchmark)  # noqa: PTH111
    rules = _rules(benchmark, mode, judge) if benchmark or mode else OwnPairs(columns, labels, rubrics, pitfalls)
    if benchmark and (columns or labels):
        raise RubricRMError("--column and --labels are for your own pairs, and a benchmark has its layout. Drop them.")
    if rules.mode:
        if rubric_mode:
            raise RubricRMError(f"{rules.title} has prompts of its own, which take no rubric. Drop --rubric-mode.")
        rubrics = RowRubrics(False, False, f"the prompt for {rules.title}", rubric)
    progress("Reading", 0, None)
    found = guidance.with_rubrics(rules.load(source, split), rubrics, pitfalls)
    if not found.items:
        raise RubricRMError(f"{source} holds no rows. Give a file, a folder or a hub id with pairs in it.")
    sample = sample_items(found.items, rules, limit, seed)
    items = [replace(item, showings=rules.showings(item, seed)) for item in sample]
    notes = [*found.notes, *guidance.check(items, rubric_mode, allow_leaked_rubrics)]
    if traits.format != asked_for.format:
        notes.append(f"For --rubric-mode {rubric_mode}, the judge was asked in the format {traits.format}.")
    shown = [(item.key, item.showings, item.rubric, *filter(None, [item.reference])) for item in items]
    settings = {
        "benchmark": benchmark,
        "mode": rules.mode,
        "split": found.split,
        "items": f"{len(items)} with the hash {digest(shown)}",
        "judge": traits.identity,
        "format": rules.mode or traits.format,
        "prompt_hash": prompts.PROMPT_HASH if rules.mode else traits.prompt_hash,
        **traits.sampling,
        "votes": votes,
        "both_orders": both_orders and not (isinstance(rules, BothOrders) or rules.mode),
        "probabilities": _wants_probabilities(probabilities, judge, saved),
    }
    about = {"data": source, "judge": judge.name, "rows": len(found.items), "notes": notes}
    with locked(folder):
        run = start_or_resume(Evaluation(folder, settings, about, items))
        run_sync(make_calls(run, judge, progress, all_votes=all_votes, keep_unparsable=keep_unparsable))
        if probabilities and not run.has_probabilities:
            run.note(["The judge gave no log-probabilities. The share of several --votes can stand in for them."])
        progress("Scoring", 0, None)
        return _publish(run)


def compare_rubric_modes(
    data: str | os.PathLike[str], judge: PairJudge, out: str | os.PathLike[str], **options: Any
) -> Standings:
    """Evaluate `judge` with no rubric, its own and the given one, each in a folder of `out`, and compare the three.

    `options` are those of `evaluate`.
    """
    folder = Path(out).expanduser()
    ours = {*guidance.RUBRIC_MODES, PAGE_FILE, MARKDOWN_FILE}
    if folder.exists() and (not folder.is_dir() or any(p.name not in ours for p in folder.glob("[!.]*"))):
        raise RubricRMError(f"{folder} holds other files. Choose an empty or new folder for --out.")
    notes = []
    # The given rubrics go first, so that what is wrong with them is found before any call.
    for mode in reversed(guidance.RUBRIC_MODES):
        notes += evaluate(data, judge, folder / mode, rubric_mode=mode, **options).notes
        options["rubric"] = None
    standings = compare_many([folder / mode for mode in guidance.RUBRIC_MODES])
    standings = replace(standings, notes=list(dict.fromkeys(notes + standings.notes)))
    standings.write(folder)
    return standings


def rescore(run: str | os.PathLike[str]) -> Summary:
    """Write the summary and the report again from the saved judgments. It needs neither the judge nor the data."""
    saved = read_evaluation(Path(run).expanduser())
    with locked(saved.folder):
        return _publish(saved)


def _publish(run: Evaluation) -> Summary:
    summary = summarise(run)
    write_json(run.folder / SUMMARY_FILE, summary.to_json())
    write_report(run, summary)
    return summary


def _resolve(data: str, benchmark: str | None) -> tuple[str, str | None]:
    """A benchmark's name stands for its hub id, and its hub id says which benchmark it is."""
    for name, kind in BENCHMARKS.items():
        if data.lower() in (name, (kind.hub_id or name).lower()) and benchmark in (name, None):
            return data if Path(data).exists() else kind.hub_id or data, name
    return data, benchmark


def _rules(benchmark: str | None, mode: str | None, judge: PairJudge) -> Benchmark:
    rules = get_benchmark(benchmark, mode)
    if not rules.mode:
        return rules
    if not isinstance(judge, Judge):
        raise RubricRMError(f"{benchmark} shows one response or four, and {judge.name} judges pairs. Use a Judge.")
    if mode == REWARDS and not judge.is_scalar:
        raise RubricRMError(f"{judge.name} is no scalar reward model. Drop --mode.")
    return get_benchmark(benchmark, REWARDS) if judge.is_scalar else rules


def _wants_probabilities(asked: bool | None, judge: PairJudge, saved: Mapping[str, Any] | None) -> bool | None:
    """None for a run that the first release began, which had no such setting."""
    if is_first_release(saved) and not asked:
        return None
    if asked is not None:
        return asked
    if saved:
        return bool(saved["probabilities"])
    # A cache keeps answers with probabilities apart from those without, which would all be paid for again.
    return not (isinstance(judge, Judge) and isinstance(judge.client, CachedClient)) or judge.is_scalar


def sample_items(items: list[Item], rules: Benchmark, limit: int | None, seed: int) -> list[Item]:
    """`limit` of the items, in their own order. A larger sample holds every smaller one."""
    if limit is None or limit >= len(items):
        return items
    drawn = sorted(range(len(items)), key=lambda index: digest(seed, rules.sample_key(items[index])))
    return [items[index] for index in sorted(drawn[:limit])]
