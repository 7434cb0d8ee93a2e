"""math-verify in a process of its own. Its timeouts work only on a main thread, and SymPy can run for ever."""

from __future__ import annotations

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Timer

from rubric_rm.core.errors import RubricRMError
from rubric_rm.policy_rewards.verifier.final_answer import equalities

_START_S, CHECK_S = 120, 5


class MathCheck:
    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rubric-rm-math")

    async def matches(self, answer: str, references: list[str]) -> bool:
        """Whether the answer is shown to equal a reference. False also stands for "cannot tell" and "took too long"."""
        if not (alternatives := list(filter(None, (equalities(answer, reference) for reference in references)))):
            return False
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._matches, alternatives)

    def _matches(self, alternatives: list[list[tuple[str, str]]]) -> bool:
        if self._worker is None:
            # As source, so that it neither imports this package nor has this folder's modules shadow others.
            command = [sys.executable, "-c", Path(__file__).with_name("math_worker.py").read_text(encoding="utf-8")]
            self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            if not self._exchange([[("1", "2/2")]], _START_S):
                raise RubricRMError("math-verify did not start. Install it again, or set math_verify to false.")
        return bool(self._exchange(alternatives, CHECK_S))

    def _exchange(self, question: object, seconds: float) -> bool | None:
        worker = self._worker
        assert worker and worker.stdin and worker.stdout
        timer = Timer(seconds, worker.kill)
        timer.start()
        reply = b""
        with suppress(OSError):
            worker.stdin.write(json.dumps(question).encode() + b"\n")
            worker.stdin.flush()
            reply = worker.stdout.readline()
        timer.cancel()
        if reply:
            return reply == b"1\n"
        worker.kill()
        worker.communicate()
        self._worker = None
        return None
