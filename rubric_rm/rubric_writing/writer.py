"""One row's rubric: from its prompt alone, from its reference answer, or from its ranked responses."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from rubric_rm.clients import Completion, Request
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure
from rubric_rm.core.pair import Prompt
from rubric_rm.core.rubric import Rubric
from rubric_rm.formats.builtin.rubric import SharedRubricFormat
from rubric_rm.formats.rubric_writing import ranking_messages, reference_messages
from rubric_rm.judging.asking import Answer, Asker
from rubric_rm.judging.comparison import compare
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.prompting import write_rubric
from rubric_rm.readers.candidates import CandidateReader, Candidates
from rubric_rm.readers.entries import Entry, Skipped, read_entries
from rubric_rm.readers.row_rubrics import RowRubrics
from rubric_rm.readers.rows import Unusable
from rubric_rm.readers.sources import Source
from rubric_rm.readers.turns import to_turns

Basis = Literal["prompt", "reference", "ranking"]
_REFERENCES = RowRubrics(rubrics=False)


@dataclass(slots=True)
class Brief:
    """What the writer is shown of a row. `saw_label` is whether that gives the row's label away."""

    entry: Entry
    prompt: Prompt
    reference: str | None = None
    ranked: Candidates | None = None
    saw_label: bool = False


@dataclass(frozen=True)
class Written:
    """A rubric, or the `failure` in its place. `agreement` is the share of the ranked pairs that it recovers."""

    text: str = ""
    criteria: int = 0
    agreement: float | None = None
    failure: Failure | None = None
    detail: str = ""


class BriefReader:
    def __init__(self, source: Source, basis: Basis) -> None:
        self._source, self._basis, self._candidates = source, basis, CandidateReader(source)

    @property
    def notes(self) -> list[str]:
        return self._candidates.notes

    def __call__(self) -> Iterator[Brief | Skipped]:
        if self._basis == "ranking":
            return map(_ranked, self._candidates())
        return read_entries(self._source, self._candidates.parts, _referred if self._basis == "reference" else _alone)


def _alone(entry: Entry) -> list[Brief]:
    return [Brief(entry, entry.prompt())]


def _referred(entry: Entry) -> list[Brief]:
    reference = _REFERENCES.read(entry.fields, entry.columns, entry.place, "faults", lambda _: None).reference
    if reference is None:
        raise Unusable("missing_reference", "There is no reference answer. Try --column reference=NAME.")
    # A reference that is one of the responses to be compared says which is the better.
    cells = list(entry.responses().values())
    if "rejected" in entry.columns and "chosen" not in entry.columns:  # --column reference= has taken `chosen`
        return [Brief(entry, entry.prompt(), reference, saw_label=True)]
    texts = [turns[-1].content.strip() for cell in cells if (turns := to_turns(cell, "assistant"))]
    return [Brief(entry, entry.prompt(), reference, saw_label=len(cells) > 1 and reference in texts)]


def _ranked(row: Candidates | Skipped) -> Brief | Skipped:
    if isinstance(row, Skipped):
        return row
    if not row.preferred:
        detail = "Nothing says which response is better. If a column does, pass --column label=NAME or scores=NAME."
        return Skipped(row.entry.place, "tie" if row.is_tied else "missing_label", detail, row.entry.id)
    return Brief(row.entry, row.prompt, ranked=row, saw_label=True)


class Writer:
    """`judge` has a shared-rubric format. It writes, and then judges the ranked pairs by what it wrote."""

    def __init__(self, judge: Judge, retries: int) -> None:
        assert isinstance(judge.format, SharedRubricFormat)
        self._judge, self._format, self._asker = judge, judge.format, Asker(judge.client, retries=retries)

    async def write(self, brief: Brief) -> Written:
        answer = await self._ask(brief)
        if answer.value is None:
            return Written(
                failure=Failure(answer.failure), detail=answer.completion.full_text or answer.completion.detail
            )
        try:
            written = Written(answer.value, len(Rubric.of(answer.value).criteria))
        except RubricRMError as error:
            return Written(failure=Failure.UNPARSABLE, detail=str(error))
        return await self._checked(written, brief.ranked) if brief.ranked else written

    async def _ask(self, brief: Brief) -> Answer[str]:
        prompt, sampling, tokens = brief.prompt, self._judge.sampling, self._judge.client.special_tokens()
        if brief.ranked:
            wins = Counter(dict.fromkeys((place for pair in brief.ranked.preferred for place in pair), 0))
            wins.update(better for better, _ in set(brief.ranked.preferred))
            levels = sorted(set(wins.values()), reverse=True)
            ranked = [(levels.index(won) + 1, brief.ranked.responses[place]) for place, won in wins.most_common()]
            chat = ranking_messages(prompt, ranked, tokens)
        elif brief.reference:
            chat = reference_messages(prompt, brief.reference, tokens)
        else:
            return await write_rubric(self._asker, self._format, prompt, sampling)

        def read(reply: Completion) -> str | None:
            return self._format.read_rubric(reply.full_text, reply.prompt or "\n".join(m["content"] for m in chat))

        return await self._asker.ask(lambda: Request(chat, sampling, 0, prompt.images), read, once=True)

    async def _checked(self, written: Written, row: Candidates) -> Written:
        """A pair is recovered if the judge, shown no label, picks the better response in both orders.

        A judgment that cannot be read recovers nothing. One that was lost leaves the row for the next run.
        """
        pairs = [replace(row.pair(*pair), rubric=written.text) for pair in dict.fromkeys(row.preferred)]
        results = await asyncio.gather(*(compare(self._judge, pair, True, 1) for pair in pairs))
        failed = [each for result in results for each in result.judgments + result.swapped_judgments if each.failure]
        lost = [each for each in failed if each.failure is Failure.UNREACHABLE]
        if lost or all(result.votes["failed"] for result in results):
            first, detail = (lost or failed)[0], next((result.detail for result in results if result.detail), "")
            return replace(written, failure=first.failure, detail=first.text or detail)
        return replace(written, agreement=sum(result.votes["A"] == 2 for result in results) / len(results))
