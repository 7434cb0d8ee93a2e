"""The one reader: each row of a source to a `Record`, or to the reason why it gave none."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, cast
from unicodedata import normalize

from rubric_rm.core.episode import THINKING, Episode, ended_by_lone_mark, public, written_steps
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair, Prompt
from rubric_rm.core.rubric import GIVEN_RUBRIC_COLUMN, SAW_LABEL_COLUMN, Rubric
from rubric_rm.core.values import is_empty, snake_case, unpack
from rubric_rm.readers import conversations, layouts
from rubric_rm.readers.columns import Columns
from rubric_rm.readers.rows import ROW_FAULTS, RawRow, Rejection, is_blank, number, rejection, short_name
from rubric_rm.readers.rubrics import LABEL_NAMES, Guidance, Label, RubricReader, has_seen_label, reference_of
from rubric_rm.readers.schema import HEAD_ROWS as HEAD_ROWS
from rubric_rm.readers.schema import Entry, Schema
from rubric_rm.readers.sources import Source
from rubric_rm.readers.votes import systems_of

T = TypeVar("T")


@dataclass(slots=True)
class Record:
    """A prompt with any number of responses, and whatever else its row says of them.

    `prompt` has the rubric and the reference that the judge is to be shown. `rubric_text` and `reference` are the
    row's own, shown or not. A blank place in a list is a response without turns. `preferred` has the places of the
    better and the worse response of each pair that the row decides. `labels` are people's, for each criterion.
    """

    entry: Entry
    id: str
    prompt: Prompt
    responses: list[Episode]
    rubric_text: str | None = None
    rubric_saw_label: bool = False
    preferred: list[tuple[int, int]] = field(default_factory=list)
    is_tied: bool = False
    rubric: Rubric | None = None
    labels: list[list[Label]] = field(default_factory=list)
    tags: tuple[str, ...] = ()

    @property
    def place(self) -> str:
        return self.entry.place

    @property
    def row(self) -> RawRow:
        return self.entry.row

    @property
    def source(self) -> str:
        return short_name(self.entry.get("source"))

    @property
    def response(self) -> Episode:
        return self.responses[0]

    @property
    def reference(self) -> str | None:
        return reference_of(self.entry.fields, self.entry.layout.columns)

    @property
    def label(self) -> Literal["A", "B", "tie"] | None:
        """For two responses."""
        return "tie" if self.is_tied else None if not self.preferred else "B" if self.preferred[0][0] else "A"

    @property
    def systems(self) -> list[str] | None:
        """Who wrote each response, where the row says."""
        names = systems_of(self.entry.fields, self.entry.layout.columns, len(self.responses))
        is_whole = not any(map(is_blank, names)) and not (self.is_sorted and len(names) == 2)
        return [normalize("NFKC", short_name(name)) for name in names] if is_whole else None

    @property
    def is_sorted(self) -> bool:
        """Whether the responses are a chosen and a rejected one, so that their places stand for no systems."""
        return "rejected" in self.entry.layout.roles

    @property
    def reference_is_a_response(self) -> bool:
        """A reference that is one of the responses to be compared says which is the better."""
        if "rejected" in (columns := self.entry.layout.columns) and "chosen" not in columns:
            return True  # --column reference= has taken `chosen`
        if not (reference := self.reference) or not (len(self.responses) > 1 or "score" in columns):
            return False
        # A response has lost its thinking by now, and a copy may be spaced otherwise.
        spellings = reference.split(), written_steps(reference, lone_mark=True)[-1].content.split()
        return any(turns[-1].content.split() in spellings for turns in self.responses if turns)

    def pair(self, first: int, second: int) -> Pair:
        return self.prompt.between(self.responses[first], self.responses[second])

    def can_teach(self, first: int, second: int) -> bool:
        """Whether both say something, and not the same. Other pairs still count towards a win rate."""
        a, b = ([turn.content.strip() for turn in public(self.responses[place])] for place in (first, second))
        return any(a) and any(b) and a != b

    def with_rubric(self, text: str, saw_label: bool) -> RawRow:
        """The row with a new rubric. One that it had moves to `given_rubric`, since a row can have only one."""
        entry, columns, row, given = self.entry, self.entry.layout.columns, RawRow(), None
        for key, cell in entry.row.items():
            if snake_case(key) in ("rubric", "rubrics") or (key,) == columns.roles.get("rubric"):
                given = given if is_empty(cell) else cell
            elif snake_case(key) == "reward_model" and isinstance(fields := unpack(cell), dict) and "rubrics" in fields:
                given, row[key] = fields["rubrics"], {name: item for name, item in fields.items() if name != "rubrics"}
            elif snake_case(key) != SAW_LABEL_COLUMN:
                row[key] = cell
        if self.prompt.images:  # a path would lead nowhere from the new folder
            row[columns.roles.get("images", ("images",))[0]] = list(self.prompt.images)
        # The column also tells later readers that people's labels are for other criteria than the new ones.
        if given is not None or entry.filled(*LABEL_NAMES) is not None:
            seen = has_seen_label(entry.fields, columns, str(given), entry.place)
            row |= {GIVEN_RUBRIC_COLUMN: given, f"given_{SAW_LABEL_COLUMN}": seen}
        return row | {"rubric": text, SAW_LABEL_COLUMN: saw_label}


class Reader(ABC, Generic[T]):
    """A view of a source's records. It streams, and can be iterated any number of times."""

    # A row of JSON may simply lack these, though --column names them.
    _optional: tuple[str, ...] = ("label", "rubric", "reference", "id", "source")

    def __init__(self, source: Source, guidance: Guidance | None = None) -> None:
        self._schema = Schema(source, self._layout, self._optional)
        self.source, self.unread_splits, self._say = source, self._schema.unread_splits, self._schema.say
        self._rubrics = RubricReader(guidance or Guidance(), source.pitfalls, self._say)
        self.rows_read = self._repeated_ids = self._lone_marks = 0

    def __iter__(self) -> Iterator[T]:
        return self.only(None)

    def count(self) -> int:
        """How many positions `only` has to choose from."""
        return sum(map(self._size, self._entries()))

    def only(self, positions: Iterable[int] | None) -> Iterator[T]:
        """The items at `positions`, from 0, or all. The messages, rubrics and images of other rows are not read."""
        chosen, ids, end, self._lone_marks = None if positions is None else set(positions), array("q"), 0, 0
        for entry in self._entries():
            if chosen is not None:
                start, end = end, end + self._size(entry)
                if chosen.isdisjoint(range(start, end)):
                    continue
            if isinstance(entry, Rejection):
                yield self._rejected(entry)
                continue
            # A prepared dataset has each pair's id on both of its orders.
            if "id" in entry.layout.columns.roles and not entry.layout.columns.has_judge_prompt:
                ids.append(hash(entry.id))
            try:
                self._schema.settle(entry)
                items = self._read(entry)
            except ROW_FAULTS as problem:
                rejected = rejection(entry.place, problem, entry.id)
                if rejected.reason in ("missing_prompt", "missing_response", "missing_rubric"):
                    rejected.detail += f" Its columns are {list(entry.row)!r:.300}."
                items = [self._rejected(rejected)]
            if chosen is not None and end - start > 1:
                items = [item for position, item in enumerate(items, start) if position in chosen]
            yield from items
        self._repeated_ids = _repeats(ids) if ids else 0

    @property
    def notes(self) -> list[str]:
        """Each reading that rests on the data, and what no judge is shown. They are complete after one pass."""
        return [sentence for sentence in self.sentences if self._schema.said.get(sentence, True)]

    @property
    def sentences(self) -> list[str]:
        """The notes, and the readings that follow from the columns' names alone."""
        unseen, marks, ids = ", ".join(self._schema.unseen), self._lone_marks, self._repeated_ids
        return [
            *self._schema.said,
            *[f"The judge does not see {unseen}. --column context=NAME shows it."] * bool(unseen),
            *[f"Responses whose text up to a lone closing mark was taken for thinking: {marks:,}."] * bool(marks),
            *[f"Rows with the id of an earlier row: {ids:,}. --column id= numbers the rows instead."] * bool(ids),
        ]

    @abstractmethod
    def _layout(self, columns: Columns) -> layouts.Layout:
        """How this view reads rows with these columns. Raises `Unusable` if it cannot."""

    @abstractmethod
    def _read(self, entry: Entry) -> Sequence[T]:
        """The row's items. Raises one of `ROW_FAULTS` if it has none."""

    def _rejected(self, rejected: Rejection) -> T:
        return cast("T", rejected)

    def _size(self, entry: Entry | Rejection) -> int:
        return 1

    def _entries(self) -> Iterator[Entry | Rejection]:
        self.rows_read = 0
        for entry in self._schema.entries(self._schema.parts):
            self.rows_read += 1
            yield entry
        if not self.rows_read:
            raise RubricRMError(f"{self.source.location} has no rows. Check that it is the right file, and is whole.")
        for role, name in self._schema.unfound.items():
            raise RubricRMError(f"{self.source.location} has no column {name!r}. Check --column {role}={name}.")

    def _exchange(self, entry: Entry, turns: Episode, responses: list[Episode]) -> tuple[Prompt, list[Episode]]:
        """What `responses` answer, with the row's context and images, and as much of each as is to be judged."""
        layout, columns, row = entry.layout, entry.layout.columns, entry.fields
        if layout.kind != "prepared":
            turns, responses = conversations.joined(turns, responses)
        conversations.require_prompt(turns, responses)
        if layout.kind and "turn" in columns.roles and (turn := number(entry.get("turn"))) is not None:
            # Outside battles, sides that part only at the last turn are about that turn, whatever the column counts.
            goes_on = any(role == "user" for response in responses for role, _ in response)
            if goes_on or layout.kind in ("battle", "unlabelled"):
                responses = conversations.up_to_turn(turns, responses, int(turn) + 1 - layout.first_turn)
        if columns.context or columns.chats:
            turns = conversations.with_context(turns, responses, row, columns, self._schema.note_unseen)
        images: tuple[str, ...] = ()
        if (has_parts := conversations.check(turns, responses)) or "images" in columns:
            images = conversations.row_images(row, columns, entry.part.folders, self.source.max_pixels)
            turns = conversations.with_images(turns, responses, len(images)) if images or has_parts else turns
        for response in responses:
            self._lone_marks += bool(response) and response[0].role == THINKING and ended_by_lone_mark(response)
        return Prompt(turns, images), responses

    def _record(self, entry: Entry, cells: Sequence[Any]) -> Record:
        """The responses in `cells`, with the rubric and the reference that a judge of pairs is shown."""
        prompt, responses = self._exchange(entry, *layouts.sides_of(entry.layout, entry.fields, cells))
        rubric, reference, saw_label = self._rubrics.guide(entry.place, entry.fields, entry.layout.columns)
        if rubric or reference:
            prompt = Prompt(prompt.conversation, prompt.images, rubric, reference)
        return Record(entry, entry.id, prompt, responses, rubric, saw_label)


def _repeats(hashes: array[int]) -> int:
    """A set would take ten times the room of the array."""
    import numpy as np

    return int(np.count_nonzero(np.diff(np.sort(hashes)) == 0))
