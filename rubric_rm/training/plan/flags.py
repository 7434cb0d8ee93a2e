"""OpenRLHF's command-line flags, in today's dotted spelling and the flat one that Rubric-RM's scripts use."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import (
    AUDIT_PREFIX,
    CONSISTENCY_FLAG,
    IMAGES_FLAG,
    JUDGE_FLAG,
    KEEP_ORDER_FLAG,
    POLICY_FLAG,
    RECORDING_FLAGS,
    SHARING_FLAG,
    WANDB_FLAG,
    WANDB_PLACEHOLDER,
    Device,
    Flags,
    Trainer,
    is_judge_flag,
    value_of,
)


def _grouped(prefix: str, names: str) -> dict[str, str]:
    return {name: f"{prefix}.{name}" for name in names.split()}


_COMMON = {
    **_grouped("ds", "zero_stage adam_offload packing_samples attn_implementation param_dtype load_in_4bit"),
    **_grouped("data", "input_key input_template apply_chat_template max_samples max_len"),
    **_grouped("train", "max_epochs seed"),
    **{f"lora_{name}": f"ds.lora.{name}" for name in ("rank", "alpha", "dropout")},
    **{f"wandb_{name}": f"logger.wandb.{name}" for name in ("project", "run_name", "org", "group")},
    "use_wandb": WANDB_FLAG,
    "use_tensorboard": "logger.tensorboard_dir",
    "logging_steps": "logger.logging_steps",
    "eval_steps": "eval.steps",
    "eval_dataset": "eval.dataset",
    "save_path": "ckpt.output_dir",
    "save_steps": "ckpt.save_steps",
    "ckpt_path": "ckpt.path",
    "max_ckpt_num": "ckpt.max_num",
    "save_hf_ckpt": "ckpt.save_hf",
    "load_checkpoint": "ckpt.load_enable",
    "train_batch_size": "train.batch_size",
    "micro_train_batch_size": "train.micro_batch_size",
}
_SUPERVISED = {
    **_COMMON,
    **_grouped("data", "dataset output_key prompt_key chosen_key rejected_key"),
    "pretrain": "model.model_name_or_path",
    "gradient_checkpointing": "model.gradient_checkpointing_enable",
    "learning_rate": "adam.lr",
    "beta": "model.beta",
}
_PPO = {
    **_COMMON,
    **{
        f"{role}_{name}": f"{role}.{name}"
        for role in ("actor", "ref", "critic", "reward")
        for name in ("num_nodes", "num_gpus_per_node")
    },
    **{
        f"vllm_{name}": f"vllm.{name}"
        for name in ("num_engines", "tensor_parallel_size", "sync_backend", "gpu_memory_utilization", "enable_sleep")
    },
    **_grouped("rollout", "n_samples_per_prompt temperature top_p"),
    **_grouped("train", "num_episodes colocate_actor_ref colocate_critic_reward agent_func_path"),
    **_grouped("vllm", "enable_prefix_caching enforce_eager"),
    "judge-model": "judge.model",
    "colocate_all_models": "train.colocate_all",
    "deepspeed_enable_sleep": "ds.enable_sleep",
    "pretrain": "actor.model_name_or_path",
    "critic_pretrain": "critic.model_name_or_path",
    "reward_pretrain": "reward.model_name_or_path",
    "remote_rm_url": "reward.remote_url",
    "normalize_reward": "reward.normalize_enable",
    "actor_learning_rate": "actor.adam.lr",
    "critic_learning_rate": "critic.adam.lr",
    "gradient_checkpointing": "actor.gradient_checkpointing_enable",
    "rollout_batch_size": "rollout.batch_size",
    "micro_rollout_batch_size": "rollout.micro_batch_size",
    "generate_max_len": "rollout.max_new_tokens",
    "prompt_data": "data.prompt_dataset",
    "label_key": "data.label_key",
    "advantage_estimator": "algo.advantage.estimator",
    "init_kl_coef": "algo.kl.init_coef",
    "use_kl_loss": "algo.kl.use_loss",
    "kl_estimator": "algo.kl.estimator",
}
_RENAMED: dict[Trainer, dict[str, str]] = {"ppo": _PPO, "sft": _SUPERVISED, "dpo": _SUPERVISED}
_REPLACED: dict[str, Flags] = {
    "bf16": {"ds.param_dtype": ["bf16"]},
    "flash_attn": {"ds.attn_implementation": ["flash_attention_2"]},
}
_OLD_GENERATE_MAX_LEN = "1024"
# These also take `auto`, which scales them to the run. It means 10 until the rows have been counted.
INTERVAL_FLAGS, AUTO = ("ckpt.save_steps", "eval.steps"), "auto"
_UNSCALED_INTERVAL = "10"
# Ours. In CPU mode the shared pass multiplies in bf16, where the CPU has instructions for it.
AUTOCAST_FLAG = "cpu_autocast"
# Ours, from `train` to its job: the folder in which a policy's prompts lie ready.
PROMPTS_FLAG = "prompts_folder"
_WANDB_KEY = re.compile(r"[\w-]{32,}")


def read_flags(trainer: Trainer, arguments: Sequence[str]) -> Flags:
    """Parse a command line into dotted flags. Of a repeated flag, in either spelling, the last counts."""
    flags: Flags = {}
    values: list[str] | None = None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            if name == JUDGE_FLAG and name in flags:
                raise RubricRMError("--judge is given twice. For replicas, give their URLs once, with commas between.")
            values = flags[_RENAMED[trainer].get(name, name)] = [value] if equals else []
        elif values is None:
            raise RubricRMError(f"{argument!r} follows no flag. Trainer flags look like --train.batch_size 128.")
        else:
            values.append(argument)
    for name in flags.keys() & _REPLACED.keys():
        flags = {**_REPLACED[name], **flags}
        del flags[name]
    _hide_wandb_key(flags)
    return flags


def merge(*layers: Flags) -> Flags:
    """Later layers win. `--flag false` removes a flag, and `--flag true` is a plain switch."""
    merged: Flags = {}
    for layer in layers:
        merged.update(layer)
        if "prompt_max_len" in layer and "data.max_len" not in layer:
            merged.pop("data.max_len", None)
    words = {name: values[0].lower() if len(values) == 1 else "" for name, values in merged.items()}
    # A judge's setting keeps its "false", to override a configuration file. So does sharing, to override its default.
    words.update({name: "" for name in merged if name.startswith(f"{JUDGE_FLAG}.") or name == SHARING_FLAG})
    flags = {name: [] if words[name] == "true" else values for name, values in merged.items() if words[name] != "false"}
    _add_up_lengths(flags)
    return flags


def for_openrlhf(trainer: Trainer, flags: Flags) -> Flags:
    """`flags` without those that are ours."""
    for_judges = [name for name in flags if is_judge_flag(name) or name.startswith(AUDIT_PREFIX)]
    for_ppo = (POLICY_FLAG, CONSISTENCY_FLAG, IMAGES_FLAG, PROMPTS_FLAG, *for_judges)
    ours = {*RECORDING_FLAGS, SHARING_FLAG, KEEP_ORDER_FLAG, AUTOCAST_FLAG, *(for_ppo if trainer == "ppo" else ())}
    unscaled = {name: [_UNSCALED_INTERVAL] for name in INTERVAL_FLAGS if flags.get(name) == [AUTO]}
    return {name: values for name, values in (flags | unscaled).items() if name not in ours}


def yielding_to_config(recipe: Flags, given: Flags) -> Flags:
    """A recipe's flags, less its judge settings if the user gives a file of their own."""
    return {name: values for name, values in recipe.items() if "judge.config" not in given or not is_judge_flag(name)}


