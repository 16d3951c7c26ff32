"""Small programs to save, and the means to edit a saved one as another writer of the format might."""

import hashlib
import json

import torch
from graphs import capture_language_model
from models import VOCABULARY, language_model
from torch import nn

from qcompile.ir.encodings import IntEncoding, TableEncoding, Zero
from qcompile.ir.nodes import args_of, insert_constant, is_layer, remove_dead, rewrite, weight_of
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import Constant, constant_of
from qcompile.report import Choice, Layer


def random_weight(rows, columns, seed):
    """A packed weight whose bits, groups, zeros and table all vary with the seed."""
    generator = torch.Generator().manual_seed(seed)
    bits, group = seed % 8 + 1, (16, 38, columns)[seed % 3]
    groups = (rows, -(-columns // group))
    codes = torch.randint(2**bits, (rows, columns), generator=generator)
    scales = (torch.rand(groups, generator=generator) * 0.3 / 2**bits).to((torch.float16, torch.bfloat16)[seed % 2])
    zeros = torch.randint(2**bits, groups, generator=generator)
    zero = (Zero.INTEGER, Zero.FLOAT, Zero.IMPLIED, Zero.IMPLIED)[seed % 4]
    fields = rows, columns, bits, min(group, columns), zero, scales.dtype
    if seed % 4 == 3:
        levels = torch.randn(2**bits, generator=generator)
        return TableEncoding(*fields, levels=tuple(levels.tolist())).pack(codes, scales)
    return IntEncoding(*fields).pack(codes, scales, zeros + 0.25 if zero is Zero.FLOAT else zeros)


def packed_llama():
    """A captured model whose layers hold every kind of packed weight, with one table tied to the head."""
    captured = capture_language_model(language_model(num_hidden_layers=1))
    program, packed = captured.program, {}
    for seed, node in enumerate(list(filter(is_layer, program.graph.nodes))):
        source = weight_of(node)
        rows, columns = constant_of(source).type.shape
        constant = packed.setdefault(constant_of(source), Constant.of(random_weight(rows, columns, seed)))
        weight = insert_constant(node, source.meta["name"], constant)
        if node.target is aten.embedding.default:
            rewrite(node, qc.embedding.default, node.args[1], weight, torch.float32)
        else:
            order = insert_constant(node, "order", Constant.of(torch.arange(columns).flip(0).int()))
            rewrite(node, qc.linear.default, node.args[0], weight, args_of(node)[2], order)
    remove_dead(program.graph)
    program.report.layers.append(Layer("lm_head", (VOCABULARY, 48), "W4 g16 asym", "rtn", 0.125, "cpp"))
    program.report.choices.append(Choice("R1", True, "it helps", 0.5, 0.25))
    program.report.skip("R4", "not asked for")
    return captured


class Function(nn.Module):
    """A module from a function of `(self, x)` and the tensors that it uses."""

    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.function(self, x)


def sign(folder, change=lambda manifest: None):
    """Write the manifest anew, from the format's description alone."""
    manifest = json.loads((folder / "qcompile.json").read_text())
    for file in manifest["files"]:
        content = (folder / file["name"]).read_bytes()
        file.update(bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
    manifest["sha256"] = "0" * 64
    change(manifest)
    text = json.dumps(manifest)
    (folder / "qcompile.json").write_text(text.replace("0" * 64, hashlib.sha256(text.encode()).hexdigest(), 1))


def edit(folder, name, change):
    """Change a JSON file, and keep the checksums right."""
    data = json.loads((folder / name).read_text())
    change(data)
    (folder / name).write_text(json.dumps(data))
    sign(folder)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
