"""Parts of the calibration data to fit or train models on, and others to score them on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile.calibration.batch import Batch
from qcompile.ir.signature import Axis, Signature

_FITTED_TOKENS = 3072
_HELD_TOKENS = 1536
_ROW = 192  # many short rows say more than a few long ones
_LESSON_TOKENS = 512
_HELD_LESSONS = 4


def split(batches: Sequence[Batch], signature: Signature) -> tuple[list[Batch], list[Batch]] | None:
    """Two sets that share no sample, or `None` if there is only one sample."""
    parts = [part for batch in batches for part in _parts(batch, signature, _ROW)]
    if len(parts) < 2:
        return None
    fitted = [part for index, part in enumerate(parts) if index % 3 != 1]
    fitted, held = _spread(fitted, _FITTED_TOKENS), _spread(parts[1::3], _HELD_TOKENS)
    return (_stacked(fitted), _stacked(held)) if signature.language_model else (fitted, held)


def lessons(batches: Sequence[Batch], signature: Signature) -> tuple[list[Batch], list[Batch]] | None:
    """Batches of a size for one gradient step, and a few more to hold out. `None` if there is only one sample."""
    parts = [part for batch in batches for part in _parts(batch, signature, _LESSON_TOKENS)]
    if len(parts) < 2:
        return None
    held = _spread(parts[1::4], _HELD_LESSONS * _LESSON_TOKENS)
    taught = [part for part in parts if part not in held]
    if not signature.language_model:
        return taught, held
    return [part for batch in _stacked(taught) for part in _by_tokens(batch)], _stacked(held)


def _by_tokens(batch: Batch) -> list[Batch]:
    rows = max(1, _LESSON_TOKENS // batch.inputs[0].shape[1])
    return [Batch(list(inputs)) for inputs in zip(*(x.split(rows) for x in batch.inputs), strict=True)]


def _stacked(rows: list[Batch]) -> list[Batch]:
    by_length: dict[int, list[list[Tensor]]] = {}
    for row in rows:
        by_length.setdefault(row.inputs[0].shape[1], []).append(row.inputs)
    return [Batch([torch.cat(column) for column in zip(*equal, strict=True)]) for equal in by_length.values()]


def _parts(batch: Batch, signature: Signature, length: int) -> list[Batch]:
    if signature.language_model:
        return [Batch([x[row : row + 1, :length] for x in batch.inputs]) for row in range(len(batch.inputs[0]))]
    axes = {spec.shape[0] if spec.shape else None for spec in signature.inputs}
    if len(axes) != 1 or not isinstance(axis := axes.pop(), Axis) or axis.low or len(batch.inputs[0]) < 3:
        return [batch]
    masks = [None] * 3 if batch.mask is None else batch.mask.tensor_split(3)
    thirds = zip(masks, *(x.tensor_split(3) for x in batch.inputs), strict=True)
    return [Batch(inputs, mask) for mask, *inputs in thirds]


def _spread(parts: list[Batch], tokens: int) -> list[Batch]:
    """Evenly spaced parts, of about `tokens` in all."""
    firsts = [part.inputs[0] for part in parts]
    total = sum(x.shape[:-1].numel() if x.is_floating_point() else x.numel() for x in firsts)
    count = min(len(parts), max(1, len(parts) * tokens // max(total, 1)))
    return [parts[index * len(parts) // count] for index in range(count)]
