"""The steps that every kind of demo is made of. Each has a folder, and is not repeated once it has finished."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.evaluation import Summary, evaluate
from rubric_rm.judging.judge import Judge
from rubric_rm.training import train
from rubric_rm.training.machine import CPU_NOTICE

FORMAT = "rubric-compact"
NEW_TOKENS = 64
_TITLES = (
    "Preparing the data",
    "Cold start with OpenRLHF's train_sft",
    "GRPO with OpenRLHF's train_ppo_ray, through ray job submit",
    "Scoring each stage on the same held-out pairs",
)


@dataclass(frozen=True)
class Stages:
    out: Path
    seed: int | None = None
    progress: Progress = no_progress
    notify: Callable[[str], None] = print

    def announce(self, number: int) -> None:
        self.notify(f"[{number}/{len(_TITLES)}] {_TITLES[number - 1]}")

    def train(self, recipe: str, name: str, model: str | Path, data: Path, flags: Sequence[str] = ()) -> Path:
        def relay(line: str) -> None:
            if line != CPU_NOTICE:
                self.notify(f"  {line}")

        return train(
            recipe,
            model=model,
            data=data,
            out=self.out / name,
            flags=[*flags, *(() if self.seed is None else ("--train.seed", str(self.seed)))],
            address="local",
            require_gradient=False,  # the demo's last lines say so, beside the scores
            progress=self.progress,
            notify=relay,
        ).checkpoint

    def score(self, name: str, model: str | Path, pairs: str | Path, limit: int | None = None) -> Summary:
        with Judge.load(model, format=FORMAT, max_new_tokens=NEW_TOKENS) as judge:
            # The starting model never writes the layout, and that is a result.
            folder = self.evaluation(name)
            summary = evaluate(pairs, judge, folder, limit=limit, keep_unparsable=True, progress=self.progress)
        assert isinstance(summary, Summary)
        return summary

    def evaluation(self, name: str) -> Path:
        return self.out / f"eval_{name}"
