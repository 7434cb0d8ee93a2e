"""What a judge makes of one row: a pair in both orders, or a tournament among more."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import combinations, permutations
from statistics import fmean

from scipy.special import expit

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.formats.builtin.genrm import EVEN_RANKING
from rubric_rm.judging.comparison import compare
from rubric_rm.judging.pair_judge import PairJudge, ask
from rubric_rm.judging.schedules import Graded, Match, fitted_scores, mean_over_orders, next_round, vote_for_first
from rubric_rm.readers.candidates import Candidates

STRATEGIES = ("swiss", "all_pairs")
_SWISS_CALLS_PER_RESPONSE = 3


@dataclass
class Outcome:
    """`scores` are each response's share of wins against the others, and None for one that was not judged.

    `beats` has the probability that one response is better than another, for those that met in both orders.
    `probability` is the judge's own that A is better, for a pair. `failures` has one entry for each call that failed.
    """

    scores: list[float | None]
    beats: dict[tuple[int, int], float] = field(default_factory=dict)
    probability: float | None = None
    rubric: str = ""
    reasoning: str = ""
    swapped: bool = False
    failures: list[Failure] = field(default_factory=list)
    detail: str = ""
    has_stopped_early: bool = False

    @property
    def ranking(self) -> list[int]:
        scores = {place: score for place, score in enumerate(self.scores) if score is not None}
        return sorted(scores, key=lambda place: -scores[place])

    def set_beats(self, first: int, second: int, probability: float) -> None:
        self.beats[first, second], self.beats[second, first] = probability, round(1 - probability, 12)


@dataclass(frozen=True)
class Contest:
    """`see` is given every judgment as it arrives."""

    judge: PairJudge
    votes: int
    all_votes: bool
    probabilities: bool
    strategy: str
    budget: int | None
    see: Callable[[Judgment], None]

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise RubricRMError(f"--comparison-strategy is {self.strategy!r:.40}. Use {' or '.join(STRATEGIES)}.")
        if self.budget and self.strategy != "swiss":
            raise RubricRMError("--comparison-budget is for swiss, and all_pairs judges every pair. Drop one of them.")

    def calls_at_once(self, row: Candidates) -> int:
        size = len(row.responses)
        return size * (size - 1) if self._plays_all(size) else size // 2

    async def decide(self, row: Candidates) -> Outcome:
        return await (self._pair(row) if len(row.responses) == 2 else self._tournament(row))

    async def _pair(self, row: Candidates) -> Outcome:
        outcome = Outcome([None, None], probability=0.5)
        if row.responses[0] != row.responses[1]:
            options = {"probabilities": self.probabilities, "all_votes": self.all_votes}
            result = await compare(self.judge, row.pair(0, 1), True, self.votes, balanced=True, **options)
            for judgment in (*result.judgments, *result.swapped_judgments):
                self.see(judgment)
                outcome.failures += [judgment.failure] if judgment.failure else []
            if result.failure:
                return Outcome([None, None], failures=outcome.failures, detail=result.text or result.detail)
            outcome.rubric, outcome.reasoning, outcome.swapped = result.rubric, result.reasoning, result.swapped
            outcome.probability, outcome.has_stopped_early = result.probability, len(result.judgments) < self.votes
        assert outcome.probability is not None  # two judgments always give one
        outcome.set_beats(0, 1, outcome.probability)
        outcome.scores = [outcome.beats[0, 1], outcome.beats[1, 0]]
        return outcome

    async def _tournament(self, row: Candidates) -> Outcome:
        # Equal responses share a seat, and so a score.
        seat_of = {place: row.responses.index(turns) for place, turns in enumerate(row.responses) if turns}
        seats, outcome = list(dict.fromkeys(seat_of.values())), Outcome([None] * len(row.responses))
        shares: dict[tuple[int, int], float | None] = {}

        async def vote(first: int, second: int, number: int) -> tuple[float | None, str]:
            judgment, completion = await ask(
                self.judge, row.pair(first, second), vote=number, probabilities=self.probabilities
            )
            self.see(judgment)
            if judgment.failure:
                outcome.failures.append(judgment.failure)
                outcome.detail = judgment.text or completion.detail
            return vote_for_first(judgment, completion.chance_of_a if self.probabilities else None), judgment.rubric

        async def play(matches: Iterable[tuple[int, int]]) -> None:
            new = [match for match in dict.fromkeys(matches) if match not in shares]
            cast = await asyncio.gather(*(vote(*match, number) for match in new for number in range(self.votes)))
            outcome.rubric = outcome.rubric or next((rubric for _, rubric in cast if rubric), "")
            for index, match in enumerate(new):
                shares[match] = mean_over_orders([share for share, _ in cast[index * self.votes :][: self.votes]])

        if self._plays_all(len(seats)):
            await play(permutations(seats, 2))
            wins = shares
        else:
            played: list[Match] = []
            graded: list[Graded] = []
            while matches := next_round(len(seats), played, graded, self._budget(len(seats))):
                await play((seats[first], seats[second]) for first, second, _ in matches)
                played += matches
                for first, second, turn in matches:
                    if not turn and (share := shares[seats[first], seats[second]]) is not None:
                        graded.append(Graded(first, second, 0, 1 + 4 * share, 5 - 4 * share, EVEN_RANKING))
            fitted = [
                (seat, s) for seat, s in zip(seats, fitted_scores(len(seats), graded), strict=True) if s is not None
            ]
            wins = {(i, j): float(expit(mine - theirs)) for (i, mine), (j, theirs) in permutations(fitted, 2)}
        # Verdicts from one position alone would pass the judge's liking for it off as a score.
        judged = [match for match, share in wins.items() if share is not None]
        scored = {first for first, _ in judged} & {second for _, second in judged}
        for place, seat in seat_of.items():
            if len(seats) == 1 or (seat in scored and len(scored) > 1):
                results = [_shares_won(wins, seat, other) for at, other in seat_of.items() if at != place]
                outcome.scores[place] = round(fmean([share for result in results for share in result]), 12)
        if ranking := outcome.ranking:
            # The pair that will be trained on, and any that has a label, must stand by itself.
            ends = [(ranking[0], ranking[-1]), *row.preferred]
            await play(
                (seat_of[i], seat_of[j]) for end in ends for i, j in (end, end[::-1]) if seat_of[i] != seat_of[j]
            )
        for first, second in combinations(seat_of, 2):
            one, other = seat_of[first], seat_of[second]
            share, swapped = shares.get((one, other)), shares.get((other, one))
            if share is not None and swapped is not None:
                outcome.set_beats(first, second, round((share + 1 - swapped) / 2, 12))
        return outcome

    def _budget(self, size: int) -> int:
        return self.budget or _SWISS_CALLS_PER_RESPONSE * size

    def _plays_all(self, size: int) -> bool:
        return size < 3 or self.strategy == "all_pairs" or self._budget(size) >= size * (size - 1)


def _shares_won(wins: dict[tuple[int, int], float | None], seat: int, other: int) -> list[float]:
    """What `seat` won from `other` in each order that was judged."""
    if seat == other:
        return [0.5, 0.5]
    first, second = wins.get((seat, other)), wins.get((other, seat))
    return [*([] if first is None else [first]), *([] if second is None else [1 - second])]
