"""Give a checkpoint's tensors the shapes that a reader takes: the model's own for floats, and pieces for experts."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor

from qcompile.errors import QCompileError, first_line
from qcompile.formats.external.names import Names
from qcompile.formats.pretrained.tensors import Tensors
from qcompile.ir.program import Constant
from qcompile.report import some
from qcompile.system.transformers_private import Conversions


def unstack(tensors: Tensors, names: Names, stack: str) -> None:
    """Replace the tensors of a packed stack, which have an axis for its experts, by those of its pieces.

    llm-compressor concatenates every tensor of an expert's gate with that of its up, even the two shapes.
    """
    parts = {name: name[len(stack) + 1 :] or "weight" for name in tensors.left() if f"{name}.".startswith(f"{stack}.")}
    count = len(names.state[names.parameter_of(stack)])
    shapes = {name: tensors.take(name).type.shape for name in parts}
    sizes = {name: shape[1] for name, shape in shapes.items() if shape[0:1] == (count,) and shape[1:2] > (1,)}
    is_halved = all(size % 2 == 0 and (parts[name], size) != ("weight_shape", 2) for name, size in sizes.items())
    cuts = names.cuts(stack)
    cut = next((x for x in cuts if x[0].roles == 1 + is_halved), None) or next(x for x in cuts if x[0].roles == 1)
    views = {}
    for piece in cut:
        for name, part in parts.items():
            index: tuple[int | slice, ...] = (piece.expert,) if shapes[name][:1] == (count,) else ()
            if name in sizes:
                rows = sizes[name] // piece.roles
                index += (slice(piece.role * rows, (piece.role + 1) * rows),)
            views[f"{piece.name}.{part}"] = tensors.part(name, index)
    tensors.exchange(parts, views)


def convert_floats(tensors: Tensors, names: Names, keys: Collection[str]) -> None:
    """Join, split or transpose these tensors as `from_pretrained` does, where it does."""
    for group in names.conversions.groups(keys):
        stored = {key: tensors.take(key) for key in group}
        empty = {key: torch.empty(x.type.shape, dtype=x.type.dtype, device="meta") for key, x in stored.items()}
        try:
            results = names.conversions.converted(empty)
        except (RuntimeError, ValueError, IndexError) as error:
            raise QCompileError(f"{some('tensor', group)} cannot be converted: {first_line(error):.200}") from error
        load = functools.partial(_converted, names.conversions, stored)
        new = {name: Constant(Constant.of(x).type, functools.partial(load, name)) for name, x in results.items()}
        tensors.exchange(group, new)


def _converted(conversions: Conversions, stored: dict[str, Constant], name: str) -> Tensor:
    return conversions.converted({key: x.load() for key, x in stored.items()})[name]
