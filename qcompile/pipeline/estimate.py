"""Estimate a run's memory and disk from the shapes alone, and refuse a run that cannot fit."""

import math
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from qcompile.calibration.data import BATCH_TOKENS, ROW_LENGTH, TEXT_ROWS
from qcompile.errors import QCompileError
from qcompile.formats.artifact.constants import SHARD_BYTES
from qcompile.ir.interpreter import CPU
from qcompile.ir.nodes import args_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Program, Size, shape_of, type_of
from qcompile.ir.split_model import ROOT
from qcompile.passes.layer_grids import WeightPlan, plan_weights
from qcompile.passes.recipe import Method, Recipe, Rotation
from qcompile.pipeline import auto
from qcompile.pipeline.job import Job
from qcompile.pipeline.made_up import MadeUp
from qcompile.pipeline.request import Request
from qcompile.pipeline.resume import is_journalled, journal_folder, kept_bytes
from qcompile.pipeline.self_calibration import WRITTEN_ROWS, draft_bytes
from qcompile.pipeline.sensitivity import tokens_and_bytes
from qcompile.system.memory import free_memory

_FLOAT = 4
_WRITTEN_TOKENS = WRITTEN_ROWS * ROW_LENGTH


@dataclass(frozen=True)
class Needs:
    """The bytes that a run needs. `memory` comes on top of what the process holds now."""

    memory: int
    gpu: int
    journal: int
    stored: int

    @classmethod
    def of(cls, job: Job) -> Self:
        """Estimate a run. A job that makes up its data takes a lighter way if the usual one would not fit."""
        needs, device = cls._of(job), job.request.machine.device
        fits = needs.memory * _local_ranks() <= free_memory(CPU) and (not needs.gpu or needs.gpu <= free_memory(device))
        return cls._of(job) if not fits and job.save_memory() else needs

    @classmethod
    def _of(cls, job: Job) -> Self:
        """Estimate each phase of a run. The phases follow each other, so the largest decides."""
        programs, recipe, request = job.programs, job.start, job.request
        plans = [plan for program in programs for plan in plan_weights(program.copy(), recipe)]
        floats = {constant for program in programs for constant in program.constants()} - {
            plan.weight for plan in plans
        }
        untied = [plan for plan in plans if plan.is_table and len(plan.layers) > 1 and Rotation.R1 in recipe.rotations]
        packed = sum(plan.format.nbytes for plan in plans + untied)
        stored = packed + sum(constant.nbytes for constant in floats)
        weights = sum(plan.weight.numel for plan in plans)
        largest = max((constant.numel for constant in (*floats, *(plan.weight for plan in plans))), default=0)

        deriving = int(2.5 * _FLOAT * largest)  # the source, its float32 copy, and what a pass makes of that
        solving = _solving(plans, recipe, request, _counted(programs), job.made_up)
        writing = weights + _cache(programs) if request.writes_text else 0
        if job.made_up and job.made_up.writes:
            writing = draft_bytes(weights, request.machine) + _cache(programs) * job.made_up.tokens // _WRITTEN_TOKENS
        learning = max(_learning(plans) if recipe.learn else 0, _probing(job, weights) if job.options.size else 0)
        running = 0 if request.output else stored + 3 * max((plan.format.nbytes for plan in plans), default=0)
        saving = 2 * min(SHARD_BYTES, stored) if request.output else 0
        held = 0 if is_journalled(request) else packed
        copies = 1 + bool(recipe.learn) + (request.is_calibrated and auto.trials(programs[0], job.options, recipe) > 0)
        journal = packed * copies * _local_ranks() * is_journalled(request)
        if request.machine.device.type == "cpu":
            return cls(held + max(deriving + max(solving, writing, learning), running, saving), 0, journal, stored)
        gpu = max(_FLOAT * largest + max(solving, writing, learning), running)
        return cls(held + max(deriving, saving), gpu, journal, stored)

    @property
    def peak(self) -> int:
        return psutil.Process().memory_info().rss + self.memory

    def check(self, request: Request) -> None:
        ways = "Use fewer calibration tokens, or method='rtn'" if request.samples else "Use a larger machine"
        ways = "Give a calibration file in place of 'self'" if request.writes_text else ways
        if not request.output:
            ways += "; `qcompile quantize` also saves holding the result"
        if (ranks := _local_ranks()) > 1:
            ways += f"; each of this machine's {ranks} ranks needs its own share, so fewer would need less"
        if (needed := self.memory * ranks) > (free := free_memory(CPU)):
            raise QCompileError(
                f"This needs about {_shown(needed)} more memory, and {_shown(free)} is free. {ways}. To try all "
                "the same, set QCOMPILE_MEMORY to the GB that it may count on."
            )
        if self.gpu and self.gpu > (free := free_memory(device := request.machine.device)):
            raise QCompileError(f"This needs about {_shown(self.gpu)} on {device}, and {_shown(free)} is free. {ways}.")
        places = {_existing(journal_folder() or Path(tempfile.gettempdir())): self.journal}
        wanted = Counter({os.stat(place).st_dev: size - kept_bytes(request) for place, size in places.items()})
        if request.output:
            places[place := _existing(request.output)] = self.stored
            wanted[os.stat(place).st_dev] += self.stored
        for place in places:
            if (size := wanted[os.stat(place).st_dev]) > (free := shutil.disk_usage(place).free):
                raise QCompileError(
                    f"This needs about {_shown(size)} of disk at {place}, and {_shown(free)} is free. Make room, or "
                    "name another folder with -o for the result, or with QCOMPILE_CACHE for the work in progress."
                )


