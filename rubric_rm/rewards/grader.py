"""What a grader earns for its verdict on one criterion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.formats.grading import read_criterion
from rubric_rm.rewards.completion import extract_completion
from rubric_rm.rewards.openrlhf import shape_scores
from rubric_rm.rewards.scoring import Score


def reward_func(queries: Sequence[str], prompts: Sequence[str], labels: Sequence[object]) -> Any:
    samples = zip(queries, prompts, labels, strict=True)
    return shape_scores([score_reply(extract_completion(q, prompt), prompt, label) for q, prompt, label in samples])


def score_reply(text: str, prompt: str, label: object) -> Score:
    """From -1 to +1 by the share of the labellers who agree, as HealthBench holds a grader against each of them."""
    share, reply = share_met(label), read_criterion(text, prompt)
    agreement = 0.0 if reply.value is None else share if reply.value else 1 - share
    is_whole = reply.value is not None and reply.flaw is None
    logs = {"accuracy": agreement, "format": float(is_whole), "says_met": float(reply.value is True)}
    return Score(2 * agreement - 1 if is_whole else -1.0, float(is_whole and agreement > 0.5), logs)


def share_met(label: object) -> float:
    if not (isinstance(label, int | float) and 0 <= label <= 1):
        raise RubricRMError(
            f"The label is {label!r:.60}. A grader needs true, false or the share of labellers who found the "
            "criterion met, as `rubric-rm prepare-grader` writes it."
        )
    return float(label)
