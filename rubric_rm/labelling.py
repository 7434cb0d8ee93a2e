"""Label pairs, and rank lists of candidates, with a judge."""

from __future__ import annotations

import heapq
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from string import ascii_uppercase
from typing import Annotated, Any, Literal

from xxhash import xxh3_128

from rubric_rm import __version__
from rubric_rm.analysis.estimates import Means, prompt_key
from rubric_rm.analysis.findings import listed
from rubric_rm.analysis.win_rates import FEWEST_LABELS, WinRate, Wins
from rubric_rm.core import options
from rubric_rm.core.episode import to_messages
from rubric_rm.core.options import Option, argument
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.core.rubric import SAW_LABEL_COLUMN
from rubric_rm.judging.judge import Judge, PairJudge
from rubric_rm.judging.ranking import Ranking, calls_at_once, check_schedule, rank
from rubric_rm.judging.schedules import STOPPED_VOTES
from rubric_rm.readers import Rejection
from rubric_rm.readers.records import Record
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import ListReader
from rubric_rm.store import CallEstimate, FolderKind, Rows, Run, open_run
from rubric_rm.store.folder import count_finished
from rubric_rm.store.results import RunResult

__all__ = ["LabelSummary", "label"]

Line = dict[str, Any]
LABELS = FolderKind("label", "labelling.json", 1, upgrade=count_finished)
LABELS_FILE, PAIRS_FILE, REVIEW_FILE = "labels.jsonl", "pairs.jsonl", "review.jsonl"
_DECIDED_FILE = ".decided.jsonl"
MOST_REVIEWED = 1000
_SHARE_OF_A = {"A": 1.0, "B": 0.0, "tie": 0.5, None: None}


@dataclass(frozen=True, kw_only=True)
class LabelSummary(RunResult):
    """Of the `rows`, `decided` have a winner, and `pairs` were kept to train on.

    `failures` counts the rows without a verdict by cause, and `skipped` those that could not be read. Rows
    `without_probability` have a verdict alone. `agreement` is the percentage of the `labelled` pairs on which the judge
    sides with the data, with a tie as half. `systems` has each named system's share of wins, best first. A figure that
    failed rows could move by more than its margin is None, and has only its bounds.
    """

    rows: int
    decided: int
    ties: int
    pairs: int
    failures: dict[str, int]
    skipped: dict[str, int]
    without_probability: int
    labelled: int
    agreement: float | None
    agreement_bounds: tuple[float, float] | None
    to_review: int
    win_rate: WinRate | None
    systems: dict[str, dict[str, Any]]
    judge: str
    notes: list[str]


