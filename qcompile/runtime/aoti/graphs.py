"""Turn a bound model's forward graph and its step into exported programs that call the package's native ops."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from qcompile.codegen.oracle import output_type
from qcompile.codegen.spec import KernelSpec
from qcompile.errors import QCompileError, first_line
from qcompile.ir.nodes import describe
from qcompile.ir.ops import qc
from qcompile.ir.program import shape_of
from qcompile.ir.signature import Axis
from qcompile.runtime.bind import Bound, require
from qcompile.system.torch_private import FakeTensorMode, OpOverload, assume, schema_of

C_SHIMS: dict[OpOverload, list[str]] = {}  # the declaration of each op's C function
_C_TYPES = {"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*", "int": "int64_t"}
_LIBRARY = torch.library.Library("qcompile", "FRAGMENT")
_UNITS = (8, 1, 32, 224, 60)  # example sizes are multiples of one of these, since a model may need them to divide


def _native_op(schema: str, *tags: torch.Tag) -> Callable[..., Any]:
    """Define an op whose code is in native/ops.cpp. The decorated function gives tracers the type of its result."""
    name = _LIBRARY.define(f"{schema} -> Tensor", tags=tags)
    op = getattr(qc, name).default
    arguments = ", ".join(_C_TYPES[str(argument.type)] for argument in schema_of(op).arguments)
    C_SHIMS[op] = [f"AOTITorchError aoti_torch_cpu_{name}({arguments}, AtenTensorHandle*)"]
    return torch.library.register_fake(op, lib=_LIBRARY)


@_native_op("packaged_layer(Tensor x, Tensor? second, int offset, int width)", torch.Tag.needs_contiguous_strides)
def _(x: Tensor, second: Tensor | None, offset: int, width: int) -> Tensor:
    indices = x if second is None else second  # an embedding's input, or the choice of experts
    rows = x.shape[:-1] if indices.is_floating_point() else indices.shape
    return x.new_empty((*rows, width), dtype=torch.float32)


@_native_op(
    "packaged_convolution(Tensor x, Tensor? residual, Tensor like, int offset)", torch.Tag.needs_contiguous_strides
)
def _(x: Tensor, residual: Tensor | None, like: Tensor, offset: int) -> Tensor:
    return like.new_empty(like.shape)


@_native_op("packaged_input(Tensor x, Tensor like, int number)")
def _(x: Tensor, like: Tensor, number: int) -> Tensor:
    return x.new_empty(x.shape)


@_native_op("packaged_step(Tensor ids, Tensor mask, Tensor positions, Tensor(a!) cache, int offset, int width)")
def _(ids: Tensor, mask: Tensor, positions: Tensor, cache: Tensor, offset: int, width: int) -> Tensor:
    return ids.new_empty((ids.shape[0], width), dtype=torch.float32)


@_native_op("packaged_grouped_mm(Tensor x, Tensor weights, Tensor ends)")
def _(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], weights.shape[2]))


@_native_op(
    "packaged_scan(Tensor q, Tensor k, Tensor v, Tensor steps, Tensor rates, Tensor? beta)",
    torch.Tag.needs_contiguous_strides,
)
def _(q: Tensor, k: Tensor, v: Tensor, steps: Tensor, rates: Tensor, beta: Tensor | None) -> Tensor:
    return v.new_empty(v.shape)


def check_ops(bound: Bound) -> None:
    """Refuse an op whose code is neither libtorch's nor made of libtorch's."""
    for node in bound.module.graph.nodes:
        op = node.target
        is_foreign = isinstance(op, OpOverload) and op.namespace not in ("aten", "prims") and op is not qc.scan.default
        if is_foreign and not op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            raise QCompileError(
                f"format='aoti' cannot hold {describe(node)}, because libtorch has no code for {op.name()}. Use save, "
                "or compile a part of the model without that op."
            )


def forward_program(bound: Bound, layers: Mapping[str, int]) -> ExportedProgram:
    """Export the forward graph. `layers` gives the offset in the image of each kernel call's `Layer`."""
    module = _over_packaged_ops(bound, layers)
    placeholders = bound.module.graph.find_nodes(op="placeholder")
    shapes = [shape_of(node) for node in placeholders]
    dtypes = [bound.placement.dtype(spec.dtype) for spec in bound.program.signature.inputs]
    for sizes in _example_sizes(bound, shapes):
        example = tuple(torch.zeros(size, dtype=dtype, device="cpu") for size, dtype in zip(sizes, dtypes, strict=True))
        try:
            with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()) as mode:
                module.forward(*(mode.from_tensor(x, static_shapes=True) for x in example))
        except RuntimeError as error:
            cause = f"{sizes} gave: {first_line(error):.200}"
            continue
        dims = [{axis: Dim.DYNAMIC for axis, size in enumerate(x) if not isinstance(size, int)} for x in shapes]
        return _exported(module, example, tuple(dims))
    raise QCompileError(
        f"format='aoti' found no input sizes at which it can trace the model ({cause}). Compile it again with "
        "dynamic_shapes that fix the sizes which its code constrains, or use save."
    )


