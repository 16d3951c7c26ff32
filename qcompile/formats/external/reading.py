"""Open another tool's quantized checkpoint as a program. Its codes are taken over as they are, and read at binding."""

import functools
import gc
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

from qcompile.errors import QCompileError
from qcompile.formats.assets import Assets, json_bytes, read_json
from qcompile.formats.external import awq, bitsandbytes, compressed_tensors, gptq, hqq
from qcompile.formats.external.settings import Settings, UnsupportedError
from qcompile.formats.external.skeleton import Skeleton, Source, attach
from qcompile.formats.pretrained.carried import COMPUTED, is_computed, is_ignored, is_within_a_layer, report_assets
from qcompile.formats.pretrained.loading import quantization_of
from qcompile.formats.pretrained.source_files import folder_files
from qcompile.formats.pretrained.tensors import FLOATS, Tensors
from qcompile.ir.encodings import PackedWeight
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.nodes import constant_of, layer_name, layers_of, weight_of
from qcompile.ir.program import Constant, Program
from qcompile.passes.order import run_passes
from qcompile.passes.recipe import Recipe
from qcompile.passes.reorder_channels import reorder_channels
from qcompile.passes.totals import count_totals
from qcompile.report import Layer, Skip, some
from qcompile.system.memory import trim_heap
from qcompile.system.progress import progress

READERS: dict[str, ModuleType] = {
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "hqq": hqq,
    "bitsandbytes": bitsandbytes,
}
"""By `quant_method`. Each has `read(source)`, and `check(settings)`, which names a tensor of each packed layer."""

_OWN_SETTINGS = ("quantization_config", "compression_config")


def read(folder: Path, name: str | os.PathLike[str]) -> tuple[Program, Assets]:
    """Read the checkpoint in `folder`, which error messages call `name`."""
    try:
        with progress("Reading the checkpoint"):
            program, assets = _read(folder)
            gc.collect()  # what capture left in cycles
            run_passes(program, Recipe(), [reorder_channels])
            count_totals(program)
            gc.collect()
            trim_heap()
            return program, assets
    except UnsupportedError as error:
        remedy = "Quantize the float model with qcompile instead"
        raise QCompileError(f"The checkpoint {name} is not supported: {str(error).rstrip('.')}. {remedy}.") from None
    except QCompileError as error:
        remedy = "Download or save it again"
        raise QCompileError(f"The checkpoint {name} cannot be loaded: {str(error).rstrip('.')}. {remedy}.") from error


def _read(folder: Path) -> tuple[Program, Assets]:
    settings = Settings(quantization_of(folder) or {})
    reader = READERS[method := settings.one_of("quant_method", READERS)]
    mark = reader.check(settings)
    assets = _assets(folder)
    config = assets.config()
    skeleton = Skeleton(config, config.dtype if config.dtype in FLOATS else torch.float16)
    tensors = Tensors(folder, skeleton.own_name)
    skeleton.prove()
    program, sites = skeleton.program(floats := _float_parameters(skeleton, tensors, mark))
    layers: dict[str, QuantizedLayer] = reader.read(source := Source(settings, tensors, skeleton, sites))
    layers = {name: _checked(name, layer) for name, layer in layers.items()}
    for name in sites:
        holder = layers.get(_holder(skeleton, tensors, f"{name}.weight", mark).removesuffix(".weight"))
        if holder and holder.weight.format:  # itself, or the table that it is tied to
            layers[name] = replace(
                layers.get(name, QuantizedLayer(holder.weight)), weight=holder.weight, order=holder.order
            )
    unused = {name: floats[name] for name in skeleton.unused() if name in floats}
    assets = _with_leftovers(replace(assets, tensors=unused), source, mark)
    report_assets(program.report, assets)
    attach(program, layers)
    _report(program, method, layers)
    return program, assets


