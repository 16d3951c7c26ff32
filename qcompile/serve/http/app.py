"""The routes, and the life of a request: its body is read, and then it is answered unless the client hangs up first."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qcompile.serve.http.failures import ApiError, JsonResponse, no_such_route, to_json
from qcompile.serve.http.guard import Guard
from qcompile.serve.http.service import CHAT, COMPLETIONS, EMBEDDINGS, Events, Service

_BODY_SECONDS = 120  # or a client that stalls would keep the server from ever stopping
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def create_app(service: Service, api_key: str | None) -> FastAPI:
    # With no schema there are no docs pages, which would load scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=dict.fromkeys((404, 405), no_such_route))
    app.add_middleware(Guard, api_key=api_key, metrics=service.metrics)
    for path in (CHAT, COMPLETIONS, EMBEDDINGS):
        app.add_api_route(path, _endpoint(service, path), methods=["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": list(map(service.card, service.adapters))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JsonResponse(service.card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JsonResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _endpoint(service: Service, path: str) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        if path not in service.handlers:
            raise ApiError(f"{service.name!r} is served at {' and '.join(service.handlers)}, not at {path}.", "model")
        return _Exchange(service, path)

    return endpoint


class _Exchange(Response):
    """A response that reads its own request, so that it can watch the connection from then until its last byte."""

    def __init__(self, service: Service, path: str) -> None:
        super().__init__()
        self._handler, self._limit = service.handlers[path], service.body_limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            body = await _read(Request(scope, receive), self._limit)
            answering = asyncio.create_task(self._answer(body, scope, receive, send))
            watching = asyncio.create_task(_cancel_at_hang_up(answering, receive))
            try:
                await answering
            except asyncio.CancelledError:
                if not watching.done():
                    raise
            finally:
                watching.cancel()

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        result = await self._handler(body)
        await (result(scope, receive, send) if isinstance(result, Response) else _stream(result, send))


async def _read(request: Request, limit: int) -> bytes:
    def check(size: int) -> None:
        if size > limit:
            raise ApiError(f"The body is over the limit of {limit // 2**20} MiB.", status=413, code="body_too_large")

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check(len(body))
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {_BODY_SECONDS} seconds.", status=408) from None
    return bytes(body)


async def _cancel_at_hang_up(task: asyncio.Task[None], receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()


async def _stream(events: Events, send: Send) -> None:
    """Send server-sent events. The headers wait for the first, so that an early failure still gets its status."""

    async def write(group: list[dict[str, object]], end: bytes = b"") -> None:
        body = b"".join(b"data: %s\n\n" % to_json(event) for event in group)
        await send({"type": "http.response.body", "body": body + end, "more_body": not end})

    async with aclosing(events):
        first = await anext(events)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last = []
        try:
            await write(first)
            async for group in events:
                await write(group)
        except Exception as error:  # noqa: BLE001  (the client is told, and a fault of ours is logged)
            last = [ApiError.of(error).content()]
    await write(last, b"data: [DONE]\n\n")
