"""The encoding "int": evenly spaced levels, where each code stands for itself."""

import torch
from torch import Tensor

from qcompile.ir.encodings.grouped import ScalarEncoding, Zero


class IntEncoding(ScalarEncoding):
    name = "int"

    @property
    def implied_zero(self) -> float:
        """The middle code. At one bit it is 0.5, so that there is a level on each side of zero."""
        return 0.5 if self.bits == 1 else float(2 ** (self.bits - 1))

    def nearest(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.round(values, out=out).clamp_(0, 2**self.bits - 1)

    def level(self, codes: Tensor) -> Tensor:
        return codes

    def describe(self) -> str:
        return f"W{self.bits} g{self.group_size} {'sym' if self.zero is Zero.IMPLIED else 'asym'}"
