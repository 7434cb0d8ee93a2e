"""Flags as OpenRLHF's own parser understands them, the GPUs that they reserve, and the steps that they make."""

from __future__ import annotations

import argparse
import ast
import builtins
import contextlib
import difflib
import functools
import io
import math
import runpy
import types
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from typing import Any, NoReturn

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import MODULES, Device, Flags, Trainer, image_limit
from rubric_rm.training.installation import require_openrlhf
from rubric_rm.training.plan.flags import AUTO, INTERVAL_FLAGS, for_openrlhf, to_arguments
from rubric_rm.training.plan.policy import pool_gpus

# Nested namespaces, such as `settings.rollout.batch_size`, with every default filled in. `judge_gpus` is ours.
Settings = Any
GPUS_PER_NODE = 8
_SAVES, _MOST_STEPS_APART, _FEWEST_OPTIMIZER_STEPS_APART = 10, 50, 25


def resolve_settings(trainer: Trainer, flags: Flags) -> Settings:
    """Run the `__main__` block of the installed trainer script, up to where it would start training.

    The parser cannot be imported, and the script's imports need CUDA libraries and take many seconds, so only that
    block is run.
    """
    package = require_openrlhf()
    script = package / "cli" / f"{MODULES[trainer]}.py"
    main = next(node for node in ast.parse(script.read_text(encoding="utf-8")).body if isinstance(node, ast.If))
    config = types.SimpleNamespace(**runpy.run_path(str(package / "utils" / "config.py")))
    given = for_openrlhf(trainer, flags)

    class Parser(argparse.ArgumentParser):
        def parse_args(self) -> argparse.Namespace:  # type: ignore[override]
            _refuse_unknown(script.stem, given, [option[2:] for option in self._option_string_actions])
            return super().parse_args(to_arguments(given))

        def error(self, message: str) -> NoReturn:
            raise RubricRMError(f"OpenRLHF's {script.stem} rejects the flags: {message}.")

    def import_lightly(name: str, *rest: Any) -> Any:
        return config if name == "openrlhf.utils.config" else builtins.__import__(name, *rest)

    captured: list[Settings] = []
    scope = {
        "__builtins__": {**vars(builtins), "__import__": import_lightly},
        "argparse": types.SimpleNamespace(**{**vars(argparse), "ArgumentParser": Parser}),
        "datetime": datetime,
        "train": captured.append,
    }
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the trainer prints the same advice when it starts
            exec(compile(ast.Module(main.body, []), script, "exec"), scope)
    except (AssertionError, ZeroDivisionError) as error:
        raise RubricRMError(f"OpenRLHF's {script.stem} rejects the flags: {error}") from None
    except (AttributeError, TypeError) as error:
        raise RubricRMError(
            f"OpenRLHF's {script.stem} misses a flag ({error}). Check --reward.remote_url and --vllm.num_engines."
        ) from None
    captured[0].judge_gpus = pool_gpus(flags)
    if trainer == "ppo":
        captured[0].data.max_images_per_prompt = image_limit(flags)
    return captured[0]


def setting(settings: Settings, flag: str) -> Any:
    """None for a flag that this trainer does not have."""
    return functools.reduce(lambda section, name: getattr(section, name, None), flag.split("."), settings)


def _refuse_unknown(script: str, given: Flags, known: list[str]) -> None:
    for name in given:
        if name not in known or name == "help":
            close = [flag for flag in known if flag.endswith(f".{name}")] or difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean --{close[0]}?" if close else f"See python -m rubric_rm.{script} --help."
            raise RubricRMError(f"OpenRLHF's {script} has no flag --{name}. {hint}")


def role_sizes(settings: Settings) -> dict[str, int]:
    """The number of processes of each DeepSpeed model that a PPO run has."""
    present = {
        "actor": True,
        "ref": settings.algo.kl.init_coef > 0,
        "critic": settings.critic.model_name_or_path,
        "reward": not settings.reward.remote_url,
    }
    roles = {name: getattr(settings, name) for name, is_present in present.items() if is_present}
    return {name: role.num_nodes * role.num_gpus_per_node for name, role in roles.items()}


def gpus_needed(settings: Settings) -> dict[str, int]:
    """How many whole GPUs each role of a PPO run reserves in Ray."""
    train, sizes = settings.train, role_sizes(settings)
    needs = {"actor": sizes["actor"]}
    if train.async_enable or not train.colocate_all:
        needs["vllm"] = (settings.vllm.num_engines or 0) * settings.vllm.tensor_parallel_size
    is_colocated = {
        "ref": train.colocate_all or train.colocate_actor_ref,
        "critic": train.colocate_all and not train.colocate_critic_reward,
        "reward": train.colocate_all or ("critic" in sizes and train.colocate_critic_reward),
    }
    needs.update({role: sizes[role] for role in is_colocated if role in sizes and not is_colocated[role]})
    if settings.judge_gpus:
        needs["judge"] = settings.judge_gpus
    return needs


