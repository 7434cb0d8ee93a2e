"""Judge formats. Each is one object holding a prompt, its parser and its training target."""

from rubric_rm.formats.base import Format
from rubric_rm.formats.builtin import register_format
from rubric_rm.formats.registry import get_format

__all__ = ["Format", "get_format", "register_format"]
