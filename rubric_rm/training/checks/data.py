"""Mistakes in the rows that would otherwise show after minutes of start-up, or never."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm import vision
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import BadImage, read_images
from rubric_rm.core.marks import split_thinking
from rubric_rm.core.pair import IMAGE_MARKER
from rubric_rm.core.progress import Progress
from rubric_rm.formats.builtin.rubric import TEMPLATED_CRITERIA, SharedRubricFormat
from rubric_rm.runs.flags import CONSISTENCY_FLAG
from rubric_rm.training.checks.flags import check_batches, rows_that_split_evenly
from rubric_rm.training.checks.reward import check_judge_reward, check_policy_reward
from rubric_rm.training.patches.prompts import MISSING, as_written, field, field_names, policy_sample, with_fields
from rubric_rm.training.patches.rewards import mirrored
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.settings import Schedule, Settings
from rubric_rm.vision import is_processor, render_chat, sees_images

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


_BATCH = 256
# What a chat template puts around a turn, which is trained on with it.
_TURN_TOKENS = 8


@dataclass(frozen=True)
class Sizes:
    """In tokens. DPO's rows count with both responses in `total`, and with the longer in `longest`."""

    total: int
    longest: int
    longest_target: int


class _Row(NamedTuple):
    place: str
    texts: list[str]
    target: str
    image_tokens: int


class LengthCounter:
    def __init__(self, tokenizer: Any, limit: int) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._waiting: list[_Row] = []
        self._lengths: list[tuple[int, str]] = []
        self._total = self._longest_target = 0

    def add(self, place: str, texts: list[str], targets: list[str], image_tokens: int) -> None:
        """`texts` are a row's rendered chats, and `targets` the turns among them that SFT learns."""
        self._waiting.append(_Row(place, texts, " ".join(targets), image_tokens))
        if len(self._waiting) == _BATCH:
            self._count()

    def sizes(self) -> Sizes:
        """Refuses rows that are too long."""
        self._count()
        longest, place = max(self._lengths)
        if too_long := sum(length > self._limit for length, _ in self._lengths):
            raise RubricRMError(
                f"{too_long} of {len(self._lengths)} rows are longer than the {self._limit} tokens that --data.max_len "
                f"leaves them; the longest has {longest} ({place}). OpenRLHF would cut them. Raise --data.max_len, or "
                "drop them with `--tokenizer MODEL --max-tokens N` in `rubric-rm prepare` or `distill`."
            )
        return Sizes(self._total, longest, min(self._longest_target + _TURN_TOKENS, longest))

    def _count(self) -> None:
        rows, self._waiting = self._waiting, []
        texts = [text for row in rows for text in (*row.texts, row.target)]
        tokens = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        lengths = map(len, tokens)
        for row in rows:
            own = [next(lengths) + row.image_tokens for _ in row.texts]
            self._lengths.append((max(own), row.place))
            self._total += sum(own)
            self._longest_target = max(self._longest_target, next(lengths))


_UNSCALED = 2**62


def check_image_run(settings: Any, tokenizer: Any, *, is_mixed: bool) -> None:
    """`is_mixed` says that some rows have no image."""
    actor, critic = settings.actor, settings.critic.model_name_or_path
    is_frozen = actor.freeze_visual_encoder
    ranks = max(role.num_nodes * role.num_gpus_per_node for role in ((actor, settings.critic) if critic else (actor,)))
    if is_mixed and ranks > 1 and (settings.ds.zero_stage == 3 or not is_frozen):
        raise RubricRMError(
            "Some rows have no image. A rank that skips the vision encoder leaves the others waiting for ever. Train "
            "on the image rows alone, or add --actor.freeze_visual_encoder --ds.zero_stage 2."
        )
    if tokenizer is None:
        return
    blind = actor.model_name_or_path if not is_processor(tokenizer) else None
    if blind := blind or (critic and not sees_images(critic, trust_remote_code=True) and critic):
        raise RubricRMError(f"The data has images, which {blind} cannot see. Use a vision-language model.")
    if is_frozen and not _has_language_model(actor.model_name_or_path):
        raise RubricRMError(
            "--actor.freeze_visual_encoder freezes every weight without `language_model` in its name, which for "
            f"{actor.model_name_or_path} is all but the last layer. Add `--actor.freeze_visual_encoder false`."
        )


