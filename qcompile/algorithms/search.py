"""The solvers' inner loops: choose the codes of a few columns in turn, each making up for the errors before it.

Column `j` aims at `target[j] + sum(feedback[j, i] * error[i] for i < j)`, where an error is a target less its quantized
value, and a miss costs `costs[j] * (aim - value)^2`. On a CPU, generated native code does what the plain torch here
does, many times as fast.
"""

import ctypes
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from qcompile.codegen.cpu import search as native
from qcompile.codegen.cpu.search import MOST_COLUMNS, STATES
from qcompile.ir.encodings import LookupEncoding, ScalarEncoding, TrellisEncoding
from qcompile.ir.encodings.levels import Table, rising
from qcompile.system.threads import thread_count


@dataclass(frozen=True)
class Block:
    """Up to `MOST_COLUMNS` columns of a weight, in the order in which they are rounded."""

    target: Tensor  # [g, N]
    feedback: Tensor  # [g, g], of which the part below the diagonal is read
    costs: Tensor  # [g]

    def in_units(self, unit: Tensor) -> "Block":
        """Divide each row's targets by its `unit [N]`, so that no square overflows."""
        assert len(self.target) <= MOST_COLUMNS
        return Block(*map(_dense, (self.target / unit, self.feedback, self.costs / self.costs.max())))

    def described(self) -> native.Block:
        return native.Block(*(x.data_ptr() for x in (self.target, self.feedback, self.costs)), *self.target.shape)


