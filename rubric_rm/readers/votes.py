"""The many spellings of which response won, and where in a row the votes are.

A label is read only if the whole of it fits the grammar here, names a response, or is spelled out in `--labels`.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.values import snake_case, unpack
from rubric_rm.readers.columns import SYSTEM_NAMES, Columns, find_columns
from rubric_rm.readers.rows import RawRow, Unusable, is_blank, number

# The place of the best response from 0, or None for a tie, and how much the vote should count.
Vote = tuple[int | None, float]
# For each response of a row, the spellings that name it: its author, its column and that column's letter. All are in
# lower case, except an author whose name is a column's letter, as in a blind test. Only the bare letter names it.
Names = Sequence[Collection[str]]

TIE: Vote = (None, 1.0)
BY_MODEL = "models"
# Among the names of a response that stands under a key. No label is spelled so.
_KEYED = "KEYED"
SIDES = {"a": 0, "left": 0, "first": 0, "leftvote": 0, "b": 1, "right": 1, "second": 1, "rightvote": 1}
_NOUN = "(?:model|response|answer|output|completion|assistant|option|candidate|chatbot)"
_SIDE = rf"(?:the )?(?:{_NOUN} )?([a-z]+|\d+)(?: {_NOUN})?"
_WIN = re.compile(
    rf"(?:(?:the )?(?:winner|vote|prefer|preferred|better)(?: {_NOUN})?(?: is)? |(?:strongly|slightly) (?:prefer )?)?"
    rf"{_SIDE}"
    r"(?:(?: is)?(?: much| clearly| strongly| significantly| slightly)?"
    rf" (?:better(?: than {_SIDE})?|wins?|won|preferred|(?:the )?winner|vote))?"
)
_QUALITY = "(?:good|bad|fine|wrong|right|correct|incorrect|not good)"
_TIE = re.compile(
    r"(?:(?:it s )?a )?(?:tie|tied|draw)(?: ?vote| both ?(?:bad|good))?|no preference|both ?bad(?: vote)?"
    rf"|(?:(?:both|a and b)(?: {_NOUN}s)?(?: are)? )?(?:equal|(?:about )?(?:the )?same|tied|equally(?: {_QUALITY})?)"
    rf"|both(?: {_NOUN}s)?(?:(?: are)? {_QUALITY})?|neither(?: a nor b| {_NOUN})?(?:(?: is)? (?:better|{_QUALITY}))?"
)
# What may stand around a label's words without changing them. Any other sign or script may negate them.
_DECORATION = re.compile(r"""[\s_\[\](){}"'`*.,:#✓✔✅👈👉\ufe0f]|(?<=\w)-(?=\w)|(?<=\w )-(?= \w)|!$""")
# For one, two and three steps from the middle of a seven-point scale.
_STEP_WEIGHTS = {1.0: 0.5, 2.0: 0.8}
# Annotation tools keep votes that were never handed in.
_WITHDRAWN = ("draft", "discarded", "pending", "skipped", "cancelled", "canceled", "deleted", "rejected")
_HANDED_IN = (
    "submitted",
    "completed",
    "complete",
    "done",
    "approved",
    "accepted",
    "validated",
    "final",
    "reviewed",
    "finished",
    "labeled",
    "labelled",
    "annotated",
    "valid",
    "ok",
)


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
        return int((steps > 0) == (end > start)), weight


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
    meanings: list[Vote] = [(0, 1.0), (1, 1.0), *[TIE] * len(slots)]
    given = [(spelling(value), vote) for slot, vote in zip(slots, meanings, strict=False) for value in slot.split("|")]
    votes = dict(given)
    if len(slots) < 2 or len(votes) < len(given):
        raise RubricRMError(
            f"--labels is {labels!r}. Write the labels for FIRST/SECOND or FIRST/SECOND/TIE, as in 1/2/0, or the ends "
            "of a scale, as in 1..5."
        )
    return Scale(votes, first=0 if votes.get("0", TIE)[0] == 0 else 1)


def read_vote(label: Any, scale: Scale, names: Names) -> Vote:
    """Which of the responses that `names` describes `label` picks."""
    if is_blank(label):
        raise Unusable("missing_label", "The label is blank.")
    is_pair, vote = len(names) == 2, scale.vote(label)
    if vote and (is_pair or vote == TIE):
        return vote
    word, weight = normalise_label(label)
    # Between two responses a bare number means only what the scale says. Among more it is an index.
    place, index = named_place(label, names), int(word) if word.isdigit() else None if is_pair else number(label)
    if place is None and index is not None and index - scale.first in range(len(names)):
        place = int(index) - scale.first
    if place is None and is_pair and (len(word) > 1 or all(map(_is_plain_side, names))):
        place = SIDES.get(word)
    if place is not None:
        return place, weight if is_pair else 1.0
    if word == "tie":
        return TIE
    problem = "neither side. Spell the labels out with --labels" if is_pair else f"none of the {len(names)} responses"
    raise Unusable("unknown_label", f"The label {label!r:.60} names {problem}.")


