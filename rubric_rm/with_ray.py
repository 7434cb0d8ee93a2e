"""`python -m rubric_rm.with_ray ray job submit -- python -m rubric_rm.train_ppo_ray FLAGS...`

Gives a run script's own `ray job submit` line all that `rubric-rm train` adds: the preflight, a local Ray head where
no cluster is named, a run folder (`--verbose_directory`), and stopping the job on Ctrl-C.
"""

from __future__ import annotations

import argparse
import sys

from rubric_rm.cli.console import notify, out, progress_display
from rubric_rm.core.errors import RubricRMError, exit_on_error
from rubric_rm.training import train
from rubric_rm.training.plan.recipe import Recipe

_ENTRY_POINT = "rubric_rm.train_ppo_ray"


def main(words: list[str]) -> None:
    if words[:3] != ["ray", "job", "submit"] or "--" not in words or _ENTRY_POINT not in words:
        raise RubricRMError(f"Usage: {__doc__.splitlines()[0]}")
    submit = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    submit.add_argument("--address")
    cluster, ray_options = submit.parse_known_args(words[3 : words.index("--")])
    job = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    job.add_argument("--recipe", default=Recipe(name="custom", trainer="ppo"))
    job.add_argument("--verbose_directory", dest="out", required=True)
    for name, kind in (("pilot", int), ("gpus", int), ("gpu-memory", float)):
        job.add_argument(f"--{name}", type=kind)
    for name in ("dry-run", "skip-memory-check"):
        job.add_argument(f"--{name}", action="store_true")
    ours, flags = job.parse_known_args(words[words.index(_ENTRY_POINT) + 1 :])
    options = {**vars(ours), "address": cluster.address, "ray_options": ray_options}
    with progress_display() as progress:
        trained = train(**options, flags=flags, progress=progress, notify=notify)
    for line in trained.lines():
        out.print(line)


if __name__ == "__main__":
    with exit_on_error():
        main(sys.argv[1:])
