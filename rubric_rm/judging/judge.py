"""A format plus a client: the judge that users call. `kinds.py` has the judges that are shown no pair."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from rubric_rm.clients import Client, Completion, Sampling, load_client
from rubric_rm.clients.base import DEFAULT_MAX_NEW_TOKENS, on_client_loop, require_at_least, run_sync
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Failure, Judgment, Message, Pair, Prompt, Turns, as_messages
from rubric_rm.core.rubric import rubric_text
from rubric_rm.formats import Format, get_format
from rubric_rm.formats.base import SCALAR
from rubric_rm.formats.builtin.genrm import GenRMFormat
from rubric_rm.formats.grading import CriteriaFormat, criteria_format
from rubric_rm.judging.asking import Answer, Answerer, gather, shown_text
from rubric_rm.judging.grader import Grader
from rubric_rm.judging.questions import ComparePair, ScorePair, WriteRubric, read_judgment
from rubric_rm.judging.tournament import Best, Comparison, Decision, compare, knockout

if TYPE_CHECKING:
    from rubric_rm.readers.rubrics import Guidance


class PairJudge(Protocol):
    """`Judge` is one. So is any object with a `name` and an `ask`."""

    @property
    def name(self) -> str:
        """Saved judgments are taken up again under the same name, so change it when the judge changes."""

    async def ask(self, pair: Pair, *, vote: int = 0) -> tuple[Judgment, Completion]:
        """The judgment of `pair` in the order given, and what it cost. Calls that differ in `vote` are resamples."""


def judgment_by_gap(gap: float, **said: Any) -> Judgment:
    """The verdict for a first response whose score leads by `gap`."""
    return Judgment(verdict="A" if gap > 0 else "B" if gap < 0 else None, tie=not gap, **said)


class Judge(Answerer):
    """Compares two responses.

    >>> judge = Judge.load("http://localhost:8000/v1")
    >>> judge.compare("What is 7 x 8?", "54", "56").verdict
    'B'

    `writes` is true of a language model that is shown both responses. One that `scores_responses` takes each alone:
    a grader, or a reward model, which also `is_scalar`.
    """

    format: Format
    writes, scores_responses, is_scalar, reads_images = True, False, False, True

    def __new__(cls, client: Any = None, format: str | Format | None = None, *_: Any, **__: Any) -> Judge:
        if cls is not Judge or client is None:
            return super().__new__(cls)
        from rubric_rm.judging.kinds import CriteriaJudge, ScalarJudge

        found = _format_of(client, format)
        kind = ScalarJudge if found == SCALAR else CriteriaJudge if isinstance(found, CriteriaFormat) else Judge
        judge: Judge = super().__new__(kind)
        judge.format = found
        return judge

    def __init__(self, client: Client, format: str | Format | None = None, sampling: Sampling | None = None) -> None:
        super().__init__(client, sampling)
        # Asking a server for its format takes a call, which `__new__` may have made.
        self.format = vars(self).get("format") or _format_of(client, format)

    @classmethod
    def load(
        cls,
        judge: str | os.PathLike[str],
        *,
        format: options.FormatName = None,
        model: options.JudgeModel = None,
        max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
        temperature: options.Temperature = 0.0,
        top_p: options.TopP = 1.0,
        seed: options.Seed = 0,
        **client_options: Annotated[Any, options.OptionsOf(load_client)],
    ) -> Judge:
        """Load a model folder, a hub id, a folder from `tune` or an OpenAI-compatible base URL.

        `format` defaults to the one recorded with the model, else `rubric`. A scalar reward model is recognised, and
        needs none. `model` names the model on a server that has several. `client_options` are those of
        `rubric_rm.clients.load_client`, such as `concurrency` and `cache`.
        """
        from rubric_rm.judging.tuned import is_tuned, load_tuned

        sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
        if is_tuned(judge):
            return load_tuned(judge, format, sampling, model=model, **client_options)
        # A mistake in the format is reported before a server is called. The mode of `criteria` is the model's to say.
        chosen = get_format(format) if format and format != "criteria" else format
        return cls(load_client(judge, model=model, **client_options), chosen, sampling)

    @classmethod
    def of(cls, given: Any, **options: Any) -> Judge:
        """A judge from a `Judge`, a `Grader`, a `PairJudge` of your own, or anything that `load` takes."""
        if isinstance(given, Judge) and type(given).ask is Judge.ask:  # a subclass's own `ask` must not be passed by
            return given
        from rubric_rm.judging.kinds import OwnJudge

        if isinstance(given, Grader):
            mode = "together" if given.per_call > 1 else given.mode
            return cls(given.client, criteria_format(mode)).asked_like(given)
        return cls.load(given, **options) if isinstance(given, str | os.PathLike) else OwnJudge.around(given)

    def with_format(self, format: str | Format) -> Judge:
        """The same model, asked in another format."""
        return Judge(self.client, format).asked_like(self)

    def compare(
        self,
        prompt: Turns,
        a: Turns,
        b: Turns,
        *,
        both_orders: bool = False,
        votes: int = 1,
        images: Sequence[Any] = (),
        rubric: Any = None,
        reference: str | None = None,
        probabilities: bool = False,
        all_votes: bool = False,
    ) -> Comparison:
        """Which of `a` and `b` answers `prompt` better. Each is a string or a list of messages.

        `votes` is the most judgments in each order: they stop once the verdict is certain, unless `all_votes` is true.
        `probabilities` decides by the verdicts' log-probabilities. `images` go with the prompt, as paths, bytes or PIL
        images. `rubric` is text or a list of criteria to judge by, and `reference` a good answer. This also works
        inside a notebook's running event loop.
        """
        self.check_votes(votes)
        pair = self._prompt(prompt, images, rubric, reference).pair(a, b)
        voting: dict[str, Any] = {"votes": votes, "all_votes": all_votes, "probabilities": probabilities}
        return run_sync(compare(Judge.of(self), pair, both_orders=both_orders, **voting))

    async def acompare(
        self,
        prompt: Turns,
        a: Turns,
        b: Turns,
        *,
        both_orders: bool = False,
        votes: int = 1,
        images: Sequence[Any] = (),
        rubric: Any = None,
        reference: str | None = None,
        probabilities: bool = False,
        all_votes: bool = False,
    ) -> Comparison:
        """`compare`, to be awaited. Gather many of these: the client bounds and batches the calls."""
        self.check_votes(votes)
        pair = self._prompt(prompt, images, rubric, reference).pair(a, b)
        voting: dict[str, Any] = {"votes": votes, "all_votes": all_votes, "probabilities": probabilities}
        # All the work moves to the clients' loop: split between two threads, it would contend for the interpreter.
        return await on_client_loop(compare(Judge.of(self), pair, both_orders=both_orders, **voting))

    def best_of(
        self,
        prompt: Turns,
        responses: Sequence[Turns],
        *,
        images: Sequence[Any] = (),
        rubric: Any = None,
        reference: str | None = None,
    ) -> Best:
        """The best response, by a knockout whose matches are judged in both orders. Raises if every call fails."""
        return run_sync(self.abest_of(prompt, responses, images=images, rubric=rubric, reference=reference))

    async def abest_of(
        self,
        prompt: Turns,
        responses: Sequence[Turns],
        *,
        images: Sequence[Any] = (),
        rubric: Any = None,
        reference: str | None = None,
    ) -> Best:
        """`best_of`, to be awaited."""
        asked = self._prompt(prompt, images, rubric, reference)
        return await on_client_loop(knockout(Judge.of(self), asked, responses))

    def rewards(self, prompt: Turns, responses: Sequence[Turns]) -> list[float | None]:
        """A scalar reward model's reward for each response, or None where the call failed."""
        if isinstance(responses, str):
            raise RubricRMError("rewards needs a list of responses.")
        return [each.reward for each in run_sync(gather(self.ask_reward(prompt, response) for response in responses))]

    async def ask_reward(self, prompt: Turns | Prompt, response: Turns) -> Completion:
        """One call to a scalar reward model, which is remembered. The completion has a `reward` or a `failure`."""
        if not self.is_scalar:
            raise RubricRMError(f"{self.name} is no scalar reward model. Use compare, or best_of.")
        asked = prompt if isinstance(prompt, Prompt) else Prompt.of(prompt)
        return (await self.score(asked, as_messages(response, "assistant", "response"))).completion

    async def ask(
        self, pair: Pair, *, vote: int = 0, prefill: str = "", probabilities: bool = False
    ) -> tuple[Judgment, Completion]:
        """The judgment of `pair` in the order given, and the completion that it was read from.

        That is one call, and for a shared-rubric judge one more for each new prompt. A scalar reward model takes one
        for each new response. `prefill` begins the output, and `probabilities` asks for `Completion.chance_of_a`.
        """
        decision = await self.decide(pair, vote=vote, prefill=prefill, probabilities=probabilities)
        return decision.judgment, decision.completion

    async def decide(self, pair: Pair, *, vote: int = 0, prefill: str = "", probabilities: bool = False) -> Decision:
        """`ask`, with the count of calls and the scores for a tournament. Each kind of judge has its own."""
        first = None
        if pair.rubric is None and self.shares_rubric:
            first = await self.answer(WriteRubric(self.format, pair, self.principle))
            if first.value is None:
                failed = Judgment(failure=first.named_failure, flaw="missing_rubric", text=first.completion.full_text)
                return Decision.of(failed, first)
            pair = replace(pair, rubric=first.value)
        question = ComparePair(self.format, pair, self.principle, prefill, probabilities)
        answer = await self.answer(question, vote=vote)
        judgment = answer.value or self._failed(question, answer)
        probability = answer.completion.chance_of_a if probabilities else None
        return Decision.of(judgment, answer.after(first) if first else answer, probability)

    async def write_scores(self, pair: Pair, vote: int, defaults: tuple[float, float]) -> Decision:
        """For a judge that `writes_scores`: they are the decision's value, whether or not they make a verdict."""
        answer = await self.answer(ScorePair(self.format, pair, self.principle, defaults=defaults), vote=vote)
        if answer.value is None:
            return Decision.of(Judgment(failure=answer.named_failure), answer)
        return Decision(**vars(answer), judgment=judgment_by_gap(answer.value[0] - answer.value[1]))

    async def score(self, prompt: Prompt, response: Sequence[Message]) -> Answer[float]:
        """One response's own score, from a judge that `scores_responses`."""
        raise RubricRMError(f"{self.name} compares responses, and gives none a score of its own.")

    def chance(self, gap: float) -> float:
        """The share of a win that a gap between two scores stands for. A tournament's scores run from 1 to 5."""
        return (1 + min(max(gap / 4, -1.0), 1.0)) / 2

    def probability_of(self, a: Answer[float], b: Answer[float]) -> float | None:
        """The probability that the first of two responses from `score` is the better, if the judge has one."""
        return None

    async def write_rubric(
        self, pair: Pair, *, principle: str | None = None, sampling: Sampling | None = None, vote: int = 0
    ) -> tuple[str | None, Completion]:
        """The first stage, which is remembered: the rubric for the pair's conversation, or None if it is unreadable."""
        if not self.shares_rubric:
            raise RubricRMError(f"The format {self.format.name} has no separate rubric stage. Use shared-rubric.")
        writer = self.using(sampling=sampling or self.sampling)
        answer = await writer.answer(WriteRubric(self.format, pair, principle), vote=vote)
        return answer.value, answer.completion

    def messages(self, pair: Pair, principle: str | None = None) -> list[dict[str, str]]:
        """The chat that this judge is shown for `pair`."""
        return self.format.chat(pair, self.client.special_tokens(), principle)

    def read(self, completion: Completion, messages: Sequence[Mapping[str, Any]], prefill: str = "") -> Judgment:
        """The judgment in the reply to `messages`."""
        return read_judgment(self.format, completion, shown_text(completion, messages), prefill)

    @property
    def shares_rubric(self) -> bool:
        """Whether the format has two stages, of which the first writes one rubric for all of a prompt's pairs."""
        return self.format.writes_rubric_first

    @property
    def writes_scores(self) -> bool:
        return self.writes and isinstance(self.format, GenRMFormat)

    @property
    def reads_rubric(self) -> bool:
        return self.format.reads_rubric

    @property
    def reads_reference(self) -> bool:
        return self.format.reads_reference

    @property
    def needs_rubric(self) -> bool:
        return "rubric" in self.format.needs

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"format": self.format.name, "prompt_hash": self.format.prompt_hash}

    def guidance(self, fallback: Any = None, *, withheld: bool = False) -> Guidance:
        """What a reader should take from each row for this judge. `fallback` is the rubric for rows without one."""
        from rubric_rm.readers.rubrics import Guidance  # a rollout worker reads no file

        guidance = replace(Guidance.for_format(self.format), withheld=withheld)
        name = f"the judge {self.name}" if self.format.name == "own" else guidance.judge
        return replace(guidance, judge=name, fallback=fallback)

    def check(self, prompt: Prompt | Pair) -> None:
        """Raise if the judge cannot be shown all of `prompt`, or needs more."""
        self.check_rubric(prompt.rubric)
        if prompt.reference is not None and not self.reads_reference:
            raise self._takes_no("reference")
        for name in self.format.needs:
            if not getattr(prompt, name):
                raise RubricRMError(f"The format {self.format.name} needs a {name}, and none was given. Give one.")
        if prompt.images and not self.reads_images:
            raise RubricRMError(f"{self.name} is a scalar reward model, and is shown no images. Use another judge.")

    def check_rubric(self, rubric: str | None) -> None:
        """Raise if a rubric is given and the format has no place for one."""
        if rubric is not None and not self.reads_rubric:
            raise self._takes_no("rubric")

    def check_votes(self, votes: int) -> None:
        """Raise for fewer than one vote, and warn where several would all be the same."""
        require_at_least("--votes", votes, 1)
        if votes > 1 and self.scores_responses:
            warnings.warn("This judge scores each response once, so votes add nothing.", stacklevel=3)
        elif votes > 1 and self.writes and not self.sampling.temperature:
            warnings.warn("At temperature 0 every vote is likely to be the same. Raise the temperature.", stacklevel=3)

    def __repr__(self) -> str:
        return f"Judge({self.client.name!r}, format={self.format.name!r})"

    def _failed(self, question: ComparePair, answer: Answer[Judgment]) -> Judgment:
        """A reply without a verdict still has a rubric, reasoning and a flaw to show."""
        if answer.named_failure not in (Failure.UNPARSABLE, Failure.TRUNCATED):
            return Judgment(failure=answer.named_failure, text=question.prefill + answer.completion.full_text)
        return self.read(answer.completion, question.messages(self.client.special_tokens()), question.prefill)

    def _takes_no(self, what: str) -> RubricRMError:
        remedy = f"Put {{{what}}} in the template" if self.format.name == "custom" else "Use a format such as rubric"
        return RubricRMError(f"The format {self.format.name} takes no {what} from outside. {remedy}, or leave it out.")

    def _prompt(self, prompt: Turns, images: Sequence[Any], rubric: Any, reference: str | None) -> Prompt:
        text = rubric if isinstance(rubric, str | None) else rubric_text(rubric)
        self.check(asked := Prompt.of(prompt, images, text, reference))
        return asked


def _format_of(client: Client, format: str | Format | None) -> Format:
    if format == "criteria" and isinstance(recorded := client.recorded_format(), CriteriaFormat):
        return recorded  # a trained grader is asked in its own mode
    return get_format(format or client.recorded_format() or "rubric")
