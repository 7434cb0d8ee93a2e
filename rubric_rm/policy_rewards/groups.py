"""Rewards for the responses to one prompt, from a judge that compares them with each other."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from statistics import fmean
from typing import Any

from rubric_rm.clients.base import on_client_loop, run_sync
from rubric_rm.core.episode import Episode, answer_of, is_silent, thinking_of
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import Said, read_response
from rubric_rm.core.pair import Prompt, Turns
from rubric_rm.judging.asking import DEADLINE, Answer
from rubric_rm.judging.schedules import Graded, Match, Schedule, fitted_scores, mean_scores, score_metrics
from rubric_rm.judging.tournament import Tournament
from rubric_rm.policy_rewards.base import HARMLESS, Judged, Label, PairReward, Task, is_ahead, split_label
from rubric_rm.policy_rewards.config import LARGEST_COHORT, PolicyRewardConfig
from rubric_rm.policy_rewards.repair import Repair, is_judged
from rubric_rm.rewards.scoring import Score

_LOWEST_SCORE, _PENALTY = 1.0, 1.0
_SHAPING = [name for name in PolicyRewardConfig.model_fields if name.endswith(("_bonus", "_penalty_coeff"))]


@dataclass(frozen=True, kw_only=True)
class CohortRewards:
    """`rewards` and `base_scores` are in the order of the responses.

    A base score is the judge's alone, before bonuses and penalties. It is None where no comparison was usable. An empty
    response's is 1 below the lowest of the others.
    `failures` counts the comparisons that were left out, by reason. `rounds` of calls had to run one after another,
    and took `seconds` from when the group was complete. `at_fault` holds the place of each response that made the
    judge fail, with the failure. Such a response has no base score, and is ranked last. `details` hold the judge's
    `reason` in one of each response's comparisons, in which it was `shown_as` A or B `against` another.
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
    details: list[dict[str, Any]] = field(default_factory=list)

    def per_sample(self) -> list[Score]:
        """What `sample` gives for each response, in order."""
        return [self.sample(place) for place in range(len(self.rewards))]

    def sample(self, place: int) -> Score:
        """One response's reward, with a score for dynamic filtering and the figures that a trainer logs.

        The score is 1 above the group's mean and otherwise 0, so it is 0 throughout exactly when the judge found no
        difference and no response is at fault. A response that was scored alone gets 0.5, which no filter drops.
        """
        ahead = self._ahead
        is_even = not any(ahead.values())
        leads = place not in self.at_fault if is_even and self.at_fault else ahead.get(place, False)
        logs = {
            "tie_rate": self.metrics.get("tiebreak_usage_rate", 0.0),
            "all_tied": float(len(ahead) > 1 and is_even and not self.at_fault),
            "failure_rate": self.metrics.get("failure_rate", 0.0),
            "unscored": float(place not in ahead),
            "broke_judge": float(place in self.at_fault),
            "judge_tokens": self.tokens / len(self.rewards),
            "judge_seconds": self.seconds,
        }
        return Score(self.rewards[place], 0.5 if len(self.rewards) == 1 else float(leads), logs)

    @cached_property
    def _ahead(self) -> dict[int, bool]:
        known = {place: score for place, score in enumerate(self.base_scores) if score is not None}
        return dict(zip(known, is_ahead([*known.values()]), strict=True))


