"""Turn calibration samples into calls of a model's own code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from qcompile.calibration.data import make_batches
from qcompile.calibration.samples import Sample
from qcompile.frontend.calls import is_language_model, limits_of
from qcompile.frontend.example import Call
from qcompile.frontend.media import word_mask
from qcompile.ir.language import TOKEN_INPUTS
from qcompile.ir.signature import Axis, Input, Kind, Signature, Structure
from qcompile.report import Report

_MOST_BATCHES = 512  # each has a thread


def words_of(sample: Sample, model: Any) -> Sample:
    """Reduce a sample to its text, with the placeholder tokens of pictures and sound masked."""
    ids, mask = sample.kwargs["input_ids"], word_mask(model, sample.kwargs)
    return Sample(sample.origin, kwargs={"input_ids": ids, "attention_mask": mask}, left_out=sample.left_out)


def calls_of(model: nn.Module, samples: Sequence[Sample], report: Report) -> list[Call]:
    """Batch the text samples of a language model, and make one call of each other sample."""
    limits, calls = limits_of(model) if is_language_model(model) else None, list[Call]()
    texts, others = ([x for x in samples if bool(limits and x.is_text) == is_text] for is_text in (True, False))
    report.calibration_tokens = 0
    if texts:
        inputs = tuple(Input(name, (Axis("batch"), Axis("length")), torch.int64) for name in TOKEN_INPUTS)
        signature = Signature(TOKEN_INPUTS, Structure(Kind.DICT), inputs, Structure(Kind.TENSOR), limits)
        rows = (batch.inputs[:2] for batch in make_batches(texts, signature, report))
        calls = [Call((), {"input_ids": ids, "attention_mask": mask, "use_cache": False}) for ids, mask in rows]
    calls += [Call(*sample.call_of(model)) for sample in others]
    report.calibration_tokens += sum(sample.count() for sample in others)
    for sample in (sample for sample in others if sample.left_out):
        report.skip("part of the calibration data", sample.left_out)
    if (count := len(calls)) > _MOST_BATCHES:
        report.skip("part of the calibration data", f"{_MOST_BATCHES} evenly spaced batches of {count:,} were run")
        calls = [calls[index * count // _MOST_BATCHES] for index in range(_MOST_BATCHES)]
    return calls
