"""`--share_prompts`: OpenRLHF's trainers read once what the rows of a micro-batch have in common.

Only the model's forward pass is replaced. Losses, their normalisers and the optimizer stay OpenRLHF's.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import SHARING_FLAG
from rubric_rm.training.patches.batches import micro_batches, partitioned, rows_of, shares
from rubric_rm.training.patches.table import current_options

# Begins each line that a worker prints about sharing, so that `rubric-rm train` can pass it on from the log.
NOTICE = "Prompts are not shared: "
_Call = Callable[..., Any]


@dataclass
class _Training:
    """What `Actor.forward` needs to know of its caller. A process trains one model, on one thread."""

    trainer: Any = None
    # The optimizer step at which the old log-probabilities were left for the training pass to fill in.
    deferred_at: int | None = None
    experience: Any = None
    loss_mask: Any = None


_now = _Training()


def shared_forward(forward: _Call, actor: Any, args: Any, kwargs: Any) -> Any:
    import torch

    call = inspect.signature(forward).bind(*args, **kwargs).arguments
    sequences, mask = call["sequences"], call.get("action_mask")
    if mask is None and call.get("return_logprobs"):
        mask = _now.loss_mask
    if mask is None or mask.shape[1] != sequences.shape[1] - 1:
        return forward(*args, **kwargs)
    wanted = mask.to(sequences.device).bool()
    if not _can_share(forward, actor, call, wanted):
        return forward(*args, **kwargs)
    is_trained, experience = _now.trainer is not None and _now.trainer.actor is actor, _now.experience
    if is_trained and experience is None and _takes_one_step(_now.trainer):
        _now.deferred_at = actor.model.global_steps
        return torch.zeros(wanted.shape, device=sequences.device)
    is_deferred = is_trained and _now.deferred_at is not None
    if is_deferred and only_advantages_count(_now.trainer.args):
        wanted = wanted & (experience.advantages != 0).any(1, keepdim=True)
    scores = actor.shared_pass(sequences, wanted, entropy=call.get("return_entropy", False))
    if is_deferred:
        experience.action_log_probs.copy_(scores.log_probs.detach())
    return (
        (scores.log_probs, SimpleNamespace(entropy=scores.entropy)) if call.get("return_output") else scores.log_probs
    )


def _can_share(forward: _Call, actor: Any, call: dict[str, Any], wanted: Any) -> bool:
    from rubric_rm.training.patches.prefix_tree import SharedPass

    if not hasattr(actor, "shared_pass"):
        is_split = call.get("ring_attn_group") is not None
        actor.shared_pass = SharedPass(actor, is_split=is_split, cpu_autocast=current_options().cpu_autocast)
        if reason := actor.shared_pass.decide(forward, call["sequences"], wanted, call["attention_mask"]):
            print(f"{NOTICE}{reason}. OpenRLHF's own passes run instead.", flush=True)
    if shares(actor) and (call["attention_mask"][:, :-1] < call["attention_mask"][:, 1:]).any():
        raise RubricRMError(f"A batch is padded on the left, unlike the first. Add --{SHARING_FLAG} false.")
    return shares(actor)


def _takes_one_step(trainer: Any) -> bool:
    """Whether this rollout is trained on before the weights next change, and nothing needs its log-probabilities
    sooner. They are then exactly those of the training pass.
    """
    args, engine = trainer.args, trainer.actor.model
    return bool(
        args.train.max_epochs == 1
        and args.rollout.batch_size * args.rollout.n_samples_per_prompt == args.train.batch_size
        # A short last batch leaves gradients that bring the next step forward.
        and engine.micro_steps % engine.gradient_accumulation_steps() == 0
        and (args.algo.kl.init_coef == 0 or args.algo.kl.use_loss)
        and args.critic.freezing_steps < 0
    )


def only_advantages_count(args: Any) -> bool:
    """Whether a sample without an advantage adds nothing to the loss or to any figure in the logs."""
    return bool(
        args.algo.kl.init_coef == 0
        and args.actor.entropy_coef is None
        and args.algo.advantage.is_correction_level == "off"
    )


def note_trainer(init: _Call, trainer: Any, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    _now.trainer = trainer


def note_experience(step: _Call, trainer: Any, args: Any, kwargs: Any) -> Any:
    if _now.deferred_at not in (None, trainer.actor.model.global_steps):
        raise RubricRMError(f"The weights changed within a rollout that takes one step. Add --{SHARING_FLAG} false.")
    _now.experience = args[0]
    try:
        return step(*args, **kwargs)
    finally:
        _now.experience = None


def end_rollout(train: _Call, _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return train(*args, **kwargs)
    finally:
        _now.deferred_at = None


def note_loss_masks(iterate: _Call, _: None, args: Any, kwargs: Any) -> Iterator[Any]:
    mask_of = inspect.signature(iterate).bind(*args, **kwargs).arguments["mask_fn"]
    try:
        for batch, normalisers in iterate(*args, **kwargs):
            _now.loss_mask = mask_of(batch)
            yield batch, normalisers
    finally:
        _now.loss_mask = None


def batch_by_trees(setup: _Call, buffer: Any, args: Any, kwargs: Any) -> None:
    """OpenRLHF first counts each step's micro-batches, and then cuts each step into as many as any rank needs."""
    trainer = _now.trainer
    if trainer is None or buffer is not trainer.replay_buffer or not shares(trainer.actor):
        setup(*args, **kwargs)
        return
    budget, counted, cut = trainer.args.train.max_tokens_per_gpu, iter(buffer.items), iter(buffer.items)

    def batches(samples: Iterator[Any], lengths: list[int], count: int = 0) -> list[list[int]]:
        rows = rows_of(islice(samples, len(lengths)), shared=True)
        return [[row.place for row in batch] for batch in micro_batches(rows, budget, count=count)]

    with partitioned(
        type(buffer).__module__,
        lambda lengths, *_: len(batches(counted, lengths)),
        lambda lengths, count, **_: batches(cut, lengths, count),
    ):
        setup(*args, **kwargs)


def keep_groups_together(loader: _Call, _: None, args: Any, kwargs: Any) -> Any:
    """The prompts are in a random order already."""
    return loader(*args, **(kwargs | {"shuffle": False} if shares(_now.trainer.actor) else kwargs))
