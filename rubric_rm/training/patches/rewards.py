"""What a run adds to OpenRLHF's reward calls in each rollout worker: errors that stop it, and position consistency."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import quote

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import opposite
from rubric_rm.formats.render import swap_responses
from rubric_rm.rewards.openrlhf import as_result
from rubric_rm.rewards.scoring import WINNER_LABELS, read_label, read_weighted_label
from rubric_rm.runs.flags import CONSISTENCY_FLAG
from rubric_rm.training.patches.table import current_options

_Call = Callable[..., Any]
Output = dict[str, Any]
_SERVER_IS_SILENT = (
    "The reward gave no answer. A reward server has refused five tries or is down: see its own output, and check "
    "RUBRIC_RM_SERVE_TOKEN."
)


def add_token(init: _Call, _: Any, args: Any, kwargs: Any) -> None:
    """aiohttp keeps a URL's password out of its errors."""
    from rubric_rm.policy_rewards.loading import server_token

    token = quote(server_token(), safe="")
    if token and args and args[0]:
        urls = [args[0]] if isinstance(args[0], str) else args[0]
        args = ([url.replace("://", f"://token:{token}@", 1) if url.endswith("/get_reward") else url for url in urls],)
    init(*args, **kwargs)


async def note_error(fetch: _Call, executor: Any, args: Any, kwargs: Any) -> Any:
    try:
        return list(map(as_result, await fetch(*args, **kwargs)))
    except Exception as error:
        failed = f"The reward file {executor.reward_endpoints[0]} failed on a sample: {error!r}"
        executor.reward_error = str(error) if isinstance(error, RubricRMError) else failed
        raise


async def stop_without_reward(execute: _Call, executor: Any, args: Any, kwargs: Any) -> Any:
    output = await execute(*args, **kwargs)
    if executor.reward_endpoints and output["reward"] is None:
        raise RubricRMError(
            getattr(executor, "reward_error", None)
            or ("The reward file returned no `rewards`." if executor.reward_func else _SERVER_IS_SILENT)
        )
    return output


@dataclass
class _Group:
    rollouts: list[asyncio.Task[Output]] = field(default_factory=list)
    finished: asyncio.Task[list[Output]] | None = None


class Siblings:
    """Brings together the samples of one prompt, which OpenRLHF hands to an executor one at a time.

    OpenRLHF passes no group id. But it starts a prompt's samples in one turn of the event loop, with one
    `sampling_params` object, and Ray unpickles a new one for each prompt.
    """

    def __init__(self) -> None:
        self._arriving: dict[int, _Group] = {}

    async def join(
        self,
        sampling_params: object,
        roll_out: Callable[[int], Coroutine[Any, Any, Output]],
        finish: Callable[[list[Output]], Coroutine[Any, Any, list[Output]]],
    ) -> Output:
        """`roll_out` is given this sample's place in its group. `finish` runs once, on the outputs of all."""
        group = self._arriving.setdefault(id(sampling_params), _Group())
        place = len(group.rollouts)
        group.rollouts.append(asyncio.create_task(roll_out(place)))
        await asyncio.sleep(0)

        async def finish_all() -> list[Output]:
            return await finish(await asyncio.gather(*group.rollouts))

        if group.finished is None:
            del self._arriving[id(sampling_params)]
            group.finished = asyncio.create_task(finish_all())
        return (await group.finished)[place]


_siblings = Siblings()


def mirrored(prompt: str, label: object) -> tuple[str, str]:
    swapped, winner = swap_responses(prompt), read_label(label)
    if swapped is None or winner is None:
        raise RubricRMError(
            f"--{CONSISTENCY_FLAG} swaps the responses under the headings [Response A] and [Response B], and the label "
            "model_a or model_b. Prepare the data in a built-in format other than genrm, or a template with {pair}."
        )
    other, weighted = WINNER_LABELS[opposite(winner)], read_weighted_label(label)
    return swapped, json.dumps([other, weighted[1]]) if weighted else other


