"""Whether a policy that is trained against criteria meets more of them, by a program's check and not its grader's.

    python benchmarks/criteria_gain.py OUT

The policy answers the demo's customers. Each prompt's rubric gives 2 points for the move that fits it, and -1 for each
of the other two. The grader is the same small model, trained on the program's labels by SFT and then by GRPO. The
control is the same policy run with the rubrics shuffled among the prompts. All of the data is synthetic.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy.stats import ttest_rel
from small_grpo import small_grpo

from rubric_rm import Message, Rubric
from rubric_rm.clients import Request, Sampling, load_client
from rubric_rm.core.criterion import Criterion
from rubric_rm.core.pair import Prompt
from rubric_rm.data.criteria import Labelled, LabelledResponse
from rubric_rm.demo.shop import Split, shop, wordings
from rubric_rm.demo.stages import Stages
from rubric_rm.grading.training_data import write_grader_dataset
from rubric_rm.judging.grader import Grader

CHECKS = {"apology": "sorry|apolog[a-z]*", "thanks": "thanks?|grateful", "question": r"\?"}
TEXTS = {"apology": "Makes an apology.", "thanks": "Gives thanks.", "question": "Asks a question."}
STEPS, PROMPTS, SAMPLES, NEW_TOKENS, GRADER_TOKENS = 14, 9, 8, 20, 28
GRADER_SFT_ROWS, GRADER_GRPO_ROWS = 720, 48


def found(move: str, response: str) -> str | None:
    return (match := re.search(CHECKS[move], response, re.IGNORECASE)) and match[0]


def rows(split: Split, count: int, draw: random.Random) -> list[dict[str, Any]]:
    made = []
    for kind, wording in islice(wordings(split, draw), count):
        said, best = wording.format(draw.choice(shop().items[split])), shop().requests[kind].best
        rubric = [{"criterion": text, "points": 2 if move == best else -1} for move, text in TEXTS.items()]
        made.append({"prompt": f'A customer writes: "{said}" Reply in a few words.', "rubrics": rubric})
    return made


def answers(model: str | Path, prompts: list[dict[str, Any]], samples: int, seed: int) -> list[list[str]]:
    async def sample() -> list[str]:
        sampling = Sampling(max_new_tokens=NEW_TOKENS, temperature=1, seed=seed)
        chats = ([{"role": "user", "content": row["prompt"]}] for row in prompts)
        calls = (client.complete(Request(chat, sampling, vote)) for chat in chats for vote in range(samples))
        return [completion.text for completion in await asyncio.gather(*calls)]

    client = load_client(model)
    texts = asyncio.run(sample())
    client.close()
    return [texts[start : start + samples] for start in range(0, len(texts), samples)]


def labelled(prompts: list[dict[str, Any]], texts: list[list[str]], draw: random.Random) -> Iterator[LabelledResponse]:
    """The starting model seldom makes some of the moves, so each is also put into a third of its answers."""
    for number, (row, (text,)) in enumerate(zip(prompts, texts, strict=True)):
        words = text.split(" ")
        for replies in shop().replies.values():
            if draw.random() < 1 / 3:
                words.insert(draw.choice([0, len(words), draw.randint(0, len(words))]), draw.choice(replies))
        response = Message("assistant", " ".join(words))
        signs = {move: found(move, response.content) for move in TEXTS}
        labels = [
            Labelled(Criterion(TEXTS[move]), bool(word), reason=f"Sign of {move}: {word or 'none'}")
            for move, word in signs.items()
        ]
        yield LabelledResponse(str(number), Prompt.of(row["prompt"]), (response,), labels)


def trained_grader(stages: Stages, model: str, seed: int) -> Path:
    sft, rl = stages.out / "grader_traces", stages.out / "grader_labels"
    if not rl.exists():
        draw = random.Random(f"grader {seed}")
        prompts = rows("train", (GRADER_SFT_ROWS + GRADER_GRPO_ROWS) // len(TEXTS), draw)
        examples = list(labelled(prompts, answers(model, prompts, 1, seed), draw))
        write_grader_dataset(examples[: GRADER_SFT_ROWS // len(TEXTS)], sft)
        write_grader_dataset(examples[GRADER_SFT_ROWS // len(TEXTS) :], rl)
    sizes = f"--data.max_samples {GRADER_SFT_ROWS} --train.batch_size 18 --train.micro_batch_size 18 --adam.lr 2e-4"
    cold_start = stages.train("demo_shop_sft", "grader_sft", model, sft, sizes.split())
    return stages.train("grader_grpo", "grader", cold_start, rl, small_grpo(12, 8, GRADER_TOKENS, 3e-6))


def trained_policy(stages: Stages, name: str, model: str, grader: Path, seed: int) -> Path:
    prompts = rows("train", STEPS * PROMPTS, draw := random.Random(f"policy {seed}"))
    if name == "shuffled":
        rubrics = draw.sample([row["rubrics"] for row in prompts], len(prompts))
        prompts = [{**row, "rubrics": rubric} for row, rubric in zip(prompts, rubrics, strict=True)]
    (file := stages.out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    judge = f"--judge.max_new_tokens {GRADER_TOKENS} --judge.genrm_parse_retries 0".split()
    flags = ["--judge", str(grader), *judge, *small_grpo(PROMPTS, SAMPLES, NEW_TOKENS, 2e-5)]
    return stages.train("policy_criteria", name, model, file, flags)


def checked_score(row: dict[str, Any], text: str) -> float:
    return 100 * (Rubric.of(row["rubrics"]).score([bool(found(move, text)) for move in TEXTS]) or 0)


def agreement(grader: Path, prompts: list[dict[str, Any]], texts: list[list[str]]) -> float:
    async def grades() -> list[Any]:
        calls = (model.agrade(row["prompt"], own[0], row["rubrics"]) for row, own in zip(prompts, texts, strict=True))
        return await asyncio.gather(*calls)

    with Grader.load(grader, max_new_tokens=GRADER_TOKENS) as model:
        said = [each.met for grade in asyncio.run(grades()) for each in grade.criteria]
    checked = [bool(found(move, own[0])) for own in texts for move in TEXTS]
    return fmean(verdict is check for verdict, check in zip(said, checked, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    stages = Stages(args.out, args.seed)
    grader, policies = trained_grader(stages, args.model, args.seed), {"start": args.model}
    for name in ("trained", "shuffled"):
        policies[name] = trained_policy(stages, name, args.model, grader, args.seed)
    prompts = rows("held_out", sum(len(kind.held_out) for kind in shop().requests.values()), random.Random("held out"))
    texts = {name: answers(policy, prompts, 4, args.seed) for name, policy in policies.items()}
    scores = {
        name: [fmean(checked_score(row, text) for text in own) for row, own in zip(prompts, sampled, strict=True)]
        for name, sampled in texts.items()
    }
    print(f"Held-out score by the program, on {len(prompts)} prompts with 4 samples each:")
    for name, own in scores.items():
        print(f"  {name}: {fmean(own):.1f}, such as {[sampled[0] for sampled in texts[name][:3]]}")
    lows = []
    for other in ("start", "shuffled"):
        low, high = ttest_rel(scores["trained"], scores[other]).confidence_interval()
        print(
            f"Trained less {other}: {fmean(scores['trained']) - fmean(scores[other]):+.1f} ({low:+.1f} to {high:+.1f})"
        )
        lows.append(low)
    print(f"The grader agrees with the program on {agreement(grader, prompts, texts['trained']):.1%} of the verdicts.")
    if not min(lows) > 0:
        sys.exit("Missed: a gain whose interval is above zero")


if __name__ == "__main__":
    main()
