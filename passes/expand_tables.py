"""Run each layer on a tiered table as layers on its two "int" parts, for which every generator has kernels.

The table is `W = (high + low) H S + mean`, for the Hadamard matrix `H` and the column scales `S`. So a lookup is those
steps on the rows of `high` and `low`. With `z = x S H`, a head is `x W' = z high' + z low' + z (mean S^-1 H)'`, where
`low` has only the likely rows, and the last term is one number for each token.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir.encodings import PackedWeight, TieredEncoding
from qcompile.ir.encodings.base import Tensors
from qcompile.ir.encodings.tiered import BLOCK, to_rotated
from qcompile.ir.nodes import args_of, cast, insert, insert_constant, layer_name, remove_dead, replace_node, weight_of
from qcompile.ir.ops import add_terms, aten, qc
from qcompile.ir.program import Constant, Program, TensorType, constant_of, type_of
from qcompile.ir.variants import LOOKUP
from qcompile.passes.lower import Lowering


@dataclass(frozen=True)
class Parts:
    """A tiered table's two weights, and a function that gives its small tensors."""

    high: Constant
    low: Constant
    shared: Callable[[], Tensors]


_PARTS = WeakKeyDictionary[Constant, Parts]()  # so that all uses of a table, in any program, share its repacked parts


def parts_of(table: Constant) -> Parts:
    if table not in _PARTS:
        encoding, load, dtype = table.format, table.load, table.type.dtype  # the parts must not keep `table` alive
        assert isinstance(encoding, TieredEncoding)

        @functools.cache
        def shared() -> Tensors:
            tensors = load().tensors
            return {name: tensors[name].cpu().clone() for name in encoding.shared}

        high = Constant(table.type, lambda: encoding.high_part(load().tensors), encoding.high)
        low_type = TensorType((encoding.low.rows, encoding.columns), dtype)
        _PARTS[table] = Parts(high, Constant(low_type, lambda: encoding.low_part(load().tensors), encoding.low), shared)
    return _PARTS[table]


def with_parts(table: Constant, moved: Callable[[Constant], Constant]) -> Constant:
    """An equal table that is read from the `moved` copies of its parts, and holds nothing else but small tensors."""
    encoding, old = table.format, parts_of(table)
    assert isinstance(encoding, TieredEncoding)
    high, low, shared = moved(old.high), moved(old.low), old.shared()

    def load() -> PackedWeight:
        return encoding.joined(high.load(), low.load(), shared)

    _PARTS[new := replace(table, load=load)] = Parts(high, low, lambda: shared)
    return new


def expand_tables(program: Program, lowering: Lowering) -> None:
    for node in program.find(qc.linear.default, qc.embedding.default):
        if isinstance(constant_of(weight_of(node)).format, TieredEncoding):
            layer = _Layer(node, lowering.placement.dtype(type_of(node).dtype))
            replace_node(node, layer.head() if node.target is qc.linear.default else layer.lookup())
    remove_dead(program.graph)


class _Layer:
    """Inserts the nodes that take the place of one linear or lookup. `dtype` is the one that the device computes in."""

    def __init__(self, node: Node, dtype: torch.dtype) -> None:
        self._node, self._dtype, self._parts = node, dtype, parts_of(constant_of(weight_of(node)))
        self._high = insert_constant(node, weight_of(node).meta["name"], self._parts.high)
        self._low = insert_constant(node, f"{layer_name(node)}.likely", self._parts.low)
        (self._rows, self._columns), self._low_rows = self._parts.high.type.shape, self._parts.low.type.shape[0]

    def head(self) -> Node:
        (x, _, bias, order), result = args_of(self._node), type_of(self._node)
        x = self._call(qc.permute_channels.default, x, order, type=type_of(x)) if order else x
        scales = self._small("scales", (self._columns,), torch.float32, lambda shared: shared["column_scales"])
        z = self._call(aten.mul.Tensor, x, scales, type=type_of(x))
        z = self._call(qc.hadamard.default, z, BLOCK, type=type_of(x))
        mean = self._small("mean", (1, self._columns), self._dtype, _rotated_mean)
        high = self._call(qc.linear.default, z, self._high, bias, None)
        low = self._call(qc.linear.default, z, self._low, None, None, type=result.with_width(self._low_rows))
        shift = self._call(aten.linear.default, z, mean, None, type=result.with_width(1))
        return self._call(add_terms, high, low, shift, self._small("rows", (self._low_rows,), torch.int64, _rows))

    def lookup(self) -> Node:
        ids, _, dtype = args_of(self._node)
        ids = cast(self._node, ids, torch.int64)
        high = self._call(qc.embedding.default, ids, self._high, dtype)
        # That lookup refuses an index outside the table, except in a GPU's step, where it clamps as this does.
        within = self._call(aten.clamp.default, ids, 0, self._rows - 1, type=type_of(ids))
        places = self._small("places", (self._rows,), torch.int64, _places)
        place = self._call(aten.index.Tensor, places, [within], type=type_of(ids))
        both = self._call(aten.add.Tensor, high, self._call(qc.embedding.default, place, self._low, dtype))
        scales = self._small("scales", (self._columns,), self._dtype, lambda shared: shared["column_scales"])
        mean = self._small("mean", (self._columns,), self._dtype, lambda shared: shared["mean"])
        centred = self._call(aten.mul.Tensor, self._call(qc.hadamard.default, both, BLOCK), scales)
        result = self._call(aten.add.Tensor, centred, mean)
        result.meta[LOOKUP] = True
        return result

    def _call(self, target: Any, *args: Any, type: TensorType | None = None) -> Node:
        return insert(self._node, target, *args, type=type or type_of(self._node))

    def _small(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, of: Callable[[Tensors], Tensor]) -> Node:
        """A constant that is computed from the table's shared tensors, when it is first read."""
        shared = self._parts.shared
        constant = Constant(TensorType(shape, dtype), lambda: of(shared()))
        return insert_constant(self._node, f"{layer_name(self._node)}.{name}", constant)


def _rotated_mean(shared: Tensors) -> Tensor:
    return to_rotated(shared["mean"][None], shared["column_scales"])


def _rows(shared: Tensors) -> Tensor:
    """The table's row for each row of `low`. The last of those is all zeros, so it may go anywhere."""
    return torch.from_numpy(np.append(shared["likely"].numpy().nonzero()[0], 0).astype(np.int64))


def _places(shared: Tensors) -> Tensor:
    """The row of `low` for each row of the table."""
    counts = (likely := shared["likely"].numpy()).cumsum(dtype=np.int64)  # torch would first wake its threads
    return torch.from_numpy(np.where(likely, counts - 1, counts[-1]))
