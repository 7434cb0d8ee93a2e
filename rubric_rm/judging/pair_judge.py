"""The old names for what `Judge.of` gives."""

from types import SimpleNamespace
from typing import Any

from rubric_rm.judging.judge import Judge
from rubric_rm.judging.judge import PairJudge as PairJudge

JudgeTraits = Any


def traits_of(given: PairJudge) -> Any:
    judge = Judge.of(given)
    names = ("reads_rubric", "reads_reference", "needs_rubric", "needs_reference", "shares_rubric")
    return SimpleNamespace(format=judge.format.name, **{name: getattr(judge, name) for name in names})
