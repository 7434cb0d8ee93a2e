"""Which rubric a judge is scored with: none, its own, or the one that is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmarks.base import Loaded
from rubric_rm.evaluation.items import Item
from rubric_rm.evaluation.store import is_first_release
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.readers.columns import find_columns
from rubric_rm.readers.row_rubrics import FirstReleaseRubrics, RowRubrics

RUBRIC_MODES = ("none", "own", "given")


def for_mode(
    judge: PairJudge, mode: str | None, rubric: Any, saved: Mapping[str, Any] | None
) -> tuple[PairJudge, RowRubrics]:
    """The judge to ask, and how to read the rows for it. `saved` are the settings of a run that is being resumed."""
    if mode not in (*RUBRIC_MODES, None):
        raise RubricRMError(f"--rubric-mode is {mode!r}. Choose one of {', '.join(RUBRIC_MODES)}, all.")
    is_withheld, traits = mode in ("none", "own"), traits_of(judge)
    if is_withheld and rubric is not None:
        raise RubricRMError(f"--rubric-mode {mode} shows the judge no rubric from outside. Drop it, or --rubric.")
    traits.check_rubric("" if mode == "given" or rubric is not None else None)
    if is_first_release(saved) and mode is None and isinstance(rubric, str | None):
        return judge, FirstReleaseRubrics(traits.shares_rubric, default=rubric)
    if is_withheld and isinstance(judge, Judge) and not judge.is_scalar:
        writes_rubric = traits.shares_rubric or "<rubric>" in judge.format.instructions
        if traits.needs_rubric or writes_rubric != (mode == "own"):
            judge = Judge(judge.client, "rubric" if mode == "own" else "reasoning", judge.sampling)
            traits = traits_of(judge)
    name = f"the format {traits.format}" if isinstance(judge, Judge) else f"the judge {judge.name}"
    needs = ["rubric"] * traits.needs_rubric + ["reference"] * traits.needs_reference
    return judge, RowRubrics(traits.reads_rubric, traits.reads_reference, name, rubric, needs, withheld=is_withheld)


def with_rubrics(found: Loaded, rubrics: RowRubrics, pitfalls: Any) -> Loaded:
    """A published benchmark's items with what their rows add, such as the output of `rubric-rm rubrics`."""
    if not found.rows:
        return found
    said: dict[str, None] = {}
    # The first release read no rubric from a benchmark's rows.
    ignored = {"rubric": ""} if isinstance(rubrics, FirstReleaseRubrics) else {}
    columns = cache(lambda keys: find_columns(keys, ignored))
    items = []
    for item, row in zip(found.items, found.rows, strict=True):
        read = rubrics.read(dict(row.values), columns(tuple(row.values)), row.place, pitfalls, said.setdefault)
        items.append(replace(item, **read._asdict()))
    return Loaded(items, found.split, [*found.notes, *said])


def check(items: Sequence[Item], mode: str | None, allow_leaked: bool) -> Iterator[str]:
    """Refuse what would make the score mean something else, and note the rest."""
    leaked, given = [item for item in items if item.rubric_saw_label], sum(bool(item.rubric) for item in items)
    if leaked and not allow_leaked:
        raise RubricRMError(
            f"The rubrics of {len(leaked):,} of {len(items):,} rows, such as {leaked[0].id!r:.80}, were written or "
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
