"""Grades for each CPU second in token mode and in the default mode, on one local model with ten criteria.

It fails below 5 times. The default mode's replies are limited to 64 tokens, which flatters it: a model that has not
learned to stop would write far more. A reply that cannot be read counts as a grade, since it cost as much.

    python benchmarks/token_mode.py [--model MODEL] [--responses 4]
"""

from __future__ import annotations

import argparse
import asyncio
import sys
import time

from rubric_rm import Grade, Grader
from rubric_rm.clients import Sampling, load_client

TARGET = 5
RESPONSE = (
    "Put {n} eggs in a pan, cover them with cold water and bring it to the boil. Then turn the heat down, and leave "
    "them for six minutes if you like the yolk soft, or for ten if you like it hard. Cool them under the tap at once, "
    "so that they stop cooking and peel more easily. Eggs that are a week old peel better than fresh ones. Boiled eggs "
    "keep for a week in the fridge, as long as you leave them in their shells."
)
CRITERIA = [
    "Says how long to cook a soft egg.",
    "Says how long to cook a hard egg.",
    "Says to start with cold water.",
    "Says to cool the eggs afterwards.",
    "Gives a tip for peeling.",
    "Says how long boiled eggs keep.",
    "Warns about the risk of salmonella.",
    "Says to add salt or vinegar.",
    "Uses a numbered list.",
    "Is rude to the user.",
]


async def grade_all(grader: Grader, count: int) -> list[Grade]:
    asked = [(f"How do I boil {n} eggs?", RESPONSE.format(n=n)) for n in range(2, count + 2)]
    return await asyncio.gather(*(grader.agrade(prompt, response, CRITERIA) for prompt, response in asked))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--responses", type=int, default=4)
    args = parser.parse_args()
    client, sampling = load_client(args.model, backend="transformers"), Sampling(max_new_tokens=64)
    Grader(client, mode="token").grade("Hi", "Hello.", "Greets the user.")  # loads the weights
    rates = {}
    print(f"{'mode':10}grades a CPU second  tokens written for each")
    for mode in ("criteria", "token"):
        started = time.process_time()
        grades = asyncio.run(grade_all(Grader(client, sampling, mode=mode), args.responses))
        count = len(grades) * len(CRITERIA)
        rates[mode] = count / (time.process_time() - started)
        print(f"{mode:10}{rates[mode]:19.2f}{sum(grade.completion_tokens for grade in grades) / count:25.1f}")
    print(f"Token mode is {(ratio := rates['token'] / rates['criteria']):.1f} times as fast.")
    if ratio < TARGET:
        sys.exit(f"Missed: {TARGET} times.")


if __name__ == "__main__":
    main()