async def in_both_orders(execute: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Output:
    """`--position_consistency`: every second sample of a prompt is shown the responses swapped.

    It and the sample before it both get the lower of their two rewards, so a judge that always names one side earns
    nothing. The soft form scales each reward by how often the other order is right instead.
    """

    async def roll_out(place: int) -> Output:
        shown = mirrored(kwargs["prompt"], kwargs["label"]) if place % 2 else (kwargs["prompt"], kwargs["label"])
        output: Output = await execute(*args, **kwargs | {"prompt": shown[0], "label": shown[1]})
        return output

    pay = _pay_softly if current_options().consistency == "soft" else _pay_couples
    return await _siblings.join(kwargs["sampling_params"], roll_out, pay)


async def _pay_couples(outputs: list[Output]) -> list[Output]:
    """A sample without a partner, as in an evaluation of one sample a prompt, keeps its own reward."""
    paid = []
    for start in range(0, len(outputs), 2):
        couple = outputs[start : start + 2]
        if len(couple) == 2 and all(output["reward"] is not None for output in couple):
            lower = min(couple, key=lambda output: as_number(output["reward"]))
            both_right = all(map(_is_right, couple))
            shared = {"reward": lower["reward"], "scores": lower["scores"]}
            couple = [
                {**o, **shared, "extra_logs": {**o["extra_logs"], "both_right": float(both_right)}} for o in couple
            ]
        paid += couple
    return paid


async def _pay_softly(outputs: list[Output]) -> list[Output]:
    """What a sample earns above the group's lowest reward is scaled by the other order's share of right verdicts.

    That share counts one extra right verdict, so it is never zero. A judge that always says A is then still paid most
    for the rare sample that says B where B is right, which is the one that leads it out.
    """
    if len(outputs) < 2 or any(output["reward"] is None for output in outputs):
        return outputs
    right, lowest = list(map(_is_right, outputs)), min(as_number(output["reward"]) for output in outputs)
    paid = []
    for place, output in enumerate(outputs):
        other = right[1 - place % 2 :: 2]
        reward = lowest + (as_number(output["reward"]) - lowest) * (sum(other) + 1) / (len(other) + 1)
        logs = {**output["extra_logs"], "both_right": right[place] * sum(other) / len(other)}
        paid.append({**output, "reward": reward, "extra_logs": logs})
    return paid


def _is_right(output: Output) -> bool:
    return as_number(output["extra_logs"].get("accuracy", output["scores"])) > 0


def as_number(value: Any) -> float:
    """OpenRLHF takes a reward or a log as a number, a tensor or a list of one."""
    return float(value[0] if isinstance(value, list) else value)


def split_episodes(outputs: list[Output], tokenizer: Any) -> tuple[str | None, list[list[tuple[bool, str]]]]:
    """The opening that a group's samples share, and the rest of each, as `read_segments` takes it.

    An agent may rewrite the prompt, as to list its tools. If its samples begin apart, each keeps its own opening.
    """
    pieces = [_segments(output, tokenizer) for output in outputs]
    if len({segments[0] for segments in pieces}) > 1:
        return None, pieces
    return pieces[0][0][1], [segments[1:] for segments in pieces]


def _segments(output: Output, tokenizer: Any) -> list[tuple[bool, str]]:
    """The text before the first action, and then each piece with whether the action ranges say the policy wrote it."""
    tokens, end = output["observation_tokens"], [getattr(tokenizer, "eos_token_id", None)]
    cuts = [0, *(cut for action in output["action_ranges"] for cut in action), len(tokens)]
    pieces = (tokens[start:stop] for start, stop in pairwise(cuts))
    return [
        (index % 2 == 1, tokenizer.decode(piece[:-1] if piece[-1:] == end else piece, skip_special_tokens=False))
        for index, piece in enumerate(pieces)
    ]
