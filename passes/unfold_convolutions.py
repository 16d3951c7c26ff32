"""Write each dense convolution that is to be quantized as a linear on patches: `conv(x, W) = patches(x) as_matrix(W)'`.

The linear takes and gives channels last. The permutations around it are views, and those between two layers cancel,
once activations and sums have been moved across them. A batch norm after it is `(x W') * g + s = x (g W)' + s`.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.ir.nodes import (
    args_of,
    either_order,
    insert,
    insert_constant,
    is_call,
    is_layer,
    only_user,
    reachable,
    remove_dead,
)
from qcompile.ir.ops import aten, qc
from qcompile.ir.patches import Patches
from qcompile.ir.program import Constant, Program, TensorType, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize import views
from qcompile.passes.canonicalize.rewriting import ADD, MUL, apply_rules
from qcompile.passes.recipe import Requirements
from qcompile.scheme import FLOAT_BITS, Scheme

CONVOLUTIONS = (
    *(overload for op in (aten.conv1d, aten.conv2d, aten.conv3d) for overload in (op.default, op.padding)),
    aten.convolution.default,
)
_TRANSPOSED = (aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_SAFE_BITS = 8  # at 4 bits, ResNet-50 keeps few of its answers
_FEWEST_OUTPUTS = 64  # rounding a patch takes about as long as this many outputs take in float
_FEWEST_CHANNELS = 32  # fewer are a raw signal, most of which the filters cancel, so that the rounding guard fails
_FEWEST_WEIGHTS = 1 << 15  # with fewer, the work on each row outweighs the product, and the error is often the largest

Affine = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps each channel's factor and shift to those that also include one more op."""


@dataclass(frozen=True)
class Convolution:
    """A convolution with a constant weight."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    patches: Patches | None  # `None` if it cannot be a linear
    obstacle: str | None  # the reason for that

    @classmethod
    def of(cls, node: Node) -> Self:
        x, weight, bias, stride, padding, dilation, *rest = args_of(node)
        if node.target in _TRANSPOSED or (node.target is aten.convolution.default and rest[0]):
            obstacle = "it is a transposed convolution"
        elif rest[-1] != 1:
            obstacle = "it is a depthwise or grouped convolution"
        elif any(isinstance(size, Node) for size in (*stride, *padding, *dilation)):
            obstacle = "its stride or padding depends on its input's size"
        elif _needs_its_layout(node):
            obstacle = "its result is viewed as complex numbers, which needs its channels first"
        else:
            patches = Patches.of_convolution(shape_of(weight)[2:], stride, padding, dilation)
            return cls(node, x, weight, bias, patches, None)
        return cls(node, x, weight, bias, None, obstacle)

    @property
    def name(self) -> str:
        return self.weight.meta["name"].removesuffix(".weight")


def _needs_its_layout(node: Node) -> bool:
    """Whether its strides may reach the one op that depends on them. A linear's result is always contiguous."""
    heirs = reachable([node], lambda x: (user for user in x.users if not is_layer(user)))
    return any(x.target is aten.view_as_complex.default for x in heirs)


def convolutions_of(program: Program) -> list[Convolution]:
    nodes = (node for node in program.find(*CONVOLUTIONS, *_TRANSPOSED) if type_of(node).dtype.is_floating_point)
    return [Convolution.of(node) for node in nodes if is_constant(args_of(node)[1]) and 0 not in shape_of(node)]


def why_float(name: str, weight: Constant, asked: Requirements) -> str | None:
    """Why a dense convolution stays in float, or `None` if it is quantized. No machine has a say in this."""
    outputs, channels, *_ = weight.type.shape
    remedy = "An entry in overrides quantizes it"
    if name in asked.exceptions:
        return None if asked.exceptions[name] else "it is ignored"
    if not asked.scheme:
        return "the preset 'float' quantizes nothing"
    if channels < _FEWEST_CHANNELS:
        return f"a convolution of under {_FEWEST_CHANNELS} input channels is no slower in float. {remedy}"
    if outputs < _FEWEST_OUTPUTS:
        return f"a convolution with under {_FEWEST_OUTPUTS} output channels is no slower in float. {remedy}"
    if weight.numel < _FEWEST_WEIGHTS:
        return f"a convolution of under {_FEWEST_WEIGHTS:,} weights is no slower in float. {remedy}"
    return None


def safe_scheme(scheme: Scheme) -> Scheme:
    """The scheme of a convolution that no override matches: 8 bits, and inputs that only the kernel may round."""
    is_safe = (scheme.bits, scheme.activation_bits) == (_SAFE_BITS, FLOAT_BITS) and scheme.encoding != "fp8"
    return scheme if is_safe else Scheme(_SAFE_BITS)


def unfold_convolutions(program: Program, convolutions: Iterable[Convolution], *, folds: bool) -> None:
    """Rewrite `convolutions`, and fit the float ones around them. With `folds`, batch norms go into the weights."""
    if not (chosen := [found.node for found in convolutions]):
        return
    uses = Counter(constant_of(node) for node in program.graph.nodes if is_constant(node) for _ in node.users)
    others = [node for node in program.find(*CONVOLUTIONS) if node not in chosen and _can_have_channels_last(node)]
    for node in (*chosen, *others):
        if folds and is_constant(weight := args_of(node)[1]) and uses[constant_of(weight)] == 1:
            _fold_affine(node)
    channels_last = set(map(_unfold, chosen))
    remove_dead(program.graph)
    apply_rules(program.graph, (*views.RULES, functools.partial(_moved_across, channels_last)))
    # torch's convolutions and pooling keep their input's layout, so this leaves nothing to transpose after them.
    for node in filter(_can_have_channels_last, program.find(*CONVOLUTIONS)):
        x, layout = args_of(node)[0], _CHANNELS_LAST[len(shape_of(node))]
        node.update_arg(0, insert(node, aten.contiguous.default, x, memory_format=layout, type=type_of(x)))


