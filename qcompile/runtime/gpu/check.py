"""The comparison that a kernel must pass before it is trusted on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from qcompile.errors import KernelBuildError

_ROUNDINGS = 4  # the room for error, in units of the last place
_TF32_EPS = 2.0**-10  # the user may have let the oracle's own float32 matmuls round to TF32


def noise(device: torch.device) -> Callable[..., Tensor]:
    """A source of normal tensors, `(dtype, *shape)`, that leaves torch's random state alone."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda dtype, *shape: torch.randn(shape, generator=generator, device=device).to(dtype)


def require_agreement(name: str, actual: Tensor, expected: Tensor, slack: float = 0.0) -> None:
    """Raise unless each element of `[rows, columns]` is right, to the rounding of its column's largest and `slack`."""
    finite = expected.isfinite()
    size = expected.float().where(finite, 0.0).abs().amax(0)
    room = (_ROUNDINGS * max(torch.finfo(expected.dtype).eps, _TF32_EPS) + slack) * (size + size.mean())
    wrong = finite & ~((actual.float() - expected.float()).abs() <= room)
    if count := int(wrong.sum()):
        raise KernelBuildError(f"{name} disagrees with the oracle in {count} of {wrong.numel()} elements")
