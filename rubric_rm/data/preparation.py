"""Any preference data to a clean, audited judge dataset."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal

from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option, argument, switch
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.core.rubric import SAW_LABEL_COLUMN
from rubric_rm.data.auditing import audit_warnings
from rubric_rm.data.duplicates import Benchmarks
from rubric_rm.data.pool import Pool, Selection
from rubric_rm.data.tokens import token_counter
from rubric_rm.data.writer import DatasetWriter, open_ledger, staged
from rubric_rm.formats import Format, get_format
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import Source, parse_source, read_manifest
from rubric_rm.readers.views import PairReader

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


@options.checked
def prepare(
    sources: Annotated[
        options.PathLike | Sequence[options.PathLike],
        argument(
            "SOURCE",
            "Files, folders, globs or hub ids. Options for one source follow it, as in `SOURCE::count=8000` "
            "or `SOURCE::weight=2,split=train,prompt=question`.",
        ),
    ],
    out: options.Out,
    *,
    format: Annotated[str | Format, options.format()] = "rubric",
    seed: Annotated[int, options.seed("This covers each pair's positions, the rows' order, samples and splits.")] = 42,
    both_orders: Annotated[bool, options.both_orders("The two are written as neighbouring rows.")] = False,
    validation: options.Validation = 0.05,
    tokenizer: options.Tokenizer = None,
    max_tokens: Annotated[int | None, options.max_tokens("The judge's prompt counts, with its chat template.")] = None,
    max_pixels: Annotated[
        int | None, Option("N", "Scale larger images down to this many pixels.", default="2097152", least=1)
    ] = None,
    overwrite: options.Overwrite = False,
    progress: Progress = no_progress,
    split: Annotated[str | None, options.split(default="train, or the only one, or all of a prepared folder")] = None,
    config: Annotated[str | None, Option("NAME", "The config to read, of a data set on the Hub.")] = None,
    revision: Annotated[str | None, Option("NAME", "The branch, tag or commit of a data set on the Hub.")] = None,
    encoding: Annotated[
        str | None, Option("NAME", "The encoding of files that are not Unicode, such as `cp1252`.")
    ] = None,
    columns: options.Columns = None,
    labels: options.Labels = None,
    best_and_worst: Annotated[
        bool, switch("From a list of rated responses, pair only the best with the worst.")
    ] = False,
    drop_sources: Annotated[
        Sequence[str],
        Option("NAME", "Leave out the rows that have this in their source column. Repeatable.", flag="--drop-source"),
    ] = (),
    special_tokens: Annotated[
        Literal["escape", "trim", "drop"],
        Option(
            "ACTION",
            "What to do with a chat template's token in a response: `escape` it, `trim` the response from there on, or "
            "`drop` the pair.",
        ),
    ] = "escape",
    near_duplicates: Annotated[
        Literal["report", "drop", "skip"],
        Option("ACTION", "What to do with near duplicates: `report` them, `drop` them, or `skip` the search."),
    ] = "report",
    check_overlap: Annotated[
        Sequence[str], Option("SOURCE", "Look for this benchmark's prompts in the data. Repeatable.")
    ] = (),
    drop_overlap: Annotated[bool, switch("Drop the pairs that --check-overlap finds.")] = False,
    rubric: options.GivenRubric = None,
    pitfalls: options.Pitfalls = "faults",
) -> Prepared:
    """Read `sources`, and write the dataset to the folder `out`. Each argument is the flag of the same name.

    `validation` is the share of prompts to hold out, and `tokenizer` a model folder, a hub id or a loaded tokenizer.
    `rubric` is text or a list of criteria, for the rows that have none of their own.
    """
    if validation == 1:
        raise RubricRMError("--validation 1 leaves nothing to train on. Give a smaller share, such as 0.05.")
    if drop_overlap and not check_overlap:
        raise RubricRMError("--drop-overlap needs a benchmark to compare with. Pass --check-overlap FILE.")
    format, out = get_format(format), Path(out).expanduser()
    reading = {
        "split": split,
        "config": config,
        "revision": revision,
        "encoding": encoding,
        "labels": labels,
        "max_pixels": max_pixels,
        "pitfalls": pitfalls,
    }
    specs = [
        _source(text, columns, reading) for text in ([sources] if isinstance(sources, str | os.PathLike) else sources)
    ]
    if not specs:
        raise RubricRMError("There is nothing to prepare. Give a file, a folder, a glob or a hub id.")
    readers = [PairReader(spec, Guidance.for_format(format, rubric), best_and_worst) for spec in specs]
    counter = token_counter(tokenizer, max_tokens, format)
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
        open_ledger(folder) as ledger,
    ):
        selection = Selection(
            pool=Pool(spill, seed),
            ledger=ledger,
            drop_sources=frozenset(drop_sources),
            special_tokens=special_tokens,
            counter=counter,
            max_tokens=max_tokens,
            both_orders=both_orders,
            benchmarks=Benchmarks(check_overlap),
            drop_overlap=drop_overlap,
            near_duplicates=near_duplicates,
            progress=progress,
        )
        for origin, reader in enumerate(readers):
            selection.take(reader, origin)
        selection.choose(specs)
        if not len(selection.kept):
            raise ledger.nothing_left("pair")
        writer = DatasetWriter(
            folder, format, counter.special_tokens if counter else (), extras=selection.extra_columns
        )
        selection.write(writer, validation)
        audit, taken = selection.findings(), selection.kept_by_source(len(specs))
        counts: dict[str, Any] = {
            "rows_read": sum(reader.rows_read for reader in readers),
            "comparisons": audit["pairs"] + ledger.counts.total(),
            "pairs": audit["pairs"],
            "dropped": dict(ledger.counts.most_common()),
        }
        described = [_described(reader, pairs) for reader, pairs in zip(readers, taken, strict=True)]
        details = {"settings": settings, "sources": described, **counts, "audit": audit}
        details |= {"labels": "model-labelled"} if selection.is_model_labelled else {}
        manifest = writer.finish(details=details | {"warnings": audit_warnings(audit)})
    return Prepared(
        **counts,
        # Those about the run name local paths, so they stay out of the card.
        warnings=manifest["warnings"] + _run_warnings(selection, readers, taken),
        splits={name: split["rows"] for name, split in manifest["splits"].items()},
        unread_splits={r.source.location: r.unread_splits for r in readers if r.unread_splits and not r.source.split},
        audit=audit,
        fingerprint=manifest["fingerprint"],
        out=out,
        readings=_readings(readers),
    )


def _source(text: options.PathLike, columns: Mapping[str, str] | None, reading: Mapping[str, Any]) -> Source:
    source = parse_source(text, columns, **reading)
    if source.count and source.share:
        raise RubricRMError(f"{source.location} has both a count and a weight. Keep one.")
    # A prepared folder is split afresh, so its held-out pairs are read too.
    return replace(source, split="all") if not source.split and read_manifest(Path(source.location)) else source


def _described(reader: PairReader, pairs: int) -> dict[str, Any]:
    fields = asdict(reader.source)
    fields |= {"weight": fields.pop("share"), **fields.pop("columns"), "location": None}
    if fields["pitfalls"] == "faults":
        del fields["pitfalls"]
    given = ",".join(f"{key}={value}" for key, value in fields.items() if value is not None)
    return {"name": reader.source.name, "options": given, "rows_read": reader.rows_read, "pairs": pairs}


def _readings(readers: Sequence[PairReader]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for reader in readers:
        sentences = found.setdefault(reader.source.location, [])
        sentences += [sentence for sentence in reader.sentences if sentence not in sentences]
    return found


def _run_warnings(selection: Selection, readers: Sequence[PairReader], taken: Sequence[int]) -> list[str]:
    ledger = selection.ledger
    warnings = [
        f"Dropped {ledger.counts[reason]:,} as {reason}. The first is {first.place}: {first.detail}"
        for reason, first in ledger.first.items()
        if reason not in _ROUTINE
        or (reason in ("too_long", "empty_response") and 10 * ledger.counts[reason] > sum(taken))
    ]
    for reader, pairs in zip(readers, taken, strict=True):
        source = reader.source
        if (read_manifest(Path(source.location)) or {}).get("targets", "templated") != "templated":
            warnings.append(f"Only the pairs of {source.location} were taken. For SFT on its traces, use it as it is.")
        if pairs < (source.count or 1):
            asked = f", of the {source.count:,} asked for" if source.count else ""
            warnings.append(f"{source.location} gave {pairs:,} pairs{asked}.")
    if SAW_LABEL_COLUMN in selection.extra_columns:
        warnings.append(
            f"Some rubrics were made with the label in view, and stay marked in {SAW_LABEL_COLUMN!r}. They serve for "
            "training, but a score with them is too high, during training too."
        )
    for name in sorted(set(selection.drop_sources) - selection.sources_dropped):
        warnings.append(f"--drop-source {name!r} matched no row. Check its spelling against the audit's sources.")
    return warnings
