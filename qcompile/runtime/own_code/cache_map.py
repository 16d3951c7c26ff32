"""Find a step's states in the cache that the model's own code keeps, by running both on the same tokens.

Nothing is known of the cache but that it holds tensors. A recurrence's state is one of them, perhaps with its axes in
another order. Keys and values are too, or else a few of the step's nodes compute them from such tensors, as where the
step rotates its keys or the cache holds them compressed.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.frontend.attributes import DEPTH, is_record
from qcompile.ir.nodes import args_of, describe
from qcompile.ir.ops import aten
from qcompile.ir.program import is_constant, is_tensor, shape_of, type_of
from qcompile.ir.state import RECURRENCES, State
from qcompile.report import some
from qcompile.runtime.step_graph import CACHED, Step, appended_by
from qcompile.runtime.torch_session import TorchSession

_MOST_NODES = 8  # on a path from a tensor of the cache to keys or values
_UNRELATED = 0.5  # a relative error. Rounding stays below it, and another layer's tensor is at about 1.4
_COMPARED = 512  # elements of each tensor


class NoHandoverError(Exception):
    """A session cannot go on from the own code's cache. The message says why."""


def tensors_in(value: Any, path: str = "cache", depth: int = 0) -> dict[str, Tensor]:
    """The float tensors that a cache holds, by their paths, such as `cache.layers.0.keys`."""
    if isinstance(value, Tensor):
        return {path: value} if value.is_floating_point() and value.ndim > 1 and value.numel() else {}
    value = dict(enumerate(value)) if isinstance(value, list | tuple) else vars(value) if is_record(value) else value
    items = value.items() if isinstance(value, Mapping) and depth <= DEPTH else ()
    return {name: x for key, item in items for name, x in tensors_in(item, f"{path}.{key}", depth + 1).items()}


@dataclass(frozen=True)
class _View:
    """A tensor of the cache, in the layout that the step has for it."""

    path: str
    order: tuple[int, ...]  # of its axes
    last: tuple[int, ...]  # if any, how many of the last entries to keep along each axis after the batch
    shape: tuple[int, ...]  # without the batch, and with -1 for the slots

    def of(self, tensors: Mapping[str, Tensor]) -> Tensor:
        x = tensors[self.path].permute(self.order)
        return x[:, *(slice(-count, None) for count in self.last)].reshape(len(x), *self.shape)


class _Match(NamedTuple):
    error: float
    views: dict[Node, _View]


@dataclass(frozen=True, eq=False)
class CacheMap:
    """How to read each of a step's states out of the model's own cache."""

    step: Step
    paths: frozenset[str]  # of all the tensors that text leaves in the cache
    nodes: Mapping[Node, _View]  # the nodes that are in the cache, and from which keys and values follow
    recurrences: Mapping[Node, Sequence[_View]]

    @classmethod
    def of(cls, probe: "Probe", cache: object) -> Self:
        """Match the values that `probe` has recorded with the `cache` of the same tokens."""
        finder, nodes, recurrences = _Finder(probe, tensors_in(cache)), dict[Node, _View](), dict[Node, list[_View]]()
        for number, node in enumerate(probe.step.states):
            if node.target in CACHED:
                matches = [finder.sources(x, _MOST_NODES) for x in appended_by(node)]
                errors = [match.error for match in matches]
                nodes |= matches[0].views | matches[1].views
            else:
                nearest = [finder.nearest(x, x.shape[1:]) for x in probe.state(number)]
                errors, recurrences[node] = [error for error, _ in nearest], [view for _, view in nearest if view]
            if max(errors, default=0) > _UNRELATED:
                raise NoHandoverError(f"the model's cache does not hold the state of {describe(node)}")
        return cls(probe.step, frozenset(finder.tensors), nodes, recurrences)

    def states(self, cache: object, length: int) -> list[State]:
        """Read the states after `length` slots, for `Session.restore`. They may share memory with the cache."""
        tensors = tensors_in(cache)
        if others := sorted(tensors.keys() ^ self.paths):
            raise NoHandoverError(
                f"the cache differs from that of a text in {some('tensor', others, 2)}, as where the language model "
                "has cross-attention"
            )
        return [
            self._keys_and_values(node, tensors, length)
            if node.target in CACHED
            else tuple(view.of(tensors).float() for view in self.recurrences[node])
            for node in self.step.states
        ]

    def _keys_and_values(self, attention: Node, tensors: Mapping[str, Tensor], length: int) -> State:
        interpreter, sizes = fx.Interpreter(self.step.module, garbage_collect_values=False), dict[Any, int]()
        reach, values = self.step.layers[args_of(attention)[3]].reach, interpreter.env
        needed = list(_leading_to(appended_by(attention), self.nodes))
        for node in (node for node in needed if node in self.nodes):
            values[node] = self.nodes[node].of(tensors).to(type_of(node).dtype).contiguous()
            sizes |= {x: y for x, y in zip(shape_of(node), values[node].shape, strict=True) if not isinstance(x, int)}
        for node in (node for node in sorted(needed) if node not in values):
            if node.target is aten.sym_size.int:
                x, axis = args_of(node)
                values[node] = size if isinstance(size := shape_of(x)[axis], int) else int(size.xreplace(sizes))
            else:
                values[node] = interpreter.run_node(node)
        state = tuple(values[x] for x in appended_by(attention))
        if not min(length, (reach or math.inf) - 1) <= (count := state[0].shape[2]) <= length:
            raise NoHandoverError(f"the model's cache has keys for {count} positions after {length} tokens")
        return state


