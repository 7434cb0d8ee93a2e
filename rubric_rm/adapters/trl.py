"""Entries for `reward_funcs` of TRL's `GRPOTrainer`. TRL itself is not imported.

A reward is not shown the chat template. `opens_think` says that the template ends the prompt inside thinking, so that
an output which was cut off before its closing mark is all private reasoning.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, TypeVar

from rubric_rm.clients.loop import run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import opening_of
from rubric_rm.core.pair import Turns
from rubric_rm.core.rubric import RUBRIC_COLUMNS, row_rubric
from rubric_rm.formats import Format
from rubric_rm.policy_rewards import CohortJudge, CohortRewards, CriteriaReward, Response, Verifier
from rubric_rm.policy_rewards.responses import conversation_of, read_response, written_response
from rubric_rm.policy_rewards.row_rubrics import shown_rubric, unused_rubrics, warn_once
from rubric_rm.policy_rewards.verifier.verifying import as_score
from rubric_rm.rewards.scoring import Score, make_scorer

__all__ = ["cohort_reward", "criteria_reward", "judge_reward", "verifier_reward"]

T = TypeVar("T")
RewardFunc = Callable[..., list[float | None]]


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
        rows = zip(map(_text, completions), map(_text, prompts), _column(batch, column), strict=True)
        scores = [score(text, prompt + opening_of(text) * opens_think, label) for text, prompt, label in rows]
        _log(batch, "judge", scores, skip="truncation")  # TRL strips the end token that this is read from
        return [sample.reward for sample in scores]

    return rubric_rm_judge


def verifier_reward(verifier: Verifier, *, column: str = "reference", opens_think: bool = False) -> RewardFunc:
    """1 or 0 against the references in `column`, and None where the judge failed by no fault of the response."""

    def rubric_rm_verifier(prompts: list[Any], completions: list[Any], **batch: Any) -> list[float | None]:
        if any(_rubrics(batch, len(prompts))):
            warn_once(unused_rubrics("verifier_reward"))
        rows = zip(prompts, completions, _column(batch, column), strict=True)
        results = _await_all(
            verifier.averify(_turns(p), _response(c, p, opens_think), reference) for p, c, reference in rows
        )
        _log(batch, "verifier", list(map(as_score, results)))
        return [None if result.correct is None else float(result.correct) for result in results]

    return rubric_rm_verifier


def criteria_reward(criteria: CriteriaReward, *, column: str | None = None, opens_think: bool = False) -> RewardFunc:
    """Each completion's score on its row's rubric, from `column` or else from `rubrics` or `rubric`.

    It is never None, which TRL would count as 0, and that is more than some responses earn.
    """

    def rubric_rm_criteria(prompts: list[Any], completions: list[Any], **batch: Any) -> list[float | None]:
        if _has_images(batch):
            raise RubricRMError("criteria_reward would grade without the images. Call Grader.grade(images=...).")
        rubrics = _column(batch, column) if column else _rubrics(batch, len(prompts))
        rows = zip(prompts, completions, rubrics, strict=True)
        scores = _await_all(criteria.areward(_turns(p), _response(c, p, opens_think), rubric) for p, c, rubric in rows)
        _log(batch, "criteria", scores)
        return [sample.reward for sample in scores]

    return rubric_rm_criteria


def cohort_reward(judge: CohortJudge, *, opens_think: bool = False) -> RewardFunc:
    """Compares each prompt's completions, also where they are spread over several processes.

    Set the config's `num_rollouts_per_prompt` to `num_generations` if the same prompt can stand in neighbouring rows.
    """

    def rubric_rm_cohort(prompts: list[Any], completions: list[Any], **batch: Any) -> list[float | None]:
        if _has_images(batch):
            raise RubricRMError("cohort_reward would compare without the images. Call CohortJudge.score(images=...).")
        principles = batch.get("principle") or [None] * len(prompts)
        given = zip(prompts, completions, principles, _rubrics(batch, len(prompts)), strict=True)
        slices, rank = _gather([(p, _response(c, p, opens_think), *standards) for p, c, *standards in given])
        cohorts = _cohorts([row for rows in slices for row in rows], judge.config.num_rollouts_per_prompt)
        own: list[list[Score]] | RubricRMError
        try:
            share = cohorts[rank :: len(slices)]
            own = [result.per_sample() for result in _await_all(_compared(judge, cohort) for cohort in share)]
        except RubricRMError as error:
            own = error  # raised in every process below, since the others would wait for this one for ever
        shares = [_unless_failed(share) for share in _gather(own)[0]]
        everyone = [sample for n in range(len(cohorts)) for sample in shares[n % len(shares)][n // len(shares)]]
        start = sum(map(len, slices[:rank]))
        scores = everyone[start : start + len(prompts)]
        _log(batch, "cohort", scores)
        return [sample.reward for sample in scores]

    return rubric_rm_cohort


async def _compared(judge: CohortJudge, cohort: list[Any]) -> CohortRewards:
    prompt, _, principle, rubric = cohort[0]
    rubric = shown_rubric(rubric, judge)
    return await judge.ascore(_turns(prompt), [row[1] for row in cohort], principle=principle, rubric=rubric)


def _rubrics(batch: dict[str, Any], size: int) -> list[Any]:
    columns = [name for name in batch if name.lower() in (*RUBRIC_COLUMNS, "reward_model")]
    return [row_rubric({name: batch[name][index] for name in columns}) for index in range(size)]


def _has_images(batch: dict[str, Any]) -> bool:
    return any(batch.get("images") or batch.get("image") or ())


def _cohorts(rows: list[Any], size: int) -> list[list[Any]]:
    runs = [list(run) for _, run in groupby(rows, key=lambda row: (row[0], *row[2:]))]
    return runs if size <= 1 else [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def _gather(value: T) -> tuple[list[T], int]:
    """Every process's `value`, and this one's rank."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return [value], 0
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values, distributed.get_rank()


def _unless_failed(value: T | RubricRMError) -> T:
    if isinstance(value, RubricRMError):
        raise value
    return value


def _await_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    async def gather() -> list[T]:
        return await asyncio.gather(*calls)

    return run_sync(gather())


def _column(batch: dict[str, Any], name: str) -> Any:
    if name not in batch:
        raise RubricRMError(f"The dataset has no column {name!r}. Name the right one with column=.")
    return batch[name]


def _text(turns: Any) -> str:
    if isinstance(turns, str):
        return turns
    # A turn's content is a text, or a list of parts of which some have one.
    return "\n".join(_text(turn.get("content") or turn.get("text") or "") for turn in turns)


def _turns(prompt: Any) -> Turns:
    return conversation_of(prompt) if isinstance(prompt, str) else prompt


def _response(completion: Any, prompt: Any, opens_think: bool) -> Response:
    if isinstance(completion, str) and not opens_think:
        return written_response(completion, _text(prompt))
    return read_response(completion, opens_think=opens_think)


def _log(batch: dict[str, Any], prefix: str, scores: Sequence[Score], skip: str = "") -> None:
    if scores and (log_metric := batch.get("log_metric")):
        for key in scores[0].logs:
            if key != skip:
                log_metric(f"{prefix}/{key}", fmean(sample.logs[key] for sample in scores))