def scaled_layout(settings: Settings, factor: Fraction) -> dict[str, int] | None:
    """The flags that give each model and the engines `factor` times their GPUs, or None where one would get a part."""
    sizes = {**role_sizes(settings), "vllm": settings.vllm.num_engines}
    if any((size * factor).denominator > 1 for size in sizes.values()):
        return None
    flags = {"vllm.num_engines": int(sizes.pop("vllm") * factor)}
    for role, size in ((role, int(size * factor)) for role, size in sizes.items()):
        per_node = math.gcd(size, GPUS_PER_NODE) if size > GPUS_PER_NODE else size
        flags |= {f"{role}.num_nodes": size // per_node, f"{role}.num_gpus_per_node": per_node}
    return flags


def check_gpus(settings: Settings, available: int, where: str, device: Device) -> None:
    """Refuse a run whose placement groups would wait for ever."""
    needs = gpus_needed(settings)
    total = sum(needs.values())
    if total <= available:
        return
    own = {"vllm": "--vllm.num_engines", "judge": "--judge.replicas"}
    flags = ["--actor.num_nodes"] * (settings.actor.num_nodes > 1)
    flags += [own.get(role, f"--{role}.num_gpus_per_node") for role in needs]
    other = "give --judge a server's URL" if "judge" in needs else "use a recipe for one GPU, like grpo_one_gpu"
    remedy = f"Lower {' or '.join(flags)}, or {other}."
    if available and where != "--gpus" and scaled_layout(settings, Fraction(available, total)):
        remedy = f"Add --gpus {available}, or {other}."
    if device == "cpu":
        remedy = f"CPU mode uses logical ones: start Ray with --num-gpus {total} --num-cpus {total + 1}."
    shares = " + ".join(f"{count} {role}" for role, count in needs.items())
    raise RubricRMError(f"The run needs {total} GPUs ({shares}), but {where} has {available}. {remedy}")


@dataclass(frozen=True)
class Schedule:
    """With dynamic filtering these are upper bounds. SFT and DPO have no rollouts."""

    rollouts: int
    optimizer_steps: int

    @property
    def steps(self) -> int:
        """What OpenRLHF calls a step, and counts its intervals in."""
        return self.rollouts or self.optimizer_steps


def data_parallel_ranks(settings: Settings, processes: int) -> int:
    return int(processes // (settings.ds.ring_attn_size * settings.ds.tensor_parallel_size))


def count_steps(trainer: Trainer, settings: Settings, rows: int, gpus: int = 1) -> Schedule:
    """A loader drops its last, short micro-batch. DeepSpeed carries whole ones over into the next epoch or rollout."""
    train = settings.train
    ranks = data_parallel_ranks(settings, role_sizes(settings)["actor"] if trainer == "ppo" else gpus)
    micro_batch = train.micro_batch_size * ranks
    if trainer != "ppo":
        return Schedule(0, rows // micro_batch * micro_batch * train.max_epochs // train.batch_size)
    rollout = settings.rollout
    size = min(rollout.batch_size, rollout.vllm_generate_batch_size)
    prompts = [min(size, rows - start) for start in range(0, rows, size)] * train.num_episodes
    # A frozen actor's buffer is not emptied, so its first training takes all the rollouts until then.
    first = max(settings.critic.freezing_steps + 1, 0)
    trained, unit = [sum(prompts[: first + 1]), *prompts[first + 1 :]] if first < len(prompts) else [], micro_batch
    if train.dynamic_batch_enable:  # which takes whole optimizer batches of one rollout at most, and drops the rest
        trained, unit = [min(count, rollout.batch_size) for count in trained], train.batch_size
    samples = sum(count * rollout.n_samples_per_prompt // unit * unit for count in trained)
    return Schedule(len(prompts), samples * train.max_epochs // train.batch_size)


def warms_up(trainer: Trainer, settings: Settings) -> bool:
    """Whether the first optimizer step has a learning rate of 0."""
    optimizer = settings.actor if trainer == "ppo" else settings
    return bool(optimizer.lr_warmup_ratio > 0 and optimizer.lr_scheduler not in ("constant", "reduce_lr_on_plateau"))


def scaled_intervals(flags: Flags, schedule: Schedule) -> Flags:
    """A number for each interval that is `auto`: a tenth of the run, within limits, and at most half of it."""
    steps = schedule.steps
    # Writing a checkpoint can take as long as several optimizer steps.
    least = math.ceil(_FEWEST_OPTIMIZER_STEPS_APART * steps / max(schedule.optimizer_steps, 1))
    interval = max(min(max(steps // _SAVES, least), _MOST_STEPS_APART, steps // 2), 1)
    return {name: [str(interval)] for name in INTERVAL_FLAGS if flags.get(name) == [AUTO]}
