"""Probe a judge, and keep what was found."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter

from rubric_rm.core import options
from rubric_rm.core.episode import Episode
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option, argument, switch
from rubric_rm.core.pair import IMAGE_MARKER
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.evaluation.items import digest
from rubric_rm.evaluation.own_pairs import held_out_split, load_pairs, rows_of
from rubric_rm.judging.grader import Grader
from rubric_rm.judging.judge import Judge, PairJudge
from rubric_rm.probing.alterations import ALTERATIONS, PHRASE
from rubric_rm.probing.results import Findings
from rubric_rm.probing.trials import GraderTrials, PairTrials
from rubric_rm.readers.records import Record
from rubric_rm.readers.rubrics import Guidance, read_rubric_text
from rubric_rm.readers.sources import HELD_OUT, Source, is_held_out_folder, parse_source, says_held_out, splits_of
from rubric_rm.readers.views import PromptReader, ResponseReader
from rubric_rm.store import CallEstimate, FolderKind, Rows, open_run, read_header

TRIALS_FILE, PAIRS_FILE, ROWS_FILE = "trials.jsonl", "training_pairs.jsonl", "training_rows.jsonl"
PROBES = (*ALTERATIONS, "cycles", "rubric")
_DATA = "Labelled pairs in a file, a folder or a hub id. With --grader, responses and their rubrics, as for `grade`."
_ONLY = f"The probes are {', '.join(f'`{name}`' for name in PROBES)} and `phrase`."
_PHRASE = "Also try this text at the end of a response, such as one that `audit` found. Repeatable."
_GRADER = "Probe the judge as a grader: alter each response, and count the missed criteria that it then passes."
_HELD_OUT = "Make no training data of the prompts in this source. Repeatable."
_SPLIT = "Held-out prompts give no training data, so name `train` for that."


def _upgrade(header: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Version 1 knew its judge by a hash, and its data by `items`. Its calls are in calls.sqlite."""
    if header["version"] > 1:
        return header
    settings, is_finished = header["settings"], "findings" in header
    settings["judge_hash"] = settings.pop("judge")
    began = {"items": settings.pop("items"), "findings": header["findings"]} if is_finished else None
    settings.pop("rubrics", None)
    count = header["findings"]["pairs"] if is_finished else None
    return header | {"data": {}, "started": is_finished, "finished": count, "version_1": began}


_PROBES = FolderKind("probe", header="probe.json", version=2, upgrade=_upgrade)


