"""Where code groups the tokens' rows by expert, leave each row in its place, and let it pick its expert's weights.

With `chosen [T, k]`, a row stands for one choice of one token. If `f` treats each row on its own, then gathering rows,
applying `f` and adding the results back where they came from is `f` of all `[T, k]` rows, summed over `k`. This holds
for a loop in which each expert finds its rows with `where`, and for rows that are sorted by expert and then split.
Each expert's weights must be its slice of one stack.
"""

import itertools
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node, map_arg

from qcompile.ir.nodes import args_of, insert, is_call, is_pointwise, is_random, packet_of, reachable, remove_dead
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Program, Size, TensorType, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize import views
from qcompile.passes.canonicalize.rewriting import apply_rules, key_of
from qcompile.passes.canonicalize.unchosen import ZEROS, MismatchError

_WHERE = (aten.where.default, aten.nonzero_numpy.default)


def undo_grouping(program: Program) -> None:
    """Run before constants are folded, after which a stack's slices are separate matrices."""
    if not program.find(aten.index_add.default):
        return
    apply_rules(program.graph, views.RULES)
    apply_rules(program.graph, (_loop, _sorted))
    drop_unused_counts(program)


def drop_unused_counts(program: Program) -> None:
    """Erase the assertions that export makes on counts that come from data, if no result needs those counts."""
    needed = reachable([program.graph.output_node()])
    for node in program.find(aten._assert_scalar.default):
        if any(map(_gives_a_count, reachable([node]) - needed)):
            program.graph.erase_node(node)
    remove_dead(program.graph)


def _gives_a_count(node: Node) -> bool:
    if node.target is aten.index.Tensor:
        return any(x and type_of(x).dtype == torch.bool for x in args_of(node)[1])
    return node.target in (*_WHERE, aten.nonzero.default, aten.item.default)


def _args(node: object, *targets: object) -> tuple[Any, ...]:
    if not is_call(node, *targets):
        raise MismatchError
    return args_of(node)


def _require(condition: object) -> None:
    if not condition:
        raise MismatchError


def _top_k_count(chosen: Node) -> int | None:
    """How many experts there are to choose from, if each token has the distinct choices of a top-k."""
    if not is_call(chosen, operator.getitem) or not is_call(ranking := args_of(chosen)[0], aten.topk.default):
        return None
    scores, _, axis, *_ = args_of(ranking)
    return shape_of(scores)[1] if axis in (1, -1) and isinstance(shape_of(scores)[1], int) else None


