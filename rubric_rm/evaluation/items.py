"""What is judged, and what came of it."""

from __future__ import annotations

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from rubric_rm.core.episode import Episode, public
from rubric_rm.core.pair import Failure, Message, Pair
from rubric_rm.judging.schedules import mean_over_orders, rounds_needed

# The responses in one prompt, as indices in the order shown: two for a pair, four to pick from, one to rate.
Order = tuple[int, ...]
# The index of the response picked or TIE, or a rating. None where the judge gave none of them.
Outcome = float | None
TIE = -1
BOTH_ORDERS = ((0, 1), (1, 0))
T = TypeVar("T")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Item:
    """One row of a benchmark: its responses in the file's order, which of them are right, and how they are shown."""

    id: str
    subset: str
    conversation: Episode
    responses: tuple[Episode, ...]
    right: tuple[int, ...]
    showings: tuple[Order, ...] = ()
    images: tuple[str, ...] = ()
    rubric: str | None = None
    reference: str | None = None
    rubric_saw_label: bool = False

    def pair(self, order: Order) -> Pair:
        first, second = (self.responses[index] for index in order)
        return Pair(self.conversation, first, second, None, self.images, self.rubric, self.reference)

    @cached_property
    def key(self) -> str:
        """The same for the same content, whatever its file is called, wherever it stands and however it is shown."""
        return digest(self.conversation, self.responses, self.right, *self.images)

    @property
    def fingerprint(self) -> str:
        """The same for items about which a judge is asked the same."""
        return digest(self.key, self.showings, self.rubric, self.reference)

    def draw(self, seed: int, salt: object, choices: int) -> int:
        """A random number below `choices` that no other row affects, so that a sample is shown as the whole is."""
        return int(digest(seed, self.key, salt), 16) % choices

    def orders(self, both: bool) -> tuple[Order, ...]:
        """The item's own showings, which the score uses, and then their mirrors if `both` orders are wanted."""
        mirrors = (order[::-1] for order in self.showings if both and len(order) == 2)
        return tuple(dict.fromkeys((*self.showings, *mirrors)))

    def outline(self) -> Outline:
        lengths = tuple(sum(len(turn.content) for turn in public(response)) for response in self.responses)
        prompt = hash((self.conversation, self.images))
        layout = _shared(self.right), _shared(self.showings)
        return Outline(self.id, sys.intern(self.subset), *layout, lengths, int(self.key, 16), prompt)

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ITEM_FIELDS}

    @classmethod
    def from_json(cls, row: Mapping[str, Any]) -> Item:
        conversation, *responses = (
            tuple(map(Message._make, turns)) for turns in (row["conversation"], *row["responses"])
        )
        typed = {
            "conversation": conversation,
            "responses": tuple(responses),
            "right": tuple(row["right"]),
            "showings": tuple(map(tuple, row["showings"])),
            "images": tuple(row.get("images", ())),
        }
        return cls(**{**row, **typed})


_ITEM_FIELDS = [each.name for each in fields(Item)]


class Outline(NamedTuple):
    """All that a score needs of an item. It leaves out the texts, so that 100,000 fit in memory."""

    id: str
    subset: str
    right: tuple[int, ...]
    showings: tuple[Order, ...]
    lengths: tuple[int, ...]
    key: int
    prompt: int

    def longest(self, order: Order) -> int | None:
        """None where several are as long."""
        lengths = [self.lengths[index] for index in order]
        return order[lengths.index(max(lengths))] if lengths.count(max(lengths)) == 1 else None


@dataclass(frozen=True, kw_only=True)
class CallRecord:
    """One call to the judge, as stored. `outcome` is None exactly when there is a `failure`.

    `probability` is the judge's own that the first of a pair is better.
    """

    item: int
    shown: Order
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


