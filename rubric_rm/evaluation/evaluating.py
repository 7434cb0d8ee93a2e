"""Score a judge on pairs or on a benchmark."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from rubric_rm.clients import CachedClient
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import locked, write_json
from rubric_rm.core.options import Option, argument, switch
from rubric_rm.core.pair import Failure, Prompt
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.evaluation.benchmark import Benchmark, BothOrders, Loaded
from rubric_rm.evaluation.folder import (
    BENCHMARKS,
    EVALUATIONS,
    SUMMARY_FILE,
    Evaluation,
    Judgments,
    get_benchmark,
    read_items,
    saved_header,
    writing_judgments,
)
from rubric_rm.evaluation.items import TIE, CallRecord, Item, Order, digest, votes_to_ask
from rubric_rm.evaluation.own_pairs import load_pairs, rows_of
from rubric_rm.evaluation.page import write_report
from rubric_rm.evaluation.rewardbench import PROMPT_HASH, REWARDS, RateOrPick
from rubric_rm.evaluation.summary import Summary, summarise
from rubric_rm.judging.judge import Judge, PairJudge
from rubric_rm.readers.rubrics import Guidance, RubricReader, read_rubric_text
from rubric_rm.store import CallEstimate, Run, open_run

RUBRIC_MODES = ("none", "own", "given")
_TRIED_FIRST = 8
_RUBRIC_MODE = "Which rubric the judge uses: the `given` one, its `own`, or `none`. `all` compares the three."
_BENCHMARK = f"Score local files by the rule of {', '.join(f'`{name}`' for name in BENCHMARKS)}."
_MODE = "It applies only to RewardBench 2, where `ranking` shows four responses together and `rating` each alone."
_BOTH_ORDERS = "On a benchmark that is scored in one order, this measures flips and leaves the score alone."
_LEAKED = "Accept rubrics that were written with the label in view, which inflate the score."
_PROBABILITIES = "They show the judge's calibration. This is on unless you give --cache."
_DATA = "Labelled pairs in a file, a folder or a hub id, a benchmark's name, or `NAME=PATH` for a benchmark's files."


@options.checked
def evaluate(
    data: Annotated[options.PathLike, argument("DATA", _DATA)],
    judge: Annotated[PairJudge | options.PathLike, options.judge(loaded_by=Judge.load)],
    out: options.ResumedOut,
    *,
    benchmark: Annotated[str | None, Option("NAME", _BENCHMARK)] = None,
    split: Annotated[str | None, options.split(default="the held-out one, or the benchmark's own")] = None,
    limit: Annotated[int | None, options.limit("A larger one continues in the same folder.")] = None,
    votes: options.Votes = 1,
    both_orders: Annotated[bool, options.both_orders(_BOTH_ORDERS)] = False,
    mode: Annotated[Literal["ranking", "rating", "rewards"] | None, options.mode(_MODE, default="ranking")] = None,
    columns: options.Columns = None,
    labels: options.Labels = None,
    rubric: options.GivenRubric = None,
    rubric_mode: Annotated[str | None, Option("MODE", _RUBRIC_MODE, default="the given one, if there is one")] = None,
    pitfalls: options.Pitfalls = "faults",
    allow_leaked_rubrics: Annotated[bool, switch(_LEAKED)] = False,
    probabilities: Annotated[bool | None, options.probabilities(_PROBABILITIES)] = None,
    all_votes: options.AllVotes = False,
    keep_unparsable: options.KeepUnparsable = False,
    seed: options.Seed = 0,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    progress: Progress = no_progress,
) -> Summary | CallEstimate:
    """Judge `data` and write the judgments, the summary and the report to `out`. Calling it again resumes.

    The arguments are the flags of the same name. `rubric` may also be text or a list of criteria. With `dry_run` it
    returns an estimate of the calls in place of the summary.
    """
    folder = Path(out).expanduser()
    source, benchmark = resolve(os.path.expanduser(data), benchmark)  # noqa: PTH111
    with Judge.opened(judge) as given:
        asked = _for_rubric_mode(given, rubric_mode, rubric)
        asked.check_votes(votes)
        rules = _rules(benchmark, mode, asked, rubric_mode)
        guidance = asked.guidance(rubric, withheld=rubric_mode in ("none", "own"))
        progress("Reading", 0, None)
        saved = saved_header(folder) or {"started": False}
        if not benchmark:
            layout: dict[str, Any] = {
                "columns": columns,
                "labels": labels,
                "pitfalls": pitfalls,
                "by_content": "began_in" in saved,
            }
            found = load_pairs(source, guidance, split=split, limit=limit, seed=seed, **layout)
        elif columns or labels:
            raise RubricRMError("--column and --labels are for your own pairs, and a benchmark has its own. Drop them.")
        else:
            guidance = Guidance(f"the prompt for {rules.title}", False, False, (), rubric) if rules.mode else guidance
            found = _sample(rules.load(source, split), rules, RubricReader(guidance, pitfalls), limit, seed)
        if not found.items:
            raise RubricRMError(f"{source} holds no rows. Give a file, a folder or a hub id with pairs in it.")
        if "began_in" in saved:
            is_reshaped = saved["began_in"] > 1 and any((rubric, rubric_mode, columns, labels))
            found = _as_it_began(folder, saved, found, source, limit, is_reshaped)
        notes = [*found.notes, *_check_rubrics(found.items, rubric_mode, allow_leaked_rubrics)]
        if asked is not given:
            notes.append(f"For --rubric-mode {rubric_mode}, the judge was asked in the format {asked.format.name}.")
        # A cache keeps answers with probabilities apart from those without, which would all be paid for again.
        usual = asked.scores_responses or not isinstance(asked.client, CachedClient)
        usual = saved["settings"].get("probabilities") if saved["started"] else usual
        settings = {
            "benchmark": benchmark,
            "mode": rules.mode,
            "split": found.split,
            **asked.settings,
            **({"format": rules.mode, "prompt_hash": PROMPT_HASH} if rules.mode else {}),
            "order_seed": seed,
            "votes": votes,
            "both_orders": both_orders and not (isinstance(rules, BothOrders) or rules.mode),
            "probabilities": usual if probabilities is None else probabilities,
            "rubric": "withheld" if guidance.withheld else rubric and digest(read_rubric_text(rubric, pitfalls)),
        }
        about = {"data": source, "judge": asked.name, "rows": found.total, "items": len(found.items), "notes": notes}
        limits: dict[str, Any] = {"dry_run": dry_run, "max_calls": max_calls, "keep_unparsable": keep_unparsable}
        with open_run(
            folder, EVALUATIONS, rows_of(source, found), settings, about={"about": about}, progress=progress, **limits
        ) as run:
            has_probabilities = _judge(run, asked, found.items, settings, all_votes)
            if dry_run:
                return run.estimate(notes)
            notes += run.notes
            if probabilities and not has_probabilities:
                notes.append("The judge gave no log-probabilities. The share of several --votes can stand in for them.")
            progress("Scoring", 0, None)
            summary = _publish(Evaluation.read(folder, {"settings": settings, "about": about}))
            run.finish(None, about=about)
            return replace(summary, usage=run.usage)


def rescore(run: str | os.PathLike[str]) -> Summary:
    """Write the summary and the report again from the saved judgments. It needs neither the judge nor the data."""
    folder = Path(run).expanduser()
    with locked(folder) if saved_header(folder) else nullcontext():  # another folder is refused, and gets no lock
        return _publish(Evaluation.read(folder))


def resolve(data: str, benchmark: str | None) -> tuple[str, str | None]:
    """A benchmark's name stands for its hub id, and its hub id says which benchmark it is."""
    if (name := data.partition("=")[0]) in BENCHMARKS and name != data and not Path(data).exists():
        return os.path.expanduser(data.partition("=")[2]), name  # noqa: PTH111
    for name, kind in BENCHMARKS.items():
        if data.lower() in (name, (kind.hub_id or name).lower()) and benchmark in (name, None):
            return data if Path(data).exists() else kind.hub_id or data, name
    return data, benchmark


