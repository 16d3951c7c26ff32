"""Run a job under `size=`: measure the layers, choose their bits, and see that the result fits."""

import sys
from dataclasses import replace

import torch

from qcompile.algorithms.allocation import Sensitivity
from qcompile.calibration.batch import Batch
from qcompile.calibration.journal import Journal, Result
from qcompile.calibration.samples import Sample
from qcompile.calibration.synthetic import likely_tokens
from qcompile.errors import first_line
from qcompile.formats.external.limits import Limits
from qcompile.frontend.calls import limits_of
from qcompile.ir.program import Program
from qcompile.ir.split_model import ROOT, SplitModel
from qcompile.pipeline.budget import Budget
from qcompile.pipeline.job import Job
from qcompile.pipeline.made_up import MADE_UP
from qcompile.pipeline.own_code.calls import calls_of
from qcompile.pipeline.sensitivity import PASSES, Probes
from qcompile.report import Report, some

_RANDOM_TOKENS = 128  # in a row, for a language model with no data


def budget_of(job: Job) -> Budget:
    """The choices that are open. A size that none meets is refused.

    Under a size, the job gets bits that would meet it if every weight counted alike, for estimates and dry runs.
    Within a target they keep to the widths that vLLM runs, if those can meet it.
    With no size, these are the choices that the same options would have with one.
    """
    size, limits = job.options.size, job.request.target.limits if job.request.target else None
    if not size:
        job = job.with_options(job.options.sized(sys.maxsize, keeps_head=bool(limits and not limits.packs_tables)))
    programs = [unit.program for unit in job.units if not unit.is_unreached]

    def within(limits: Limits | None) -> Budget:
        return Budget.of(programs, job.start, limits, lambda recipe: job.planned(recipe).report.bytes)

    widest = limits and limits.with_all_widths()
    if not (size and limits != widest and (budget := within(limits)).reach[0] <= size):
        budget = within(widest)
    if size:
        budget.check(size)
        job.start = budget.applied(job.start, budget.choose(size, budget.losses({})))
    return budget


def quantize_within(job: Job, budget: Budget, size: int, journal: Journal) -> Program | SplitModel:
    samples = job.samples(journal)

    def measure() -> Result:
        if len(budget.groups) < 2 or size >= budget.reach[1]:
            return (budget.losses({}), "the most that fit", None), []
        try:
            found, basis = _sensitivities(job, budget, samples)
        except Exception as error:  # noqa: BLE001  (an op may have no derivative, and own code may raise anything)
            skipped = "measuring the layers", f"the model fails with gradients: {first_line(error):.200}"
            return (budget.losses({}), "with every weight counted alike", skipped), []
        missed = sorted(min(x.names) for x in budget.groups if not any(found[y].plain for y in x.names if y in found))
        why = "no gradient reaches them on these samples, so they count as typical"
        is_real = job.request.is_calibrated or (job.made_up and job.made_up.writes)
        return (
            budget.losses(found, is_guess=not is_real),
            basis,
            (f"measuring {some('layer', missed)}", why) if missed else None,
        ), []

    (losses, basis, skipped), room = journal.keep(measure, "size").data, size
    while True:
        chosen = budget.choose(room, losses)
        job.options, job.start = budget.applied(job.options, chosen), budget.applied(job.start, chosen)
        if (excess := (result := job.quantize(journal)).report.bytes - size) <= 0:
            break
        # A weight of extreme range got float32 scales, or a pass added a tensor, which no dry run could know.
        room = budget.size_of(chosen) - excess
        replace(budget, fixed=budget.fixed + size - room).check(size)
        skipped = "the first choice of bits", "the result was too large, so the model was quantized again"
    budget.explain(size, chosen, basis, result.report)
    if skipped:
        result.report.skip(*skipped)
    return result


def _sensitivities(job: Job, budget: Budget, samples: list[Sample]) -> tuple[dict[str, Sensitivity], str]:
    """Measure on the best data that there is, and say what that was."""
    request, root = job.request, next((unit for unit in job.units if unit.module == ROOT), None)
    probes, on = Probes(request.model, budget.names, budget.tables, job.options.seed), "the calibration data"
    if not samples and request.call is None:
        limits, generator = limits_of(request.model), torch.Generator().manual_seed(job.options.seed)
        length = min(_RANDOM_TOKENS, limits.context or _RANDOM_TOKENS)
        ids = likely_tokens(2 * PASSES, length, limits.vocabulary, None, generator)
        samples, on = [Sample("random tokens", (ids,), tokenized=True)], "random tokens"
    elif job.made_up:
        on = MADE_UP
    on = on if samples else "the example"
    if root and (len(job.units) == 1 or not any(x in samples for x in request.with_more_than_text)):
        assert root.example
        program = root.program.copy()
        batches = job.root_batches(program, samples) if samples else [Batch(list(root.example.inputs))]
        probes.through_graph(program, batches, request.machine.device)
    elif calls := calls_of(request.model, samples, Report()) or [x for x in [request.call] if x and not x.is_unknown]:
        probes.through_code(job.template, request.constants, job.programs, calls, job.placement)
    return probes.found, f"by each layer's effect on the output, as measured on {on}"
