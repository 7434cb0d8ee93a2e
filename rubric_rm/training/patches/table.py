"""Applies `table.yaml`, once in the driver and in each Ray worker. Other packages' files stay as they are.

A patch waits for its module to be imported, so a worker that needs none starts at full speed.
"""

from __future__ import annotations

import functools
import json
import os
import symtable
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

import wrapt
import yaml

from rubric_rm.core.errors import RubricRMError

OPTIONS_VARIABLE = "RUBRIC_RM_PATCHES"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Which patches a run needs. The driver decides, and its workers learn it from their environment.

    All but the last six turn on the group of their name in `table.yaml`.
    """

    cpu: bool = False
    run_folder: str = ""  # where metrics are recorded
    guard_rewards: bool = False
    policy_prompts: str = ""  # the folder that holds them
    consistency: str = ""  # hard or soft
    share_prompts: bool = False
    images: int = 0  # the most in one prompt
    keep_order: bool = False
    dpo: bool = False
    under_ray: bool = False
    is_verbose: bool = False  # the run folder is kept, with its rollouts
    policy: bool = False  # the samples are a policy's, and hold no judgment to record
    agent: bool = False  # the user's own agent makes the policy's episodes
    freeze_vision: bool = False  # in the critic, as in the actor
    cpu_autocast: bool = False  # the shared pass multiplies in bf16
    audit: str = ""  # a `LiveAudit` as JSON

    def as_variable(self) -> dict[str, str]:
        # Percent-encoded, because Ray expands any "$NAME" in the variables that it hands to workers.
        return {OPTIONS_VARIABLE: quote(json.dumps(asdict(self)))}

    def export(self) -> None:
        os.environ.update(self.as_variable())


def current_options() -> Options:
    return Options(**json.loads(unquote(os.environ.get(OPTIONS_VARIABLE, "{}"))))


# Called with the original function, its instance (None for a plain function), and the call's args and kwargs.
Wrapper = Callable[[Callable[..., Any], Any, Any, Any], Any]


@dataclass(frozen=True)
class Patch:
    target: str  # `module:function` or `module:Class.method`
    group: str
    applies: str
    wrapper: str | None
    reason: str
    retired_by: str


@functools.cache
def _groups() -> dict[str, Any]:
    return dict(yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()))


def patches() -> list[Patch]:
    return [
        Patch(target, name, group["applies"], wrapper, reason, own[0] if own else group["retired_by"])
        for name, group in _groups().items()
        for target, (wrapper, reason, *own) in group["patches"].items()
    ]


def require_targets(options: Options) -> None:
    """Read from the source, since a patch for a module that has been renamed would wait in silence for ever."""
    for patch in patches():
        if getattr(options, patch.group) and not _is_defined(patch.target):
            raise RubricRMError(
                f"{patch.target} is missing, and is patched {patch.applies}. The installed package has been changed. "
                "Uninstall it, and run: rubric-rm doctor --install"
            )


def install() -> None:
    """Ray's `worker_process_setup_hook`."""
    for name in _groups():
        if getattr(current_options(), name):
            apply_group(name)


@functools.cache
def apply_group(name: str) -> None:
    group = _groups()[name]
    if "setup" in group:
        function_of(group["setup"])()
    for target, (wrapper, *_) in group["patches"].items():
        if wrapper:
            # As soon as the module has loaded, before another can import the function by name.
            module, attribute = target.split(":")
            wrapt.register_post_import_hook(functools.partial(_wrap, attribute, function_of(wrapper)), module)


def function_of(name: str) -> Any:
    """`name` is `module.function`, within this package."""
    module, function = name.split(".")
    return getattr(import_module(f"{__package__}.{module}"), function)


def _wrap(name: str, wrapper: Wrapper, module: ModuleType) -> None:
    owner_name, _, attribute = name.rpartition(".")
    owner = getattr(module, owner_name) if owner_name else module
    original = getattr(owner, attribute)

    # A plain function, unlike wrapt's proxies, is pickled by name when Ray ships the classes that use it.
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if owner_name:
            return wrapper(original.__get__(args[0]), args[0], args[1:], kwargs)
        return wrapper(original, None, args, kwargs)

    setattr(owner, attribute, wrapped)


def _is_defined(target: str) -> bool:
    module, name = target.split(":")
    package, *parts = module.split(".")
    spec = util.find_spec(package)
    path = Path(spec.origin).parent.joinpath(*parts) if spec and spec.origin else Path(package)
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    try:
        scope = symtable.symtable(file.read_text(encoding="utf-8"), str(file), "exec")
        *owners, attribute = name.split(".")
        for owner in owners:
            scope = scope.lookup(owner).get_namespace()
        symbol = scope.lookup(attribute)
    except (OSError, KeyError, ValueError):
        return False
    return symbol.is_assigned() or symbol.is_imported()