def _operands(node: Node) -> list[Node]:
    """The nodes whose values `node` reads. Of a size's operand, only the shape is read."""
    return [] if node.target is aten.sym_size.int else node.all_input_nodes


def _leading_to(ends: Sequence[Node], starts: Mapping[Node, object], depth: float = math.inf) -> set[Node]:
    """The nodes on the way to `ends`, going back as far as `starts` or for `depth` nodes."""
    found, newest = set(ends), set(ends)
    while newest and (depth := depth - 1) >= 0:
        newest = {x for node in newest if node not in starts for x in _operands(node)} - found
        found |= newest
    return found


class Probe(TorchSession):
    """A session that records what a cache might hold of its last call, which must be one batch."""

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        ends = [x for node in step.states if node.target in CACHED for x in appended_by(node)]
        recorder = _Recorder(self._module, {"session", *(node.name for node in _leading_to(ends, {}, _MOST_NODES))})
        self.step, self.values, self._module = step, recorder.values, recorder.run  # type: ignore[assignment]

    def state(self, number: int) -> State:
        return self.values["session"].next[number]


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, names: set[str]) -> None:
        super().__init__(module)
        self._names, self.values, self.extra_traceback = names, dict[str, Any](), False

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if n.name in self._names:
            self.values[n.name] = value
        return value


class _Finder:
    """Looks for values among the tensors of a cache."""

    def __init__(self, probe: Probe, tensors: Mapping[str, Tensor]) -> None:
        self._probe, self.tensors = probe, tensors
        self._candidates = functools.cache(self._all_views)

    def sources(self, node: Node, depth: int) -> _Match:
        """Find `node` in the cache, or else what it is computed from, up to `depth` nodes back."""
        if is_constant(node):
            return _Match(0.0, {})
        own, (batch, *shape) = _Match(math.inf, {}), (is_tensor(node) and shape_of(node)) or (0,)
        shape = [size if isinstance(size, int) else -1 for size in shape]
        if not isinstance(batch, int) and shape.count(-1) == 1 and node.name in self._probe.values:
            error, view = self.nearest(self._probe.values[node.name], shape)
            own = _Match(error, {node: view} if view else {})
        if not depth or node.op == "placeholder" or node.target in (*CACHED, *RECURRENCES):
            return own
        operands = [self.sources(x, depth - 1) for x in _operands(node)]
        error = max((match.error for match in operands), default=0.0)
        return (
            own if own.error <= 2 * error else _Match(error, {x: y for _, views in operands for x, y in views.items()})
        )

    def nearest(self, value: Tensor, shape: Sequence[int]) -> tuple[float, _View | None]:
        """The view of the cache that is nearest to `value`, with its relative error. `shape` is as in `_View`."""
        views, samples = self._candidates(value.shape, tuple(shape))
        if samples is None:
            return math.inf, None
        sample = _sample(value)
        error, best = ((samples - sample).norm(dim=1) / sample.norm()).nan_to_num(math.inf).min(0)
        return float(error), views[int(best)]

    def _all_views(self, size: torch.Size, shape: tuple[int, ...]) -> tuple[list[_View], Tensor | None]:
        views = [view for path, x in self.tensors.items() for view in _views(path, x.shape, size, shape)]
        return views, torch.stack([_sample(view.of(self.tensors)) for view in views]) if views else None


def _views(path: str, own: torch.Size, size: torch.Size, shape: tuple[int, ...]) -> Iterator[_View]:
    """Each way to lay out a tensor of size `own` in `size`. It may hold more of the past than a recurrence needs."""
    axes, units = ([axis for axis in range(1, len(own)) if (own[axis] == 1) == is_unit] for is_unit in (False, True))
    last = (*(count for count in size[1:] if count > 1), *[1] * len(axes))[: len(axes)]
    for order in itertools.permutations(axes) if own[0] == size[0] else ():
        spare = sorted(own[axis] - count for axis, count in zip(order, last, strict=True))
        if own.numel() == size.numel():
            yield _View(path, (0, *order, *units), (), shape)
        elif -1 not in shape and math.prod(last) == size[1:].numel() and spare[-1:] == [1] and not any(spare[:-1]):
            yield _View(path, (0, *order, *units), last, shape)


def _sample(x: Tensor) -> Tensor:
    """Some elements of `x`, from the same places in any tensor of its size."""
    places = torch.randint(x.numel(), (_COMPARED,), generator=torch.Generator().manual_seed(0), device="cpu")
    return x.flatten()[places.to(x.device)].float().cpu()
