"""How often one system beats another, corrected by PPI++ where a random part of the rows has people's labels."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from rubric_rm.analysis.means import Means

# With fewer, the normal interval is too narrow.
FEWEST_LABELS = 20
_Z = 1.959964


@dataclass(frozen=True, kw_only=True)
class WinRate:
    """The share of `pairs` that `system` wins `against` the other, from 0 to 100, with a tie as half.

    By the `method` `judge` it is the mean of the judge's probabilities, and the interval leaves out the judge's bias.
    By `ppi++` it estimates what people would say, with `weight` (lambda) on the judge. By `labels` every row has one.
    """

    system: str
    against: str
    estimate: float
    interval: tuple[float, float]
    method: Literal["judge", "ppi++", "labels"]
    judge_alone: float
    pairs: int
    labels: int
    standard_error: float | None = None
    weight: float | None = None


class WinRateCounts:
    def __init__(self) -> None:
        self._means = Means()
        self._database = self._means.database
        self._database.execute("CREATE TABLE wins (prompt, f, y)")
        self._names: tuple[str, str] | None = None
        self.stray: tuple[str, str] | None = None  # the first names that are not the first row's two

    def add(self, prompt: int, names: tuple[str, str], judged: float | None, label: float | None) -> None:
        """`judged` and `label` are the first system's share of the win. `judged` is None where the judge failed."""
        self._names = self._names or names
        if names[0] == names[1] or self._names not in (names, names[::-1]):
            self.stray = self.stray or names
        if names != self._names:
            judged, label = (None if share is None else 1 - share for share in (judged, label))
        if not self.stray:
            self._database.execute("INSERT INTO wins VALUES (?, ?, ?)", (prompt, judged, label))

    def result(self) -> WinRate | None:
        if self.stray or not self._names or not self._one("SELECT count(f) FROM wins")[0]:
            return None
        self._database.execute("INSERT INTO points SELECT ?, prompt, f FROM wins WHERE f IS NOT NULL", (b"",))
        alone, (labels,) = self._means.result()[""], self._one("SELECT count(y) FROM wins")
        rate = WinRate(
            system=self._names[0],
            against=self._names[1],
            estimate=alone.score,
            interval=alone.interval,
            method="judge",
            judge_alone=alone.score,
            pairs=alone.rows,
            labels=int(labels),
        )
        return self._corrected(rate) if labels >= FEWEST_LABELS else rate

    def close(self) -> None:
        self._database.close()

    def _corrected(self, rate: WinRate) -> WinRate:
        """In the paper's letters: y is a person's label, f the judge's value on those n rows, and u on the others."""
        # PPI++ holds for any guess, so the rows on which the judge failed stay in, with their labels.
        self._database.execute("UPDATE wins SET f = 0.5 WHERE f IS NULL")
        pairs, mean = self._one("SELECT count(*), avg(f) FROM wins")
        rate = replace(rate, pairs=int(pairs))
        n, others = rate.labels, rate.pairs - rate.labels
        y, f, yf = self._one("SELECT avg(y), avg(f), avg(y * f) FROM wins WHERE y IS NOT NULL")
        (u,) = self._one("SELECT coalesce(avg(f), 0) FROM wins WHERE y IS NULL")
        (squares,) = self._one("SELECT sum((f - :mean) * (f - :mean)) FROM wins", mean=mean)
        scale = (1 + n / others) * squares / (rate.pairs - 1) if others else 0
        weight = min(max((yf - y * f) / scale, 0), 1) if scale > 1e-12 else 0.0
        influence = "SELECT prompt, coalesce((y - :w * f - :centre) / :n, :w * (f - :u) / :others) AS i FROM wins"
        values = {"w": weight, "centre": y - weight * f, "n": n, "u": u, "others": others}
        # By row, and by prompt. The second is usually the larger, but has nothing to go on if prompts are few.
        variance = max(
            self._one(f"SELECT sum(i * i) FROM ({rows})", **values)[0]
            for rows in (influence, f"SELECT sum(i) AS i FROM ({influence}) GROUP BY prompt")
        )
        estimate, error = weight * u + y - weight * f, math.sqrt(variance)
        # Labels that all agree with the judge show no spread, and still cannot rule out an error in about 4 / n.
        margin = max(_Z * error, 1 - 0.025 ** (1 / n))
        middle, low, high = (100 * min(max(estimate + side * margin, 0), 1) for side in (0, -1, 1))
        return replace(
            rate,
            estimate=middle,
            interval=(low, high),
            method="ppi++" if others else "labels",
            standard_error=100 * error,
            weight=weight,
        )

    def _one(self, query: str, **values: float) -> tuple[float, ...]:
        return tuple(self._database.execute(query, values).fetchone())
