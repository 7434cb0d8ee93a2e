"""Any preference data to a clean, audited judge dataset."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.core.rubric import SAW_LABEL_COLUMN
from rubric_rm.data.audit.duplicates import Benchmarks, NearDuplicates
from rubric_rm.data.audit.summary import audit_warnings
from rubric_rm.data.dataset.staging import REJECTED_FILE, staged
from rubric_rm.data.dataset.writer import DatasetWriter
from rubric_rm.data.preparing.build import Build
from rubric_rm.data.preparing.intake import Intake, Ledger
from rubric_rm.data.preparing.pool import Pool
from rubric_rm.data.preparing.tokens import TokenCounter
from rubric_rm.formats import Format, get_format
from rubric_rm.readers.pairs import PairReader
from rubric_rm.readers.row_rubrics import RowRubrics
from rubric_rm.readers.sources import Source, parse_source, read_manifest

# Sound data loses rows for these reasons too, so they are counted without a warning.
_ROUTINE = {"tie", "no_majority", "duplicate", "near_duplicate", "identical_responses", "empty_response", "too_long"}
_ROUTINE |= {"not_sampled", "dropped_source", "special_token", "benchmark_overlap"}


@dataclass(frozen=True)
class Prepared:
    """What `prepare` did. `comparisons` is `pairs` plus all of `dropped`, and equals `rows_read` if a row holds one."""

    rows_read: int
    comparisons: int
    pairs: int
    dropped: dict[str, int]
    warnings: list[str]
    splits: dict[str, int]
    unread_splits: dict[str, list[str]]
    audit: dict[str, Any]
    fingerprint: str
    out: Path
    # For each source, sentences on how its labels and columns were read.
    readings: dict[str, list[str]] = field(default_factory=dict)


def prepare(
    sources: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    format: str | Format = "rubric",
    seed: int = 42,
    both_orders: bool = False,
    validation: float = 0.05,
    tokenizer: Any = None,
    max_tokens: int | None = None,
    max_pixels: int | None = None,
    overwrite: bool = False,
    progress: Progress = no_progress,
    split: str | None = None,
    config: str | None = None,
    revision: str | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    labels: str | None = None,
    best_and_worst: bool = False,
    drop_sources: Sequence[str] = (),
    special_tokens: str = "escape",
    near_duplicates: str = "report",
    check_overlap: Sequence[str] = (),
    drop_overlap: bool = False,
    rubric: Any = None,
    pitfalls: str = "faults",
) -> Prepared:
    """Read `sources`, and write the dataset to the folder `out`. Each argument is the flag of the same name.

    `validation` is the share of prompts to hold out, and `tokenizer` a model folder, a hub id or a loaded tokenizer.
    `rubric` is text or a list of criteria, for the rows that have none of their own.
    """
    _check_choice("--special-tokens", special_tokens, "escape", "trim", "drop")
    _check_choice("--near-duplicates", near_duplicates, "report", "drop", "skip")
    _check_limits(validation, tokenizer, max_tokens)
    if drop_overlap and not check_overlap:
        raise RubricRMError("--drop-overlap needs a benchmark to compare with. Pass --check-overlap FILE.")
    format, out = get_format(format), Path(out).expanduser()
    if max_pixels is not None and max_pixels < 1:
        raise RubricRMError(f"--max-pixels is {max_pixels}. Give a number above 0, such as 262144 for 512 x 512.")
    options = {
        "split": split,
        "config": config,
        "revision": revision,
        "encoding": encoding,
        "labels": labels,
        "max_pixels": max_pixels,
        "pitfalls": pitfalls,
    }
    specs = [
        _source(text, columns, options) for text in ([sources] if isinstance(sources, str | os.PathLike) else sources)
    ]
    if not specs:
        raise RubricRMError("There is nothing to prepare. Give a file, a folder, a glob or a hub id.")
    readers = [PairReader(spec, best_and_worst, RowRubrics.for_format(format, rubric)) for spec in specs]
    counter = None if tokenizer is None else TokenCounter(tokenizer, format)
    settings = {
        "prompt_hash": format.prompt_hash,
        "seed": seed,
        "both_orders": both_orders,
        "validation": validation,
        "tokenizer": counter and counter.name,
        "max_tokens": max_tokens,
        "best_and_worst": best_and_worst,
        "drop_sources": sorted(drop_sources),
        "special_tokens": special_tokens,
        "near_duplicates": near_duplicates,
    }
    with (
        staged(out, overwrite=overwrite, settings=settings) as folder,
        TemporaryFile(dir=folder.parent, buffering=1 << 20) as spill,
        (folder / REJECTED_FILE).open("w", encoding="utf-8") as rejected,
    ):
        intake = Intake(
            pool=Pool(spill, seed),
            ledger=Ledger(rejected),
            drop_sources=frozenset(drop_sources),
            special_tokens=special_tokens,
            counter=counter,
            max_tokens=max_tokens,
            both_orders=both_orders,
            benchmarks=Benchmarks(check_overlap) if check_overlap else None,
            drop_overlap=drop_overlap,
            near_duplicates=None if near_duplicates == "skip" else NearDuplicates(),
        )
        for origin, reader in enumerate(readers):
            for _ in intake.take(reader, origin):
                progress(f"Reading {reader.source.name}", reader.rows_read, None)
        build = Build(intake, progress)
        build.choose(specs, near_duplicates == "drop")
        if not len(build.kept):
            raise _nothing_left(intake.ledger)
        writer = DatasetWriter(folder, format, counter.special_tokens if counter else (), extras=intake.extra_columns)
        build.write(writer, validation)
        audit, taken = build.findings(near_duplicates == "drop"), build.kept_by_source(len(specs))
        counts: dict[str, Any] = {
            "rows_read": sum(reader.rows_read for reader in readers),
            "comparisons": audit["pairs"] + intake.ledger.counts.total(),
            "pairs": audit["pairs"],
            "dropped": dict(intake.ledger.counts.most_common()),
        }
        described = [_described(reader, pairs) for reader, pairs in zip(readers, taken, strict=True)]
        warnings = audit_warnings(audit)
        manifest = writer.finish(
            details={"settings": settings, "sources": described, **counts, "audit": audit, "warnings": warnings}
        )
    return Prepared(
        **counts,
        # Those about the run name local paths, so they stay out of the card.
        warnings=warnings + _run_warnings(intake, readers, taken),
        splits={name: split["rows"] for name, split in manifest["splits"].items()},
        unread_splits={r.source.location: r.unread_splits for r in readers if r.unread_splits and not r.source.split},
        audit=audit,
        fingerprint=manifest["fingerprint"],
        out=out,
        readings=_readings(readers),
    )


def _check_choice(flag: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise RubricRMError(f"{flag} is {value!r}. Choose one of {', '.join(choices)}.")


def _check_limits(validation: float, tokenizer: Any, max_tokens: int | None) -> None:
    if not 0 <= validation < 1:
        raise RubricRMError(f"--validation is {validation}. Give a share from 0 to below 1, such as 0.05.")
    if max_tokens is not None and max_tokens < 1:
        raise RubricRMError(f"--max-tokens is {max_tokens}. Give a number above 0.")
    if max_tokens is not None and tokenizer is None:
        raise RubricRMError("--max-tokens needs a tokenizer to count with. Pass --tokenizer MODEL.")


def _source(text: str | Path, columns: Mapping[str, str] | None, options: Mapping[str, Any]) -> Source:
    source = parse_source(text, columns, **options)
    if source.count and source.share:
        raise RubricRMError(f"{source.location} has both a count and a weight. Keep one.")
    # A prepared folder is split afresh, so its held-out pairs are read too.
    return replace(source, split="all") if not source.split and read_manifest(Path(source.location)) else source


def _described(reader: PairReader, pairs: int) -> dict[str, Any]:
    fields = asdict(reader.source)
    fields |= {"weight": fields.pop("share"), **fields.pop("columns"), "location": None}
    if fields["pitfalls"] == "faults":
        del fields["pitfalls"]
    options = ",".join(f"{key}={value}" for key, value in fields.items() if value is not None)
    return {"name": reader.source.name, "options": options, "rows_read": reader.rows_read, "pairs": pairs}


def _readings(readers: Sequence[PairReader]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for reader in readers:
        sentences = found.setdefault(reader.source.location, [])
        sentences += [sentence for sentence in reader.readings.sentences if sentence not in sentences]
    return found


def _nothing_left(ledger: Ledger) -> RubricRMError:
    reasons = ledger.counts.most_common()
    first = ledger.first[reasons[0][0]]
    counts = ", ".join(f"{reason}: {count:,}" for reason, count in reasons)
    return RubricRMError(f"No pair is left, so nothing was written ({counts}). {first.place}: {first.detail}")


def _run_warnings(intake: Intake, readers: Sequence[PairReader], taken: Sequence[int]) -> list[str]:
    ledger = intake.ledger
    warnings = [
        f"Dropped {ledger.counts[reason]:,} as {reason}. The first is {first.place}: {first.detail}"
        for reason, first in ledger.first.items()
        if reason not in _ROUTINE
        or (reason in ("too_long", "empty_response") and 10 * ledger.counts[reason] > sum(taken))
    ]
    for reader, pairs in zip(readers, taken, strict=True):
        source = reader.source
        if pairs < (source.count or 1):
            asked = f", of the {source.count:,} asked for" if source.count else ""
            warnings.append(f"{source.location} gave {pairs:,} pairs{asked}.")
    if SAW_LABEL_COLUMN in intake.extra_columns:
        warnings.append(
            f"Some rubrics were made with the label in view, and stay marked in {SAW_LABEL_COLUMN!r}. They serve for "
            "training, but a score with them is too high, during training too."
        )
    for name in sorted(set(intake.drop_sources) - intake.sources_dropped):
        warnings.append(f"--drop-source {name!r} matched no row. Check its spelling against the audit's sources.")
    return warnings
