"""`AutoModelForCausalLM.from_pretrained` for an artifact. `auto_classes` imports this module on the first call."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from qcompile.api import load
from qcompile.errors import QCompileError
from qcompile.formats.opening import quantized_folder
from qcompile.model import CompiledModel

_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
_IGNORED = ("config", "trust_remote_code", "adapter_kwargs", "low_cpu_mem_usage", "use_safetensors", "max_memory")


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device_map: Any = None,
    dtype: Any = None,
    torch_dtype: Any = None,
    subfolder: str | None = None,
    kernels: str = "auto",
    exact_activations: bool = False,
    **others: Any,
) -> CompiledModel:
    """Call `qcompile.load` with the arguments that transformers passes on."""
    hub = {name: value for name, value in others.items() if name in _HUB_ARGUMENTS}
    for name, value in others.items():
        if value and name not in _HUB_ARGUMENTS + _IGNORED and not name.startswith("_"):
            raise QCompileError(f"from_pretrained does not support {name!r} for a qcompile artifact. Leave it out.")
    devices = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    if len(devices) != 1:
        raise QCompileError("A compiled model runs on one device. Pass device_map='cuda' or 'cpu'.")
    device = devices.pop()
    if device in (None, "auto"):
        device = "cuda" if device == "auto" and torch.cuda.is_available() else "cpu"
    local = os.path.join(source, subfolder or "")
    if subfolder and not os.path.isdir(local):
        raise QCompileError("from_pretrained supports subfolder only in a folder on this machine. Download it first.")
    found = quantized_folder(local if subfolder else source, **hub)
    model = load(found, device, kernels=kernels, exact_activations=exact_activations)
    if (wanted := dtype or torch_dtype) in (None, "auto"):
        return model
    if not isinstance(known := vars(torch).get(wanted) if isinstance(wanted, str) else wanted, torch.dtype):
        raise QCompileError(f"dtype={wanted!r} is not a dtype of torch. Pass torch.bfloat16, say, or 'auto'.")
    return model.to(known)