def step_program(offset: int, vocabulary: int, page_bytes: int) -> ExportedProgram:
    """Export the step, as one op that runs the plan at `offset` in the image."""
    graph = fx.Graph()
    inputs = [graph.placeholder(name) for name in ("input_ids", "attention_mask", "position_ids", "cache")]
    graph.output(graph.call_function(qc.packaged_step.default, (*inputs, offset, vocabulary)))
    with torch.device("cpu"):
        tokens = [torch.zeros(2, 3, dtype=torch.int64) for _ in range(3)]
        example = (*tokens, torch.zeros(2, 4, page_bytes, dtype=torch.uint8))
    return _exported(fx.GraphModule(nn.Module(), graph), example, ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 4)


def _exported(module: fx.GraphModule, example: tuple[Tensor, ...], dims: tuple[Any, ...]) -> ExportedProgram:
    return torch.export.export(
        module, example, dynamic_shapes=dims, strict=False, prefer_deferred_runtime_asserts_over_guards=True
    )


def _over_packaged_ops(bound: Bound, layers: Mapping[str, int]) -> fx.GraphModule:
    """Rewrite the forward graph to the package's ops. Names become numbers, since Inductor prints them as source."""
    graph, root, copies = fx.Graph(), nn.Module(), dict[fx.Node, fx.Node]()
    for index, node in enumerate(bound.module.graph.nodes):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "placeholder":
            # Inductor's code trusts an input's type, shape and strides. `like` has those that it takes for granted.
            x = graph.placeholder(f"input{index}")
            like = graph.call_function(torch.empty_like, (x,))
            copies[node] = graph.call_function(qc.packaged_input.default, (x, like, index))
        elif node.op == "get_attr":
            root.register_buffer(f"constant{index}", bound.module.get_buffer(node.target))
            copies[node] = graph.get_attr(f"constant{index}")
        elif node.op == "call_module" and getattr(spec := node.meta["spec"], "patches", None):
            like = graph.call_function(_empty_result(spec), args[:1])
            operands = *(*args, None)[:2], like, layers[node.target]
            copies[node] = graph.call_function(qc.packaged_convolution.default, operands)
        elif node.op == "call_module":
            layer = layers[node.target], shape_of(node)[-1]
            copies[node] = graph.call_function(qc.packaged_layer.default, (*(*args, None)[:2], *layer))
        elif node.target is qc.grouped_mm.default:  # its sizes depend on data, which a trace cannot follow
            ends = graph.call_method("long", (args[2],))
            copies[node] = graph.call_function(qc.packaged_grouped_mm.default, (*args[:2], ends))
        elif node.target is qc.scan.default:
            *operands, rates, beta = args
            rates = rates or graph.call_method("new_ones", (args[2], (shape_of(node)[2], 1, 1)))
            copies[node] = graph.call_function(qc.packaged_scan.default, (*operands, rates, beta))
        elif node.target is require:
            graph.call_function(assume, args)
        else:
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    return fx.GraphModule(root, graph)


def _empty_result(spec: KernelSpec) -> Callable[[Tensor], Tensor]:
    def empty_result(x: Tensor) -> Tensor:
        return x.new_empty(output_type(spec, x)[0])

    return empty_result


def _example_sizes(bound: Bound, shapes: Sequence[Sequence[Any]]) -> Iterator[list[list[int]]]:
    """Yield input shapes to try tracing at, since a program keeps no example. Unequal sizes come before equal ones."""
    axes = {axis.name: axis for x in bound.program.signature.inputs for axis in x.shape if isinstance(axis, Axis)}
    symbols = list(dict.fromkeys(s for shape in shapes for size in shape for s in sympy.sympify(size).free_symbols))
    for spread in (1, 0):
        for unit in _UNITS:
            values = {}
            for index, symbol in enumerate(symbols):
                axis = axes.get(str(symbol), Axis(""))
                value = max((2 + spread * index) * unit, -(-axis.low // unit) * unit)
                values[symbol] = min(value, axis.high or value)
            yield [[int(sympy.sympify(size).subs(values)) for size in shape] for shape in shapes]
