"""When a long job gives up on its judge, and what it says then."""

from rubric_rm.clients.base import Client
from rubric_rm.errors import RubricRMError

# This many calls in a row, each lost after all its retries, is an outage and not bad luck.
OUTAGE_CALLS = 32


def outage(client: Client, detail: str, role: str = "judge") -> RubricRMError:
    return RubricRMError(
        f"The {role} {client.name} is unreachable ({detail}). Its answers so far are saved: run the same command to "
        "resume once it is back. If it is only slow, raise --timeout or lower --concurrency."
    )
