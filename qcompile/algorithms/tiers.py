"""Quantize an embedding table or a head to a `TieredEncoding`.

An error `e_k` in the head's row `k` adds a KL of about `c_k e_k H e_k' / 2`, with `c_k = mean(p_k (1 - p_k))` for that
token's probability (Cavalcanti and Wilson's SoftWater). A few tokens have most of the `c_k`, and get more bits.
The mean row is kept apart, and what is left is evened out by column scales and a Hadamard transform.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from qcompile.algorithms.gptq import ActOrder, gptq
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.ir.encodings import GroupedEncoding, PackedWeight, TieredEncoding
from qcompile.ir.encodings.bits import pack_bits, packed_bytes
from qcompile.ir.encodings.tiered import BLOCK, to_rotated
from qcompile.ir.hadamard import hadamard
from qcompile.ir.interpreter import product

_GROUP = 64
_LOW_BITS = {2: 4, 3: 3, 4: 3, 5: 2, 6: 2}  # by the bits that every row has
_DAMPING = 0.3  # far more than a layer's: the head must serve other kinds of text, and a tied table is also looked up
_CLIPPED_BITS = 4  # with more, plain rounding's search for each group's range is not worth its time
_LEAST_SPREAD = 0.05  # of a column, over the mean spread
_POSITIONS = 256  # whose logits are held at a time
_SLAB = 1 << 24  # weights that are held in float32 at a time


def encoding_for(rows: int, columns: int, bits: float) -> TieredEncoding:
    """The encoding with about `bits` bits a weight, from 2.5 to 7. What whole bits leave goes to the likely rows."""
    high = int(bits - 16 / _GROUP)
    plain = TieredEncoding(rows, columns, high, min(_GROUP, columns), _LOW_BITS[high], 0)
    count = int(bits * rows * columns / 8 - plain.nbytes) // packed_bytes(columns, plain.low_bits)
    return replace(plain, likely_rows=min(max(count, 0), rows))


@dataclass(frozen=True)
class Table:
    """A float table `[N, K]`, with the change of basis that evens it out. Only slabs of it are ever in float32."""

    weight: Tensor
    mean: Tensor  # [K]
    column_scales: Tensor  # [K]: each column's spread, with a random sign

    @classmethod
    def of(cls, weight: Tensor, seed: int = 0) -> Self:
        mean = torch.stack([slab.sum(0) for slab in _slabs(weight)]).sum(0) / len(weight)
        spread = torch.stack([(slab - mean).norm(dim=0) for slab in _slabs(weight)]).norm(dim=0) / len(weight) ** 0.5
        spread = spread.clamp(min=_LEAST_SPREAD * spread.mean())
        signs = torch.randint(2, mean.shape, generator=torch.Generator().manual_seed(seed), device="cpu") * 2 - 1
        return cls(weight, mean, spread.where(spread > 0, 1.0) * signs.to(mean))

    def rotated_hessian(self, hessian: Tensor) -> Tensor:
        """The damped Hessian of the inputs that the stored codes are multiplied by."""
        scaled = hessian * self.column_scales * self.column_scales[:, None]
        rotated = hadamard(hadamard(scaled, BLOCK).T, BLOCK)
        return rotated.diagonal_scatter(rotated.diagonal() + _DAMPING * rotated.diagonal().mean())

    def sensitivities(self, inputs: Tensor, finish: Callable[[Tensor], Tensor]) -> Tensor:
        """`[N]`: the sum of `p (1 - p)` over `inputs [T, K]`. `finish` turns their products into logits."""
        total = self.mean.new_zeros(len(self.weight))
        for x in inputs.split(_POSITIONS) if len(inputs) else ():
            p = finish(torch.cat([product(x, slab) for slab in _slabs(self.weight)], 1)).softmax(-1)
            total += p.addcmul_(p, p, value=-1).nansum(0)
        return total

    def energies(self) -> Tensor:
        """`[N]`: each row's mean square in the stored basis, to which its squared error is in proportion."""
        return torch.cat([((slab - self.mean) / self.column_scales).square_().mean(1) for slab in _slabs(self.weight)])


