"""Make a program runnable on one device: lower and fuse it, build its kernels, and repack its weights for them."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from qcompile.codegen.cpu.source import rounds_activations
from qcompile.codegen.oracle import Operands, each_expert
from qcompile.codegen.spec import FloatFormat, Format, KernelSpec, RowSpec
from qcompile.errors import KernelBuildError, NotCapturedError, QCompileError, choice, first_line, warn
from qcompile.ir.encodings import TieredEncoding
from qcompile.ir.interpreter import CPU, Placement
from qcompile.ir.nodes import args_of, insert, remove_dead, replace_node
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program, constant_of, copy_graph, is_constant
from qcompile.ir.split_model import with_constants
from qcompile.passes.device import DEVICE_PASSES
from qcompile.passes.expand_tables import with_parts
from qcompile.passes.fuse import Piece, pieces_of, stack
from qcompile.passes.lower import Launch, Lowering, format_for, launch
from qcompile.passes.running import run_passes
from qcompile.runtime.cpu import CppTarget
from qcompile.runtime.cpu.attention import with_native_attention
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.recurrences import with_native_scans
from qcompile.runtime.cpu.saved_weights import SavedWeights
from qcompile.runtime.kernel_call import KernelCall
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.runtime.step_graph import causal_attention
from qcompile.runtime.target import FLOAT_PRODUCTS, WIDENED, Kernel, OracleKernel, ReferenceTarget, Target
from qcompile.system import weight_cache
from qcompile.system.torch_private import lazy_graph_module

Repacked = WeakKeyDictionary[Constant, dict[Hashable, tuple[Tensor, ...]]]  # by the first of a stack's weights

NARROWED_ON_A_GPU = (torch.float64,)  # to float32
_LARGE_SHARE = 1 / 16  # of all weights' bytes. The others stay in the graph's order, in which they are read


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

    def target(self) -> Target:
        if self.generator is Kernels.CPP:
            return CppTarget()
        if self.generator is Kernels.REFERENCE:
            return ReferenceTarget()
        from qcompile.runtime.gpu import TritonTarget

        return TritonTarget(self.device)

    def check(self) -> None:
        """Refuse a choice that cannot work. Where the choice is "auto", `bind` falls back instead."""
        if self.generator is Kernels.CPP and self.device.type != "cpu":
            raise QCompileError(f"There are no C++ kernels for {self.device}. Use the CPU, or kernels='reference'.")
        if self.kernels is Kernels.TRITON:
            try:
                self.target()
            except KernelBuildError as error:
                raise QCompileError(f"kernels='triton' cannot be used: {error}.") from error

    def placement(self, program: Program) -> Placement:
        """Choose the device and dtypes. A CPU computes in float32, though Triton's interpreter keeps float16."""
        if self.device.type != "cpu":
            return Placement(self.device, NARROWED_ON_A_GPU)
        if self.generator is Kernels.TRITON:
            return Placement(self.device, (torch.bfloat16, torch.float64))
        return Placement.in_float32(program, self.device)


def machine_for(device: Any, kernels: str, exact_activations: bool) -> Machine:
    try:
        place = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = first_line(error)
        raise QCompileError(f"device={device!r} cannot be used ({cause}). Pick one that this machine has.") from error
    if place.type == "meta":
        raise QCompileError("A model on the meta device has no weights. Load them, and name a real device.")
    machine = Machine(place, choice("kernels", Kernels, kernels), bool(exact_activations))
    machine.check()
    return machine


