"""KL divergence, size and quantizing time of qcompile's recipes and of other tools, on the same rows of text.

    python benchmarks/accuracy.py wikitext2-valid.txt wikitext2-test.txt --runs auto gptq llmcompressor

Each file is tokenized whole and cut into rows of 512 tokens. 32 evenly spaced rows of the first calibrate, and 16 of
the second are scored against the float32 model. The peers need `pip install llmcompressor hqq auto-round`.
"""

import argparse
import copy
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
    "online": {"rotate": ALL, "act_order": "group"},  # about what "auto" takes for SmolLM2, with less of a search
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


PEERS = {"llmcompressor": llmcompressor_gptq, "hqq-library": hqq_library, "auto-round": auto_round}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("scoring", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--activation-bits", type=int, default=16, help="for qcompile's runs")
    parser.add_argument("--learn", nargs="+", default=(), help="likewise: rotations, scales or both")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="likewise: each gives other rotations")
    parser.add_argument("--runs", nargs="+", choices=[*RECIPES, *PEERS], default=list(RECIPES))
    parser.add_argument("--save", type=Path, help="keep each of qcompile's models in a folder under this one")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    original = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rows = torch.stack(text_rows(args.calibration, tokenizer, 32)[0])
    scored = text_rows(args.scoring, tokenizer, 16)[0]
    print("| run | KL | top-1 | perplexity | MB | seconds |\n| --- | --- | --- | --- | --- | --- |")
    scheme = qcompile.Scheme(args.bits, args.group_size, activation_bits=args.activation_bits)
    for name, seed in itertools.product(args.runs, args.seeds):
        start = time.perf_counter()
        if name in PEERS:
            model, size = PEERS[name](copy.deepcopy(original), tokenizer, rows, args.bits, args.group_size), ""
        else:
            settings = {"calibration": rows, "learn": args.learn, "seed": seed} | RECIPES[name]
            model = qcompile.compile(args.model, scheme, **settings)
            size = f"{model.report.bytes / 1e6:.1f}"
        seconds = time.perf_counter() - start
        if args.save and name in RECIPES:
            model.save(args.save / name)
        score = accuracy(original, model, scored)
        figures = f"{score.kl:.4f} | {score.top1_agreement:.3f} | {score.perplexity:.2f} | {size} | {seconds:.0f}"
        print(f"| {name}{f', seed {seed}' if seed else ''} | {figures} |", flush=True)
        for choice in model.report.learned if name in RECIPES else ():
            print(f"  {choice.step}: held-out KL {choice.error_without:.4f} without, {choice.error_with:.4f} with")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
