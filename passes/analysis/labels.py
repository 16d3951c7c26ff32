"""Track which channels of a graph are the same, and group them into spaces.

Each tensor has *labels*: an integer tensor that broadcasts to it and names the channel of each element. It has size 1
along batch and position. Labels are *tied* when they must be one channel, as for the two operands of a sum.

Two channels may be mixed or swapped only if every op treats them alike. To find those, each channel is hashed: it sums
a random *mark* from every place that it occurs in, and channels with equal sums form a *space*.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir.program import shape_of


@dataclass(frozen=True, eq=False)
class Port:
    """Where a space's channels lie on one node's channel axis."""

    node: Node
    index: Tensor  # int64 [blocks, copies, width]; a value head that serves three query heads has three copies


@dataclass(eq=False)
class Space:
    """`blocks` sets of `width` channels, such as heads. A change of basis stays within each set."""

    blocks: int
    width: int
    writers: list[Port] = field(default_factory=list)
    readers: list[Port] = field(default_factory=list)
    through: list[Node] = field(default_factory=list)  # the norms and attentions that it passes
    pinned_by: Node | None = None  # a node that forbids any change

    def passes(self, target: object) -> list[Node]:
        return [node for node in self.through if node.target is target]

    def moved(self, new: Callable[[Any], Any]) -> "Space":
        """A copy that has `new(node)` for each node."""
        writers, readers = ([Port(new(x.node), x.index) for x in ports] for ports in (self.writers, self.readers))
        pinned_by = None if self.pinned_by is None else new(self.pinned_by)
        return Space(self.blocks, self.width, writers, readers, list(map(new, self.through)), pinned_by)


class Role(Enum):
    WRITER = "writer"
    READER = "reader"
    THROUGH = "through"
    PIN = "pin"


class Channels:
    """The labels, ties and marks that the rules record for one graph."""

    def __init__(self) -> None:
        self._count = 0
        self._ties = [torch.zeros(2, 0, dtype=torch.int64)]
        self._marks: list[tuple[Tensor, Tensor]] = []
        self._cells: list[tuple[Tensor, Tensor]] = []
        self._roles: list[tuple[Role, Node, Tensor]] = []
        self._generator = torch.Generator().manual_seed(0)

    def fresh(self, node: Node, role: Role) -> Tensor:
        """New channels along the last axis of `node`, which writes or pins them."""
        shape = shape_of(node)
        width = max(shape[-1], 1) if shape and isinstance(shape[-1], int) else 1
        labels = torch.arange(self._count, self._count + width)
        self._count += width
        self.note(role, node, labels)
        return labels.view([*[1] * (len(shape) - 1), width][: len(shape)])

    def note(self, role: Role, node: Node, labels: Tensor) -> None:
        self._roles.append((role, node, labels.flatten()))
        self.mark(labels)

    def mark(self, labels: Tensor) -> None:
        """Record that these channels meet an op that the others do not."""
        self._marks.append((labels.flatten(), self._random(()).expand(labels.numel())))

    def separate(self, labels: Tensor, axes: list[int]) -> None:
        """Keep channels at different places along `axes` in different blocks, as attention does with heads."""
        cells = self._random([size if axis in axes else 1 for axis, size in enumerate(labels.shape)])
        self._cells.append((labels.flatten(), cells.expand_as(labels).flatten()))

    def tie(self, *labels: Tensor) -> Tensor:
        first, *others = torch.broadcast_tensors(*labels)
        for other in others:
            if not torch.equal(first, other):
                self._ties.append(torch.stack([first, other]).view(2, -1))
        return first

    def collapse(self, labels: Tensor, axes: list[int]) -> Tensor:
        """Tie along `axes`, which then have size 1."""
        first = labels[tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(labels.ndim))]
        self.tie(first, labels)
        return first

    def spaces(self) -> list[Space]:
        channel = self._channels()
        marks, cells = (self._sums(channel, records) for records in (self._marks, self._cells))

        # A reader leaves its mark, so the channels that none reads share no space with those that one does.
        roles, is_read = [(role, node, channel[labels]) for role, node, labels in self._roles], channel < 0
        for here in (here for role, _, here in roles if role is Role.READER):
            is_read[here] = True
        channels = is_read.nonzero()[:, 0]

        # A block is the channels with equal marks and cells, and a space is the blocks with equal marks and width.
        marks, cells = marks[channels], cells[channels]
        block, widths = _classes(marks + cells)
        space, sizes = _classes(marks + widths[block])
        first = torch.zeros_like(widths).scatter_reduce(0, block, channels, "amin", include_self=False)
        rank, space_of = torch.empty_like(channel), torch.full_like(channel, -1)
        rank[channels[_order(first[block])]], space_of[channels] = torch.arange(len(channels)), space
        width_of = torch.zeros_like(sizes).scatter_(0, space, widths[block])

        found: dict[int, Space] = {}
        indices: dict[tuple[object, bytes], Tensor] = {}  # most are equal, and share one tensor
        for role, node, here in roles:
            keys = space_of[here]
            for key in sorted(set(keys.unique_consecutive().tolist()) - {-1}):
                width = int(width_of[key])
                entry = found.setdefault(key, Space(int(sizes[key]) // width, width))
                if role is Role.PIN:
                    entry.pinned_by = entry.pinned_by or node
                elif role is Role.THROUGH:
                    entry.through.append(node)
                else:
                    places = (keys == key).nonzero()[:, 0]
                    index = places[_order(rank[here[places]])].view(entry.blocks, width, -1).mT
                    index = indices.setdefault((index.shape, index.numpy().tobytes()), index)
                    (entry.writers if role is Role.WRITER else entry.readers).append(Port(node, index))
        return sorted(found.values(), key=lambda entry: entry.readers[0].node)

    def _channels(self) -> Tensor:
        """The channel of each label: the least label that it is tied to."""
        channel, tied = torch.arange(self._count), torch.cat(self._ties, 1)
        while not torch.equal(*(ends := channel[tied])):
            channel.scatter_reduce_(0, ends.amax(0), ends.amin(0), "amin")
            while not torch.equal(further := channel[near := channel[tied]], near):
                channel[tied] = further
        return channel

    def _random(self, shape: tuple[()] | list[int]) -> Tensor:
        return torch.randint(1 << 62, tuple(shape), generator=self._generator)

    def _sums(self, channel: Tensor, records: list[tuple[Tensor, Tensor]]) -> Tensor:
        total = torch.zeros(self._count, dtype=torch.int64)
        for labels, values in records:
            total.index_add_(0, channel[labels], values)  # wraps around, which does no harm
        return total


def _classes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Number the distinct values in order, and count each. Equal ones come in long runs, so only runs are sorted."""
    runs, lengths = values.unique_consecutive(return_counts=True)
    distinct, numbers = runs.unique(return_inverse=True)
    return numbers.repeat_interleave(lengths), torch.zeros_like(distinct).index_add_(0, numbers, lengths)


def _order(values: Tensor) -> Tensor:
    """A stable `argsort`. NumPy's takes one sweep over values that are nearly in order, as these are."""
    return torch.from_numpy(values.numpy().argsort(kind="stable"))
