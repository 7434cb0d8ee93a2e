"""Write a rubric for every row of a source, and keep the rest of the row."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any, get_args

from rubric_rm.analysis.means import prompt_key, text_key
from rubric_rm.clients.base import require_at_least
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.core.rubric import GIVEN_RUBRIC_COLUMN, SAW_LABEL_COLUMN, is_empty
from rubric_rm.formats import get_format
from rubric_rm.judging.judge import Judge
from rubric_rm.judging.pair_judge import traits_of
from rubric_rm.readers.columns import normal
from rubric_rm.readers.entries import Skipped
from rubric_rm.readers.row_rubrics import has_seen_label
from rubric_rm.readers.rows import RawRow
from rubric_rm.readers.sources import parse_source, reading_of
from rubric_rm.readers.turns import unpack
from rubric_rm.rubric_writing.writer import Basis, Brief, BriefReader, Writer, Written
from rubric_rm.store.batch import open_batch
from rubric_rm.store.folder import Rows
from rubric_rm.store.journal import JournalClient

RUBRICS_FILE, LEFT_OUT_FILE = "rubrics.jsonl", "left_out.jsonl"
_REMEDY = (
    "A writer has to put its criteria inside <rubric>, as it is asked to. Try an instruction-tuned or larger model."
)
_SAMPLED_FOR_SAMENESS = 1000


@dataclass(frozen=True, kw_only=True)
class RubricsSummary:
    """Of the `rows`, `written` have a rubric, with `criteria` in it on average, and `saw_label` of those are marked.

    The others are in `failures` by cause, in `skipped` if they could not be read, or `not_recovered` if the judge did
    not find their ranking by it. `calls` were made by this run, and `reused` by earlier ones.
    """

    rows: int
    written: int
    criteria: float | None
    saw_label: int
    not_recovered: int
    failures: dict[str, int]
    skipped: dict[str, int]
    judge: str
    calls: int
    reused: int
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return asdict(self)


def write_rubrics(
    data: str | os.PathLike[str],
    judge: Judge | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    basis: Basis = "prompt",
    min_agreement: float = 0.5,
    reask: int = 0,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    labels: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> RubricsSummary:
    """Write each row of `data` to `out` with a `rubric`. Calling it again resumes.

    `basis` is what the writer sees beside the conversation: nothing for `prompt`, or the `reference`, or the `ranking`.
    A rubric from a ranking is kept if it lets the judge recover the share `min_agreement` of the pairs. The judge is
    asked in its own shared-rubric format, or else in `shared-rubric`.
    """
    if basis not in get_args(Basis):
        raise RubricRMError(f"--from is {basis!r:.40}. Use prompt, reference or ranking.")
    if not 0 <= min_agreement <= 1:
        raise RubricRMError(f"--min-agreement is {min_agreement}. Give a share from 0 to 1.")
    require_at_least("--reask", reask, 0)
    reader = BriefReader(source := parse_source(data, columns, split=split, labels=labels), basis)
    rows = Rows(source, reader, lambda row: isinstance(row, Brief) and row.prompt.conversation, limit, seed, progress)
    counts, failures, skipped = Counter[str](), Counter[str](), Counter[str]()
    first_rubrics: dict[int, int] = {}
    with ExitStack() as stack:
        given = judge if isinstance(judge, Judge) else stack.enter_context(Judge.load(judge))
        if traits_of(given).is_scalar:
            raise RubricRMError(f"{given.name} is a scalar reward model, and writes no text. Use another judge.")
        client, format = given.client, given.format if given.shares_rubric else get_format("shared-rubric")
        settings = {
            "judge": client.identity,
            "from": basis,
            "prompt_hash": format.prompt_hash,
            **asdict(given.sampling),
        }
        opened = open_batch(out, "rubrics", rows, settings, client.name, client._servers, reading_of(source))
        batch = stack.enter_context(opened)
        writer = Writer(Judge(JournalClient(client, batch.journal), format, given.sampling), reask)

        async def work(row: Brief | Skipped) -> Written:
            return Written() if isinstance(row, Skipped) else await writer.write(row)

        def take(row: Brief | Skipped, written: Written) -> None:
            if isinstance(row, Skipped):
                skipped[row.reason] += 1
                leave_out({"id": row.id, "place": row.place, "reason": row.reason, "detail": row.detail})
                return
            where = {"id": row.entry.id, "place": row.entry.place}
            if written.failure:
                failures[written.failure.value] += 1
                batch.failed(written.failure, written.detail, _REMEDY)
                leave_out(where | {"reason": written.failure.value, "detail": written.detail})
                return
            batch.succeeded()
            if written.agreement is not None and written.agreement < min_agreement:
                counts["not_recovered"] += 1
                leave_out(where | {"reason": "not_recovered", "detail": written.text})
                return
            counts.update(written=1, criteria=written.criteria, saw_label=row.saw_label)
            if len(first_rubrics) < _SAMPLED_FOR_SAMENESS:
                first_rubrics[prompt_key(row.prompt)] = text_key(written.text)
            write(_with_rubric(row, written))

        with batch.writing(RUBRICS_FILE) as write, batch.writing(LEFT_OUT_FILE) as leave_out:
            batch.run(
                rows,
                work,
                take,
                calls=lambda row: len(row.ranked.preferred) if isinstance(row, Brief) and row.ranked else 1,
                concurrency=client.concurrency,
                stage="Writing",
                progress=progress,
            )
        notes = [*reader.notes, *rows.notes, *batch.notes]
        if len(first_rubrics) >= 10 and 2 * max(Counter(first_rubrics.values()).values()) > len(first_rubrics):
            notes.append("Most prompts got the very same rubric. Use a stronger writer, or --from reference.")
        summary = RubricsSummary(
            rows=rows.count,
            criteria=counts["criteria"] / counts["written"] if counts["written"] else None,
            failures=dict(failures),
            skipped=dict(skipped),
            judge=client.name,
            calls=batch.journal.made,
            reused=batch.journal.reused,
            notes=notes,
            **{name: counts[name] for name in ("written", "saw_label", "not_recovered")},
        )
        batch.finish(summary.to_json())
    return summary


def _with_rubric(brief: Brief, written: Written) -> RawRow:
    """A rubric that the row had moves to `given_rubric` with its mark, since a row can have only one."""
    row: RawRow = {}
    entry, given = brief.entry, None
    for key, cell in entry.record.items():
        if normal(key) in ("rubric", "rubrics") or (key,) == entry.columns.roles.get("rubric"):
            given = given if is_empty(cell) else cell
        elif normal(key) == "reward_model" and isinstance(fields := unpack(cell), dict) and "rubrics" in fields:
            given, row[key] = fields["rubrics"], {name: value for name, value in fields.items() if name != "rubrics"}
        elif normal(key) != SAW_LABEL_COLUMN:
            row[key] = cell
    if brief.prompt.images:  # a path would lead nowhere from the new folder
        row[entry.columns.roles.get("images", ("images",))[0]] = list(brief.prompt.images)
    if given is not None:
        seen = has_seen_label(entry.fields, entry.columns, str(given), entry.place)
        row |= {GIVEN_RUBRIC_COLUMN: given, f"given_{SAW_LABEL_COLUMN}": seen}
    row |= {} if written.agreement is None else {"rubric_agreement": written.agreement}
    return row | {"rubric": written.text, SAW_LABEL_COLUMN: brief.saw_label}
