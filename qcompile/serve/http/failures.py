"""Errors in OpenAI's shape, and JSON that any client can read."""

import json
import logging
import traceback
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from qcompile.errors import QCompileError
from qcompile.serve.request import BusyError, TooLongError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000  # it may quote the request


class ApiError(QCompileError):
    """A refusal with its status. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        """What to tell the client. A fault of the server's is logged without its message, which may quote a prompt."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BusyError):
            return ApiError(str(error), status=429, code="queue_full")
        if isinstance(error, QCompileError):
            return ApiError(str(error), code="context_length_exceeded" if isinstance(error, TooLongError) else None)
        kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("qcompile.serve").error("A request failed with %s, at:\n%s", kind, frames.rstrip())
        return ApiError(f"The server failed on this request, with {kind}. Its log says where.", status=500)

    def content(self) -> dict[str, Any]:
        kind, message = _TYPES.get(self.status, "invalid_request_error"), str(self)[:_LONGEST_MESSAGE]
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return JsonResponse(self.content(), self.status, _HEADERS.get(self.status))


async def no_such_route(request: Any, error: Any) -> Response:
    """Answer the router's 404 and 405."""
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']!r:.100}. GET /v1/models lists what is served."
    return JsonResponse(ApiError(message, status=error.status_code).content(), error.status_code, error.headers)


def to_json(content: Any) -> bytes:
    """Encode `content`, with null for a number that is not finite, and "?" for half of a surrogate pair."""
    try:
        return msgspec.json.encode(content)
    except UnicodeEncodeError:
        return msgspec.json.encode(json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace")))


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content)
