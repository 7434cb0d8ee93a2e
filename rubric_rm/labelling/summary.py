"""What a run's verdicts add up to, and the labels that they cast doubt on."""

from __future__ import annotations

import heapq
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from rubric_rm.analysis.means import Means, prompt_key
from rubric_rm.core.judgment import Failure
from rubric_rm.judging.contest import Outcome
from rubric_rm.judging.schedules import STOPPED_VOTES
from rubric_rm.labelling.lines import Line, pair_line
from rubric_rm.labelling.win_rate import FEWEST_LABELS, WinRate, WinRateCounts
from rubric_rm.readers.candidates import Candidates
from rubric_rm.readers.entries import Skipped

MOST_REVIEWED = 1000
_SHARE_OF_A = {"A": 1.0, "B": 0.0, "tie": 0.5, None: None}


@dataclass(frozen=True, kw_only=True)
class LabelSummary:
    """Of the `rows`, `decided` have a winner, and `pairs` were kept to train on.

    `failures` counts the rows without a verdict by cause, and `skipped` those that could not be read. `agreement` is
    the percentage of the `labelled` pairs on which the judge sides with the data, with a tie as half. `systems` has
    each named system's share of wins, best first. `calls` were made by this run, and `reused` by earlier ones.
    """

    rows: int
    decided: int
    ties: int
    pairs: int
    failures: dict[str, int]
    skipped: dict[str, int]
    labelled: int
    agreement: float | None
    to_review: int
    win_rate: WinRate | None
    systems: dict[str, dict[str, Any]]
    judge: str
    calls: int
    reused: int
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return asdict(self)


class Tally:
    def __init__(self) -> None:
        self._systems, self._wins = Means(), WinRateCounts()
        self._counts: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        self._first_skipped = ""
        self._doubted: list[tuple[float, int, Line]] = []

    def skip(self, row: Skipped) -> None:
        self._counts["rows"] += 1
        self._skipped[row.reason] += 1
        self._first_skipped = self._first_skipped or f"{row.place}: {row.detail}"

    def add(self, row: Candidates, outcome: Outcome, line: Line, pairs: int) -> None:
        counts = self._counts
        counts["rows"] += 1
        counts["pairs"] += pairs
        counts["lost_calls"] += outcome.failures.count(Failure.UNREACHABLE)
        names, prompt = row.systems(), prompt_key(row.prompt)
        # Of `chosen` and `rejected`, neither is a system.
        if len(row.responses) == 2 and (names or "rejected" not in row.entry.columns):
            first, second = names or ("A", "B")
            share = outcome.scores[0] if line["verdict"] else None
            self._wins.add(prompt, (first, second), share, _SHARE_OF_A[row.label])
        if line["verdict"] is None:
            self._failures[line["failure"]] += 1
            return
        counts["ties" if line["verdict"] == "tie" else "decided"] += 1
        counts["failed_calls"] += len(outcome.failures)
        counts["stopped_early"] += outcome.has_stopped_early
        for name, score in zip(names or (), outcome.scores, strict=False):
            if score is not None:
                self._systems.add(prompt, {name: score})
        for pair in row.preferred:
            if (confidence := outcome.beats.get(pair)) is not None:
                counts["labelled"] += 1
                counts["half_agreements"] += (confidence >= 0.5) + (confidence > 0.5)
                if confidence < 0.5:
                    self._doubt(row, outcome, pair, confidence)

    def review(self) -> list[Line]:
        """The pairs whose label the judge finds least likely, from the least."""
        return [line for *_, line in sorted(self._doubted, reverse=True)]

    def summary(self, notes: list[str], **about: Any) -> LabelSummary:
        counts, win_rate = self._counts, self._wins.result()
        systems = sorted(self._systems.result().items(), key=lambda system: -system[1].score)
        return LabelSummary(
            failures=dict(self._failures),
            skipped=dict(self._skipped),
            agreement=50 * counts["half_agreements"] / counts["labelled"] if counts["labelled"] else None,
            to_review=len(self._doubted),
            win_rate=win_rate,
            systems={name: {"score": m.score, "interval": m.interval, "count": m.rows} for name, m in systems},
            notes=[*notes, *self._notes(win_rate)],
            rows=counts["rows"],
            decided=counts["decided"],
            ties=counts["ties"],
            pairs=counts["pairs"],
            labelled=counts["labelled"],
            **about,
        )

    def close(self) -> None:
        self._systems.database.close()
        self._wins.close()

    def _doubt(self, row: Candidates, outcome: Outcome, pair: tuple[int, int], confidence: float) -> None:
        line = pair_line(row, outcome, *pair) | {"place": row.entry.place, "rubric": outcome.rubric}
        if outcome.reasoning:
            line |= {"reasoning": outcome.reasoning, "chosen_was": "AB"[pair[0] != outcome.swapped]}
        push = heapq.heappush if len(self._doubted) < MOST_REVIEWED else heapq.heappushpop
        push(self._doubted, (-confidence, -self._counts["labelled"], line))

    def _notes(self, win_rate: WinRate | None) -> list[str]:
        counts, notes = self._counts, []
        if self._skipped:
            notes.append(f"Rows left out: {_listed(self._skipped)}. The first is {self._first_skipped}")
        if self._failures:
            notes.append(f"Rows without a verdict: {_listed(self._failures)}. The judge's own figures leave them out.")
        if counts["failed_calls"]:
            notes.append(
                f"{counts['failed_calls']:,} calls failed in rows that have a verdict, and were left out of it."
            )
        if counts["lost_calls"]:
            notes.append(f"{counts['lost_calls']:,} calls never reached the judge. Run the same command to make them.")
        if counts["stopped_early"]:
            notes.append(STOPPED_VOTES)
        if counts["ties"] > max(counts["decided"], 10):
            notes.append(
                "Most rows are ties, so the judge's verdict follows the order. Use a server that returns "
                "log-probabilities, or --votes with a --temperature, or another judge."
            )
        if stray := self._wins.stray:
            notes.append(
                f"A win rate takes the same two systems in every row, and one row has {stray[0]!r} and {stray[1]!r}. "
                "The shares of wins are the judge's alone, and depend on whom each system met."
            )
        if win_rate and win_rate.method == "ppi++":
            notes.append("The corrected win rate holds only if the labelled rows are a random sample of all the rows.")
        elif win_rate and 0 < win_rate.labels < FEWEST_LABELS:
            notes.append(
                f"Correcting the win rate takes {FEWEST_LABELS} labelled rows, and there are {win_rate.labels}."
            )
        return notes


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {cause}" for cause, count in counts.most_common())
