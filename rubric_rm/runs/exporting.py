"""`rubric-rm export`: a run's model as a folder that stands on its own."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import built_aside, check_version, require_movable, write_json
from rubric_rm.core.options import Option, argument
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.formats.registry import read_format, write_format
from rubric_rm.hub import push_folder
from rubric_rm.runs.card import Run, model_card
from rubric_rm.runs.drift import drift
from rubric_rm.runs.findings import audit_findings, warnings_of
from rubric_rm.runs.folder import find_runs
from rubric_rm.runs.weights import is_adapter, write_model

EXPORT_FILE = "export.json"
_VERSION = 1


@dataclass(frozen=True)
class Exported:
    """What `export` wrote. `format` is None for a model that is no judge."""

    out: Path
    # The model folder inside the run.
    source: Path
    step: int
    format: str | None
    merged_adapter: bool
    # Whether `out` held this export already, and was left as it was.
    unchanged: bool
    warnings: list[str]


@options.checked
def export(
    run: Annotated[options.PathLike, argument("RUN", "The folder that `train` or `demo` wrote.")],
    out: options.Out,
    *,
    step: Annotated[
        int | None,
        Option("N", "Export the model of this step, from a run with --ckpt.save_hf.", default="the final model"),
    ] = None,
    base_model: Annotated[
        str | None, Option("MODEL", "The model to merge a LoRA adapter into.", default="the run's own")
    ] = None,
    overwrite: options.Overwrite = False,
    progress: Progress = no_progress,
) -> Exported:
    """Write the final model of `run`, or the one saved at `step`, to the folder `out`. Of a demo, the last stage's."""
    trained, out = Run.read(find_runs(Path(run).expanduser())[-1]), Path(out).expanduser()
    source = trained.model_folder(step)
    adapter = is_adapter(source)
    if base_model and not adapter:
        raise RubricRMError(f"--base-model is for a LoRA adapter, and {source} is a whole model. Leave it out.")
    is_judge = trained.record.trains_judge
    format = (read_format(source) or read_format(trained.folder) or trained.grader_format()) if is_judge else None
    step = trained.last_step if step is None else step
    origin = {
        "source": Checkpoint.find(str(source)).identity,
        "step": step,
        "prompt_hash": format and format.prompt_hash,
    }
    if base_model:
        origin["base_model"] = Checkpoint.find(base_model).identity if Path(base_model).exists() else base_model
    old = _read_record(out)
    unchanged = old is not None and old["origin"] == origin and all((out / name).is_file() for name in old["files"])
    if not unchanged:
        _may_replace(out, overwrite)
        with built_aside(out, lambda _: _may_replace(out, overwrite)) as folder:
            write_model(source, folder, (base_model or trained.base_model()) if adapter else None, progress)
            if format:
                write_format(format, folder)
            (folder / "README.md").write_text(model_card(trained, step, format, adapter), encoding="utf-8")
            write_json(folder / EXPORT_FILE, {"version": _VERSION, "origin": origin, "files": _files(folder)})
    history = trained.stage.until(step)
    warnings = warnings_of(history, only_current=True)
    warnings += [f"Warning: {finding}" for finding in (*drift(history), *audit_findings(history))]
    if is_judge and not format:
        warnings.append("Warning: the run's data recorded no judge format, so the model has none. Pass --format to it.")
    return Exported(out, source, step, format.name if format else None, adapter, unchanged, warnings)


def push_export(folder: Path, repo_id: str, *, private: bool = True, overwrite: bool = False) -> str:
    """Push the exported files, and nothing that was put beside them since. Returns the address."""
    if (record := _read_record(folder)) is None:
        raise RubricRMError(f"{folder} is not an exported model. Run `rubric-rm export RUN --out DIR` first.")
    others = [name.replace("[", "[[]") for name in _strangers(folder, record)]
    return push_folder(folder, repo_id, repo_type="model", private=private, overwrite=overwrite, ignore=others)


def _may_replace(out: Path, overwrite: bool) -> bool:
    """True, or else an error that says what is in the way."""
    if not out.exists():
        return True
    require_movable(out)
    record = _read_record(out)
    if strangers := _strangers(out, record):
        raise RubricRMError(
            f"{out} holds {strangers[0]}, which is no part of an export. Move it, or choose another --out."
        )
    if record and not overwrite:
        raise RubricRMError(
            f"{out} holds another export, or part of one. Pass --overwrite to replace it, or choose another --out."
        )
    return True


def _read_record(folder: Path) -> dict[str, Any] | None:
    try:
        record: dict[str, Any] = json.loads((folder / EXPORT_FILE).read_bytes())
        check_version(folder, record["version"], _VERSION)
        return {"origin": record["origin"], "files": list(map(str, record["files"]))}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _strangers(folder: Path, record: dict[str, Any] | None) -> list[str]:
    own = {EXPORT_FILE, *record["files"]} if record else set()
    return [name for name in _files(folder) if name not in own]
