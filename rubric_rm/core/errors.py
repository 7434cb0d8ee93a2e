"""The one exception that stands for a user's mistake, and how programs report it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class RubricRMError(Exception):
    """Something the user can mend. The message names the place and the remedy, and is shown without a traceback."""

    def __str__(self) -> str:
        # Messages quote file names, cells and servers' replies.
        return printable(super().__str__())


@contextmanager
def error_at(place: object) -> Iterator[None]:
    """Put `place` before the message of a mistake that was found by code which does not know it."""
    try:
        yield
    except RubricRMError as error:
        raise RubricRMError(f"{place}: {error}") from None


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """For the hub, transformers, `datasets` and Ray, which each raise many unrelated types for a user's mistake."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise RubricRMError(f"{problem}: {reason}\n{remedy}") from None


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the program with one message, not a traceback, for a mistake, a refusal by the system, or Ctrl-C."""
    try:
        yield
    except RubricRMError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno is None:
            raise
        place = printable(f"{error.filename}: ") if error.filename else ""
        sys.exit(f"Error: {place}{error.strerror}. Check the path, its permissions and the free space, and try again.")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
