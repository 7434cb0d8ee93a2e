"""The demo's cold start on any preferences, from traces that are templated from their labels."""

from __future__ import annotations

from pathlib import Path

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair
from rubric_rm.data import Prepared, prepare
from rubric_rm.demo.stages import FORMAT, Stages
from rubric_rm.formats.base import Format, label_of
from rubric_rm.formats.builtin.rubric import DirectFormat
from rubric_rm.training.launch.job import Notify
from rubric_rm.training.plan.model import load_tokenizer
from rubric_rm.training.plan.recipe import load_recipe

DATASET = "data"
# With `stages.NEW_TOKENS`, this fits the recipes' --data.max_len.
_PROMPT_TOKENS = 512
_FEWEST_TRAINING_ROWS, _MOST_EPOCHS = 16, 4


class _VerdictOnly(DirectFormat):
    """The first half of the long cold start.

    Among a trace's 45 tokens the verdict is too faint for a 135M model, which stays at chance. Alone it is learned,
    and it carries over to the trace, where the same two words name the winner.
    """

    def target(self, pair: Pair) -> str:
        return f"Response {label_of(pair)}"


_VERDICT_ONLY = _VerdictOnly("direct", "Which response is better?")


def cold_start(stages: Stages, model: str, data: str, test: str | None, *, long: bool) -> Path:
    """Prepare `data` into the folder `DATASET`, and train `model` on it."""
    dataset, recipes = stages.out / DATASET, "demo_long" if long else "demo"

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


def _training_rows(summary: Prepared, data: str, notify: Notify) -> int:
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
