"""Grade every response in a source, and add the grades up. Scores follow HealthBench, by tag too."""

from __future__ import annotations

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Annotated, Any

from rubric_rm.analysis.estimates import Estimate, Means, prompt_key, text_key
from rubric_rm.analysis.findings import Finding, listed
from rubric_rm.analysis.pages import PREVIEW_PIXELS, PageRows, write_page
from rubric_rm.core import options
from rubric_rm.core.episode import is_silent, public, thinking_of, to_messages
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import read_images
from rubric_rm.core.options import argument
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.grading.agreement import Agreement, AgreementCounts
from rubric_rm.judging.grader import CriterionGrade, Grade, Grader, score_of
from rubric_rm.judging.judge import Judge
from rubric_rm.readers.records import Record
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import ResponseReader
from rubric_rm.store import CallEstimate, FolderKind, Rows, open_run
from rubric_rm.store.folder import count_finished
from rubric_rm.store.results import RunResult

GRADES = FolderKind("grade", "grading.json", 1, upgrade=count_finished)
GRADES_FILE, RESPONSES_FILE, REPORT_FILE = "grades.jsonl", "responses.jsonl", "report.html"
# Room for HealthBench's 5,000 rows, which a browser opens in a second or two.
MOST_CHARACTERS = 64_000_000
_REMEDY = "A grader has to end with its verdict, as it is asked to. Try an instruction-tuned or larger model."
_OVERALL = ""
_MOST_MISSED = 20


@dataclass(frozen=True, kw_only=True)
class GradeSummary(RunResult):
    """`score` runs from 0 to 100, and is the mean over the `scored` of the `responses`. A mean below 0 is clipped.

    A response with a failed criterion has no score. `failures` counts those criteria by cause, and `bounds` is the
    mean over all responses if every one went against its response, and for it. Where that could move the mean by more
    than its margin, `score` is None. `agreement` is None where no row has people's labels.
    """

    score: float | None
    interval: tuple[float, float] | None
    unclipped_score: float | None
    unclipped_interval: tuple[float, float] | None
    bounds: tuple[float, float] | None
    responses: int
    scored: int
    criteria: int
    failures: dict[str, int]
    findings: list[str]
    tags: dict[str, dict[str, Any]]
    most_missed: list[dict[str, Any]]
    agreement: Agreement | None
    judge: str
    mode: str
    notes: list[str]


