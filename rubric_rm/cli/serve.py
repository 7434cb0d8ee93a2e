"""`rubric-rm serve`."""

from __future__ import annotations

from typing import Annotated

from rubric_rm.cli import console, ending
from rubric_rm.cli.commands import Run, command
from rubric_rm.core import options
from rubric_rm.core.options import Option


@command("rubric_rm.serving:serve")
def serve(
    run: Run,
    *,
    judge: Annotated[list[str] | None, options.judge("Repeat the flag with the URL of each replica.")] = None,
    config: Annotated[
        str | None, Option("FILE", "Reward settings in YAML, flat or as NeMo Gym nests them. Flags win over it.")
    ] = None,
    cohort_size: Annotated[
        int | None,
        Option("N", "How many samples of one prompt to wait for and compare: `num_rollouts_per_prompt`.", default="1"),
    ] = None,
    rubric: options.GivenRubric = None,
    format: options.FormatName = None,
    model: options.JudgeModel = None,
    max_new_tokens: Annotated[int | None, options.max_new_tokens(default="4096")] = None,
    temperature: Annotated[float | None, options.temperature(default="0.0")] = None,
    top_p: Annotated[float | None, options.top_p(default="1.0")] = None,
    concurrency: Annotated[int | None, options.concurrency(default="256")] = None,
    extra_body: options.ExtraBody = None,
    engine_args: options.EngineArgs = None,
) -> None:
    """Serve a judge's verdicts, grades and rewards over HTTP.

    /judge and /grade are for any program, /get_reward is for OpenRLHF, and /compare and /verify are for NeMo Gym. With
    --json, the object is printed as soon as the server listens.

    Example: rubric-rm serve --judge http://localhost:8000/v1 --cohort-size 8 --port 5000
    """
    from rubric_rm.policy_rewards import PolicyRewardConfig
    from rubric_rm.policy_rewards.loading import TOKEN_VARIABLE, server_token

    named = {name: value for name, value in run.values.items() if name in PolicyRewardConfig.model_fields}
    named |= {"judge": judge and ",".join(judge), "rubric": None, "rubric_file": rubric and str(rubric)}
    settings = PolicyRewardConfig.load(config, **named, num_rollouts_per_prompt=cohort_size)

    def announce(url: str) -> None:
        run.fields["url"] = url
        console.notify(
            f"Serving {run['reward']} rewards at {url}/get_reward, comparisons at /judge and grades at /grade"
        )
        request = ending.shell("curl", f"{url}/judge", "-d", '{"prompt": "What is 7 x 8?", "a": "54", "b": "56"}')
        run.finish({}, request + f' -H "Authorization: Bearer ${TOKEN_VARIABLE}"' * bool(server_token()))
        run.publish()

    run(config=settings, on_start=announce)
