"""How often `tune` finds a hidden house rule, and how often it claims a gain on random labels.

    python -m benchmarks.tuning [RUNS]

The pairs are synthetic, and the judge is a script that follows its rulebook.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from rubric_rm import Judge
from rubric_rm.tuning import Tuned, tune
from tests.tuning.house_rule import Scripted, write_pairs

LEAST_GAIN, MOST_FALSE_CLAIMS = 15, 0.05


def run(count: int, seed: int, *, random_labels: bool) -> Tuned:
    with tempfile.TemporaryDirectory() as folder:
        pairs = write_pairs(Path(folder, "pairs.jsonl"), count, seed, random_labels=random_labels)
        tuned = tune(pairs, Judge(Scripted()), Path(folder, "out"), seed=seed)
    assert isinstance(tuned, Tuned)
    return tuned


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    ruled = [run(300, seed, random_labels=False) for seed in range(10)]
    gain, found = fmean(each.change for each in ruled), sum("sources" in (each.rulebook or "") for each in ruled)
    print(f"A house rule, 300 pairs: found in {found} of 10 runs, with a mean gain of {gain:.1f} held-out points.")
    chance = [run(150, seed, random_labels=True) for seed in range(runs)]
    kept, claimed = sum("rulebook" in each.kept for each in chance), sum(each.is_better for each in chance)
    print(f"Random labels, 150 pairs: of {runs} runs, {kept} keep a rulebook and {claimed} claim a gain.")
    sys.exit(gain < LEAST_GAIN or claimed > MOST_FALSE_CLAIMS * runs)
