"""A client plus a way of asking: the grader of one response against weighted criteria."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, cast

from rubric_rm.clients import Client, Completion, Request, Sampling, load_client
from rubric_rm.clients.base import DEFAULT_MAX_NEW_TOKENS, on_client_loop, run_sync
from rubric_rm.core import options
from rubric_rm.core.criterion import Criterion
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure, Message, Prompt, Turns, as_messages
from rubric_rm.core.rubric import MAX_CRITERIA, Rubric
from rubric_rm.formats import Format, grading
from rubric_rm.formats.grading import HIGHEST_RATING, LOWEST_RATING, CriteriaFormat, GradedResponse, GraderReply
from rubric_rm.judging.asking import Answer, Answerer, Chat, Question, Slot, gather

Mode = Literal["criteria", "token", "levels", "rating"]
ModeOption = Annotated[
    Mode | None,
    options.mode(
        "`criteria` asks for a reason and a verdict on each criterion, and `token` for one token, whose "
        "probability is the grade. `levels` rates each criterion on its own described scale, and `rating` asks "
        "for one number from 1 to 10.",
        default="the one recorded with the model, else criteria",
    ),
]
PerCall = Annotated[int, options.Option("N", "How many criteria one call asks about.", least=1)]


@dataclass(frozen=True)
class CriterionGrade:
    """`met` is None where there is no verdict. `failure` then says why, and `reason` holds what came back instead.

    `probability` is that of Yes in token mode. A criterion with described levels has its `level`, and is `met` above
    the middle of its scale.
    """

    criterion: Criterion
    met: bool | None
    reason: str = ""
    failure: Failure | None = None
    probability: float | None = None
    level: int | None = None

    @property
    def degree(self) -> float | None:
        """How far the criterion is met, from 0 to 1: by its level, its probability or else its verdict."""
        if self.level is not None:
            return self.criterion.share(self.level)
        return self.probability if self.probability is not None or self.met is None else float(self.met)

    @property
    def summary(self) -> str:
        verdict = ("met" if self.met else "not met") if self.level is None else f"level {self.level}"
        return f"{verdict}{'' if self.probability is None else f' ({self.probability:.3f})'}. {self.reason}".strip()


@dataclass(frozen=True, kw_only=True)
class Grade:
    """One response's result on a rubric.

    `score` is HealthBench's, unclipped, with each criterion counted by its `degree`, or else the rating scaled from 0
    to 1. It is None if anything failed, for the first reason in `failure`, and also if no criterion has positive
    points. `bounds` are the scores if all that failed went against the response, and for it. A rating has a `reason`,
    and no `criteria`.
    """

    score: float | None
    bounds: tuple[float, float] | None
    criteria: tuple[CriterionGrade, ...] = ()
    rating: int | None = None
    reason: str = ""
    failure: Failure | None = None
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    mode: str = "criteria"

    @property
    def failures(self) -> int:
        """How many criteria have no verdict. A failed rating counts once."""
        return sum(grade.met is None for grade in self.criteria) if self.criteria else int(self.rating is None)

    @property
    def loss(self) -> tuple[Failure, str] | None:
        """Where nothing at all could be read: the first failure, and what came back instead."""
        first = self.criteria[0] if self.criteria else self
        return (first.failure, first.reason) if first.failure and self.failures >= len(self.criteria) else None

    def to_json(self) -> dict[str, Any]:
        """As a line of `grades.jsonl` has it."""
        criteria = [
            g.criterion.to_json()
            | {"met": g.met, "reason": g.reason, "failure": g.failure and g.failure.value}
            | ({"probability": g.probability} if self.mode == "token" else {})
            | ({"level": g.level} if self.mode == "levels" or g.criterion.levels else {})
            for g in self.criteria
        ]
        failure = self.failure and self.failure.value
        rating = {} if criteria else {"rating": self.rating, "reason": self.reason, "failure": failure}
        return {"score": self.score, "criteria": criteria, "failures": self.failures, "bounds": self.bounds, **rating}


class Grader(Answerer):
    """Grades one response against a rubric.

    >>> grader = Grader.load("http://localhost:8000/v1")
    >>> grader.grade("What is 7 x 8?", "56", [{"criterion": "Says 56", "points": 5}]).score
    1.0

    `mode` is `criteria`, for a reason and a verdict on each with `per_call` of them in a call, `token`, for the
    probability of Yes on each, `levels`, for criteria with described levels, or `rating`, for one rating of the whole.
    It defaults to the mode recorded with the model. A reply that cannot be read is asked for `reask` more times.
    """

    @options.checked
    def __init__(
        self,
        client: Client,
        sampling: Sampling | None = None,
        *,
        mode: ModeOption = None,
        per_call: PerCall = 1,
        reask: options.Reask = 0,
        retry_sleep_s: float = 0,
        log: bool = False,
    ) -> None:
        super().__init__(client, sampling)
        self.mode = mode or ("criteria" if per_call > 1 else _asked_as(client.recorded_format())[0])
        if self.mode != "criteria" and per_call != 1:
            raise RubricRMError(f"Only the mode criteria asks about several at once. Drop --per-call or --mode {mode}.")
        self.per_call, self.reask, self.reask_sleep_s, self.log = min(per_call, MAX_CRITERIA), reask, retry_sleep_s, log

    @classmethod
    @options.checked
    def load(
        cls,
        judge: str | os.PathLike[str],
        *,
        mode: ModeOption = None,
        per_call: PerCall = 1,
        reask: options.Reask = 0,
        max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
        temperature: options.Temperature = 0.0,
        top_p: options.TopP = 1.0,
        seed: options.Seed = 0,
        **client_options: Annotated[Any, options.OptionsOf(load_client)],
    ) -> Grader:
        """Load a model as `Judge.load` does. There, as here, `retries` are for lost calls, and `reask` for replies."""
        from rubric_rm.judging.tuned import is_tuned, load_tuned

        sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
        if is_tuned(judge):  # its tuning is for pairs, so its main model grades
            client = load_tuned(judge, None, sampling, **client_options).client
        else:
            client = load_client(judge, **client_options)
        return cls(client, sampling, mode=mode, per_call=per_call, reask=reask)

    @classmethod
    def of(cls, given: Any, **options: Any) -> Grader:
        """A grader from a `Grader`, a `Judge` or anything that `load` takes. `options` are `mode` and `per_call`."""
        if isinstance(given, str | os.PathLike):
            return cls.load(given, **options)
        if not isinstance(given, Answerer):
            raise RubricRMError(f"Grading needs a language model, and {given!r:.100} is none. Give a Grader.")
        given.require_writer("Grading")
        mode, per_call = (given.mode, given.per_call) if isinstance(given, Grader) else _asked_as(vars(given)["format"])
        if options.get("mode") or options.get("per_call", 1) != 1:
            mode, per_call = options.get("mode") or mode, options.get("per_call", 1)
        return cls(given.client, mode=mode, per_call=per_call).asked_like(given)

    def grade(self, prompt: Turns, response: Turns, rubric: Any, *, images: Sequence[Any] = ()) -> Grade:
        """`prompt` and `response` are strings or lists of messages. `rubric` is anything that `Rubric.of` reads."""
        return run_sync(self.agrade(prompt, response, rubric, images=images))

    async def agrade(self, prompt: Turns, response: Turns, rubric: Any, *, images: Sequence[Any] = ()) -> Grade:
        """`grade`, to be awaited. Gather many of these: the client bounds and batches the calls."""
        turns = as_messages(response, "assistant", "response")
        return await on_client_loop(self.ask(Prompt.of(prompt, images), turns, Rubric.of(rubric)))

    async def ask(
        self, prompt: Prompt, response: Sequence[Message], rubric: Rubric, *, vote: int = 0, slot: Slot = nullcontext
    ) -> Grade:
        """`agrade` for what is already read. Each call holds a `slot`. Grades that differ in `vote` are resamples."""
        questions = [kind(prompt, response, criteria) for kind, criteria in self._questions(rubric)]
        answers = await gather(self.answer(question, vote=vote, slot=slot) for question in questions)
        cost: dict[str, Any] = {
            "mode": self.mode,
            "calls": sum(answer.calls for answer in answers),
            "prompt_tokens": sum(answer.completion.prompt_tokens for answer in answers),
            "completion_tokens": sum(answer.completion.completion_tokens for answer in answers),
        }
        if isinstance(questions[0], _Rating):
            return _rated(answers[0], cost)
        found = {id(g.criterion): g for q, answer in zip(questions, answers, strict=True) for g in q.grades(answer)}
        grades = tuple(found[id(criterion)] for criterion in rubric.criteria)
        if self.mode == "token" and any(grade.met is not None and grade.probability is None for grade in grades):
            self._notes[f"Where {self.name} gave no log-probabilities, its Yes or No counts in full."] = None
        failure = next((grade.failure for grade in grades if grade.failure), None)
        score, bounds = score_of(grades)
        return Grade(score=score, bounds=bounds, criteria=grades, failure=failure, **cost)

    def calls_for(self, rubric: Rubric) -> int:
        """The calls for one response. Raises if the rubric does not suit the mode."""
        return len(self._questions(rubric))

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"mode": self.mode, "per_call": self.per_call}

    def __repr__(self) -> str:
        return f"Grader({self.client.name!r}, mode={self.mode!r}, per_call={self.per_call})"

    def _questions(self, rubric: Rubric) -> list[tuple[type[_Verdict], Sequence[Criterion]]]:
        """A criterion with levels is rated on them or refused, since Yes and No would mean nothing."""
        if self.mode == "rating" and not rubric.has_levels:
            return [(_Rating, rubric.criteria)]
        if self.mode in ("criteria", "token") and rubric.has_levels:
            raise RubricRMError(
                f"The rubric describes the levels of a scale, and the mode {self.mode} asks only whether a criterion "
                "is met. Use the mode levels, as with --mode levels."
            )
        if self.mode == "levels" and not rubric.has_levels:
            self._notes["Some rubrics describe no levels, so their criteria were graded as met or not."] = None
        plain = [criterion for criterion in rubric.criteria if not criterion.levels]
        kind = _Token if self.mode == "token" else _Verdict if self.per_call == 1 else _Verdicts
        return [
            *((kind, plain[at : at + self.per_call]) for at in range(0, len(plain), self.per_call)),
            *((_Level, [criterion]) for criterion in rubric.criteria if criterion.levels),
        ]


def score_of(grades: Sequence[CriterionGrade]) -> tuple[float | None, tuple[float, float] | None]:
    """The score on these criteria alone, unless one failed, and its bounds. Faults alone have neither."""
    rubric, has_failed = Rubric(tuple(each.criterion for each in grades)), any(each.failure for each in grades)
    low = rubric.score([each.criterion.worst if each.degree is None else each.degree for each in grades])
    if low is None or not has_failed:
        return low, None if low is None else (low, low)
    high = rubric.score([1 - each.criterion.worst if each.degree is None else each.degree for each in grades])
    return None, (low, high or 0.0)


def _asked_as(format: Format | None) -> tuple[Mode, int]:
    """The mode and the criteria in each call that a judge's format stands for."""
    mode = format.mode if isinstance(format, CriteriaFormat) else "criteria"
    return ("criteria", MAX_CRITERIA) if mode == "together" else (cast(Mode, mode), 1)


