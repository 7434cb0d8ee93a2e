"""Mistakes in the rows that would otherwise show after minutes of start-up, or never."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm import vision
from rubric_rm.analysis.findings import Finding
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.images import BadImage, read_images
from rubric_rm.core.marks import split_thinking
from rubric_rm.core.pair import IMAGE_MARKER
from rubric_rm.core.progress import Progress
from rubric_rm.formats.builtin.rubric import TEMPLATED_CRITERIA
from rubric_rm.runs.flags import CONSISTENCY_FLAG
from rubric_rm.runs.folder import earlier_run
from rubric_rm.training.checks.flags import check_batches, rows_that_split_evenly
from rubric_rm.training.checks.reward import check_judge_reward, check_policy_reward
from rubric_rm.training.patches.rewards import mirrored
from rubric_rm.training.plan.dataset import UNSCALED
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.prompts import first_fingerprint, held_out_prompts
from rubric_rm.training.plan.settings import Schedule

_KEYS = {"ppo": ("input", "label"), "sft": ("input", "output"), "dpo": ("prompt", "chosen", "rejected")}
_ROWS_FOR_CAUTIONS = 32
# A fast tokenizer spreads a batch over the cores.
_BATCH = 256
_ROWS_TO_SAMPLE = 4096
# What a chat template puts around a turn, which is trained on with it.
_TURN_TOKENS = 8
# In bytes, for a template that adds more to some rows than to others.
_SLACK = 256


@dataclass(frozen=True)
class Sizes:
    """In tokens. DPO's rows count with both responses in `total`, and with the longer in `longest`."""

    total: int
    longest: int
    longest_target: int


@dataclass(frozen=True)
class Checked:
    # How many rows the run will take, and how many it must leave so that its last batch splits among the ranks.
    rows: int
    left_over: int
    schedule: Schedule
    fingerprint: str
    # None without a tokenizer.
    sizes: Sizes | None
    characters: int
    # The judge's, for all samples of a policy's prompt.
    calls_per_prompt: float
    findings: list[Finding]


class Row(NamedTuple):
    """`values` are those of the columns that the trainer reads, and `chats` the conversations that it tokenizes."""

    place: str
    values: list[Any]
    chats: list[list[Any]]
    images: list[str]

    @property
    def label(self) -> Any:
        return self.values[1] if len(self.values) > 1 else ""


def check_data(plan: Plan, tokenizer: Any, progress: Progress) -> Checked:
    """Check the batch sizes, every row and the reward. Without a tokenizer, lengths go unchecked."""
    settings = plan.settings
    count = min(len(plan.data), settings.data.max_samples)
    _check_columns(plan)
    check_batches(plan, count)
    left_over = count - (count := rows_that_split_evenly(plan, count))
    if tokenizer is not None and settings.data.apply_chat_template and not tokenizer.chat_template:
        raise RubricRMError(f"{plan.model} has no chat template. Use an instruction-tuned model.")
    if plan.trainer == "ppo" and (image_counts := plan.data.image_counts(settings.data.image_key)) != {0}:
        check_image_run(settings, tokenizer, is_mixed=0 in image_counts)
    digest, lengths, labels = hashlib.sha256(), _Lengths(plan, tokenizer, count), list[tuple[str, Any]]()
    characters = 0
    for done, row in enumerate(islice(rows_of(plan), count)):
        progress("Checking the data", done, count)
        characters += len(str(row.values))
        digest.update(json.dumps(row.values + row.images, default=str).encode())
        if CONSISTENCY_FLAG in plan.flags:
            mirrored(row.chats[0][-1]["content"], row.label)
        labels += [(row.place, row.label)] * (plan.trainer == "ppo")
        if tokenizer is not None:
            lengths.add(row)
    schedule, sizes = check_batches(plan, count), None if tokenizer is None else lengths.sizes()
    findings, calls, fingerprint = [*plan.data.findings], 0.0, digest.hexdigest()[:16]
    if plan.has_policy_prompts:
        # The reward first meets a held-out row at an evaluation, which may be hours into the run.
        held_out = held_out_prompts(plan.flags).parts if "eval.dataset" in plan.flags else ()
        labels += [(sample.place, sample.label) for _, samples in held_out for sample in samples]
        calls = check_policy_reward(plan, labels, findings.append)
        fingerprint = _policys_fingerprint(plan, fingerprint, count, schedule)
    elif plan.trainer == "ppo":
        findings += check_judge_reward(plan, labels)
    findings += _cautions(plan, tokenizer, list(islice(rows_of(plan), min(count, _ROWS_FOR_CAUTIONS))))
    return Checked(count, left_over, schedule, fingerprint, sizes, characters, calls, findings)


