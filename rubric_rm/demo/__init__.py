"""The whole pipeline on one machine: a cold start, GRPO, and the score at each stage."""

from rubric_rm.demo.run import SAMPLE as SAMPLE
from rubric_rm.demo.run import DemoResult as DemoResult
from rubric_rm.demo.run import run_demo

__all__ = ["run_demo"]