@options.checked
def grade(
    data: Annotated[
        options.PathLike,
        argument("DATA", "Rows with a prompt, a response and a rubric, in a file, a folder or a hub id."),
    ],
    grader: Annotated[Grader | Judge | options.PathLike, options.judge(loaded_by=Grader.load)],
    out: options.ResumedOut,
    *,
    rubric: options.GivenRubric = None,
    pitfalls: options.Pitfalls = "faults",
    split: options.Split = None,
    columns: options.Columns = None,
    limit: Annotated[int | None, options.limit("It counts responses.")] = None,
    keep_unparsable: options.KeepUnparsable = False,
    seed: options.Seed = 0,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    progress: Progress = no_progress,
) -> GradeSummary | CallEstimate:
    """Grade each response in `data`, and write the grades, the summary and a page to `out`. Calling it again resumes.

    `rubric` is a file, or anything that `Rubric.of` reads. All rows are checked before the first call.
    """
    source = parse_source(data, columns, split=split, pitfalls=pitfalls)
    reader = ResponseReader(source, Guidance(fallback=rubric))
    limits: dict[str, Any] = {"dry_run": dry_run, "max_calls": max_calls, "keep_unparsable": keep_unparsable}
    with ExitStack() as stack:
        given = stack.enter_context(Grader.opened(grader))

        def calls(row: Record) -> int:
            assert row.rubric
            try:
                return given.calls_for(row.rubric)
            except RubricRMError as error:
                raise RubricRMError(f"{row.place}: {error}") from None

        rows = Rows.of(reader, lambda row: (row.prompt.conversation, row.response), limit, seed, progress, calls)
        run = stack.enter_context(open_run(out, GRADES, rows, given.settings, progress=progress, **limits))
        tally = stack.enter_context(closing(_Tally()))
        asked, page = run.logged(given), PageRows(MOST_CHARACTERS)

        async def work(row: Record) -> Grade:
            assert row.rubric
            result = await asked.ask(row.prompt, row.response, row.rubric)
            failure, text = result.loss or (None, "")
            run.see(failure, text, _REMEDY)
            return result

        def take(row: Record, result: Grade) -> None:
            if dry_run:
                return
            prompt = prompt_key(row.prompt)
            line = {"id": row.id, **result.to_json(), "tags": row.tags, "prompt_key": f"{prompt:016x}"}
            for criterion, labels in zip(line["criteria"], row.labels, strict=False):
                criterion["human"] = [label.met for label in labels]
            write_grade(line)
            texts = {"prompt": to_messages(row.prompt.conversation), "response": to_messages(row.response)}
            write_response({"id": row.id, **texts, "images": len(row.prompt.images)})
            tally.add(row, prompt, result)
            if page.has_room():
                shown = {"conversation": public(row.prompt.conversation), "response": public(row.response)}
                page.add(line | shown | {"images": read_images(row.prompt.images, max_pixels=PREVIEW_PIXELS)})

        with run.writing(GRADES_FILE) as write_grade, run.writing(RESPONSES_FILE) as write_response:
            run.each(rows, work, take, stage="Grading", calls=calls)
        if dry_run:
            return run.estimate()
        progress("Scoring", 0, None)
        summary = tally.summary(run.notes, judge=given.name, mode=given.mode, **run.usage)
        values = {"summary": summary, "data": source.name, "rows": page}
        write_page(run.folder / REPORT_FILE, __package__, "report.html.j2", script="report.js", **values)
        run.finish(summary.to_json())
    return summary


