"""What commands read: labelled pairs, lists of responses to compare, responses to grade, or prompts alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import mean
from typing import Any

from rubric_rm.core.criterion import Criterion
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_cell
from rubric_rm.core.rubric import GIVEN_RUBRIC_COLUMN, SAW_LABEL_COLUMN, Rubric, rubric_text
from rubric_rm.core.values import is_empty, unpack
from rubric_rm.readers import layouts, rubrics
from rubric_rm.readers.columns import Columns
from rubric_rm.readers.conversations import parted, plain_pair, prompt_of
from rubric_rm.readers.layouts import MAX_RESPONSES, Layout, Outcomes, Preference, cells_of, outcomes_of, recognise
from rubric_rm.readers.records import Reader, Record
from rubric_rm.readers.rows import ROW_FAULTS, Rejection, Row, Unusable, is_blank, number, rejection, short_name
from rubric_rm.readers.rubrics import LABEL_NAMES, RATER_NAMES, Guidance, Label, criterion_labels, rubric_cell
from rubric_rm.readers.schema import Entry
from rubric_rm.readers.sources import Part, Source, parse_source, recorded_reading
from rubric_rm.readers.votes import require_handed_in

# Beside one of these, `answer` is more likely the right answer than the one to grade.
_TO_GRADE = ("response", "completion", "submission", "model_response", "model_answer", "model_output", "prediction")
_OPTION = re.compile(r"(?:option[ _]?)?\w", re.IGNORECASE)
# BiGGen's, GDPval's and WritingBench's rubrics.
_PUBLISHED = ("score_rubric", "rubric_json", "checklist")
_WEIGHT_NAMES = ("points", "weight", "weights", "criterion_weight", "rubric_weights")
_PLAIN_ROLES = {"prompt", "chosen", "rejected", "label", "score_chosen", "score_rejected", "margin"}
_PLAIN_ROLES |= {"source", "id", "group"}
_MODEL_LABELLED = "Some rows are model-labelled. A score on them shows only agreement with that model."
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
    """Each comparison that the rows decide, or why one gives no pair. Positions count rows, or groups of rated ones."""

    _optional = ("rubric", "reference", "id", "source")

    def __init__(self, source: Source, guidance: Guidance | None = None, best_and_worst: bool = False) -> None:
        super().__init__(source, guidance)
        self._all_pairs, self._pictured = not best_and_worst, dict[Part, bool]()

    def _layout(self, columns: Columns) -> Layout:
        kind, roles, guidance = recognise(columns), columns.roles, self._rubrics.guidance
        has_more = columns.context or columns.sides or "reward_model" in columns.names or roles.keys() - _PLAIN_ROLES
        is_plain = kind == "chosen" and not has_more and all(len(keys) == 1 for keys in roles.values())
        return Layout(columns, kind, is_plain=is_plain and guidance.fallback is None and not guidance.needs)

    def _entries(self) -> Iterator[Entry | Rejection]:
        """Rows with one rated response each wait for the last row, and then come as one entry for each prompt."""
        groups: dict[object, list[Entry]] = {}
        for entry in super()._entries():
            if isinstance(entry, Rejection) or entry.layout.kind != "rated":
                yield entry
                continue
            row, columns = entry.fields, entry.layout.columns
            shared = hash(str([entry.get("group"), entry.get("images"), *(row[key] for key in columns.context)]))
            try:
                self._schema.settle(entry)
                require_handed_in(row, columns)
                # Scores under one name hold across files, while ranks and the paths of images are each file's own.
                scale = entry.part if "ranks" in columns or "images" in columns else columns.roles["score"]
                groups.setdefault((scale, shared, prompt_of(row, columns)), []).append(entry)
            except ROW_FAULTS as problem:
                yield rejection(entry.place, problem, entry.id)
        lists = [rated for group in groups.values() for rated in _by_rubric(group)]
        if lists and all(len(rated) == 1 for rated in lists):
            aside = " Rows with different rubrics are not compared, unless you pass --column rubric=."
            raise RubricRMError(
                f"{self.source.location}: The data is unpaired: each prompt has one rated response, and a judge learns "
                f"from two responses to the same prompt. Use a set with pairs.{aside * (len(lists) > len(groups))}"
            )
        yield from (rated[0]._replace(group=rated) for rated in lists)

    def _read(self, entry: Entry) -> list[Row | Rejection]:
        rows = self._pairs(entry)
        if is_model_labelled(entry):
            self._say(_MODEL_LABELLED)
            return [replace(row, is_model_labelled=True) if isinstance(row, Row) else row for row in rows]
        return rows

    def _pairs(self, entry: Entry) -> list[Row | Rejection]:
        if entry.layout.is_plain:
            weight = layouts.chosen_weight(entry.layout, entry.fields)
            if pair := plain_pair(entry.fields, entry.layout.columns):
                return [Row(pair, entry.place, short_name(entry.get("source")) or entry.part.name, entry.id, weight)]
        if entry.group:
            cells, scores = self._rated(entry.group)
            outcomes = layouts.compare(scores, self._all_pairs)
        else:
            cells = cells_of(entry.layout, entry.fields)
            outcomes = outcomes_of(entry.layout, entry.fields, cells, self._all_pairs)
        record = self._record(entry, cells)
        if record.rubric_text and entry.group:  # the rubric is the whole group's, and so is its mark
            record.rubric_saw_label = any(
                rubrics.has_seen_label(each.fields, each.layout.columns, record.rubric_text, each.place)
                for each in entry.group
            )
        if not record.prompt.images and entry.get("images") != [] and self._is_pictured(entry):
            raise Unusable("missing_image", "The image is blank. To mix in text rows, give each row a list of images.")
        if len(outcomes) == 1:
            return [_row(record, outcomes[0], entry.place, entry.id)]
        return [_row(record, each, f"{entry.place}, pair {n}", f"{entry.id}/{n}") for n, each in enumerate(outcomes, 1)]

    def _rated(self, group: Sequence[Entry]) -> tuple[list[Any], list[float | None]]:
        """Each response once. Else one rater's score would meet another's, and a pair would count for every two."""
        given: dict[str, tuple[Any, list[float]]] = {}
        for each in group:
            _, scores = given.setdefault(str(cell := each.get("response")), (cell, []))
            if (score := layouts.score_of(each.fields, each.layout.columns, each.layout.score)) is not None:
                scores.append(score)
        if any(len(set(scores)) > 1 for _, scores in given.values()):
            self._say("A response that is rated in several rows has the mean of its scores.")
        return [cell for cell, _ in given.values()], [mean(scores) if scores else None for _, scores in given.values()]

    def _is_pictured(self, entry: Entry) -> bool:
        """Whether the part gives each row one image, and not a list, so that a blank is an image gone missing."""
        if "images" in entry.layout.columns and entry.part not in self._pictured:
            cells = (unpack(each.get("images")) for each in self._schema.head(entry.part))
            self._pictured[entry.part] = any(isinstance(c, str | bytes | dict) and not is_blank(c) for c in cells)
        return "images" in entry.layout.columns and self._pictured[entry.part]


def is_model_labelled(entry: Entry) -> bool:
    """By the mark that our commands write. In a user's own file, the column may name a person."""
    return "labelled_by" in entry.layout.columns.names and entry.filled("labelled_by") == "judge"


