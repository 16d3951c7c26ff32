"""The interface to the processes (ranks) that share one calibration."""

import os
from collections.abc import Callable

from torch import Tensor


class Ranks:
    """The single-process case, which `pipeline.distributed` extends. All ranks must make the same calls in order."""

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
        """Call `write` on the first rank that asks for this folder. Any other rank that asks waits for it."""
        write()


ALONE = Ranks()
