"""The one reader: each row of a source to a `Record`, or to the reason why it gave none."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar
from unicodedata import normalize

from rubric_rm.core.episode import THINKING, Episode, ended_by_lone_mark, public
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import DEFAULT_MAX_PIXELS
from rubric_rm.core.messages import IMAGE_PART, read_cell, unpack
from rubric_rm.core.pair import Pair, Prompt
from rubric_rm.core.rubric import GIVEN_RUBRIC_COLUMN, SAW_LABEL_COLUMN, Rubric, is_empty
from rubric_rm.readers import conversations, layouts
from rubric_rm.readers.columns import Columns, find_columns, flattened, is_bookkeeping
from rubric_rm.readers.inference import Evidence, Example, Inference, Separators, Undecided
from rubric_rm.readers.layouts import Layout
from rubric_rm.readers.rows import (
    DECIMAL_MARKS,
    ROW_FAULTS,
    RawRow,
    Rejection,
    Unusable,
    is_blank,
    normal,
    number,
    rejection,
    valid_text,
)
from rubric_rm.readers.rubrics import LABEL_NAMES, Guidance, Label, RubricReader, has_seen_label, reference_of
from rubric_rm.readers.sources import Part, Source, choose_parts
from rubric_rm.readers.votes import (
    SIDES,
    Names,
    labels_of,
    named_place,
    names_of,
    normalise_label,
    parse_scale,
    systems_of,
)

T = TypeVar("T")
# How many of a file's first rows decide whether it is of any use.
HEAD_ROWS = 500
_MAX_UNREADABLE_RUN = 50_000
_MAX_LAYOUTS, _MAX_NOTES, _MAX_NAMED = 1000, 20, 30
_LONG_TEXT = 80


class Entry(NamedTuple):
    """A row whose layout is known, and whose cells are still unread. `fields` may have its nested fields too."""

    place: str
    id: str
    row: RawRow
    fields: RawRow
    layout: Layout
    part: Part

    def get(self, role: str) -> Any:
        return self.layout.columns.get(self.fields, role)

    def filled(self, *names: str) -> Any:
        return self.layout.columns.filled(self.fields, *names)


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
        return len(self.responses) > 1 and any(
            turns[-1].content.strip() == self.reference for turns in self.responses if turns
        )

    def pair(self, first: int, second: int) -> Pair:
        prompt, sides = self.prompt, (self.responses[first], self.responses[second])
        return Pair(prompt.conversation, *sides, None, prompt.images, prompt.rubric, prompt.reference)

    def can_teach(self, first: int, second: int) -> bool:
        """Whether both say something, and not the same. Other pairs still count towards a win rate."""
        a, b = ([turn.content.strip() for turn in public(self.responses[place])] for place in (first, second))
        return any(a) and any(b) and a != b

    def with_rubric(self, text: str, saw_label: bool) -> RawRow:
        """The row with a new rubric. One that it had moves to `given_rubric`, since a row can have only one."""
        entry, columns, row, given = self.entry, self.entry.layout.columns, RawRow(), None
        for key, cell in entry.row.items():
            if normal(key) in ("rubric", "rubrics") or (key,) == columns.roles.get("rubric"):
                given = given if is_empty(cell) else cell
            elif normal(key) == "reward_model" and isinstance(fields := unpack(cell), dict) and "rubrics" in fields:
                given, row[key] = fields["rubrics"], {name: item for name, item in fields.items() if name != "rubrics"}
            elif normal(key) != SAW_LABEL_COLUMN:
                row[key] = cell
        if self.prompt.images:  # a path would lead nowhere from the new folder
            row[columns.roles.get("images", ("images",))[0]] = list(self.prompt.images)
        # The column also tells later readers that people's labels are for other criteria than the new ones.
        if given is not None or entry.filled(*LABEL_NAMES) is not None:
            seen = has_seen_label(entry.fields, columns, str(given), entry.place)
            row |= {GIVEN_RUBRIC_COLUMN: given, f"given_{SAW_LABEL_COLUMN}": seen}
        return row | {"rubric": text, SAW_LABEL_COLUMN: saw_label}


class Reader(ABC, Generic[T]):
    """A view of a source's records. It streams, and can be iterated any number of times.

    `notes` tell the user each reading that rests on the data, and what no judge is shown. `sentences` add the plain
    readings. Both are complete after one pass.
    """

    # A row of JSON may simply lack these, though --column names them.
    _optional: tuple[str, ...] = ("label", "rubric", "reference", "id", "source")

    def __init__(self, source: Source, guidance: Guidance | None = None) -> None:
        self.source, self.rows_read, self._guidance = source, 0, guidance or Guidance()
        self._parts, self.unread_splits = choose_parts(source)
        self._rubrics = RubricReader(self._guidance, source.pitfalls, self._say)
        self._given = parse_scale(source.labels) if source.labels else None
        self._paths = [path for name in source.columns.values() for path in name.split("+") if "." in path]
        self._unfound = {role: name for role, name in source.columns.items() if name}
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._decimals: dict[int, str | None] = {}
        self._said: dict[str, bool] = {}
        self._unseen: dict[str, None] = {}
        self._part, self._repeated_ids, self._lone_marks = self._parts[0], 0, 0

    def __iter__(self) -> Iterator[T]:
        return self.only(None)

    def count(self) -> int:
        """How many positions `only` has to choose from."""
        return sum(self._size(entry) if isinstance(entry, Entry) else 1 for entry in self._entries(self._parts))

    def only(self, positions: Iterable[int] | None) -> Iterator[T]:
        """The items at `positions`, from 0, or all. The messages, rubrics and images of other rows are not read."""
        self.rows_read = self._lone_marks = position = 0
        ids, chosen = array("q"), None if positions is None else set(positions)
        for entry in self._entries(self._parts):
            self.rows_read += 1
            size = self._size(entry) if isinstance(entry, Entry) else 1
            wanted = [index for index in range(size) if chosen is None or position + index in chosen]
            position += size
            if isinstance(entry, Rejection):
                yield from [self._rejected(entry)] if wanted else ()
                continue
            if "id" in entry.layout.columns and entry.layout.kind != "rated":
                ids.append(hash(entry.id))
            try:
                yield from self._read(self._settled(entry), wanted)
            except ROW_FAULTS as problem:
                yield self._rejected(self._rejection(entry, problem))
        yield from self._rest()
        self._repeated_ids = len(ids) - len(set(ids))
        if not self.rows_read:
            raise RubricRMError(f"{self.source.location} has no rows. Check that it is the right file, and is whole.")
        for role, name in self._unfound.items():
            raise RubricRMError(f"{self.source.location} has no column {name!r}. Check --column {role}={name}.")

    @property
    def notes(self) -> list[str]:
        return [sentence for sentence in self.sentences if self._said.get(sentence, True)]

    @property
    def sentences(self) -> list[str]:
        found, names = list(self._said), [f"{name!r:.60}" for name in self._unseen]
        if names:
            listed = ", ".join(names[:_MAX_NAMED]) + " and more" * (len(names) > _MAX_NAMED)
            found.append(f"The judge does not see {listed}. --column context=NAME shows it.")
        if self._lone_marks:
            found.append(
                f"Responses whose text up to a lone closing mark was taken for thinking: {self._lone_marks:,}."
            )
        if self._repeated_ids:
            found.append(f"Rows with the id of an earlier row: {self._repeated_ids:,}. --column id= numbers the rows.")
        return found

    @abstractmethod
    def _layout(self, columns: Columns) -> Layout:
        """How this view reads rows with these columns. Raises `Unusable` if it cannot."""

    @abstractmethod
    def _read(self, entry: Entry, wanted: Sequence[int]) -> Iterable[T]:
        """Those of the row's items that are `wanted`."""

    @abstractmethod
    def _rejected(self, rejection: Rejection) -> T: ...

    def _size(self, entry: Entry) -> int:
        return 1

    def _rest(self) -> Iterable[T]:
        """Items that had to wait for the last row."""
        return ()

    def _say(self, sentence: str, is_note: bool = True) -> None:
        if len(self._said) < _MAX_NOTES:
            self._said.setdefault(sentence, is_note)

    def _rejection(self, entry: Entry, problem: Exception) -> Rejection:
        rejected = rejection(entry.place, problem, entry.id)
        if rejected.reason in ("missing_prompt", "missing_response", "missing_rubric"):
            rejected.detail += f" Its columns are {list(entry.row)!r:.300}."
        return rejected

    def _entries(self, parts: Sequence[Part]) -> Iterator[Entry | Rejection]:
        """A file is refused if its first rows have no layout, or if a very long run of rows has none."""
        count = 0
        for part in parts:
            waiting: list[Rejection] | None = []
            refusal, run = None, 0
            for item in part.read():
                id = f"{part.name}:{(count := count + 1)}"
                if not isinstance(item, Rejection):
                    fields, layout = self._fields(item[1])
                    if not layout.problem:
                        yield from waiting or ()
                        waiting, run = None, 0
                        yield Entry(
                            item[0], short_name(layout.columns.get(fields, "id")) or id, item[1], fields, layout, part
                        )
                        continue
                    item = rejection(item[0], layout.problem)
                    refusal = refusal or f"{item.place}: {item.detail} Its columns are {list(fields)!r:.400}."
                if (run := run + 1) > _MAX_UNREADABLE_RUN:
                    raise RubricRMError(
                        f"{item.place}: {item.detail} The {run - 1:,} rows before it are unreadable too."
                    )
                item.id = id
                if waiting is None:
                    yield item
                elif run >= HEAD_ROWS and refusal:
                    break
                else:
                    waiting.append(item)
            if waiting and refusal:
                raise RubricRMError(refusal)
            yield from waiting or ()

    def _fields(self, row: RawRow) -> tuple[RawRow, Layout]:
        """Nested fields are looked at only where the row's own columns leave something missing."""
        own = self._layout_of(row)
        is_whole = not own.problem and all(path in row for path in self._paths)
        if is_whole and "prompt" in own.columns:
            return row, own
        if not self._paths and not any(isinstance(value, dict) for value in row.values()):
            return row, own
        inner = self._layout_of(flat := flattened(row, self._paths))
        return (row, own) if is_whole and (inner.problem or "prompt" not in inner.columns) else (flat, inner)

    def _layout_of(self, row: RawRow) -> Layout:
        if (layout := self._layouts.get(keys := tuple(row))) is None:
            if len(self._layouts) > _MAX_LAYOUTS:
                self._layouts.clear()
            try:
                columns = find_columns(keys, self.source.columns, self._optional)
                for role in (*columns.roles, *["label"] * bool(columns.raters)):
                    self._unfound.pop(role, None)
                layout = self._layout(columns)
            except Unusable as problem:
                layout = Layout(Columns({}), problem=problem.with_traceback(None))
            self._layouts[keys], layout.decimal = layout, self._decimal
        return layout

    def _settled(self, entry: Entry) -> Entry:
        """`entry`, with a layout that is ready to read it. Its columns that no judge will see are noted."""
        layout, self._part = entry.layout, entry.part
        if layout.unshown is None:
            self._settle(layout)
            keys = layout.columns.unshown(entry.fields, self._columns_read(layout))
            layout.unshown = {key: is_bookkeeping(key) for key in keys}
        for key, is_harmless in list(layout.unshown.items()):
            cell = entry.fields[key]
            if isinstance(cell, str) and len(cell) > _LONG_TEXT if is_harmless else not is_empty(cell):
                self._name_unseen(key)
                del layout.unshown[key]
        return entry

    def _columns_read(self, layout: Layout) -> list[str]:
        names = layout.columns.names
        stored = ("context_messages", "target", "chosen", "rejected") if "context_messages" in names else ()
        # Chosen and rejected beside the responses are copies of them, or point at them.
        copies = (
            layout.columns.sides.values()
            if layout.kind == "chosen"
            else layout.columns.roles.get("rejected", ())
            if layout.kind == "pointed"
            else ()
        )
        return [*layout.response_columns, *copies, *(names[name] for name in stored if name in names)]

    def _name_unseen(self, key: str) -> None:
        if len(self._unseen) <= _MAX_NAMED:
            self._unseen[key] = None

    def _settle(self, layout: Layout) -> None:
        columns, is_labelled = layout.columns, self._is_labelled(layout)
        has_turns = "turn" in columns and layout.kind in ("chosen", "pointed", "battle", "list", "unlabelled")
        evidence = self._evidence[_evidence_key(columns)] if is_labelled else Evidence()
        layout.scale, ground = self._given or layout.scale, "--labels"
        if layout.kind == "chosen" and is_labelled:
            is_labelled = self._chosen_points(layout, evidence)
        inference = Inference(self.source.location, columns, evidence)
        if is_labelled and evidence.examples and not self._given:
            try:
                layout.scale, ground = inference.scale()
            except Undecided:
                if not columns.side_scores:
                    raise
                layout.kind, is_labelled = "list", False
        if is_labelled and evidence.examples:
            self._say(inference.sentence(layout.scale, ground))
        elif layout.kind not in (None, "unlabelled"):
            self._say(layout.describe(), is_note=False)
        if has_turns:
            layout.first_turn, turn = (
                0 if any(each.has_turn_zero for each in self._evidence.values()) else 1,
                columns.roles["turn"][0],
            )
            self._say(f"{turn!r} is the turn that a vote is on, from {layout.first_turn}. Later turns are left out.")
        if context := [key for key in columns.context if (key,) != columns.roles.get("history")]:
            self._say(f"The judge also sees {', '.join(map(repr, context))}, unless the prompt already holds it.")

    def _chosen_points(self, layout: Layout, evidence: Evidence) -> bool:
        """Whether `chosen` and `rejected` point at the responses beside them, and are not responses themselves."""
        commonest = max(("text", "name", "pointer"), key=lambda kind: evidence.chosen[kind])
        chosen, rejected = (layout.columns.roles[role][0] for role in ("chosen", "rejected"))
        if commonest == "name" and not self._given:
            raise RubricRMError(
                f"{self.source.location}: {chosen!r} and {rejected!r} hold names such as "
                f"{next(iter(evidence.examples))!r}, and nothing says which response has which. Add the columns "
                "model_a and model_b, or pass --labels FIRST/SECOND if each name always stands for the same side. If "
                f"they are the responses themselves, pass --column chosen={chosen}."
            )
        if commonest != "text":
            layout.kind, layout.columns.roles["label"] = "pointed", (chosen,)
        return commonest != "text"

    def _is_labelled(self, layout: Layout) -> bool:
        """Whether the layout may have labels that point at its responses."""
        columns = layout.columns
        if layout.kind in ("chosen", "pointed"):
            return bool(columns.sides or "responses" in columns) and "chosen" not in columns.mapped
        if layout.kind == "list":
            return "label" in columns and not columns.side_scores
        return layout.kind == "battle" and bool("label" in columns or columns.raters)

    @cached_property
    def _evidence(self) -> dict[object, Evidence]:
        """A pass over all the parts, since a shard of a sorted set may hold only some of its labels."""
        found: dict[object, Evidence] = defaultdict(Evidence)
        for entry in self._entries(self._parts):
            if isinstance(entry, Entry):
                evidence = found[_evidence_key(entry.layout.columns)]
                evidence.has_turn_zero |= number(entry.get("turn")) == 0
                with suppress(*ROW_FAULTS):
                    if self._is_labelled(entry.layout):
                        _weigh(evidence, entry)
        return found

    def _decimal(self) -> str | None:
        if self.source.decimal:
            return DECIMAL_MARKS[self.source.decimal]
        if (key := id(self._part)) not in self._decimals:
            separators = Separators()
            for entry in self._entries([self._part]):
                for cell in layouts.score_cells(entry.fields, entry.layout.columns) if isinstance(entry, Entry) else ():
                    separators.add(cell, entry.place)
            self._decimals[key] = mark = separators.decimal(self.source.location)
            if mark:
                self._say(f"The decimal mark of the scores is {mark!r}. SOURCE::decimal=point or comma sets it.")
        return self._decimals[key]

    def _record(self, entry: Entry, cells: Sequence[Any], is_guided: bool = True) -> Record:
        """The row's prompt, with its context and images, and the responses in `cells`."""
        layout, columns, row = entry.layout, entry.layout.columns, entry.fields
        turns, cells = layouts.exchange_of(layout, row, cells)
        if layout.kind == "prepared":
            responses = [read_cell(cell, "assistant") for cell in cells]
        elif cells:
            turns, responses = conversations.joined(turns, cells)
        else:
            start = conversations.answer_start(turns)
            turns, responses = turns[:start], [turns[start:]] * (start < len(turns))
        conversations.require_prompt(turns, responses)
        turn = number(entry.get("turn")) if layout.kind else None
        # Outside battles, sides that part only at the last turn are about that turn, whatever the column counts.
        goes_on = turn is not None and any(role == "user" for response in responses for role, _ in response)
        if turn is not None and (goes_on or layout.kind in ("battle", "unlabelled")):
            responses = conversations.up_to_turn(turns, responses, int(turn) + 1 - layout.first_turn)
        if columns.context or columns.chats:
            turns = conversations.with_context(turns, responses, row, columns, self._name_unseen)
        conversations.check(turns, responses)
        images, has_parts = (
            tuple[str, ...](),
            any(IMAGE_PART in text for each in (turns, *responses) for _, text in each),
        )
        if has_parts or "images" in columns:
            images = conversations.row_images(
                row, columns, entry.part.folders, self.source.max_pixels or DEFAULT_MAX_PIXELS
            )
        if has_parts or images:
            turns = conversations.with_images(turns, responses, len(images))
        self._lone_marks += sum(each[0].role == THINKING and ended_by_lone_mark(each) for each in responses if each)
        rubric, reference, saw_label = (
            self._rubrics.guide(entry.place, row, columns) if is_guided else (None, None, False)
        )
        return Record(entry, entry.id, Prompt(turns, images, rubric, reference), responses, rubric, saw_label)


