"""A kernel bound to one layer's tensors: the module that a lowered graph calls."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from qcompile.codegen.oracle import Operands, output_type
from qcompile.codegen.spec import EmbeddingSpec, KernelSpec
from qcompile.errors import QCompileError
from qcompile.runtime.target import Kernel
from qcompile.system.torch_private import buffers_of

# Tracers cannot see into a generated kernel, so under them it is one opaque op that finds the kernel by its number.
_KERNELS: list[tuple[KernelSpec, Kernel]] = []


def _launch(spec: KernelSpec, kernel: Kernel, x: Tensor, operands: Operands, may_wait: bool = True) -> Tensor:
    if isinstance(spec, EmbeddingSpec) and x.numel():
        if x.is_cuda and (not may_wait or torch.cuda.is_current_stream_capturing()):
            return kernel(x.clamp(0, spec.weight.rows - 1), operands)
        for index in torch.stack(x.aminmax()).tolist():
            if not 0 <= index < spec.weight.rows:
                raise QCompileError(
                    f"The index {index} is outside an embedding table of {spec.weight.rows} rows. Check the token ids, "
                    "and that the input is no longer than the model's context."
                )
    return kernel(x, operands)


def run_kernel(number: int, x: Tensor, weight: Sequence[Tensor], others: Sequence[Tensor | None]) -> Tensor:
    """Run a built kernel on `Operands(weight, *others)`."""
    return _launch(*_KERNELS[number], x, Operands(tuple(weight), *others))


def _empty_result(number: int, x: Tensor, weight: Sequence[Tensor], others: Sequence[Tensor | None]) -> Tensor:
    shape, dtype = output_type(_KERNELS[number][0], x)
    return x.new_empty(shape, dtype=dtype)


# `custom_op` and `register_fake` look through every loaded module for their caller's source, which slows the start.
_LIBRARY = torch.library.Library("qcompile", "FRAGMENT")
_SCHEMA = torch.library.infer_schema(run_kernel, mutates_args=(), op_name="run_kernel")
_LIBRARY.define(_SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
_LIBRARY.impl("run_kernel", run_kernel, "CompositeExplicitAutograd")
_LIBRARY.impl("run_kernel", _empty_result, "Meta")


class KernelCall(nn.Module):
    """Runs `kernel` on one layer's tensors. `forward` takes `x`, and the residual or the choice of experts.

    The other operands are buffers, which `state_dict` and export can see.
    """

    def __init__(self, spec: KernelSpec, kernel: Kernel, operands: Operands) -> None:
        super().__init__()
        self.spec = spec
        self.kernel = kernel
        if (spec, kernel) not in _KERNELS:
            _KERNELS.append((spec, kernel))
        self._number = _KERNELS.index((spec, kernel))
        self._weight_names = [f"weight{index}" for index in range(len(operands.weight))]
        for name, tensor in zip(self._weight_names, operands.weight, strict=True):
            self.register_buffer(name, tensor)
        for name in ("bias", "gain", "shift", "order"):
            self.register_buffer(name, getattr(operands, name))

    def operands(self, second: Tensor | None = None) -> Operands:
        held = buffers_of(self)
        weight = tuple(held[name] for name in self._weight_names)
        varying = (None, second) if self.spec.experts else (second, None)
        return Operands(weight, held["bias"], held["gain"], held["shift"], held["order"], *varying)

    def forward(self, x: Tensor, second: Tensor | None = None, *, may_wait: bool = True) -> Tensor:
        """A lookup checks its indices. On a GPU that waits for the device, so without `may_wait` it clamps them."""
        operands = self.operands(second)
        if torch.compiler.is_compiling():
            return torch.ops.qcompile.run_kernel(self._number, x, list(operands.weight), list(operands[1:]))
        return _launch(self.spec, self.kernel, x, operands, may_wait)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # nothing here is ever written to

    def extra_repr(self) -> str:
        return f"{self.kernel.name}: {self.spec}"
