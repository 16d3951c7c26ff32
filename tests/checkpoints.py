"""Checkpoints on disk, for the tests of the formats."""

import json
import shutil
import zlib
from unittest import mock

import torch
import transformers
from models import language_model
from safetensors.torch import load_file, save_file
from tokenizer import tiny_tokenizer

from qcompile.formats.external import reading
from qcompile.formats.external.recover import _stored_layer
from qcompile.ir.nodes import is_layer, layer_name

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
DOWN, UP, QUERY = (f"model.layers.0.{name}_proj" for name in ("mlp.down", "mlp.up", "self_attn.q"))


def small_model(family="llama", **changes):
    return language_model(family, **SIZES | changes)


def saved(model, folder, **settings):
    model.save_pretrained(folder, **settings)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def edited(folder, copy, tensors=None, config=None):
    """A copy whose tensors and `quantization_config` the two functions have changed in place."""
    shutil.copytree(folder, copy)
    if tensors:
        tensors(content := load_file(folder / "model.safetensors"))
        save_file({name: x.contiguous() for name, x in content.items()}, copy / "model.safetensors")
    if config:
        content = json.loads((folder / "config.json").read_text())
        config(content.setdefault("quantization_config", {}))
        (copy / "config.json").write_text(json.dumps(content))
    return copy


def read_weights(folder):
    """Each packed layer as qcompile reads it, in float32 and in the checkpoint's own order."""
    with mock.patch.object(reading, "reorder_channels", lambda program, recipe: None):
        program, _ = reading.read(folder, folder)
    layers = {layer_name(node): _stored_layer(node) for node in program.graph.nodes if is_layer(node)}
    return {name: layer.folded() for name, layer in layers.items() if layer.weight.format}


def assert_one_rounding(ours, theirs, dtype):
    assert ours.keys() == theirs.keys() and ours
    for name, weight in ours.items():
        torch.testing.assert_close(weight, theirs[name].float(), rtol=torch.finfo(dtype).eps, atol=1e-7)


def with_weights(model, weights):
    """The float model that these weights of its linears make."""
    with torch.no_grad():
        for name, weight in weights.items():
            model.get_submodule(name).weight = torch.nn.Parameter(weight.to(model.dtype))
    return model.requires_grad_(False)


def gptq_tensors(name, rows, columns, bits=4, order_seed=None):
    """A random layer in GPTQ's version 2, in groups of 16, and the float weight that it stands for."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    codes, zeros = (torch.randint(2**bits, (x, rows), generator=generator) for x in (columns, columns // 16))
    scales = (torch.rand(zeros.shape, generator=generator) + 1).div(2**bits * columns**0.5).half()
    groups = torch.arange(columns) // 16
    if order_seed is not None:
        groups = groups[torch.randperm(columns, generator=generator.manual_seed(order_seed))]

    def words(x):
        return (x.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()

    parts = {"qweight": words(codes.T).T, "qzeros": words(zeros), "scales": scales, "g_idx": groups.int()}
    weight = ((codes - zeros[groups]) * scales[groups].float()).T
    return {f"{name}.{part}": x.contiguous() for part, x in parts.items()}, weight


def as_gptq(folder, tensors, **settings):
    """Make a saved float model's folder a checkpoint of these tensors."""
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    quantization = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 16, "sym": False}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization | settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_transformers(folder, auto_class=transformers.AutoModelForCausalLM):
    model, loading = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model.requires_grad_(False)
