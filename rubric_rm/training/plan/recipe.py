"""An experiment as a small YAML file, and how its GPU layout is fitted to a user's flags and to an earlier run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import check_version
from rubric_rm.runs.flags import IMAGES_FLAG, MODEL_FLAG, Device, Flags, Trainer, value_of
from rubric_rm.runs.folder import earlier_run
from rubric_rm.training.plan.flags import read_flags

_SHIPPED = Path(__file__).parents[1] / "recipes"
_VERSION = 1
COLOCATE_FLAG = "train.colocate_all"
_SIZES = ("num_nodes", "num_gpus_per_node")
_ACTOR = tuple(f"actor.{size}" for size in _SIZES)
_REFERENCE = tuple(f"ref.{size}" for size in _SIZES)
_ENGINES = "vllm.num_engines"
_DEFAULT_SIZES = {"actor.num_nodes": "1", "actor.num_gpus_per_node": "8", "vllm.tensor_parallel_size": "1"}
_DYNAMIC, _MICRO_BATCHES = "train.dynamic_batch_enable", ("train.micro_batch_size", "rollout.micro_batch_size")
# DeepSpeed refuses float32 gradients without ZeRO, and at stage 1 takes for them an optimizer that cannot sleep.
_UNFIT_FOR_ZERO_STAGE = {"0": ("ds.grad_accum_dtype", "ds.enable_sleep"), "1": ("ds.grad_accum_dtype",)}
# Whoever gives one of these means the roles to have GPUs of their own.
_PLACING = (*_REFERENCE, _ENGINES, "train.colocate_actor_ref", "train.async_enable")
# What a release may retune in a shipped recipe. A checkpoint loads only on the layout that saved it.
_KEPT_ON_RESUME = (
    *_ACTOR,
    *_REFERENCE,
    _ENGINES,
    COLOCATE_FLAG,
    "critic.num_nodes",
    "critic.num_gpus_per_node",
    "train.colocate_actor_ref",
    "judge.replicas",
    "vllm.gpu_memory_utilization",
    "vllm.enable_sleep",
    "ds.enable_sleep",
    "ds.adam_offload",
    "ds.grad_accum_dtype",
    _DYNAMIC,
    *_MICRO_BATCHES,
)

_Scalar = bool | int | float | str
_Section = dict[str, _Scalar | list[_Scalar]]


class _RecipeFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: int = _VERSION
    description: str = ""
    extends: str | None = None
    trainer: Trainer | None = None
    model: str | None = None
    gpu_memory_gib: PositiveFloat | None = None
    gpus: PositiveInt | None = None
    flags: _Section = {}
    apart: _Section = {}
    cpu: _Section = {}


class Recipe(BaseModel):
    """A recipe with all that it extends folded in."""

    name: str
    description: str = ""
    trainer: Trainer
    # The card that it is sized for, and how many of them SFT or DPO needs. Under Ray the flags say how many.
    gpu_memory_gib: float | None = None
    gpus: int | None = None
    flags: Flags = {}
    # These replace `flags` where a colocated recipe's roles get GPUs of their own, as the logical ones of CPU mode.
    apart: Flags = {}
    cpu: Flags = {}
    # The names in `flags` that a user's file has set.
    users_flags: frozenset[str] = frozenset()

    def flags_for(self, device: Device) -> Flags:
        return {**self.flags, **self.apart, **self.cpu} if device == "cpu" else dict(self.flags)


def is_on(flags: Flags, name: str) -> bool:
    return name in flags and [value.lower() for value in flags[name]] != ["false"]


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_recipe(name: str) -> Recipe:
    """A shipped recipe by its name, or a user's by its path."""
    return _load(_locate(name, Path()), ())


def _locate(name: str, folder: Path) -> Path:
    # Rubric-RM's script names use underscores, and people type hyphens.
    known = {recipe.replace("-", "_"): recipe for recipe in shipped_recipes()}
    if shipped := known.get(name.replace("-", "_")):
        return _SHIPPED / f"{shipped}.yaml"
    if (folder / name).is_file():
        return (folder / name).resolve()
    raise RubricRMError(f"There is no recipe {name!r}. Give a YAML file, or one of: {', '.join(known.values())}.")


