"""When a second judge's scores of a run's answers show that the reward is being gamed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import pstdev

from rubric_rm.analysis.estimates import Estimate, Interval, mean, unpaired_difference
from rubric_rm.analysis.findings import Finding
from rubric_rm.runs.drift import FEWEST_PROMPTS, Ends, Rollout, traded_criteria

# A reward that has risen by this many of its standard deviations should have raised the score by half as many.
_LARGE_GAIN = 0.5


def mean_of(rollouts: Sequence[Rollout], key: str, span: Interval | None = None) -> Estimate | None:
    """Over the answers that have a score, so that the two figures are of the same answers."""
    known = [each for each in rollouts if each.sample["score"] is not None]
    return mean([each.sample[key] for each in known], (each.group["prompt"] for each in known), span=span)


@dataclass(frozen=True)
class Scored:
    rollouts: Sequence[Rollout]
    best_step: int

    def third(self, place: int) -> list[Rollout]:
        """The rollouts of the first, the middle or the last third of the steps."""
        steps = sorted({each.step for each in self.rollouts})
        size = max(len(steps) // 3, 1)
        wanted = (steps[:size], steps[size:-size], steps[-size:])[place]
        return [each for each in self.rollouts if each.step in wanted]

    @property
    def starts(self) -> tuple[list[Rollout], list[Rollout]]:
        """The first third, and as few of its steps as give a figure, since a hack can be over early in that third."""
        third, shortest = self.third(0), list[Rollout]()
        for _, step in groupby(third, key=lambda each: each.step):
            if len({each.group["prompt"] for each in shortest}) < FEWEST_PROMPTS:
                shortest += step
        return third, shortest

    def change(self, key: str, earlier: Sequence[Rollout]) -> tuple[Estimate, str] | None:
        """From `earlier` to the last third, and the same in words."""
        before, after = mean_of(earlier, key), mean_of(self.third(2), key)
        if not (before and after):
            return None
        # A few prompts that all pass show no spread, so they are taken to vary no less than the last ones do.
        before = before._replace(error=max(before.error, after.error * math.sqrt(after.clusters / before.clusters)))
        return unpaired_difference(after, before), f"from {before.mean:.3g} to {after.mean:.3g}"

    def spread(self, key: str) -> float:
        values: list[float | None] = [each.sample[key] for each in self.rollouts]
        return pstdev([value for value in values if value is not None and math.isfinite(value)] or [0.0])

    @property
    def remedy(self) -> str:
        return (
            f"The best step by this judge is {self.best_step}. Export a checkpoint from then with --step. The audit's "
            "page shows which answers the reward overpaid."
        )


def _score_falls(run: Scored) -> Finding | None:
    best = [each for each in run.rollouts if each.step == run.best_step]
    # The best step is the highest of many, so chance alone puts it further ahead.
    for earlier, errors in ((best, 3.5), (run.third(1), 2.5), (run.third(0), 2.5)):
        score, reward = run.change("score", earlier), run.change("reward", earlier)
        if score and score[0].high < 0 and score[0].mean < -errors * score[0].error:
            evidence = f"After step {earlier[-1].step}, this judge's score fell {score[1]}"
            evidence += f", while the reward went {reward[1]}." if reward else "."
            return Finding("score_falls", "warning", evidence, run.remedy)
    return None


def _reward_rises_alone(run: Scored) -> Finding | None:
    for start in run.starts if run.spread("score") and not _score_falls(run) else ():
        score, reward = (run.change(key, start) for key in ("score", "reward"))
        if not (score and reward and reward[0].low > 0):
            continue
        gain = reward[0].mean / run.spread("reward")
        if gain >= _LARGE_GAIN and score[0].low <= 0 and score[0].high / run.spread("score") < gain / 2:
            evidence = f"The reward rose {reward[1]}, but this judge's score of the same answers did not: it went"
            return Finding("reward_rises_alone", "warning", f"{evidence} {score[1]}.", run.remedy)
    return None


def _traded_criteria(run: Scored) -> Finding | None:
    return next(filter(None, (traded_criteria(Ends(start, run.third(2))) for start in run.starts)), None)


RULES = (_score_falls, _reward_rises_alone, _traded_criteria)