@dataclass(frozen=True)
class Search:
    """Runs the searches in a native `library`, or with none in plain torch."""

    library: ctypes.CDLL | None = None

    @classmethod
    def on(cls, device: torch.device) -> "Search":
        found = native.search_library() if device.type == "cpu" else None
        return cls(None if isinstance(found, str) else found)

    @staticmethod
    def obstacle(device: torch.device) -> str | None:
        """Why a CPU must use plain torch, if it must."""
        return found if device.type == "cpu" and isinstance(found := native.search_library(), str) else None

    def nearest_levels(
        self, block: Block, scales: Tensor, zeros: Tensor, code: ScalarEncoding
    ) -> tuple[Tensor, Tensor]:
        """Round to each of `V` grids `[V, 1 or g, N]`. Return the best levels `[g, N]` and their grid `[N]`."""
        unit = scales[0].abs().amax(0)
        block, scales, zeros = block.in_units(unit), _dense(scales / unit), _dense(zeros)
        if self.library is None:
            return _nearest_levels(block, scales, zeros, code)
        levels, winners = torch.empty_like(block.target), torch.empty_like(unit, dtype=torch.int32)
        table = _search_table(code.levels) if isinstance(code, LookupEncoding) else None
        steps = (None, 0) if table is None else (table.data_ptr(), table.shape[1])
        grids = native.Grids(scales.data_ptr(), zeros.data_ptr(), *scales.shape[:2], *steps, 2**code.bits - 1)
        results = levels.data_ptr(), winners.data_ptr()
        self.library.qc_nearest_levels(block.described(), grids, *results, thread_count())
        return levels, winners.long()

    def best_path(
        self, block: Block, scales: Tensor, encoding: TrellisEncoding, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Viterbi's search along one chain, with `scales [g, N]`. Return the codes and their centred levels `[g, N]`.

        Each state's survivor has its own errors, and so its own aim. The paths start from int32 `states [N]`, which
        are set to where they end.
        """
        unit, nearest = scales.abs().amax(0), _nearest_in_subsets(encoding.levels)
        block, scales, zero = block.in_units(unit), _dense(scales / unit), encoding.implied_zero
        if self.library is None:
            return _best_path(block, scales, nearest.to(scales.device), zero, states)
        codes, levels = torch.empty_like(scales), torch.empty_like(scales)
        table = nearest.data_ptr(), nearest.shape[1], zero
        results = states.data_ptr(), codes.data_ptr(), levels.data_ptr()
        self.library.qc_best_path(block.described(), scales.data_ptr(), *table, *results, thread_count())
        return codes, levels


def _dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


@functools.cache
def _search_table(table: Table) -> Tensor:
    """`[2, 16 or 256]`: the rising levels, and the midpoint above each. The last level fills the rest."""
    levels = rising(table)[0]
    padded = torch.tensor(levels + levels[-1:] * ((17 if len(levels) <= 16 else 257) - len(levels)), device="cpu")
    return torch.stack([padded[:-1], (padded[:-1] + padded[1:]) / 2]).float()


@functools.cache
def _nearest_in_subsets(levels: tuple[int, ...]) -> Tensor:
    """int16 `[z0, half step, z1]`: the nearest level of that subset, and in the high byte its free bits."""
    subsets = torch.tensor(levels, device="cpu").view(-1, 2, 2).permute(2, 1, 0)[:, None]  # [z0, 1, z1, free]
    values = torch.arange(2 * levels[-1] + 1, device="cpu") / 2 + 0.25
    free = (subsets - values[:, None, None]).abs().argmin(-1, keepdim=True)
    return (subsets.take_along_dim(free, -1) | free << 8)[..., 0].short().contiguous()


def _nearest_levels(block: Block, scales: Tensor, zeros: Tensor, code: ScalarEncoding) -> tuple[Tensor, Tensor]:
    errors = block.target[:, None].repeat(1, len(scales), 1)  # [g, V, N]: a column holds its targets until its turn
    levels, aims = torch.empty_like(errors), errors.clone()
    scales, zeros = (x.transpose(0, 1).expand_as(errors) for x in (scales, zeros))
    for j, (aim, level, error, scale, zero) in enumerate(zip(aims, levels, errors, scales, zeros, strict=True)):
        aim.view(-1).addmv_(errors[:j].flatten(1).T, block.feedback[j, :j])
        level.copy_(code.level(code.nearest(torch.addcdiv(zero, aim, scale, out=level), out=level)))
        error.addcmul_(zero - level, scale)
    winners = torch.tensordot(block.costs, aims.addcmul_(zeros - levels, scales).square_(), 1).argmin(0)
    return levels.take_along_dim(winners[None, None], 1)[:, 0], winners


def _best_path(block: Block, scales: Tensor, nearest: Tensor, zero: float, states: Tensor) -> tuple[Tensor, Tensor]:
    # A branch is a state and the next path bit: `2 * state + bit`. It leads to the state `branch % STATES`.
    branches = torch.arange(2 * STATES, device=scales.device)[:, None]
    bits = torch.arange(STATES.bit_length(), device=scales.device)
    z1, z0 = (((branches & taps) >> bits & 1).sum(1, keepdim=True) % 2 for taps in TrellisEncoding.TAPS)
    loss = torch.where(branches[:STATES] == states, 0.0, torch.inf)  # [S, N]
    errors = scales.new_zeros(len(scales), *loss.shape)  # [g, S, N], of each state's survivor
    steps = []
    for j, (target, scale) in enumerate(zip(block.target, scales, strict=True)):
        aims = (target + torch.tensordot(block.feedback[j, :j], errors[:j], 1)).repeat_interleave(2, 0)
        entries = nearest[z0, (2 * (aims / scale + zero)).nan_to_num_().clamp_(0, nearest.shape[1] - 1).long(), z1]
        values = ((entries & 255) - zero) * scale
        totals = loss.repeat_interleave(2, 0) + block.costs[j] * (aims - values).square()
        taken = branches[:STATES] + STATES * (totals[STATES:] < totals[:STATES])
        errors[:j] = errors[:j].take_along_dim(taken[None] >> 1, 1)
        errors[j], loss = target - values.gather(0, taken), totals.gather(0, taken)
        steps.append((taken.byte(), entries.gather(0, taken)))
    codes, levels = torch.empty_like(scales), torch.empty_like(scales)
    states.copy_((state := loss.argmin(0, keepdim=True))[0])
    for j, (taken, entries) in reversed(list(enumerate(steps))):
        entry = entries.gather(0, state)[0]
        codes[j], levels[j] = entry >> 8 << 1 | state[0] & 1, (entry & 255) - zero
        state = taken.gather(0, state).long() >> 1
    return codes, levels
