"""A dataset folder appears whole or not at all, and only its own files are replaced or pushed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import LOCK_FILE, built_aside, require_movable
from rubric_rm.formats.registry import FORMAT_FILE
from rubric_rm.hub import push_folder
from rubric_rm.readers.sources import MANIFEST_FILE, read_manifest

CARD_FILE = "README.md"
REJECTED_FILE = "rejected.jsonl"


def own_files(manifest: Mapping[str, Any]) -> set[str]:
    shards = {name for split in manifest["splits"].values() for name in split["files"]}
    return shards | {CARD_FILE, REJECTED_FILE, FORMAT_FILE, MANIFEST_FILE}


@contextmanager
def staged(out: Path, *, overwrite: bool, settings: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the folder to write a dataset in, and then make it `out`. Its parent is for scratch files.

    A dataset already at `out` stays if the new one equals it, and is otherwise replaced only with `overwrite`. Other
    files never are. `settings` are the manifest's, and let a run that is bound to differ be refused before it starts.
    """
    old = _existing(out, overwrite)
    if old and not overwrite and old.get("settings") != settings:
        raise _occupied(out)

    def should_replace(new: Path) -> bool:
        current = _existing(out, overwrite)
        if overwrite or not current:
            return True
        if current != read_manifest(new):
            raise _occupied(out)
        return False

    with built_aside(out, should_replace) as folder:
        yield folder


def _existing(out: Path, overwrite: bool) -> dict[str, Any] | None:
    if not out.exists():
        return None
    require_movable(out)
    manifest = read_manifest(out)
    if manifest is None or overwrite:
        known = {LOCK_FILE} | (own_files(manifest) | {"data"} if manifest else set())
        for path in out.rglob("*"):
            if (name := path.relative_to(out).as_posix()) not in known:
                raise RubricRMError(
                    f"{out} holds {name}, which is no part of a prepared dataset. Move it, or choose another --out."
                )
    return manifest


def _occupied(out: Path) -> RubricRMError:
    return RubricRMError(
        f"{out} already holds another dataset. Pass --overwrite to replace it, or choose another --out."
    )


def push_dataset(folder: Path | str, repo_id: str, *, private: bool = True, overwrite: bool = False) -> str:
    """Push the rows, the card and the records, and return the address. Rejected rows name local paths, so they stay."""
    folder = Path(folder)
    if (manifest := read_manifest(folder)) is None:
        raise RubricRMError(f"{folder} is not a prepared dataset. Give the sources to prepare it from.")
    published = own_files(manifest) - {REJECTED_FILE}
    present = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    others = [name.replace("[", "[[]") for name in present if name not in published]
    return push_folder(folder, repo_id, repo_type="dataset", private=private, overwrite=overwrite, ignore=others)
