"""Run a program, or part of one, with the ops' plain-torch definitions. The model's float type runs as float32."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from qcompile.ir.encodings import PackedWeight
from qcompile.ir.nodes import args_of, is_random
from qcompile.ir.ops import LINEARS, PACKED_OPS, qc
from qcompile.ir.patches import Patches, Ungathered
from qcompile.ir.program import Program, constant_of
from qcompile.system import torch_private

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Placement:
    """The device that a graph runs on, and the float types that are replaced by float32 there."""

    device: torch.device = CPU
    widened: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)

    @classmethod
    def in_float32(cls, program: Program, device: torch.device = CPU) -> "Placement":
        return cls(device, (torch.float16, torch.bfloat16, program.dtype))

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype in self.widened else dtype

    def __call__(self, value: Any) -> Any:
        """Move an input, a constant or a literal argument to this device and its types."""
        if isinstance(value, Tensor):
            return value.to(self.device, self.dtype(value.dtype))
        if isinstance(value, PackedWeight):
            return value.to(self.device)
        if isinstance(value, torch.dtype):
            return self.dtype(value)
        return self.device if isinstance(value, torch.device) else value


def call(node: Node, value_of: Callable[[Node], Any], placement: Placement) -> Any:
    """Compute one node's value from those of its inputs."""
    if node.op == "get_attr":
        return placement(constant_of(node).load())

    def resolve(argument: Any) -> Any:
        return value_of(argument) if isinstance(argument, Node) else placement(argument)

    args: Any = map_aggregate(node.args, resolve)
    kwargs: Any = map_aggregate(node.kwargs, resolve)
    assert callable(node.target)
    if placement.device != CPU and is_random(node):  # so that every device draws the same numbers
        args, kwargs = map_aggregate((args, kwargs), Placement(CPU, ()))
        return map_aggregate(node.target(*args, **kwargs), placement)
    function = product if node.target is torch.ops.aten.linear.default else PACKED_OPS.get(node.target, node.target)
    if node.target is qc.patches.default and all(user.target in LINEARS for user in node.users):
        return Ungathered(Patches.of(*args_of(node)[1:]), value_of(args_of(node)[0]))
    if args and isinstance(source := args[0], Ungathered):
        return source.patches.in_slabs(source.x, lambda rows, _: function(rows, *args[1:], **kwargs))
    return function(*args, **kwargs)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN on a CPU. On AMD processors that is over twice as fast as torch's default, MKL."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and x.ndim > 1 and weight.ndim == 2 and x.numel() > 0
    is_plain = is_plain and weight.stride() != (1, 1)  # never copy the proof's surrogate weights, whose rows overlap
    if is_plain and weight.numel() and (bias is None or bias.ndim == 1) and torch.backends.mkldnn.is_available():
        return _Product.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _Product(torch.autograd.Function):
    """oneDNN's linear, with a backward pass, which torch does not define for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        weight = weight if weight.T.is_contiguous() else weight.contiguous()  # it reads either order at full speed
        return torch_private.onednn_linear(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, gradient.flatten(0, -2)
        return (
            None if weight is None else product(gradient, weight.T),
            None if x is None else product(rows.T, x.flatten(0, -2).T),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def evaluate(node: Node, known: Mapping[Node, Any], placement: Placement) -> Any:
    """Compute a node of a small subgraph, given the `known` values of the nodes at that subgraph's edge."""

    @functools.cache
    def value_of(node: Node) -> Any:
        return known[node] if node in known else call(node, value_of, placement)

    return value_of(node)


@torch.no_grad()
def run(program: Program, inputs: Sequence[Tensor], device: torch.device = CPU) -> list[Tensor]:
    """Run the program and return its flat outputs. Each value, even a constant's, is freed after its last use."""
    return run_with_gradients(program, inputs, device)


def run_with_gradients(program: Program, inputs: Sequence[Tensor], device: torch.device = CPU) -> list[Tensor]:
    """`run` under autograd. Constants are computed on demand, so a gradient reaches what they are derived from."""
    placement = Placement.in_float32(program, device)
    values = dict(zip(program.inputs, map(placement, inputs), strict=True))
    waiting = {node: len(node.users) for node in program.graph.nodes}
    with same_draws() if draws(program) else nullcontext():
        for node in program.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            values[node] = call(node, values.__getitem__, placement)
            for used in node.all_input_nodes:
                waiting[used] -= 1
                if not waiting[used]:
                    del values[used]
    return [values[node] for node in program.outputs]


def draws(program: Program) -> bool:
    return any(map(is_random, program.graph.nodes))


@contextmanager
def same_draws(device: torch.device = CPU) -> Iterator[None]:
    """Seed the random numbers of the CPU and of `device` within the block, so that two runs can be compared."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield
