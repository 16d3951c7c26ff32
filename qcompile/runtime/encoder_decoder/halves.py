"""An encoder-decoder's graph, cut at the encoder's result so that each half can run alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from qcompile.errors import NotCapturedError
from qcompile.ir.encoder_decoder import ENCODED, LOGITS, TOKEN_MASK, TOKENS, computed_from
from qcompile.ir.nodes import args_of, reachable
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Size, is_tensor, shape_of
from qcompile.ir.signature import Axis, Signature
from qcompile.ir.sizes import NamedSize
from qcompile.runtime.bind import Bound, require
from qcompile.runtime.lean import lean

Sizes = dict[Size, int]
"""The value of each of the graph's dynamic sizes."""


class Cut:
    """The nodes of a graph that bound its halves."""

    def __init__(self, graph: fx.Graph, signature: Signature) -> None:
        self.graph = graph
        self.inputs = dict(zip((x.name for x in signature.inputs), graph.find_nodes(op="placeholder"), strict=True))
        results = dict(zip(signature.result.tensor_keys, args_of(graph.output_node())[0], strict=True))
        self.tokens, self.encoded, self.logits = self.inputs[TOKENS], results[ENCODED], results[LOGITS]
        self.length = shape_of(self.tokens)[1]

    def crosses(self) -> list[Node]:
        """Each attention of the decoder's queries over keys and values that do not depend on its tokens."""
        later = computed_from(self.tokens)
        nodes = (node for node in self.graph.nodes if node.target is qc.attention.default and node in later)
        return [node for node in nodes if later.isdisjoint(node.args[1:3])]

    def conditions(self) -> list[Node]:
        return self.graph.find_nodes(op="call_function", target=require)

    def reads_length(self, node: Node) -> bool:
        sizes = (x for x in reachable([node]) if x.target is aten.sym_size.int)
        return any(sympy.sympify(shape_of(args_of(x)[0])[args_of(x)[1]]).has(self.length) for x in sizes)

    def take_encoded(self) -> None:
        """Make the encoder's result one more input."""
        with self.graph.inserting_after([*self.inputs.values()][-1]):
            self.encoded.replace_all_uses_with(self.graph.placeholder("encoded"), propagate_meta=True)

    def keep(self, results: Sequence[Node], conditions: Collection[Node] = ()) -> None:
        """Give `results`, and erase each node that neither they nor `conditions` need. The inputs stay."""
        (output := self.graph.output_node()).args = (tuple(results),)
        needed = reachable([output, *conditions])
        for node in reversed(self.graph.nodes):
            if node not in needed and node.op != "placeholder":
                self.graph.erase_node(node)


