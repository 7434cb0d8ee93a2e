"""Flags and batch sizes that cannot work together, which OpenRLHF accepts or refuses only once the model is loaded."""

import math
from pathlib import Path

from rubric_rm.clients.loading import is_url
from rubric_rm.core.errors import RubricRMError
from rubric_rm.rewards.openrlhf import judge_reward_files, policy_reward_files
from rubric_rm.runs.flags import AGENT_FLAG, CONSISTENCY_FLAG, REWARD_FLAG, Flags, Trainer, trains_policy, value_of
from rubric_rm.runs.live_audit import LiveAudit
from rubric_rm.training.plan.flags import AUTO, INTERVAL_FLAGS, consistency_form
from rubric_rm.training.plan.planning import Plan
from rubric_rm.training.plan.settings import (
    Schedule,
    Settings,
    count_steps,
    data_parallel_ranks,
    role_sizes,
    setting,
)

# OpenRLHF divides by these or hands them on unread, some only after a step.
_POSITIVE = (
    "actor.num_nodes",
    "actor.num_gpus_per_node",
    "ds.ring_attn_size",
    "ds.tensor_parallel_size",
    "logger.logging_steps",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "train.max_tokens_per_gpu",
    "vllm.tensor_parallel_size",
)


def check_flags(trainer: Trainer, flags: Flags, settings: Settings) -> None:
    _check_ranges(settings)
    _check_files(trainer, flags)
    if trainer == "ppo":
        _check_images(settings)
        check_layout(settings)
        _check_consistency(flags, settings)
        _check_audit(flags, settings)


def _check_audit(flags: Flags, settings: Settings) -> None:
    if LiveAudit.of(flags) is None:
        return
    if not trains_policy("ppo", flags) or settings.data.max_images_per_prompt:
        raise RubricRMError("An audit is for a policy whose prompts have no images. Drop the --audit flags.")
    if not settings.eval.dataset or settings.eval.steps < 1 or "verbose_training" not in flags:
        by_hand = "" if "verbose_training" in flags else ", and add --verbose_training"
        raise RubricRMError(f"An audit needs held-out prompts. Give --eval.dataset FILE and --eval.steps N{by_hand}.")
    is_mixed = (flags["eval.steps"] == [AUTO]) != (flags["ckpt.save_steps"] == [AUTO])
    if is_mixed or settings.eval.steps % settings.ckpt.save_steps:
        raise RubricRMError("Each audited step needs a checkpoint. Make --eval.steps a multiple of --ckpt.save_steps.")


def _check_files(trainer: Trainer, flags: Flags) -> None:
    agent, reward = value_of(flags, AGENT_FLAG), (value_of(flags, REWARD_FLAG) or "").partition(",")[0]
    hint = "A job that you submit yourself does not start in your folder, so it needs an absolute path."
    if agent and not Path(agent).is_file():
        raise RubricRMError(f"The agent file {agent} does not exist. Check --{AGENT_FLAG}. {hint}")
    if reward and not is_url(reward) and not (reward.endswith(".py") and Path(reward).is_file()):
        names = ", ".join(policy_reward_files() if trains_policy(trainer, flags) else judge_reward_files())
        raise RubricRMError(
            f"The reward {reward} does not exist. Give --{REWARD_FLAG} a .py file, a URL, or one of {names}. {hint}"
        )


def _check_ranges(settings: Settings) -> None:
    for flag in _POSITIVE:
        if (value := setting(settings, flag)) is not None and not value > 0:
            raise RubricRMError(f"--{flag} is {value}. Give a number above 0.")
    for flag in INTERVAL_FLAGS:
        if (value := setting(settings, flag)) < 1 and value != -1:
            raise RubricRMError(f"--{flag} is {value}. Give a number of steps, `auto`, or -1 for OpenRLHF's default.")
    if settings.ds.zero_stage not in range(4):
        raise RubricRMError(f"--ds.zero_stage is {settings.ds.zero_stage}. Give 0, 1, 2 or 3.")


