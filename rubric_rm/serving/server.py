"""The reward server's life: binding, the checks on every request, and draining."""

from __future__ import annotations

import gc
import ipaddress
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rubric_rm.clients.base import require_at_least
from rubric_rm.clients.loop import run_sync
from rubric_rm.core.errors import RubricRMError
from rubric_rm.judging.pair_judge import PairJudge
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.loading import TOKEN_VARIABLE, load_judge, server_token
from rubric_rm.serving.admission import Refusal, carries_token
from rubric_rm.serving.routes import REWARDS, Routes, logger

_SHORTEST_TOKEN = 16
_SPARE_FILES = 256
_LINGER_S = 2  # how long a refused caller may go on sending, so that it can read the refusal
_BACKLOG = 65535  # a whole rollout batch connects at once; the system lowers this to its own limit


def serve(
    config: PolicyRewardConfig,
    *,
    judge: PairJudge | None = None,
    host: str = "127.0.0.1",
    port: int = 5000,
    reward: str = "cohort",
    max_queue: int = 32768,
    on_start: Callable[[str], None] = print,
) -> None:
    """Serve until SIGTERM or Ctrl-C, then answer the requests in hand. A second signal does not wait for them.

    Without `judge`, the one that `config` names is loaded. `on_start` is given the URL.
    """
    if reward not in REWARDS:
        raise RubricRMError(f"There is no --reward {reward!r}. Choose one of {', '.join(REWARDS)}.")
    require_at_least("--max-queue", max_queue, max(config.num_rollouts_per_prompt, 1))
    token = server_token()
    if len(token) < _SHORTEST_TOKEN and not _is_loopback(host):
        raise RubricRMError(
            f"Other machines could reach --host {host}. Put a secret of {_SHORTEST_TOKEN} characters or more in "
            f"{TOKEN_VARIABLE}, here and where the trainer runs."
        )
    max_queue = _within_open_files(max_queue, config.concurrency)
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    with nullcontext(judge) if judge else load_judge(config) as loaded:
        routes = Routes(loaded, config, reward, max_queue)
        app = web.Application(middlewares=[_guard(routes, token)])
        app.add_routes(routes.table())
        # An access log would show `?token=`. Cancelling is how a cohort learns that a caller has hung up.
        # `Uploads` decompresses, within its limits.
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=config.judge_timeout_s + 5,
            auto_decompress=False,
            lingering_time=_LINGER_S,
            read_bufsize=64 << 10,
        )
        # A rollout batch is a million live objects. By default the collector would walk them all, again and again.
        gc.freeze()
        gc.set_threshold(50_000, 10, 10)
        bound = run_sync(_listen(runner, host, port))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, on_signal)
        on_start(f"http://{f'[{host}]' if ':' in host else host}:{bound}")
        stop.wait()
        run_sync(_drain(runner, routes))


async def _listen(runner: web.AppRunner, host: str, port: int) -> int:
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise RubricRMError(f"Cannot listen on {host}:{port} ({reason}). Choose another --port or --host.") from None
    return int(runner.addresses[0][1])


async def _drain(runner: web.AppRunner, routes: Routes) -> None:
    routes.uploads.drain()
    routes.gatherer.drain()
    await runner.cleanup()


def _guard(routes: Routes, token: str) -> Middleware:
    last_warning = -float("inf")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal last_warning
        started = time.monotonic()
        try:
            if token and request.path != "/health" and not carries_token(request, token):
                raise Refusal(401, f"The token is missing or wrong. Set {TOKEN_VARIABLE} to the server's.")
            try:
                response = await handler(request)
            except RecursionError:  # JSON that could just be parsed may be too deep to write out again
                raise Refusal(400, "The body is nested too deeply. Flatten it.") from None
        except (Refusal, RubricRMError) as error:
            status = error.status if isinstance(error, Refusal) else 503
            if time.monotonic() - last_warning > 10:  # OpenRLHF shows its user the status, and never the body
                last_warning = time.monotonic()
                logger.warning("Refusing requests with %d: %s", status, error)
            headers = {"Retry-After": "1"} if status == 429 else None
            response = web.json_response({"error": str(error)}, status=status, headers=headers)
        if request.method == "POST" and not request.match_info.http_exception:
            routes.metrics.requests.labels(request.path, response.status).inc()
            routes.metrics.seconds.observe(time.monotonic() - started)
        return response

    return guard


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _within_open_files(max_queue: int, judge_connections: int) -> int:
    """Each waiting response holds a connection, and the usual limit of 1,024 files is less than one rollout batch."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    others = 2 * judge_connections + _SPARE_FILES
    wanted = max_queue + others if hard == resource.RLIM_INFINITY else min(max_queue + others, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    room = max_queue if soft == resource.RLIM_INFINITY else min(max_queue, max(soft - others, soft // 2))
    if room < max_queue:
        logger.warning("The queue holds %d responses, as the system allows %d open files (ulimit -n).", room, soft)
    return room