def to_arguments(flags: Flags) -> list[str]:
    return [word for name, values in flags.items() for word in (f"--{name}", *values)]


def _add_up_lengths(flags: Flags) -> None:
    """`--prompt_max_len` is gone: `--data.max_len` now covers the prompt and the generation together."""
    if "prompt_max_len" not in flags:
        return
    lengths = [*flags.pop("prompt_max_len"), *flags.setdefault("rollout.max_new_tokens", [_OLD_GENERATE_MAX_LEN])]
    if len(lengths) != 2 or not all(length.isdecimal() for length in lengths):
        raise RubricRMError(f"--prompt_max_len and --generate_max_len take one whole number each, not {lengths}.")
    flags.setdefault("data.max_len", [str(sum(map(int, lengths)))])


def _hide_wandb_key(flags: Flags) -> None:
    if WANDB_FLAG not in flags or [value.lower() for value in flags[WANDB_FLAG]] in (["false"], [""]):
        return
    if _WANDB_KEY.fullmatch(value_of(flags, WANDB_FLAG) or ""):
        print(
            "Ignoring the wandb key on the command line, where logs would show it. Set WANDB_API_KEY.", file=sys.stderr
        )
    flags[WANDB_FLAG] = [WANDB_PLACEHOLDER]


def consistency_form(flags: Flags) -> str:
    """Empty without the flag."""
    form = " ".join(flags.get(CONSISTENCY_FLAG, ())) or "hard" * (CONSISTENCY_FLAG in flags)
    if form not in ("", "hard", "soft"):
        raise RubricRMError(f"--{CONSISTENCY_FLAG} is {form!r}. Give hard, soft, or nothing for hard.")
    return form


