"""Reproduce with dense tensors what torch's `TransformerEncoder` does with nested ones.

In inference it leaves out the padding at the end of each row, and gives zeros there. It takes that path neither under
tracing nor on quantized weights.
"""

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn


def clear_padding(model: nn.Module) -> ExitStack:
    """Hook each such encoder to give those zeros on any path. Closing the result removes the hooks."""
    hooks = ExitStack()
    for module in model.modules() if torch.backends.mha.get_fastpath_enabled() else ():
        if getattr(module, "use_nested_tensor", False) and type(module).forward is nn.TransformerEncoder.forward:
            hooks.enter_context(module.register_forward_hook(_cleared, with_kwargs=True))
    return hooks


def _cleared(encoder: Any, args: Any, kwargs: Any, y: Tensor) -> Tensor:
    given = inspect.signature(nn.TransformerEncoder.forward).bind(encoder, *args, **kwargs).arguments
    if (mask := given.get("src_key_padding_mask")) is None or given.get("mask") is not None or y.ndim != 3:
        return y
    is_padding, zeros = mask != 0, y.new_zeros(1, 1, y.shape[-1])
    is_at_the_ends = (is_padding == (is_padding.cumsum(-1) > 0)).all()
    return torch.where((is_padding & is_at_the_ends)[..., None], encoder.norm(zeros) if encoder.norm else zeros, y)
