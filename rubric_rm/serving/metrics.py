"""The figures that `/metrics` gives to Prometheus, and those that NeMo Gym asks for after a collection."""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import median
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from rubric_rm.policy_rewards.base import Judged
from rubric_rm.policy_rewards.groups import CohortRewards
from rubric_rm.serving.wire import Refusal

_SECONDS = (0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 180, 300, 600, 900)
_MOST_ROLLOUTS = 200_000
_TASK = "_ng_task_index"
_TOKENS = ("input_tokens", "output_tokens", "total_tokens")
_LARGEST = 1e100  # so that a sum of squares stays finite


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"rubric_rm_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Answered requests.", "route", "status")
        self.seconds = Histogram("rubric_rm_request_seconds", "Time to an answer.", registry=registry, buckets=_SECONDS)
        self.queued = Gauge("rubric_rm_queued_responses", "Places taken in the queue.", registry=registry)
        self.open_cohorts = Gauge("rubric_rm_open_cohorts", "Groups that wait for members.", registry=registry)
        self.short_cohorts = counter("short_cohorts", "Groups that were judged with members missing.")
        self._cohorts = counter("cohorts", "Judged groups.")
        self._tied = counter("tied_cohorts", "Groups in which the judge found no difference.")
        self._comparisons = counter("comparisons", "Comparisons, as usable or by failure.", "outcome")
        self._unscored = counter("unscored_responses", "Responses for which the judge gave nothing usable.")
        self._at_fault = counter("responses_at_fault", "Responses that made the judge fail, and were ranked last.")
        self._tokens = counter("judge_tokens", "Prompt and output tokens.")

    def count_cohort(self, result: CohortRewards) -> None:
        self._cohorts.inc()
        self._tied.inc(result.sample(0).logs["all_tied"] if result.rewards else 0)
        for outcome, count in {"usable": len(result.comparisons), **result.failures}.items():
            self._comparisons.labels(outcome).inc(count)
        self._unscored.inc(result.base_scores.count(None))
        self._at_fault.inc(len(result.at_fault))
        self._tokens.inc(result.tokens)

    def count_sample(self, judged: Judged) -> None:
        self._unscored.inc(not judged.is_scored)
        self._at_fault.inc(judged.is_scored and bool(judged.details["failure"]))
        self._tokens.inc(judged.score.logs["judge_tokens"])

    def text(self) -> bytes:
        return generate_latest(self._registry)


def aggregate_metrics(body: Any) -> dict[str, Any]:
    """A rollout without a reward, such as one that failed, is left out of the reward's figures."""
    rollouts = body.get("verify_responses") if isinstance(body, dict) else None
    if not isinstance(rollouts, list):
        raise Refusal(422, "`verify_responses` is missing. Give a list of the replies of /verify.")
    if len(rollouts) > _MOST_ROLLOUTS:
        raise Refusal(413, f"`verify_responses` has over {_MOST_ROLLOUTS:,} rollouts. Split it.")
    overall: dict[str, list[float]] = defaultdict(list)
    by_task: dict[int | str | None, list[float]] = defaultdict(list)
    for index, rollout in enumerate(rollouts):
        if not isinstance(rollout, dict) or not isinstance(task := rollout.get(_TASK, 0), int | str | None):
            raise Refusal(422, f"`verify_responses.{index}` must be an object, whose `{_TASK}` is a whole number.")
        if (reward := rollout.get("reward")) is not None:
            if not _is_number(reward):
                raise Refusal(422, f"`verify_responses.{index}.reward` is {reward!r:.40}. Give a finite number.")
            overall["reward"].append(reward)
            by_task[task].append(reward)
        response = rollout.get("response")
        if isinstance(response, dict) and isinstance(usage := response.get("usage"), dict):
            for name in _TOKENS:
                if _is_number(usage.get(name)):
                    overall[name].append(usage[name])
    figures = {key: value for name, values in overall.items() for key, value in _figures(name, values).items()}
    return {
        "group_level_metrics": [{_TASK: task, **_figures("reward", rewards)} for task, rewards in by_task.items()],
        "agent_metrics": figures,
        "key_metrics": {key: value for key, value in figures.items() if key.startswith("mean/")},
    }


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _figures(name: str, values: list[float]) -> dict[str, float]:
    mean = math.fsum(values) / len(values)
    deviation = math.sqrt(math.fsum([(value - mean) ** 2 for value in values]) / max(len(values) - 1, 1))
    figures = {"mean": mean, "max": max(values), "min": min(values), "median": median(values), "std": deviation}
    return {f"{kind}/{name}": value for kind, value in figures.items()}
