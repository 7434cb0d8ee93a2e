"""How often an evaluation's findings accuse a sound judge, and how often they name a fault that is there.

python benchmarks/findings.py [TRIALS]

The judges are simulated, and their judgments go through the same summary as a real run's.
"""

import random
import sys
from pathlib import Path

from rubric_rm.core.pair import Message
from rubric_rm.evaluation.folder import Evaluation
from rubric_rm.evaluation.items import BOTH_ORDERS, CallRecord, Item
from rubric_rm.evaluation.summary import summarise

SIZES = (10, 30, 100, 300)
# The words to look for, and how often the fault decides a verdict.
JUDGES = {
    "sound": ("", {}),
    "always A": ("collapsed", {"first": 1.0}),
    "first, 3 times in 10": ("position bias", {"first": 0.3}),
    "longer, 3 times in 10": ("length bias", {"longer": 0.3}),
    "always longer": ("the longer wins", {"longer": 1.0}),
    "always 99% sure": ("overconfident", {"sure": 1.0}),
}


def simulated(pairs: int, draw: random.Random, first: float = 0, longer: float = 0, sure: float = 0) -> Evaluation:
    """Without a fault the judge is calibrated, 85% right, and draws anew for a third of the swapped pairs."""
    settings = {"benchmark": None, "mode": None, "split": None, "votes": 1, "both_orders": False, "format": "rubric"}
    run = Evaluation(Path(), settings, {"judge": "simulated", "notes": [], "rows": pairs, "items": pairs}, "judge")
    judged = []
    for index in range(pairs):
        long, confidence, luck = int(draw.random() > 0.55), draw.uniform(0.7, 1), draw.random()
        responses = tuple((Message("assistant", "x" * (1 + (side == long))),) for side in (0, 1))
        asked = (Message("user", str(index)),)
        item = Item(id="", subset="", conversation=asked, responses=responses, right=(0,), showings=BOTH_ORDERS)
        judged.append((item, records := []))
        for shown in BOTH_ORDERS:
            picked = int((draw.random() if shown[0] and draw.random() < 1 / 3 else luck) > confidence)
            picked = shown[0] if draw.random() < first else long if draw.random() < longer else picked
            said = 0.99 if sure else confidence
            probability = said if picked == shown[0] else 1 - said
            records.append(CallRecord(item=index, shown=shown, vote=0, outcome=picked, probability=probability))
    run.add(judged)
    return run


def main(trials: int = 100) -> None:
    draw = random.Random(0)
    print(f"{'Runs with the finding, by pairs':<32}", *(f"{size:>6}" for size in SIZES))
    for name, (words, fault) in JUDGES.items():
        count = trials * (1 if fault else 5)
        runs = ([summarise(simulated(size, draw, **fault)).findings for _ in range(count)] for size in SIZES)
        shares = (sum(any(words in finding for finding in found) for found in its) / count for its in runs)
        print(f"{name:<32}", *(f"{share:>6.1%}" for share in shares))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
