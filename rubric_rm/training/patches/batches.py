"""From a rollout to its batches: which samples go to which optimizer step, rank and micro-batch.

OpenRLHF deals samples out by length, which parts each prompt's samples and puts the longest in a rollout's first steps.
Here a step takes the next prompts in the data loader's random order. Their groups stay whole as far as the sizes allow,
and work is counted in the tokens that a pass really reads. The losses and their normalisers stay OpenRLHF's.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

from rubric_rm.training.patches.table import current_options

_Call = Callable[..., Any]
# Rewards that are this close, beside their size, differ only by float32's rounding.
_ROUNDING = 2**-21
_EVEN_ENOUGH = 1.01


class Row(NamedTuple):
    """One sample, by its place in a list. The rows of a family share their first `prompt` tokens."""

    place: int
    family: int
    prompt: int
    output: int


@dataclass
class _Dealer:
    """Known once a run's first rollout has been read."""

    shares_prompts: bool | None = None


_dealer = _Dealer()


def rows_of(samples: Iterable[Any], *, shared: bool) -> list[Row]:
    """`samples` are OpenRLHF's experiences, of one sample each."""
    rows = []
    for place, sample in enumerate(samples):
        prompt = int(sample.action_mask.flatten().byte().argmax()) + 1
        family = hash(sample.sequences.flatten()[:prompt].numpy().tobytes()) if shared else place
        rows.append(Row(place, family, prompt, int(sample.total_length) - prompt))
    return rows


def tree_tokens(rows: Sequence[Row]) -> int:
    """At most what a pass over the rows reads. It reads less where prompts or outputs begin alike."""
    return sum({row.family: row.prompt for row in rows}.values()) + sum(row.output for row in rows)


def deal(rows: Sequence[Row], ranks: int) -> list[list[Row]]:
    """One optimizer step's rows, equally many for each rank, so that the busiest rank has few tokens to read."""
    size, waiting = math.ceil(len(rows) / ranks), _families(rows)
    hands: list[list[Row]] = [[] for _ in range(ranks)]
    # The cheapest come last, and are the ones that get split to fill the hands.
    waiting.sort(key=tree_tokens)
    while waiting:
        family = waiting.pop()
        hand = min(hands, key=lambda hand: (max(len(hand) + len(family) - size, 0), tree_tokens(hand)))
        room = size - len(hand)
        hand += family[:room]
        waiting += filter(None, [family[room:]])
    while _relieve_the_busiest(hands):
        pass
    return hands


def _relieve_the_busiest(hands: list[list[Row]]) -> bool:
    """Make the exchange of rows that helps the busiest hand most, and say whether there was one."""
    busiest = max(hands, key=tree_tokens)
    best, exchange = float(tree_tokens(busiest)), None
    if best <= _EVEN_ENOUGH * sum(map(tree_tokens, hands)) / len(hands):
        return False
    for other in (hand for hand in hands if hand is not busiest):
        for given, taken in itertools.product(_families(busiest), _families(other)):
            for count in {1, min(len(given), len(taken))}:
                swapped = {*given[:count], *taken[-count:]}
                after = [sorted(swapped.symmetric_difference(hand)) for hand in (busiest, other)]
                if (most := max(map(tree_tokens, after))) < best:
                    best, exchange = most, (other, after)
    if exchange:
        busiest[:], exchange[0][:] = exchange[1]
    return exchange is not None


