"""Settle the decisions that the caller left to "auto"."""

from dataclasses import replace

from qcompile.ir.program import Program
from qcompile.passes.recipe import Decision, Method, Recipe


def presume(program: Program, recipe: Recipe, calibrated: bool) -> Recipe:
    if Decision.METHOD in recipe.undecided:
        recipe = replace(recipe, method=Method.GPTQ if calibrated else Method.RTN)
    return recipe


def decide(program: Program, recipe: Recipe) -> Recipe:
    return presume(program, recipe, bool(recipe.batches))
