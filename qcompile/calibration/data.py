"""Read calibration data into samples before capture, and turn those into the graph's batches after it."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from qcompile.calibration import files
from qcompile.calibration.batch import Batch
from qcompile.calibration.forms import MEDIA, Reader, is_one_sample, tokenize
from qcompile.calibration.records import without_nulls
from qcompile.calibration.samples import Sample, text_tokenizer
from qcompile.errors import QCompileError, located_at
from qcompile.ir.language import Positions
from qcompile.ir.signature import Axis, Signature, flatten
from qcompile.report import Report

ROW_LENGTH = 512
CANNOT_WRITE = "calibration='self' needs a causal language model. Pass samples, or calibration=None."
TEXT_ROWS = 32  # of a text file
MAX_CHARACTERS = 4_000_000  # of a text file: tokenizing takes some hundred bytes of memory for each
MAX_RECORDS = 512  # of a file of records, a data set, a loader or a generator
MAX_TOKENS = 128 * 2048  # of the same
HELD_TOKENS, HELD_SAMPLES = 512, 32  # the most that are held out, to measure the output's error
HELD_LENGTH = 128  # of a row of those. Errors differ from text to text, so four short rows say more than one long one

_MAX_BLANKS = 100_000
BATCH_TOKENS = 2048
_LONGEST_ROW = 4096  # attention's cost grows with the square, and the statistics gain nothing more


def read_samples(
    calibration: Any,
    tokenizer: Any,
    model: nn.Module | None = None,
    find_processor: Callable[[], Any] = lambda: None,
    columns: Sequence[str] = (),
    *,
    with_spare: bool = False,
    most_files: int = MAX_RECORDS,
) -> list[Sample]:
    """Read and check the data. A list is used whole, and any other source up to the limits above.

    `tokenizer` may be a processor. `columns` are those that hold a record's text, if the caller chose any.
    `with_spare` adds a few samples from what those limits leave of a file, marked `is_spare`.
    `most_files` is the limit for a folder.
    """
    reader = Reader(text_tokenizer(tokenizer), model, find_processor, columns)
    if reader.tokenizer is not tokenizer:
        reader.load_processor = lambda: tokenizer
    if isinstance(calibration, str | os.PathLike) and calibration and os.path.isdir(os.path.expanduser(calibration)):
        samples = _from_folder(Path(calibration).expanduser(), reader, most_files)
    elif isinstance(calibration, str | os.PathLike):
        samples = _from_file(calibration, reader, with_spare)
    elif isinstance(calibration, list | tuple) and not is_one_sample(calibration):
        samples = [sample for origin, item in _numbered(calibration) for sample in reader.samples(item, origin)]
    elif isinstance(calibration, Tensor | np.ndarray | Mapping | list | tuple):
        samples = reader.samples(calibration, "calibration")
    elif isinstance(calibration, Dataset) or hasattr(calibration, "column_names") or hasattr(calibration, "columns"):
        samples = _from_dataset(calibration, reader)
    elif isinstance(calibration, Iterable) and not isinstance(calibration, bytes):
        samples = _take(_numbered(calibration), reader)
    else:
        raise QCompileError(
            f"calibration cannot be of type {type(calibration).__name__}. Give a list of samples, a data set, a "
            "loader, a file's path or 'self'."
        )
    if not any(sample.count() for sample in samples):
        source = calibration if isinstance(calibration, str | os.PathLike) else "The calibration data"
        raise QCompileError(
            f"{source} is empty. Give at least one sample, or calibration=None to quantize without data."
        )
    return samples


def text_rows(path: Path, tokenizer: Any, count: int, length: int = ROW_LENGTH) -> tuple[list[Tensor], str]:
    """`count` evenly spaced rows of a tokenized file, or all of a short one, and a sentence on what was left out."""
    rows, taken, left_out = _all_rows(path, tokenizer, count, length)
    return [rows[index] for index in taken], left_out


def _all_rows(path: Path, tokenizer: Any, count: int, length: int) -> tuple[list[Tensor], range, str]:
    """Like `text_rows`, with every row and the indices of those to take."""
    text = files.read_text(path, MAX_CHARACTERS + 1)
    with located_at(str(path)):
        ids = tokenize(text[:MAX_CHARACTERS], tokenizer, special_tokens=False) if text.strip() else []
    rows = list(torch.tensor(ids).split(length)) if ids else []
    is_cut, taken = len(text) > MAX_CHARACTERS, range(len(rows))[:: max(1, len(ids) // length // count)][:count]
    if len(rows) <= count and not is_cut:
        return rows, taken, ""
    source = f"the {len(ids):,} in " + (f"the first {MAX_CHARACTERS:,} characters of " if is_cut else "") + str(path)
    return rows, taken, f"{len(taken)} evenly spaced rows of {length} tokens were taken from {source}"


def _from_folder(folder: Path, reader: Reader, most: int) -> list[Sample]:
    """Read files from all over a folder, since it may be sorted by class."""
    paths = files.media_files(folder)
    count = min(len(paths), most)
    samples = _take((files.media_record(paths[index * len(paths) // count]) for index in range(count)), reader)
    left_out = f"{count} evenly spaced files were taken from the {len(paths):,} in {folder}"
    return _with_note(samples, left_out) if count < len(paths) else samples


def _from_file(name: str | os.PathLike, reader: Reader, with_spare: bool) -> list[Sample]:
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise QCompileError(
            f"There is no calibration file {os.fspath(name)!r:.200}. Give a file's path, 'self', or texts in a list."
        )
    if not files.is_running_text(path):
        return _take(files.read_records(path), replace(reader, folder=path.parent), with_spare)
    rows, taken, left_out = _all_rows(path, reader.tokenizer, TEXT_ROWS, ROW_LENGTH)
    unused = [row[:HELD_LENGTH] for index, row in enumerate(rows) if with_spare and index not in taken]
    step = max(1, len(unused) * HELD_LENGTH // HELD_TOKENS)
    fitted, spare = (
        [Sample(str(path), (row[None],), tokenized=True) for row in some]
        for some in ([rows[index] for index in taken], unused[step // 2 :: step])
    )
    return _with_note(fitted, left_out) + _spare(spare if sum(map(len, unused)) >= HELD_LENGTH else [])


def _spare(samples: Iterable[Sample]) -> list[Sample]:
    """The first few of `samples`, to be held out."""
    found: list[Sample] = []
    with suppress(QCompileError):  # calibration itself would not have read as far as a bad record here
        for sample in samples:
            args = tuple(ids[:, :HELD_TOKENS] for ids in sample.args) if sample.tokenized else sample.args
            found.append(replace(sample, args=args, is_spare=True))
            if len(found) == HELD_SAMPLES or sum(x.count() for x in found) >= HELD_TOKENS:
                break
    return found


def _from_dataset(dataset: Any, reader: Reader) -> list[Sample]:
    """Read rows from all over a data set, since it may be sorted, and give each a batch axis."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        rows, left_out = _numbered(dataset), ""
    else:
        size, count = len(dataset), min(len(dataset), MAX_RECORDS)
        indices = (index * size // count for index in range(count))
        rows = ((f"calibration[{index}]", _row(dataset, index)) for index in indices)
        left_out = f"{count} evenly spaced rows were taken from the data set's {size:,}" if count < size else ""
    if hasattr(dataset, "column_names"):
        rows = ((origin, without_nulls(row)) for origin, row in rows)
    samples = _with_note(_take(rows, reader), left_out)
    return [sample if sample.tokenized or sample.batched else _with_batch_axis(sample) for sample in samples]


def _row(table: Any, index: int) -> Any:
    if hasattr(table, "iloc"):  # pandas
        return table.iloc[index : index + 1].to_dict("records")[0]
    if hasattr(table, "to_pylist"):  # Arrow
        return table.slice(index, 1).to_pylist()[0]
    return table.row(index, named=True) if hasattr(table, "iter_rows") else table[index]  # Polars, or a data set


def _with_batch_axis(sample: Sample) -> Sample:
    structure, tensors = flatten((sample.args, sample.kwargs))
    args, kwargs = structure.fill(x[None] for x in tensors)
    return replace(sample, args=args, kwargs=kwargs)


def _numbered(items: Iterable[object]) -> files.Records:
    return ((f"calibration[{index}]", item) for index, item in enumerate(items))


def _take(records: files.Records, reader: Reader, with_spare: bool = False) -> list[Sample]:
    """Read records up to the limits, since the source may have no end."""
    samples: list[Sample] = []
    taken = tokens = blanks = 0
    for origin, record in records:
        if not (found := reader.samples(record, origin)):
            if (blanks := blanks + 1) < _MAX_BLANKS:
                continue
            return _with_note(samples, f"reading stopped at {origin}, after {blanks:,} blank records")
        if taken == MAX_RECORDS or tokens >= MAX_TOKENS:
            note = f"reading stopped at {origin}, after {taken:,} records with {tokens:,} tokens"
            later = (sample for place, record in records for sample in reader.samples(record, place))
            return _with_note(samples, note) + (_spare(itertools.chain(found, later)) if with_spare else [])
        samples += found
        taken, tokens = taken + 1, tokens + sum(sample.count() for sample in found)
    return samples


def _with_note(samples: list[Sample], left_out: str) -> list[Sample]:
    return samples[:-1] + [last.noting(left_out) for last in samples[-1:]]


def make_batches(samples: Sequence[Sample], signature: Signature, report: Report) -> list[Batch]:
    """The graph's inputs for every sample. Rows of tokens lose their padding, and equal lengths share a batch."""
    batches: list[Batch] = []
    rows: dict[int, list[Tensor]] = defaultdict(list)
    tokens = 0
    for sample in samples:
        with located_at(sample.origin):
            if _is_token_rows(sample, signature):
                for row in _token_rows(sample, signature, report):
                    signature.checked(_token_inputs(row[None], signature))
                    rows[len(row)].append(row)
                    tokens += len(row)
            else:
                batches.append(_as_batch(sample, signature, report))
                tokens += sample.count()
        if sample.left_out:
            report.skip("part of the calibration data", sample.left_out)
    for length, equal in rows.items():
        axis = signature.inputs[0].shape[0]
        size = min(max(1, BATCH_TOKENS // length), _largest(axis))
        batches += [Batch(signature.checked(_token_inputs(ids, signature))) for ids in torch.stack(equal).split(size)]
    if not batches:
        raise QCompileError(
            "The calibration data is empty, or all padding. Give at least one sample with a real token."
        )
    report.calibration_tokens = tokens
    return batches


def _is_token_rows(sample: Sample, signature: Signature) -> bool:
    """Whether the sample is token ids, and every other input of the model can be derived from a row of ids."""
    if signature.language_model:
        return True
    ids, *others = signature.inputs
    if not sample.tokenized or len(ids.shape) != 2 or ids.dtype.is_floating_point:
        return False
    has_fixed_sizes = any(isinstance(axis, int) or axis.low > 1 for axis in ids.shape)
    derived = ("attention_mask", "position_ids")
    needs_only_ids = all(x.name in derived or (x.default is not None and x.name not in sample.kwargs) for x in others)
    return needs_only_ids and not (has_fixed_sizes and sample.kwargs)


def _token_rows(sample: Sample, signature: Signature, report: Report) -> Iterator[Tensor]:
    if len(sample.args) > 2:
        raise QCompileError(f"a language model takes (input_ids, attention_mask), not {len(sample.args)} inputs.")
    named = dict(zip(("input_ids", "attention_mask"), sample.args, strict=False)) | dict(sample.kwargs)
    ids, mask = named.pop("input_ids", None), named.pop("attention_mask", None)
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype == torch.bool or not ids.ndim:
        found = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, Tensor) else f"the fields {list(sample.kwargs)}"
        raise QCompileError(f"a language model takes text or integer 'input_ids', but this sample has {found}.")
    if mask is None:
        mask = torch.ones_like(ids)
    if not isinstance(mask, Tensor) or mask.shape != ids.shape or ((mask != 0) & (mask != 1)).any():
        raise QCompileError(f"the attention_mask must hold a 0 or a 1 for each of the {list(ids.shape)} ids.")
    if media := [name for name in named if MEDIA.fullmatch(name)]:
        raise QCompileError(f"it holds {media[0]!r}, but the model was captured for text alone. Give it only text.")
    for name in named:
        report.skip(f"the calibration field {name!r}", "each row of token ids is run as a text of its own")

    ids, real = (x.cpu().reshape(-1, x.shape[-1]) for x in (ids.long(), mask != 0))
    longest = min(_LONGEST_ROW, _largest(signature.inputs[0].shape[1]))
    if limits := signature.language_model:
        longest = min(longest, limits.context or longest)
        limits.check_ids(ids[real])
    for row, keep in zip(ids, real, strict=True):
        if keep.any():
            yield from row[keep].split(longest)


def _largest(axis: int | Axis) -> int:
    return axis if isinstance(axis, int) else axis.high or _LONGEST_ROW


def _token_inputs(ids: Tensor, signature: Signature) -> list[Tensor]:
    if limits := signature.language_model:
        return [ids, torch.ones_like(ids), limits.positions.of(ids, None)]
    usual: dict[str, int | Positions] = {"attention_mask": 1, "position_ids": Positions()}
    specs = (replace(x, default=usual.get(x.name)) if x.default is None else x for x in signature.inputs[1:])
    return [ids, *(spec.default_for(ids) for spec in specs)]


def _as_batch(sample: Sample, signature: Signature, report: Report) -> Batch:
    if len(sample.args) > (taken := len(signature.positional)):  # as in a data set of images and their labels
        report.skip(f"all but the first {taken} of each calibration sample's entries", "the model takes no more")
    named = signature.by_name(sample.args[:taken], sample.kwargs)
    mask = named.get("attention_mask")
    for spec in signature.inputs:  # the example decides whether a tensor has a batch axis
        if isinstance(x := named.get(spec.name), Tensor):
            if x.ndim == len(spec.shape) - 1:
                named[spec.name] = x[None]
            elif x.ndim == len(spec.shape) + 1:
                named[spec.name] = x.squeeze(0)
    real = mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all() else None
    return Batch(signature.bind((), named), real)
