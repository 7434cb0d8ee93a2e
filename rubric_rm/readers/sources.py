"""A source as users write it, `LOCATION` or `LOCATION::key=value,key=value`, and the files or splits that it names."""

from __future__ import annotations

import codecs
import glob
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from rubric_rm.core.criterion import Pitfalls
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import check_version, damaged
from rubric_rm.readers.columns import ROLES
from rubric_rm.readers.opening import file_splits, is_data_file, kind_by_name, read_file
from rubric_rm.readers.rollouts import read_groups, saved_steps
from rubric_rm.readers.rows import DECIMAL_MARKS, SPLIT_NAMES, Placed, Rejection, readable
from rubric_rm.readers.rows import HELD_OUT as HELD_OUT

TEXT_OPTIONS = ("split", "config", "revision", "encoding", "labels", "decimal", "pitfalls")
# The record that marks a folder as a prepared dataset.
MANIFEST_FILE, MANIFEST_VERSION = "dataset.json", 1
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")
_OWN_RECORDS = ("grader_data.json", "judge_format.json")
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "state.json", "config.json")
OUTPUT_VERSION = 1
# A command's output is known by its header, and only one of its files holds the rows.
_OUTPUT_ROWS = {"labelling.json": "pairs.jsonl", "rubrics.json": "rubrics.jsonl", "grading.json": "grades.jsonl"}
_OUTPUT_ROWS["answering.json"] = "answers.jsonl"
_HELD_OUT_NAME = re.compile(rf"(?<![a-z])(?:{'|'.join(HELD_OUT)}|h[eo]ld.?out)(?![a-z])|.*bench.*|llmbar")
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d{1,15})?", re.ASCII)


@dataclass(frozen=True)
class Source:
    """Where rows come from and how to read them. `count` and `share` say how much of it goes into a mix."""

    location: str
    split: str | None = None
    config: str | None = None
    revision: str | None = None
    encoding: str | None = None
    labels: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    count: int | None = None
    share: float | None = None
    max_pixels: int | None = None
    decimal: str | None = None
    pitfalls: Pitfalls = "faults"

    @property
    def is_local(self) -> bool:
        return os.path.exists(self.location) or any(sign in self.location for sign in "*?[")  # noqa: PTH110

    @property
    def name(self) -> str:
        """A name that is safe to publish: a hub id, or the end of a path or a glob."""
        if not self.is_local:
            return self.location
        path = Path(self.location).resolve()
        return path.name if path.exists() else f"{path.parent.name}/{path.name}"


class Part(NamedTuple):
    """A file, or a split of a loaded dataset. `folders` are where the paths of its images start from."""

    name: str
    read: Callable[..., Iterator[Placed | Rejection]]
    folders: tuple[Path, ...]


def parse_source(text: str | os.PathLike[str], columns: Mapping[str, str] | None = None, **options: Any) -> Source:
    """Options written after `::` take the place of those passed here, and both take that of a folder's own."""
    location, written = os.path.expanduser(text), ""  # noqa: PTH111
    if "::" in location and not os.path.exists(location):  # noqa: PTH110
        location, _, written = location.rpartition("::")
    if not location:
        raise RubricRMError("The source is an empty string. Give a file, a folder, a glob or a hub id.")
    recorded = recorded_reading(location)
    columns = {**recorded.pop("columns", {}), **(columns or {})}
    options |= {key: value for key, value in recorded.items() if not options.get(key)}
    for option in filter(None, written.split(",")):
        key, equals, value = (part.strip() for part in option.partition("="))
        if equals and key in TEXT_OPTIONS:
            options[key] = value
        elif equals and key in ("count", "weight", "max_pixels"):
            options["share" if key == "weight" else key] = _amount(key, value, location)
        elif equals and key in ROLES:
            columns[key] = value
        else:
            raise RubricRMError(
                f"{location}: {option!r} is not a source option. Write KEY=VALUE, where KEY is count, weight, "
                f"max_pixels, {', '.join(TEXT_OPTIONS)} or a column's role ({', '.join(ROLES)})."
            )
    for role in columns.keys() - set(ROLES):
        raise RubricRMError(f"--column {role}=... names no role. Use one of {', '.join(ROLES)}.")
    source = replace(Source(location, columns=columns), **options)
    if source.decimal not in (None, *DECIMAL_MARKS):
        raise RubricRMError(f"{location}: decimal is {source.decimal!r}. Give {' or '.join(DECIMAL_MARKS)}.")
    if source.pitfalls not in get_args(Pitfalls):
        raise RubricRMError(f"--pitfalls is {source.pitfalls!r}. Give {' or '.join(get_args(Pitfalls))}.")
    try:
        codecs.lookup(source.encoding or "utf-8")
    except LookupError:
        raise RubricRMError(f"There is no encoding {source.encoding!r}. Give one such as cp1252 or gbk.") from None
    return source


