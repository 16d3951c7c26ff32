"""The channel-space analysis: which channels can change basis together, and who writes and reads them.

Rotation, scaling and permutation are all changes of basis. `rules` follows each channel through each op for one kind
of change, and `labels` gathers the channels that must change together into spaces.
"""

from qcompile.passes.analysis.labels import Port, Space
from qcompile.passes.analysis.rules import Change, linears_behind, spaces

__all__ = ["Change", "Port", "Space", "linears_behind", "spaces"]
