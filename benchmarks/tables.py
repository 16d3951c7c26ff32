"""What a quantized embedding table or head costs on five kinds of text, and how fast a model runs with it.

    apt-get install manpages-de manpages-ru manpages-zh
    python benchmarks/tables.py wikitext2-valid.txt /usr/share/man --uses both head lookup
    python benchmarks/tables.py wikitext2-valid.txt /usr/share/man --speed

The body stays in float. The table is calibrated on the first half of the English file, and scored on its second half,
on Python's standard library, and on the prose of German, Russian and Chinese manual pages.
"""

import argparse
import functools
import gzip
import re
import statistics
import sysconfig
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import qcompile
from qcompile.algorithms import tiers
from qcompile.algorithms.gptq import ActOrder, gptq
from qcompile.algorithms.grid import Grid
from qcompile.calibration.statistics import hessian
from qcompile.formats.assets import Assets
from qcompile.ir.interpreter import product
from qcompile.passes.layer_grids import TABLE_BITS

LENGTH = 128


def prose(folder):
    """The long lines of the manual pages in `folder`, without their markup. At most 2,500 characters of each page."""
    pages = []
    for path in sorted(path for path in folder.glob("man[17]/*.gz") if not path.is_symlink()):
        lines = gzip.decompress(path.read_bytes()).decode(errors="ignore").splitlines()
        lines = [re.sub(r"\\f.|\\\(..|\\&|\\", "", line) for line in lines if line[:1] not in ".'"]
        kept = [x for x in lines if (len(x) > 60 if folder.name == "de" else len(x.encode()) > max(40, 1.5 * len(x)))]
        pages.append(" ".join(kept)[:2500])
    if not pages:
        raise SystemExit(f"{folder} has no manual pages.")
    return "\n".join(pages[:: -(-len(pages) // 100)])


def texts(english, manuals):
    whole, library = english.read_text(), sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return {
        "calibration": whole[: len(whole) // 2],
        "English": whole[len(whole) // 2 :],
        "Python": "\n".join(path.read_text()[3000:7000] for path in library[:100]),
        **{name: prose(manuals / x) for name, x in (("German", "de"), ("Russian", "ru"), ("Chinese", "zh_CN"))},
    }


def rows_of(text, tokenizer, count):
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[:: len(rows) // count][:count]


def accuracy(model, tokenizer, calibration, scored, arguments):
    weight = model.get_input_embeddings().weight
    if model.get_output_embeddings().weight is not weight:
        raise SystemExit("This benchmark is for a model whose head is its embedding table.")
    for layer in (x for x in model.modules() if isinstance(x, torch.nn.Linear)):
        layer.forward = functools.partial(product, weight=layer.weight, bias=layer.bias)

    def hidden(ids, table):
        return model.base_model(inputs_embeds=F.embedding(ids, table)).last_hidden_state.flatten(0, 1)

    states = {name: hidden(ids, weight) for name, ids in scored.items()}
    expected = {name: product(x, weight).log_softmax(-1) for name, x in states.items()}

    def show(label, packed, uses):
        table = packed.dequantize()
        for use in uses:
            found = []
            for name, ids in scored.items():
                x = states[name] if use == "head" else hidden(ids, table)
                actual = product(x, weight if use == "lookup" else table).log_softmax(-1)
                found.append(f"{F.kl_div(actual, expected[name], reduction='batchmean', log_target=True):.4f}")
            print(f"| {label} | {use} | {packed.encoding.nbytes / 1e6:.1f} |", " | ".join(found), "|", flush=True)

    inputs, table = hidden(calibration, weight), tiers.Table.of(weight)
    moments, sample = hessian([inputs]), inputs[:: -(-len(inputs) // 1024)]
    c = table.sensitivities(sample, lambda products: products)
    foreign = [] if arguments.no_tokenizer else Assets.of(model, tokenizer).foreign_tokens()
    priority = tiers.priorities(table, c, foreign)
    print("| table | used as | MB |", " | ".join(scored), "|")
    for bits in arguments.bits:
        if bits == TABLE_BITS[-1]:
            damped = moments + moments.diagonal().mean() * torch.eye(len(moments))  # as `compile` does for a tied table
            show("8 bits", gptq(weight, damped, Grid(8, 64, symmetric=True), ActOrder.STATIC).weight, arguments.uses)
            continue
        encoding = tiers.encoding_for(*weight.shape, bits)
        if solved := [use for use in arguments.uses if use != "lookup"]:
            show(f"tiered, {bits}", tiers.tiered(table, encoding, priority, moments), solved)
        if "lookup" in arguments.uses:  # as for a table with no head, which has no statistics
            unsolved = tiers.tiered(table, encoding, tiers.priorities(table, None, foreign), None)
            show(f"tiered, {bits}", unsolved, ["lookup"])


def speed(model, tokenizer, calibration, arguments):
    """The same body with each table. They take turns, and the medians are shown."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    settings = {"method": "gptq", "rotate": (), "calibration": calibration, "tokenizer": tokenizer}
    models = {bits: qcompile.compile(model, qcompile.Scheme(head_bits=bits), **settings) for bits in (8, "auto")}
    prompt = calibration[:4].reshape(1, -1)
    greedy = {"do_sample": False, "eos_token_id": None, "prompt_lookup_num_tokens": 0}
    tasks = {
        "decode": (64, lambda q: q.generate(prompt[:, :1], max_new_tokens=64, **greedy)),
        "prefill": (prompt.numel(), lambda q: q.generate(prompt, max_new_tokens=1, **greedy)),
        "forward": (prompt.numel(), lambda q: q(prompt, use_cache=False)),
    }
    for task, (tokens, run) in tasks.items():
        rates = {bits: [] for bits in models}
        for _ in range(1 + arguments.rounds):
            for bits, compiled in models.items():
                start = clock()
                run(compiled)
                rates[bits].append(tokens / (clock() - start))
        print(task, *(f"head_bits={bits}: {statistics.median(x[1:]):.0f} tokens/s" for bits, x in rates.items()))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("english", type=Path)
    parser.add_argument("manuals", type=Path, help="a folder that holds de/, ru/ and zh_CN/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=float, nargs="+", default=TABLE_BITS, choices=TABLE_BITS)
    parser.add_argument("--uses", nargs="+", default=["both"], choices=["both", "head", "lookup"])
    parser.add_argument("--rows", type=int, default=8, help=f"of {LENGTH} tokens, to score on for each kind of text")
    parser.add_argument("--calibration-rows", type=int, default=32)
    parser.add_argument("--no-tokenizer", action="store_true", help="choose the likely rows without it")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    scored = texts(arguments.english, arguments.manuals)
    calibration = rows_of(scored.pop("calibration"), tokenizer, arguments.calibration_rows)
    if arguments.speed:
        return speed(model, tokenizer, calibration, arguments)
    scored = {name: rows_of(text, tokenizer, arguments.rows) for name, text in scored.items()}
    return accuracy(model, tokenizer, calibration, scored, arguments)


if __name__ == "__main__":
    main()
