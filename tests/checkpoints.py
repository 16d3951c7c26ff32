"""Checkpoints on disk, for the tests of the formats."""

import json
import shutil
from unittest import mock

import torch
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
