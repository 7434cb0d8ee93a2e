"""What stands for the format of a scalar reward model, which is sent the conversation itself and writes nothing."""

from __future__ import annotations

from dataclasses import dataclass

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import Format

_NO_PROMPT = "The format scalar is for using a reward model, and has no prompt to train on. Choose another --format."


@dataclass(frozen=True)
class ScalarFormat(Format):
    reward = ""
    prompt_hash = "scalar"
    reads_rubric = reads_reference = False

    def messages(self, pair: Pair) -> list[dict[str, str]]:
        raise RubricRMError(_NO_PROMPT)

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        return Judgment(failure=Failure.UNPARSABLE, flaw="unclear_verdict", text=text)

    def target(self, pair: Pair) -> str:
        raise RubricRMError(_NO_PROMPT)


SCALAR = ScalarFormat("scalar", "")
