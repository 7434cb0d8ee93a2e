"""`rubric-rm export`: a run's model as a folder that stands on its own, and is fit for inference."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from rubric_rm.clients.local.checkpoint import Checkpoint
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.folders import built_aside, check_version, require_movable, write_json
from rubric_rm.core.options import Option, argument
from rubric_rm.core.progress import Progress, no_progress
from rubric_rm.formats.registry import FORMAT_FILE, read_format, write_format
from rubric_rm.hub import push_folder
from rubric_rm.runs.card import Run, model_card
from rubric_rm.runs.drift import drift
from rubric_rm.runs.findings import warnings_of
from rubric_rm.runs.folder import audit_findings, find_runs
from rubric_rm.vision import sees_images

EXPORT_FILE = "export.json"
_VERSION = 1

_SETTINGS = ("*.json", "*.jinja", "additional_chat_templates/*.jinja", "*.model", "*.tiktoken", "merges.txt", "*.py")
_INDEX = "model.safetensors.index.json"
# Where the model was loaded from, and the length at which the trainer last cut a text.
_LEFTOVERS = {"_name_or_path", "name_or_path", "is_local", "local_files_only"}
_TOKENIZER_LEFTOVERS = {"max_length", "stride", "truncation_strategy"}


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
    # Of the runs that train no judge, only a rubric writer's records a format.
    recorded = read_format(trained.folder)
    format = (read_format(source) or recorded or trained.grader_format()) if is_judge else recorded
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
            _write_model(source, folder, (base_model or trained.base_model()) if adapter else None, progress)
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


def is_adapter(source: Path) -> bool:
    return (source / "adapter_config.json").is_file()


def _write_model(source: Path, folder: Path, base_model: str | None, progress: Progress) -> None:
    """Fill `folder` from `source`. Only an adapter, which has a `base_model`, needs PyTorch: others are copied."""
    for path in (path for pattern in _SETTINGS for path in source.glob(pattern)):
        if not path.name.startswith((".", "adapter_")) and path.name != FORMAT_FILE:
            (folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / path.relative_to(source))
    with _reading(source):
        ends = _end_tokens(source, folder)
        if base_model:
            progress("Merging the adapter", 0, None)
            _merge(source, base_model, folder)
        else:
            _copy_weights(source, folder, progress)
        _settle_configs(folder, ends)


def _copy_weights(source: Path, folder: Path, progress: Progress) -> None:
    from safetensors import safe_open

    shards = sorted(set(_read(source / _INDEX).get("weight_map", {}).values())) or ["model.safetensors"]
    for done, name in enumerate(Path(shard).name for shard in shards):
        progress("Copying the weights", done, len(shards))
        with safe_open(source / name, "numpy"):  # refuses a file that was cut short
            shutil.copyfile(source / name, folder / name)


def _merge(adapter: Path, base_model: str, folder: Path) -> None:
    if not (find_spec("torch") and find_spec("peft")):
        raise RubricRMError("Merging a LoRA adapter needs PyTorch and peft. Install the cpu or gpu extra of rubric-rm.")
    if is_adapter(Path(base_model)):
        raise RubricRMError(f"The base model {base_model} is an adapter too. Export it, and pass that as --base-model.")
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.utils import logging

    logging.disable_progress_bar()
    with _reading(base_model, "Name the model that the adapter was trained on with --base-model."):
        kind = AutoModelForImageTextToText if sees_images(base_model) else AutoModelForCausalLM
        base = kind.from_pretrained(base_model, dtype="auto", trust_remote_code=False)
    with _reading(adapter, f"Check that it is whole, and was trained on {base_model}, or pass --base-model."):
        merged = PeftModel.from_pretrained(base, str(adapter), torch_device="cpu").merge_and_unload(safe_merge=True)
    merged.save_pretrained(folder)


def _end_tokens(source: Path, folder: Path) -> list[int]:
    """The tokenizer's end token, and the one that closes an assistant's turn, which a base model's config omits."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise RubricRMError(
            f"{source} has no chat template, so it cannot be served. Put the one that it was trained with there, as "
            "chat_template.jinja."
        )
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Final answer"}]
    closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("Final answer")[2].strip()
    first = tokenizer.encode(closing, add_special_tokens=False)[:1]
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    return [tokenizer.eos_token_id, *(id for id in first if id in special)]


def _settle_configs(folder: Path, ends: list[int]) -> None:
    config: dict[str, Any] = _without(_read(folder / "config.json"), _LEFTOVERS) | {"use_cache": True}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _without(config["text_config"], _LEFTOVERS) | {"use_cache": True}
    write_json(folder / "config.json", config)
    old = _read(folder / "generation_config.json")
    for listed in (old.get("eos_token_id"), config.get("eos_token_id")):
        ends = [*ends, *(listed if isinstance(listed, list) else [listed])]
    # vLLM would apply the base model's repetition penalty and top-k, which training never used, to every request.
    generation = {key: old.get(key, config.get(key)) for key in ("bos_token_id", "pad_token_id")}
    generation |= {"eos_token_id": [id for id in dict.fromkeys(ends) if id is not None], "use_cache": True}
    write_json(
        folder / "generation_config.json", {key: value for key, value in generation.items() if value is not None}
    )
    path = folder / "tokenizer_config.json"
    write_json(path, _without(_read(path), _LEFTOVERS | _TOKENIZER_LEFTOVERS))
    # Servers that read this file directly would cut every prompt at the training length.
    if (core := _read(folder / "tokenizer.json")).get("truncation") or core.get("padding"):
        text = json.dumps(core | {"truncation": None, "padding": None}, ensure_ascii=False)
        (folder / "tokenizer.json").write_text(text, encoding="utf-8")


def _without(settings: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    paths = {
        key for key, value in settings.items() if key.endswith(("_file", "_path", "_dir")) and isinstance(value, str)
    }
    return {key: value for key, value in settings.items() if key not in keys and key not in paths}


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


@contextmanager
def _reading(model: str | Path, remedy: str = "If it is still being saved, wait; or pass --step.") -> Iterator[None]:
    try:
        yield
    except RubricRMError:
        raise
    except Exception as error:  # a damaged model raises whatever its file's reader does
        if isinstance(error, OSError) and error.errno:
            raise  # a full disk is not the model's fault
        reason = " ".join(str(error).split())[:300]
        raise RubricRMError(f"Cannot read the model {model} ({type(error).__name__}: {reason}). {remedy}") from None