class CohortJudge(PairReward):
    """Turns n responses to one prompt into n rewards.

    >>> CohortJudge(Judge.load("judges/mine")).score("What is 7 x 8?", ["54", "56", "58"]).rewards
    [3.0, 5.0, 1.0]
    """

    _TRIAL = (None, ["It is four.", "It is five."])

    def score(
        self,
        prompt: Turns,
        responses: Sequence[Said],
        *,
        principle: str | None = None,
        images: Sequence[Any] = (),
        rubric: str | None = None,
    ) -> CohortRewards:
        """Raises RubricRMError in a lasting outage. `principle` counts only if the config has `use_principle`.

        A response is a text, or a list of messages with tool calls and results. `images` and `rubric` are as for
        `Judge.compare`.
        """
        return run_sync(self.ascore(prompt, responses, principle=principle, images=images, rubric=rubric))

    async def ascore(
        self,
        prompt: Turns,
        responses: Sequence[Said],
        *,
        principle: str | None = None,
        images: Sequence[Any] = (),
        rubric: str | None = None,
    ) -> CohortRewards:
        """`score`, to be awaited."""
        if isinstance(responses, str):
            raise RubricRMError("A group is a list of responses, and not one text.")
        task = self.task(Prompt.of(prompt, images, rubric), Label(principle=principle))
        return await on_client_loop(self.rewards(task, [read_response(response) for response in responses]))

    async def rewards(self, task: Task, responses: Sequence[Episode]) -> CohortRewards:
        """`ascore`, for what is already read. Await it on the clients' loop."""
        tournament = self.open(task, len(responses))
        for index, response in enumerate(responses):
            tournament.enter(index, response)
        return await self.finish(task, tournament)

    @property
    def needs_group(self) -> bool:
        """Whether the judge compares responses, and so has nothing to say of one alone."""
        return not self._judge.scores_responses

    def calls(self, label: Any, samples: int) -> int:
        has_rubric = self.task(Prompt(()), split_label(label), lambda _: None).prompt.rubric
        return self._schedule(samples).calls(self._judge.scores_responses) + (
            self._judge.shares_rubric and not has_rubric
        )

    def open(self, task: Task, size: int) -> Tournament:
        """A group that is still filling. Give it its responses with `enter`, and then pass it to `finish`."""
        if size > LARGEST_COHORT:
            raise RubricRMError(f"A group has at most {LARGEST_COHORT} responses. Split it.")
        # The deadline runs from when the group is complete.
        return self._tournament(task, self._schedule(size), has_deadline=False)

    async def finish(self, task: Task, tournament: Tournament) -> CohortRewards:
        """The rewards of the responses that came, in the order of their indices."""
        started, config = time.monotonic(), self.config
        with closing(tournament):
            standings = await tournament.standings(config.judge_timeout_s)
            responses = [tournament.responses[index] for index in sorted(tournament.responses)]
            scores, comparisons, at_fault = standings.scores, standings.comparisons, {}
            repair = None
            if failures := Counter(answer.failure for answer in standings.answers if answer.failure):
                for _ in range(failures[DEADLINE]):
                    self._calls.timed_out()
                self._calls.require_judge(started)
                if standings.singles:
                    at_fault = await self._singles_at_fault(task, standings.singles)
                else:
                    repair = Repair(tournament, responses, standings)
                    at_fault = await repair.at_fault()
                    is_circle = config.comparison_strategy == "circular" and not self._judge.writes_scores
                    comparisons = await repair.comparisons(in_both_orders=is_circle)
                    fit = fitted_scores if config.comparison_strategy == "swiss" else mean_scores
                    scores = fit(len(responses), comparisons)
        further = repair.further if repair else {}
        scores = [None if place in at_fault else score for place, score in enumerate(scores)]
        silent = {place for place, response in enumerate(responses) if is_silent(response)}
        spoken = [score for place, score in enumerate(scores) if score is not None and place not in silent]
        if standings.singles:  # such scores have no fixed scale, so recent ones stand in for `default_score`
            self._recent.extend(spoken)
        # A judge that likes brevity, or a penalty for length, would pay for saying nothing.
        last = {*at_fault, *(silent if (others := spoken or self._recent) else ())}
        rewarded = [None if place in last else score for place, score in enumerate(scores)]
        if others:
            scores = [min(others) - _PENALTY if place in silent else score for place, score in enumerate(scores)]
        paid = [*standings.answers, *further.values()]
        wrote_rubric = self._judge.shares_rubric and not task.prompt.rubric and any(each.calls for each in paid)
        return CohortRewards(
            rewards=shaped_rewards(rewarded, responses, config, last, self._recent),
            base_scores=scores,
            comparisons=comparisons,
            failures=dict(failures),
            metrics=score_metrics(comparisons)
            | ({"failure_rate": failures.total() / len(standings.answers)} if standings.answers else {}),
            calls=sum(answer.calls for answer in paid),
            tokens=sum(answer.tokens for answer in paid),
            rounds=wrote_rubric + standings.rounds + len({match.judge_pass for match in further}),
            seconds=time.monotonic() - started,
            at_fault=at_fault,
            details=_details(len(responses), standings.singles, standings.matches),
        )

    def require_score(self, result: CohortRewards) -> None:
        """For a part of a group. Raises if the judge scored none of it, since no reward would then be neutral."""
        if result.failures and not result.at_fault and all(score is None for score in result.base_scores):
            raise self._unscored(result.details[0])

    async def pay(self, task: Task, responses: Sequence[Episode], *, is_whole_group: bool) -> list[Judged]:
        result = await on_client_loop(self.rewards(task, responses))
        return list(map(Judged, result.per_sample(), result.details))

    def _schedule(self, size: int) -> Schedule:
        config = self.config
        return Schedule(config.comparison_strategy, size, config.num_judges_per_comparison, config.comparison_budget)

    async def _singles_at_fault(self, task: Task, answers: Sequence[Answer[float]]) -> dict[int, str]:
        control = partial(self._calls.watched(self._judge, task.prompt).score, task.prompt, HARMLESS)
        failed = {place: answer.failure for place, answer in enumerate(answers) if answer.failure}
        return {place: failure for place, failure in failed.items() if await self._is_at_fault([failure], control)}


