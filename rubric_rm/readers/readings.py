"""How each row of a source is to be read: its layout, and what the whole source shows its labels to mean."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.columns import Columns, find_columns, normal
from rubric_rm.readers.context import LONG_TEXT, unseen_text
from rubric_rm.readers.labels.cells import labels_of, names_of
from rubric_rm.readers.labels.evidence import Evidence, Example
from rubric_rm.readers.labels.inference import Inference, Undecided, label_columns
from rubric_rm.readers.labels.numbers import DECIMAL_MARKS, Separators, number
from rubric_rm.readers.labels.votes import Scale, gist, named_place, parse_scale, read_place, side_word
from rubric_rm.readers.nested import flattened
from rubric_rm.readers.old_layouts import (
    Layout,
    battle,
    chosen_and_rejected,
    list_scores,
    pointed_at,
    rated_list,
    recognise,
    responses_of,
    score_cells,
)
from rubric_rm.readers.rows import RawRow, Rejection, Unusable, is_blank
from rubric_rm.readers.sources import Part, Source
from rubric_rm.readers.turns import prompt_turns

Recognised = tuple[str, RawRow, Layout]

# How many of a file's first rows decide whether it is preference data.
HEAD_ROWS = 500
_MAX_UNREADABLE_RUN = 50_000
_MAX_LAYOUTS = 1000
_MAX_SENTENCES = 12


class Readings:
    """`sentences` tells the user each reading that was used, and `inferred` has those that rest on the data.

    `has_turn_zero` is asked about the rows that the parts leave out.
    """

    def __init__(
        self, source: Source, parts: Sequence[Part], all_pairs: bool, has_turn_zero: Callable[[], bool] = lambda: False
    ) -> None:
        self.sentences: list[str] = []
        self.inferred: list[str] = []
        self._has_turn_zero = has_turn_zero
        self._source, self._parts, self._all_pairs = source, parts, all_pairs
        self._given = parse_scale(source.labels) if source.labels else None
        self._paths = [path for name in source.columns.values() for path in name.split("+") if "." in path]
        self._layouts: dict[tuple[str, ...], Layout | Unusable] = {}
        self._decimals: dict[int, str | None] = {}
        self._part = 0

    def settled(self, part: int) -> Iterator[Recognised | Rejection]:
        """The rows of one part, each with a layout that is ready to read it."""
        self._part = part
        for item in self.recognised(part):
            if not isinstance(item, Rejection) and not item[2].is_settled:
                self._settle(item[2], item[1])
            yield item

    def recognised(self, part: int) -> Iterator[Recognised | Rejection]:
        """A file is refused if its first rows have no layout, or if a very long run of rows has none."""
        waiting: list[Rejection] | None = []
        refusal, run = None, 0
        for item in self._parts[part].read():
            if not isinstance(item, Rejection):
                record, layout = self._layout(item[1])
                if isinstance(layout, Layout):
                    yield from waiting or ()
                    waiting, run = None, 0
                    yield item[0], record, layout
                    continue
                item = Rejection(item[0], layout.reason, layout.detail)
                refusal = refusal or f"{item.place}: {item.detail} Its columns are {list(record)!r:.400}."
            if (run := run + 1) > _MAX_UNREADABLE_RUN:
                raise RubricRMError(f"{item.place}: {item.detail} The {run - 1:,} rows before it are unreadable too.")
            if waiting is None:
                yield item
                continue
            waiting.append(item)
            if run >= HEAD_ROWS and refusal:
                raise RubricRMError(refusal)
        if waiting and refusal:
            raise RubricRMError(refusal)
        yield from waiting or ()

    def _layout(self, record: RawRow) -> tuple[RawRow, Layout | Unusable]:
        """Nested fields are looked at only where the row's own columns leave something missing."""
        layout = self._layout_of(record)
        is_whole = isinstance(layout, Layout) and not isinstance(layout.columns.get(record, "responses"), dict)
        if is_whole and isinstance(layout, Layout) and "prompt" in layout.columns:
            return record, layout
        if not self._paths and not any(isinstance(value, dict) for value in record.values()):
            return record, layout
        inner = self._layout_of(flat := flattened(record, self._paths))
        if is_whole and not (isinstance(inner, Layout) and "prompt" in inner.columns):
            return record, layout
        return flat, inner

    def _layout_of(self, record: RawRow) -> Layout | Unusable:
        keys = tuple(record)
        if keys not in self._layouts:
            if len(self._layouts) > _MAX_LAYOUTS:
                self._layouts.clear()
            try:
                layout = recognise(find_columns(keys, self._source.columns))
                layout.all_pairs, layout.decimal = self._all_pairs, self._decimal
                self._layouts[keys] = layout
            except Unusable as problem:
                self._layouts[keys] = problem.with_traceback(None)
        return self._layouts[keys]

    def _settle(self, layout: Layout, record: RawRow) -> None:
        columns, is_labelled = layout.columns, self._is_labelled(layout)
        evidence = self._evidence[_key(columns)] if is_labelled or "turn" in columns else Evidence()
        layout.scale = self._given or Scale()
        if layout.read is chosen_and_rejected and (is_labelled := evidence.pointing > 0):
            layout.read, columns.roles["label"] = pointed_at, columns.roles["chosen"]
        ground = "--labels" if self._given else ""
        if is_labelled and evidence.examples and not self._given:
            try:
                layout.scale, ground = Inference(self._source.location, columns, evidence).scale()
            except Undecided:
                if not columns.side_scores:
                    raise
                layout.read, is_labelled = rated_list, False
        if is_labelled and evidence.examples:
            self.say(_labels_sentence(layout, evidence, ground), is_inferred=True)
        else:
            self.say(layout.describe(), is_inferred=False)
        self._settle_context(layout, evidence)
        if unseen := unseen_text(record, columns.unused()):
            self.say(unseen, False)

    def unlabelled(self, columns: Columns) -> Layout:
        """The layout of rows without a label, whose responses are to be judged as a labelled row's would be."""
        self._settle_context(layout := Layout(columns, battle), Evidence())
        return layout

    def _settle_context(self, layout: Layout, evidence: Evidence) -> None:
        if "turn" in (columns := layout.columns):
            layout.first_turn = 0 if evidence.has_turn_zero or self._has_turn_zero() else 1
            turn = columns.roles["turn"][0]
            self.say(
                f"{turn!r} is the turn that a vote is on, from {layout.first_turn}. Later turns are left out.", True
            )
        if context := [key for key in columns.context if (key,) != columns.roles.get("history")]:
            self.say(f"The judge also sees {', '.join(map(repr, context))}, unless the prompt already holds it.", True)
        layout.is_settled = True

    def say(self, sentence: str, is_inferred: bool = True) -> None:
        if sentence not in self.sentences and len(self.sentences) < _MAX_SENTENCES:
            self.sentences.append(sentence)
            self.inferred += [sentence] * is_inferred

    def _is_labelled(self, layout: Layout) -> bool:
        """Whether the layout may have labels that point at its responses."""
        columns = layout.columns
        if layout.read is chosen_and_rejected:
            return bool(columns.sides or "responses" in columns) and "chosen" not in self._source.columns
        if layout.read is rated_list:
            return "label" in columns and not columns.side_scores
        return layout.read is battle and bool("label" in columns or columns.raters)

    @cached_property
    def _evidence(self) -> dict[object, Evidence]:
        """A pass over all the parts, since a shard of a sorted set may hold only some of its labels."""
        found: dict[object, Evidence] = defaultdict(Evidence)
        for part in range(len(self._parts)):
            for item in self.recognised(part):
                if not isinstance(item, Rejection):
                    with suppress(Unusable, RecursionError):
                        self._weigh(found[_key(item[2].columns)], *item)
        return found

    def _weigh(self, evidence: Evidence, place: str, record: RawRow, layout: Layout) -> None:
        columns = layout.columns
        evidence.has_turn_zero |= number(columns.get(record, "turn")) == 0
        if not self._is_labelled(layout):
            return
        responses = responses_of(record, columns)
        names = names_of(record, columns, len(responses))
        if layout.read is chosen_and_rejected:
            labels = [label for role in ("chosen", "rejected") if not is_blank(label := columns.get(record, role))]
            points = [label not in responses and _may_point(label, names) for label in labels]
            evidence.pointing += points.count(True) - points.count(False)
        elif layout.read is rated_list and list_scores(record, columns, responses, number) is not None:
            return
        else:
            labels = [label for label in labels_of(record, columns) if not is_blank(label)]
        for label in labels:
            evidence.add(label, names, partial(_example, place, record, columns, responses))

    def _decimal(self) -> str | None:
        if self._source.decimal:
            return DECIMAL_MARKS[self._source.decimal]
        if self._part not in self._decimals:
            separators = Separators()
            for item in self.recognised(self._part):
                if not isinstance(item, Rejection):
                    for cell in score_cells(item[1], item[2].columns):
                        separators.add(cell, item[0])
            self._decimals[self._part] = mark = separators.decimal(self._source.location)
            if mark:
                self.say(f"The decimal mark of the scores is {mark!r}. SOURCE::decimal=point or comma sets it.", True)
        return self._decimals[self._part]


