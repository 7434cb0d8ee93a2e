"""Run the demo's stages in order, and gather what they show."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import locked
from rubric_rm.core.pair import Pair
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.demo import own_data, shop
from rubric_rm.demo.stages import Stages
from rubric_rm.evaluation import Difference, Summary, compare_runs
from rubric_rm.evaluation.store import read_evaluation
from rubric_rm.runs.history import read_metrics
from rubric_rm.runs.signs import ONE_LETTER, missing_gradient
from rubric_rm.training.installation import require_training_packages
from rubric_rm.training.launch.job import Notify
from rubric_rm.training.machine import CPU_NOTICE, choose_device, on_one_gpu

SAMPLE = Path(__file__).with_name("pairs.jsonl")
_QUICK_EVAL_PAIRS = 32


@dataclass(frozen=True)
class Example:
    """A held-out pair, and what the judge wrote about it on either side of GRPO."""

    pair: Pair
    cold_start: str
    after: str
    verdict_changed: bool


@dataclass(frozen=True)
class DemoResult:
    # The starting model (`before`), after the cold start (`cold_start`), and after GRPO (`after`).
    scores: dict[str, Summary]
    # Each later stage's paired difference from the stage before it.
    changes: dict[str, Difference]
    checkpoint: Path
    # Over all of GRPO's rollouts: the share of A among verdicts, and of cohorts whose rewards differ.
    verdict_a: float | None
    unequal_cohorts: float
    example: Example
    no_gradient: str | None

    @property
    def at_chance(self) -> bool:
        return self.scores["after"].interval[0] <= 50

    def conclusions(self) -> Iterator[str]:
        gain, picks_a = self.changes["after"], self.scores["after"].bias["picks_first"]
        if gain.significant:
            yield f"GRPO made the judge {'better' if gain.difference > 0 else 'worse'} on held-out pairs."
        else:
            yield "GRPO's change is within noise: its interval includes 0."
        if self.no_gradient:
            yield f"Warning: {self.no_gradient}"
        if picks_a is not None and (share := max(picks_a, 100 - picks_a) / 100) >= ONE_LETTER:
            yield f"The judge has collapsed: {share:.0%} of its held-out verdicts are {'A' if picks_a > 50 else 'B'}."
        if self.at_chance:
            yield "The judge is still at chance: its accuracy is not clearly above 50%."


def run_demo(
    out: Path,
    *,
    model: str,
    data: str | None = None,
    test: str | None = None,
    limit: int | None = None,
    long: bool = False,
    seed: int | None = None,
    progress: Progress = no_progress,
    notify: Notify = print,
) -> DemoResult:
    """Each stage has its own folder in `out`, and running again carries on after the stages that finished."""
    device = choose_device()
    require_training_packages(device)
    if found := next((sign for sign in ",@" if sign in str(out.resolve())), None):
        raise RubricRMError(f"OpenRLHF cannot read data from a path with {found!r} in it. Choose another --out.")
    if device == "cpu":
        notify(CPU_NOTICE)
    stages, is_shop = Stages(out, seed, progress, notify), not (data or test or long)
    if is_shop and (out / own_data.DATASET).exists():
        notify(f"{out} holds a demo with templated traces, which carries on. For the default one, use another --out.")
        is_shop = False
    if not is_shop and (out / shop.DATASET).exists():
        raise RubricRMError(f"{out} holds the default demo. Choose another --out.")
    if data is None:
        notify("Data: the sample that ships with rubric-rm. It is synthetic: a model wrote and labelled it.")
    with locked(out), on_one_gpu():
        stages.announce(1)
        if is_shop:
            dataset, recipe = out / shop.DATASET, shop.GRPO_RECIPE
            cold_start = shop.cold_start(stages, model)
        else:
            dataset, recipe = out / own_data.DATASET, "demo_long_grpo" if long else "demo_grpo"
            cold_start = own_data.cold_start(stages, model, data or str(SAMPLE), test, long=long)
            limit = limit or (None if long else _QUICK_EVAL_PAIRS)
        stages.announce(3)
        checkpoint = stages.train(recipe, "grpo", cold_start, dataset)
        stages.announce(4)
        judges: dict[str, str | Path] = {"before": model, "cold_start": cold_start, "after": checkpoint}
        scores = {name: stages.score(name, judge, test or dataset, limit) for name, judge in judges.items()}
    steps = read_metrics(out / "grpo")
    shares = [step["verdict_a"] for step in steps if step["verdict_a"] is not None]
    return DemoResult(
        scores=scores,
        changes={new: compare_runs(*map(stages.evaluation, (old, new))) for old, new in itertools.pairwise(scores)},
        checkpoint=checkpoint,
        verdict_a=fmean(shares) if shares else None,
        unequal_cohorts=1 - fmean(step["zero_variance"] for step in steps),
        example=_example(stages),
        no_gradient=missing_gradient(steps),
    )


def _example(stages: Stages) -> Example:
    """The first pair whose verdict GRPO changed, for better or worse, or else the first of all."""
    old, new = (read_evaluation(stages.evaluation(name)) for name in ("cold_start", "after"))
    calls = list(new.calls())
    changed = [call for call in calls if old.records[call].outcome != new.records[call].outcome]
    index, shown, _ = call = (changed or calls)[0]
    item = new.items[index]
    pair = replace(item.pair(shown), winner="A" if shown[0] in item.right else "B")
    return Example(pair, old.records[call].text, new.records[call].text, bool(changed))
