"""An experiment as a small YAML file: which of OpenRLHF's trainers runs, and with which flags."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import MODEL_FLAG, Device, Flags, Trainer
from rubric_rm.training.plan.flags import read_flags

_SHIPPED = Path(__file__).parents[1] / "recipes"
_VERSION = 1
COLOCATE_FLAG = "train.colocate_all"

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
    if isinstance(content.get("version"), int) and content["version"] > _VERSION:
        raise RubricRMError(f"{path} was written for a newer rubric-rm. Upgrade rubric-rm to use it.")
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