class _Rows:
    """Rebuilds tensors of gathered rows, `[rows, ...]`, as `[T, k or 1, ...]`. Equal ops are built once."""

    def __init__(self, before: Node, chosen: Node) -> None:
        shape = shape_of(chosen)
        _require(len(shape) == 2 and isinstance(shape[1], int) and type_of(chosen).dtype == torch.int64)
        self._before, self.chosen, self.count = before, chosen, _top_k_count(chosen)
        self.tokens: set[Node] = set()  # indices that give each row's token
        self.slots: set[Node] = set()  # its place among that token's choices
        self.places: set[Node] = set()  # its place among all `T * k` choices
        self._made: dict[Hashable, Node] = {}
        self._known: dict[tuple[Node, int | None], Node] = {}

    def call(self, target: Any, *args: Any, shape: tuple[Size, ...], dtype: torch.dtype, **kwargs: Any) -> Node:
        if (key := key_of((str(target), args, sorted(kwargs.items())))) not in self._made:
            self._made[key] = insert(self._before, target, *args, type=TensorType(shape, dtype), **kwargs)
        return self._made[key]

    def of(self, x: Node, expert: int | None) -> Node:
        """`x` holds the rows of one `expert`, and the result is right for those. With `None` it holds all rows."""
        if (x, expert) not in self._known:
            _require(is_tensor(x) and shape_of(x) and all(isinstance(size, int) for size in shape_of(x)[1:]))
            self._known[x, expert] = self._rebuilt(x, expert)
        return self._known[x, expert]

    def _like(self, x: Node, choices: Size, target: Any, *args: Any, **kwargs: Any) -> Node:
        shape = (shape_of(self.chosen)[0], choices, *shape_of(x)[1:])
        return self.call(target, *args, shape=shape, dtype=type_of(x).dtype, **kwargs)

    def _rebuilt(self, x: Node, expert: int | None) -> Node:
        args, rank = args_of(x), len(shape_of(x))
        if x.target is aten.index.Tensor:
            return self._gathered(x, *args)
        if x.target in (aten.linear.default, aten.matmul.default, aten.mm.default) and rank == 2:
            return self._product(x, expert)
        if x.target is aten.cat.default and expert is None and args[1] % rank == 0 and len(args[0]) == self.count:
            parts = {self.of(part, index) for index, part in enumerate(args[0])}
            _require(len(parts) == 1)
            return parts.pop()
        if x.target is operator.getitem and args[1] == expert:
            whole, counts, axis = _args(args[0], aten.split_with_sizes.default)
            _require(axis == 0 and len(counts) == self.count and all(map(self._counts, counts, itertools.count())))
            return self.of(whole, None)
        if x.target in (aten.slice.Tensor, aten.unsqueeze.default) and args[1] % rank:
            _require(x.all_input_nodes == [args[0]])
            rows = self.of(args[0], expert)
            return self._like(x, shape_of(rows)[1], x.target, rows, args[1] % rank + 1, *args[2:])
        _require(is_pointwise(x) and not is_random(x))
        inputs = {y: self._operand(y, rank, expert) for y in x.all_input_nodes}
        choices = [shape_of(y)[1] for y in inputs.values() if len(shape_of(y)) > rank]
        _require(choices)
        new_args, kwargs = map_arg((x.args, x.kwargs), inputs.__getitem__)
        return self._like(x, max(choices), x.target, *new_args, **kwargs)

    def _operand(self, x: Node, rank: int, expert: int | None) -> Node:
        _require(is_tensor(x))
        if len(shape_of(x)) == rank:
            return self.of(x, expert)
        if is_constant(x):
            return x
        _require(len(shape_of(x)) == rank - 1)
        table = self._stack(x, expert)  # such as each expert's bias
        shape = (*shape_of(self.chosen), *shape_of(x))
        return self.call(aten.index.Tensor, table, [self._within(table)], shape=shape, dtype=type_of(x).dtype)

    def _gathered(self, x: Node, source: Node, indices: list[Node]) -> Node:
        (tokens, choices), (first, *rest) = shape_of(self.chosen), indices
        if first in self.places and not rest and shape_of(source)[0] == tokens * choices:
            return self._like(x, choices, aten.reshape.default, source, [-1, choices, *shape_of(x)[1:]])
        _require(first in self.tokens and shape_of(source)[0] == tokens)
        if not rest:
            return self._like(x, 1, aten.unsqueeze.default, source, 1)
        _require(len(rest) == 1 and rest[0] in self.slots and shape_of(source)[1] == choices)
        return source

    def _product(self, x: Node, expert: int | None) -> Node:
        rows, weight, *rest = args_of(x)
        bias = rest[0] if rest else None
        is_transposed = x.target is not aten.linear.default
        if is_call(weight, aten.permute.default):
            weight, is_transposed = args_of(weight)[0], is_transposed != (list(args_of(weight)[1]) == [1, 0])
        stack, choices = self._stack(weight, expert), shape_of(self.chosen)[1]
        _require(len(shape := shape_of(stack)) == 3)
        if is_transposed:
            shape = shape[0], shape[2], shape[1]
            stack = self.call(aten.permute.default, stack, [0, 2, 1], shape=shape, dtype=type_of(stack).dtype)
        y = self._like(x, choices, qc.float_experts.default, self.of(rows, expert), stack, self._within(stack))
        return self._like(x, choices, aten.add.Tensor, y, self._operand(bias, 2, expert)) if bias else y

    def _stack(self, x: Node, expert: int | None) -> Node:
        """The constant, or the view of one, of which `x` is this expert's slice."""
        stack, axis, index = _args(x, aten.select.int)
        is_fixed = is_constant(args_of(stack)[0] if is_call(stack, *RESHAPES) else stack)
        _require(is_fixed and (axis, index) == (0, expert))
        return stack

    def _within(self, stack: Node) -> Node:
        """The choices, with those that are not in the stack moved into it. Their results are not used."""
        if self.count is not None and self.count <= shape_of(stack)[0]:
            return self.chosen
        last = shape_of(stack)[0] - 1
        return self.call(aten.clamp.default, self.chosen, 0, last, shape=shape_of(self.chosen), dtype=torch.int64)

    def _counts(self, size: object, expert: int) -> bool:
        """Whether `size` is the number of rows that the expert has."""
        counts, *place = _args(_args(size, aten.item.default)[0], aten.select.int)
        marks, axes, *_ = _args(counts, aten.sum.dim_IntList)
        marks = args_of(marks)[0] if is_call(marks, aten._to_copy.default) else marks
        zeros, *where = _args(marks, aten.scatter.value)
        is_marked = packet_of(zeros) in ZEROS and where in ([1, self.chosen, 1], [-1, self.chosen, 1])
        return is_marked and place == [0, expert] and list(axes or ()) == [0]

    def only(self, rows: Node, first: int, last: int) -> Node:
        """`rows`, with zeros for the choices that are not from `first` to `last`."""
        shape = (*shape_of(self.chosen), *shape_of(rows)[2:])
        if (first, last + 1) == (0, self.count) and shape_of(rows) == shape:
            return rows
        column = (*shape[:2], 1)
        chosen = self.call(aten.unsqueeze.default, self.chosen, 2, shape=column, dtype=torch.int64)
        nearest = self.call(aten.clamp.default, chosen, first, last, shape=column, dtype=torch.int64)
        is_among = self.call(aten.eq.Tensor, chosen, nearest, shape=column, dtype=torch.bool)
        return self.call(aten.where.ScalarOther, is_among, rows, 0.0, shape=shape, dtype=type_of(rows).dtype)

    def added(self, base: Node, terms: list[Node], target: Any, argument: list[int]) -> Node:
        """`base` plus the terms, which `target` brings to its shape."""
        total, *others = terms
        for term in others:
            total = insert(self._before, aten.add.Tensor, total, term, type=type_of(total))
        total = insert(self._before, target, total, argument, type=type_of(base))
        if packet_of(base) in ZEROS:
            return total
        return insert(self._before, aten.add.Tensor, base, total, type=type_of(base))


