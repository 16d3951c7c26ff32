"""Narrow the options for a model that runs its own code."""

from dataclasses import replace

from qcompile.errors import warn
from qcompile.passes.recipe import Rotation
from qcompile.pipeline.options import Options
from qcompile.report import Report
from qcompile.scheme import FLOAT_BITS


def self_contained(options: Options, report: Report, has_cache: bool) -> Options:
    """Drop the steps that reach from one layer to another, or into a cache that the model's own code keeps."""
    why = "the model's own code must see its own values: each layer rotates, scales and permutes its input as it runs"
    report.skip("R1, and folding R2, scales and permutations", why)
    options, rotations = replace(options, self_contained=True), options.rotations or frozenset()
    if Rotation.R1 in rotations:
        options = replace(options, rotations=rotations | {Rotation.ONLINE}).without(Rotation.R1)
    if has_cache:  # which is then qcompile's
        return options
    if Rotation.R3 in rotations or options.kv_bits < FLOAT_BITS:
        report.skip("kv_bits and R3", "the model keeps its own cache")
    if options.scheme and options.kv_bits < FLOAT_BITS:
        warn("kv_bits has no effect on a model that keeps its own cache.")
        options = replace(options, scheme=replace(options.scheme, kv_bits=FLOAT_BITS))
    return options.without(Rotation.R3)
