"""How time and memory grow with a model's size, on random Llamas. Each run of the command has a process to itself.

python benchmarks/scale.py large FOLDER    a checkpoint of Llama-2-7B's shape: it needs 22 GB of disk
python benchmarks/scale.py growth FOLDER   GPTQ with ten times the layers, and with ten times the samples
python benchmarks/scale.py plans FOLDER    only the dry runs of both, on sparse files that take no disk
"""

import argparse
import json
import resource
import struct
import subprocess
import sys
import time
from pathlib import Path

QCOMPILE = [sys.executable, "-m", "qcompile"]
LARGE = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
SMALL = {"vocab_size": 65536, "hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
NO_DATA = "--calibration", "none"
ROUNDING = "--method", "rtn", "--rotate", "R1,R2,R4", *NO_DATA
GROWTH = (10, 16), (100, 16), (10, 160)  # layers and samples


def write_config(folder, sizes):
    """Returns the shape of each tensor."""
    import torch
    import transformers

    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"], dtype="float16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        return {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}


def write_sparse(folder, sizes):
    """The matrices are holes in the file. The norms' gains, which a dry run reads, are not 0 or 1."""
    header, end = {}, 0
    for name, shape in write_config(folder, sizes).items():
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * shape.numel()]}
    with (folder / "model.safetensors").open("wb") as file:
        start = file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(start + end)
        for entry in (entry for entry in header.values() if len(entry["shape"]) == 1):
            file.seek(start + entry["data_offsets"][0])
            file.write(struct.pack("<e", 1.25) * entry["shape"][0])


def write_checkpoint(folder, sizes):
    """A block to a shard, so that this too fits in memory. Each matrix is its own window on one pool of noise."""
    import torch
    from safetensors.torch import save_file

    shapes = write_config(folder, sizes)
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(2 * max(shape.numel() for shape in shapes.values()))).half()
    files = {name: f"{'-'.join(name.split('.')[:3])}.safetensors" for name in shapes}

    def noise(shape):
        start = int(torch.randint(len(pool) // 2, ()))
        return pool[start : start + shape.numel()].view(shape) + (len(shape) == 1)

    for file in dict.fromkeys(files.values()):
        save_file({name: noise(shapes[name]) for name in shapes if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def checkpoint(folder, sizes):
    """Written by a child, since a process hands its own peak memory down to those that it starts."""
    if not (folder / "model.safetensors.index.json").exists():
        subprocess.run([sys.executable, __file__, "write", folder, json.dumps(sizes)], check=True)
    return folder


def measured(*arguments):
    """The command's JSON, its seconds, and its peak resident bytes."""
    start = time.perf_counter()
    command = [sys.executable, __file__, "run", ".", *map(str, arguments), "--json"]
    *result, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return json.loads("".join(result)), time.perf_counter() - start, int(peak)


def quantized(name, source, *flags):
    output = source.with_name(f"{source.name}-out")
    plan, planning, _ = measured("quantize", source, "-o", output, "--dry-run", *flags)
    report, seconds, peak = measured("quantize", source, "-o", output, *flags)
    sizes = (f"{size / 1e9:.2f}" for size in (peak, plan["peak_memory_bytes"], report["bytes"]))
    print(f"| {name} | {seconds:.0f} | {' | '.join(sizes)} | {planning:.0f} |", flush=True)
    return output


def large(folder):
    output = quantized("Llama-2-7B's shape", checkpoint(folder / "large", LARGE), *ROUNDING)
    speed = measured("bench", output, "--alone", "--prompt-tokens", 32, "--new-tokens", 16)[0]["quantized"]
    print(f"decode: {speed['decode_tokens_per_second']:.2f} tokens/s, in {speed['peak_bytes'] / 1e9:.2f} GB")
    quantized("the same, by default with no data", folder / "large", *NO_DATA)


def gptq_flags(folder, samples):
    rows = ([(7919 * (256 * row + i) ** 2 + i) % SMALL["vocab_size"] for i in range(256)] for row in range(samples))
    (data := folder / "data.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return "--method", "gptq", "--rotate", "R1,R2,R4", "--calibration", data


def growth(folder):
    for layers, samples in GROWTH:
        source = checkpoint(folder / f"layers{layers}", SMALL | {"num_hidden_layers": layers})
        quantized(f"{layers} layers, {samples} samples", source, *gptq_flags(folder, samples))


def plans(folder):
    def planned(name, sizes, flags):
        write_sparse(source := folder / "sparse", sizes)
        print(f"| {name} | {measured('quantize', source, '--dry-run', *flags)[1]:.1f} |", flush=True)

    planned("Llama-2-7B's shape", LARGE, ROUNDING)
    planned("the same, by default with no data", LARGE, NO_DATA)
    for layers, samples in GROWTH:
        sizes = SMALL | {"num_hidden_layers": layers}
        planned(f"{layers} layers, {samples} samples", sizes, gptq_flags(folder, samples))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["large", "growth", "plans", "write", "run"], metavar="{large,growth,plans}")
    parser.add_argument("folder", type=Path)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.task == "write":
        write_checkpoint(args.folder, json.loads(args.rest[0]))
    elif args.task == "run":
        subprocess.run([*QCOMPILE, *args.rest], check=True)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
    elif args.task == "plans":
        print("| run | dry run, seconds |")
        plans(args.folder)
    else:
        print("| run | seconds | peak GB | estimated GB | artifact GB | dry run, seconds |")
        {"large": large, "growth": growth}[args.task](args.folder)


if __name__ == "__main__":
    main()
