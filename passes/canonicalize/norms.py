"""Recognise norms and activations, however they are written out.

A formula made of smooth arithmetic on one tensor is recognised by its values: it is run in float64 over many orders of
magnitude, and compared with the op that it might be. Ops with corners, such as `clamp`, could agree on the probe and
differ elsewhere, so a formula that holds one is left alone.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir import ops
from qcompile.ir.interpreter import Placement, evaluate
from qcompile.ir.nodes import args_of, arguments_of, cast, either_order, insert, insert_constant, is_call, packet_of
from qcompile.ir.ops import Activation, aten, qc
from qcompile.ir.program import Constant, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.rewriting import ADD, DIV, MUL

_REDUCTIONS = {aten.mean, aten.sum, aten.var, aten.std, aten.linalg_vector_norm, aten.norm}
_CURVES = {aten.tanh, aten.sigmoid, aten.erf, aten.exp}
_ARITHMETIC = {aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg}
_POWERS = {aten.pow, aten.square, aten.sqrt, aten.rsqrt, aten.reciprocal}
_SMOOTH = _REDUCTIONS | _CURVES | _ARITHMETIC | _POWERS | {aten._to_copy}
_LONGEST = 16  # ops in a formula
_TOLERANCE = 1e-6


class _Float64(Placement):
    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if dtype.is_floating_point else dtype


def _is_vector(value: object, width: int) -> bool:
    """Whether it is a constant that varies along the last axis alone."""
    return is_constant(value) and constant_of(value).numel in (1, width) and set(shape_of(value)[:-1]) <= {1}


def _is_smooth(node: Node, shape: tuple[int, ...]) -> bool:
    if packet_of(node) not in _SMOOTH or not is_tensor(node) or node.kwargs.get("rounding_mode"):
        return False
    if packet_of(node) in _REDUCTIONS:
        named = arguments_of(node)
        if list(named.get("dim") or ()) not in ([-1], [len(shape) - 1]) or named.get("ord", named.get("p", 2)) != 2:
            return False
    return type_of(node).dtype.is_floating_point and shape_of(node) in (shape, (*shape[:-1], 1))


def _formulas(result: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Each `x` of which `result` is a smooth function, nearest first, with the ops in between."""
    shape = shape_of(result)
    frontier, inside = {result}, list[Node]()
    while frontier and len(inside) < _LONGEST and _is_smooth(latest := max(frontier), shape):
        inside.append(latest)
        frontier = (frontier - {latest}) | {x for x in latest.all_input_nodes if not _is_vector(x, shape[-1])}
        if len(frontier) == 1 and is_tensor(x := min(frontier)) and shape_of(x) == shape:
            yield x, list(inside)


def _written_out(node: Node) -> Node | None:
    if node.target not in MUL + DIV or not shape_of(node) or not isinstance(shape_of(node)[-1], int):
        return None
    # A LayerNorm holds an RMSNorm of the centred row, so the formula with the most reductions goes first.
    for x, inside in sorted(_formulas(node), key=lambda found: -sum(packet_of(op) in _REDUCTIONS for op in found[1])):
        kinds = set(map(packet_of, inside))
        is_candidate = type_of(x).dtype.is_floating_point and kinds & (_REDUCTIONS | _CURVES)
        if is_candidate and (found := _as_norm(node, x, inside) if kinds & _REDUCTIONS else _as_activation(node, x)):
            return found
    return None


def _probe(result: Node, x: Node, rows: Tensor) -> Tensor:
    return evaluate(result, {x: rows.expand(*[1] * (len(shape_of(x)) - 2), -1, -1)}, _Float64()).reshape(rows.shape)


