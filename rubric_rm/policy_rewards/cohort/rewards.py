"""A cohort's rewards: its scores, with the bonuses and penalties that NeMo Gym adds to them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from rubric_rm.judging.schedules import Graded
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.responses import Response
from rubric_rm.rewards.scoring import Score

_ROUNDING = 1e-9
_LOWEST_SCORE, _PENALTY = 1.0, 1.0


@dataclass(frozen=True, kw_only=True)
class CohortRewards:
    """`rewards` and `base_scores` are in the order of the responses.

    A base score is the judge's alone, before bonuses and penalties. It is None where no comparison was usable.
    `failures` counts the comparisons that were left out, by reason. `rounds` of calls had to run one after another,
    and took `seconds` from when the cohort was complete. `at_fault` holds the place of each response that made the
    judge fail, with the failure. Such a response has no base score, and is ranked last.
    """

    rewards: list[float]
    base_scores: list[float | None]
    comparisons: list[Graded]
    failures: dict[str, int]
    metrics: dict[str, float]
    calls: int
    tokens: int
    rounds: int
    seconds: float
    at_fault: dict[int, str] = field(default_factory=dict)

    def per_sample(self) -> list[Score]:
        """What `sample` gives for each response, in order."""
        return [self.sample(place) for place in range(len(self.rewards))]

    def sample(self, place: int) -> Score:
        """One response's reward, with a 0/1 score for dynamic filtering and the figures that a trainer logs.

        The score is 1 above the cohort's mean, so it is 0 throughout exactly when the judge found no difference
        and no response is at fault.
        """
        known, own = [score for score in self.base_scores if score is not None], self.base_scores[place]
        bar = fmean(known or [0]) + _ROUNDING
        is_even = max(known, default=0) <= bar
        is_ahead = place not in self.at_fault if is_even and self.at_fault else own is not None and own > bar
        logs = {
            "tie_rate": self.metrics.get("tiebreak_usage_rate", 0.0),
            "all_tied": float(bool(known) and is_even and not self.at_fault),
            "failure_rate": self.metrics.get("failure_rate", 0.0),
            "unscored": float(own is None),
            "broke_judge": float(place in self.at_fault),
            "judge_tokens": self.tokens / len(self.rewards),
            "judge_seconds": self.seconds,
        }
        return Score(self.rewards[place], float(is_ahead), logs)


def shaped_rewards(
    scores: Sequence[float | None],
    responses: Sequence[Response],
    config: PolicyRewardConfig,
    at_fault: Collection[int] = (),
) -> list[float]:
    """A response `at_fault` gets less than any other, and less than losing every comparison would have paid.

    Any other without a score gets the mean of the others' rewards, which is an advantage of zero.
    """
    scored = {index: score for index, score in enumerate(scores) if score is not None}
    shaped = _adjusted(list(scored.values()), [responses[index] for index in scored], config) if scored else []
    last = min(_LOWEST_SCORE, *shaped or [config.default_score]) - _PENALTY
    rewards = dict(zip(scored, shaped, strict=True)) | dict.fromkeys(at_fault, last)
    neutral = fmean(rewards.values()) if scored else config.default_score
    return [rewards.get(index, neutral) for index in range(len(scores))]


def _adjusted(scores: list[float], responses: list[Response], config: PolicyRewardConfig) -> list[float]:
    reasoning = [len(response.reasoning.strip()) for response in responses]
    answers = [len(response.answer.strip()) for response in responses]
    rewards = list(scores)
    threshold = sorted(scores, reverse=True)[max(1, int(len(scores) * config.top_percentile)) - 1]
    for bonus, lengths in ((config.reasoning_bonus, reasoning), (config.answer_bonus, answers)):
        shortest = min((index for index, length in enumerate(lengths) if length), key=lengths.__getitem__, default=None)
        if bonus > 0 and shortest is not None and scores[shortest] >= threshold:
            rewards[shortest] += bonus
    penalties: list[tuple[float, Sequence[float]]] = []
    if config.group_reasoning_length_penalty_coeff > 0 or config.group_answer_length_penalty_coeff > 0:
        penalties.append((config.group_reasoning_length_penalty_coeff, reasoning))
        penalties.append((config.group_answer_length_penalty_coeff, answers))
    if config.group_style_penalty_coeff > 0:
        penalties.append((config.group_style_penalty_coeff, [style_density(r.answer) for r in responses]))
    for coefficient, amounts in penalties:
        if spread := max(amounts) - min(amounts):
            mean = fmean(amounts)
            rewards = [old + coefficient * (mean - own) / spread for old, own in zip(rewards, amounts, strict=True)]
    return rewards


# NeMo Gym's range from U+24C2 also takes in all of Chinese, Japanese and Korean. These are the symbols within it.
_EMOJI = (
    "\u24c2\u25a0-\u27bf\u2934\u2935\u2b00-\u2bff\ufe0f"
    "\U0001f000-\U0001f251\U0001f300-\U0001f64f\U0001f680-\U0001f6ff\U0001f900-\U0001faff"
)
_ELEMENTS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (r"^#{1,6}\s", r"^[ \t]*(?:\d+\.|[-*+])\s", r"\*\*[^*\n]+\*\*|__[^_\n]+__", f"[{_EMOJI}]")
]


def style_density(answer: str) -> float:
    """Headers, list items, bold spans and emoji for each character outside code blocks."""
    parts = answer.split("```")
    unpaired = f"```{parts.pop()}" if len(parts) % 2 == 0 else ""
    prose = "".join(parts[::2]) + unpaired
    length = len(prose.strip())
    return sum(len(pattern.findall(prose)) for pattern in _ELEMENTS) / length if length else 0.0
