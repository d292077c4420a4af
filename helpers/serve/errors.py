"""Errors in OpenAI's shape. Clients retry after a 429 or a 5xx, so a bad request must get another status."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect

from helpers.decoding.sampler import BadLogitsError
from helpers.errors import UsageError

Headers = Mapping[str, str] | None
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class Refusal(Exception):
    """A request that the server won't answer. The message gives the cause and the cure."""

    def __init__(self, status: int, message: str, code: str | None = None, headers: Headers = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    @property
    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def json_response(body: Any, status: int = 200, headers: Headers = None) -> Response:
    """Escape all but ASCII, since an error may quote half of a surrogate pair, which UTF-8 can't hold."""
    return Response(json.dumps(body, allow_nan=False), status, headers, media_type="application/json")


def as_refusal(error: Exception) -> Refusal:
    """Decide whose fault an error is, and log it if the fault is the server's."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ClientDisconnect):
        return Refusal(400, "The client hung up before the whole body had arrived.")
    if isinstance(error, RecursionError):  # Parsing a value recurses, and so does quoting it in a message.
        return Refusal(400, "The body nests lists or objects too deeply; flatten it.")
    if isinstance(error, UsageError) and not isinstance(error, BadLogitsError):
        return Refusal(400, str(error))
    frames = "".join(traceback.format_tb(error.__traceback__))  # Without the message, which may quote a prompt.
    logging.getLogger(__name__).error("A request failed with %s.\n%s", type(error).__name__, frames)
    if isinstance(error, BadLogitsError):
        return Refusal(500, str(error))
    return Refusal(500, f"The server failed with {type(error).__name__}; its log says where.")
