"""What the docs show changes only on purpose. `python -m tests.test_public_api` records it in public_api.txt."""

import dataclasses
import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import typer

import rubric_rm
from rubric_rm.cli.main import app
from rubric_rm.formats.builtin import FORMATS
from rubric_rm.policy_rewards import PolicyRewardConfig
from rubric_rm.serving.routes import Routes

SNAPSHOT = Path(__file__).with_name("public_api.txt")
PACKAGE = Path(rubric_rm.__file__).parent
SHOWN = set(re.findall(r"(?m)^#### (.*)", (PACKAGE.parent / "docs/reference/python.md").read_text()))


def arguments(name, function):
    """A line for each, so that a new optional argument changes no old line."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}({', '.join(required)})"
    for place, p in enumerate(parameters):
        if p.default is not p.empty or p.kind is p.VAR_KEYWORD:
            position = f" at {place}" if p.kind is p.POSITIONAL_OR_KEYWORD else ""
            is_plain = isinstance(p.default, str | int | float | tuple | None)
            yield f"{name} {p.name}{position}" + (f" = {p.default!r}" if is_plain else "")


def is_ours(function):
    return getattr(function, "__module__", "").startswith("rubric_rm")


def members(name, value):
    if not inspect.isclass(value):
        yield from arguments(name, value)
        return
    yield name
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    elif issubclass(value, tuple):
        yield from (f"{name}.{field}" for field in value._fields)
    elif is_ours(value.__init__):
        yield from arguments(name, value.__init__)
    for key in dir(value):
        member = getattr(value, key, None)
        if not key.startswith(("_", "model_config")) and (
            f"{value.__name__}.{key}" in SHOWN or isinstance(member, enum.Enum)
        ):
            yield from (
                arguments(f"{name}.{key}", member)
                if inspect.isroutine(member) and callable(member)
                else [f"{name}.{key}"]
            )


def offered():
    for path in PACKAGE.rglob("*.py"):
        if re.search(r"^__all__", path.read_text(), re.MULTILINE):
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            for name in module.__all__:
                yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"rubric-rm {name} {flag}" + " (required)" * option.required for flag in option.opts)
    yield from (f"route {route.method} {route.path}" for route in Routes.table(Routes.__new__(Routes)))
    yield from (f"reward setting {name}" for name in PolicyRewardConfig.model_fields)
    yield from (f"format {name}" for name in FORMATS)
    yield from (f"recipe {path.stem}" for path in PACKAGE.glob("training/recipes/*.yaml"))
    for folder in ("reward_functions", "run_scripts", "data_prep"):
        yield from (f"file {folder}/{path.name}" for path in (PACKAGE.parent / folder).glob("*.*"))


def test_nothing_is_gone_and_all_that_is_new_is_recorded():
    recorded, now = set(SNAPSHOT.read_text().splitlines()), set(offered())
    assert sorted(recorded - now) == [], "Users rely on these. Keep them, or give the upgrade step in CHANGELOG.md."
    assert sorted(now - recorded) == [], "Run `python -m tests.test_public_api`."


def test_help_loads_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "rubric_rm", "--help"], capture_output=True)
    loaded = {line.rpartition(b"|")[2].strip().decode() for line in done.stderr.splitlines()}
    assert "typer" in loaded and not loaded & {"torch", "transformers", "datasets", "numpy", "aiohttp", "ray"}


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(set(offered()))))
