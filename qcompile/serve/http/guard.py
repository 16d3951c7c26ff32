"""What every request passes first: who may call, and what becomes of an error."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qcompile.serve.http.failures import ApiError
from qcompile.serve.http.monitoring import Metrics

_HUNG_UP = 499  # the status that proxies record for a client that left before its answer


class Guard:
    """Plain ASGI middleware. It lets no exception reach uvicorn, which would log the message."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, api_key and api_key.encode(), metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status: int | None = None

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check(scope["path"], Headers(scope=scope))
            await self._app(scope, receive, watched)
        except Exception as error:  # noqa: BLE001  (the client is told, and a fault of ours is logged)
            refusal = ApiError.of(error)
            if status is None:
                await refusal.response()(scope, receive, watched)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # a pattern of ours, never the client's text
            self._metrics.requests.labels(route, status or _HUNG_UP).inc()

    def _check(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "")
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")  # a page's GET may have no Origin
        if is_foreign or headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            raise ApiError("A web page from another origin may not call this server.", status=403)
        if not self._key:
            if not _names_loopback(host):  # a page whose own name has been pointed here has no foreign Origin
                raise ApiError(
                    "The Host header is not a loopback address. Call localhost, or start the server with --api-key.",
                    status=403,
                )
        elif path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not (hmac.compare_digest(key.strip().encode("latin-1"), self._key) and scheme.lower() == "bearer"):
                message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
                raise ApiError(message, status=401, code="invalid_api_key")


def _names_loopback(host: str) -> bool:
    name = re.sub(r":\d*$", "", host).lower().removeprefix("[").removesuffix("]")
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
