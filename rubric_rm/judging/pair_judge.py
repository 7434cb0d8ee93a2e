"""All that evaluation, ranking, probing and serving need from a judge."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Protocol

from rubric_rm.clients import Completion
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Judgment
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import SCALAR


class PairJudge(Protocol):
    """`Judge` is one. So is any object with a `name` and an `ask`."""

    @property
    def name(self) -> str:
        """Saved judgments are taken up again under the same name, so change it when the judge changes."""

    async def ask(self, pair: Pair, *, vote: int = 0) -> tuple[Judgment, Completion]:
        """The judgment of `pair` in the order given, and what it cost. Calls that differ in `vote` are resamples."""


@dataclass(frozen=True)
class JudgeTraits:
    """What a judge may say of itself beyond its name, in the attribute `_traits`.

    It `reads_rubric` if it is shown `Pair.rubric`, `needs_rubric` if it cannot do without, and `shares_rubric` if it
    writes one first for a prompt that has none. The same goes for a reference.
    """

    identity: str
    format: str = "own"
    prompt_hash: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)
    concurrency: int = 32
    shares_rubric: bool = False
    reads_rubric: bool = False
    reads_reference: bool = False
    needs_rubric: bool = False
    needs_reference: bool = False

    @property
    def is_scalar(self) -> bool:
        return self.format == SCALAR.name

    def check_rubric(self, rubric: str | None) -> None:
        if rubric is not None and not self.reads_rubric:
            raise self._refusal("rubric")

    def check_reference(self, reference: str | None) -> None:
        if reference is not None and not self.reads_reference:
            raise self._refusal("reference")

    def _refusal(self, what: str) -> RubricRMError:
        remedy = f"Put {{{what}}} in the template" if self.format == "custom" else "Use a format such as rubric"
        return RubricRMError(f"The format {self.format} takes no {what} from outside. {remedy}, or leave it out.")


def traits_of(judge: PairJudge) -> JudgeTraits:
    if not (isinstance(getattr(judge, "name", 0), str) and inspect.iscoroutinefunction(getattr(judge, "ask", 0))):
        raise RubricRMError(f"{judge!r:.100} is no judge. Give it a `name`, and `async def ask(self, pair, vote=0)`.")
    return getattr(judge, "_traits", None) or JudgeTraits(judge.name)


async def ask(
    judge: PairJudge, pair: Pair, *, vote: int = 0, probabilities: bool = False
) -> tuple[Judgment, Completion]:
    """`judge.ask`. With `probabilities`, a language model is also asked for `Completion.chance_of_a`.

    Any other judge gives that unasked, or not at all.
    """
    asks = probabilities and getattr(judge, "_asks_for_logprobs", False)
    return await judge.ask(pair, vote=vote, **({"probabilities": True} if asks else {}))
