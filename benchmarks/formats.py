"""Exports in the programs that load them, and other tools' checkpoints in qcompile.

    python benchmarks/formats.py transformers WORK wikitext2-valid.txt wikitext2-test.txt
    python benchmarks/formats.py gguf WORK wikitext2-valid.txt wikitext2-test.txt --llama-cpp FOLDER
    python benchmarks/formats.py speed | memory WORK

What a task makes is kept in the folder WORK. `speed` and `memory` make their own checkpoints, and need the `peers`
extra. FOLDER is a checkout of llama.cpp, built in `build`; its converter needs the sentencepiece package.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from cpu_models import Work, generate_rate, run
from safetensors.torch import load_file, save_file

import qcompile
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.calibration.data import text_rows
from qcompile.metrics import accuracy

CT = "compressed-tensors"


def megabytes(*paths):
    return sum(path.stat().st_size for path in paths) / 1e6


def compiled(args, scheme, target):
    if not (folder := args.work / f"for-{target}").exists():
        rows = torch.stack(text_rows(args.calibration, transformers.AutoTokenizer.from_pretrained(args.model), 32)[0])
        qcompile.compile(args.model, scheme, calibration=rows, target=target).save(folder)
    model = qcompile.load(folder)
    print("auto took", ", ".join(choice.step for choice in model.report.choices if choice.taken), flush=True)
    return model


def in_transformers(args):
    ours = compiled(args, qcompile.Scheme(), CT)
    if not (args.work / CT).exists():
        ours.export(args.work / CT, CT)
    print(f"{megabytes(*(args.work / CT).glob('*.safetensors')):.1f} MB")
    load = transformers.AutoModelForCausalLM.from_pretrained
    original, rows = load(args.model, dtype=torch.float32), text_rows(args.scoring, ours.tokenizer, 16)[0]
    for name, model in {"qcompile": ours, "transformers": load(args.work / CT)}.items():
        score = accuracy(original, model, rows)
        print(f"{name}: KL {score.kl:.4f}, perplexity {score.perplexity:.2f}", flush=True)


def gguf(args):
    import huggingface_hub

    tools, (ours, theirs, whole) = (
        args.llama_cpp / "build/bin",
        (args.work / f"{x}.gguf" for x in ("ours", "Q4_0", "16")),
    )
    if not ours.exists():
        compiled(args, qcompile.Scheme(4, 32, symmetric=True), "gguf").export(ours, "gguf")
    if not theirs.exists():
        source = huggingface_hub.snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        run(sys.executable, args.llama_cpp / "convert_hf_to_gguf.py", source, "--outfile", whole)
        run(tools / "llama-quantize", whole, theirs, "Q4_0")
    for file in (ours, theirs):
        options = ("-m", file, "-f", args.scoring, "-c", 512, "--chunks", args.chunks, "-t", torch.get_num_threads())
        result = subprocess.run([tools / "llama-perplexity", *map(str, options)], capture_output=True, text=True)
        found = re.search(r"Final estimate: PPL = (.*)", result.stdout + result.stderr)
        print(f"{file.name}: {megabytes(file):.1f} MB, perplexity {found[1] if found else result.stderr}", flush=True)


def plain_checkpoint(args):
    """The model, rounded to nearest with the default scheme. Speed and memory do not depend on the codes."""
    if not (folder := args.work / "rounded").exists():
        options = {"method": "rtn", "rotate": (), "calibration": None, "target": CT}
        qcompile.compile(args.model, qcompile.Scheme(), **options).export(folder, CT)
    return folder


def act_order_checkpoint(args):
    """`plain_checkpoint`, rounded again with a random `g_idx` for each input of a linear."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    if (folder := args.work / "act-order").exists():
        return folder
    model = transformers.AutoModelForCausalLM.from_pretrained(plain := plain_checkpoint(args))
    inputs = {}
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given[:1]}))
    model(torch.arange(4)[None])  # which also unpacks the weights
    tensors, orders = load_file(plain / "model.safetensors"), {}
    for name in [key.removesuffix(".weight_packed") for key in tensors if key.endswith(".weight_packed")]:
        weight = model.get_submodule(name).weight.detach()
        order = orders.setdefault(inputs[name][0], torch.randperm(weight.shape[1]))
        packed = rtn(weight[:, order], Grid(4, 64, False, integer_zeros=True, scale_dtype=weight.dtype))
        codes, scales, zeros = packed.encoding.unpack(packed.tensors)
        tensors[f"{name}.weight_packed"] = pack_to_int32(codes[:, order.argsort()].char() - 8, 4)
        tensors[f"{name}.weight_zero_point"] = pack_to_int32(zeros.char() - 8, 4, packed_dim=0)
        tensors[f"{name}.weight_scale"], tensors[f"{name}.weight_g_idx"] = scales, (order.argsort() // 64).int()
    shutil.copytree(plain, folder)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def speed(args):
    """The difference is small, so the two take many short turns, and are loaded afresh for each round."""
    folders, turn = (act_order_checkpoint(args), plain_checkpoint(args)), Work(56, 16)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folders[1])
    generate_rate(peer, Work(4, 2))
    for _ in range(args.rounds):
        models = [qcompile.load(folder) for folder in folders]
        turns = [[generate_rate(model, turn) for model in models] for _ in range(40)]
        ordered, plain = map(statistics.median, zip(*turns, strict=True))
        added = statistics.median(without / with_it - 1 for with_it, without in turns)
        theirs = statistics.median(generate_rate(peer, turn) for _ in range(3))
        print(
            f"tokens/s: act-order {ordered:.1f}, without {plain:.1f} ({added:+.1%} time), "
            f"transformers {theirs:.1f} ({ordered / theirs:.1f} x); permutations {models[0].report.permutations}",
            flush=True,
        )


_PEAK = "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1], *sys.modules)"
_LOAD = f"import re, sys, qcompile\nqcompile.load(sys.argv[1])\n{_PEAK}"
_IMPORT = f"""
import contextlib, importlib, re, sys
for name in sys.argv[1:]:
    with contextlib.suppress(ImportError):  # a module that another one makes
        name in sys.modules or importlib.import_module(name)
{_PEAK}
"""


def memory(args):
    """The peak of resident memory, less that of a process with the same imports and no model."""
    folder = args.checkpoint or act_order_checkpoint(args)
    peak, *modules = run(sys.executable, "-c", _LOAD, folder).split()
    bare = run(sys.executable, "-c", _IMPORT, *modules).split()[0]
    files = [folder] if folder.is_file() else folder.glob("*.safetensors")
    held, size = (int(peak) - int(bare)) * 1024 / 1e6, megabytes(*files)
    print(f"{held:.0f} MB over the interpreter's {int(bare) * 1024 / 1e6:.0f}: {held / size:.2f} x {size:.0f} MB")


def main():
    tasks = {task.__name__.removeprefix("in_"): task for task in (in_transformers, gguf, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("work", type=Path)
    parser.add_argument("calibration", type=Path, nargs="?")
    parser.add_argument("scoring", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--chunks", type=int, default=64, help="of 512 tokens, for llama-perplexity")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, help="for memory: another quantized checkpoint, or a GGUF file")
    args = parser.parse_args()
    if args.task in ("transformers", "gguf") and not args.scoring:
        parser.error(f"{args.task} needs the two text files")
    if args.task == "gguf" and not args.llama_cpp:
        parser.error("gguf needs --llama-cpp")
    torch.manual_seed(0)
    args.work.mkdir(parents=True, exist_ok=True)
    tasks[args.task](args)


if __name__ == "__main__":
    main()
