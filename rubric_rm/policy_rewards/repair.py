"""After a comparison fails: which response is to blame, and the comparisons that the others still need."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rubric_rm.core.episode import Episode
from rubric_rm.core.pair import Failure
from rubric_rm.formats.render import render_response
from rubric_rm.judging.asking import Answer
from rubric_rm.judging.schedules import Graded, Match
from rubric_rm.judging.tournament import Standings, Tournament
from rubric_rm.policy_rewards.calls import NO_ANSWER

_OVERFLOW = Failure.CONTEXT_OVERFLOW.value
# A judge that often fails by itself must be unlikelier than this to have failed on one response every time.
_CHANCE = 0.01
_MOST_CONTROLS = 2


class Repair:
    """Further calls after a failed comparison. They show whose doing it was, and doubt blames nobody.

    Equal responses count as one. A response is sound if it has been in a comparison that worked.
    """

    def __init__(self, tournament: Tournament, responses: list[Episode], standings: Standings) -> None:
        self._tournament, self._standings = tournament, standings
        self._texts, played = list(map(render_response, responses)), standings.matches
        first_places: dict[str, int] = {}
        self._first = [first_places.setdefault(text, place) for place, text in enumerate(self._texts)]
        self._results = [(self._first[i], self._first[j], answer) for (i, j, _), answer in played.items()]
        self._pass = max((match.judge_pass for match in played), default=0)
        self.further: dict[Match, Answer[Any]] = {}

    async def at_fault(self) -> dict[int, str]:
        """The places of the responses that the judge fails on while it works without them, each with the failure."""
        if not any(_is_text_failure(answer) and answer.calls for _, _, answer in self._results):
            return {}
        blamed = dict.fromkeys(await self._too_long(), _OVERFLOW)
        blamed |= await self._unjudgeable(set(blamed))
        return {place: blamed[first] for place, first in enumerate(self._first) if first in blamed}

    async def comparisons(self, *, in_both_orders: bool) -> list[Graded]:
        """The schedule's, and further ones for a response that it left with none.

        Beside a gap in a circle a response is shown on one side only. `in_both_orders` keeps that from counting.
        """
        kept = self._standings.comparisons
        scored = {place for graded in kept for place in graded[:2]}
        further = (Graded(*match, *answer.value) for match, answer in self.further.items() if answer.value)
        kept = [*kept, *(each for each in further if each[0] != each[1] and not scored >= set(each[:2]))]
        if not in_both_orders:
            return kept
        tried = {each[:2] for each in (*kept, *self._standings.matches)}
        mirrored = list(dict.fromkeys((j, i) for i, j, *_ in kept if (j, i) not in tried))
        answers = await self._ask(mirrored)
        kept += [
            Graded(*pair, self._pass, *each.value) for pair, each in zip(mirrored, answers, strict=True) if each.value
        ]
        orders = {graded[:2] for graded in kept}
        return [graded for graded in kept if graded[1::-1] in orders]

    async def _too_long(self) -> set[int]:
        """Those that take over half of the room, so that two of their length do not fit. Only the judge can count."""
        suspects = sorted({place for i, j, answer in self._results if answer.failure == _OVERFLOW for place in (i, j)})
        answers = await self._ask((place, place) for place in suspects)
        too_long = {place for place, answer in zip(suspects, answers, strict=True) if answer.failure == _OVERFLOW}
        return too_long if self._sound() - too_long else set()  # else the prompt leaves no room for any

    async def _unjudgeable(self, too_long: set[int]) -> dict[int, str]:
        """Those that fail beside sound responses too. The rest get from that the comparison that they lacked."""
        failed = {place for i, j, answer in self._results if _is_text_failure(answer) for place in (i, j)}
        suspects = failed - too_long - self._compared()
        if suspects and not self._sound() - too_long:
            await self._look_for_a_sound_one(sorted(suspects))
            suspects -= self._compared()
        if not suspects or not (sound := self._sound() - too_long):
            return {}
        by_length = sorted(sound - suspects or sound, key=lambda place: (len(self._texts[place]), place))
        controls = by_length[: 1 if sound <= suspects else _MOST_CONTROLS]
        if not (suspects := suspects - set(controls)):
            return {}
        # A pair that has worked is asked again beside them, in case the judge has broken down since.
        known_pair = next((i, j) for i, j, answer in self._results if is_judged(answer) and controls[0] in (i, j))
        trials = [order for pair in itertools.product(sorted(suspects), controls) for order in (pair, pair[::-1])]
        if not is_judged((await self._ask([*trials, known_pair]))[-1]):
            return {}
        suspects -= self._sound()
        others = [answer for i, j, answer in self._results if answer.calls and not {i, j} & (suspects | too_long)]
        own_rate = sum(_is_text_failure(answer) for answer in others) / max(len(others), 1)
        blamed = {}
        for place in suspects:
            # By pair, since a greedy judge that is shown the same again adds no evidence.
            outcomes = {(i, j): answer for i, j, answer in self._results if place in (i, j)}
            failures = [answer.failure for answer in outcomes.values() if _is_text_failure(answer)]
            is_tried = all(_is_text_failure(outcomes[pair]) for pair in trials if place in pair)
            if is_tried and own_rate ** len(failures) < _CHANCE:
                blamed[place] = str(failures[-1])
        return blamed

    async def _look_for_a_sound_one(self, suspects: list[int]) -> None:
        """Try pairs that have not met, shortest first, and then each beside itself, which a lone sound one needs."""
        met = {frozenset((i, j)) for i, j, _ in self._results}
        unmet = [pair for pair in itertools.combinations(suspects, 2) if frozenset(pair) not in met]
        await self._ask(sorted(unmet, key=lambda pair: sum(len(self._texts[place]) for place in pair))[: len(suspects)])
        if not self._sound():
            await self._ask((place, place) for place in suspects if frozenset([place]) not in met)

    async def _ask(self, pairs: Iterable[tuple[int, int]]) -> Sequence[Answer[Any]]:
        self._pass += 1
        matches = [Match(first, second, self._pass) for first, second in pairs]
        answers = await self._tournament.play(matches)
        self.further.update(zip(matches, answers, strict=True))
        self._results += [(i, j, answer) for (i, j, _), answer in zip(matches, answers, strict=True)]
        return answers

    def _sound(self) -> set[int]:
        return {place for i, j, answer in self._results if is_judged(answer) for place in (i, j)}

    def _compared(self) -> set[int]:
        return {place for i, j, answer in self._results if is_judged(answer) and i != j for place in (i, j)}


def is_judged(answer: Answer[Any]) -> bool:
    """Equal texts tie without a call, which shows nothing."""
    return answer.value is not None and answer.calls > 0


def _is_text_failure(answer: Answer[Any]) -> bool:
    return answer.failure is not None and answer.failure not in NO_ANSWER
