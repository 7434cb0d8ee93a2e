"""Give the judge each row's rubric and reference, or say that it goes without."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rubric_rm.core.rubric import SAW_LABEL_COLUMN
from rubric_rm.judging.pair_judge import JudgeTraits
from rubric_rm.labelling import Line
from rubric_rm.readers.candidates import CandidateReader, Candidates
from rubric_rm.readers.entries import Skipped
from rubric_rm.readers.row_rubrics import RowRubrics
from rubric_rm.readers.rows import is_blank
from rubric_rm.readers.sources import Source


@dataclass(slots=True)
class Guided:
    """`carried` is what the row's pairs take with them into training."""

    candidates: Candidates
    carried: Line


class GuidedReader:
    """After a first pass, `blanks` has each column that some row carries. `datasets` needs every line to have it."""

    def __init__(self, source: Source, traits: JudgeTraits, rubric: Any) -> None:
        self._source, self._reader = source, CandidateReader(source)
        needs = ["rubric"] * traits.needs_rubric + ["reference"] * traits.needs_reference
        self._shown = RowRubrics(
            traits.reads_rubric, traits.reads_reference, f"the format {traits.format}", rubric, needs
        )
        self._carried = RowRubrics(default=rubric)
        self.blanks: Line = {}

    def __call__(self) -> Iterator[Guided | Skipped]:
        return (row if isinstance(row, Skipped) else self._guided(row) for row in self._reader())

    def notes(self) -> list[str]:
        return self._reader.notes

    def _guided(self, row: Candidates) -> Guided:
        entry = row.entry
        where = entry.fields, entry.columns, entry.place, self._source.pitfalls
        shown, found = self._shown.read(*where, self._say), self._carried.read(*where, lambda _: None)
        if shown.rubric or shown.reference:
            row.prompt = replace(row.prompt, rubric=shown.rubric, reference=shown.reference)
        if shown.rubric_saw_label and row.preferred:
            self._say("Some rubrics have seen their row's label, so the judge's agreement with the labels is too high.")
        source = entry.get("source")
        cells = {
            "source": "" if is_blank(source) else str(source)[:200],
            "rubric": found.rubric,
            SAW_LABEL_COLUMN: found.rubric_saw_label,
            "reference": found.reference,
            "images": list(row.prompt.images),
        }
        carried: Line = {name: cell for name, cell in cells.items() if cell}
        self.blanks |= {name: type(carried[name])() for name in carried.keys() - self.blanks.keys()}
        return Guided(row, carried)

    def _say(self, sentence: str) -> None:
        self._reader.readings.say(sentence, True)