def part_name(data: str, benchmark: str | None) -> str:
    return benchmark or Path(data).name.partition(".")[0]


def _publish(run: Evaluation) -> Summary:
    summary = summarise(run)
    write_json(run.folder / SUMMARY_FILE, summary.to_json())
    write_report(run, summary)
    return summary


def _for_rubric_mode(judge: Judge, mode: str | None, rubric: Any) -> Judge:
    """The judge, in another format if its own does not allow the mode."""
    if mode not in (*RUBRIC_MODES, None):
        raise RubricRMError(f"--rubric-mode is {mode!r}. Choose one of {', '.join(RUBRIC_MODES)}, all.")
    if mode in ("given", None):
        judge.check_rubric("" if mode or rubric is not None else None)
    elif rubric is not None:
        raise RubricRMError(f"--rubric-mode {mode} shows the judge no rubric from outside. Drop it, or --rubric.")
    elif judge.writes:
        writes_rubric = judge.shares_rubric or "<rubric>" in judge.format.instructions
        if judge.needs_rubric or writes_rubric != (mode == "own"):
            return judge.with_format("rubric" if mode == "own" else "reasoning")
    return judge


def _rules(benchmark: str | None, mode: str | None, judge: Judge, rubric_mode: str | None) -> Benchmark:
    rules = get_benchmark(benchmark, mode)
    if not rules.mode:
        return rules
    if rubric_mode:
        raise RubricRMError(f"{rules.title} has prompts of its own, which take no rubric. Drop --rubric-mode.")
    if judge.scores_responses and not judge.needs_rubric:
        return get_benchmark(benchmark, REWARDS)
    if not judge.writes:
        raise RubricRMError(f"{benchmark} shows one response or four, and {judge.name} judges pairs. Use a model.")
    if mode == REWARDS:
        raise RubricRMError(f"{judge.name} is no scalar reward model. Drop --mode.")
    return rules


