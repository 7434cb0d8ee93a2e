"""The judges that are not a language model shown a pair: a reward model, a grader, and a user's own object."""

from __future__ import annotations

import hashlib
import inspect
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from rubric_rm.clients.base import Client, Completion, Request, Sampling, with_judgment
from rubric_rm.core.episode import is_silent
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure, Judgment, Message, Pair, Prompt
from rubric_rm.core.rubric import Rubric
from rubric_rm.formats.base import ScalarFormat
from rubric_rm.formats.render import plain_chat, token_escaper
from rubric_rm.judging.asking import UNREACHABLE, Answer, Chat, Question, gather
from rubric_rm.judging.grader import CriterionGrade, Grade, Grader
from rubric_rm.judging.judge import Judge, PairJudge, judgment_by_gap
from rubric_rm.judging.tournament import Decision

_read_rubric = lru_cache(maxsize=256)(Rubric.of)


class _ScoringJudge(Judge):
    """Gives each response a score by itself, so the order of a pair cannot matter. The higher score wins."""

    writes, scores_responses = False, True

    async def decide(self, pair: Pair, *, vote: int = 0, prefill: str = "", probabilities: bool = False) -> Decision:
        prompt = Prompt(pair.conversation, pair.images, pair.rubric, pair.reference)
        a, b = await gather(self.score(prompt, side) for side in (pair.a, pair.b))
        if a.value is None or b.value is None:
            # An outage comes first, since it alone is worth another try.
            failed, other = (a, b) if a.value is None and b.failure != UNREACHABLE else (b, a)
            return Decision.of(Judgment(failure=failed.named_failure, text=failed.completion.text), failed.after(other))
        text, probability, both = self._reasoning(a, b), self.probability_of(a, b), a.after(b)
        judgment = judgment_by_gap(a.value - b.value, rubric=pair.rubric or "", reasoning=text, text=text)
        completion = replace(both.completion, text=text, reward=None, chance_of_a=probability)
        return Decision.of(judgment, replace(both, completion=completion), probability)

    def _reasoning(self, a: Any, b: Any) -> str:
        return f"The reward of A is {a.value:.6g}, and that of B is {b.value:.6g}."


@dataclass(frozen=True)
class _Reward(Question[float]):
    turns: tuple[Message, ...]
    is_shared = True

    def messages(self, tokens: Sequence[str]) -> Chat:
        return plain_chat(self.turns, token_escaper(tokens))

    def request(self, tokens: Sequence[str], sampling: Sampling, vote: int, **more: Any) -> Request:
        return super().request(tokens, Sampling(), 0, wants_reward=True)

    def parse(self, reply: Completion, shown: str) -> float | None:
        return reply.reward

    def stand_in(self) -> Completion:
        return Completion(reward=0.0)


class ScalarJudge(_ScoringJudge):
    """A reward model, whose gap in rewards is the log-odds of a win, as Bradley and Terry have it."""

    is_scalar, reads_images, samples = True, False, False

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # The lowest and the highest reward so far, once there are two. Copies share the list.
        self._range: list[float] = []

    async def score(self, prompt: Prompt, response: Sequence[Message]) -> Answer[float]:
        self.check(Prompt((), prompt.images))
        answer = await self.answer(_Reward((*prompt.conversation, *response)))
        if answer.value is not None and answer.calls:
            seen = [*self._range, answer.value]
            self._range[:] = [min(seen), max(seen)][: len(seen)]
        return answer

    def chance(self, gap: float) -> float:
        return (1 + math.tanh(gap / 2)) / 2

    def probability_of(self, a: Any, b: Any) -> float | None:
        return self.chance(a.value - b.value)

    def require_writer(self, purpose: str) -> None:
        raise RubricRMError(f"{purpose} needs a language model, and {self.name} is a scalar reward model.")

    @property
    def notes(self) -> list[str]:
        if not (self.servers and len(self._range) == 2 and 0 <= self._range[0] <= self._range[1] <= 1):
            return super().notes
        found = f"is {self._range[0]:g}" if len(set(self._range)) == 1 else "lies between 0 and 1"
        squashed = (
            f"Every reward of {self.name} {found}, so the server's activation may be on, although raw rewards were "
            "asked for. That pulls all probabilities towards a half, and a softmax makes every pair a tie. Turn the "
            "activation off in the server's pooler settings."
        )
        return [*super().notes, squashed]


@dataclass(frozen=True)
class _Graded(Answer[float]):
    """`variance` is that of the score, if each criterion is met with its probability. None if some have none."""

    grade: Grade = field(default_factory=lambda: Grade(score=None, bounds=None))
    variance: float | None = None


def _worst_grade(rubric: Rubric, mode: str) -> Grade:
    grades = tuple(
        CriterionGrade(each, bool(each.worst), "The response is empty.", None, each.worst if mode == "token" else None)
        for each in rubric.criteria
    )
    return Grade(score=0.0, bounds=None, criteria=() if mode == "rating" else grades)


