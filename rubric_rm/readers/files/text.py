"""Open a text file however it was saved: compressed or not, in UTF-8, UTF-16 or UTF-32."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rubric_rm.core.errors import RubricRMError

_COMPRESSED: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_COMPRESSED |= {b"BZh%d" % level: bz2.open for level in range(1, 10)}
# A file that names its own encoding overrides --encoding, which covers all the sources of one command.
_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_NOT_DATA = {
    b"PK\x03\x04": "is a zip archive, or no whole .xlsx workbook. Unpack it, or save the sheet as .xlsx or as CSV",
    b"\xd0\xcf\x11\xe0": "is an .xls workbook, or one with a password. Save the sheet as plain .xlsx or as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it with `zstd -d`",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`",
}


@contextmanager
def open_text(path: Path, encoding: str | None, errors: str = "strict") -> Iterator[TextIO]:
    """Line ends arrive as `\\n`. Damage found while reading is raised as a `RubricRMError`."""
    with path.open("rb") as file:
        magic = file.read(6)
    opener = next((opener for start, opener in _COMPRESSED.items() if magic.startswith(start)), open)
    try:
        with opener(path, "rb") as binary:
            head = binary.read(64)
            binary.seek(0)
            for start, problem in _NOT_DATA.items():
                if head.startswith(start):
                    raise RubricRMError(f"{path} {problem}.")
            if not encoding or json.detect_encoding(head) in _WITH_BOM:
                encoding = json.detect_encoding(head)
            with io.TextIOWrapper(binary, encoding, errors) as text:
                # The default of 8 KB makes a long line of many small reads.
                text._CHUNK_SIZE = 1 << 18  # type: ignore[attr-defined]
                yield text
    except UnicodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 10] if isinstance(error, UnicodeDecodeError) else b""
        raise RubricRMError(
            f"{path} is not in the encoding {encoding}, near {near!r}. Save it as UTF-8, or name its encoding, as in "
            f"{path.name}::encoding=cp1252 (Excel on Western Windows) or encoding=utf-16-le."
        ) from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        # gzip and bz2 report damage as an OSError that has no number. One that has is the system's.
        if getattr(error, "errno", None):
            raise
        raise RubricRMError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None
