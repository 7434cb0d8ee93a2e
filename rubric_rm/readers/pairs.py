"""A source's rows to labelled pairs, with a reason for every row that gives none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import DEFAULT_MAX_PIXELS
from rubric_rm.core.pair import Pair
from rubric_rm.core.rubric import is_empty, rubric_text
from rubric_rm.readers.assembly import prompt_of
from rubric_rm.readers.context import up_to_turn, with_context
from rubric_rm.readers.labels.numbers import number
from rubric_rm.readers.old_layouts import Layout, Parsed, battle, compare, score_of
from rubric_rm.readers.pictures import has_image_parts, row_images, with_images
from rubric_rm.readers.readings import HEAD_ROWS, Readings, Recognised
from rubric_rm.readers.row_rubrics import RowRubrics
from rubric_rm.readers.rows import RawRow, Rejection, Row, Unusable, is_blank
from rubric_rm.readers.sources import Source, choose_parts, parse_source
from rubric_rm.readers.turns import unpack


def read_pairs(
    source: str,
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    labels: str | None = None,
    best_and_worst: bool = False,
) -> Iterator[Row | Rejection]:
    """Every comparison in `source`, in order. A pair keeps its stored sides; `chosen` is side A unless it has a place.

    `columns` maps roles to column names, and `labels` spells the labels as `--labels` does. A list of rated
    responses gives every two of them, or only its `best_and_worst`. Data with no preferences at all is an error.
    """
    return iter(PairReader(parse_source(source, columns, split=split, labels=labels), best_and_worst))


class PairReader:
    """One pass over a source. `rows_read` counts raw rows, which differs from what is yielded for lists and groups."""

    def __init__(self, source: Source, best_and_worst: bool = False, rubrics: RowRubrics | None = None) -> None:
        self.source = source
        self.rows_read = 0
        self._parts, self.unread_splits = choose_parts(source)
        self._all_pairs = not best_and_worst
        self.readings = Readings(source, self._parts, self._all_pairs)
        self._rubrics = rubrics or RowRubrics()
        self._part = 0
        self._pictured: dict[int, bool] = {}

    def __iter__(self) -> Iterator[Row | Rejection]:
        for index, part in enumerate(self._parts):
            self._part = index
            yield from self._read_part(part.name)
        if not self.rows_read:
            raise RubricRMError(f"{self.source.location} has no rows. Check that it is the right file, and is whole.")

    def _read_part(self, name: str) -> Iterator[Row | Rejection]:
        groups: dict[Any, list[Recognised]] = {}
        for item in self.readings.settled(self._part):
            self.rows_read += 1
            if isinstance(item, Rejection):
                yield item
                continue
            place, record, layout = item
            try:
                if layout.read:
                    yield from self._rows(layout.read(layout, record), place, record, layout, name)
                else:
                    shared = [layout.columns.get(record, role) for role in ("group", "images")]
                    shared += [record[key] for key in layout.columns.context]
                    key = (hash(str(shared)), prompt_of(record, layout.columns))
                    groups.setdefault(key, []).append((place, record, layout))
            except Unusable as problem:
                yield Rejection(place, problem.reason, problem.detail)
            except RecursionError:
                yield Rejection(place, "malformed", "The row is nested too deeply.")
        lists = [(prompt, rated) for (_, prompt), group in groups.items() for rated in _by_rubric(group)]
        if lists and all(len(rated) == 1 for _, rated in lists):
            aside = " Rows with different rubrics are not compared, unless you pass --column rubric=."
            aside *= len(lists) > len(groups)
            raise RubricRMError(
                f"{self.source.location}: The data is unpaired: each prompt has one rated response, and a judge learns "
                f"from two responses to the same prompt. Use a set with pairs.{aside}"
            )
        for prompt, group in lists:
            place, record, layout = group[0]
            responses = [layout.columns.get(record, "response") for _, record, layout in group]
            scores = [score_of(record, layout.columns, layout.score) for _, record, layout in group]
            try:
                yield from self._rows(compare(prompt, responses, scores, self._all_pairs), place, record, layout, name)
            except Unusable as problem:
                yield Rejection(place, problem.reason, problem.detail)

    def _rows(
        self, outcomes: Sequence[Parsed], place: str, record: RawRow, layout: Layout, name: str
    ) -> Iterable[Row | Rejection]:
        source = _name(layout.columns.get(record, "source")) or name
        id = _name(layout.columns.get(record, "id")) or f"{name}:{self.rows_read}"
        rows: list[Row | Rejection] = []
        outcomes = self._completed(outcomes, record, layout)
        rubric, reference, saw_label = self._rubrics.read(
            record, layout.columns, place, self.source.pitfalls, self.readings.say
        )
        for index, outcome in enumerate(outcomes, 1):
            here, its_id = (place, id) if len(outcomes) == 1 else (f"{place}, pair {index}", f"{id}/{index}")
            if isinstance(outcome, Unusable):
                rows.append(Rejection(here, outcome.reason, outcome.detail))
            else:
                pair = replace(outcome[0], rubric=rubric, reference=reference) if rubric or reference else outcome[0]
                rows.append(Row(pair, here, source, its_id, outcome[1], saw_label))
        return rows

    def _completed(self, outcomes: Sequence[Parsed], record: RawRow, layout: Layout) -> Sequence[Parsed]:
        """The outcomes with the row's context and its images, and without turns that the vote is not on."""
        columns, pairs = layout.columns, [outcome[0] for outcome in outcomes if not isinstance(outcome, Unusable)]
        has_parts = any(map(has_image_parts, pairs))
        has_images = has_parts or "images" in columns
        if not pairs or not (has_images or "turn" in columns or columns.context or columns.chats):
            return outcomes
        folders, max_pixels = self._parts[self._part].folders, self.source.max_pixels or DEFAULT_MAX_PIXELS
        images = row_images(record, columns, folders, max_pixels) if has_images else ()
        if not images and "images" in columns and columns.get(record, "images") != [] and self._all_have_images():
            raise Unusable("missing_image", "The image is blank. To mix in text rows, give each row a list of images.")

        def complete(outcome: Parsed) -> Parsed:
            if isinstance(outcome, Unusable):
                return outcome
            try:
                pair = with_context(_as_voted_on(outcome[0], record, layout), record, columns)
                pair = with_images(pair, images) if images or has_image_parts(pair) else pair
            except Unusable as problem:
                return problem
            return pair, outcome[1]

        return list(map(complete, outcomes))

    def _all_have_images(self) -> bool:
        """Whether the part gives each row one image, and not a list, so that a blank is an image gone missing."""
        if self._part not in self._pictured:
            head = (item for item in islice(self.readings.recognised(self._part), HEAD_ROWS) if isinstance(item, tuple))
            cells = (unpack(layout.columns.get(record, "images")) for _, record, layout in head)
            self._pictured[self._part] = any(
                isinstance(cell, str | bytes | dict) and not is_blank(cell) for cell in cells
            )
        return self._pictured[self._part]


