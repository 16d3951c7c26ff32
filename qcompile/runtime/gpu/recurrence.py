"""Launch the causal convolution and the scan on a state in a page, and check their kernels against plain torch."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.codegen.triton.platform import INTERPRETER, Platform
from qcompile.codegen.triton.recurrence import ConvSpec, Operand, RecurrenceSpec, ScanSpec, recurrence_source
from qcompile.codegen.triton.source import TYPE_NAMES
from qcompile.ir.nodes import args_of, is_call, only_user
from qcompile.ir.ops import Activation, qc
from qcompile.ir.program import shape_of, type_of
from qcompile.ir.state import RECURRENCES
from qcompile.runtime.gpu.check import noise, require_agreement
from qcompile.runtime.gpu.launch import aligned, building, launch, precompile
from qcompile.runtime.gpu.pages import PagedCache, require_addresses

_CHECKED_PIECES = (19, 1, 2)  # more tokens than a tile of the convolution has, and fewer than its state


class Match(NamedTuple):
    """A recurrence's spec, and the last node that its kernel computes."""

    spec: RecurrenceSpec
    result: Node


def matches(graph: fx.Graph) -> dict[Node, Match]:
    """Find each recurrence that the kernels compute, which is any whose only dynamic sizes are batch and length."""
    return {node: found for node in graph.nodes if node.target in RECURRENCES and (found := _match(node))}


def _match(node: Node) -> Match | None:
    kind = ConvSpec if node.target is qc.causal_conv.default else ScanSpec
    operands: dict[str, Any] = {}
    for name, x in zip(kind.names, args_of(node), strict=True):
        shape = x and shape_of(x)[2 if name in kind.streams else 0 :]
        if x and (type_of(x).dtype not in TYPE_NAMES or not all(isinstance(size, int) for size in shape)):
            return None
        operands[name] = x and Operand(shape, type_of(x).dtype)
    if kind is ConvSpec and is_call(user := only_user(node), qc.activation.default):
        return Match(ConvSpec(**operands, activation=Activation(user.args[1])), user)
    return Match(kind(**operands), node)


def recur(spec: RecurrenceSpec, platform: Platform, sequences: Tensor, offset: int, inputs: Sequence[Any]) -> Tensor:
    """Run the op on its `inputs`, and advance the state that lies `offset` bytes into each sequence's first page."""
    batch, length = inputs[0].shape[:2]
    arguments: dict[str, object] = {"sequences": sequences, "offset": offset, "length": length}
    for name, x in zip(spec.names, inputs, strict=True):
        if x is not None and name in spec.streams:
            if x.data_ptr() % 16 or not x[0, 0].is_contiguous():
                x = x.clone(memory_format=torch.contiguous_format)
            strides = x.expand(batch, length, *x.shape[2:]).stride()
            arguments |= {name: x, f"{name}_batch": strides[0], f"{name}_token": strides[1]}
        elif x is not None:
            arguments[name] = aligned(x)
    arguments["out"] = out = inputs[0].new_empty(batch, length, *spec.result.shape, dtype=spec.result.dtype)
    launch(recurrence_source(spec, platform), spec.grid(batch, length), arguments)
    return out


def oracle(spec: RecurrenceSpec, inputs: Sequence[Tensor | None]) -> Tensor:
    """What the kernel computes for whole sequences, in plain torch."""
    if isinstance(spec, ScanSpec):
        return qc.scan(*inputs)
    y = qc.causal_conv(*inputs)
    return spec.activation(y) if spec.activation else y


def prepare(specs: Iterable[RecurrenceSpec], platform: Platform, device: torch.device) -> None:
    """Build and check the kernels of `specs`. May raise `KernelBuildError`."""
    require_addresses(platform, device)
    if platform == INTERPRETER:
        return
    distinct = list(dict.fromkeys(specs))
    precompile([recurrence_source(spec, platform) for spec in distinct], device)
    for spec in distinct:
        check(spec, platform, device)


@functools.cache
@torch.no_grad()
def check(spec: RecurrenceSpec, platform: Platform, device: torch.device) -> None:
    """Raise `KernelBuildError` unless the kernel agrees with `oracle` on a text that it is given in pieces."""
    normal, length, name = noise(device), sum(_CHECKED_PIECES), recurrence_source(spec, platform).name
    inputs: dict[str, Any] = dict.fromkeys(spec.names)
    for key, x in spec.operands.items():
        inputs[key] = normal(x.dtype, *((1, length) if key in spec.streams else ()), *x.shape)
    if isinstance(spec, ScanSpec):  # so that the state neither grows nor is forgotten at once
        inputs["k"] /= spec.k.shape[1] ** 0.5
        inputs["steps"] = inputs["steps"].abs() / -8
        inputs |= {key: inputs[key].sigmoid() for key in ("rates", "beta") if key in spec.operands}

    cache, pieces, start = PagedCache(1, length, spec.state_bytes, device, is_recurrent=True), [], 0
    for count in _CHECKED_PIECES:
        cache.start_at(start)
        new = [x if x is None or key not in spec.streams else x.narrow(1, start, count) for key, x in inputs.items()]
        with building(f"{name} could not be built"):
            pieces.append(recur(spec, platform, cache.sequences, 0, new))
        start += count
    with torch.autocast(device.type, enabled=False):
        expected = oracle(spec, list(inputs.values()))
    require_agreement(name, torch.cat(pieces, 1).view(length, -1), expected.reshape(length, -1))
