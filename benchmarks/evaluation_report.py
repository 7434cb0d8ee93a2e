"""The memory and the time of `eval`, `compare` and `report`, and how fast the page opens and filters.

The pairs and the judge are synthetic, and each command runs in a process of its own. Needs playwright, chromium on the
PATH, and 4 GB of scratch space for 100,000 pairs. Exits non-zero if a command takes over 300 MB, or the page over 2 s
to open or over 100 ms for a click.

    python benchmarks/evaluation_report.py [--pairs N] [--screenshot FILE]
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rubric_rm import Judge
from rubric_rm.clients import Client, Completion, Request, Sampling
from rubric_rm.evaluation import compare_many, evaluate, rescore
from rubric_rm.formats.render import recover_pair

MOST_MB, OPEN_S, CLICK_MS = 300, 2, 100
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
WORKING = "Split the larger factor into tens and units, multiply each part, and add the two results. "
# From the click until the browser has laid the page out again.
TIMED_CLICK = """selector => {
    const started = performance.now();
    document.querySelector(selector).click();
    document.body.getBoundingClientRect();
    return performance.now() - started;
}"""


class NoisyJudge(Client):
    name = identity = "synthetic judge"
    concurrency = 8

    async def _complete(self, request: Request) -> Completion:
        pair, luck = recover_pair(request.messages[-1]["content"]), random.Random(request.seed)
        left, right = (int(word) for word in pair.conversation[0].content[:-1].split()[2::2])
        verdict = "A" if pair.a[0].content.startswith(f"It is {left * right}.") else "B"
        if luck.random() < (left + right) / 400:
            verdict = luck.choice("AAB")
        text = (
            f"<rubric>1. The product of {left} and {right} is right.\n2. The working is easy to follow.</rubric>\n"
            f"<eval>Response {verdict} meets the first criterion. {WORKING * 24}</eval>\n<answer>[[{verdict}]]</answer>"
        )
        return Completion(text=text[:200] if luck.random() < 0.01 else text, prompt_tokens=700, completion_tokens=550)


def write_pairs(data: Path, count: int) -> None:
    luck = random.Random(0)
    with data.open("w") as file:
        for _ in range(count):
            left, right = luck.randint(2, 99), luck.randint(2, 199)
            chosen, rejected = (f"It is {left * right + slip}. {WORKING * luck.randint(2, 16)}" for slip in (0, 10))
            size = "small" if right < 20 else "medium" if right < 100 else "large"
            row = {"prompt": f"What is {left} x {right}?", "chosen": chosen, "rejected": rejected, "source": size}
            file.write(json.dumps(row) + "\n")


def run(command: str, folder: Path, seed: int) -> tuple[float, float, float]:
    """The peak in MB, the seconds and the CPU seconds. Each judgment has about 2,300 characters."""
    started = time.perf_counter()
    if command == "eval":
        evaluate(folder / "products.jsonl", Judge(NoisyJudge(), sampling=Sampling(seed=seed)), folder / str(seed))
    elif command == "compare":
        compare_many([folder / "0", folder / "1"], folder / "comparison")
    else:
        rescore(folder / "0")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return peak, time.perf_counter() - started, time.process_time()


def browse(report: Path, screenshot: Path | None) -> tuple[float, float, float]:
    """The seconds until the first transcript shows, the browser's CPU seconds for that, and the slowest click in ms."""
    from playwright.sync_api import sync_playwright  # here, so that it adds nothing to the commands' memory

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1200, "height": 860})
        tools = browser.new_browser_cdp_session()

        def cpu_seconds() -> float:
            return sum(process["cpuTime"] for process in tools.send("SystemInfo.getProcessInfo")["processInfo"])

        time.sleep(5)  # the browser goes on starting after it has opened a tab
        cpu, started = cpu_seconds(), time.perf_counter()
        page.goto(report.as_uri())
        page.wait_for_selector("#transcript .columns")
        opened, cpu = time.perf_counter() - started, cpu_seconds() - cpu
        clicks = ("#next", "#list button:last-child", "#wrong", "#flip", "#failure", "#failure", ".tabs button")
        click = max(page.evaluate(TIMED_CLICK, selector) for selector in clicks)
        if screenshot:
            page.screenshot(path=screenshot)
    return opened, cpu, click


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--screenshot", type=Path)
    arguments, peaks = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        write_pairs((folder := Path(scratch)) / "products.jsonl", arguments.pairs)
        for command, seed in (("eval", 0), ("eval", 1), ("compare", 0), ("report", 0)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak, seconds, cpu = process.submit(run, command, folder, seed).result()
            print(f"{command}: peak {peak:.0f} MB, {seconds:.0f} s ({cpu:.0f} s of CPU)", flush=True)
            peaks.append(peak)
        opened, cpu, click = browse(report := folder / "0" / "report.html", arguments.screenshot)
        size = report.stat().st_size / 1e6
    print(f"page: {size:.1f} MB, opened in {opened:.2f} s ({cpu:.2f} s of CPU), slowest click {click:.0f} ms")
    if max(peaks) > MOST_MB or opened > OPEN_S or click > CLICK_MS:
        sys.exit(f"Over the targets of {MOST_MB} MB, {OPEN_S} s and {CLICK_MS} ms.")


if __name__ == "__main__":
    main()
