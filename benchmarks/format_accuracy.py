"""KL divergence of qcompile's exports and of each format's own quantizer, at the same size.

    python benchmarks/format_accuracy.py wikitext2-valid.txt wikitext2-test.txt WORK --llama-cpp FOLDER

The rows of text are those of accuracy.py. The peer of an FP8 or FP4 preset is llm-compressor with GPTQ. That of any
other run is `llama-quantize` with an importance matrix from the calibration rows, and qcompile gets its size as
`size=`. FOLDER is a built checkout of llama.cpp. Both files are dequantized by transformers, and kept in WORK.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from accuracy import from_gguf
from safetensors.torch import load_file

import qcompile
from qcompile.calibration.data import text_rows
from qcompile.metrics import accuracy


def llm_compressor(name, preset, rows, path):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    data = Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()})
    recipe = GPTQModifier(targets="Linear", scheme=preset, ignore=["lm_head"])
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(rows))
    model.save_pretrained(path, save_compressed=True)


def llama_quantize(name, kind, rows, path, llama):
    def run(*command):
        subprocess.run(list(map(str, command)), check=True, capture_output=True)

    work, tools, threads = path.parent, llama / "build/bin", torch.get_num_threads()
    if not (matrix := work / "importance.gguf").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        transformers.AutoModelForCausalLM.from_pretrained(name).save_pretrained(work / "original")
        tokenizer.save_pretrained(work / "original")
        (text := work / "calibration.txt").write_text("".join(tokenizer.batch_decode(rows)), encoding="utf-8")
        run(
            sys.executable, llama / "convert_hf_to_gguf.py", work / "original", "--outtype=f32", f"--outfile={work}/f32"
        )
        run(tools / "llama-imatrix", "-m", work / "f32", "-f", text, "-c", 512, "-t", threads, "--no-ppl", "-o", matrix)
    run(tools / "llama-quantize", "--imatrix", matrix, work / "f32", path, kind, threads)


def opened(path):
    """A file's model in float32, and the bytes of its tensors. A checkpoint's float matrices count as 16 bits."""
    if path.suffix == ".gguf":
        return from_gguf(path)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, quantization_config=config)
    tensors = [x for file in path.glob("*.safetensors") for x in load_file(file).values()]
    return model.float(), sum(x.numel() * min(x.element_size(), 2) for x in tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in "calibration", "scoring", "work":
        parser.add_argument(argument, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--runs", nargs="+", default=["NVFP4A16", "MXFP4A16", "Q4_K_M", "IQ4_XS"])
    parser.add_argument("--peers-only", action="store_true")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    original = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rows = torch.stack(text_rows(args.calibration, tokenizer, 32)[0])
    scored = text_rows(args.scoring, tokenizer, 16)[0]
    logits = functools.cache(lambda ids: original(torch.tensor([ids])).logits)
    (work := args.work / os.path.basename(args.model)).mkdir(parents=True, exist_ok=True)

    def measure(label, path, make):
        start = time.perf_counter()
        if not (is_kept := path.exists()):
            make(path)
        seconds, (model, size) = "" if is_kept else round(time.perf_counter() - start), opened(path)
        kl = accuracy(lambda ids: logits(tuple(ids[0].tolist())), model, scored).kl
        print(f"| {label} | {kl:.4f} | {size / 1e6:.2f} | {seconds} |", flush=True)
        return size

    def export(format, path, **settings):
        qcompile.compile(args.model, calibration=rows, target=format, **settings).export(path, format)

    print("| run | KL | MB | seconds |\n| --- | --- | --- | --- |")
    for run in args.runs:
        if "FP" in run:
            measure(
                f"{run}, llm-compressor", work / f"peer-{run}", functools.partial(llm_compressor, args.model, run, rows)
            )
            path, make = work / run, functools.partial(export, "compressed-tensors", scheme=run)
        else:
            peer = functools.partial(llama_quantize, args.model, run, rows, llama=args.llama_cpp)
            size = measure(f"{run}, llama-quantize", work / f"peer-{run}.gguf", peer)
            path, make = work / f"{run}.gguf", functools.partial(export, "gguf", size=size)
        if not args.peers_only:
            measure(f"{run}, qcompile", path, make)


if __name__ == "__main__":
    main()
