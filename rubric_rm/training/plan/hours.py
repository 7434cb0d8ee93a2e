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
# Beside its roles a run starts Ray, the driver, the trainer and the engine, each about as slowly as a pilot.
_OTHER_PROCESSES = 4
# Sending and packing the weights moves about as much memory as this many optimizer steps.
_STEPS_TO_SEND_WEIGHTS = 3


class Speed(NamedTuple):
    """One device's operations and bytes a second, and the seconds for starting and for moving a rollout's weights."""

    name: str
    flops: float
    bandwidth: float
    start: float
    rollout: float


_LARGE_CARDS = Speed("an H100", 350e12, 2.5e12, 120, 5), Speed("an A100", 110e12, 1.5e12, 600, 30)
_SMALL_CARDS = Speed("an RTX 4090", 60e12, 0.75e12, 60, 2), Speed("an RTX 3090", 25e12, 0.7e12, 300, 10)


class Seconds(NamedTuple):
    """To start one process, to sample and score one output, to train on it, and to take an optimizer step."""

    start: float
    sampling: float
    training: float
    step: float


@dataclass(frozen=True)
class Measured:
    """A pilot's mean output in tokens, and on a CPU its times."""

    output: float
    seconds: Seconds | None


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
        if self.measured and self.measured.seconds:
            seconds = self._timed(self.measured.output, self.measured.seconds)
            ends = [seconds * (1 - _PILOT_ERROR), seconds * (1 + _PILOT_ERROR)]
        else:
            ends = list(map(self._counted, self._speeds(), self._outputs()))
        low, high = (float(f"{end / 3600:.2g}") for end in ends)
        return low, high

    def assumptions(self) -> str:
        if self.measured and self.measured.seconds:
            return "Speed and outputs stay as the pilot measured. Evaluations and saving are not counted."
        fast, slow = self._speeds()
        low, high = self._outputs()
        outputs = f", and outputs of {low:,.0f} to {high:,.0f} tokens" * (self.work.trainer == "ppo")
        outputs += " as the pilot measured" * bool(self.measured)
        left_out = "Evaluations, saving and a judge's calls"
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

    def _counted(self, speed: Speed, output: float) -> float:
        work, epochs = self.work, self.work.settings.train.max_epochs
        if work.trainer != "ppo":
            passes = 2 * (self._training_passes + epochs) if work.trainer == "dpo" else self._training_passes
            flops = self.rows * passes * self._flops("actor", self.row_tokens)
            return float(speed.start + flops / speed.flops / work.gpus)
        sample = self._learning_flops(output) / speed.flops + self._sampling(speed, output)
        return speed.start + self.schedule.rollouts * speed.rollout + self._samples * sample

    def _timed(self, output: float, seconds: Seconds) -> float:
        """The pilot timed one training pass. The run's other passes are scaled from it."""
        timed_flops = 3 * self._share_read(output) * self._flops("actor", self.row_tokens + output)
        sample = seconds.sampling + seconds.training * self._learning_flops(output) / timed_flops
        processes = _OTHER_PROCESSES + sum(role_sizes(self.work.settings).values())
        steps = self.schedule.optimizer_steps + _STEPS_TO_SEND_WEIGHTS * self.schedule.rollouts
        return processes * seconds.start + steps * seconds.step + self._samples * sample

    @property
    def _samples(self) -> int:
        return int(self.rows * self.work.settings.train.num_episodes * self.work.settings.rollout.n_samples_per_prompt)

    @property
    def _training_passes(self) -> int:
        """In forward passes. The backward pass costs two, and checkpointing repeats the forward one."""
        settings = self.work.settings
        model = settings.actor if self.work.trainer == "ppo" else settings.model
        return int((3 + model.gradient_checkpointing_enable) * settings.train.max_epochs)

    def _learning_flops(self, output: float) -> float:
        """Of all passes over one sample, on each role's own devices."""
        needs_old_pass = not self.work.shares or self.schedule.optimizer_steps > self.schedule.rollouts
        read, training, length = self._share_read(output), self._training_passes, self.row_tokens + output
        passes = {"actor": read * (training + needs_old_pass), "ref": read, "critic": training + 1, "reward": 1}
        sizes = role_sizes(self.work.settings)
        return sum(passes[role] * self._flops(role, length) / size for role, size in sizes.items())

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
