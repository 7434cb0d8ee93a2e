"""People's labels of criteria, in any layout that `grade` reads, to the folder that a grader trains on."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data.dataset.grader import LabelledCriterion, write_grader_dataset
from rubric_rm.grading.submissions import SubmissionReader, read_fallback
from rubric_rm.readers.sources import parse_source
from rubric_rm.store.folder import Rows


@dataclass(frozen=True, kw_only=True)
class GraderData:
    """Counts of criteria. `met` is among `train` and `validation`. The `undecided`, on which the labellers split
    evenly, and the `unlabelled` are left out.
    """

    train: int
    validation: int
    met: int
    undecided: int
    unlabelled: int
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return asdict(self)


def prepare_grader(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    validation: float = 0.05,
    rubric: Any = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> GraderData:
    """Write one training row for each labelled criterion in `data`, with the prompt that `grade` will show."""
    source = parse_source(data, columns, split=split)
    reader = SubmissionReader(source, read_fallback(rubric, source))
    rows = Rows(source, reader, lambda row: (row.prompt.conversation, row.response), limit, seed, progress)
    unlabelled = 0

    def examples() -> Iterator[LabelledCriterion]:
        nonlocal unlabelled
        found = False
        for done, row in enumerate(rows, 1):
            unlabelled += len(row.rubric.criteria) - sum(map(bool, row.labels))
            for criterion, labels in zip(row.rubric.criteria, row.labels, strict=False):
                if votes := [label.met for label in labels]:
                    found, asked = True, (row.id, row.prompt, row.response, criterion.text)
                    yield LabelledCriterion(*asked, fmean(votes), votes=votes, points=criterion.points or 1)
            progress("Writing", done, rows.count)
        if not found:
            raise RubricRMError(
                f"No criterion in {source.location} has a label. Give each row `human_labels`, with true or false for "
                "each criterion, or name the column with --column label=NAME."
            )

    counts = write_grader_dataset(examples(), Path(out).expanduser(), validation, overwrite=overwrite)
    return GraderData(**counts, unlabelled=unlabelled, notes=[*reader.notes, *rows.notes])
