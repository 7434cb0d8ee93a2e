"""`rubric-rm prepare`."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rubric_rm.cli import console, ending, options
from rubric_rm.cli.console import printable
from rubric_rm.cli.help import Command
from rubric_rm.cli.options import argument, option, switch
from rubric_rm.core.errors import RubricRMError, exit_on_error

if TYPE_CHECKING:
    from rubric_rm.data import Prepared

_SOURCES_SHOWN = 12


def command(
    out: Annotated[Path, options.out()],
    sources: Annotated[
        list[str] | None,
        argument(
            "SOURCE",
            "Files, folders, globs or hub ids. Options for one source follow it, as in `SOURCE::count=8000` "
            "or `SOURCE::weight=2,split=train,prompt=question`.",
        ),
    ] = None,
    format: Annotated[str, options.format()] = "rubric",
    seed: Annotated[int, options.seed("This covers each pair's positions, the rows' order, samples and splits.")] = 42,
    both_orders: Annotated[bool, options.both_orders("The two are written as neighbouring rows.")] = False,
    validation: options.Validation = 0.05,
    tokenizer: options.Tokenizer = None,
    max_tokens: Annotated[int | None, options.max_tokens("The judge's prompt counts, with its chat template.")] = None,
    max_pixels: Annotated[
        int | None, option("N", "Scale larger images down to this many pixels.", default="2097152")
    ] = None,
    split: Annotated[str | None, options.split("train, or the only one, or all of a prepared folder")] = None,
    config: Annotated[str | None, option("NAME", "The config to read, of a data set on the Hub.")] = None,
    revision: Annotated[str | None, option("NAME", "The branch, tag or commit of a data set on the Hub.")] = None,
    encoding: Annotated[
        str | None, option("NAME", "The encoding of files that are not Unicode, such as `cp1252`.")
    ] = None,
    column: options.Column = None,
    labels: options.Labels = None,
    rubric: options.Rubric = None,
    pitfalls: options.Pitfalls = "faults",
    best_and_worst: Annotated[
        bool, switch("--best-and-worst", "From a list of rated responses, pair only the best with the worst.")
    ] = False,
    drop_source: Annotated[
        list[str] | None, option("NAME", "Leave out the rows that have this in their source column. Repeatable.")
    ] = None,
    special_tokens: Annotated[
        str,
        option(
            "ACTION",
            "What to do with a chat template's token in a response: `escape` it, `trim` the response from there on, or "
            "`drop` the pair.",
        ),
    ] = "escape",
    near_duplicates: Annotated[
        str, option("ACTION", "What to do with near duplicates: `report` them, `drop` them, or `skip` the search.")
    ] = "report",
    check_overlap: Annotated[
        list[str] | None, option("SOURCE", "Look for this benchmark's prompts in the data. Repeatable.")
    ] = None,
    drop_overlap: Annotated[bool, switch("--drop-overlap", "Drop the pairs that --check-overlap finds.")] = False,
    push_to_hub: Annotated[
        str | None, options.push_to_hub("Without a SOURCE, the dataset that is already in --out is pushed.")
    ] = None,
    public: options.Public = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Turn preference data into a dataset that a judge trains on.

    It recognises the layout, drops and lists the rows that give no pair, holds out some prompts, and says what could
    give the labels away.

    Example: rubric-rm prepare preferences.jsonl --out datasets/mine
    """
    from rubric_rm.data import prepare
    from rubric_rm.readers.files.rubric_files import read_given_rubric

    options.check_push(push_to_hub, public)
    with console.result(as_json) as fields:
        if sources or not push_to_hub:
            with console.progress_display() as progress:
                summary = prepare(
                    sources or [],
                    out,
                    format=format,
                    seed=seed,
                    both_orders=both_orders,
                    validation=validation,
                    tokenizer=tokenizer,
                    max_tokens=max_tokens,
                    max_pixels=max_pixels,
                    overwrite=overwrite,
                    progress=progress,
                    split=split,
                    config=config,
                    revision=revision,
                    encoding=encoding,
                    columns=options.column_roles(column),
                    labels=labels,
                    best_and_worst=best_and_worst,
                    drop_sources=drop_source or [],
                    special_tokens=special_tokens,
                    near_duplicates=near_duplicates,
                    check_overlap=check_overlap or [],
                    drop_overlap=drop_overlap,
                    rubric=read_given_rubric(rubric, pitfalls),
                    pitfalls=pitfalls,
                )
            fields.update(asdict(summary))
            _show(summary)
        else:
            fields.update(_recorded(out))
        if push_to_hub:
            fields["url"] = _push(out, push_to_hub, public, overwrite)
        ending.finish(as_json, {"Dataset": out}, ending.plan_grpo(out))


def run_recipe(*arguments: str) -> None:
    """Run `prepare` with `arguments` and then the program's own, which add to them or take their place."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    help = f"Run: rubric-rm prepare {shlex.join(arguments)}\n\nExample: add --out datasets/mine"
    app.command(cls=Command, help=help)(command)
    with exit_on_error():
        app([*arguments, *sys.argv[1:]])


def _recorded(folder: Path) -> dict[str, Any]:
    from rubric_rm.readers.sources import read_manifest

    if (manifest := read_manifest(folder)) is None:
        raise RubricRMError(f"{folder} is not a prepared dataset. Give the sources to prepare it from.")
    return {key: manifest.get(key) for key in ("rows_read", "pairs", "dropped", "warnings", "fingerprint")}


def _push(folder: Path, repo_id: str, public: bool, overwrite: bool) -> str:
    from rubric_rm.data import push_dataset

    try:
        url = push_dataset(folder, repo_id, private=not public, overwrite=overwrite)
    except RubricRMError as error:
        again = ["rubric-rm", "prepare", "--out", str(folder), "--push-to-hub", repo_id]
        again += ["--public"] * public + ["--overwrite"] * overwrite
        raise RubricRMError(f"{error}\nTo push without preparing again: {shlex.join(again)}") from None
    console.out.print(f"Pushed to {url} ({'public' if public else 'private'}).")
    return url


def _show(summary: Prepared) -> None:
    from rubric_rm.data.audit.summary import audit_table
    from rubric_rm.data.dataset.staging import REJECTED_FILE

    compared = f", which hold {summary.comparisons:,} comparisons," if summary.comparisons != summary.rows_read else ""
    lines = [f"Read {summary.rows_read:,} rows{compared} and kept {summary.pairs:,} pairs."]
    for source, sentences in summary.readings.items():
        lines += [f"{source}: {sentence}" for sentence in sentences]
    if summary.dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary.dropped.items())
        lines.append(f"Dropped {reasons}. Each is listed in {summary.out / REJECTED_FILE}.")
    for source, splits in summary.unread_splits.items():
        lines.append(f"Did not read these splits of {source}: {', '.join(splits)}. --split chooses them.")
    table = audit_table(summary.audit)
    if len(summary.audit["sources"]) > 1:
        sources = list(summary.audit["sources"].items())[:_SOURCES_SHOWN]
        table[2:2] = [(f"  {name:.40}", f"{s['longer_wins']:.1%} of {s['pairs']:,}") for name, s in sources]
    width = max(len(check) for check, _ in table)
    lines += ["", *(f"  {check:<{width}}  {found}" for check, found in table), ""]
    lines.append(f"The dataset holds {' and '.join(f'{n:,} {name}' for name, n in summary.splits.items())} rows.")
    console.out.print("\n".join(printable(line.replace("\n", " ")) for line in lines))
    for warning in summary.warnings:
        console.err.print(f"Warning: {warning}")
