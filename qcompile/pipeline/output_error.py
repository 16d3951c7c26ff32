"""Measure how far quantizing has moved the model's output, for the report.

Both models run in the interpreter, which holds one weight at a time. So this builds no kernel, and needs no more memory
than quantizing did.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from qcompile.calibration.batch import Batch
from qcompile.calibration.data import make_batches
from qcompile.calibration.distance import RelativeError, mean_divergence
from qcompile.calibration.samples import Sample
from qcompile.calibration.teacher import Logits
from qcompile.calibration.walk import Walk
from qcompile.errors import first_line, warn
from qcompile.frontend.calls import is_language_model, limits_of, named_arguments, on_example
from qcompile.frontend.example import Call
from qcompile.frontend.own_code.copies import eager_mode, placement_for
from qcompile.frontend.own_code.usage import copied
from qcompile.ir.encodings import PackedWeight
from qcompile.ir.interpreter import Placement, draws, run, same_draws
from qcompile.ir.nodes import bias_of, insert, insert_constant, order_of, remove_dead, weight_of
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, Program, constant_of, copy_graph, is_constant, type_of
from qcompile.ir.split_model import ROOT, SplitModel
from qcompile.metrics import has_logits, scored_outputs
from qcompile.pipeline.job import Job
from qcompile.pipeline.own_code.calls import calls_of
from qcompile.pipeline.own_code.interpreted import both_models
from qcompile.report import OUTPUT_ERROR, OutputError, Report
from qcompile.system.progress import progress
from qcompile.system.torch_private import tree_map_only

# With no cache, each sampled token costs a pass over the weights. So the rows are many and short.
_SAMPLED_ROWS, _SAMPLED_LENGTH = 16, 8
_MOST_WEIGHTS = 400_000_000  # above this, those passes would take about as long as rounding the weights did
_SLAB = 1 << 22  # elements of a weight that are dequantized at a time


def report_output_error(job: Job, result: Program | SplitModel) -> None:
    """Put the error of a job's `result` into its report, or the reason why there is none."""
    report = result.report
    report.calibration_tokens += job.held_out.taken
    with progress("Measuring the output's error"), eager_mode():
        try:
            found = _Comparison(job, result).measure()
        except Exception as error:  # noqa: BLE001  (the fit never met these samples, and its result must not be lost)
            found = first_line(error).rstrip(".")
            warn(f"The output's error cannot be measured: {found}.")
    if isinstance(found, str):
        report.skip(OUTPUT_ERROR, f"{found}. `qcompile eval` measures it on your samples")
        return
    report.output_error = found
    if found.is_large:
        warn(f"The quantized model is far from the original, with {found}")


