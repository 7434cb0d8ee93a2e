"""Which figures a run is followed by, where each began and ended, and their charts."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from typing import Any, Literal, NamedTuple

from rubric_rm.runs.history import Metrics

Points = list[tuple[int, float]]
_MOST_AVERAGED = 10
# Drawn in this colour and then given the page's own, so that a chart suits light and dark pages.
_INK = "#010203"
_COLOURS = ("#3f7fd9", "#e8801a", "#2e9e6b", "#b45fc9", "#d14b57", "#8a8f3a")
_MOST_POINTS, _FEW_POINTS = 200, 30
_STYLE = {
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    "grid.color": _INK,
    "grid.alpha": 0.15,
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "text.parse_math": False,  # a run's name may hold "$"
    "svg.fonttype": "none",
    "svg.hashsalt": "rubric-rm",
}


class Figure(NamedTuple):
    title: str
    unit: Literal["share", "tokens", "number", "small"]
    meaning: str
    # OpenRLHF's own name, for a figure that only it logs.
    logged_as: str | None = None

    def show(self, value: float) -> str:
        return format(value, {"share": ".1%", "tokens": ",.0f", "number": ".3f", "small": ".3g"}[self.unit])


FIGURES = {
    "loss": Figure("Loss", "number", "The mean training loss of a step."),
    "preference_accuracy": Figure("Preference accuracy", "share", "Pairs whose chosen side DPO favours.", "acc_mean"),
    "reward": Figure("Reward", "number", "The mean reward of a step's rollouts."),
    "audit_score": Figure("Audit score", "number", "A second judge's mean score of the held-out answers."),
    "accuracy": Figure("Accuracy", "share", "Outputs with the right verdict."),
    "both_right": Figure("Right in both orders", "share", "Pairs of samples, one in each order, that are both right."),
    "format": Figure("Format rate", "share", "Outputs that follow the layout without a flaw."),
    "verdict_a": Figure("Share of A verdicts", "share", "Near 0% or 100%, the judge has collapsed to one letter."),
    "length": Figure("Length", "tokens", "Tokens in an output, on average."),
    "truncated": Figure("Truncated", "share", "Outputs that ran into the token limit."),
    "zero_variance": Figure("Zero-variance groups", "share", "Groups with equal rewards. GRPO learns nothing there."),
    "kl": Figure("KL divergence", "small", "From the reference model, for each token. It needs a KL coefficient."),
    "entropy": Figure(
        "Entropy", "small", "The model's uncertainty, in nats per token. Near 0, it has stopped exploring."
    ),
    "grad_norm": Figure("Gradient norm", "small", "Before clipping. A step with 0 has nothing to learn from."),
    "has_rubric": Figure("Outputs with a rubric", "share", "A fall means that the judge is skipping the rubric."),
    "win_rate": Figure("Win rate", "share", "Samples that beat their baseline. A split counts as half."),
    "tie_rate": Figure("Tie rate", "share", "Comparisons with equal scores."),
    "failure_rate": Figure("Judge failures", "share", "Judgments that were unusable after their retries."),
    "judge_tokens": Figure("Judge tokens", "tokens", "Tokens that the judge read and wrote for each sample."),
    "judge_seconds": Figure("Judge latency", "number", "Seconds from a group's last sample to its rewards."),
}


@dataclass(frozen=True)
class Curve:
    key: str
    figure: Figure
    train: Points
    held_out: Points

    @property
    def window(self) -> int:
        """How many steps `first` and `last` average, since a single step is noisy: a tenth of the run, or ten."""
        return min(max(len(self.train) // 10, 1), _MOST_AVERAGED)

    @property
    def first(self) -> float:
        return fmean(value for _, value in self.train[: self.window])

    @property
    def last(self) -> float:
        return fmean(value for _, value in self.train[-self.window :])

    @property
    def summary(self) -> str:
        show, parts = self.figure.show, []
        if self.train:
            parts.append(f"from {show(self.first)} to {show(self.last)}")
        if self.held_out:
            parts.append(f"held-out {show(self.held_out[-1][1])} at step {self.held_out[-1][0]:,}")
        return ", ".join(parts)


def curves_of(train: list[Metrics], held_out: list[Metrics]) -> list[Curve]:
    """The figures that were measured at least once."""
    curves = (Curve(key, figure, _points(train, key), _points(held_out, key)) for key, figure in FIGURES.items())
    return [curve for curve in curves if curve.train or curve.held_out]


def _points(records: list[Metrics], key: str) -> Points:
    name = FIGURES[key].logged_as
    values = ((record["step"], record.get("trainer", {}).get(name) if name else record.get(key)) for record in records)
    return [(step, value) for step, value in values if value is not None and math.isfinite(value)]


def draw(lines: Mapping[str, Points], unit: str, bands: Mapping[str, list[tuple[float, float]]] | None = None) -> str:
    """An SVG chart with a line for each name. `bands` holds an interval for each point of a line."""
    # These are slow to import, and `export` needs the curves without them.
    import numpy as np
    from matplotlib import figure, style, ticker

    with style.context(["default", _STYLE]):
        chart = figure.Figure(figsize=(4.2, 2.3))
        axes: Any = chart.add_axes((0.125, 0.18, 0.83, 0.78))
        for (name, points), colour in zip(lines.items(), cycle(_COLOURS)):
            if not points:
                continue
            # A long run is drawn as the means of runs of steps, in a band that keeps their extremes in sight.
            bins = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
            steps, means = np.array([part.mean(axis=0) for part in bins]).T
            extremes = [(part[:, 1].min(), part[:, 1].max()) for part in bins] if len(bins) < len(points) else None
            if band := extremes or (bands or {}).get(name):
                axes.fill_between(steps, *zip(*band, strict=True), color=colour, alpha=0.2, linewidth=0)
            size = 3 if len(points) <= _FEW_POINTS else 0
            axes.plot(steps, means, "o-", color=colour, markersize=size, label=name)
        if len(axes.lines) > 1 or not next(iter(lines.values())):
            axes.legend(axes.lines, [line.get_label() for line in axes.lines], frameon=False)
        if unit == "share":
            axes.set_ylim(-0.04, 1.04)
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        last_step = max((points[-1][0] for points in lines.values() if points), default=1)
        axes.set(xlabel="step", xlim=(0, 1.03 * max(last_step, 1)))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        svg = io.StringIO()
        metadata = dict.fromkeys(("Date", "Creator", "Type", "Format"))
        chart.savefig(svg, format="svg", transparent=True, metadata=metadata)
    text = svg.getvalue()
    return text[text.index("<svg") :].replace(_INK, "currentColor")
