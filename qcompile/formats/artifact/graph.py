"""Read and write `graph.json`, a program's signature and nodes. Nodes refer to each other by position, not name."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from msgspec import field
from torch import fx

from qcompile.errors import QCompileError
from qcompile.formats.artifact import arguments
from qcompile.formats.artifact.records import Malformed, Record, shown, within
from qcompile.formats.artifact.signature import SignatureRecord, count_tensors, decode_signature, encode_signature
from qcompile.formats.artifact.types import Count, SizeNames, TypeRecord, decode_type
from qcompile.formats.artifact.vocabulary import ARITHMETIC, DTYPES, lookup, name_in, name_of, op_named
from qcompile.ir.nodes import args_of, describe
from qcompile.ir.ops import PACKED_OPS, Activation, qc
from qcompile.ir.program import Constant, Program, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.ir.verify import verify
from qcompile.system.torch_private import OpOverload, QuickGraph

MAX_NODES = 500_000


class NodeRecord(Record):
    op: str  # "input", "constant", "getitem", or a name in the vocabulary
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    type: TypeRecord | None = None  # of a tensor, except for a constant, whose type is in `constants.json`
    constant: int | None = None  # the position in `constants.json`
    name: str = ""  # what the source checkpoint calls this use of the constant


class GraphRecord(Record):
    dtype: str
    signature: SignatureRecord
    nodes: list[NodeRecord]
    outputs: list[int]
    basis_changes: dict[str, Count] | None = None  # always written, but absent from older artifacts


def encode_graph(program: Program, constants: Mapping[Constant, int]) -> GraphRecord:
    """Describe a program as a record. `constants` gives each constant's position in `constants.json`."""
    sizes = SizeNames()
    signature = encode_signature(program.signature, sizes)
    numbers = {node: number for number, node in enumerate(program.graph.nodes)}
    nodes = []
    for node in list(numbers)[:-1]:
        with within(describe(node)):
            nodes.append(_encode_node(node, numbers, constants, sizes))
    outputs = [numbers[node] for node in program.outputs]
    changes = dict(sorted(program.basis_changes.items()))
    return GraphRecord(name_in(DTYPES, program.dtype), signature, nodes, outputs, changes)


def _encode_node(
    node: fx.Node, numbers: Mapping[fx.Node, int], constants: Mapping[Constant, int], sizes: SizeNames
) -> NodeRecord:
    if node.op == "get_attr":
        return NodeRecord("constant", constant=constants[constant_of(node)], name=node.meta["name"])
    type = sizes.record(type_of(node)) if "type" in node.meta else None
    if node.op == "placeholder":
        return NodeRecord("input", type=type)
    if node.op != "call_function":
        raise Malformed("it calls a module or a method, and a file holds only ops")
    op = "getitem" if node.target is operator.getitem else name_of(node.target)  # type: ignore[arg-type]
    given, keywords = (node.args[:1], {}) if node.target in arguments.ASSERTIONS else (node.args, node.kwargs)
    args = [arguments.encode_argument(value, numbers) for value in given]
    kwargs = {name: arguments.encode_argument(value, numbers) for name, value in keywords.items()}
    return NodeRecord(op, args, kwargs, type)


def decode_graph(record: GraphRecord, constants: Sequence[Constant]) -> Program:
    if len(record.nodes) > MAX_NODES:
        raise Malformed(f"it has {len(record.nodes):,} nodes, over the limit of {MAX_NODES:,}")
    with within("the signature"):
        signature = decode_signature(record.signature)
    graph = QuickGraph()
    nodes: list[fx.Node] = []
    for number, entry in enumerate(record.nodes):
        with within(f"node {number}"):
            nodes.append(_decode_node(entry, graph, nodes, constants))
    with within("the outputs"):
        outputs = tuple(arguments.earlier(number, nodes) for number in record.outputs)
        if len(outputs) != count_tensors(signature.result) or not all(map(arguments.is_dense, outputs)):
            raise Malformed("they are not the tensors of the signature's result")
    graph.output(outputs)
    program = Program(
        graph, signature, lookup(DTYPES, record.dtype, "dtype"), basis_changes=Counter(record.basis_changes)
    )
    _check(program)
    return program


