"""Learn R1 and R2 (SpinQuant, Liu et al., 2024).

Any orthogonal matrix keeps the float model's function, but each gives another rounding error. Starting from the random
Hadamard matrices, gradient descent lowers that error in a graph that simulates the rounding.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.algorithms.cayley import Cayley, DenseRotation
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import simulated
from qcompile.calibration.distillation import Distillation
from qcompile.errors import QCompileError
from qcompile.ir.nodes import map_operand
from qcompile.ir.program import Constant, Program
from qcompile.passes.analysis import Space
from qcompile.passes.layer_grids import plan_weights
from qcompile.passes.order import FLOAT_PASSES, ROUNDING_PASSES
from qcompile.passes.recipe import FUSED_ROTATIONS, Method, Recipe, Rotation
from qcompile.pipeline.options import Options
from qcompile.pipeline.rotation_pools import Pool, measure
from qcompile.report import Choice

_STEPS = 160
_ANGLE = 0.025
_ROWS, _MOST_ROWS = 8, 4096  # that a step draws from a pool: for each channel of the rotation, and in all


def learnable(program: Program, options: Options, recipe: Recipe) -> frozenset[Rotation]:
    """The fused rotations to learn. One that the graph does not admit is refused, so this is called before any work."""
    trial = program.copy()
    for step in FLOAT_PASSES:
        step(trial, replace(recipe, rotations=FUSED_ROTATIONS, scale=False))
    admitted = frozenset(x for x in FUSED_ROTATIONS if trial.basis_changes[x.value] and x.value not in options.barred)
    wanted = recipe.rotations & FUSED_ROTATIONS
    if options.rotations is None:
        # R2 is free. R1 folds the norms' gains and may untie a table, so it is learned where the search took it.
        wanted = (wanted | {Rotation.R2}) & admitted or admitted or FUSED_ROTATIONS
    for name in sorted(rotation.value for rotation in wanted - admitted):
        why = next((skip.why for skip in trial.report.skipped if skip.what.startswith(name)), "it has no place")
        remedy = f"Leave {name} out of rotate" if admitted else "Leave 'rotations' out of learn"
        raise QCompileError(f"{name} cannot be learned, since this graph does not admit it: {why}. {remedy}.")
    return wanted


def learn_rotations(
    original: Program,
    options: Options,
    start: Recipe,
    distillation: Distillation,
    quantized: Callable[[Program, Recipe], Program],
) -> Program:
    """Train on simulated rounding, then really quantize with and without the result, and return the better program."""
    recipe = replace(start, rotations=start.rotations | learnable(original, options, start), matrices={})
    spaces: dict[DenseRotation, Space] = {}
    probed, weights = _student(original, replace(recipe, spaces=spaces))
    pools = measure(probed, spaces, weights, distillation)
    del probed, spaces, weights
    student = _student(original, recipe)[0]
    assert recipe.matrices
    rotations = list(recipe.matrices.values())
    matrices = [rotation.matrix for rotation in rotations]
    gradients = _gradients(pools, matrices, distillation)
    first, least = distillation.descend("rotations", student, matrices, gradients, Cayley(rotations), _STEPS, _ANGLE)
    skipped = [skip for skip in student.report.skipped if skip.what.startswith("the rest of learning")]
    del student, pools, gradients

    name = "rotations " + " and ".join(sorted({kind.value for kind, _ in recipe.matrices}))
    program = quantized(original.copy(), start)
    choice = Choice(name, False, "they do not lower the held-out error of the simulation", first, least)
    if least < first:
        learned = quantized(original.copy(), recipe)
        without, with_them = distillation.journal.keep(
            lambda: ([*map(distillation.teacher.error, (program, learned))], [])
        ).data
        program, verb = (learned, "lower") if with_them < without else (program, "do not lower")
        choice = Choice(name, program is learned, f"they {verb} the held-out error", without, with_them)
    program.report.learned.append(choice)
    program.report.skipped += skipped
    return program


def _gradients(pools: list[Pool], matrices: list[Tensor], distillation: Distillation) -> Iterator[list[Tensor]]:
    generator = torch.Generator().manual_seed(distillation.seed)
    while True:
        sums = {id(matrix): torch.zeros_like(matrix) for matrix in matrices}
        for pool in pools:
            matrix = pool.rotation.matrix
            with torch.enable_grad():
                error = pool.error(min(_ROWS * len(matrix), _MOST_ROWS), generator, distillation.device)
                sums[id(matrix)] += torch.autograd.grad(error, matrix)[0]
        yield list(sums.values())


def _student(original: Program, recipe: Recipe) -> tuple[Program, dict[Node, tuple[Constant, Grid]]]:
    """Build the graph with simulated rounding, and list the float weight and grid of each linear that it rounds."""
    student, weights = original.copy(), {}
    for step in (*FLOAT_PASSES, *ROUNDING_PASSES):
        step(student, recipe)
    for plan in plan_weights(student, recipe):
        # GPTQ makes up for most of a weight's error, and beside that of coarse inputs the rest would only be noise.
        if not plan.is_table and not (recipe.method is Method.GPTQ and plan.scheme.activation_bits <= plan.scheme.bits):
            for linear in plan.linears:
                weights[linear] = plan.weight, plan.grid
                map_operand(linear, 1, functools.partial(simulated, grid=plan.grid))
    return student, weights
