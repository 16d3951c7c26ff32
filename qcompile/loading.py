"""The public function `load`. It imports none of the compiler, so that a saved model starts quickly."""

import inspect
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcompile.errors import QCompileError, refuse_unknown
from qcompile.system import background, weight_cache
from qcompile.system.collector import gc_paused
from qcompile.system.digests import remembering_task

if TYPE_CHECKING:
    import torch
    from torch import nn

    from qcompile.model import CompiledModel
    from qcompile.runtime.bind import Machine


def load(
    folder: str | os.PathLike[str],
    device: "torch.device | str" = "cpu",
    *,
    revision: str | None = None,
    tokenizer: Any = None,
    kernels: str = "auto",
    exact_activations: bool = False,
    allow_native_code: bool = False,
    model: "nn.Module | None" = None,
    **unknown: object,
) -> "CompiledModel":
    """Open a quantized model, and build its kernels for this machine. Nothing in the folder is run.

    `folder` holds what `save` wrote, or another tool's quantized checkpoint, or is a GGUF file. It may be a hub id, at
    the branch, tag or commit `revision`. Among several GGUF files, a type chooses one, as in "owner/repo:Q4_K_M".
    `tokenizer` replaces the model's own, and may be a folder or a hub id.
    A package from `export(format="aoti")` is machine code, and opens only with `allow_native_code=True`.
    A model that is not one graph, and not from transformers or diffusers, needs its code: pass an instance of its class
    as `model`. That is copied, and its weights are not read, so it may be on the meta device.
    """
    refuse_unknown("load", unknown, inspect.signature(load).parameters)
    start_early(folder, device, kernels)
    try:
        with gc_paused():
            from qcompile.runtime.bind import machine_for
            from qcompile.system.threads import within_cpu_limits

        machine = machine_for(device, kernels, exact_activations)
        return within_cpu_limits(_load)(folder, revision, tokenizer, machine, allow_native_code, model)
    finally:
        background.forget()


def start_early(folder: Any, device: object, kernels: object) -> None:
    """If `folder` is an artifact, begin the work that needs no torch. Loading reports whatever is wrong with it."""
    with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
        manifest = (root := Path(os.path.expanduser(folder))) / "qcompile.json"
        if not manifest.is_file() or manifest.stat().st_size > 1 << 22:
            return
        listed = json.loads(manifest.read_bytes())
        digests, name = {file["name"]: file["sha256"] for file in listed["files"]}, str(listed["sha256"])
        is_native = kernels in ("auto", "cpp") and str(device) in ("auto", "cpu") and "model.pt2" not in digests
        tasks: dict[Any, Any] = {}
        for path in sorted(root.glob("*.safetensors")):
            if path.name in digests and path.is_file() and path.stat().st_size >= weight_cache.LEAST_BYTES:
                is_cached = is_native and path.name.startswith("weights-") and weight_cache.has(name)
                tasks.update([remembering_task(path, digests[path.name], may_skip=is_cached)])
        if is_native:
            tasks.update([weight_cache.read_task(name)])
            if "torch" not in sys.modules:
                from qcompile.codegen.cpu.head_start import start_building

                start_building()
        background.start(tasks)


def _load(
    folder: Any, revision: str | None, tokenizer: Any, machine: "Machine", allow_native_code: bool, model: Any
) -> "CompiledModel":
    from torch import nn

    from qcompile.formats.artifact.folder import is_package
    from qcompile.formats.opening import open_quantized
    from qcompile.ir.split_model import SplitModel
    from qcompile.model import CompiledModel

    if is_package((found := open_quantized(folder, revision)).path):
        from qcompile.formats.pretrained.loading import with_tokenizer
        from qcompile.runtime import aoti

        package = aoti.load(found.path, machine, allow_native_code)
        assets = package.assets if tokenizer is None else with_tokenizer(package.assets, tokenizer)
        return CompiledModel(package, assets, machine)
    if not isinstance(model, nn.Module | None):
        raise QCompileError(f"model must be an instance of the class that was compiled, not {model!r:.60}.")
    stored, assets = found.read(tokenizer)
    if model is not None and isinstance(stored, SplitModel):
        from qcompile.formats.pretrained.merging import merged
        from qcompile.frontend.state import tensors_of

        names = {*stored.floats, *(name for use in stored.weight_uses for name in use.names)}
        model = model if names.issuperset(tensors_of(model)) else merged(model)[0]  # as `compile` did
    return CompiledModel(stored, assets, machine, model)
