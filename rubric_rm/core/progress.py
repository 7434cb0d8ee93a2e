"""How long jobs tell their caller where they are, without printing."""

from collections.abc import Callable

# Called with the stage's name, the units done so far, and their total where it is known.
Progress = Callable[[str, int, int | None], None]


def no_progress(stage: str, done: int, total: int | None) -> None:
    """The default for callers that do not watch."""
