"""KL divergence, size and quantizing time of qcompile's recipes and of other tools, on the same rows of text.

    python benchmarks/accuracy.py wikitext2-valid.txt wikitext2-test.txt --runs auto size=73MB llmcompressor a.gguf

Each file is tokenized whole and cut into rows of 512 tokens. 32 evenly spaced rows of the first calibrate, and 16 of
the second are scored against the float32 model. The peers need `pip install llmcompressor hqq auto-round`. A GGUF file
is dequantized by transformers, so its activations are not rounded.
"""

import argparse
import copy
import functools
import itertools
import resource
import time
from pathlib import Path

import torch
import transformers

import qcompile
from qcompile.calibration.data import text_rows
from qcompile.metrics import accuracy

ALL = ("online", "R2", "R4")
RECIPES = {
    "auto": {},
    "self": {"calibration": "self"},
    "no-data": {"calibration": None},
    "spinquant": {"method": "gptq", "rotate": ("R1", "R2", "R4"), "act_order": "group"},
    "fused": {"method": "gptq", "rotate": ("R1", "R2", "R4"), "act_order": "static"},
    # The ablation: each method alone, and each step left out of the whole.
    "rtn": {"method": "rtn", "rotate": (), "calibration": None},
    "rtn-rotated": {"method": "rtn", "rotate": ("R1", "R2", "R4"), "calibration": None},
    "hqq": {"method": "hqq", "rotate": (), "calibration": None},
    "awq": {"method": "awq", "rotate": ()},
    "awq-rotated": {"method": "awq", "rotate": ALL},
    "gptq": {"method": "gptq", "rotate": ()},
    "gptq-rotated": {"method": "gptq", "rotate": ALL},
    "auto-unrotated": {"rotate": (), "act_order": "static"},
}


def llmcompressor_gptq(model, tokenizer, rows, bits, group_size):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = QuantizationArgs(num_bits=bits, symmetric=False, strategy="group", group_size=group_size)
    groups = {"linears": QuantizationScheme(targets=["Linear"], weights=weights)}
    data = Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()})
    recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=len(rows))
    return model


def hqq_library(model, tokenizer, rows, bits, group_size):
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings():
            config = BaseQuantizeConfig(nbits=bits, group_size=group_size)
            layer.weight.data = HQQLinear(
                copy.deepcopy(layer), config, compute_dtype=torch.float32, device="cpu"
            ).dequantize()
    return model


def auto_round(model, tokenizer, rows, bits, group_size):
    from auto_round import AutoRound

    settings = {"bits": bits, "group_size": group_size, "sym": False, "iters": 200, "batch_size": 2}
    data = {"dataset": list(rows.split(1)), "nsamples": len(rows), "seqlen": rows.shape[1]}
    return AutoRound(model, tokenizer, device_map="cpu", **settings, **data).quantize()[0].float()


def from_gguf(path):
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return model, sum(int(x.n_bytes) for x in gguf.GGUFReader(path).tensors)


PEERS = {"llmcompressor": llmcompressor_gptq, "hqq-library": hqq_library, "auto-round": auto_round}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("scoring", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--encoding", default="auto", help="for qcompile's runs")
    parser.add_argument("--activation-bits", type=int, default=16, help="likewise")
    parser.add_argument("--learn", nargs="+", default=(), help="likewise: rotations, scales or both")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="likewise: each gives other rotations")
    names = ", ".join([*RECIPES, *PEERS])
    parser.add_argument("--runs", nargs="+", default=list(RECIPES), help=f"size=SIZE, a GGUF file, or any of {names}")
    parser.add_argument("--save", type=Path, help="keep each of qcompile's models in a folder under this one")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    original = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rows = torch.stack(text_rows(args.calibration, tokenizer, 32)[0])
    scored = text_rows(args.scoring, tokenizer, 16)[0]
    print("| run | KL | top-1 | perplexity | MB | seconds |\n| --- | --- | --- | --- | --- | --- |")
    scheme = qcompile.Scheme(args.bits, args.group_size, activation_bits=args.activation_bits, encoding=args.encoding)
    logits = functools.cache(lambda ids: original(torch.tensor([ids])).logits)
    for name, seed in itertools.product(args.runs, args.seeds):
        start, is_ours = time.perf_counter(), name not in PEERS and not name.endswith(".gguf")
        if is_ours:
            recipe = {"size": name.removeprefix("size=")} if name.startswith("size=") else RECIPES[name]
            model = qcompile.compile(
                args.model, scheme, **{"calibration": rows, "learn": args.learn, "seed": seed} | recipe
            )
            size = model.report.bytes
        elif name in PEERS:
            model, size = PEERS[name](copy.deepcopy(original), tokenizer, rows, args.bits, args.group_size), None
        else:
            model, size = from_gguf(Path(name))
        seconds = time.perf_counter() - start
        if args.save and is_ours:
            model.save(args.save / name)
        score = accuracy(lambda ids: logits(tuple(ids[0].tolist())), model, scored)
        size = f"{size / 1e6:.1f}" if size else ""
        figures = f"{score.kl:.4f} | {score.top1_agreement:.3f} | {score.perplexity:.2f} | {size} | {seconds:.0f}"
        print(f"| {name}{f', seed {seed}' if seed else ''} | {figures} |", flush=True)
        for choice in model.report.learned if is_ours else ():
            print(f"  {choice.step}: held-out KL {choice.error_without:.4f} without, {choice.error_with:.4f} with")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