def _sample(found: Loaded, rules: Benchmark, rubrics: RubricReader, limit: int | None, seed: int) -> Loaded:
    """`limit` of a benchmark's items, in their own order, with any rubrics. A larger sample holds every smaller one."""
    drawn = sorted(range(len(found.items)), key=lambda index: digest(seed, rules.sample_key(found.items[index])))
    items = []
    for index in sorted(drawn[:limit]):
        item, row = found.items[index], found.rows[index]
        rubric, reference, saw_label = rubrics.guide(row.place, dict(row.values))
        showings = rules.showings(item, seed)
        items.append(replace(item, showings=showings, rubric=rubric, reference=reference, rubric_saw_label=saw_label))
    fingerprint = digest(*(item.key for item in found.items))
    return Loaded(items, found.split, [*found.notes, *rubrics.notes], total=len(drawn), fingerprint=fingerprint)


def _as_it_began(
    folder: Path, saved: dict[str, Any], found: Loaded, source: str, limit: int | None, is_reshaped: bool
) -> Loaded:
    """The items for a folder of an earlier release, whose reader may have seen the same rows in another way.

    `is_reshaped` says that options were given which could also explain a difference.
    """
    about, today = saved["about"], {item.fingerprint for item in found.items}
    if all(item.fingerprint in today for item in read_items(folder)):
        return found
    path, began = Path(source), Path(about["data"])
    is_same_data = path == began or (path.name == began.name and found.total == about["rows"])
    if is_reshaped or not is_same_data or about["items"] != min(limit or about["rows"], about["rows"]):
        raise RubricRMError(
            f"{folder} holds an evaluation of {about['items']:,} other items. Use the same data and flags to resume "
            "it, or choose another --out."
        )
    note = "These are the items that the run began with. To read the data anew, evaluate into another --out."
    notes = list(dict.fromkeys([*about["notes"], note]))
    return replace(found, items=list(read_items(folder)), notes=notes, total=about["rows"])


def _check_rubrics(items: Sequence[Item], mode: str | None, allow_leaked: bool) -> Iterator[str]:
    """Refuse what would make the score mean something else, and note the rest."""
    given, leaked = 0, []
    for item in items:
        given += bool(item.rubric)
        leaked += [item.id] * item.rubric_saw_label
    if leaked and not allow_leaked:
        raise RubricRMError(
            f"The rubrics of {len(leaked):,} of {len(items):,} rows, such as {leaked[0]!r:.80}, were written or "
            "kept with the label in view (they are marked in rubric_saw_label, or are OpenRubrics'), so a score with "
            "them would measure the leak. Pass --rubric-mode own to score without them, or --allow-leaked-rubrics."
        )
    if mode == "given" and not given:
        raise RubricRMError(
            "No row has a rubric to give the judge. Name their column with --column rubric=NAME, give one for all rows "
            "with --rubric FILE, or write them with rubric-rm rubrics."
        )
    if 0 < given < len(items):
        yield f"{len(items) - given:,} of {len(items):,} rows have no rubric, and were judged without a given one."


