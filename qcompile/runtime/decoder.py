"""A causal model as `generate`, `past_key_values` and the server see it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from qcompile.codegen.cpu.isa import Isa
from qcompile.ir.language import LanguageModel
from qcompile.runtime.batch import Batch
from qcompile.runtime.session import Session
from qcompile.runtime.step_graph import Step


@dataclass(frozen=True, eq=False)
class Decoder:
    """A model's limits, its device, and a way to open a session."""

    limits: LanguageModel
    device: torch.device
    session: Callable[[int], Session]  # the fastest kind that works here, prepared for about so many positions
    step: Step | None = None  # which those sessions run, if they can take over states
    first_phase: "Decoder | None" = None  # for a model with several phases, a decoder that stays in the first
    isa: Isa | None = None  # of the model's generated C++, in which its tokens can then be chosen too

    @property
    def end_position(self) -> int:
        """The first position that `step` cannot take."""
        return min((self.step and self.step.end_position) or sys.maxsize, self.limits.context or sys.maxsize)

    def open(self, size: int, capacity: int) -> Batch:
        return Batch(self.session, size, capacity)
