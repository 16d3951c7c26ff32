"""The processes that share one calibration. `qcompile.pipeline.distributed` has the kind for several."""

import os
from collections.abc import Callable

from torch import Tensor


class Ranks:
    """A process on its own. Among several, all must make the same calls in the same order."""

    rank, size = 0, 1

    def summed(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, which it may overwrite."""
        return x

    def joined(self, x: Tensor) -> Tensor:
        """Every rank's vector `x`, end to end. Their lengths may differ."""
        return x

    def from_first(self, content: bytes) -> bytes:
        """The first rank's `content`."""
        return content

    def write_once(self, folder: str | os.PathLike[str], write: Callable[[], None]) -> None:
        """Of the ranks that save to one folder, the first to ask does it, and the others wait. Not all need ask."""
        write()


ALONE = Ranks()
