"""Puts together groups whose members arrive one request at a time."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean

from rubric_rm.core.episode import Episode
from rubric_rm.judging.tournament import Tournament
from rubric_rm.policy_rewards.base import Task
from rubric_rm.policy_rewards.groups import CohortJudge, CohortRewards
from rubric_rm.serving.wire import Refusal

# How long a reward waits for a caller that hung up. OpenRLHF tries again after one second.
_UNCLAIMED_S = 30


class Admission:
    """Counts the responses that are waiting for a reward."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0

    def enter(self, responses: int) -> None:
        if self.held + responses > self.limit:
            raise Refusal(429, f"The queue of {self.limit} responses is full. Try again, or raise --max-queue.")
        self.held += responses

    def leave(self, responses: int) -> None:
        self.held -= responses

    @contextmanager
    def holding(self, responses: int) -> Iterator[None]:
        self.enter(responses)
        try:
            yield
        finally:
            self.leave(responses)


@dataclass(frozen=True)
class Arrival:
    """Arrivals with equal `task` and `scope` belong together.

    `rollout` is the sender's own number for this sample, where it has one. In a group that `is_named` by its sender,
    no two samples have the same number.
    """

    task: Task
    scope: Hashable
    response: Episode
    rollout: int | None = None
    is_named: bool = False

    @property
    def key(self) -> Hashable:
        return self.task, self.scope


@dataclass(eq=False)
class _Member:
    arrival: Arrival
    gathering: _Gathering
    index: int
    callers: int = 0


@dataclass(eq=False)
class _Gathering:
    key: Hashable
    task: Task
    tournament: Tournament
    free_indices: list[int]
    timer: asyncio.TimerHandle = field(init=False)
    members: dict[int, _Member] = field(default_factory=dict)
    judged_indices: list[int] = field(default_factory=list)
    # Holds an error as a value, since there may be no caller left to raise it to.
    result: asyncio.Future[CohortRewards | Exception] = field(default_factory=asyncio.Future)


class Gatherer:
    """A group is judged once it is full, or else `cohort_timeout_s` after its first member came.

    From then on its key is free for the next group. Use it on the clients' loop only.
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
        """The rewards of the arrival's group, and its place among them. Cancelling this keeps its place for a retry."""
        member = self._earlier_try(arrival) or self._add(arrival)
        gathering = member.gathering
        member.callers += 1
        members = gathering.members.values()
        if self._draining or (not gathering.free_indices and all(other.callers for other in members)):
            self._close(gathering)
        try:
            result = await asyncio.shield(gathering.result)
        finally:
            member.callers -= 1
            if gathering.result.done():
                self._forget(member)
        if isinstance(result, Exception):
            raise result
        return result, gathering.judged_indices.index(member.index)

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

    def _add(self, arrival: Arrival) -> _Member:
        gathering = self._open.get(arrival.key) or self._start(arrival)
        index = self._index_for(arrival, gathering)
        member = gathering.members[index] = _Member(arrival, gathering, index)
        self._unanswered.setdefault(arrival, []).append(member)
        gathering.tournament.enter(index, arrival.response)
        return member

    def _index_for(self, arrival: Arrival, gathering: _Gathering) -> int:
        members, free = gathering.members.values(), gathering.free_indices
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
            return gone.index
        index = number % self._size if number is not None and number % self._size in free else free[-1]
        free.remove(index)
        return index

    def _start(self, arrival: Arrival) -> _Gathering:
        self._admission.enter(self._size)  # for all its members at once, so that a group under way is never starved
        tournament = self._judge.open(arrival.task, self._size)
        # Short responses arrive first. Placed in that order, each would meet only responses of its own length.
        gathering = _Gathering(arrival.key, arrival.task, tournament, random.sample(range(self._size), self._size))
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
        gathering.judged_indices = sorted(gathering.members)
        try:
            rewards = await self._judge.finish(gathering.task, gathering.tournament)
            rewards = self._fair_to_stragglers(gathering, rewards)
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
        """A response that is left alone gets the mean of the short group before it, which is likely to be its own."""
        key, waited_s = hash(gathering.key), self._judge.config.cohort_timeout_s
        if len(result.rewards) == 1 and self._judge.needs_group:
            if key not in self._short_means:
                raise Refusal(
                    409,
                    f"No other sample of this prompt came in {waited_s:g} s, so there was nothing to compare it with. "
                    "Sample --cohort-size responses for each prompt, in validation too, or raise cohort_timeout_s.",
                )
            return replace(result, rewards=[self._short_means[key]])
        if len(result.rewards) < self._size:
            self._judge.require_score(result)
            self._short_means[key] = fmean(result.rewards)
            asyncio.get_running_loop().call_later(3 * waited_s, self._short_means.pop, key, None)
        return result

    def _forget(self, member: _Member) -> None:
        twins = self._unanswered.get(member.arrival, [])
        if member in twins:
            twins.remove(member)
            if not twins:
                del self._unanswered[member.arrival]
