"""From the votes in each order to the probability that A is better, and when to stop voting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal

from rubric_rm.core.judgment import Judgment

# Each vote's probability for the response that it saw first, or None where it failed.
Votes = Sequence[float | None]
STOPPED_VOTES = (
    "Votes stopped once each verdict was certain, so the probabilities overstate the judge's confidence. Run again "
    "with --all-votes to make the other calls."
)


def vote_for_first(judgment: Judgment, probability: float | None = None) -> float | None:
    """The judge's own `probability` for A where it gave one, and else 1 for A, 0 for B and a half for a tie."""
    if judgment.failure:
        return None
    return probability if probability is not None else 0.5 if judgment.tie else float(judgment.verdict == "A")


def mean_over_orders(straight: Votes, swapped: Votes = ()) -> float | None:
    """The probability for the response that `straight` saw first. The orders weigh the same, so position bias cancels.

    Failed votes abstain, so an order with no other is left out. With no vote at all there is no probability.
    """
    means = [fmean(votes) for votes in _for_a(straight, swapped) if votes]
    # Rounded, so that 0.7 in both orders is a tie and not a win by the last bit.
    return round(fmean(means), 12) if means else None


def share_of_votes(straight: Votes, swapped: Votes = ()) -> float | None:
    """As `mean_over_orders`, but each vote weighs the same. For plain verdicts, that is the majority's rule."""
    return mean_over_orders([vote for votes in _for_a(straight, swapped) for vote in votes])


def winner(probability: float | None) -> Literal["A", "B", "tie"] | None:
    return None if probability is None else "A" if probability > 0.5 else "B" if probability < 0.5 else "tie"


def rounds_needed(orders: Sequence[Votes], left: int, combine: Callable[..., float | None] = mean_over_orders) -> int:
    """How many of the `left` rounds to ask next, each of one vote in every order. 0 if they cannot change the winner.

    `orders` holds the straight order's votes so far, and then the swapped order's if that is judged too.
    """
    for rounds in range(left):
        for side in (0, 1):
            # These rounds all go to one side, and all later ones against it.
            ahead = [side] * rounds + [1 - side] * (left - rounds)
            result = combine(*([*votes, *(abs(swap - vote) for vote in ahead)] for swap, votes in enumerate(orders)))
            if result is not None and (result > 0.5 if side else result < 0.5):
                return rounds
    return left


def _for_a(straight: Votes, swapped: Votes) -> tuple[list[float], list[float]]:
    return [vote for vote in straight if vote is not None], [1 - vote for vote in swapped if vote is not None]
