"""A policy's prompts and labels, read alike by the preflight and inside OpenRLHF.

`datasets` gives each column one type, so "2021-03-11" would become a timestamp, "007" in a CSV file 7, and 1 beside 2.5
a float. A file's rows therefore travel as their own text, in one column, until their fields are picked.
"""

from __future__ import annotations

import csv
import filecmp
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time
from functools import cache
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.rubric import row_rubric
from rubric_rm.rewards.files import COHORT_AGENT, shipped_name, shipped_reward_files

_Call = Callable[..., Any]
WRITTEN_COLUMN = "rubric_rm_row"
TEXT_SUFFIXES = (".json", ".jsonl", ".csv")
GYM_PROMPT = "responses_create_params.input"
MISSING = object()
_BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d{1,15})?", re.ASCII)


def load_as_written(load: _Call, _: None, args: Any, kwargs: Any) -> Any:
    import datasets

    if (file := Path(kwargs.get("data_files") or "")).suffix not in TEXT_SUFFIXES:
        return load(*args, **kwargs)
    return datasets.Dataset.from_dict({WRITTEN_COLUMN: written_rows(file)})


def pick_fields(init: _Call, dataset: Any, args: Any, kwargs: Any) -> None:
    rows, tokenizer, strategy, *rest = args
    keys, labels = strategy.args.data, []

    def picked() -> Iterator[dict[str, Any]]:
        for row in rows:
            prompt, label = policy_sample(row, strategy.args)
            labels.append(label)
            yield {**as_written(row), keys.label_key: label, keys.input_key: prompt}

    init(list(picked()), tokenizer, strategy, *rest, **kwargs)
    dataset.labels = labels  # a run that names no label column may still have a rubric to pass on


@cache
def reward_name(reward: str | None) -> str | None:
    """Which shipped reward this is: by its name, its path or, for a copy such as a cluster is sent, its content."""
    if (name := shipped_name(reward)) or not (reward and reward.endswith(".py") and Path(reward).is_file()):
        return name
    files = {**shipped_reward_files(), "cohort": COHORT_AGENT}
    return next((name for name, file in files.items() if filecmp.cmp(file, reward, shallow=False)), None)


def reward_of(settings: Any) -> str | None:
    """Which shipped reward OpenRLHF's arguments name."""
    urls = settings.reward.remote_url or [None]
    return reward_name(settings.train.agent_func_path or (urls if isinstance(urls, str) else urls[0]))


def policy_sample(stored: Mapping[str, Any], settings: Any) -> tuple[Any, Any]:
    """The prompt that the model is given for a row, and the label that the reward is. `settings` are OpenRLHF's."""
    from rubric_rm.policy_rewards.base import with_rubric
    from rubric_rm.policy_rewards.baseline import writer_sample

    keys, reward = settings.data, reward_of(settings)
    if reward == "writer":
        return writer_sample(as_written(stored))
    row = with_fields(stored, keys.input_key, keys.label_key)
    label = row[keys.label_key] if keys.label_key else ""
    if reward in ("cohort", "baseline"):
        label = with_rubric(label, _label(row_rubric(row)))
    elif reward == "criteria" and not keys.label_key:
        label = _label(row_rubric(row))
    return row[keys.input_key], label


