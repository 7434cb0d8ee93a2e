"""What a judge said about one pair."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from rubric_rm.core.pair import Verdict


class Failure(str, Enum):
    """Why there is no verdict. A failure is never a tie."""

    UNPARSABLE = "unparsable"
    TRUNCATED = "truncated"
    CONTEXT_OVERFLOW = "context_overflow"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"


@dataclass(frozen=True, kw_only=True)
class Judgment:
    """A verdict, a tie or a named failure, and only one of them.

    A tie has neither `verdict` nor `failure`. It comes from a grammar that can say so, or from two equal rewards.

    `flaw` names the first departure from the format's layout, such as `missing_rubric`. An output can have a flaw and
    still state one clear verdict, which is why format rate and accuracy are separate figures.
    """

    verdict: Verdict | None = None
    failure: Failure | None = None
    flaw: str | None = None
    rubric: str = ""
    reasoning: str = ""
    text: str = ""
    tie: bool = False

    def __post_init__(self) -> None:
        if (self.verdict is not None) + (self.failure is not None) + self.tie != 1:
            raise ValueError("A judgment holds either a verdict or a failure, or else tie=True.")
        if self.verdict not in ("A", "B", None):
            raise ValueError(f"A verdict is 'A' or 'B', not {self.verdict!r}. Else give tie=True, or a failure.")

    @property
    def well_formed(self) -> bool:
        """Whether the output has a verdict, and no flaw in its layout."""
        return self.failure is None and self.flaw is None
