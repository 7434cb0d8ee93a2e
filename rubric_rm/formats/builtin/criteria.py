"""What stands for the format of a grader that is used as a judge. It grades each response alone, and sees no pair."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.pair import Pair
from rubric_rm.formats import grading, token
from rubric_rm.formats.base import Format

_INSTRUCTIONS = {
    "criteria": grading.ONE_CRITERION,
    "token": token.INSTRUCTIONS,
    "levels": grading.ONE_LEVEL,
    "rating": grading.ONE_RATING,
    "together": grading.SEVERAL_CRITERIA,
}
_NO_PROMPT = "The format criteria grades one response at a time. To train such a judge, use rubric-rm prepare-grader."


@dataclass(frozen=True)
class CriteriaFormat(Format):
    """`mode` is a grader's, or `together` for all of a response's criteria in one call."""

    mode: str

    reward = "grader"
    reads_rubric, reads_reference = True, False
    needs = frozenset({"rubric"})

    @property
    def prompt_hash(self) -> str:
        return hashlib.sha256(f"{self.mode}\n{self.instructions}".encode()).hexdigest()[:16]

    def messages(self, pair: Pair) -> list[dict[str, str]]:
        raise RubricRMError(_NO_PROMPT)

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        return Judgment(failure=Failure.UNPARSABLE, flaw="unclear_verdict", text=text)

    def target(self, pair: Pair) -> str:
        raise RubricRMError(_NO_PROMPT)


def criteria_format(mode: str = "criteria") -> CriteriaFormat:
    if mode not in _INSTRUCTIONS:
        raise RubricRMError(
            f"There is no mode {mode!r:.40}. Write criteria:MODE with one of {', '.join(_INSTRUCTIONS)}."
        )
    return CriteriaFormat("criteria", _INSTRUCTIONS[mode], mode)
