"""Write an export's `config.json` so that both transformers 5 and older readers understand it.

Version 4, Ollama and llama.cpp's converter ignore `rope_parameters`, and silently take their own defaults. So each
setting is also stated under its older name.
"""

from typing import Any

from qcompile.errors import warn
from qcompile.formats.assets import Assets, json_bytes

_UNREADABLE = "Only transformers 5 can read this model's RoPE settings. Older readers of the export give wrong output."
_THETA, _PARTIAL, _ORIGINAL = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
_NEOX = {"rotary_emb_base": _THETA, "rotary_pct": _PARTIAL}
# By model type: further names that version 4 reads, each with the setting that it means.
_OLDER_NAMES = {
    "gpt_neox": _NEOX,
    "gpt_neox_japanese": _NEOX,
    "qwen3_moe": {"num_experts": "num_local_experts"},
    "falcon_mamba": {"use_falcon_mambapy": "use_mambapy"},
}
# Where RoPE differs by kind of layer: the names of the two thetas, and whether sliding layers are scaled too.
_BY_LAYER = {
    "gemma3_text": (_THETA, "rope_local_base_freq", False),
    "gemma3n_text": (_THETA, "rope_local_base_freq", False),
    "olmo3": (_THETA, _THETA, False),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta", True),
}
_LONG_ROPE_ONLY = ("phi3", "phi4_multimodal")  # version 4 refuses any other key in their rope_scaling
_OLDER_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
_LAYER_LISTS = {"granitemoehybrid": "layer_types", "zamba": "layers_block_type", "zamba2": "layers_block_type"}


def portable(config: dict[str, Any]) -> dict[str, Any]:
    """Add the older names to a version 5 config. If version 5 would then read it differently, only warn."""
    result = _with_older_names(config)
    if _ropes(_reread(result)) == _ropes(_reread(config)):
        return result
    warn(_UNREADABLE)
    return config


def _with_older_names(config: dict[str, Any]) -> dict[str, Any]:
    result = {key: _with_older_names(x) if _is_config(key, x) else x for key, x in config.items()}
    kind, rope = str(config.get("model_type")), config.get("rope_parameters") or {}
    if config.get("dtype"):
        result["torch_dtype"] = config["dtype"]
    if _THETA in rope:
        result |= {key: rope[key] for key in (_THETA, _PARTIAL) if key in rope} | {"rope_scaling": _scaling(rope)}
        if kind in _LONG_ROPE_ONLY and result["rope_scaling"]:
            stated = result["rope_scaling"]
            result["rope_scaling"] = {key: stated[key] for key in stated if key not in ("rope_type", _ORIGINAL)}
    elif kind in _BY_LAYER and rope:
        (full_name, sliding_name, scales_both), full = _BY_LAYER[kind], rope["full_attention"]
        sliding = rope["sliding_attention"]
        result |= {sliding_name: sliding[_THETA], full_name: full[_THETA], "rope_scaling": _scaling(full)}
        if result[sliding_name] != sliding[_THETA] or _scaling(sliding) != (_scaling(full) if scales_both else None):
            warn(_UNREADABLE)
    result |= {old: result[new] for old, new in _OLDER_NAMES.get(kind, {}).items() if new in result}
    if layers := config.get(name := _LAYER_LISTS.get(kind, "")):
        result[name] = [_OLDER_LAYERS.get(layer, layer) for layer in layers]
    return result


def _is_config(key: str, value: object) -> bool:
    return isinstance(value, dict) and key.endswith("_config") and key != "quantization_config"


def _scaling(rope: dict[str, Any]) -> dict[str, Any] | None:
    kind = rope.get("rope_type", "default")
    factors = {key: x for key, x in rope.items() if key not in (_THETA, _PARTIAL, "rope_type", "type")}
    return None if kind == "default" and not factors else {"rope_type": kind, "type": kind, **factors}


def _reread(config: dict[str, Any]) -> dict[str, Any]:
    return Assets({"config.json": json_bytes(config)}).config().to_dict()


def _ropes(config: dict[str, Any], is_inside: bool = False) -> dict[str, Any]:
    """The RoPE settings at any depth. `type` only repeats `rope_type`."""
    return {
        key: _ropes(x, is_inside or key == "rope_parameters") if isinstance(x, dict) else x
        for key, x in config.items()
        if (is_inside and key != "type") or key == "rope_parameters" or _is_config(key, x)
    }
