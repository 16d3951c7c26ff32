"""Run a model's own code with no kernels, and with each quantized weight in memory only while it is in use."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.frontend.attributes import settings_digest
from qcompile.frontend.nested import clear_padding
from qcompile.frontend.own_code.copies import eager_mode
from qcompile.frontend.own_code.proxy import WeightOps
from qcompile.frontend.own_code.usage import copy_with_proxies
from qcompile.ir.interpreter import Placement, run
from qcompile.ir.program import Constant, Program, type_of
from qcompile.ir.split_model import ROOT, SplitModel, WeightUse
from qcompile.runtime.bind import Machine
from qcompile.runtime.own_code.layers import PackedOps
from qcompile.runtime.slowdowns import Slowdowns


@eager_mode()
def both_models(
    template: nn.Module, constants: Mapping[str, Constant], stored: SplitModel, placement: Placement
) -> tuple[nn.Module, nn.Module]:
    """Copy the `template` twice: with the original's `constants`, and as it is `stored`."""
    uses: dict[Constant, list[WeightUse]] = defaultdict(list)
    for use in stored.weight_uses:
        uses[constants[use.names[0]]].append(use)
    load = functools.lru_cache(1)(lambda constant: placement(constant.load()))
    original = copy_with_proxies(template, constants, {x: _FloatOps(x, load) for x in uses}, placement)
    interpreter: Any = _Interpreter(Machine(placement.device))
    packed = {weight: PackedOps(own, interpreter, _Unreported()) for weight, own in uses.items()}
    quantized = copy_with_proxies(template, constants, packed, placement)
    for name, program in stored.parts.items():
        if name != ROOT:
            _install(quantized.get_submodule(name), program, placement)
    for model in (original, quantized):
        clear_padding(model)
    return original, quantized


@dataclass(eq=False)
class _FloatOps(WeightOps):
    weight: Constant
    load: Callable[[Constant], Tensor]

    def dense(self, op: object = None) -> Tensor:
        return self.load(self.weight)


@dataclass(frozen=True)
class _Interpreter:
    """Takes the place of `WeightKernels`."""

    machine: Machine

    def runner(self, use: WeightUse) -> tuple[Callable[..., Tensor], torch.dtype]:
        return lambda *inputs: run(use.program, inputs, self.machine.device)[0], torch.float32


class _Unreported(Slowdowns):
    """The compiled model warns of its slow paths when it takes them."""

    def warn(self, what: str, why: str) -> None:
        self[what] = why


def _install(module: nn.Module, program: Program, placement: Placement) -> None:
    """Run a part's graph for a call that it takes, unless the model's code has changed the module's settings."""
    own = module.forward

    @functools.wraps(own)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if settings_digest(module) != settings:
            return own(*args, **kwargs)
        try:
            inputs = program.signature.tensors(args, kwargs)
            program.signature.checked(inputs)
        except QCompileError:
            return own(*args, **kwargs)
        outputs = zip(run(program, inputs, placement.device), program.outputs, strict=True)
        return program.signature.result.fill(
            y.to(placement.dtype(type_of(node).dtype), copy=True, memory_format=torch.contiguous_format)
            for y, node in outputs
        )

    module.forward = forward
    settings = settings_digest(module)
