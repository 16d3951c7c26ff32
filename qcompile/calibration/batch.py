"""A batch of calibration data, in the form that the graph takes."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Batch:
    """The inputs for one call of the graph."""

    inputs: list[Tensor]  # the graph's flat inputs
    mask: Tensor | None = None  # bool [B, L], true at real tokens; None where all are real
