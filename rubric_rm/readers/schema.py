"""How each row of a source is to be read: its layout, and what the whole source shows its labels to mean."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_cell
from rubric_rm.core.values import is_empty, snake_case
from rubric_rm.readers import layouts, rows, votes
from rubric_rm.readers.columns import Columns, find_columns, flattened, is_bookkeeping, may_hold_a_response
from rubric_rm.readers.inference import Evidence, Example, Inference, Separators, Undecided
from rubric_rm.readers.layouts import Layout
from rubric_rm.readers.rows import RawRow, Rejection, Unusable, is_blank, number, short_name
from rubric_rm.readers.sources import Part, Source, choose_parts

# How many of a file's first rows decide whether it is of any use.
HEAD_ROWS = 500
_MAX_UNREADABLE_RUN = 50_000
_MAX_LAYOUTS, _MAX_SENTENCES, _MAX_UNSEEN = 1000, 20, 30
_LONG_TEXT = 80
_ONE_WORD = re.compile(r"[\w./:+-]+\w", re.ASCII)


class Entry(NamedTuple):
    """A row whose layout is known, and whose cells are still unread. `fields` may have its nested fields too."""

    place: str
    id: str
    row: RawRow
    fields: RawRow
    layout: Layout
    part: Part
    # Where each row has one rated response: all the rows that answer this one's prompt.
    group: Sequence[Entry] = ()

    def get(self, role: str) -> Any:
        return self.layout.columns.get(self.fields, role)

    def filled(self, *names: str) -> Any:
        return self.layout.columns.filled(self.fields, *names)


class Schema:
    """`recognise` gives the layout for a set of columns, or raises `Unusable`. A row may lack the `optional` roles.

    `said` has each reading that was used, with whether it rests on the data. `unseen` has the columns that reach no
    judge, and `unfound` those that the user named and no row has had.
    """

    def __init__(self, source: Source, recognise: Callable[[Columns], Layout], optional: Collection[str]) -> None:
        self.parts, self.unread_splits = choose_parts(source)
        self.said: dict[str, bool] = {}
        self.unseen: dict[str, None] = {}
        self.unfound = {role: name for role, name in source.columns.items() if name}
        self._source, self._recognise, self._optional = source, recognise, optional
        self._given = votes.parse_scale(source.labels) if source.labels else None
        self._paths = [path for name in source.columns.values() for path in name.split("+") if "." in path]
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._decimals: dict[Part, str | None] = {}
        self._part: Part

    def say(self, sentence: str, is_inferred: bool = True) -> None:
        if len(self.said) < _MAX_SENTENCES:
            self.said.setdefault(sentence, is_inferred)

    def note_unseen(self, column: str) -> None:
        self.unseen[f"{column!r:.60}" if len(self.unseen) < _MAX_UNSEEN else "more"] = None

    def entries(self, parts: Sequence[Part]) -> Iterator[Entry | Rejection]:
        """A file is refused if its first rows have no layout, or if a very long run of rows has none."""
        count = 0
        for part in parts:
            waiting: list[Rejection] | None = []
            refusal, run = None, 0
            for item in part.read():
                id = f"{part.name}:{(count := count + 1)}"
                if not isinstance(item, Rejection):
                    (place, row), (fields, layout) = item, self._fields(item[1])
                    if "id" in layout.columns.roles:
                        id = short_name(layout.columns.get(fields, "id")) or id
                    if not layout.problem:
                        yield from waiting or ()
                        waiting, run = None, 0
                        yield Entry(place, id, row, fields, layout, part)
                        continue
                    item = rows.rejection(place, layout.problem)
                    refusal = refusal or f"{place}: {item.detail} Its columns are {list(fields)!r:.400}."
                item.id, run = id, run + 1
                if run > _MAX_UNREADABLE_RUN:
                    raise RubricRMError(f"{item.place}: {item.detail} The {run - 1:,} rows before it are unreadable.")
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
        is_whole = not own.problem and (not self._paths or all(path in row for path in self._paths))
        if (is_whole and "prompt" in own.columns.roles) or not (self._paths or dict in map(type, row.values())):
            return row, own
        inner = self._layout_of(flat := flattened(row, self._paths))
        return (row, own) if is_whole and (inner.problem or "prompt" not in inner.columns) else (flat, inner)

    def _layout_of(self, row: RawRow) -> Layout:
        if (layout := self._layouts.get(keys := tuple(row))) is None:
            if len(self._layouts) > _MAX_LAYOUTS:
                self._layouts.clear()
            columns = Columns({})
            try:
                columns = find_columns(keys, self._source.columns, self._optional)
                for role in (*columns.roles, *["label"] * bool(columns.raters)):
                    self.unfound.pop(role, None)
                layout = self._recognise(columns)
            except Unusable as problem:
                layout = Layout(columns, problem=problem.with_traceback(None))
            self._layouts[keys], layout.decimal = layout, self._decimal
        return layout

    def settle(self, entry: Entry) -> None:
        """Make the entry's layout ready to read it, and note those of its columns that no judge will see."""
        layout, self._part = entry.layout, entry.part
        if layout.unshown is None:
            self._settle_labels(layout)
            unused = layout.columns.unused(entry.fields, layout.used)
            self._refuse_names(entry, unused)
            layout.unshown = {key: is_bookkeeping(key) for key in unused}
            self._settle_context(entry)
        for key, is_harmless in layout.unshown.items():
            is_content = _has_prose(entry.fields[key]) if is_harmless else not is_empty(entry.fields[key])
            if is_content and key not in (entry.get("chosen"), entry.get("rejected")):
                self.note_unseen(key)
                layout.unshown = {other: mark for other, mark in layout.unshown.items() if other != key}

    def _settle_labels(self, layout: Layout) -> None:
        evidence = self._evidence[_evidence_key(layout.columns)] if _has_labels(layout) else Evidence()
        layout.scale, ground = self._given or layout.scale, "--labels"
        if layout.kind == "chosen" and evidence.examples and self._chosen_points(layout.columns, evidence):
            layout.kind, layout.columns.roles["label"] = "pointed", layout.columns.roles["chosen"]
        if evidence.examples and layout.kind != "chosen":
            inference = Inference(self._source.location, layout.columns, evidence)
            try:
                layout.scale, ground = (layout.scale, ground) if self._given else inference.scale()
                self.say(inference.sentence(layout.scale, ground))
                return
            except Undecided:
                if not layout.columns.side_scores:
                    raise
                layout.kind = "list"
        if layout.kind not in (None, "unlabelled"):
            label = layout.columns.roles.get("label")
            is_idle = layout.kind in ("chosen", "list") and label not in (None, layout.columns.roles.get("chosen"))
            self.say(layout.describe() + (f" {label[0]!r} does not decide." if label and is_idle else ""), is_idle)

    def _chosen_points(self, columns: Columns, evidence: Evidence) -> bool:
        """Whether `chosen` and `rejected` point at the responses beside them, and are not responses themselves."""
        commonest = max(("text", "name", "pointer"), key=lambda kind: evidence.chosen[kind])
        chosen, rejected = columns.roles["chosen"][0], columns.roles["rejected"][0]
        if commonest == "name" and not self._given:
            raise RubricRMError(
                f"{self._source.location}: {chosen!r} and {rejected!r} hold names such as "
                f"{next(iter(evidence.examples))!r}, and nothing says which response has which. Add the columns "
                "model_a and model_b, or pass --labels FIRST/SECOND if each name always stands for the same side. If "
                f"they are the responses themselves, pass --column chosen={chosen}."
            )
        return commonest != "text"

    def head(self, part: Part) -> Iterator[Entry]:
        return (entry for entry in islice(self.entries([part]), HEAD_ROWS) if isinstance(entry, Entry))

    def _refuse_names(self, entry: Entry, unused: Sequence[str]) -> None:
        """Beside two other columns that look like responses, a `chosen` that is never a sentence may only name one."""
        columns, cells = entry.layout.columns, (entry.get("chosen"), entry.get("rejected"))
        if "rejected" not in entry.layout.roles or "chosen" in columns.mapped or not all(map(_is_name, cells)):
            return
        names = [name for cell in cells if len(name := snake_case(cell)) > 1]
        others = [key for key in unused if may_hold_a_response(key) or any(name in snake_case(key) for name in names)]
        is_suspect = (len(others) > 1 or isinstance(cells[0], bool)) and not all(cell in entry.fields for cell in cells)
        if is_suspect and all(_is_name(each.get("chosen")) for each in self.head(entry.part)):
            chosen = columns.roles["chosen"][0]
            raise RubricRMError(
                f"{entry.place}: {chosen!r} is {cells[0]!r}, which may only point at a response in one of "
                f"{others or unused}. Name the responses, as in --column chosen=NAME --column rejected=NAME, or with "
                f"the roles a, b and label. If it is the response itself, pass --column chosen={chosen}."
            )

    def _settle_context(self, entry: Entry) -> None:
        layout, columns = entry.layout, entry.layout.columns
        if "system" not in columns.mapped and columns.roles.get("system") == (columns.names.get("system"),):
            cells = (each.layout.columns.named(each.fields, "system") for each in self.head(entry.part))
            if (names := set(map(short_name, cells)) - {""}) and all(map(_ONE_WORD.fullmatch, names)):
                self.say("'system' seems to name models, and is not shown. --column system=system makes it a prompt.")
                del columns.roles["system"]
        for role in ("prompt", *(role for role in layout.roles if role != "responses")):
            for name in _unread_fields(entry.get(role), "user" if role == "prompt" else "assistant"):
                self.note_unseen(f"{columns.roles[role][0]}.{name}")
        if layout.kind and "turn" in columns:
            layout.first_turn = first = 0 if any(each.has_turn_zero for each in self._evidence.values()) else 1
            self.say(
                f"{columns.roles['turn'][0]!r} is the turn that a vote is on, from {first}. Later turns are left out."
            )
        if context := [key for key in columns.context if (key,) != columns.roles.get("history")]:
            self.say(f"The judge also sees {', '.join(map(repr, context))}, unless the prompt already holds it.")

    @cached_property
    def _evidence(self) -> dict[object, Evidence]:
        """A pass over all the parts, since a shard of a sorted set may hold only some of its labels."""
        found: dict[object, Evidence] = defaultdict(Evidence)
        for entry in self.entries(self.parts):
            if isinstance(entry, Entry):
                evidence = found[_evidence_key(entry.layout.columns)]
                evidence.has_turn_zero |= number(entry.get("turn")) == 0
                with suppress(*rows.ROW_FAULTS):
                    if _has_labels(entry.layout):
                        _weigh(evidence, entry)
        return found

    def _decimal(self) -> str | None:
        if self._source.decimal:
            return rows.DECIMAL_MARKS[self._source.decimal]
        if self._part not in self._decimals:
            separators = Separators()
            for entry in self.entries([self._part]):
                for cell in layouts.score_cells(entry.fields, entry.layout.columns) if isinstance(entry, Entry) else ():
                    separators.add(cell, entry.place)
            self._decimals[self._part] = mark = separators.decimal(self._source.location)
            if mark:
                self.say(f"The decimal mark of the scores is {mark!r}. SOURCE::decimal=point or comma sets it.")
        return self._decimals[self._part]


