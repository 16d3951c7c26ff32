"""`from_pretrained` for an artifact, as other libraries call it. `auto_classes` imports this on the first call."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qcompile.errors import QCompileError
from qcompile.formats.artifact import SOURCE_CONFIG
from qcompile.formats.assets import LABELS, Assets, read_json, read_within
from qcompile.formats.opening import open_quantized
from qcompile.formats.pretrained.loading import has_head
from qcompile.frontend.state import model_class
from qcompile.loading import load
from qcompile.model import CompiledModel
from qcompile.system.transformers_private import classes_opened_by

_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
_IGNORED = ("trust_remote_code", "adapter_kwargs", "low_cpu_mem_usage", "use_safetensors", "max_memory", "tqdm_class")
# A vision-language model serves as a causal one, and `transformers serve` opens a causal one as a multimodal one.
_GENERATING = ("AutoModelForCausalLM", "AutoModelForMultimodalLM")


class OtherKindError(QCompileError, ValueError):
    """The artifact is not what an auto class opens. After a `ValueError`, a pipeline tries its next auto class."""


def from_pretrained(
    source: str | os.PathLike[str],
    auto_class: Any = None,
    *,
    config: Any = None,
    device_map: Any = None,
    dtype: Any = None,
    torch_dtype: Any = None,
    subfolder: str | None = None,
    kernels: str = "auto",
    exact_activations: bool = False,
    use_cache: bool | None = None,
    **others: Any,
) -> CompiledModel:
    """Call `qcompile.load` with the arguments that transformers passes on."""
    hub = {name: value for name, value in others.items() if name in _HUB_ARGUMENTS}
    devices = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    if len(devices) != 1:
        raise QCompileError("A compiled model runs on one device. Pass device_map='cuda' or 'cpu'.")
    device = devices.pop()
    if device in (None, "auto"):
        device = "cuda" if device == "auto" and torch.cuda.is_available() else "cpu"
    local = os.path.join(source, subfolder or "")
    if subfolder and not os.path.isdir(local):
        raise QCompileError("from_pretrained supports subfolder only in a folder on this machine. Download it first.")
    found = (open_quantized(local) if os.path.isdir(local) else open_quantized(source, **hub)).path
    source_files = {"config.json": read_within(found, SOURCE_CONFIG)} if (found / SOURCE_CONFIG).is_file() else {}
    _refuse_changes(others, Assets(source_files))
    if auto_class is not None:
        _check_kind(found, Assets(source_files), auto_class)
    model = load(found, device, kernels=kernels, exact_activations=exact_activations)
    for name, value in (others.get("adapter_kwargs") or {}).items():
        if name.endswith("adapter_model_path") and value:  # the caller named an adapter, and `source` is its base
            model.load_adapter(value, **{key: x for key, x in hub.items() if key != "revision"})
    if config is not None:
        _apply_changes(config, model.config)
    if use_cache is not None and model.config is not None:
        model.config.use_cache = use_cache
    if (wanted := dtype or torch_dtype) in (None, "auto"):
        return model
    if not isinstance(known := vars(torch).get(wanted) if isinstance(wanted, str) else wanted, torch.dtype):
        raise QCompileError(f"dtype={wanted!r} is not a dtype of torch. Pass torch.bfloat16, say, or 'auto'.")
    return model.to(known)


def _refuse_changes(arguments: Mapping[str, Any], source: Assets) -> None:
    """Refuse an argument that changes a setting of the source's config, or that asks the loader for something."""
    settings = {"is_causal": True} | source.json("config.json")
    for name, value in arguments.items():
        if value is None or name in _HUB_ARGUMENTS + _IGNORED or name.startswith("_") or "dropout" in name:
            continue
        if value != settings[name] if name in settings else value:
            raise QCompileError(f"from_pretrained does not support {name!r} for a qcompile artifact. Leave it out.")


def _check_kind(folder: Path, source: Assets, auto_class: Any) -> None:
    """Refuse an auto class that would give the source another head. A graph can neither gain one nor lose one."""
    names = read_json(folder / "config.json").get("architectures")
    if not names and auto_class.__name__ not in _GENERATING:  # an older artifact, which names no class
        names = source.json("config.json").get("architectures")
    if not (isinstance(names, list) and names and source.files and (own := model_class(str(names[0])))):
        return  # transformers does not know the class
    config = source.config()
    if auto_class.__name__ == "AutoModel":  # no auto class names T5's encoder
        is_also_served = not has_head(own)
    else:
        is_also_served = auto_class.__name__ in _GENERATING and own.can_generate()
    if not (is_also_served or own in classes_opened_by(auto_class, config)):
        raise OtherKindError(
            f"{folder} holds a compiled {own.__name__}, which is not what {auto_class.__name__} opens. Use the auto "
            f"class that fits it, or compile {auto_class.__name__}.from_pretrained(the float model)."
        )


def _apply_changes(given: Any, config: Any) -> None:
    """Carry over the settings that `from_pretrained` put in the artifact's own config, or refuse them."""
    blank = type(given)()
    if given.id2label != blank.id2label and given.num_labels != config.num_labels:
        raise QCompileError(f"The compiled model has {config.num_labels} labels, not {given.num_labels}.")
    blank.num_labels = given.num_labels
    for name in (*LABELS, "output_hidden_states", "output_attentions", "return_dict"):
        if (value := getattr(given, name)) not in (getattr(blank, name), getattr(config, name, None)):
            if name not in LABELS:
                raise QCompileError(f"from_pretrained cannot change {name} in a compiled model. Compile it that way.")
            setattr(config, name, value)