def reading_of(source: Source) -> dict[str, Any]:
    """What a copy of the rows with new rubrics has to be read by. A reference is shown only to those who ask for it."""
    columns = {role: name for role, name in source.columns.items() if role not in ("rubric", "reference")}
    return {"columns": columns, "labels": source.labels, "decimal": source.decimal}


def recorded_reading(location: str) -> dict[str, Any]:
    """The `reading_of` the source whose rows `rubrics` has copied to `location`."""
    path = Path(location)
    if not _command_in(header := (path.parent if path.name == "rubrics.jsonl" else path) / "rubrics.json"):
        return {}
    with damaged(header, "Run rubric-rm rubrics again, with a new --out."):
        return dict(json.loads(header.read_bytes()).get("reading", {}))


def _amount(key: str, value: str, location: str) -> float:
    try:
        amount = float(value) if key == "weight" else int(value)
    except ValueError:
        amount = 0
    if not 0 < amount < math.inf:
        kind = "number" if key == "weight" else "whole number"
        raise RubricRMError(f"{location}: {key} is {value!r}. Give a {kind} above 0.")
    return amount


def read_records(source: str, *, split: str | None = None) -> Iterator[Placed]:
    """Each raw row with its place. A row that cannot be read at all is an error."""
    return (readable(item) for part in choose_parts(parse_source(source, split=split))[0] for item in part.read())


def written_rows(location: str) -> Iterator[str]:
    """Each row of a file as JSON text, for a policy's labels, which must reach the reward as they were written.

    Numbers in JSON keep their spelling. A table's cells are text, except in a column of nothing but plain numbers.
    """
    parts = choose_parts(source := parse_source(location))[0]
    rows = [readable(item)[1] for part in parts for item in part.read(parse_float=_Spelled)]
    for name in rows[0] if rows and kind_by_name(Path(source.location)) == "table" else ():
        if all(_PLAIN_NUMBER.fullmatch(row[name]) and repr(json.loads(row[name])) == row[name] for row in rows):
            for row in rows:
                row[name] = _Spelled(row[name])
    return map(_as_written, rows)


class _Spelled(str):
    """A number as its file spells it."""


def _as_written(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(key)}: {_as_written(cell)}' for key, cell in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_written, value))}]"
    return value if isinstance(value, _Spelled) else json.dumps(value, default=str)


def list_splits(source: str) -> list[str]:
    """The names that `split` accepts. A plain file or a glob has the one split `train`."""
    return list(splits_of(parse_source(source)))


def choose_parts(source: Source) -> tuple[list[Part], list[str]]:
    """The parts of the split asked for (`a+b` and `all` join several), and the names of the splits left unread."""
    splits = splits_of(source)
    wanted = source.split or (next(iter(splits)) if len(splits) == 1 else "train")
    names = list(splits) if wanted == "all" else wanted.split("+")
    for name in names:
        if name not in splits:
            known = ", ".join(splits)
            raise RubricRMError(f"{source.location} has no split {name!r}. Pass --split with one of: {known}.")
    return [part for name in names for part in splits[name]], [name for name in splits if name not in names]