@dataclass(frozen=True, eq=False)
class Bound:
    """A program that is ready to run: lowered for one machine, with its kernels built and its weights repacked."""

    program: Program  # as before lowering, with its weights read back from the kernels' copies
    module: fx.GraphModule  # flat inputs to flat outputs
    machine: Machine
    placement: Placement
    calls: dict[str, KernelCall]  # by layer name
    fallback: str | None  # why the kernels are not generated ones, if they were meant to be
    slowed: Slowdowns = field(default_factory=Slowdowns)
    repacked: Repacked = field(default_factory=WeakKeyDictionary)  # with which `program` binds again in no more memory
    stacks: Sequence[tuple[Constant, ...]] = ()  # the weights that each kernel of several layers has, in its order
    forward: fx.GraphModule = field(init=False)  # `module`, with its state ops on kernels where there are any
    _variants: dict[Hashable, fx.GraphModule] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "forward", self._with_state_kernels(self.module))

    def _with_state_kernels(self, module: fx.GraphModule) -> fx.GraphModule:
        kernels = (call.kernel for call in self.kernel_calls.values())
        if native := next((kernel for kernel in kernels if isinstance(kernel, CppKernel)), None):
            return with_native_attention(with_native_scans(module, native.library), native, self.rounds_activations)
        if self.machine.generator is not Kernels.TRITON or self.fallback:
            return module
        from qcompile.runtime.gpu.forward import with_state_kernels

        return with_state_kernels(module, self.machine.device, self.slowed)

    @property
    def rounds_activations(self) -> bool:
        """Whether the kernels round linears' inputs to 8 bits of their own accord, as a CPU's do for packed weights."""
        kernels = (call.kernel for call in self.kernel_calls.values())
        is_allowed = not self.machine.exact_activations
        return is_allowed and any(isinstance(x, CppKernel) and rounds_activations(x.spec) for x in kernels)

    def variant(self, *changes: Callable[[fx.Graph], None]) -> fx.GraphModule:
        """Return `forward` with `changes` made to its graph. It shares the kernels and the weights."""
        if changes not in self._variants:
            graph = copy_graph(self.module.graph)
            for change in changes:
                change(graph)
            self._variants[changes] = self._with_state_kernels(fx.GraphModule(self.module, graph))
        return self._variants[changes]

    @property
    def kernel_calls(self) -> dict[str, KernelCall]:
        """Every kernel call, by its name in `module`."""
        return {name: call for name, call in self.module.named_children() if isinstance(call, KernelCall)}

    @property
    def kernel_names(self) -> dict[str, str]:
        return {layer: call.kernel.name for layer, call in self.calls.items()}


def lowered(
    program: Program, placement: Placement, exact_activations: bool = False, kept: Collection[str] = ()
) -> Program:
    result = replace(program, graph=copy_graph(program.graph))
    run_passes(result, Lowering(placement, exact_activations, kept), DEVICE_PASSES)
    return result


def bind(
    program: Program,
    machine: Machine,
    repacked: Repacked | None = None,
    kept: Collection[str] = (),
    *,
    checksum: str | None = None,
) -> Bound:
    """Bind a program to `machine`. Programs that are given the same `repacked` share their repacked weights."""
    return bind_all([program], machine, repacked, kept, checksum=checksum)[0][0]


def bind_all(
    programs: Sequence[Program],
    machine: Machine,
    repacked: Repacked | None = None,
    kept: Collection[str] = (),
    *,
    checksum: str | None = None,
) -> tuple[list[Bound], Callable[[Constant], Constant]]:
    """Bind programs, building their kernels together. Also returns the map from a constant to its bound copy.

    With the `checksum` of the artifact that holds just these programs, a CPU's repacked weights are kept on disk.
    """
    if not programs:
        return [], functools.cache(lambda constant: Constant.of(constant.stored(), constant.type.dtype))
    placement = machine.placement(programs[0])
    graphs = [lowered(program, placement, machine.exact_activations, kept) for program in programs]
    calls = [Launch(*args_of(node)) for fused in graphs for node in fused.find(launch)]
    weights = [(call.spec, call.weight) for call in calls if call.weight and not isinstance(call.spec, RowSpec)]
    is_large = sum(constant_of(x).nbytes for _, x in weights) >= weight_cache.LEAST_BYTES
    is_first_load = bool(checksum and is_large and not weight_cache.has(checksum))
    target, kernels, fallback = _built(graphs, machine, starts_step=is_first_load)
    repacked = WeakKeyDictionary() if repacked is None else repacked
    saved = _saved_weights(checksum, weights, target) if checksum and is_large else None
    binder = _Binder(target, kernels, placement, repacked, saved)
    stacked = [_stacks(fused) for fused in graphs]
    modules = [binder.module(x.graph, bool(checksum and x.signature.language_model)) for x in graphs]
    held = binder.held
    binder.share_with(held)
    skipped = {"the cache of repacked weights": why} if saved and (why := saved.keep()) else {}
    stacks = ([tuple(map(held, stack)) for stack in own] for own in stacked)
    slowed = functools.partial(Slowdowns, {**target.refused, **skipped})
    return [
        Bound(with_constants(program, held), module, machine, placement, calls, fallback, slowed(), repacked, own)
        for program, (module, calls), own in zip(programs, modules, stacks, strict=True)
    ], held


def _saved_weights(checksum: str, weights: Sequence[tuple[Any, Node]], target: Target) -> SavedWeights | None:
    if not isinstance(target, CppTarget):
        return None
    stacks = [(spec.weight, spec.experts, [(x.layer, x.start, x.stop) for x in pieces_of(y)]) for spec, y in weights]
    return SavedWeights(checksum, repr((stacks, target.repacking_key(spec.weight for spec, _ in weights))))


def _stacks(fused: Program) -> list[tuple[Constant, ...]]:
    found = (pieces_of(weight) for node in fused.find(launch) if (weight := Launch(*args_of(node)).weight))
    whole = (pieces for pieces in found if all(x.stop - x.start == x.source.type.shape[0] for x in pieces))
    return [tuple(piece.source for piece in pieces) for pieces in whole if len(pieces) > 1]


