"""Recognise the causal convolution, and put the values around a recurrence in the order `[batch, length, ...]`.

`conv1d` takes the channels before the positions, so models transpose their values around it. Each such transposition
is moved past the elementwise ops and slices that follow it, until it meets its inverse.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from qcompile.ir.nodes import args_of, insert, insert_constant, is_call, is_pointwise, tensor_inputs
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, TensorType, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize.views import transposed


def causal_conv(node: Node) -> Node | None:
    """Match a depthwise `conv1d` whose input is padded on the left, or whose padded result is cut on the right."""
    is_cut = node.target is aten.slice.Tensor and args_of(node)[1:3] in ((2, 0), (2, None)) and args_of(node)[4] == 1
    if not is_call(conv := node.args[0] if is_cut else node, aten.conv1d.default) or len(shape_of(conv)) != 3:
        return None
    x, weight, bias, stride, padding, dilation, groups = args_of(conv)
    channels, inputs, taps = shape_of(weight)
    if not is_constant(weight) or (groups, inputs, list(stride)) != (channels, 1, [1]):
        return None
    reach = (taps - 1) * dilation[0]
    if not is_cut and list(padding) == [0] and left_padding(x) == reach:
        x = x.args[0]
    elif not is_cut or list(padding) != [reach]:
        return None
    if shape_of(x) != shape_of(node) or (bias and not is_constant(bias)):
        return None
    source = constant_of(weight)

    def spread() -> Tensor:  # a dilation is taps of zero
        matrix = torch.zeros(channels, reach + 1, dtype=(value := source.load()).dtype, device=value.device)
        matrix[:, :: dilation[0]] = value[:, 0]
        return matrix

    matrix = Constant(replace(source.type, shape=(channels, reach + 1)), spread)
    rows, weight = transposed(node, x), insert_constant(node, weight.meta["name"], matrix)
    return transposed(node, insert(node, qc.causal_conv.default, rows, weight, bias, type=type_of(rows)))


def left_padding(node: Node) -> int | None:
    """How many zeros the node puts before its last axis, if it does nothing else."""
    if not is_call(node, aten.pad.default, aten.constant_pad_nd.default):
        return None
    _, (left, *others), *how = args_of(node)
    return left if not any(others) and how in (["constant", None], ["constant", 0], [0]) else None


def _is_transposed(node: object) -> bool:
    """Whether it turns `[batch, length, channels]` into `[batch, channels, length]`."""
    is_swap = is_call(node, aten.permute.default) and list(args_of(node)[1]) == [0, 2, 1]
    return is_swap and isinstance(shape_of(node)[1], int) and not isinstance(shape_of(node)[2], int)  # type: ignore[arg-type]


def _channels_last(node: Node) -> Node | None:
    """`f(x.mT) = f(x).mT`, for an elementwise op, or for a slice or a concatenation of channels."""
    if not is_tensor(node) or not any(map(_is_transposed, inputs := tensor_inputs(node))):
        return None
    if not all(_is_transposed(x) or (is_constant(x) and len(shape_of(x)) > 1) for x in inputs):
        return None
    is_on_channels = node.target in (aten.slice.Tensor, aten.cat.default) and args_of(node)[1] in (1, -2)
    if not (is_on_channels or is_pointwise(node)) or len(shape_of(node)) != 3:
        return None
    sources = {x: transposed(node, x) if is_constant(x) else x.args[0] for x in inputs}
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: sources.get(x, x))
    args = (args[0], 2, *args[2:]) if is_on_channels else args
    batch, channels, length = shape_of(node)
    result = TensorType((batch, length, channels), type_of(node).dtype)
    return transposed(node, insert(node, node.target, *args, type=result, **kwargs))


def _rows_of_heads(node: Node) -> Node | None:
    """Split a row into its heads before they are flattened with the tokens, so that `keep_leading_axes` applies."""
    if node.target is not aten.reshape.default or len(shape_of(node)) != 2 or len(shape_of(x := args_of(node)[0])) != 3:
        return None
    (*tokens, channels), width = shape_of(x), shape_of(node)[1]
    if not (isinstance(channels, int) and isinstance(width, int)) or channels <= width or channels % width:
        return None
    sizes = [channels // width, width]
    heads = insert(node, aten.unflatten.int, x, 2, sizes, type=replace(type_of(x), shape=(*tokens, *sizes)))
    return insert(node, aten.flatten.using_ints, heads, 0, -2, type=type_of(node))


def _shared_keys(node: Node) -> Node | None:
    """Drop the repeats of a scan's queries and keys, since the op lets several heads share each."""
    if node.target is not qc.scan.default:
        return None
    q, k, *rest = args_of(node)
    if (queries := _unrepeated(node, q)) and (keys := _unrepeated(node, k)) and shape_of(queries) == shape_of(keys):
        return insert(node, node.target, queries, keys, *rest, type=type_of(node))
    return None


def _unrepeated(before: Node, x: Node) -> Node | None:
    if is_call(x, aten.repeat_interleave.self_int):
        return args_of(x)[0] if args_of(x)[2] in (2, -2) else None
    if not is_call(x, qc.norm.default, aten._to_copy.default) or not (source := _unrepeated(before, args_of(x)[0])):
        return None
    return insert(before, x.target, source, *x.args[1:], type=replace(type_of(x), shape=shape_of(source)), **x.kwargs)


RULES = (_channels_last, _rows_of_heads, _shared_keys)
"""For a graph that has a recurrence."""
