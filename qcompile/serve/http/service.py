"""What serving a language model and serving an encoder have in common: names, metrics, and threads for slow work."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.responses import Response

from qcompile.errors import QCompileError
from qcompile.model import CompiledModel
from qcompile.serve.http.failures import ApiError
from qcompile.serve.http.monitoring import Metrics
from qcompile.serve.request import BusyError

T = TypeVar("T")
Events = AsyncGenerator[list[dict[str, Any]], None]  # a stream's events, in the groups that are sent together
Handler = Callable[[bytes], Awaitable[Response | Events]]

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"


class Service:
    """One model behind the API, under its own name and under each of its adapters'."""

    handlers: Mapping[str, Handler]  # by path
    body_limit = 8 * 2**20

    def __init__(self, model: CompiledModel, name: str, adapters: Mapping[str, str], threads: int, queue: int) -> None:
        """Load `adapters`, which are folders by name. `name` still answers as the model did before."""
        saved = model.lora_adapters
        for taken in saved.loaded.keys() & adapters.keys():
            raise QCompileError(f"The artifact has an adapter named {taken!r} already. Give --adapter another name.")
        if name in (*saved.loaded, *adapters):
            raise QCompileError(f"{name!r} names both the model and an adapter. Give another --served-model-name.")
        for adapter, folder in adapters.items():
            model.load_adapter(folder, adapter)
        self.name, self.metrics, self._created = name, Metrics(), int(time.time())
        self.adapters = {name: saved.active if saved.is_enabled else ()} | {x: (x,) for x in model.lora_adapters.loaded}
        self._pool, self._room = ThreadPoolExecutor(threads, "qcompile-http"), threads + queue

    @property
    def context(self) -> int:
        """The most tokens in one text."""
        raise NotImplementedError

    def known(self, name: str | None) -> str:
        """The model that a request names. With no name, it is the model itself."""
        if name and name not in self.adapters:
            served = ", ".join(map(repr, self.adapters))
            message = f"There is no model {name!r:.100}. This server has {served}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return name or self.name

    def card(self, name: str) -> dict[str, Any]:
        entry = {"id": self.known(name), "object": "model", "created": self._created, "owned_by": "qcompile"}
        return entry | {"parent": None if name == self.name else self.name, "max_model_len": self.context}

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Count a request among those that use the threads or wait for them."""
        if self._room <= 0:
            raise BusyError("The server's queue is full. Try again shortly.")
        self._room -= 1
        try:
            yield
        finally:
            self._room += 1

    async def on_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        """Keep slow work off the event loop. If the client hangs up before its turn, it is not run."""
        return await asyncio.wrap_future(self._pool.submit(work, *arguments))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
