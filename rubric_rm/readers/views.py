"""What commands read: labelled pairs, lists of responses to compare, responses to grade, or prompts alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_cell, unpack
from rubric_rm.core.pair import Pair
from rubric_rm.core.rubric import GIVEN_RUBRIC_COLUMN, SAW_LABEL_COLUMN, Rubric, is_empty, rubric_text
from rubric_rm.readers import layouts
from rubric_rm.readers.columns import Columns
from rubric_rm.readers.conversations import parted, prompt_of
from rubric_rm.readers.layouts import MAX_RESPONSES, Layout, Outcomes, Preference, cells_of, outcomes_of, recognise
from rubric_rm.readers.records import HEAD_ROWS, Entry, Reader, Record
from rubric_rm.readers.rows import ROW_FAULTS, Rejection, Row, Unusable, is_blank, number, rejection
from rubric_rm.readers.rubrics import (
    LABEL_NAMES,
    RATER_NAMES,
    Guidance,
    Label,
    RubricReader,
    criterion_labels,
    read_rubric,
    rubric_cell,
)
from rubric_rm.readers.sources import Source, parse_source, recorded_reading

# Beside one of these, `answer` is more likely the right answer than the one to grade.
_TO_GRADE = ("response", "completion", "submission", "model_response", "model_answer", "model_output", "prediction")
# BiGGen's, GDPval's and WritingBench's rubrics.
_PUBLISHED_RUBRICS = ("score_rubric", "rubric_json", "checklist")
_WEIGHT_NAMES = ("points", "weight", "weights", "criterion_weight", "rubric_weights")
_NOT_TWO = (
    "There are not two responses to compare. Name them, as in --column a=NAME --column b=NAME, or "
    "--column responses=NAME for a list. Responses in rows of their own must be gathered into one."
)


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
    return iter(PairReader(parse_source(source, columns, split=split, labels=labels), None, best_and_worst))


class PairReader(Reader[Row | Rejection]):
    """Each comparison that the rows decide, or why one gives no pair. Positions count rows."""

    _optional = ("rubric", "reference", "id", "source")

    def __init__(self, source: Source, guidance: Guidance | None = None, best_and_worst: bool = False) -> None:
        super().__init__(source, guidance)
        self._all_pairs = not best_and_worst
        # Rows with one rated response, by what they answer, and whether the first of each group is wanted.
        self._groups: dict[object, tuple[bool, list[Entry]]] = {}
        self._pictured: dict[int, bool] = {}

    def _layout(self, columns: Columns) -> Layout:
        return Layout(columns, recognise(columns))

    def only(self, positions: Iterable[int] | None) -> Iterator[Row | Rejection]:
        self._groups = {}
        return super().only(positions)

    def _rejected(self, rejection: Rejection) -> Rejection:
        return rejection

    def _read(self, entry: Entry, wanted: Sequence[int]) -> Iterable[Row | Rejection]:
        layout, row = entry.layout, entry.fields
        if layout.kind == "rated":
            shared = [entry.get("group"), entry.get("images"), *(row[key] for key in layout.columns.context)]
            key = id(entry.part), hash(str(shared)), prompt_of(row, layout.columns)
            self._groups.setdefault(key, (bool(wanted), []))[1].append(entry)
        elif wanted:
            cells = cells_of(layout, row)
            return self._rows(entry, cells, outcomes_of(layout, row, cells, self._all_pairs))
        return ()

    def _rest(self) -> Iterator[Row | Rejection]:
        groups, self._groups = self._groups.values(), {}
        lists = [(is_wanted, rated) for is_wanted, group in groups for rated in _by_rubric(group)]
        if lists and all(len(rated) == 1 for _, rated in lists):
            aside = " Rows with different rubrics are not compared, unless you pass --column rubric=."
            raise RubricRMError(
                f"{self.source.location}: The data is unpaired: each prompt has one rated response, and a judge learns "
                f"from two responses to the same prompt. Use a set with pairs.{aside * (len(lists) > len(groups))}"
            )
        for rated in (rated for is_wanted, rated in lists if is_wanted):
            first = self._settled(rated[0])
            scores = [layouts.score_of(each.fields, each.layout.columns, each.layout.score) for each in rated]
            try:
                outcomes = layouts.compare(scores, self._all_pairs)
                yield from self._rows(first, [each.get("response") for each in rated], outcomes)
            except ROW_FAULTS as problem:
                yield self._rejection(first, problem)

    def _rows(self, entry: Entry, cells: Sequence[Any], outcomes: Outcomes) -> list[Row | Rejection]:
        record = self._record(entry, cells)
        prompt, source = record.prompt, record.source or entry.part.name
        if not prompt.images and "images" in entry.layout.columns and entry.get("images") != [] and self._is_pictured():
            raise Unusable("missing_image", "The image is blank. To mix in text rows, give each row a list of images.")
        rows: list[Row | Rejection] = []
        for index, outcome in enumerate(outcomes, 1):
            is_only = len(outcomes) == 1
            place, id = (entry.place, entry.id) if is_only else (f"{entry.place}, pair {index}", f"{entry.id}/{index}")
            if isinstance(outcome, Unusable):
                rows.append(rejection(place, outcome, id))
                continue
            try:
                pair = parted(
                    prompt.conversation, record.responses[outcome.a], record.responses[outcome.b], outcome.winner
                )
            except Unusable as problem:
                rows.append(rejection(place, problem, id))
                continue
            if prompt.images or prompt.rubric or prompt.reference:
                pair = Pair(
                    pair.conversation, pair.a, pair.b, pair.winner, prompt.images, prompt.rubric, prompt.reference
                )
            rows.append(Row(pair, place, source, id, outcome.weight, record.rubric_saw_label))
        return rows

    def _is_pictured(self) -> bool:
        """Whether the part gives each row one image, and not a list, so that a blank is an image gone missing."""
        if (key := id(self._part)) not in self._pictured:
            head = (entry for entry in islice(self._entries([self._part]), HEAD_ROWS) if isinstance(entry, Entry))
            cells = (unpack(entry.get("images")) for entry in head)
            self._pictured[key] = any(isinstance(cell, str | bytes | dict) and not is_blank(cell) for cell in cells)
        return self._pictured[key]


def _by_rubric(group: list[Entry]) -> Iterable[list[Entry]]:
    """Scores under different rubrics cannot be compared. A row without one is under that of the row before it."""
    texts = [_rubric_key(entry.get("rubric")) for entry in group]
    found: dict[str, list[Entry]] = {}
    current = next(filter(None, texts), "")
    for entry, text in zip(group, texts, strict=True):
        found.setdefault(current := text or current, []).append(entry)
    return found.values()


def _rubric_key(cell: Any) -> str:
    try:
        return "" if is_empty(cell) else " ".join(rubric_text(cell).split())
    except RubricRMError:
        return str(cell)  # it is refused, with its place, if it is to be shown


class ListReader(Reader[Record | Rejection]):
    """Each row's two or more responses, with the pairs that its label decides if it has one."""

    def _layout(self, columns: Columns) -> Layout:
        layout = Layout(columns, "unlabelled")
        with suppress(Unusable):
            layout.kind = recognise(columns)
        is_stored = layout.kind in ("processed", "verl")
        if not is_stored and layout.roles in ((), ("response",)) and not columns.sides:
            raise Unusable("missing_responses", _NOT_TWO)
        return layout

    def _rejected(self, rejection: Rejection) -> Rejection:
        return rejection

    def _read(self, entry: Entry, wanted: Sequence[int]) -> Iterable[Record]:
        if not wanted:
            return ()
        if len(cells := cells_of(entry.layout, entry.fields)) > MAX_RESPONSES:
            raise Unusable("too_many_responses", f"The row has {len(cells)} responses. Give at most {MAX_RESPONSES}.")
        outcomes = self._outcomes(entry, cells)
        cells, outcomes = _among_all(entry, cells, outcomes)
        # Of two responses an empty one is judged, and only a null is missing.
        record = self._record(entry, [None if len(cells) > 2 and is_blank(cell) else cell for cell in cells])
        responses, is_pair = record.responses, len(record.responses) == 2
        if sum(map(bool, responses)) < 2:
            raise Unusable("missing_responses", _NOT_TWO)
        with suppress(Unusable):
            if is_pair:
                pair = parted(record.prompt.conversation, responses[0], responses[1], None)
                record.prompt, record.responses = (
                    replace(record.prompt, conversation=pair.conversation),
                    [pair.a, pair.b],
                )
        decided = [(a, b) if winner == "A" else (b, a) for a, b, winner, _ in filter(_is_preference, outcomes)]
        # Equal responses in a list are one response, at the place of the first.
        first = [responses.index(response) for response in responses]
        record.preferred = decided if is_pair else [(first[a], first[b]) for a, b in decided if record.can_teach(a, b)]
        record.is_tied = not record.preferred and any(getattr(each, "reason", "") == "tie" for each in outcomes)
        if record.rubric_saw_label and record.preferred:
            self._say("Some rubrics have seen their row's label, so the judge's agreement with the labels is too high.")
        if not (self._guidance.rubrics or self._guidance.withheld):
            with suppress(RubricRMError):  # a rubric that this judge is not shown must not stop it
                record.rubric_text, _, record.rubric_saw_label = self._carried.guide(
                    entry.place, entry.fields, entry.layout.columns
                )
        return [record]

    @cached_property
    def _carried(self) -> RubricReader:
        return RubricReader(Guidance(), self.source.pitfalls)

    def _outcomes(self, entry: Entry, cells: Sequence[Any]) -> Outcomes:
        layout = entry.layout
        try:
            return () if layout.kind == "unlabelled" else outcomes_of(layout, entry.fields, cells, all_pairs=True)
        except Unusable as problem:
            if problem.reason not in ("tie", "missing_label", "unpaired"):
                raise
            if problem.reason != "tie" and not all(map(is_blank, layouts.score_cells(entry.fields, layout.columns))):
                self._say("Some rows have a label or scores that decide no pair, and count as unlabelled.")
            return [problem]


