"""Check that a model's weights are finite, and compute their checksum."""

import zlib
from collections.abc import Collection

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.nodes import layers_of, weight_of
from qcompile.ir.program import Constant, Program, constant_of


def matrices_of(program: Program) -> set[Constant]:
    return {constant_of(weight_of(node)) for node in layers_of(program)}


def check_weights(program: Program, known: Collection[Constant] = ()) -> None:
    """Refuse a NaN in any constant or an infinity in a matrix, before a pass spreads it. Skips those in `known`."""
    matrices = matrices_of(program)
    for constant, name in program.constants().items():
        if constant.format is None and constant.numel and constant not in known:
            finite(constant.load(), name, allow_infinity=constant not in matrices)


def check_weight(constant: Constant, name: str, checksum: int, *, is_matrix: bool) -> int:
    """Check one constant as `check_weights` does, and return `checksum` updated with its bytes."""
    return checksum_of(finite(constant.load(), name, allow_infinity=not is_matrix), checksum)


def checksum_of(value: Tensor, start: int = 0) -> int:
    value = value.mT if value.ndim > 1 and value.mT.is_contiguous() else value  # which saves a copy
    flat = value.detach().cpu().resolve_conj().contiguous().view(-1)
    return zlib.crc32(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data, start)


def finite(value: Tensor, name: str, *, allow_infinity: bool = False) -> Tensor:
    if not value.is_floating_point():
        return value
    extremes = torch.stack(value.aminmax())
    if extremes.isnan().any() or not (allow_infinity or extremes.isfinite().all()):
        kind = "NaN" if extremes.isnan().any() else "an infinity"
        raise QCompileError(f"The tensor {name} holds {kind}, and cannot be quantized. Check the source checkpoint.")
    return value
