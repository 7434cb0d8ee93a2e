"""An existing Ray cluster, reached through its dashboard."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import urlsplit

from rubric_rm.core.errors import RubricRMError

AUTOSCALING_VARIABLE = "RUBRIC_RM_AUTOSCALING"
_DEFAULT_GCS_PORT, _DEFAULT_DASHBOARD_PORT = 6379, 8265


def cluster_address(asked: str | None) -> str | None:
    """The dashboard URL from `--address` or Ray's own variables, or None where no cluster is named."""
    address = asked or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        return None
    try:
        url = urlsplit(address if "://" in address else f"http://{'127.0.0.1' if address == 'auto' else address}")
        port = url.port
    except ValueError:
        url = None
    if url is None or url.scheme not in ("http", "https") or not url.hostname or url.username:
        raise RubricRMError(
            "--address or RAY_ADDRESS must be the Ray dashboard's URL, such as http://127.0.0.1:8265, without a "
            "password. Ray reads a token from RAY_AUTH_TOKEN."
        )
    if "://" not in address and port in (None, _DEFAULT_GCS_PORT):
        return f"http://{url.hostname}:{_DEFAULT_DASHBOARD_PORT}"
    return url.geturl().rstrip("/")


def is_remote(address: str) -> bool:
    return urlsplit(address).hostname not in ("127.0.0.1", "localhost", "::1")


def cluster_gpus(address: str) -> int:
    """The GPUs, real or logical, of the cluster's live nodes."""
    from ray.util.state import list_nodes

    try:
        nodes: Any = list_nodes(address=address, filters=[("state", "=", "ALIVE")], limit=10_000, timeout=30)
    except Exception as error:  # Ray wraps connection and permission errors in several types
        reason = str(error).strip().partition("\n")[0]
        raise RubricRMError(
            f"Cannot reach the Ray dashboard at {address}: {reason}\n"
            "Start the cluster, or leave out --address and unset RAY_ADDRESS to train on this machine."
        ) from None
    return int(sum(node.resources_total.get("GPU", 0) for node in nodes))