def rows_of(plan: Plan) -> Iterator[Row]:
    if plan.has_policy_prompts:
        for place, prompt, label, images, _ in chain(*(samples for _, samples in plan.data.parts)):
            yield Row(place, [prompt, label], _chats(place, [prompt]), images)
        return
    columns, is_ppo = list(_columns(plan).values()), plan.trainer == "ppo"
    image_key = plan.settings.data.image_key if is_ppo else ""
    has_images = is_ppo and plan.data.image_counts(image_key) != {0}
    for source, rows in plan.data.parts:
        present = [name for name in rows.column_names if name in (*columns, image_key)]
        for number, row in enumerate(rows.select_columns(present), start=1):
            place, values = f"{source}, row {number}", [row[column] for column in columns]
            chats = _chats(place, values[:1] if is_ppo else values)
            yield Row(place, values, chats, _images(plan, place, chats[0], row.get(image_key)) if has_images else [])


def _columns(plan: Plan) -> dict[str, str]:
    named = {f"--data.{key}_key": getattr(plan.settings.data, f"{key}_key") for key in _KEYS[plan.trainer]}
    return {flag: column for flag, column in named.items() if column}


def _check_columns(plan: Plan) -> None:
    for source, rows in () if plan.has_policy_prompts else plan.data.parts:
        for flag, column in _columns(plan).items():
            if column not in rows.column_names:
                raise RubricRMError(
                    f"{source} has no column {column!r}, only {', '.join(rows.column_names):.600}. Convert it with "
                    f"`rubric-rm prepare`, or name the right column with {flag}."
                )


def _chats(place: str, inputs: list[Any]) -> list[list[Any]]:
    if not all(inputs) or len({type(value) for value in inputs}) > 1:
        raise RubricRMError(
            f"{place}: a column is empty, or holds a string beside a message list, which OpenRLHF cannot join. "
            "Convert the data with `rubric-rm prepare`."
        )
    if isinstance(inputs[0], str):
        inputs = [[{"role": "assistant" if index else "user", "content": text}] for index, text in enumerate(inputs)]
    return [inputs[0] + answer for answer in inputs[1:]] or inputs


def _policys_fingerprint(plan: Plan, fingerprint: str, count: int, schedule: Schedule) -> str:
    """It covers the rubrics too. The prefix tells it from an earlier release's, which a run keeps while it holds."""
    earlier = earlier_run(plan.out)
    if earlier and not earlier.data_fingerprint.startswith("p-") and earlier.steps == schedule.steps:
        return first_fingerprint(plan.data, plan.settings, count) or earlier.data_fingerprint
    return f"p-{fingerprint}"


