"""Run adapters on a bound program. Its graph, its kernels and its repacked weights stay as they are.

Each update is moved into its layer's basis, and those of stacked siblings become one. A kernel call then holds the
factors as further tensors of its weight. So an adapted program has the same decode step as its base.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.cpu.low_rank import pack_low_rank
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import FloatFormat, KernelSpec, LinearSpec, RowSpec, RowTransform
from qcompile.errors import QCompileError
from qcompile.ir.adapter import LowRank, Replacement, Update, Updates
from qcompile.ir.encodings import TieredEncoding
from qcompile.ir.encodings.tiered import to_rotated
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import bias_of, layer_name, layers_of, weight_of
from qcompile.ir.ops import LINEARS
from qcompile.ir.program import Constant, Program, constant_of, copy_graph, is_constant, shape_of
from qcompile.passes.basis import moved
from qcompile.passes.expand_tables import parts_of
from qcompile.report import some
from qcompile.runtime.bind import Bound, bind
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.memory import on_huge_pages
from qcompile.runtime.kernel_call import KernelCall
from qcompile.runtime.target import Kernel, OracleKernel, ReferenceTarget

Rows = Sequence[tuple[str, int, int]]  # ranges of the rows of named layers, end to end


def _linears(program: Program) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for node in layers_of(program):
        if node.target in LINEARS:
            found.setdefault(layer_name(node), []).append(node)
    return found


def linear_shapes(programs: Sequence[Program]) -> dict[str, tuple[int, ...]]:
    """The outputs and inputs of each linear."""
    return {name: shape_of(weight_of(uses[0])) for x in programs for name, uses in _linears(x).items()}


def adapted(bound: Bound, updates: Updates) -> Bound:
    """Return `bound` with the `updates` of those linears that it has."""
    linears = _linears(bound.program)
    own = {name: _in_basis(name, linears[name], updates[name]) for name in updates if name in linears}
    if not own:
        return bound
    if absorbed := _without_kernels(bound, own):
        bound = bind(bound.program, bound.machine, bound.repacked, kept=absorbed)
        why = "an adapter runs beside it, so the KV cache holds whole heads, which are larger"
        bound.slowed.warn(f"absorbing {some('layer', absorbed, 1)} into attention", why)
    for name in _without_kernels(bound, own):
        raise QCompileError(
            f"The layer {name} has no kernel of its own. Compile the adapter's folder, which merges it."
        )
    calls, rows = bound.kernel_calls, _rows(bound)
    stacked = {call: _stacked(held, own) for call, held in rows.items() if any(name in own for name, *_ in held)}
    native = {name: x for name, x in stacked.items() if isinstance(calls[name].kernel, CppKernel)}
    new = _on_native_kernels(calls, native)
    new |= _beside_kernels(bound, {name: x for name, x in stacked.items() if name not in native})
    module = fx.GraphModule(bound.module, copy_graph(bound.module.graph))
    for name, call in new.items():
        module.add_module(name, call)
    twins = {calls[name]: call for name, call in new.items()}
    return replace(bound, module=module, calls={layer: twins.get(call, call) for layer, call in bound.calls.items()})


def for_own_code(program: Program, updates: Updates) -> Updates:
    """The updates for the own code beside a graph. Where a change of basis is folded, that code sees it too."""
    found, linears = dict(updates), _linears(program)
    for name in updates.keys() & linears.keys():
        layer = QuantizedLayer.of(linears[name][0])
        at_run_time = len(layer.before) + bool(layer.order) + bool(layer.scales)
        if (basis := layer.weight.basis) and (basis.outputs or len(basis.inputs) > at_run_time):
            update = _in_basis(name, linears[name], updates[name])
            found[name] = [replace(update, down=replace(layer, weight=Constant.of(update.down)).folded())]
    return found


def _rows(bound: Bound) -> dict[str, Rows]:
    """What the weight of each linear's kernel call holds."""
    specs = ((node, node.meta.get("spec")) for node in bound.module.graph.find_nodes(op="call_module"))
    return {str(x.target): x.meta["rows"] for x, spec in specs if isinstance(spec, LinearSpec) and not spec.experts}


def _without_kernels(bound: Bound, layers: Iterable[str]) -> list[str]:
    found = {name for rows in _rows(bound).values() for name, *_ in rows}
    return [name for name in layers if name not in found]


