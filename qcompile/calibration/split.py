"""Split calibration data into a part to fit on and a held-out part to score on, or into a share for each rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile.calibration.batch import Batch
from qcompile.calibration.ranks import Ranks
from qcompile.errors import QCompileError
from qcompile.ir.signature import Axis, Signature

FITTED_TOKENS = 3072
SCORED_TOKENS = 1536
_ROW_LENGTH = 192  # many short rows say more than a few long ones
_MINIBATCH_TOKENS = 512
_HELD_MINIBATCHES = 4


def split(batches: Sequence[Batch], signature: Signature) -> tuple[list[Batch], list[Batch]] | None:
    """Batches to fit on and batches to score on, which share no sample. `None` if there is only one sample."""
    if signature.language_model:
        batches = [Batch([x[:, :_ROW_LENGTH] for x in batch.inputs]) for batch in batches]
    parts = [part for batch in batches for part in _parts(batch, signature)]
    if len(parts) < 2:
        return None
    fitted = [part for index, part in enumerate(parts) if index % 3 != 1]
    fitted, held = _evenly_spaced(fitted, FITTED_TOKENS), _evenly_spaced(parts[1::3], SCORED_TOKENS)
    return (_stacked(fitted), _stacked(held)) if signature.language_model else (fitted, held)


def training_split(batches: Sequence[Batch], signature: Signature) -> tuple[list[list[Batch]], list[Batch]]:
    """Minibatches for gradient steps, each a list of batches, and held-out batches."""
    if signature.language_model:
        parts = [part for batch in batches for window in _windows(batch) for part in _parts(window, signature)]
    else:
        parts = [part for x in batches for part in _parts(x, signature, max(3, _tokens(x) // _MINIBATCH_TOKENS))]
    if len(parts) < 2:
        raise QCompileError("learn holds some samples out, and the calibration data has only one. Give several.")
    held = dict.fromkeys(_evenly_spaced(parts[1::4], _HELD_MINIBATCHES * _MINIBATCH_TOKENS))
    minibatches: list[list[Batch]] = []
    room = 0
    for part in (part for part in parts if part not in held):
        if not minibatches or _tokens(part) > room:
            minibatches.append([])
            room = _MINIBATCH_TOKENS
        minibatches[-1].append(part)
        room -= _tokens(part)
    if signature.language_model:
        return list(map(_stacked, minibatches)), _stacked(list(held))
    return minibatches, list(held)


def probing_split(batches: Sequence[Batch], signature: Signature, count: int, tokens: int) -> list[Batch]:
    """`count` batches of about `tokens` each, from all over the data. With too little data, some are the same."""
    if not signature.language_model:
        parts = [part for x in batches for part in _parts(x, signature, max(count, _tokens(x) // tokens))]
        return [parts[index * len(parts) // count] for index in range(count)]
    short = [Batch([x[:, : min(tokens, _ROW_LENGTH)] for x in batch.inputs]) for batch in batches]
    rows = _evenly_spaced([row for batch in short for row in _parts(batch, signature)], count * tokens)
    return [max(_stacked(rows[index % len(rows) :: count]), key=_tokens) for index in range(count)]


def share_of(batches: Sequence[Batch], signature: Signature, ranks: Ranks) -> list[Batch]:
    """This rank's part of the data. The samples are dealt out in turn."""
    if ranks.size == 1:
        return list(batches)
    mine, dealt = list[Batch](), 0
    for batch in batches:
        parts = _parts(batch, signature, ranks.size)
        own = parts[(ranks.rank - dealt) % ranks.size :: ranks.size]
        mine += _stacked(own) if signature.language_model else own
        dealt += len(parts)
    return mine


def has_batch_axis(signature: Signature) -> bool:
    """Whether all inputs share their first axis, and that may have any size."""
    axes = {spec.shape[0] if spec.shape else None for spec in signature.inputs}
    return len(axes) == 1 and isinstance(axis := axes.pop(), Axis) and not axis.low


def _windows(batch: Batch) -> list[Batch]:
    """Cut long rows into rows of a minibatch's length, each of which starts at the first position."""
    ids, mask, positions = batch.inputs
    cuts = zip(ids.split(_MINIBATCH_TOKENS, 1), mask.split(_MINIBATCH_TOKENS, 1), strict=True)
    return [Batch([x, ones, positions[:, : x.shape[1]]]) for x, ones in cuts]


def _tokens(batch: Batch) -> int:
    first = batch.inputs[0]
    return first.shape[:-1].numel() if first.is_floating_point() else first.numel()


def _stacked(rows: list[Batch]) -> list[Batch]:
    by_length: dict[int, list[list[Tensor]]] = {}
    for row in rows:
        by_length.setdefault(row.inputs[0].shape[1], []).append(row.inputs)
    return [Batch([torch.cat(column) for column in zip(*equal, strict=True)]) for equal in by_length.values()]


def _parts(batch: Batch, signature: Signature, count: int = 3) -> list[Batch]:
    """Split a language model's batch into rows, and any other into up to `count` parts if its batch axis allows."""
    if signature.language_model:
        return [Batch([x[row : row + 1] for x in batch.inputs]) for row in range(len(batch.inputs[0]))]
    if not has_batch_axis(signature) or len(batch.inputs[0]) < 3:
        return [batch]
    count = min(count, len(batch.inputs[0]))
    masks = [None] * count if batch.mask is None else batch.mask.tensor_split(count)
    shares = zip(masks, *(x.tensor_split(count) for x in batch.inputs), strict=True)
    return [Batch(inputs, mask) for mask, *inputs in shares]


def _evenly_spaced(parts: list[Batch], tokens: int) -> list[Batch]:
    """Evenly spaced parts, of about `tokens` in all."""
    count = min(len(parts), max(1, len(parts) * tokens // max(sum(map(_tokens, parts)), 1)))
    return [parts[index * len(parts) // count] for index in range(count)]
