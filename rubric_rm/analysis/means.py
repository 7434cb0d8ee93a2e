"""Means with 95% intervals over any number of rows. The rows of one prompt are one draw."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from rubric_rm.analysis.intervals import Estimate, share_interval
from rubric_rm.core.pair import Pair, Prompt
from rubric_rm.store.journal import scratch_database

_MOST_GROUPS = 500


class Mean(NamedTuple):
    """`score` and `interval` run from 0 to 100."""

    score: float
    interval: tuple[float, float]
    rows: int


def prompt_key(prompt: Prompt | Pair) -> int:
    return text_key("\0".join([*(text for _, text in prompt.conversation), *prompt.images]))


def text_key(text: str) -> int:
    """A hash that fits SQLite's integers."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1


class Means:
    """Values of at most 1, by group, kept on disk. Only a mean is clipped at 0, and never a value."""

    def __init__(self) -> None:
        self.database = scratch_database()
        self.database.execute("CREATE TABLE points (name, prompt, value)")

    def add(self, prompt: int, values: dict[str, float]) -> None:
        rows = [(group.encode(errors="replace"), prompt, value) for group, value in values.items()]
        self.database.executemany("INSERT INTO points VALUES (?, ?, ?)", rows)

    def result(self) -> dict[str, Mean]:
        """The groups by name. Of very many, those with the most rows."""
        self.database.execute("CREATE INDEX IF NOT EXISTS draws ON points (name, prompt, value)")
        groups = self.database.execute(
            "SELECT name, avg(value), count(*), min(value) FROM points GROUP BY name ORDER BY 3 DESC, 1 LIMIT ?",
            (_MOST_GROUPS,),
        )
        return {group[0].decode(): self._mean(*group) for group in sorted(groups)}

    def _mean(self, name: bytes, mean: float, rows: int, lowest: float) -> Mean:
        """`evaluation.intervals.estimate` for one group, from sums, with the values scaled to run from 0 to 1."""
        span = 1 - min(lowest, 0)
        draws, variance, fourth, weight = 0, 0.0, 0.0, 0.0
        for total, count in self._prompts(name):
            squared = ((total - count * mean) / rows / span) ** 2 * rows / (rows - count or rows)
            draws, variance, fourth = draws + 1, variance + squared, fourth + squared**2
            weight += (count / rows) ** 2
        witnesses = variance**2 / fourth if variance > 1e-15 else 0
        ends = share_interval(Estimate(1 - (1 - mean) / span, variance, draws, weight, witnesses))
        score, low, high = (
            min(max(figure, 0.0), 100.0) for figure in (100 * mean, *(100 - (100 - e) * span for e in ends))
        )
        return Mean(score, (low, high), rows)

    def _prompts(self, name: bytes) -> Iterator[tuple[float, int]]:
        return self.database.execute("SELECT sum(value), count(*) FROM points WHERE name = ? GROUP BY prompt", (name,))
