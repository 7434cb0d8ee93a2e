"""Stored files and folders that survive a crash, a second run aimed at them, and a change of release."""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError

LOCK_FILE = ".lock"
NO_SPACE = "Its disk has no space left. Free some, and run the same command again."


def check_version(place: object, found: int, known: int) -> None:
    """Refuse a stored format whose version is above the one that this release knows."""
    if found > known:
        raise RubricRMError(f"{place} was written by a newer rubric-rm. Upgrade rubric-rm to read it.")


@contextmanager
def damaged(place: object, remedy: str) -> Iterator[None]:
    """For code that reads a stored file and takes its shape on trust."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RubricRMError(f"{place} is damaged ({error!r:.200}). {remedy}") from None


def read_json(path: Path, known: int, remedy: str) -> dict[str, Any]:
    """A stored JSON object whose `version` is at most `known`."""
    with damaged(path, remedy):
        record: dict[str, Any] = json.loads(path.read_bytes())
        check_version(path, record["version"], known)
        return record


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and hold it against other processes. The system frees the lock if this process dies."""
    from filelock import FileLock, Timeout  # reward files load this module, with the standard library alone

    lock = FileLock(folder / LOCK_FILE)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise RubricRMError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise RubricRMError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RubricRMError(f"Cannot write to {error.filename or folder}. {NO_SPACE}") from None
    finally:
        lock.release()


@contextmanager
def built_aside(out: Path, should_replace: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield a folder beside `out`, which then takes its place in one step if `should_replace(folder)` says so.

    The folder's parent is for scratch files.
    """
    target = out.resolve()
    work = target.with_name(f".{target.name}.partial")
    with locked(work):
        new, replaced = work / "new", work / "replaced"
        try:
            for leftover in (new, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir()
            yield new
            if should_replace(new):
                if target.exists():
                    target.rename(replaced)
                new.rename(target)
        finally:
            if replaced.exists() and not target.exists():
                replaced.rename(target)
            shutil.rmtree(work, ignore_errors=True)


def require_movable(out: Path) -> None:
    """Refuse an existing `out` that `built_aside` could not replace."""
    if not out.is_dir():
        raise RubricRMError(f"{out} is a file. Give --out a new or empty folder.")
    if out.samefile(Path.cwd()) or out.is_mount():
        raise RubricRMError(f"{out} is the working folder or a mount point. Give --out a new folder inside it.")


def is_unused(folder: Path, *own: str) -> bool:
    """Whether `folder` holds nothing but its lock, the `own` names, and what a killed `replacing` left unfinished."""
    others = (entry for entry in folder.iterdir() if entry.name not in (LOCK_FILE, *own))
    return all(entry.match(".*.partial") and entry.is_file() for entry in others)


def is_nearly_full(folder: Path) -> bool:
    """For a library whose error does not say why a write failed."""
    return folder.is_dir() and shutil.disk_usage(folder).free < 1 << 20


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then takes the place of `path` in one step, so that no reader sees half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # reports are written without the folder's lock
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