def _details(size: int, singles: Sequence[Answer[Any]], matches: Mapping[Match, Answer[Any]]) -> list[dict[str, Any]]:
    details: list[dict[str, Any]] = [{"reason": answer.detail, "failure": answer.failure} for answer in singles]
    details = details or [{"reason": "", "failure": None}] * size
    for (first, second, _), answer in sorted(matches.items(), key=lambda item: is_judged(item[1])):
        told = {"reason": answer.detail, "failure": answer.failure}
        details[first] = {**told, "shown_as": "A", "against": second}
        details[second] = {**told, "shown_as": "B", "against": first}
    return details


def shaped_rewards(
    scores: Sequence[float | None],
    responses: Sequence[Episode],
    config: PolicyRewardConfig,
    at_fault: Collection[int] = (),
    recent: Collection[float] = (),
) -> list[float]:
    """A response `at_fault` gets less than any other, and less than losing every comparison would have paid.

    Any other without a score gets the mean of the others' rewards, which is an advantage of zero. Where none has a
    score, `recent` scores stand in for the others'.
    """
    scored = {index: score for index, score in enumerate(scores) if score is not None}
    shaped = list(scored.values())
    if scored and any(getattr(config, name) for name in _SHAPING):
        shaped = _adjusted(shaped, [responses[index] for index in scored], config)
    last = min(_LOWEST_SCORE, *shaped or recent or [config.default_score]) - _PENALTY
    rewards = dict(zip(scored, shaped, strict=True)) | dict.fromkeys(at_fault, last)
    neutral = fmean(rewards.values() if scored else recent or [config.default_score])
    return [rewards.get(index, neutral) for index in range(len(scores))]


def _adjusted(scores: list[float], responses: list[Episode], config: PolicyRewardConfig) -> list[float]:
    """The scores with the bonuses and penalties that NeMo Gym adds to them."""
    texts = list(map(answer_of, responses))
    reasoning = [len(thinking_of(response).strip()) for response in responses]
    answers = [len(text.strip()) for text in texts]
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
        penalties.append((config.group_style_penalty_coeff, list(map(_style_density, texts))))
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


def _style_density(answer: str) -> float:
    """Headers, list items, bold spans and emoji for each character outside code blocks."""
    parts = answer.split("```")
    unpaired = f"```{parts.pop()}" if len(parts) % 2 == 0 else ""
    prose = "".join(parts[::2]) + unpaired
    length = len(prose.strip())
    return sum(len(pattern.findall(prose)) for pattern in _ELEMENTS) / length if length else 0.0