def _key(columns: Columns) -> object:
    """Rows share their evidence if they have the same responses' columns, whatever optional fields they have."""
    label = () if "chosen" in columns and "rejected" in columns else columns.roles.get("label", ())
    return tuple(map(normal, (*columns.sides.values(), *columns.roles.get("responses", ()), *label)))


def _may_point(label: Any, names: Sequence[Any]) -> bool:
    if isinstance(label, list | dict):
        return False
    word, _ = gist(label)
    if (amount := number(word or label)) is not None and -1 <= amount <= len(names):
        return True
    return word == "tie" or bool(side_word(word)) or named_place(label, names) is not None


def _example(place: str, record: RawRow, columns: Columns, responses: Sequence[Any], label: Any) -> Example:
    titles = list(map(repr, columns.sides.values())) or [f"response number {n + 1}" for n in range(len(responses))]
    shown = [f"{title}: {_excerpt(response, -1)}" for title, response in zip(titles, responses, strict=True)]
    asked = columns.get(record, "prompt")
    prompt = _excerpt(asked, -1) if asked or not responses else _excerpt(responses[0], 0)
    return Example(place, prompt, label, shown, names_of(record, columns, len(responses)))


def _excerpt(value: Any, turn: int) -> str:
    with suppress(Unusable, IndexError):
        value = prompt_turns(value)[turn].content
    text = " ".join(str(value)[:1000].split())
    return repr(text if len(text) <= LONG_TEXT else f"{text[:LONG_TEXT]}...")


