"""Have a policy answer some prompts before and after training, for `rubric-rm grade`, `compare` and `label`.

    python benchmarks/policy_answers.py PROMPTS --start MODEL --trained RUN/model --out DIR

DIR gets start.jsonl and trained.jsonl, which hold each prompt with its rubric and one response, and pairs.jsonl, which
holds both responses. Grade the first two and compare the grades, or label the third for a win rate.
"""

from __future__ import annotations

import argparse
import asyncio
import json
from contextlib import closing
from itertools import islice
from pathlib import Path

from rubric_rm.clients import Request, Sampling, load_client
from rubric_rm.core.episode import to_messages
from rubric_rm.readers.records import Record
from rubric_rm.readers.sources import parse_source
from rubric_rm.readers.views import PromptReader


async def answers(model: str, rows: list[Record], sampling: Sampling) -> list[str]:
    with closing(load_client(model)) as client:
        requests = (Request(to_messages(row.prompt.conversation), sampling, images=row.prompt.images) for row in rows)
        replies = await asyncio.gather(*map(client.complete, requests))
    if lost := [reply for reply in replies if reply.failure not in (None, "truncated")]:
        raise SystemExit(f"{model} gave no answer to {len(lost)} prompts: {lost[0].detail}")
    return [reply.text for reply in replies]


async def write(args: argparse.Namespace) -> None:
    records = (row for row in PromptReader(parse_source(args.prompts)) if isinstance(row, Record))
    rows = list(islice(records, args.limit))
    # Seeds differ, or the two would draw the same luck and mostly write the same text.
    start, trained = [
        await answers(
            model, rows, Sampling(max_new_tokens=args.max_new_tokens, temperature=args.temperature, seed=seed)
        )
        for seed, model in enumerate((args.start, args.trained))
    ]
    files = {
        "start": [{"response": text} for text in start],
        "trained": [{"response": text} for text in trained],
        "pairs": [
            {"response_a": new, "response_b": old, "model_a": "trained", "model_b": "start"}
            for new, old in zip(trained, start, strict=True)
        ],
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, responses in files.items():
        with (args.out / f"{name}.jsonl").open("x", encoding="utf-8") as file:
            for row, response in zip(rows, responses, strict=True):
                line = {"id": row.id, "prompt": to_messages(row.prompt.conversation), **response}
                extras = {"rubric": row.rubric_text, "reference": row.reference, "images": row.prompt.images}
                print(json.dumps(line | {key: value for key, value in extras.items() if value}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    for name in ("--start", "--trained"):
        parser.add_argument(name, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--max-new-tokens", type=int, default=1024)
    asyncio.run(write(parser.parse_args()))