def _is_plain_side(names: Collection[str]) -> bool:
    """Of response_a and response_c, B is neither. Nor is it one of the responses under their systems' names."""
    return _KEYED not in names and set("cdefgh").isdisjoint(names)


def named_place(label: Any, names: Names) -> int | None:
    spelled = spelling(label)
    for name in (*[spelled.upper()] * (len(spelled) == 1), spelled, normalise_label(label)[0]):
        if len(places := [place for place, its in enumerate(names) if name in its]) == 1:
            return places[0]
    return None


def normalise_label(label: Any) -> tuple[str, float]:
    """The one word in a label that names a response, or "tie", and its weight. Other labels give an empty word."""
    return _normalised(label) if isinstance(label, str) and len(label) <= 80 else ("", 1.0)


@lru_cache(maxsize=1024)
def _normalised(label: str) -> tuple[str, float]:
    text = unicodedata.normalize("NFKC", label).strip().lower()
    words, bare = re.findall(r"[a-z]+|[0-9]+", text), _DECORATION.sub("", text)
    if match := re.fullmatch(r"([ab])(>>?|<<?|=)(?!\1)([ab])", bare):
        return "tie" if match[2] == "=" else match[1] if ">" in match[2] else match[3], 1.0
    if number(label) is not None or bare != "".join(words):
        return "", 1.0
    if _TIE.fullmatch(" ".join(words)):
        return "tie", 1.0
    match = _WIN.fullmatch(" ".join(words))
    if not match or match[1] == match[2] or (match[1] == "tie" and len(words) > 2):
        return "", 1.0
    return match[1], 0.5 if "slightly" in words else 1.0


def voted(row: RawRow, columns: Columns, scale: Scale, responses: Sequence[Any]) -> Vote:
    """The choice of more than half of the row's raters."""
    names, votes = names_of(row, columns, len(responses)), list[Vote]()
    for label in labels_of(row, columns):
        if not columns.sides and number(label) is not None and (own := _own_marks(responses)) != sorted(own):
            raise Unusable("unknown_label", f"The label {label} may be a place, or one of the ids {own}. Sort by id.")
        try:
            votes.append(read_vote(label, scale, names))
        except Unusable:
            if number(label) is not None or responses.count(label) != 1:
                raise
            votes.append((responses.index(label), 1.0))  # The label is a copy of the best response.
    if not votes:
        raise Unusable("missing_label", "No rater gave a label.")
    if len(votes) == 1:
        return votes[0]
    place, count = Counter(place for place, _ in votes).most_common(1)[0]
    if 2 * count <= len(votes):
        chosen = ", ".join("tie" if place is None else chr(ord("A") + place) for place, _ in votes)
        raise Unusable("no_majority", f"The raters chose {chosen:.200}.")
    return place, sum(weight for choice, weight in votes if choice == place) / count


def systems_of(row: RawRow, columns: Columns, count: int) -> list[Any]:
    """Who wrote each of a row's `count` responses, or None where the row does not say."""
    listed = None if columns.sides else unpack(columns.get(row, "responses"))
    names = unpack(row[columns.systems[0]]) if len(columns.systems) == 1 else [row[key] for key in columns.systems]
    if isinstance(listed, dict):
        names = list(listed)
    elif not names and isinstance(listed, list) and all(isinstance(item, dict) for item in listed):
        names = [next((item[key] for key in SYSTEM_NAMES if key in item), None) for item in listed]
    return names if isinstance(names, list) and len(names) == count else [None] * count


def _own_marks(responses: Any) -> list[str]:
    """The letters or the numbers that the responses in a list carry, as in `{"id": "B", "text": ...}`, if they do."""
    if isinstance(responses, list) and all(isinstance(item, dict) for item in responses):
        for key in ("id", "label", "index", "key", "position"):
            marks = [normalise_label(item.get(key))[0] or spelling(item.get(key)) for item in responses]
            if any(sorted(marks) == list(run[: len(marks)]) for run in ("abcdefgh", "0123456789", "123456789")):
                return marks
    return []


def names_of(row: RawRow, columns: Columns, count: int) -> Names:
    systems = tuple([None if is_blank(name) else spelling(name) for name in systems_of(row, columns, count)])
    listed = None if columns.sides else unpack(columns.get(row, "responses"))
    letters = [(mark, mark) for mark in _own_marks(listed) if mark.isalpha()]
    return _names(tuple(letters or columns.sides.items()), systems, isinstance(listed, dict))