def _in_basis(name: str, uses: Sequence[Node], updates: Sequence[Update]) -> LowRank:
    """The sum of a linear's updates, as one that its stored weight can take."""
    weight, bias = constant_of(weight_of(uses[0])), bias_of(uses[0])
    if (basis := weight.basis) is None or any(constant_of(weight_of(use)) is not weight for use in uses):
        raise QCompileError(
            f"The model does not record how its layer {name} was changed. If it was saved by an older qcompile, or has "
            "extra_passes, compile the float model again without those. Otherwise compile the adapter's folder, which "
            "merges it."
        )
    parts = []
    for update in updates:
        is_whole = isinstance(update, Replacement)
        if isinstance(update, Replacement):
            update = LowRank.of_matrix(update.weight.T if basis.is_transposed else update.weight, update.bias)
        if update.shape != (shape := shape_of(weight_of(uses[0]))):
            raise QCompileError(f"The layer {name} is {list(shape)}, and its update is {list(update.shape)}.")
        try:
            update = moved(update, basis)
        except (RuntimeError, IndexError, ZeroDivisionError) as error:
            raise QCompileError(f"The record of how {name} was changed is damaged. Quantize it again.") from error
        if is_whole:
            old_bias = constant_of(bias).float() if is_constant(bias) else 0
            update = LowRank.of_matrix(update.up @ update.down - weight.float(), update.up @ update.offset - old_bias)
        parts.append(update)
    total = LowRank.sum(parts)
    if isinstance(weight.format, TieredEncoding):  # it runs beside the high part, whose input is scaled and rotated
        return replace(total, down=to_rotated(total.down, parts_of(weight).shared()["column_scales"]))
    return total


def _stacked(rows: Rows, updates: Mapping[str, LowRank]) -> LowRank:
    """The update of a kernel's weight, which holds these `rows`."""
    parts = []
    for name in dict.fromkeys(name for name, *_ in rows if name in updates):
        up = updates[name].up
        pieces = [up[start:stop] if x == name else up.new_zeros(stop - start, up.shape[1]) for x, start, stop in rows]
        parts.append(replace(updates[name], up=torch.cat(pieces)))
    return LowRank.sum(parts)


def _on_native_kernels(calls: Mapping[str, KernelCall], updates: Mapping[str, LowRank]) -> dict[str, KernelCall]:
    """The CPU's linear runs the factors itself. They are int8 unless the layer is meant to be exact."""
    packed = {}
    for name, update in updates.items():
        spec = calls[name].spec
        assert isinstance(spec, LinearSpec)
        is_exact = spec.exact_activations or isinstance(spec.weight, FloatFormat)
        packed[name] = pack_low_rank(update, in_int8=not is_exact)
    held = iter(on_huge_pages([x for factors in packed.values() for x in factors]))
    return {
        name: _with_factors(calls[name], calls[name].kernel, *(next(held) for _ in x)) for name, x in packed.items()
    }


def _with_factors(call: KernelCall, kernel: Kernel, *factors: Tensor) -> KernelCall:
    operands = call.operands()
    return KernelCall(call.spec, kernel, operands._replace(weight=(*operands.weight, *factors)))


@dataclass(frozen=True)
class _Beside:
    """Runs an adapter's two products in torch, and gives their result to the layer's kernel as its residual."""

    spec: LinearSpec
    product: Kernel  # with a residual and no activation
    prologue: Kernel | None  # up to the rounding, which the adapter's input does not get

    @property
    def name(self) -> str:
        return self.product.name

    def __call__(self, x: Tensor, operands: Operands) -> Tensor:
        spec, (*weight, down, up, offset) = self.spec, operands.weight
        rows = self.prologue(x, operands._replace(weight=(), bias=None, residual=None)) if self.prologue else x
        added = F.linear(F.linear(rows.to(spec.dtype), down, offset), up)
        late = operands.residual if spec.activation and not spec.residual_first else None
        if operands.residual is not None and late is None:
            added = added + operands.residual
        y = self.product(x, operands._replace(weight=tuple(weight), residual=added))
        if spec.activation:
            y = spec.activation(y[..., : spec.outputs]) * y[..., spec.outputs :] if spec.gated else spec.activation(y)
        return (y if late is None else y + late).contiguous()


def _beside_kernels(bound: Bound, updates: Mapping[str, LowRank]) -> dict[str, KernelCall]:
    calls, new = bound.kernel_calls, {}
    generated = [name for name in updates if not isinstance(calls[name].kernel, OracleKernel)]
    specs = list(dict.fromkeys(spec for name in generated for spec in _parts(calls[name].spec) if spec))
    built = bound.machine.target().build(specs) if specs else {}
    for name, update in updates.items():
        call, (product, prologue) = calls[name], _parts(calls[name].spec)
        assert isinstance(call.spec, LinearSpec)
        if isinstance(call.kernel, OracleKernel):
            rows = OracleKernel(prologue, ReferenceTarget()) if prologue else None
            kernel = _Beside(call.spec, replace(call.kernel, spec=product), rows)
        else:
            kernel = _Beside(call.spec, built[product], built[prologue] if prologue else None)
        factors = (
            x.to(bound.machine.device, call.spec.dtype).contiguous() for x in (update.down, update.up, update.offset)
        )
        new[name] = _with_factors(call, kernel, *factors)
    return new


def _parts(spec: KernelSpec) -> tuple[LinearSpec, RowSpec | None]:
    """The specs of the kernels that `_Beside` calls."""
    assert isinstance(spec, LinearSpec)
    transform = replace(spec.prologue, rounding=None)
    prologue = None if transform == RowTransform() else RowSpec(spec.weight.columns, spec.dtype, transform)
    return replace(spec, activation=None, gated=False, residual=True, residual_first=False), prologue
