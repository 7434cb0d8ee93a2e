"""Judge blind and keep what is right; then ask again about the misses, with the true verdict."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import locked
from rubric_rm.core.pair import Pair
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data.distillation.dataset import RowCounter, TracedRow, within_length, write_dataset
from rubric_rm.data.distillation.sample import Sample, recorded_format, take_sample
from rubric_rm.data.distillation.teacher import Teacher
from rubric_rm.data.distillation.traces import Trace
from rubric_rm.data.distillation.workspace import Workspace
from rubric_rm.formats import Format, get_format
from rubric_rm.formats.builtin.rubric import SharedRubricFormat
from rubric_rm.judging.asking import UNREACHABLE
from rubric_rm.judging.judge import Judge
from rubric_rm.readers.row_rubrics import FirstReleaseRubrics, RowRubrics
from rubric_rm.readers.sources import parse_source, splits_of

_FIRST, _SECOND = "first pass", "second pass"
_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True)
class Estimate:
    """The calls still to be made. `prompt_tokens` is that of the first pass, at four characters a token."""

    format: str
    pairs: int
    available: int
    rows: int
    skipped: dict[str, int]
    saved_calls: int
    first_pass_calls: int
    most_second_pass_calls: int
    prompt_tokens: int
    # How the labels and the rubrics were read.
    readings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Distilled:
    """`kept` counts the `blind` and the `hinted` traces. With `dropped` they add up to the estimate's `rows`."""

    estimate: Estimate
    kept: dict[str, int]
    dropped: dict[str, int]
    first_pass_misses: dict[str, int]
    teachers: list[dict[str, Any]]
    warnings: list[str]
    fingerprint: str
    out: Path


def distill(
    data: str | os.PathLike[str],
    teacher: Judge,
    out: str | os.PathLike[str],
    *,
    second_teacher: Judge | None = None,
    blind_only: bool = False,
    format: str | Format | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    labels: str | None = None,
    share: float | None = None,
    count: int | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    max_tokens: int | None = None,
    rubric: Any = None,
    pitfalls: str = "faults",
    dry_run: bool = False,
    on_estimate: Callable[[Estimate], None] | None = None,
    progress: Progress = no_progress,
) -> Distilled | Estimate:
    """Write teacher traces for `data` to the folder `out`, or resume there. Arguments are the flags of the same name.

    `on_estimate` is called before the first call to a teacher. A dry run returns the estimate, and writes nothing.
    """
    if blind_only and second_teacher:
        raise RubricRMError("--blind-only leaves nothing for a second teacher to do. Keep one of them.")
    if max_tokens is not None and (max_tokens < 1 or tokenizer is None):
        raise RubricRMError("--max-tokens takes a number above 0, and needs --tokenizer MODEL to count with.")
    source = parse_source(data, columns, split=split, labels=labels, pitfalls=pitfalls)
    space = Workspace(Path(out).expanduser())
    splits_of(source)  # a mistyped path is not to be looked for on the Hub as a format's record
    format = get_format(format or recorded_format(source) or "rubric")
    if format.reward == "direct":
        raise RubricRMError(
            "The direct format is a letter alone, so a teacher has nothing to add. Pass --format rubric, or train on "
            "the prepared data with `rubric-rm train sft_direct`."
        )
    is_old = space.is_first_release and rubric is None
    rubrics = FirstReleaseRubrics() if is_old else RowRubrics.for_format(format, rubric)
    sample = take_sample(source, rubrics, share=share, count=count, seed=seed, progress=progress)
    counter = None if tokenizer is None else RowCounter(tokenizer, format)
    pairs = {index: row.pair for index, row in enumerate(sample.rows)}
    if is_old and not isinstance(format, SharedRubricFormat):
        pairs = {index: replace(pair, rubric=None) for index, pair in pairs.items()}
    if counter:
        counter.count([pairs[0]])  # a chat template that refuses the format is found before anything is paid for
    first = Teacher(teacher, format, hinted=False)
    second = None if blind_only else Teacher(second_teacher or teacher, format, hinted=True)
    rows = f"{len(pairs)} rows with the hash {sample.digest}"
    asked = {"the sample": rows, "the format": f"{format.name} ({format.prompt_hash})", **first.settings}
    settings = {_FIRST: asked, _SECOND: second.settings if second else None}
    space.check(settings)
    with nullcontext() if dry_run else locked(space.out):
        space.check(settings)  # another run may have had the folder in between
        progress("Estimating", 0, None)
        estimate = _estimate(sample, pairs, format, first, second, space)
        if on_estimate:
            on_estimate(estimate)
        if dry_run:
            return estimate
        blind = first.ask(pairs, space.calls, partial(space.bind, _FIRST, asked), progress)
        misses, hinted = _misses(pairs, blind), {}
        if second:
            hinted = second.ask(misses, space.calls, partial(space.bind, _SECOND, second.settings), progress)
        progress("Writing", 0, None)
        outcomes = [TracedRow(row, hinted.get(i, blind[i]), i in hinted) for i, row in enumerate(sample.rows)]
        if counter and max_tokens:
            outcomes = [within_length(outcome, counter, max_tokens) for outcome in outcomes]
        teachers = [first.record, *([second.record] if second and hinted else [])]
        details = {
            "settings": {
                "source": sample.source.name,
                "split": sample.source.split or "train",
                "seed": seed,
                "teacher": teachers[0]["model"],
                "second_teacher": teachers[1]["model"] if hinted else None,
                "tokenizer": counter and counter.name,
                "max_tokens": max_tokens,
            },
            "teachers": teachers,
            "pairs": sample.pairs,
            "first_pass_misses": dict(Counter(blind[index].miss for index in misses).most_common()),
        }
        with space.publishing() as folder:
            manifest = write_dataset(folder, outcomes, format, counter.special_tokens if counter else (), details)
    fields = ("kept", "dropped", "first_pass_misses", "teachers", "warnings", "fingerprint")
    return Distilled(estimate=estimate, out=space.out, **{name: manifest[name] for name in fields})


def _misses(pairs: Mapping[int, Pair], traces: Mapping[int, Trace]) -> dict[int, Pair]:
    """A call that got no answer is no miss: that pair is still owed its blind try."""
    return {i: pair for i, pair in pairs.items() if i in traces and traces[i].miss not in (None, UNREACHABLE)}


def _estimate(
    sample: Sample, pairs: Mapping[int, Pair], format: Format, first: Teacher, second: Teacher | None, space: Workspace
) -> Estimate:
    blind = first.saved(pairs, space.calls)
    misses = _misses(pairs, blind)
    hinted = second.saved(misses, space.calls) if second else {}
    unasked = [pair for index, pair in pairs.items() if index not in blind]
    unwritten = {(pair.conversation, pair.images) for pair in unasked if pair.rubric is None}
    rubrics = len(unwritten) if isinstance(format, SharedRubricFormat) else 0
    characters = sum(len(message["content"]) for pair in unasked for message in format.messages(pair))
    return Estimate(
        format=format.name,
        pairs=sample.pairs,
        available=sample.available,
        rows=len(pairs),
        skipped=sample.skipped,
        readings=sample.readings,
        saved_calls=len(blind) + len(hinted),
        first_pass_calls=len(unasked) + rubrics,
        most_second_pass_calls=len(unasked) + rubrics + len(misses) - len(hinted) if second else 0,
        prompt_tokens=characters // _CHARACTERS_A_TOKEN,
    )
