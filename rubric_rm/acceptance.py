"""`python -m rubric_rm.acceptance --out DIR`: does the real vLLM, flash-attn and NCCL path work on this machine?

With `--device cpu` it rehearses the stages that need no GPU, which says nothing about one.
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rubric_rm.core.errors import RubricRMError, exit_on_error
from rubric_rm.core.folders import is_unused, locked
from rubric_rm.demo import shop
from rubric_rm.demo.stages import Stages
from rubric_rm.evaluation import compare_runs, evaluate
from rubric_rm.judging.judge import Judge
from rubric_rm.runs import export
from rubric_rm.runs.flags import Device
from rubric_rm.runs.folder import LOG_FILE
from rubric_rm.runs.history import read_metrics
from rubric_rm.training.installation import activated_path, check_health
from rubric_rm.training.machine import DEVICE_VARIABLE, choose_device, count_gpus, deepspeed_variables, on_one_gpu
from rubric_rm.training.patches.sharing import NOTICE
from rubric_rm.training.plan.flags import to_arguments
from rubric_rm.training.plan.recipe import load_recipe

_KERNELS = """
import torch, torch.distributed as distributed
from flash_attn import flash_attn_func
q, k, v = torch.randn(3, 2, 128, 4, 64, device="cuda", dtype=torch.bfloat16)
heads_first = [x.transpose(1, 2).float() for x in (q, k, v)]
plain = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
torch.testing.assert_close(flash_attn_func(q, k, v, causal=True).float(), plain.transpose(1, 2), atol=0.03, rtol=0.03)
distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
distributed.all_reduce(q)
torch.cuda.synchronize()
distributed.destroy_process_group()
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
CPUAdamBuilder().load(), FusedAdamBuilder().load()
"""
_NEW_TOKENS = 64
_REAL_RECIPES = {"sft": "sft_traces", "ppo": "grpo_kl_1e-3_qwen"}
# The flags that say what is learned. Those that say how it is computed stay the real recipes'.
_LEARNING = ("adam.", "actor.adam.", "actor.lr_", "keep_order", "data.", "train.batch_size", "train.max_epochs")
_SAMPLING = ("rollout.batch_size", "rollout.n_samples_per_prompt", "rollout.max_new_tokens")
_SMALL = {
    "sft": "--train.micro_batch_size 3 --ckpt.save_steps -1",
    # The correction has OpenRLHF log the gap between engine and actor. The token limit makes several micro-batches.
    "ppo": "--actor.num_gpus_per_node 1 --train.dynamic_batch_enable --train.max_tokens_per_gpu 4096 "
    "--algo.advantage.is_correction_level token --eval.steps -1 --ckpt.save_steps -1",
}
_APART = "--train.colocate_all false --train.colocate_actor_ref --ref.num_gpus_per_node 1 --vllm.num_engines 1"


class _OnRealRecipes(Stages):
    """Trains the demo's task with the README's recipes."""

    def announce(self, number: int) -> None:
        pass

    def train(self, recipe: str, name: str, model: str | Path, data: Path, flags: Sequence[str] = ()) -> Path:
        demo = load_recipe(recipe)
        task = {flag: values for flag, values in demo.flags.items() if flag.startswith(_LEARNING + _SAMPLING)}
        flags = [*to_arguments(task), *_SMALL[demo.trainer].split(), *flags]
        return super().train(_REAL_RECIPES[demo.trainer], name, model, data, flags)


@dataclass(frozen=True)
class _Stages:
    out: Path
    model: str
    device: Device

    def installation(self) -> str:
        checks = check_health(self.device, "local")
        if failed := [f"{check.name}: {check.found}. {check.remedy}" for check in checks if check.status == "failed"]:
            raise RubricRMError("\n".join(failed))
        return "; ".join(f"{check.name} {check.found}" for check in checks)

    def kernels(self) -> str:
        environment = {**deepspeed_variables(), **os.environ, "PATH": activated_path()}
        if subprocess.run([sys.executable, "-c", _KERNELS], env=environment, check=False).returncode:
            raise RubricRMError("flash-attn, NCCL or the build of DeepSpeed's Adam failed, for the reason above.")
        return "flash-attn agrees with torch's attention, NCCL starts, and both of DeepSpeed's Adams build"

    def cold_start(self) -> str:
        with on_one_gpu():
            shop.cold_start(_OnRealRecipes(self.out), self.model)
        first, *_, last = (step["loss"] for step in read_metrics(self.out / "sft"))
        _require(last < first / 2, found := f"the loss went from {first:.2f} to {last:.2f}")
        return found

    def grpo(self) -> str:
        return self._follows_the_actor("grpo", _three_steps())

    def grpo_on_two_gpus(self) -> str:
        return self._follows_the_actor("grpo_apart", f"{_three_steps()} {_APART}")

    def grpo_offloaded_and_shared(self) -> str:
        found = self._follows_the_actor("grpo_shared", "--ds.adam_offload --share_prompts true")
        log = self.out / "grpo_shared" / LOG_FILE
        _require(NOTICE not in log.read_text(errors="replace"), f"prompts were not shared, and {log} says why")
        return found

    def gain(self) -> str:
        export(self.out / "grpo_shared", self.out / "judge")
        return self.improves(self.out / "sft/model", self.out / "judge")

    def improves(self, before: Path, after: Path) -> str:
        backend = "vllm" if self.device == "gpu" else "transformers"
        folders = [self.out / f"eval_{model.name}" for model in (before, after)]
        for model, folder in zip((before, after), folders, strict=True):
            with Judge.load(model, backend=backend, max_new_tokens=_NEW_TOKENS) as judge:
                evaluate(self.out / shop.DATASET, judge, folder, keep_unparsable=True)
        change = compare_runs(*folders)
        low, high = change.interval or (math.nan, math.nan)
        found = (
            f"held-out accuracy through {backend} went from {change.before:.1f} to {change.after:.1f}, and the 95% "
            f"interval of the gain is {low:+.1f} to {high:+.1f}"
        )
        _require(low > 0, found)
        return found

    def _follows_the_actor(self, folder: str, flags: str) -> str:
        """An engine that missed the new weights would differ from the actor by as much as the reference does."""
        model, data = self.out / "sft/model", self.out / shop.DATASET
        _OnRealRecipes(self.out).train(shop.GRPO_RECIPE, folder, model, data, flags.split())
        steps = [step["trainer"] for step in read_metrics(self.out / folder)]
        moved, gap = max(abs(step["logprobs_diff"]) for step in steps), max(abs(step["vllm_kl"]) for step in steps)
        _require(gap < moved / 2, found := f"the actor is {moved:.1e} from the reference and {gap:.1e} from the engine")
        return found


def _three_steps() -> str:
    """Whole rollouts, since dynamic batching takes no step on a short one."""
    prompts = int(load_recipe(shop.GRPO_RECIPE).flags["rollout.batch_size"][0])
    return f"--data.max_samples {3 * prompts} --actor.adam.lr 1e-4"


def _require(condition: bool, found: str) -> None:
    if not condition:
        raise RubricRMError(f"Not as it should be: {found}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="A new folder.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    args = parser.parse_args()
    stages = _Stages(args.out, args.model, choose_device(args.device))
    os.environ[DEVICE_VARIABLE] = stages.device
    gpus = count_gpus() if stages.device == "gpu" else 0
    if stages.device == "gpu" and not gpus:
        raise RubricRMError(
            "nvidia-smi shows no GPU. Run this on a machine that has one, or rehearse with --device cpu."
        )
    plan: list[tuple[Callable[[], str], int]] = [
        (stages.installation, 0),
        (stages.kernels, 1),
        (stages.cold_start, 0),
        (stages.grpo, 1),
        (stages.grpo_on_two_gpus, 2),
        (stages.grpo_offloaded_and_shared, 0),
        (stages.gain, 0),
    ]
    with locked(args.out):
        if not is_unused(args.out):
            raise RubricRMError(f"{args.out} is not empty, and earlier results prove nothing. Choose a new --out.")
        for stage, needed in plan:
            if gpus < needed:
                print(f"SKIPPED {stage.__name__}: it needs {needed} GPU{'s' * (needed > 1)}", flush=True)
                continue
            started = time.monotonic()
            try:
                found = stage()
            except RubricRMError as error:
                sys.exit(f"FAILED {stage.__name__}: {error}")
            print(f"PASSED {stage.__name__} in {time.monotonic() - started:.0f} s: {found}", flush=True)
    print("The GPU path works on this machine." if gpus else "That was a rehearsal on a CPU. No GPU path was checked.")


if __name__ == "__main__":
    with exit_on_error():
        main()