def _is_preference(outcome: Preference | Unusable) -> bool:
    return isinstance(outcome, Preference)


def _among_all(entry: Entry, cells: Sequence[Any], outcomes: Outcomes) -> tuple[Sequence[Any], Outcomes]:
    """Where `chosen` and `rejected` were picked from a longer list, all of that list is to be judged."""
    columns = entry.layout.columns
    if entry.layout.kind != "chosen" or not (columns.sides or "responses" in columns):
        return cells, outcomes
    listed = layouts.listed_responses(entry.fields, columns)
    known, picked = ([read_cell(cell, "assistant")[-1:] for cell in each] for each in (listed, cells))
    if len(listed) < 3 or not all(ending in known for ending in picked):
        return cells, outcomes
    places = list(map(known.index, picked))
    return listed, [
        each._replace(a=places[each.a], b=places[each.b]) if isinstance(each, Preference) else each for each in outcomes
    ]


class PromptReader(Reader[Record | Rejection]):
    """What each row's responses answer, as a judge of their pairs sees it. A row needs no response."""

    def _layout(self, columns: Columns) -> Layout:
        is_processed = "context_messages" in columns.names and "winner" in columns.names and "prompt" not in columns
        return Layout(columns, recognise(columns) if is_processed else None)

    def _rejected(self, rejection: Rejection) -> Rejection:
        return rejection

    def _read(self, entry: Entry, wanted: Sequence[int]) -> Iterable[Record]:
        if not wanted:
            return ()
        try:
            record = self._record(entry, cells_of(entry.layout, entry.fields))
        except ROW_FAULTS:
            return [self._record(entry, ())]
        with suppress(Unusable):
            if len(record.responses) == 2:
                shared = parted(record.prompt.conversation, record.responses[0], record.responses[1], None).conversation
                record.prompt = replace(record.prompt, conversation=shared)
        return [record]


