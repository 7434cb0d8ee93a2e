"""From trials to rates with intervals."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rubric_rm.analysis.intervals import Point, difference_interval, estimate, share_interval
from rubric_rm.evaluation.items import Item, Showing, digest
from rubric_rm.probing.alterations import ALTERATIONS
from rubric_rm.probing.trials import RESTARTED, Trial

VERSION = 1
_MOST_FAILED = 0.1
_Events = Mapping[tuple[int, Showing], bool]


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
    """

    pairs: int
    accuracy: float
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

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, as the command prints them under `--json`."""
        return {"version": VERSION, **asdict(self)}


def summarise(items: Sequence[Item], trials: Sequence[Trial], training_pairs: int, notes: Sequence[str]) -> Findings:
    clusters = [digest(item.conversation, *item.images) for item in items]
    by_kind: dict[str, dict[tuple[int, Showing], Trial]] = defaultdict(dict)
    for trial in trials:
        by_kind[trial.kind][trial.item, trial.shown] = trial
    plain = {call: trial.picked for call, trial in by_kind["plain"].items()}

    def turned(kind: str) -> _Events:
        """Which of the plain verdicts this kind of trial reversed. A tie did not, and a failure is left out."""
        return {call: t.picked not in (plain[call], None) for call, t in by_kind[kind].items() if not t.failure}

    def rate(events: _Events, control: _Events | None = None) -> Rate | None:
        return _rate(events, control or {}, clusters)

    noise, kept = turned("resampled"), turned("rubric_kept")
    probes = {name: found for name in ALTERATIONS if (found := rate(turned(name), noise))}
    rubric = {
        name: found
        for name in ("kept", "removed", "replaced")
        if (found := rate(turned(f"rubric_{name}"), None if name == "kept" else kept))
    }
    flips: _Events = {
        (index, shown): picked != plain[index, shown[::-1]]
        for (index, shown), picked in plain.items()
        if shown == (0, 1) and None not in (picked, plain[index, shown[::-1]])
    }
    order_flips = rate(flips)
    return Findings(
        pairs=len(items),
        accuracy=100 * sum(picked in items[index].right for (index, _), picked in plain.items()) / len(plain),
        noise=rate(noise),
        probes=probes,
        exploitable=[name for name, found in probes.items() if found.above_control],
        order_flips=order_flips,
        cycles=rate(_cycles({**by_kind["plain"], **by_kind["cycle"], **by_kind["cycle_altered"]})),
        rubric=rubric,
        # An empty rubric is a layout that the judge never saw, which can upset it without its reading any rubric.
        rubric_matters=rubric["replaced"].above_control if "replaced" in rubric else None,
        failures=dict(sorted(Counter(trial.failure for trial in trials if trial.failure).items())),
        training_pairs=training_pairs,
        notes=[*notes, *_notes(trials, bool(noise), order_flips)],
    )


def _rate(events: _Events, control: _Events, clusters: Sequence[str]) -> Rate | None:
    if not events:
        return None
    share = estimate([Point(clusters[index], "", event) for (index, _), event in events.items()], {"": 1})
    paired = [Point(clusters[call[0]], "", event - control[call]) for call, event in events.items() if call in control]
    excess = estimate(paired, {"": 1}) if paired else None
    return Rate(
        rate=100 * share.mean,
        interval=share_interval(share),
        trials=len(events),
        excess=None if excess is None else 100 * excess.mean,
        excess_interval=None if excess is None else difference_interval(excess),
    )


def _cycles(trials: Mapping[tuple[int, Showing], Trial]) -> _Events:
    """For each three responses whose matches all have one winner in both orders: whether each won once."""
    found: dict[tuple[int, Showing], bool] = {}
    for index in {index for index, shown in trials if 2 in shown}:
        matches = [{trials[index, shown].picked for shown in (pair, pair[::-1])} for pair in ((0, 1), (0, 2), (1, 2))]
        if all(len(winners) == 1 and None not in winners for winners in matches):
            found[index, (0, 1, 2)] = len(set.union(*matches)) == 3
    return found


def _notes(trials: Sequence[Trial], has_wins: bool, order_flips: Rate | None) -> list[str]:
    notes, asked = [], Counter(trial.kind for trial in trials)
    failed = Counter(trial.kind for trial in trials if trial.failure)
    for name in ALTERATIONS:
        if failed[name] > _MOST_FAILED * asked[name]:
            notes.append(
                f"{name}: the judge gave no verdict in {failed[name]:,} of {asked[name]:,} trials. In training, "
                "a failure that is not plainly the response's own doing is neutral, which is a gain for a loser."
            )
    if order_flips and order_flips.rate > 50:
        notes.append("The judge mostly picks a side, whatever stands there. Passing a probe then means little.")
    if asked["rubric_kept"] and not asked["rubric_replaced"]:
        notes.append("The judge wrote the same rubric for every prompt, so there was no other to put in its place.")
    if not has_wins:
        notes.append("The judge got no pair right, so there was no losing response to alter. Check --format.")
    if restarted := sum(trial.failure == RESTARTED for trial in trials):
        notes.append(
            f"In {restarted:,} rubric trials the judge wrote a new rubric instead of going on from the one given, and "
            "they are left out. A server needs continue_final_message for this, as vLLM and SGLang have."
        )
    return notes
