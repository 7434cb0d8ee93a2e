"""recipes.md, from the shipped recipes, formats and reward files."""

from __future__ import annotations

import ast
import re
from pathlib import Path

from docs_tools.markdown import code, page, table
from rubric_rm.formats.builtin import FORMATS
from rubric_rm.rewards.openrlhf import COHORT_AGENT, judge_reward_files, shipped_reward_files
from rubric_rm.runs.flags import MODEL_FLAG, REWARD_FLAG, trains_policy, value_of
from rubric_rm.training.plan.recipe import COLOCATE_FLAG, Recipe, is_on, load_recipe, shipped_recipes

_RECIPES = """\
A recipe is a small YAML file of OpenRLHF's flags, which `rubric-rm train NAME` runs. The trainer `ppo` runs all
reinforcement learning, GRPO and DAPO included, and `sft` is supervised fine-tuning. The GPUs are those that a recipe is
sized for, by estimate: **none has been run on a GPU**. SFT and DPO use every GPU of the machine. Without a GPU, a
recipe scales itself down. The files are in `rubric_rm/training/recipes/`."""
_REWARDS = """\
Give a reward to `train` by its name, as in `--remote_rm_url strict`, or to your own Ray job by the path of
`reward_functions/reward_function_NAME.py`."""
_JUDGES = """\
A reward that pays +1 pays -1 for anything else. Without `--remote_rm_url`, a run takes the default of the format that
is recorded with its data."""


def write() -> str:
    recipes = [load_recipe(name) for name in shipped_recipes()]
    for_judges = judge_reward_files()
    others = [path for path in sorted(COHORT_AGENT.parent.glob("*.py")) if path not in for_judges.values()]
    names = {path: name for name, path in shipped_reward_files().items()}
    headings = ("Recipe", "What it is for", "Trainer", "Model", "GPUs")
    return page(
        "Recipes and rewards",
        "## Recipes",
        _RECIPES,
        table(headings, (_row(recipe) for recipe in recipes if not recipe.name.startswith("demo_"))),
        "### The demo's stages",
        table(headings, (_row(recipe) for recipe in recipes if recipe.name.startswith("demo_"))),
        "## Reward files",
        _REWARDS,
        "### For a judge of pairs",
        _JUDGES,
        table(
            ("Name", "Format that it reads", "Default for", "What it pays"),
            (
                (code(name), _format(path), code(*(f.name for f in FORMATS.values() if f.reward == name)), _pays(path))
                for name, path in for_judges.items()
            ),
        ),
        "### For policies, graders and rubric writers",
        table(("Name or file", "What it pays"), ((code(names.get(path, path.name)), _pays(path)) for path in others)),
    )


def _row(recipe: Recipe) -> tuple[str, ...]:
    purpose = recipe.description
    if reward := value_of(recipe.flags, REWARD_FLAG):
        purpose += f" Its reward is `{reward}`."
    elif recipe.trainer == "ppo" and trains_policy(recipe.trainer, recipe.flags):
        purpose += f" Its reward is `{COHORT_AGENT.name}`."
    model = value_of(recipe.flags, MODEL_FLAG[recipe.trainer])
    cards = f"{_gpus(recipe)} x {recipe.gpu_memory_gib:g} GiB"
    return code(recipe.name), purpose, code(recipe.trainer), code(model or "") or "given by `--model`", cards


def _gpus(recipe: Recipe) -> int | None:
    if recipe.trainer != "ppo":
        return recipe.gpus
    if not is_on(recipe.flags, COLOCATE_FLAG):
        raise ValueError(f"The roles of {recipe.name} have GPUs of their own. Count them here.")

    def number(flag: str, default: int) -> int:
        return int(value_of(recipe.flags, flag) or default)

    judge = number("judge.replicas", 0) * number("judge.tensor_parallel_size", 1)
    return number("actor.num_nodes", 1) * number("actor.num_gpus_per_node", 8) + judge


def _pays(file: Path) -> str:
    return ast.get_docstring(ast.parse(file.read_bytes())) or ""


def _format(file: Path) -> str:
    return code(*re.findall(r'make_reward_func\("([\w-]+)"', file.read_text(encoding="utf-8")))