def splits_of(source: Source) -> dict[str, list[Part]]:
    path = Path(source.location)
    if not source.is_local:
        if not _HUB_ID.fullmatch(source.location) or kind_by_name(path):
            raise RubricRMError(f"{path} does not exist. Give a file, a folder, a glob or a hub id such as OWNER/NAME.")
        return _loaded(source)
    if source.revision:
        raise RubricRMError(
            f"{path} is local, so it has no revision. Write that option after a hub id: ID::revision=R."
        )
    if path.is_dir():
        return _folder(path, source)
    if source.config:
        raise RubricRMError(f"{path} is a file, so it has no config. Write that option after a hub id: ID::config=C.")
    if path.exists():
        keys = file_splits(path, source.encoding)
        return {key: [_part(path, source, key)] for key in keys} or {"train": [_part(path, source)]}
    matches = [Path(name) for name in sorted(glob.glob(source.location, recursive=True))]  # noqa: PTH207
    if not (parts := [_part(match, source) for match in matches if match.is_file()]):
        raise RubricRMError(f"No file matches {source.location}. Check the pattern and the working folder.")
    return {"train": parts}


def _part(path: Path, source: Source, key: str | None = None, name: str | None = None) -> Part:
    stem = re.sub(r"(?i)(-\d{5}-of-\d{5})?(\.(jsonl?|ndjson|csv|tsv|xls[xm]|parquet|arrow|gz|bz2|xz))+$", "", path.name)
    root = [Path(source.location)] if Path(source.location).is_dir() else []
    return Part(name or stem, partial(read_file, path, source.encoding, key), (path.parent, *root, Path()))


def _folder(folder: Path, source: Source) -> dict[str, list[Part]]:
    if manifest := read_manifest(folder):
        splits = manifest["splits"].items()
        return {name: [_part(folder / file, source) for file in split["files"]] for name, split in splits}
    if rows := output_rows(folder):
        return {"train": [_part(rows, source, name=source.name)]}
    if steps := saved_steps(folder):
        parts = {step: [Part(step, partial(read_groups, path, step), ())] for step, path in steps.items()}
        if source.split in (None, "train", "all"):
            return {"train": [part for [part] in parts.values()]}
        # A long run's other steps are not worth a note each.
        asked = (source.split or "").split("+")
        return {step: parts[step] for step in asked} if parts.keys() >= set(asked) else parts
    card = folder / "README.md"
    declares_files = card.is_file() and b"data_files:" in card.read_bytes()
    if source.config or declares_files or _is_saved(folder):
        return _loaded(source)
    found: dict[str, list[Part]] = {}
    shown = [
        path
        for path in sorted(folder.rglob("*"))
        if not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
    ]
    # An --out inside the data's folder must not become data when the command is repeated.
    outputs = {path.parent for path in shown if path.parent != folder and _marks_output(path)}
    for path in shown:
        inside = path.relative_to(folder)
        if outputs.isdisjoint(path.parents) and path.name not in (*_NOT_ROWS, *_OWN_RECORDS) and is_data_file(path):
            words = re.findall(r"[a-z]+", re.sub(r"(?<=h[eo]ld)[-_ ](?=out)", "", str(inside).lower()))
            split = next((word for word in words if word in SPLIT_NAMES), "train")
            generic = path.name.lower().startswith((*SPLIT_NAMES, "data.", "data-", "dataset."))
            owner = path.parent.name if len(inside.parts) > 1 and path.parent.name != "data" else source.name
            found.setdefault(split, []).append(_part(path, source, name=owner if generic else None))
    if outputs and not found:
        raise RubricRMError(f"{folder} holds only what commands wrote. Name each folder, such as {min(outputs)}.")
    if not found:
        raise RubricRMError(
            f"{folder} holds no JSON, JSON Lines, CSV, TSV, Parquet or .xlsx file. Give the data's own folder."
        )
    return found


def output_rows(folder: Path) -> Path | None:
    """The file that stands for the output folder of a command. None for any other path."""
    for header, rows in _OUTPUT_ROWS.items():
        if command := _command_in(folder / header):
            if not (folder / rows).is_file():
                raise RubricRMError(f"{folder} is unfinished. Run the same rubric-rm {command} again to resume it.")
            return folder / rows
    return None


def _command_in(header: Path) -> str | None:
    """None where there is no such file, or the user's own data has its name."""
    if not os.path.isfile(header):  # noqa: PTH113 (pathlib's raises for a name that is too long)
        return None
    if match := _header_in(header):
        check_version(header, int(match[1]), OUTPUT_VERSION)
    return match[2].decode() if match else None


