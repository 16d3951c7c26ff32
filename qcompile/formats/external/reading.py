"""Open another tool's quantized checkpoint as a program. Its codes are kept as they are, and read on demand."""

import functools
import gc
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from qcompile.errors import QCompileError
from qcompile.formats.assets import Assets, json_bytes, read_json
from qcompile.formats.external import READERS, import_class
from qcompile.formats.external.checkpoint import Checkpoint
from qcompile.formats.external.experts import bias_of, site_of, split_in_graph, stacked, stacked_floats
from qcompile.formats.external.names import Piece
from qcompile.formats.external.settings import Settings, UnsupportedError
from qcompile.formats.external.sites import Site
from qcompile.formats.external.skeleton import Skeleton, attach
from qcompile.formats.external.towers import refuse_output_transforms, with_own_code
from qcompile.formats.external.unstacking import convert_floats, unstack
from qcompile.formats.pretrained.carried import COMPUTED, is_computed, is_ignored, is_within_a_layer, report_assets
from qcompile.formats.pretrained.loading import quantization_of
from qcompile.formats.pretrained.source_files import folder_files
from qcompile.formats.pretrained.tensors import FLOATS, Tensors
from qcompile.formats.pretrained.tokenizer_files import with_processor_classes
from qcompile.ir.basis import Basis
from qcompile.ir.encodings import PackedWeight
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import layer_name, layers_of, weight_of
from qcompile.ir.program import Constant, Program, constant_of, copy_graph
from qcompile.ir.split_model import SplitModel
from qcompile.passes.order import run_passes
from qcompile.passes.recipe import Recipe
from qcompile.passes.reorder_channels import reorder_channels
from qcompile.passes.totals import count_totals
from qcompile.report import OUTPUT_ERROR, Layer, Skip, some
from qcompile.system.memory import trim_heap
from qcompile.system.progress import progress

_OWN_SETTINGS = ("quantization_config", "compression_config")
# The tensors with which other tools round activations and the KV cache by scales that calibration has fixed.
_STATIC = re.compile(r"\.((input|output|[qkv]|kv|prob)_(global_)?(scale|zero_point)|\w*activation_scale|qscale_act)$")


def read(folder: Path, name: str | os.PathLike[str]) -> tuple[Program | SplitModel, Assets]:
    """Read the checkpoint in `folder`, which error messages call `name`."""
    with reading(name):
        settings = Settings(quantization_of(folder) or {})
        method = settings.one_of("quant_method", READERS)
        return import_class(READERS[method])(folder, settings).read(method)


@contextmanager
def reading(name: str | os.PathLike[str]) -> Iterator[None]:
    """Give any error of the block as the reason why a checkpoint is refused. Afterwards, free what capture left."""
    try:
        with progress("Reading the checkpoint"):
            yield
        gc.collect()
        trim_heap()
    except UnsupportedError as error:
        remedy = "Quantize the float model with qcompile instead"
        raise QCompileError(f"The checkpoint {name} is not supported: {str(error).rstrip('.')}. {remedy}.") from None
    except QCompileError as error:
        remedy = "Download or save it again"
        raise QCompileError(f"The checkpoint {name} cannot be loaded: {str(error).rstrip('.')}. {remedy}.") from error


def finished(program: Program, method: str, layers: Mapping[str, QuantizedLayer], *, folds: bool = True) -> Program:
    """Put a checkpoint's layers into its canonical program. `method` is the format's name, for the report.

    With `folds`, a permutation may move into the layer before.
    """
    attach(program, layers)
    _report(program, method, layers)
    gc.collect()  # what capture left in cycles
    run_passes(program, Recipe(self_contained=not folds), [reorder_channels])
    count_totals(program)
    program.graph = copy_graph(program.graph)  # a graph remembers its erased nodes
    return program


