"""The channel-space analysis: which channels can change basis together, and who writes and reads them.

Rotation, scaling and permutation are all changes of basis. `rules` follows each channel through each op for one kind
of change, and `labels` gathers the channels that must change together into spaces.
"""

from qcompile.ir.program import Program
from qcompile.passes.analysis.labels import Port, Space
from qcompile.passes.analysis.rules import Change, linears_behind, trace

__all__ = ["Change", "Port", "Space", "linears_behind", "spaces"]


def spaces(program: Program, change: Change) -> list[Space]:
    """Every space that has a reader, pinned or not, in the order of the graph."""
    return trace(program, change).spaces()
