"""Entries for `reward_funcs` of TRL's `GRPOTrainer`. TRL itself is not imported.

A reward is not shown the chat template. `opens_think` says that the template ends the prompt inside thinking, so that
an output which was cut off before its closing mark is all private reasoning.

A completion that the judge fails on by no fault of its own gets no advantage: it earns None, or its group's mean if
the trainer has other rewards too.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, TypeVar

from rubric_rm.clients.base import run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import opening_of
from rubric_rm.core.pair import Prompt
from rubric_rm.core.parts import THINKING_KEYS
from rubric_rm.core.rubric import RUBRIC_COLUMNS, row_rubric
from rubric_rm.formats import Format
from rubric_rm.judging.asking import gather
from rubric_rm.policy_rewards import CohortJudge, CriteriaReward, Verifier
from rubric_rm.policy_rewards.base import Judged, Label, Reward
from rubric_rm.policy_rewards.loading import read_sample
from rubric_rm.rewards.scoring import Score, make_scorer

__all__ = ["cohort_reward", "criteria_reward", "judge_reward", "verifier_reward"]

T = TypeVar("T")
RewardFunc = Callable[..., list[float | None]]
_READ_COLUMNS = (*RUBRIC_COLUMNS, "reward_model", "principle", "images", "image")


def judge_reward(
    format: str | Format = "rubric",
    *,
    strict: bool = False,
    rule: str = "joint",
    column: str = "winner",
    opens_think: bool = False,
) -> RewardFunc:
    """Trains a judge, as `make_reward_func` does. `column` holds the labels."""
    score = make_scorer(format, strict=strict, rule=rule)

    def rubric_rm_judge(prompts: list[Any], completions: list[Any], **batch: Any) -> list[float | None]:
        scores = []
        for prompt, completion, label in zip(prompts, completions, _column(batch, column), strict=True):
            # With a response schema, TRL has already moved the thinking to a field of its own.
            is_apart = not isinstance(completion, str) and any(turn.keys() & THINKING_KEYS for turn in completion)
            opening = opening_of(text := _text(completion)) * (opens_think and not is_apart)
            scores.append(score(text, _text(prompt) + opening, label))
        _log(batch, "judge", scores, skip="truncation")  # TRL strips the end token that this is read from
        return [sample.reward for sample in scores]

    return rubric_rm_judge


def verifier_reward(verifier: Verifier, *, column: str = "reference", opens_think: bool = False) -> RewardFunc:
    """1 or 0 against the references in `column`."""
    return _policy_reward("verifier", verifier, column, opens_think)


def criteria_reward(criteria: CriteriaReward, *, column: str | None = None, opens_think: bool = False) -> RewardFunc:
    """Each completion's score on its row's rubric, from `column` or else from `rubrics` or `rubric`."""
    return _policy_reward("criteria", criteria, column, opens_think)


def cohort_reward(judge: CohortJudge, *, opens_think: bool = False) -> RewardFunc:
    """Compares each prompt's completions, also where they are spread over several processes.

    Set the config's `num_rollouts_per_prompt` to `num_generations` if the same prompt can stand in neighbouring rows.
    """
    return _policy_reward("cohort", judge, None, opens_think)


def _policy_reward(name: str, reward: Reward, column: str | None, opens_think: bool) -> RewardFunc:
    def read(prompt: Any, completion: Any, row: dict[str, Any]) -> tuple[Prompt, Label, Any]:
        asked, response = read_sample(prompt, completion, row, opens_think)
        rubric = None if name == "criteria" and column else row_rubric(row)
        return asked, Label(row.get(column or ""), rubric, row.get("principle")), response

    def pay(groups: list[list[Any]]) -> list[list[Judged]]:
        tasks = [reward.task(*group[0][:2]) for group in groups]
        responses = [[sample[2] for sample in group] for group in groups]
        return run_sync(gather([reward.pay(*each, is_whole_group=True) for each in zip(tasks, responses, strict=True)]))

    def reward_func(prompts: list[Any], completions: list[Any], **batch: Any) -> list[float | None]:
        columns = {key: batch[key] for key in batch if key.lower() in _READ_COLUMNS}
        columns |= {column: _column(batch, column)} if column else {}
        rows = ({key: cells[index] for key, cells in columns.items()} for index in range(len(prompts)))
        slices, rank = _gather(lambda: list(map(read, prompts, completions, rows)))
        groups = _groups([sample for samples in slices for sample in samples], reward.config.num_rollouts_per_prompt)
        shares = _gather(lambda: pay(groups[rank :: len(slices)]))[0]
        everyone = [each for n in range(len(groups)) for each in shares[n % len(shares)][n // len(shares)]]
        judged = everyone[sum(map(len, slices[:rank])) :][: len(prompts)]
        _log(batch, name, [each.score for each in judged])
        # TRL gives no advantage for None from its only reward. Beside other rewards it would count None as 0.
        is_only = len(getattr(getattr(batch.get("log_metric"), "__self__", None), "reward_funcs", ())) < 2
        return [None if is_only and not each.is_scored else each.score.reward for each in judged]

    reward_func.__name__ = f"rubric_rm_{name}"  # TRL logs each reward under this name
    return reward_func


def _groups(samples: list[Any], size: int) -> list[list[Any]]:
    runs = [list(run) for _, run in groupby(samples, key=lambda sample: sample[:2])]
    return runs if size <= 1 else [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def _gather(work: Callable[[], T]) -> tuple[list[T], int]:
    """The result of `work` in every process, and this one's rank."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return [work()], 0
    own: T | RubricRMError
    try:
        own = work()
    except RubricRMError as error:
        own = error  # raised in every process below, since the others would wait for this one for ever
    results: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(results, own)
    for result in results:
        if isinstance(result, RubricRMError):
            raise result
    return results, distributed.get_rank()


def _column(batch: dict[str, Any], name: str) -> Any:
    if name not in batch:
        raise RubricRMError(f"The dataset has no column {name!r}. Name the right one with column=.")
    return batch[name]


def _text(turns: Any) -> str:
    if isinstance(turns, str):
        return turns
    # A turn's content is a text, or a list of parts of which some have one.
    return "\n".join(_text(turn.get("content") or turn.get("text") or "") for turn in turns)


def _log(batch: dict[str, Any], prefix: str, scores: Sequence[Score], skip: str = "") -> None:
    if scores and (log_metric := batch.get("log_metric")):
        for key in scores[0].logs:
            if key != skip:
                log_metric(f"{prefix}/{key}", fmean(sample.logs[key] for sample in scores))
