"""Reward files: OpenRLHF's calling convention, which has changed several times, and where the shipped ones are."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from rubric_rm.formats import Format
from rubric_rm.rewards.completion import extract_completion
from rubric_rm.rewards.scoring import LOG_KEYS, Score, make_scorer

RewardFunc = Callable[[Sequence[str], Sequence[str], Sequence[object]], Any]

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds them inside the package, and a checkout beside it.
_FOLDER = (_PACKAGE if (_PACKAGE / "reward_functions").is_dir() else _PACKAGE.parent) / "reward_functions"
_FOR_POLICIES = ("baseline", "criteria", "verifier", "writer")  # these ask a judge
_FOR_GRADERS = "grader"
COHORT_AGENT = _FOLDER / "agent_cohort.py"


def make_reward_func(format: str | Format = "rubric", *, strict: bool = False, rule: str = "joint") -> RewardFunc:
    """The `reward_func(queries, prompts, labels)` that a file passed as `--remote_rm_url` must define.

    `strict` allows no text around the layout. `rule` says what is paid:

    - `joint`: +1 for a well-formed judgment with the right verdict, and -1 for anything else.
    - `separate`: 1 for being well-formed, plus 1 for the right verdict.
    - `weighted`: the label's weight if well-formed and right, -0.5 if well-formed and wrong, and otherwise -1.
    """
    wanted = 'like ["model_a", 0.8], as in the column weighted_winner' if rule == "weighted" else "model_a or model_b"
    return as_reward_func(make_scorer(format, strict=strict, rule=rule), LOG_KEYS, wanted)


def as_reward_func(scorer: Callable[[str, str, object], Score], keys: Sequence[str], wanted: str) -> RewardFunc:
    """`scorer(completion, prompt, label)` as a reward that no input can make raise. `wanted` describes a label."""

    def score(query: object, prompt: object, label: object) -> Score:
        # OpenRLHF swallows an exception here and dies later with an unrelated message, so odd input only loses.
        if isinstance(query, str) and isinstance(prompt, str):
            completion, shown = extract_completion(query, prompt), prompt
        else:
            completion = shown = ""
        result = scorer(completion, shown, label)
        if result.logs["bad_label"]:
            _warn_of_bad_labels(wanted)
        return result

    def reward_func(queries: Sequence[str], prompts: Sequence[str], labels: Sequence[object]) -> Any:
        texts = _as_list(queries)
        missing = [None] * len(texts)
        scores = list(map(score, texts, _as_list(prompts) + missing, _as_list(labels) + missing))
        return shape_scores(scores, keys)

    return reward_func


def _as_list(values: Any) -> list[Any]:
    try:
        return [values] if isinstance(values, str) else list(values)
    except TypeError:
        return []


def shape_scores(scores: list[Score], keys: Iterable[str] = ()) -> Any:
    """What the installed OpenRLHF expects a reward file to return."""
    version = _installed_version()
    column: Callable[[list[float]], Any] = list
    if version is not None and version < (0, 9, 1):
        column = importlib.import_module("torch").tensor
        if version < (0, 8, 3):
            return column([score.reward for score in scores])
    elif len(scores) == 1 and (version is None or version > (0, 10, 0)):
        # From 0.9.1 to 0.10.0 a bare score of 0.0 was replaced by the reward, so those versions get lists.
        return {"rewards": scores[0].reward, "scores": scores[0].score, "extra_logs": scores[0].logs}
    return as_columns(scores, keys, column)


def as_columns(
    scores: list[Score], keys: Iterable[str] = (), column: Callable[[list[float]], Any] = list
) -> dict[str, Any]:
    """`keys` name the logs of an empty batch."""
    return {
        "rewards": column([score.reward for score in scores]),
        "scores": column([score.score for score in scores]),
        "extra_logs": {
            key: column([score.logs[key] for score in scores]) for key in (scores[0].logs if scores else keys)
        },
    }


def as_result(returned: Any) -> Any:
    """What a reward file gave for one sample, as a dict. Rubric-RM's files return a bare tensor."""
    if isinstance(returned, Mapping):
        return returned
    value = returned.tolist() if hasattr(returned, "tolist") else returned
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0].tolist() if hasattr(value[0], "tolist") else value[0]
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"reward_func returned {returned!r:.200} for one sample, and not one finite number")
    return {"rewards": float(value)}


@cache
def _installed_version() -> tuple[int, ...] | None:
    from importlib import metadata  # as slow to import as all the rest of a reward file

    try:
        release = re.match(r"\d+(?:\.\d+){0,2}", metadata.version("openrlhf") or "")
    except metadata.PackageNotFoundError:
        return None
    return tuple(map(int, release[0].split("."))) if release else None


@cache
def _warn_of_bad_labels(wanted: str) -> None:
    import logging  # not `warnings`, which a filter can turn into an exception inside a rollout

    logging.getLogger(__name__).warning(
        "A label is not %s, so its samples get the lowest reward (logged as bad_label). "
        "Check --data.label_key, and drop ties with `rubric-rm prepare`.",
        wanted,
    )


def shipped_reward_files() -> dict[str, Path]:
    """Each `reward_function_NAME.py` by its NAME."""
    return {path.stem.removeprefix("reward_function_"): path for path in sorted(_FOLDER.glob("reward_function_*.py"))}


def judge_reward_files() -> dict[str, Path]:
    return {name: path for name, path in shipped_reward_files().items() if name not in (*_FOR_POLICIES, _FOR_GRADERS)}


def policy_reward_files() -> dict[str, Path]:
    return {name: path for name, path in shipped_reward_files().items() if name in _FOR_POLICIES}


@cache
def shipped_name(reward: str | None) -> str | None:
    """The NAME of a shipped reward that is given by name or by path, with "cohort" for the agent."""
    files = {**shipped_reward_files(), "cohort": COHORT_AGENT}
    return next((name for name, path in files.items() if reward in (name, str(path))), None)
