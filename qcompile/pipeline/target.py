"""`target=`: keep the options to what an export format can hold, by exporting dry runs before any other work.

The dry runs are of a short copy of the model's class, with one block of each kind and no weights. So they take about as
long for any depth, and need only the model's config.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from torch import nn

from qcompile.algorithms.gptq import ActOrder
from qcompile.errors import QCompileError, warn
from qcompile.formats.assets import Assets, is_tokenizer_file
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.recover import Template
from qcompile.formats.external.writing import Writer
from qcompile.frontend.calls import is_language_model
from qcompile.frontend.own_code.copies import origin_of
from qcompile.frontend.state import float_type, tensors_of
from qcompile.ir.nodes import layer_name
from qcompile.ir.program import SCALING, Constant, Program
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.passes.order import PLANNING_PASSES
from qcompile.passes.recipe import Context, Recipe, Rotation
from qcompile.pipeline import auto
from qcompile.pipeline.options import GROUP_ORDER, Options, default_scheme
from qcompile.report import Report, some
from qcompile.scheme import FLOAT_BITS
from qcompile.system.progress import progress

_RUN_WITH_THE_MODEL = frozenset({Rotation.R3.value, Rotation.R4.value, Rotation.ONLINE.value, GROUP_ORDER})


@dataclass(frozen=True)
class Fit:
    """A format that has accepted a model's class and the options."""

    target: Writer
    template: Template  # a short one
    is_calibrated: bool
    barred: Mapping[str, str] = field(default_factory=dict)  # steps of "auto" that the class cannot hold, and why
    adds_gains: bool = True

    @classmethod
    def of(cls, target: Writer, model: nn.Module, assets: Assets, options: Options, *, is_calibrated: bool) -> Self:
        """Refuse what the format cannot hold. No weight of the model is read."""
        target.require_language_model(is_language_model(model), assets)
        options = options.for_layers(x.removesuffix(".weight") for x, y in tensors_of(model).items() if y.ndim > 1)
        template = target.template(assets, float_type(model), _traits(options))
        if any(map(is_tokenizer_file, assets.files)):
            target.vocabulary(assets)
        elif target.name == "gguf":
            warn(
                "The model has no tokenizer, so its GGUF file can take only token ids. Pass tokenizer= to chat with it."
            )
        fit = cls(target, template, is_calibrated)
        with progress(f"Fitting the recipe to {target.name}"):
            options = fit._within(template.program, options, Report())
            fit._try(template.program, assets, replace(fixed := fit._recipe(options), adds_gains=False))
            # Scaling and R1 can give a norm a gain, or a layer a bias, that the class has no parameter for.
            scaled, rotated = replace(fixed, scale=True), replace(fixed, rotations=frozenset({Rotation.R1}))
            adds_gains = not fit._refusal(assets, scaled)
            trials = {SCALING: scaled} if options.method is None and not adds_gains else {}
            trials |= {Rotation.R1.value: rotated} if options.rotations is None else {}
            barred = {step: fit._refusal(assets, replace(x, adds_gains=adds_gains)) for step, x in trials.items()}
        return replace(fit, barred={step: why for step, why in barred.items() if why}, adds_gains=adds_gains)

    def _refusal(self, assets: Assets, recipe: Recipe) -> str | None:
        try:
            self._try(self.template.program, assets, recipe)
        except QCompileError as error:
            return str(error).partition(". ")[0]
        return None

    def constrain(self, model: nn.Module, program: Program, assets: Assets, options: Options) -> Options:
        """Narrow the options for the model's own graph, and refuse it if it is more than its class."""
        options = self._within(program, options, program.report)
        with progress(f"Fitting the recipe to {self.target.name}"):
            checkpoint = self._try(program, assets, self._recipe(options))
            if not origin_of(model, assets.config, program.dtype).attention:  # it has hooks, or other modules
                whole = self.target.template(assets, program.dtype)
                self.target.check(whole, program, _with_towers(whole, assets))
        self.target.warn(checkpoint, self.template.skeleton)
        for skip in checkpoint.left_out:
            program.report.skip(f"exporting {skip.what}", skip.why)
        for step in (step for step in self.barred if step not in options.barred):
            program.report.skip(step, self.barred[step])
        return replace(options, barred=options.barred | self.barred.keys())

    def _within(self, program: Program, options: Options, report: Report) -> Options:
        target, skeleton = self.target, self.template.skeleton
        if target.limits:
            options = _within(target.name, target.limits, program, options)
        if skeleton.unused():  # see `formats.pretrained.carried`
            options = replace(options, barred=options.barred | {Rotation.R1.value})
        has_experts, scheme = any(site.experts for site in self.template.sites.values()), options.scheme
        is_default = scheme and replace(scheme, head_bits="auto") == default_scheme(target.name)
        if scheme and is_default and has_experts and target.limits and target.limits.symmetric_experts:
            report.skip("zero points", "transformers takes none in experts, so the default scheme is symmetric")
            options = replace(options, scheme=replace(scheme, symmetric=True))
        exceptions, reasons = dict(options.exceptions), dict[str, list[str]]()
        for layer, other, why in target.exceptions(self.template, options.scheme) if options.scheme else ():
            for name in (name for name in skeleton.with_repeats(layer) if name not in options.exceptions):
                exceptions[name] = other
                reasons.setdefault(why, []).append(name)
        for why, names in reasons.items():
            report.skip(f"the scheme for {some('layer', names)}", why)
        return replace(options, exceptions=exceptions, adds_gains=self.adds_gains)

    def _recipe(self, options: Options) -> Recipe:
        """The recipe with all that was asked for, and no scaling that "auto" would choose."""
        unscaled = replace(options, barred=options.barred | {SCALING})
        return auto.starting_recipe(unscaled, Context(is_dry=True), calibrated=self.is_calibrated, has_cache=True)

    def _try(self, program: Program, assets: Assets, recipe: Recipe) -> Checkpoint:
        """Convert a dry run of `recipe` to the format, which raises if the format cannot hold it."""
        plan = program.copy()
        for step in PLANNING_PASSES:
            step(plan, recipe)
        return self.target.checkpoint(self.template, plan, _with_towers(self.template, assets))


def _traits(options: Options) -> dict[str, Hashable]:
    """Tell each layer with a scheme of its own by all such in its module, since some must match their siblings."""
    modules: dict[str, list[Hashable]] = {}
    for name, scheme in options.exceptions.items():
        module, _, last = name.rpartition(".")
        modules.setdefault(module, []).append((last, scheme))
    return {name: frozenset(modules[name.rpartition(".")[0]]) for name in options.exceptions}


def own_parameters(template: Template, program: Program, originals: Mapping[str, Constant]) -> dict[str, Constant]:
    """The float parameters under which the model's own code computes what its quantized graph does.

    For a format, scales and R2 fold into other layers. So that code cannot keep the original's gains and biases.
    """
    unused, skeleton, found = _with_towers(template, Assets()).tensors, template.skeleton, {}
    for name, x in template.checkpoint(program, unused).floats.items():
        if unused.keys().isdisjoint(skeleton.aliases[name]):
            dtype = originals[name].type.dtype  # that code may not mix types
            found[name] = x if x.type.dtype == dtype else replace(x, type=replace(x.type, dtype=dtype))
    return found


def _with_towers(template: Template, assets: Assets) -> Assets:
    """Add stand-ins for the parameters that the graph does not read, whose values no dry run needs."""
    unused = {name: Constant.of(template.skeleton.state[name]) for name in template.skeleton.unused()}
    return replace(assets, tensors={**unused, **assets.tensors})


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
