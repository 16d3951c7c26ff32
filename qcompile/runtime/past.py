"""How a call names its cache, and which text the two make together."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import NotCapturedError, QCompileError
from qcompile.ir.language import LanguageModel
from qcompile.runtime.session import Tokens

CACHE_NAMES = ("past_key_values", "cache_params", "cache")  # Mamba has the second, and later transformers the third


def cache_name() -> str:
    """What the installed transformers calls a cache, in calls and in their results."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    return "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"


def cache_among(named: Mapping[str, Any]) -> Any:
    """The cache in a call's arguments, or in its result."""
    return next((x for name, x in named.items() if name in CACHE_NAMES and x is not None), None)


def cache_class() -> Any:
    """`KVCache`, which is imported on first use, since it waits for transformers."""
    from qcompile.runtime.kv_cache import KVCache

    return KVCache


def is_ours(cache: object) -> bool:
    return cache is not None and isinstance(cache, cache_class())


def follows(cache: Any, ids: object, mask: object) -> bool:
    """Whether `generate` is given only the tokens after those of a `KVCache`, as a mask that covers both shows."""
    if not (cache and isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.ndim == 2):
        return False
    return mask.shape == (len(ids), cache.get_seq_length() + ids.shape[1])


def joined_ids(past: Tokens, ids: Tensor, mask: Tensor | None) -> Tensor:
    """The `past` tokens and the new ones, on the host. `mask` covers both."""
    if len(past.ids) != len(ids):
        raise QCompileError(f"past_key_values holds {len(past.ids)} rows, but input_ids has {len(ids)}.")
    if mask is not None and past.real is not None and mask[:, : past.ids.shape[1]][~past.real].any():
        raise QCompileError(
            "attention_mask shows tokens where past_key_values holds padding. Pad the first prompts on the left and "
            "keep their mask, or give generate the whole text."
        )
    return torch.cat([past.ids, ids], 1)


def continued_text(
    limits: LanguageModel, past: Tokens | None, ids: Tensor, mask: Tensor | None, positions: Tensor | None
) -> Tokens:
    """Check a forward call's tokens, and append them to the `past`. As in transformers, `mask` covers both."""
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise QCompileError(f"input_ids must be integers, not {ids.dtype}.")
    limits.check_ids(ids := ids.long())
    past = past or Tokens(ids[:, :0], ids[:, :0])
    (batch, count), length = ids.shape, past.ids.shape[1] + ids.shape[1]
    if mask is not None and mask.shape != (batch, length):
        raise NotCapturedError(
            f"attention_mask must cover the cached and the new tokens, {[batch, length]}, not {list(mask.shape)}."
        )
    if positions is not None and positions.shape not in ((batch, count), (1, count)):
        raise NotCapturedError(f"position_ids must be shaped like input_ids, but is {list(positions.shape)}.")
    if limits.longest_text is not None and length > limits.longest_text:
        raise NotCapturedError(
            "The model's graph does not go on from a cache as the original does. Pass use_cache=False."
        )
    whole = joined_ids(past, ids, mask)
    if mask is None and not past.mask.all():
        mask = torch.cat([past.mask, torch.ones_like(ids, dtype=torch.bool)], 1)
    _, mask, own = limits.inputs(whole, mask, None if positions is None else positions.expand_as(ids))
    if limits.context and (
        own.min() < 0 or max(length, int(own.max()) - (limits.positions.padding_id or -1)) > limits.context
    ):
        raise NotCapturedError(f"The text passes the model's context of {limits.context} tokens. Shorten it.")
    return Tokens(whole, torch.cat([past.positions, own[:, -count:].long()], 1), None if mask.all() else mask != 0)
