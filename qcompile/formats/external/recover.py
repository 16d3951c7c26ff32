"""Map a finished program back onto the parameters of its transformers class, exactly or not at all.

Matrices keep their names. Vectors do not: a gain may have become `1 + w`, or have been folded away. So the class is
captured again with known random values (a probe) in each vector, which shows the operand that each one ends up as.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.skeleton import Skeleton, attach
from qcompile.formats.pretrained.carried import ROTATED, is_within_a_layer
from qcompile.ir.hadamard import hadamard_blocks
from qcompile.ir.interpreter import run
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import args_of, describe, is_layer, layer_name, layers_of, replace_node, weight_of
from qcompile.ir.ops import EXPERTS, LINEARS, aten, qc
from qcompile.ir.patches import as_kernel
from qcompile.ir.program import Constant, Program, TensorType, constant_of, is_constant, shape_of
from qcompile.passes.analysis import linears_behind
from qcompile.report import Skip, some

_STEPS = 64  # a probe is a multiple of 1 / _STEPS below 2, so that bfloat16 holds it and one more
_TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.005}  # a pass's results are rounded to the model's type
_FLOAT32_TOLERANCE = 1e-3


class NoPlaceError(QCompileError):
    """The program holds something that its class has no parameter for."""


class Template:
    """The canonical graph of a model's class, in which each vector can be traced back to its parameter."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, generator = skeleton, torch.Generator().manual_seed(0)
        self._probes = {
            name: torch.randint(_STEPS + 1, 2 * _STEPS, x.shape, generator=generator).div(_STEPS).to(x.dtype)
            for name, x in skeleton.state.items()
            if x.ndim == 1 and x.is_floating_point()
        }
        self._by_fingerprint = {_fingerprint(probe): name for name, probe in self._probes.items()}
        values = {name: Constant.of(self._probes.get(name, x)) for name, x in skeleton.state.items()}
        self._program, self._sites = skeleton.program(values)

    def checkpoint(self, program: Program, carried: Mapping[str, Constant]) -> Checkpoint:
        """Name the program's constants as the class does. No matrix is read, so this also works on a dry run."""
        layers = {layer_name(node): node for node in layers_of(program)}
        for node in program.find(*EXPERTS):
            raise QCompileError(f"{layer_name(node)} holds experts, which qcompile cannot export. Use save")
        if missing := self._sites.keys() - layers.keys():
            raise NoPlaceError(f"the model has no layer {min(missing)}, which its class has")
        stored = {name: _stored_layer(layers[name]) for name in self._sites}
        state, is_rotated = self.skeleton.state, bool(program.basis_changes["R1"])
        unused = {alias: carried[name] for name in carried if name in state for alias in self.skeleton.aliases[name]}
        if unused and is_rotated:
            raise NoPlaceError(f"its class has {some('tensor', list(unused))}, and {ROTATED}")
        if absent := [name for name in self.skeleton.unused() if name not in unused]:
            remedy = "Compile it with target=, which carries them over in float, or use save"
            raise QCompileError(f"its class has {some('tensor', absent)}, which its graph does not hold. {remedy}")
        named = unused | {node.meta["name"]: constant_of(node) for node in program.graph.nodes if is_constant(node)}
        floats = dict(self._vectors(program, layers))
        for name, tensor in self.skeleton.state.items():
            if name not in floats and name.removesuffix(".weight") not in stored:
                if tensor.ndim > 2 and (layer := layers.get(name.removesuffix(".weight"))):
                    floats[name] = _dense_kernel(layer, tensor)
                    continue
                if name not in named or named[name].format or named[name].type.shape != tensor.shape:
                    if tensor.ndim > 2:
                        raise QCompileError(f"{name} holds experts, which qcompile cannot export. Use save")
                    raise NoPlaceError(f"the compiled model no longer holds {name} as its class does")
                floats[name] = named[name]
        whole = Checkpoint(stored, floats, self._sites, *self._foreign(carried, is_rotated))
        return whole.unpacked([name for name, layer in stored.items() if not layer.weight.format], program.dtype)

    def _foreign(
        self, carried: Mapping[str, Constant], is_rotated: bool
    ) -> tuple[dict[str, Constant], tuple[Skip, ...]]:
        """Split the carried tensors that are no parameters of the class into those to write and those to skip."""
        skeleton, foreign = self.skeleton, [name for name in carried if name not in self.skeleton.state]
        inner = [name for name in foreign if is_within_a_layer(skeleton.model, skeleton.own_name(name))]
        unfit, why = (foreign, ROTATED) if is_rotated else (inner, "a reader could take them for part of a layer")
        skips = (Skip(some("tensor", unfit), why),) if unfit else ()
        return {name: carried[name] for name in foreign if name not in unfit}, skips

    def _vectors(self, program: Program, layers: dict[str, Node]) -> Iterator[tuple[str, Constant]]:
        """Give the class's norm weights and biases, by name, with the values that the program needs in them."""
        norms, own_norms = self._program.find(qc.norm.default), program.find(qc.norm.default)
        if [shape_of(norm)[-1] for norm in norms] != [shape_of(norm)[-1] for norm in own_norms]:
            raise NoPlaceError("the model's norms are not those of its class")
        biases = {name: _operand(node, 2) for name, node in layers.items() if node.target in LINEARS}
        for norm, own in zip(norms, own_norms, strict=True):
            gain, shift = _operand(own, 1), _operand(own, 2)
            readers = [layer_name(linear) for linear in linears_behind(norm) or ()]
            # Where folding gave a bias to a layer that has none, as to a head, the norm takes it back as a shift.
            is_lone = len(readers) == 1 and readers[0] in self._sites and not self._sites[readers[0]].has_bias
            if is_lone and args_of(norm)[2] and not shift and biases[readers[0]]:
                shift = _shift_for(constant_of(weight_of(layers[readers[0]])), biases.pop(readers[0]), readers[0])
            yield from self._parameter(args_of(norm)[1], gain, 1.0, f"a gain at {describe(norm)}")
            yield from self._parameter(args_of(norm)[2], shift, 0.0, f"a shift at {describe(norm)}")
        for node in filter(is_layer, self._program.find(aten.linear.default)):
            name = layer_name(node)
            yield from self._parameter(args_of(node)[2], biases.get(name), 0.0, f"a bias on {name}")

    def _parameter(
        self, place: Node | None, value: Constant | None, neutral: float, what: str
    ) -> Iterator[tuple[str, Constant]]:
        """Give the parameter that makes the operand `place` equal `value`, or `neutral` if there is no value."""
        if place is None and value:
            raise NoPlaceError(f"the model has {what}, which its class has no parameter for")
        if not is_constant(place) or not (
            name := self._by_fingerprint.get(_fingerprint(seen := constant_of(place).float()))
        ):
            return
        probe = self._probes[name]
        offset = round(float(seen[0] - probe[0]) * _STEPS) / _STEPS
        wanted = (value.stored().float() if value else torch.full(probe.shape, neutral)) - offset
        is_narrow = torch.equal(wanted.to(probe.dtype), wanted)
        yield name, Constant.of(wanted.to(probe.dtype) if is_narrow else wanted)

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


