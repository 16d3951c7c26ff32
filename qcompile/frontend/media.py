"""Pictures and sound among a language model's arguments, which go by the names that processors give them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.frontend.calls import forward_parameters
from qcompile.ir.language import MEDIA


def token_types_among(names: Iterable[str]) -> list[str]:
    """In a model that takes pictures, these arguments mark their tokens."""
    return [name for name in names if name.endswith("token_type_ids")]


def takes_media(model: nn.Module) -> bool:
    return any(map(MEDIA.fullmatch, forward_parameters(model)))


def media_among(named: Mapping[str, Any]) -> list[str]:
    return [name for name, value in named.items() if value is not None and MEDIA.fullmatch(name)]


def marks_media(named: Mapping[str, Any]) -> bool:
    """Whether token types mark some tokens as those of a picture or a sound."""
    return any(isinstance(named[name], Tensor) and bool(named[name].any()) for name in token_types_among(named))


def word_mask(model: Any, named: Mapping[str, Any]) -> Tensor:
    """Where a call's `input_ids` are words, and neither padding nor the placeholders of pictures and sound."""
    ids, places = (
        named["input_ids"],
        (getattr(model.config, f"{x}_token_id", None) for x in ("image", "video", "audio")),
    )
    is_word = ~torch.isin(ids, ids.new_tensor([place for place in places if isinstance(place, int)]))
    return is_word if (mask := named.get("attention_mask")) is None else is_word & (mask != 0)


def require_taken(name: str, code: nn.Module | None, config: Mapping[str, Any]) -> None:
    """Refuse an argument that nothing would read. `code` is the model's own, if that is kept beside its graph."""
    from qcompile.calibration.forms import argument_names

    if code is not None and (name in forward_parameters(code) or name in argument_names(code)):
        return
    if code is None and any(config.get(tower) for tower in ("vision_config", "audio_config")):
        raise QCompileError(
            f"{name} holds pictures or sound, but only the language model was kept, as it is with "
            "extra_passes or learned rotations. Compile the model without those."
        )
    kind = "another kind of input" if code is not None and takes_media(code) else "only text"
    raise QCompileError(
        f"{name} holds pictures or sound, but this model takes {kind}. Leave it out, or compile a model that takes it."
    )
