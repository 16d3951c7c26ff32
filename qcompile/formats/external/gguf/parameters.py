"""Put a parameter together from a GGUF file's tensors, packed or in float, when it is read."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.gguf.file import GgufTensor
from qcompile.formats.external.gguf.layout import Layout
from qcompile.formats.external.reading import with_finite_scales
from qcompile.ir.basis import Basis
from qcompile.ir.encodings import IntEncoding, PackedWeight, ScalarEncoding, Zero
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.program import Constant, TensorType


@dataclass(frozen=True)
class Piece:
    """A tensor, or some of its rows."""

    name: str
    tensor: GgufTensor
    rows: slice = field(default_factory=lambda: slice(None))


@dataclass(frozen=True, eq=False)
class Parameter:
    layout: Layout
    pieces: Mapping[str, Piece]  # for each of the layout's parts

    def floats(self, dtype: torch.dtype) -> Constant:
        """The parameter in float. Where it is a packed layer, this is never read."""
        basis = Basis() if len(self.layout.shape) == 2 else None
        return Constant(TensorType(self.layout.shape, dtype), self._floats, basis=basis)

    def _floats(self) -> Tensor:
        layout, parts = self.layout, []
        for name, piece in self.pieces.items():
            values = piece.tensor.floats()[piece.rows]
            parts.append((values.mT if layout.is_turned(name) else values).reshape(-1, layout.width))
        matrix, order = torch.cat(parts) if parts[1:] else parts[0], self._order()
        value = layout.from_matrix(matrix if order is None else matrix[order])
        if value.max().isnan():
            raise QCompileError(f"The checkpoint's tensor {' or '.join(self.pieces)} holds a NaN. Download it again.")
        return value

    def _order(self) -> Tensor | None:
        """Where each of the parameter's rows is, with the pieces under each other. `None` if in its own place."""
        rows = torch.cat([x.flatten() for x in self.layout.parts().values()])
        return None if torch.equal(rows, torch.arange(len(rows))) else rows.argsort()

    @functools.cached_property
    def _encodings(self) -> set[ScalarEncoding] | None:
        """The pieces' encodings, with no rows. `None` if the codes cannot be kept."""
        encodings = [piece.tensor.encoding for piece in self.pieces.values()]
        if not all(encodings) or any(map(self.layout.is_turned, self.pieces)):
            return None
        return {replace(x, rows=0) for x in encodings if x}

    @functools.cached_property
    def layer(self) -> QuantizedLayer | None:
        """The parameter as a packed layer, if all its pieces are packed."""
        if not self._encodings:
            return None
        rows, columns = sum(x.numel() for x in self.layout.parts("meta").values()), self.layout.columns()
        stored = replace(_common(self._encodings), rows=rows)
        load = functools.partial(self._packed, stored)
        weight = Constant(TensorType((rows, stored.columns), torch.float32), load, stored)
        layer = QuantizedLayer(weight, None if columns is None else Constant.of(columns.int()))
        return with_finite_scales(" or ".join(self.pieces), layer)

    def _packed(self, stored: ScalarEncoding) -> PackedWeight:
        parts = [_in(stored, piece.tensor.packed(piece.rows)) for piece in self.pieces.values()]
        whole, order = stored.stack(parts) if parts[1:] else parts[0], self._order()
        return whole if order is None else whole[order]

    def problem(self, is_layer: bool) -> str | None:
        """Why the parameter takes more memory than in the file, if it does."""
        kinds = " and ".join(dict.fromkeys(piece.tensor.kind.name for piece in self.pieces.values()))
        if not any(piece.tensor.encoding for piece in self.pieces.values()):
            return None
        if not (is_layer and self._encodings):
            return f"no kernel takes its {kinds} as the file lays it out, so it is dequantized"
        if len(self._encodings) > 1:
            return f"its parts have the types {kinds}, so it is held exactly in {_common(self._encodings).describe()}"
        return None


def _common(encodings: set[ScalarEncoding]) -> ScalarEncoding:
    """An encoding that holds the weights of all these exactly."""
    first, *others = encodings
    if not others:
        return first
    bits = max(x.bits if _whole_levels(x)[0].diff().eq(1).all() else 8 for x in encodings)
    return IntEncoding(0, first.columns, bits, min(x.group_size for x in encodings), Zero.OFFSET, torch.float32)


def _whole_levels(stored: ScalarEncoding) -> tuple[Tensor, float]:
    """Each code's level as a whole number of steps, and the step. FP4's levels are halves."""
    levels = stored.level(torch.arange(2**stored.bits, dtype=torch.uint8)).float()
    step = 0.5 if levels.frac().any() else 1.0
    return levels / step, step


def _in(wanted: ScalarEncoding, weight: PackedWeight) -> PackedWeight:
    """Restate a weight in the encoding that `_common` gave."""
    stored = weight.encoding
    if (wanted := replace(wanted, rows=stored.rows)) == stored:
        return weight
    assert isinstance(stored, ScalarEncoding)
    (codes, scales, zeros), (levels, step) = stored.unpack(weight.tensors), _whole_levels(stored)
    scales, lowest = scales.float(), levels.min()
    offsets = (zeros if stored.zero is Zero.OFFSET else zeros * scales) - lowest * step * scales
    scales, offsets = (x.repeat_interleave(stored.group_size // wanted.group_size, 1) for x in (scales * step, offsets))
    return wanted.pack((levels - lowest).byte()[codes.int()], scales, offsets)
