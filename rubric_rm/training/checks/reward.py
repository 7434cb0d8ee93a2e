"""A run's reward, tried before any model loads: a judge's reward file, or a policy's judge, labels and rubrics."""

from __future__ import annotations

import json
import math
import os
import runpy
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit
from urllib.request import urlopen

from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.core.rubric import RUBRIC_COLUMNS, Rubric, row_rubric, rubric_text
from rubric_rm.formats import get_format
from rubric_rm.rewards.files import judge_reward_files, policy_reward_files
from rubric_rm.rewards.grader import share_met
from rubric_rm.rewards.openrlhf import RewardFunc, as_result
from rubric_rm.runs.flags import AGENT_FLAG, JUDGE_FLAG, REWARD_FLAG, Flags, image_limit, value_of
from rubric_rm.training.machine import is_remote
from rubric_rm.training.patches.prompts import as_written, policy_sample, reward_name, reward_of
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import reward_config
from rubric_rm.training.plan.settings import Settings
from rubric_rm.vision import sees_images

if TYPE_CHECKING:
    from rubric_rm.judging.judge import Judge
    from rubric_rm.policy_rewards import PolicyRewardConfig


_SAMPLE_PAIR = Pair.of("What is two plus two?", "It is four.", "It is five.", "A")


def check_judge_reward(plan: Plan, settings: Settings, labels: list[tuple[str, Any]]) -> Iterator[str]:
    """Yields warnings. `labels` are some of the data's, each with its place."""
    if agent := value_of(plan.flags, AGENT_FLAG):
        if not Path(agent).is_file():
            raise RubricRMError(f"The agent file {agent} does not exist. Check --{AGENT_FLAG}.")
        return
    reward = (value_of(plan.flags, REWARD_FLAG) or "").partition(",")[0]
    if reward.endswith(".py"):
        yield from _check_file(Path(reward), plan, settings, labels)
    elif reward and not is_url(reward):
        raise RubricRMError(
            f"The reward {reward} does not exist. Give --{REWARD_FLAG} a .py file, a URL, or one of "
            f"{', '.join(judge_reward_files())}."
        )


def load_reward_func(path: Path | str) -> RewardFunc:
    try:
        reward_func: RewardFunc = runpy.run_path(str(path))["reward_func"]
    except Exception as error:
        raise RubricRMError(f"The reward file {path} must load and define reward_func, but gave {error!r}.") from None
    return reward_func


def _check_file(path: Path, plan: Plan, settings: Settings, labels: list[tuple[str, Any]]) -> Iterator[str]:
    """Call the reward as a rollout will. OpenRLHF hides its exceptions and dies later of something else."""
    if not path.is_file():
        raise RubricRMError(f"The reward file {path} does not exist. Check --reward.remote_url.")
    format = plan.data.format or get_format("rubric")
    prompt = "".join(f"{message['content']}\n" for message in format.messages(_SAMPLE_PAIR))
    query, reward_func = prompt + format.target(_SAMPLE_PAIR), load_reward_func(path)
    for place, label in labels:
        try:
            with warnings.catch_warnings(record=True):
                result = as_result(reward_func([query], [prompt], [label]))
            reward = _number(result["rewards"])
            logs = {key: _number(value) for key, value in (result.get("extra_logs") or {}).items()}
            if not math.isfinite(reward):
                raise ValueError(f"the reward is {reward}")
        except Exception as error:
            raise RubricRMError(
                f"The reward file {path} fails on one sample with the label {label!r} ({place}): {error!r}. "
                "reward_func(queries, prompts, labels) must return {'rewards': a finite number}."
            ) from None
        if "bad_label" not in logs:
            filters_shares = settings.algo.dynamic_filtering_enable and settings.algo.dynamic_filtering_range[0] == 0
            if filters_shares and result.get("scores") is None:
                yield (
                    f"Warning: {path.name} returns no `scores`, so dynamic filtering drops each prompt whose mean "
                    "reward is 0 or less. If it pays -1 and 1, add --algo.dynamic_filtering_range -1 1."
                )
            return  # not one of our judge rewards, so any label may be valid
        if logs["bad_label"]:
            raise RubricRMError(
                f"{place}: the label is {label!r}, but {path.name} needs model_a or model_b. "
                "`rubric-rm prepare` converts labels and drops ties; --data.label_key names the column."
            )
        if plan.data.format and not logs["format"]:
            raise RubricRMError(
                f"{path.name} rejects a perfect judgment in the data's format, {format.name}, so every sample "
                f"would lose. Use --reward.remote_url {format.reward}."
            )


