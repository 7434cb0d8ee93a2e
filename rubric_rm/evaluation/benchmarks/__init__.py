"""Each benchmark's layout and scoring rule."""

from rubric_rm.core.errors import RubricRMError
from rubric_rm.evaluation.benchmarks.base import Benchmark
from rubric_rm.evaluation.benchmarks.judgebench import JudgeBench
from rubric_rm.evaluation.benchmarks.llmbar import LLMBar
from rubric_rm.evaluation.benchmarks.own_pairs import OwnPairs
from rubric_rm.evaluation.benchmarks.rewardbench import RewardBench
from rubric_rm.evaluation.benchmarks.rewardbench2 import MODES, REWARDS, RewardBench2
from rubric_rm.evaluation.benchmarks.rm_bench import RMBench
from rubric_rm.evaluation.benchmarks.rmb import RMB
from rubric_rm.evaluation.benchmarks.rubricbench import RubricBench

BENCHMARKS: dict[str, type[Benchmark]] = {
    kind.name: kind for kind in (RewardBench, RewardBench2, RMBench, RMB, JudgeBench, LLMBar, RubricBench)
}


def get_benchmark(name: str | None, mode: str | None = None) -> Benchmark:
    """The benchmark called `name`, or the rule for a user's own pairs."""
    if name is not None and name not in BENCHMARKS:
        raise RubricRMError(f"There is no benchmark {name!r}. Choose one of {', '.join(BENCHMARKS)}.")
    if name == RewardBench2.name:
        if mode not in (*MODES, REWARDS, None):
            raise RubricRMError(f"There is no mode {mode!r}. Choose one of {', '.join(MODES)}.")
        return RewardBench2(mode or MODES[0])
    if mode is not None:
        raise RubricRMError("--mode applies to --benchmark rewardbench2 only. Drop it.")
    return BENCHMARKS[name]() if name else OwnPairs()
