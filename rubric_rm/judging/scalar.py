"""Asking a scalar reward model: one call for each response, and a judgment from two rewards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from rubric_rm.clients.base import Completion, Request
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.judgment import Failure, Judgment
from rubric_rm.core.pair import Message, Prompt, Verdict
from rubric_rm.formats.inert import inert_control_tokens
from rubric_rm.judging.asking import Asker


async def ask_reward(asker: Asker, prompt: Prompt, response: Sequence[Message]) -> Completion:
    """All who ask about the same response share one call, whose tokens count for the first of them."""
    if prompt.images:
        raise RubricRMError(f"{asker.client.name} is a scalar reward model, and is shown no images. Use another judge.")
    tokens = asker.client.special_tokens()
    turns = (*prompt.conversation, *response)
    chat = [{"role": role, "content": inert_control_tokens(text, tokens)} for role, text in turns]
    answer = await asker.ask(lambda: Request(chat, wants_reward=True), lambda reply: reply.reward, once=True)
    return answer.completion


def writes_no_text(name: str) -> RubricRMError:
    return RubricRMError(
        f"{name} is a scalar reward model, and writes no text. To compare responses with it, drop --format. For "
        "anything else, use a language model."
    )


def rewarded(reward: float, tokens: int) -> Completion:
    if not math.isfinite(reward):
        return Completion(failure=Failure.REFUSED, detail=f"the reward is {reward}", prompt_tokens=tokens)
    return Completion(reward=reward, prompt_tokens=tokens)


def judge_by_rewards(a: Completion, b: Completion) -> tuple[Judgment, Completion]:
    """The higher reward wins, with Bradley and Terry's probability."""
    if a.reward is None or b.reward is None:
        # An outage comes first, since it alone is worth another try.
        failed, other = (a, b) if a.reward is None and b.failure is not Failure.UNREACHABLE else (b, a)
        return Judgment(failure=failed.failure or Failure.UNPARSABLE), failed.after(other)
    gap, text = a.reward - b.reward, f"The reward of A is {a.reward:.6g}, and that of B is {b.reward:.6g}."
    verdict: Verdict | None = "A" if gap > 0 else "B" if gap else None
    completion = replace(a.after(b), text=text, reward=None, chance_of_a=(1 + math.tanh(gap / 2)) / 2)
    return Judgment(verdict=verdict, tie=verdict is None, reasoning=text, text=text), completion
