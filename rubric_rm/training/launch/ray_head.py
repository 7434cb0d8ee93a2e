"""A private Ray head on this machine: loopback only, silent on the network, and gone afterwards."""

from __future__ import annotations

import http.client
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rubric_rm.core.errors import RubricRMError
from rubric_rm.runs.flags import Device
from rubric_rm.training.installation import activated_path
from rubric_rm.training.launch.process_tree import process_tree
from rubric_rm.training.machine import free_ports, usable_cores

RAY_COMMAND = (sys.executable, "-m", "ray.scripts.scripts")
_LOOPBACK = "127.0.0.1"
_START_SECONDS = 180
# Ray's own 30 and 60 seconds are short on a busy machine, and it goes on without a dashboard that missed them.
_START_LIMITS = (
    "RAY_raylet_start_wait_time_s",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT",
)
# Ray's Unix sockets go below its temporary folder, and their paths may not exceed 107 bytes.
_LONGEST_TEMP_FOLDER = 20
_OBJECT_STORE_BYTES = 2**30  # only token ids and log-probabilities pass through it
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # `datasets` reports each load, even of a local file
    "WANDB_ERROR_REPORTING": "false",
}
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this is what makes Ray's own address the loopback
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@dataclass(frozen=True)
class RayHead:
    dashboard_url: str
    gcs_address: str
    # What a process needs in its environment to talk to this head. It holds a secret.
    client_environment: dict[str, str]


@contextmanager
def local_head(device: Device, workers: int, run_folder: Path | None = None) -> Iterator[RayHead]:
    """Start a head with room for `workers` placement bundles, which on a CPU get logical GPUs.

    If it fails to start, its logs are kept in `run_folder`, or else in a new temporary folder.
    """
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="rrm-", dir=parent, ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        gcs, dashboard, agent, metrics, scaler_metrics = free_ports(5)
        command = [*RAY_COMMAND, "start", "--head", "--block", "--disable-usage-stats", f"--temp-dir={scratch}"]
        command += [f"--node-ip-address={_LOOPBACK}", f"--dashboard-host={_LOOPBACK}", f"--port={gcs}"]
        command += [f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
        command += ["--min-worker-port=0", "--max-worker-port=0", f"--num-cpus={max(usable_cores(), workers + 1)}"]
        # Any user of this machine can reach the loopback, and the job server runs whatever it is sent.
        client = {**NO_TELEMETRY, **LOOPBACK_ONLY, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment = {**os.environ, **client, **_scratch_home(scratch), "PATH": activated_path()}
        environment.update(DASHBOARD_METRIC_PORT=str(metrics), AUTOSCALER_METRIC_PORT=str(scaler_metrics))
        environment = dict.fromkeys(_START_LIMITS, str(_START_SECONDS)) | environment
        if device == "cpu":
            command += _cpu_options(workers, environment)
        log = scratch / "head.log"
        with process_tree(command, environment, log) as head:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(log, dashboard, agent):
                if head.poll() is not None or time.monotonic() > deadline:
                    how = "" if head.poll() is not None else f" in {_START_SECONDS} s"
                    last_lines = "\n".join(log.read_text(errors="replace").strip().splitlines()[-3:])[-600:]
                    raise RubricRMError(
                        f"Ray did not start{how}. Its log is {_keep_logs(log, run_folder)}, and those of its services "
                        "are beside it. On a loaded machine, run the same command again; otherwise run "
                        f"`rubric-rm doctor`. The log ends:\n{last_lines}"
                    )
                time.sleep(0.2)
            yield RayHead(f"http://{_LOOPBACK}:{dashboard}", f"{_LOOPBACK}:{gcs}", client)


def _keep_logs(log: Path, run_folder: Path | None) -> Path:
    """`ray start` seldom says why a service failed. The service's own log does."""
    kept = Path(tempfile.mkdtemp(prefix="ray-logs-", dir=run_folder))
    with suppress(OSError):  # Ray may not have come that far, and its services may still be writing
        shutil.copytree(log.parent / "session_latest" / "logs", kept, dirs_exist_ok=True)
    return Path(shutil.copy(log, kept))


def _scratch_home(scratch: Path) -> dict[str, str]:
    """Ray asks cloud metadata addresses where it runs, even with usage statistics off, unless this file is at home.

    The rest of the real home is linked in, so that caches and logins stay where they are and it gains no file.
    """
    real, home = Path.home(), scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for entry in real.iterdir() if real.is_dir() else ():
        if not (home / entry.name).exists():
            (home / entry.name).symlink_to(entry)
    return {"HOME": str(home), "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(real / ".cache"))}


def _is_ready(log: Path, dashboard: int, agent: int) -> bool:
    # The servers answer while `ray start` is still at work, and can still fail.
    has_started = b"Ray runtime started" in log.read_bytes()
    return has_started and _answers(dashboard, "/api/gcs_healthz") and _answers(agent, "/api/local_raylet_healthz")


def _answers(port: int, path: str) -> bool:
    connection = http.client.HTTPConnection(_LOOPBACK, port, timeout=5)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _cpu_options(workers: int, environment: MutableMapping[str, str]) -> list[str]:
    """The extra options of `ray start`. Changes `environment` to match."""
    # Ray would give each worker one thread. They take turns, so each may have every core.
    environment.setdefault("OMP_NUM_THREADS", str(min(usable_cores(), psutil.cpu_count(logical=False) or 1)))
    # Ray refuses more logical GPUs than this variable lists.
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    # Ray starts an idle worker for each logical CPU, and none of them has our setup hook.
    environment["RAY_enable_worker_prestart"] = environment["RAY_prestart_worker_first_driver"] = "0"
    return [f"--num-gpus={workers}", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
