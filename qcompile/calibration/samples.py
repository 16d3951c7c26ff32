"""One item of calibration data, as the arguments of a call."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from qcompile.ir.signature import flatten
from qcompile.system.torch_private import tree_map_only

TOKEN_FIELDS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


@dataclass(frozen=True, eq=False)
class Sample:
    """The arguments of `model(*args, **kwargs)`. Tensors have a batch axis."""

    origin: str  # its place in the data, for messages
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    tokenized: bool = False  # known to be rows of token ids, which can be cut and batched again
    batched: bool = False  # known to have a batch axis, as a processor's output has, though a data set's row has none
    left_out: str = ""  # what of the data was not read, for the report
    is_spare: bool = False  # beyond what calibration takes, so it serves only to measure the output's error

    @property
    def is_text(self) -> bool:
        """Whether it is token ids and their masks alone. Any other sample, as with a picture, must be run whole."""
        return self.kwargs.keys() <= set(TOKEN_FIELDS) and not any(x.is_floating_point() for x in self.tensors()[:1])

    def tensors(self) -> list[Tensor]:
        """Every tensor among the arguments, at any depth of containers and dataclasses."""
        return flatten((self.args, self.kwargs), skip_objects=True)[1]

    def args_for(self, function: Callable[..., object]) -> tuple[Any, ...]:
        """As many of `args` as `function` takes. A data set often has a label after them."""
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return self.args
        return self.args[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]

    def call_of(self, model: torch.nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `args` and `kwargs` to call `model` with, on its device."""
        device = next(model.parameters(), torch.empty(0)).device
        return tree_map_only(Tensor, lambda x: x.to(device), (self.args_for(model.forward), dict(self.kwargs)))

    def noting(self, left_out: str) -> Self:
        return replace(self, left_out="; ".join(filter(None, (self.left_out, left_out))))

    def count(self) -> int:
        """How many tokens it holds, or rows of features, or images."""
        if isinstance(mask := self.kwargs.get("attention_mask"), Tensor) and mask.ndim == 2:
            return int(mask.count_nonzero())
        first = self.tensors()[0]
        if not first.is_floating_point():
            return first.numel()
        return first.shape[:-1].numel() if first.ndim <= 3 else len(first)


def token_rows(sample: Sample) -> tuple[Tensor, Tensor] | None:
    """The ids `[B, L]` of a well-formed sample of text, and where they are real."""
    named = dict(zip(("input_ids", "attention_mask"), sample.args, strict=False)) | dict(sample.kwargs)
    ids, mask = named.get("input_ids"), named.get("attention_mask")
    if not (sample.is_text and len(sample.args) <= 2 and isinstance(ids, Tensor) and ids.ndim == 2):
        return None
    mask = torch.ones_like(ids) if mask is None else mask
    is_mask = isinstance(mask, Tensor) and mask.shape == ids.shape and bool(((mask == 0) | (mask == 1)).all())
    return (ids, mask != 0) if is_mask else None


def text_tokenizer(tool: Any) -> Any:
    """A processor's tokenizer, or `None` if it takes no text. Anything else is taken for a tokenizer."""
    if hasattr(tool, "model_input_names") and not hasattr(tool, "convert_tokens_to_ids"):
        return getattr(tool, "tokenizer", None)
    return tool
