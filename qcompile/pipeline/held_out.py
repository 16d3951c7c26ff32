"""Set a little of the calibration data aside, on which to measure the output's error. Nothing is fitted to it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from qcompile.calibration.data import HELD_LENGTH, HELD_SAMPLES, HELD_TOKENS
from qcompile.calibration.samples import Sample, token_rows
from qcompile.calibration.split import has_batch_axis
from qcompile.ir.signature import Signature, flatten

_SHARE = 16  # one part in this many is held out
_FEWEST_TOKENS = 32  # that say anything about a language model
_FEWEST_ROWS = 8  # of which one can be spared

_Split = tuple[list[Sample], list[Sample]]  # to fit on, and held out


@dataclass(frozen=True)
class HeldOut:
    """The samples to measure on."""

    samples: list[Sample] = field(default_factory=list)
    is_fitted: bool = False  # there were too few to spare any, so these are among the fitted ones
    taken: int = 0  # how many of the calibration data's tokens the fit went without


def hold_out(samples: Sequence[Sample], is_language: bool, graph: Signature | None) -> tuple[list[Sample], HeldOut]:
    """Return the samples to fit on, and those to measure on. `graph` is the whole model's, if it has one."""
    fitted, spare = [x for x in samples if not x.is_spare], [x for x in samples if x.is_spare]
    if spare:
        return fitted, HeldOut(spare)
    texts = {sample: rows for sample in fitted if is_language and (rows := token_rows(sample))}
    others = [sample for sample in fitted if sample not in texts]
    parts = _of_texts(texts), _of_rows(others, lambda sample: _row_count(sample, None if is_language else graph))
    if held := [sample for _, taken in parts for sample in taken]:
        return [sample for kept, _ in parts for sample in kept], HeldOut(held, taken=sum(x.count() for x in held))
    return fitted, HeldOut([*texts, *others[:2]], is_fitted=True)


def _of_texts(texts: dict[Sample, tuple[Tensor, Tensor]]) -> _Split:
    """Hold out evenly spaced rows, or their ends if they are long. The fit's mask then hides those tokens."""
    rows = [(x, i, n) for x, (_, real) in texts.items() for i, n in enumerate(real.sum(1).tolist()) if n]
    wanted = min(HELD_TOKENS, sum(length for *_, length in rows) // _SHARE)
    if wanted < _FEWEST_TOKENS:
        return list(texts), []
    longest = min(wanted, max(HELD_LENGTH, wanted // len(rows)))
    count = round(wanted * len(rows) / sum(min(length, longest) for *_, length in rows))
    held, fitted = list[Sample](), {sample: sample for sample in texts}
    for sample, row, _ in (rows[index] for index in _spaced(len(rows), count)):
        ids, real = texts[sample]
        end = real[row].nonzero()[-longest:, 0]
        held.append(Sample(sample.origin, (ids[row, end][None],), tokenized=True))
        real[row, end] = False
        fitted[sample] = replace(sample, args=(), kwargs={**sample.kwargs, "input_ids": ids, "attention_mask": real})
    return list(fitted.values()), held


def _row_count(sample: Sample, graph: Signature | None) -> int:
    """Into how many samples this one can be cut along its first axis."""
    tensors = sample.tensors()
    is_batch = graph and has_batch_axis(graph) and tensors[0].ndim == len(graph.inputs[0].shape)
    return len(tensors[0]) if (is_batch or sample.tokenized) and len({x.shape[:1] for x in tensors}) == 1 else 1


def _of_rows(samples: Sequence[Sample], row_count: Callable[[Sample], int]) -> _Split:
    """Hold out evenly spaced rows of batches, or whole samples where those cannot be cut."""
    counts = {sample: row_count(sample) for sample in samples}
    rows = [(sample, row) for sample in samples for row in range(counts[sample])]
    if len(rows) < _FEWEST_ROWS:
        return list(samples), []
    affordable = len(rows) * HELD_TOKENS // max(1, sum(sample.count() for sample in samples))
    chosen: dict[Sample, list[int]] = defaultdict(list)
    for index in _spaced(len(rows), min(len(rows) // _SHARE, affordable, HELD_SAMPLES)):
        chosen[rows[index][0]].append(rows[index][1])

    def cut(sample: Sample, kept: list[int]) -> list[Sample]:
        if len(kept) in (0, counts[sample]):
            return [sample] if kept else []
        structure, tensors = flatten((sample.args, sample.kwargs))
        args, kwargs = structure.fill(x[kept] for x in tensors)
        return [replace(sample, args=args, kwargs=kwargs)]

    fitted = [x for y in samples for x in cut(y, [row for row in range(counts[y]) if row not in chosen.get(y, ())])]
    held = [x for sample, taken in chosen.items() for x in cut(sample, taken)]
    notes = [x.left_out for x in held if x.left_out and not any(x.left_out == y.left_out for y in fitted)]
    return [*fitted[:-1], fitted[-1].noting("; ".join(notes)) if notes else fitted[-1]], held


def _spaced(size: int, count: int) -> list[int]:
    """The middles of `count` equal parts of `range(size)`, and at least one."""
    count = min(size, max(1, count))
    return [(2 * index + 1) * size // (2 * count) for index in range(count)]
