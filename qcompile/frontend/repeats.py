"""Trace a repeated block once, and copy its nodes for the others.

Nearly all of export's time goes to working out each op's result, with symbolic sizes, and to writing down its source
line. A deep model asks the same questions in every block. So the answers are kept, and a call that *repeats* an earlier
one gets a copy of that one's node, on its own operands.

No two blocks are ever assumed to be alike. Each runs all of its own Python, on symbolic sizes, so it meets its own
conditions on sizes and has its own side effects. A call repeats another only if it has the same op, the same numbers,
the same shapes, strides and types of tensors, and the same Python stack. A block that differs in one op has that op
traced in full, and the rest copied. Whatever is not known to repeat is traced in full too.
"""

import inspect
from array import array
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, MethodType
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qcompile.system import torch_private
from qcompile.system.torch_private import OpOverload, schema_of

_PLAIN = frozenset((type(None), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format))
_NAMESPACES = ("aten", "qcompile")  # another library's op may take its shape from anywhere
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _UniqueError(Exception):
    """An argument has more to it than a description can hold, such as a known value."""


@dataclass(frozen=True)
class _First:
    """The first of the calls that are alike."""

    node: fx.Node
    returned: int | None  # which of its tensors it gave back as it was, as does a cast to the same dtype


@contextmanager
def copying_repeats() -> Iterator[None]:
    """Within the block, the export that this thread is running copies each repeated call. Elsewhere it does nothing."""
    if (mode := torch_private.proxy_mode()) is None:
        yield
        return
    repeats = _Repeats(tracer := mode.tracer)
    vars(mode)["__torch_dispatch__"], vars(tracer)["create_node"] = MethodType(repeats, mode), repeats.create_node
    try:
        yield
    finally:
        del vars(mode)["__torch_dispatch__"], vars(tracer)["create_node"]
    _drop_idle_switches(tracer.graph)


def _drop_idle_switches(graph: fx.Graph) -> None:
    """Erase the nodes of `no_grad`, if gradients are never on. Export would cut up the whole graph to find that out."""
    switches = graph.find_nodes(op="call_function", target=torch_private.set_grad_enabled)
    if not torch.is_grad_enabled() and all(node.args == (False,) for node in switches):
        for node in switches:
            graph.erase_node(node)


class _Repeats:
    """Takes the place of the tracer's `__torch_dispatch__`, which sees each op before it is decomposed."""

    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self._known: dict[Hashable, _First] = {}
        self._lines: dict[Hashable, str | None] = {}  # the text of each Python stack
        self._codes: dict[int, CodeType] = {}  # kept alive, so that no other code gets the same `id`

    def __call__(self, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, list[Tensor]()
        try:
            key = op, self._described((args, tuple(kwargs.items())), tensors), _modes(), self._stack()
        except _UniqueError:
            return type(mode).__torch_dispatch__(mode, op, types, args, kwargs)
        if first := self._known.get(key):
            return self._copy(first, args, kwargs, tensors)
        result = type(mode).__torch_dispatch__(mode, op, types, args, kwargs)
        if node := self._node_to_copy(op, result):
            self._known[key] = _First(node, next((index for index, x in enumerate(tensors) if x is result), None))
        return result

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        """The tracer's own method, except that each stack is turned into text once, and nodes hold less."""
        tracer, stack = self._tracer, self._stack()
        recording, tracer.record_stack_traces = tracer.record_stack_traces, stack not in self._lines
        try:
            node = type(tracer).create_node(tracer, *args, **kwargs)
        finally:
            tracer.record_stack_traces = recording
        if text := self._lines.setdefault(stack, node.stack_trace):
            node.stack_trace = text
        if modules := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = dict([modules.popitem()])  # only the innermost is read
        return node

    def _stack(self) -> Hashable:
        """The place of each running call, from which export takes a node's source line."""
        places, frame = list[int](), inspect.currentframe()
        while frame := frame and frame.f_back:
            code = self._codes.setdefault(id(frame.f_code), frame.f_code)
            places += (id(code), frame.f_lasti)
        return array("Q", places).tobytes()

    def _described(self, value: Any, tensors: list[Tensor]) -> Any:
        """All that an op's result can depend on in an argument. Its tensors are added to `tensors`."""
        if (kind := type(value)) in _PLAIN:
            return kind, value
        if kind is float:
            return value.hex()  # which tells -0.0 from 0.0
        if kind in _SYMBOLIC:
            return kind, value.node.expr
        if isinstance(value, list | tuple):
            return tuple([self._described(item, tensors) for item in value])
        if not self._is_ordinary(value):
            raise _UniqueError
        tensors.append(value)
        twin = next(index for index, x in enumerate(tensors) if x is value)
        sizes = [x if type(x) is int else x.node.expr for x in (*value.shape, *value.stride(), value.storage_offset())]
        return twin, value.dtype, value.fake_device, value.requires_grad, *sizes

    def _is_ordinary(self, x: Any) -> bool:
        """Whether it is a dense tensor of this trace, whose values are unknown."""
        if type(x) is not torch_private.FakeTensor or x.constant is not None:
            return False
        is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg())
        traced = torch_private.traced_value(x, self._tracer, None)
        return is_dense and traced is not None and traced.constant is None

    def _node_to_copy(self, op: Any, result: Any) -> fx.Node | None:
        """The node of a call that has just been traced, if it can stand for any call with the same description."""
        is_known = isinstance(op, OpOverload) and op.namespace in _NAMESPACES
        if not is_known or schema_of(op).is_mutable or not self._is_ordinary(result):
            return None
        # Once a size has come from a tensor's values, an op may reuse it without a sign.
        if result.requires_grad or free_unbacked_symbols(list(result.fake_mode.shape_env.var_to_range)):
            return None
        node = torch_private.traced_value(result, self._tracer).proxy.node
        return node if node.target is op and node.next.op == "root" else None  # the graph's last

    def _copy(self, first: _First, args: Any, kwargs: Any, tensors: list[Tensor]) -> Tensor:
        tracer, op = self._tracer, first.node.target
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._operand)
        proxy = tracer.create_proxy("call_function", op, args, kwargs, name=op.overloadpacket.__name__)  # type: ignore[union-attr]
        proxy.node.meta = first.node.meta | proxy.node.meta
        like = first.node.meta["val"]
        result = torch_private.copy_fake(like) if first.returned is None else tensors[first.returned]
        torch_private.track_tensor(result, proxy, constant=None, tracer=tracer)
        return result

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch_private.traced_value(value, self._tracer).proxy
        return torch_private.traced_sizes(self._tracer)(value) if isinstance(value, _SYMBOLIC) else value


def _modes() -> Hashable:
    """The settings of this thread that the type of a result depends on."""
    casts = [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), *casts
