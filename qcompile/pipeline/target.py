"""`target=`: keep the options to what an export format can hold, by exporting a dry run before any calibration."""

from dataclasses import replace

from qcompile.algorithms.gptq import ActOrder
from qcompile.errors import QCompileError, warn
from qcompile.formats.assets import Assets, is_tokenizer_file
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.recover import Template
from qcompile.formats.external.writing import Writer
from qcompile.ir.nodes import layer_name
from qcompile.ir.program import SCALING, Program
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.passes.order import PLANNING_PASSES
from qcompile.passes.recipe import Context, Method, Recipe, Rotation
from qcompile.pipeline import auto
from qcompile.pipeline.options import GROUP_ORDER, Options
from qcompile.scheme import FLOAT_BITS
from qcompile.system.progress import progress

_RUN_WITH_THE_MODEL = frozenset({Rotation.R3.value, Rotation.R4.value, Rotation.ONLINE.value, GROUP_ORDER})


def constrain(target: Writer, program: Program, assets: Assets, options: Options, calibrated: bool) -> Options:
    if limits := target.limits:
        options = _within(target.name, limits, program, options)
    template = target.template(program, assets)
    for name, scheme, why in target.exceptions(template, options.scheme) if options.scheme else ():
        if name not in options.exceptions:
            program.report.skip(f"the scheme for {name}", why)
            options = replace(options, exceptions={**options.exceptions, name: scheme})
    if any(map(is_tokenizer_file, assets.files)):
        target.vocabulary(assets)
    elif target.name == "gguf":
        warn("The model has no tokenizer, so its GGUF file can take only token ids. Pass tokenizer= to chat with it.")
    with progress(f"Fitting the recipe to {target.name}"):
        unscaled = replace(options, barred=options.barred | {SCALING})
        fixed = auto.starting_recipe(unscaled, Context(), calibrated=calibrated, has_cache=True)
        checkpoint = _try(target, template, program, assets, fixed)
        target.warn(checkpoint, template.skeleton)
        for skip in checkpoint.left_out:
            program.report.skip(f"exporting {skip.what}", skip.why)
        # These two can give a norm a gain, or a layer a bias, that the class has no parameter for.
        optional = {
            SCALING: (options.method, replace(fixed, scale=True)),
            Rotation.R1.value: (options.rotations, replace(fixed, rotations=frozenset({Rotation.R1}))),
        }
        for step, (asked, trial) in optional.items():
            try:
                if asked is None and step not in options.barred:
                    _try(target, template, program, assets, trial)
            except QCompileError as error:
                program.report.skip(step, str(error).partition(". ")[0])
                options = replace(options, barred=options.barred | {step})
    return options


def _within(name: str, limits: Limits, program: Program, options: Options) -> Options:
    if options.act_order is ActOrder.GROUP and not limits.g_idx:
        raise QCompileError(f"The format {name!r} has no g_idx, which act_order='group' needs. Use act_order='static'.")
    if options.act_order is ActOrder.GROUP and options.activation_bits < FLOAT_BITS:
        raise QCompileError(f"No reader of {name!r} runs a g_idx with rounded activations. Use act_order='static'.")
    if options.scheme and not limits.packs_tables:
        if options.scheme.head_bits not in ("auto", FLOAT_BITS):
            raise QCompileError(f"The format {name!r} keeps tables and the head in float. Use head_bits={FLOAT_BITS}.")
        options = replace(options, scheme=replace(options.scheme, head_bits=FLOAT_BITS))
    if options.scheme and options.scheme.head_bits == "auto":  # no format holds a tiered table
        options = replace(options, scheme=replace(options.scheme, head_bits=8))
    for table in () if limits.packs_tables else sorted(map(layer_name, tables_and_heads(program))):
        if options.exceptions.get(table):
            raise QCompileError(f"The format {name!r} keeps {table} in float. Make overrides leave it out.")
    return replace(
        options,
        barred=options.barred | _RUN_WITH_THE_MODEL,
        scale_dtype=limits.scale_dtype or program.dtype,
        positive_scales=limits.positive_scales,
    )


def _try(target: Writer, template: Template, program: Program, assets: Assets, recipe: Recipe) -> Checkpoint:
    """Convert a dry run of `recipe` to the format, which raises if the format cannot hold it."""
    plan = program.copy()
    quick = replace(recipe, method=Method.RTN) if recipe.method is Method.AWQ else recipe  # which skips its search
    for step in PLANNING_PASSES:
        step(plan, quick)
    return target.checkpoint(template, plan, assets)
