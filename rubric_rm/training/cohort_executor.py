"""The OpenRLHF agent executor through which a judge rewards a policy, or adds to the reward of a user's own agent.

It sees a prompt's samples together, which a reward file cannot: that runs in a small pool of threads, and groups that
waited there for their members would fill it.
"""

from __future__ import annotations

import os
import runpy
from functools import partial
from typing import Any
from urllib.parse import unquote

from openrlhf.utils.agent import AgentExecutorBase, SingleTurnAgentExecutor

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Prompt
from rubric_rm.core.transcripts import conversation_of, read_segments
from rubric_rm.policy_rewards import loading
from rubric_rm.policy_rewards.base import Judged, Reward, is_ahead, split_label, with_judged
from rubric_rm.rewards.scoring import Score
from rubric_rm.training.patches.rewards import Output, Siblings, as_number, split_episodes


class CohortExecutor(AgentExecutorBase):  # type: ignore[misc]
    """Generates with the user's `agent`, or else as OpenRLHF's own executor does, and adds the rewards.

    OpenRLHF gives no arguments, so by default both are named by the environment.
    """

    def __init__(self, reward: Reward | None = None, agent: Any = None) -> None:
        if reward is None:
            config, name = loading.config_from_environment(), os.environ.get(loading.REWARD_VARIABLE, "cohort")
            reward = loading.make_reward(name, loading.load_judge(config), config)
        if agent is None and (path := unquote(os.environ.get(loading.AGENT_VARIABLE, ""))):
            if "AgentExecutor" not in (names := runpy.run_path(path)):
                raise RubricRMError(f"The agent file {path} defines no AgentExecutor. OpenRLHF asks for that class.")
            agent = names["AgentExecutor"]()
        self._reward, self._has_agent, self._siblings = reward, agent is not None, Siblings()
        self._generator = agent or SingleTurnAgentExecutor()

    async def execute(
        self,
        prompt: str,
        label: object,
        sampling_params: object,
        max_length: int,
        hf_tokenizer: Any,
        llm_engine: object,
        images: object = None,
    ) -> Output:
        row = split_label(label)
        shared = {"sampling_params": sampling_params, "max_length": max_length, "llm_engine": llm_engine}
        generate = partial(self._generator.execute, prompt=prompt, label=row.value, hf_tokenizer=hf_tokenizer, **shared)

        async def add_rewards(outputs: list[Output]) -> list[Output]:
            pictures = list(filter(None, images if isinstance(images, list) else [images]))
            opening, pieces = split_episodes(outputs, hf_tokenizer)
            episodes = [read_segments(segments, opening or prompt) for segments in pieces]
            asked = opening if opening and self._has_agent and not pictures else prompt
            task = self._reward.task(Prompt.of(conversation_of(asked), pictures), row)
            judged = await self._reward.pay(task, episodes, is_whole_group=True)
            if self._has_agent:
                judged = self._with_own_rewards(judged, outputs)
            return [_paid(output, label, each) for output, each in zip(outputs, judged, strict=True)]

        return await self._siblings.join(sampling_params, lambda _: generate(images=images), add_rewards)

    def _with_own_rewards(self, judged: list[Judged], outputs: list[Output]) -> list[Judged]:
        """The score is 1 above the mean of the sums, so dynamic filtering drops a group only if those are equal."""
        own = [as_number(output.get("reward") or 0) for output in outputs]
        sums = [
            reward + self._reward.config.weight * each.score.reward for reward, each in zip(own, judged, strict=True)
        ]
        ahead, added = is_ahead(sums), []
        for index, (score, details, is_scored) in enumerate(judged):
            logs = {**score.logs, **(outputs[index].get("extra_logs") or {})}
            logs |= {"agent_reward": own[index], "judge_reward": score.reward}
            added.append(Judged(Score(sums[index], float(ahead[index]), logs), details, is_scored))
        return added


def _paid(output: Output, label: object, judged: Judged) -> Output:
    reward, score, logs = judged.score
    paid = {"reward": reward, "scores": score, "extra_logs": {"unscored": float(not judged.is_scored), **logs}}
    return {**output, **paid, "label": with_judged(label, judged.details)}
