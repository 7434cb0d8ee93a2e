"""settings.md. Flags and variables that have no declaration to read are described here, and a test finds any gap."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docs_tools.markdown import code, page, table
from rubric_rm.policy_rewards import PolicyRewardConfig
from rubric_rm.training.plan.flags import _RENAMED, _REPLACED, to_arguments

RUN_SCRIPTS = Path(__file__).resolve().parents[1] / "run_scripts"
TRAINING_FLAGS = {
    "--share_prompts true": "Read a prompt once for all its samples, in RL and SFT. It is on wherever a prompt has "
    "several samples, and `false` gives OpenRLHF's own passes.",
    "--cpu_autocast": "In CPU mode, have the shared pass multiply in bf16 where the CPU has AVX-512 BF16.",
    "--position_consistency [soft]": "Show every second sample the responses swapped, and pay a judge for being right "
    "in both orders. The default form, `hard`, pays the lower reward of two partners and needs 4 samples. `soft` "
    "scales a sample's lead over the lowest reward by the other order's share of right verdicts, and needs 2. The "
    "number of samples must be even.",
    "--keep_order": "Take the rows as they are stored, without shuffling. Both orders of a pair then share a batch.",
    "--policy": "Train a policy, and not a judge. Any `--judge` flag implies it.",
    "--judge JUDGE": "The policy's judge, as a model folder, a hub id, or URLs with commas between them.",
    "--judge.config FILE": "A YAML file of reward settings. It replaces all that the recipe sets for the judge.",
    "--judge.KEY VALUE": "Set one of the reward settings above. It wins over the file and the recipe.",
    "--audit.judge JUDGE": "Audit a policy's answers to `--eval.dataset` at each evaluation, two for each prompt. "
    "`--eval.steps` and `--ckpt.save_steps` default to each other, and the best step's model is kept. The trainer "
    "waits for the audit, and runs a local judge on its CPU. An audit that fails stops the run, which can resume.",
    "--audit.KEY VALUE": "Set that audit's `rubric`, `mode`, `format`, `out`, or its judge's `model` on a server.",
    "--audit.stop": "Stop the run when that audit finds a new fault. The same command then goes on in spite of it.",
    "--verbose_training": "Record each step's figures and rollouts. `train` and the run scripts always add it.",
    "--verbose_directory DIR": "Where `metrics.jsonl` and `rollouts/` are recorded. `train` sets it to `--out`.",
    "--ckpt.save_steps auto": "Save after each tenth of the run, kept to at least 25 optimizer steps, and to at most "
    "50 steps or half the run. `--eval.steps auto` evaluates as often.",
    "--data.max_images_per_prompt N": "The most images in one prompt. `train` takes it from the data, and unlike "
    "OpenRLHF allows it beside a critic.",
    "--use_wandb": "Log to wandb. A key given after it is dropped, since OpenRLHF would print and upload it. Set "
    "`WANDB_API_KEY` instead.",
    "--prompt_max_len N": "The older limit on the prompt. It is added to `--generate_max_len` to give "
    "`--data.max_len`, which now covers both.",
    "--recipe NAME": "For the `python -m` entry points: start from this recipe's flags.",
    "--dry-run": "For the `python -m` entry points: check the flags, load the reward file, and print the flags as "
    "OpenRLHF would get them.",
}
VARIABLES = {
    "RUBRIC_RM_API_KEY": "The key for a judge's server. It is sent to whichever URL you give.",
    "OPENAI_API_KEY": "The key for OpenAI's own host, or the one in `OPENAI_BASE_URL`, if "
    "`RUBRIC_RM_API_KEY` is unset. It goes nowhere else.",
    "RUBRIC_RM_SECOND_API_KEY": "The key for the second judge of `distill`, `tune` or `train --audit.judge`. Another "
    "server never gets the first one's.",
    "RUBRIC_RM_SERVE_TOKEN": "The secret that `serve` asks its callers for, and that a training run sends it. Any "
    "`--host` but the loopback needs one of 16 characters or more.",
    "RUBRIC_RM_DEVICE": "What to install for and train on, `cpu` or `gpu`, unless `--device` says.",
    "RUBRIC_RM_AUTOSCALING": "Set it to 1 for a cluster that grows on demand. Its GPUs are then not counted first.",
    "RUBRIC_RM_JUDGE": "The judge's URL, for a policy's reward file that runs under OpenRLHF's own launcher.",
    "RUBRIC_RM_CONFIG": "A YAML file of reward settings, for the same case.",
    "RUBRIC_RM_REWARD": "Which reward `agent_cohort.py` pays, for the same case: `cohort`, `criteria`, `verifier`, "
    "`baseline` or `writer`.",
    "RUBRIC_RM_AGENT": "The file of your own agent, which `agent_cohort.py` then wraps, for the same case.",
    "RUBRIC_RM_FLASH_ATTN_WHEEL": "The path or URL of a flash-attn wheel to install, instead of compiling one.",
    "MAX_JOBS": "How many jobs compile flash-attn. The default is one for each core, within the free memory.",
    "FLASH_ATTN_CUDA_ARCHS": "The GPU architectures to compile flash-attn for, out of `80;90;100;120`. The default is "
    "those present. Set it on a login node, where all four would be built.",
    "CUDA_HOME": "The CUDA toolkit's folder, if `nvcc` is neither on `PATH` nor in `/usr/local/cuda`.",
    "DS_SKIP_CUDA_CHECK": "Set it to 1 to make a mismatch between nvcc and torch a warning, and not an error.",
    "RAY_ADDRESS": "The dashboard of the Ray cluster to train on. Without it, a private local one is started.",
    "HF_TOKEN": "The Hugging Face token, for private or gated data and models, and for `--push-to-hub`.",
    "WANDB_API_KEY": "The key for `--use_wandb`.",
}
SCRIPT_VARIABLES = {
    "DATA": "Required: a folder from `prepare` or `distill`, or a hub id. In `alternate.sh`, `{round}` in it stands "
    "for the round's number.",
    "OUT": "The run's folder. The default is `runs/NAME`, after the script.",
    "ROUNDS": "For `alternate.sh`: how often the judge and the rubric writer each take a turn. The default is 2.",
    "JUDGE_RECIPE": "For `alternate.sh`: the judge's recipe. The default is `grpo_kl_1e-3`.",
    "WRITER_RECIPE": "For `alternate.sh`: the rubric writer's recipe. The default is `rubric_writer`.",
    "FORMAT": "For `alternate.sh`: the shared-rubric format of `MODEL`, which must be named if that is a hub id.",
    "PAIRS": "For `criteria_to_judge.sh`: your own preferences for GRPO, in place of those that the points decide.",
    "GRADER": "For `criteria_to_judge.sh`: a model that has had the first stage already.",
    "COLD_START_ROWS": "For `criteria_to_judge.sh`: the most rows for the cold start.",
    "GRPO_ROWS": "For `criteria_to_judge.sh`: the most rows for GRPO.",
    "HEAD_IP": "For `slurm.sbatch`: the address of Ray's head, on a host with several networks.",
    "PYTHON": "For `setup.sh`: the Python 3.10, 3.11 or 3.12 to make `.venv` with.",
}
_REWARDS = """\
These set a policy's reward. Give them to `train` as `--judge.KEY VALUE` or in `--judge.config FILE`, to `serve` in
`--config FILE`, or in Python to `PolicyRewardConfig`. A file is YAML, and an unknown key is an error. A group, or
cohort, is the responses that were sampled for one prompt."""
_TRAINING = """\
`rubric-rm train`, the run scripts and `python -m rubric_rm.train_ppo_ray`, `train_sft` and `train_dpo` take all the
flags of OpenRLHF's trainers. `--FLAG false` turns off one that a recipe sets. The flags below are added, or are read
differently."""
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to"}
_TYPES = {"integer": "whole number", "boolean": "true or false", "string": "text", "object": "mapping"}


def write() -> str:
    settings = PolicyRewardConfig.model_json_schema()["properties"]
    return page(
        "Settings",
        "## Reward settings",
        _REWARDS,
        table(("Key", "Value", "Default", "Meaning"), (_setting(*item) for item in settings.items())),
        "## Training flags",
        _TRAINING,
        _described("Flag", TRAINING_FLAGS),
        "### Older spellings",
        "The flat flags that Rubric-RM's scripts use are translated to OpenRLHF's dotted ones.",
        table(("Older flag", "In RL", "In SFT and DPO"), _older_flags()),
        "## Environment variables",
        "Secrets are not sent with a job. On a cluster, set them where Ray is started.",
        _described("Variable", VARIABLES),
        "## Run script variables",
        "The scripts in `run_scripts/` are set through the environment. Flags after a script's name go to the trainer.",
        _described("Variable", SCRIPT_VARIABLES),
        "Each of these sets one flag, and wins over the recipe.",
        table(("Variable", "In RL", "In SFT and DPO"), script_flags()),
    )


def _described(heading: str, meanings: dict[str, str]) -> str:
    return table((heading, "Meaning"), ((code(name), meaning) for name, meaning in meanings.items()))


def _setting(key: str, schema: dict[str, Any]) -> tuple[str, ...]:
    kind, default, meaning = schema.get("anyOf", [schema])[0], schema["default"], schema["description"]
    bounds = [f"{word} {kind[bound]:g}" for bound, word in _BOUNDS.items() if bound in kind]
    value = code(*kind.get("enum", [kind.get("const")])) or " ".join([_TYPES.get(kind["type"], "number"), *bounds])
    if isinstance(default, str) and " " in default:
        default, meaning = None, f'{meaning} The default is "{default}"'
    return code(key), value, "" if default is None else code(json.dumps(default).strip('"')), meaning


def _older_flags() -> Iterator[tuple[str, ...]]:
    for old in sorted({*_RENAMED["ppo"], *_RENAMED["sft"]}):
        yield (
            code(f"--{old}"),
            *(code(f"--{new[old]}") if old in new else "" for new in (_RENAMED["ppo"], _RENAMED["sft"])),
        )
    for old, flags in _REPLACED.items():
        yield code(f"--{old}"), *[code(" ".join(to_arguments(flags)))] * 2


def script_flags() -> list[tuple[str, ...]]:
    """The arrays of common.sh, whose lines read `${VARIABLE:+--flag "$VARIABLE"}`."""
    arrays = re.findall(r"(?ms)^(\w+)=\($(.*?)^\)", (RUN_SCRIPTS / "common.sh").read_text(encoding="utf-8"))
    found = {name: dict(re.findall(r'\$\{(\w+):\+(--.*?) "', body)) for name, body in arrays}
    rl, supervised = (found["settings"] | found[name] for name in ("rl_settings", "supervised_settings"))
    return [(code(name), code(rl.get(name, "")), code(supervised.get(name, ""))) for name in rl | supervised]
