"""A run's metrics and rollouts on disk. Their layout belongs to the run folder's version."""

from __future__ import annotations

import gzip
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from rubric_rm.core.folders import replacing

METRICS_FILE = "metrics.jsonl"
ROLLOUTS_FOLDER = "rollouts"
# It has rollouts of its own: a policy's answers at each evaluation.
HELD_OUT_FOLDER = "held_out"
_MOST_COMPARED = 10
_JUDGE_LOGS = ("win_rate", "tie_rate", "failure_rate", "judge_tokens", "judge_seconds")

Metrics = dict[str, Any]
Group = dict[str, Any]
# What reading a rollout file that a kill cut short can raise.
DAMAGED = (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError)


def append_metrics(run: Path, kind: Literal["train", "eval"], step: int, values: Metrics) -> None:
    with (run / METRICS_FILE).open("a", encoding="utf-8") as file:
        # The leading newline keeps this record apart from half of one that a killed run left.
        file.write(
            "\n" * _ends_mid_line(run / METRICS_FILE) + json.dumps({"kind": kind, "step": step, **values}) + "\n"
        )


def read_metrics(run: Path, kind: Literal["train", "eval"] = "train") -> list[Metrics]:
    """One record a step, in order. Steps that a resumed run took again count as it took them."""
    path = run / METRICS_FILE
    records: list[Metrics] = []
    for line in path.read_text(encoding="utf-8").splitlines() if path.is_file() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue  # still being written, or cut short by a kill
        while record["kind"] == "train" and records and records[-1]["step"] >= record["step"]:
            records.pop()
        records.append(record)
    return [record for record in records if record["kind"] == kind]


def optimizer_steps(history: list[Metrics]) -> int:
    """How many the run has taken. Records from before they were counted show a loss for each step that had any."""
    older = sum("reward" not in record or "policy_loss" in record["trainer"] for record in history)
    return int(history[-1].get("optimizer_steps", older)) if history else 0


def save_rollouts(run: Path, step: int, groups: list[Group]) -> None:
    path = rollouts_path(run, step)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial, gzip.open(partial, "wt", encoding="utf-8", compresslevel=3) as file:
        file.writelines(json.dumps(group) + "\n" for group in groups)


def read_rollouts(run: Path, step: int) -> Iterator[Group]:
    """A step's groups, or nothing for a run that has no rollouts."""
    if (path := rollouts_path(run, step)).is_file():
        with gzip.open(path, "rt", encoding="utf-8") as file:
            yield from map(json.loads, file)


def groups_of(run: Path, steps: Sequence[Metrics]) -> Iterator[Group]:
    return (group for step in steps for group in read_rollouts(run, step["step"]))


def spread_over(steps: Sequence[Metrics], most: int) -> list[int]:
    """The numbers of up to `most` of the steps that have rollouts, evenly spaced from the first to the last."""
    numbers = [step["step"] for step in steps if step.get("samples")]
    places = (round(index * (len(numbers) - 1) / max(most - 1, 1)) for index in range(most))
    return sorted({numbers[place] for place in places}) if numbers else []


def compared_steps(history: list[Metrics]) -> tuple[list[Metrics], list[Metrics]]:
    """The first third of the steps and the last, or ten of each."""
    window = min(max(len(history) // 3, 1), _MOST_COMPARED)
    return history[:window], history[-window:]


def summarise(groups: list[Group]) -> Metrics:
    """A step's figures. Shares run from 0 to 1, and a figure that nothing was measured for is None."""
    samples = [sample for group in groups for sample in group["samples"]]
    rewards = [[sample["reward"] for sample in group["samples"]] for group in groups]
    judgments = [sample for sample in samples if "verdict" in sample]  # a policy's samples are none
    return {
        "reward": _mean([sample["reward"] for sample in samples]),
        "accuracy": _mean([sample["logs"].get("accuracy") for sample in samples]),
        "both_right": _mean([sample["logs"].get("both_right") for sample in samples]),
        "format": _mean([bool(sample["verdict"]) and not sample["flaw"] for sample in judgments]),
        "has_rubric": _mean([bool(sample["rubric"]) for sample in judgments]),
        "verdict_a": _mean([sample["verdict"] == "A" for sample in judgments if sample["verdict"]]),
        "length": _mean([sample["tokens"] for sample in samples]),
        "truncated": _mean([sample["truncated"] for sample in samples]),
        "zero_variance": _mean([len(set(each)) == 1 for each in rewards if len(each) > 1]),
        **{key: _mean([sample["logs"].get(key) for sample in samples]) for key in _JUDGE_LOGS if not judgments},
        "samples": len(samples),
    }


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(known) if known else None


def rollouts_path(run: Path, step: int) -> Path:
    return run / ROLLOUTS_FOLDER / f"step_{step:06d}.jsonl.gz"


def _ends_mid_line(path: Path) -> bool:
    with path.open("rb") as file:
        size = file.seek(0, 2)
        file.seek(max(size - 1, 0))
        return file.read(1) not in (b"", b"\n")
