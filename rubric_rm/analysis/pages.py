"""What the HTML reports share. Each is one file, in which users' and models' text stays text."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterable
from functools import partial
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, FunctionLoader, StrictUndefined, Template

from rubric_rm.core.folders import replacing


def asset(package: str, name: str) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")


def template(package: str, name: str) -> Template:
    loader = FunctionLoader(partial(asset, package))
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name, globals={"style": asset(package, "report.css"), "csp_hash": _csp_hash})


def embedded_json(value: object) -> str:
    """With no "<" in it, no text can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def write_page(path: Path, parts: Iterable[str]) -> None:
    with replacing(path) as unfinished, unfinished.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(parts)


def _csp_hash(script: str) -> str:
    """By which a page's Content-Security-Policy allows this script and no other."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
