"""Decode and prefill speed of models with trellis weights, beside models with integer weights of equal bytes.

    python benchmarks/cpu_trellis.py [--artifact TRELLIS [INTEGERS]]... [--shapes 135m 1b] [--bits 3 4 5]

An artifact with no second folder is compared with its own weights, rounded to integers of the same bits and groups with
no zero points. Those take exactly the same bytes. The shapes are Llamas with random codes, a Hadamard transform before
each linear, and a tied integer head with one more bit. With no arguments, both shapes run.

The two models take turns within each round. A ratio is the median over the rounds, and so is a rate. The exit status
is 1 if a ratio misses its bar.
"""

import argparse
import statistics
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from cpu_models import LLAMA_1B, Work, generate_rate

import qcompile
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.toolchain import chosen_isa
from qcompile.formats import artifact
from qcompile.formats.assets import Assets
from qcompile.frontend.capture import capture_empty_language_model
from qcompile.ir.encodings import GroupedEncoding, IntEncoding, PackedWeight, TrellisEncoding, Zero
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import layers_of, weight_of
from qcompile.ir.program import Constant, Program, constant_of
from qcompile.passes.canonicalize import canonicalize
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.runtime.bind import machine_for

SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
SMOL |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}
SHAPES = {"135m": SMOL, "1b": LLAMA_1B}
Source = tuple[Program, Assets]


def weightless(shape: str, **changes: int) -> Source:
    """A Llama whose matrices are never written or read, so they take no time and no memory."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPES[shape] | changes))
    model.to_empty(device="cpu").eval().tie_weights()
    for vector in (x for x in (*model.parameters(), *model.buffers()) if x.ndim == 1):
        vector.data.fill_(1)
    canonicalize(program := capture_empty_language_model(model))
    return program, Assets.of(model)


def random_weight(form: GroupedEncoding) -> PackedWeight:
    rows, row_bytes = form.tensor_types()["codes"][0]
    codes = torch.empty(rows * row_bytes // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
    scales = torch.randn(rows, form.groups).sign() / form.implied_zero / form.columns**0.5
    return form.with_codes(codes.view(rows, row_bytes), scales)


def with_random_codes(source: Source, kind: type[GroupedEncoding], bits: int, group_size: int) -> Source:
    program, weights, layers = source[0].copy(), {}, {}
    tables = tables_and_heads(program)
    for node in layers_of(program):
        rows, columns = (old := constant_of(weight_of(node))).type.shape
        encoding, width = (IntEncoding, bits + 1) if node in tables else (kind, bits)
        form = encoding(rows, columns, width, group_size or columns, Zero.IMPLIED)
        weight = weights.setdefault(old, Constant(old.type, partial(random_weight, form), form))
        layers[node] = QuantizedLayer(weight, before=() if node in tables else (64,))
    install(program, layers)
    return program, source[1]


def in_integers(source: Source) -> Source:
    program, rounded = source[0].copy(), {}
    for weight in program.constants():
        if isinstance(form := weight.format, TrellisEncoding):
            grid = Grid(form.bits, form.group_size, symmetric=True)
            rounded[weight] = Constant.of(rtn(weight.float(), grid), weight.type.dtype)
    if not rounded:
        sys.exit("The artifact has no trellis weights.")
    program.replace_constants(rounded)
    return program, source[1]


def compare(title: str, sources: list[Source], options: argparse.Namespace) -> bool:
    """Print a line for the trellis model and the integer one, and tell whether the ratios meet their bars."""
    models = [qcompile.CompiledModel(*source, machine_for("cpu", "cpp", False)) for source in sources]
    sizes = (sum(constant.nbytes for constant in program.constants()) / 1e6 for program, _ in sources)
    cells, passes = [title, "{:.1f}, {:.1f}".format(*sizes)], True
    with warnings.catch_warnings(action="error", category=qcompile.QCompileWarning):  # a slow path warns
        for model in models:
            generate_rate(model, Work(16, 4))
    prefill_bar = 0.85 if chosen_isa() is Isa.AVX512_VNNI else 0.7
    for work, bar in (Work(1, options.tokens), 0.9), (Work(options.prompt, 0), prefill_bar):
        rates = [[generate_rate(model, work) for model in models] for _ in range(options.rounds)]
        ratio = statistics.median(ours / theirs for ours, theirs in rates)
        cells += ["{:,.1f}, {:,.1f}".format(*map(statistics.median, zip(*rates, strict=True))), f"{ratio:.2f}"]
        passes &= ratio >= bar
    print("|", " | ".join(cells), "|", flush=True)
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--artifact", type=Path, nargs="+", action="append", default=[], metavar="FOLDER")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--bits", type=int, nargs="+", choices=TrellisEncoding.BITS, default=[3, 4, 5])
    parser.add_argument("--group-size", type=int, default=0, help="of the shapes; by default one group a row")
    parser.add_argument("--tokens", type=int, default=32, help="to decode")
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if any(len(folders) > 2 for folders in options.artifact):
        parser.error("--artifact takes one or two folders; repeat it for more")
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads, {chosen_isa().label}. Each pair is the trellis, then integers.\n")
    print("| model | MB | decode, tokens/s | ratio | prefill, tokens/s | ratio |\n" + "| --- " * 6 + "|")
    results = []
    for folders in options.artifact:
        ours, *given = (artifact.load(folder) for folder in folders)
        results.append(compare(folders[0].name, [ours, *(given or [in_integers(ours)])], options))
    for shape in options.shapes or (() if options.artifact else SHAPES):
        source = weightless(shape)
        for bits in options.bits:
            pair = [with_random_codes(source, x, bits, options.group_size) for x in (TrellisEncoding, IntEncoding)]
            results.append(compare(f"{shape} shape, {bits} bits", pair, options))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
