"""The loss for learned rotations: pools of rows that are rotated and rounded, weighted by their effect on the output.

Small independent errors add `sum(|g|^2 |e|^2 / width)` to the loss, up to a factor, where `g` is the gradient at a row
and `e` its error. No rotation changes `|g|`, so that is measured once. A step then needs only the rows, and its
gradient lacks the noise of the whole loss's own, which on 512 tokens drowns the signal and makes the model worse.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from qcompile.algorithms.cayley import DenseRotation
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import simulated
from qcompile.calibration.distillation import Distillation, precompute
from qcompile.calibration.teacher import Teacher
from qcompile.ir import ops
from qcompile.ir.layers import unrounded
from qcompile.ir.nodes import args_of, insert, is_call
from qcompile.ir.ops import qc
from qcompile.ir.program import Constant, Program, shape_of, type_of
from qcompile.ir.rounding import LEAST
from qcompile.passes.analysis import Space
from qcompile.passes.basis import along
from qcompile.system.progress import track

_MINIBATCHES = 8  # that are measured
_FLOATS = 1 << 28  # of activations that are kept, and of weights
_CAP = 4.0  # no row counts for more than this many times the mean of its place

Rounder = Grid | tuple[int, int, float] | int
"""A weight's grid, an activation's `Rounding`, or a cache's bits."""


@dataclass(frozen=True, eq=False)
class Pool:
    """Rows that one rotation turns on the same channels, and that are rounded alike."""

    rotation: DenseRotation
    index: Tensor  # as a port's
    rounder: Rounder
    rows: Tensor  # of length 1, before the rotation
    costs: Tensor

    def error(self, count: int, generator: torch.Generator, device: torch.device) -> Tensor:
        """An estimate of the pool's part of the loss, from `count` rows."""
        drawn = torch.multinomial(self.costs, count, replacement=True, generator=generator)
        x = along(-1, self.index, self.rotation)(self.rows[drawn].to(device))
        if isinstance(self.rounder, Grid):
            return (simulated(x, self.rounder) - x).square().sum() * (self.costs.sum() / count)
        if isinstance(self.rounder, int):
            rounded, groups = ops.round_cache(x.detach(), self.rounder), x - x.mean(1, keepdim=True)
        else:
            rounded, size = ops.round_activations(x.detach(), *self.rounder), self.rounder[1]
            groups = F.pad(x, (0, -x.shape[1] % size)).view(-1, size)
        # A step follows a group's extreme, but lowering these rows' own extremes does little for other text's. So the
        # gradient is that of the 4-norm.
        smooth = groups.square().square().sum(1).clamp(min=LEAST).sqrt().sum()
        return smooth * ((rounded - x).square().sum() / smooth).detach() * (self.costs.sum() / count)


@dataclass(eq=False)
class _Place:
    """An input of some linears, or an attention's values."""

    rotation: DenseRotation
    index: Tensor
    rounder: Rounder | None
    readers: list[Node] = field(default_factory=list)  # whose first argument it is
    weights: list[tuple[Constant, Grid]] = field(default_factory=list)
    rows: list[Tensor] = field(default_factory=list)
    costs: list[Tensor] = field(default_factory=list)


def measure(
    student: Program,
    spaces: Mapping[DenseRotation, Space],
    weights: Mapping[Node, tuple[Constant, Grid]],
    distillation: Distillation,
) -> list[Pool]:
    """Measure the pools, which destroys `student`. `weights` are the float ones whose rounding it simulates."""
    places = [place for rotation, space in spaces.items() for place in _places(rotation, space, weights)]
    owners: list[_Place] = []
    values: list[Tensor] = []

    def probe(x: Tensor, number: int) -> Tensor:
        owners.append(places[number])
        values.append(x.view_as(x) if x.requires_grad else x.clone().requires_grad_())
        return values[-1]

    for number, place in enumerate(places):
        first = min(place.readers)
        source = args_of(first)[0]
        node = insert(first, probe, source, number, type=type_of(source))
        for reader in place.readers:
            reader.update_arg(0, node)
    precompute(student)
    minibatches = distillation.minibatches[:: -(-len(distillation.minibatches) // _MINIBATCHES)]
    for minibatch in track(minibatches, "Measuring what rounding costs"):
        gradients = Teacher(distillation.original, minibatch, distillation.device).gradients(student, values)
        stride = -(-sum(map(torch.numel, values)) * len(minibatches) // _FLOATS)
        for place, x, gradient in zip(owners, values, gradients, strict=True):
            x, gradient = (part.detach().flatten(0, -2)[::stride].cpu() for part in (x, gradient))
            place.costs.append((gradient.square().mean(1) * x.square().sum(1)).nan_to_num(0.0, 0.0))
            place.rows += [F.normalize(x).nan_to_num()] if place.rounder else []
        owners.clear()
        values.clear()
    return _pools(places)


def _places(rotation: DenseRotation, space: Space, weights: Mapping[Node, tuple[Constant, Grid]]) -> list[_Place]:
    found: dict[Node, _Place] = {}
    for port in space.readers:
        x = args_of(port.node)[0]
        if (rounding := unrounded(x)[1]) or port.node in weights:
            place = found.setdefault(x, _Place(rotation, port.index, rounding))
            place.readers = [x] if rounding else [*place.readers, port.node]
            place.weights += [weights[port.node]] if port.node in weights else []
    for v in (args_of(attention)[2] for attention in space.passes(qc.attention.default)):
        if is_call(v, qc.round_cache.default) and shape_of(v)[-1] == space.width:
            found[v] = _Place(rotation, torch.arange(space.width).view(1, 1, -1), args_of(v)[1], [v])
    return list(found.values())


def _pools(places: list[_Place]) -> list[Pool]:
    """Group rows into pools. A weight's rows split its input's cost among them, in proportion to their energy."""
    alike: dict[Hashable, list[tuple[_Place, Rounder, Tensor, Tensor]]] = defaultdict(list)
    stride = -(-sum(weight.numel for place in places for weight, _ in place.weights) // _FLOATS)
    for place in places:
        costs = torch.cat(place.costs)
        if not costs.any():
            continue
        matrices = [(grid, weight.float().flatten(0, -2)[::stride]) for weight, grid in place.weights]
        size = sum(rows.square().sum() for _, rows in matrices)
        parts: list[tuple[Rounder, Tensor, Tensor]] = [
            (grid, F.normalize(rows), rows.square().sum(1) * (costs.sum() / size)) for grid, rows in matrices if size
        ]
        if place.rounder:
            capped = costs.clamp(max=_CAP * costs.mean())
            parts.append((place.rounder, torch.cat(place.rows), capped * (costs.sum() / capped.sum())))
        place.rows.clear()
        for rounder, rows, shares in parts:
            rows = along(-1, place.index, functools.partial(_undone, place.rotation))(rows)
            key = place.rotation, place.index.numpy().tobytes(), rounder, rows.shape[1]
            alike[key].append((place, rounder, rows, shares))
    pools = []
    while alike:
        (place, *_), (rounder, *_), all_rows, all_costs = zip(*alike.popitem()[1], strict=True)
        pools.append(Pool(place.rotation, place.index, rounder, torch.cat(all_rows), torch.cat(all_costs)))
    return [pool for pool in pools if pool.costs.any()]


def _undone(rotation: DenseRotation, x: Tensor) -> Tensor:
    return x @ rotation.matrix.T.to(x)
