"""A call that only the own code can serve, and that brings the graph's cache."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.frontend.calls import call_on_tokens
from qcompile.frontend.media import media_among
from qcompile.ir.language import TOKEN_INPUTS
from qcompile.runtime.own_code.runner import OwnCode
from qcompile.runtime.past import cache_among, follows, is_ours
from qcompile.system.torch_private import tree_leaves


def brings_media(named: Mapping[str, Any]) -> bool:
    """Whether a call has pictures or sound, and not only such arguments as token types, which say where they are."""
    is_float = (isinstance(x, Tensor) and x.is_floating_point() for x in tree_leaves(dict(named)))
    return bool(media_among(named)) or any(is_float)


def has_all_cached(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call of `generate` brings a `KVCache`, and also the text and any pictures that this stands for."""
    cache, ids = cache_among(kwargs), args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    if not is_ours(cache) or follows(cache, ids, kwargs.get("attention_mask")):
        return False
    return brings_media(kwargs) or not cache.pictures


@contextmanager
def with_own_cache(
    own: OwnCode, kwargs: Mapping[str, Any], dtype: torch.dtype, *, starts_again: bool = False
) -> Iterator[None]:
    """Turn a call's `KVCache` into the own code's cache, in place. If the block fails, it stays as it was."""
    if not is_ours(cache := cache_among(kwargs)):
        yield
        return
    from transformers import DynamicCache

    made = DynamicCache(config=own.model.config) if starts_again or not cache else _filled(own, cache, dtype)
    before, cache.__class__, cache.__dict__ = (type(cache), vars(cache)), type(made), vars(made)
    try:
        yield
    except BaseException:
        cache.__class__, cache.__dict__ = before
        raise


def _filled(own: OwnCode, cache: Any, dtype: torch.dtype) -> Any:
    """Run the text of a `KVCache` on the own code, and give its cache."""
    if cache.pictures:
        raise QCompileError(
            "past_key_values holds pictures or sound, which the model's own code would have to read again for this "
            "call. Give generate the whole text, with the pictures or the sound."
        )
    text = cache.text
    tokens = dict(zip(TOKEN_INPUTS, (text.ids, text.mask.long(), text.positions), strict=True))
    made = cache_among(own.run(lambda **inputs: call_on_tokens(own.model, inputs, use_cache=True), tokens, dtype))
    return cache.update() if made is None else made  # which refuses
