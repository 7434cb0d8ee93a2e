"""A format plus a client: the judge that users call."""

from __future__ import annotations

import asyncio
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Annotated, Any

from rubric_rm.clients import Client, Completion, Sampling, load_client
from rubric_rm.clients.base import DEFAULT_MAX_NEW_TOKENS, require_at_least
from rubric_rm.clients.loop import on_client_loop, run_sync
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.pair import Pair, Prompt, Turns, as_messages
from rubric_rm.core.rubric import rubric_text
from rubric_rm.formats import Format, get_format
from rubric_rm.formats.builtin.scalar import ScalarFormat
from rubric_rm.formats.builtin.shared_rubric import SharedRubricFormat
from rubric_rm.judging.asking import Asker
from rubric_rm.judging.comparison import Best, Comparison, compare, knockout
from rubric_rm.judging.pair_judge import JudgeTraits
from rubric_rm.judging.prompting import pair_messages, pair_request, read_judgment, write_rubric
from rubric_rm.judging.scalar import ask_reward, judge_by_rewards


class Judge:
    """Compares two responses.

    >>> judge = Judge.load("http://localhost:8000/v1")
    >>> judge.compare("What is 7 x 8?", "54", "56").verdict
    'B'
    """

    _asks_for_logprobs = True

    def __init__(self, client: Client, format: str | Format | None = None, sampling: Sampling | None = None) -> None:
        self.client = client
        self.format = get_format(format or client.recorded_format() or "rubric")
        self.sampling = sampling or Sampling()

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
        """Load a model folder, a hub id or an OpenAI-compatible base URL.

        `format` defaults to the one recorded with the model, else `rubric`. A scalar reward model is recognised, and
        needs none. `model` names the model on a server that has several. `client_options` are those of
        `rubric_rm.clients.load_client`, such as `concurrency` and `cache`.
        """
        sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
        chosen = get_format(format) if format else None
        return cls(load_client(judge, model=model, **client_options), chosen, sampling)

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
        return run_sync(compare(self, pair, both_orders, votes, probabilities=probabilities, all_votes=all_votes))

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
        # All the work moves to the clients' loop: split between two threads, it would contend for the interpreter.
        work = compare(self, pair, both_orders, votes, probabilities=probabilities, all_votes=all_votes)
        return await on_client_loop(work)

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
        return await on_client_loop(knockout(self, self._prompt(prompt, images, rubric, reference), responses))

    def rewards(self, prompt: Turns, responses: Sequence[Turns]) -> list[float | None]:
        """A scalar reward model's reward for each response, or None where the call failed."""
        if isinstance(responses, str):
            raise RubricRMError("rewards needs a list of responses.")

        async def ask_all() -> list[Completion]:
            return await asyncio.gather(*(self.ask_reward(prompt, response) for response in responses))

        return [completion.reward for completion in run_sync(ask_all())]

    async def ask_reward(self, prompt: Turns | Prompt, response: Turns) -> Completion:
        """One call to a scalar reward model, which is remembered. The completion has a `reward` or a `failure`."""
        if not self.is_scalar:
            raise RubricRMError(f"{self.name} is no scalar reward model. Use compare, or best_of.")
        asked = prompt if isinstance(prompt, Prompt) else Prompt.of(prompt)
        return await ask_reward(self._asker, asked, as_messages(response, "assistant", "response"))

    async def ask(
        self, pair: Pair, *, vote: int = 0, prefill: str = "", probabilities: bool = False
    ) -> tuple[Judgment, Completion]:
        """The judgment of `pair` in the order given, and the completion that it was read from.

        That is one call, and for a shared-rubric judge one more for each new prompt. A scalar reward model takes one
        for each new response. `prefill` begins the output, and `probabilities` asks for `Completion.chance_of_a`.
        """
        if self.is_scalar:
            asked = Prompt(pair.conversation, pair.images)
            return judge_by_rewards(*await asyncio.gather(*(self.ask_reward(asked, side) for side in (pair.a, pair.b))))
        first = None
        if pair.rubric is None and self.shares_rubric:
            rubric, first = await self.write_rubric(pair)
            if rubric is None:
                failure = first.failure or Failure.UNPARSABLE
                return Judgment(failure=failure, flaw="missing_rubric", text=first.full_text), first
            pair = replace(pair, rubric=rubric)
        request = pair_request(
            self.client, self.format, pair, self.sampling, vote=vote, probabilities=probabilities, prefill=prefill
        )
        answer = await self._asker.ask(lambda: request, lambda reply: self.read(reply, request.messages, prefill))
        judgment = answer.value or self.read(answer.completion, request.messages, prefill)
        return judgment, answer.completion.after(first) if first else answer.completion

    @property
    def client(self) -> Client:
        """The back end that runs the model. It may be replaced."""
        return self._asker.client

    @client.setter
    def client(self, client: Client) -> None:
        self._asker = Asker(client)

    @cached_property
    def name(self) -> str:
        """What messages and reports call this judge."""
        return self.client.name

    @property
    def is_scalar(self) -> bool:
        """Whether this is a reward model, which gives each response a number and writes nothing."""
        return isinstance(self.format, ScalarFormat)

    @property
    def shares_rubric(self) -> bool:
        """Whether the format has two stages, of which the first writes one rubric for all of a prompt's pairs."""
        return isinstance(self.format, SharedRubricFormat)

    async def write_rubric(
        self, pair: Pair, *, principle: str | None = None, sampling: Sampling | None = None, vote: int = 0
    ) -> tuple[str | None, Completion]:
        """The first stage, which is remembered: the rubric for the pair's conversation, or None if it is unreadable."""
        if not self.shares_rubric:
            raise RubricRMError(f"The format {self.format.name} writes no rubric apart. Use shared-rubric.")
        answer = await write_rubric(self._asker, self.format, pair, sampling or self.sampling, principle, vote)
        return answer.value, answer.completion

    def messages(self, pair: Pair, principle: str | None = None) -> list[dict[str, str]]:
        """The chat that this judge is shown for `pair`."""
        return pair_messages(self.client, self.format, pair, principle)

    def read(self, completion: Completion, messages: Sequence[Mapping[str, Any]], prefill: str = "") -> Judgment:
        """The judgment in the reply to `messages`."""
        return read_judgment(self.format, completion, messages, prefill)

    def check_rubric(self, rubric: str | None) -> None:
        """Raise if a rubric is given and the format has no place for one."""
        if rubric is not None and not self.format.reads_rubric:
            self._traits.check_rubric(rubric)

    def check_votes(self, votes: int) -> None:
        """Raise for fewer than one vote, and warn where several would all be the same."""
        require_at_least("--votes", votes, 1)
        if votes > 1 and self.is_scalar:
            warnings.warn("A scalar reward model says the same every time, so votes add nothing.", stacklevel=3)
        elif votes > 1 and not self.sampling.temperature:
            warnings.warn("At temperature 0 every vote is likely to be the same. Raise the temperature.", stacklevel=3)

    def close(self) -> None:
        """Free the connections or the weights."""
        self.client.close()

    def __enter__(self) -> Judge:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Judge({self.client.name!r}, format={self.format.name!r})"

    @property
    def _traits(self) -> JudgeTraits:
        client, format = self.client, self.format
        return JudgeTraits(
            client.identity,
            format.name,
            format.prompt_hash,
            {} if self.is_scalar else asdict(self.sampling),
            client.concurrency,
            shares_rubric=self.shares_rubric,
            reads_rubric=format.reads_rubric,
            reads_reference=format.reads_reference,
            needs_rubric="rubric" in format._needs,
            needs_reference="reference" in format._needs,
        )

    def _prompt(self, prompt: Turns, images: Sequence[Any], rubric: Any, reference: str | None) -> Prompt:
        self.check_rubric(rubric)
        if reference is not None and not self.format.reads_reference:
            self._traits.check_reference(reference)
        text = rubric if isinstance(rubric, str | None) else rubric_text(rubric)
        return Prompt.of(prompt, images, text, reference)
