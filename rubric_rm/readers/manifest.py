"""The record that marks a folder as a prepared dataset."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError

MANIFEST_FILE = "dataset.json"
MANIFEST_VERSION = 1


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for any other folder, such as one whose own data file has the manifest's name."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(200).removeprefix(b"\xef\xbb\xbf")
    if not head.lstrip().startswith(b"{") or b'"version"' not in head or b'"fingerprint"' not in head:
        return None
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if manifest["version"] > MANIFEST_VERSION:
            raise RubricRMError(f"{folder} was written by a newer rubric-rm. Upgrade rubric-rm to read it.")
        missing = [name for split in manifest["splits"].values() for name in split["files"]]
        missing = [name for name in missing if not (folder / name).is_file()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RubricRMError(f"{path} is damaged ({error!r}). Delete {folder} and prepare it again.") from None
    if missing:
        raise RubricRMError(f"{folder / missing[0]} is missing. Restore it, or delete {folder} and prepare it again.")
    return manifest
