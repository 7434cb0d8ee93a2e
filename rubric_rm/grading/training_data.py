"""Labelled criteria to the folder that a grader trains on."""

from __future__ import annotations

import filecmp
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from rubric_rm.core import options
from rubric_rm.core.episode import to_messages
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import built_aside, require_movable, write_json
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data.criteria import LabelledData, LabelledResponse, Labels, Sorter, draw
from rubric_rm.data.pool import first_of_group, split_keys
from rubric_rm.formats.grading import GradedResponse, criteria_format, criterion_target, token_target
from rubric_rm.formats.registry import FORMAT_FILE, write_format
from rubric_rm.store.results import JobResult

RECORD_FILE, HELD_OUT_FILE, _VERSION = "grader_data.json", "held_out.jsonl", 2
_SPLITS = ("train", "validation")
_ROW_FILES = {f"{split}.{kind}" for split in _SPLITS for kind in ("jsonl", "parquet")}
# Each row repeats its response. Where that adds up to more than this, Parquet's compression stores it about once.
_MOST_REPEATED_CHARACTERS = 16_000_000
# So many responses to one prompt stay together, which lets a batch read the prompt once and still be varied.
_NEIGHBOURS = 3
_BY_A_MODEL = {"tags": ["model-labelled"], "labelled_by": "judge"}


@dataclass(frozen=True, kw_only=True)
class GraderData(JobResult):
    """Counts of criteria. `met` is among `train` and `validation`. The `undecided`, on which the labellers split
    evenly, and the `unlabelled` are left out. `labelled_by` names the grader whose verdicts were the labels, if any.
    """

    train: int
    validation: int
    met: int
    undecided: int
    unlabelled: int
    notes: list[str]
    labelled_by: str | None = None


@options.checked
def prepare_grader(
    data: LabelledData,
    out: options.Out,
    *,
    mode: Annotated[
        Literal["criteria", "token"],
        options.mode("With `criteria` the grader learns to give a reason and a verdict, and with `token` one word."),
    ] = "criteria",
    validation: options.Validation = 0.05,
    rubric: options.GivenRubric = None,
    split: options.Split = None,
    columns: options.Columns = None,
    limit: Annotated[int | None, options.limit("It counts responses.")] = None,
    seed: Annotated[int, options.seed("This covers the sample, and in token mode the rows' order.")] = 0,
    overwrite: options.Overwrite = False,
    progress: Progress = no_progress,
) -> GraderData:
    """Write one training row for each labelled criterion in `data`, with the prompt that `grade` will show."""
    labels = Labels(data, rubric, split, columns, limit, seed, progress)
    counts = write_grader_dataset(
        labels, Path(out).expanduser(), validation, mode=mode, seed=seed, model=labels.model, overwrite=overwrite
    )
    return GraderData(**counts, unlabelled=labels.unlabelled, notes=labels.notes, labelled_by=labels.model)


