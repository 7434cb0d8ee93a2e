"""What each route does."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Prompt
from rubric_rm.core.rubric import is_empty, rubric_text
from rubric_rm.judging.pair_judge import PairJudge, traits_of
from rubric_rm.policy_rewards.baseline import BaselineJudge, read_baseline
from rubric_rm.policy_rewards.cohort.judging import CohortJudge
from rubric_rm.policy_rewards.cohort.rewards import CohortRewards
from rubric_rm.policy_rewards.config import LARGEST_COHORT, PolicyRewardConfig
from rubric_rm.policy_rewards.criteria import CriteriaReward, rubric_or_default
from rubric_rm.policy_rewards.openrlhf import SampleScorer, response_in
from rubric_rm.policy_rewards.responses import Response, conversation_of
from rubric_rm.policy_rewards.row_rubrics import shown_rubric, split_label, unused_rubrics, warn_once, with_rubric
from rubric_rm.policy_rewards.verifier.verifying import Verifier, read_references
from rubric_rm.rewards.openrlhf import as_columns
from rubric_rm.rewards.scoring import Score
from rubric_rm.serving import wire
from rubric_rm.serving.admission import Admission, Refusal, as_bad_request
from rubric_rm.serving.aggregate import aggregate_metrics
from rubric_rm.serving.gathering import Arrival, Gatherer
from rubric_rm.serving.metrics import Metrics
from rubric_rm.serving.plain import PlainRoutes
from rubric_rm.serving.uploads import WHOLE_COLLECTION, Uploads

T = TypeVar("T")
_SAMPLE_REWARDS: dict[str, Any] = {"verifier": Verifier, "baseline": BaselineJudge, "criteria": CriteriaReward}
REWARDS = ("cohort", *_SAMPLE_REWARDS)

logger = logging.getLogger("rubric_rm.serving")


class Routes:
    """`reward` chooses what `/get_reward` pays. Gym's routes always compare cohorts."""

    def __init__(self, judge: PairJudge, config: PolicyRewardConfig, reward: str, max_queue: int) -> None:
        self._cohorts, self._config, self._reward = CohortJudge(judge, config), config, reward
        self._traits = traits_of(judge)
        if self._traits.is_scalar and reward in ("verifier", "criteria"):
            raise RubricRMError(f"--reward {reward} needs a language model, and {judge.name} is a scalar reward model.")
        self._scorer: SampleScorer | None = _SAMPLE_REWARDS[reward](judge, config) if reward != "cohort" else None
        self._plain, self._default_rubric = PlainRoutes(judge, config), config.rubric_for_pairs()
        self._default_criteria = config.default_rubric() if reward == "criteria" else None
        self.metrics, self._admission = Metrics(), Admission(max_queue)
        self.gatherer = Gatherer(self._cohorts, self._admission, self._count_gathered)
        self.uploads = Uploads()
        self.metrics.queued.set_function(lambda: self._admission.held)
        self.metrics.open_cohorts.set_function(lambda: self.gatherer.open_cohorts)

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.post("/judge", self._judge_pair),
            web.post("/grade", self._grade),
            web.post("/get_reward", self._get_reward),
            web.post("/compare", self._compare),
            web.post("/verify", self._verify),
            web.post("/seed_session", self._seed_session),
            web.post("/aggregate_metrics", self._aggregate_metrics),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        failing = any(scorer and scorer.outage for scorer in (self._cohorts, self._scorer, self._plain))
        fields = {"reward": self._reward, "num_rollouts_per_prompt": self._config.num_rollouts_per_prompt}
        return web.json_response({"status": "outage" if failing else "ok", **fields}, status=503 if failing else 200)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self.metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _seed_session(self, _: web.Request) -> web.Response:
        """Gym's agents call this before each rollout. There is no state to set up."""
        return web.json_response({})

    async def _aggregate_metrics(self, request: web.Request) -> web.Response:
        return web.json_response(aggregate_metrics(await self.uploads.read(request, WHOLE_COLLECTION)))

    async def _judge_pair(self, request: web.Request) -> web.Response:
        body = wire.read_body(await self.uploads.read(request), wire.JudgePair)
        with as_bad_request():
            rubric = self._given_rubric(body.criteria) or self._default_rubric
            self._traits.check_reference(reference := body.reference or None)
        asked = self._complete(replace(await body.read(), rubric=rubric, reference=reference))
        with self._admission.holding(2):
            return web.json_response(await self._plain.judge(body, asked))

    async def _grade(self, request: web.Request) -> web.Response:
        body = wire.read_body(await self.uploads.read(request), wire.GradeResponse)
        with self._admission.holding(1):
            return web.json_response(await self._plain.grade(body, await body.read()))

    async def _compare(self, request: web.Request) -> web.Response:
        body = wire.read_body(await self.uploads.read(request), wire.Compare)
        (asked, responses), principle = await body.read(self._rubric(body)), body.principle
        is_unused = asked.rubric is None and not is_empty(body.rubrics) and self._config.use_row_rubrics
        del body  # parsed, it is many times its size, and the judge may take minutes
        result = await self._judge(asked, responses, principle)
        reply: dict[str, Any] = {"rewards": result.rewards, "comparison_results": None, "metrics": None}
        if is_unused:
            reply["warning"] = unused_rubrics(f"a judge in the format {self._traits.format}")
        if len(result.rewards) > 1:
            reply["comparison_results"] = [graded._asdict() for graded in result.comparisons]
            reply["metrics"] = {**result.metrics, "judge_calls": result.calls, "judge_tokens": result.tokens}
            reply["metrics"].update(judge_rounds=result.rounds, judge_seconds=result.seconds)
            reply["failures"] = result.failures
        return web.json_response(reply)

    async def _verify(self, request: web.Request) -> web.Response:
        arrival, echo = await self._read_rollout(request)
        reward = (await self._join(arrival)).reward
        return web.json_response(text=f'{echo[:-1]}, "reward": {json.dumps(reward)}}}')

    async def _read_rollout(self, request: web.Request) -> tuple[Arrival, str]:
        """What goes back to Gym waits as text, which takes a fraction of the memory."""
        fields = await self.uploads.read(request)
        body = wire.read_body(fields, wire.Verify)
        asked = self._complete(await body.responses_create_params.read(self._rubric(body)))
        arrival = Arrival(asked, body.principle, body.scope, body.response.read(), body.number, body.group is not None)
        return arrival, json.dumps({key: fields[key] for key in body.echoed if key in fields})

    async def _get_reward(self, request: web.Request) -> web.Response:
        body = wire.read_body(await self.uploads.read(request), wire.GetReward)
        labels = body.labels or [None] * len(body.query)
        if not len(body.query) == len(body.prompts) == len(labels) == len(body.rubrics or labels):
            raise Refusal(422, "`query`, `prompts`, `labels` and any `rubrics` must be lists of one length.")
        labels = list(map(with_rubric, labels, body.rubrics)) if body.rubrics else labels
        body.check_size(self._admission.limit)
        arrivals = [
            Arrival(Prompt(conversation_of(prompt)), None, json.dumps(label), response_in(query, prompt))
            for query, prompt, label in zip(body.query, body.prompts, labels, strict=True)
        ]
        if self._scorer:
            return web.json_response(as_columns(await self._score_each(self._scorer, arrivals, labels)))
        arrivals = [self._with_rubric(arrival, label) for arrival, label in zip(arrivals, labels, strict=True)]
        if self._config.num_rollouts_per_prompt > 1 or len(arrivals) == 1:
            scores = await _all(map(self._join, arrivals))
        else:
            scores = await self._score_batch(arrivals)
        return web.json_response(as_columns(scores))

    async def _join(self, arrival: Arrival) -> Score:
        if self._config.num_rollouts_per_prompt <= 1:
            _warn_of_lone_responses()
            return (await self._judge(arrival.asked, [arrival.response], None)).sample(0)
        result, place = await self.gatherer.join(arrival)
        return result.sample(place)

    async def _score_batch(self, arrivals: list[Arrival]) -> list[Score]:
        """Without a cohort size, the samples of one request that share a prompt are a cohort."""
        groups: dict[object, list[Arrival]] = {}
        for arrival in arrivals:
            groups.setdefault(arrival.key, []).append(arrival)
        if any(len(group) > LARGEST_COHORT for group in groups.values()):
            raise Refusal(422, f"Over {LARGEST_COHORT} samples share a prompt. Set num_rollouts_per_prompt.")
        results = await _all(self._judge(g[0].asked, [a.response for a in g], None) for g in groups.values())
        scores = {key: iter(result.per_sample()) for key, result in zip(groups, results, strict=True)}
        return [next(scores[arrival.key]) for arrival in arrivals]

    async def _score_each(self, scorer: SampleScorer, arrivals: list[Arrival], labels: list[Any]) -> list[Score]:
        with as_bad_request():
            labels = [self._checked(arrival, label) for arrival, label in zip(arrivals, labels, strict=True)]
        with self._admission.holding(len(arrivals)):
            scores = await _all(
                scorer.areward(a.asked.conversation, a.response, x) for a, x in zip(arrivals, labels, strict=True)
            )
        for score in scores:
            self.metrics.count_sample(score)
        return scores

    async def _judge(self, asked: Prompt, responses: list[Response], principle: str | None) -> CohortRewards:
        self._complete(asked)
        with self._admission.holding(len(responses)):
            result = await self._cohorts.ascore(
                asked.conversation, responses, principle=principle, images=asked.images, rubric=asked.rubric
            )
        self.metrics.count_cohort(result)
        return result

    def _checked(self, arrival: Arrival, label: Any) -> Any:
        """The label as this server's reward takes it. A bad one is found before any call is made."""
        own, rubric = split_label(label)
        if self._reward == "criteria":
            return rubric_or_default(own if rubric is None else rubric, self._default_criteria, self._config)
        if self._reward == "verifier":
            if rubric is not None:
                warn_once(unused_rubrics("the verifier"))
            read_references(own)
            return own
        read_baseline(own)
        self._with_rubric(arrival, label)
        return label

    def _with_rubric(self, arrival: Arrival, label: Any) -> Arrival:
        with as_bad_request():
            rubric = shown_rubric(split_label(label)[1], self._cohorts)
        return replace(arrival, asked=self._complete(replace(arrival.asked, rubric=rubric)))

    def _rubric(self, body: wire.WithRubric) -> str | None:
        """Gym passes on every column of a row, so `rubrics` that the judge cannot take are only warned of."""
        with as_bad_request():
            if is_empty(body.rubric):
                return shown_rubric(body.criteria, self._cohorts)
            return self._given_rubric(body.criteria)

    def _given_rubric(self, given: Any) -> str | None:
        text = None if given is None else rubric_text(given, "`rubric`", pitfalls=self._config.pitfalls)
        self._traits.check_rubric(text)
        return text

    def _complete(self, asked: Prompt) -> Prompt:
        """`asked`, unless the judge cannot be shown it, which must not pass for an outage."""
        if self._traits.needs_rubric and not (asked.rubric or self._default_rubric):
            raise Refusal(422, "The judge's template has a place for a rubric. Send `rubric`, or set one in --config.")
        if self._traits.needs_reference and not asked.reference:
            raise Refusal(422, "The judge's template has a place for a reference. Send `reference` to /judge.")
        if self._traits.is_scalar and asked.images:
            raise Refusal(422, "A scalar reward model is shown no images. Leave them out, or serve another judge.")
        return asked

    def _count_gathered(self, result: CohortRewards) -> None:
        self.metrics.count_cohort(result)
        self.metrics.short_cohorts.inc(len(result.rewards) < self._config.num_rollouts_per_prompt)


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but one failure ends the rest, so that a refused request leaves nothing waiting."""
    pending = list(work)
    if len(pending) == 1:
        return [await pending[0]]
    tasks = [asyncio.ensure_future(item) for item in pending]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@cache
def _warn_of_lone_responses() -> None:
    logger.warning(
        "Warning: a response came alone and got default_score unjudged, because num_rollouts_per_prompt is 1. "
        "Set it, or --cohort-size, to the trainer's samples per prompt."
    )