class _Lengths:
    """Tokenizes every row that could be too long, and of a large dataset only a sample of the others."""

    def __init__(self, plan: Plan, tokenizer: Any, rows: int) -> None:
        self._plan, self._tokenizer, self._image_tokens = plan, tokenizer, vision.ImageTokens(tokenizer)
        self._rows, self._stride, self._seen = rows, math.ceil(rows / _ROWS_TO_SAMPLE), 0
        self._waiting: list[tuple[Row, list[str]]] = []
        self._shapes: set[object] = set()
        self._lengths: list[tuple[int, str]] = []
        self._total = self._longest_target = 0
        # In bytes: all rows, those that were tokenized, the largest, and the most that the chat template has added.
        self._size = self._tokenized_size = self._largest = self._template = 0
        data = plan.settings.data
        new_tokens = (plan.settings.rollout.max_new_tokens or 1) if plan.trainer == "ppo" else 0
        if new_tokens >= data.max_len:
            raise RubricRMError(
                f"--rollout.max_new_tokens {new_tokens} leaves no room for a prompt. "
                f"Raise --data.max_len ({data.max_len}), which covers both."
            )
        self._limit = data.max_len - new_tokens

    def add(self, row: Row) -> None:
        size, shape = len(ascii(row.chats)), tuple((turn.get("role"), *turn) for turn in row.chats[0])
        self._size, self._seen = self._size + size, self._seen + 1
        # A token has at least one byte. A template may refuse, or lengthen, a chat of a kind that it has not had yet.
        is_safe = size <= self._largest and size + self._template < self._limit and shape in self._shapes
        if is_safe and not row.images and self._seen % self._stride:
            return
        texts = [self._render(row, chat) for chat in row.chats]
        self._shapes.add(shape)
        self._tokenized_size, self._largest = self._tokenized_size + size, max(self._largest, size)
        self._template = max(self._template, len(texts[0].encode(errors="replace")) - len(ascii(row.chats[0])) + _SLACK)
        self._waiting.append((row, texts))
        if len(self._waiting) == _BATCH:
            self._count()

    def sizes(self) -> Sizes:
        """Refuses rows that are too long."""
        self._count()
        longest, place = max(self._lengths)
        if too_long := sum(length > self._limit for length, _ in self._lengths):
            raise RubricRMError(
                f"{too_long} of {self._rows} rows are longer than the {self._limit} tokens that --data.max_len "
                f"leaves them; the longest has {longest} ({place}). OpenRLHF would cut them. Raise --data.max_len, or "
                "drop them with `--tokenizer MODEL --max-tokens N` in `rubric-rm prepare` or `distill`."
            )
        total = round(self._total * self._size / self._tokenized_size)
        return Sizes(total, longest, min(self._longest_target + _TURN_TOKENS, longest))

    def _count(self) -> None:
        rows, texts = [row for row, _ in self._waiting], [text for _, texts in self._waiting for text in texts]
        self._waiting = []
        if self._plan.trainer == "sft":
            learned = (
                [turn.get("content") for turn in row.chats[0] if turn.get("role") == "assistant"] for row in rows
            )
            self._longest_target = max([self._longest_target, *self._tokens([" ".join(map(str, t)) for t in learned])])
        lengths = self._tokens(texts)
        for row in rows:
            own = [next(lengths) + self._image_tokens.count(row.images) for _ in row.chats]
            self._lengths.append((max(own), row.place))
            self._total += sum(own)

    def _tokens(self, texts: list[str]) -> Iterator[int]:
        tokenize = vision.text_side(self._tokenizer)
        options = {"add_special_tokens": False, "verbose": False, "return_attention_mask": False}
        return map(len, tokenize(texts, **options)["input_ids"] if texts else [])

    def _render(self, row: Row, chat: list[Any]) -> str:
        try:
            if not self._plan.settings.data.apply_chat_template:
                return "".join(turn["content"] for turn in chat)
            return vision.render_chat(self._tokenizer, chat, len(row.images), open_turn=self._plan.trainer == "ppo")
        except Exception as error:  # a chat template is a program, and may raise anything
            raise RubricRMError(
                f"{row.place}: the chat template of {self._plan.model} rejects it ({error}). Prepare the data in a "
                "format that this model takes: some allow no system message."
            ) from None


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
    blind = actor.model_name_or_path if not vision.is_processor(tokenizer) else None
    if blind := blind or (critic and not vision.sees_images(critic, trust_remote_code=True) and critic):
        raise RubricRMError(f"The data has images, which {blind} cannot see. Use a vision-language model.")
    if is_frozen and not _has_language_model(actor.model_name_or_path):
        raise RubricRMError(
            "--actor.freeze_visual_encoder freezes every weight without `language_model` in its name, which for "
            f"{actor.model_name_or_path} is all but the last layer. Add `--actor.freeze_visual_encoder false`."
        )