def _labels_sentence(layout: Layout, evidence: Evidence, ground: str) -> str:
    columns, scale = layout.columns, layout.scale
    titles = list(map(repr, columns.sides.values())) or ["the first response", "the second response"]
    if evidence.most_responses > 2:
        meanings = [f"it names the best response, and numbers count from {scale.first}"]
    elif scale.ends:
        (start, end), ties = scale.ends, ", ".join([f"{sum(scale.ends) / 2:g}", *scale.votes])
        meanings = [f"towards {start:g} means {titles[0]}", f"towards {end:g} means {titles[1]}", f"{ties} means a tie"]
    else:
        spellings: dict[int | None, list[str]] = {0: [], 1: [], None: []}
        for example in evidence.examples.values():
            with suppress(Unusable):
                spellings[read_place(example.label, scale, names_of(defaultdict(str), columns, 2))].append(
                    str(example.label)
                )
        meanings = [
            f"{' or '.join(sorted(labels)[:4])} means {'a tie' if place is None else titles[place]}"
            for place, labels in spellings.items()
            if labels
        ]
        if evidence.kinds["name"] or evidence.models_are_shuffled:
            meanings.append("the name of a model or a column means its response")
    return f"In {label_columns(columns)}, going by {ground}: {'; '.join(meanings) or 'no label names a side'}."
