"""What is judged, and what came of it."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from rubric_rm.core.pair import Message, Pair

# The responses in one prompt, as indices in the order shown: two for a pair, four to pick from, one to rate.
Showing = tuple[int, ...]
# The index of the response picked or TIE, or a rating. None where the judge gave none of them.
Outcome = float | None
TIE = -1


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Item:
    """One row of a benchmark: its responses in the file's order, which of them are right, and how they are shown."""

    id: str
    subset: str
    conversation: tuple[Message, ...]
    responses: tuple[tuple[Message, ...], ...]
    right: tuple[int, ...]
    showings: tuple[Showing, ...] = ()
    images: tuple[str, ...] = ()
    rubric: str | None = None
    reference: str | None = None
    rubric_saw_label: bool = False

    def pair(self, shown: Showing) -> Pair:
        first, second = (self.responses[index] for index in shown)
        return Pair(self.conversation, first, second, None, self.images, self.rubric, self.reference)

    @cached_property
    def key(self) -> str:
        """The same for the same content, whatever its file is called, wherever it stands and however it is shown."""
        return digest(self.conversation, self.responses, self.right, *self.images)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        return tuple(sum(len(turn.content) for turn in response) for response in self.responses)

    def longest(self, shown: Showing) -> int | None:
        """None where several are as long."""
        lengths = [self.lengths[index] for index in shown]
        return shown[lengths.index(max(lengths))] if lengths.count(max(lengths)) == 1 else None

    def draw(self, seed: int, salt: object, choices: int) -> int:
        """A random number below `choices` that no other row affects, so that a sample is shown as the whole is."""
        return int(digest(seed, self.key, salt), 16) % choices


@dataclass(frozen=True, kw_only=True)
class CallRecord:
    """One call to the judge, as stored. `outcome` is None exactly when there is a `failure`.

    `probability` is the judge's own that the first of a pair is better.
    """

    item: int
    shown: Showing
    vote: int
    outcome: Outcome
    failure: str | None = None
    flaw: str | None = None
    detail: str = ""
    rubric: str = ""
    reasoning: str = ""
    text: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    probability: float | None = None

    @property
    def plain_vote(self) -> float | None:
        """1 for the first of a pair, 0 for the second, and a half for a tie."""
        return None if self.outcome is None else 0.5 if self.outcome == TIE else float(self.outcome == self.shown[0])

    @property
    def call(self) -> tuple[int, Showing, int]:
        return self.item, self.shown, self.vote


@dataclass(frozen=True)
class Result:
    """An item with the outcome of each showing, after votes are counted.

    What a benchmark pays for a failure stands in for a guess, and is withheld from a judge that gave no verdict at all.
    """

    item: Item
    outcomes: dict[Showing, Outcome]
    pays_failures: bool = True

    def is_decided(self, shown: Showing) -> bool:
        """Whether one of several responses was picked."""
        return self.outcomes.get(shown) not in (None, TIE)

    def is_right(self, shown: Showing) -> bool:
        return self.outcomes[shown] in self.item.right


def count_votes(shown: Showing, votes: Sequence[Outcome]) -> Outcome:
    """The mean rating, or the response with the most votes. Failures and ties abstain, and a split pair is a tie."""
    cast = [vote for vote in votes if vote is not None]
    if len(cast) <= 1:
        return cast[0] if cast else None
    if len(shown) == 1:
        return fmean(cast)
    (leader, most), *others = Counter(vote for vote in cast if vote != TIE).most_common(2) or [(TIE, 0)]
    if others and others[0][1] == most:
        return TIE if len(shown) == 2 else None
    return leader
