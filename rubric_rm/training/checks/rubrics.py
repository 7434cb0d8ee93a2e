"""The rubrics in a policy's rows: whether its reward reads them, and how many calls that takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rubric_rm.core.rubric import RUBRIC_COLUMNS, Rubric, row_rubric, rubric_text
from rubric_rm.training.checks.policy import judge_here
from rubric_rm.training.patches.prompts import as_written, policy_sample, reward_name
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.policy import reward_config
from rubric_rm.training.plan.settings import Settings

if TYPE_CHECKING:
    from rubric_rm.policy_rewards import PolicyRewardConfig

_ROWS_TO_COUNT = 10_000


def judge_calls_per_prompt(plan: Plan, settings: Settings) -> int:
    """For all of a prompt's samples, before any retry. A reward that is not ours is taken to make one for each."""
    from rubric_rm.policy_rewards.cohort.judging import comparisons_per_cohort

    config, samples = reward_config(plan.flags), int(settings.rollout.n_samples_per_prompt)
    if config is None:
        return 0
    if (reward := reward_name(settings)) == "cohort":
        with judge_here(config) as judge:
            return comparisons_per_cohort(judge, config, samples)
    if reward == "criteria" and config.grading_mode == "criteria":
        sizes = (len(rubric.criteria) for rubric in islice(_criteria(plan, settings, config), _ROWS_TO_COUNT))
        return round(samples * fmean(math.ceil(size / config.criteria_per_call) for size in sizes))
    return samples * (2 if reward in ("baseline", "writer") else 1)


def policy_cautions(plan: Plan, settings: Settings) -> Iterator[str]:
    """Reads every rubric that the reward will, so that a bad one stops the run now, and says if it reads none."""
    from rubric_rm.judging.pair_judge import traits_of
    from rubric_rm.policy_rewards.row_rubrics import unused_rubrics

    reward, config = reward_name(settings), reward_config(plan.flags)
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
