"""Have a judge label every row of a source."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from rubric_rm.clients.base import require_at_least
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.core.rubric import Pitfalls
from rubric_rm.judging.contest import Contest, Outcome
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.judging.unparsable import ParseGuard
from rubric_rm.labelling.guidance import Guided, GuidedReader
from rubric_rm.labelling.lines import label_line, pair_line, skipped_line, training_pairs
from rubric_rm.labelling.summary import LabelSummary, Tally
from rubric_rm.readers.entries import Skipped
from rubric_rm.readers.sources import parse_source
from rubric_rm.store.batch import open_batch
from rubric_rm.store.folder import Rows
from rubric_rm.store.journal import journalled

LABELS_FILE, PAIRS_FILE, REVIEW_FILE = "labels.jsonl", "pairs.jsonl", "review.jsonl"
_REMEDY = "Check --format, and that the model was trained for it. To go on all the same, pass --keep-unparsable."


def label(
    data: str | os.PathLike[str],
    judge: PairJudge | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    min_confidence: float | None = None,
    votes: int = 1,
    all_votes: bool = False,
    probabilities: bool = True,
    comparison_strategy: str = "swiss",
    comparison_budget: int | None = None,
    rubric: Any = None,
    pitfalls: Pitfalls = "faults",
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    labels: str | None = None,
    limit: int | None = None,
    keep_unparsable: bool = False,
    seed: int = 0,
    progress: Progress = no_progress,
) -> LabelSummary:
    """Judge each pair in both orders, rank each list, and write verdicts and training pairs to `out`.

    Calling it again resumes, and another `min_confidence` costs no call. `probabilities` asks a language model for
    log-probabilities. `rubric` is for rows that have none: text, or a list of criteria. The rest is as in `evaluate`.
    """
    require_at_least("--votes", votes, 1)
    require_at_least("--comparison-budget", 1 if comparison_budget is None else comparison_budget, 1)
    if min_confidence is not None and not 0.5 <= min_confidence <= 1:
        raise RubricRMError(f"--min-confidence is {min_confidence}. Give a probability from 0.5 to 1.")
    source = parse_source(data, columns, split=split, labels=labels, pitfalls=pitfalls)
    with ExitStack() as stack:
        if isinstance(judge, str | os.PathLike):
            judge = stack.enter_context(Judge.load(judge))
        traits, guard = traits_of(judge), ParseGuard(judge, keep_unparsable=keep_unparsable)
        if isinstance(judge, Judge):
            judge.check_votes(votes)

        def see(judgment: Judgment) -> None:
            guard.see(judgment.failure, judgment.text)

        all_votes |= min_confidence is not None  # votes that stop at a certain verdict overstate their share
        contest = Contest(judge, votes, all_votes, probabilities, comparison_strategy, comparison_budget, see)
        if traits.is_scalar:  # each response is asked about once, whoever it meets
            contest = replace(contest, strategy="all_pairs", budget=None, votes=1, probabilities=True)
        reader = GuidedReader(source, traits, rubric)
        rows = Rows(source, reader, _texts, limit, seed, progress)
        settings = {"judge": traits.identity, "format": traits.format, "prompt_hash": traits.prompt_hash}
        servers = judge.client._servers if isinstance(judge, Judge) else ()
        batch = stack.enter_context(open_batch(out, "label", rows, settings | traits.sampling, judge.name, servers))
        contest = replace(contest, judge=journalled(judge, batch.journal))
        tally = stack.enter_context(closing(Tally()))

        async def work(row: Guided | Skipped) -> Outcome:
            return Outcome([]) if isinstance(row, Skipped) else await contest.decide(row.candidates)

        def take(row: Guided | Skipped, outcome: Outcome) -> None:
            if isinstance(row, Skipped):
                write_label(skipped_line(row))
                return tally.skip(row)
            line, pairs = label_line(row.candidates, outcome), training_pairs(row.candidates, outcome, min_confidence)
            if line["failure"] and not (keep_unparsable and line["failure"] != Failure.UNREACHABLE):
                batch.failed(outcome.failures[0], outcome.detail, _REMEDY)
            elif len(set(row.candidates.responses)) > 1:
                batch.succeeded()
            write_label(line)
            for pair in pairs:
                write_pair(pair_line(row.candidates, outcome, *pair) | reader.blanks | row.carried)
            return tally.add(row.candidates, outcome, line, len(pairs))

        with batch.writing(LABELS_FILE) as write_label, batch.writing(PAIRS_FILE) as write_pair:
            batch.run(
                rows,
                work,
                take,
                calls=lambda row: 0 if isinstance(row, Skipped) else contest.calls_at_once(row.candidates),
                concurrency=traits.concurrency,
                stage="Labelling",
                progress=progress,
                at_end=guard.finish,
            )
        with batch.writing(REVIEW_FILE) as write:
            for line in tally.review():
                write(line)
        notes = [*reader.notes(), *rows.notes, *batch.notes]
        summary = tally.summary(notes, judge=judge.name, calls=batch.journal.made, reused=batch.journal.reused)
        batch.finish(summary.to_json())
    return summary


def _texts(row: Guided | Skipped) -> object:
    return isinstance(row, Guided) and (row.candidates.prompt.conversation, row.candidates.responses)
