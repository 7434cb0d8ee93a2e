"""What jobs return."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class JobResult:
    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class RunResult(JobResult):
    # `calls` were made by this run and `reused` by earlier ones, and the tokens are those of both.
    calls: int = 0
    reused: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class CallEstimate(JobResult):
    """What a dry run found: the new `calls` that the `rows` would take, and their `prompt_tokens`.

    `reused` calls are saved already. Where later calls depend on earlier replies, the real number may differ.
    """

    calls: int
    prompt_tokens: int
    reused: int
    rows: int
    notes: list[str]
