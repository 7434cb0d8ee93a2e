"""A policy's prompts and labels: a view of the records that every command reads.

They are made once, where the run is started, and OpenRLHF's workers are handed the result. So the checks, a pilot and a
run on any cluster all see the same.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, time
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm.analysis.findings import Finding
from rubric_rm.core.episode import Episode, Message, to_messages
from rubric_rm.core.errors import RubricRMError, error_at
from rubric_rm.core.rubric import RUBRIC_COLUMNS, row_rubric
from rubric_rm.core.values import is_empty
from rubric_rm.policy_rewards.base import split_label, unused_rubrics, with_rubric
from rubric_rm.policy_rewards.baseline import writer_sample
from rubric_rm.readers import Rejection
from rubric_rm.readers.columns import flattened
from rubric_rm.readers.conversations import prompt_of
from rubric_rm.readers.records import Record
from rubric_rm.readers.rubrics import Guidance
from rubric_rm.readers.sources import Source, choose_parts, parse_source, written_rows
from rubric_rm.readers.views import PromptReader
from rubric_rm.runs.flags import DATA_FLAG, Flags, value_of
from rubric_rm.training.plan.dataset import UNSCALED, TrainingData, describe, open_splits, source_names
from rubric_rm.training.plan.policy import reward_name

INPUT_FLAG, LABEL_FLAG = "data.input_key", "data.label_key"
PROMPTS_FOLDER = "prompts"
_GYM_PROMPT = "responses_create_params.input"
# Our own name for the field, then verl's and NeMo Gym's.
_REFERENCE_FIELDS = ("reference", "reward_model.ground_truth", "expected_answer")
_LABEL_FIELDS: dict[str | None, tuple[str, ...]] = {"verifier": _REFERENCE_FIELDS, "criteria": RUBRIC_COLUMNS}
_TYPED_FILES = (".parquet", ".arrow")


class Sample(NamedTuple):
    """What OpenRLHF takes of one row. `prompt` is a text or a chat."""

    place: str
    prompt: Any
    label: Any
    images: list[str]
    datasource: str = "default"


def found_fields(recipe: Flags, given: Flags) -> Flags:
    """Where the data keeps its prompts and references, if that is not where we would and no flag says."""
    asked, found = {**recipe, **given}, {}
    first_rows = [_first_row(_source(name, asked)) for name in source_names(asked[DATA_FLAG["ppo"]][0])]
    references = _LABEL_FIELDS.get(reward_name(asked), _REFERENCE_FIELDS if LABEL_FLAG in recipe else ())
    for flag, names in ((INPUT_FLAG, (_GYM_PROMPT,)), (LABEL_FLAG, references)):
        # A recipe that names a column of its own means that one.
        if flag not in given and value_of(recipe, flag) in (None, "prompt", *names[:1]):
            present = (name for name in names if all(name in flattened(dict(row), [name]) for row in first_rows))
            if (name := next(present, None)) and name != value_of(asked, flag):
                found[flag] = [name]
    return found


def open_prompts(flags: Flags, sources: str, split: str | None) -> TrainingData:
    """Each source with its samples. `flags` are the run's, which name the fields and the reward."""
    findings: dict[Finding, None] = {}
    parts = [(name, list(_samples(name, split, flags, findings))) for name in source_names(sources)]
    return describe(parts, findings=tuple(findings))


def held_out_prompts(flags: Flags) -> TrainingData:
    return open_prompts(flags, flags["eval.dataset"][0], value_of(flags, "eval.split"))


def file_flags(flags: Flags) -> Flags:
    """The names of the files of samples, in place of the data's. Each source has its own, so that they can be mixed."""
    stems = {flag: stem for flag, stem in ((DATA_FLAG["ppo"], "train"), ("eval.dataset", "eval")) if flag in flags}
    counts = {flag: len(source_names(flags[flag][0])) for flag in stems}
    return {flag: [",".join(f"{stems[flag]}-{n}.jsonl" for n in range(count))] for flag, count in counts.items()}


def write_prompts(flags: Flags, folder: Path, data: TrainingData) -> None:
    """Write `data`, and the samples for evaluation if the flags name any."""
    folder.mkdir(parents=True, exist_ok=True)
    for flag, (names,) in file_flags(flags).items():
        own = held_out_prompts(flags) if flag == "eval.dataset" else data
        for name, (_, samples) in zip(names.split(","), own.parts, strict=True):
            with (folder / name).open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(sample._asdict()) + "\n" for sample in samples)


def _source(name: str, flags: Flags, split: str | None = None, **columns: str | None) -> Source:
    split, columns["images"] = split or value_of(flags, "data.prompt_split"), value_of(flags, "data.image_key")
    named = {role: column for role, column in columns.items() if column}
    return parse_source(name, named, split=None if split == "train" else split, max_pixels=UNSCALED)


def _first_row(source: Source) -> Mapping[str, Any]:
    for item in (item for part in choose_parts(source)[0] for item in part.read()):
        if isinstance(item, Rejection):
            raise RubricRMError(f"{item.place}: {item.detail} Mend or remove it.")
        return item[1]
    raise RubricRMError(f"{source.location} has no rows. Give --data a file with a prompt in each row.")


