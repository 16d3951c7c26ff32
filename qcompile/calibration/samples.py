"""One item of calibration data, in any of its forms, as the arguments of a call."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qcompile.calibration.files import is_one_sample
from qcompile.errors import QCompileError

_TOKEN_FIELDS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_TARGET_FIELDS = ("label", "labels")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, eq=False)
class Sample:
    """`model(*args, **kwargs)`. Tensors have a batch axis."""

    origin: str  # where it stands in the data, for messages
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    tokenized: bool = False  # known to be rows of token ids, which can be cut and batched again
    left_out: str = ""  # what a limit kept from being read after this sample, for the report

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


def as_samples(item: Any, origin: str, tokenizer: Any) -> Iterator[Sample]:
    """The samples in one item: none if it is blank, and several if it is a batch of texts or of ragged rows."""
    if isinstance(item, Sample):
        yield item
    elif isinstance(item, str):
        if item.strip():
            yield from _of_ids(tokenize(item, origin, tokenizer, special_tokens=True), origin)
    elif isinstance(item, np.ndarray) and item.dtype.kind in "UO":  # texts or ragged rows, as pandas gives them
        yield from as_samples(item.tolist(), origin, tokenizer)
    elif isinstance(item, Tensor | np.ndarray):
        tensor = _tensor(item, origin)
        is_ids = tensor.ndim == 1 and not tensor.is_floating_point()
        yield from _of_ids(tensor, origin) if is_ids else _of_arguments(Sample(origin, (tensor,)))
    elif isinstance(item, Mapping):
        yield from _of_fields(item, origin, tokenizer)
    elif isinstance(item, list | tuple):
        yield from _of_sequence(item, origin, tokenizer)
    elif item is not None:
        raise QCompileError(
            f"{origin}: a value of type {type(item).__name__} is not a sample. Give a text, a chat, token ids, a dict "
            "of fields or a tuple of inputs."
        )


def tokenize(text: str, origin: str, tokenizer: Any, *, special_tokens: bool) -> list[int]:
    if tokenizer is None:
        raise QCompileError(f"{origin}: text needs a tokenizer, and the model has none. Pass tokenizer=, or token ids.")
    if found := _SURROGATE.search(text):
        raise QCompileError(
            f"{origin}: {found.group()!a} is half of a character. Remove it, or restore its other half."
        )
    return tokenizer(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]


def _of_sequence(items: list | tuple, origin: str, tokenizer: Any) -> Iterator[Sample]:
    if any(isinstance(item, Tensor | np.ndarray) for item in items):  # a loader turns tuples into lists
        args = tuple(_tensor(item, origin) if isinstance(item, np.ndarray) else item for item in items)
        yield from _of_arguments(Sample(origin, args))
    elif not is_one_sample(items):
        for item in items:
            yield from as_samples(item, origin, tokenizer)
    elif isinstance(items[0], Integral):
        yield from _of_ids(items, origin)
    else:
        yield from _of_chat(items, origin, tokenizer)


def _of_fields(fields: Mapping[str, Any], origin: str, tokenizer: Any) -> Iterator[Sample]:
    if fields.get("input_ids") is not None:
        yield from _of_encoding(fields, origin)
    elif isinstance(fields.get("messages"), list | tuple) and fields["messages"]:
        yield from _of_chat(fields["messages"], origin, tokenizer)
    elif fields.get("messages"):
        raise QCompileError(f"{origin}: 'messages' must be a list of messages, not {fields['messages']!r:.60}.")
    elif "text" in fields or "messages" in fields:
        text = fields.get("text")
        for entry in text if isinstance(text, list | tuple) else [text]:
            if not isinstance(entry, str | None):
                raise QCompileError(f"{origin}: 'text' must be a string, not {entry!r:.60}.")
            yield from as_samples(entry, origin, tokenizer)
    elif any(map(_is_numeric, fields.values())):
        inputs = {
            name: _tensor(value, origin) if _is_numeric(value) else value
            for name, value in fields.items()
            if name not in _TARGET_FIELDS
        }
        yield from _of_arguments(Sample(origin, kwargs=inputs))
    else:
        raise QCompileError(
            f"{origin}: a record needs a field 'text', 'messages' or 'input_ids', but this one has {list(fields)}. "
            "Rename the field that holds the text, or pick one split of a data set."
        )


def _of_encoding(fields: Mapping[str, Any], origin: str) -> Iterator[Sample]:
    """A tokenizer's output, or a data set's row that holds one among its other columns."""
    columns = {name: fields[name] for name in _TOKEN_FIELDS if fields.get(name) is not None}
    ids = columns["input_ids"]
    if isinstance(ids, list | tuple) and ids and not isinstance(ids[0], Real | str | None):  # may be ragged
        if any(not isinstance(column, list | tuple) or len(column) != len(ids) for column in columns.values()):
            raise QCompileError(f"{origin}: {' and '.join(columns)} must have the same number of rows.")
        if isinstance(ids[0], Tensor) and ids[0].ndim == 1 and len({row.shape for row in ids}) == 1 and len(ids) > 1:
            raise QCompileError(
                f"{origin}: 'input_ids' is a list of tensors, as a DataLoader makes of lists, with one entry for each "
                "position. Have the data set give tensors, as with_format('torch') does."
            )
        for row in zip(*columns.values(), strict=True):
            yield from _of_encoding(dict(zip(columns, row, strict=True)), origin)
        return
    tensors = {name: torch.atleast_2d(_tensor(column, origin)) for name, column in columns.items()}
    if tensors["input_ids"].numel():
        yield Sample(origin, kwargs={name: x.flatten(0, -2) for name, x in tensors.items()}, tokenized=True)


def _of_chat(messages: list | tuple, origin: str, tokenizer: Any) -> Iterator[Sample]:
    yield from _of_ids(
        tokenize(chat_text(messages, origin, tokenizer), origin, tokenizer, special_tokens=False), origin
    )


def chat_text(messages: list | tuple, origin: str, tokenizer: Any, *, for_reply: bool = False) -> str:
    """A chat in the model's template, special tokens included. `for_reply` ends it where the model's turn starts."""
    for message in messages:
        if not (isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}):
            raise QCompileError(f"{origin}: each message needs a 'role' and a 'content', but one is {message!r:.80}.")
    if not getattr(tokenizer, "chat_template", None):
        raise QCompileError(
            f"{origin}: a chat needs a tokenizer with a chat template, and this model has none. Give plain text, or "
            "pass a tokenizer that has one."
        )
    # Parquet gives each message every field that any has, and templates ask only whether a field is there.
    present = [{key: x for key, x in message.items() if x is not None or key == "content"} for message in messages]
    try:
        return tokenizer.apply_chat_template(present, tokenize=False, add_generation_prompt=for_reply)
    except (TemplateError, TypeError) as error:
        raise QCompileError(f"{origin}: the model's chat template refuses this chat: {error}") from error


def _of_ids(ids: Any, origin: str) -> Iterator[Sample]:
    if len(ids):
        yield Sample(origin, (_tensor(ids, origin)[None],), tokenized=True)


def _of_arguments(sample: Sample) -> Iterator[Sample]:
    tensors = sample.tensors()
    if not tensors:
        raise QCompileError(f"{sample.origin}: it holds labels, but no input for the model.")
    if not all(x.isfinite().all() for x in tensors):
        raise QCompileError(f"{sample.origin}: it holds a NaN or an infinity. Remove that sample.")
    if tensors[0].numel():
        yield sample


def _is_numeric(value: object) -> bool:
    while isinstance(value, list) and value:
        if isinstance(value := value[0], int | float):
            return True
    return isinstance(value, Tensor | np.ndarray)


def _tensor(value: Any, origin: str) -> Tensor:
    """A copy, because a generator may fill one buffer again and again."""
    try:
        tensor = value.detach().clone() if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise QCompileError(f"{origin}: {value!r:.60} is not an array of numbers ({error}).") from error
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32) else tensor  # as token files store ids
