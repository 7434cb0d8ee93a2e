"""The next steps that commands suggest, as they can be pasted into a shell."""

from __future__ import annotations

import os
import shlex
from itertools import count
from pathlib import Path


def shell(*words: str | Path) -> str:
    """`words` as they can be pasted into a shell."""
    return shlex.join(_spelled(word) if isinstance(word, Path) else word for word in words)


def _spelled(path: Path) -> str:
    # Quotes keep a shell from expanding "~", and a leading "-" would be read as a flag.
    text = os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises for "~nobody")
    return f"./{text}" if text.startswith("-") else text


def unused(parent: str, source: Path) -> Path:
    """A new folder in `parent` for the next step's output, named after `source`."""
    name = source.resolve().name
    paths = (Path(parent, name if number == 1 else f"{name}_{number}") for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def plan_training(recipe: str, data: Path, *flags: str | Path) -> str:
    return shell("rubric-rm", "train", recipe, *flags, "--data", data, "--out", unused("runs", data), "--dry-run")


def plan_grpo(dataset: Path, *flags: str | Path) -> str:
    from rubric_rm.readers.sources import read_manifest

    has_images = "images" in (read_manifest(dataset.expanduser()) or {}).get("columns", ())
    return plan_training("multimodal_grpo" if has_images else "grpo_one_gpu", dataset, *flags)
