"""The kept traces as a dataset, and the rest as a list of reasons."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.data.dataset.staging import REJECTED_FILE
from rubric_rm.data.dataset.writer import DatasetWriter, Example, extra_columns
from rubric_rm.data.distillation.traces import Trace
from rubric_rm.data.preparing.intake import Ledger
from rubric_rm.data.preparing.tokens import TokenCounter
from rubric_rm.formats import Format
from rubric_rm.formats.layout import escaped
from rubric_rm.judging.asking import UNREACHABLE
from rubric_rm.readers import Row
from rubric_rm.vision import render_chat

PASSES_FILE = "passes.jsonl"
_FEWEST_TO_JUDGE_BALANCE, _MOST_ONE_SIDED = 50, 0.65


class TracedRow(NamedTuple):
    row: Row
    trace: Trace
    hinted: bool

    @property
    def pair(self) -> Pair:
        """The pair as the teacher saw it, with the rubric that it wrote first if the format has two stages."""
        return replace(self.row.pair, rubric=self.trace.rubric)


class RowCounter(TokenCounter):
    def count_row(self, pair: Pair, target: str) -> int:
        """The length of the prompt and the target together, which --data.max_len has to cover."""
        chat = [*self._format.messages(escaped(pair, self.special_tokens)), {"role": "assistant", "content": target}]
        text = render_chat(self._processor, chat, len(pair.images), open_turn=False)
        tokens = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return len(tokens) + self._images.count(pair.images)


def within_length(outcome: TracedRow, counter: RowCounter, max_tokens: int) -> TracedRow:
    if outcome.trace.miss or (length := counter.count_row(outcome.pair, outcome.trace.target)) <= max_tokens:
        return outcome
    return outcome._replace(trace=Trace(miss="too_long", detail=f"The row has {length:,} tokens, over {max_tokens:,}."))


def write_dataset(
    folder: Path, outcomes: Sequence[TracedRow], format: Format, tokens: Sequence[str], details: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the manifest."""
    kept = [outcome for outcome in outcomes if not outcome.trace.miss]
    with (folder / REJECTED_FILE).open("w", encoding="utf-8") as file:
        ledger = Ledger(file)
        for row, trace, _ in outcomes:
            if trace.miss:
                ledger.drop(row.place, trace.miss, trace.detail)
    dropped = dict(ledger.counts.most_common())
    if not kept:
        first = ledger.first[next(iter(dropped))]
        counts = ", ".join(f"{reason}: {number:,}" for reason, number in dropped.items())
        raise RubricRMError(
            f"No trace is left, so no dataset was written ({counts}). Check --max-new-tokens, --max-tokens and the "
            f"teacher. The first is {first.place}: {first.detail or first.reason}"
        )
    lines = (json.dumps({"id": row.id, "pass": 1 + hinted}) + "\n" for row, _, hinted in kept)
    (folder / PASSES_FILE).write_text("".join(lines), encoding="utf-8")
    rows = [Example(o.pair, o.row.source, o.row.id, o.row.weight, o.trace.target, o.row.rubric_saw_label) for o in kept]
    extras = {name for row in rows for name in extra_columns(row.pair, row.rubric_saw_label)}
    writer = DatasetWriter(folder, format, tokens, extras=extras)
    writer.write("train", rows)
    hinted = sum(outcome.hinted for outcome in kept)
    results = {"kept": {"blind": len(kept) - hinted, "hinted": hinted}, "dropped": dropped}
    return writer.finish(targets="teacher", details={**details, **results, "warnings": _warnings(kept, dropped)})


def _warnings(kept: Sequence[TracedRow], dropped: Mapping[str, int]) -> list[str]:
    warnings = []
    if lost := dropped.get(UNREACHABLE):
        warnings.append(f"{lost:,} calls got no answer. The same command asks for those again, and for no others.")
    letter, wins = Counter(outcome.row.pair.winner for outcome in kept).most_common(1)[0]
    if len(kept) >= _FEWEST_TO_JUDGE_BALANCE and wins > _MOST_ONE_SIDED * len(kept):
        warnings.append(f"{wins / len(kept):.0%} of the kept traces choose {letter}, and a student may copy that bias.")
    return warnings