@options.checked
def label(
    data: Annotated[
        options.PathLike,
        argument("DATA", "Pairs or lists of responses, labelled or not, in a file, a folder or a hub id."),
    ],
    judge: Annotated[PairJudge | options.PathLike, options.judge(loaded_by=Judge.load)],
    out: options.ResumedOut,
    *,
    min_confidence: Annotated[
        float | None,
        Option("X", "Keep a training pair only if its winner has this probability, such as 0.9.", least=0.5, most=1),
    ] = None,
    votes: options.Votes = 1,
    all_votes: options.AllVotes = False,
    probabilities: options.Probabilities = True,
    comparison_strategy: Annotated[
        Literal["swiss", "all_pairs"],
        Option("NAME", "How a list is ranked: `swiss` holds a tournament, and `all_pairs` judges every pair."),
    ] = "swiss",
    comparison_budget: Annotated[
        int | None,
        options.comparison_budget(
            "Each of the tournament's takes --votes calls.",
            default="3 for each response, or 8 with labels",
            least=1,
        ),
    ] = None,
    rubric: options.GivenRubric = None,
    pitfalls: options.Pitfalls = "faults",
    split: options.Split = None,
    columns: options.Columns = None,
    labels: options.Labels = None,
    limit: options.Limit = None,
    keep_unparsable: options.KeepUnparsable = False,
    seed: options.Seed = 0,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    progress: Progress = no_progress,
) -> LabelSummary | CallEstimate:
    """Judge each pair in both orders, rank each list, and write verdicts and training pairs to `out`.

    Calling it again resumes, and another `min_confidence` costs no call. `rubric` may be text, or a list of criteria.
    """
    check_schedule(comparison_strategy, comparison_budget)
    source = parse_source(data, columns, split=split, labels=labels, pitfalls=pitfalls)
    asking: dict[str, Any] = {"strategy": comparison_strategy, "budget": comparison_budget, "votes": votes}
    # Votes that stop at a certain verdict overstate their share.
    asking |= {"all_votes": votes > 1 and (all_votes or bool(min_confidence)), "probabilities": probabilities}
    wants_probabilities, blanks = probabilities or bool(min_confidence), Line()
    verdicts_from = xxh3_128(repr((__version__, asking, wants_probabilities)).encode())

    def check(row: Record) -> None:
        # `datasets` needs every line to have the columns that any has.
        blanks.update({name: type(cell)() for name, cell in _carried(row).items()})
        verdicts_from.update(ascii((row.id, row.prompt, row.responses, row.preferred, row.label, row.systems)).encode())

    with Judge.opened(judge) as given:
        given.check_votes(votes)
        reader = ListReader(source, given.guidance(rubric))
        rows = Rows.of(reader, lambda row: (row.prompt.conversation, row.responses), limit, seed, progress, check)
        made_from = [rows.fingerprint, verdicts_from.hexdigest(), min_confidence]
        limits: dict[str, Any] = {"dry_run": dry_run, "max_calls": max_calls, "keep_unparsable": keep_unparsable}
        with open_run(out, LABELS, rows, given.settings, progress=progress, **limits) as run:
            asked, before = run.logged(given), (run.saved or {}).get("made_from", [])
            # A new threshold alone changes no verdict, so the replies need not be read again.
            if before[:2] == made_from[:2] and before != made_from and (run.folder / _DECIDED_FILE).exists():
                saved = run.earlier_summary()
                saved["win_rate"] = saved["win_rate"] and WinRate(**saved["win_rate"])
                summary = LabelSummary(**saved)
            else:
                summary = _decide(run, rows, asked, asking, wants_probabilities)
            if dry_run:
                return run.estimate()
            summary = replace(summary, pairs=_write_pairs(run, rows, min_confidence or 0, blanks))
            run.finish(summary.to_json(), made_from=made_from)
    return summary


def _decide(run: Run, rows: Rows[Any], judge: Judge, asking: Line, wants_probabilities: bool) -> LabelSummary:
    """Write the verdicts, the doubtful labels, and the pairs that each row could teach, with their confidence."""
    tally = _Tally()

    async def work(row: Record | Rejection) -> Ranking:
        if isinstance(row, Rejection):
            return Ranking([])
        result = await rank(judge, row.prompt, row.responses, preferred=row.preferred, **asking)
        for judgment in result.judgments:
            run.see(judgment.failure, judgment.text or result.detail)
        return result

    def take(row: Record | Rejection, result: Ranking) -> None:
        write_label(line := _label_line(row, result))
        tally.add(row, result, line)
        if isinstance(row, Record):
            write_decided({"pairs": [(*pair, result.confidence.get(pair)) for pair in _training_pairs(row, result)]})

    def calls(row: Record | Rejection) -> int:
        size = len(row.responses) if isinstance(row, Record) else 0
        return calls_at_once(judge, size, asking["strategy"], asking["budget"])

    with run.writing(LABELS_FILE) as write_label, run.writing(_DECIDED_FILE) as write_decided:
        run.each(rows, work, take, stage="Labelling", calls=calls)
    with run.writing(REVIEW_FILE) as write:
        for *_, line in sorted(tally.doubted, reverse=True):
            write(line)
    return tally.summary(judge=judge.name, notes=[*run.notes, *tally.notes(judge, wants_probabilities)], **run.usage)