def _row(record: Record, outcome: Preference | Unusable, place: str, id: str) -> Row | Rejection:
    if isinstance(outcome, Unusable):
        return rejection(place, outcome, id)
    prompt, responses = record.prompt, record.responses
    try:
        pair = parted(prompt.conversation, responses[outcome.a], responses[outcome.b], outcome.winner)
    except Unusable as problem:
        return rejection(place, problem, id)
    if prompt.images or prompt.rubric or prompt.reference:
        pair = replace(pair, images=prompt.images, rubric=prompt.rubric, reference=prompt.reference)
    return Row(pair, place, record.source or record.entry.part.name, id, outcome.weight, record.rubric_saw_label)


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

    def _read(self, entry: Entry) -> list[Record]:
        if len(cells := cells_of(entry.layout, entry.fields)) > MAX_RESPONSES:
            raise Unusable("too_many_responses", f"The row has {len(cells)} responses. Give at most {MAX_RESPONSES}.")
        outcomes = self._outcomes(entry, cells)
        decided = [outcome for outcome in outcomes if isinstance(outcome, Preference)]
        pairs = [(a, b) if winner == "A" else (b, a) for a, b, winner, _ in decided]
        listed, places = _whole_list(entry, cells)
        # Of two responses an empty one is judged, and only a null is missing.
        record = self._record(entry, [None if len(listed) > 2 and is_blank(cell) else cell for cell in listed])
        if sum(map(bool, responses := record.responses)) < 2:
            raise Unusable("missing_responses", _NOT_TWO)
        if len(responses) > 2:
            # Equal responses in a list are one response, at the place of the first.
            places = [responses.index(responses[place]) for place in places]
            pairs = [(places[a], places[b]) for a, b in pairs if record.can_teach(places[a], places[b])]
        record.preferred = pairs
        record.is_tied = not pairs and any(isinstance(each, Unusable) and each.reason == "tie" for each in outcomes)
        if record.rubric_saw_label and pairs:
            self._say("Some rubrics have seen their row's label, so the judge's agreement with the labels is too high.")
        if not self._rubrics.guidance.rubrics:
            with suppress(RubricRMError):  # a rubric that this judge is not shown must not stop it
                record.rubric_text, record.rubric_saw_label = self._rubrics.own(
                    entry.place, entry.fields, entry.layout.columns
                )
        return [record]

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


