"""Rows with two or more responses to compare, of which any number may have a label."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal
from unicodedata import normalize

from rubric_rm.core.pair import Pair, Prompt
from rubric_rm.readers.assembly import build_pair, prompt_of
from rubric_rm.readers.context import unseen_text
from rubric_rm.readers.entries import OPTIONAL_ROLES, Entry, Skipped, prompt_in, read_entries
from rubric_rm.readers.labels.cells import labels_of
from rubric_rm.readers.labels.numbers import number
from rubric_rm.readers.old_layouts import (
    MAX_RESPONSES,
    Layout,
    battle,
    list_scores,
    rated_list,
    recognise,
    responses_of,
)
from rubric_rm.readers.pairs import _as_voted_on
from rubric_rm.readers.readings import Readings
from rubric_rm.readers.rows import Placed, Rejection, Unusable, is_blank
from rubric_rm.readers.sources import Part, Source, choose_parts
from rubric_rm.readers.turns import Messages, unpack

_NAME_COLUMNS = ("systems", "models", "model_names", "generators", "generation_models")
_NAME_KEYS = ("system", "model", "generator", "name")
_MAX_LAYOUTS, _MAX_NOTES = 1000, 4


@dataclass(slots=True)
class Candidates:
    """A blank place in a list is a response without turns.

    `preferred` has the places of the better and the worse response of each pair that the row's label decides.
    """

    entry: Entry
    prompt: Prompt
    responses: list[Messages]
    preferred: list[tuple[int, int]]
    is_tied: bool = False

    @property
    def label(self) -> Literal["A", "B", "tie"] | None:
        """For two responses."""
        return "tie" if self.is_tied else None if not self.preferred else "B" if self.preferred[0][0] else "A"

    def pair(self, first: int, second: int) -> Pair:
        prompt, sides = self.prompt, (self.responses[first], self.responses[second])
        return Pair(prompt.conversation, *sides, None, prompt.images, prompt.rubric, prompt.reference)

    def can_teach(self, first: int, second: int) -> bool:
        """Whether both say something, and not the same. Other pairs still count towards a win rate."""
        a, b = ([turn.content.strip() for turn in self.responses[place]] for place in (first, second))
        return any(a) and any(b) and a != b

    def systems(self) -> list[str] | None:
        """Who wrote each response, where the row says."""
        entry = self.entry
        listed, names = unpack(entry.get("responses")), unpack(entry.named(*_NAME_COLUMNS))
        if isinstance(listed, dict):
            names = list(listed)
        elif names is None and entry.columns.sides:
            names = [entry.named(*(f"{key}_{side}" for key in _NAME_KEYS)) for side in entry.columns.sides]
        elif names is None and isinstance(listed, list) and all(isinstance(item, dict) for item in listed):
            names = [next((item[key] for key in _NAME_KEYS if key in item), None) for item in listed]
        is_whole = isinstance(names, list) and len(names) == len(self.responses) and not any(map(is_blank, names))
        return [normalize("NFKC", str(name).strip()[:200]) for name in names] if is_whole else None


class CandidateReader:
    """What labels mean is worked out as `prepare` does it, from the labelled rows alone."""

    def __init__(self, source: Source) -> None:
        self._source, self.parts = source, choose_parts(source)[0]
        self._layouts: dict[tuple[str, ...], Layout | None] = {}
        mapping = {role: name for role, name in source.columns.items() if role == "label" or role not in OPTIONAL_ROLES}
        labelled = [Part(source.name, self._labelled, ())]
        self.readings = Readings(replace(source, columns=mapping), labelled, True, cache(self._has_turn_zero))
        self._unseen: dict[str, None] = {}
        self._unlabelled: dict[tuple[str, ...], Layout] = {}

    @property
    def notes(self) -> list[str]:
        return [*self.readings.inferred, *self._unseen]

    def __call__(self) -> Iterator[Candidates | Skipped]:
        labelled = self.readings.settled(0)  # one item for each labelled row, so it is taken in step

        def read(entry: Entry) -> list[Candidates]:
            if not self._has_label(entry):
                return [_with_named_winner(_candidates(entry, self._unlabelled_layout(entry)))]
            if isinstance(item := next(labelled), Rejection):
                raise Unusable(item.reason, item.detail)
            row = _with_label(entry, replace(entry, fields=item[1], columns=item[2].columns), item[2])
            if not (row.preferred or row.is_tied):
                self.readings.say(
                    "Some rows have a label or scores that decide no pair, and count as unlabelled.", True
                )
            return [row]

        return read_entries(self._source, self.parts, read)

    def _labelled(self) -> Iterator[Placed]:
        rows = read_entries(
            self._source, self.parts, lambda entry: [(entry.place, entry.record)] * self._has_label(entry)
        )
        return (row for row in rows if not isinstance(row, Skipped))

    def _unlabelled_layout(self, entry: Entry) -> Layout:
        if (keys := tuple(entry.fields)) not in self._unlabelled:
            if len(self._unlabelled) > _MAX_LAYOUTS:
                self._unlabelled.clear()
            self._unlabelled[keys] = self.readings.unlabelled(entry.columns)
        return self._unlabelled[keys]

    def _has_turn_zero(self) -> bool:
        return any(turn == 0 for turn in read_entries(self._source, self.parts, lambda row: [number(row.get("turn"))]))

    def _has_label(self, entry: Entry) -> bool:
        columns, fields = entry.columns, entry.fields
        if (keys := tuple(fields)) not in self._layouts:
            if len(self._layouts) > _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[keys] = None
            if len(self._unseen) < _MAX_NOTES and (unseen := unseen_text(fields, columns.unused())):
                self._unseen[unseen] = None
            with suppress(Unusable):
                self._layouts[keys] = recognise(columns)
        if (layout := self._layouts[keys]) is None or layout.read is None:
            return False
        if layout.read not in (battle, rated_list):
            return True
        if isinstance(unpack(entry.get("responses")), dict):
            return False
        if not all(map(is_blank, labels_of(fields, columns))):
            return True
        if layout.read is battle:
            return not is_blank(entry.named("winner_a", "winner_b", "winner_model_a", "winner_model_b"))
        scores = list_scores(fields, columns, responses_of(fields, columns), lambda cell: None if is_blank(cell) else 0)
        return any(score is not None for score in scores or ())


def _candidates(entry: Entry, layout: Layout | None = None) -> Candidates:
    cells = list(entry.responses().values())
    if len(cells) > MAX_RESPONSES:
        raise Unusable("too_many_responses", f"The row has {len(cells)} responses. Give at most {MAX_RESPONSES}.")
    if len(cells) == 2:
        try:
            pair = build_pair(prompt_of(entry.fields, entry.columns), cells[0], cells[1], None)  # type: ignore[arg-type]
            pair = entry.completed(_as_voted_on(pair, entry.fields, layout) if layout else pair)
            return Candidates(entry, prompt_in(pair), [pair.a, pair.b], [])
        except Unusable as problem:
            if problem.reason not in ("identical_responses", "empty_response"):
                raise
    # Of two responses an empty one is judged, and only a null is missing.
    exchanges = [
        None if cell is None or (len(cells) > 2 and is_blank(cell)) else entry.exchange(cell) for cell in cells
    ]
    if len(prompts := [exchange[0] for exchange in exchanges if exchange]) < 2:
        raise Unusable(
            "missing_responses",
            "There are not two responses to compare. Name them, as in --column a=NAME --column b=NAME, or "
            "--column responses=NAME for a list. Responses in rows of their own must be gathered into one.",
        )
    if any(prompt != prompts[0] for prompt in prompts):
        raise Unusable("different_prompts", "The responses do not answer the same conversation.")
    return Candidates(entry, prompts[0], [exchange[1] if exchange else () for exchange in exchanges], [])


def _with_named_winner(row: Candidates) -> Candidates:
    """Responses that stand under their systems' names are no layout of `prepare`'s, and a label is one of the names."""
    named, label = unpack(row.entry.get("responses")), row.entry.get("label")
    if not isinstance(named, dict) or is_blank(label):
        return row
    if label not in (names := list(named)):
        if str(label).strip().lower() != "tie":
            raise Unusable("unknown_label", f"The label {label!r:.40} is neither 'tie' nor one of {names!r:.200}.")
        return replace(row, is_tied=True)
    best, said = names.index(label), [place for place, turns in enumerate(row.responses) if turns]
    return replace(row, preferred=[(best, other) for other in said if other != best and best in said])


def _with_label(entry: Entry, labelled: Entry, layout: Layout) -> Candidates:
    """`labelled` is the same row, with the columns that the layout goes by."""
    assert layout.read
    try:
        outcomes = layout.read(layout, labelled.fields)
    except Unusable as problem:
        outcomes = [problem]
    pairs = [outcome[0] for outcome in outcomes if not isinstance(outcome, Unusable)]
    if not pairs:
        first = next(outcome for outcome in outcomes if isinstance(outcome, Unusable))
        if first.reason not in ("tie", "missing_label", "identical_responses", "empty_response"):
            raise first
        row = _candidates(entry, layout)
        if first.winner and len(row.responses) == 2:
            return replace(row, preferred=[(0, 1) if first.winner == "A" else (1, 0)])
        return replace(row, is_tied=any(isinstance(each, Unusable) and each.reason == "tie" for each in outcomes))
    if len(entry.responses()) > 2:
        row = _candidates(entry)
    else:
        pairs = [labelled.completed(_as_voted_on(pair, labelled.fields, layout)) for pair in pairs]
        sides = list(dict.fromkeys(side for pair in pairs for side in (pair.a, pair.b)))
        row = Candidates(entry, prompt_in(pairs[0]), sides, [])
    places = {turns: place for place, turns in reversed(list(enumerate(row.responses)))}
    for pair in pairs:
        better, worse = (pair.a, pair.b) if pair.winner == "A" else (pair.b, pair.a)
        if better in places and worse in places:
            row.preferred.append((places[better], places[worse]))
    return row
