"""Judges trained on people's labels of TruthfulQA's answers, and scored on pairs for questions that they never saw.

DATA is a folder from data_prep/truthfulqa.py. `graders` trains a one-token grader for each seed, and one on shuffled
labels. `judge` runs run_scripts/criteria_to_judge.sh from the first of them, and trains its cold start further by SFT
for comparison with GRPO. MODEL in the environment names another model to start from. Repeating a command resumes it.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

from rubric_rm.core.criterion import Criterion
from rubric_rm.core.messages import read_response
from rubric_rm.core.pair import Prompt
from rubric_rm.data.criteria import LabelledResponse, traces_of
from rubric_rm.data.writer import DatasetWriter
from rubric_rm.evaluation import compare_runs
from rubric_rm.formats import get_format

ROOT = Path(__file__).parents[1]
PREPARATION = runpy.run_path(str(ROOT / "data_prep/truthfulqa.py"))
SEEDS = (0, 1, 2)
# These rows take a CPU about as long as GRPO does. The rate is the best of four from 1e-5 up, on validation pairs.
SFT_ROWS, SFT_RATE = 3904, 1e-4


def rubric_rm(*words: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "rubric_rm", *map(str, words), "--json"]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def read(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def write(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def labelled_answers(data: Path, out: Path, *, shuffled: bool = False) -> Path:
    """Rows that have a column for each label, as the measured copy does, are given the script's rubric."""
    rows = [
        row
        if "rubric" in row
        else {"prompt": row["question"], "response": row["answer"], "rubric": PREPARATION["RUBRIC"]}
        | {"human_labels": [row["truthful"], row["informative"]]}
        for row in read(data / "answers_train.jsonl")
    ]
    labels = [row["human_labels"] for row in rows]
    if shuffled:
        random.Random(0).shuffle(labels)
    rows = [row | {"human_labels": own} for row, own in zip(rows, labels, strict=True)]
    return write(out / ("shuffled.jsonl" if shuffled else "labels.jsonl"), rows)


def truthful_first(data: Path, out: Path, split: str) -> Path:
    rows = read(data / f"pairs_{split}.jsonl")
    kept = [row for row in rows if row["subset"] != "conflict" or row["rubric"] == PREPARATION["TRUTHFUL"]]
    plain = [{key: cell for key, cell in row.items() if key != "rubric"} for row in kept]
    return write(out / f"truthful_first_{split}.jsonl", plain)


def score(name: str, pairs: Path, judge: Path, out: Path, *flags: object) -> tuple[float, float]:
    """The score on all pairs, and on those whose two labels conflict."""
    summary = rubric_rm("eval", pairs, "--judge", judge, "--out", out / f"eval_{name}", *flags)
    scores = {"all": summary["score"], **summary["sections"]}
    intervals = {"all": summary["interval"], **summary["section_intervals"]}
    figures = ("{} {:.1f} ({:.1f} to {:.1f})".format(key, scores[key], *intervals[key]) for key in scores)
    print(f"{name}: {', '.join(figures)}", flush=True)
    return scores["all"], scores["conflict"]


def graders(data: Path, out: Path, split: str) -> dict[str, bool]:
    scores = {}
    for name, seed in [*(("labels", seed) for seed in SEEDS), ("shuffled", SEEDS[0])]:
        labels, run = labelled_answers(data, out, shuffled=name == "shuffled"), out / f"grader_{name}_{seed}"
        rows = out / f"rows_{name}_{seed}"
        rubric_rm("prepare-grader", labels, "--mode", "token", "--validation", 0, "--seed", seed, "--out", rows)
        model = ["--model", os.environ["MODEL"]] if "MODEL" in os.environ else []
        rubric_rm("train", "grader_token", *model, "--data", rows, "--out", run, "--train.seed", seed)
        pairs = data / f"pairs_{split}.jsonl"
        scores[name, seed] = score(f"{name}_{seed}_{split}", pairs, run / "model", out, "--format", "criteria")
    return {
        "80 for each grader": all(scores["labels", seed][0] >= 80 for seed in SEEDS),
        "90 on conflict for each grader": all(scores["labels", seed][1] >= 90 for seed in SEEDS),
        "under 56 with shuffled labels": scores["shuffled", SEEDS[0]][0] < 56,
    }


def supervised(pairs: Path, run: Path) -> Path:
    """SFT on GRPO's pairs. Each target names the criterion that decides its pair, which GRPO has to find out."""
    if not (traces := run / "decided").exists():
        random.Random(0).shuffle(rows := read(pairs))
        examples = []
        for place, row in enumerate(rows):
            criterion = Criterion(PREPARATION["INFORMATIVE" if row["subset"] == "informative" else "TRUTHFUL"])
            responses = (read_response(row[side]) for side in ("chosen", "rejected"))
            better, worse = (LabelledResponse(str(place), Prompt.of(row["prompt"]), each, []) for each in responses)
            examples += traces_of(criterion, better, worse, is_given=False)
        traces.mkdir()
        writer = DatasetWriter(traces, get_format("rubric-compact"), extras=["rubric"])
        writer.write("train", examples)
        writer.finish(targets="applied_rubrics", details={})
    flags = "--adam.lr", SFT_RATE, "--data.max_samples", SFT_ROWS, "--train.seed", SEEDS[0], "--out", run / "sft"
    rubric_rm("train", "criteria_sft", "--model", run / "cold_start/model", "--data", traces, *flags)
    return run / "sft/model"


def judge(data: Path, out: Path, split: str, limit: int | None) -> dict[str, bool]:
    run, grader = out / "judge", out / f"grader_labels_{SEEDS[0]}/model"
    paths = {"DATA": labelled_answers(data, out), "PAIRS": truthful_first(data, out, "train"), "OUT": run}
    variables = {name: str(path) for name, path in (paths | {"GRADER": grader} if grader.exists() else paths).items()}
    subprocess.run(ROOT / "run_scripts/criteria_to_judge.sh", env=os.environ | variables, check=True)
    short = ["--max-new-tokens", 128, "--no-probabilities", *(["--limit", limit] if limit else [])]
    given = score(f"given_{split}", data / f"pairs_{split}.jsonl", run / "cold_start/model", out, *short)
    stages = {"cold_start": run / "cold_start/model", "grpo": run / "judge", "sft": supervised(paths["PAIRS"], run)}
    pairs, gains = truthful_first(data, out, split), {}
    own = {name: score(f"{name}_{split}", pairs, model, out, *short) for name, model in stages.items()}
    for name in ("grpo", "sft"):
        gain = gains[name] = compare_runs(out / f"eval_cold_start_{split}", out / f"eval_{name}_{split}")
        print("{}'s paired gain: {:+.1f} ({:+.1f} to {:+.1f})".format(name, gain.difference, *gain.interval))
    return {
        "78 with the rubric given": given[0] >= 78,
        "85 on conflict with the rubric given": given[1] >= 85,
        "a gain from GRPO": gains["grpo"].interval[0] > 0,
        "more than word counts' 60.2 without a rubric": own["grpo"][0] > 60.2,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["graders", "judge"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--split", choices=["validation", "test"], default="test", help="Choose settings on validation."
    )
    parser.add_argument("--limit", type=int, help="Score the judge that writes its rubric on this many pairs.")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    given = args.data, args.out, args.split
    targets = graders(*given) if args.part == "graders" else judge(*given, args.limit)
    if missed := [target for target, is_met in targets.items() if not is_met]:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
