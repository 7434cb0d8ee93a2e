"""What the HTML pages share. Each is one file, in which users' and models' text stays text."""

from __future__ import annotations

import base64
import hashlib
import json
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from rubric_rm.core.folders import replacing

PREVIEW_PIXELS = 400 * 400  # a page holds the images of all its rows


def write_page(path: Path, package: str, template: str, **values: Any) -> None:
    with replacing(path) as unfinished, unfinished.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(render(package, template, **values))


def render(package: str, template: str, *, script: str | None = None, **values: Any) -> Iterator[str]:
    """Fill a template of `package` that extends `base.html.j2`. Its `script` is the only one that the page may run."""
    loader = ChoiceLoader([PackageLoader(package, ""), PackageLoader(__package__, "")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    code = _asset(__package__, "browser.js") + _asset(package, script) if script else ""
    allowed = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    frame = {"style": _asset(__package__, "page.css"), "script": code, "script_hash": allowed}
    return environment.get_template(template).generate(values, frame=frame)


class PageRows:
    """The rows that a page lets its reader browse. They wait in a scratch file, and stop at `most_bytes`.

    Rows that are `wanted`, such as wrong ones, have half as much room again, so a page that is full still shows them.
    """

    def __init__(self, most_bytes: int = 20_000_000) -> None:
        self.count, self._size, self._most = 0, 0, most_bytes
        self._file = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def has_room(self, wanted: bool = False) -> bool:
        return self._size < self._most * (1.5 if wanted else 1)

    def add(self, row: Mapping[str, Any], wanted: bool = False) -> bool:
        if not self.has_room(wanted):
            return False
        # With no "<" in it, no text can end the element that holds it.
        text = json.dumps(row, separators=(",", ":")).replace("<", "\\u003c")
        self._size += self._file.write(f"{',' * bool(self.count)}{text}\n")
        self.count += 1
        return True

    def __iter__(self) -> Iterator[str]:
        self._file.seek(0)
        return iter(self._file)


def _asset(package: str, name: str) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")