@dataclass
class _Verdict(Question[list[GraderReply]]):
    """A reason and a verdict on one criterion. `replies` gathers what could be read, over all tries."""

    prompt: Prompt
    response: Sequence[Message]
    criteria: Sequence[Criterion]
    replies: list[GraderReply] = field(default_factory=list)

    @property
    def images(self) -> tuple[str, ...]:
        return self.prompt.images

    def graded(self, tokens: Sequence[str]) -> GradedResponse:
        return GradedResponse(self.prompt, self.response, tokens)

    def messages(self, tokens: Sequence[str]) -> Chat:
        return self.graded(tokens).about(self.criteria[0].text)

    def read(self, text: str, prompt: str) -> list[GraderReply]:
        return [grading.read_criterion(text, prompt)]

    def parse(self, reply: Completion, shown: str) -> list[GraderReply] | None:
        # The last answer counts, and in an output that was cut short it may be a draft.
        if reply.failure and not reply.text.rstrip().endswith("</answer>"):
            return None
        latest = self.read(reply.full_text, reply.prompt)
        self.replies = [a if a.value is not None else b for a, b in zip(self.replies or latest, latest, strict=True)]
        return self.replies if all(each.value is not None for each in self.replies) else None

    def stand_in(self) -> Completion:
        return Completion(text=grading.criterion_target(True))

    def grades(self, answer: Answer[Any]) -> list[CriterionGrade]:
        replies = self.replies or [GraderReply(None)] * len(self.criteria)
        return [
            CriterionGrade(criterion, None, answer.detail, answer.named_failure)
            if reply.value is None
            else self.grade(criterion, reply, answer.completion)
            for criterion, reply in zip(self.criteria, replies, strict=True)
        ]

    def grade(self, criterion: Criterion, reply: GraderReply, completion: Completion) -> CriterionGrade:
        return CriterionGrade(criterion, bool(reply.value), reply.reason)