def _marks_output(path: Path) -> bool:
    if path.suffix != ".json" or not path.is_file():
        return False
    is_manifest = path.name == MANIFEST_FILE and read_manifest(path.parent)
    return bool(is_manifest or path.name == "grader_data.json" or _header_in(path))


def _header_in(path: Path) -> re.Match[bytes] | None:
    with path.open("rb") as file:
        return re.match(rb'\{\s*"version": (\d+),\s*"command": "([a-z]+)"', file.read(100))


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """A prepared dataset's record. None for any other folder, such as one whose own data file has that name."""
    if not (path := folder / MANIFEST_FILE).is_file():
        return None
    with path.open("rb") as file:
        head = file.read(200).removeprefix(b"\xef\xbb\xbf")
    if not head.lstrip().startswith(b"{") or b'"version"' not in head or b'"fingerprint"' not in head:
        return None
    with damaged(path, f"Delete {folder} and prepare it again."):
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        check_version(folder, manifest["version"], MANIFEST_VERSION)
        files = [folder / name for split in manifest["splits"].values() for name in split["files"]]
    if missing := next((file for file in files if not file.is_file()), None):
        raise RubricRMError(f"{missing} is missing. Restore it, or delete {folder} and prepare it again.")
    return manifest


def says_held_out(name: str) -> bool:
    """Whether a word of `name` does, and none says training."""
    return not re.search(r"(?<![a-z])train", name.lower()) and bool(_HELD_OUT_NAME.search(name.lower()))


def is_held_out_folder(name: str) -> bool:
    """A folder such as `test_run` is not about the data, so here the whole name must say it."""
    return bool(_HELD_OUT_NAME.fullmatch(name.lower()))


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all((folder / name).is_file() for name in _NOT_ROWS[::2])


def _loaded(source: Source) -> dict[str, list[Part]]:
    """What only `datasets` knows how to open."""
    # Otherwise each load reports itself to a download counter.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    try:
        if _is_saved(Path(source.location)):
            loaded = datasets.load_from_disk(source.location)
        else:
            loaded = datasets.load_dataset(source.location, source.config, revision=source.revision)
    except Exception as error:  # The library passes on errors of many kinds from the network and from each file type.
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        if source.is_local:
            raise RubricRMError(f"Cannot load {source.location}: {cause} Check it, or give its data files.") from None
        raise RubricRMError(
            f"{source.location} is not a local path, and loading it from the Hub failed: {cause} Check the name, "
            "config and revision and the network, and set HF_TOKEN for a private or gated set."
        ) from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    # A row from the Hub must not be able to put one of this machine's files into a dataset.
    folders = (Path(source.location), Path()) if source.is_local else ()
    return {
        str(name): [Part(source.name, partial(_rows, dataset, f"{source.location}, {name}"), folders)]
        for name, dataset in splits.items()
    }


def _rows(dataset: Any, name: str, parse_float: object = None) -> Iterator[Placed]:
    """Images stay as files' bytes: one that `datasets` could not decode would end the whole pass."""
    import datasets

    pictured = []
    for column, feature in dataset.features.items():
        if isinstance(getattr(feature, "feature", feature), datasets.Image):
            plain = datasets.Image(decode=False)
            dataset = dataset.cast_column(column, datasets.List(plain) if hasattr(feature, "feature") else plain)
            pictured.append(column)
    number = 0
    for batch in dataset.with_format(None).iter(16 if pictured else 256):
        batch.update({column: list(map(_from_cache, batch[column])) for column in pictured})
        for cells in zip(*batch.values(), strict=True):
            number += 1
            yield f"{name}, row {number}", dict(zip(batch, cells, strict=True))


def _from_cache(cell: Any) -> Any:
    """An image folder on the Hub gives the paths of its downloads, and those may be read."""
    from datasets.config import HF_DATASETS_CACHE
    from huggingface_hub.constants import HF_HUB_CACHE

    if isinstance(cell, list):
        return list(map(_from_cache, cell))
    if cell and not cell["bytes"] and cell["path"] and os.path.isfile(cell["path"]):  # noqa: PTH113
        path = Path(cell["path"]).resolve()
        if any(path.is_relative_to(Path(cache).resolve()) for cache in (HF_HUB_CACHE, HF_DATASETS_CACHE)):
            return path.read_bytes()
    return cell