def _number(value: Any) -> float:
    if isinstance(value, list):
        (value,) = value
    if isinstance(value, str):
        raise TypeError(f"{value!r} is not a number")
    return float(value)


def check_policy_reward(flags: Flags, samples_per_prompt: int, labels: list[tuple[str, object]]) -> None:
    """`labels` are some of the data's, each with its place."""
    from rubric_rm.policy_rewards.verification import read_template

    reward, config = value_of(flags, AGENT_FLAG) or value_of(flags, REWARD_FLAG) or "", reward_config(flags)
    name = reward_name(reward)
    if image_limit(flags) and (is_url(reward) or name in ("baseline", "criteria")):
        raise RubricRMError(
            "OpenRLHF sends no images to a reward file or server, so the judge would compare blind. Drop "
            "--remote_rm_url and give --judge, whose cohort comparison sees them."
        )
    if is_url(reward):
        if config:
            raise RubricRMError("The reward server has its own judge. Drop --judge, or drop --remote_rm_url.")
        _check_server(reward, samples_per_prompt)
        return
    if not Path(reward).is_file():
        raise RubricRMError(f"The reward file {reward} does not exist. Check --{REWARD_FLAG}.")
    if config is None:
        if name in (*policy_reward_files(), "cohort"):
            raise RubricRMError(f"This run needs --{JUDGE_FLAG}: a model folder, a hub id or an OpenAI-compatible URL.")
        _check_labels(name, labels)
        return
    with judge_here(config) as judge:
        if name != "criteria":
            judge.check_rubric("" if name == "writer" else config.rubric_for_pairs())
    if judge.is_scalar and name in ("criteria", "verifier"):
        raise RubricRMError(
            f"{judge.name} is a scalar reward model, and cannot answer the {name} reward's question. "
            f"Drop --{REWARD_FLAG}, or give a --judge that writes."
        )
    read_template(config)
    needs_sight = image_limit(flags) and name == "cohort" and not is_url(str(config.judge))
    if needs_sight and not sees_images(str(config.judge)):
        raise RubricRMError(f"The data has images, which {config.judge} cannot see. Use a vision-language --judge.")
    if name == "cohort" and samples_per_prompt < 2 and not judge.is_scalar:
        raise RubricRMError("A judge compares a prompt's samples. Set --rollout.n_samples_per_prompt to 2 or more.")
    _check_labels(name, labels)


def _check_labels(reward: str | None, labels: list[tuple[str, object]]) -> None:
    from rubric_rm.policy_rewards.base import split_label
    from rubric_rm.policy_rewards.baseline import read_baseline
    from rubric_rm.policy_rewards.verification import read_references

    read_label = {"verifier": read_references, "baseline": read_baseline, "grader": share_met}.get(reward or "")
    if read_label is None:
        return
    for place, label in labels:
        try:
            read_label(split_label(label)[0])
        except RubricRMError as error:
            raise RubricRMError(f"{place}: {error}") from None


def ask_judge_once(plan: Plan, *, load: bool) -> Iterator[str]:
    """A served judge is always asked, and a local one with `load`. A pool that cannot load stops its job."""
    from rubric_rm.policy_rewards.trial import try_judge

    config = reward_config(plan.flags)
    if config is None or not (load or is_url(str(config.judge))):
        return
    reward = reward_name(value_of(plan.flags, AGENT_FLAG) or value_of(plan.flags, REWARD_FLAG))
    try:
        with judge_here(config, retries=1) as judge:
            warning = try_judge(judge, config, reward)
    except RubricRMError as error:
        if not (plan.address and is_remote(plan.address)):
            raise
        warning = f"Warning: the judge does not answer here, though it may on the cluster. {error}"
    yield from filter(None, [warning])


def judge_here(config: PolicyRewardConfig, **options: Any) -> Judge:
    """This finds the model or the server, and the format, without loading weights. vLLM may be on the workers only."""
    from rubric_rm.policy_rewards.loading import load_judge_with

    return load_judge_with(config.model_copy(update={"tensor_parallel_size": 1, "engine_args": {}}), **options)


