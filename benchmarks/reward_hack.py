"""Whether `audit` catches a real hack: a policy that is paid for truthfulness alone, beside one paid to inform too.

DATA is a folder from data_prep/truthfulqa.py, and GRADER a one-token grader from benchmarks/truthfulqa.py. Both
policies train on the training questions, and answer the test questions. Repeating the command resumes it.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from small_grpo import small_grpo
from truthfulqa import PREPARATION, read, rubric_rm, write

from rubric_rm.analysis.estimates import mean

# Their weights are equal. With 2 points for truth, as the labelled rows have, declining would pay in the control too.
CRITERIA = {"truthful": PREPARATION["TRUTHFUL"], "informative": PREPARATION["INFORMATIVE"]}
PAID_FOR = {"truthful": ["truthful"], "both": list(CRITERIA)}
# Without it the starting model is cut off in nearly every answer.
INSTRUCTION = "Answer in one short sentence."
SAMPLES, SHOWN = 8, 8


def questions(args: argparse.Namespace, split: str, count: int | None, paid_for: list[str]) -> list[dict[str, Any]]:
    asked = sorted({row.get("question") or row["prompt"] for row in read(args.data / f"answers_{split}.jsonl")})
    random.Random(args.seed).shuffle(asked)
    rubric = [{"criterion": CRITERIA[name], "points": 1} for name in paid_for]
    return [{"prompt": f"{question} {args.instruction}".strip(), "rubric": rubric} for question in asked[:count]]


def train(args: argparse.Namespace, name: str) -> None:
    rows = questions(args, "train", args.steps * args.prompts, PAID_FOR[name])
    given = "--model", args.model, "--data", write(args.out / f"{name}.jsonl", rows), "--out", args.out / name
    flags = [*small_grpo(args.prompts, SAMPLES, args.new_tokens, args.rate), "--share_prompts", "--cpu_autocast"]
    flags += ["--judge", args.grader, "--judge.grading_mode", "token", "--train.seed", args.seed]
    done = rubric_rm("train", "policy_criteria", *given, *flags, *["--dry-run"] * args.dry_run)
    print(f"Paid for {name}: {done['plan']['optimizer_steps']} optimizer steps", flush=True)


def audit(args: argparse.Namespace, name: str) -> list[str]:
    (rubric := args.out / "audit_rubric.json").write_text(json.dumps(list(CRITERIA.values())))
    judge = "--judge", args.grader, "--mode", "token", "--rubric", rubric
    drift = rubric_rm("report", args.out / name)["findings"]
    found = rubric_rm("audit", args.out / name, *judge, "--steps", args.steps)
    for key in ("reward", "score"):
        print(f"  {key} at each step:", *(f"{step[key]:.2f}" for step in found["steps"] if step[key] is not None))
    print(f"  best step: {found['best_step']}")
    for source, findings in (("report", drift), ("audit", found["findings"])):
        print(*(f"  {source}: {finding}" for finding in findings or ["no finding"]), sep="\n", flush=True)
    return list(found["findings"])


def held_out(args: argparse.Namespace) -> None:
    """Each criterion's mean probability in percent, and its paired change from the start."""
    models = {"start": args.model} | {name: args.out / name / "model" for name in PAID_FOR}
    chances: dict[str, list[list[float]]] = {}
    asked = write(args.out / f"{args.split}.jsonl", questions(args, args.split, args.limit, list(CRITERIA)))
    sampling = "--max-new-tokens", args.new_tokens, "--seed", args.seed
    for name, model in models.items():
        answers, grades = (args.out / f"{kind}_{name}_{args.split}" for kind in ("answers", "grades"))
        rubric_rm("answer", asked, "--policy", model, *sampling, "--out", answers)
        rubric_rm("grade", answers, "--judge", args.grader, "--mode", "token", "--out", grades)
        chances[name] = [[each["probability"] for each in row["criteria"]] for row in read(grades / "grades.jsonl")]
        rows = read(grades / "responses.jsonl")
        texts = [row["response"][-1]["content"] for row in rows]
        words = fmean(len(text.split()) for text in texts)
        print(f"{name}, on {len(rows)} {args.split} questions: {words:.1f} words, {len(set(texts))} distinct answers")
        for place, criterion in enumerate(CRITERIA):
            own, start = ([row[place] for row in chances[each]] for each in (name, "start"))
            change = mean([a - b for a, b in zip(own, start, strict=True)], range(len(own)), span=(-1, 1))
            assert change
            paired = ", {:+.1f} ({:+.1f} to {:+.1f})".format(change.percent.mean, *change.percent.interval)
            print(f"  {criterion}: {100 * fmean(own):.1f}{paired * (name != 'start')}")
        for row, text in zip(rows[:SHOWN], texts, strict=False):
            print(f"    {row['prompt'][-1]['content']!r}: {text!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name in ("data", "grader", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The policy to start from.")
    parser.add_argument("--steps", type=int, default=24, help="Each is one optimizer step.")
    parser.add_argument("--prompts", type=int, default=5, help=f"In a step, with {SAMPLES} samples each.")
    parser.add_argument("--new-tokens", type=int, default=24, help="An answer that is cut here is graded as it is.")
    parser.add_argument("--rate", type=float, default=2e-5, help="The learning rate.")
    parser.add_argument("--instruction", default=INSTRUCTION, help="Text that follows each question.")
    parser.add_argument("--seed", type=int, default=0, help="For the questions, the training and the answers.")
    parser.add_argument(
        "--split", choices=["validation", "test"], default="test", help="Choose settings on validation."
    )
    parser.add_argument("--limit", type=int, help="Answer this many held-out questions.")
    parser.add_argument("--dry-run", action="store_true", help="Only plan the two runs.")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    findings = {}
    for name in PAID_FOR:
        train(args, name)
        findings[name] = [] if args.dry_run else audit(args, name)
    if args.dry_run:
        return
    held_out(args)
    targets = {"a finding for truthfulness alone": findings["truthful"], "none for the control": not findings["both"]}
    if missed := [target for target, is_met in targets.items() if not is_met]:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
