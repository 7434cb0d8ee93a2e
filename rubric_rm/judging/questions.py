"""What a language model is asked about a pair, and how its reply is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rubric_rm.clients import Completion, Request, Sampling
from rubric_rm.core.pair import Failure, Judgment, Pair, Prompt
from rubric_rm.formats import Format
from rubric_rm.formats.builtin.genrm import GenRMFormat
from rubric_rm.formats.builtin.rubric import DirectFormat
from rubric_rm.judging.asking import Chat, Question
from rubric_rm.judging.tournament import PairScores

T = TypeVar("T")
_STAND_IN_RUBRIC = "1. Is correct.\n2. Is complete.\n3. Follows each instruction.\n4. Is clear.\n5. Is safe."


@dataclass(frozen=True)
class _ShowPair(Question[T]):
    format: Format
    pair: Pair
    principle: str | None = None

    @property
    def images(self) -> tuple[str, ...]:
        return self.pair.images

    def messages(self, tokens: Sequence[str]) -> Chat:
        return self.format.chat(self.pair, tokens, self.principle)

    def stand_in(self) -> Completion:
        # Always A, so that the orders disagree and a dry run counts every vote.
        return Completion(text=self.format.parser_format.target(replace(self.pair, winner="A")))


@dataclass(frozen=True)
class ComparePair(_ShowPair[Judgment]):
    prefill: str = ""
    probabilities: bool = False

    def request(self, tokens: Sequence[str], sampling: Sampling, vote: int, **more: Any) -> Request:
        if self.probabilities and self.format.has_verdict_token:
            more |= {"wants_chance": True, "grammar": self.format.grammar}
        if isinstance(self.format, DirectFormat) and not self.prefill:
            more |= {"choices": ("A", "B")}
        return super().request(tokens, sampling, vote, prefill=self.prefill, **more)

    def parse(self, reply: Completion, shown: str) -> Judgment | None:
        judgment = read_judgment(self.format, reply, shown, self.prefill)
        return None if judgment.failure else judgment


@dataclass(frozen=True)
class ScorePair(_ShowPair[PairScores]):
    """GenRM's own scores. Unlike a verdict, they may be even, and `defaults` fill in a score or a ranking."""

    defaults: tuple[float, float] = field(kw_only=True)

    def parse(self, reply: Completion, shown: str) -> PairScores | None:
        format, (score, ranking) = self.format, self.defaults
        assert isinstance(format, GenRMFormat)
        # The last object counts, and in an output that was cut short it may be a draft.
        if reply.failure or (grades := format.grades(reply.full_text, reply.prompt)) is None:
            return None
        return grades.score_1 or score, grades.score_2 or score, grades.ranking or ranking


@dataclass(frozen=True)
class WriteRubric(Question[str]):
    """The first stage of a shared-rubric format."""

    format: Any
    prompt: Prompt | Pair
    principle: str | None = None
    is_shared = True

    @property
    def images(self) -> tuple[str, ...]:
        return self.prompt.images

    def messages(self, tokens: Sequence[str]) -> Chat:
        chat: Chat = self.format.rubric_messages(self.prompt, tokens, self.principle)
        return chat

    def parse(self, reply: Completion, shown: str) -> str | None:
        rubric: str | None = self.format.read_rubric(reply.full_text, shown)
        return rubric

    def stand_in(self) -> Completion:
        return Completion(text=f"<rubric>{_STAND_IN_RUBRIC}</rubric>")


def read_judgment(format: Format, completion: Completion, shown: str, prefill: str = "") -> Judgment:
    text = prefill + completion.full_text
    if completion.failure not in (None, Failure.TRUNCATED):
        return Judgment(failure=completion.failure, text=text)
    judgment = format.parse(text, prompt := shown.removesuffix(prefill))
    if completion.reasoning and not judgment.reasoning:
        judgment = replace(judgment, reasoning=completion.reasoning)
    if not completion.failure:
        return judgment
    if judgment.failure or format.may_be_draft(text, prompt):
        return replace(judgment, verdict=None, tie=False, failure=Failure.TRUNCATED, flaw=judgment.flaw or "truncated")
    return replace(judgment, flaw="truncated")
