"""The tokens that the actor reads in a rollout of the README's recipe on eight ranks, with and without sharing.

    python benchmarks/shared_batches.py [--prompts 1024] [--lengths 1500 6000]

Synthetic samples go through OpenRLHF's own experience maker and replay buffer, first as they are and then with our
patches. No model runs. A step's figure is that of its busiest rank, and "in lockstep" takes the busiest of each
micro-batch. Lengths are log-normal, with a sigma of 0.4 among prompts and among a group's outputs, and of 0.3 among the
groups' mean outputs. No two prompts or outputs begin alike.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from types import SimpleNamespace
from typing import Any

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from rubric_rm.training.patches import batches, sharing
from rubric_rm.training.patches.prefix_tree import PrefixTree
from rubric_rm.training.patches.table import apply_group
from rubric_rm.training.plan.flags import merge
from rubric_rm.training.plan.recipe import load_recipe
from rubric_rm.training.plan.settings import resolve_settings

RECIPE, RANKS, OUTPUT = "grpo_kl_1e-3_qwen", 8, 800


def rollout(settings: Any, prompt_tokens: int, seed: int) -> list[Any]:
    from openrlhf.trainer.ppo_utils.experience import Experience

    draw, samples, most = random.Random(seed), [], settings.rollout.max_new_tokens

    def around(mean: float, sigma: float, limit: int) -> int:
        return min(round(mean * draw.lognormvariate(-(sigma**2) / 2, sigma)), limit)

    for group in range(settings.rollout.batch_size):
        prompt, mean = around(prompt_tokens, 0.4, settings.data.max_len - most), around(OUTPUT, 0.3, most)
        for number in range(settings.rollout.n_samples_per_prompt):
            tokens = torch.tensor([[group] * prompt + [number] * around(mean, 0.4, most)], dtype=torch.int16)
            masks = {
                "attention_mask": torch.ones_like(tokens),
                "action_mask": torch.arange(1, tokens.numel()) >= prompt,
            }
            masks["action_mask"] = masks["action_mask"][None]
            samples.append(Experience(sequences=tokens, total_length=torch.tensor([tokens.numel()]), **masks))
    return samples


def count(settings: Any, samples: list[Any], *, shared: bool) -> dict[str, float]:
    from openrlhf.trainer.ppo_utils import experience, experience_maker, replay_buffer

    def tokens(batch: Any) -> int:
        return (
            PrefixTree(batch.sequences, batch.action_mask).tokens.numel() if shared else int(batch.total_length.sum())
        )

    started = time.process_time()
    strategy = SimpleNamespace(args=settings, ds_device_mesh={"dp": SimpleNamespace(get_group=lambda: None)})
    maker = experience_maker.RemoteExperienceMaker(*[None] * 5, strategy, SimpleNamespace(pad_token_id=0))
    read = maker.split_rollout_samples(samples)
    dealt = experience.balance_experiences(read, settings)
    seconds = time.process_time() - started
    buffers = [replay_buffer.NaiveReplayBuffer(1, dynamic_batch=True) for _ in dealt]
    for buffer, own in zip(buffers, dealt, strict=True):
        buffer.append(own)
    # The ranks take turns here, so a first round collects what they would reduce to its maximum.
    needs: list[Any] = []
    for reduce in (lambda own, op: needs.append(own) or own, lambda own, op: torch.stack(needs).amax(0)):
        for buffer in buffers:
            actor, strategy.all_reduce = SimpleNamespace(shared_pass=SimpleNamespace(is_verified=shared)), reduce
            sharing._now.trainer = SimpleNamespace(actor=actor, replay_buffer=buffer, args=settings)
            buffer.setup_dynamic_batch(strategy)
    trained = torch.tensor([[tokens(b.collate_fn([b[n]])) for n in range(len(b))] for b in buffers])
    ends = torch.tensor(buffers[0].dynamic_optimizer_step).nonzero().flatten() + 1
    steps = torch.stack([step.sum(1).max() for step in trained.tensor_split(ends[:-1], 1)])
    reading = torch.tensor(list(map(tokens, read))).view(RANKS, -1)
    return {
        "training": int(steps.sum()),
        "training_in_lockstep": int(trained.amax(0).sum()),
        "reading": int(reading.sum(1).max()),
        "largest_micro_batch": int(max(trained.max(), reading.max())),
        "dealing_cpu_seconds": round(seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1024)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1500, 6000])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    given = {"reward.remote_url": ["unused.py"], "rollout.batch_size": [str(options.prompts)]}
    settings = resolve_settings("ppo", merge(load_recipe(RECIPE).flags, given))
    apply_group("cpu")
    torch.distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    rollouts = {length: rollout(settings, length, options.seed) for length in options.lengths}
    stock = {length: count(settings, samples, shared=False) for length, samples in rollouts.items()}
    apply_group("under_ray")
    apply_group("share_prompts")
    batches._dealer.shares_prompts = True
    for length, samples in rollouts.items():
        ours = count(settings, samples, shared=True)
        fewer = {
            key: round(stock[length][key] / ours[key], 2) for key in ("training", "training_in_lockstep", "reading")
        }
        print(json.dumps({"prompt": length, "times_fewer": fewer, "stock": stock[length], "shared": ours}))


if __name__ == "__main__":
    main()