def check_layout(settings: Settings) -> None:
    train, ds, sizes = settings.train, settings.ds, role_sizes(settings)
    # OpenRLHF tells DeepSpeed that each micro-batch ends a step, and these stages then overwrite the one before.
    if train.dynamic_batch_enable and ds.zero_stage in (1, 2):
        raise RubricRMError(
            f"Under ZeRO-{ds.zero_stage}, DeepSpeed loses the gradients of all but a step's last dynamic batch. Add "
            "--ds.zero_stage 3, or --train.dynamic_batch_enable false."
        )
    # OpenRLHF asserts these only once Ray has started.
    colocated = {
        ("actor", "ref"): "ref" in sizes and (train.colocate_all or train.colocate_actor_ref),
        ("critic", "reward"): "critic" in sizes and train.colocate_critic_reward,
    }
    for names in filter(colocated.get, colocated):
        first, second = ((role.num_nodes, role.num_gpus_per_node) for role in (getattr(settings, n) for n in names))
        if first != second:
            raise RubricRMError(
                f"The {names[1]} is colocated with the {names[0]}, so it needs the same GPUs. Add "
                f"--{names[1]}.num_nodes {first[0]} --{names[1]}.num_gpus_per_node {first[1]}."
            )
    engine_gpus = (settings.vllm.num_engines or 0) * settings.vllm.tensor_parallel_size
    if train.colocate_all and not train.async_enable and engine_gpus not in (0, sizes["actor"]):
        raise RubricRMError(
            f"With --train.colocate_all, --vllm.num_engines x --vllm.tensor_parallel_size ({engine_gpus}) must equal "
            f"the actor's GPUs ({sizes['actor']}). Change one of them."
        )


def _check_images(settings: Settings) -> None:
    if not settings.data.max_images_per_prompt:
        return
    ds, has_critic = settings.ds, bool(settings.critic.model_name_or_path)
    # The first two turn packing on, after OpenRLHF's own check for it.
    unsupported = {
        "--train.dynamic_batch_enable": settings.train.dynamic_batch_enable,
        "--ds.ring_attn_size": ds.ring_attn_size > 1,
        "--ds.packing_samples": ds.packing_samples,
        "--ds.use_liger_kernel": ds.use_liger_kernel,
        "--reward.model_name_or_path": not settings.reward.remote_url,
    }
    unsupported_by_critic = {
        "--ds.lora.rank": ds.lora.rank > 0,
        "--ds.load_in_4bit": ds.load_in_4bit,
        "--ds.tensor_parallel_size": ds.tensor_parallel_size > 1,
        "--actor.aux_loss_coef": settings.actor.aux_loss_coef > 1e-8,
    }
    for what, flags in (("images", unsupported), ("a critic for images", unsupported_by_critic if has_critic else {})):
        if unfit := [flag for flag, is_on in flags.items() if is_on]:
            remedy = " ".join(f"{flag} false" for flag in unfit)
            raise RubricRMError(
                f"{unfit[0]} does not work with {what}. Add `{remedy}`, or start from a multimodal_* recipe."
            )


def _check_consistency(flags: Flags, settings: Settings) -> None:
    if CONSISTENCY_FLAG not in flags:
        return
    if trains_policy("ppo", flags) or AGENT_FLAG in flags or not settings.reward.remote_url:
        raise RubricRMError(f"--{CONSISTENCY_FLAG} trains a judge with a reward file or server. Drop it.")
    samples = settings.rollout.n_samples_per_prompt
    # The two of a couple earn the same, so a group of two would have no advantages.
    least = 2 if consistency_form(flags) == "soft" or settings.algo.advantage.estimator in ("gae", "reinforce") else 4
    if samples % 2 or samples < least:
        raise RubricRMError(
            f"--{CONSISTENCY_FLAG} takes samples in twos, and --rollout.n_samples_per_prompt is {samples}. Give an "
            f"even number of {least} or more."
        )


