"""Mistakes that would otherwise show after minutes of start-up, or never."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rubric_rm import vision
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.progress import Progress
from rubric_rm.runs.flags import CONSISTENCY_FLAG
from rubric_rm.training.checks.combinations import check_batches, rows_that_split_evenly
from rubric_rm.training.checks.images import check_image_run, checked_images
from rubric_rm.training.checks.lengths import LengthCounter, Sizes
from rubric_rm.training.checks.policy import check_policy_reward
from rubric_rm.training.checks.reward import check_judge_reward
from rubric_rm.training.patches.consistency import mirrored
from rubric_rm.training.patches.prompts import MISSING, as_written, field, field_names, policy_sample, with_fields
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.schedule import Schedule
from rubric_rm.training.plan.settings import Settings

_MOST_LABELS_TRIED = 1000


@dataclass(frozen=True)
class Checked:
    # How many rows the run will take, and how many it must leave so that its last batch splits among the ranks.
    rows: int
    left_over: int
    schedule: Schedule
    fingerprint: str
    # None without a tokenizer.
    sizes: Sizes | None
    cautions: list[str]


def load_tokenizer(model: str) -> Any:
    try:
        return vision.load_tokenizer(model, trust_remote_code=True)  # as OpenRLHF is about to
    except Exception as error:  # the hub and transformers raise many unrelated types
        reason = str(error).strip().partition("\n")[0]
        raise RubricRMError(
            f"Cannot load the tokenizer of {model}: {reason}\n"
            "Check the name and the network. A gated model needs its terms accepted, and HF_TOKEN set."
        ) from None


def preflight(plan: Plan, settings: Settings, tokenizer: Any, progress: Progress) -> Checked:
    """Check the batch sizes, every row and the reward. Without a tokenizer, lengths go unchecked."""
    count = min(sum(len(rows) for _, rows in plan.data.parts), settings.data.max_samples)
    columns = _columns(plan, settings)
    check_batches(plan, settings, count)
    left_over = count - (count := rows_that_split_evenly(plan, settings, count))
    if tokenizer is not None and settings.data.apply_chat_template and not tokenizer.chat_template:
        raise RubricRMError(f"{plan.model} has no chat template. Use an instruction-tuned model.")
    lengths = LengthCounter(vision.text_side(tokenizer), _token_limit(plan, settings))
    image_column = _image_column(plan, settings, tokenizer)
    image_tokens = vision.ImageTokens(tokenizer)
    digest = hashlib.sha256()
    labels: dict[str, tuple[str, Any]] = {}
    for done, (place, stored) in enumerate(_rows(plan, [*columns, image_column], count)):
        progress("Checking the data", done, count)
        row, given = _policy_row(stored, settings, place) if plan.has_policy_prompts else (stored, None)
        values, images = [row[column] for column in columns], list[str]()
        prompt, label = given or (values[0], values[1] if len(values) > 1 else "")
        chats = _chats(place, [prompt] if plan.trainer == "ppo" else values)
        if image_column:
            most, cell = settings.data.max_images_per_prompt, row.get(image_column)
            images += checked_images(place, chats[0], cell, most, prepared=plan.data.is_prepared)
        typed = [stored.get(column, value) for column, value in zip(columns, values, strict=True)]
        digest.update(json.dumps(typed + images, default=str).encode())
        if CONSISTENCY_FLAG in plan.flags:
            mirrored(chats[0][-1]["content"], values[-1])
        if plan.trainer == "ppo" and len(labels) < _MOST_LABELS_TRIED:
            labels.setdefault(repr(label), (place, label))
        if tokenizer is not None:
            texts = [_render(tokenizer, chat, len(images), place, plan, settings) for chat in chats]
            turns = chats[0] if plan.trainer == "sft" else ()
            targets = [str(turn.get("content")) for turn in turns if turn.get("role") == "assistant"]
            lengths.add(place, texts, targets, image_tokens.count(images))
    schedule = check_batches(plan, settings, count)
    sizes = None if tokenizer is None else lengths.sizes()
    cautions: list[str] = []
    if plan.has_policy_prompts:
        check_policy_reward(plan.flags, settings.rollout.n_samples_per_prompt, list(labels.values()))
    elif plan.trainer == "ppo":
        cautions += check_judge_reward(plan, settings, list(labels.values()))
    return Checked(count, left_over, schedule, digest.hexdigest()[:16], sizes, cautions)


def _columns(plan: Plan, settings: Settings) -> list[str]:
    keys = {"ppo": ("input", "label"), "sft": ("input", "output"), "dpo": ("prompt", "chosen", "rejected")}
    named = {f"--data.{key}_key": getattr(settings.data, f"{key}_key") for key in keys[plan.trainer]}
    for source, rows in plan.data.parts:
        first = as_written(rows[0]) if plan.has_policy_prompts and len(rows) else {}
        for flag, column in named.items():
            if column and column not in rows.column_names and field(first, column) is MISSING:
                names = ", ".join(field_names(first) if first else rows.column_names)
                remedy = "Name" if first else "Convert it with `rubric-rm prepare`, or name"
                raise RubricRMError(
                    f"{source} has no column {column!r}, only {names:.600}. {remedy} the right column with {flag}."
                )
    return [column for column in named.values() if column]


def _token_limit(plan: Plan, settings: Settings) -> int:
    if plan.trainer != "ppo":
        return int(settings.data.max_len)
    new_tokens = settings.rollout.max_new_tokens or 1
    if new_tokens >= settings.data.max_len:
        raise RubricRMError(
            f"--rollout.max_new_tokens {new_tokens} leaves no room for a prompt. "
            f"Raise --data.max_len ({settings.data.max_len}), which covers both."
        )
    return int(settings.data.max_len - new_tokens)


def _image_column(plan: Plan, settings: Settings, tokenizer: Any) -> str:
    """Empty for a run without images."""
    if plan.trainer != "ppo" or (counts := plan.data.image_counts(settings.data.image_key)) == {0}:
        return ""
    check_image_run(settings, tokenizer, is_mixed=0 in counts)
    return str(settings.data.image_key)


def _rows(plan: Plan, columns: list[str], count: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for source, rows in plan.data.parts:
        # A policy's reward may read a rubric or a pair from any column.
        present = [name for name in rows.column_names if name in columns or plan.has_policy_prompts]
        for index, row in enumerate(rows.select_columns(present).take(min(count, len(rows))), start=1):
            yield f"{source}, row {index}", row
        if (count := count - len(rows)) <= 0:
            return


def _policy_row(stored: dict[str, Any], settings: Settings, place: str) -> tuple[dict[str, Any], tuple[Any, Any]]:
    """The row's own fields, and the prompt and the label that the run makes of them."""
    try:
        return with_fields(stored, settings.data.input_key, settings.data.label_key), policy_sample(stored, settings)
    except RubricRMError as error:
        raise RubricRMError(f"{place}: {error}") from None


def _chats(place: str, inputs: list[Any]) -> list[list[Any]]:
    """The conversations that the trainer will tokenize for one row."""
    if not all(inputs) or len({type(value) for value in inputs}) > 1:
        raise RubricRMError(
            f"{place}: a column is empty, or holds a string beside a message list, which OpenRLHF cannot join. "
            "Convert the data with `rubric-rm prepare`."
        )
    if isinstance(inputs[0], str):
        inputs = [[{"role": "assistant" if index else "user", "content": text}] for index, text in enumerate(inputs)]
    return [inputs[0] + answer for answer in inputs[1:]] or inputs


def _render(tokenizer: Any, chat: list[Any], images: int, place: str, plan: Plan, settings: Settings) -> str:
    try:
        if not settings.data.apply_chat_template:
            return "".join(turn["content"] for turn in chat)
        return vision.render_chat(tokenizer, chat, images, open_turn=plan.trainer == "ppo")
    except Exception as error:  # a chat template is a program, and may raise anything
        raise RubricRMError(
            f"{place}: the chat template of {plan.model} rejects it ({error}). Prepare the data in a format that "
            "this model takes: some allow no system message."
        ) from None