def _can_have_channels_last(node: Node) -> bool:
    rank, is_transposed = len(shape_of(node)), node.target is aten.convolution.default and args_of(node)[6]
    is_batched = rank == len(shape_of(args_of(node)[1]))
    return rank in _CHANNELS_LAST and is_batched and not is_transposed and not _needs_its_layout(node)


def _fold_affine(node: Node) -> None:
    """Move the constant factors and shifts of channels that follow a convolution into its weight and bias."""
    x, weight, bias, *rest = args_of(node)
    (outputs, *inner), last, steps = shape_of(weight), node, list[Affine]()
    while (bias is None or is_constant(bias)) and (step := _affine_user(last, len(shape_of(node)) - len(inner))):
        last, steps = step[0], [*steps, step[1]]
    if not steps:
        return
    name, source, own = weight.meta["name"], constant_of(weight), constant_of(bias) if bias else None

    def affine() -> tuple[Tensor, Tensor]:
        start = torch.ones(outputs), own.float() if own else torch.zeros(outputs)
        return functools.reduce(lambda both, step: step(*both), steps, start)

    weight = insert_constant(node, name, source.map(lambda value: value * affine()[0].view(-1, *[1] * len(inner))))
    shift = Constant(TensorType((outputs,), source.type.dtype), lambda: affine()[1])
    node.args, node.kwargs = (
        (x, weight, insert_constant(node, f"{name.removesuffix('.weight')}.bias", shift), *rest),
        {},
    )
    last.replace_all_uses_with(node)


def _unfold(node: Node) -> Node:
    """Replace a convolution, and return its linear."""
    found = Convolution.of(node)
    patches, weight = found.patches, constant_of(found.weight).as_matrix
    assert patches
    rank, axis = len(shape_of(node)), len(shape_of(node)) - len(patches.kernel) - 1
    axes = [*range(axis), *range(axis + 1, rank), axis]
    x = views.permuted(node, found.x, axes)
    result = replace(type_of(node), shape=tuple(shape_of(node)[i] for i in axes))
    if not patches.is_identity:
        x = insert(
            node, qc.patches.default, x, *map(list, astuple(patches)), type=result.with_width(weight.type.shape[1])
        )
    matrix = insert_constant(node, found.weight.meta["name"], weight)
    linear = insert(node, aten.linear.default, x, matrix, found.bias, type=result)
    node.replace_all_uses_with(views.permuted(node, linear, _inverse(axes)))
    return linear


def _inverse(axes: list[int]) -> list[int]:
    return [axes.index(axis) for axis in range(len(axes))]


def _affine_user(x: Node, axis: int) -> tuple[Node, Affine] | None:
    """If all that reads `x` is a constant factor or shift for each channel along `axis`: its result, and its effect."""
    user, channels = only_user(x), shape_of(x)[axis]
    if user and axis == 1 and (found := _as_batch_norm(user)):
        result, vectors, eps = found
        if all(is_constant(vector) for vector in vectors if vector):
            return result, functools.partial(_batch_norm, [constant_of(v) if v else None for v in vectors], eps)
    for y, other in either_order(user, MUL + ADD):
        if not (user and y is x and is_constant(other) and type_of(user) == type_of(x)):
            continue
        value, after = constant_of(other), len(shape_of(x)) - axis - 1
        if value.numel == channels == math.prod(shape_of(other)[-after - 1 : -after]):
            return user, functools.partial(_times if user.target in MUL else _plus, value)
    return None


def _as_batch_norm(node: Node) -> tuple[Node, list[Node | None], float] | None:
    """For a batch norm in inference: the node of its result, its gain, offset, mean and variance, and its `eps`."""
    if node.target is aten.batch_norm.default:
        _, *vectors, is_training, _, eps, _ = args_of(node)
        return None if is_training else (node, vectors, eps)
    if node.target is aten._native_batch_norm_legit_no_training.default and (item := only_user(node)):
        _, *vectors, _, eps = args_of(node)
        return (item, vectors, eps) if item.args[1] == 0 else None
    return None


def _batch_norm(vectors: list[Constant | None], eps: float, factor: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    gain, offset, mean, variance = (x.float() if x else y for x, y in zip(vectors, (1.0, 0.0, 0.0, 1.0), strict=True))
    scale = gain / (variance + eps) ** 0.5
    return factor * scale, (shift - mean) * scale + offset


def _times(value: Constant, factor: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    return factor * value.float().flatten(), shift * value.float().flatten()


def _plus(value: Constant, factor: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    return factor, shift + value.float().flatten()


def _moved_across(channels_last: set[Node], node: Node) -> Node | None:
    """`f(permute(y)) = permute(f(y))` for an activation or a sum, which can then join the kernel that gives `y`."""
    if node.target not in (qc.activation.default, aten.add.Tensor):
        return None
    operands = node.all_input_nodes
    view = next((x for x in operands if is_call(x, aten.permute.default) and x.args[0] in channels_last), None)
    if view is None or not all(is_tensor(x) and type_of(x) == type_of(node) for x in operands):
        return None
    y, axes = args_of(view)
    args = [views.permuted(node, x, _inverse(list(axes))) if isinstance(x, Node) else x for x in node.args]
    channels_last.add(moved := insert(node, node.target, *args, type=type_of(y), **node.kwargs))
    return views.permuted(node, moved, axes)
