"""One rubric for a prompt against one for each pair, with two real judges that were trained alike.

A cohort is a prompt's two responses, filled up with responses to other prompts, and is judged in a circle. Accuracy is
`eval`'s on the labelled pairs alone. The shared prefix is the part of the judge's prompt tokens that an earlier call
has read or written already, which is what a prefix cache saves.
"""

from __future__ import annotations

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from rubric_rm import Judge, Pair
from rubric_rm.clients import Client, Completion, Request, Sampling, load_client
from rubric_rm.evaluation import compare_runs, evaluate
from rubric_rm.policy_rewards import CohortJudge
from rubric_rm.readers import Row, read_pairs

FEWER_TOKENS, SPEED = 0.2, 1.5


class Recording(Client):
    def __init__(self, client: Client) -> None:
        self.name, self.identity, self.concurrency = client.name, client.identity, client.concurrency
        self.client, self.completions = client, list[Completion]()

    async def _complete(self, request: Request) -> Completion:
        self.completions.append(completion := await self.client.complete(request))
        return completion


def shared_prefix(model: str, completions: list[Completion]) -> float:
    tokenizer, seen, shared = AutoTokenizer.from_pretrained(model), dict[tuple[int, int], int](), 0
    for completion in completions:
        node = 0
        for position, token in enumerate(
            tokenizer.encode(completion.prompt + completion.text, add_special_tokens=False)
        ):
            shared += (node, token) in seen and position < completion.prompt_tokens
            node = seen.setdefault((node, token), len(seen) + 1)
    return shared / sum(completion.prompt_tokens for completion in completions)


def measure(model: str, pairs: list[Pair], args: argparse.Namespace, out: Path) -> tuple[int, float]:
    client, answers = load_client(model), [pair.a[0].content for pair in pairs]
    sampling, recording = Sampling(max_new_tokens=args.max_new_tokens), Recording(client)
    with Judge(client, None, sampling) as plain:
        summary = evaluate(args.data, plain, out, limit=args.limit)  # which also loads the weights
        cohorts = CohortJudge(Judge(recording, plain.format, sampling))

        async def score(number: int) -> None:
            pair, others = pairs[number], answers[number + 1 : number + args.size - 1]
            await cohorts.ascore(pair.conversation, [pair.a[0].content, pair.b[0].content, *others])

        async def score_all() -> None:
            await asyncio.gather(*map(score, range(args.cohorts)))

        started = time.perf_counter()
        asyncio.run(score_all())
        seconds = time.perf_counter() - started
    read, written = (
        sum(getattr(c, f"{kind}_tokens") for c in recording.completions) for kind in ("prompt", "completion")
    )
    print(
        f"{plain.format.name}: {len(recording.completions)} calls, {written:,} tokens generated, {read:,} read "
        f"of which {shared_prefix(model, recording.completions):.0%} in a shared prefix, {seconds:.1f} s; "
        "accuracy {:.1f} ({:.1f} to {:.1f})".format(summary.score, *summary.interval),
        flush=True,
    )
    return written, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Held-out pairs.")
    parser.add_argument("--per-pair", required=True, help="A model folder in a rubric format.")
    parser.add_argument("--shared", required=True, help="A model folder in a shared-rubric format.")
    for name, default in (("cohorts", 12), ("size", 8), ("limit", 96), ("max-new-tokens", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    pairs = [row.pair for row in read_pairs(args.data) if isinstance(row, Row)]
    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(folder, name) for name in ("per_pair", "shared")]
        old, new = (
            measure(model, pairs, args, run) for model, run in zip((args.per_pair, args.shared), runs, strict=True)
        )
        change = compare_runs(*runs)
    saved, speed = 1 - new[0] / old[0], old[1] / new[1]
    print(f"{saved:.0%} fewer generated tokens, {speed:.2f} times the speed")
    print("accuracy changes by {:+.1f} ({:+.1f} to {:+.1f})".format(change.difference, *change.interval))
    if saved < FEWER_TOKENS or speed < SPEED:
        sys.exit(f"Missed: {FEWER_TOKENS:.0%} fewer generated tokens at {SPEED} times the speed")


if __name__ == "__main__":
    main()