def _judge(run: Run, judge: Judge, items: Sequence[Item], settings: dict[str, Any], all_votes: bool) -> bool:
    """Write the items and their judgments. Returns whether the judge gave any probability."""
    ask = partial(_ask, run.logged(judge), probabilities=settings["probabilities"])
    earlier, has_probabilities = _earlier_judgments(run), False

    async def settle(index: int, item: Item, order: Order, kept: Sequence[CallRecord]) -> list[CallRecord]:
        cast = [replace(record, item=index) for record in kept if record.shown == order]
        while votes := votes_to_ask(cast, order, settings["votes"], all_votes):
            cast += await asyncio.gather(*(ask(item, index, order, vote) for vote in votes))
        for record in cast:
            run.see(record.failure, record.text)
        return cast

    async def work(row: tuple[int, Item]) -> list[list[CallRecord]]:
        kept = earlier(row[1])
        return await asyncio.gather(*(settle(*row, order, kept) for order in row[1].orders(settings["both_orders"])))

    def take(_: object, orders: list[list[CallRecord]]) -> None:
        nonlocal has_probabilities
        for record in (record for cast in orders for record in cast):
            has_probabilities |= record.probability is not None
            write(vars(record))

    async def try_out(item: Item) -> None:
        if not (await ask(item, 0, item.showings[0], 0)).failure:
            run.see(None)

    # Data is often sorted by kind, and one kind that the judge cannot answer must not pass for the wrong parser.
    if len(items) > _TRIED_FIRST and not (run.saved and run.saved["started"]):
        spread = [items[n * len(items) // _TRIED_FIRST] for n in range(_TRIED_FIRST)]
        run.each(spread, try_out, lambda *_: None, stage="Trying the judge")
    with writing_judgments(run, items) as write:
        rows = enumerate(items)
        run.each(rows, work, take, stage="Judging", calls=lambda row: len(row[1].showings), total=len(items))
    return has_probabilities


def _earlier_judgments(run: Run) -> Callable[[Item], list[CallRecord]]:
    """Finds the judgments of an item that a release without a call log has stored."""
    if not run.saved or "began_in" not in run.saved:
        return lambda item: []
    judgments, places = Judgments(run.folder, run.saved), defaultdict[str, deque[int]](deque)
    for index, stored in enumerate(read_items(run.folder)):
        places[stored.fingerprint].append(index)

    def find(item: Item) -> list[CallRecord]:
        records = judgments.of(equal.popleft(), item) if (equal := places.get(item.fingerprint)) else []
        for record in (kept := [record for record in records if record.failure != Failure.UNREACHABLE]):
            run.count_reused(record.prompt_tokens, record.completion_tokens)
        return kept

    return find


async def _ask(judge: Judge, item: Item, index: int, order: Order, vote: int, probabilities: bool) -> CallRecord:
    answer: Any
    read: dict[str, Any]
    if len(order) == 2:
        answer = await judge.decide(item.pair(order), vote=vote, probabilities=probabilities)
        judgment = answer.judgment
        read = {name: getattr(judgment, name) for name in ("flaw", "rubric", "reasoning", "text")}
        read["outcome"] = order["AB".index(judgment.verdict)] if judgment.verdict else TIE if judgment.tie else None
        read["probability"] = answer.probability if probabilities else None
    elif judge.scores_responses:
        answer = await judge.score(Prompt(item.conversation), item.responses[order[0]])
        read = {"outcome": answer.value}
    else:
        answer = await judge.answer(question := RateOrPick(item, order), vote=vote)
        blocks, flaw = question.blocks(answer.completion)
        if answer.failure:
            flaw = flaw or "unclear_verdict"
        elif answer.completion.failure:
            flaw = "truncated"
        read = {"outcome": answer.value, "flaw": flaw, "rubric": blocks["rubric"], "reasoning": blocks["eval"]}
        read["text"] = answer.completion.full_text
    read |= {name: getattr(answer.completion, name) for name in ("detail", "prompt_tokens", "completion_tokens")}
    failure = Failure(answer.failure).value if answer.failure else None
    return CallRecord(item=index, shown=order, vote=vote, failure=failure, **read)
