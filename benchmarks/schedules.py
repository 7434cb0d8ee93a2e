"""How well each schedule's rewards correlate with true quality, in a seeded simulation.

Quality is N(0, 1). The judge gives only A or B, with P(first wins) = sigmoid(sharpness x difference + 0.5).
"""

from __future__ import annotations

import argparse
import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import correlation, fmean, stdev

from matplotlib.figure import Figure

from rubric_rm.judging.schedules import Graded, Match, fitted_scores, mean_scores, next_round, schedule

Play = Callable[[Match], Graded]
# Scores, calls and rounds.
Result = tuple[list[float], int, int]
TARGETS = {"swiss, 2n": 0.80, "swiss, 3n": 0.86}


def fixed(matches: list[Match], size: int, play: Play) -> Result:
    return mean_scores(size, [play(match) for match in matches]), len(matches), 1


def swiss(budget: int, size: int, play: Play) -> Result:
    played, comparisons, rounds = [], [], 0
    while matches := next_round(size, played, comparisons, budget):
        played, comparisons, rounds = played + matches, comparisons + [play(match) for match in matches], rounds + 1
    return fitted_scores(size, comparisons), len(played), rounds


def trial(strategy: Callable[[int, Play], Result], size: int, sharpness: float, seed: int) -> tuple[float, int, int]:
    chance = random.Random(seed)
    quality = [chance.gauss(0, 1) for _ in range(size)]

    def play(match: Match) -> Graded:
        odds = math.exp(sharpness * (quality[match.first] - quality[match.second]) + 0.5)
        return Graded(*match, *((5, 1, 1) if chance.random() < odds / (1 + odds) else (1, 5, 6)))

    scores, calls, rounds = strategy(size, play)
    return correlation(scores, quality) if len(set(scores)) > 1 else 0, calls, rounds


def strategies_for(size: int) -> dict[str, Callable[[int, Play], Result]]:
    offsets = [Match(i, (i + step) % size, 0) for step in (1, 3, 7) if step < size for i in range(size)]
    return {
        "circular": partial(fixed, schedule("circular", size)),
        "circular, 3 passes": partial(fixed, schedule("circular", size, 3)),
        "offsets 1, 3, 7": partial(fixed, offsets),
        "all_pairs": partial(fixed, schedule("all_pairs", size)),
        **{f"swiss, {times}n": partial(swiss, times * size) for times in (1, 2, 3, 5)},
    }


def plot(path: str, cohorts: int) -> None:
    figure = Figure(figsize=(10, 8), layout="constrained")
    for sharpness, row in zip((1, 2, 4), figure.subplots(3, 3, sharey="row"), strict=True):
        for size, axes in zip((8, 16, 32), row, strict=True):
            lines = defaultdict(list)
            for name, strategy in strategies_for(size).items():
                results = [trial(strategy, size, sharpness, seed) for seed in range(cohorts)]
                family = name if name.startswith("offsets") else name.partition(",")[0]
                lines[family].append((results[0][1], fmean(result[0] for result in results)))
            for name, points in lines.items():
                axes.plot(*zip(*points, strict=True), marker="o", label=name)
            axes.set(title=f"{size} responses, sharpness {sharpness}", xscale="log", xlabel="judge calls")
            axes.set_xticks(ticks := sorted({size, 2 * size, 5 * size, size * (size - 1) // 2}), ticks)
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        row[0].set_ylabel("correlation with quality")
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=16)
    parser.add_argument("--sharpness", type=float, default=2)
    parser.add_argument("--cohorts", type=int, default=1000)
    parser.add_argument("--plot", metavar="FILE", help="Draw several sizes and noise levels instead.")
    args = parser.parse_args()
    if args.plot:
        plot(args.plot, args.cohorts)
        return
    size, strategies = args.size, strategies_for(args.size)
    misses = []
    print(f"{'schedule':20}calls  rounds  correlation")
    for name, strategy in strategies.items():
        values, calls, rounds = zip(
            *(trial(strategy, size, args.sharpness, n) for n in range(args.cohorts)), strict=True
        )
        margin = 1.96 * stdev(values) / math.sqrt(len(values))
        print(f"{name:20}{calls[0]:5}{rounds[0]:8}  {fmean(values):.3f} ± {margin:.3f}")
        if (size, args.sharpness) == (16, 2) and fmean(values) < TARGETS.get(name, 0):
            misses.append(f"{name} at {TARGETS[name]}")
    if misses:
        sys.exit(f"Missed: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