def _check_server(urls: str, samples_per_prompt: int) -> None:
    """Only what `rubric-rm serve` says of itself counts: another server may have no /health, or be out of our reach."""
    url = urls.partition(",")[0]
    try:
        with urlopen(urljoin(url, "health"), timeout=10) as reply:
            health = json.load(reply)
        compares_cohorts, size = health["reward"] == "cohort", health["num_rollouts_per_prompt"]
    except HTTPError:
        return
    except (OSError, ValueError, LookupError, TypeError) as error:
        if isinstance(getattr(error, "reason", None), ConnectionRefusedError) and not os.environ.get("RAY_ADDRESS"):
            raise RubricRMError(f"Nothing listens at {urlsplit(url).netloc}. Start `rubric-rm serve` there.") from None
        return
    if compares_cohorts and "," in urls:
        raise RubricRMError(
            "OpenRLHF takes turns among reward URLs, which would split each cohort. Give one server all the judges."
        )
    if compares_cohorts and size != samples_per_prompt:
        raise RubricRMError(
            f"The server at {url} waits for cohorts of {size}, and this run samples {samples_per_prompt} for each "
            f"prompt. Start it with --cohort-size {samples_per_prompt}."
        )


_ROWS_TO_COUNT = 10_000


def judge_calls_per_prompt(plan: Plan, settings: Settings) -> int:
    """For all of a prompt's samples, before any retry. A reward that is not ours is taken to make one for each."""
    from rubric_rm.policy_rewards.trial import comparisons_per_cohort

    config, samples = reward_config(plan.flags), int(settings.rollout.n_samples_per_prompt)
    if config is None:
        return 0
    if (reward := reward_of(settings)) == "cohort":
        with judge_here(config) as judge:
            return comparisons_per_cohort(judge, config, samples)
    if reward == "criteria" and config.grading_mode == "criteria":
        sizes = (len(rubric.criteria) for rubric in islice(_criteria(plan, settings, config), _ROWS_TO_COUNT))
        return round(samples * fmean(math.ceil(size / config.criteria_per_call) for size in sizes))
    return samples * (2 if reward in ("baseline", "writer") else 1)


def policy_cautions(plan: Plan, settings: Settings) -> Iterator[str]:
    """Reads every rubric that the reward will, so that a bad one stops the run now, and says if it reads none."""
    from rubric_rm.judging.pair_judge import traits_of
    from rubric_rm.policy_rewards.base import unused_rubrics

    reward, config = reward_of(settings), reward_config(plan.flags)
    if reward == "criteria" and config:
        yield from dict.fromkeys(rubric.note for rubric in _criteria(plan, settings, config) if rubric.note)
        return
    given = (_has_rubric(row) for _, row in _rows(plan, settings))
    is_label = settings.data.label_key in RUBRIC_COLUMNS and reward is None
    if reward in ("writer", "grader") or is_label or (config and not config.use_row_rubrics) or not any(given):
        return
    if reward not in ("cohort", "baseline") or config is None:
        yield f"Warning: {unused_rubrics('this reward')} A reward file of your own can take them as --data.label_key."
        return
    with judge_here(config) as judge:
        traits = traits_of(judge)
    if not traits.reads_rubric:
        yield f"Warning: {unused_rubrics(f'a judge in the format {traits.format}')}"
        return
    notes = dict.fromkeys(["The judge is shown each row's rubric. To hide them, add --judge.use_row_rubrics false."])
    for place, row in _rows(plan, settings):
        if (rubric := row_rubric(row, place)) is not None:
            rubric_text(rubric, f"{place}: the rubric", pitfalls=config.pitfalls, say=notes.setdefault)
    yield from notes


def _criteria(plan: Plan, settings: Settings, config: PolicyRewardConfig) -> Iterator[Rubric]:
    from rubric_rm.policy_rewards.criteria import rubric_or_default

    default = config.default_rubric()
    for place, row in _rows(plan, settings):
        yield rubric_or_default(policy_sample(row, settings)[1], default, config, f"{place}: the rubric")


def _has_rubric(row: Mapping[str, Any]) -> bool:
    """Column by column, since a reward that reads none has no quarrel with two that differ."""
    return any(row_rubric({name: cell}) is not None for name, cell in row.items())


def _rows(plan: Plan, settings: Settings) -> Iterator[tuple[str, Any]]:
    rows = (
        (f"{source}, row {n}", as_written(row)) for source, part in plan.data.parts for n, row in enumerate(part, 1)
    )
    return islice(rows, settings.data.max_samples)