def short_name(value: Any) -> str:
    return "" if is_blank(value) else valid_text(str(value).strip()[:200])


def _evidence_key(columns: Columns) -> object:
    """Rows share their evidence if they have the same responses' columns, whatever optional fields they have."""
    label = () if "chosen" in columns and "rejected" in columns else columns.roles.get("label", ())
    return tuple(map(normal, (*columns.sides.values(), *columns.roles.get("responses", ()), *label)))


def _weigh(evidence: Evidence, entry: Entry) -> None:
    columns, row = entry.layout.columns, entry.fields
    responses = layouts.listed_responses(row, columns)
    names = names_of(row, columns, len(responses))
    if entry.layout.kind in ("chosen", "pointed"):
        labels = [label for role in ("chosen", "rejected") if not is_blank(label := entry.get(role))]
        evidence.chosen.update(_kind_of_chosen(label, responses, names) for label in labels)
    elif entry.layout.kind == "list" and layouts.list_scores(row, columns, responses, number) is not None:
        return
    else:
        labels = labels_of(row, columns)
    for label in labels:
        evidence.add(Example(entry.place, entry.get("prompt"), label, responses, names))


def _kind_of_chosen(label: Any, responses: Sequence[Any], names: Names) -> str:
    if isinstance(label, list | dict) or label in responses or len(text := str(label).strip()) > _LONG_TEXT:
        return "text"
    word, _ = normalise_label(label)
    is_index = (amount := number(word or label)) is not None and -1 <= amount <= len(names)
    if is_index or word == "tie" or word in SIDES or named_place(label, names) is not None:
        return "pointer"
    is_copy = any(turn.content.strip() == text for cell in responses for turn in read_cell(cell, "assistant"))
    return "text" if is_copy else "name"