class _Verdicts(_Verdict):
    def messages(self, tokens: Sequence[str]) -> Chat:
        return self.graded(tokens).about_each([criterion.text for criterion in self.criteria])

    def read(self, text: str, prompt: str) -> list[GraderReply]:
        return grading.read_criteria(text, len(self.criteria), prompt)

    def stand_in(self) -> Completion:
        return Completion(text="<answer>[[YES]]</answer>" * len(self.criteria))


class _Token(_Verdict):
    def messages(self, tokens: Sequence[str]) -> Chat:
        return self.graded(tokens).for_token(self.criteria[0].text)

    def request(self, tokens: Sequence[str], sampling: Sampling, vote: int, **more: Any) -> Request:
        one_token = replace(sampling, max_new_tokens=1)
        return super().request(tokens, one_token, vote, wants_chance=True, choices=grading.TOKEN_ANSWERS)

    def parse(self, reply: Completion, shown: str) -> list[GraderReply] | None:
        chance = reply.chance_of_a
        met = grading.read_token(reply.full_text, reply.prompt) if chance is None else chance > 0.5
        self.replies = [GraderReply(met)]
        return None if met is None else self.replies

    def stand_in(self) -> Completion:
        return Completion(text=grading.YES, chance_of_a=0.75)

    def grades(self, answer: Answer[Any]) -> list[CriterionGrade]:
        # One token is all that was asked for, so another word is unreadable and not cut short.
        is_cut = answer.failure == Failure.TRUNCATED
        return super().grades(replace(answer, failure=Failure.UNPARSABLE.value) if is_cut else answer)

    def grade(self, criterion: Criterion, reply: GraderReply, completion: Completion) -> CriterionGrade:
        return CriterionGrade(criterion, bool(reply.value), probability=completion.chance_of_a)


