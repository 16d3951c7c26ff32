"""Move a weight, before it is rounded, so that it undoes some of the error of the layers before it.

GPTQ alone keeps a layer's output on the quantized model's inputs `x`. But the aim is the *original* model's output,
which differs from that by a drift `d`. Adding `mean(d x') H^-1` to the weight removes the part of `d` that is linear in
`x`, as in GPTAQ (Li et al., 2025) and Qronos (Zhang et al., 2025). Where the output is added to a residual stream, the
stream's own drift is part of `d`.
"""

import torch
from torch import Tensor

# Most of `d` is noise. What a fit to it adds, every later layer inherits, so the fit is both damped and shrunk.
_SHARE = 0.5
_TOKENS_A_CHANNEL = 5  # with fewer, the share is smaller in proportion


def corrected(weight: Tensor, cross: Tensor, hessian: Tensor, sinks: Tensor, tokens: int) -> Tensor:
    """Correct `weight [N, K]`, where `cross [N, K]` is `mean(d x')` over `tokens`. The `sinks`' outputs stay put."""
    damped = torch.addmm(hessian, sinks.T, sinks)
    damped.diagonal().add_(hessian.diagonal().mean() * max(len(hessian) / tokens, 0.01))
    root, failed = torch.linalg.cholesky_ex(damped)
    step = torch.cholesky_solve(cross.T, root).T
    if failed or not step.sum().isfinite():  # GPTQ reports such inputs
        return weight
    return weight + _SHARE * min(1, tokens / _TOKENS_A_CHANNEL / len(hessian)) * step
