"""What a run with a reward file or server adds to OpenRLHF's own reward calls, inside each rollout worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from rubric_rm.core.errors import RubricRMError
from rubric_rm.rewards.openrlhf import as_result

_Call = Callable[..., Any]
_SERVER_IS_SILENT = (
    "The reward gave no answer. A reward server has refused five tries or is down: see its own output, and check "
    "RUBRIC_RM_SERVE_TOKEN."
)


def add_token(init: _Call, _: Any, args: Any, kwargs: Any) -> None:
    """aiohttp keeps a URL's password out of its errors."""
    from rubric_rm.policy_rewards.loading import server_token

    token = quote(server_token(), safe="")
    if token and args and args[0]:
        urls = [args[0]] if isinstance(args[0], str) else args[0]
        args = ([url.replace("://", f"://token:{token}@", 1) if url.endswith("/get_reward") else url for url in urls],)
    init(*args, **kwargs)


async def note_error(fetch: _Call, executor: Any, args: Any, kwargs: Any) -> Any:
    try:
        return list(map(as_result, await fetch(*args, **kwargs)))
    except Exception as error:
        failed = f"The reward file {executor.reward_endpoints[0]} failed on a sample: {error!r}"
        executor.reward_error = str(error) if isinstance(error, RubricRMError) else failed
        raise


async def stop_without_reward(execute: _Call, executor: Any, args: Any, kwargs: Any) -> Any:
    output = await execute(*args, **kwargs)
    if executor.reward_endpoints and output["reward"] is None:
        raise RubricRMError(
            getattr(executor, "reward_error", None)
            or ("The reward file returned no `rewards`." if executor.reward_func else _SERVER_IS_SILENT)
        )
    return output