def shares_prompts(trainer: Trainer, flags: Flags, device: Device) -> bool:
    """On by default wherever it saves work. On a GPU that takes several samples of a prompt."""
    has_groups = trainer == "ppo" and value_of(flags, "rollout.n_samples_per_prompt") not in (None, "1")
    # A compiled model would be compiled again for each tree.
    saves_work = device == "cpu" or (has_groups and "ds.deepcompile" not in flags)
    given = " ".join(flags.get(SHARING_FLAG, [str(saves_work)])).lower() or "true"
    if given not in ("true", "false"):
        raise RubricRMError(f"--{SHARING_FLAG} is {given!r}. Give true or false.")
    if trainer == "dpo" and given == "true" and SHARING_FLAG in flags:
        raise RubricRMError(f"--{SHARING_FLAG} is for PPO, GRPO and SFT, and DPO cannot use it. Drop it.")
    return given == "true" and trainer != "dpo"


_NEED_CUDA = (
    "ds.packing_samples",
    "ds.adam_offload",
    "ds.enable_sleep",
    "ds.deepcompile",
    "ds.load_in_4bit",
    "ds.overlap_comm",
    "ds.param_dtype",
    "ds.ring_attn_size",
    "ds.tensor_parallel_size",
    "ds.use_liger_kernel",
    "ref.offload",
    "vllm.enable_sleep",
    "vllm.sync_with_ray",
)
_ONE_EACH = (
    *(f"{role}.num_gpus_per_node" for role in ("actor", "ref", "critic", "reward")),
    "vllm.num_engines",
    "vllm.tensor_parallel_size",
)


def fit_to_cpu(trainer: Trainer, flags: Flags) -> Flags:
    """Rewrite the flags that describe GPU hardware. Batch sizes and learning rates are left alone."""
    fitted = {name: values for name, values in flags.items() if name not in _NEED_CUDA}
    fitted["ds.attn_implementation"] = ["sdpa"]
    # ZeRO-3 saves memory by sharding across GPUs; here it would only add a gather to every layer. It is also unsafe
    # over gloo, whose gathers can end out of order and overwrite the weights while they load.
    if value_of(flags, "ds.zero_stage") in ("3", None):
        fitted["ds.zero_stage"] = ["0"]
    if trainer == "ppo":
        fitted.update({name: ["1"] for name in _ONE_EACH})
        fitted["vllm.sync_backend"] = ["gloo"]
    return fitted
