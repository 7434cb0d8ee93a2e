"""Functions for verl's `custom_reward_function`. verl itself is not imported.

verl does not pass the prompt, so it travels in `extra_info["prompt"]`, as a string or a list of messages. The
images for its `<image>` marks travel in `extra_info["images"]`.
`opens_think` says that the chat template ends the prompt inside thinking.

verl has no reward that gives no advantage, so a sample that the judge fails on by no fault of its own stops the run.
"""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

import aiohttp

from rubric_rm.core.episode import Episode, to_messages
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.marks import opening_of
from rubric_rm.core.messages import IMAGE_MARKER
from rubric_rm.core.pair import Prompt
from rubric_rm.core.rubric import row_rubric
from rubric_rm.core.values import unpack
from rubric_rm.formats import get_format
from rubric_rm.formats.builtin import PARSERS
from rubric_rm.formats.builtin.evidence import ClassifyFormat, EvidenceFormat
from rubric_rm.policy_rewards.base import Label, Reward
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.loading import load_judge, make_reward, read_sample, server_token
from rubric_rm.rewards.scoring import make_scorer

__all__ = ["cohort_score", "criteria_score", "judge_score", "verifier_score"]

_LONGEST_WAIT_S = 1800
_scorer = cache(make_scorer)
_loading = threading.Lock()


def judge_score(
    solution_str: str,
    ground_truth: object,
    extra_info: Mapping[str, Any] | None = None,
    *,
    format: str = "rubric",
    strict: bool = False,
    rule: str = "joint",
    opens_think: bool = False,
    **_: Any,
) -> dict[str, float]:
    """Trains a judge, as `make_reward_func` does. Formats that check quotes need the prompt."""
    score = _scorer(format, strict=strict, rule=rule)
    has_use = "prompt" in (extra_info or {}) or _checks_quotes(format)
    turns = Prompt.of(_prompt(extra_info)).conversation if has_use else ()
    shown = "\n".join(turn.content for turn in turns) + opening_of(solution_str) * opens_think
    result = score(solution_str, shown, _plain(ground_truth))
    # verl strips the end token that truncation is read from.
    return {"score": result.reward, **{key: value for key, value in result.logs.items() if key != "truncation"}}


async def verifier_score(
    solution_str: str,
    ground_truth: object,
    extra_info: Mapping[str, Any] | None = None,
    *,
    judge: str | None = None,
    config: str | None = None,
    opens_think: bool = False,
    reward_router_address: str | None = None,
    **_: Any,
) -> dict[str, float]:
    """1 or 0 against the references in `ground_truth`. The judge defaults to the reward model that verl hosts."""
    verifier = await asyncio.to_thread(_reward, "verifier", judge, config, reward_router_address)
    return await _pay(verifier, solution_str, extra_info, Label(_plain(ground_truth), _rubric(extra_info)), opens_think)


async def criteria_score(
    solution_str: str,
    ground_truth: object = None,
    extra_info: Mapping[str, Any] | None = None,
    *,
    judge: str | None = None,
    config: str | None = None,
    opens_think: bool = False,
    reward_router_address: str | None = None,
    **_: Any,
) -> dict[str, float]:
    """The score on the criteria in `extra_info["rubrics"]`, or else in `ground_truth` or the config."""
    criteria = await asyncio.to_thread(_reward, "criteria", judge, config, reward_router_address)
    rubric = _rubric(extra_info) or _criteria_in(_plain(ground_truth))
    if not (rubric or criteria.config.rubric or criteria.config.rubric_file):
        raise RubricRMError('verl does not pass reward_model.rubrics to a reward. Copy it into extra_info["rubrics"].')
    return await _pay(criteria, solution_str, extra_info, Label(rubric), opens_think)


async def cohort_score(
    solution_str: str,
    extra_info: Mapping[str, Any] | None = None,
    *,
    url: str = "http://127.0.0.1:5000",
    opens_think: bool = False,
    **_: Any,
) -> dict[str, float]:
    """A group's reward from `rubric-rm serve` at `url`. verl's workers each see single samples, so it gathers them."""
    info, (asked, response) = extra_info or {}, _sample(solution_str, extra_info, opens_think)
    body = {
        "responses_create_params": {"input": to_messages(asked.conversation)},
        "response": {"output": to_messages(response)},
        "images": asked.images,
        "principle": info.get("principle"),
        # Under this name, a judge that takes no rubric is a warning and not a refusal.
        **({"rubrics": rubric} if (rubric := _rubric(info)) else {}),
        "prompt_id": str(info["index"]) if "index" in info else None,
    }
    headers = {"Authorization": f"Bearer {token}"} if (token := server_token()) else {}
    try:
        async with (
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=_LONGEST_WAIT_S)) as session,
            session.post(f"{url.rstrip('/')}/verify", json=body) as reply,
        ):
            text = await reply.text()
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise RubricRMError(f"No answer from {url} ({type(error).__name__}). Start `rubric-rm serve` there.") from None
    if reply.status != 200:
        raise RubricRMError(f"The reward server at {url} answered {reply.status}: {text[:600]}")
    return {"score": json.loads(text)["reward"]}


async def _pay(reward: Reward, text: str, extra_info: Any, label: Label, opens_think: bool) -> dict[str, float]:
    result = await reward.pay_one(*_sample(text, extra_info, opens_think), label)
    return {"score": result.reward, **result.logs}


def _reward(name: str, judge: str | None, config: str | None, router: str | None) -> Reward:
    with _loading:
        return _load(name, judge, config, router)


@cache
def _load(name: str, judge: str | None, config: str | None, router: str | None) -> Reward:
    settings = PolicyRewardConfig.load(config, judge=judge)
    if router and not settings.judge:
        settings = settings.model_copy(update={"judge": f"http://{router}/v1"})
    return make_reward(name, load_judge(settings), settings)


def _rubric(extra_info: Mapping[str, Any] | None) -> Any:
    return row_rubric(_plain(dict(extra_info or {})))


def _criteria_in(truth: Any) -> Any:
    """Text, or a list of it, is a reference answer there, and must not be taken for a criterion."""
    if isinstance(truth := unpack(truth), dict):
        return row_rubric(truth)
    return truth if isinstance(truth, list) and all(isinstance(item, dict) for item in truth) else None


@cache
def _checks_quotes(format: str) -> bool:
    return isinstance(PARSERS.get(format) or get_format(format), EvidenceFormat | ClassifyFormat)


def _sample(text: str, extra_info: Mapping[str, Any] | None, opens_think: bool) -> tuple[Prompt, Episode]:
    # Where the prompt has no place for an image, a key of that name is only metadata.
    row = _plain(dict(extra_info or {})) if IMAGE_MARKER in str(prompt := _prompt(extra_info)) else {}
    return read_sample(prompt, text, row, opens_think)


def _prompt(extra_info: Mapping[str, Any] | None) -> Any:
    if (prompt := (extra_info or {}).get("prompt")) is None:
        raise RubricRMError('verl does not pass the prompt to a reward. Copy it into extra_info["prompt"].')
    return _plain(prompt)


def _plain(value: Any) -> Any:
    """Lists in verl's Parquet files can arrive as NumPy arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value
