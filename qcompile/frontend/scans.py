"""Trace `qcompile::scan` in place of a scan's Python loop, which is slow to trace and fixes the length.

transformers routes its scans through a few functions, which its optional fused kernels replace. Capture replaces them
too. Each replacement is then compared with its function, on values at which the state matters. The proof could miss a
difference, since at some weights the state adds little to the logits.
"""

import functools
import inspect
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qcompile.frontend.functions import Function, replacing_functions
from qcompile.ir.ops import qc
from qcompile.system.transformers_private import DELTA_RULES, MAMBA2_SCAN, MAMBA_SCAN, torch_version

_STATES = ("initial_state", "initial_states", "output_final_state", "return_last_state", "return_final_states")
_DOCUMENTS = ("seq_idx", "cu_seqlens")
_LOGS_OF_DECAYS = ("A", "g")
_LONGEST_CHUNK = 16
_BATCH, _LENGTH = 2, 21  # of a comparison
_TOLERANCE = 1e-4


def _mamba(hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any) -> Tensor:
    """Mamba's selective scan, whose channels come before its positions. It is one head, with a step for each column."""
    x, steps = hidden_states.mT.float(), _steps(dt.mT, options.get("delta_bias"), options.get("delta_softplus"))
    q, k, v = (part[:, :, None] for part in (C.mT.float(), B.mT.float(), x * steps))
    y = qc.scan(q, k, v, steps[:, :, None, None], A.float().T[None], None)[:, :, 0]
    y = y if (skip := options.get("D")) is None else y + x * skip.float()
    return (y if (gate := options.get("z")) is None else y * F.silu(gate.mT.float())).mT


def _mamba2(hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any) -> Tensor:
    """Mamba-2's scan, with a step for each head."""
    x, steps = hidden_states.float(), _steps(dt, options.get("dt_bias"), options.get("dt_softplus"))
    low, high = options.get("dt_limit", (0.0, math.inf))
    steps = steps.clamp(low, None if high == math.inf else high)[..., None]
    y = qc.scan(C.float(), B.float(), x * steps, steps[..., None], A.float()[:, None, None], None)
    return y if (skip := options.get("D")) is None else y + x * skip.float()[:, None]


def _steps(dt: Tensor, bias: Tensor | None, has_softplus: object) -> Tensor:
    steps = dt.float() if bias is None else dt.float() + bias.float()
    return F.softplus(steps) if has_softplus else steps


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    """The gated delta rule, with a decay for each head or for each of its key channels."""
    q, k, width = query.float(), key.float(), key.shape[-1]
    if options.get("use_qk_l2norm_in_kernel"):  # that is an RMSNorm, over the root of the width
        gain = torch.full((width,), width**-0.5, dtype=torch.float32, device=key.device)
        q, k = F.rms_norm(q, [width], gain * gain, 1e-6 / width), F.rms_norm(k, [width], gain, 1e-6 / width)
    else:
        q = q * width**-0.5
    steps = g.float()[..., None] if g.ndim == 4 else g.float()[..., None, None]
    return qc.scan(q, k, value.float(), steps, None, beta.float()).to(query.dtype), None


_SCANS: dict[str, Function] = {MAMBA_SCAN: _mamba, MAMBA2_SCAN: _mamba2}
_SCANS |= dict.fromkeys(DELTA_RULES, _delta_rule)


@dataclass(frozen=True)
class _Sizes:
    """Stands for a tensor argument. A dynamic size is `None`."""

    sizes: tuple[int | None, ...]

    def random(self, is_negative: bool, generator: torch.Generator) -> Tensor:
        sizes = [size or (_LENGTH if axis else _BATCH) for axis, size in enumerate(self.sizes)]
        values = torch.rand(sizes, generator=generator, dtype=torch.float32, device="cpu")
        return -values / 2 if is_negative else values - 0.3


@dataclass(frozen=True)
class Swap:
    """A kind of call at which a trace took `qcompile::scan` in a function's place."""

    name: str
    function: Function
    arguments: tuple[tuple[str, Hashable], ...]
    positional: int  # how many of them were passed by position

    @torch.no_grad()
    def holds(self) -> bool:
        """Whether the function and its replacement agree on random arguments of this kind."""
        generator = torch.Generator().manual_seed(0)
        named = {
            name: x.random(name in _LOGS_OF_DECAYS, generator) if isinstance(x, _Sizes) else x
            for name, x in self.arguments
        }
        original = _in_plain_torch(self.function) or self.function
        args, kwargs = list(named.values())[: self.positional], dict(list(named.items())[self.positional :])
        results = _SCANS[self.name](**named), original(*args, **kwargs)
        actual, expected = (y[0] if isinstance(y, tuple) else y for y in results)
        return actual.shape == expected.shape and bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


@contextmanager
def swapping_scans(model: nn.Module) -> Iterator[set[Swap]]:
    """Within the block the model's scans are `qcompile::scan`. The block is given the swaps made, for it to check."""
    swaps: set[Swap] = set()

    def swapped(name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        named = _by_name(torch_version(function) or function, args, kwargs)
        needed = list(inspect.signature(_SCANS[name]).parameters)[:-1]
        if _has_any(named | kwargs, (*_STATES, *_DOCUMENTS)) or not named.keys() >= set(needed):
            return function(*args, **kwargs)
        kind = tuple((key, _kind_of(x)) for key, x in named.items())
        swaps.add(Swap(name, function, kind, len(args)))
        return _SCANS[name](**named)

    with replacing_functions(model, lambda name, x: functools.partial(swapped, name, x) if name in _SCANS else None):
        yield swaps


def without_fused_kernels(model: nn.Module) -> AbstractContextManager[None]:
    """Within the block the model runs transformers' own torch code, even if a package of GPU kernels is installed."""
    return replacing_functions(model, lambda _, function: _in_plain_torch(function))


def _in_plain_torch(function: Any) -> Function | None:
    if (plain := torch_version(function)) is None:
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        if _has_any(kwargs, _DOCUMENTS):  # only the fused kernels keep those apart
            return function(*args, **kwargs)
        named = _by_name(plain, args, kwargs)
        if "chunk_size" in named:  # it pads a text to whole chunks, and the texts of a capture are short
            named["chunk_size"] = min(named["chunk_size"], _LONGEST_CHUNK)
        return plain(**named)

    return call


def _by_name(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the function has a name for. transformers passes its other settings along with them."""
    parameters = inspect.signature(function).parameters
    return dict(zip(parameters, args, strict=False)) | {name: x for name, x in kwargs.items() if name in parameters}


def _has_any(named: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(named.get(name) is not None and named[name] is not False for name in names)


def _kind_of(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return _Sizes(tuple(size if isinstance(size, int) else None for size in value.shape))
    return tuple(value) if isinstance(value, list) else value
