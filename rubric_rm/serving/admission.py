"""Who may call the server, and how much work it holds at once."""

from __future__ import annotations

import base64
import hmac
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import web

from rubric_rm.core.errors import RubricRMError


class Refusal(Exception):
    """Ends a request with an HTTP status and a message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def as_bad_request() -> Iterator[None]:
    """Elsewhere a RubricRMError is about the judge, and gets a 503."""
    try:
        yield
    except RubricRMError as error:
        raise Refusal(422, str(error)) from None


class Admission:
    """Counts the responses that are waiting for a reward."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0

    def enter(self, responses: int) -> None:
        if self.held + responses > self.limit:
            raise Refusal(429, f"The queue of {self.limit} responses is full. Try again, or raise --max-queue.")
        self.held += responses

    def leave(self, responses: int) -> None:
        self.held -= responses

    @contextmanager
    def holding(self, responses: int) -> Iterator[None]:
        self.enter(responses)
        try:
            yield
        finally:
            self.leave(responses)


def carries_token(request: web.Request, token: str) -> bool:
    """As a bearer token, as the password in the URL, or as `?token=`. OpenRLHF can send only the last two."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    offered = [request.query.get("token", "").encode(errors="replace"), credentials.encode(errors="replace")]
    if scheme.lower() == "basic":
        with suppress(ValueError):
            offered.append(base64.b64decode(credentials).partition(b":")[2])
    return any(hmac.compare_digest(candidate, token.encode()) for candidate in offered)