def _checked(name: str, layer: QuantizedLayer) -> QuantizedLayer:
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
    config = {key: x for key, x in read_json(folder / "config.json").items() if key not in _OWN_SETTINGS}
    if (folder / "generation_config.json").is_file():
        generation = read_json(folder / "generation_config.json")
    else:
        generation = {key: config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return folder_files(folder).updated(
        {"config.json": json_bytes(config), "generation_config.json": json_bytes(generation)}
    )


def _is_packed(tensors: Tensors, name: str, mark: str) -> bool:
    return name.endswith(".weight") and name.removesuffix("weight") + mark in tensors


def _holder(skeleton: Skeleton, tensors: Tensors, name: str, mark: str) -> str:
    """The name under which a parameter is stored. Tied parameters are often stored once."""
    names = [name, *skeleton.aliases.get(name, ())]
    return next((x for x in names if x in tensors or _is_packed(tensors, x, mark)), name)


def _float_parameters(skeleton: Skeleton, tensors: Tensors, mark: str) -> dict[str, Constant]:
    values: dict[str, Constant] = {}
    typed: dict[Constant, Constant] = {}
    holders = {name: _holder(skeleton, tensors, name, mark) for name in skeleton.state}
    floats = {name: holder for name, holder in holders.items() if not _is_packed(tensors, holder, mark)}
    if missing := [name for name, holder in floats.items() if holder not in tensors]:
        raise QCompileError(f"it lacks {some('tensor', missing)}")
    for name, holder in floats.items():
        like = skeleton.state[name]
        stored = tensors.take(holder, like.shape, FLOATS if like.is_floating_point() else ())
        twin = values.get(skeleton.aliases[name][0])
        is_copy = twin and twin is not typed.get(stored) and torch.equal(twin.load(), stored.load())
        value = Constant(replace(stored.type, dtype=like.dtype), functools.partial(_without_nan, holder, stored))
        values[name] = twin if twin and is_copy else typed.setdefault(stored, value)
    return values


def _without_nan(name: str, stored: Constant) -> torch.Tensor:
    if (value := stored.load()).numel() and value.max().isnan():
        raise QCompileError(f"The checkpoint's tensor {name} holds a NaN. Download it again.")
    return value


def _with_leftovers(assets: Assets, source: Source, mark: str) -> Assets:
    """Skip, carry or refuse each unread tensor. Older checkpoints hold computed buffers, and biases of zeros."""
    model, tensors, left = source.skeleton.model, source.tensors, source.tensors.left()
    packed = tuple(name.removesuffix(mark) for name in left if name.endswith(f".{mark}"))
    skipped, carried, unexpected = defaultdict[str, list[str]](list), dict[str, Constant](), list[str]()
    for name in left:
        layer, _, last = name.rpartition(".")
        if last == "bias" and f"{layer}.weight" in source.skeleton.state and not tensors.take(name).load().any():
            skipped["left out: they are zeros, on layers that have no bias"].append(name)
        elif is_computed(model, name):
            skipped[COMPUTED].append(name)
        elif name.startswith(packed) and is_ignored(model, name):
            skipped["left out: they are quantized layers that the model's class does not have"].append(name)
        elif name.startswith(packed) or is_within_a_layer(model, name):
            unexpected.append(name)
        else:
            carried[tensors.key(name)] = tensors.keep(name)
    if unexpected:
        raise QCompileError(f"it holds {some('tensor', unexpected)}, which {type(model).__name__} has no place for")
    skips = (Skip(some("tensor", names), why) for why, names in skipped.items())
    return replace(assets, tensors={**assets.tensors, **carried}).without(*skips)


def _report(program: Program, method: str, layers: Mapping[str, QuantizedLayer]) -> None:
    for name, node in {layer_name(node): node for node in layers_of(program)}.items():
        if (stored := constant_of(weight_of(node)).format) is None:
            program.report.skip(name, "the checkpoint holds it in float")
            continue
        shown = stored.describe() + (f", A{rounding.bits} per-token" if (rounding := layers[name].rounding) else "")
        program.report.layers.append(Layer(name, (stored.rows, stored.columns), shown, f"from {method}", None))
    for name, layer in layers.items():
        program.report.rotations["online"] += len(layer.before) + len(layer.after)
        if not all(isinstance(step, int) for step in layer.before + layer.after):
            program.report.skip(f"a fast transform for {name}", "its matrix is not Sylvester's, so it is multiplied")