class Reader(ABC):
    """Reads one checkpoint. A format's subclass says how a quantized layer is stored."""

    marker: str  # a layer is quantized if the checkpoint has the tensor `{layer}.{marker}`
    halves_experts = False  # see `Names.cuts`. Its writers began that with transformers 5

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.settings, self._in_float = settings, list[Skip]()
        self.check_settings()
        self._assets = _assets(folder)
        config = self._assets.config()
        self.skeleton = Skeleton(config, config.dtype if config.dtype in FLOATS else torch.float16)
        self.tensors = Tensors(folder, self.skeleton.own_name)
        self._cuts = self._find_pieces()
        self.skeleton.prove()
        self._stacked: dict[str, Constant] = {}  # float stacks, once the graph has shown which way they are turned
        self._floats = self._float_parameters()
        self._program, self._sites = self.skeleton.program(self._floats)
        for stack in self._cuts.keys() - self._sites.keys():
            raise UnsupportedError(f"it stores {stack} as experts, but the model does not multiply by them as they are")
        pieces = {x.name: site_of(x, self._sites[stack]) for stack, cut in self._cuts.items() for x in cut}
        self.sites = {name: site for name, site in self._sites.items() if name not in self._cuts} | pieces

    @abstractmethod
    def check_settings(self) -> None:
        """Raise `UnsupportedError` for a variant of the format that is not read. Only `self.settings` is set so far."""

    @abstractmethod
    def layer(self, name: str, site: Site) -> QuantizedLayer:
        """Take one quantized layer from `self.tensors`."""

    def leave_in_float(self, what: str, why: str) -> None:
        """Report that the checkpoint asks for activations or a cache to be rounded, and that they will not be."""
        self._in_float.append(Skip(f"rounding {what}", f"left in float: {why}"))

    def layers(self) -> dict[str, QuantizedLayer]:
        """Take all the quantized layers. Override this to add transforms that run with the model."""
        return {name: self.layer(name, site) for name, site in self.sites.items() if self.is_packed(name)}

    def float_layer(self, name: str) -> QuantizedLayer:
        """A layer that keeps its float weight, to add a transform to."""
        if (site := self.sites[name]).stack:
            return QuantizedLayer(self._take_float(site.parameter, (site.rows, site.columns)))
        weight = self._floats[site.parameter]
        return QuantizedLayer(weight.transposed if site.is_transposed else weight)

    def read(self, method: str) -> tuple[Program | SplitModel, Assets]:
        """Put the layers into the model's graph. `method` is the format's name, for the report."""
        program, skeleton = self._program, self.skeleton
        layers = {name: with_finite_scales(name, layer) for name, layer in self._joined(self.layers()).items()}
        for name, site in self._sites.items():
            holder = layers.get(self._holder(site.parameter).removesuffix(".weight"))
            if holder and holder.weight.format:  # itself, or the table that it is tied to
                layer = layers.get(name, QuantizedLayer(holder.weight))
                layers[name] = replace(layer, weight=holder.weight, order=holder.order)
        assets = self._with_leftovers()
        report_assets(program, assets)
        for skip in self._in_float:
            program.report.skip(skip.what, skip.why)
        finished(program, method, layers, folds=not skeleton.has_towers)
        if not skeleton.has_towers:
            return program, assets
        _report_towers(program, method, self._sites, layers)
        whole = {name: layer for name, layer in layers.items() if name in self._sites}
        count_totals(model := with_own_code(program, Checkpoint(whole, self._floats, self._sites), skeleton))
        return model, with_processor_classes(assets)

    def _find_pieces(self) -> dict[str, list[Piece]]:
        """Find how each stack is cut into pieces, if it is. All other float tensors then get the model's shapes."""
        skeleton, tensors, cuts = self.skeleton, self.tensors, {}
        is_older = str(self._assets.json("config.json").get("transformers_version")).startswith("4.")
        in_halves = self.halves_experts and not is_older
        for stack in (name.removesuffix(".weight") for name in skeleton.state):
            if skeleton.cuts(stack) and f"{stack}.{self.marker}" in tensors:
                unstack(tensors, skeleton, stack)
            for cut in skeleton.cuts(stack, in_halves=in_halves)[::-1]:
                if any(f"{piece.name}.weight" in tensors or self.is_packed(piece.name) for piece in cut):
                    cuts[stack] = cut
        layers = {key: key.rpartition(".")[0] for key in tensors.left() if not self.is_packed(key)}
        floats = [key for key, layer in layers.items() if not (skeleton.piece(layer) or self.is_packed(layer))]
        convert_floats(tensors, skeleton, floats)
        return cuts

    def _joined(self, layers: dict[str, QuantizedLayer]) -> dict[str, QuantizedLayer]:
        """Replace the pieces among the layers by their stacks."""
        report, dtype = self._program.report, self.skeleton.dtype
        for stack, cut in self._cuts.items():
            is_plain, site = layers.keys().isdisjoint(piece.name for piece in cut), self._sites[stack]
            pieces = {
                piece: layers.pop(piece.name) if piece.name in layers else self.float_layer(piece.name) for piece in cut
            }
            if layer := stacked(pieces):
                layers[stack] = layer
                if layer.has_expert_orders:
                    report.skip(f"fusing the g_idx of {stack}", "each expert has its own, which is slower than none")
                continue
            weight = stacked_floats({piece: replace(x.weight, load=x.folded) for piece, x in pieces.items()}, dtype)
            self._stacked[site.parameter] = weight = weight.transposed if site.is_transposed else weight
            if is_plain:
                continue
            layers |= (parts := split_in_graph(self._program, pieces))
            why = f"its matrices differ in their scheme or g_idx, so it runs as {len(parts)} stacks, which is slower"
            if self.skeleton.has_towers:
                refuse_output_transforms({piece.name: layer for piece, layer in pieces.items()})
                self._floats[site.parameter], why = weight, f"{why}. The model's own code holds it in float"
            report.skip(f"one kernel for {stack}", why)
        return layers

    def is_packed(self, layer: str) -> bool:
        """Whether the checkpoint holds a quantized layer of this name."""
        return f"{layer}.{self.marker}" in self.tensors

    def _is_packed(self, parameter: str) -> bool:
        layer = parameter.removesuffix(".weight")
        names = [piece.name for piece in self._cuts.get(layer, ())] or [layer]
        return self.skeleton.state[parameter].ndim > 1 and any(map(self.is_packed, names))

    def _holder(self, name: str) -> str:
        """The name under which a parameter is stored. Tied parameters are often stored once."""
        names = [name, *self.skeleton.aliases.get(name, ())]
        return next((x for x in names if x in self.tensors or self._is_packed(x)), name)

    def _float_parameters(self) -> dict[str, Constant]:
        """Take every parameter that is not quantized. Tied ones that hold equal values become one constant."""
        values: dict[str, Constant] = {}
        typed: dict[Constant, Constant] = {}
        holders = {name: self._holder(name) for name in self.skeleton.state}
        floats = {name: holder for name, holder in holders.items() if not self._is_packed(holder)}
        for stack, cut in self._cuts.items():
            if floats.pop(name := self.skeleton.parameter_of(stack), None):
                stack_type = Constant.of(self.skeleton.state[name]).type
                values[name] = Constant(stack_type, functools.partial(_load_later, self._stacked, name))
            if (name := bias_of(stack)) in floats and name not in self.tensors:
                like = self.skeleton.state[name]
                del floats[name]
                biases = {x: self._take_float(f"{x.name}.bias", (like.shape[1] // x.roles,)) for x in cut}
                values[name] = stacked_floats(biases, like.dtype)
        if missing := [name for name, holder in floats.items() if holder not in self.tensors]:
            raise QCompileError(f"it lacks {some('tensor', missing)}")
        for name, holder in floats.items():
            like = self.skeleton.state[name]
            stored = self.tensors.take(holder, like.shape, FLOATS if like.is_floating_point() else ())
            twin = values.get(self.skeleton.aliases[name][0])
            is_copy = twin and twin is not typed.get(stored) and torch.equal(twin.load(), stored.load())
            load, basis = functools.partial(_without_nan, holder, stored), Basis() if like.ndim == 2 else None
            value = Constant(replace(stored.type, dtype=like.dtype), load, basis=basis)
            values[name] = twin if twin and is_copy else typed.setdefault(stored, value)
        return values

    def _take_float(self, name: str, shape: tuple[int, ...]) -> Constant:
        stored = self.tensors.take(name, shape, FLOATS)
        return replace(stored, load=functools.partial(_without_nan, name, stored))

    def _with_leftovers(self) -> Assets:
        """Skip, carry or refuse each unread tensor. Older checkpoints hold computed buffers, and biases of zeros."""
        model, tensors, left = self.skeleton.model, self.tensors, self.tensors.left()
        packed = tuple(name.removesuffix(self.marker) for name in left if name.endswith(f".{self.marker}"))
        unused = [] if self.skeleton.has_towers else self.skeleton.unused()
        carried = {name: self._floats[name] for name in unused if name in self._floats}
        skipped, unexpected = defaultdict[str, list[str]](list), list[str]()
        for name in left:
            layer, _, last = name.rpartition(".")
            is_layer = layer in self.sites or f"{layer}.weight" in self.skeleton.state
            if last == "bias" and is_layer and not tensors.take(name).load().any():
                skipped["left out: they are zeros, on layers that have no bias"].append(name)
            elif not tensors.take(name).numel:
                skipped["left out: they are empty"].append(name)
            elif is_computed(model, name):
                skipped[COMPUTED].append(name)
            elif _STATIC.search(name):
                skipped["left out: they are static scales. What they would round stays in float"].append(name)
            elif name.startswith(packed) and is_ignored(model, name):
                skipped["left out: they are quantized layers that the model's class does not have"].append(name)
            elif name.startswith(packed) or is_within_a_layer(model, name):
                unexpected.append(name)
            else:
                carried[tensors.file_keys[name]] = tensors.keep(name)
        if unexpected:
            raise QCompileError(f"it holds {some('tensor', unexpected)}, which {type(model).__name__} has no place for")
        skips = (Skip(some("tensor", names), why) for why, names in skipped.items())
        return replace(self._assets, tensors=carried).with_skips(*skips)


def with_finite_scales(name: str, layer: QuantizedLayer) -> QuantizedLayer:
    """Make a layer refuse scales and zero points that are not finite, when they are read."""

    def load() -> PackedWeight:
        trim_heap()
        weight = layer.weight.load()
        if not all(x.isfinite().all() for x in weight.tensors.values() if x.is_floating_point()):
            raise QCompileError(
                f"The checkpoint's layer {name} has a scale or zero point that is not finite. Download it again."
            )
        return weight

    return replace(layer, weight=replace(layer.weight, load=load)) if layer.weight.format else layer


def _assets(folder: Path) -> Assets:
    """Read the checkpoint's other files, with the config as the float model had it."""
    config = {key: x for key, x in read_json(folder / "config.json").items() if key not in _OWN_SETTINGS}
    if (folder / "generation_config.json").is_file():
        generation = read_json(folder / "generation_config.json")
    else:
        generation = {key: config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    configs = {"config.json": json_bytes(config), "generation_config.json": json_bytes(generation)}
    return folder_files(folder).updated(configs)


def _without_nan(name: str, stored: Constant) -> torch.Tensor:
    if (value := stored.load()).numel() and value.max().isnan():
        raise QCompileError(f"The checkpoint's tensor {name} holds a NaN. Download it again.")
    return value


def _load_later(values: Mapping[str, Constant], name: str) -> torch.Tensor:
    return values[name].load()


def _report_towers(
    program: Program, method: str, sites: Mapping[str, Site], layers: Mapping[str, QuantizedLayer]
) -> None:
    packed = {name: layer for name, layer in layers.items() if layer.weight.format}
    towers = [name for name, site in sites.items() if site.is_tower]
    program.report.layers += [_entry(name, packed[name], method) for name in towers if name in packed]
    if floats := [name for name in towers if name not in packed]:
        program.report.skip(some("layer", floats), "the checkpoint holds them in float")


def _entry(name: str, layer: QuantizedLayer, method: str) -> Layer:
    stored, rounding = layer.weight.format, layer.rounding
    assert stored
    shown = stored.describe() + (f", {rounding.describe(stored.columns)}" if rounding else "")
    return Layer(name, (stored.rows, stored.columns), shown, f"from {method}", None)


def _report(program: Program, method: str, layers: Mapping[str, QuantizedLayer]) -> None:
    program.report.skip(OUTPUT_ERROR, "the original is not at hand. `qcompile eval --original MODEL` measures it")
    for name, node in {layer_name(node): node for node in layers_of(program)}.items():
        if constant_of(weight_of(node)).format:
            program.report.layers.append(_entry(name, layers[name], method))
        else:
            program.report.skip(name, "the checkpoint holds it in float")
    for name, layer in layers.items():
        for _ in layer.before + layer.after:
            program.record("online")
        if not all(isinstance(step, int) for step in layer.before + layer.after):
            program.report.skip(f"a fast transform for {name}", "its matrix is not Sylvester's, so it is multiplied")