class _Level(_Verdict):
    def messages(self, tokens: Sequence[str]) -> Chat:
        return self.graded(tokens).for_level(self.criteria[0])

    def read(self, text: str, prompt: str) -> list[GraderReply]:
        return [grading.read_level(text, self.criteria[0], prompt)]

    def stand_in(self) -> Completion:
        return Completion(text=f"<answer>[[{self.criteria[0].scale[1]}]]</answer>")

    def grade(self, criterion: Criterion, reply: GraderReply, completion: Completion) -> CriterionGrade:
        return CriterionGrade(criterion, criterion.share(reply.value or 0) > 0.5, reply.reason, level=reply.value)


class _Rating(_Verdict):
    def messages(self, tokens: Sequence[str]) -> Chat:
        return self.graded(tokens).for_rating(Rubric(tuple(self.criteria)))

    def read(self, text: str, prompt: str) -> list[GraderReply]:
        return [grading.read_rating(text, prompt)]

    def stand_in(self) -> Completion:
        return Completion(text=f"<answer>[[{HIGHEST_RATING}]]</answer>")


def _rated(answer: Answer[list[GraderReply]], cost: dict[str, Any]) -> Grade:
    if answer.value is None:
        return Grade(score=None, bounds=(0.0, 1.0), reason=answer.detail, failure=answer.named_failure, **cost)
    rating, reason = int(answer.value[0].value or 0), answer.value[0].reason
    score = (rating - LOWEST_RATING) / (HIGHEST_RATING - LOWEST_RATING)
    return Grade(score=score, bounds=(score, score), rating=rating, reason=reason, **cost)