class CriteriaJudge(_ScoringJudge):
    """A grader. The score is HealthBench's, and the expected one in token mode."""

    async def score(self, prompt: Prompt, response: Sequence[Message]) -> Answer[float]:
        if prompt.rubric == "":  # `probe` takes the rubric away, and then nothing tells two responses apart
            return _Graded(0.0)
        self.check(Prompt((), rubric=prompt.rubric))
        rubric = _read_rubric(prompt.rubric)
        # Every pair that a response is in, in either order, takes the same grade.
        grader = Grader.of(self, mode="levels" if rubric.has_levels else None).using(shares_calls=True)
        if is_silent(response):  # saying nothing avoids every fault, and a policy would soon find that
            grade = _worst_grade(rubric, grader.mode)
        else:
            grade = await grader.ask(replace(prompt, reference=None), response, rubric)
        cost = Completion(prompt_tokens=grade.prompt_tokens, completion_tokens=grade.completion_tokens)
        if grade.failure:
            said = next((each.reason for each in grade.criteria if each.failure), grade.reason)
            return Answer(None, grade.failure.value, replace(cost, text=said, detail=said[-200:]), grade.calls)
        if not grade.criteria:
            return _Graded(grade.score, None, cost, grade.calls, grade)
        points = [each.criterion.points for each in grade.criteria]
        # A rubric of faults alone has no score of HealthBench's, and yet one response can have fewer.
        possible = sum(own for own in points if own > 0) or -sum(points)
        earned = sum(each.criterion.credit(each.degree or 0) for each in grade.criteria)
        chances = [each.probability for each in grade.criteria if each.probability is not None]
        variance = sum((own / possible) ** 2 * p * (1 - p) for own, p in zip(points, chances, strict=False))
        is_measured = len(chances) == len(points)
        return _Graded(round(earned / possible, 12), None, cost, grade.calls, grade, variance if is_measured else None)

    def chance(self, gap: float) -> float:
        return (1 + min(max(gap, -1.0), 1.0)) / 2

    def probability_of(self, a: Any, b: Any) -> float | None:
        """That A's score is the higher, by a normal curve, with the criteria taken as independent."""
        if a.variance is None or b.variance is None:
            return None
        spread = math.sqrt(2 * (a.variance + b.variance)) or math.ulp(1)
        return (1 + math.erf((a.value - b.value) / spread)) / 2

    def _reasoning(self, a: Any, b: Any) -> str:
        lines = [
            f"{mine.criterion.text}\n  A: {mine.summary}\n  B: {theirs.summary}"
            for mine, theirs in zip(a.grade.criteria, b.grade.criteria, strict=True)
        ]
        ratings = [f"{side}: {each.grade.reason}" for side, each in (("A", a), ("B", b)) if each.grade.reason]
        return "\n".join([*lines, *ratings, f"The score of A is {a.value:.4g}, and that of B is {b.value:.4g}."])


@dataclass(frozen=True)
class _PairRequest(Request):
    pair: Any = None

    @property
    def digest(self) -> str:
        pair = self.pair
        fields = [pair.conversation, pair.a, pair.b, pair.winner, pair.images, pair.rubric, pair.reference, self.vote]
        return hashlib.sha256(json.dumps(fields + [True] * self.wants_chance).encode()).hexdigest()


class _OwnClient(Client):
    """As a client, a user's judge is saved, counted and resumed as any model is."""

    concurrency = 32

    def __init__(self, judge: PairJudge) -> None:
        self._judge, self.name, self.identity = judge, judge.name, judge.name

    async def _complete(self, request: Request) -> Completion:
        assert isinstance(request, _PairRequest)
        more: dict[str, Any] = {"probabilities": True} if request.wants_chance else {}
        judgment, completion = await self._judge.ask(request.pair, vote=request.vote, **more)
        return with_judgment(completion, judgment)


@dataclass(frozen=True)
class _AskOwnJudge(Question[Judgment]):
    pair: Pair
    probabilities: bool

    def messages(self, tokens: Sequence[str]) -> Chat:
        return [turn._asdict() for turn in (*self.pair.conversation, *self.pair.a, *self.pair.b)]

    def request(self, tokens: Sequence[str], sampling: Sampling, vote: int, **more: Any) -> Request:
        chat = self.messages(tokens)
        return _PairRequest(chat, vote=vote, wants_chance=self.probabilities, stand_in=self.stand_in, pair=self.pair)

    def parse(self, reply: Completion, shown: str) -> Judgment | None:
        return reply.judgment  # even one that failed: asking again is the judge's own affair

    def stand_in(self) -> Completion:
        return Completion(judgment=Judgment(verdict="A"))


@dataclass(frozen=True)
class _OwnFormat(ScalarFormat):
    prompt_hash = ""


class OwnJudge(Judge):
    """A user's `PairJudge`, or their subclass of `Judge` with an `ask` of its own."""

    writes = samples = _takes_probabilities = False

    @classmethod
    def around(cls, judge: PairJudge) -> OwnJudge:
        if not (isinstance(getattr(judge, "name", 0), str) and inspect.iscoroutinefunction(getattr(judge, "ask", 0))):
            raise RubricRMError(f"{judge!r:.100} is no judge. Give it a `name` and `async def ask(self, pair, vote)`.")
        if not isinstance(judge, Judge):
            return cls(_OwnClient(judge), _OwnFormat("own", ""))
        # A subclass is shown what its format takes, and gives probabilities only if it is asked to.
        own, names = cls(_OwnClient(judge), judge.format, judge.sampling), inspect.signature(judge.ask).parameters
        own._takes_probabilities = "probabilities" in names or any(p.kind is p.VAR_KEYWORD for p in names.values())
        own.samples = judge.samples
        return own

    async def decide(self, pair: Pair, *, vote: int = 0, prefill: str = "", probabilities: bool = False) -> Decision:
        question = _AskOwnJudge(pair, probabilities and self._takes_probabilities)
        answer = await self.using(reask=0).answer(question, vote=vote)
        judgment = answer.completion.judgment or Judgment(failure=answer.named_failure or Failure.UNPARSABLE)
        return Decision.of(judgment, answer, answer.completion.chance_of_a if probabilities else None)

    def require_writer(self, purpose: str) -> None:
        raise RubricRMError(f"{purpose} needs a language model, and {self.name} only judges pairs. Use a Judge.")
