"""A source's rows to the responses that are to be graded, each with its rubric."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Prompt
from rubric_rm.core.rubric import GIVEN_RUBRIC_COLUMN, SAW_LABEL_COLUMN, Rubric
from rubric_rm.readers.columns import Columns, normal
from rubric_rm.readers.context import unseen_text
from rubric_rm.readers.criterion_labels import LABEL_NAMES, LOOSE_LABEL_NAMES, RATER_NAMES, Label, criterion_labels
from rubric_rm.readers.entries import Entry, Skipped, read_entries
from rubric_rm.readers.files.rubric_files import read_rubric_file
from rubric_rm.readers.labels.numbers import number
from rubric_rm.readers.rows import Unusable, is_blank
from rubric_rm.readers.sources import Source, choose_parts
from rubric_rm.readers.turns import Messages, unpack

_RESPONSE_NAMES = (
    "response",
    "completion",
    "submission",
    "model_response",
    "model_answer",
    "model_output",
    "prediction",
)
_READ_BY_NAME = (*LABEL_NAMES, *RATER_NAMES, "example_tags", "tags", "reward_model")
_FILE_NAME = re.compile(r"\S{1,300}\.[a-z]{2,5}")
_WEIGHT_NAMES = ("points", "weight", "weights", "criterion_weight", "rubric_weights")
_WEIGH = "To weigh them, put `points` inside each."


@dataclass(slots=True)
class Submission:
    """`labels` has people's labels for each criterion, or is empty."""

    id: str
    prompt: Prompt
    response: Messages
    rubric: Rubric
    tags: tuple[str, ...]
    labels: list[list[Label]]


def read_fallback(rubric: Any, source: Source) -> Rubric | None:
    """`rubric` is a file, or anything that `Rubric.of` reads."""
    if rubric is None:
        return None
    # A name that was mistyped must not become the only criterion.
    is_named = isinstance(rubric, str) and (os.path.isfile(rubric) or _FILE_NAME.fullmatch(rubric))  # noqa: PTH113
    is_file = is_named or isinstance(rubric, os.PathLike)
    return (read_rubric_file if is_file else Rubric.of)(rubric, pitfalls=source.pitfalls)


class SubmissionReader:
    """`fallback` is for rows without a rubric. `notes` say how the rows were read."""

    def __init__(self, source: Source, fallback: Rubric | None) -> None:
        self._source, self._parts, self._fallback = source, choose_parts(source)[0], fallback
        self.notes: dict[str, None] = {}
        self._last_columns: Columns | None = None

    def __call__(self) -> Iterator[Submission]:
        for item in read_entries(self._source, self._parts, self._read):
            # Leaving a row out would change the score.
            if isinstance(item, Skipped):
                raise RubricRMError(f"{item.place}: {item.detail} Mend or remove the row.")
            yield item

    def _read(self, entry: Entry) -> list[Submission]:
        cell, cells = entry.rubric(), self._responses(entry)
        exchanges = [entry.exchange(response) for response in cells.values()] or [entry.exchange()]
        rubric, tags = self._rubric(entry, cell), _tags(entry)
        if entry.columns is not self._last_columns:
            self._last_columns = entry.columns
            self._note_unseen(entry, cells)
        if len(cells) < 2:
            return [Submission(entry.id, *exchanges[0], rubric, tags, self._labels(entry, cell, rubric))]
        if number(entry.named(SAW_LABEL_COLUMN)):
            self.notes["Some rubrics have seen which response is better, and so overstate its lead."] = None
        return [
            Submission(f"{entry.id}/{name}", *exchange, rubric, (*tags, f"response:{name}"), [])
            for name, exchange in zip(cells, exchanges, strict=True)
        ]

    def _note_unseen(self, entry: Entry, responses: Container[str]) -> None:
        columns = entry.columns
        references = [key for key in columns.roles.get("reference", ()) if key not in columns.context]
        unused = (key for key in columns.unused() if key not in responses and normal(key) not in _READ_BY_NAME)
        if note := unseen_text(entry.fields, unused, references):
            self.notes[note] = None

    def _responses(self, entry: Entry) -> dict[str, Any]:
        cells, names = entry.responses(), entry.columns.names
        if len(cells) > 1 or "response" in self._source.columns or "responses" in entry.columns:
            return cells
        # Beside one of these, `answer` is more likely the right answer than the one to grade.
        own = next((names[name] for name in _RESPONSE_NAMES if name in names), None)
        cells = {own: entry.fields[own]} if own else cells
        for name in cells if not own else ():
            self.notes[f"{name!r} was graded as the response. --column response=NAME picks another."] = None
        return cells

    def _rubric(self, entry: Entry, cell: object) -> Rubric:
        if cell is None:
            if self._fallback is None:
                raise Unusable("missing_rubric", "There is no rubric. Add a `rubrics` column, or pass --rubric FILE.")
            rubric = self._fallback
        else:
            if isinstance(cell := unpack(cell), str) and entry.named("binary_labels") is not None:
                cell = [cell]  # in HealthBench's meta-evaluation one criterion may hold a list
            rubric = Rubric.of(cell, f"{entry.place}: the rubric", pitfalls=self._source.pitfalls)
            if self._fallback:
                self.notes["Rows that have a rubric keep it. --rubric is used for the others."] = None
        if rubric.note:
            self.notes[rubric.note] = None
        if entry.named(*_WEIGHT_NAMES) is not None and all(criterion.points == 1 for criterion in rubric.criteria):
            name = next(name for name in _WEIGHT_NAMES if entry.named(name) is not None)
            self.notes[f"The column {name!r} is not read, and each criterion has one point. {_WEIGH}"] = None
        return rubric

    def _labels(self, entry: Entry, cell: object, rubric: Rubric) -> list[list[Label]]:
        count, raters = len(rubric.criteria), entry.named(*RATER_NAMES)
        if "label" not in self._source.columns and entry.named(GIVEN_RUBRIC_COLUMN) is not None:
            if entry.named(*LABEL_NAMES) is not None:
                self.notes[f"People's labels are not compared, since they are for {GIVEN_RUBRIC_COLUMN!r}."] = None
            return []
        given = entry.get("label") if "label" in self._source.columns else entry.named(*LABEL_NAMES)
        labels = criterion_labels(cell, count, given, raters)
        if any(labels):
            return labels
        if "label" in self._source.columns or (loose := entry.named(*LOOSE_LABEL_NAMES)) is None:
            return []
        # Beside one criterion, a lone "yes" or 1 there is more likely the question's answer.
        if entry.named("labels", "label") is None and not isinstance(unpack(loose), list):
            return []
        try:
            labels = criterion_labels(None, count, loose, raters)
        except Unusable:
            return []
        name = next(name for name in LOOSE_LABEL_NAMES if entry.named(name) is not None)
        self.notes[f"{name!r} was read as people's labels for the criteria. --column label= ignores it."] = None
        return labels


def _tags(entry: Entry) -> tuple[str, ...]:
    listed = unpack(entry.named("example_tags", "tags"))
    tags = [str(tag) for tag in (listed if isinstance(listed, list) else [listed]) if not is_blank(tag)]
    if not is_blank(source := entry.get("source")):
        tags.append(f"{entry.columns.roles['source'][0]}:{source!s:.200}")
    return tuple(dict.fromkeys(tags))
