"""Labelled criteria to the folder that a grader trains on."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple, TextIO

import xxhash

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import built_aside, require_movable, write_json
from rubric_rm.core.pair import Message, Prompt
from rubric_rm.formats.grading import criterion_messages, criterion_target

RECORD_FILE, HELD_OUT_FILE, _VERSION = "grader_data.json", "held_out.jsonl", 1


class LabelledCriterion(NamedTuple):
    """`met` is the share of its labellers who found it met. Without a `reason`, the target's is templated.

    A held-out criterion keeps its `points`, and the labels themselves as `votes`, for `grade`.
    """

    id: str
    prompt: Prompt
    response: Sequence[Message]
    criterion: str
    met: float
    reason: str = ""
    votes: Sequence[bool] = ()
    points: float = 1.0


def write_grader_dataset(
    examples: Iterable[LabelledCriterion], out: Path, validation: float = 0, *, overwrite: bool = False
) -> dict[str, int]:
    """One row for each criterion, and the rows' counts. About the share `validation` of the prompts is held out.

    Those are also written in the layout that `grade` reads, split votes included, to measure the trained grader.
    """
    if not 0 <= validation < 1:
        raise RubricRMError(f"--validation is {validation}. Give a share from 0 to below 1.")
    _require_replaceable(out, overwrite)
    counts: Counter[str] = Counter()
    with built_aside(out, lambda _: _require_replaceable(out, overwrite)) as folder, ExitStack() as opened:

        @cache
        def file(name: str) -> TextIO:
            return opened.enter_context((folder / name).open("w", encoding="utf-8"))

        for id, prompt, response, criterion, met, reason, votes, points in examples:
            if prompt.images:
                raise RubricRMError(f"Row {id} has images, and a grader trains on text alone. Leave such rows out.")
            draw = xxhash.xxh3_64_intdigest(json.dumps(prompt.conversation).encode()) / 2**64
            if (split := "validation" if draw < validation else "train") == "validation":
                turns = {"prompt": prompt.conversation, "response": response}
                plain = {name: [turn._asdict() for turn in each] for name, each in turns.items()}
                rubric = [{"criterion": criterion, "points": points, "human": list(votes) or [met > 0.5]}]
                file(HELD_OUT_FILE).write(json.dumps({"id": id, **plain, "rubrics": rubric}) + "\n")
            if met == 0.5:
                counts["undecided"] += 1  # either verdict would earn the same
                continue
            chat = criterion_messages(prompt, response, criterion)
            target = [{"role": "assistant", "content": criterion_target(met > 0.5, reason)}]
            row = {"context_messages": chat, "target": target, "met": float(met), "id": id}
            file(f"{split}.jsonl").write(json.dumps(row) + "\n")
            counts.update([split, "met"] if met > 0.5 else [split])
        if not counts["train"]:
            raise RubricRMError("No labelled criterion is left to train on. Give more rows, or lower --validation.")
        result = {key: counts[key] for key in ("train", "validation", "met", "undecided")}
        write_json(folder / RECORD_FILE, {"version": _VERSION, **result})
    return result


def _require_replaceable(out: Path, overwrite: bool) -> bool:
    """Only an earlier grader's dataset is ever replaced, and no other file."""
    if not out.exists():
        return True
    require_movable(out)
    names = {path.name for path in out.iterdir()}
    own = {RECORD_FILE, HELD_OUT_FILE, "train.jsonl", "validation.jsonl"} if RECORD_FILE in names else set()
    if others := names - own:
        raise RubricRMError(
            f"{out} holds {min(others)}, which is no part of a grader's dataset. Move it, or choose another --out."
        )
    if names and not overwrite:
        raise RubricRMError(f"{out} already holds a dataset. Pass --overwrite to replace it, or choose another --out.")
    return True
