"""State ops: the ops that look across positions. Each is one file, which says what the op keeps of earlier positions.

A graph whose other ops treat each position on its own can run a text a few tokens at a time, as `generate` does.
"""

from qcompile.ir.ops import qc
from qcompile.ir.state import attention, convolution, indexer, scan
from qcompile.ir.state.base import State, StateOp

STATE_OPS: dict[object, StateOp] = {
    qc.attention.default: StateOp(attention.empty, attention.resume),
    qc.top_keys.default: StateOp(indexer.empty, indexer.resume),
    qc.causal_conv.default: StateOp(convolution.empty, convolution.resume),
    qc.scan.default: StateOp(scan.empty, scan.resume),
}

RECURRENCES = (qc.causal_conv.default, qc.scan.default)
"""The state ops whose state has a fixed size. Their operands and results are `[batch, length, ...]`, or constants."""

__all__ = ["RECURRENCES", "STATE_OPS", "State", "StateOp"]
