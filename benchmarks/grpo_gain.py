"""Does GRPO improve a weak judge on real preferences, and how does it compare with as many minutes of SFT?

The judge has 135M parameters and gives only a verdict. Without --test it is scored on a tenth of the training file,
which it is never trained on: tune there. Finished stages are kept, so adding --test later only scores them.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path

from rubric_rm import Judge
from rubric_rm.data import prepare
from rubric_rm.evaluation import compare_runs, evaluate
from rubric_rm.training import train
from rubric_rm.training.plan.model import load_tokenizer
from rubric_rm.training.plan.recipe import load_recipe

SFT, GRPO = "demo_direct_sft", "demo_direct_grpo"


def timed(out: Path, recipe: str, model: str | Path, data: Path, *flags: str) -> dict[str, float]:
    """Seconds that the stage took when it ran: in all, and for a step."""
    record, started, reached = out.with_suffix(".json"), time.monotonic(), {}

    def note_step(stage: str, done: int, _: int | None) -> None:
        if stage == "Training":
            reached.setdefault(done, time.monotonic())

    train(recipe, model=model, data=data, out=out, flags=flags, address="local", progress=note_step)
    if not record.exists():
        first, last = min(reached), max(reached)
        step = (reached[last] - reached[first]) / max(last - first, 1)
        record.write_text(json.dumps({"all": time.monotonic() - started, "step": step}))
    return json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Short labelled pairs, in any layout that `prepare` reads.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--test", help="Score on this file.")
    parser.add_argument("--exclude", help="Drop training pairs that overlap this file. Default: --test.")
    parser.add_argument("--arms", nargs="*", choices=("grpo", "soft_grpo", "more_sft"), default=["grpo", "more_sft"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    out, data, cold_start = args.out, args.out / "data", args.out / "cold_start" / "model"
    overlap = list(filter(None, [args.exclude or args.test]))
    options = {"tokenizer": load_tokenizer(args.model), "max_tokens": 512, "drop_overlap": bool(overlap)}
    options |= {"format": "direct", "validation": 0.1, "check_overlap": overlap}
    pairs = prepare(args.data, data, both_orders=True, **options)
    seconds = {"cold_start": timed(out / "cold_start", SFT, args.model, data)}
    if {"grpo", "more_sft"} & set(args.arms):
        seconds["grpo"] = timed(out / "grpo", GRPO, cold_start, data)
    if "soft_grpo" in args.arms:
        # As many pairs and samples a step. Position consistency shows both orders by itself, so it takes one.
        prepare(args.data, out / "one_order", **options)
        size = {name: int(values[0]) for name, values in load_recipe(GRPO).flags.items() if "".join(values).isdigit()}
        flags = f"""--position_consistency soft --rollout.batch_size {size["rollout.batch_size"] // 2}
            --rollout.n_samples_per_prompt {2 * size["rollout.n_samples_per_prompt"]}
            --data.max_samples {size["data.max_samples"] // 2}"""
        seconds["soft_grpo"] = timed(out / "soft_grpo", GRPO, cold_start, out / "one_order", *flags.split())
    if "more_sft" in args.arms:
        spare = seconds["grpo"]["all"] - seconds["cold_start"]["all"]
        rows = int(load_recipe(SFT).flags["data.max_samples"][0]) + 8 * round(spare / seconds["cold_start"]["step"])
        epochs = -(-rows // pairs.splits["train"])
        flags = f"--data.max_samples {rows // epochs // 8 * 8} --train.max_epochs {epochs}"
        seconds["more_sft"] = timed(out / "more_sft", SFT, cold_start, data, *flags.split())

    scored, lines, gains = out / ("test" if args.test else "validation"), [], {}
    for stage, took in seconds.items():
        with Judge.load(out / stage / "model", max_new_tokens=2) as judge:
            summary = evaluate(args.test or data, judge, scored / stage, keep_unparsable=True)
        line = "{:<11}{:5.1f} min  {:5.1f} ({:.1f} to {:.1f})".format(
            stage, took["all"] / 60, summary.score, *summary.interval
        )
        line += f"  A {summary.bias['picks_first'] or 0:3.0f}%"
        if stage != "cold_start":
            gains[stage] = compare_runs(scored / "cold_start", scored / stage, keep_unparsable=True)
            line += "  {:+.1f} ({:+.1f} to {:+.1f})".format(gains[stage].difference, *gains[stage].interval)
        lines.append(line)
    print(f"\n{summary.items} {scored.name} pairs in both orders, with 95% intervals", *lines, sep="\n")
    if "grpo" in gains and gains["grpo"].interval[0] <= 0:
        sys.exit("Missed: a gain from GRPO whose interval lies above zero")


if __name__ == "__main__":
    main()
