"""The training data, opened the way OpenRLHF will open it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import RubricRMError
from rubric_rm.formats import Format
from rubric_rm.hub import recorded_format
from rubric_rm.readers.sources import read_manifest
from rubric_rm.training.patches import prompts

_BUILDERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet", ".arrow": "arrow"}
_OFFLINE_REMEDY = (
    "The format decides the reward. Repeat this once with the network (--dry-run is enough), or give --data a "
    "downloaded folder."
)


@dataclass(frozen=True)
class TrainingData:
    # Each source with its rows, as a `datasets.Dataset`.
    parts: list[tuple[str, Any]]
    format: Format | None
    # The name of a held-out split that every source has.
    held_out: str | None
    templated_targets: bool
    is_prepared: bool

    def image_counts(self, column: str) -> set[int]:
        """The numbers of images that rows have."""
        import pyarrow as pa
        import pyarrow.compute as pc

        counts = set()
        for _, rows in self.parts:
            if prompts.WRITTEN_COLUMN in rows.column_names:
                written = (prompts.as_written(row).get(column) for row in rows.select_columns(prompts.WRITTEN_COLUMN))
                counts |= {len(cell) if isinstance(cell, list) else int(cell is not None) for cell in written}
                continue
            cells = rows.data.column(column) if column in rows.column_names else pa.nulls(1)
            lengths = pc.list_value_length(cells) if pa.types.is_list(cells.type) else pc.is_valid(cells)
            counts |= {int(length or 0) for length in pc.unique(lengths).to_pylist()}
        return counts

    def has_field(self, key: str) -> bool:
        """Whether each source has that column, or in its first row the nested field that the dots name."""
        return all(
            key in rows.column_names or prompts.field(prompts.as_written(rows[0]), key) is not prompts.MISSING
            for _, rows in self.parts
            if len(rows)
        )


def open_data(sources: str, split: str, *, as_written: bool = False) -> TrainingData:
    """`sources` is a folder, a file or a hub id, or several with commas between them.

    `as_written` gives a text file's rows in a column of their own, as a policy's run reads them.
    """
    names = [sources] if Path(sources).expanduser().exists() else [name.strip() for name in sources.split(",")]
    loaded = [(name, (_written_splits if as_written else _splits)(name, split)) for name in names]
    for name, splits in loaded:
        if split not in splits:
            raise RubricRMError(f"{name} has no split {split!r}, only {', '.join(splits)}. Name one with a flag.")
    places = (name if Path(name).expanduser().exists() else name.partition("@")[0] for name in names)
    formats = {recorded_format(place, repo_type="dataset", remedy=_OFFLINE_REMEDY) for place in places}
    manifests = [read_manifest(Path(name).expanduser()) or {} for name in names]
    if len(formats) > 1:
        raise RubricRMError(f"{sources} were prepared in different formats. Mix them in one `rubric-rm prepare`.")
    return TrainingData(
        parts=[(name, splits[split]) for name, splits in loaded],
        format=formats.pop(),
        held_out="validation" if all("validation" in splits for _, splits in loaded) else None,
        templated_targets=any(manifest.get("targets") == "templated" for manifest in manifests),
        is_prepared=all("targets" in manifest for manifest in manifests),
    )


def _written_splits(source: str, split: str) -> Any:
    import datasets

    path = Path(source).expanduser()
    if path.suffix not in prompts.TEXT_SUFFIXES or not path.is_file():
        return _splits(source, split)
    if not (written := prompts.written_rows(path)):
        raise RubricRMError(f"{source} has no rows. Give --data a file with a prompt in each row.")
    # A run's fingerprint is taken from the typed columns, where the rows are alike enough to have them.
    verbosity = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        typed = _splits(source, split)["train"]
    except RubricRMError:
        typed = ()
    finally:
        datasets.logging.set_verbosity(verbosity)
    rows = datasets.Dataset.from_dict({prompts.WRITTEN_COLUMN: written})
    return {"train": datasets.concatenate_datasets([typed, rows], axis=1) if len(typed) == len(rows) else rows}


def _splits(source: str, split: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    path = Path(source).expanduser()
    if not path.exists() and (path.suffix in _BUILDERS or source.count("/") != 1 or source[0] in "/.~"):
        raise RubricRMError(f"{source} does not exist. Give --data a folder from `rubric-rm prepare`, or a hub id.")
    try:
        if path.suffix in _BUILDERS:
            return datasets.load_dataset(_BUILDERS[path.suffix], data_files=str(path))
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            data = datasets.load_from_disk(str(path))
            return {split: data} if isinstance(data, datasets.Dataset) else data
        name, _, folder = (str(path), "", "") if path.exists() else source.partition("@")
        return datasets.load_dataset(name, data_dir=folder or None)
    except Exception as error:  # `datasets` raises a dozen unrelated types
        raise RubricRMError(
            f"Cannot open {source} as a dataset: {error}. Give --data a folder from `rubric-rm prepare`, or a hub id."
        ) from None