def micro_batches(rows: Sequence[Row], budget: int, *, count: int = 0, multiple: int = 1) -> list[list[Row]]:
    """Of even size, the largest first: `count` of them, or as few as keep to the budget. A row over it gets its own."""
    pieces = [piece for family in _families(rows) for piece in _within(family, budget)]
    most = count or len(rows) // multiple * multiple
    count = count or math.ceil(sum(min(tree_tokens(piece), budget) for piece in pieces) / budget / multiple) * multiple
    while True:
        count = min(count, most)
        while len(pieces) < count:
            largest = max((piece for piece in pieces if len(piece) > 1), key=tree_tokens)
            pieces.append(largest[1::2])
            del largest[1::2]
        heap: list[tuple[int, int, list[Row]]] = [(0, number, []) for number in range(count)]
        for piece in sorted(pieces, key=tree_tokens, reverse=True):
            _, number, batch = heap[0]
            heapq.heapreplace(heap, (tree_tokens(batch + piece), number, batch + piece))
        if count == most or all(tokens <= budget or len(batch) == 1 for tokens, _, batch in heap):
            return [batch for _, _, batch in sorted(heap, reverse=True)]
        count += multiple * max(count // multiple // 20, 1)


def _families(rows: Sequence[Row]) -> list[list[Row]]:
    """Each with its longest output first."""
    families = defaultdict(list)
    for row in sorted(rows, key=lambda row: -row.output):
        families[row.family].append(row)
    return list(families.values())


def _within(family: list[Row], budget: int) -> list[list[Row]]:
    """A family in as few even pieces as fit the budget."""
    cuts = ([family[start::count] for start in range(count)] for count in range(1, len(family) + 1))
    return next(cut for cut in cuts if len(cut) == len(family) or tree_tokens(cut[0]) <= budget)


def partitioned(module: str, count: _Call, partition: _Call) -> AbstractContextManager[Any]:
    """Stand in for the two functions with which one of OpenRLHF's modules makes dynamic batches."""
    return mock.patch.multiple(module, get_minimum_num_micro_batch_size=count, get_seqlen_balanced_partitions=partition)


def in_dispatch_order(generate: _Call, generator: Any, args: Any, kwargs: Any) -> Any:
    """OpenRLHF collects the groups as they finish, which is with the shortest outputs first."""
    places: dict[str, deque[int]] = defaultdict(deque)

    def noted(batches: Iterator[Any]) -> Iterator[Any]:
        for place, batch in enumerate(batches):
            for prompt in batch[1]:
                places[prompt].append(place)
            yield batch

    def place_of(group: list[Any]) -> int:
        # A user's agent may hand back another prompt than it was given.
        return places[group[0].prompts[0]].popleft() if places[group[0].prompts[0]] else 0

    samples, *rest = generate(*args, **kwargs | {"dataloader_iter": noted(kwargs["dataloader_iter"])})
    size = kwargs.get("n_samples_per_prompt", generator.args.rollout.n_samples_per_prompt)
    groups = [samples[start : start + size] for start in range(0, len(samples), size)]
    return [sample for group in sorted(groups, key=place_of) for sample in group], *rest


def split_for_reading(split: _Call, maker: Any, args: Any, kwargs: Any) -> Any:
    """The micro-batches of the passes without gradients, of which each rank takes an equal stretch."""
    (samples,), settings = args, maker.args
    if not settings.train.dynamic_batch_enable:
        return split(samples)
    if _dealer.shares_prompts is None:
        _dealer.shares_prompts = _all_readers_share(maker, samples)
    ranks, rows = _actor_ranks(settings), rows_of(samples, shared=_dealer.shares_prompts)
    budget = settings.rollout.max_tokens_per_gpu * settings.ds.ring_attn_size * settings.ds.tensor_parallel_size
    batches = [[row.place for row in batch] for batch in micro_batches(rows, budget, multiple=ranks)]
    # Under ZeRO-3 the ranks wait for each other in every pass, so they take batches of one size at one time.
    batches = [batch for rank in range(ranks) for batch in batches[rank::ranks]]
    with partitioned(type(maker).__module__, lambda *_: len(batches), lambda *_: batches):
        return split(samples)


def _all_readers_share(maker: Any, samples: list[Any]) -> bool:
    """A budget in the tree's tokens would overfill a model that reads every sample whole, so the models are asked."""
    import ray

    if not current_options().share_prompts or maker.critic_model_group or maker.reward_model_group:
        return False
    trial = samples[0].concat_experiences(samples[:2], maker.tokenizer.pad_token_id)
    tensors = trial.sequences, trial.action_mask, trial.attention_mask
    groups = filter(None, (maker.actor_model_group, maker.initial_model_group))
    return all(all(ray.get(group.async_run_method("__ray_call__", shares_after_reading, *tensors))) for group in groups)


def shares_after_reading(worker: Any, *batch: Any) -> bool:
    """Runs in each of the Ray actors that hold the policy or the reference, which decide on their first batch."""
    worker.forward(*batch)
    worker.empty_cache()
    return shares(worker.actor if hasattr(worker, "actor") else worker.model)


def shares(actor: Any) -> bool:
    return hasattr(actor, "shared_pass") and actor.shared_pass.is_verified


def deal_to_ranks(_: _Call, __: None, args: Any, kwargs: Any) -> list[Any]:
    """One experience for each rank, whose trainer takes its samples in order, a step's share at a time."""
    from openrlhf.trainer.ppo_utils.experience import make_experience_batch, split_experience_batch

    experiences, settings = args
    places = [place for experience in experiences for place in experience.index]
    placed = dict(zip(places, itertools.chain(*map(split_experience_batch, experiences)), strict=True))
    samples = [placed[place] for place in sorted(placed)]
    rows, ranks = rows_of(samples, shared=bool(_dealer.shares_prompts)), _actor_ranks(settings)
    size = settings.train.batch_size
    whole = len(rows) // size * size
    steps = [deal(rows[start : start + size], ranks) for start in range(0, whole, size)]
    # What does not fill a step is not trained on, but a rank must not be left without any sample.
    steps.append([rows[whole + rank :: ranks] for rank in range(ranks)])
    return [
        make_experience_batch([samples[row.place] for step in steps for row in step[rank]]) for rank in range(ranks)
    ]


def _actor_ranks(settings: Any) -> int:
    actor, ds = settings.actor, settings.ds
    return int(actor.num_nodes * actor.num_gpus_per_node // ds.ring_attn_size // ds.tensor_parallel_size)


def even_out_equal_rewards(penalise: _Call, _: None, args: Any, kwargs: Any) -> None:
    """OpenRLHF divides a reward's distance from its group's mean by their deviation plus 1e-9.

    In float32 the mean of equal rewards can be off by a rounding step, which then becomes an advantage of 10. In
    float64 it is exact. Rewards that differ only by rounding, as after a length penalty, are made equal.
    """
    import torch

    experiences, settings = args
    places = torch.tensor([place for experience in experiences for place in experience.index])

    def grouped() -> Any:
        rewards = torch.cat([experience.rewards.flatten() for experience in experiences]).double()
        return rewards[places.argsort()].reshape(-1, settings.rollout.n_samples_per_prompt)

    before = grouped()
    penalise(*args, **kwargs)
    rewards = grouped()
    lowest, highest = rewards.aminmax(dim=1, keepdim=True)
    size = torch.cat([before, rewards], 1).abs().amax(1, keepdim=True)
    rewards = torch.where(highest - lowest <= _ROUNDING * size, highest, rewards).flatten()
    for experience in experiences:
        experience.rewards = rewards[experience.index].view_as(experience.rewards)
