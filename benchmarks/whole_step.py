"""A whole GRPO step on a CPU: `rubric-rm train`, the same with OpenRLHF's own passes, and TRL's `GRPOTrainer`.

A step samples 8 outputs of 64 tokens for each of 2 prompts, scores them and trains on them, in float32 with no KL term.
Ours also sends the new weights to the engine. The prompts are random words, so the samples differ, and so do their
rewards. The first step warms up. Needs `pip install trl`.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

PROMPTS, SAMPLES, NEW_TOKENS, RATE = 2, 8, 64, 1e-6
# The prompts' tokens in a micro-batch that shares nothing. Twice as many do not fit in 24 GB.
PLAIN_TOKENS = 2048
TIMES_TRL = {420: 6.0, 1000: 9.0}


def noise(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


def reward_func(queries: list[str], prompts: list[str], labels: list[str]) -> dict[str, Any]:
    """This script is also the run's reward file."""
    return {"rewards": list(map(noise, queries))}


def random_prompts(model: str, tokens: int, count: int) -> list[str]:
    """Each has that many tokens in the chat template."""
    from transformers import AutoTokenizer

    tokenizer, draw = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [word for token in range(1000, 9000) if (word := tokenizer.decode(token))[0] == " " and word[1:].isalpha()]
    empty = tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)["input_ids"]
    return ["".join(draw.choices(words, k=tokens - len(empty))) for _ in range(count)]


def ours(model: str, prompts: list[str], folder: Path, micro_batch: int, *, shared: bool) -> list[float]:
    """When each step ended."""
    from small_grpo import small_grpo
    from truthfulqa import rubric_rm, write

    data, run = write(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts]), folder / f"shared_{shared}"
    flags = [*small_grpo(PROMPTS, SAMPLES, NEW_TOKENS, RATE), "--share_prompts", shared, "--remote_rm_url", __file__]
    flags += ["--policy", "--data.max_samples", len(prompts), "--data.max_len", 2048]
    if not shared:
        flags += ["--train.micro_batch_size", micro_batch, "--rollout.micro_batch_size", micro_batch]
    rubric_rm("train", "demo_grpo", "--model", model, "--data", data, "--out", run, "--device", "cpu", *flags)
    return sorted(saved.stat().st_mtime for saved in (run / "rollouts").iterdir())


def trl(model: str, prompts: list[str], folder: Path, micro_batch: int, *, checkpointing: bool) -> list[float]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.time())

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [noise(completion[0]["content"]) for completion in completions]

    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=checkpointing,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        learning_rate=RATE,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        model_init_kwargs={"dtype": "float32"},
    )
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts])
    GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=rows, callbacks=[Clock()]).train()
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=list(TIMES_TRL), help="A prompt's length.")
    parser.add_argument("--steps", type=int, default=1, help="How many to time.")
    parser.add_argument("--checkpointing", action="store_true", help="Leave TRL's on, which is its slower default.")
    args = parser.parse_args()
    missed = []
    for tokens in args.tokens:
        prompts = random_prompts(args.model, tokens, PROMPTS * (args.steps + 1))
        with tempfile.TemporaryDirectory() as folder:
            fitting = [rows for rows in (2, 4, 8) if rows * tokens <= PLAIN_TOKENS]
            given = args.model, prompts, Path(folder), max(fitting, default=1)
            ends = {"ours": ours(*given, shared=True), "OpenRLHF's passes": ours(*given, shared=False)}
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                ends["TRL"] = pool.submit(trl, *given, checkpointing=args.checkpointing).result()
        seconds = {name: (times[-1] - times[0]) / (len(times) - 1) for name, times in ends.items()}
        figures = (f"{name} {own:.1f} s ({own / seconds['ours']:.1f}x)" for name, own in seconds.items())
        print(f"{tokens} prompt tokens: {', '.join(figures)}", flush=True)
        if seconds["TRL"] < TIMES_TRL.get(tokens, 0) * seconds["ours"]:
            missed.append(f"{TIMES_TRL[tokens]:g} times TRL's speed at {tokens} tokens")
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
