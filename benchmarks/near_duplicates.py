"""Our near-duplicate search beside `datasketch`'s MinHash and LSH, on the same runs of three words.

A tenth of the synthetic pairs are copies with one word in fifty changed. It needs `pip install datasketch`.
"""

from __future__ import annotations

import argparse
import random
import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
from datasketch import MinHash, MinHashLSH

from rubric_rm import Pair
from rubric_rm.data.duplicates import NearDuplicates, word_runs

PERMUTATIONS = 96  # as many values as our three signatures hold
TARGET = 2.0


def synthetic(count: int) -> tuple[list[Pair], set[int]]:
    draw, vocabulary, texts = random.Random(0), [f"w{number}" for number in range(20_000)], list[list[list[str]]]()
    copies = set(range(9, count, 10))
    for index in range(count):
        if index in copies:
            texts.append([[w if draw.random() > 0.02 else "other" for w in part] for part in texts[index - 5]])
        else:
            texts.append([draw.choices(vocabulary, k=words) for words in (150, 300, 300)])
    return [Pair.of(*map(" ".join, parts)) for parts in texts], copies


def ours(pairs: list[Pair]) -> set[int]:
    search = NearDuplicates()
    for pair in pairs:
        search.add(pair)
    return set(search.find(np.arange(len(pairs))))


def theirs(pairs: list[Pair]) -> set[int]:
    """It is given our hashes of the runs, which spares it hashing each in Python, and one signature a pair."""
    index, blank, found = MinHashLSH(0.8, PERMUTATIONS), MinHash(PERMUTATIONS, hashfunc=int), set()
    for number, pair in enumerate(pairs):
        runs = np.concatenate([word_runs(part[0].content, 3) for part in (pair.conversation, pair.a, pair.b)])
        signature = blank.copy()
        signature.update_batch((runs >> np.uint64(32)).tolist())
        if index.query(signature):
            found.add(number)
        index.insert(number, signature)
    return found


def measure(search: Callable[[list[Pair]], set[int]], pairs: list[Pair], copies: set[int]) -> float:
    started = time.process_time()
    found = search(pairs)
    seconds = time.process_time() - started
    tracemalloc.start()
    search(pairs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{search.__name__:<7}{seconds:5.1f} s  {peak / len(pairs):6.0f} bytes a pair  "
        f"{len(found & copies) / len(copies):.1%} of copies found  {len(found - copies)} false"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10_000)
    pairs, copies = synthetic(parser.parse_args().pairs)
    if TARGET * measure(ours, pairs, copies) > measure(theirs, pairs, copies):
        sys.exit(f"Missed: {TARGET:g} times datasketch's speed")


if __name__ == "__main__":
    main()
