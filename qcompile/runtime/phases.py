"""Generate with a model that computes differently once its text passes some length, as LongRoPE does.

Such a graph compares its highest position with a number. A *phase* is a range of that position in which no comparison
changes, and it has an ordinary step. A new phase changes the states of earlier tokens too, so the text is run again.
"""

from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.nodes import args_of, is_call, rewrite
from qcompile.ir.ops import aten
from qcompile.runtime.session import Session, Step

_FIRST_TRUE = {aten.gt.Scalar: 1, aten.ge.Scalar: 0}  # how far past the number that it is compared with


def with_phase(graph: fx.Graph, highest: int, device: torch.device) -> int | None:
    """Fix the comparisons as they are at this `highest` position. Gives the position where the next phase starts."""
    ends = []
    for node in list(graph.nodes):
        if (start := _turning_point(node, graph.find_nodes(op="placeholder")[2])) is not None:
            rewrite(node, aten.full.default, [], highest >= start, dtype=torch.bool, device=device)
            ends += [start] * (highest < start)
    return min(ends, default=None)


def _turning_point(node: Node, positions: Node) -> int | None:
    """The least position for which the node holds, if it is like `positions.max() + 1 > 4096`."""
    if node.target not in _FIRST_TRUE or type(node.args[1]) is not int:
        return None
    x, start = args_of(node)
    if is_call(x, aten.add.Tensor, aten.add.Scalar) and type(x.args[1]) is int and args_of(x)[2] == 1:
        x, start = x.args[0], start - x.args[1]
    return start + _FIRST_TRUE[node.target] if is_call(x, aten.max.default) and x.args[0] is positions else None


class PhasedSession(Session):
    """Keeps the text, and a session for its present phase. `step_at` gives the step for a highest position.

    On a GPU, reading a position would wait for the device. So a call with one token is taken to be no more than one
    position further on, as in `generate`.
    """

    def __init__(
        self, step_at: Callable[[int], Step], open: Callable[[Step, int, int], Session], batch: int, capacity: int
    ) -> None:
        super().__init__(batch, capacity, step_at(0).device)
        self._step_at, self._open = step_at, open
        self._text = self.mask.new_empty(2, batch, capacity)  # the tokens, and their positions
        self._highest, self._step, self._session = -1, step_at(0), open(step_at(0), batch, capacity)

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        start, end, step, session = self.length, self.length + tokens.shape[1], self._step, self._session
        is_next = start and end - start == 1 and tokens.device.type != "cpu"
        highest = max(self._highest, self._highest + 1 if is_next else int(positions.max()))
        self._text[0, :, start:end], self._text[1, :, start:end] = tokens, positions
        while step.end_position is not None and highest >= step.end_position:
            step = self._step_at(step.end_position)
        if step is not self._step:
            start, session = 0, self._open(step, self.batch, self.capacity)
        mask = self.mask[:, start:end] if self.is_padded else None
        logits = session.advance(self._text[0, :, start:end], self._text[1, :, start:end], mask)
        self._highest, self._step, self._session = highest, step, session
        return logits