def _by_rubric(group: list[Recognised]) -> Iterable[list[Recognised]]:
    """Scores under different rubrics cannot be compared. A row without one is under that of the row before it."""
    texts = [_rubric_key(layout.columns.get(record, "rubric")) for _, record, layout in group]
    found: dict[str, list[Recognised]] = {}
    current = next(filter(None, texts), "")
    for row, text in zip(group, texts, strict=True):
        found.setdefault(current := text or current, []).append(row)
    return found.values()


def _rubric_key(cell: Any) -> str:
    try:
        return "" if is_empty(cell) else " ".join(rubric_text(cell).split())
    except RubricRMError:
        return str(cell)  # it is refused, with its place, if it is to be shown


def _as_voted_on(pair: Pair, record: RawRow, layout: Layout) -> Pair:
    turn = number(layout.columns.get(record, "turn"))
    # Outside battles, sides that part only at the last turn are about that turn, whatever the column counts.
    if turn is None or not (layout.read is battle or any(role == "user" for role, _ in pair.a + pair.b)):
        return pair
    return up_to_turn(pair, int(turn) + 1 - layout.first_turn)


def _name(value: Any) -> str:
    if type(value) is str and value.isascii():
        return value.strip()[:200]
    return "" if is_blank(value) else str(value).strip()[:200].encode("utf-8", "replace").decode()
