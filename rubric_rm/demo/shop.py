"""The demo's task: a shop's customers complain, praise or shop, and a reply apologises, thanks or asks a question.

The cold start learns to apply a rubric and never sees which reply is better. Only GRPO's reward carries that.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.pair import Pair, Verdict
from rubric_rm.data.writer import DatasetWriter, Example, staged
from rubric_rm.demo.stages import FORMAT, Stages
from rubric_rm.formats import get_format
from rubric_rm.readers.sources import read_manifest
from rubric_rm.training.plan.recipe import load_recipe

DATASET, GRPO_RECIPE, _SFT_RECIPE = "shop_pairs", "demo_shop_grpo", "demo_shop_sft"
_SEED = 42  # OpenRLHF's own default

Split = Literal["train", "held_out"]


class Kind(BaseModel):
    """A kind of request."""

    opening: str
    best: str
    train: list[str]
    held_out: list[str]

    def rubric(self, criterion: str) -> str:
        return f"<rubric>{self.opening} {criterion}</rubric>"


class Shop(BaseModel):
    items: dict[Split, list[str]]
    replies: dict[str, list[str]]
    requests: dict[str, Kind]


@dataclass(frozen=True)
class Case:
    """A pair, with the facts that it was made from."""

    kind: str
    # What each reply does: A's, then B's.
    moves: tuple[str, str]
    pair: Pair


@cache
def shop() -> Shop:
    return Shop.model_validate(yaml.safe_load(Path(__file__).with_name("shop.yaml").read_bytes()))


def cold_start(stages: Stages, model: str) -> Path:
    """Write the traces and, into the folder `DATASET`, the preferences. Train `model` on the traces alone."""
    seed, traces = _SEED if stages.seed is None else stages.seed, stages.out / "shop_traces"
    requests = _rows_for(_SFT_RECIPE) // len(shop().replies)
    _write(traces, {"train": applied_rubrics(requests, seed)}, "applied_rubrics", {"seed": seed})
    write_preferences(stages.out / DATASET, seed)
    stages.notify(
        f"  {requests} requests without a preference label for the cold start, {_rows_for(GRPO_RECIPE)} labelled pairs "
        f"for GRPO, and {len(held_out())} held-out pairs with new wordings."
    )
    stages.announce(2)
    return stages.train(_SFT_RECIPE, "sft", model, traces)


def write_preferences(folder: Path, seed: int, *, shuffle_labels: bool = False) -> None:
    splits: dict[str, Iterable[Example]] = {
        "train": preferences(_rows_for(GRPO_RECIPE), seed, shuffle_labels=shuffle_labels),
        "validation": (Example(case.pair, case.kind, str(number)) for number, case in enumerate(held_out())),
    }
    _write(folder, splits, "templated", {"seed": seed, "shuffle_labels": shuffle_labels})


def _rows_for(recipe: str) -> int:
    return int(load_recipe(recipe).flags["data.max_samples"][0])


def _write(out: Path, splits: Mapping[str, Iterable[Example]], targets: str, settings: dict[str, Any]) -> None:
    if (old := read_manifest(out)) and old.get("settings") != settings:
        raise RubricRMError(
            f"{out.parent} holds a demo with another seed. Repeat its command, or choose another --out."
        )
    if old:
        return
    with staged(out, overwrite=False, settings=settings) as folder:
        writer = DatasetWriter(folder, get_format(FORMAT))
        for name, examples in splits.items():
            writer.write(name, examples)
        writer.finish(targets=targets, details={"settings": settings})


def applied_rubrics(requests: int, seed: int) -> Iterator[Example]:
    """Each request has two replies drawn at random, and is judged once by every criterion, so none is favoured."""
    draw = random.Random(f"cold start {seed}")
    for number, (kind, wording) in zip(range(requests), wordings("train", draw), strict=False):
        first, second = draw.sample(list(shop().replies), 2)
        case = _case(kind, wording, "train", (first, second), draw)
        for criterion in shop().replies:
            trace, verdict = _judged(case, criterion)
            yield Example(replace(case.pair, winner=verdict), kind, f"{number}-{criterion}", target=trace)


def preferences(pairs: int, seed: int, *, shuffle_labels: bool = False) -> Iterator[Example]:
    """Labelled pairs for GRPO. With `shuffle_labels`, the same pairs have each other's labels.

    Each twelve in a row set every kind against both of its rivals on both sides, so that a rollout of them favours
    no criterion and no letter. One that does can push the judge to a single criterion, from which it never returns.
    """
    draw = random.Random(f"preferences {seed}")
    sides: tuple[Verdict, Verdict] = ("A", "B")
    turns = {kind: itertools.cycle(itertools.product(_rivals(kind), sides)) for kind in shop().requests}
    cases = [
        _labelled(kind, wording, "train", *next(turns[kind]), draw)
        for kind, wording in itertools.islice(wordings("train", draw), pairs)
    ]
    winners = [case.pair.winner for case in cases]
    if shuffle_labels:
        draw.shuffle(winners)
    for number, (case, winner) in enumerate(zip(cases, winners, strict=True)):
        yield Example(replace(case.pair, winner=winner), case.kind, str(number))


def held_out() -> list[Case]:
    """The same for every seed: each held-out wording, with its best reply once against each of the other two."""
    draw = random.Random("held out")
    return [
        _labelled(name, wording, "held_out", rival, draw.choice(("A", "B")), draw)
        for turn in zip(*(kind.held_out for kind in shop().requests.values()), strict=True)
        for name, wording in zip(shop().requests, turn, strict=True)
        for rival in _rivals(name)
    ]


def wordings(split: Split, draw: random.Random) -> Iterator[tuple[str, str]]:
    """The kinds take turns, and no wording returns before all have been used."""
    while True:
        by_kind = (getattr(kind, split) for kind in shop().requests.values())
        for turn in zip(*(draw.sample(own, len(own)) for own in by_kind), strict=True):
            yield from zip(shop().requests, turn, strict=True)


def _rivals(kind: str) -> list[str]:
    return [move for move in shop().replies if move != shop().requests[kind].best]


def _labelled(kind: str, wording: str, split: Split, rival: str, winner: Verdict, draw: random.Random) -> Case:
    best = shop().requests[kind].best
    case = _case(kind, wording, split, (best, rival) if winner == "A" else (rival, best), draw)
    return replace(case, pair=replace(case.pair, winner=winner))


def _case(kind: str, wording: str, split: Split, moves: tuple[str, str], draw: random.Random) -> Case:
    a, b = (draw.choice(shop().replies[move]) for move in moves)
    return Case(kind, moves, Pair.of(wording.format(draw.choice(shop().items[split])), a, b))


def _judged(case: Case, criterion: str) -> tuple[str, Verdict]:
    """Quoting each reply first lets a small model learn the check. Where neither meets the rubric the verdict is
    always A, so that the rubric is the only thing left to chance.
    """
    sides = zip("AB", (case.pair.a, case.pair.b), case.moves, strict=True)
    checks = " ".join(f'"{reply[0].content}" {move} in {side}.' for side, reply, move in sides)
    found = "AB"[case.moves.index(criterion)] if criterion in case.moves else "neither"
    verdict: Verdict = "B" if found == "B" else "A"
    rubric = shop().requests[case.kind].rubric(criterion)
    return f"{rubric}<eval>{checks} So {criterion} in {found}.</eval><answer>[[{verdict}]]</answer>", verdict
