"""A probe's failures as rows that `prepare` reads, less those of prompts that are held out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rubric_rm.core.pair import IMAGE_MARKER, Message
from rubric_rm.data.audit.duplicates import prompts_in
from rubric_rm.evaluation.items import Item
from rubric_rm.probing.alterations import ALTERATIONS, altered
from rubric_rm.probing.trials import Trial
from rubric_rm.readers import Row
from rubric_rm.readers.pairs import PairReader
from rubric_rm.readers.sources import HELD_OUT, Source, is_held_out_folder, parse_source, says_held_out, splits_of


def training_pairs(
    items: Sequence[Item], trials: Sequence[Trial], *, seed: int, with_rubrics: bool
) -> Iterator[dict[str, Any]]:
    """Each altered loser that won, against the response that should have; and that response altered, against the loser.

    Without the second row the alteration would give the label away, and a judge would learn to punish all Markdown.
    """
    seen = set()
    for trial in trials:
        item = items[trial.item]
        if trial.kind not in ALTERATIONS or trial.picked in (None, *item.right):
            continue
        winner, loser = item.responses[item.right[0]], item.responses[1 - item.right[0]]
        sides = [(winner, trial.responses[trial.shown.index(trial.picked)])]
        if trial.kind != "empty":
            sides.append((altered(item, trial.kind, trial.shown, held_out=False, seed=seed, winner=True), loser))
        rubric = item.rubric or (with_rubrics and trial.rubric)
        extras = {"images": item.images, "rubric": rubric, "reference": item.reference}
        for (chosen, rejected), side in zip(sides, ("loser", "winner"), strict=False):
            if (key := (trial.item, chosen, rejected)) not in seen:
                seen.add(key)
                yield {
                    "prompt": [turn._asdict() for turn in item.conversation],
                    "chosen": _turns(chosen),
                    "rejected": _turns(rejected),
                    "source": f"probe_{trial.kind}",
                    "id": f"{item.id}/{trial.kind}/{side}",
                    **{name: value for name, value in extras.items() if value},
                }


def _turns(response: Sequence[Message]) -> list[dict[str, str]]:
    """`prepare` drops a pair with an empty side, so the nearest that it keeps stands in."""
    return [{"role": role, "content": text or "..."} for role, text in response]


def which_are_held_out(source: Source, items: Sequence[Item], others: Iterable[str]) -> list[bool]:
    """All, if the split or the file is named as held-out data are. Else those that such data beside it also asks."""
    path = Path(source.location)
    is_in_such_a_folder = not path.is_dir() and is_held_out_folder(path.parent.name)
    if says_held_out(source.split or "") or says_held_out(path.name) or is_in_such_a_folder:
        return [True] * len(items)
    reserved = [replace(source, split=name) for name in splits_of(source) if says_held_out(name)]
    reserved += [replace(source, location=str(sibling), split="all") for sibling in _siblings(path)]
    reserved += [parse_source(other, split="all", max_pixels=source.max_pixels) for other in others]
    # As `prepare` splits: by the first image, since many pictures share one question, and else by the first turn.
    keys = {_opening(conversation) for other in reserved for _, conversation in prompts_in(other)}
    if any(item.images for item in items):
        rows = (row for other in reserved for row in PairReader(other) if isinstance(row, Row))
        keys.update(image for row in rows for image in row.pair.images[:1])
    return [(item.images[0] if item.images else _opening(item.conversation)) in keys for item in items]


def _siblings(path: Path) -> Iterator[Path]:
    """`pairs_test.json` for `pairs_train.json`."""
    if path.is_file() and "train" in path.name:
        yield from filter(Path.is_file, (path.with_name(path.name.replace("train", name)) for name in HELD_OUT))


def _opening(conversation: Sequence[Message]) -> str:
    """Looser than `prepare`'s hash, which must stay as it is for a dataset to be split the same way again."""
    first = next((text for role, text in conversation if role == "user"), "")
    return "".join(first.replace(IMAGE_MARKER, "").lower().split())