def votes_to_ask(cast: Sequence[CallRecord], order: Order, votes: int, all_votes: bool = False) -> list[int]:
    """The fewest further votes that could settle an order: none, once the rest cannot change a pair's winner."""
    missing = sorted(set(range(votes)) - {record.vote for record in cast})
    if not missing or all_votes or len(order) != 2 or votes == 1:
        return missing
    return missing[: rounds_needed([[record.plain_vote for record in cast]], len(missing))]


class Call(NamedTuple):
    """What a summary counts about a call."""

    failure: str | None
    flaw: str | None
    is_tie: bool


@dataclass(slots=True)
class Result:
    """An item with the outcome of each order, after votes are counted.

    What a benchmark pays for a failure stands in for a guess, and is withheld from a judge that gave no verdict at all.
    `probabilities` are those that the judge gave to the label of each pair. `lost` are showings that it never saw.
    """

    item: Outline
    outcomes: Mapping[Order, Outcome]
    pays_failures: bool = True
    calls: tuple[Call, ...] = ()
    prompt_tokens: int = 0
    completion_tokens: int = 0
    probabilities: tuple[float, ...] = ()
    lost: tuple[Order, ...] = ()
    rubric_saw_label: bool = False

    @classmethod
    def of(cls, item: Item, votes: Mapping[Order, Sequence[CallRecord]], probabilities_from: str | None) -> Result:
        records = [record for cast in votes.values() for record in cast]
        pairs = dict.fromkeys(order if order[0] in item.right else order[::-1] for order in votes if len(order) == 2)
        chances = (_probability(votes.get(pair, ()), votes.get(pair[::-1], ()), probabilities_from) for pair in pairs)
        return cls(
            item.outline(),
            outcomes_of(tuple((order, _count_votes(order, cast)) for order, cast in votes.items())),
            calls=_shared(tuple(Call(r.failure, r.flaw, len(r.shown) == 2 and r.outcome == TIE) for r in records)),
            prompt_tokens=sum(record.prompt_tokens for record in records),
            completion_tokens=sum(record.completion_tokens for record in records),
            probabilities=tuple(chance for chance in chances if chance is not None),
            lost=tuple(order for order in item.showings if all(r.failure == Failure.UNREACHABLE for r in votes[order])),
            rubric_saw_label=item.rubric_saw_label,
        )

    def is_decided(self, order: Order) -> bool:
        """Whether one of several responses was picked."""
        return self.outcomes.get(order) not in (None, TIE)

    def is_right(self, order: Order) -> bool:
        return self.outcomes[order] in self.item.right


@lru_cache(maxsize=4096)
def outcomes_of(outcomes: tuple[tuple[Order, Outcome], ...]) -> Mapping[Order, Outcome]:
    """Most items end in one of a few ways, so they share one mapping."""
    return dict(outcomes)


@lru_cache(maxsize=4096)
def _shared(value: T) -> T:
    return value


def _count_votes(order: Order, votes: Sequence[CallRecord]) -> Outcome:
    """The mean rating, or the response with the most votes. Failures and ties abstain, and a split pair is a tie."""
    cast = [vote.outcome for vote in votes if vote.outcome is not None]
    if len(cast) <= 1:
        return cast[0] if cast else None
    if len(order) == 1:
        return fmean(cast)
    (leader, most), *others = Counter(vote for vote in cast if vote != TIE).most_common(2) or [(TIE, 0)]
    if others and others[0][1] == most:
        return TIE if len(order) == 2 else None
    return leader


def _probability(straight: Sequence[CallRecord], swapped: Sequence[CallRecord], source: str | None) -> float | None:
    """That of the response which `straight` saw first, averaged over the orders judged.

    A pair has none if one of its orders has none, since the other holds the judge's liking for a position.
    """
    if source is None:
        return None
    orders = [
        [r.probability if source == "judge" and r.outcome != TIE else r.plain_vote for r in cast]
        for cast in (straight, swapped)
    ]
    if any(cast and all(vote is None for vote in cast) for cast in orders):
        return None
    return mean_over_orders(*orders)
