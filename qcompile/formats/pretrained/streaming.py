"""Open a float checkpoint without reading its weights.

transformers' own loader is given `Deferred` tensors, whose values stay in their files. It renames, casts, ties and
stacks them as usual, and each resulting parameter records how to compute its value from the files.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.formats.assets import read_json
from qcompile.formats.pretrained.source import Source
from qcompile.formats.pretrained.tensors import WEIGHT_FILES, Tensors, shard_names
from qcompile.frontend.deferred import Deferred
from qcompile.frontend.state import tensors_of
from qcompile.ir.program import Constant
from qcompile.system.transformers_private import from_config


def stream(cls: Any, config: Any, source: Source, *, is_empty: bool) -> tuple[nn.Module, dict[str, Any]]:
    """Return the model and `from_pretrained`'s loading info. With `is_empty` no weights are fetched: all are zero.

    The info also lists the `codes`: quantized weights, which transformers casts to float without their scales.
    """
    from transformers import GenerationConfig

    constants = _zeros(cls, config) if is_empty else _stored(config, source)
    state = {name: _tensor(constant) for name, constant in constants.items()}
    if source.fetch("generation_config.json"):
        generation = GenerationConfig.from_pretrained(source.name, **source.arguments)
    else:
        generation = GenerationConfig.from_model_config(config)
    with torch.random.fork_rng([]):
        model, loading = cls.from_pretrained(
            None, config=config, state_dict=state, dtype="auto", generation_config=generation, output_loading_info=True
        )
    model.name_or_path = model.config.name_or_path = source.name
    for tensor in tensors_of(model).values():
        if isinstance(tensor, Deferred):
            tensor.is_final = True
    narrow = (name for name, x in constants.items() if x.type.dtype.itemsize == 1)
    codes = [name for name in narrow if any(name + scale in constants for scale in ("_scale", "_scale_inv"))]
    return model, loading | {"codes": codes} | ({"missing_keys": ()} if is_empty else {})


def _tensor(constant: Constant) -> Tensor:
    """Read a vector or a scalar now, and leave anything larger in its file."""
    if len(constant.type.shape) <= 1:
        return constant.load()
    return Deferred(torch.empty(constant.type.shape, dtype=constant.type.dtype, device="meta"), constant.load)


def _stored(config: Any, source: Source) -> dict[str, Constant]:
    if getattr(config, "transformers_weights", None) or source.fetch("adapter_config.json"):
        raise QCompileError("it has an adapter, or names a file of weights of its own")
    if (first := next(filter(None, (source.fetch(name) for name in WEIGHT_FILES)), None)) is None:
        raise QCompileError("it has no file of weights")
    for shard in shard_names(first.name, read_json(first)) if first.suffix == ".json" else ():
        source.fetch(shard)
    tensors = Tensors(first.parent, str, first.name)
    return {name: tensors.take(name) for name in tensors.left()}


def _zeros(cls: Any, config: Any) -> dict[str, Constant]:
    with torch.device("meta"):
        model = from_config(cls, config)
    parameters = dict(model.named_parameters())  # of tied parameters, this lists only the first
    return {
        name: Constant(Constant.of(x).type, partial(torch.zeros, x.shape, dtype=x.dtype))
        for name, x in parameters.items()
    }