def _decode_node(
    record: NodeRecord, graph: fx.Graph, nodes: Sequence[fx.Node], constants: Sequence[Constant]
) -> fx.Node:
    if record.op == "constant":
        if record.constant is None or not 0 <= record.constant < len(constants):
            raise Malformed(f"there is no constant {record.constant}")
        constant = constants[record.constant]
        node = graph.create_node("get_attr", "constant")
        node.meta.update(constant=constant, name=record.name, type=constant.type)
        return node
    if record.op == "input":
        if nodes and nodes[-1].op != "placeholder":
            raise Malformed("an input follows an op")
        node, gives_tensor = graph.placeholder(f"x{len(nodes)}"), True
    else:
        args = tuple(arguments.decode_argument(value, nodes) for value in record.args)
        kwargs = {name: arguments.decode_argument(value, nodes) for name, value in record.kwargs.items()}
        node, gives_tensor = _call(record.op, args, kwargs, graph)
    if gives_tensor != (record.type is not None):
        raise Malformed("a tensor must have a type, and nothing else may")
    if record.type:
        node.meta["type"] = decode_type(record.type)
    return node


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], graph: fx.Graph) -> tuple[fx.Node, bool]:
    """Add a call of the op `name`. Return its node, and whether its value is a tensor."""
    if name == "getitem":
        if kwargs or len(args) != 2 or not _has_item(*args):
            raise Malformed("getitem takes an op with several results, and the position of one")
        return graph.call_function(operator.getitem, args), True
    if name in ARITHMETIC:
        function, arity = ARITHMETIC[name]
        if kwargs or len(args) != arity or not all(map(arguments.is_scalar, args)):
            raise Malformed(f"{name} takes {arity} numbers")
        return graph.call_function(function, args), False
    op = op_named(name)
    if op in arguments.ASSERTIONS:
        args = (*args, arguments.ASSERTION_MESSAGE)
    if op in PACKED_OPS and len(args) == 6:
        args = _without_repeats(op, args)
    arguments.check_call(op, args, kwargs)
    return graph.call_function(op, args, kwargs), arguments.signature_of(op).results == ("Tensor",)


def _without_repeats(op: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drop what older artifacts repeat after a packed weight: its bits, its group size, and a table's columns."""
    x, weight, bits, group_size, *rest = args
    encoding = constant_of(weight).format if is_constant(weight) else None
    if not encoding or encoding.settings != {"bits": bits, "group_size": group_size}:
        raise Malformed(f"it has no packed weight of {shown(bits)} bits in groups of {shown(group_size)}")
    if op is qc.embedding.default and rest.pop(0) != encoding.columns:
        raise Malformed("it does not give one row of its table for each index")
    return x, weight, *rest


def _has_item(source: object, position: object) -> bool:
    if not (isinstance(source, fx.Node) and isinstance(source.target, OpOverload) and type(position) is int):
        return False
    results = arguments.signature_of(source.target).results
    is_one_of_several = len(results) > 1 and 0 <= position < len(results) and results[position] == "Tensor"
    return is_one_of_several or results == ("List[Tensor]",)


def _check(program: Program) -> None:
    """Check the whole program: run the verifier, and check what the generated kernels assume."""
    shapes = [[str(getattr(size, "name", size)) for size in x.shape] for x in program.signature.inputs]
    declared = [(shape, x.dtype) for shape, x in zip(shapes, program.signature.inputs, strict=True)]
    if declared != [(list(map(str, shape_of(node))), type_of(node).dtype) for node in program.inputs]:
        raise Malformed("its inputs are not those of its signature")
    if not program.dtype.is_floating_point:
        raise Malformed(f"the model's dtype cannot be {program.dtype}")
    for number, node in enumerate(program.graph.nodes):
        if getattr(node.target, "namespace", None) == "qcompile":
            with within(f"node {number}"):
                _check_qcompile_op(node)
    try:
        verify(program, "loading")
    except QCompileError as error:
        raise Malformed(str(error).removesuffix(".")) from None
    except (IndexError, ZeroDivisionError):  # the verifier's rules assume that their operands have axes and heads
        raise Malformed("an op has an operand with too few axes") from None


def _check_qcompile_op(node: fx.Node) -> None:
    args = args_of(node)
    if node.target is qc.activation.default:
        lookup({activation.value: activation for activation in Activation}, args[1], "activation")
    if node.target in (qc.linear.default, qc.permute_channels.default) and is_tensor(order := args[-1]):
        if not is_constant(order) or type_of(order).dtype != torch.int32:
            raise Malformed("its order of channels is not a constant of int32")
        channels = constant_of(order).load().numpy()
        if channels.size and not 0 <= channels.min() <= channels.max() < channels.size:
            raise Malformed("its order of channels names one that does not exist")