def _slabs(weight: Tensor) -> Iterator[Tensor]:
    return (slab.float() for slab in weight.split(max(1, _SLAB // weight.shape[1])))


def prior(count: int, foreign: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """`priorities` with nothing measured."""
    zipf = 1 / torch.arange(1, count + 1, dtype=torch.float32, device=device)
    total = zipf.clone()
    for ids in foreign:
        ranking = torch.tensor([index for index in ids if index < count], dtype=torch.int64, device=device)
        total[ranking] += zipf[: len(ranking)]
    return total


def priorities(table: Table, sensitivities: Tensor | None, foreign: Sequence[Sequence[int]] = ()) -> Tensor:
    """`[N]`: how much each row deserves more bits.

    Calibration text is of one kind, so several rankings take turns, each by Zipf's law: the measured one; the token's
    number, since tokenizers number the frequent tokens of all their training text first; and each list of `foreign`
    tokens. A token of another script is rare in all text and frequent in its own.
    """
    total = prior(len(table.weight), foreign, table.weight.device)
    if sensitivities is not None:
        ranking = (sensitivities * table.energies()).argsort(descending=True, stable=True)
        total[ranking] += 1 / torch.arange(1, len(total) + 1, dtype=total.dtype, device=total.device)
    return total


def likely_rows(priority: Tensor, count: int) -> Tensor:
    return priority.argsort(descending=True, stable=True).argsort() < count


def tiered(table: Table, encoding: TieredEncoding, priority: Tensor, hessian: Tensor | None) -> PackedWeight:
    """Quantize a table, by GPTQ if it is a head whose inputs have the second moments `hessian [K, K]`."""
    likely = likely_rows(priority, encoding.likely_rows)
    rotated = None if hessian is None else table.rotated_hessian(hessian)
    tensors = {name: likely.new_empty(shape, dtype=dtype) for name, (shape, dtype) in encoding.tensor_types().items()}
    places = likely.cumsum(0) - 1
    for tier, low_bits in ((~likely, 0), (likely, encoding.low_bits)):
        grid = Grid(encoding.bits + low_bits, encoding.group_size, symmetric=True, scale_dtype=torch.float16)
        for rows in tier.nonzero()[:, 0].split(max(1, _SLAB // encoding.columns)) if tier.any() else ():
            codes, scales = _solved(table, rows, grid, rotated)
            tensors["codes"][rows] = pack_bits(codes >> low_bits, encoding.bits)
            tensors["scales"][rows] = (scales * 2**low_bits).half()
            if low_bits:
                tensors["low_codes"][places[rows]] = pack_bits(codes & (2**low_bits - 1), low_bits)
    shared = {"likely": likely.to(torch.uint8), "mean": table.mean, "column_scales": table.column_scales}
    return PackedWeight(encoding, tensors | shared)


def _solved(table: Table, rows: Tensor, grid: Grid, hessian: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes `[n, K]` and the scales `[n, G]` of some rows."""
    exact = to_rotated(table.weight[rows].float() - table.mean, table.column_scales)
    if hessian is None:
        packed = rtn(exact, grid, clip=grid.bits <= _CLIPPED_BITS)
    else:
        packed = gptq(exact, hessian, grid, ActOrder.STATIC, clip=True).weight
    assert isinstance(packed.encoding, GroupedEncoding)
    codes, scales, zeros = packed.encoding.unpack(packed.tensors)
    # A token is likely where the head's input points along its row. So an error in that direction, such as the
    # shrinking that clipping causes, costs the most, and each row is rescaled to have none.
    rounded = packed.encoding.scaled(codes.float(), scales, zeros)
    growth = torch.linalg.vecdot(exact, exact) / torch.linalg.vecdot(rounded, exact)
    return codes, scales * growth.where((growth > 0.5) & (growth < 2), 1.0)[:, None]