def _solving(
    plans: Sequence[WeightPlan], recipe: Recipe, request: Request, counted: int, made_up: MadeUp | None
) -> int:
    """Bytes for the live activations, one batch's temporaries, and the solver's copies of a Hessian and weights."""
    linears = [plan for plan in plans if plan.linears]
    if not linears or not (request.is_calibrated or (made_up and made_up.solves)):
        return 0
    tokens = TEXT_ROWS * ROW_LENGTH if request.writes_text else sum(sample.count() for sample in request.samples)
    if made_up:  # whose tokens count each position of a fixed axis, such as a picture's patches
        tokens, counted = made_up.tokens, 0
    tokens = -(-tokens // int(os.environ.get("WORLD_SIZE", 1)))
    inputs = (args_of(plan.linears[0])[0] for plan in linears)
    held = (args_of(x)[0] if x.target is qc.patches.default else x for x in inputs)  # patches are only sampled
    widths = [_fixed(shape_of(x)[1:]) // counted if counted else _fixed(shape_of(x)[-1:]) for x in held]
    live = (1 + 2 * recipe.corrects_drift) * tokens * (max(widths) + 2 * min(widths)) + 4 * min(
        tokens, BATCH_TOKENS
    ) * max(widths)
    stacks: Counter[tuple[object, int]] = Counter()
    for plan in linears:
        stacks[args_of(plan.linears[0])[0], plan.format.columns] += plan.weight.type.shape[-2]
    hessians, copies = (5, 3) if recipe.method is Method.GPTQ else (2, 1)
    return _FLOAT * (live + max((hessians * width + copies * rows) * width for (_, width), rows in stacks.items()))


def _fixed(sizes: Sequence[Size]) -> int:
    return math.prod(size for size in sizes if isinstance(size, int)) or 1


def _counted(programs: Sequence[Program]) -> int:
    """The product of the fixed sizes that the samples' count of tokens includes already, at most over the programs."""
    types = [type_of(program.inputs[0]) for program in programs if program.inputs]
    shapes = (x.shape[1:-1] * (len(x.shape) <= 3) if x.dtype.is_floating_point else x.shape[1:] for x in types)
    return max(map(_fixed, shapes), default=1)


def _cache(programs: Sequence[Program]) -> int:
    keys = [args_of(node)[1] for program in programs for node in program.find(qc.attention.default)]
    return _WRITTEN_TOKENS * sum(2 * 2 * _fixed(shape_of(key)[1::2]) for key in keys)


def _learning(plans: Sequence[WeightPlan]) -> int:
    """Bytes for two float32 models and a gradient, and what one minibatch's backward pass keeps."""
    kept = sum(plan.format.columns + plan.weight.type.shape[-2] for plan in plans if plan.linears)
    return _FLOAT * (3 * sum(plan.weight.numel for plan in plans) + 4 * ROW_LENGTH * kept)


def _probing(job: Job, weights: int) -> int:
    """Bytes for a backward pass under `size`. Own code holds all its weights in float meanwhile."""
    has_graph = any(unit.module == ROOT for unit in job.units) and not job.request.with_more_than_text
    return tokens_and_bytes(job.programs)[1] + _FLOAT * weights * (not has_graph)


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def _shown(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