def _samples(width: int, low: int, high: int) -> Tensor:
    """Rows whose sizes run from `10 ** low` to `10 ** high`, with a mean and with no entry near zero."""
    count = (high - low) * max(1, 256 // width) + 1
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(count, width, generator=generator, dtype=torch.float64) + 0.5
    signs = torch.where((torch.arange(width) + torch.arange(count)[:, None]) % 3 == 0, -1.0, 1.0)
    return noise * signs * torch.logspace(low, high, count, dtype=torch.float64)[:, None]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return bool(((actual - expected).abs().amax(-1) <= _TOLERANCE * expected.abs().amax(-1) + 1e-12).all())


def _as_activation(node: Node, x: Node) -> Node | None:
    rows = _samples(shape_of(x)[-1], -2, 2)
    actual = _probe(node, x, rows)
    kind = next((kind for kind in Activation if _agree(actual, kind(rows))), None)
    result = type_of(node)
    return kind and insert(node, qc.activation.default, cast(node, x, result.dtype), kind.value, type=result)


def _as_norm(node: Node, x: Node, inside: list[Node]) -> Node | None:
    """Fit `n(x) * gain + shift`: `n` is odd, which gives the shift, and `eps` vanishes beside a huge row."""
    width = shape_of(x)[-1]
    rows = _samples(width, -6, 3)
    huge, small = rows[-1:] * 1e9, rows[:1] * 1e3
    plus, minus, damped = _probe(node, x, torch.cat([huge, -huge, small]))
    shift, actual = (plus + minus) / 2, _probe(node, x, rows)
    for centre in (False, True):
        gain = (plus - shift) / ops.norm(huge, None, None, 0.0, centre)[0]
        ratio = (damped - shift).norm() / ops.norm(small, gain, None, 0.0, centre).norm()  # sqrt(ms / (ms + eps))
        square = (small - small.mean() * centre).square().mean()
        eps = max(0.0, float(f"{float(square * (ratio**-2 - 1)):.7g}"))
        eps = 0.0 if eps < 1e-18 else eps
        if _agree(actual, ops.norm(rows, gain, shift, eps, centre)):
            names = [used.meta["name"] for op in inside for used in op.all_input_nodes if is_constant(used)]
            vectors = _vectors(node, names[0] if names else "norm", gain.float(), shift.float())
            x = cast(node, x, type_of(node).dtype)
            return insert(node, qc.norm.default, x, *vectors, eps, centre, type=type_of(node))
    return None


def _vectors(before: Node, name: str, gain: Tensor, shift: Tensor) -> list[Node | None]:
    """A norm's gain and shift as operands, each left out if it does nothing."""
    return [
        None if (gain == 1).all() else insert_constant(before, name, Constant.of(gain)),
        None if (shift.abs() < 1e-12).all() else insert_constant(before, f"{name}.shift", Constant.of(shift)),
    ]


def _built_in(node: Node) -> Node | None:
    if node.target in (aten.silu.default, aten.relu.default, aten.gelu.default):
        x, *approximate = args_of(node)
        kind = "gelu_tanh" if approximate == ["tanh"] else packet_of(node).__name__
        return insert(node, qc.activation.default, x, kind, type=type_of(node))
    if node.target is aten.layer_norm.default:
        x, shape, gain, shift, eps, _ = args_of(node)
    elif node.target is aten.rms_norm.default:
        (x, shape, gain, eps), shift = args_of(node), None
        eps = torch.finfo(torch.promote_types(type_of(x).dtype, torch.float32)).eps if eps is None else eps
    else:
        return None
    centre = node.target is aten.layer_norm.default
    return insert(node, qc.norm.default, x, gain, shift, eps, centre, type=type_of(node)) if len(shape) == 1 else None


def _absorb(node: Node) -> Node | None:
    """Fold a constant factor or term after a norm into its gain and shift."""
    for norm, other in either_order(node, MUL + ADD):
        if not (is_call(norm, qc.norm.default) and len(norm.users) == 1 and type_of(norm) == type_of(node)):
            continue
        x, gain, shift, *rest = args_of(norm)
        width = shape_of(x)[-1]
        if not _is_vector(other, width) or not all(part is None or is_constant(part) for part in (gain, shift)):
            continue
        value = constant_of(other).float().flatten()
        gains = constant_of(gain).float() if gain else torch.ones(width)
        shifts = constant_of(shift).float() if shift else torch.zeros(width)
        gains, shifts = (gains * value, shifts * value) if node.target in MUL else (gains, shifts + value)
        vectors = _vectors(node, (gain or other).meta["name"], gains, shifts)
        return insert(node, qc.norm.default, x, *vectors, *rest, type=type_of(node))
    return None


def _between_casts(node: Node) -> Node | None:
    """Drop the casts to and from float32 around a norm, which works in float32 or wider by itself."""
    if not (is_call(node, aten._to_copy.default) and is_call(norm := node.args[0], qc.norm.default)):
        return None
    wide, *rest = args_of(norm)
    is_widened = is_call(wide, aten._to_copy.default) and type_of(wide).dtype == torch.float32
    if is_widened and type_of(x := args_of(wide)[0]) == type_of(node):
        return insert(node, qc.norm.default, x, *rest, type=type_of(node))
    return None


RULES = (_built_in, _absorb, _between_casts, _written_out)
