"""Puts together cohorts whose members arrive one request at a time."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from statistics import fmean

from rubric_rm.core.pair import Prompt
from rubric_rm.policy_rewards.cohort.judging import Cohort, CohortJudge
from rubric_rm.policy_rewards.cohort.rewards import CohortRewards
from rubric_rm.policy_rewards.cohort.scalar import ScalarCohort
from rubric_rm.policy_rewards.responses import Response
from rubric_rm.serving.admission import Admission, Refusal

# How long a reward waits for a caller that hung up. OpenRLHF tries again after one second.
_UNCLAIMED_S = 30


@dataclass(frozen=True)
class Arrival:
    """Arrivals with equal `asked`, `principle` and `scope` belong together.

    `rollout` is the sender's own number for this sample, where it has one. In a group that `is_named` by its sender,
    no two samples have the same number.
    """

    asked: Prompt
    principle: str | None
    scope: Hashable
    response: Response
    rollout: int | None = None
    is_named: bool = False

    @property
    def key(self) -> Hashable:
        return self.asked, self.principle, self.scope


@dataclass(eq=False)
class _Member:
    arrival: Arrival
    gathering: _Gathering
    seat: int
    callers: int = 0


@dataclass(eq=False)
class _Gathering:
    key: Hashable
    cohort: Cohort | ScalarCohort
    free_seats: list[int]
    timer: asyncio.TimerHandle = field(init=False)
    members: dict[int, _Member] = field(default_factory=dict)
    judged_seats: list[int] = field(default_factory=list)
    # Holds an error as a value, since there may be no caller left to raise it to.
    result: asyncio.Future[CohortRewards | Exception] = field(default_factory=asyncio.Future)


class Gatherer:
    """A cohort is judged once it is full, or else `cohort_timeout_s` after its first member came.

    From then on its key is free for the next cohort. Use it on the clients' loop only.
    """

    def __init__(self, judge: CohortJudge, admission: Admission, on_judged: Callable[[CohortRewards], None]) -> None:
        self._judge, self._admission, self._on_judged = judge, admission, on_judged
        self._size = judge.config.num_rollouts_per_prompt
        self._open: dict[Hashable, _Gathering] = {}
        self._unanswered: dict[Arrival, list[_Member]] = {}
        self._short_means: dict[int, float] = {}
        self._judging: set[asyncio.Task[None]] = set()
        self._draining = False

    async def join(self, arrival: Arrival) -> tuple[CohortRewards, int]:
        """The rewards of the arrival's cohort, and its place among them. Cancelling this keeps its seat for a retry."""
        member = self._earlier_try(arrival) or self._seat(arrival)
        gathering = member.gathering
        member.callers += 1
        members = gathering.members.values()
        if self._draining or (not gathering.free_seats and all(other.callers for other in members)):
            self._close(gathering)
        try:
            result = await asyncio.shield(gathering.result)
        finally:
            member.callers -= 1
            if gathering.result.done():
                self._forget(member)
        if isinstance(result, Exception):
            raise result
        return result, gathering.judged_seats.index(member.seat)

    def drain(self) -> None:
        """Wait for no more members."""
        self._draining = True
        for gathering in list(self._open.values()):
            self._close(gathering)

    @property
    def open_cohorts(self) -> int:
        return len(self._open)

    def _earlier_try(self, arrival: Arrival) -> _Member | None:
        """Siblings can be word for word the same, so an unnumbered arrival is a retry only if its twin has hung up."""
        twins = self._unanswered.get(arrival, ())
        return next((twin for twin in twins if arrival.rollout is not None or not twin.callers), None)

    def _seat(self, arrival: Arrival) -> _Member:
        gathering = self._open.get(arrival.key) or self._start(arrival)
        seat = self._seat_for(arrival, gathering)
        member = gathering.members[seat] = _Member(arrival, gathering, seat)
        self._unanswered.setdefault(arrival, []).append(member)
        gathering.cohort.seat(seat, arrival.response)
        return member

    def _seat_for(self, arrival: Arrival, gathering: _Gathering) -> int:
        members, free = gathering.members.values(), gathering.free_seats
        # A rollout that was generated again stands in for its first version, and must not be compared with it.
        number = arrival.rollout
        first = None if number is None else next((one for one in members if one.arrival.rollout == number), None)
        if first and first.callers and arrival.is_named:
            raise Refusal(
                409,
                f"Rollout {number} of this group is waiting already, with another response. To try the group again, "
                "raise `_ng_group_attempt` for all its members.",
            )
        gone = first if first and not first.callers else None
        if gone or not free:
            gone = gone or next(member for member in members if not member.callers)
            self._forget(gone)
            return gone.seat
        seat = number % self._size if number is not None and number % self._size in free else free[-1]
        free.remove(seat)
        return seat

    def _start(self, arrival: Arrival) -> _Gathering:
        self._admission.enter(self._size)  # for all its members at once, so that a cohort under way is never starved
        cohort = self._judge._open(arrival.asked, self._size, arrival.principle)
        # Short responses arrive first. Seated in that order, each would meet only responses of its own length.
        gathering = _Gathering(arrival.key, cohort, random.sample(range(self._size), self._size))
        gathering.timer = asyncio.get_running_loop().call_later(
            self._judge.config.cohort_timeout_s, self._close, gathering
        )
        self._open[arrival.key] = gathering
        return gathering

    def _close(self, gathering: _Gathering) -> None:
        if self._open.get(gathering.key) is not gathering:
            return
        del self._open[gathering.key]
        gathering.timer.cancel()
        task = asyncio.create_task(self._finish(gathering))
        self._judging.add(task)
        task.add_done_callback(self._judging.discard)

    async def _finish(self, gathering: _Gathering) -> None:
        gathering.judged_seats = sorted(gathering.members)
        try:
            rewards = self._fair_to_stragglers(gathering, await gathering.cohort.rewards())
            self._on_judged(rewards)
            gathering.result.set_result(rewards)
        except Exception as error:
            gathering.result.set_result(error)
        finally:
            self._admission.leave(self._size)
        for member in gathering.members.values():
            if not member.callers:
                asyncio.get_running_loop().call_later(_UNCLAIMED_S, self._forget, member)
        # Members point back here. Left as a cycle, a whole batch would stay in memory until a rare full collection.
        gathering.members.clear()

    def _fair_to_stragglers(self, gathering: _Gathering, result: CohortRewards) -> CohortRewards:
        """A response that is left alone gets the mean of the short cohort before it, which is likely to be its own."""
        key = hash(gathering.key)
        if len(result.rewards) == 1 and key in self._short_means:
            return replace(result, rewards=[self._short_means[key]])
        if result.comparisons and len(result.rewards) < self._size:
            self._short_means[key] = fmean(result.rewards)
            kept_s = 3 * self._judge.config.cohort_timeout_s
            asyncio.get_running_loop().call_later(kept_s, self._short_means.pop, key, None)
        return result

    def _forget(self, member: _Member) -> None:
        twins = self._unanswered.get(member.arrival, [])
        if member in twins:
            twins.remove(member)
            if not twins:
                del self._unanswered[member.arrival]
