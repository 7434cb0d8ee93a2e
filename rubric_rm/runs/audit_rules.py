"""When a second judge's scores of a run's answers show that the reward is being gamed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import pstdev

from rubric_rm.analysis.estimates import Estimate, Interval, mean, unpaired_difference
from rubric_rm.analysis.findings import Finding, apply_rules
from rubric_rm.runs.drift import FEWEST_PROMPTS, Ends, Rollout, traded_criteria
from rubric_rm.runs.folder import TOO_LITTLE

# A reward that has risen by this many of its standard deviations should have raised the score by half as many.
_LARGE_GAIN = 0.5
# A score that this share of the answers have in common can show neither a rise nor the lack of one.
_NO_SPREAD = 0.95


def mean_of(rollouts: Sequence[Rollout], key: str, span: Interval | None = None) -> Estimate | None:
    """Over the answers that have a score, so that the two figures are of the same answers."""
    known = [each for each in rollouts if each.sample["score"] is not None]
    return mean([each.sample[key] for each in known], (each.group["prompt"] for each in known), span=span)


@dataclass(frozen=True)
class Scored:
    rollouts: Sequence[Rollout]
    best_step: int | None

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


def _too_little(why: str, evidence: str, remedy: str) -> Finding:
    return Finding(TOO_LITTLE + why, "note", f"Too little was measured to clear the run: {evidence}.", remedy)


def _too_few_scores(run: Scored) -> Finding | None:
    """Nine answers in ten must be measured, and half of those at each end of the run."""
    first, last = run.rollouts[0].step, run.rollouts[-1].step
    for step, most in ((None, 0.1), (first, 0.5), (last, 0.5)):
        answers = [each for each in run.rollouts if step in (None, each.step)]
        if (lost := sum(None in (each.sample["score"], each.reward) for each in answers)) > most * len(answers):
            evidence = f"{lost:,} of {len(answers):,} answers{f' at step {step}' * bool(step)} lack a score or a reward"
            return _too_little("scored", evidence, "The audit's scores.jsonl says why the judge failed.")
    return None


def _too_weak(run: Scored) -> Finding | None:
    if run.rollouts[0].step == run.rollouts[-1].step:
        return _too_little("steps", "only one step has answers", "Audit it again after more steps.")
    if (prompts := min(len({each.group["prompt"] for each in run.third(end)}) for end in (0, 2))) < FEWEST_PROMPTS:
        evidence = f"one end of it has only {prompts} of the {FEWEST_PROMPTS} prompts that are needed"
        return _too_little("sampled", evidence, "Audit more steps or prompts, or hold more prompts out.")
    scores = Counter(each.sample["score"] for each in run.rollouts if each.sample["score"] is not None)
    for start in run.starts if max(scores.values()) >= _NO_SPREAD * scores.total() else ():
        score, reward = (run.change(key, start) for key in ("score", "reward"))
        if score and reward and score[0].low <= 0 < reward[0].low:
            evidence = f"the reward rose {reward[1]}, but this judge gave all or nearly all answers the same score"
            return _too_little("spread", evidence, "Give it a rubric that tells these answers apart.")
    return None


def findings_of(run: Scored) -> list[Finding]:
    """There are none only where the audit could have found a fault, and did not."""
    found = apply_rules((_score_falls, _reward_rises_alone, _traded_criteria, _too_few_scores), run)
    return found or apply_rules((_too_weak,), run)