def _load(path: Path, children: tuple[Path, ...]) -> Recipe:
    if path in children:
        raise RubricRMError(f"{path} extends itself. Remove `extends` from it, or from a recipe that it extends.")
    file = _read(path)
    parent = _load(_locate(file.extends, path.parent), (*children, path)) if file.extends else None
    trainer = file.trainer or (parent.trainer if parent else None)
    if trainer is None or (parent and parent.trainer != trainer):
        raise RubricRMError(f"{path}: set `trainer` to ppo, sft or dpo, or use `extends` to inherit it, but not both.")
    flags, apart, cpu = (_flags(trainer, section) for section in (file.flags, file.apart, file.cpu))
    if file.model:
        flags[MODEL_FLAG[trainer]] = [file.model]
    parent, is_shipped = parent or Recipe(name="", trainer=trainer), path.parent == _SHIPPED
    # What a user's recipe sets holds on a CPU too. Shipped ones describe GPUs, and scale down in `cpu`.
    cpu = {**{name: values for name, values in parent.cpu.items() if is_shipped or name not in flags}, **cpu}
    if not is_on(flags, COLOCATE_FLAG):
        apart = {**{name: values for name, values in parent.apart.items() if name not in flags}, **apart}
    return Recipe(
        name=path.stem,
        description=file.description,
        trainer=trainer,
        gpu_memory_gib=file.gpu_memory_gib or parent.gpu_memory_gib,
        gpus=file.gpus or parent.gpus,
        flags={**parent.flags, **flags},
        apart=apart,
        cpu=cpu,
        users_flags=parent.users_flags.union(() if is_shipped else flags),
    )


def _read(path: Path) -> _RecipeFile:
    try:
        content: Any = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise RubricRMError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise RubricRMError(f"{path} holds no `key: value` lines. The smallest recipe is `extends: grpo_kl_free`.")
    if isinstance(content.get("version"), int):
        check_version(path, content["version"], _VERSION)
    for section in ("flags", "apart", "cpu"):
        content[section] = _dotted(content.get(section) or {})
    try:
        return _RecipeFile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        if first["type"] == "extra_forbidden":
            keys = ", ".join(_RecipeFile.model_fields)
            raise RubricRMError(f"{path}: unknown key `{key}`. Use {keys}; trainer flags go under `flags`.") from None
        raise RubricRMError(f"{path}: `{key}` cannot be {first['input']!r}. {first['msg']}.") from None


def _dotted(section: Any, prefix: str = "") -> Any:
    """`train: {batch_size: 8}` means the same as `train.batch_size: 8`."""
    if not isinstance(section, dict):
        return section
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat.update(_dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def _flags(trainer: Trainer, section: _Section) -> Flags:
    arguments = []
    for name, value in section.items():
        arguments += [f"--{name.lstrip('-')}", *map(str, value if isinstance(value, list) else [value])]
    return read_flags(trainer, arguments)


def fitted(recipe: Recipe, overrides: Flags, device: Device, out: Path | None = None) -> Recipe:
    """`recipe` with one set of flags, for `device`. What the user's files or `overrides` say is left to them."""
    flags = recipe.flags_for(device)
    if device == "gpu":
        given = {**{name: flags[name] for name in recipe.users_flags}, **overrides}
        flags = _placed(flags, recipe.apart, given)
        if _DYNAMIC not in given and _rules_out_dynamic_batches({**flags, **given}, given):
            flags.pop(_DYNAMIC, None)
        unfit = _UNFIT_FOR_ZERO_STAGE.get(value_of({**flags, **given}, "ds.zero_stage") or "", ())
        flags = {name: values for name, values in flags.items() if name in given or name not in unfit}
    if out and (earlier := earlier_run(out)) and earlier.device == device:
        started = earlier.flags
        names = {*_KEPT_ON_RESUME, *(("rollout.batch_size",) if IMAGES_FLAG in started else ())} - recipe.users_flags
        flags = {name: values for name, values in flags.items() if name not in names}
        flags.update({name: values for name, values in started.items() if name in names})
    return recipe.model_copy(update={"flags": flags, "apart": {}, "cpu": {}})


def _placed(flags: Flags, apart: Flags, given: Flags) -> Flags:
    """Colocated roles must all take the same GPUs, so they follow the actor's."""
    asked = {**flags, **given}
    if not is_on(asked, COLOCATE_FLAG) or (apart and COLOCATE_FLAG not in given and given.keys() & _PLACING):
        return {**flags, **apart}
    sizes = [value_of(asked, name) or default for name, default in _DEFAULT_SIZES.items()]
    if not given.keys() & _DEFAULT_SIZES or not all(size.isdecimal() and int(size) for size in sizes):
        return flags
    nodes, per_node, engine_size = sizes
    roles = {f"{role}.{name}": [size] for role in ("ref", "critic") for name, size in zip(_SIZES, sizes, strict=False)}
    followers = {**roles, _ENGINES: [str(int(nodes) * int(per_node) // int(engine_size))]}
    return {**flags, **{name: values for name, values in followers.items() if name not in given}}


def _rules_out_dynamic_batches(asked: Flags, given: Flags) -> bool:
    """They ignore micro-batch sizes, force packing, and lose gradients under ZeRO-1 and 2. Filtering needs them."""
    return not is_on(asked, "algo.dynamic_filtering_enable") and (
        bool(given.keys() & _MICRO_BATCHES)
        or not is_on(asked, "ds.packing_samples")
        or value_of(asked, "ds.zero_stage") not in ("0", "3")
    )
