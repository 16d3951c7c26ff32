"""The public function `compile`, and the variants of it and of `load` that the command uses."""

import inspect
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qcompile.calibration.ranks import Ranks
from qcompile.errors import QCompileError, refuse_unknown, warn
from qcompile.formats import artifact
from qcompile.formats.external.writing import check_destination, writer_for
from qcompile.formats.opening import open_quantized
from qcompile.formats.pretrained.carried import report_assets
from qcompile.ir.program import Program
from qcompile.ir.split_model import SplitModel, programs_of
from qcompile.loading import load
from qcompile.model import CompiledModel
from qcompile.passes.order import Pass
from qcompile.pipeline.estimate import Needs
from qcompile.pipeline.job import Job
from qcompile.pipeline.options import DEFAULT_SCHEME
from qcompile.pipeline.output_error import report_output_error
from qcompile.pipeline.request import Request
from qcompile.pipeline.resume import journal_for
from qcompile.pipeline.sentence_models import compiled_within, wants_inner_model
from qcompile.pipeline.sizing import budget_of, quantize_within
from qcompile.pipeline.timing import estimate_seconds
from qcompile.report import Plan, Report
from qcompile.runtime.bind import kernel_names
from qcompile.scheme import Scheme
from qcompile.system.progress import progress
from qcompile.system.threads import within_cpu_limits

Source = nn.Module | str | os.PathLike[str]


@within_cpu_limits
def compile(
    model: Source,
    scheme: Scheme | str = DEFAULT_SCHEME,
    example_inputs: Sequence[object] | None = None,
    calibration: Any = None,
    tokenizer: Any = None,
    method: str = "auto",
    rotate: str | Iterable[str] = "auto",
    act_order: str = "auto",
    learn: Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    overrides: Mapping[str, Scheme | str] | None = None,
    target: str | None = None,
    kernels: str = "auto",
    exact_activations: bool = False,
    *,
    size: int | str | None = None,
    revision: str | None = None,
    example_kwargs: Mapping[str, object] | None = None,
    calibration_column: str | Sequence[str] = (),
    dynamic_shapes: Any = None,
    device: torch.device | str | None = None,
    inplace: bool = False,
    seed: int = 0,
    tensor_parallel: int = 1,
    extra_passes: Sequence[Pass] = (),
    **unknown: object,
) -> CompiledModel:
    """Quantize a model, and generate its kernels.

    Args:
        model: a module, or the hub id or folder of a transformers model, whose weights are then streamed. For a
            `SentenceTransformer` or a `CrossEncoder`, the result is a copy of it, whose inner model is compiled.
            The adapters of a PEFT model, or of a folder that holds only an adapter, are merged into a copy.
        revision: the branch, tag or commit of a hub id. For a module, the one that it was loaded from.
        scheme: a `Scheme`, or a preset's name such as "W4A16" or "float".
        size: the most that the stored tensors may take, in bytes or as in "70MB" or "1.5GiB". Each layer's and each
            table's bits are then chosen by their effect on the output, in place of the scheme's.
        example_inputs, example_kwargs: one call's arguments. A transformers model of text, images or sound needs none,
            nor does a model whose calibration samples are calls.
        calibration: samples in a list, a data set, a loader or a file; "self" to have the model write them.
        calibration_column: the column of a table that holds the text, or several to be joined.
        tokenizer: for calibration text, and to be saved with the model. It may be a processor, which takes pictures
            too, or a folder or hub id. The default is the one saved beside the model.
        method: "rtn", "hqq", "gptq" or "awq".
        rotate: any of "R1", "R2", "R3", "R4" and "online".
        act_order: "none", "static" or "group".
        learn: any of "rotations" and "scales", to improve by gradient steps on the calibration data.
        ignore: layers to leave in float, as names, globs or "re:" and an expression.
        overrides: another scheme for the layers that each pattern matches.
        target: a format for `export`. Every "auto" keeps to what it can hold, and a choice that it cannot is refused.
        tensor_parallel: with `target`, how many GPUs the server will split the model across.
        kernels: "cpp", "triton" or "reference".
        exact_activations: keep CPU kernels from rounding activations to int8.
        dynamic_shapes: as for `torch.export`. By default every size that the code does not fix is dynamic.
        device: where to calibrate and run. The default is the model's own.
        inplace: free the model's parameters when done, which leaves it unusable.
        seed: for the rotations, the learning, and the text that the model writes.
        extra_passes: functions `(program, recipe)` to run before quantizing. Each must keep the model's function.
    """
    refuse_unknown("compile", unknown, inspect.signature(compile).parameters)
    if wants_inner_model(model, example_inputs, example_kwargs):
        return compiled_within(compile, {name: x for name, x in locals().items() if name != "unknown"})
    with torch.random.fork_rng([]):
        job = Job(Request.of(locals()))
        with _quantized(job) as (result, ranks), progress("Building kernels"):
            compiled = CompiledModel(result, job.request.assets, job.request.machine, job.request.model)
    compiled._ranks = ranks
    if inplace and isinstance(model, nn.Module):
        model.to_empty(device="meta")
    return compiled


