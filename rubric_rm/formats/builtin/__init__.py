"""The formats that ship with the package, and those that other packages add.

Every process finds an added format by its entry point, Ray's workers included.
"""

from __future__ import annotations

import re
from dataclasses import asdict

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.formats.base import Format
from rubric_rm.formats.builtin.evidence import CLASSIFY, EVIDENCE
from rubric_rm.formats.builtin.genrm import GENRM, GENRM_CHAT, NEMOTRON_GENRM
from rubric_rm.formats.builtin.published import PUBLISHED
from rubric_rm.formats.builtin.rubric import (
    DIRECT,
    REASONING,
    RUBRIC,
    RUBRIC_COMPACT,
    SHARED_RUBRIC,
    SHARED_RUBRIC_COMPACT,
    guideline_format,
)

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        RUBRIC,
        RUBRIC_COMPACT,
        SHARED_RUBRIC,
        SHARED_RUBRIC_COMPACT,
        EVIDENCE,
        CLASSIFY,
        REASONING,
        DIRECT,
        GENRM,
        GENRM_CHAT,
        NEMOTRON_GENRM,
    )
}
# Reading an output takes no rulebook, so a reward file or a custom format can do without one.
PARSERS: dict[str, Format] = {**FORMATS, "guideline": guideline_format(""), **PUBLISHED}


ENTRY_POINTS = "rubric_rm.formats"
_NAME = re.compile(r"[\w-]+")


def register_format(format: Format) -> Format:
    """Make `format` known by its name in this process, and return it."""
    if not isinstance(format, Format) or not all(isinstance(value, str) for value in asdict(format).values()):
        raise RubricRMError(
            f"{format!r:.100} cannot be stored. Register an instance of a Format whose fields are text."
        )
    if not _NAME.fullmatch(format.name) or format.name == "custom" or PARSERS.get(format.name, format) != format:
        raise RubricRMError(f"The format name {format.name!r} is taken, or is not one word. Choose another.")
    for pair in (example := Pair.of("What is two plus two?", "Four.", "Five.", "A"), example.swapped()):
        if (read := format.parse(format.target(pair))).verdict != pair.winner or read.flaw:
            raise RubricRMError(f"The format {format.name} misreads its own target for {pair.winner}. Mend its parse.")
    PARSERS[format.name] = format
    return format


def parser_named(name: str) -> Format | None:
    """An entry point names a format, or a module that registers it. Only the one that is asked for is loaded."""
    if name not in PARSERS and _NAME.fullmatch(name):
        from importlib.metadata import entry_points  # as slow to import as all the rest of a reward file

        for entry in entry_points(group=ENTRY_POINTS, name=name):
            try:
                loaded = entry.load()
            except Exception as error:  # another package's code
                raise RubricRMError(f"The format {name} fails to load from {entry.value}: {error!r:.300}") from error
            if isinstance(loaded, Format):
                register_format(loaded)
            if name not in PARSERS:
                raise RubricRMError(f"The entry point {entry.value} must give a Format instance whose name is {name}.")
    return PARSERS.get(name)
