"""What a state op declares."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

State = tuple[Tensor, ...]
"""All that an op keeps of earlier positions. The first axis of each tensor is the batch."""


@dataclass(frozen=True)
class StateOp:
    """An op's meaning over a part of a sequence, in plain torch. The op itself is its meaning over a whole one.

    Starting from `empty` and calling `resume` on each part in turn gives the op's own result, however the sequence is
    cut. Neither function writes to its arguments.
    """

    empty: Callable[..., State]  # the op's arguments -> the state before the first position
    resume: Callable[..., tuple[Tensor, State]]  # a state, and the arguments of new positions -> result, next state
