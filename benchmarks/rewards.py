"""Time the shipped reward files: import, hostile completions and throughput. Exits non-zero on a missed target.

Run it as `python benchmarks/rewards.py`. Each figure is the best of several runs, in CPU time.
"""

from __future__ import annotations

import random
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rubric_rm import Pair
from rubric_rm.formats import Format
from rubric_rm.formats.builtin import PARSERS
from rubric_rm.rewards.openrlhf import judge_reward_files

IMPORT_MS, HOSTILE_MS, PER_SECOND = 100, 10, 20_000
# Rewards that check each quote against its response do more work than the throughput target was set for.
PER_SECOND_WITH_QUOTES = 5_000
FORMAT_OF = dict.fromkeys(("flexible", "strict", "separate", "weighted"), "rubric") | {"shared_rubric": "shared-rubric"}
REPEATED = (
    *("<rubric>", "</rubric>", "<eval>", "</eval>", "<answer>", "</answer>", "<type>Chat</type>", "<justify>"),
    *("<rubric>x</rubric><eval>y</eval>", "<answer>[[A]]</answer>", "<answer> ", "[[A]]", "<", "[", "<|", "A\n"),
    *('{"', '{"a":', '{"a":1}', "<a", "<p>", "<quote_A>the ... </quote_A>"),
    *("<think>", "</think>", "<think></think>", "<quote_A>", "<quote_A>the</quote_A>", "<summary_B>x</summary_B>"),
    *("<|im_end|>", "<s></s>", "<|im_end|> ", "\u200b", " "),
    *("Hold both responses against each criterion. ", "回答A", "1+"),
)
WORDS = "the of and a to in is that it for answer response correct because however step result clear user code".split()  # noqa: SIM905
IMPORT_PROGRAM = """
import sys, time
start = time.process_time()
exec(open(sys.argv[1]).read())
print((time.process_time() - start) * 1000, "torch" in sys.modules)
"""


def prose(size: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=size))[:size].strip()


PAIR = Pair.of(prose(600, 0), prose(2200, 1), prose(2200, 2), "A")


def rendered(format: Format) -> str:
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in format.messages(PAIR))
    return turns + "<|im_start|>assistant\n"


def completion_of_4_kb(format: Format) -> str:
    """The format's target, lengthened. Where quotes are checked it has six, like a published judge's output."""
    text = format.target(PAIR).replace("<rubric>", f"<rubric>{prose(900, 3)} ")
    if "<quote_A>" in text:
        sides = {"A": PAIR.a[0].content, "B": PAIR.b[0].content}
        quotes = [f'<quote_{s}>"{sides[s][at : at + 120]}"</quote_{s}>' for s in sides for at in (700, 1900)]
        text = text.replace("</eval>", " ".join(quotes) + "</eval>")
    filler = prose(4096 - len(text), 4)
    if "<eval>" in text:
        return text.replace("<eval>", f"<eval>{filler} ")
    return f"<think>{filler}</think>{text}"


def best_seconds(work: Callable[[], object], runs: int, calls: int = 1) -> float:
    times = []
    for _ in range(runs):
        start = time.process_time()
        for _ in range(calls):
            work()
        times.append((time.process_time() - start) / calls)
    return min(times)


def import_ms(path: Path) -> float:
    command = [sys.executable, "-c", IMPORT_PROGRAM, str(path)]
    results = [subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() for _ in range(5)]
    if any(torch_loaded == "True" for _, torch_loaded in results):
        sys.exit(f"{path.name} imports torch.")
    return min(float(milliseconds) for milliseconds, _ in results)


def measure(name: str, path: Path) -> list[str]:
    """Print one reward file's figures, and return its misses."""
    reward_func = runpy.run_path(str(path))["reward_func"]
    format = PARSERS[FORMAT_OF.get(name, name.removeprefix("separate_").replace("_", "-"))]
    prompt, label = rendered(format), '["model_a", 1.0]' if name == "weighted" else "model_a"

    def call(completion: str, shown: str = prompt) -> Callable[[], dict[str, float]]:
        return partial(reward_func, [shown + completion], [prompt], [label])

    completion = completion_of_4_kb(format)
    whole, cut = call(completion + "<|im_end|>"), call(completion + "<|im_end|>", prompt[1000:])
    if not whole()["scores"] == cut()["scores"] == 1:
        sys.exit(f"{path.name} does not pay for the completion that is timed.")
    rate, cut_rate = 1 / best_seconds(whole, 9, 500), 1 / best_seconds(cut, 5, 50)

    hostile = {}
    for unit in REPEATED:
        flood = unit * (65536 // len(unit))
        places = {
            "alone": flood,
            "first": flood + completion,
            "in eval": completion.replace("</eval>", flood + "</eval>"),
            "opens eval": completion.replace("<eval>", "<eval>" + flood),
            "last": completion + flood,
        }
        calls = {place: call(text) for place, text in places.items()} | {"prompt cut": call(flood, prompt[1000:])}
        for place, work in calls.items():
            first_try = 1000 * best_seconds(work, 1)
            # Only the slow cases are worth the runs that take the noise out.
            slow = first_try > HOSTILE_MS / 3
            hostile[f"{unit!r} {place}"] = 1000 * best_seconds(work, 20) if slow else first_try
    worst = max(hostile, key=hostile.__getitem__)

    imported = import_ms(path)
    print(f"{name:18}{imported:9.0f}{rate:12,.0f}{cut_rate:12,.0f}{hostile[worst]:10.1f}  {worst}")
    wanted = PER_SECOND_WITH_QUOTES if "<quote_A>" in completion else PER_SECOND
    checks = {
        f"import under {IMPORT_MS} ms": imported < IMPORT_MS,
        f"64 KB under {HOSTILE_MS} ms": hostile[worst] < HOSTILE_MS,
        f"{wanted:,} completions a second": rate >= wanted,
    }
    return [f"{name}: {target}" for target, met in checks.items() if not met]


def main() -> None:
    print(f"{'reward':18}{'import ms':>9}{'4 KB a s':>12}{'prompt cut':>12}{'64 KB ms':>10}  slowest repeated text")
    misses = [miss for name, path in judge_reward_files().items() for miss in measure(name, path)]
    for name in ("rubric", "evidence"):
        format = PARSERS[name]
        row = best_seconds(lambda format=format: (format.messages(PAIR), format.target(PAIR)), 5, 500)
        print(f"{name}: prompt and target of a 5 KB pair in {row * 1e6:.0f} µs")
    if misses:
        sys.exit("Missed: " + "; ".join(misses))


if __name__ == "__main__":
    main()
