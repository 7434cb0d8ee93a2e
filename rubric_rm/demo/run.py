"""Run the demo's stages in order, and gather what they show."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import locked
from rubric_rm.core.options import Option, switch
from rubric_rm.core.pair import Message, Pair
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.data import Prepared, prepare
from rubric_rm.demo import shop
from rubric_rm.demo.stages import FORMAT, Stages
from rubric_rm.evaluation import Difference, Summary, compare_runs
from rubric_rm.formats.base import Format, label_of
from rubric_rm.formats.builtin.rubric import DirectFormat
from rubric_rm.runs.findings import missing_gradient
from rubric_rm.runs.folder import Stage
from rubric_rm.training.installation import require_training_packages
from rubric_rm.training.machine import CPU_NOTICE, choose_device, on_one_gpu
from rubric_rm.training.plan.model import load_tokenizer
from rubric_rm.training.plan.recipe import load_recipe

SAMPLE = Path(__file__).with_name("pairs.jsonl")
_QUICK_EVAL_PAIRS = 32
_OWN_DATASET = "data"
# With `stages.NEW_TOKENS`, this fits the recipes' --data.max_len.
_PROMPT_TOKENS = 512
_FEWEST_TRAINING_ROWS, _MOST_EPOCHS = 16, 4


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
    collapsed: str | None = None

    @property
    def at_chance(self) -> bool:
        return (self.scores["after"].interval or (0, 100))[0] <= 50

    def conclusions(self) -> Iterator[str]:
        gain = self.changes["after"]
        if gain.significant and gain.difference:
            yield f"GRPO made the judge {'better' if gain.difference > 0 else 'worse'} on held-out pairs."
        else:
            yield "GRPO's change is within noise: its interval includes 0."
        if self.no_gradient:
            yield f"Warning: {self.no_gradient}"
        if self.collapsed:
            yield self.collapsed
        if self.at_chance:
            yield "The judge is still at chance: its accuracy is not clearly above 50%."


@options.checked
def run_demo(
    out: options.ResumedOut,
    *,
    data: Annotated[
        str | None, options.data("Give preferences in any layout that `prepare` reads.", default="a synthetic task")
    ] = None,
    test: Annotated[
        str | None,
        Option(
            "SOURCE",
            "Score on these pairs, and drop the training pairs that overlap them.",
            default="a held-out part of --data",
        ),
    ] = None,
    limit: Annotated[
        int | None, options.limit("It counts the pairs that are scored.", default="all, or 32 in a short run on --data")
    ] = None,
    long: Annotated[bool, switch("Make the cold start long enough to learn from --data.")] = False,
    model: Annotated[str, options.model()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    seed: Annotated[
        int | None,
        options.seed("This covers the training and the synthetic task's rows.", default="42", least=0, most=2**31 - 1),
    ] = None,
    progress: Progress = no_progress,
    notify: Callable[[str], None] = print,
) -> DemoResult:
    """Each stage has its own folder in `out`, and running again carries on after the stages that finished."""
    device, out = choose_device(), Path(out).expanduser()
    require_training_packages(device)
    if found := next((sign for sign in ",@" if sign in str(out.resolve())), None):
        raise RubricRMError(f"OpenRLHF cannot read data from a path with {found!r} in it. Choose another --out.")
    if device == "cpu":
        notify(CPU_NOTICE)
    stages, is_shop = Stages(out, seed, progress, notify), not (data or test or long)
    if is_shop and (out / _OWN_DATASET).exists():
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
            dataset, recipe = out / _OWN_DATASET, "demo_long_grpo" if long else "demo_grpo"
            cold_start = _templated_cold_start(stages, model, data or str(SAMPLE), test, long=long)
            limit = limit or (None if long else _QUICK_EVAL_PAIRS)
        stages.announce(3)
        checkpoint = stages.train(recipe, "grpo", cold_start, dataset)
        stages.announce(4)
        judges: dict[str, str | Path] = {"before": model, "cold_start": cold_start, "after": checkpoint}
        scores = {name: stages.score(name, judge, test or dataset, limit) for name, judge in judges.items()}
    steps = (grpo := Stage.read(out / "grpo")).train
    shares = [step["verdict_a"] for step in steps if step["verdict_a"] is not None]
    return DemoResult(
        scores=scores,
        changes={new: compare_runs(*map(stages.evaluation, (old, new))) for old, new in itertools.pairwise(scores)},
        checkpoint=checkpoint,
        verdict_a=fmean(shares) if shares else None,
        unequal_cohorts=1 - fmean(step["zero_variance"] for step in steps),
        example=_example(stages),
        no_gradient=missing_gradient(grpo),
        collapsed=next((str(f) for f in scores["after"].findings if getattr(f, "code", "") == "one_letter"), None),
    )


def _example(stages: Stages) -> Example:
    """The first pair whose verdict GRPO changed, for better or worse, or else the first of all."""

    def lines(stage: str, file: str) -> list[Any]:
        return list(map(json.loads, (stages.evaluation(stage) / file).read_bytes().splitlines()))

    old, new = (
        {(line["item"], *line["shown"]): line for line in lines(stage, "judgments.jsonl")}
        for stage in ("cold_start", "after")
    )
    changed = [call for call in sorted(new) if old[call]["outcome"] != new[call]["outcome"]]
    index, first, second = call = changed[0] if changed else min(new)
    item = lines("after", "items.jsonl")[index]
    shown = item["conversation"], item["responses"][first], item["responses"][second]
    prompt, a, b = (tuple(map(Message._make, turns)) for turns in shown)
    pair = Pair(prompt, a, b, "A" if first in item["right"] else "B")
    return Example(pair, old[call]["text"], new[call]["text"], bool(changed))


class _VerdictOnly(DirectFormat):
    """The first half of the long cold start.

    Among a trace's 45 tokens the verdict is too faint for a 135M model, which stays at chance. Alone it is learned,
    and it carries over to the trace, where the same two words name the winner.
    """

    def target(self, pair: Pair) -> str:
        return f"Response {label_of(pair)}"


_VERDICT_ONLY = _VerdictOnly("direct", "Which response is better?")


def _templated_cold_start(stages: Stages, model: str, data: str, test: str | None, *, long: bool) -> Path:
    """Prepare any preferences, and train `model` on traces that are templated from their labels."""
    dataset, recipes = stages.out / _OWN_DATASET, "demo_long" if long else "demo"

    def prepared(folder: Path, format: str | Format) -> Prepared:
        return prepare(
            data,
            folder,
            format=format,
            both_orders=True,
            validation=0.1 if long else 0.2,
            tokenizer=load_tokenizer(model),
            max_tokens=_PROMPT_TOKENS,
            check_overlap=[test] if test else [],
            drop_overlap=bool(test),
            progress=stages.progress,
        )

    def fit(stage: str, start: str | Path, folder: Path) -> Path:
        return stages.train(f"{recipes}_{stage}", stage, start, folder, _epochs(f"{recipes}_{stage}", rows))

    rows = _training_rows(prepared(dataset, FORMAT), data, stages.notify)
    stages.announce(2)
    start: str | Path = model
    if long:
        prepared(stages.out / "verdict_data", _VERDICT_ONLY)
        start = fit("verdicts", model, stages.out / "verdict_data")
    return fit("sft", start, dataset)


def _epochs(recipe: str, rows: int) -> list[str]:
    """Little data is gone through several times, to take about as many steps as the recipe is meant to."""
    wanted = int(load_recipe(recipe).flags["data.max_samples"][0])
    return ["--train.max_epochs", str(min(max(wanted // rows, 1), _MOST_EPOCHS))]


def _training_rows(summary: Prepared, data: str, notify: Callable[[str], None]) -> int:
    rows, held_out = summary.splits.get("train", 0), summary.splits.get("validation", 0)
    dropped = ", ".join(f"{count} {reason}" for reason, count in summary.dropped.items()) or "none"
    notify(f"  {rows // 2} pairs to train on and {held_out // 2} held out, each in both orders. Dropped: {dropped}.")
    for warning in summary.warnings:
        notify(f"  Warning: {warning}")
    if rows < _FEWEST_TRAINING_ROWS or not held_out:
        raise RubricRMError(
            f"{data} has too few pairs of at most {_PROMPT_TOKENS} tokens to train on some and hold out others. "
            "Give --data about 20 short pairs or more, with another --out."
        )
    return rows