def _whole_list(entry: Entry, cells: Sequence[Any]) -> tuple[Sequence[Any], Sequence[int]]:
    """The longer list that `chosen` and `rejected` were picked from, or else `cells`; and their places in it."""
    columns = entry.layout.columns
    if entry.layout.kind == "chosen" and (columns.sides or "responses" in columns):
        listed = layouts.listed_responses(entry.fields, columns)
        known, picked = ([read_cell(cell, "assistant")[-1:] for cell in each] for each in (listed, cells))
        if len(listed) > 2 and all(ending in known for ending in picked):
            return listed, list(map(known.index, picked))
    return cells, range(len(cells))


class PromptReader(Reader[Record | Rejection]):
    """What each row's responses answer, as a judge of their pairs sees it. A row needs no response."""

    def _layout(self, columns: Columns) -> Layout:
        is_processed = columns.has_judge_prompt and "winner" in columns.names and "prompt" not in columns
        return Layout(columns, recognise(columns) if is_processed else None)

    def _read(self, entry: Entry) -> list[Record]:
        try:
            return [self._record(entry, cells_of(entry.layout, entry.fields))]
        except ROW_FAULTS:
            return [self._record(entry, ())]


class ResponseReader(Reader[Record]):
    """Each response by itself, with its rubric and people's labels. A row that cannot be graded is an error."""

    def __init__(self, source: Source, guidance: Guidance | None = None) -> None:
        super().__init__(source, guidance)
        self._fallback = rubrics.read_rubric(self._rubrics.guidance.fallback, source.pitfalls)
        self._earlier_labels = recorded_reading(source.location).get("columns", {}).get("label")
        self._verdict_columns: dict[tuple[Part, str], bool] = {}

    def _layout(self, columns: Columns) -> Layout:
        own, published = columns.first(_TO_GRADE), columns.first(_PUBLISHED)
        if own and not columns.mapped & {"response", "responses", "a", "b"}:
            # Beside it, `answers` are the right ones, and `option_a` or `A` is one of the question's own.
            columns.sides = {side: key for side, key in columns.sides.items() if not _OPTION.fullmatch(key)}
            if columns.roles.get("responses") == (columns.names.get("answers"),):
                del columns.roles["responses"]
            columns.roles["response"] = (own,)
            columns.mapped |= {"response"} if Layout(columns).roles == ("response",) else set()
        if published and not self._fallback and "rubric" not in {*columns.roles, *columns.mapped}:
            columns.roles["rubric"], columns.mapped = (published,), columns.mapped | {"rubric"}
        columns.roles.pop("reference", None)  # a grader is shown none, so it is named like any other column
        return Layout(columns)

    def _rejected(self, rejected: Rejection) -> Record:
        # Leaving a row out would change the score.
        raise RubricRMError(f"{rejected.place}: {rejected.detail} Mend or remove the row.")

    def _size(self, entry: Entry | Rejection) -> int:
        with suppress(Unusable):
            return max(len(cells_of(entry.layout, entry.fields)), 1) if isinstance(entry, Entry) else 1
        return 1

    def _read(self, entry: Entry) -> list[Record]:
        cells, columns = cells_of(entry.layout, entry.fields), entry.layout.columns
        prompt, sides = layouts.sides_of(entry.layout, entry.fields, cells)
        exchanges = [self._exchange(entry, prompt, [side]) for side in sides or [()]]
        if not all(any(responses) for _, responses in exchanges):
            raise Unusable(
                "missing_response", "There is no response. If a column holds it, pass --column response=NAME."
            )
        cell = rubric_cell(entry.fields, columns, entry.place)
        rubric, tags, names = self._rubric(entry, cell), _tags(entry), _response_names(entry, len(cells))
        if entry.layout.roles == ("response",) and "response" not in columns.mapped:
            self._say(f"{names[0]!r} was graded as the response. --column response=NAME picks another.")
        if len(cells) < 2:
            if (labels := self._labels(entry, cell, rubric.criteria)) and is_model_labelled(entry):
                self._say(_MODEL_LABELLED)
            return [Record(entry, entry.id, *exchanges[0], rubric=rubric, tags=tags, labels=labels)]
        if number(entry.filled(SAW_LABEL_COLUMN)):
            self._say("Some rubrics have seen which response is better, and so overstate its lead.")
        return [
            Record(entry, f"{entry.id}/{name}", *exchange, rubric=rubric, tags=(*tags, f"response:{name}"))
            for name, exchange in zip(names, exchanges, strict=True)
        ]

    def _rubric(self, entry: Entry, cell: Any) -> Rubric:
        if cell is not None:
            if isinstance(cell := unpack(cell), str) and entry.filled("binary_labels") is not None:
                cell = [cell]  # in HealthBench's meta-evaluation one criterion may hold a list
            elif isinstance(cell, str) and (passes := entry.filled("pass_criteria")) is not None:
                cell = [{"criterion": cell, "pass_criteria": passes}]  # MultiChallenge has one question in each row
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

    def _labels(self, entry: Entry, cell: Any, criteria: Sequence[Criterion]) -> list[list[Label]]:
        columns, raters = entry.layout.columns, entry.filled(*RATER_NAMES)
        named = self.source.columns.get("label")
        given = entry.filled(*LABEL_NAMES) if named is None else entry.get("label")
        # Labels that a row had before `rubrics` wrote its criteria are for other criteria.
        is_new = columns.roles.get("rubric") != (GIVEN_RUBRIC_COLUMN,)
        if is_new and (GIVEN_RUBRIC_COLUMN in columns.names if named is None else named == self._earlier_labels):
            if not is_blank(given):
                self._say(f"People's labels are not compared, since they are for {GIVEN_RUBRIC_COLUMN!r}.")
            return []
        labels = criterion_labels(cell, criteria, given, raters)
        if labels or named is not None or (is_new and SAW_LABEL_COLUMN in columns.names):
            return labels
        # These names have other uses too, so they count only if they fit the criteria.
        name = next((name for name in ("labels", "label", "ground_truth") if entry.filled(name) is not None), "")
        # Beside one criterion, a lone "yes" or 1 in `ground_truth` is more likely the question's answer.
        with suppress(Unusable):
            may_be_labels = name.startswith("label") or isinstance(unpack(entry.filled(name)), list)
            if may_be_labels and (any(each.levels for each in criteria) or self._holds_verdicts(entry.part, name)):
                labels = criterion_labels(None, criteria, entry.filled(name), raters)
        if labels:
            self._say(f"{name!r} was read as people's labels for the criteria. --column label= ignores it.")
        return labels

    def _holds_verdicts(self, part: Part, name: str) -> bool:
        """Row by row, the 1 of a rating from 1 to 5 would pass for "met"."""
        if (part, name) not in self._verdict_columns:
            cells = (unpack(each.filled(name)) for each in self._schema.head(part))
            self._verdict_columns[part, name] = all(map(rubrics.are_verdicts, cells))
        return self._verdict_columns[part, name]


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
