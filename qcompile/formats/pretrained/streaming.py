"""A float checkpoint, opened without reading it.

transformers' own loader is given tensors that stay in their files. So it renames, casts, ties and stacks them as it
always does, and each parameter ends up as the way to make it.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.formats.pretrained.tensors import Tensors, read_json
from qcompile.frontend.deferred import Deferred
from qcompile.frontend.state import tensors_of
from qcompile.ir.program import Constant

_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def stream(cls: Any, config: Any, source: str, *, is_empty: bool) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and what `from_pretrained` says of its keys. If it `is_empty`, no file but the config is fetched."""
    from transformers import GenerationConfig

    constants = _zeros(cls, config) if is_empty else _stored(config, source)
    state = {name: _tensor(constant) for name, constant in constants.items()}
    has_defaults = _fetch(source, "generation_config.json")
    generation = (
        GenerationConfig.from_pretrained(source) if has_defaults else GenerationConfig.from_model_config(config)
    )
    with torch.random.fork_rng([]):
        model, loading = cls.from_pretrained(
            None, config=config, state_dict=state, dtype="auto", generation_config=generation, output_loading_info=True
        )
    model.name_or_path = model.config.name_or_path = source
    for tensor in tensors_of(model).values():
        if isinstance(tensor, Deferred):
            tensor.is_final = True
    return model, loading | ({"missing_keys": ()} if is_empty else {})


def _tensor(constant: Constant) -> Tensor:
    shape, dtype = constant.type.shape, constant.type.dtype
    return (
        Deferred(torch.empty(shape, dtype=dtype, device="meta"), constant.load) if len(shape) > 1 else constant.load()
    )


def _fetch(source: str, name: str) -> Path | None:
    from transformers.utils import cached_file

    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _stored(config: Any, source: str) -> dict[str, Constant]:
    if getattr(config, "transformers_weights", None) or _fetch(source, "adapter_config.json"):
        raise QCompileError("it has an adapter, or names a file of weights of its own")
    if (first := next(filter(None, (_fetch(source, name) for name in _FILES)), None)) is None:
        raise QCompileError("it has no file of weights")
    for shard in sorted(set(read_json(first)["weight_map"].values())) if first.suffix == ".json" else ():
        _fetch(source, shard)
    tensors = Tensors(first.parent, str, first.name)
    return {name: tensors.take(name) for name in tensors.left()}


def _zeros(cls: Any, config: Any) -> dict[str, Constant]:
    with torch.device("meta"):
        model = cls._from_config(config)
    parameters = dict(model.named_parameters())  # which leaves out the second of two that are tied
    return {
        name: Constant(Constant.of(x).type, partial(torch.zeros, x.shape, dtype=x.dtype))
        for name, x in parameters.items()
    }
