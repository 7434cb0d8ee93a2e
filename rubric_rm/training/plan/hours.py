"""How many tokens sharing saves, and a range for the hours that a run takes.

The hours come from counted operations and bytes, at a fast and a slow speed. The speeds for GPUs are about a third of
the cards' published bf16 peaks and three quarters of their bandwidths, and have not been measured.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from rubric_rm.training.machine import usable_cores
from rubric_rm.training.patches.batches import Row, deal, micro_batches, tree_tokens
from rubric_rm.training.plan.memory import Workload, engine_bytes
from rubric_rm.training.plan.settings import Schedule, data_parallel_ranks, role_sizes

_SEQUENCES_AT_ONCE = 256
# Before a pilot, the mean output is taken to fill this share of its limit, at least and at most.
_OUTPUT_SHARES = (0.2, 0.7)
# A pilot's figures are taken to be this far off.
_PILOT_ERROR = 0.15


class Speed(NamedTuple):
    """One device's operations and bytes a second, and the seconds for starting and for moving a rollout's weights."""

    name: str
    flops: float
    bandwidth: float
    start: float
    rollout: float


_LARGE_CARDS = Speed("an H100", 350e12, 2.5e12, 120, 5), Speed("an A100", 110e12, 1.5e12, 600, 30)
_SMALL_CARDS = Speed("an RTX 4090", 60e12, 0.75e12, 60, 2), Speed("an RTX 3090", 25e12, 0.7e12, 300, 10)


@dataclass(frozen=True)
class Measured:
    """A pilot's mean output in tokens, and the seconds in which it sampled and scored one."""

    output: float
    seconds_per_sample: float


@dataclass(frozen=True)
class Duration:
    """`rows` have `row_tokens` on average, and RL adds an output of up to `output_limit` to each."""

    work: Workload
    schedule: Schedule
    rows: int
    row_tokens: float
    output_limit: float
    card_gib: float
    measured: Measured | None = None

    def hours(self) -> tuple[float, float]:
        ends = zip(self._speeds(), self._outputs(), (1 - _PILOT_ERROR, 1 + _PILOT_ERROR), strict=True)
        low, high = (float(f"{self._seconds(*end) / 3600:.2g}") for end in ends)
        return low, high

    def assumptions(self) -> str:
        fast, slow = self._speeds()
        low, high = self._outputs()
        outputs = f", and outputs of {low:,.0f} to {high:,.0f} tokens" * (self.work.trainer == "ppo")
        outputs += " as the pilot measured" * bool(self.measured)
        has_reward_time = self.measured and self.work.device == "cpu"
        left_out = "Evaluations and saving" if has_reward_time else "Evaluations, saving and a judge's calls"
        return f"A speed between {fast.name} and {slow.name}{outputs}. {left_out} are not counted."

    def saving(self) -> float:
        """The share of the actor's tokens that sharing saves, at the middle of the outputs' range."""
        return 1 - self._share_read(sum(self._outputs()) / 2)

    def _speeds(self) -> tuple[Speed, Speed]:
        if self.work.device == "gpu":
            return _LARGE_CARDS if self.card_gib > 32 else _SMALL_CARDS
        cores = min(usable_cores(), 16)  # a small model gains little from more
        return Speed("a fast CPU", cores * 110e9, 30e9, 15, 0.5), Speed("a slow one", cores * 25e9, 8e9, 90, 3)

    def _outputs(self) -> tuple[float, float]:
        if self.measured:
            return self.measured.output * (1 - _PILOT_ERROR), self.measured.output * (1 + _PILOT_ERROR)
        if self.work.trainer != "ppo":
            return 0, 0
        return max(_OUTPUT_SHARES[0] * self.output_limit, 1), max(_OUTPUT_SHARES[1] * self.output_limit, 1)

    def _share_read(self, output: float) -> float:
        """Of an optimizer step's tokens, by dealing out samples of the mean lengths as the run will."""
        work, train = self.work, self.work.settings.train
        if work.trainer != "ppo" or not work.shares:
            return 1
        group, prompt = work.settings.rollout.n_samples_per_prompt, round(self.row_tokens)
        rows = [Row(place, place // group, prompt, round(output)) for place in range(train.batch_size)]
        batches = [
            rows[start : start + train.micro_batch_size] for start in range(0, len(rows), train.micro_batch_size)
        ]
        if train.dynamic_batch_enable:
            hands = deal(rows, data_parallel_ranks(work.settings, role_sizes(work.settings)["actor"]))
            batches = [batch for hand in hands for batch in micro_batches(hand, train.max_tokens_per_gpu)]
        return sum(map(tree_tokens, batches)) / sum(row.prompt + row.output for row in rows)

    def _seconds(self, speed: Speed, output: float, error: float) -> float:
        work, settings, length = self.work, self.work.settings, self.row_tokens + output
        is_ppo = work.trainer == "ppo"
        checkpointing = (settings.actor if is_ppo else settings.model).gradient_checkpointing_enable
        # In forward passes. The backward pass costs two, and checkpointing repeats the forward one.
        training = (3 + checkpointing) * settings.train.max_epochs
        if not is_ppo:
            passes = 2 * (training + settings.train.max_epochs) if work.trainer == "dpo" else training
            return float(speed.start + self.rows * passes * self._flops("actor", length) / speed.flops / work.gpus)
        sizes, rollout = role_sizes(settings), settings.rollout
        samples = self.rows * settings.train.num_episodes * rollout.n_samples_per_prompt
        needs_old_pass = not work.shares or self.schedule.optimizer_steps > self.schedule.rollouts
        read = self._share_read(output)
        passes = {"actor": read * (training + needs_old_pass), "ref": read, "critic": training + 1, "reward": 1}
        learning = sum(passes[role] * self._flops(role, length) / size for role, size in sizes.items()) / speed.flops
        sampling = self._sampling(speed, output)
        if self.measured and work.device == "cpu":  # a pilot's few samples would leave a GPU idle
            sampling = self.measured.seconds_per_sample * error
        return float(speed.start + self.schedule.rollouts * speed.rollout + samples * (learning + sampling))

    def _sampling(self, speed: Speed, output: float) -> float:
        """Seconds for one sample. Each token reads its sequence's cache, and each batch of tokens reads the weights."""
        work, vllm, rollout = self.work, self.work.settings.vllm, self.work.settings.rollout
        width, group = 2 if work.device == "gpu" else 4, rollout.n_samples_per_prompt
        weights = engine_bytes(work.model, 0, width)
        cache = engine_bytes(work.model, round(self.row_tokens + output / 2), width) - weights
        # The engines wait for the longest output, which is taken to be twice the mean.
        batch = min(math.ceil(rollout.batch_size * group / vllm.num_engines), _SEQUENCES_AT_ONCE)
        moved, computed = output * (cache + 2 * weights / batch), self._flops("actor", self.row_tokens / group + output)
        return float((moved / speed.bandwidth + computed / speed.flops) / vllm.num_engines / vllm.tensor_parallel_size)

    def _flops(self, role: str, length: float) -> float:
        """Of a forward pass over one sequence."""
        model = self.work.others.get(role, self.work.model)
        return 2 * length * (model.active_parameters + model.layers * model.heads * model.head_dim * length)
