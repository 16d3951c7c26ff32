"""Convert FP8 and FP4 layers to and from the tensors that every format has for them, under one name or another."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import encoding_of, packed_layer, unpack
from qcompile.formats.external.sites import Site
from qcompile.formats.pretrained.tensors import FLOATS, Tensors
from qcompile.ir.encodings import Fp8Encoding, Mxfp4Encoding, Nvfp4Encoding, PackedWeight
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.program import Constant

FP8 = torch.float8_e4m3fn
_POWERS = (torch.uint8, torch.float8_e8m0fnu)  # both hold the exponent of a power of two, plus 127


class Block(NamedTuple):
    """The rows and columns that share an FP8 scale. 0 stands for all of them."""

    rows: int
    columns: int

    @classmethod
    def of(cls, stored: Fp8Encoding) -> Self:
        """A weight's block. One that is cut short by a narrow layer is stated as a square, like those of the others."""
        if stored.groups > 1:
            return cls(stored.group_rows, stored.group_size)
        return cls(stored.group_rows, max(stored.columns, stored.group_rows) if stored.group_rows > 1 else 0)


PER_TENSOR, PER_ROW = Block(0, 0), Block(1, 0)


def read_fp8(tensors: Tensors, name: str, site: Site, scale: str, block: Block) -> QuantizedLayer:
    """Take a layer's weight, and the tensor `name + scale`, which has one value for each block."""
    *stack, rows = _leading_axes(site)
    height, width = block.rows or rows, block.columns or site.columns
    shape, grid = (rows, site.columns), (-(-rows // height), -(-site.columns // width))
    key = name if stack else f"{name}.weight"
    step = -1 if stack and (site.is_transposed or tensors.take(key).type.shape[1:] == shape[::-1] != shape) else 1
    codes = tensors.take(key, (*stack, *shape[::step]), [FP8])
    scales = _take_squeezed(tensors, name + scale, (*stack, *grid[::step]), (*FLOATS, *_POWERS))
    is_power = scales.type.dtype in _POWERS
    form = Fp8Encoding.of(site.rows, site.columns, width, block.rows, torch.bfloat16 if is_power else scales.type.dtype)

    def load() -> PackedWeight:
        values = scales.load().view(torch.float8_e8m0fnu).float() if is_power else scales.load()
        parts = _without_nan(codes, 0x7F, name, "code"), values.reshape(*stack, *grid[::step])
        packed, values = (x.mT if step < 0 else x for x in parts)
        return form.with_codes(packed.flatten(0, -2), values[..., torch.arange(rows) // height, :].flatten(0, -2))

    return packed_layer(form, load)


def read_nvfp4(tensors: Tensors, name: str, site: Site, codes: str, unit: str, *, divides: bool) -> QuantizedLayer:
    """Take `name + codes`, the layer's `weight_scale`, and `name + unit`, which multiplies or divides those scales."""
    form = Nvfp4Encoding.of(site.rows, site.columns)
    packed = tensors.take(name + codes, form.tensor_types()["codes"][0], [torch.uint8])
    scales = tensors.take(f"{name}.weight_scale", (site.rows, form.groups), [FP8])
    whole = _take_squeezed(tensors, name + unit, (), FLOATS)

    def load() -> PackedWeight:
        if not (value := whole.float().reshape(1, 1)).isfinite():
            raise QCompileError(f"The checkpoint's tensor {name}{unit} is not finite. Download it again.")
        units = (value.reciprocal() if divides else value).repeat(site.rows, 1)
        scale_codes = _without_nan(scales, 0x7F, name, "scale")
        return PackedWeight(form, {"codes": packed.load(), "scale_codes": scale_codes, "units": units})

    return packed_layer(form, load)


def read_mxfp4(tensors: Tensors, name: str, site: Site, codes: str, scale: str) -> QuantizedLayer:
    """Take the tensors `name + codes` and `name + scale`. The codes may have an axis for the groups."""
    form, rows = Mxfp4Encoding.of(site.rows, site.columns), _leading_axes(site)
    has_groups = len(tensors.take(name + codes).type.shape) > len(rows) + 1 and not site.columns % form.group_size
    pairs = (form.groups, form.group_size // 2) if has_groups else form.tensor_types()["codes"][0][1:]
    packed = tensors.take(name + codes, (*rows, *pairs), (torch.uint8, torch.int8))
    scales = tensors.take(name + scale, (*rows, form.groups), _POWERS)

    def load() -> PackedWeight:
        parts = {"codes": packed.load().view(torch.uint8), "scale_codes": _without_nan(scales, 0xFF, name, "scale")}
        return PackedWeight(form, {key: x.reshape(site.rows, -1) for key, x in parts.items()})

    return packed_layer(form, load)


def _leading_axes(site: Site) -> tuple[int, ...]:
    return (site.experts, site.rows // site.experts) if site.experts else (site.rows,)


def _take_squeezed(tensors: Tensors, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Constant:
    """Take a tensor whose shape may differ from `shape` in axes of length 1, on which the formats disagree."""
    found = tensors.take(name).type.shape
    is_alike = [size for size in found if size != 1] == [size for size in shape if size != 1]
    return tensors.take(name, None if is_alike else shape, dtypes)


def _without_nan(stored: Constant, nan: int, name: str, what: str) -> Tensor:
    """Load floats of one byte as uint8. `nan` has the bits that are all set in their NaN."""
    values = stored.load().view(torch.uint8)
    if (values & nan).max() == nan:
        raise QCompileError(f"The checkpoint's layer {name} has a {what} that is NaN. Download it again.")
    return values


def fp8_tensors(layer: QuantizedLayer, name: str) -> tuple[Tensor, Tensor]:
    """Return an FP8 layer's codes, and one scale for each of its blocks."""
    stored, (codes, scales, _) = encoding_of(layer), unpack(layer)
    assert isinstance(stored, Fp8Encoding)
    return codes.view(FP8), shared_scales(scales, stored.group_rows or stored.rows, name)


def shared_scales(scales: Tensor, height: int, name: str) -> Tensor:
    """Return one row of `scales` for each `height` rows, or refuse if those differ."""
    first = scales[::height]
    if not torch.equal(first[torch.arange(len(scales)) // height], scales):
        raise QCompileError(
            f"{name} has different scales in rows for which the format stores one. Compile the float model with "
            "target= set to this format, or export to 'dense'"
        )
    return first
