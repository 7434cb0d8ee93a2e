"""What each route does, and the figures that two of them report."""

from __future__ import annotations

import json
import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from statistics import median
from typing import Any

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from rubric_rm.core.episode import Episode
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.messages import read_response
from rubric_rm.core.pair import Prompt
from rubric_rm.core.rubric import Rubric, rubric_text
from rubric_rm.core.values import is_empty
from rubric_rm.judging.asking import gather
from rubric_rm.judging.grader import Grader
from rubric_rm.judging.tournament import compare
from rubric_rm.policy_rewards.base import Judged, Label, Reward, Say, Task, split_label, warn_once
from rubric_rm.policy_rewards.calls import NO_ANSWER, JudgeCalls
from rubric_rm.policy_rewards.config import LARGEST_COHORT, PolicyRewardConfig
from rubric_rm.policy_rewards.groups import CohortJudge, CohortRewards
from rubric_rm.policy_rewards.loading import make_reward, read_query
from rubric_rm.rewards.openrlhf import as_columns
from rubric_rm.rewards.scoring import Score
from rubric_rm.serving import wire
from rubric_rm.serving.gathering import Admission, Arrival, Gatherer
from rubric_rm.serving.wire import Refusal, as_bad_request, read_body, read_json

_COMPARISON = ("verdict", "probability", "rubric", "reasoning", "swapped", "votes", "failure", "detail")
_SECONDS = (0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 180, 300, 600, 900)
_MOST_ROLLOUTS = 200_000
_TASK = "_ng_task_index"
_TOKENS = ("input_tokens", "output_tokens", "total_tokens")
_LARGEST = 1e100  # so that a sum of squares stays finite

logger = logging.getLogger("rubric_rm.serving")