def _has_prose(cell: Any) -> bool:
    """Whether a cell holds a sentence or a long text, which an id, a name or a score does not."""
    if isinstance(cell, str):
        return len(cell) > _LONG_TEXT or (" " in cell and cell.endswith((".", "?", "!")))
    return isinstance(cell, list | dict) and any(map(_has_prose, cell.values() if isinstance(cell, dict) else cell))


def _unread_fields(cell: Any, speaker: str) -> Iterator[str]:
    """Those fields of an object that hold words, and without which it gives the same turns."""
    for name, value in cell.items() if isinstance(cell, dict) else ():
        with suppress(*rows.ROW_FAULTS):
            if " " in str(value) and read_cell({**cell, name: None}, speaker) == read_cell(cell, speaker):
                yield name


def _is_name(cell: Any) -> bool:
    """Whether `cell` is short and is no sentence, so that it may be a system's name and not its response."""
    return not isinstance(cell, list | dict) and bool(re.fullmatch(r".{0,79}[^.?!]", short_name(cell)))


def _has_labels(layout: Layout) -> bool:
    """Whether the layout may have labels that point at its responses."""
    columns = layout.columns
    if layout.kind in ("chosen", "pointed"):
        return bool(columns.sides or "responses" in columns) and "chosen" not in columns.mapped
    if layout.kind == "list":
        return "label" in columns and not columns.side_scores
    return layout.kind == "battle" and bool("label" in columns or columns.raters)


