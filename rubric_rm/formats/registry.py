"""Formats by name or from a user's text file, and the record that a dataset or checkpoint keeps of its format."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import damaged, read_json
from rubric_rm.formats.base import SCALAR, Format
from rubric_rm.formats.builtin import ENTRY_POINTS, FORMATS, PARSERS, parser_named
from rubric_rm.formats.builtin.published import PUBLISHED
from rubric_rm.formats.builtin.rubric import guideline_format
from rubric_rm.formats.custom import CustomFormat, VersionOneFormat
from rubric_rm.formats.grading import criteria_format
from rubric_rm.formats.prompt_files import files_in, read_text_file, template_in

FORMAT_FILE = "judge_format.json"
_RECORD_VERSION = 1
_REMEDY = "Restore it, or delete it and pass --format."


def get_format(format: str | Format) -> Format:
    """The format that a `--format` value names.

    That is a format's name, `guideline:FILE`, `custom:PARSER:FILE`, or a dataset or model folder that records one.
    """
    if isinstance(format, Format):
        return format
    spec = str(format)
    if spec in PUBLISHED:
        raise RubricRMError(
            f"{spec} is a parser, and its prompt is not shipped. Save the published prompt, and write "
            f"custom:{spec}:FILE."
        )
    if spec == SCALAR.name:
        return SCALAR
    if spec != "guideline" and (named := parser_named(spec)):
        return named
    kind, _, setting = spec.partition(":")
    if kind == "guideline":
        if not setting:
            raise RubricRMError("The guideline format needs your rulebook. Write guideline:FILE.")
        return guideline_format(read_text_file(setting, "rulebook"))
    if kind == "criteria":
        return criteria_format(setting or "criteria")
    if kind == "custom":
        return _custom_format(setting)
    recorded = read_format(Path(spec)) if os.path.isdir(spec) else None  # noqa: PTH112 (pathlib's can raise)
    if recorded is None:
        raise RubricRMError(
            f"There is no format {spec!r:.200}. Choose one of {', '.join(FORMATS)}, criteria, guideline:FILE, "
            f"custom:PARSER:FILE, or a folder that holds {FORMAT_FILE}."
        )
    return recorded


def _custom_format(setting: str) -> Format:
    parser, _, file = setting.partition(":")
    if not parser_named(parser) or not file:
        raise RubricRMError(
            f"'custom:{setting}' needs a parser and a template. Write custom:PARSER:FILE, where PARSER is one of "
            f"{', '.join(PARSERS)}."
        )
    texts = [(read_text_file(path, "template"), Path(path).suffix.lower(), names) for path, names in files_in(file)]
    try:
        text = template_in(texts)
        return CustomFormat("custom", text, parser)
    except RubricRMError as error:
        raise RubricRMError(f"The template {file} cannot be used. {error}") from None


def write_format(format: Format, folder: Path) -> None:
    """Record `format` in a dataset or model folder, wording included."""
    record = {"version": _RECORD_VERSION, "prompt_hash": format.prompt_hash, **asdict(format)}
    (folder / FORMAT_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read_format(folder: Path) -> Format | None:
    """The format recorded in `folder`, or None where there is no record."""
    path = folder / FORMAT_FILE
    if not path.is_file():
        return None
    fields = read_json(path, _RECORD_VERSION, _REMEDY)
    del fields["version"]
    recorded_hash = fields.pop("prompt_hash", None)
    with damaged(path, _REMEDY):
        try:
            format = _rebuild(fields, recorded_hash)
        except RubricRMError as error:
            raise RubricRMError(f"{path} is damaged, or needs another package. {error}") from None
    if format.prompt_hash != recorded_hash:
        raise RubricRMError(f"{path} does not match its own prompt hash. {_REMEDY}")
    return format


def _rebuild(fields: dict[str, str], prompt_hash: str | None) -> Format:
    for key, value in fields.items():
        if not isinstance(value, str):
            raise TypeError(f"{key} is not a string")
    if fields["name"] == "custom":
        with suppress(RubricRMError):
            if (format := CustomFormat(**fields)).prompt_hash == prompt_hash:
                return format
        return VersionOneFormat(**fields)
    if fields["name"] == "criteria":
        return criteria_format(fields["mode"])
    if not (known := parser_named(fields["name"])):
        raise RubricRMError(
            f"There is no format {fields['name']:.100} here. Upgrade rubric-rm, or install on every node the package "
            f"that has it as a {ENTRY_POINTS} entry point."
        )
    return replace(known, **fields)
