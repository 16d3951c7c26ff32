"""Read a LoRA from the files that PEFT saves. Neither PEFT nor the base model is needed."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.assets import read_json
from qcompile.formats.pretrained.source import Source
from qcompile.formats.pretrained.tensors import Tensors
from qcompile.ir.adapter import Adapter, LowRank, Replacement, Update
from qcompile.report import some

ADAPTER_CONFIG = "adapter_config.json"
PREFIX = "base_model.model."  # of every tensor's key

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE_IT = "Compile the adapter's folder instead, which merges it into its float base."
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # the other initialisations, such as PiSSA, change it
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices")
_HARMLESS = ("use_rslora", "eva_config", "loftq_config", "corda_config", "runtime_config")
_PART = re.compile(r"(.+?)\.((?:lora_A|lora_B|base_layer)\.(?:weight|bias)|weight|bias)")


class _Settings(msgspec.Struct):
    """The fields of `adapter_config.json` that bear on a plain LoRA.

    `fan_in_fan_out` is not among them: it says how the base stores a weight, and A and B are the same either way.
    """

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    base_model_name_or_path: str | None = None


@dataclass(frozen=True)
class Lora:
    adapter: Adapter
    base: str | None  # the model that it says it was trained on
    targets: str | None  # an expression for the linears that it must adapt, unless it chooses among them


def adapter_tensors(source: Source, subfolder: str | None = None) -> Tensors:
    """The tensors of an adapter's folder or hub id."""
    if (path := next(filter(None, (source.fetch(name, subfolder) for name in _WEIGHTS)), None)) is None:
        raise QCompileError(f"it has no {_WEIGHTS[0]}.")
    return Tensors(path.parent, str, path.name)


def keeps_its_base(config: Mapping[str, Any]) -> bool:
    """Whether this is a LoRA that PEFT loads without writing to the base's weights."""
    return config.get("peft_type") == "LORA" and config.get("init_lora_weights", True) in _KEEP_THE_BASE


def read_lora(source: Source, subfolder: str | None = None) -> Lora:
    """Read a folder or a hub id. Whatever would not run as it does in PEFT is refused."""
    if (path := source.fetch(ADAPTER_CONFIG, subfolder)) is None:
        raise QCompileError(f"it has no {ADAPTER_CONFIG}. Give a folder that PEFT's save_pretrained wrote.")
    _refuse_variants(config := read_json(path))
    try:
        settings = msgspec.convert(config, _Settings)
        updates = _updates(adapter_tensors(source, subfolder), settings)
        return Lora(Adapter(updates), settings.base_model_name_or_path, _targets(settings))
    except (msgspec.ValidationError, re.error) as error:
        raise QCompileError(f"its {ADAPTER_CONFIG} is not valid: {error!s:.200}.") from None


def _refuse_variants(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise QCompileError(f"its peft_type is {kind!r:.40}, and only 'LORA' runs on a quantized base. {_MERGE_IT}")
    if not keeps_its_base(config):
        how = config["init_lora_weights"]
        raise QCompileError(f"its init_lora_weights={how!r:.40} changes the base's weights. {_MERGE_IT}")
    for name, value in config.items():
        is_variant = name in _VARIANTS or name.startswith("use_") or name.endswith("_config")
        if (is_variant and value and name not in _HARMLESS) or (name == "bias" and value != "none"):
            what = "is a DoRA (use_dora)" if name == "use_dora" else f"sets {name:.40}={value!r:.40}"
            raise QCompileError(f"it {what}, which does not run on a quantized base. {_MERGE_IT}")


def _updates(tensors: Tensors, settings: _Settings) -> dict[str, Update]:
    layers: dict[str, dict[str, Tensor]] = {}
    if odd := [key for key in tensors.left() if not _PART.fullmatch(key)]:
        raise QCompileError(f"it holds {some('tensor', odd, 2)}, and only linears can be adapted. {_MERGE_IT}")
    for key in tensors.left():
        layer, part = _PART.fullmatch(key.removeprefix(PREFIX)).groups()  # type: ignore[union-attr]
        if not part.startswith("base_layer."):  # PEFT saves a copy of an adapted head, which it does not train
            value = layers.setdefault(layer, {})[part] = tensors.take(key).load().to(torch.float32, copy=True)
            if not value.isfinite().all():
                raise QCompileError(f"its tensor {key} holds a NaN or an infinity. Check how it was trained.")
    if not layers:
        raise QCompileError("it holds no tensors. Save it again.")
    return {layer: _update(layer, parts, settings) for layer, parts in layers.items()}


def _update(layer: str, parts: Mapping[str, Tensor], settings: _Settings) -> Update:
    shapes = {part: list(x.shape) for part, x in parts.items()}
    if any(len(shape) != 1 + part.endswith("weight") for part, shape in shapes.items()):
        raise QCompileError(f"it changes {layer}, which is not a linear. {_MERGE_IT}")
    if parts.keys() - {"bias"} == {"weight"}:
        return Replacement(parts["weight"], parts.get("bias"))
    if parts.keys() - {"lora_B.bias"} != {"lora_A.weight", "lora_B.weight"}:
        raise QCompileError(f"for {layer} it holds {' and '.join(parts)}, and not just A and B. {_MERGE_IT}")
    down, up, bias = parts["lora_A.weight"], parts["lora_B.weight"], parts.get("lora_B.bias")
    rank = _setting_for(layer, settings.rank_pattern, settings.r)
    if not len(down) == up.shape[1] == rank > 0 or (bias is not None and len(bias) != len(up)):
        raise QCompileError(f"its config gives {layer} a rank of {rank}, but its tensors are {shapes}. Save it again.")
    alpha = _setting_for(layer, settings.alpha_pattern, settings.lora_alpha)
    scaling = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
    if not math.isfinite(scaling):
        raise QCompileError(f"its lora_alpha is {alpha}. Save it again.")
    return LowRank.of(down, up * scaling, None if bias is None else bias * scaling)


def _setting_for(layer: str, patterns: Mapping[str, float] | None, default: float) -> float:
    """The value of the first pattern that matches the whole name, or its end from some dot on."""
    return next((x for key, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", layer)), default)


def _targets(settings: _Settings) -> str | None:
    targets = settings.target_modules
    if not targets or settings.exclude_modules or settings.layers_to_transform not in (None, []):
        return None
    return re.compile(targets).pattern if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
