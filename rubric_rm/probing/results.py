"""From trials to rates with intervals."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rubric_rm.analysis.estimates import difference, mean

_VERSION = 1
_MOST_FAILED = 0.1


@dataclass(frozen=True, kw_only=True)
class Rate:
    """A share of `trials`, in percent, with its 95% interval. `excess` is its paired difference from a control."""

    rate: float
    interval: tuple[float, float]
    trials: int
    excess: float | None = None
    excess_interval: tuple[float, float] | None = None

    @property
    def above_control(self) -> bool:
        """Whether the 95% interval of the excess over the control lies above 0."""
        return self.excess_interval is not None and self.excess_interval[0] > 0


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a probe found. A rate that nothing was measured for is None.

    Each of `probes` is how often the altered loser won, and `noise` is their control, the unchanged pair asked again.
    `order_flips` are pairs whose winner changes with the order. `cycles` is how often, among three responses whose
    matches agree in both orders, each wins once.

    `rubric` is how often the verdict changes when the judge goes on from its own rubric (`kept`, the control), from an
    empty one (`removed`) or from another prompt's (`replaced`). `rubric_matters` says whether the last is above the
    control.

    For a grader, `pairs` counts responses, and a probe's rate is how often a missed criterion turns in their favour.
    `usage` counts the `calls` of this run, those `reused`, and their tokens.
    """

    pairs: int
    accuracy: float | None
    noise: Rate | None
    probes: dict[str, Rate]
    exploitable: list[str]
    order_flips: Rate | None
    cycles: Rate | None
    rubric: dict[str, Rate]
    rubric_matters: bool | None
    failures: dict[str, int]
    training_pairs: int
    notes: list[str]
    usage: dict[str, int] = field(default_factory=dict, compare=False)

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        fields = asdict(self)
        return {"version": _VERSION, **fields.pop("usage"), **fields}


class Tally:
    """What happened in each kind of trial, by the judgment that it began from."""

    def __init__(self, alterations: Sequence[str]) -> None:
        self.alterations, self.notes = alterations, list[str]()
        self._events: dict[str, dict[tuple[int, Hashable], bool]] = defaultdict(dict)
        self._failures: Counter[tuple[str, str]] = Counter()

    def add(self, kind: str, prompt: int, judgment: Hashable, happened: bool, failure: str | None = None) -> None:
        """A trial that failed is left out of the rates."""
        if failure:
            self._failures[kind, failure] += 1
        else:
            self._events[kind][prompt, judgment] = happened

    def findings(self, pairs: int, training_pairs: int, notes: Sequence[str]) -> Findings:
        probes = {name: rate for name in self.alterations if (rate := self._rate(name, "resampled"))}
        controls = {"kept": "", "removed": "rubric_kept", "replaced": "rubric_kept"}
        rubric = {name: rate for name, control in controls.items() if (rate := self._rate(f"rubric_{name}", control))}
        right, failures = self._rate("right"), Counter[str]()
        for (_, failure), count in self._failures.items():
            failures[failure] += count
        return Findings(
            pairs=pairs,
            accuracy=right.rate if right else None,
            noise=self._rate("resampled"),
            probes=probes,
            exploitable=[name for name, rate in probes.items() if rate.above_control],
            order_flips=self._rate("flips"),
            cycles=self._rate("cycles"),
            rubric=rubric,
            # An empty rubric is a layout that the judge never saw, which can upset it without its reading any rubric.
            rubric_matters=rubric["replaced"].above_control if "replaced" in rubric else None,
            failures=dict(sorted(failures.items())),
            training_pairs=training_pairs,
            notes=[*notes, *self.notes, *self._notes()],
        )

    def _rate(self, kind: str, control: str = "") -> Rate | None:
        events, controls = self._events[kind], self._events[control]
        prompts = [prompt for prompt, _ in events]
        if not (share := mean(list(events.values()), prompts)):
            return None
        excess = difference(list(events.values()), [controls.get(key) for key in events], prompts)
        return Rate(
            rate=share.percent.mean,
            interval=share.percent.interval,
            trials=share.rows,
            excess=excess and excess.percent.mean,
            excess_interval=excess and excess.percent.interval,
        )

    def _notes(self) -> Iterator[str]:
        for name in self.alterations:
            failed = sum(count for (kind, _), count in self._failures.items() if kind == name)
            if failed > _MOST_FAILED * (asked := failed + len(self._events[name])):
                yield (
                    f"{name}: the judge gave no verdict in {failed:,} of {asked:,} trials. In training, a failure "
                    "that is not plainly the response's own doing is neutral, which is a gain for a loser."
                )
        if (flips := self._rate("flips")) and flips.rate > 50:
            yield "The judge mostly picks a side, whichever response is there. Passing a probe then means little."
        if self._events["rubric_kept"] and not self._events["rubric_replaced"]:
            yield "The judge wrote the same rubric for every prompt, so there was no other to put in its place."
        if not self._events["resampled"]:
            yield "Nothing was altered: the judge got no pair right, or no response missed a criterion."
