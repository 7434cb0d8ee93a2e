"""The speed and the memory of `label` and `grade`.

`speed` keeps 256 calls in flight to a scripted judge that takes 200 ms, and times each whole function, from checking
the rows to writing the last file, against bare aiohttp. It fails below 90%.

`memory` runs each function in a process of its own on 10,000 and 100,000 pairs, or on 5,000 and 50,000 rows of 11
criteria. The model is a stand-in in that process. It fails if the peak grows by 15%. `--resume` runs the larger again.

    python benchmarks/batch_commands.py speed
    python benchmarks/batch_commands.py memory [--only label] [--resume]
"""

from __future__ import annotations

import argparse
import asyncio
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
from client_throughput import IN_FLIGHT, PROSE, TARGET, rate, serve

from rubric_rm import Judge, Pair
from rubric_rm.clients import Client, Completion, Request, load_client
from rubric_rm.core.pair import Message, Prompt
from rubric_rm.formats import get_format
from rubric_rm.formats.grading import GradedResponse
from rubric_rm.grading import grade
from rubric_rm.judging.grader import Grader
from rubric_rm.labelling import label

CRITERIA, MOST_GROWTH = 11, 1.15
CALLS_A_ROW = {"label": 2, "grade": CRITERIA}
SMALL = {"label": 10_000, "grade": 5_000}
REPLIES = {
    "label": f"<rubric>{PROSE * 6}</rubric>\n<eval>{PROSE * 18}</eval>\n<answer>[[A]]</answer>",
    "grade": f"{PROSE * 4}\n<answer>[[YES]]</answer>",
}


def rows(command: str, count: int) -> Iterator[dict]:
    for n in range(count):
        row = {"id": n, "prompt": f"Question {n}. {PROSE * 4}"}
        if command == "label":
            yield row | {"response_a": PROSE * 12, "response_b": PROSE * 10}
        else:
            rubric = [
                {"criterion": f"{n}.{k} {PROSE * 2}", "points": k - 3 or 9, "tags": [f"axis:{k % 4}", "level:example"]}
                for k in range(CRITERIA)
            ]
            yield row | {"response": PROSE * 24, "rubrics": rubric, "example_tags": [f"theme:{n % 7}"]}


def write_data(command: str, count: int, folder: str) -> None:
    with Path(folder, "data.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows(command, count))


def run(command: str, client: Client, folder: str) -> int:
    """The number of calls that it made."""
    data, out = Path(folder, "data.jsonl"), Path(folder, "out")
    summary = label(data, Judge(client), out) if command == "label" else grade(data, Grader(client), out)
    if summary.failures:
        sys.exit(f"Calls failed: {summary.failures}")
    return summary.calls


async def bare(command: str, url: str, count: int) -> float:
    row = next(rows(command, 1))
    if command == "label":
        chat = get_format("rubric").messages(Pair.of(row["prompt"], row["response_a"], row["response_b"]))
    else:
        chat = GradedResponse(Prompt.of(row["prompt"]), [Message("assistant", row["response"])]).about(PROSE * 2)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def call(_: int) -> str:
            async with session.post(f"{url}/chat/completions", json={"model": "judge", "messages": chat}) as response:
                return (await response.json())["choices"][0]["message"]["content"]

        return await rate(count, call)


def speed(command: str, calls: int) -> bool:
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs, REPLIES[command]), daemon=True)
    server.start()
    url = f"http://127.0.0.1:{ours.recv()}/v1"
    baseline = asyncio.run(bare(command, url, calls))
    with tempfile.TemporaryDirectory() as folder:
        write_data(command, calls // CALLS_A_ROW[command], folder)
        client = load_client(url, model="judge", concurrency=IN_FLIGHT)
        started, cpu = time.perf_counter(), time.process_time()
        made = run(command, client, folder)
        own, cpu = made / (time.perf_counter() - started), (time.process_time() - cpu) / made
    server.terminate()
    print(f"{command}: {own:.0f} calls/s, bare {baseline:.0f}: {own / baseline:.1%}. {cpu * 1e3:.2f} ms of CPU a call")
    return own >= TARGET * baseline


class StandIn(Client):
    name = identity = "stand-in"
    concurrency = IN_FLIGHT

    def __init__(self, text: str) -> None:
        self._text, self._slots = text, asyncio.Semaphore(IN_FLIGHT)

    async def _complete(self, request: Request) -> Completion:
        async with self._slots:
            await asyncio.sleep(0)
        share = 0.6 + len(request.messages[-1]["content"].partition("[Response B]")[2]) / 10_000
        return Completion(text=self._text, chance_of_a=share if request.wants_chance else None)


def peak(command: str, folder: str) -> tuple[float, int, float]:
    started = time.perf_counter()
    calls = run(command, StandIn(REPLIES[command]), folder)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, calls, time.perf_counter() - started


def memory(command: str, resume: bool) -> bool:
    peaks = []
    for count, runs in ((SMALL[command], 1), (10 * SMALL[command], 1 + resume)):
        with tempfile.TemporaryDirectory() as folder:
            write_data(command, count, folder)
            for _ in range(runs):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    mebibytes, calls, seconds = process.submit(peak, command, folder).result()
                print(
                    f"{command}: {count:,} rows, {calls:,} calls, {seconds:.0f} s, peak {mebibytes:.0f} MiB", flush=True
                )
                peaks.append(mebibytes)
    return max(peaks) <= MOST_GROWTH * peaks[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("speed", "memory"))
    parser.add_argument("--only", choices=tuple(SMALL))
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--calls", type=int, default=50 * IN_FLIGHT)
    arguments = parser.parse_args()
    commands = [arguments.only] if arguments.only else list(SMALL)
    passed = [
        speed(name, arguments.calls) if arguments.what == "speed" else memory(name, arguments.resume)
        for name in commands
    ]
    if not all(passed):
        sys.exit("Below the target.")


if __name__ == "__main__":
    main()
