"""One item of calibration data, as the arguments of a call."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

TOKEN_FIELDS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


@dataclass(frozen=True, eq=False)
class Sample:
    """`model(*args, **kwargs)`. Tensors have a batch axis."""

    origin: str  # where it stands in the data, for messages
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    tokenized: bool = False  # known to be rows of token ids, which can be cut and batched again
    batched: bool = False  # known to have a batch axis, as a processor's output has, though a data set's row has none
    left_out: str = ""  # what of the data was not read, for the report

    @property
    def is_text(self) -> bool:
        """Whether it is token ids and their masks alone. Any other sample, as with a picture, must be run whole."""
        return self.kwargs.keys() <= set(TOKEN_FIELDS) and not any(x.is_floating_point() for x in self.tensors()[:1])

    def tensors(self) -> list[Tensor]:
        """Those within other objects than containers and dataclasses are left out."""
        return [x for value in (*self.args, *self.kwargs.values()) for x in _tensors_in(value)]

    def args_for(self, function: Callable[..., object]) -> tuple[Any, ...]:
        """As many of `args` as `function` takes. A data set often has a label after them."""
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return self.args
        return self.args[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]

    def call_of(self, model: torch.nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, on the model's device."""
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


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif is_dataclass(value):
        yield from _tensors_in([getattr(value, name, None) for name in value.__dataclass_fields__])


def text_tokenizer(tool: Any) -> Any:
    """A processor's tokenizer, or `None` if it takes no text. Anything else is taken for a tokenizer."""
    if hasattr(tool, "model_input_names") and not hasattr(tool, "convert_tokens_to_ids"):
        return getattr(tool, "tokenizer", None)
    return tool
