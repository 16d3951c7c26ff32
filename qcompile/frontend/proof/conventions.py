"""Find out by trial how a text model treats positions, packed documents and token types."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qcompile.ir.language import Documents, Positions, TokenTypes
from qcompile.ir.program import Program
from qcompile.ir.variants import lookups_of, with_documents_apart, with_token_types


def padding_id_of(model: Any) -> int | None:
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    found = getattr(config, "pad_token_id", None)
    return found if isinstance(found, int) and 0 <= found < getattr(config, "vocab_size", found + 1) else None


def position_conventions(model: Any) -> list[Positions]:
    after_padding = [] if (padding_id := padding_id_of(model)) is None else [Positions(padding_id=padding_id)]
    return [Positions(), Positions(skips_padding=True), *after_padding]


def document_convention(expect: Callable[..., Any], matches: Callable[[Any, Any], bool]) -> Documents | None:
    """How the model treats packed documents. `expect` calls it, and `matches` compares with a variant of the graph."""
    found: list[bool | None] = []
    for expected in (expect(use_cache=False), expect()):
        is_joined = not expected or matches(expected, None)
        found.append(False if is_joined else matches(expected, with_documents_apart) or None)
    ways = {(False, False): Documents.JOINED, (True, True): Documents.APART}
    return (ways | {(True, False): Documents.APART_WITHOUT_CACHE}).get(tuple(found))  # type: ignore[arg-type]


def token_type_convention(
    model: Any, program: Program, ids: Tensor, expect: Callable[..., Any], matches: Callable[[Any, Tensor, Any], bool]
) -> TokenTypes | None:
    """How the model uses token types. The callbacks are as above, but also take the types."""
    has_one_row = getattr(model.config, "type_vocab_size", None) == 1
    runs = torch.arange(ids.shape[-1], device=ids.device) % 5 < 3  # within a run, a picture's tokens see each other
    types = (runs * int(not has_one_row)).expand_as(ids)
    if not (expected := expect(token_type_ids=types.clone())):
        return None
    places = range(len(lookups_of(program.graph)))
    ways = [TokenTypes(place, is_added) for place in places for is_added in (True, False)]
    ways.insert(len(ways) * has_one_row, TokenTypes())
    return next((way for way in ways if matches(expected, types, with_token_types(way))), None)
