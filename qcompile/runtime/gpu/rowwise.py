"""Launch the kernel of a run of row-wise ops, and check it against those ops."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from qcompile.codegen.triton.platform import Platform
from qcompile.codegen.triton.rowwise import Ref, RowwiseSpec, rowwise_kernel
from qcompile.errors import KernelBuildError
from qcompile.ir.ops import aten
from qcompile.runtime.gpu.check import require_agreement
from qcompile.runtime.gpu.launch import aligned, building, launch

_CHECKED_TOKENS = 3


def run(spec: RowwiseSpec, platform: Platform, tokens: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Give each output as `[tokens, *shape]`. An input that is not shared has its token axes first."""
    kernel, like = rowwise_kernel(spec, platform), inputs[0]
    outputs = [like.new_empty(tokens, *op.shape, dtype=op.dtype) for op in (spec.ops[x.number] for x in spec.outputs)]
    tensors = [aligned(x.to(op.dtype)) for x, op in zip(inputs, spec.inputs, strict=True)] + outputs
    if kernel.scratch:
        tensors.append(like.new_empty(tokens, kernel.scratch, dtype=torch.float32))
    pointers = zip(kernel.source.pointers, tensors, strict=True)
    launch(kernel.source, (tokens, kernel.programs), {name: x.view(dtype) for (name, dtype), x in pointers})
    return outputs


def oracle(spec: RowwiseSpec, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run the spec's own ops on one token's inputs. A top-k is sorted stably, where torch leaves the order open."""
    values, given = list[Tensor](), iter(inputs)

    def argument(x: Any) -> Any:
        return values[x.number] if isinstance(x, Ref) else list(map(argument, x)) if isinstance(x, tuple) else x

    for op in spec.ops:
        named = {name: argument(x) for name, x in op.arguments}
        if op.target is aten.topk.default:
            ranked = named["self"].sort(dim=named["dim"], descending=True, stable=True)
            y: Any = [x.narrow(named["dim"], 0, named["k"]) for x in ranked]
        else:
            y = op.target(**named) if op.target else next(given)
        values.append((y if op.result is None else y[op.result]).clone(memory_format=torch.contiguous_format))
    return [values[x.number] for x in spec.outputs]


@functools.cache
@torch.no_grad()
def check(spec: RowwiseSpec, platform: Platform, device: torch.device) -> None:
    """Raise `KernelBuildError` unless the kernel agrees with `oracle` on random tokens.

    One token may differ, since the last bit of a score can change a choice. The oracle runs on the CPU, where an index
    that the random inputs have put out of range raises an error, and does not end the process's use of its GPU.
    """
    generator, inputs, name = torch.Generator().manual_seed(0), [], rowwise_kernel(spec, platform).source.name
    for op in spec.inputs:
        x = torch.randn(op.shape if op.is_shared else (_CHECKED_TOKENS, *op.shape), generator=generator, device="cpu")
        inputs.append((x if op.dtype.is_floating_point else x > 0).to(op.dtype))
    with building(f"{name} could not be built"), torch.autocast("cpu", enabled=False):
        actual = [y.cpu() for y in run(spec, platform, _CHECKED_TOKENS, [x.to(device) for x in inputs])]
        tokens = (
            [x if op.is_shared else x[t] for x, op in zip(inputs, spec.inputs, strict=True)]
            for t in range(len(actual[0]))
        )
        expected = [oracle(spec, token) for token in tokens]
    slack = 4 * max(torch.finfo(op.dtype).eps if op.dtype.is_floating_point else 0 for op in spec.ops)
    agreeing = 0
    for token, results in enumerate(expected):
        with suppress(KernelBuildError):
            for ours, theirs in zip(actual, results, strict=True):
                room = slack if theirs.is_floating_point() else 0
                require_agreement(name, ours[token].view(1, -1), theirs.view(1, -1).float(), room)
            agreeing += 1
    if agreeing < _CHECKED_TOKENS - 1:
        raise KernelBuildError(
            f"{name} disagrees with the oracle on {_CHECKED_TOKENS - agreeing} of {_CHECKED_TOKENS} tokens"
        )
