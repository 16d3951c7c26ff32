"""Map a finished program back onto the parameters of its transformers class, exactly or not at all.

Matrices keep their names. Other parameters may not: a gain may have become `1 + w` or have been folded away, and
`A_log` has become `-exp(A_log)`. So the class is captured again with known random values (a probe) in each vector,
which shows the operand that each one ends up as, and what function of it that is.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.inverse import preimage
from qcompile.formats.external.skeleton import Skeleton, attach
from qcompile.formats.pretrained.carried import ROTATED, is_within_a_layer
from qcompile.ir.hadamard import hadamard_blocks
from qcompile.ir.interpreter import run
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import args_of, describe, is_layer, layer_name, layers_of, replace_node, weight_of
from qcompile.ir.ops import LINEARS, aten, qc
from qcompile.ir.patches import as_kernel
from qcompile.ir.program import Constant, Program, TensorType, constant_of, is_constant, shape_of
from qcompile.passes.analysis import linears_behind
from qcompile.report import Skip, some

_STEPS = 64  # a probe is a multiple of 1 / _STEPS below 2, so that bfloat16 holds it and one more
_SMALL = 1 << 20  # elements: a larger parameter is solved for only when it is read
_TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.005}  # a pass's results are rounded to the model's type
_FLOAT32_TOLERANCE = 1e-3


class NoPlaceError(QCompileError):
    """The program holds something that its class has no parameter for."""


class Template:
    """The canonical graph of a model's class, in which each constant can be traced back to its parameter."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, generator = skeleton, torch.Generator().manual_seed(0)
        self._values = {
            name: torch.randint(_STEPS + 1, 2 * _STEPS, x.shape, generator=generator).div(_STEPS).to(x.dtype)
            if x.is_floating_point() and x.squeeze().ndim <= 1
            else x
            for name, x in skeleton.state.items()
            if name == skeleton.aliases[name][0]
        }
        shared = {
            name: replace(Constant.of(x), load=functools.partial(self._values.__getitem__, name))
            for name, x in self._values.items()
        }
        self._parameters = {name: shared[names[0]] for name, names in skeleton.aliases.items()}
        self.program, self.sites = skeleton.program(self._parameters)
        self._constants = _constants_by_name(self.program)

    def checkpoint(self, program: Program, carried: Mapping[str, Constant]) -> Checkpoint:
        """Name the program's constants as the class does. No matrix is read, so this also works on a dry run."""
        layers = {layer_name(node): node for node in layers_of(program)}
        for name in (name for name, site in self.sites.items() if name not in layers and not site.is_tower):
            if any(piece.name in layers for cut in self.skeleton.cuts(name) for piece in cut):
                raise QCompileError(f"the matrices of {name} differ in their scheme or g_idx. Use save")
            raise NoPlaceError(f"the model has no layer {name}, which its class has")
        stored = {name: _stored_layer(layers[name]) for name, site in self.sites.items() if not site.is_tower}
        state, is_rotated = self.skeleton.state, bool(program.basis_changes["R1"])
        unused = {alias: carried[name] for name in carried if name in state for alias in self.skeleton.aliases[name]}
        if unused and is_rotated:
            raise NoPlaceError(f"its class has {some('tensor', list(unused))}, and {ROTATED}")
        if absent := [name for name in self.skeleton.unused() if name not in unused]:
            raise QCompileError(f"its class has {some('tensor', absent)}, which the model lacks. Use save")
        for name in [name for name, weight in unused.items() if weight.format]:
            if (layer := name.removesuffix(".weight")) in self.sites:
                stored[layer] = QuantizedLayer(unused.pop(name))
            else:
                unused[name] = Constant(unused[name].type, unused[name].float)
        floats, constants = unused | dict(self._vectors(program, layers)), _constants_by_name(program)
        for name in state:
            if name not in floats and name.removesuffix(".weight") not in stored:
                floats[name] = self._traced(name, constants, layers)
        whole = Checkpoint(stored, floats, self.sites, *self._foreign(carried, is_rotated))
        return whole.unpacked([name for name, layer in stored.items() if not layer.weight.format], program.dtype)

    def _traced(self, name: str, constants: Mapping[str, list[Constant]], layers: Mapping[str, Node]) -> Constant:
        """The value of a parameter that is no layer's matrix, gain or bias, from a constant that is made of it."""
        like, parameter = self.skeleton.state[name], self._parameters[name]
        for alias in self.skeleton.aliases[name]:
            for made in self._constants.get(alias, ()):
                found = next((x for x in constants.get(alias, ()) if x.type.shape == made.type.shape), None)
                if (layer := layers.get(alias.removesuffix(".weight"))) and made.numel == like.numel():
                    found = _dense(layer, made, is_kernel=like.ndim > 2 and made is parameter)
                if found and made in (parameter, parameter.transposed if like.ndim > 1 else None):
                    return found if made is parameter else found.transposed
                if found and like.is_floating_point():
                    solve = functools.partial(self._solved, name, made, found)
                    return Constant.of(solve()) if like.numel() <= _SMALL else Constant(parameter.type, solve)
        raise NoPlaceError(f"the compiled model no longer holds {name} as its class does")

    def _solved(self, name: str, made: Constant, wanted: Constant) -> Tensor:
        """The value of the parameter `name` under which the constant `made` equals `wanted`."""
        key = self.skeleton.aliases[name][0]
        probe = self._values[key]

        def function(value: Tensor) -> Tensor:
            self._values[key] = value
            try:
                return made.load()
            finally:
                self._values[key] = probe

        if (found := preimage(function, wanted.stored(), probe)) is None:
            raise NoPlaceError(f"the compiled model holds a function of {name}, from which its values do not follow")
        return found

    def _foreign(
        self, carried: Mapping[str, Constant], is_rotated: bool
    ) -> tuple[dict[str, Constant], tuple[Skip, ...]]:
        """Split the carried tensors that are no parameters of the class into those to write and those to skip."""
        skeleton, foreign = self.skeleton, [name for name in carried if name not in self.skeleton.state]
        foreign = [name for name in foreign if not skeleton.skips(name)]
        inner = [name for name in foreign if is_within_a_layer(skeleton.model, skeleton.own_name(name))]
        unfit, why = (foreign, ROTATED) if is_rotated else (inner, "a reader could take them for part of a layer")
        skips = (Skip(some("tensor", unfit), why),) if unfit else ()
        return {name: carried[name] for name in foreign if name not in unfit}, skips

    def _vectors(self, program: Program, layers: dict[str, Node]) -> Iterator[tuple[str, Constant]]:
        """Give the class's norm weights and biases, by name, with the values that the program needs in them."""
        norms, own_norms = (_norms(x, self.sites) for x in (self.program, program))
        widths, own_widths = ({key: shape_of(norm)[-1] for key, norm in x.items()} for x in (norms, own_norms))
        if self.skeleton.skipped:  # where blocks are missing, only the norms at the start of the next are comparable
            norms = {key: norm for key, norm in norms.items() if widths[key] == own_widths.get(key)}
        elif widths != own_widths:
            raise NoPlaceError("the model's norms are not those of its class")
        biases = {name: _operand(node, 2) for name, node in layers.items() if node.target in LINEARS}
        for norm, own in ((norm, own_norms[key]) for key, norm in norms.items()):
            gain, shift = _operand(own, 1), _operand(own, 2)
            readers = [layer_name(linear) for linear in linears_behind(norm) or ()]
            # Where folding gave a bias to a layer that has none, as to a head, the norm takes it back as a shift.
            is_lone = len(readers) == 1 and readers[0] in self.sites and not self.sites[readers[0]].has_bias
            if is_lazy := bool(is_lone and args_of(norm)[2] and not shift and biases[readers[0]]):
                shift = _shift_for(constant_of(weight_of(layers[readers[0]])), biases.pop(readers[0]), readers[0])
            yield from self._parameter(args_of(norm)[1], gain, 1.0, f"a gain at {describe(norm)}")
            yield from self._parameter(args_of(norm)[2], shift, 0.0, f"a shift at {describe(norm)}", is_lazy=is_lazy)
        for node in filter(is_layer, self.program.find(aten.linear.default)):
            name = layer_name(node)
            yield from self._parameter(args_of(node)[2], biases.get(name), 0.0, f"a bias on {name}")

    def _parameter(
        self, place: Node | None, value: Constant | None, neutral: float, what: str, *, is_lazy: bool = False
    ) -> Iterator[tuple[str, Constant]]:
        """Give the parameter that makes the operand `place` equal `value`, or `neutral` if there is no value.

        `is_lazy` is for a value that takes long to compute. It is then kept in its own dtype, which may be wider.
        """
        if place is None and value:
            raise NoPlaceError(f"the model has {what}, which its class has no parameter for")
        if not is_constant(place):
            return
        seen, named = constant_of(place).float().flatten(), place.meta["name"]
        module = named.removesuffix(".shift").rpartition(".")[0]  # a written-out norm names its shift after its gain
        for name in (x for x in (named, f"{module}.bias", f"{module}.weight") if x in self._parameters):
            probe = self._parameters[name].load()
            if probe.numel() != len(seen) or not (line := _line(probe.float().flatten(), seen)):
                continue
            if value and line == (1, 0) and (is_lazy or value.type == self._parameters[name].type):
                yield name, value
                return
            wanted = ((value.stored().float() if value else torch.full_like(seen, neutral)) - line[1]) / line[0]
            narrow = wanted.to(probe.dtype)
            is_narrow = torch.equal(narrow.float() * line[0] + line[1], wanted * line[0] + line[1])
            yield name, Constant.of((narrow if is_narrow else wanted).view(probe.shape))
            return

    def check(self, checkpoint: Checkpoint, program: Program) -> None:
        """Check that the class, given the checkpoint's weights, computes the same logits as the program."""
        state = self.skeleton.state  # each float has the class's type but keeps all its digits, as in a float32 reader
        typed = {k: Constant(replace(x.type, dtype=state[k].dtype), x.stored) for k, x in checkpoint.floats.items()}
        rebuilt, _ = self.skeleton.program(typed)
        attach(rebuilt, checkpoint.layers)
        limits = program.signature.language_model
        assert limits is not None
        length = min(8, limits.context or 8)
        ids = torch.randint(limits.vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
        inputs = ids, torch.ones_like(ids), torch.arange(length)[None]
        actual, expected = (run(_without_rounding(x), inputs)[0] for x in (rebuilt, program))
        distance = float(actual.dist(expected) / expected.norm().clamp(min=1e-30))
        if not distance <= _TOLERANCES.get(program.dtype, _FLOAT32_TOLERANCE):
            raise NoPlaceError(
                f"with these weights, {type(self.skeleton.model).__name__} gives logits that are off by "
                f"{distance:.2g} of their size, so the model is more than its class and its config describe"
            )


def _without_rounding(program: Program) -> Program:
    """Copy a program without its rounding of activations, which would magnify a difference in the last bit."""
    result = program.copy()
    for node in result.find(qc.round_activations.default):
        replace_node(node, args_of(node)[0])
    return result


def _constants_by_name(program: Program) -> dict[str, list[Constant]]:
    found = defaultdict[str, list[Constant]](list)
    for node in program.graph.find_nodes(op="get_attr"):
        found[node.meta["name"]].append(constant_of(node))
    return dict(found)


def _norms(program: Program, sites: Collection[str]) -> dict[tuple[str, int], Node]:
    """Key each norm by the next of the `sites` in the graph, and by how many other norms come between the two."""
    found, counts, following = dict[tuple[str, int], Node](), Counter[str](), ""
    for node in reversed(program.graph.nodes):
        if is_layer(node) and layer_name(node) in sites:
            following = layer_name(node)
        elif node.target is qc.norm.default:
            found[following, counts[following]] = node
            counts[following] += 1
    return dict(reversed(found.items()))


def _line(probe: Tensor, seen: Tensor) -> tuple[float, float] | None:
    """The factor and the term that turn a probe into the values `seen`, if there are such."""
    low, high = probe.argmin(), probe.argmax()
    factor = float((seen[high] - seen[low]) / (probe[high] - probe[low])) if low != high else 1.0
    factor = 1.0 if math.isclose(factor, 1, rel_tol=1e-5) else factor
    term = round(float(seen[high] - factor * probe[high]) * _STEPS) / _STEPS
    return (factor, term) if factor and torch.allclose(probe * factor + term, seen) else None


def _operand(node: Node, position: int) -> Constant | None:
    return constant_of(operand) if is_constant(operand := args_of(node)[position]) else None


def _shift_for(weight: Constant, bias: Constant | None, name: str) -> Constant:
    """Solve for the shift of a layer's input that has the effect of `bias`."""
    if weight.format or not bias:
        raise NoPlaceError(f"R1 gave {name} a bias, which its class has no parameter for, and it is quantized")

    def solve() -> Tensor:
        return torch.linalg.lstsq(weight.stored().float(), bias.float()[:, None], driver="gelsd").solution[:, 0]

    return Constant(TensorType(weight.type.shape[1:], torch.float32), functools.cache(solve))


def _dense(node: Node, like: Constant, *, is_kernel: bool) -> Constant:
    """The float weight of a layer that no other tool's format holds packed, such as a convolution."""
    layer, shape = QuantizedLayer.of(node), like.type.shape
    return Constant(
        like.type, lambda: as_kernel(layer.folded(), shape[2:]) if is_kernel else layer.folded().reshape(shape)
    )


def _stored_layer(node: Node) -> QuantizedLayer:
    """Read a layer, and state each Hadamard transform by the block that tiles its width, if one does."""
    layer, width = QuantizedLayer.of(node), shape_of(weight_of(node))[-1]
    runs = ((block, hadamard_blocks(width, int(block))) for block in layer.before)
    return replace(layer, before=tuple(run[0][0] if len(run) == 1 else block for block, run in runs))
