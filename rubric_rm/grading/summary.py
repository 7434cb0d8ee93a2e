"""What a run's grades add up to. Scores follow HealthBench, by tag too."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rubric_rm.analysis.means import Means, prompt_key, text_key
from rubric_rm.core.rubric import Rubric
from rubric_rm.formats.grading import public_turns
from rubric_rm.grading.agreement import Agreement, AgreementCounts
from rubric_rm.grading.submissions import Submission
from rubric_rm.judging.grader import CriterionGrade, Grade

_OVERALL = ""
_MOST_MISSED = 20


@dataclass(frozen=True, kw_only=True)
class GradeSummary:
    """`score` runs from 0 to 100, and is the mean over the `scored` of the `responses`. It is None if there are none.

    A response with a failed criterion has no score. `failures` counts those criteria by cause, and `bounds` is the
    mean over all responses if every one went against its response, and for it. `calls` were made by this run, and
    `reused` by earlier ones. `agreement` is None where no row has people's labels.
    """

    score: float | None
    interval: tuple[float, float] | None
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
    calls: int
    reused: int
    prompt_tokens: int
    completion_tokens: int
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return asdict(self)


class Tally:
    def __init__(self) -> None:
        self._means, self._agreement = Means(), AgreementCounts()
        self._database = self._means.database
        self._database.execute("CREATE TABLE criteria (key, is_fault, missed, lost, text)")
        self._counts: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._low = self._high = 0.0

    def add(self, row: Submission, grade: Grade) -> None:
        prompt = prompt_key(row.prompt)
        whole = {} if grade.score is None else dict.fromkeys((_OVERALL, *row.tags), grade.score)
        self._means.add(prompt, _scores_by_tag(grade) | whole)
        graded = [_missing(criterion) for criterion in grade.criteria if criterion.met is not None]
        self._database.executemany("INSERT INTO criteria VALUES (?, ?, ?, ?, ?)", graded)
        for criterion, labels in zip(grade.criteria, row.labels, strict=False):
            self._agreement.add(prompt, row.tags, criterion, labels)
        if grade.failure:
            self._failures.update(part.failure.value for part in grade.criteria or (grade,) if part.failure)
        if grade.bounds:
            self._low, self._high = self._low + grade.bounds[0], self._high + grade.bounds[1]
        shown = public_turns(row.response)
        self._counts.update(
            responses=1,
            bounded=bool(grade.bounds),
            labelled=bool(row.labels),
            empty=not any(text.strip() for _, text in shown),
            thought=shown != list(row.response),
            criteria=len(row.rubric.criteria),
            prompt_tokens=grade.prompt_tokens,
            completion_tokens=grade.completion_tokens,
        )

    def summary(self, notes: list[str], **about: Any) -> GradeSummary:
        counts, means, agreement = self._counts, self._means.result(), self._agreement.result()
        overall = means.pop(_OVERALL, None)
        low, high = (max(100 * total / (counts["bounded"] or 1), 0.0) for total in (self._low, self._high))
        findings = agreement.findings() if agreement else []
        if self._failures:
            findings.append(self._failure_finding(counts["bounded"] - (overall.rows if overall else 0), low, high))
        return GradeSummary(
            score=overall and overall.score,
            interval=overall and overall.interval,
            bounds=(low, high) if counts["bounded"] else None,
            scored=overall.rows if overall else 0,
            failures=dict(self._failures),
            findings=findings,
            tags={tag: {"score": m.score, "interval": m.interval, "count": m.rows} for tag, m in means.items()},
            most_missed=self._most_missed(),
            agreement=agreement,
            notes=[*notes, *self._notes(about["mode"])],
            responses=counts["responses"],
            criteria=counts["criteria"],
            prompt_tokens=counts["prompt_tokens"],
            completion_tokens=counts["completion_tokens"],
            **about,
        )

    def close(self) -> None:
        self._database.close()

    def _notes(self, mode: str) -> Iterator[str]:
        counts = self._counts
        if faults_only := counts["responses"] - counts["bounded"]:
            yield f"Responses without a score, since no criterion of theirs has positive points: {faults_only:,}."
        if counts["thought"]:
            yield f"Responses that were graded without a part that is marked as thinking: {counts['thought']:,}."
        if counts["empty"]:
            yield f"Responses that are empty, or hold only thinking, and were graded as empty: {counts['empty']:,}."
        if counts["labelled"] and mode == "rating":
            yield "People's labels are for single criteria, and were not used. Drop --mode rating to use them."

    def _failure_finding(self, responses: int, low: float, high: float) -> str:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in self._failures.most_common())
        remedy = {
            "unreachable": "Run the same command again to make the lost calls.",
            "unparsable": "Run it again with --reask 2, which asks about those alone.",
            "truncated": "Raise --max-new-tokens, in a new --out.",
        }.get(self._failures.most_common(1)[0][0], "The reasons are in grades.jsonl.")
        return (
            f"Some grades failed ({causes}). They are neither met nor unmet, so {responses:,} responses are left out "
            f"of the score. With them it would lie between {low:.1f} and {high:.1f}. {remedy}"
        )

    def _most_missed(self) -> list[dict[str, Any]]:
        rows = self._database.execute(
            "SELECT max(text), is_fault, sum(missed), count(*), sum(lost) FROM criteria GROUP BY key, is_fault "
            "HAVING sum(missed) ORDER BY 3 DESC, 5 DESC, 1 LIMIT ?",
            (_MOST_MISSED,),
        )
        return [
            {
                "criterion": text.decode(),
                "fault": bool(is_fault),
                "missed": missed,
                "graded": graded,
                "points_lost": lost,
            }
            for text, is_fault, missed, graded, lost in rows
        ]


def _missing(grade: CriterionGrade) -> tuple[int, bool, bool, float, bytes | None]:
    """A fault is missed when it is met."""
    text, points = grade.criterion.text, grade.criterion.points
    is_missed = grade.met == (points < 0)
    return (
        text_key(text),
        points < 0,
        is_missed,
        abs(points) * is_missed,
        text.encode(errors="replace") if is_missed else None,
    )


def _scores_by_tag(grade: Grade) -> dict[str, float]:
    """The formula on the criteria that carry a tag, unless one of them failed or none has positive points."""
    tagged: dict[str, list[CriterionGrade]] = defaultdict(list)
    for criterion in grade.criteria:
        for tag in filter(None, criterion.criterion.tags):
            tagged[tag].append(criterion)
    scores = {
        tag: Rubric(tuple([each.criterion for each in grades])).score([bool(each.met) for each in grades])
        for tag, grades in tagged.items()
        if not (grade.failure and any(each.met is None for each in grades))
    }
    return {tag: score for tag, score in scores.items() if score is not None}