def _samples(name: str, split: str | None, flags: Flags, findings: dict[Finding, None]) -> Iterator[Sample]:
    reward, input_key, label_key = reward_name(flags), value_of(flags, INPUT_FLAG), value_of(flags, LABEL_FLAG)
    first = _first_row(_source(name, flags, split))
    # The reader finds the prompt where the usual names are not there.
    is_named = input_key not in (None, _GYM_PROMPT) and (input_key != "prompt" or input_key in first)
    for flag, key in ((INPUT_FLAG, input_key if is_named else None), (LABEL_FLAG, label_key)):
        if key and key not in (fields := flattened(dict(first), [key])):
            names = ", ".join(name for name, value in fields.items() if not isinstance(value, dict))
            raise RubricRMError(f"{name} has no column {key!r}, only {names:.600}. Name the right one with --{flag}.")
    # Giving the label's column a role keeps it out of the prompt, whatever its name.
    roles = {"prompt": input_key if is_named else None, "reference": label_key if label_key in first else None}
    source = _source(name, flags, split, **roles)
    reader = PromptReader(source, Guidance(rubrics=False, references=False, withheld=True))
    is_text_file = Path(source.location).is_file() and not source.location.endswith(_TYPED_FILES)
    written = written_rows(name) if label_key and label_key not in RUBRIC_COLUMNS and is_text_file else None
    reads_rubrics = reward in ("cohort", "baseline", "criteria", "writer", "grader") or label_key in RUBRIC_COLUMNS
    paths = [label_key] if label_key else []
    for record in reader:
        if isinstance(record, Rejection):
            raise RubricRMError(f"{record.place}: {_for_training(record.detail)} Check the row, and --{INPUT_FLAG}.")
        row, fields = record.row, flattened(record.row, paths)
        value = fields.get(label_key) if label_key else ""
        if written and (line := next(written)) and not isinstance(value, dict):
            value = flattened(json.loads(line, parse_float=_as_spelled), paths).get(paths[0])
        with error_at(record.place):
            # A base model continues its text as it stands, and a grader's chat is one that we wrote.
            is_verbatim = reward == "grader" or "data.apply_chat_template" not in flags
            prompt, label = record.entry.get("prompt") if is_verbatim else _prompt(record), _plain(value)
            if reward == "writer":
                prompt, label = writer_sample(row)
            elif reward in ("cohort", "baseline"):
                label = with_rubric(label, _plain(row_rubric(row)), row.get("principle"))
            elif reward == "criteria" and not label_key:
                label = _plain(row_rubric(row))
        if isinstance(value, datetime):
            evidence = f"{label_key} is stored as timestamps, so the judge sees dates as 2021-03-11."
            remedy = "To keep them as they were written, give --data the JSON or CSV file itself."
            findings[Finding("typed_dates", "warning", evidence, remedy)] = None
        if not reads_rubrics and any(not is_empty(fields.get(column)) for column in RUBRIC_COLUMNS):
            remedy = f"A reward file of your own can take them as --{LABEL_FLAG}."
            findings[Finding("unused_rubrics", "warning", unused_rubrics("this reward"), remedy)] = None
        yield Sample(record.place, prompt, label, list(record.prompt.images), str(row.get("datasource", "default")))
    for note in reader.notes:
        findings[Finding("reading", "note", _for_training(note))] = None


def _for_training(sentence: str) -> str:
    """The reader speaks of a judge, and of a flag that `train` does not have."""
    return sentence.replace("The judge", "The policy").replace("--column ", "SOURCE::")


def asked_turns(record: Record) -> Episode:
    """The conversation that a policy answers."""
    turns = record.prompt.conversation
    # A conversation that ends with a tool's result has not been answered yet.
    rest = record.response if record.responses else ()
    if (
        rest
        and rest[-1].role == "tool"
        and prompt_of(record.entry.fields, record.entry.layout.columns)[-1:] == rest[-1:]
    ):
        turns += rest
    # Instructions and tools share the first turn, since many templates allow one system message at most.
    system = [turn.content for turn in takewhile(lambda turn: turn.role == "system", turns)]
    return (Message("system", "\n\n".join(system)), *turns[len(system) :]) if system else turns


def _prompt(record: Record) -> Any:
    chat = to_messages(asked_turns(record), for_template=True)
    return chat[0]["content"] if [turn["role"] for turn in chat] == ["user"] else chat


def _as_spelled(number: str) -> float | str:
    """A reference of 3.10 is not one of 3.1."""
    return float(number) if repr(float(number)) == number else number


def _plain(value: Any) -> Any:
    """A label as JSON, in which a date is its ISO text."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return json.loads(json.dumps(value, default=str))
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return value if isinstance(value, str | int | float | None) else str(value)


def first_fingerprint(data: TrainingData, settings: Any, count: int) -> str | None:
    """The fingerprint that rubric-rm 0.1 recorded, which it took from the columns as `datasets` types them.

    None for NeMo Gym's requests, which it turned into other messages.
    """
    keys, rows = settings.data, list[tuple[Sample, Any]]()
    for source, samples in data.parts:
        typed: Any = ()
        with suppress(RubricRMError, KeyError):
            typed = open_splits(source, keys.prompt_split)[keys.prompt_split]
        rows += zip(samples, typed if len(typed) == len(samples) else [{}] * len(samples), strict=True)
    digest = hashlib.sha256()
    for sample, stored in islice(rows, count):
        label = [stored.get(keys.label_key, split_label(sample.label).value)] if keys.label_key else []
        images = list(filter(None, stored.get(keys.image_key) or ())) if data.is_prepared else sample.images
        digest.update(json.dumps([stored.get(keys.input_key, sample.prompt), *label, *images], default=str).encode())
    return None if keys.input_key == _GYM_PROMPT else digest.hexdigest()[:16]
