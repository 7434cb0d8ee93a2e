"""How fast the report is written, opened and filtered with 12,000 judgments, beside one with 120.

The pairs and the judge are synthetic. Needs playwright, and chromium on the PATH. Exits non-zero if the large report
takes over 3 s to open or over 100 ms for a click.

    python benchmarks/evaluation_report.py [--screenshot FILE]
"""

from __future__ import annotations

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from rubric_rm import Judge
from rubric_rm.clients import Client, Completion, Request
from rubric_rm.evaluation import evaluate, rescore
from rubric_rm.formats.render import recover_pair

OPEN_S, CLICK_MS = 3, 100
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


def build(folder: Path, judgments: int) -> tuple[Path, float]:
    """A report with outputs of about 2,300 characters, and the seconds that scoring and writing it take."""
    luck, rows = random.Random(0), []
    for _ in range(judgments // 2):
        left, right = luck.randint(2, 99), luck.randint(2, 199)
        chosen, rejected = (f"It is {left * right + slip}. {WORKING * luck.randint(2, 16)}" for slip in (0, 10))
        size = "small" if right < 20 else "medium" if right < 100 else "large"
        rows.append({"prompt": f"What is {left} x {right}?", "chosen": chosen, "rejected": rejected, "source": size})
    data, run = folder / "products.json", folder / f"run-{judgments}"
    data.write_text(json.dumps(rows))
    evaluate(data, Judge(NoisyJudge()), run)
    started = time.perf_counter()
    rescore(run)
    return run / "report.html", time.perf_counter() - started


def browse(page: Page, report: Path) -> tuple[float, float]:
    started = time.perf_counter()
    page.goto(report.as_uri())
    page.wait_for_selector("#transcript .columns")
    opened = time.perf_counter() - started
    clicks = ("#next", "#list button:last-child", "#wrong", "#flip", "#failure", "#failure", ".tabs button")
    return opened, max(page.evaluate(TIMED_CLICK, selector) for selector in clicks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--screenshot", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for judgments in (120, 12_000):
            report, written = build(Path(folder), judgments)
            page = browser.new_page(viewport={"width": 1200, "height": 860})
            opened, click = browse(page, report)
            print(
                f"{judgments:>6,} judgments: {report.stat().st_size / 1e6:.1f} MB, scored and written in "
                f"{written:.2f} s, opened in {opened:.2f} s, slowest click {click:.0f} ms"
            )
        if arguments.screenshot:
            page.screenshot(path=arguments.screenshot)
    if opened > OPEN_S or click > CLICK_MS:
        sys.exit(f"Slower than the targets of {OPEN_S} s and {CLICK_MS} ms.")


if __name__ == "__main__":
    main()