class _Comparison:
    """The original and the quantized model, as graphs where the whole model has one, and otherwise as its own code."""

    def __init__(self, job: Job, result: Program | SplitModel) -> None:
        self._job, self._result, self._model, self._device = job, result, job.request.model, job.request.machine.device
        self._root = next((unit for unit in job.units if unit.module == ROOT), None)
        self._is_language = is_language_model(self._model)
        # A text's first token can have twenty times the error of the others, which would swamp short made-up rows.
        self._skips_first = job.request.call is None and not job.request.is_calibrated

    def measure(self) -> OutputError | str:
        """The error on the best data that there is, or else why it cannot be measured."""
        held, request = self._job.held_out, self._job.request
        if held.samples:
            source = "the calibration data" if request.samples else "text that the model wrote"
            if made_up := self._job.made_up:
                source = "made-up text, which the model sampled" if made_up.writes else "made-up data"
            few = "which has too few separate samples to hold any out, so new data will show more"
            where = f"of {source}, {few}" if held.is_fitted else f"held out from {source}"
            return self._on_samples(held.samples, f"{self._amount(held.samples)} {where}")
        if request.call is None:
            if sum(x.numel() for x in self._model.parameters()) > _MOST_WEIGHTS:
                return "there is no calibration data, and a model of this size would take too long to sample some"
            rows = [Sample("sampled text", (self._sampled(),), tokenized=True)]
            return self._on_samples(rows, f"{self._amount(rows)} of made-up text, which the model sampled")
        if request.call.is_unknown:
            return "there is no example and no calibration data to run the model on"
        on = "a made-up example of random values" if request.call.is_made_up else "the example"
        if (made_up := self._job.made_up) and not made_up.is_familiar and self._result.report.made_up_tokens:
            on += ", which the made-up data resembles"
        if not (self._root and self._root.example):
            return self._on([], [request.call], on)
        return self._on([Batch(list(self._root.example.inputs))], [], on)

    def _amount(self, samples: Sequence[Sample]) -> str:
        if self._is_language or all(sample.tokenized for sample in samples):
            return f"{sum(sample.count() for sample in samples):,} tokens"
        count = sum(len(x) if x.ndim > 1 else 1 for x in (sample.tensors()[0] for sample in samples))
        return f"{count:,} sample{'s' * (count != 1)}"

    def _sampled(self) -> Tensor:
        """Rows of text from the original, each of which starts at a random token."""
        limits, generator = limits_of(self._model), torch.Generator().manual_seed(self._job.options.seed)
        ids = torch.randint(limits.vocabulary, (_SAMPLED_ROWS, 1), generator=generator)
        while ids.shape[1] < min(_SAMPLED_LENGTH, limits.context or _SAMPLED_LENGTH):
            rows = [Sample("sampled text", (ids,), tokenized=True)]
            if self._root:
                (batch,) = make_batches(rows, self._root.program.signature, Report())
                logits = run(self._root.program, batch.inputs, self._device)[0]
            else:
                (call,) = calls_of(self._model, rows, Report())
                (logits,) = scored_outputs(self._model, {}, self._own_result(self._own[0], call))
                logits = logits.view(*ids.shape, -1)
            chances = logits[:, -1, : limits.vocabulary].float().softmax(-1).nan_to_num(1.0).cpu()
            ids = torch.cat([ids, torch.multinomial(chances, 1, generator=generator)], 1)
        return ids

    def _on_samples(self, samples: Sequence[Sample], on: str) -> OutputError | str:
        has_code = isinstance(self._result, SplitModel)
        own = [x for x in samples if not self._root or (has_code and self._job.request.call is None and not x.is_text)]
        whole = [sample for sample in samples if sample not in own]
        batches = make_batches(whole, self._root.program.signature, Report()) if self._root and whole else []
        return self._on(batches, calls_of(self._model, own, Report()), on)

    def _on(self, batches: Sequence[Batch], calls: Sequence[Call], on: str) -> OutputError | str:
        pairs = self._pairs(batches, calls)
        if self._has_logits:
            return OutputError("kl", mean_divergence((expected, actual) for (expected,), (actual,) in pairs), on)
        error = RelativeError()
        for expected, actual in pairs:
            error.add(expected, actual)
        if error.is_empty:
            return f"the original's output has no values to compare, on {on}"
        integers = "" if error.has_floats else ", as the share of the output's integers that differ"
        return OutputError("relative", error.value, on + integers)

    @cached_property
    def _has_logits(self) -> bool:
        if self._root and not self._root.program.signature.language_model:
            return has_logits(self._model) and "logits" in self._root.program.signature.result.tensor_keys
        return has_logits(self._model)

    def _pairs(self, batches: Sequence[Batch], calls: Sequence[Call]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """The original's outputs and the quantized model's, a part at a time."""
        if self._root and batches:
            quantized = self._result.parts[ROOT] if isinstance(self._result, SplitModel) else self._result
            programs = self._root.program, _as_stored(quantized)
            # Two walks may take several batches in different orders, and would then draw other random numbers.
            for some in [[batch] for batch in batches] if draws(quantized) else [batches]:
                yield from zip(*(self._graph_outputs(program, some) for program in programs), strict=True)
        for call in calls:
            named = named_arguments(self._model, call.args, call.kwargs)
            named["attention_mask"] = self._scored(named.get("attention_mask"))
            expected, actual = (scored_outputs(self._model, named, self._own_result(x, call)) for x in self._own)
            yield expected, actual

    def _scored(self, mask: object) -> Tensor | None:
        """The positions that count, given a call's attention mask."""
        if not (isinstance(mask, Tensor) and mask.ndim == 2):
            return None
        return (mask != 0) & (torch.arange(mask.shape[1], device=mask.device) >= int(self._skips_first))

    def _graph_outputs(self, program: Program, batches: Sequence[Batch]) -> Iterator[list[Tensor]]:
        signature = program.signature
        names = [spec.name for spec in signature.inputs]
        name = "decoder_attention_mask" if self._has_logits and "decoder_input_ids" in names else "attention_mask"
        masks = (batch.inputs[names.index(name)] if name in names else None for batch in batches)
        batches = [Batch(batch.inputs, self._scored(mask)) for batch, mask in zip(batches, masks, strict=True)]
        if self._has_logits:
            index = 0 if signature.language_model else signature.result.tensor_keys.index("logits")
            return ([logits] for logits in Logits(program, batches, self._device, index))
        walk = Walk(program, batches, program.outputs, self._device)
        with same_draws():
            return map(list, zip(*[walk.read(node) for node in program.outputs], strict=True))

    @cached_property
    def _own(self) -> tuple[nn.Module, nn.Module]:
        assert isinstance(self._result, SplitModel)
        return both_models(self._job.template, self._job.request.constants, self._result, self._placement)

    @cached_property
    def _placement(self) -> Placement:
        assert isinstance(self._result, SplitModel)
        return placement_for(self._result.origin, self._result.dtype, self._device)

    def _own_result(self, model: nn.Module, call: Call) -> object:
        args, kwargs = tree_map_only(Tensor, self._placement, copied((call.args, dict(call.kwargs))))
        with same_draws(self._device), on_example(named_arguments(model, args, kwargs)):
            return model(*args, **kwargs)


def _as_stored(program: Program) -> Program:
    """The program with its floats rounded as an artifact has them, and each linear's weight dequantized on loading.

    A walk loads a constant once for all its batches, where a packed linear would dequantize it for each.
    """
    program = replace(program, graph=copy_graph(program.graph))
    for node in filter(is_constant, program.graph.nodes):
        if (constant := constant_of(node)).type.dtype in (torch.float16, torch.bfloat16):
            node.meta["constant"] = replace(constant, load=constant.stored)
    for layer in program.find(qc.linear.default):
        x, packed = layer.all_input_nodes[0], constant_of(weight_of(layer))
        if (order := order_of(layer)) is not None:
            x = insert(layer, qc.permute_channels.default, x, order, type=type_of(x))
        dense = Constant(packed.type, partial(_dequantized, packed))
        operands = x, insert_constant(layer, weight_of(layer).meta["name"], dense), bias_of(layer)
        layer.target, layer.args, layer.kwargs = aten.linear.default, operands, {}
    remove_dead(program.graph)
    return program


def _dequantized(constant: Constant) -> Tensor:
    weight: PackedWeight = constant.load()
    dense = torch.empty(constant.type.shape, dtype=torch.float32)
    step = 64 * max(1, _SLAB // 64 // dense.shape[1])
    for start in range(0, len(dense), step):
        dense[start : start + step] = weight[start : start + step].dequantize()
    return dense
