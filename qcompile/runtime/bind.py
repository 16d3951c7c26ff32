"""Make a program runnable on one device: lower and fuse it, build its kernels, and repack its weights for them."""

import functools
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from qcompile.codegen.spec import FloatFormat, Format, KernelSpec, Operands
from qcompile.errors import QCompileError, QCompileWarning
from qcompile.ir.dump import dump
from qcompile.ir.interpreter import CPU, Placement
from qcompile.ir.nodes import args_of, constant_of, insert, is_constant, remove_dead, replace_node
from qcompile.ir.ops import aten
from qcompile.ir.program import Constant, Program, copy_graph
from qcompile.ir.verify import verify
from qcompile.passes.fuse import fuse, pieces_of, stack
from qcompile.passes.lower import Launch, format_for, launch, lower
from qcompile.runtime.kernel_call import KernelCall
from qcompile.runtime.session import Session, Step
from qcompile.runtime.target import FLOAT_PRODUCTS, Kernel, KernelBuildError, ReferenceTarget, Target

Repacked = WeakKeyDictionary[Constant, dict[Hashable, tuple[Tensor, ...]]]  # by the first of a stack's weights
SessionKind = Callable[[Step, int, int], Session]


class Kernels(Enum):
    AUTO = "auto"
    TRITON = "triton"
    CPP = "cpp"
    REFERENCE = "reference"


@dataclass(frozen=True)
class Machine:
    """Where and how a model runs. None of this is part of an artifact."""

    device: torch.device = CPU
    kernels: Kernels = Kernels.AUTO
    exact_activations: bool = False

    @property
    def generator(self) -> Kernels:
        if self.kernels is not Kernels.AUTO:
            return self.kernels
        return Kernels.TRITON if self.device.type == "cuda" else Kernels.CPP

    def check(self) -> None:
        """Refuse a choice that cannot work. Where the choice is "auto", `bind` falls back instead."""
        if self.generator is Kernels.CPP and self.device.type != "cpu":
            raise QCompileError(f"There are no C++ kernels for {self.device}. Use the CPU, or kernels='reference'.")
        if self.kernels is Kernels.TRITON:
            try:
                _back_end(self)
            except KernelBuildError as error:
                raise QCompileError(f"kernels='triton' cannot be used: {error}.") from error

    def placement(self, program: Program) -> Placement:
        """A CPU computes in float32. So does Triton's interpreter, except in float16, which it can run as it is."""
        if self.device.type != "cpu":
            return Placement(self.device, (torch.float64,))
        if self.generator is Kernels.TRITON:
            return Placement(self.device, (torch.bfloat16, torch.float64))
        return Placement.in_float32(program, self.device)


@dataclass(frozen=True, eq=False)
class Bound:
    program: Program  # as before lowering, with its weights read back from the kernels' copies
    module: fx.GraphModule  # flat inputs to flat outputs
    machine: Machine
    placement: Placement
    calls: dict[str, KernelCall]  # by layer name
    session: SessionKind | None  # the back end's own way to run a step
    fallback: str | None  # why the kernels are not generated ones, if they were meant to be


def lowered(program: Program, placement: Placement, exact_activations: bool = False) -> Program:
    result = replace(program, graph=program.copy().graph)
    lower(result, placement, exact_activations)
    dump("lower.txt", result.__str__)
    fuse(result)
    verify(result, "fuse")
    dump("fuse.txt", result.__str__)
    return result


def kernel_specs(program: Program, dtype: torch.dtype) -> list[KernelSpec]:
    """The kernels that `program` needs on a GPU that computes in `dtype`."""
    specs = _specs(lowered(program, Placement.in_float32(program)))
    return [replace(spec, dtype=dtype) for spec in specs]


def bind(program: Program, machine: Machine, repacked: Repacked | None = None) -> Bound:
    """Programs that are bound with one `repacked`, on one machine, share the copies of the weights that they share."""
    placement = machine.placement(program)
    fused = lowered(program, placement, machine.exact_activations)
    fallback = None
    try:
        target, session = _back_end(machine)
        kernels = target.build(_specs(fused))
    except KernelBuildError as error:
        fallback = str(error)
        warnings.warn(f"Running on plain torch, which is slow: {error}.", QCompileWarning, stacklevel=4)
        target, session = ReferenceTarget(), None
        kernels = target.build(_specs(fused))
    if any(kernel.name.endswith(FLOAT_PRODUCTS) for kernel in kernels.values()):
        message = (
            "Some layers multiply their rounded inputs as floats, which is slow; the report names them. Use a "
            "group_size that is a multiple of 32, and an activation_group_size that is a multiple of that, or None."
        )
        warnings.warn(message, QCompileWarning, stacklevel=4)
    binder = _Binder(target, kernels, placement, WeakKeyDictionary() if repacked is None else repacked)
    module = binder.module(fused.graph)
    return Bound(binder.detached(program), module, machine, placement, binder.calls, session, fallback)