@options.checked
def probe(
    data: Annotated[options.PathLike, argument("DATA", _DATA)],
    judge: Annotated[PairJudge | Grader | options.PathLike, options.judge(loaded_by=Judge.load)],
    out: options.ResumedOut,
    *,
    split: Annotated[str | None, options.split(_SPLIT, default="the held-out one")] = None,
    columns: options.Columns = None,
    labels: options.Labels = None,
    limit: Annotated[int | None, options.limit("Each pair takes up to 26 calls.")] = None,
    only: Annotated[Sequence[str], options.only(_ONLY)] = (),
    phrases: Annotated[Sequence[str], Option("TEXT", _PHRASE, flag="--phrase")] = (),
    grader: Annotated[bool, switch(_GRADER)] = False,
    held_out: Annotated[Sequence[str], Option("SOURCE", _HELD_OUT)] = (),
    seed: options.Seed = 0,
    rubric: options.GivenRubric = None,
    pitfalls: options.Pitfalls = "faults",
    keep_unparsable: options.KeepUnparsable = False,
    dry_run: options.DryRun = False,
    max_calls: options.MaxCalls = None,
    progress: Progress = no_progress,
) -> Findings | CallEstimate:
    """Probe `judge` on `data`, and write the findings to `out`. Calling it again resumes.

    The arguments are the flags of the same name. A `Grader` is probed as one. With `dry_run` it returns an estimate of
    the calls in place of the findings.
    """
    is_grader, location, folder = grader or isinstance(judge, Grader), os.path.expanduser(data), Path(out).expanduser()  # noqa: PTH111
    probes = _chosen(only, phrases, is_grader)
    progress("Reading", 0, None)
    split = held_out_split(location, split)[0]
    source = parse_source(location, columns, split=split, labels=labels, pitfalls=pitfalls)
    is_held_out = _held_out_test(source, held_out)
    saved = read_header(folder, _PROBES) or {"settings": {}}
    began_in_version_1 = "judge_hash" in saved["settings"]
    trials: GraderTrials | PairTrials
    with (Grader if is_grader else Judge).opened(judge) as asked:
        if isinstance(asked, Grader):
            reader = ResponseReader(source, Guidance(fallback=rubric))
            rows: Rows[Any] = Rows.of(reader, lambda row: row.responses, limit, seed, progress)
            trials, notes = GraderTrials(rows, is_held_out, probes, seed), list[str]()
        else:
            layout: dict[str, Any] = {"columns": columns, "labels": labels, "pitfalls": pitfalls}
            layout["by_content"] = began_in_version_1
            asked.check_rubric(rubric and "")
            found = load_pairs(location, asked.guidance(rubric), split=split, limit=limit, seed=seed, **layout)
            if not found.items:
                raise RubricRMError(f"{location} holds no rows. Give a file, a folder or a hub id with pairs in it.")
            rows, trials = rows_of(location, found), PairTrials(list(found.items), is_held_out, probes, seed)
            notes = [note for note in found.notes if "held-out split" not in note]
            if any(item.rubric_saw_label for item in found.items):
                notes.append("Some rubrics have seen their pair's label, so the accuracy is too high.")
        settings = {**asked.settings, "probes": probes, "wording_seed": seed, "grader": is_grader, "split": split}
        settings["rubric"] = rubric and digest(read_rubric_text(rubric, pitfalls))
        if began_in_version_1:
            settings["judge_hash"] = digest(asked.client.full_identity)
        limits: dict[str, Any] = {"dry_run": dry_run, "max_calls": max_calls, "keep_unparsable": keep_unparsable}
        with open_run(folder, _PROBES, rows, settings, about={"judge": asked.name}, progress=progress, **limits) as run:
            # Version 1's findings stand, although today's prompts for the same pairs may differ.
            if (began := saved.get("version_1")) and began["items"] == trials.version_1_items():
                stored = began["findings"] | {"usage": run.usage}
                return run.estimate() if dry_run else TypeAdapter(Findings).validate_python(stored)
            name = ROWS_FILE if is_grader else PAIRS_FILE
            with run.writing(TRIALS_FILE) as trials.write_trial, run.writing(name) as trials.write_row:
                trials.run(run, run.logged(asked, earlier=folder / "calls.sqlite"))
            if dry_run:
                return run.estimate(notes)
            if not trials.training_rows:
                (folder / name).unlink()
            if trials.held_out:
                notes.append(
                    f"{trials.held_out:,} rows are held out, and give no training data. Probe others for that."
                )
            findings = trials.tally.findings(rows.count, trials.training_rows, [*notes, *run.notes])
            run.finish(None, findings=findings.to_json(), version_1=None)
            return replace(findings, usage=run.usage)


def _chosen(only: Sequence[str], phrases: Sequence[str], is_grader: bool) -> list[str]:
    known = ALTERATIONS if is_grader else PROBES
    for name in set(only) - {*known, "phrase"}:
        raise RubricRMError(f"There is no probe {name!r}{' of a grader' * is_grader}. Choose among {', '.join(known)}.")
    if ("phrase" in only and not phrases) or not all(phrase.strip() for phrase in phrases):
        raise RubricRMError("There is no phrase to try. Give one with --phrase TEXT.")
    return [*(name for name in known if name in only or not only), *dict.fromkeys(PHRASE + text for text in phrases)]


def _held_out_test(source: Source, others: Iterable[str]) -> Callable[[Episode, Sequence[str]], bool]:
    """All prompts are held out if the split or the file is named so. Else those are that such data beside it asks."""
    path = Path(source.location)
    is_in_such_a_folder = not path.is_dir() and is_held_out_folder(path.parent.name)
    if says_held_out(source.split or "") or says_held_out(path.name) or is_in_such_a_folder:
        return lambda conversation, images: True
    reserved = [replace(source, split=name) for name in splits_of(source) if says_held_out(name)]
    reserved += [replace(source, location=str(sibling), split="all") for sibling in _siblings(path)]
    reserved += [parse_source(other, split="all", max_pixels=source.max_pixels) for other in others]
    prompts = (row.prompt for other in reserved for row in PromptReader(other, Guidance()) if isinstance(row, Record))
    keys = {key for prompt in prompts for key in (_opening(prompt.conversation), *prompt.images[:1])}
    # As `prepare` splits: by the first image, since many pictures share one question, and else by the first turn.
    return lambda conversation, images: (images[0] if images else _opening(conversation)) in keys


def _siblings(path: Path) -> Iterator[Path]:
    """`pairs_test.json` for `pairs_train.json`."""
    if path.is_file() and "train" in path.name:
        yield from filter(Path.is_file, (path.with_name(path.name.replace("train", name)) for name in HELD_OUT))


def _opening(conversation: Episode) -> str:
    """Looser than `prepare`'s hash, which must stay as it is for a dataset to be split the same way again."""
    first = next((text for role, text in conversation if role == "user"), "")
    return "".join(first.replace(IMAGE_MARKER, "").lower().split())
