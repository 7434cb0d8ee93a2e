"""The rollouts that a policy's training run has saved, as rows: one for each prompt, with its samples as responses."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rubric_rm.core.episode import Episode, to_messages
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged
from rubric_rm.core.messages import read_response
from rubric_rm.core.transcripts import conversation_of, read_segments
from rubric_rm.formats.render import recover_pair
from rubric_rm.readers.opening import read_file
from rubric_rm.readers.rows import Placed, Rejection

_CRITERION_KEYS = ("criterion", "points", "tags", "levels", "pass_criteria")


def saved_steps(folder: Path) -> dict[str, Path] | None:
    """The file of each step, by a name such as `step_12`. None if `folder` is no training run's.

    A run's `held_out` folder gives the answers of its evaluations, and either's `rollouts` folder stands for it.
    """
    folder = _above(folder, "rollouts")
    record = _above(folder, "held_out") / "run.json"
    if not record.is_file() or not any((folder / name).exists() for name in ("rollouts", "metrics.jsonl")):
        return None
    with damaged(record, "Restore it, or give a file of the model's responses."):
        if json.loads(record.read_bytes())["flags"].get("data.max_images_per_prompt", ["0"]) != ["0"]:
            raise RubricRMError(f"The rollouts of {folder} lack their images. Give a file of its model's responses.")
    if not (paths := sorted(folder.glob("rollouts/step_*[0-9].jsonl.gz"))):
        raise RubricRMError(f"{folder} is a training run without saved rollouts. Give a file of its model's responses.")
    return {f"step_{int(path.name[5:].partition('.')[0])}": path for path in paths}


def _above(folder: Path, part: str) -> Path:
    is_part = folder.resolve().name == part and not (folder / "run.json").is_file()  # a run may have that name too
    return folder.resolve().parent if is_part else folder


def read_groups(path: Path, step: str, parse_float: object = None) -> Iterator[Placed | Rejection]:
    """Rewards are left out, since they would pass for people's labels."""
    for item in read_file(path, None):
        if isinstance(item, Rejection):
            yield item
            continue
        place, group = item
        with damaged(place, "Pick the other steps with --split."):
            samples, conversation = group["samples"], conversation_of(group["prompt"])
            if any("verdict" in sample for sample in samples):
                raise RubricRMError(f"{place} is a judge's rollout, not a policy's. See `rubric-rm report` for those.")
            responses = [to_messages(episode_of(group, sample)) for sample in samples]
            rubric = rubric_of(group)
        yield place, {"prompt": to_messages(conversation), "responses": responses, "rubric": rubric, "source": step}


def episode_of(group: Mapping[str, Any], sample: Mapping[str, Any]) -> Episode:
    """What the policy did. An agent's completion lacks its tools' results, which its `segments` have."""
    if "segments" in sample:
        return read_segments(sample["segments"], group["prompt"])
    shown = sample.get("judged", {}).get("response")  # all that an older run kept of an agent's episode
    if shown and (pair := recover_pair(f"[Response A]\n{shown}\n[Response B]\n\n[End]")):
        return pair.a
    return read_response(sample["completion"], prompt=group["prompt"])


def rubric_of(group: Mapping[str, Any]) -> Any:
    """The criteria that any sample was graded by, or else the row's rubric, as `Rubric.of` reads them. Or None."""
    label, saved = group.get("label"), (sample.get("judged", {}).get("criteria") for sample in group["samples"])
    criteria = [{key: each[key] for key in _CRITERION_KEYS if key in each} for each in next(filter(None, saved), ())]
    return criteria or (label.get("rubric_rm_rubric") if isinstance(label, Mapping) else None)