def written_rows(path: Path) -> list[str]:
    """Each row of a JSON, JSON Lines or CSV file, as JSON."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        return _table_rows(text) if path.suffix == ".csv" else list(_json_rows(text))
    except UnicodeError:
        raise RubricRMError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise RubricRMError(f"Cannot read {path}: {error}. Mend the file there.") from None


def as_written(row: Mapping[str, Any]) -> Mapping[str, Any]:
    written = row.get(WRITTEN_COLUMN)
    return json.loads(written, parse_float=_Number) if written else row


def field(row: Mapping[str, Any], key: str) -> Any:
    """The column `key`, or else what its dots lead to through objects and lists. MISSING if there is neither."""
    if key in row:
        return row[key]
    value: Any = row
    for name in key.split("."):
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, Mapping) and name in value:
            value = value[name]
        else:
            return MISSING
    return value


def field_names(row: Mapping[str, Any]) -> Iterator[str]:
    for name, value in row.items():
        yield from (f"{name}.{inner}" for inner in field_names(value)) if isinstance(value, Mapping) else [name]


def with_fields(stored: Mapping[str, Any], input_key: str, label_key: str | None) -> dict[str, Any]:
    """The row, with the prompt as a chat template takes it under `input_key`, and the label under `label_key`."""
    row = as_written(stored)
    if field(row, input_key) is MISSING:
        names = ", ".join(field_names(row))
        raise RubricRMError(f"A row has no {input_key!r}, only {names:.400}. Name its prompt with --data.input_key.")
    label = {label_key: _label(field(row, label_key))} if label_key else {}
    return {**row, **label, input_key: _prompt(row, input_key)}


def _prompt(row: Mapping[str, Any], key: str) -> Any:
    if (
        key in (GYM_PROMPT, GYM_PROMPT.partition(".")[0])
        and GYM_PROMPT not in row
        and field(row, GYM_PROMPT) is not MISSING
    ):
        return _gym_prompt(row["responses_create_params"])
    if isinstance(value := field(row, key), Mapping):
        names = ", ".join(f"{key}.{name}" for name in field_names(value))
        raise RubricRMError(f"{key} is an object, not a prompt. Give --data.input_key one of {names:.400}.")
    if isinstance(value, list):
        from rubric_rm.policy_rewards.turns import chat_messages

        return chat_messages(value)
    return value if value is None else str(_label(value))


def _gym_prompt(request: Mapping[str, Any]) -> list[Any]:
    """The request's instructions and tools lead its system turn, since OpenRLHF gives a template messages alone."""
    from rubric_rm.core.messages import tools_turn
    from rubric_rm.policy_rewards.turns import chat_messages

    items = request["input"]
    messages = chat_messages(items if isinstance(items, list) else [{"role": "user", "content": items}])
    if not messages or not all(isinstance(message, Mapping) and message.get("role") for message in messages):
        raise RubricRMError(
            f"{GYM_PROMPT} is {items!r:.100}. Give a text, or messages, function calls and their outputs."
        )
    messages = [{**message, "role": "system"} if message["role"] == "developer" else message for message in messages]
    system = [request.get("instructions"), *(turn.content for turn in tools_turn(request.get("tools")))]
    if messages[0]["role"] == "system" and isinstance(messages[0].get("content"), str):
        system.append(messages.pop(0)["content"])
    text = "\n\n".join(map(str, filter(None, system)))
    return [{"role": "system", "content": text}, *messages] if text else messages


class _Number(float):
    """A JSON number that remembers how it was spelled."""

    def __init__(self, text: str) -> None:
        self.text = text


def _label(value: Any) -> Any:
    """A number stays one where that loses nothing. A date, as Parquet can hold, becomes its ISO text."""
    if isinstance(value, list):
        return list(map(_label, value))
    if isinstance(value, Mapping):
        return json.loads(json.dumps(value, default=str))
    if isinstance(value, _Number):
        return float(value) if repr(float(value)) == value.text else value.text
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return str(value) if isinstance(value, date | time) else None if value is MISSING else value


def _json_rows(text: str) -> Iterator[str]:
    """The objects of an array, or one after another."""
    decoder, end = json.JSONDecoder(), 0
    while (between := _BETWEEN_ROWS.match(text, end)) and (start := between.end()) < len(text):
        row, end = decoder.raw_decode(text, start)
        if not isinstance(row, dict):
            raise json.JSONDecodeError("Expecting an object for each row", text, start)
        yield text[start:end]


def _table_rows(text: str) -> list[str]:
    """Cells are text, except in a column of nothing but plainly written numbers."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header, *rows = list(filter(None, csv.reader(io.StringIO(text, newline=""), strict=True))) or [[]]
    for number, cells in enumerate(rows, 1):
        if len(cells) != len(header):
            raise ValueError(f"row {number} has {len(cells)} cells under {len(header)} headings")

    def is_number(cell: str) -> bool:
        return bool(_NUMBER.fullmatch(cell)) and repr(json.loads(cell)) == cell

    columns = [
        list(map(json.loads, cells)) if all(map(is_number, cells)) else cells for cells in zip(*rows, strict=True)
    ]
    return [json.dumps(dict(zip(header, cells, strict=True))) for cells in zip(*columns, strict=True)]
