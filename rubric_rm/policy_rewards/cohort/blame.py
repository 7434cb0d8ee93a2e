"""Whether a failed comparison is a response's doing or the judge's. Further calls decide, and doubt blames nobody."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import combinations, product
from typing import Any

from rubric_rm.core.judgment import Failure
from rubric_rm.judging.asking import Answer
from rubric_rm.judging.schedules import Match
from rubric_rm.policy_rewards.calls import TEXT_FAILURES

Answers = Mapping[Match, Answer[Any]]
_OVERFLOW = Failure.CONTEXT_OVERFLOW.value
# A judge that often fails by itself must be unlikelier than this to have failed on one response every time.
_CHANCE = 0.01
_MOST_WITNESSES = 2


class Inquiry:
    """`texts` are the cohort's answers, and `play` has the judge compare them. Equal texts count as one response."""

    def __init__(
        self, texts: Sequence[str], played: Answers, play: Callable[[list[Match]], Awaitable[list[Answer[Any]]]]
    ) -> None:
        self._texts, self._play = texts, play
        first_places: dict[str, int] = {}
        self._first = [first_places.setdefault(text, place) for place, text in enumerate(texts)]
        self._results = [(self._first[i], self._first[j], answer) for (i, j, _), answer in played.items()]
        self._pass = max((match.judge_pass for match in played), default=0)
        # Every call that the inquiry made.
        self.further: dict[Match, Answer[Any]] = {}

    async def at_fault(self) -> dict[int, str]:
        """The places of the responses that the judge fails on while it works without them, each with the failure."""
        blamed = dict.fromkeys(await self._too_long(), _OVERFLOW)
        blamed |= await self._unjudgeable(set(blamed))
        return {place: blamed[first] for place, first in enumerate(self._first) if first in blamed}

    async def _too_long(self) -> set[int]:
        """Those that take over half of the room, so that two of their length do not fit. Only the judge can count."""
        suspects = sorted({place for i, j, answer in self._results if answer.failure == _OVERFLOW for place in (i, j)})
        answers = await self._ask((place, place) for place in suspects)
        too_long = {place for place, answer in zip(suspects, answers, strict=True) if answer.failure == _OVERFLOW}
        return too_long if self._sound() - too_long else set()  # else the prompt leaves no room for any

    async def _unjudgeable(self, too_long: set[int]) -> dict[int, str]:
        """Those that fail beside sound responses too. The rest get from that the comparison that they lacked."""
        failed = {place for i, j, answer in self._results if answer.failure in TEXT_FAILURES for place in (i, j)}
        suspects = failed - too_long - self._compared()
        if suspects and not self._sound() - too_long:
            await self._look_for_a_sound_one(sorted(suspects))
            suspects -= self._compared()
        if not suspects or not (sound := self._sound() - too_long):
            return {}
        by_length = sorted(sound - suspects or sound, key=lambda place: (len(self._texts[place]), place))
        witnesses = by_length[: 1 if sound <= suspects else _MOST_WITNESSES]
        if not (suspects := suspects - set(witnesses)):
            return {}
        # A pair that has worked is asked again beside them, in case the judge has broken down since.
        control = next((i, j) for i, j, answer in self._results if _is_judged(answer) and witnesses[0] in (i, j))
        trials = [order for pair in product(sorted(suspects), witnesses) for order in (pair, pair[::-1])]
        if not _is_judged((await self._ask([*trials, control]))[-1]):
            return {}
        suspects -= self._sound()
        others = [answer for i, j, answer in self._results if answer.calls and not {i, j} & (suspects | too_long)]
        own_rate = sum(answer.failure in TEXT_FAILURES for answer in others) / max(len(others), 1)
        blamed = {}
        for place in suspects:
            # By pair, since a greedy judge that is shown the same again adds no evidence.
            outcomes = {(i, j): answer.failure for i, j, answer in self._results if place in (i, j)}
            failures = [failure for failure in outcomes.values() if failure in TEXT_FAILURES]
            is_tried = all(outcomes[pair] in TEXT_FAILURES for pair in trials if place in pair)
            if is_tried and own_rate ** len(failures) < _CHANCE:
                blamed[place] = str(failures[-1])
        return blamed

    async def _look_for_a_sound_one(self, suspects: list[int]) -> None:
        """Try pairs that have not met, shortest first, and then each beside itself, which a lone sound one needs."""
        met = {frozenset((i, j)) for i, j, _ in self._results}
        unmet = [pair for pair in combinations(suspects, 2) if frozenset(pair) not in met]
        await self._ask(sorted(unmet, key=lambda pair: sum(len(self._texts[place]) for place in pair))[: len(suspects)])
        if not self._sound():
            await self._ask((place, place) for place in suspects if frozenset([place]) not in met)

    async def _ask(self, pairs: Iterable[tuple[int, int]]) -> list[Answer[Any]]:
        self._pass += 1
        matches = [Match(first, second, self._pass) for first, second in pairs]
        answers = await self._play(matches) if matches else []
        self.further.update(zip(matches, answers, strict=True))
        self._results += [(i, j, answer) for (i, j, _), answer in zip(matches, answers, strict=True)]
        return answers

    def _sound(self) -> set[int]:
        return {place for i, j, answer in self._results if _is_judged(answer) for place in (i, j)}

    def _compared(self) -> set[int]:
        return {place for i, j, answer in self._results if _is_judged(answer) and i != j for place in (i, j)}


def _is_judged(answer: Answer[Any]) -> bool:
    """Equal texts tie without a call, which shows nothing."""
    return answer.value is not None and answer.calls > 0
