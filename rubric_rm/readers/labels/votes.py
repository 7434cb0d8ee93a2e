"""The many spellings of which response won."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.labels.numbers import number
from rubric_rm.readers.rows import Unusable, is_blank

# The better side or a tie, and how much the pair should count.
Vote = tuple[Literal["A", "B", "tie"], float]
# For each response of a row, the spellings that name it: its author, its column and that column's letter. All are in
# lower case, except an author whose name is a column's letter, as in a blind test. Only the bare letter names it.
Names = Sequence[Collection[str]]

TIE: Vote = ("tie", 1.0)
BY_MODEL = "models"
_TIES = {"tie", "tied", "draw", "equal", "same", "both", "neither", "bothbad", "equally", "tievote"}
_FILLER = {"model", "response", "answer", "output", "completion", "assistant", "option", "candidate", "chatbot"}
_FILLER |= {"is", "the", "better", "wins", "win", "won", "winner", "preferred", "prefer", "vote"}
_FILLER |= {"much", "clearly", "strongly", "significantly", "slightly"}
_SIDES: dict[str, Literal["A", "B"]] = {"a": "A", "left": "A", "first": "A", "b": "B", "right": "B", "second": "B"}
_SIDES |= {"leftvote": "A", "rightvote": "B"}
_LATER_LETTERS = frozenset("cdefgh")
# A remark beside a verdict may hold a word for a tie, as in "A is better, but both are wrong".
_NO_TIE = re.compile(
    r"(?:\bnot?|n['’]t) (?:\w+ ){0,2}(?:equal|same|tie|tied|draw)\b|\bprefer (?:\w+ )?[ab12]\b"
    r"|(?<!nor )\b(?:[ab12]|left|right|first|second)(?: is)?(?: much| \w+ly)? (?:better|worse|wins|preferred)\b"
)
# What may stand around a label's words without changing them. Any other sign or script may negate them.
_DECORATION = re.compile(r"""[\s_\[\](){}"'`*.,:#✓✔✅👈👉\ufe0f]|(?<=\w)-(?=\w)|(?<=\w )-(?= \w)|!$""")
# For one, two and three steps from the middle of a seven-point scale.
_STEP_WEIGHTS = {1.0: 0.5, 2.0: 0.8}


@dataclass(frozen=True)
class Scale:
    """What labels mean in one source, beyond the words that always name a side."""

    votes: Mapping[str, Vote] = field(default_factory=dict)
    # The numbers that most favour the first and the second response. Those between go to the nearer end.
    ends: tuple[float, float] | None = None
    # The first response's number, in an index or in a label such as "Response 1".
    first: int = 1

    def vote(self, label: Any) -> Vote | None:
        if vote := self.votes.get(spelling(label)):
            return vote
        if not self.ends or (amount := number(label)) is None or not min(self.ends) <= amount <= max(self.ends):
            return None
        start, end = self.ends
        if not (steps := amount - (start + end) / 2):
            return TIE
        weight = _STEP_WEIGHTS.get(abs(steps), 1.0) if abs(end - start) == 6 else 1.0
        return "B" if (steps > 0) == (end > start) else "A", weight


def spelling(value: Any) -> str:
    amount = number(value)
    return str(value).strip().lower() if amount is None else f"{amount + 0:.12g}"


def parse_scale(labels: str) -> Scale:
    """What `--labels` says: `FIRST/SECOND[/TIE]` with `|` between synonyms, `FIRST..SECOND[/TIE]`, or `models`."""
    if labels == BY_MODEL:
        return Scale()
    slots = labels.split("/")
    start, _, end = slots[0].partition("..")
    low, high = number(start), number(end)
    if low is not None and high is not None and low != high:
        return Scale(dict.fromkeys(map(spelling, slots[1:]), TIE), (low, high))
    meanings: list[Vote] = [("A", 1.0), ("B", 1.0), *[TIE] * len(slots)]
    given = [(spelling(value), vote) for slot, vote in zip(slots, meanings, strict=False) for value in slot.split("|")]
    votes = dict(given)
    if len(slots) < 2 or len(votes) < len(given):
        raise RubricRMError(
            f"--labels is {labels!r}. Write the labels for FIRST/SECOND or FIRST/SECOND/TIE, as in 1/2/0, or the ends "
            "of a scale, as in 1..5."
        )
    return Scale(votes, first=0 if votes.get("0", TIE)[0] == "A" else 1)


