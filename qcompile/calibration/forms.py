"""Turn an item of calibration data into samples, whether it is a text, a chat, ids, a picture, sound or a record."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qcompile.calibration import records
from qcompile.calibration.chats import Chat, decoded, whole_characters
from qcompile.calibration.pictures import is_picture, pictures_of, read_picture, with_pictures
from qcompile.calibration.records import TARGET_FIELDS, Record
from qcompile.calibration.samples import TOKEN_FIELDS, Sample
from qcompile.calibration.sound import SECONDS, read_sound
from qcompile.errors import QCompileError, first_line, located_at
from qcompile.ir.language import MEDIA

_BOOKKEEPING = (*TARGET_FIELDS, "special_tokens_mask", "offset_mapping", "assistant_masks", "length")


def is_one_sample(items: list | tuple) -> bool:
    """Whether a list is the ids of one text or the messages of one chat, and so not a list of samples."""
    first = items[0] if items else None
    if isinstance(first, dict):
        return "role" in first or first.keys() >= {"from", "value"}
    return isinstance(first, Integral) and not isinstance(first, bool)


def tokenize(text: str, tokenizer: Any, *, special_tokens: bool) -> list[int]:
    if tokenizer is None:
        raise QCompileError("text needs a tokenizer, and the model has none. Pass tokenizer=, or token ids.")
    return tokenizer(whole_characters(text), add_special_tokens=special_tokens, verbose=False)["input_ids"]


def argument_names(model: nn.Module) -> set[str]:
    """The parameter names of `forward`. If it takes `**kwargs`, also "**" and those of every submodule."""
    own = inspect.signature(model.forward).parameters
    if all(x.kind is not x.VAR_KEYWORD for x in own.values()):
        return set(own)
    within = {type(x) for x in model.modules() if not isinstance(x, torch.jit.ScriptModule)}
    return {*own, "**", *(name for kind in within for name in inspect.signature(kind.forward).parameters)}


@dataclass(eq=False)
class Reader:
    """Turns the items of one source into samples for one model."""

    tokenizer: Any = None
    model: nn.Module | None = None
    load_processor: Callable[[], Any] = lambda: None  # called only if the data needs it
    columns: Sequence[str] = ()
    folder: Path = Path()  # where the paths of pictures start
    _text_columns: dict[frozenset[str], str] = field(default_factory=dict)  # chosen once for each set of columns

    def samples(self, item: Any, origin: str) -> list[Sample]:
        """The samples in one item: none if it is blank, and several in a batch of texts or of ragged rows."""
        if isinstance(item, Sample):
            return [item]
        with located_at(origin):
            return [replace(sample, origin=origin) for sample in self._of(item)]

    @cached_property
    def _processor(self) -> Any:
        return self.load_processor()

    @property
    def _template_owner(self) -> Any:
        """The tokenizer if it has a chat template, or else the processor, where a vision model may keep it."""
        return self.tokenizer if getattr(self.tokenizer, "chat_template", None) else self._processor

    @cached_property
    def _arguments(self) -> set[str]:
        return set() if self.model is None else argument_names(self.model)

    def _of(self, item: Any) -> Iterator[Sample]:
        if isinstance(item, str):
            if item.strip():
                yield from _of_ids(tokenize(item, self.tokenizer, special_tokens=True))
        elif isinstance(item, np.ndarray) and item.dtype.kind in "UO":  # texts or ragged rows, as pandas gives them
            yield from self._of(item.tolist())
        elif isinstance(item, Tensor | np.ndarray):
            tensor = _tensor(item)
            is_ids = tensor.ndim == 1 and not tensor.is_floating_point()
            yield from _of_ids(tensor) if is_ids else _of_arguments(Sample("", (tensor,)))
        elif isinstance(item, Mapping):
            record = records.normalized(item)
            yield from self._of_record(records.select_columns(record, self.columns) if self.columns else record)
        elif isinstance(item, list | tuple):
            yield from self._of_sequence(item)
        elif is_picture(item):
            yield from self._of_content("", [item])
        elif item is not None:
            raise QCompileError(
                f"a value of type {type(item).__name__} is not a sample. Give a text, a chat, token ids, a picture, a "
                "dict of fields or a tuple of inputs."
            )

    def _of_sequence(self, items: list | tuple) -> Iterator[Sample]:
        if any(isinstance(item, Tensor | np.ndarray) for item in items):  # a loader turns tuples into lists
            yield from _of_arguments(Sample("", tuple(_tensor(x) if isinstance(x, np.ndarray) else x for x in items)))
        elif len(items) == 2 and is_picture(items[0]) and not is_picture(items[1]):  # with its caption or its label
            yield from self._of_content(items[1] if isinstance(items[1], str) else "", items[:1])
        elif not is_one_sample(items):
            for item in items:
                yield from self._of(item)
        elif isinstance(items[0], Integral):
            yield from _of_ids(items)
        else:
            yield from self._of_content(Chat.of(items), [])

    def _of_record(self, record: Record) -> Iterator[Sample]:
        if isinstance(record.get("input_ids"), str):
            lists = {name: decoded(record, name, list) or None for name in TOKEN_FIELDS}
            record = {**record, **lists} if any(lists.values()) else {**record, "input_ids": None}
        if record.get("input_ids") is not None:
            yield from self._of_encoding(record)
            return
        if record.get("audio") is not None and MEDIA.fullmatch(getattr(self.model, "main_input_name", "")):
            yield from self._of_sound(record["audio"])
            return
        if list(record) == ["audio"] and isinstance(record["audio"], Path):
            raise QCompileError("it is sound, which this model takes only within a chat, or not at all.")
        for row in records.unbatched(record):
            content = records.content_of(row, lambda: bool(getattr(self._template_owner, "chat_template", None)))
            numeric = any(map(_is_numeric, row.values()))
            inputs = [name for name, value in row.items() if name not in TARGET_FIELDS and _is_array(value)]
            if content is not None or (pictures_of(row) and not inputs and not self._takes_text):
                yield from self._of_content(content or "", pictures_of(row))
            elif inputs or (numeric and not any(isinstance(value, str) for value in row.values())):
                kept = {name: x for name, x in row.items() if name not in TARGET_FIELDS and not is_picture(x)}
                yield from _of_arguments(Sample("", kwargs={x: _value(value) for x, value in kept.items()}))
            elif "input_ids" not in row:
                yield from self._of_unknown(row)

    def _of_sound(self, source: Any) -> Iterator[Sample]:
        """Read a recording for a model of sound. Any transcript beside it is left, since the model writes its own."""
        extractor = getattr(self._processor, "feature_extractor", self._processor)
        if (rate := getattr(extractor, "sampling_rate", None)) is None:
            raise QCompileError("sound needs a feature extractor, and the model has none beside it. Give its inputs.")
        wave, is_cut = read_sound(source, self.folder, rate)
        for sample in self._of_inputs(extractor(wave, sampling_rate=rate, return_tensors="pt")):
            yield sample.noting(f"only the first {SECONDS} seconds of each recording were read" if is_cut else "")

    @property
    def _takes_text(self) -> bool:
        return self.tokenizer is not None and (self.model is None or "input_ids" in self._arguments)

    def _of_unknown(self, row: Record) -> Iterator[Sample]:
        pictures = pictures_of(row)
        if pictures and not any(isinstance(x, str) and x not in pictures for x in row.values()):
            yield from self._of_content("", pictures)
            return
        is_first = (kind := frozenset(row)) not in self._text_columns
        if is_first:
            self._text_columns[kind] = records.only_text_column(row)
        name = self._text_columns[kind]
        note = f"of the columns {list(row)}, only {name!r} was read as text" if is_first and len(row) > 1 else ""
        for sample in self._of_record({**records.select_columns(row, [name]), "images": pictures}):
            yield sample.noting(note)

    def _of_content(self, content: str | Chat, pictures: Sequence[Any]) -> Iterator[Sample]:
        if not pictures and isinstance(content, str):
            yield from self._of(content)
        elif not pictures and isinstance(content, Chat) and content.is_text:
            yield from _of_ids(tokenize(content.text(self._template_owner), self.tokenizer, special_tokens=False))
        else:
            yield from self._of_inputs(self._processed(content, pictures))

    def _processed(self, content: str | Chat, pictures: Sequence[Any]) -> Record:
        if self.model is not None and not any(map(MEDIA.fullmatch, self._arguments)):
            raise QCompileError(_TEXT_ONLY.format("pictures or sound"))
        if (processor := self._processor) is None:
            raise QCompileError(
                "pictures need a processor, and the model has none beside it. Pass one as tokenizer=, or give what "
                "it returns."
            )
        token = str(getattr(processor, "image_token", "<image>"))
        if isinstance(content, str) and getattr(processor, "chat_template", None) and token not in content:
            content = Chat.of([{"role": "user", "content": content}])
        if isinstance(content, Chat):
            chat = with_pictures(content, pictures, self.folder)
            return chat.apply_template(processor, tokenize=True, return_dict=True, return_tensors="pt")
        images = [read_picture(picture, self.folder) for picture in pictures]
        text = {"text": content} if hasattr(processor, "tokenizer") and content else {}
        try:
            return processor(images=images, **text, return_tensors="pt")
        except (TypeError, ValueError) as error:
            raise QCompileError(f"the model's processor refuses this sample: {first_line(error)}") from error

    def _of_encoding(self, record: Record) -> Iterator[Sample]:
        """Read a tokenizer's or a processor's output, or a data set's row that holds one among its other columns."""
        if any(MEDIA.fullmatch(str(name)) and value is not None for name, value in record.items()):
            yield from self._of_inputs(record)
            return
        others = [x for x in record if x in self._arguments and _is_array(record[x])]
        others = [name for name in others if name not in (*TOKEN_FIELDS, *_BOOKKEEPING, "mm_token_type_ids")]
        yield from _of_columns({x: record[x] for x in (*TOKEN_FIELDS, *others) if record.get(x) is not None})

    def _of_inputs(self, record: Record) -> Iterator[Sample]:
        """Read a processor's output as one sample. Its fields depend on one another, so it cannot be cut into rows."""
        names = [x for x in record if _is_array(record[x]) and x not in _BOOKKEEPING]
        if self.model is not None:
            if foreign := [name for name in names if MEDIA.fullmatch(name) and name not in self._arguments]:
                raise QCompileError(_TEXT_ONLY.format(repr(foreign[0])))
            names = [name for name in names if name in self._arguments or "**" in self._arguments]
        inputs = {name: _value(record[name]) for name in sorted(names, key=lambda name: name != "input_ids")}
        if isinstance(inputs.get("input_ids"), list):
            inputs["input_ids"] = _tensor([row.tolist() for row in inputs["input_ids"]])
        if "input_ids" in inputs and inputs["input_ids"].ndim == 1:
            inputs = _with_batch_axis(inputs)
        yield from _of_arguments(Sample("", kwargs=inputs, batched=True))


