"""What is wrong, how we know, and what to do about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypeVar

Severity = Literal["error", "warning", "note"]
_SEVERITIES = ("error", "warning", "note")
T = TypeVar("T")


class Finding(str):
    """A sentence or two for people, which programs tell apart by `code`.

    It is a string, so findings are printed, stored and read back as plain sentences.
    """

    code: str
    severity: Severity
    evidence: str
    remedy: str

    def __new__(cls, code: str, severity: Severity, evidence: str, remedy: str = "") -> Finding:
        finding = super().__new__(cls, f"{evidence} {remedy}".strip())
        finding.code, finding.severity, finding.evidence, finding.remedy = code, severity, evidence, remedy
        return finding

    def __reduce__(self) -> tuple[type[Finding], tuple[str, ...]]:
        return Finding, (self.code, self.severity, self.evidence, self.remedy)


def apply_rules(rules: Sequence[Callable[[T], Finding | Iterable[Finding] | None]], subject: T) -> list[Finding]:
    """What the rules find in `subject`, ranked."""
    results = (rule(subject) for rule in rules)
    return ranked(each for result in results for each in ([result] if isinstance(result, Finding) else result or ()))


def ranked(findings: Iterable[Finding | None]) -> list[Finding]:
    """The first finding of each code, with errors first and otherwise in their own order."""
    found: dict[str, Finding] = {}
    for finding in filter(None, findings):
        found.setdefault(finding.code, finding)
    return sorted(found.values(), key=lambda finding: _SEVERITIES.index(finding.severity))


def listed(counts: Mapping[str, int]) -> str:
    """As in "12 tie, 3 malformed", with the commonest first."""
    return ", ".join(f"{count:,} {cause}" for cause, count in Counter(counts).most_common() if count)