def kernel_names(programs: Sequence[Program], machine: Machine) -> dict[str, str]:
    """Name the kernel that would run each layer. This builds the kernels, but reads no weight."""
    graphs = [lowered(program, machine.placement(program), machine.exact_activations) for program in programs]
    kernels = _built(graphs, machine)[1]
    nodes = (node for fused in graphs for node in fused.find(launch))
    return {name: kernels[args_of(node)[0]].name for node in nodes for name in node.meta.get("layers", ())}


def _start_step(target: CppTarget, fused: Program, specs: Sequence[KernelSpec]) -> None:
    layers = filter(None, map(causal_attention, fused.find(qc.attention.default)))
    rounds = any(rounds_activations(x) for x in specs if not isinstance(x, RowSpec) and target.reads(x.weight))
    with suppress(KernelBuildError):  # which `build` meets too
        target.start_step([x[0] for x in layers], fused.dtype, rounds=rounds, scans=bool(fused.find(qc.scan.default)))


def _built(
    graphs: Sequence[Program], machine: Machine, *, starts_step: bool = False
) -> tuple[Target, dict[KernelSpec, Kernel], str | None]:
    specs, fallback = _specs(graphs), None
    try:
        target = machine.target()
        if starts_step and isinstance(target, CppTarget) and graphs[0].signature.language_model:
            _start_step(target, graphs[0], specs)
        kernels = _kernels(target, specs, machine.generator)
    except KernelBuildError as error:
        fallback = str(error)
        warn(f"Running on plain torch, which is slow: {error}.")
        target = ReferenceTarget()
        kernels = target.build(specs)
    if any(kernel.name.endswith(FLOAT_PRODUCTS) for kernel in kernels.values()):
        warn(
            "Some layers multiply their rounded inputs as floats, which is slow; the report names them. Use a "
            "group_size that is a multiple of 32, and an activation_group_size that is a multiple of that, or None. "
            "On an NVIDIA GPU, integer products also need sm_80 or later."
        )
    if any(WIDENED in kernel.name for kernel in kernels.values()):
        warn(
            "Some trellis weights take two more bits each in memory, which is slow; the report names them. Use a "
            "group_size that is a multiple of 32, or None."
        )
    return target, kernels, fallback


def _kernels(target: Target, specs: Sequence[KernelSpec], generator: Kernels) -> dict[KernelSpec, Kernel]:
    """Build `specs`. A layer whose encoding the generator has no fragment for gets the reference kernel."""
    kernels = target.build([spec for spec in specs if isinstance(spec, RowSpec) or target.reads(spec.weight)])
    lacking = {spec: spec.weight.name for spec in specs if not isinstance(spec, RowSpec) and spec not in kernels}
    for name in sorted(set(lacking.values())):
        warn(f"There is no {generator.value} kernel for the encoding {name!r}, so its layers run on plain torch.")
    for spec, name in lacking.items():
        kernels[spec] = OracleKernel(spec, ReferenceTarget(), f"reference (no {generator.value} kernel for {name})")
    return kernels


def require(holds: bool) -> None:
    """Check a condition on sizes that capture found in the model's code."""
    if not holds:
        raise NotCapturedError(
            "The model's code took another path, or fails, at these input sizes. Pass sizes like the example's, or "
            "compile again with an example of this shape."
        )


def _specs(graphs: Sequence[Program]) -> list[KernelSpec]:
    return list(dict.fromkeys(args_of(node)[0] for fused in graphs for node in fused.find(launch)))