class Halves:
    """Runs parts of the graph. Each takes all of the graph's inputs, with only a shape for those that it does not read.

    A call that the graph does not cover raises a `QCompileError`.
    """

    def __init__(self, bound: Bound) -> None:
        self.bound, self.signature = bound, bound.program.signature
        self._cut = cut = Cut(bound.module.graph, self.signature)
        self._limits_length = any(map(cut.reads_length, cut.conditions()))
        axes = ((x, size) for spec, node in self._specs() for x, size in zip(spec.shape, shape_of(node), strict=True))
        self._fixed: Sizes = {size: x.low for x, size in axes if isinstance(x, Axis) and x.low == x.high}

    def encoder_inputs(self, named: Mapping[str, Any]) -> tuple[list[Tensor], Sizes]:
        """Check the encoder's arguments. Gives the graph's inputs, and their sizes."""
        length = self._token_axis().low
        sizes = self._sizes(named) | {self._cut.length: max(1, length)}
        inputs = self._inputs(named, sizes, (TOKENS, TOKEN_MASK))
        return inputs, self._sizes(dict(zip(self._cut.inputs, inputs, strict=True)))

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._encoder(*inputs)[0]

    def decoder_inputs(self, named: Mapping[str, Any], encoded: Tensor, known: Sizes) -> list[Tensor]:
        """Check the decoder's arguments. `known` gives the sizes that neither they nor `encoded` show."""
        shape, ids = shape_of(self._cut.encoded), named[TOKENS]
        sizes = known | dict.fromkeys(self._batch_sizes(), len(ids)) | self._sizes(named)
        sizes |= {size: n for size, n in zip(shape[1:], encoded.shape[1:], strict=False) if _is_symbol(size)}
        if tuple(encoded.shape) != _concrete(shape, sizes) or not encoded.numel():
            raise NotCapturedError(f"The encoder's result has the shape {list(encoded.shape)}, unlike the graph's.")
        given = dict(named)
        if TOKEN_MASK in self._cut.inputs:
            given.setdefault(TOKEN_MASK, torch.ones_like(ids))
        for spec, node in self._specs():
            if spec.name not in given and isinstance(spec.default, int):
                given[spec.name] = ids.new_full(_concrete(shape_of(node), sizes), spec.default, dtype=spec.dtype)
        inputs = self._inputs(given, sizes, self._unread)
        self._conditions(*inputs)
        return [*inputs, self.bound.placement(encoded)]

    def check_length(self, inputs: Sequence[Tensor], length: int) -> None:
        """Refuse a text of `length` tokens if the graph does not cover it. `inputs` are from `decoder_inputs`."""
        if length > (self._token_axis().high or length):
            raise NotCapturedError(f"The model's graph does not take {length} tokens.")
        if self._limits_length:
            longer = torch.empty(len(inputs[-1]), length, device="meta")
            named = zip(self._cut.inputs, inputs, strict=False)
            self._conditions(*(longer if name in (TOKENS, TOKEN_MASK) else x for name, x in named))

    def decode(self, inputs: Sequence[Tensor]) -> Tensor:
        """The logits of all the tokens, with no cache."""
        return self._decoder(*inputs)[0]

    def cross_keys(self, inputs: Sequence[Tensor]) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """The arguments of `Session.attend_to`."""
        padding, *both = self._cross_keys(*inputs)
        if padding is None:
            padding = both[0].new_ones(both[0].shape[::2], dtype=torch.int64)
        return list(zip(both[::2], both[1::2], strict=True)), padding

    def _specs(self) -> list[tuple[Any, Node]]:
        return list(zip(self.signature.inputs, self._cut.inputs.values(), strict=True))

    def _token_axis(self) -> Axis:
        axis = self.signature.inputs[list(self._cut.inputs).index(TOKENS)].shape[1]
        return axis if isinstance(axis, Axis) else Axis("", axis, axis)

    def _batch_sizes(self) -> list[Size]:
        """Capture gives a mask a batch size of its own, where the code would let it differ."""
        return [size for node in self._cut.inputs.values() for size in shape_of(node)[:1] if _is_symbol(size)]

    def _sizes(self, named: Mapping[str, Any]) -> Sizes:
        given = ((shape_of(x), named[name]) for name, x in self._cut.inputs.items() if name in named)
        pairs = (pair for shape, x in given if isinstance(x, Tensor) for pair in zip(shape, x.shape, strict=False))
        found = {size: n for size, n in pairs if _is_symbol(size)}
        batch = next((found[size] for size in self._batch_sizes() if size in found), 1)
        return self._fixed | dict.fromkeys(self._batch_sizes(), batch) | found

    def _inputs(self, named: Mapping[str, Any], sizes: Sizes, unread: Collection[str]) -> list[Tensor]:
        shapes = {
            spec.name: torch.empty(_concrete(shape_of(node), sizes), dtype=spec.dtype, device="meta")
            for spec, node in self._specs()
            if spec.name in unread and spec.name not in named
        }
        return [x if x.is_meta else self.bound.placement(x) for x in self.signature.bind((), {**named, **shapes})]

    def _part(self, change: Callable[[Cut], None]) -> Callable[..., Sequence[Tensor]]:
        return lean(self.bound.variant(lambda graph: change(Cut(graph, self.signature))))

    @cached_property
    def _unread(self) -> list[str]:
        """The inputs whose values reach the logits only through the encoder's result."""
        cut = self._cut
        read = reachable([cut.logits], lambda x: () if x is cut.encoded else filter(is_tensor, x.all_input_nodes))
        return [name for name, node in cut.inputs.items() if node not in read]

    @cached_property
    def _encoder(self) -> Callable[..., Sequence[Tensor]]:
        return self._part(lambda cut: cut.keep([cut.encoded], [x for x in cut.conditions() if not cut.reads_length(x)]))

    @cached_property
    def _conditions(self) -> Callable[..., Sequence[Tensor]]:
        return self._part(lambda cut: cut.keep([], list(filter(is_on_input_sizes, cut.conditions()))))

    @cached_property
    def _decoder(self) -> Callable[..., Sequence[Tensor]]:
        def change(cut: Cut) -> None:
            cut.take_encoded()
            cut.keep([cut.logits], computed_from(cut.tokens).intersection(cut.conditions()))

        return self._part(change)

    @cached_property
    def _cross_keys(self) -> Callable[..., Sequence[Tensor]]:
        def change(cut: Cut) -> None:
            cut.take_encoded()
            crosses = cut.crosses()
            cut.keep([args_of(crosses[0])[3], *(x for node in crosses for x in args_of(node)[1:3])])

        return self._part(change)


def is_on_input_sizes(condition: Node) -> bool:
    return all(x.op == "placeholder" for x in reachable([condition]) if is_tensor(x))


def _is_symbol(size: Size) -> bool:
    return isinstance(size, sympy.Symbol | NamedSize)


def _concrete(shape: Sequence[Size], sizes: Sizes) -> tuple[int, ...]:
    values = [size if isinstance(size, int) else sympy.sympify(size.xreplace(sizes)) for size in shape]
    if not all(isinstance(size, int | sympy.Integer) for size in values):
        raise NotCapturedError("The graph needs the size of an input that this call lacks.")
    return tuple(map(int, values))