def _write_pairs(run: Run, rows: Rows[Any], min_confidence: float, blanks: Line) -> int:
    """Write the pairs that pass the threshold, which one without a probability never does, and return their number."""
    count = 0
    with run.writing(PAIRS_FILE) as write, (run.folder / _DECIDED_FILE).open("rb") as decided:
        for row, line in zip((row for row in rows if isinstance(row, Record)), decided, strict=False):
            for better, worse, confidence in json.loads(line)["pairs"]:
                if (confidence or 0) >= min_confidence:
                    write(_pair_line(row, better, worse, confidence) | blanks | _carried(row))
                    count += 1
        rows.check_unchanged(run.folder)
    return count


def _label_line(row: Record | Rejection, result: Ranking) -> Line:
    line: Line = {"id": row.id, "verdict": None, "probability": result.probability, "failure": None}
    line["rubric"], ranking, scores = result.rubric, result.ranking, result.scores
    if isinstance(row, Rejection):
        return line | {"failure": row.reason, "detail": f"{row.place}: {row.detail}"}
    if len(scores) == 2:
        line |= {"reasoning": result.reasoning, "swapped": result.swapped, "label": row.label}
    else:
        line |= {"ranking": ranking, "scores": scores}
    if not ranking:
        return line | {"failure": result.failures[0].value if result.failures else None, "detail": result.detail}
    is_tie = len(ranking) > 1 and scores[ranking[0]] == scores[ranking[1]]
    return line | {"verdict": "tie" if is_tie else _letter(ranking[0])}


def _training_pairs(row: Record, result: Ranking) -> list[tuple[int, int]]:
    """The better and the worse of each. A row's own label always stands, though a threshold may leave the row out."""
    pairs, ranking = row.preferred, result.ranking
    if not (pairs or row.is_tied) and ranking and result.beats.get(ends := (ranking[0], ranking[-1]), 0) > 0.5:
        pairs = [ends]
    return [pair for pair in pairs if row.can_teach(*pair)]


def _pair_line(row: Record, better: int, worse: int, confidence: float | None) -> Line:
    """TRL's conversational layout, which OpenRLHF's DPO and `prepare` read too. `confidence` is in `chosen`."""
    return {
        "id": row.id + (f"/{_letter(better)}{_letter(worse)}" if len(row.preferred) > 1 else ""),
        "prompt": to_messages(row.prompt.conversation),
        "chosen": to_messages(row.responses[better]),
        "rejected": to_messages(row.responses[worse]),
        "confidence": confidence,
        "labelled_by": "data" if row.preferred else "judge",
    }


def _carried(row: Record) -> Line:
    """What a row's pairs take with them into training."""
    cells: Line = {"source": row.source, "rubric": row.rubric_text, SAW_LABEL_COLUMN: row.rubric_saw_label}
    cells |= {"reference": row.reference, "images": list(row.prompt.images)}
    return {name: cell for name, cell in cells.items() if cell}