_TEXT_ONLY = (
    "it holds {}, which this model does not take. Give text alone; calibration_column='text', or the command's "
    "--calibration-column, reads one column of a table."
)


def _with_batch_axis(row: dict[str, Any]) -> dict[str, Any]:
    """Add a batch axis to each tensor, except to patches that a `*_grid_thw` describes: those have none in a batch."""
    has_grid = any(name.endswith("_grid_thw") for name in row)

    def batched(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor) or (has_grid and MEDIA.fullmatch(name)):
            return x
        return torch.atleast_2d(x) if name.endswith(("_grid_thw", "_sizes")) else x[None]

    return {name: batched(name, x) for name, x in row.items()}


def _of_columns(columns: Record) -> Iterator[Sample]:
    ids = columns["input_ids"]
    if isinstance(ids, list | tuple) and ids and not isinstance(ids[0], Real | str | None):  # may be ragged
        if any(not isinstance(column, list | tuple) or len(column) != len(ids) for column in columns.values()):
            raise QCompileError(f"{' and '.join(columns)} must have the same number of rows.")
        if isinstance(ids[0], Tensor) and ids[0].ndim == 1 and len({row.shape for row in ids}) == 1 and len(ids) > 1:
            raise QCompileError(
                "'input_ids' is a list of tensors, as a DataLoader makes of lists, with one entry for each position. "
                "Have the data set give tensors, as with_format('torch') does."
            )
        for row in zip(*columns.values(), strict=True):
            yield from _of_columns(dict(zip(columns, row, strict=True)))
        return
    tensors = {name: _tensor(column) for name, column in columns.items()}
    if not tensors["input_ids"].numel():
        return
    if tensors.keys() <= set(TOKEN_FIELDS):
        rows = {name: torch.atleast_2d(x).flatten(0, -2) for name, x in tensors.items()}
        yield Sample("", kwargs=rows, tokenized=True)
    else:
        yield Sample("", kwargs=_with_batch_axis(tensors) if tensors["input_ids"].ndim == 1 else tensors, batched=True)


