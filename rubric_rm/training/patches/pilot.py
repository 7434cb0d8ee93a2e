"""The process of `train --pilot`: a rollout worker's engine and executor, without Ray and without a trainer.

The chat template, the reward and an agent are applied by OpenRLHF's own code, as they will be in the run.
"""

from __future__ import annotations

import asyncio
import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

from rubric_rm.core.errors import exit_on_error
from rubric_rm.policy_rewards.base import split_judged
from rubric_rm.training.patches import table
from rubric_rm.training.patches.rewards import as_number

REQUEST_FILE, GROUPS_FILE, SECONDS_FILE = "request.json", "groups.jsonl", "seconds.json"


class _Engine:
    """What an executor needs of OpenRLHF's `RolloutRayActor`."""

    def __init__(self, arguments: dict[str, Any], tokenizer: Any) -> None:
        import vllm

        self.llm = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(**arguments))
        self._image_token = getattr(tokenizer, "image_token_id", None)

    async def generate(self, prompt_token_ids: list[int], sampling_params: Any, multi_modal_data: Any = None) -> Any:
        from vllm.utils import random_uuid

        prompt = {"prompt_token_ids": prompt_token_ids}
        if multi_modal_data:
            from openrlhf.utils.vlm_utils import dedup_media_tokens

            tokens = dedup_media_tokens(prompt_token_ids, {self._image_token})
            prompt = {"prompt_token_ids": tokens, "multi_modal_data": multi_modal_data}
        async for output in self.llm.generate(prompt, sampling_params, request_id=random_uuid()):
            last = output
        return last


async def _roll_out(folder: Path) -> None:
    begun = time.monotonic()
    from openrlhf.datasets.prompts_dataset import preprocess_data
    from openrlhf.utils import get_tokenizer
    from openrlhf.utils.agent import SingleTurnAgentExecutor
    from vllm import SamplingParams

    request = json.loads((folder / REQUEST_FILE).read_bytes())
    agent, arguments = request["agent"], request["engine"]
    executor = runpy.run_path(agent)["AgentExecutor"]() if agent else SingleTurnAgentExecutor(request["reward"])
    tokenizer = get_tokenizer(arguments["model"], None, "left")
    engine, template = _Engine(arguments, tokenizer), request["chat_template"] and tokenizer.apply_chat_template
    started = time.monotonic()

    async def group(index: int, row: dict[str, Any]) -> list[dict[str, Any]]:
        prompt, label = preprocess_data(row, request["input_template"], "prompt", "label", template)
        call = {
            "prompt": prompt,
            "label": label,
            "sampling_params": SamplingParams(**request["sampling"]),  # one object, by which siblings know each other
            "max_length": arguments["max_model_len"],
            "hf_tokenizer": tokenizer,
            "llm_engine": engine,
            "images": row["images"],
        }
        outputs = await asyncio.gather(*(executor.execute(**call) for _ in range(request["samples"])))
        record = {"index": index, "samples": [_sample(output, tokenizer) for output in outputs]}
        with (folder / GROUPS_FILE).open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
        return outputs

    rows, size, groups = list(enumerate(request["rows"])), request["rollout_size"], []
    try:
        # A rollout at a time, since a larger batch would be sampled faster than the run's.
        for first in range(0, len(rows), size):
            groups += await asyncio.gather(*(group(*row) for row in rows[first : first + size]))
    finally:
        if hasattr(engine.llm, "shutdown"):
            engine.llm.shutdown()
    if request["training"]:
        sampling = (time.monotonic() - started) / len(rows) / request["samples"]
        seconds = {"start": started - begun, "sampling": sampling} | _time_training(request, groups)
        (folder / SECONDS_FILE).write_text(json.dumps(seconds), encoding="utf-8")


def _time_training(request: dict[str, Any], groups: list[list[dict[str, Any]]]) -> dict[str, float]:
    from rubric_rm.training.patches.stopwatch import Sample, time_training

    samples: list[Sample] = []
    for outputs in groups:
        is_left_out = request["skips_flat_groups"] and len({as_number(each["reward"]) for each in outputs}) == 1
        samples += [(each["observation_tokens"], () if is_left_out else each["action_ranges"]) for each in outputs]
    return time_training(request["engine"]["model"], samples, **request["training"])


def _sample(output: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    tokens = [token for start, end in output["action_ranges"] for token in output["observation_tokens"][start:end]]
    return {
        "prompt": output["prompt"],
        "label": split_judged(output["label"])[0],
        "completion": tokenizer.decode(tokens, skip_special_tokens=False),
        "tokens": len(tokens),
        "truncated": bool(output.get("truncated")),
        "reward": as_number(output["reward"]),
        "score": None if output.get("scores") is None else as_number(output["scores"]),
        "logs": {key: as_number(value) for key, value in (output.get("extra_logs") or {}).items()},
    }


if __name__ == "__main__":
    with exit_on_error():
        table.install()
        asyncio.run(_roll_out(Path(sys.argv[1])))