def checked_images(place: str, chat: Sequence[Any], cell: Any, limit: int, *, prepared: bool) -> Sequence[str]:
    """A row's images. Those that `prepare` wrote have been decoded once already."""
    images = [image for image in (cell if isinstance(cell, list) else [cell]) if image]
    markers = sum(turn["content"].count(IMAGE_MARKER) for turn in chat if isinstance(turn["content"], str))
    if markers != len(images) or len(images) > limit:
        raise RubricRMError(
            f"{place} has {len(images)} images and {markers} {IMAGE_MARKER} markers, with --data.max_images_per_prompt "
            f"at {limit}. Convert the data with `rubric-rm prepare`, which matches them."
        )
    try:
        # A job does not start in the user's folder, so only an absolute path will be found.
        return images if prepared else read_images(images, [Path("/")], _UNSCALED)
    except BadImage as problem:
        raise RubricRMError(f"{place}: {problem} `rubric-rm prepare` embeds images, and drops such rows.") from None


def _has_language_model(model: str) -> bool:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.device("meta"):
        config = AutoConfig.from_pretrained(model, trust_remote_code=True)
        empty = AutoModelForImageTextToText.from_config(config, trust_remote_code=True)
    return any("language_model" in name for name, _ in empty.named_parameters())


_ROWS = 32


def cautions(plan: Plan, settings: Settings, tokenizer: Any) -> Iterator[str]:
    if plan.trainer == "dpo":
        return
    data, format = plan.data.parts[0][1], plan.data.format
    rows = list(data.take(min(_ROWS, len(data), settings.data.max_samples)))
    if plan.has_policy_prompts:
        yield from _policy_cautions(plan, settings, tokenizer, rows)
        return
    prompts = [row.get(settings.data.input_key) for row in rows]
    if plan.trainer == "sft" and plan.data.templated_targets and format and format.name != "direct":
        yield (
            "The targets are templated from the labels, not written by a teacher: they teach the layout and the "
            "verdict, not how to reason. `rubric-rm distill` makes teacher traces."
        )
    is_shared = plan.trainer == "ppo" and isinstance(format, SharedRubricFormat)
    if is_shared and any(f"{TEMPLATED_CRITERIA}</rubric>" in str(prompt) for prompt in prompts):
        yield (
            "Warning: the rows' rubrics are templated, and RL trains only the verdict under them. For real ones, use "
            "a dataset from `rubric-rm distill`, or give `prepare` a `rubric` column."
        )
    if plan.trainer == "sft" and tokenizer is not None and settings.data.apply_chat_template:
        targets = (row.get(settings.data.output_key) for row in rows)
        chats = (p + t for p, t in zip(prompts, targets, strict=True) if isinstance(p, list) and isinstance(t, list))
        if any(_loses_its_thoughts(chat, tokenizer) for chat in chats):
            yield (
                f"Warning: the chat template of {plan.model} removes the targets' <think> blocks, so their reasoning "
                "is not trained. Pass --data.tokenizer_chat_template with one that keeps them."
            )


def _policy_cautions(plan: Plan, settings: Settings, tokenizer: Any, rows: list[Any]) -> Iterator[str]:
    input_key, label_key = settings.data.input_key, settings.data.label_key
    if label_key and any(isinstance(field(as_written(row), label_key), datetime) for row in rows):
        yield (
            f"Warning: {label_key} is stored as timestamps, so the judge sees dates as 2021-03-11, however they were "
            "written. To keep their text, give --data the JSON or CSV file itself."
        )
    chats = [with_fields(row, input_key, label_key)[input_key] for row in rows]
    if tokenizer is not None and settings.data.apply_chat_template and any(_loses_a_call(c, tokenizer) for c in chats):
        yield (
            f"Warning: the chat template of {plan.model} leaves out the prompts' tool calls, so neither the policy nor "
            "its judge sees them. Use a model whose template takes tools."
        )


def _loses_a_call(chat: Any, tokenizer: Any) -> bool:
    if not (isinstance(chat, list) and any(turn.get("tool_calls") for turn in chat)):
        return False
    bare = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in chat]
    try:
        return render_chat(tokenizer, chat, 0, open_turn=True) == render_chat(tokenizer, bare, 0, open_turn=True)
    except Exception:  # a template that insists on the calls does not leave them out
        return False


def _loses_its_thoughts(chat: list[Any], tokenizer: Any) -> bool:
    return split_thinking(str(chat[-1]["content"]))[0] not in render_chat(tokenizer, chat, 0, open_turn=False)
