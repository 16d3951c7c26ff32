"""The verifier, which checks a program's structure, types and shapes after every pass."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

import qcompile.ir.state  # noqa: F401  (it defines the state ops)
from qcompile.errors import QCompileError
from qcompile.ir.nodes import args_of, describe, weight_of
from qcompile.ir.ops import PACKED_OPS, ROW_TRANSFORMS, aten, qc
from qcompile.ir.program import Program, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.ir.rounding import Rounding
from qcompile.system.torch_private import OpOverload, schema_of

Problems = Iterator[str]

_KEEP_SHAPE = (*ROW_TRANSFORMS, qc.round_cache.default, qc.activation.default, qc.rope.default)


def verify(program: Program, after: str) -> None:
    """Raise an error that names the step `after` and the node, if the program is malformed."""
    seen: set[Node] = set()
    for node in program.graph.nodes:
        for problem in _problems(node, seen):
            raise QCompileError(f"The graph is malformed after {after}: {describe(node)} {problem}.")
        seen.add(node)
    if len(program.inputs) != len(program.signature.inputs):
        raise QCompileError(f"The graph is malformed after {after}: its inputs are not those of its signature.")


def _problems(node: Node, seen: set[Node]) -> Problems:
    if not seen.issuperset(node.all_input_nodes):
        yield "uses a value before it is computed"
    if node.op == "get_attr" and constant_of(node).type != type_of(node):
        yield "does not have its constant's type"
    if node.op == "output" and not all(map(is_tensor, node.all_input_nodes)):
        yield "is not a list of tensors"
    if isinstance(node.target, OpOverload):
        schema = schema_of(node.target)
        if schema.is_mutable:
            yield "writes to its input"
        if not is_tensor(node) and [str(result.type) for result in schema.returns] == ["Tensor"]:
            yield "has no type"
    if node.target in _KEEP_SHAPE and shape_of(node) != shape_of(args_of(node)[0]):
        yield "does not keep its input's shape"
    if node.target in PACKED_OPS and not (is_constant(weight := weight_of(node)) and constant_of(weight).format):
        yield "has no packed weight"
    elif rule := _RULES.get(node.target):
        yield from rule(node, *args_of(node))


def _vectors(width: int, **operands: Node | None) -> Problems:
    for name, operand in operands.items():
        if operand is not None and shape_of(operand) != (width,):
            yield f"has a {name} of shape {list(shape_of(operand))}, not [{width}]"


def _product(node: Node, x: Node, weight: Node) -> Problems:
    if shape_of(weight) != (shape_of(node)[-1], shape_of(x)[-1]):
        yield f"maps {type_of(x)} to {type_of(node)} with a weight of shape {list(shape_of(weight))}"


def _float_linear(node: Node, x: Node, weight: Node, bias: Node | None) -> Problems:
    if len(shape_of(weight)) == 2:
        yield from _product(node, x, weight)
    if is_constant(weight) and constant_of(weight).format:
        yield "reads a packed weight"


def _linear(node: Node, x: Node, weight: Node, bias: Node | None, order: Node | None) -> Problems:
    yield from _product(node, x, weight)
    yield from _vectors(shape_of(node)[-1], bias=bias)
    yield from _vectors(shape_of(x)[-1], order=order)


def _routing(node: Node, x: Node, chosen: Node, matrix: tuple[Any, ...]) -> Problems:
    choices = shape_of(chosen)
    if type_of(chosen).dtype != torch.int64 or not choices or shape_of(x)[:-1] not in (choices, (*choices[:-1], 1)):
        yield f"cannot send {type_of(x)} to the experts that {type_of(chosen)} names"
    elif shape_of(x)[:-1] != choices and not isinstance(choices[-1], int):
        yield "sends each row to a number of experts that is not fixed"
    if (*shape_of(node), shape_of(x)[-1]) != (*choices, *matrix):
        yield f"maps {type_of(x)} to {type_of(node)} with matrices of shape {list(matrix)}"


def _float_experts(node: Node, x: Node, weight: Node, chosen: Node) -> Problems:
    yield from _routing(node, x, chosen, shape_of(weight)[1:])


def _experts(node: Node, x: Node, weight: Node, chosen: Node, count: int) -> Problems:
    rows, columns = shape_of(weight)
    if count < 1 or rows % count:
        yield f"cannot share {rows} rows among {count} experts"
    else:
        yield from _routing(node, x, chosen, (rows // count, columns))


def _embedding(node: Node, ids: Node, weight: Node, _: torch.dtype) -> Problems:
    if shape_of(node) != (*shape_of(ids), shape_of(weight)[1]):
        yield "does not give one row of its table for each index"


def _norm(node: Node, x: Node, gain: Node | None, shift: Node | None, *_: Any) -> Problems:
    yield from _vectors(shape_of(x)[-1], gain=gain, shift=shift)


def _hadamard(node: Node, x: Node, block: int) -> Problems:
    if block < 1 or block & (block - 1):
        yield f"has a block of {block}, which is not a power of two"


def _permute_channels(node: Node, x: Node, order: Node) -> Problems:
    yield from _vectors(shape_of(x)[-1], order=order)


def _round_activations(node: Node, x: Node, bits: int, group_size: int, reach: float) -> Problems:
    width = shape_of(x)[-1]
    has_codes = Rounding(bits, group_size, reach).is_fp8 or (bits in (4, 8) and 1 <= reach <= 127)
    if not has_codes or not isinstance(width, int) or not 1 <= group_size <= width:
        yield f"cannot round {type_of(x)} to {bits} bits in groups of {group_size} with a reach of {reach}"


def _patches(node: Node, x: Node, *fields: list[Any]) -> Problems:
    kernel, stride, dilation, before, after = fields
    is_plain = all(len(field) == len(kernel) and all(type(n) is int and n < 1 << 24 for n in field) for field in fields)
    if not (is_plain and 1 <= len(kernel) <= 3 and min(kernel + stride + dilation) > 0 and min(before + after) >= 0):
        yield "has a kernel, stride, dilation or padding that no convolution can have"
    elif not len(shape_of(node)) == len(shape_of(x)) > len(kernel):
        yield f"cannot gather {type_of(node)} from {type_of(x)}"
    elif shape_of(node)[-1] != math.prod(kernel) * shape_of(x)[-1]:
        yield "does not give each tap's channels"


def _round_cache(node: Node, x: Node, bits: int) -> Problems:
    if bits not in (4, 8):
        yield f"has {bits} bits, not 4 or 8"


def _attention(node: Node, q: Node, k: Node, v: Node, *settings: Any) -> Problems:
    *_, causal, window, _, chunk, sinks, slopes, biases = settings
    if any(len(shape_of(x)) != 4 for x in (q, k, v)):
        yield "does not take [batch, heads, length, width]"
    elif shape_of(q)[1] % shape_of(k)[1] or shape_of(k)[1:3] != shape_of(v)[1:3] or shape_of(q)[3] != shape_of(k)[3]:
        yield f"cannot attend from {type_of(q)} over {type_of(k)} and {type_of(v)}"
    elif min(window, chunk) < 0 or (window and chunk) or (not causal and (chunk or slopes or biases)):
        yield "has a window, chunk or bias that does not go with its other arguments"
    elif biases and (len(shape_of(biases)) != 2 or shape_of(biases)[0] != shape_of(q)[1] or not shape_of(biases)[1]):
        yield "does not have a row of biases for each head"
    else:
        yield from _vectors(shape_of(q)[1], sinks=sinks, slopes=slopes)


def _top_keys(node: Node, q: Node, k: Node, weights: Node, padding: Node | None, _: Any, count: int) -> Problems:
    shape = shape_of(q)
    if len(shape) != 4 or shape_of(k) != (shape[0], 1, shape[1], shape[3]) or shape_of(weights) != shape[:3]:
        yield f"cannot score {type_of(k)} by {type_of(q)} and {type_of(weights)}"
    if type(count) is not int or count < 1:
        yield f"cannot choose {count} keys"


def _causal_conv(node: Node, x: Node, weight: Node, bias: Node | None) -> Problems:
    if len(shape_of(x)) != 3 or shape_of(node) != shape_of(x) or shape_of(weight)[:-1] != shape_of(x)[2:]:
        yield f"cannot convolve {type_of(x)} with a weight of shape {list(shape_of(weight))}"
    yield from _vectors(shape_of(x)[-1], bias=bias)


def _scan(node: Node, q: Node, k: Node, v: Node, steps: Node, rates: Node | None, beta: Node | None) -> Problems:
    if len(shape_of(v)) != 4 or len(shape_of(k)) != 4 or shape_of(q) != shape_of(k) or shape_of(node) != shape_of(v):
        yield "does not take [batch, length, heads, width]"
        return
    *tokens, heads, width = shape_of(v)
    matrices = [(heads, keys, values) for keys in (1, shape_of(k)[3]) for values in (1, width)]
    if list(shape_of(k)[:2]) != tokens or heads % shape_of(k)[2] or (beta and shape_of(beta) != (*tokens, heads)):
        yield f"cannot pair {type_of(k)} with {type_of(v)}"
    if shape_of(steps) not in [(*tokens, *x) for x in matrices] or (rates and shape_of(rates) not in matrices):
        yield "has steps or rates that do not fit its state"


_RULES: dict[object, Callable[..., Problems]] = {
    aten.linear.default: _float_linear,
    qc.linear.default: _linear,
    qc.float_experts.default: _float_experts,
    qc.experts.default: _experts,
    qc.embedding.default: _embedding,
    qc.norm.default: _norm,
    qc.hadamard.default: _hadamard,
    qc.permute_channels.default: _permute_channels,
    qc.round_activations.default: _round_activations,
    qc.patches.default: _patches,
    qc.round_cache.default: _round_cache,
    qc.attention.default: _attention,
    qc.top_keys.default: _top_keys,
    qc.causal_conv.default: _causal_conv,
    qc.scan.default: _scan,
}