def _evidence_key(columns: Columns) -> object:
    """Rows share their evidence if they have the same responses' columns, whatever optional fields they have."""
    label = () if "chosen" in columns and "rejected" in columns else columns.roles.get("label", ())
    return tuple(map(snake_case, (*columns.sides.values(), *columns.roles.get("responses", ()), *label)))


def _weigh(evidence: Evidence, entry: Entry) -> None:
    columns, row = entry.layout.columns, entry.fields
    responses = layouts.listed_responses(row, columns)
    names = votes.names_of(row, columns, len(responses))
    if entry.layout.kind in ("chosen", "pointed"):
        labels = [label for role in ("chosen", "rejected") if not is_blank(label := entry.get(role))]
        evidence.chosen.update(_kind_of_chosen(label, responses, names) for label in labels)
    elif entry.layout.kind == "list" and layouts.list_scores(row, columns, responses, number) is not None:
        return
    else:
        labels = votes.labels_of(row, columns)
    for label in labels:
        evidence.add(Example(entry.place, entry.get("prompt"), label, responses, names))


def _kind_of_chosen(label: Any, responses: Sequence[Any], names: votes.Names) -> str:
    if isinstance(label, list | dict) or label in responses or len(text := str(label).strip()) > _LONG_TEXT:
        return "text"
    word, _ = votes.normalise_label(label)
    is_index = (amount := number(word or label)) is not None and -1 <= amount <= len(names)
    if is_index or word == "tie" or word in votes.SIDES or votes.named_place(label, names) is not None:
        return "pointer"
    is_copy = any(turn.content.strip() == text for cell in responses for turn in read_cell(cell, "assistant"))
    return "name" if _is_name(label) and not is_copy else "text"