class Routes:
    """`reward` chooses what `/get_reward` pays. Gym's routes always compare groups."""

    def __init__(self, judge: Any, config: PolicyRewardConfig, reward: str, max_queue: int) -> None:
        self._config, self._name, self._size = config, reward, config.num_rollouts_per_prompt
        self._groups = CohortJudge(judge, config)
        self._reward = self._groups if reward == "cohort" else make_reward(reward, judge, config)
        # A program that asks for a verdict or a grade can try again by itself, so it is not kept waiting.
        self._plain = JudgeCalls(judge, config, waits=False)
        self._rubric_text, self._criteria = config.rubric_for_pairs(), cache(config.default_rubric)
        self.metrics, self._admission = _Metrics(), Admission(max_queue)
        self.gatherer = Gatherer(self._groups, self._admission, self._count_gathered)
        self.metrics.queued.set_function(lambda: self._admission.held)
        self.metrics.open_cohorts.set_function(lambda: self.gatherer.open_cohorts)

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.post("/judge", self._judge),
            web.post("/grade", self._grade),
            web.post("/get_reward", self._get_reward),
            web.post("/compare", self._compare),
            web.post("/verify", self._verify),
            web.post("/seed_session", self._seed_session),
            web.post("/aggregate_metrics", self._aggregate_metrics),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        failing = any(each.outage for each in (self._groups, self._reward, self._plain))
        fields = {"status": "outage" if failing else "ok", "reward": self._name, "num_rollouts_per_prompt": self._size}
        return web.json_response(fields, status=503 if failing else 200)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _seed_session(self, _: web.Request) -> web.Response:
        """Gym's agents call this before each rollout. There is no state to set up."""
        return web.json_response({})

    async def _aggregate_metrics(self, request: web.Request) -> web.Response:
        return web.json_response(_aggregate(await read_json(request, wire.WHOLE_COLLECTION)))

    async def _judge(self, request: web.Request) -> web.Response:
        body, judge = read_body(await read_json(request), wire.JudgePair), self._plain.judge
        with as_bad_request():
            asked = replace(await body.read(), rubric=self._text_of(body.criteria) or self._rubric_text)
            judge.check(asked)
            pair = asked.pair(read_response(body.a, place="`a`"), read_response(body.b, place="`b`"))
        options = body.model_dump(include={"both_orders", "votes", "probabilities"})
        with self._admission.holding(2):
            result = await compare(self._plain.watched(judge, asked), pair, balanced=True, **options)
        self._require_answer(result.failure, result.detail)
        fields = {name: getattr(result, name) for name in _COMPARISON}
        return web.json_response(fields | {"rubric": result.rubric or asked.rubric or ""})

    async def _grade(self, request: web.Request) -> web.Response:
        body, config = read_body(await read_json(request), wire.GradeResponse), self._config
        mode, per_call = (body.mode, 1) if body.mode else (config.grading_mode, config.criteria_per_call)
        with as_bad_request():
            grader = Grader.of(self._plain.judge, mode=mode, per_call=per_call)
            if is_empty(given := self._criteria() if body.criteria is None else body.criteria):
                raise RubricRMError("`rubric` is missing. Give a list of criteria, or set rubric_file in --config.")
            rubric = Rubric.of(given, "`rubric`", pitfalls=config.pitfalls)
            grader.calls_for(rubric)  # which raises if the mode cannot grade it
            asked, response = await body.read(), read_response(body.response, place="`response`")
        with self._admission.holding(1):
            grade = await self._plain.watched(grader, asked).ask(asked, response, rubric)
        self._require_answer(*grade.loss or (None, ""))
        return web.json_response(grade.to_json() | ({"note": rubric.note} if rubric.note else {}))

    def _require_answer(self, failure: Any, detail: str) -> None:
        """A reply that cannot be read is a result, with its failure named. No reply at all is worth another try."""
        if failure in NO_ANSWER:
            raise Refusal(
                503, f"The judge {self._plain.judge.name} gave no answer ({detail}). Try again once it is back."
            )

    async def _compare(self, request: web.Request) -> web.Response:
        body = read_body(await read_json(request), wire.Compare)
        warnings: list[str] = []
        with as_bad_request():
            asked, responses = await body.read()
            task = self._gym_task(body, asked, warnings.append)
        del body  # parsed, it is many times its size, and the judge may take minutes
        result = await self._judge_group(task, responses)
        reply: dict[str, Any] = {"rewards": result.rewards, "comparison_results": None, "metrics": None}
        if warnings:
            reply["warning"] = " ".join(warnings)
        if len(result.rewards) > 1:
            reply["comparison_results"] = [graded._asdict() for graded in result.comparisons]
            reply["metrics"] = {**result.metrics, "judge_calls": result.calls, "judge_tokens": result.tokens}
            reply["metrics"].update(judge_rounds=result.rounds, judge_seconds=result.seconds)
            reply["failures"] = result.failures
        return web.json_response(reply)

    async def _verify(self, request: web.Request) -> web.Response:
        fields = await read_json(request)
        body = read_body(fields, wire.Verify)
        with as_bad_request():
            asked, response = await body.read()
            task = self._gym_task(body, asked, warn_once)
        arrival = Arrival(task, body.scope, response, body.number, body.group is not None)
        # What goes back to Gym waits as text, which takes a fraction of the memory.
        echo = json.dumps({key: fields[key] for key in body.echoed if key in fields})
        del fields, body
        (score,) = await self._pay([arrival], self._groups)
        return web.json_response(text=f'{echo[:-1]}, "reward": {json.dumps(score.reward)}}}')

    def _gym_task(self, body: wire.Compare | wire.Verify, asked: Prompt, say: Say) -> Task:
        """Gym passes on every column of a row, so its `rubrics` or `reference` that cannot be used is only named."""
        if not is_empty(body.rubric):
            asked = replace(asked, rubric=self._text_of(body.criteria))
        if asked.reference and body.is_from_gym and not self._plain.judge.reads_reference:
            say("The rows' `reference` will not be used, because the judge's format takes none.")
            asked = replace(asked, reference=None)
        return self._groups.task(asked, Label(None, body.rubrics, body.principle), say)

    def _text_of(self, rubric: Any) -> str | None:
        return None if rubric is None else rubric_text(rubric, "`rubric`", pitfalls=self._config.pitfalls)

    async def _get_reward(self, request: web.Request) -> web.Response:
        body, arrivals = read_body(await read_json(request), wire.GetReward), []
        body.check_size(self._admission.limit)
        with as_bad_request():
            for index, (asked, response) in enumerate(map(read_query, body.query, body.prompts)):
                label = split_label(body.labels[index] if body.labels else None)
                if body.rubrics and body.rubrics[index] is not None:
                    label = label._replace(rubric=body.rubrics[index])
                arrivals.append(Arrival(self._reward.task(asked, label), json.dumps(label), response))
        return web.json_response(as_columns(await self._pay(arrivals, self._reward)))

    async def _pay(self, arrivals: list[Arrival], reward: Reward) -> list[Score]:
        """With a group size, comparisons wait for other requests. Otherwise a request's samples are all there is."""
        if reward is self._groups and self._size > 1:
            join = self.gatherer.join
            joined = [await join(arrivals[0])] if len(arrivals) == 1 else await gather(map(join, arrivals))
            return [result.sample(place) for result, place in joined]
        groups: dict[Hashable, list[Arrival]] = {}
        for arrival in arrivals:
            groups.setdefault(arrival.key, []).append(arrival)
        sizes = {len(group) for group in groups.values()}
        if reward is self._groups and (
            (1 in sizes and self._groups.needs_group) or max(sizes, default=0) > LARGEST_COHORT
        ):
            raise Refusal(
                422,
                f"The judge compares 2 to {LARGEST_COHORT} samples of a prompt, and this request has "
                f"{1 if 1 in sizes else max(sizes)}. Start the server with --cohort-size N, the samples per prompt.",
            )
        paid = await gather([self._pay_group(reward, group) for group in groups.values()])
        scores = dict(zip(groups, map(iter, paid), strict=True))
        return [next(scores[arrival.key]) for arrival in arrivals]

    async def _pay_group(self, reward: Reward, group: list[Arrival]) -> list[Score]:
        task, responses = group[0].task, [arrival.response for arrival in group]
        if reward is self._groups:
            result = await self._judge_group(task, responses)
            if len(group) == 1:
                self._groups.require_score(result)
            return result.per_sample()
        with self._admission.holding(len(group)):
            judged = await reward.pay(task, responses, is_whole_group=False)
        for each in judged:
            self.metrics.count_sample(each)
        return [each.score for each in judged]

    async def _judge_group(self, task: Task, responses: Sequence[Episode]) -> CohortRewards:
        with self._admission.holding(len(responses)):
            result = await self._groups.rewards(task, responses)
        self.metrics.count_cohort(result)
        return result

    def _count_gathered(self, result: CohortRewards) -> None:
        self.metrics.count_cohort(result)
        self.metrics.short_cohorts.inc(len(result.rewards) < self._size)


class _Metrics:
    """For Prometheus."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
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


def _aggregate(body: Any) -> dict[str, Any]:
    """What NeMo Gym asks for after a collection, under the names that it logs. A rollout may have no reward."""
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
