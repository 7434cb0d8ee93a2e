"""A row and its outcome as lines of the output files."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from rubric_rm.core.pair import Message
from rubric_rm.judging.contest import Outcome
from rubric_rm.readers.candidates import Candidates
from rubric_rm.readers.entries import Skipped

Line = dict[str, Any]


def label_line(row: Candidates, outcome: Outcome) -> Line:
    ranking, scores = outcome.ranking, outcome.scores
    is_tie = len(ranking) > 1 and scores[ranking[0]] == scores[ranking[1]]
    line: Line = {
        "id": row.entry.id,
        "verdict": None if not ranking else "tie" if is_tie else _letter(ranking[0]),
        "probability": outcome.probability,
        "failure": None if ranking or not outcome.failures else outcome.failures[0].value,
        "rubric": outcome.rubric,
    }
    if len(scores) == 2:
        line |= {"reasoning": outcome.reasoning, "swapped": outcome.swapped, "label": row.label}
    else:
        line |= {"ranking": ranking, "scores": scores}
    return line if ranking else line | {"detail": outcome.detail}


def skipped_line(row: Skipped) -> Line:
    detail = f"{row.place}: {row.detail}"
    return {"id": row.id, "verdict": None, "probability": None, "failure": row.reason, "rubric": "", "detail": detail}


def training_pairs(row: Candidates, outcome: Outcome, min_confidence: float | None) -> list[tuple[int, int]]:
    """The better and the worse of each. A row's own label always stands, though a filter may leave the row out."""
    if row.preferred or row.is_tied:
        pairs = row.preferred
    else:
        ranking = outcome.ranking
        pairs = [(ranking[0], ranking[-1])] if ranking and outcome.beats.get((ranking[0], ranking[-1]), 0) > 0.5 else []
    return [pair for pair in pairs if row.can_teach(*pair) and outcome.beats.get(pair, 0) >= (min_confidence or 0)]


def pair_line(row: Candidates, outcome: Outcome, better: int, worse: int) -> Line:
    """TRL's conversational layout, which OpenRLHF's DPO and `prepare` read too. `confidence` is in `chosen`."""
    return {
        "id": row.entry.id + (f"/{_letter(better)}{_letter(worse)}" if len(row.preferred) > 1 else ""),
        "prompt": _chat(row.prompt.conversation),
        "chosen": _chat(row.responses[better]),
        "rejected": _chat(row.responses[worse]),
        "confidence": outcome.beats.get((better, worse)),
        "labelled_by": "data" if row.preferred else "judge",
    }


def _chat(turns: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


def _letter(place: int) -> str:
    """As a spreadsheet names its columns."""
    return (_letter(place // 26 - 1) if place >= 26 else "") + ascii_uppercase[place % 26]