def require(holds: bool) -> None:
    """Stands for a condition on sizes that capture found in the model's code."""
    if not holds:
        raise QCompileError(
            "The model's code took another path, or fails, at these input sizes. Pass sizes like the example's, or "
            "compile again with an example of this shape."
        )


def _specs(program: Program) -> list[KernelSpec]:
    return list(dict.fromkeys(args_of(node)[0] for node in program.find(launch)))


def _back_end(machine: Machine) -> tuple[Target, SessionKind | None]:
    """Each back end is imported only when it is used."""
    if machine.generator is Kernels.CPP:
        from qcompile.runtime import cpu

        return cpu.CppTarget(), cpu.NativeSession
    if machine.generator is Kernels.TRITON:
        from qcompile.runtime import gpu

        return gpu.TritonTarget(machine.device), gpu.GraphSession
    return ReferenceTarget(), None


class _Binder:
    """Turns `launch` nodes into `KernelCall` modules. Each weight is loaded once, repacked and dropped."""

    def __init__(
        self, target: Target, kernels: dict[KernelSpec, Kernel], placement: Placement, repacked: Repacked
    ) -> None:
        self._target, self._kernels, self._placement = target, kernels, placement
        self._repacked = repacked
        self._rows: dict[Constant, dict[int, Callable[[], Any]]] = {}  # how to read a weight's rows back, by first row
        self._value = functools.cache(Constant.stored)
        self.calls: dict[str, KernelCall] = {}

    def module(self, graph: fx.Graph) -> fx.GraphModule:
        root = nn.Module()
        for node in graph.find_nodes(op="call_function", target=launch):
            call = Launch(*args_of(node))
            root.add_module(node.name, kernel_call := self._kernel_call(call))
            self.calls |= dict.fromkeys(node.meta.get("layers", ()), kernel_call)
            with graph.inserting_before(node):
                bound = graph.call_module(node.name, (call.x, call.residual) if call.residual else (call.x,))
            bound.meta = node.meta
            node.replace_all_uses_with(bound)
        remove_dead(graph)
        for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
            replace_node(node, insert(node, require, node.args[0], type=None))
        for node in filter(is_constant, list(graph.nodes)):
            root.register_buffer(node.name, self._placement(self._value(node.meta.pop("constant"))))
            with graph.inserting_before(node):
                bound = graph.create_node("get_attr", node.name)
            bound.meta = node.meta
            node.replace_all_uses_with(bound)
            graph.erase_node(node)
        return fx.GraphModule(root, copy_graph(graph))  # a graph remembers its erased nodes, and their weights

    def detached(self, program: Program) -> Program:
        """A copy that keeps neither the source model nor a second copy of any weight alive."""
        held = {}
        for constant in program.constants():
            if constant in self._rows:
                parts = [read for _, read in sorted(self._rows[constant].items())]
                held[constant] = replace(constant, load=functools.partial(_stacked, parts))
            else:
                held[constant] = Constant.of(self._value(constant))
        result = program.copy()
        for node in filter(is_constant, result.graph.nodes):
            node.meta["constant"] = held[constant_of(node)]
        return result

    def _kernel_call(self, call: Launch) -> KernelCall:
        def vector(node: Node | None, dtype: torch.dtype) -> Tensor | None:
            return self._value(constant_of(node)).to(self._placement.device, dtype) if node else None

        bias, gain, shift = (vector(node, torch.float32) for node in (call.bias, call.gain, call.shift))
        weight = self._pack(call.weight) if call.weight else ()
        operands = Operands(weight, bias, gain, shift, vector(call.order, torch.int32))
        return KernelCall(call.spec, self._kernels[call.spec], operands)

    def _pack(self, node: Node) -> tuple[Tensor, ...]:
        pieces, stored = pieces_of(node), format_for(constant_of(node))
        known = self._repacked.setdefault(pieces[0].source, {})
        key = type(self._target), *((weakref.ref(piece.source), piece.start, piece.stop) for piece in pieces)
        if key not in known:
            value = constant_of(node).stored()
            value = value.to(stored.dtype) if isinstance(stored, FloatFormat) else value
            is_plain = isinstance(self._target, ReferenceTarget)
            known[key] = self._target.pack(value.to(self._placement.device) if is_plain else value)
        offset = 0
        for piece in pieces:
            rows = slice(offset, offset := offset + piece.stop - piece.start)
            read = functools.partial(_unpacked, self._target, stored, known[key], rows)
            self._rows.setdefault(piece.source, {})[piece.start] = read
        return known[key]


def _unpacked(target: Target, stored: Format, packed: tuple[Tensor, ...], rows: slice) -> Any:
    return target.unpack(stored, packed)[rows].to(CPU)


def _stacked(parts: list[Callable[[], Any]]) -> Any:
    return stack([read() for read in parts])
