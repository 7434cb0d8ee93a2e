"""What a grader earns for its verdict on one criterion."""

from __future__ import annotations

from rubric_rm.core.errors import RubricRMError
from rubric_rm.formats.grading import read_criterion
from rubric_rm.rewards.openrlhf import as_reward_func
from rubric_rm.rewards.scoring import Score

_LOG_KEYS = ("accuracy", "format", "says_met", "bad_label")
_WANTED = "true, false or the share of labellers who found the criterion met"


def score_reply(text: str, prompt: str, label: object) -> Score:
    """From -1 to +1 by the share of the labellers who agree, as HealthBench holds a grader against each of them.

    An unreadable label earns the lowest reward.
    """
    share, reply = _share(label), read_criterion(text, prompt)
    agreement = 0.0 if reply.value is None or share is None else share if reply.value else 1 - share
    is_whole = reply.value is not None and reply.flaw is None
    logs = dict(zip(_LOG_KEYS, map(float, (agreement, is_whole, reply.value is True, share is None)), strict=True))
    return Score(2 * agreement - 1 if is_whole else -1.0, float(is_whole and agreement > 0.5), logs)


reward_func = as_reward_func(score_reply, _LOG_KEYS, _WANTED)


def _share(label: object) -> float | None:
    return float(label) if isinstance(label, int | float) and 0 <= label <= 1 else None


def share_met(label: object) -> float:
    """For the checks before a run, which refuse what the reward could only count as a bad label."""
    if (share := _share(label)) is None:
        raise RubricRMError(
            f"The label is {label!r:.60}. A grader needs {_WANTED}, as `rubric-rm prepare-grader` writes it."
        )
    return share
