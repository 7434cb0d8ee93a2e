"""Files, globs, folders and hub ids to raw rows."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rubric_rm.core.errors import RubricRMError
from rubric_rm.readers.files.opening import file_splits, is_data_file, kind_by_name, read_file
from rubric_rm.readers.files.split_names import SPLIT_NAMES
from rubric_rm.readers.manifest import read_manifest
from rubric_rm.readers.rows import Placed, Rejection
from rubric_rm.readers.spec import Source, parse_source


class Part(NamedTuple):
    """A file, or a split of a loaded dataset. `folders` are where the paths of its images start from."""

    name: str
    read: Callable[[], Iterator[Placed | Rejection]]
    folders: tuple[Path, ...]


_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "state.json", "config.json")
OUTPUT_VERSION = 1
# The output of `label`, `rubrics` or `grade` is known by its header, and only one of its files holds the rows.
_OUTPUT_ROWS = {"labelling.json": "pairs.jsonl", "rubrics.json": "rubrics.jsonl", "grading.json": "grades.jsonl"}


def read_records(source: str, *, split: str | None = None) -> Iterator[Placed]:
    """Each raw row with its place. A row that cannot be read at all is an error."""
    for part in choose_parts(parse_source(source, split=split))[0]:
        for item in part.read():
            if isinstance(item, Rejection):
                raise RubricRMError(f"{item.place}: {item.detail} Mend or remove it.")
            yield item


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
            raise RubricRMError(
                f"{source.location} has no split {name!r}. Pass --split with one of: {', '.join(splits)}."
            )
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
    card = folder / "README.md"
    declares_files = card.is_file() and b"data_files:" in card.read_bytes()
    if source.config or declares_files or _is_saved(folder):
        return _loaded(source)
    found: dict[str, list[Part]] = {}
    for path in sorted(folder.rglob("*")):
        inside = path.relative_to(folder)
        hidden = any(part.startswith((".", "__")) for part in inside.parts)
        if not hidden and path.name not in _NOT_ROWS and is_data_file(path):
            words = re.findall(r"[a-z]+", re.sub(r"(?<=h[eo]ld)[-_ ](?=out)", "", str(inside).lower()))
            split = next((word for word in words if word in SPLIT_NAMES), "train")
            generic = path.name.lower().startswith((*SPLIT_NAMES, "data.", "data-", "dataset."))
            name = (
                (path.parent.name if len(inside.parts) > 1 and path.parent.name != "data" else source.name)
                if generic
                else None
            )
            found.setdefault(split, []).append(_part(path, source, name=name))
    if not found:
        raise RubricRMError(
            f"{folder} holds no JSON, JSON Lines, CSV, TSV, Parquet or .xlsx file. Give the data's own folder."
        )
    return found


def output_rows(folder: Path) -> Path | None:
    """The file that stands for the output folder of `label`, `rubrics` or `grade`. None for any other path."""
    for header, rows in _OUTPUT_ROWS.items():
        if command := _command_in(folder / header):
            if not (folder / rows).is_file():
                raise RubricRMError(f"{folder} is unfinished. Run the same rubric-rm {command} again to resume it.")
            return folder / rows
    return None


def _command_in(header: Path) -> str | None:
    """None where there is no such file, or the user's own data has its name."""
    if not header.is_file():
        return None
    with header.open("rb") as file:
        match = re.match(rb'\{\s*"version": (\d+),\s*"command": "([a-z]+)"', file.read(100))
    if match and int(match[1]) > OUTPUT_VERSION:
        raise RubricRMError(f"{header} was written by a newer rubric-rm. Upgrade rubric-rm to read it.")
    return match[2].decode() if match else None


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


def _rows(dataset: Any, name: str) -> Iterator[Placed]:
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