def _fingerprint(vector: Tensor) -> bytes:
    """Identify a probe by a key that stays the same when a number is added to all its values."""
    flat = vector.float().flatten()
    return ((flat - flat[0]) * _STEPS).round().int().numpy().tobytes()


def _operand(node: Node, position: int) -> Constant | None:
    return constant_of(operand) if is_constant(operand := args_of(node)[position]) else None


def _shift_for(weight: Constant, bias: Constant | None, name: str) -> Constant:
    """Solve for the shift of a layer's input that has the effect of `bias`."""
    if weight.format or not bias:
        raise NoPlaceError(f"R1 gave {name} a bias, which its class has no parameter for, and it is quantized")
    solution = torch.linalg.lstsq(weight.stored().float(), bias.float()[:, None], driver="gelsd").solution
    return Constant.of(solution[:, 0])


def _dense_kernel(node: Node, like: Tensor) -> Constant:
    """The weight of a quantized convolution in float, since no other tool's format holds it packed."""
    layer = QuantizedLayer.of(node)
    return Constant(TensorType(tuple(like.shape), like.dtype), lambda: as_kernel(layer.folded(), like.shape[2:]))


def _stored_layer(node: Node) -> QuantizedLayer:
    """Read a layer, and state each Hadamard transform by the block that tiles its width, if one does."""
    layer, width = QuantizedLayer.of(node), shape_of(weight_of(node))[-1]
    runs = ((block, hadamard_blocks(width, int(block))) for block in layer.before)
    return replace(layer, before=tuple(run[0][0] if len(run) == 1 else block for block, run in runs))