def _of_ids(ids: Any) -> Iterator[Sample]:
    if len(ids):
        yield Sample("", (_tensor(ids)[None],), tokenized=True)


def _of_arguments(sample: Sample) -> Iterator[Sample]:
    tensors = sample.tensors()
    if not tensors:
        raise QCompileError("it holds labels, but no input for the model.")
    if not all(x.isfinite().all() for x in tensors):
        raise QCompileError("it holds a NaN or an infinity. Remove that sample.")
    if tensors[0].numel():
        yield sample


def _is_numeric(value: object) -> bool:
    while isinstance(value, list) and value:
        if isinstance(value := value[0], int | float):
            return True
    return isinstance(value, Tensor | np.ndarray)


def _is_array(value: object) -> bool:
    """Whether it is numeric and has an axis, unlike the index or score that a data set may give with a row."""
    return _is_numeric(value) and getattr(value, "ndim", None) != 0


def _value(value: Any) -> Any:
    """Convert numbers to a tensor. A list of tensors stays a list, since pictures may differ in size."""
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return list(map(_tensor, value))
    return _tensor(value) if _is_numeric(value) else value


def _tensor(value: Any) -> Tensor:
    """Copy `value` into a new tensor, because a generator may fill one buffer again and again."""
    try:
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            value = np.stack(value)
        tensor = value.detach().clone() if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise QCompileError(f"{value!r:.60} is not an array of numbers ({error}).") from error
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32) else tensor  # as token files store ids
