"""The socket, which is opened before the model is, and uvicorn on it."""

import ipaddress
import re
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from qcompile.errors import QCompileError

_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close it first
_STALL_SECONDS = 120


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Take the port. A client that connects now waits until the server runs."""
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise QCompileError("The API key must be printable ASCII with no spaces, and not empty.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise QCompileError(f"--host {host!r} is not an address of this machine: {error}.") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
        raise QCompileError(
            f"--host {host} lets other machines call the server, so it needs a key. Set QCOMPILE_API_KEY, or give "
            "--api-key."
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise QCompileError(f"The server cannot listen: {error.strerror}. Give another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, and asyncio would omit it
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a client that stops reading would keep the server from ever stopping
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _STALL_SECONDS)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: ASGIApp) -> uvicorn.Server:
    """It keeps no access log, since a client's text can be in a URL."""
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


def stop_on_signals(server: uvicorn.Server) -> None:
    """After it has finished its requests, uvicorn raises the signal again. With these handlers, that is no failure."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