def check_batch_sizes(trainer: Trainer, settings: Settings, gpus: int) -> None:
    """DeepSpeed holds the sizes against each model's own ranks, the reference's too, once that model has loaded."""
    train, ranks = settings.train, _ranks(trainer, settings, gpus)
    batch = ("--train.batch_size", train.batch_size)
    named = {
        role: f"{count} data-parallel ranks" + f" of --{role}.num_gpus_per_node" * (role != "actor")
        for role, count in ranks.items()
    }
    for role, count in ranks.items():
        _divides(batch, (f"--train.micro_batch_size x {named[role]}", train.micro_batch_size * count))
    if trainer != "ppo":
        return
    rollout = settings.rollout
    samples = (
        "--rollout.batch_size x --rollout.n_samples_per_prompt",
        rollout.batch_size * rollout.n_samples_per_prompt,
    )
    _divides(samples, batch)
    for role, count in ranks.items():
        _divides(samples, (f"--rollout.micro_batch_size x {named[role]}", rollout.micro_batch_size * count))
        if train.dynamic_batch_enable:  # which cuts a rollout to suit the actor's ranks
            _divides(("With dynamic batches, the actor's ranks", ranks["actor"]), (f"the {role}'s", count))
    if not settings.vllm.num_engines:
        raise RubricRMError("Nothing would generate rollouts. Set --vllm.num_engines to 1 or more.")


def check_batches(plan: Plan, rows: int) -> Schedule:
    """Refuse sizes that do not divide, and data too short for an optimizer step."""
    settings = plan.settings
    check_batch_sizes(plan.trainer, settings, plan.hardware.gpus)
    schedule, size = count_steps(plan.trainer, settings, rows, plan.hardware.gpus), settings.train.batch_size
    if rows * (settings.rollout.n_samples_per_prompt if plan.trainer == "ppo" else 1) < size:
        raise RubricRMError(
            f"{rows} rows do not fill one batch, so nothing would be learned. Lower --train.batch_size ({size})."
        )
    if schedule.optimizer_steps < 1:
        flags = "--train.max_epochs" + ", --train.num_episodes and --critic.freezing_steps" * (plan.trainer == "ppo")
        raise RubricRMError(f"The run would take no optimizer step. Check {flags}.")
    role = "actor." * (plan.trainer == "ppo")
    if setting(settings, f"{role}optim") == "adam" and not (rate := setting(settings, f"{role}adam.lr")) > 0:
        raise RubricRMError(f"--{role}adam.lr is {rate:g}, so nothing would be learned. Give a rate such as 1e-6.")
    return schedule


def rows_that_split_evenly(plan: Plan, rows: int) -> int:
    """The most rows, up to `rows`, whose last and shorter rollout still gives each rank as many micro-batches.

    OpenRLHF deals that rollout out unevenly, and ranks with less to do leave the others waiting in an all-reduce.
    """
    if plan.trainer != "ppo":
        return rows
    settings, rollout = plan.settings, plan.settings.rollout
    last = rows % rollout.batch_size
    if settings.train.dynamic_batch_enable:
        # Any size will do, so long as each rank gets a sample.
        is_too_short = last * rollout.n_samples_per_prompt < _ranks("ppo", settings)["actor"]
        return int(rows - last if is_too_short else rows)
    return int(rows - last % prompts_that_split_evenly(settings))


def prompts_that_split_evenly(settings: Settings) -> int:
    """Without dynamic batches, a rollout must have a multiple of this many."""
    ranks, rollout = math.lcm(*_ranks("ppo", settings).values()), settings.rollout
    share = ranks * math.lcm(rollout.micro_batch_size, settings.train.micro_batch_size) if ranks > 1 else 1
    return share // math.gcd(share, rollout.n_samples_per_prompt)


def _ranks(trainer: Trainer, settings: Settings, gpus: int = 1) -> dict[str, int]:
    sizes = role_sizes(settings) if trainer == "ppo" else {"actor": gpus}
    return {role: data_parallel_ranks(settings, size) for role, size in sizes.items()}


def _divides(whole: tuple[str, int], part: tuple[str, int]) -> None:
    if whole[1] <= 0 or part[1] <= 0 or whole[1] % part[1]:
        raise RubricRMError(
            f"{whole[0]} ({whole[1]}) must be a positive multiple of {part[0]} ({part[1]}). Change one of them."
        )
