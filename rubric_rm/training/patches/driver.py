"""Patches for how a run starts: its engines, its data loader and its checkpoint."""

from __future__ import annotations

import functools
import json
import os
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rubric_rm.core.episode import CALL, Message
from rubric_rm.formats.render import flat_turns
from rubric_rm.training.patches.table import current_options


def create_and_watch(create: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    engines = create(*args, **kwargs)
    # In a thread, so that the engines and the actor still load side by side.
    threading.Thread(target=_exit_unless_ready, args=(engines,), daemon=True).start()
    return engines


def _exit_unless_ready(engines: list[Any]) -> None:
    import ray

    try:
        ray.get([engine.__ray_ready__.remote() for engine in engines])
    except ray.exceptions.RayActorError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # the main thread is blocked inside Ray, which ends a job's actors when its driver goes


def send_tokenizer_once(init: Callable[..., Any], generator: Any, args: Any, kwargs: Any) -> None:
    """The generator only hands its tokenizer to the engines, and Ray gives them a reference's value."""
    import ray
    from ray import cloudpickle

    init(*args, **kwargs)
    generator.tokenizer = ray.put(_LoadedOnce(cloudpickle.dumps(generator.tokenizer)))


class _LoadedOnce:
    """Unpickles as the object in `pickled`, which a process then keeps."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return _load, (self._pickled,)


@functools.lru_cache(maxsize=1)
def _load(pickled: bytes) -> Any:
    return pickle.loads(pickled)


def load_samples(_: Callable[..., Any], __: None, args: Any, kwargs: Any) -> Any:
    """`datasets` gives each column one type, so "2021-03-11" would become a timestamp, and 1 beside 2.5 a float."""
    import datasets

    file = Path(current_options().policy_prompts, kwargs["data_files"])
    return datasets.Dataset.from_dict({"sample": file.read_text(encoding="utf-8").splitlines()})


def unpack_samples(init: Callable[..., Any], dataset: Any, args: Any, kwargs: Any) -> None:
    rows, tokenizer, strategy, *rest = args
    keys, samples = strategy.args.data, [json.loads(line) for line in rows["sample"]]
    named = [
        {**s, keys.label_key: None, keys.image_key: s["images"] or None, keys.input_key: s["prompt"]} for s in samples
    ]
    init(named, tokenizer, strategy, *rest, **kwargs)
    dataset.labels = [sample["label"] for sample in samples]  # there may be a rubric where no label is named


def with_calls_as_text(preprocess: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """Each call becomes a line of the assistant's turn, which every chat template shows."""
    row = dict(args[0])
    for key, turns in args[0].items():
        if isinstance(turns, list) and any(isinstance(turn, dict) and turn.get("role") == CALL for turn in turns):
            steps = [Message(turn["role"], turn["content"]) for turn in turns]
            row[key] = [turn._asdict() for turn in flat_turns(steps)]
    return preprocess(row, *args[1:], **kwargs)


def without_shuffling(setup: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """In one batch a pair and its mirror image pull equally towards A and B, so what is left is about the responses."""
    rows, batch_size, pin_memory, _, *rest = args
    return setup(rows, batch_size, pin_memory, False, *rest, **kwargs)


def forget_host_buffers(load: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """DeepSpeed keeps the host buffers of a sleeping optimizer in its state, so a checkpoint holds them too.

    Loading puts them on the GPU, where Adam's moments would then stay while vLLM is awake. A sleep makes new ones.
    """
    loaded, optimizer = load(*args, **kwargs), args[0].optimizer
    for state in getattr(optimizer, "optimizer", optimizer).state.values():
        for key in [key for key in state if key.endswith("_offload_buffer")]:
            del state[key]
    return loaded