class ResponseReader(Reader[Record]):
    """Each response by itself, with its rubric and people's labels. A row that cannot be graded is an error."""

    def __init__(self, source: Source, guidance: Guidance | None = None) -> None:
        super().__init__(source, guidance)
        self._fallback = read_rubric(self._guidance.fallback, source.pitfalls)
        self._earlier_labels = recorded_reading(source.location).get("columns", {}).get("label")

    def _layout(self, columns: Columns) -> Layout:
        names, layout = columns.names, Layout(columns)
        if "response" not in columns.mapped and (
            own := next((names[name] for name in _TO_GRADE if name in names), None)
        ):
            columns.roles["response"] = (own,)
        published = next((names[name] for name in _PUBLISHED_RUBRICS if name in names), None)
        if published and not self._fallback and "rubric" not in {*columns.roles, *columns.mapped}:
            columns.roles["rubric"], columns.mapped = (published,), columns.mapped | {"rubric"}
        columns.roles.pop("reference", None)  # a grader is shown none, so it is named like any other column
        self._unfound.pop("reference", None)
        return layout

    def _rejected(self, rejection: Rejection) -> Record:
        # Leaving a row out would change the score.
        raise RubricRMError(f"{rejection.place}: {rejection.detail} Mend or remove the row.")

    def _size(self, entry: Entry) -> int:
        with suppress(Unusable):
            return len(cells_of(entry.layout, entry.fields)) or 1
        return 1

    def _read(self, entry: Entry, wanted: Sequence[int]) -> Iterable[Record]:
        if not wanted:
            return ()
        cells, columns = cells_of(entry.layout, entry.fields), entry.layout.columns
        records = [self._record(entry, cells[index : index + 1], is_guided=False) for index in wanted]
        if not all(record.responses and record.response for record in records):
            raise Unusable(
                "missing_response", "There is no response. If a column holds it, pass --column response=NAME."
            )
        cell = rubric_cell(entry.fields, columns, entry.place)
        rubric, tags, names = self._rubric(entry, cell), _tags(entry), _response_names(entry, len(cells))
        if (
            entry.layout.roles == ("response",)
            and "response" not in columns.mapped
            and columns.names.keys().isdisjoint(_TO_GRADE)
        ):
            self._say(f"{names[0]!r} was graded as the response. --column response=NAME picks another.")
        if len(cells) < 2:
            return [replace(records[0], rubric=rubric, tags=tags, labels=self._labels(entry, cell, rubric))]
        if number(entry.filled(SAW_LABEL_COLUMN)):
            self._say("Some rubrics have seen which response is better, and so overstate its lead.")
        return [
            replace(record, id=f"{entry.id}/{names[index]}", rubric=rubric, tags=(*tags, f"response:{names[index]}"))
            for index, record in zip(wanted, records, strict=True)
        ]

    def _rubric(self, entry: Entry, cell: Any) -> Rubric:
        if cell is not None:
            if isinstance(cell := unpack(cell), str) and entry.filled("binary_labels") is not None:
                cell = [cell]  # in HealthBench's meta-evaluation one criterion may hold a list
            rubric = Rubric.of(cell, f"{entry.place}: the rubric", pitfalls=self.source.pitfalls)
            if self._fallback:
                self._say("Rows that have a rubric keep it. --rubric is used for the others.")
        elif self._fallback:
            rubric = self._fallback
        else:
            raise Unusable("missing_rubric", "There is no rubric. Add a `rubrics` column, or pass --rubric FILE.")
        if rubric.note:
            self._say(rubric.note)
        weights = next((name for name in _WEIGHT_NAMES if entry.filled(name) is not None), None)
        if weights and all(criterion.points == 1 for criterion in rubric.criteria):
            self._say(
                f"The column {weights!r} is not read, and each criterion has one point. To weigh them, put `points` "
                "inside each."
            )
        return rubric

    def _labels(self, entry: Entry, cell: Any, rubric: Rubric) -> list[list[Label]]:
        columns, count, raters = entry.layout.columns, len(rubric.criteria), entry.filled(*RATER_NAMES)
        is_named = "label" in columns.mapped
        given = entry.get("label") if is_named else entry.filled(*LABEL_NAMES)
        # Labels that a row had before `rubrics` wrote its criteria are for other criteria.
        is_rewritten = columns.roles.get("rubric") != (GIVEN_RUBRIC_COLUMN,)
        if is_rewritten and (
            self.source.columns["label"] == self._earlier_labels if is_named else GIVEN_RUBRIC_COLUMN in columns.names
        ):
            if not is_blank(given):
                self._say(f"People's labels are not compared, since they are for {GIVEN_RUBRIC_COLUMN!r}.")
            return []
        if (
            (labels := criterion_labels(cell, count, given, raters))
            or is_named
            or (is_rewritten and SAW_LABEL_COLUMN in columns.names)
        ):
            return labels
        # These names have other uses too, so they count only if they fit the criteria.
        name = next((name for name in ("labels", "label", "ground_truth") if entry.filled(name) is not None), "")
        # Beside one criterion, a lone "yes" or 1 in `ground_truth` is more likely the question's answer.
        with suppress(Unusable):
            if name.startswith("label") or isinstance(unpack(entry.filled(name)), list):
                labels = criterion_labels(None, count, entry.filled(name), raters)
        if labels:
            self._say(f"{name!r} was read as people's labels for the criteria. --column label= ignores it.")
        return labels


def _response_names(entry: Entry, count: int) -> list[str]:
    """Each response's column or system, or else its number."""
    layout, listed = entry.layout, unpack(entry.get("responses"))
    names = [layout.columns.roles[role][0] for role in layout.roles if role != "responses"]
    names = names or list(layout.columns.sides.values()) or list(listed if isinstance(listed, dict) else ())
    return names if len(names) == count else [str(place + 1) for place in range(count)]


def _tags(entry: Entry) -> tuple[str, ...]:
    listed = unpack(entry.filled("example_tags", "tags"))
    tags = [str(tag) for tag in (listed if isinstance(listed, list) else [listed]) if not is_blank(tag)]
    if not is_blank(source := entry.get("source")):
        tags.append(f"{entry.layout.columns.roles['source'][0]}:{source!s:.200}")
    return tuple(dict.fromkeys(tags))
