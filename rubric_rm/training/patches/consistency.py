"""`--position_consistency`: both orders of a pair are rolled out in one group.

Every second sample of a prompt is shown the responses swapped. It and the sample before it both get the lower of their
two rewards, so a judge that always names one side earns nothing. The soft form scales each sample's reward by how often
the other order is right instead. Any reward file or server does the scoring.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import opposite
from rubric_rm.formats.layout import swap_responses
from rubric_rm.rewards.scoring import WINNER_LABELS, read_label, read_weighted_label
from rubric_rm.runs.flags import CONSISTENCY_FLAG
from rubric_rm.training.patches.options import current_options
from rubric_rm.training.patches.siblings import Output, Siblings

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
            lower = min(couple, key=lambda output: _number(output["reward"]))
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
    right, lowest = list(map(_is_right, outputs)), min(_number(output["reward"]) for output in outputs)
    paid = []
    for place, output in enumerate(outputs):
        other = right[1 - place % 2 :: 2]
        reward = lowest + (_number(output["reward"]) - lowest) * (sum(other) + 1) / (len(other) + 1)
        logs = {**output["extra_logs"], "both_right": right[place] * sum(other) / len(other)}
        paid.append({**output, "reward": reward, "extra_logs": logs})
    return paid


def _is_right(output: Output) -> bool:
    return _number(output["extra_logs"].get("accuracy", output["scores"])) > 0


def _number(value: Any) -> float:
    return float(value[0] if isinstance(value, list) else value)
