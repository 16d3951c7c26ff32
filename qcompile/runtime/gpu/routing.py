"""Sort rows by their experts, into tiles. Nothing is read back from the device, so this can be captured."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Sorted:
    order: Tensor  # the choice that each sorted row is
    tiles: Tensor  # [slots, 3]: an expert, its tile's first row, and its end. Spare slots start past their end

    @classmethod
    def of(cls, chosen: Tensor, experts: int, height: int) -> Self:
        """Choices that name no expert form one more group, whose tiles give zeros."""
        chosen = chosen.flatten()
        ranked, order = chosen.where((chosen >= 0) & (chosen < experts), experts).sort(stable=True)
        bounds = torch.searchsorted(ranked, torch.arange(experts + 2, device=chosen.device))
        counts = (bounds.diff() + height - 1) // height
        ends, slots = counts.cumsum(0), torch.arange(len(chosen) // height + experts + 1, device=chosen.device)
        group = torch.searchsorted(ends, slots, right=True).clamp_(max=experts)
        first = bounds[group] + (slots - (ends - counts)[group]) * height
        return cls(order, torch.stack([group, first, bounds[group + 1]], 1))
