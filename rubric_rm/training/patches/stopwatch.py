"""How fast this CPU trains, timed on a pilot's samples with a copy of the model that is then thrown away."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from rubric_rm.training.patches.prefix_tree import attend_over_trees, autocast_if_fast, score_tokens

# Enough for samples of several prompts, and no longer than the rest of a pilot.
_SECONDS = 20

# The tokens, and the ranges of them that are trained on.
Sample = tuple[list[int], Sequence[Sequence[int]]]


def time_training(
    name: str, samples: Sequence[Sample], *, micro_batch: int, shares: bool, autocasts: bool
) -> dict[str, float]:
    """The seconds of one sample's forward and backward pass, and those of an optimizer step."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=True)
    attend_over_trees("sdpa")
    started, done = time.perf_counter(), 0
    while done < len(samples) and time.perf_counter() - started < _SECONDS:
        batch = samples[done : done + micro_batch]
        with autocast_if_fast(shares and autocasts):
            loss = _log_probs(model, batch, shares=shares).sum()
        loss.backward()
        done += len(batch)
    training = (time.perf_counter() - started) / done
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.step()  # the first also makes Adam's state
    started = time.perf_counter()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    return {"training": training, "step": time.perf_counter() - started}


def _log_probs(model: Any, batch: Sequence[Sample], *, shares: bool) -> torch.Tensor:
    sequences = pad_sequence([torch.tensor(tokens) for tokens, _ in batch], batch_first=True)
    if not shares:
        logits = model(sequences, use_cache=False).logits[:, :-1]
        return -functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())
    wanted = torch.zeros(sequences.shape, dtype=torch.bool)
    for row, (_, ranges) in enumerate(batch):
        for start, end in ranges:
            wanted[row, start:end] = True
    return score_tokens(model, sequences, wanted[:, 1:]).log_probs
