"""Run a program once, in order, over all calibration batches, pausing wherever the caller wants to look.

Only values that a later pause needs are computed, and each is dropped after its last use. So working memory depends on
the number of tokens and the model's width, and not on its depth or its vocabulary.
"""

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.calibration.batch import Batch
from qcompile.calibration.ranks import ALONE, Ranks
from qcompile.calibration.split import share_of
from qcompile.calibration.statistics import second_moments
from qcompile.ir.interpreter import CPU, Placement, call
from qcompile.ir.nodes import is_layer, reachable
from qcompile.ir.ops import FLOAT_PRODUCTS, PRODUCTS
from qcompile.ir.patches import Ungathered
from qcompile.ir.program import Constant, Program, constant_of, is_constant, shape_of, type_of

_PATCHES = 1 << 26  # elements of a convolution's patches that are read, over all batches; more are sampled


class Walk:
    """A partial run of a program on every batch, which `read` advances. It never changes the graph.

    Args:
        stops: the nodes that the caller will `read`. A node that will be read twice is listed twice.
    """

    def __init__(
        self, program: Program, batches: Sequence[Batch], stops: Iterable[Node], device: torch.device = CPU
    ) -> None:
        self._placement = Placement.in_float32(program, device)
        self._inputs = program.inputs
        self._batches = batches
        self._position = {node: index for index, node in enumerate(program.graph.nodes)}
        self._done = set(self._inputs)
        self._values = [dict(zip(self._inputs, map(self._placement, batch.inputs), strict=True)) for batch in batches]
        self._substitutes: dict[Constant, Constant] = {}
        self._waiting = Counter(iter(stops))  # the reads and the users that each value is kept for
        self._waiting.update(used for node in self._pending(list(self._waiting)) for used in node.all_input_nodes)

    def substitute(self, constant: Constant, by: Constant) -> None:
        """Use `by` in place of `constant` in every node that has not run yet."""
        self._substitutes[constant] = by

    @torch.no_grad()
    def read(self, node: Node, *, has_width: bool = True) -> list[Tensor]:
        """Run up to `node`, and return each batch's values without padding: `[tokens, width]`, or `[tokens, 1]`."""
        for segment in _segments(self._pending([node])):
            self._run(segment)
        found = [self._load(node) if is_constant(node) else values[node] for values in self._values]
        for dead in self._release([node]):
            for values in self._values:
                del values[dead]
        if not self._batches:  # a rank may have none
            width = shape_of(node)[-1] if has_width else 1
            return [self._placement(torch.empty(0, width, dtype=type_of(node).dtype))]
        if isinstance(found[0], Ungathered):
            count = max(1, _PATCHES // shape_of(node)[-1] // len(found))
            found = [patches.sample(x, count) for patches, x in found]
        found = found if has_width else [value[..., None] for value in found]
        return [self._real_tokens(node, value, batch) for value, batch in zip(found, self._batches, strict=True)]

    def firsts(self, rows: Sequence[Tensor]) -> Tensor:
        """Each sequence's first token, from what `read` gave. Rows that do not divide into sequences have none."""
        found = [rows[0][:0]]
        for tokens, batch in zip(rows, self._batches, strict=False):
            count = len(batch.inputs[0]) if batch.inputs and batch.inputs[0].ndim else 0
            if batch.mask is not None and len(tokens) == batch.mask.sum():
                lengths = batch.mask.sum(1).to(tokens.device)
                found.append(tokens[(lengths.cumsum(0) - lengths)[lengths > 1]])
            elif 0 < count < len(tokens) and len(tokens) % count == 0:
                found.append(tokens[:: len(tokens) // count])
        return torch.cat(found)

    def _pending(self, targets: list[Node]) -> list[Node]:
        """The nodes that must still run to compute `targets`, in the graph's order."""
        needed = reachable(targets, lambda node: () if node in self._done else node.all_input_nodes) - self._done
        return sorted((node for node in needed if not is_constant(node)), key=self._position.__getitem__)

    def _run(self, segment: list[Node]) -> None:
        """Run a segment one batch at a time, so that its intermediate values are never held for all batches."""
        operands = (used for node in segment for used in node.all_input_nodes)
        constants = {used: self._load(used) for used in operands if is_constant(used)}
        last_uses = [self._release(node.all_input_nodes) for node in segment]
        for values in self._values:
            known = ChainMap(values, constants)
            for node, dead in zip(segment, last_uses, strict=True):
                values[node] = call(node, known.__getitem__, self._placement)
                for used in dead:
                    del values[used]
        self._done.update(segment)

    def _load(self, node: Node) -> Any:
        constant = constant_of(node)
        return self._placement(self._substitutes.get(constant, constant).load())

    def _release(self, nodes: list[Node]) -> list[Node]:
        """Count one use of each node, and return those that have no use left."""
        self._waiting.subtract(nodes)
        return [node for node in nodes if not self._waiting[node] and not is_constant(node)]

    def _real_tokens(self, node: Node, value: Tensor, batch: Batch) -> Tensor:
        value = torch.atleast_2d(value)
        if batch.mask is None or batch.mask.all():
            return value.flatten(0, -2)
        mask, sizes = batch.mask.to(value.device), value.shape[:-1]
        pairs = [(i, j) for i, j in itertools.permutations(range(len(sizes)), 2) if (sizes[i], sizes[j]) == mask.shape]
        if pairs:
            # Where sizes coincide, as with as many heads as rows, the symbolic shapes tell the axes apart.
            shape = shape_of(node)
            given = zip(self._inputs, batch.inputs, strict=True)
            tokens = [shape_of(source)[:2] for source, x in given if x.shape[:2] == mask.shape]
            axes = max(pairs, key=lambda pair: (shape[pair[0]], shape[pair[1]]) in tokens)
            return value.movedim(axes, (0, 1))[mask].flatten(0, -2)
        if mask.numel() in sizes:
            return value.movedim(sizes.index(mask.numel()), 0)[mask.flatten()].flatten(0, -2)
        return value.flatten(0, -2)  # its rows are not tokens: a pooled vector, say


def _segments(nodes: list[Node]) -> Iterator[list[Node]]:
    """Split `nodes` before each linear whose input the segment computes, so that each loads few weights."""
    segment: dict[Node, None] = {}
    for node in nodes:
        if node.target in PRODUCTS and node.args[0] in segment:
            yield list(segment)
            segment = {}
        segment[node] = None
    yield list(segment)


def float_linears(program: Program) -> list[Node]:
    """The linears and experts that have a float constant for a weight, in order."""
    return [node for node in program.find(*FLOAT_PRODUCTS) if is_layer(node)]


def siblings(linears: Iterable[Node]) -> dict[Node, list[Node]]:
    """Group `linears` by the input that they share, in an order in which a walk can stop at those inputs."""
    found: dict[Node, list[Node]] = {}
    for linear in linears:
        found.setdefault(linear.all_input_nodes[0], []).append(linear)
    return found


def input_moments(
    program: Program, batches: Sequence[Batch], device: torch.device = CPU, ranks: Ranks = ALONE
) -> dict[Node, Tensor]:
    """`E[x^2] [K]` of each float linear's input, on the CPU, with outsized tokens capped."""
    readers = siblings(float_linears(program))
    walk = Walk(program, share_of(batches, program.signature, ranks), readers, device)
    moments: dict[Node, Tensor] = {}
    for x, linears in readers.items():
        moments |= dict.fromkeys(linears, second_moments(walk.read(x), ranks).cpu())
    return moments
