"""Grade every response in a source."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.core.rubric import Pitfalls
from rubric_rm.grading.report import ReportPage
from rubric_rm.grading.submissions import Submission, SubmissionReader, read_fallback
from rubric_rm.grading.summary import GradeSummary, Tally
from rubric_rm.judging.grader import Grade, Grader
from rubric_rm.judging.judge import Judge
from rubric_rm.readers.sources import parse_source
from rubric_rm.store.batch import open_batch
from rubric_rm.store.folder import Rows
from rubric_rm.store.journal import JournalClient

GRADES_FILE = "grades.jsonl"
_REMEDY = (
    "A grader has to give its verdict inside <answer>, as it is asked to. Try an instruction-tuned or larger model."
)


def grade(
    data: str | os.PathLike[str],
    grader: Grader | Judge | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    rubric: Any = None,
    pitfalls: Pitfalls = "faults",
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> GradeSummary:
    """Grade each response in `data`, and write the grades, the summary and a page to `out`. Calling it again resumes.

    `rubric` is for rows that have none: a `Path`, or anything that `Rubric.of` reads. `pitfalls` is for RaR's.
    `limit` takes a random sample, which `seed` fixes. All rows are checked before the first call.
    """
    source = parse_source(data, columns, split=split, pitfalls=pitfalls)
    reader = SubmissionReader(source, read_fallback(rubric, source))
    rows = Rows(source, reader, lambda row: (row.prompt.conversation, row.response), limit, seed, progress)
    with ExitStack() as stack:
        if isinstance(grader, Judge):
            grader = Grader(grader.client, grader.sampling)
        given = grader if isinstance(grader, Grader) else stack.enter_context(Grader.load(grader))
        client, mode, per_call = given.client, given.mode, given.per_call
        settings = {"judge": client.identity, "mode": mode, "per_call": per_call, **asdict(given.sampling)}
        batch = stack.enter_context(open_batch(out, "grade", rows, settings, client.name, client._servers))
        remembering = JournalClient(client, batch.journal)
        asked = Grader(remembering, given.sampling, mode=mode, per_call=per_call, retries=given.retries)
        tally, page = stack.enter_context(closing(Tally())), stack.enter_context(closing(ReportPage(batch.folder)))

        def take(row: Submission, result: Grade) -> None:
            if result.loss:
                batch.failed(*result.loss, _REMEDY)
            else:
                batch.succeeded()
            line = {"id": row.id, **result.to_json(), "tags": row.tags}
            for criterion, labels in zip(line["criteria"], row.labels, strict=False):
                criterion["human"] = [label.met for label in labels]
            write(line)
            tally.add(row, result)
            page.add(row, line)

        with batch.writing(GRADES_FILE) as write:
            batch.run(
                rows,
                lambda row: asked.ask(row.prompt, row.response, row.rubric),
                take,
                calls=lambda row: 1 if mode == "rating" else math.ceil(len(row.rubric.criteria) / per_call),
                concurrency=client.concurrency,
                stage="Grading",
                progress=progress,
            )
        progress("Scoring", 0, None)
        notes = [*reader.notes, *rows.notes, *batch.notes]
        summary = tally.summary(
            notes, judge=client.name, mode=mode, calls=batch.journal.made, reused=batch.journal.reused
        )
        page.write(summary, source.name)
        batch.finish(summary.to_json())
    return summary
