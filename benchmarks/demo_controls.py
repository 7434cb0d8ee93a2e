"""Two controls for a finished default demo, and the learning curves of all the demos given.

GRPO is run again from the first demo's cold start with its labels shuffled, which must teach nothing. And its trained
judge is made to begin with each rubric in turn, to see whether the verdict follows from the rubric.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from statistics import fmean

from rubric_rm.core.pair import Pair
from rubric_rm.demo import shop
from rubric_rm.demo.stages import FORMAT, NEW_TOKENS, Stages
from rubric_rm.evaluation import compare_runs
from rubric_rm.formats import get_format
from rubric_rm.readers.sources import read_manifest
from rubric_rm.runs.history import read_metrics

MOST_WHEN_SHUFFLED = 60


def seed_of(demo: Path) -> int:
    manifest = read_manifest(demo / shop.DATASET) or sys.exit(f"{demo} holds no default demo. Run `rubric-rm demo`.")
    return int(manifest["settings"]["seed"])


def shuffled_labels(demo: Path) -> float:
    stages, data = Stages(demo, seed_of(demo)), demo / "shuffled_pairs"
    shop.write_preferences(data, seed_of(demo), shuffle_labels=True)
    summary = stages.score("shuffled", stages.train(shop.GRPO_RECIPE, "shuffled", demo / "sft/model", data), data)
    change = compare_runs(stages.evaluation("cold_start"), stages.evaluation("shuffled"))
    print("Shuffled labels: {:.1f} ({:.1f} to {:.1f}),".format(summary.score, *summary.interval), end=" ")
    print("{:+.1f} ({:+.1f} to {:+.1f}) from the cold start".format(change.difference, *change.interval))
    return summary.score


def forced_rubrics(demo: Path) -> dict[str, float]:
    """Accuracy on the held-out pairs in both orders, by the criterion that the judge's rubric is made to name."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from rubric_rm.clients.local.decoding import DecodingParams, Generation, decode, decoder_for
    from rubric_rm.clients.local.shared_prefix import pack_weights

    tokenizer, format = AutoTokenizer.from_pretrained(demo / "grpo/model"), get_format(FORMAT)
    model = AutoModelForCausalLM.from_pretrained(demo / "grpo/model", dtype=torch.float32).eval()
    pack_weights(model)

    def verdicts(starts: list[tuple[Pair, str]]) -> list[str | None]:
        chats = [format.messages(pair) for pair, _ in starts]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        # The closing bracket shares a token with what follows it, so the judge is left to write it.
        texts = [prompt + rubric.removesuffix(">") for prompt, (_, rubric) in zip(prompts, starts, strict=True)]
        greedy, rows = DecodingParams(NEW_TOKENS, temperature=0), tokenizer(texts, add_special_tokens=False).input_ids
        outputs = [Generation(tuple(tokens), greedy, torch.Generator()) for tokens in rows]
        list(decode(decoder_for(model), outputs, {tokenizer.eos_token_id}))
        return [format.parse(tokenizer.decode(output.tokens)).verdict for output in outputs]

    starts: dict[str, list[tuple[Pair, str]]] = {"the better reply": [], "the worse reply": []}
    for case in shop.held_out():
        moves = case.moves if case.pair.winner == "A" else case.moves[::-1]
        for name, move in zip(starts, moves, strict=True):
            rubric = shop.shop().requests[case.kind].rubric(move)
            starts[name] += [(case.pair, rubric), (case.pair.swapped(), rubric)]
    found = {name: verdicts(forced) for name, forced in starts.items()}
    scores = {}
    for name, forced in starts.items():
        scores[name] = 100 * fmean(v == pair.winner for v, (pair, _) in zip(found[name], forced, strict=True))
        print(f"Forced to ask for what {name} does: {scores[name]:.1f}")
    print(f"The verdict changed in {fmean(a != b for a, b in zip(*found.values(), strict=True)):.1%} of judgments")
    return scores


def draw(demos: list[Path], path: Path) -> None:
    from matplotlib import ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.add_subplot()
    runs = [(demo / "grpo", f"seed {seed_of(demo)}", {}) for demo in demos]
    for run, label, style in (*runs, (demos[0] / "shuffled", "shuffled labels", {"color": "grey", "linestyle": "--"})):
        steps = read_metrics(run)
        axes.plot([step["step"] for step in steps], [step["accuracy"] for step in steps], label=label, **style)
    axes.set(xlabel="GRPO step", ylabel="right verdicts on new training pairs", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(runs) + 1, loc="lower center")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demos", type=Path, nargs="+", help="The --out of `rubric-rm demo`, for each seed.")
    parser.add_argument("--plot", type=Path, help="Where to draw the curves.")
    args = parser.parse_args()
    shuffled, forced = shuffled_labels(args.demos[0]), forced_rubrics(args.demos[0])
    if args.plot:
        draw(args.demos, args.plot)
    if shuffled >= MOST_WHEN_SHUFFLED:
        sys.exit(f"Missed: under {MOST_WHEN_SHUFFLED} with shuffled labels")
    if forced["the worse reply"] >= 50:
        sys.exit("Missed: verdicts that follow a wrong rubric")


if __name__ == "__main__":
    main()