def read_vote(label: Any, scale: Scale, names: Names = ()) -> Vote:
    if is_blank(label):
        raise Unusable("missing_label", "The label is blank.")
    if vote := scale.vote(label):
        return vote
    word, weight = gist(label)
    place = named_place(label, names)
    if place is None and word.isdigit():
        place = int(word) - scale.first
    if place in (0, 1):
        return "B" if place else "A", weight
    # Of response_a and response_c, B is neither.
    if word in _SIDES and (len(word) > 1 or all(map(_LATER_LETTERS.isdisjoint, names))):
        return _SIDES[word], weight
    if word == "tie":
        return TIE
    raise Unusable("unknown_label", f"The label {label!r:.60} names neither side. Spell the labels out with --labels.")


def read_place(label: Any, scale: Scale, names: Names) -> int | None:
    """Which of a row's responses `label` picks, from 0. None is a tie."""
    if len(names) == 2 or is_blank(label):
        side, _ = read_vote(label, scale, names)
        return None if side == "tie" else "AB".index(side)
    if (place := named_place(label, names)) is not None:
        return place
    word, _ = gist(label)
    if word == "tie" or scale.vote(label) == TIE:
        return None
    amount = number(word or label)
    if amount is None or amount - scale.first not in range(len(names)):
        raise Unusable("unknown_label", f"The label {label!r:.40} names none of the {len(names)} responses.")
    return int(amount) - scale.first


def named_place(label: Any, names: Names) -> int | None:
    spelled = spelling(label)
    for name in (*[spelled.upper()] * (len(spelled) == 1), spelled, gist(label)[0]):
        if len(places := [place for place, its in enumerate(names) if name in its]) == 1:
            return places[0]
    return None


def side_word(word: str) -> str | None:
    return _SIDES.get(word)


def gist(label: Any) -> tuple[str, float]:
    """The one word that a label comes down to, and its weight. It is empty for a bare number, or for several words."""
    if not isinstance(label, str) or len(label) > 80 or number(label) is not None:
        return "", 1.0
    return _gist(label)


@lru_cache(maxsize=1024)
def _gist(label: str) -> tuple[str, float]:
    text = unicodedata.normalize("NFKC", label).strip().lower()
    words = re.findall(r"[a-z]+|[0-9]+", text)
    bare = _DECORATION.sub("", text)
    if match := re.fullmatch(r"([ab])(>>?|<<?|=)(?!\1)([ab])", bare):
        return "tie" if match[2] == "=" else match[1] if ">" in match[2] else match[3], 1.0
    if _TIES.intersection(words) or words == ["no", "preference"]:
        return "" if _NO_TIE.search(text) else "tie", 1.0
    kept = [word for word in words if word not in _FILLER]
    if len(kept) == 3 and kept[1] == "than" and kept[0] != kept[2] and "better" in words:
        del kept[1:]
    if len(kept) != 1 or bare != "".join(words):
        return "", 1.0
    return kept[0], 0.5 if "slightly" in words else 1.0


def majority(votes: Sequence[Vote]) -> Vote:
    """The choice of more than half of the raters."""
    if not votes:
        raise Unusable("missing_label", "No rater gave a label.")
    side, count = Counter(side for side, _ in votes).most_common(1)[0]
    if 2 * count <= len(votes):
        raise Unusable("no_majority", f"The raters chose {', '.join(side for side, _ in votes):.200}.")
    return side, sum(weight for choice, weight in votes if choice == side) / count