class _Tally:
    def __init__(self) -> None:
        self._means, self._agreement = Means(), AgreementCounts()
        self._counts, self._failures = Counter[str](), Counter[str]()
        self._low = self._high = 0.0
        # Each row may have criteria of its own, so they are counted in a scratch database, which spills to the disk.
        self._criteria = sqlite3.connect("", check_same_thread=False)
        self._criteria.execute("CREATE TABLE criteria (key, is_fault, missed, lost, text)")

    def add(self, row: Record, prompt: int, grade: Grade) -> None:
        assert row.rubric
        by_tag: dict[str, list[CriterionGrade]] = defaultdict(list)
        for criterion in grade.criteria:
            for tag in filter(None, criterion.criterion.tags):
                by_tag[tag].append(criterion)
        scores = {tag: score_of(criteria) for tag, criteria in by_tag.items()}
        if grade.bounds:
            scores |= dict.fromkeys((_OVERALL, *row.tags), (grade.score, grade.bounds))
            self._low, self._high = self._low + grade.bounds[0], self._high + grade.bounds[1]
        for name, (score, bounds) in scores.items():
            if bounds:
                self._means.add(prompt, {name: score}, bounds)
        graded = [_miss(each, each.degree) for each in grade.criteria if each.degree is not None]
        self._criteria.executemany("INSERT INTO criteria VALUES (?, ?, ?, ?, ?)", graded)
        for criterion, labels in zip(grade.criteria, row.labels, strict=False):
            self._agreement.add(prompt, row.tags, criterion, labels)
        if grade.failure:
            self._failures.update(part.failure.value for part in grade.criteria or (grade,) if part.failure)
        self._counts.update(
            responses=1,
            bounded=bool(grade.bounds),
            scored=grade.score is not None,
            unused_labels=bool(row.labels) and not grade.criteria,
            empty=is_silent(row.response),
            thought=bool(thinking_of(row.response)),
            criteria=len(row.rubric.criteria),
        )

    def summary(self, notes: list[str], **about: Any) -> GradeSummary:
        counts, agreement = self._counts, self._agreement.result()
        means = {name: _figures(mean.percent) for name, mean in self._means.result().items()}
        overall = means.pop(_OVERALL, {})
        low, high = (max(100 * total / (counts["bounded"] or 1), 0.0) for total in (self._low, self._high))
        findings: list[str] = [*agreement.findings()] if agreement else []
        about |= {name: overall.get(name) for name in ("score", "interval", "unclipped_score", "unclipped_interval")}
        about |= {name: counts[name] for name in ("responses", "scored", "criteria")}
        return GradeSummary(
            bounds=(low, high) if counts["bounded"] else None,
            failures=dict(self._failures),
            findings=[*findings, self._failure_finding(low, high)] if self._failures else findings,
            tags=means,
            most_missed=self._most_missed(),
            agreement=agreement,
            notes=[*notes, *self._notes()],
            **about,
        )

    def close(self) -> None:
        self._criteria.close()

    def _notes(self) -> Iterator[str]:
        counts = self._counts
        if faults_only := counts["responses"] - counts["bounded"]:
            yield f"Responses without a score, since no criterion of theirs has positive points: {faults_only:,}."
        if counts["thought"]:
            yield f"Responses with thinking, which the grader was not shown: {counts['thought']:,}."
        if counts["empty"]:
            yield f"Responses that are blank or hold only thinking, and were graded as empty: {counts['empty']:,}."
        if counts["unused_labels"]:
            yield "People's labels are for single criteria, and were not used. Drop --mode rating to use them."

    def _failure_finding(self, low: float, high: float) -> Finding:
        remedy = {
            "unreachable": "Run the same command again to make the lost calls.",
            "unparsable": "Run it again with --reask 2, which asks about those alone.",
            "truncated": "Raise --max-new-tokens, in a new --out.",
        }.get(self._failures.most_common(1)[0][0], "The reasons are in grades.jsonl.")
        evidence = (
            f"Some grades failed ({listed(self._failures)}). They are neither met nor unmet, so "
            f"{self._counts['bounded'] - self._counts['scored']:,} responses have no score. With them the mean lies "
            f"between {low:.1f} and {high:.1f}."
        )
        return Finding("failed_grades", "warning", evidence, remedy)

    def _most_missed(self) -> list[dict[str, Any]]:
        rows = self._criteria.execute(
            "SELECT max(text), is_fault, sum(missed), count(*), sum(lost) FROM criteria GROUP BY key, is_fault "
            "HAVING sum(missed) ORDER BY 3 DESC, 5 DESC, 1 LIMIT ?",
            (_MOST_MISSED,),
        )
        return [
            {"criterion": text.decode(), "fault": bool(fault), "missed": missed, "graded": graded, "points_lost": lost}
            for text, fault, missed, graded, lost in rows
        ]


def _figures(mean: Estimate) -> dict[str, Any]:
    # Whether failures could move a mean too far is decided before clipping, which narrows its interval.
    clipped = mean.clipped()
    shown = {"score": clipped.mean, "interval": clipped.interval}
    shown |= {"unclipped_score": mean.mean, "unclipped_interval": mean.interval}
    return (dict.fromkeys(shown) if mean.is_unsettled else shown) | {"bounds": clipped.bounds, "count": mean.rows}


def _miss(grade: CriterionGrade, met: float) -> tuple[int, bool, bool, float, bytes | None]:
    """A criterion is missed if it earned under half of what it could. For a fault, that is when it is met."""
    criterion = grade.criterion
    lost = 1 - abs(met - criterion.worst)
    text = criterion.text.encode(errors="replace") if lost > 0.5 else None
    return text_key(criterion.text), bool(criterion.worst), lost > 0.5, abs(criterion.points) * lost, text