def _adds_rows(node: object) -> bool:
    if not is_call(node, aten.index_add.default):
        return False
    _, axis, _, _, alpha = args_of(node)
    return axis == 0 and alpha == 1 and len(shape_of(node)) == 2 and type_of(node).dtype.is_floating_point


def _expert_of(mask: Node) -> tuple[Node, int, int]:
    """Match `chosen == expert`, or its transpose. Gives `chosen`, the expert, and the mask's axis of tokens."""
    if mask.target is aten.eq.Scalar and isinstance(args_of(mask)[1], int):
        return args_of(mask)[0], args_of(mask)[1], 0
    if mask.target is aten.logical_and.default:  # with "some token chose it", as frontend/loops.py writes
        mask, is_chosen = args_of(mask)
        (marks, *place), (flags, *other_place) = _args(mask, aten.select.int), _args(is_chosen, aten.select.int)
        counts, least = _args(flags, aten.gt.Scalar)
        counted, axes, *_ = _args(counts, aten.sum.dim_IntList)
        _require((counted, least, place) == (marks, 0, other_place) and {axis % 3 for axis in axes or ()} == {1, 2})
    marks, axis, expert = _args(mask, aten.select.int)
    one_hot, order = _args(marks, aten.permute.default)
    _require(axis == 0 and list(order) in ([2, 0, 1], [2, 1, 0]))
    return _args(one_hot, aten.one_hot.default)[0], expert, list(order).index(0) - 1


def _loop(node: Node) -> Node | None:
    """Match the last of a chain of `index_add`, each of which adds one expert's rows."""
    if not _adds_rows(node) or any(_adds_rows(user) and args_of(user)[0] is node for user in node.users):
        return None
    base, rows, results = node, None, dict[int, Node]()
    try:
        while _adds_rows(base):
            base, _, tokens, source, _ = args_of(base)
            found, axis = _args(tokens, operator.getitem)
            chosen, expert, token_axis = _expert_of(_args(found, *_WHERE)[0])
            rows = rows or _Rows(node, chosen)
            _require(chosen is rows.chosen and axis == token_axis and expert >= 0 and expert not in results)
            _require(shape_of(base)[0] == shape_of(chosen)[0])
            rows.tokens, rows.slots = {tokens}, {x for x in found.users if args_of(x)[1:] == (1 - axis,)}
            results[expert] = rows.of(source, expert)
    except MismatchError:
        return None
    assert rows
    terms = []
    for (result, _), run in itertools.groupby(enumerate(sorted(results)), lambda x: (results[x[1]], x[1] - x[0])):
        experts = [expert for _, expert in run]  # consecutive ones that run the same code
        terms.append(rows.only(result, experts[0], experts[-1]))
    return rows.added(base, terms, aten.sum.dim_IntList, [1])


def _sorted(node: Node) -> Node | None:
    """Match an `index_add` that takes rows sorted by expert back to their choices, or to their tokens."""
    if not _adds_rows(node):
        return None
    base, _, index, source, _ = args_of(node)
    order = args_of(index)[0] if is_call(index, aten.div.Tensor_mode, aten.floor_divide.default) else index
    try:
        ranking, output = _args(order, operator.getitem)
        flat, _, is_descending = _args(ranking, aten.sort.default)
        rows = _Rows(node, _args(flat, *RESHAPES)[0])
        tokens, choices = shape_of(rows.chosen)
        _require(output == 1 and not is_descending and len(shape_of(flat)) == 1 and rows.count)
        divisions = (x for x in order.users if is_call(x, aten.div.Tensor_mode, aten.floor_divide.default))
        rows.places = {order}
        rows.tokens = {x for x in divisions if x.args == (order, choices) and type_of(x) == type_of(order)}
        _require(index is order or index in rows.tokens)
        _require(shape_of(base)[0] == tokens * (choices if index is order else 1))
        result = rows.of(source, None)
        _require(shape_of(result)[1] == choices)
    except MismatchError:
        return None
    if index is order:
        return rows.added(base, [result], aten.reshape.default, [-1, shape_of(base)[1]])
    return rows.added(base, [result], aten.sum.dim_IntList, [1])