@within_cpu_limits
def compile_to(folder: str | os.PathLike[str], model: Source, **settings: Any) -> Report | None:
    """`compile` and `save`, with the result never in memory. Among several ranks, only the first writes and reports."""
    with torch.random.fork_rng([]):
        job = Job(request := _request(model, (), settings, Path(folder).expanduser()))
        with _quantized(job) as (result, ranks):
            if ranks.rank == 0:
                with progress("Building kernels"):
                    result.report.name_kernels(kernel_names(programs_of(result), request.machine))
                artifact.save(result, job.request.assets, folder)
            ranks.from_first(b"")  # the others end well only if it did
    return None if ranks.rank else result.report


@within_cpu_limits
def plan(model: Source, *args: Any, output: Path | None = None, **kwargs: Any) -> Plan:
    """A dry run of `compile`, or with `output` of `compile_to`: the report with no errors, and what the run needs."""
    with torch.random.fork_rng([]):
        start = time.perf_counter()
        job = Job(request := replace(_request(model, args, kwargs, output), is_dry=True))
        capturing, reach = time.perf_counter() - start, budget_of(job).reach if job.options.scheme else None
        needs, start = Needs.of(job), time.perf_counter()
        report_assets(planned := job.plan(), job.request.assets)
        peak, phases = needs.peak, estimate_seconds(job, capturing, time.perf_counter() - start)
    if job.options.size:
        planned.report.skip(
            "measuring the layers", "this is a dry run, so the real run will share out the bits otherwise"
        )
    try:
        needs.check(request)
    except QCompileError as error:
        warn(f"The real run would be refused. {error}")
    disk = needs.journal + (planned.report.bytes + job.request.assets.tensor_bytes) * bool(output)
    return Plan(
        **vars(planned.report),
        peak_memory_bytes=peak,
        peak_gpu_bytes=needs.gpu,
        disk_bytes=disk,
        size_range=reach,
        seconds=sum(phases.values()),
        phase_seconds=phases,
    )


def _request(model: Source, args: Sequence[Any], kwargs: Mapping[str, Any], output: Path | None) -> Request:
    given = inspect.signature(compile).bind(model, *args, **kwargs)
    given.apply_defaults()
    return Request.of(given.arguments, output)


@contextmanager
def _quantized(job: Job) -> Iterator[tuple[Program | SplitModel, Ranks]]:
    """Run a job. The result's weights may be in the journal, which lasts as long as the block."""
    budget = budget_of(job) if (size := job.options.size) else None
    Needs.of(job).check(job.request)
    with journal_for(job, job.check()) as journal:
        with torch.inference_mode(False), torch.no_grad():  # learning keeps tensors for its gradients
            result = quantize_within(job, budget, size, journal) if budget and size else job.quantize(journal)
        report_output_error(job, result)
        report_assets(result, job.request.assets)
        yield result, journal.ranks


@within_cpu_limits
def convert(
    source: str,
    destination: str,
    format: str,
    *,
    tensor_parallel: int,
    allow: Sequence[str],
    revision: str | None = None,
    tokenizer: Any = None,
) -> None:
    """`load` and `export`, without building kernels where the format has no use for them."""
    if format == "aoti":
        model = load(source, revision=revision, tokenizer=tokenizer)
        return model.export(destination, format, tensor_parallel=tensor_parallel, allow=allow)

    target = writer_for(format, tensor_parallel)
    check_destination(Path(destination).expanduser())
    stored, assets = open_quantized(source, revision).read(tokenizer)
    assets.adapters.refuse_export(format)
    target.export(stored, assets, destination, allow)
