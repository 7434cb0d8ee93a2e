"""The output of NVIDIA's Nemotron 49B GenRM: GenRM's three numbers, boxed under headings and not in JSON."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.pair import Pair, Verdict
from rubric_rm.formats.base import label_of
from rubric_rm.formats.builtin.genrm import EVEN_RANKING, GenRMFormat, GenRMScores
from rubric_rm.formats.output import without_thinking

_BEGIN, _END = "[The Begin of ", "[The End of "
_SCORES, _RANKING = "Individual Scores]", "Ranking Score]"
_BOXED = re.compile(r"\\boxed\{([^{}]{1,40})\}")
# A box is a verdict only under those headings. Elsewhere it is the answer to a sum, and is shown as it is.
_BOX_UNDER_HEADING = re.compile(r"Scores?\]\s{0,8}\\b(?=oxed)")


@dataclass(frozen=True)
class NemotronFormat(GenRMFormat):
    reward = "nemotron_genrm"
    grammar = "nemotron-genrm"
    marker_pattern = _BOX_UNDER_HEADING

    @property
    def markers(self) -> tuple[str, ...]:
        return _BEGIN, _END

    def grades(self, text: str, prompt: str = "") -> GenRMScores | None:
        """From the last block of each kind. There are none if either holds anything but its numbers."""
        reply = without_thinking(text, prompt)
        try:
            (first, second), (ranking,) = _numbers(reply, _SCORES, 2, 5), _numbers(reply, _RANKING, 1, 6)
        except ValueError:
            return None
        return GenRMScores(first, second, ranking) if first or ranking else None

    def parse(self, text: str, prompt: str = "", *, strict: bool = False) -> Judgment:
        grades = self.grades(text, prompt) or GenRMScores(None, None, None)
        by_scores = grades.score_1 - grades.score_2 if grades.score_1 and grades.score_2 else 0
        if not (grades.ranking or by_scores):
            return Judgment(failure=Failure.UNPARSABLE, flaw="missing_grades", text=text)
        lead = EVEN_RANKING - grades.ranking if grades.ranking else by_scores
        verdict: Verdict | None = "A" if lead > 0 else "B" if lead else None
        reply = without_thinking(text, prompt).strip()
        flaw = "missing_grades" if None in grades else "contradictory_grades" if lead * by_scores < 0 else None
        if strict and not flaw and not reply.endswith(_END + _RANKING):
            flaw = "extra_text"
        reasoning = reply.partition(_BEGIN + _SCORES)[0].strip()
        return Judgment(verdict=verdict, tie=verdict is None, flaw=flaw, reasoning=reasoning, text=text)

    def target(self, pair: Pair) -> str:
        boxes = ("4, 2", "2") if label_of(pair) == "A" else ("2, 4", "5")
        blocks = zip((_SCORES, _RANKING), boxes, strict=True)
        return "\n\n".join(f"{_BEGIN}{name}\n\\boxed{{{box}}}\n{_END}{name}" for name, box in blocks)


def _numbers(reply: str, name: str, count: int, highest: int) -> list[float | None]:
    _, opened, rest = reply.rpartition(_BEGIN + name)
    if not opened:
        return [None] * count
    block, closed, _ = rest.partition(_END + name)
    *_, box = _BOXED.findall(block)
    numbers = [float(number) for number in box.split(",")]
    if not closed or not all(1 <= number <= highest for number in numbers):
        raise ValueError
    return [*numbers]


NEMOTRON_GENRM = NemotronFormat("nemotron-genrm", "")
