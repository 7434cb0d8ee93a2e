"""An OpenRLHF agent executor that lets a prompt's samples be judged together.

A reward file cannot: it runs in a small pool of threads, which cohorts that wait for their members would fill.
"""

from __future__ import annotations

from typing import Any

from openrlhf.utils.agent import SingleTurnAgentExecutor

from rubric_rm.policy_rewards import CohortJudge, Response
from rubric_rm.policy_rewards.loading import config_from_environment, load_judge
from rubric_rm.policy_rewards.responses import conversation_of, written_response
from rubric_rm.policy_rewards.row_rubrics import shown_rubric, split_label
from rubric_rm.training.patches.rewards import Output, Siblings


class CohortExecutor(SingleTurnAgentExecutor):  # type: ignore[misc]
    """Generates as OpenRLHF's own executor does, and adds the rewards."""

    def __init__(self, judge: CohortJudge | None = None) -> None:
        super().__init__()
        if judge is None:
            config = config_from_environment()
            judge = CohortJudge(load_judge(config), config)
        self._judge = judge
        self._siblings = Siblings()

    async def execute(
        self,
        prompt: str,
        label: object,
        sampling_params: object,
        max_length: int,
        hf_tokenizer: Any,
        llm_engine: object,
        images: object = None,
    ) -> dict[str, Any]:
        generate = super().execute

        async def add_rewards(outputs: list[Output]) -> list[Output]:
            responses = [_response(output, prompt, hf_tokenizer) for output in outputs]
            pictures = list(filter(None, images if isinstance(images, list) else [images]))
            rubric = shown_rubric(split_label(label)[1], self._judge)
            result = await self._judge.ascore(conversation_of(prompt), responses, images=pictures, rubric=rubric)
            return [
                {**output, "reward": score.reward, "scores": score.score, "extra_logs": score.logs}
                for output, score in zip(outputs, result.per_sample(), strict=True)
            ]

        return await self._siblings.join(
            sampling_params,
            lambda _: generate(prompt, label, sampling_params, max_length, hf_tokenizer, llm_engine, images),
            add_rewards,
        )


def _response(output: Output, prompt: str, tokenizer: Any) -> Response:
    tokens = output["observation_tokens"][output["action_ranges"][0][0] :]
    if tokens[-1:] == [getattr(tokenizer, "eos_token_id", None)]:
        tokens.pop()
    return written_response(tokenizer.decode(tokens, skip_special_tokens=False), prompt)