def write_grader_dataset(
    responses: Iterable[LabelledResponse],
    out: Path,
    validation: float = 0,
    *,
    mode: str = "criteria",
    seed: int = 0,
    model: str | None = None,
    overwrite: bool = False,
) -> dict[str, int]:
    """About the share `validation` of the prompts is held out. `model` gave the labels. Returns the rows' counts."""
    _require_own(out)
    counts, seen, decided = Counter[str](), Counter[float](), Counter[float]()
    with (
        built_aside(out, lambda new: _should_replace(out, new, overwrite)) as folder,
        TemporaryFile(dir=folder.parent) as file,
    ):
        rows, keys = Sorter(file), dict[float, tuple[int, ...]]()
        for row in responses:
            prompt = draw(row.prompt.conversation)
            keys[prompt] = split_keys(row.prompt.conversation)
            # Token mode trains in the stored order, so that a response's criteria share a batch. So shuffle it here.
            rows.add(draw(seed, prompt, seen[prompt] // _NEIGHBOURS) if mode == "token" else 0, (prompt, row))
            seen[prompt] += 1
            decided[prompt] += sum(each.met != 0.5 for each in row.labels)
            counts["undecided"] += sum(each.met == 0.5 for each in row.labels)
            counts["met"] += sum(each.met > 0.5 for each in row.labels)
            characters = sum(len(turn.content) for turn in (*row.prompt.conversation, *row.response))
            counts["repeated"] += characters * (len(row.labels) - 1)
        draws = first_of_group(keys)
        split_of = {prompt: "validation" if number < validation else "train" for prompt, number in draws.items()}
        for prompt, count in decided.items():
            counts[split_of[prompt]] += count

        def rows_in(split: str) -> Iterator[LabelledResponse]:
            return (row for prompt, row in rows if split_of[prompt] == split)

        if not counts["train"]:
            raise RubricRMError("No labelled criterion is left to train on. Give more rows, or lower --validation.")
        kind = "parquet" if counts["repeated"] > _MOST_REPEATED_CHARACTERS else "jsonl"
        for split in filter(counts.__getitem__, _SPLITS):
            _write(folder / f"{split}.{kind}", (line for row in rows_in(split) for line in _training_rows(row, mode)))
        if counts["validation"]:
            _write(folder / HELD_OUT_FILE, (_held_out_row(row, model) for row in rows_in("validation")))
        result = {key: counts[key] for key in (*_SPLITS, "met", "undecided")}
        source = {"labels": "model-labelled", "labelled_by": model} if model else {}
        write_format(criteria_format(mode), folder)
        write_json(folder / RECORD_FILE, {"version": _VERSION, "mode": mode, **source, **result})
    return result


def _training_rows(row: LabelledResponse, mode: str) -> Iterator[dict[str, Any]]:
    graded = GradedResponse(row.prompt, row.response)
    for criterion, met, _, reason in row.labels:
        if met != 0.5:  # either verdict would earn the same
            chat = graded.for_token(criterion.text) if mode == "token" else graded.about(criterion.text)
            target = token_target(met > 0.5) if mode == "token" else criterion_target(met > 0.5, reason)
            yield {
                "context_messages": chat,
                "target": [{"role": "assistant", "content": target}],
                "met": float(met),
                "id": row.id,
            }


def _held_out_row(row: LabelledResponse, model: str | None) -> dict[str, Any]:
    """In the layout that `grade` reads, split votes included, to measure the trained grader."""
    turns = {"prompt": row.prompt.conversation, "response": row.response}
    rubric = [
        each.criterion.to_json() | {"points": each.criterion.points or 1, "human": list(each.votes) or [each.met > 0.5]}
        for each in row.labels
    ]
    plain = {name: to_messages(each) for name, each in turns.items()}
    return {"id": row.id, **plain, "rubrics": rubric, **(_BY_A_MODEL if model else {})}


def _write(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    if path.suffix == ".jsonl":
        with path.open("w", encoding="ascii") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        return
    batches = map(pa.Table.from_pylist, iter(lambda: list(islice(rows, 64)), []))
    first = next(batches)
    with pq.ParquetWriter(path, first.schema, compression="zstd", use_dictionary=False, write_statistics=False) as file:
        for batch in chain([first], batches):
            file.write_table(batch)


def _require_own(out: Path) -> set[str]:
    """The files in `out`. Only an earlier grader's dataset is ever replaced, and no other file."""
    if not out.exists():
        return set()
    require_movable(out)
    names = {path.name for path in out.iterdir()}
    if others := names - ({RECORD_FILE, HELD_OUT_FILE, FORMAT_FILE, *_ROW_FILES} if RECORD_FILE in names else set()):
        raise RubricRMError(
            f"{out} holds {min(others)}, which is no part of a grader's dataset. Move it, or choose another --out."
        )
    return names


def _should_replace(out: Path, new: Path, overwrite: bool) -> bool:
    """A dataset with the same rows stays as it is."""
    if not (names := _require_own(out)) or overwrite:
        return True
    rows = (names | {path.name for path in new.iterdir()}) & _ROW_FILES
    if len(filecmp.cmpfiles(out, new, rows, shallow=False)[0]) < len(rows):
        raise RubricRMError(f"{out} already holds a dataset. Pass --overwrite to replace it, or choose another --out.")
    return False
