"""The reward server's life: binding, the checks on who may call it, and draining."""

from __future__ import annotations

import base64
import gc
import hmac
import ipaddress
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Annotated, Literal

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rubric_rm.clients.base import run_sync
from rubric_rm.core import options
from rubric_rm.core.errors import RubricRMError
from rubric_rm.core.options import Option
from rubric_rm.judging.judge import PairJudge
from rubric_rm.policy_rewards.config import PolicyRewardConfig
from rubric_rm.policy_rewards.loading import TOKEN_VARIABLE, load_judge, server_token
from rubric_rm.serving.routes import Routes, logger
from rubric_rm.serving.wire import USUAL, Refusal

_SHORTEST_TOKEN = 16
_SPARE_FILES = 256
_LINGER_S = 2  # how long a refused caller may go on sending, so that it can read the refusal
_BACKLOG = 65535  # a whole rollout batch connects at once; the system lowers this to its own limit
# A page may post these to any address without asking. So it may a form's usual type, but `curl -d` sends that too.
_TYPES_OF_PAGES = ("text/plain", "multipart/form-data")


@options.checked
def serve(
    config: PolicyRewardConfig,
    *,
    judge: PairJudge | None = None,
    host: Annotated[
        str, Option("HOST", f"The address to listen on. Any but the loopback needs a secret in {TOKEN_VARIABLE}.")
    ] = "127.0.0.1",
    port: Annotated[int, Option("N", "The port to listen on. 0 takes any free one.", least=0, most=65535)] = 5000,
    reward: Annotated[
        Literal["cohort", "verifier", "baseline", "criteria"],
        Option("NAME", "Which reward /get_reward pays: `cohort`, `verifier`, `baseline` or `criteria`."),
    ] = "cohort",
    max_queue: Annotated[int, Option("N", "The most responses that may wait for a reward.", least=1)] = 32768,
    on_start: Callable[[str], None] = print,
) -> None:
    """Serve until SIGTERM or Ctrl-C, then answer the requests in hand. A second signal does not wait for them.

    Without `judge`, the one that `config` names is loaded. `on_start` is given the URL.
    """
    if max_queue < config.num_rollouts_per_prompt:
        raise RubricRMError(f"--max-queue cannot hold one group. Give {config.num_rollouts_per_prompt} or more.")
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
        app = web.Application(middlewares=[_guard(routes, token)], client_max_size=USUAL.size)
        app.add_routes(routes.table())
        # An access log would show `?token=`. Cancelling is how a group learns that a caller has hung up.
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=config.judge_timeout_s + 5,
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
    routes.gatherer.drain()
    await runner.cleanup()


def _guard(routes: Routes, token: str) -> Middleware:
    last_warning = -float("inf")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal last_warning
        started = time.monotonic()
        try:
            _check_access(request, token)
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


def _check_access(request: web.Request, token: str) -> None:
    """Any page that the user opens can post to the loopback, and would spend the judge's key."""
    host = request.headers.get("Host", "localhost")
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        raise Refusal(403, "The request comes from a web page. Call the server from a program, without an Origin.")
    if token:
        if request.path != "/health" and not _carries(request, token):
            raise Refusal(401, f"The token is missing or wrong. Set {TOKEN_VARIABLE} to the server's.")
    # A page whose own name has been pointed at this machine has a matching Origin, and only its Host gives it away.
    elif not _is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
        raise Refusal(403, f"The Host is {host!r:.60}. Call 127.0.0.1 or localhost, or set {TOKEN_VARIABLE}.")
    elif request.content_type in _TYPES_OF_PAGES:
        raise Refusal(415, f"The Content-Type is {request.content_type}. Send application/json.")


def _carries(request: web.Request, token: str) -> bool:
    """As a bearer token, as the password in the URL, or as `?token=`. OpenRLHF can send only the last two."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    offered = [request.query.get("token", "").encode(errors="replace"), credentials.encode(errors="replace")]
    if scheme.lower() == "basic":
        with suppress(ValueError):
            offered.append(base64.b64decode(credentials).partition(b":")[2])
    return any(hmac.compare_digest(candidate, token.encode()) for candidate in offered)


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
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
