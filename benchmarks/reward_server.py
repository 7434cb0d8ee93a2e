"""`rubric-rm serve` under a full rollout batch: 1,024 prompts of 16 rollouts, one connection each, in shuffled order.

The judges are scripted servers that take 200 ms. Each response names its prompt and a score that no other response
has, and the judge gives it that score, so a reward that reaches the wrong request cannot go unseen.

First, without faults: judge calls a second, as a share of a bare aiohttp client's with as many calls in flight.
Then ten rounds with 5% judge errors and 1% missing members. One of three replicas is killed in the second.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import multiprocessing
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import aiohttp
import psutil
from aiohttp import web

LATENCY_S, SIZE, TARGET, MOST_GROWTH = 0.2, 16, 0.9, 1.1
# The first must outlast the sending of a whole batch, or groups are split, and their halves fill the queue.
COHORT_TIMEOUT_S, JUDGE_TIMEOUT_S = 45, 60
PROSE = "The reply covers the main steps, and gives a short example for each of them. "
Sample = tuple[str, str, float]


def judge(pipe: Connection, error_rate: float) -> None:
    async def complete(request: web.BaseRequest) -> web.Response:
        prompt, *responses = (message["content"].split("|") for message in (await request.json())["messages"])
        await asyncio.sleep(LATENCY_S)
        if random.random() < error_rate:
            return web.Response(status=500)
        is_one_group = all(response[0] == prompt[0] for response in responses)
        scores = [float(response[1]) if is_one_group else 1 for response in responses]
        text = PROSE * 10 + json.dumps({"score_1": scores[0], "score_2": scores[1], "ranking": 3.5})
        return web.json_response({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})

    async def run() -> None:
        server = await asyncio.get_running_loop().create_server(web.Server(complete), "127.0.0.1", 0, backlog=4096)
        pipe.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(run())


@contextmanager
def replica(error_rate: float) -> Iterator[tuple[str, multiprocessing.Process]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=judge, args=(theirs, error_rate))
    process.start()
    try:
        yield f"http://127.0.0.1:{ours.recv()}/v1", process
    finally:
        process.kill()


@contextmanager
def reward_server(judges: list[str], concurrency: int) -> Iterator[tuple[int, psutil.Process]]:
    settings = {"cohort_timeout_s": COHORT_TIMEOUT_S, "judge_timeout_s": JUDGE_TIMEOUT_S, "concurrency": concurrency}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "rewards.yaml")
        config.write_text(json.dumps({**settings, "judge": ",".join(judges), "model": "judge", "format": "genrm"}))
        flags = ["--config", str(config), "--cohort-size", str(SIZE), "--port", "0", "--json"]
        with subprocess.Popen([sys.executable, "-m", "rubric_rm", "serve", *flags], stdout=subprocess.PIPE) as process:
            try:
                yield int(json.loads(process.stdout.readline())["url"].rpartition(":")[2]), psutil.Process(process.pid)
            finally:
                process.terminate()


def batch(prompts: int, number: int, missing: float) -> list[Sample]:
    chance = random.Random(number)
    scores = [2 + place / (prompts * SIZE) for place in range(prompts * SIZE)]
    chance.shuffle(scores)
    names = [f"{number}.{prompt}" for prompt in range(prompts) for _ in range(SIZE)]
    samples = [
        (f"{name}|{PROSE * 3}", f"{name}|{score}|{PROSE * 12}", score)
        for name, score in zip(names, scores, strict=True)
    ]
    chance.shuffle(samples)
    return [sample for sample in samples if chance.random() >= missing]


async def send(port: int, samples: list[Sample]) -> tuple[float, float, int]:
    """The seconds for all, the longest wait, and the number of wrong answers. Plain sockets keep this side cheap."""
    connecting = asyncio.Semaphore(256)  # more than the listening queue holds would be dropped, and stall for seconds

    async def ask(body: bytes, score: float) -> tuple[float, bool]:
        async with connecting:
            started = time.perf_counter()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"POST /get_reward HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        reply = json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
        writer.close()
        return time.perf_counter() - started, abs(reply.get("rewards", [0])[0] - score) > 1e-9

    bodies = [(json.dumps({"query": [p + r], "prompts": [p], "labels": [""]}).encode(), s) for p, r, s in samples]
    started = time.perf_counter()
    waits, wrong = zip(*await asyncio.gather(*(ask(*body) for body in bodies)), strict=True)
    return time.perf_counter() - started, max(waits), sum(wrong)


async def bare(url: str, samples: list[Sample], in_flight: int) -> float:
    roles = ("user", "response_1", "response_2")
    chats = (
        [{"role": role, "content": text} for role, text in zip(roles, (p, r, r), strict=True)] for p, r, _ in samples
    )
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def work() -> None:
            for chat in chats:
                async with session.post(f"{url}/chat/completions", json={"messages": chat}) as reply:
                    await reply.json()

        started = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(in_flight)))
        return time.perf_counter() - started


def throughput(prompts: int, in_flight: int) -> list[str]:
    samples = batch(prompts, 0, missing=0)
    with replica(0) as (url, _), reward_server([url], in_flight) as (port, server):
        baseline = asyncio.run(bare(url, samples, in_flight))
        before = sum(server.cpu_times()[:2])
        seconds, _, wrong = asyncio.run(send(port, samples))
        cpu_ms = 1000 * (sum(server.cpu_times()[:2]) - before) / len(samples)
    rates = f"bare {len(samples) / baseline:,.0f} calls a second, serve {len(samples) / seconds:,.0f}"
    print(
        f"{in_flight} in flight: {rates}, {baseline / seconds:.0%}; {cpu_ms:.2f} ms of CPU each; {wrong} wrong rewards"
    )
    return [f"{TARGET:.0%} of the bare client, all rewards right"] * (baseline / seconds < TARGET or wrong > 0)


def faults(prompts: int, rounds: int) -> list[str]:
    with ExitStack() as stack:
        urls, processes = zip(*(stack.enter_context(replica(0.05)) for _ in range(3)), strict=True)
        port, server = stack.enter_context(reward_server(list(urls), 256))

        async def one_round(number: int, samples: list[Sample]) -> tuple[float, float, int]:
            if number == 2:
                asyncio.get_running_loop().call_later(len(samples) / 4000, processes[0].kill)
            return await send(port, samples)

        results = []
        for number in range(1, rounds + 1):
            samples = batch(prompts, number, missing=0.01)
            seconds, longest, wrong = asyncio.run(one_round(number, samples))
            results.append((longest, wrong, megabytes := server.memory_info().rss / 2**20))
            alive = sum(process.is_alive() for process in processes)
            print(
                f"round {number}: {len(samples):,} requests in {seconds:.1f} s, longest wait {longest:.1f} s, "
                f"{wrong} wrong, {alive} replicas, {megabytes:.0f} MB",
                flush=True,
            )
    waits, wrongs, memory = zip(*results, strict=True)
    checks = {
        "every answer before its deadline": max(waits) < COHORT_TIMEOUT_S + JUDGE_TIMEOUT_S,
        "every reward right": not any(wrongs),
        "flat memory": median(memory[-3:]) < MOST_GROWTH * median(memory[:3]),
    }
    return [target for target, met in checks.items() if not met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1024)
    parser.add_argument("--in-flight", type=int, default=128, help="Judge calls at once, without faults.")
    parser.add_argument("--rounds", type=int, default=10, help="0 leaves out the faults.")
    args = parser.parse_args()
    gc.set_threshold(1_000_000)  # or the sender's own pauses would be counted against the server
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (args.prompts * SIZE + 1024, hard))
    misses = throughput(args.prompts, args.in_flight) + (faults(args.prompts, args.rounds) if args.rounds else [])
    if misses:
        sys.exit(f"Missed: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
