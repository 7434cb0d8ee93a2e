"""The shared pass beside a packed one on one GPU: seconds, peak memory and gradients. Needs torch and transformers.

    PYTHONPATH=. python benchmarks/gpu_shared_pass.py [--batch PROMPTS SAMPLES PROMPT_TOKENS OUTPUT_TOKENS]...
    PYTHONPATH=. python benchmarks/gpu_shared_pass.py --rehearse

The model has random weights in the shape of Qwen2.5-7B, in bf16 with gradient checkpointing, and wants a card of 80 GB.
Each pass is the forward and backward pass of a policy gradient over one batch. The packed pass does as OpenRLHF does:
it puts whole samples in a row up to `--budget` tokens, and makes float32 logits for them all. It uses flash-attn if
that is installed, and otherwise torch's fused attention on each sample. `--rehearse` takes a tiny shape in float32 on a
CPU, which checks this script and says nothing about a GPU.

`peak_gib` is what a pass needs beside the weights and their gradients. The packed figure is higher than OpenRLHF's,
whose loss is flash-attn's fused one.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM, Qwen2Config

from rubric_rm.training.patches.prefix_tree import attend_over_trees, score_tokens

SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
QWEN_7B, TINY = ((28, 3584, 28, 4, 18944), 152064), ((2, 64, 4, 2, 128), 512)
# The README's recipe at two lengths, many short samples, and a prompt that is too short to be worth sharing.
BATCHES = [(1, 7, 1500, 800), (1, 7, 6000, 800), (8, 8, 300, 100), (1, 7, 100, 2000)]
# The most that the gradients may differ by, relative to their norm.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}


def attend_by_sample(_: Any, *tensors: Any, sample_tokens: int, scaling: float, **__: Any) -> tuple[Any, None]:
    """Packed samples of one length are the rows of a batch."""
    query, key, value = (tensor[0].unflatten(1, (-1, sample_tokens)).transpose(0, 1) for tensor in tensors[:3])
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(0, 1)[None], None


def packed(model: Any, sequences: torch.Tensor, weights: torch.Tensor, budget: int) -> None:
    length = sequences.shape[1]
    size = max(budget // length, 1)
    for rows, own in zip(sequences.split(size), weights.split(size), strict=True):
        positions = torch.arange(length, device=rows.device).repeat(len(rows))
        logits = model(rows.reshape(1, -1), position_ids=positions[None], sample_tokens=length).logits[0].float()
        surprise = functional.cross_entropy(logits, rows.roll(-1, 1).flatten(), reduction="none").view(rows.shape)
        (surprise[:, :-1] * own).sum().backward()
        del logits


def shared(model: Any, sequences: torch.Tensor, weights: torch.Tensor) -> None:
    (-score_tokens(model, sequences, weights != 0).log_probs * weights).sum().backward()


def measure(model: Any, one_pass: Callable[[], None], repeats: int) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """The first pass warms up. Returns the figures, and a copy of the gradients on the host."""
    on_gpu, seconds, held = model.device.type == "cuda", [], 0
    for _ in range(repeats + 1):
        model.zero_grad(set_to_none=False)
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        started = time.perf_counter()
        one_pass()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    peak = round((torch.cuda.max_memory_allocated() - held) / 2**30, 2) if on_gpu else None
    figures = {"seconds": statistics.median(seconds[1:]), "peak_gib": peak}
    return figures, [parameter.grad.to("cpu", copy=True) for parameter in model.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, nargs=4, action="append")
    parser.add_argument("--budget", type=int, default=16384)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Run this on a machine that has one, or add --rehearse.")
    (sizes, vocabulary), device, dtype = (QWEN_7B, "cuda", torch.bfloat16)
    if options.rehearse:
        (sizes, vocabulary), device, dtype = TINY, "cpu", torch.float32
        options.batch, options.budget = [(1, 7, 60, 32), (3, 4, 240, 8)], 512
    AttentionInterface.register("by_sample", attend_by_sample)
    attention = "flash_attention_2" if device == "cuda" and find_spec("flash_attn") else "by_sample"
    attend_over_trees(attention)
    torch.manual_seed(0)
    config = Qwen2Config(**dict(zip(SIZES, sizes, strict=True)), vocab_size=vocabulary, use_cache=False)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    gaps = []
    for batch in options.batch or BATCHES:
        prompts, samples, prompt, output = batch
        groups = torch.randint(vocabulary, (prompts, samples, prompt + output), device=device)
        groups[:, 1:, :prompt] = groups[:, :1, :prompt].clone()
        sequences = groups.flatten(0, 1)
        weights = torch.zeros(sequences[:, 1:].shape, device=device)
        weights[:, prompt - 1 :] = torch.randn(len(sequences), 1, device=device) / len(sequences) / output
        plain, expected = measure(model, partial(packed, model, sequences, weights, options.budget), options.repeats)
        ours, found = measure(model, partial(shared, model, sequences, weights), options.repeats)
        gap = math.hypot(*(a.to(device).float().dist(b.to(device)) for a, b in zip(expected, found, strict=True)))
        gaps.append(gap / math.hypot(*(gradient.to(device).float().norm() for gradient in expected)))
        card = torch.cuda.get_device_name() if device == "cuda" else "a rehearsal on a CPU"
        result = {"device": card, "attention": attention, "batch": batch, "packed": plain, "shared": ours}
        print(json.dumps({**result, "times_as_fast": plain["seconds"] / ours["seconds"], "gradient_gap": gaps[-1]}))
    if not max(gaps) <= TOLERANCE[dtype]:
        sys.exit(f"The gradients differ by {max(gaps):.2g} of their norm, and rounding explains {TOLERANCE[dtype]}.")


if __name__ == "__main__":
    main()
