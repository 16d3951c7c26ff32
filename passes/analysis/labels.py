"""Track which channels of a graph are the same, and group them into spaces.

Each tensor has *labels*: an integer tensor that broadcasts to it and names the channel of each element. It has size 1
along batch and position. Labels are *tied* when they must be one channel, as for the two operands of a sum.

Two channels may be mixed or swapped only if every op treats them alike. To find those, each channel is hashed: it sums
a random *mark* from every place that it occurs in, and channels with equal sums form a *space*.
"""

from dataclasses import dataclass, field
from enum import Enum

import networkx as nx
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


class Role(Enum):
    WRITER = "writer"
    READER = "reader"
    THROUGH = "through"
    PIN = "pin"


class Channels:
    """The labels, ties and marks that the rules record for one graph."""

    def __init__(self) -> None:
        self._count = 0
        self._ties = nx.Graph()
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
            differs = first != other
            self._ties.add_edges_from(zip(first[differs].tolist(), other[differs].tolist(), strict=True))
        return first

    def collapse(self, labels: Tensor, axes: list[int]) -> Tensor:
        """Tie along `axes`, which then have size 1."""
        first = labels[tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(labels.ndim))]
        self.tie(first, labels)
        return first

    def spaces(self) -> list[Space]:
        channel = torch.arange(self._count)  # of each label: the least label that it is tied to
        leasts: dict[int, int] = {}
        for tied in nx.connected_components(self._ties):
            leasts |= dict.fromkeys(tied, min(tied))
        channel[list(leasts)] = torch.tensor(list(leasts.values()), dtype=torch.int64)
        marks, cells = (self._sums(channel, records) for records in (self._marks, self._cells))

        # A block is the channels with equal marks and cells, and a space is the blocks with equal marks and width.
        channels = channel.unique()
        _, block, widths = (marks + cells)[channels].unique(return_inverse=True, return_counts=True)
        _, space, sizes = (marks[channels] + widths[block]).unique(return_inverse=True, return_counts=True)
        first = torch.zeros_like(widths).scatter_reduce(0, block, channels, "amin", include_self=False)
        order = first[block].argsort(stable=True)
        order = order[space[order].argsort(stable=True)]
        rank, space_of, width_of = torch.zeros(3, self._count, dtype=torch.int64)
        rank[channels[order]], space_of[channels], width_of[channels] = torch.arange(len(order)), space, widths[block]

        found: dict[int, Space] = {}
        for role, node, labels in self._roles:
            here = channel[labels]
            for key in space_of[here].unique().tolist():
                places = (space_of[here] == key).nonzero()[:, 0]
                width = int(width_of[here[places[0]]])
                entry = found.setdefault(key, Space(int(sizes[key]) // width, width))
                if role is Role.PIN:
                    entry.pinned_by = entry.pinned_by or node
                elif role is Role.THROUGH:
                    entry.through.append(node)
                else:
                    index = places[rank[here[places]].argsort(stable=True)].view(entry.blocks, width, -1).mT
                    (entry.writers if role is Role.WRITER else entry.readers).append(Port(node, index))
        return sorted((entry for entry in found.values() if entry.readers), key=lambda entry: entry.readers[0].node)

    def _random(self, shape: tuple[()] | list[int]) -> Tensor:
        return torch.randint(1 << 62, tuple(shape), generator=self._generator)

    def _sums(self, channel: Tensor, records: list[tuple[Tensor, Tensor]]) -> Tensor:
        total = torch.zeros(self._count, dtype=torch.int64)
        for labels, values in records:
            total.index_add_(0, channel[labels], values)  # wraps around, which does no harm
        return total