class _Binder:
    """Turns `launch` nodes into `KernelCall` modules. Each weight is loaded once, repacked and dropped."""

    def __init__(
        self,
        target: Target,
        kernels: dict[KernelSpec, Kernel],
        placement: Placement,
        repacked: Repacked,
        saved: SavedWeights | None,
    ) -> None:
        self._target, self._kernels, self._placement = target, kernels, placement
        self._repacked, self._saved = repacked, saved
        self._rows: dict[Constant, dict[int, Callable[[], Any]]] = {}  # how to read a weight's rows back, by first row
        self._stacks: list[Sequence[Piece]] = []  # that were repacked
        self._value = functools.cache(Constant.stored)
        self._held: dict[Constant, Constant] = {}

    def module(self, graph: fx.Graph, is_lazy: bool) -> tuple[fx.GraphModule, dict[str, KernelCall]]:
        """What takes memory for a while comes before most weights do: generating the code, and the largest weights."""
        root, launches, layers = nn.Module(), dict[str, Launch](), dict[str, str]()
        for node in graph.find_nodes(op="call_function", target=launch):
            launches[node.name] = call = Launch(*args_of(node))
            root.add_module(node.name, nn.Module())  # which holds its place
            layers |= dict.fromkeys(node.meta.get("layers", ()), node.name)
            with graph.inserting_before(node):
                bound = graph.call_module(node.name, (call.x, *filter(None, (call.residual, call.chosen))))
            node.replace_all_uses_with(bound, propagate_meta=True)
            bound.meta["spec"] = call.spec
            bound.meta["rows"] = [(x.layer, x.start, x.stop) for x in pieces_of(call.weight)] if call.weight else []
        remove_dead(graph)
        for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
            replace_node(node, insert(node, require, node.args[0], type=None))
        graph = copy_graph(graph)  # a graph remembers its erased nodes, and their weights
        for node in filter(is_constant, graph.nodes):
            root.register_buffer(node.name, self._placement(self._value(node.meta.pop("constant"))))
            node.target = node.name
        # A loaded language model may only ever run its step.
        module = (lazy_graph_module if is_lazy else fx.GraphModule)(root, graph)
        sizes = {name: constant_of(call.weight).nbytes if call.weight else 0 for name, call in launches.items()}
        large, calls = sum(sizes.values()) * _LARGE_SHARE, dict[str, KernelCall]()
        for name in sorted(launches, key=lambda name: sizes[name] <= large):
            calls[name] = self._kernel_call(launches[name])
            module.add_module(name, calls[name])
        return module, {layer: calls[name] for layer, name in layers.items()}

    def held(self, constant: Constant) -> Constant:
        """Return an equal constant that keeps neither the source model nor a second copy of the weight alive."""
        if constant not in self._held:
            self._held[constant] = self._read_back(constant)
        return self._held[constant]

    def _read_back(self, constant: Constant) -> Constant:
        if isinstance(constant.format, TieredEncoding):
            return with_parts(constant, self.held)
        if constant not in self._rows:
            return replace(Constant.of(self._value(constant), constant.type.dtype), basis=constant.basis)
        parts = [read for _, read in sorted(self._rows[constant].items())]
        return replace(constant, load=functools.partial(_stacked, parts))

    def share_with(self, held: Callable[[Constant], Constant]) -> None:
        """Let programs of the `held` constants find the weights that were repacked."""
        for pieces in self._stacks:
            same = [replace(piece, source=held(piece.source)) for piece in pieces]
            packed = self._repacked[pieces[0].source][self._key(pieces)]
            self._repacked.setdefault(same[0].source, {})[self._key(same)] = packed

    def _key(self, pieces: Sequence[Piece]) -> Hashable:
        return type(self._target), *((weakref.ref(piece.source), piece.start, piece.stop) for piece in pieces)

    def _kernel_call(self, call: Launch) -> KernelCall:
        def vector(node: Node | None, dtype: torch.dtype) -> Tensor | None:
            return self._value(constant_of(node)).to(self._placement.device, dtype) if node else None

        bias, gain, shift = (vector(node, torch.float32) for node in (call.bias, call.gain, call.shift))
        weight = self._pack(call.weight, call.spec.experts) if call.weight else ()
        operands = Operands(weight, bias, gain, shift, vector(call.order, torch.int32))
        return KernelCall(call.spec, self._kernels[call.spec], operands)

    def _pack(self, node: Node, experts: int) -> tuple[Tensor, ...]:
        pieces, stored = pieces_of(node), format_for(constant_of(node), experts)
        target = self._target if self._target.reads(stored) else ReferenceTarget()
        known = self._repacked.setdefault(pieces[0].source, {})

        def pack() -> tuple[Tensor, ...]:
            value = constant_of(node).stored()
            value = value.to(stored.dtype) if isinstance(stored, FloatFormat) else value
            value = value.to(self._placement.device) if isinstance(target, ReferenceTarget) else value
            return target.pack_experts(each_expert(value, experts)) if experts else target.pack(value)

        if (key := self._key(pieces)) not in known:
            known[key] = self._saved.next(stored, experts, pack) if self._saved and target is self._target else pack()
        self._stacks.append(pieces)
        offset = 0
        for piece in pieces:
            rows = slice(offset, offset := offset + piece.stop - piece.start)
            read = functools.partial(_unpacked, target, stored, known[key], rows, experts)
            self._rows.setdefault(piece.source, {})[piece.start] = read
        return known[key]


def _unpacked(target: Target, stored: Format, packed: tuple[Tensor, ...], rows: slice, experts: int) -> Any:
    if not experts:
        return target.unpack(stored, packed)[rows].to(CPU)
    parts: list[Any] = [target.unpack_expert(stored, packed, index).to(CPU) for index in range(experts)]
    return torch.stack(parts) if isinstance(stored, FloatFormat) else stack(parts)


def _stacked(parts: list[Callable[[], Any]]) -> Any:
    return stack([read() for read in parts])
