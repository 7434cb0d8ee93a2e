"""Whether a run that ended without an error has changed its model."""

from __future__ import annotations

import math
from pathlib import Path

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import Trainer
from rubric_rm.runs.history import Metrics, optimizer_steps, read_metrics
from rubric_rm.training.plan.settings import Settings, warms_up

# These take a sample's advantage from the other samples of its prompt.
_BY_GROUP = ("group_norm", "dr_grpo", "rloo", "reinforce_baseline")


def require_learning(run: Path, trainer: Trainer, settings: Settings, *, require_gradient: bool = True) -> None:
    """OpenRLHF logs a step, and saves the model, whether or not the optimizer did anything."""
    history = read_metrics(run)
    taken, is_filtered = optimizer_steps(history), trainer == "ppo" and settings.algo.dynamic_filtering_enable
    if taken <= warms_up(trainer, settings):
        found = "only one optimizer step, whose learning rate is 0 in the warm-up" if taken else "no optimizer step"
        cause = f"Lower --train.batch_size ({settings.train.batch_size}), or give more rows."
        if is_filtered:
            cause = (
                f"Dynamic filtering kept {sum(step['samples'] for step in history)} samples, since the others' rewards "
                f"did not differ within a prompt, and a step takes {settings.train.batch_size}. Lower "
                "--train.batch_size, or add --algo.dynamic_filtering_enable false. --pilot 64 shows the rewards."
            )
        raise RubricRMError(f"Nothing was learned: the run took {found}. {cause}")
    key = "policy_loss" if trainer == "ppo" else "loss_mean"
    trained = [step["trainer"] for step in history if key in step["trainer"]]
    if trained and not math.isfinite(loss := trained[-1][key]):
        raise RubricRMError(f"Training diverged: the last loss is {loss}. Lower the learning rate, and start again.")
    if require_gradient and trainer == "ppo" and trained and _had_no_advantage(trained, settings):
        raise RubricRMError(
            "Nothing was learned: no sample had an advantage, because each prompt's samples all earned the same "
            "reward. `rubric-rm train` with --pilot 32 says why, and what to change."
        )


def _had_no_advantage(steps: list[Metrics], settings: Settings) -> bool:
    """From the rewards after length penalties. Rounding, a KL loss or a critic gives such a run a gradient too."""
    if settings.algo.advantage.estimator in _BY_GROUP:
        return all(step.get("group_reward_std") == 0 for step in steps)
    is_flat = all(step.get("rollout/reward_std") == 0 for step in steps)
    return is_flat and len({step["rollout/reward_mean"] for step in steps}) == 1
