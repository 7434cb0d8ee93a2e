"""Whether GRPO on a rubric writer makes a fixed judge more accurate, on the demo's task.

    python benchmarks/writer_gain.py OUT

One cold start, which sees no preference label, is both the fixed judge and the writer's starting point. The control is
the same GRPO with the requests shuffled among the pairs. Each writer's rubrics for the held-out pairs go to that
same judge.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from small_grpo import small_grpo

from rubric_rm.data.writer import DatasetWriter, Example
from rubric_rm.demo import shop
from rubric_rm.demo.stages import NEW_TOKENS, Stages
from rubric_rm.evaluation import compare_runs, evaluate
from rubric_rm.formats import get_format
from rubric_rm.judging.judge import Judge
from rubric_rm.rubric_writing import write_rubrics

FORMAT = "shared-rubric-compact"
STEPS, PROMPTS, SAMPLES = 12, 12, 8
JUDGE_FLAGS = f"--judge.max_new_tokens {NEW_TOKENS} --judge.genrm_parse_retries 0".split()


def dataset(folder: Path, examples: Iterable[Example], targets: str = "templated") -> Path:
    if not folder.exists():
        writer = DatasetWriter(folder, get_format(FORMAT))
        writer.write("train", examples)
        writer.finish(targets=targets)
    return folder


def in_two_turns(example: Example) -> Example:
    rubric, _, judgment = str(example.target).removeprefix("<rubric>").partition("</rubric>")
    return example._replace(pair=replace(example.pair, rubric=rubric), target=judgment)


def with_other_requests(examples: list[Example], seed: int) -> list[Example]:
    """Shuffled labels would be no control: every pair holds the right move, so its rubric would still be paid most."""
    requests = random.Random(seed).sample([example.pair.conversation for example in examples], len(examples))
    return [e._replace(pair=replace(e.pair, conversation=said)) for e, said in zip(examples, requests, strict=True)]


def held_out(file: Path) -> Path:
    pairs = (case.pair if case.pair.winner == "A" else case.pair.swapped() for case in shop.held_out())
    rows = ({"prompt": p.conversation[0].content, "chosen": p.a[0].content, "rejected": p.b[0].content} for p in pairs)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    out, stages = args.out, Stages(args.out, args.seed)
    traces = dataset(out / "traces", map(in_two_turns, shop.applied_rubrics(120, args.seed)), "applied_rubrics")
    writers = {"cold_start": (judge := stages.train("demo_shop_sft", "cold_start", args.model, traces))}
    for name in ("trained", "shuffled"):
        pairs = list(shop.preferences(STEPS * PROMPTS, args.seed))
        pairs = with_other_requests(pairs, args.seed) if name == "shuffled" else pairs
        flags = ["--judge", str(judge), *JUDGE_FLAGS, *small_grpo(PROMPTS, SAMPLES, 20, 1.5e-5)]
        writers[name] = stages.train("rubric_writer", name, judge, dataset(out / f"{name}_pairs", pairs), flags)
    test = held_out(out / "held_out.jsonl")
    for name, writer in writers.items():
        with Judge.load(writer, max_new_tokens=NEW_TOKENS) as model:
            if (written := write_rubrics(test, model, out / f"rubrics_{name}")).written < written.rows:
                sys.exit(f"Missed: a rubric for every prompt from the writer {name}")
        with Judge.load(judge, max_new_tokens=NEW_TOKENS) as fixed:
            summary = evaluate(
                out / f"rubrics_{name}", fixed, stages.evaluation(name), rubric_mode="given", keep_unparsable=True
            )
        print("With the rubrics of {}: {:.1f} ({:.1f} to {:.1f})".format(name, summary.score, *summary.interval))
    gains = {name: compare_runs(*map(stages.evaluation, (name, "trained"))) for name in ("cold_start", "shuffled")}
    for name, gain in gains.items():
        print("Trained less {}: {:+.1f} ({:+.1f} to {:+.1f})".format(name, gain.difference, *gain.interval))
    if not min(gain.interval[0] for gain in gains.values()) > 0:
        sys.exit("Missed: a gain whose interval is above zero")


if __name__ == "__main__":
    main()
