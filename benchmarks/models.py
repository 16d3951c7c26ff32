"""Models other than dense causal ones: the share that is quantized, the outputs' error, and the speed beside float32.

python benchmarks/models.py bert vit t5 whisper --bits 8 4
python benchmarks/models.py whisper-small --bits 4 --keep compiled
python benchmarks/models.py resnet resnet-batch --bits 8
python benchmarks/models.py mixtral qwen3-moe mamba2 zamba2 --bits 4
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import qcompile
from qcompile.cli.timing import without_lookup
from qcompile.formats.pretrained.loading import load_pretrained

CHECKPOINTS = {
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
    "resnet-batch": "microsoft/resnet-50",  # eight pictures, not one
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
    "whisper-small": "openai/whisper-small",
}
_DECODER = {"vocab_size": 8192, "hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16}
_WIDE = {"vocab_size": 8192, "hidden_size": 2048, "num_hidden_layers": 4}
RANDOM = {
    "mixtral": _DECODER | {"num_key_value_heads": 4, "intermediate_size": 2048, "num_local_experts": 8},
    "qwen3-moe": _DECODER | {"num_key_value_heads": 4, "moe_intermediate_size": 384, "num_experts": 64},
    "mamba2": _WIDE | {"num_heads": 64, "n_groups": 1, "chunk_size": 64},  # its in_proj is [8512, 2048]
    "zamba2": _WIDE | {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 64, "chunk_size": 64},
}
TEXTS = [
    "The river rose during the night, and by morning the lower fields were under a foot of brown water.",
    "She keeps the spare key behind the third flower pot, although everyone in the street knows about it.",
    "A compiler turns a program into another that gives the same results, and is usually faster.",
    "Tickets for the evening concert go on sale on Monday, and children under twelve pay half.",
]
NEW_TOKENS = 32
SOUND_SAMPLES, SPOKEN_TOKENS = 30 * 16_000, 100  # about as many as half a minute of speech has


@dataclass
class Case:
    model: torch.nn.Module
    source: object  # what qcompile is given
    inputs: dict
    prompt: dict | None = None  # for generate
    new_tokens: int = NEW_TOKENS


def smooth_noise(*shape):
    """Each octave has the same power, as in photographs and in sound."""
    sizes = ([max(1, size >> octave) for size in shape[2:]] for octave in range(7))
    mode = "linear" if len(shape) == 3 else "bilinear"
    return sum(F.interpolate(torch.randn(*shape[:2], *size), shape[2:], mode=mode) for size in sizes) / 5


def case_for(name):
    if name in RANDOM:
        config = transformers.AutoConfig.for_model(name.replace("-", "_"), **RANDOM[name])
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        ids = torch.randint(3, config.vocab_size, (1, 128))
        return Case(model, model, {"input_ids": ids}, {"input_ids": ids[:, :1]})
    model = load_pretrained(source := CHECKPOINTS[name], torch.float32)
    if name == "vit":
        return Case(model, source, {"pixel_values": smooth_noise(4, 3, 224, 224).clamp(-1, 1)})
    if name.startswith("resnet"):
        return Case(model, source, {"pixel_values": 2 * smooth_noise(8 if name == "resnet-batch" else 1, 3, 224, 224)})
    if name.startswith("whisper"):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
        sound = smooth_noise(1, 1, SOUND_SAMPLES) * smooth_noise(1, 1, SOUND_SAMPLES)
        prompt = dict(extractor(0.3 * sound.flatten().numpy(), sampling_rate=16_000, return_tensors="pt"))
        answer = transformers.AutoTokenizer.from_pretrained(source)(TEXTS[0], return_tensors="pt").input_ids
        options = {"language": "en", "force_unique_generate_call": True}  # or noise might be cut into segments
        return Case(model, source, prompt | {"decoder_input_ids": answer}, prompt | options, SPOKEN_TOKENS)
    texts = [f"translate English to German: {text}" for text in TEXTS] if name == "t5" else TEXTS
    inputs = dict(transformers.AutoTokenizer.from_pretrained(source)(texts, padding=True, return_tensors="pt"))
    if name == "bert":
        return Case(model, source, inputs)
    answers = model.generate(**inputs, max_new_tokens=24)
    return Case(model, source, inputs | {"decoder_input_ids": answers}, {key: x[:1] for key, x in inputs.items()})


def speedup(original, compiled, task, rounds):
    """The median of the rounds' ratios, after one to warm up."""

    def seconds(model):
        start = time.perf_counter()
        task(model)
        return time.perf_counter() - start

    return statistics.median([seconds(original) / seconds(compiled) for _ in range(rounds + 1)][1:])


def row(name, case, bits, rounds, keep):
    folder = keep and keep / f"{name}-{bits}"
    if folder and folder.exists():
        compiled = qcompile.load(folder)
    else:
        compiled = qcompile.compile(case.source, qcompile.Scheme(bits), rotate=())
        if folder:
            compiled.save(folder)
    exact, actual = (model(**case.inputs).logits for model in (case.model, compiled))
    error = (actual - exact).norm() / exact.norm()
    agreement = (actual.argmax(-1) == exact.argmax(-1)).float().mean()
    lengths = {"max_new_tokens": case.new_tokens, "min_new_tokens": case.new_tokens, "do_sample": False}
    tasks = [lambda x: x(**case.inputs), lambda x: x.generate(**case.prompt, **lengths, **without_lookup(x))]
    speeds = [f"{speedup(case.model, compiled, task, rounds):.2f}" for task in tasks[: 1 + bool(case.prompt)] if rounds]
    kernels = ", ".join(sorted({layer.kernel for layer in compiled.report.layers}))
    figures = [name, bits, f"{compiled.report.quantized_fraction:.1%}", kernels, f"{error:.2%}", f"{agreement:.1%}"]
    print("|", " | ".join(map(str, [*figures, *speeds])), "|", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=[*CHECKPOINTS, *RANDOM])
    parser.add_argument("--bits", nargs="+", type=int, default=[8, 4])
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 for none")
    parser.add_argument("--keep", type=Path, help="a folder in which to save compiled models, for the next run")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print("| model | bits | quantized | kernels | error | same top-1 | forward, x | generate, x |")
    for name in args.models:
        torch.manual_seed(0)
        case = case_for(name)
        for bits in args.bits:
            row(name, case, bits, args.rounds, args.keep)


if __name__ == "__main__":
    main()