def _letter(place: int) -> str:
    """As a spreadsheet names its columns."""
    return (_letter(place // 26 - 1) if place >= 26 else "") + ascii_uppercase[place % 26]


class _Tally:
    """What the verdicts add up to. `doubted` is a heap of the pairs whose label the judge finds least likely."""

    def __init__(self) -> None:
        self._counts, self._failures, self._skipped = Counter[str](), Counter[str](), Counter[str]()
        self.doubted: list[tuple[float, int, Line]] = []
        self._systems, self._agreement, self._wins, self._first_skipped = Means(), Means(), Wins(), ""

    def add(self, row: Record | Rejection, result: Ranking, line: Line) -> None:
        counts = self._counts
        counts["rows"] += 1
        if isinstance(row, Rejection):
            self._skipped[row.reason] += 1
            self._first_skipped = self._first_skipped or line["detail"]
            return
        prompt = prompt_key(row.prompt)
        if len(row.responses) == 2 and (row.systems or not row.is_sorted):
            self._wins.add(prompt, row.systems or ["A", "B"], result.scores[0], _SHARE_OF_A[row.label])
        for name, turns, score in zip(row.systems or (), row.responses, result.scores, strict=False):
            if turns or score is not None:
                self._systems.add(prompt, {name: score})
        if line["verdict"] is None:
            self._failures[line["failure"]] += 1
            for _ in row.preferred:
                self._agreement.add(prompt, {"": None})
            return
        counts["ties" if line["verdict"] == "tie" else "decided"] += 1
        counts["without_probability"] += bool(result.judgments) and not result.confidence
        counts["from_votes"] += result.probability_from == "votes"
        counts["failed_calls"] += len(result.failures)
        counts["stopped_early"] += result.has_stopped_early
        counts["unchecked"] += result.unchecked
        for pair in row.preferred:
            if (share := result.beats.get(pair)) is not None:
                counts["labelled"] += 1
                self._agreement.add(prompt, {"": ((share >= 0.5) + (share > 0.5)) / 2})
                if share < 0.5:
                    self._doubt(row, result, pair, share)

    @cached_property
    def _win_rate(self) -> WinRate | None:
        return self._wins.result()

    def summary(self, **about: Any) -> LabelSummary:
        counts, agreement = self._counts, self._agreement.result().get("")
        about |= {
            name: counts[name] for name in ("rows", "decided", "ties", "pairs", "labelled", "without_probability")
        }
        shares = [(name, share.percent) for name, share in self._systems.result().items()]
        systems = sorted(shares, key=lambda system: -system[1].mean)
        return LabelSummary(
            failures=dict(self._failures),
            skipped=dict(self._skipped),
            agreement=agreement and agreement.percent.headline,
            agreement_bounds=agreement and agreement.percent.bounds,
            to_review=len(self.doubted),
            win_rate=self._win_rate,
            systems={
                name: {"score": s.headline, "interval": s.headline_interval, "bounds": s.bounds, "count": s.rows}
                for name, s in systems
            },
            **about,
        )

    def _doubt(self, row: Record, result: Ranking, pair: tuple[int, int], share: float) -> None:
        line = _pair_line(row, *pair, result.confidence.get(pair)) | {"place": row.place, "rubric": result.rubric}
        if result.reasoning:
            line |= {"reasoning": result.reasoning, "chosen_was": "AB"[pair[0] != result.swapped]}
        push = heapq.heappush if len(self.doubted) < MOST_REVIEWED else heapq.heappushpop
        push(self.doubted, (-share, -self._counts["labelled"], line))

    def notes(self, judge: Judge, wants_probabilities: bool) -> Iterator[str]:
        counts, rate = self._counts, self._win_rate
        if self._skipped:
            yield f"Rows left out: {listed(self._skipped)}. The first is {self._first_skipped}"
        if self._failures:
            yield f"Rows without a verdict: {listed(self._failures)}. The judge's own figures leave them out."
        if counts["failed_calls"]:
            yield f"{counts['failed_calls']:,} calls failed in rows that have a verdict, and were left out of it."
        if counts["without_probability"] and wants_probabilities:
            yield (
                f"Rows without a probability: {counts['without_probability']:,}. The judge gave no usable "
                "log-probabilities for them, so none passes --min-confidence. --votes with a --temperature gives one."
            )
        if counts["from_votes"] and wants_probabilities:
            yield (
                f"Rows whose probability is a share of votes, and not the judge's own: {counts['from_votes']:,}. With "
                "few votes it is often 1, so raise --votes before you rely on a high --min-confidence."
            )
        if counts["unchecked"]:
            yield f"{counts['unchecked']:,} labelled pairs were not checked. A larger --comparison-budget checks more."
        if counts["stopped_early"]:
            yield STOPPED_VOTES
        if counts["ties"] > max(counts["decided"], 10) and not judge.scores_responses:
            yield "Most rows are ties, so the judge's verdict follows the order. Try another judge, or --votes."
        if names := self._wins.others:
            yield (
                f"A win rate takes the same two systems in every row, and one row has {names[0]!r} and {names[1]!r}. "
                "The shares of wins are the judge's alone, and depend on whom each system met."
            )
        if rate and rate.method == "ppi++":
            yield "The corrected win rate holds only if the labelled rows are a random sample of all the rows."
        elif rate and 0 < rate.labels < FEWEST_LABELS:
            yield f"Correcting the win rate takes {FEWEST_LABELS} labelled rows, and there are {rate.labels}."
