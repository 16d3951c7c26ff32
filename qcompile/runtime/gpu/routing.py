"""Sort rows by their experts, into tiles. Nothing is read back from the device, so a CUDA graph can capture this."""

import torch
from torch import Tensor


def sort_by_expert(chosen: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor]:
    """Return the choice that each sorted row is, and tiles `[slots, 3]`: an expert, a first row and an end row.

    Spare slots start past their end. Choices that name no expert form one more group, whose tiles give zeros.
    """
    chosen = chosen.flatten()
    ranked, order = chosen.where((chosen >= 0) & (chosen < experts), experts).sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(experts + 2, device=chosen.device))
    counts = (bounds.diff() + height - 1) // height
    ends, slots = counts.cumsum(0), torch.arange(len(chosen) // height + experts + 1, device=chosen.device)
    group = torch.searchsorted(ends, slots, right=True).clamp_(max=experts)
    first = bounds[group] + (slots - (ends - counts)[group]) * height
    return order, torch.stack([group, first, bounds[group + 1]], 1)
