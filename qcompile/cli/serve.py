"""`qcompile serve`."""

import gc
import os
import re
from contextlib import closing
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from qcompile.cli.flags import ModelOrArtifact, RecipeFlags, RunFlags
from qcompile.cli.speculation import SpeculationFlags
from qcompile.errors import QCompileError
from qcompile.loading import start_early
from qcompile.system.collector import gc_paused
from qcompile.system.progress import note
from qcompile.system.sizes import byte_count

if TYPE_CHECKING:
    from qcompile.serve.http.service import Service


def serve(
    model: ModelOrArtifact,
    *,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="QCOMPILE_API_KEY", help="What clients must send.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name in requests. Default: MODEL_OR_DIR.")
    ] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LORA", help="A LoRA's folder or hub id, to serve as NAME. Can be repeated."),
    ] = None,
    cache_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The limit for caches, such as 4GB. Default: half of the free memory."),
    ] = None,
    max_running: Annotated[int, typer.Option(min=1, help="Answers that are generated at once.")] = 32,
    max_waiting: Annotated[int, typer.Option(min=1, help="Answers that may wait for their turn.")] = 256,
    speculation: SpeculationFlags,
    recipe: RecipeFlags,
    run: RunFlags,
) -> None:
    """Serve a language model or an encoder through OpenAI's API."""
    if served_model_name == "":
        raise QCompileError("--served-model-name is empty. Give a name, or leave it out.")
    name, adapters = served_model_name or model.rstrip("/") or model, _adapters(adapter or [])
    if name in adapters:
        raise QCompileError(f"{name!r} names both the model and an adapter. Give --adapter another name.")
    cache_bytes = None if cache_memory is None else byte_count("--cache-memory", cache_memory)
    _require("fastapi", "prometheus_client", "uvicorn")

    start_early(model, run.device, run.kernels)

    from qcompile.serve.http.listening import listen, server_for, stop_on_signals, url_of

    with listen(host, port, api_key) as listener:
        with gc_paused():
            from qcompile.cli.subject import NotALanguageModelError, open_encoder, open_subject
            from qcompile.serve.http.app import create_app
            from qcompile.serve.http.embeddings import EmbeddingService
            from qcompile.serve.http.language import LanguageService
            from qcompile.serve.prompts import Prompter

        service: Service
        try:
            subject = open_subject(model, recipe, run)
        except NotALanguageModelError:
            _require("sentence_transformers")
            if cache_bytes:
                raise QCompileError(f"{model} is no language model, so it has no cache for --cache-memory.") from None
            if speculation != SpeculationFlags():
                raise QCompileError(f"{model} is no language model, so it has no tokens to draft.") from None
            service = EmbeddingService(open_encoder(model, recipe, run), name, adapters, max_waiting=max_waiting)
        else:
            prompter = Prompter(subject.tokenizer(quick=True), subject.find_processor())
            limits = {"max_running": max_running, "max_waiting": max_waiting} | speculation.arguments(run)
            service = LanguageService(subject.build(), prompter, name, adapters, cache_bytes=cache_bytes, **limits)
            del subject  # which may hold the float model
        with closing(service):
            stop_on_signals(server := server_for(create_app(service, api_key)))
            gc.collect()
            gc.freeze()  # or each full collection would halt every answer, to scan torch and the graphs again
            served = ", ".join(map(repr, service.adapters))
            note(f"Serving {served} at {url_of(listener)}/v1, with a context of {service.context} tokens")
            try:
                server.run([listener])
            finally:
                gc.unfreeze()  # or Triton's bindings report what was frozen as leaked


def _require(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise QCompileError(f'The server needs {missing[0]}. Run pip install ".[serve]" in qcompile\'s folder.')


def _adapters(given: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, source in (text.partition("=") for text in given):
        if not (name and source):
            raise QCompileError(f"--adapter {name or source!r} is not NAME=LORA. An example is sql=./sql-lora.")
        if name in adapters:
            raise QCompileError(f"--adapter gives the name {name!r} twice.")
        if not os.path.isdir(os.path.expanduser(source)) and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
            raise QCompileError(f"--adapter {name}: {source!r} is neither a folder nor a hub id.")
        adapters[name] = source
    return adapters