@lru_cache(maxsize=4096)
def _names(sides: tuple[tuple[str, str], ...], systems: tuple[str | None, ...], is_keyed: bool) -> Names:
    # Where the columns are numbered in order, "Response 1" is left to the scale, which knows where labels count from.
    in_order = [side for side, _ in sides[:2]] in (["0", "1"], ["1", "2"])
    names = [
        {*[side] * side.isalpha(), *[spelling(key)] * (not (in_order and normalise_label(key)[0].isdigit()))}
        for side, key in sides
    ] or [set([_KEYED] if is_keyed else "abcdefgh"[place : place + 1]) for place in range(len(systems))]
    for own, name in zip(names, systems, strict=False):
        if name is not None:
            own.add(name.upper() if len(name) == 1 and not is_keyed else name)
    return names


def labels_of(row: RawRow, columns: Columns) -> list[Any]:
    """The row's final label where it has one, else each rater's. Votes that were not handed in are left out."""
    label = unpack(columns.get(row, "label"))
    if "label" not in columns or (is_blank(label) and columns.raters):
        label = [row[key] for key in columns.raters if _counts(columns.named(row, snake_case(f"{key}_status")))]
    elif isinstance(label, dict):
        is_one = label.keys() & {"result", "status"} or "label" in find_columns(label, {})
        label = [label] if is_one else list(label.values())
    elif not isinstance(label, list) or isinstance(label[0] if label else None, list):
        label = [columns.get(row, "label")]
    if columns.status:
        statuses = _statuses(row, columns, len(label))
        label = [vote for vote, status in zip(label, statuses, strict=True) if _counts(status)]
    found = [_rater_label(item) if isinstance(item, dict) else item for item in label]
    return [vote for vote in found if not is_blank(vote)]


def require_handed_in(row: RawRow, columns: Columns) -> None:
    """A row's own `status` withdraws its preference, whether that is a label, scores, or `chosen` and `rejected`."""
    if columns.status and _is_withdrawn(status := columns.named(row, "status")):
        raise Unusable("missing_label", f"The row has the status {status!r}.")


def _is_withdrawn(status: Any) -> bool:
    # A row that is "pending" only waits for more votes, and "rejected" may describe its response.
    return isinstance(status, str) and snake_case(status[:20]) in set(_WITHDRAWN) - {"pending", "rejected"}


def _statuses(row: RawRow, columns: Columns, count: int) -> list[Any]:
    """Argilla keeps each vote's status in a column beside the votes, and in its first version one for the row."""
    own = unpack(row[columns.status])
    if snake_case(columns.status) == "status" and not (isinstance(own, list) or _is_withdrawn(own)):
        own = None
    if isinstance(own, list) and len(own) != count:
        raise Unusable("malformed", f"There are {count} votes, and {len(own)} statuses for them.")
    return own if isinstance(own, list) else [own] * count


def _counts(status: Any) -> bool:
    word = "submitted" if is_blank(status) else snake_case(str(status)[:40])
    if word not in _HANDED_IN + _WITHDRAWN:
        raise Unusable("unknown_label", f"A vote has the status {status!r:.40}. Give submitted, draft or discarded.")
    return word in _HANDED_IN


def _rater_label(annotation: dict[Any, Any]) -> Any:
    for key, value in annotation.items():
        name = re.sub("^(?:is|was|vote)_", "", snake_case(key))
        is_status = name == "status" or (name == "state" and snake_case(str(value)[:20]) in _WITHDRAWN)
        is_flag = (name in _WITHDRAWN and number(value) == 1 and name != "rejected") or (
            name in ("submitted", "completed") and number(value) == 0
        )
        if is_flag or (is_status and not _counts(value)):
            return None
    if not isinstance(results := annotation.get("result"), list):
        label = annotation.get("selected") or find_columns(annotation, {}).get(annotation, "label")
        return annotation.get("value") if label is None else label
    # Label Studio gives a result for each control of the form.
    values = [
        result["value"] for result in results if isinstance(result, dict) and isinstance(result.get("value"), dict)
    ]
    picks = [value["selected"] for value in values if not is_blank(value.get("selected"))]
    if not picks:
        picks = [pick for value in values if isinstance(value.get("choices"), list) for pick in value["choices"]]
        picks = [pick for pick in picks if _is_verdict(pick)] or picks
    if len(set(map(str, picks))) > 1:
        raise Unusable(
            "unknown_label",
            f"An annotation holds several answers, {picks!r:.60}. Name the preference, as in "
            "--column label=annotations.result.0.value.selected.",
        )
    return picks[0] if picks else None


def _is_verdict(pick: Any) -> bool:
    word, _ = normalise_label(pick)
    return word == "tie" or word.isdigit() or word in SIDES
