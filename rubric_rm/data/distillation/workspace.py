"""The output folder: the teachers' saved answers, the settings that they were given under, and at last the dataset."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import is_unused, write_json
from rubric_rm.readers.sources import MANIFEST_FILE

_VERSION = 2


class Workspace:
    def __init__(self, out: Path) -> None:
        self.out = out
        # Hidden, so that `datasets` takes none of it for rows, and a push leaves it behind.
        self._folder = out / ".distill"
        self._record = self._folder / "settings.json"
        self.calls = self._folder / "calls.sqlite"

    @property
    def is_first_release(self) -> bool:
        """Whether the folder was begun when only a two-stage format was shown a row's rubric."""
        return self._read()[0] == 1

    def check(self, passes: Mapping[str, Mapping[str, Any] | None]) -> None:
        """Refuse a folder with other files, or with answers that were given under other settings."""
        if self.out.exists() and not self.out.is_dir():
            raise RubricRMError(f"{self.out} is a file. Give --out a new or empty folder.")
        if self.out.exists() and not self._folder.is_dir() and not is_unused(self.out):
            raise RubricRMError(f"{self.out} holds other files. Give --out a new or empty folder.")
        changes = []
        for name, old in self._read()[1].items():
            if (new := passes.get(name)) is None:
                changes.append(f"it had a {name}")
                continue
            changes += [
                f"{key} in the {name} was {old[key]}, now {new.get(key)}" for key in old if old[key] != new.get(key)
            ]
        if changes:
            raise RubricRMError(
                f"{self.out} holds a distillation with other settings: {'; '.join(changes)}. Repeat its command to "
                f"resume it, or choose another --out, where --cache {self.calls} reuses the answers that still apply."
            )

    def bind(self, name: str, settings: Mapping[str, Any]) -> None:
        """Hold a pass to `settings` from now on. Until it has an answer, a mistyped teacher can still be corrected."""
        version, passes = self._read()
        write_json(self._record, {"version": version, "passes": {**passes, name: settings}})

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yield the folder to write the dataset in, and then move it into place, the manifest last."""
        new = self._folder / "new"
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        try:
            yield new
            (self.out / MANIFEST_FILE).unlink(missing_ok=True)
            (self.out / "data").mkdir(exist_ok=True)
            for shard in (self.out / "data").glob("train-*-of-*.parquet"):
                shard.unlink()
            for path in sorted(filter(Path.is_file, new.rglob("*")), key=lambda path: path.name == MANIFEST_FILE):
                path.replace(self.out / path.relative_to(new))
        finally:
            shutil.rmtree(new, ignore_errors=True)

    def _read(self) -> tuple[int, dict[str, dict[str, Any]]]:
        if not self._record.exists():
            return _VERSION, {}
        try:
            record = json.loads(self._record.read_bytes())
            if record["version"] > _VERSION:
                raise RubricRMError(f"{self.out} was written by a newer rubric-rm. Upgrade rubric-rm to read it.")
            return record["version"], {name: dict(settings) for name, settings in record["passes"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise RubricRMError(f"{self._record} is damaged. Delete it: the saved answers stay valid.") from None