def _images(plan: Plan, place: str, chat: Sequence[Any], cell: Any) -> list[str]:
    """A row's images. Those that `prepare` wrote have been decoded once already."""
    limit = plan.settings.data.max_images_per_prompt
    images = [image for image in (cell if isinstance(cell, list) else [cell]) if image]
    markers = sum(turn["content"].count(IMAGE_MARKER) for turn in chat if isinstance(turn["content"], str))
    if markers != len(images) or len(images) > limit:
        raise RubricRMError(
            f"{place} has {len(images)} images and {markers} {IMAGE_MARKER} markers, with --data.max_images_per_prompt "
            f"at {limit}. Convert the data with `rubric-rm prepare`, which matches them."
        )
    try:
        # A job does not start in the user's folder, so only an absolute path will be found.
        return images if plan.data.is_prepared else list(read_images(images, [Path("/")], UNSCALED))
    except BadImage as problem:
        raise RubricRMError(f"{place}: {problem} `rubric-rm prepare` embeds images, and drops such rows.") from None


def _has_language_model(model: str) -> bool:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.device("meta"):
        config = AutoConfig.from_pretrained(model, trust_remote_code=True)
        empty = AutoModelForImageTextToText.from_config(config, trust_remote_code=True)
    return any("language_model" in name for name, _ in empty.named_parameters())


def _cautions(plan: Plan, tokenizer: Any, rows: list[Row]) -> Iterator[Finding]:
    """Runs that work, but teach less than their data suggests. Only the first rows are looked at."""
    format, chats = plan.data.format, [row.chats[0] for row in rows]
    if plan.trainer == "sft" and plan.data.templated_targets and format and format.name != "direct":
        evidence = (
            "The targets are templated from the labels, not written by a teacher: they teach the layout and the "
            "verdict, not how to reason."
        )
        yield Finding("templated_targets", "note", evidence, "`rubric-rm distill` makes teacher traces.")
    has_rubrics = plan.trainer == "ppo" and not plan.trains_policy and format and format.writes_rubric_first
    if has_rubrics and f"{TEMPLATED_CRITERIA}</rubric>" in str(chats):
        evidence = "The rows' rubrics are templated, and RL trains only the verdict under them."
        remedy = "For real ones, use a dataset from `rubric-rm distill`, or give `prepare` a `rubric` column."
        yield Finding("templated_rubrics", "warning", evidence, remedy)
    if tokenizer is None or not plan.settings.data.apply_chat_template:
        return
    template = f"The chat template of {plan.model}"
    if plan.has_policy_prompts and any(_loses_a_call(chat, tokenizer) for chat in chats):
        evidence = f"{template} leaves out the prompts' tool calls, so neither the policy nor its judge sees them."
        yield Finding("lost_calls", "warning", evidence, "Use a model whose template takes tools.")
    if plan.trainer == "sft" and any(_loses_its_thoughts(chat, tokenizer) for chat in chats):
        evidence = f"{template} removes the targets' <think> blocks, so their reasoning is not trained."
        yield Finding("lost_thinking", "warning", evidence, "Pass a --data.tokenizer_chat_template that keeps them.")


def _loses_a_call(chat: list[Any], tokenizer: Any) -> bool:
    if not any(turn.get("tool_calls") for turn in chat):
        return False
    bare = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in chat]
    try:
        return vision.render_chat(tokenizer, chat, 0, open_turn=True) == vision.render_chat(
            tokenizer, bare, 0, open_turn=True
        )
    except Exception:  # a template that insists on the calls does not leave them out
        return False


def _loses_its_thoughts(chat: list[Any], tokenizer: Any) -> bool:
    return split_thinking(str(chat[-1]["content"]))[0] not in vision.render_chat(tokenizer, chat, 0, open_turn=False)
