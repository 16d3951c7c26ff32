"""The default with no calibration data, beside `rotate=()`, which makes none up. Both are scored on real inputs.

python benchmarks/no_data.py wikitext2-test.txt
python benchmarks/no_data.py wikitext2-test.txt --models whisper --speech FOLDER

The photographs come with scikit-image and scikit-learn, and the speech with Debian's pocketsphinx-testdata. Each run
has an empty kernel cache, so its seconds include building the kernels.
"""

import argparse
import importlib.util
import multiprocessing
import os
import tempfile
import time
import wave
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import qcompile
from qcompile import api
from qcompile.formats.pretrained.loading import load_pretrained

CHECKPOINTS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "whisper": "openai/whisper-tiny",
}
PHOTOGRAPHS = {
    "skimage": [
        "data/rocket.jpg",
        *(f"data/{x}.png" for x in ("astronaut", "camera", "chelsea", "coffee", "motorcycle_left")),
    ],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}
RECIPES = {"rotate=()": {"rotate": ()}, "default": {}, "size": {}}  # the last gets the default's bytes as its size


def text_rows(tokenizer, path, length):
    ids = torch.tensor(tokenizer(path.read_text(), add_special_tokens=False, verbose=False).input_ids)
    rows = ids[: len(ids) // length * length].view(-1, length)
    return rows[:: len(rows) // 16][:16]


def real_calls(name, model, processor, args):
    if name == "smollm2":
        return [{"input_ids": row[None]} for row in text_rows(processor, args.text, 512)]
    if name == "bert":
        first, last = torch.tensor([processor.cls_token_id]), torch.tensor([processor.sep_token_id])
        return [{"input_ids": torch.cat([first, row, last])[None]} for row in text_rows(processor, args.text, 126)]
    if name == "vit":
        folders = {package: Path(importlib.util.find_spec(package).origin).parent for package in PHOTOGRAPHS}
        pictures = (Image.open(folders[x] / file).convert("RGB") for x, files in PHOTOGRAPHS.items() for file in files)
        return [dict(processor(picture, return_tensors="pt")) for picture in pictures]
    calls = []
    for path in sorted(args.speech.glob("*.wav"))[:4]:
        with wave.open(str(path)) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
            features = processor(sound, sampling_rate=file.getframerate(), return_tensors="pt").input_features
        answer = model.generate(features, return_dict_in_generate=True)["sequences"]
        calls.append({"input_features": features, "decoder_input_ids": answer})
    return calls


@torch.no_grad()
def measure(name, recipe, args):
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as os.environ["QCOMPILE_CACHE"]:
        source = CHECKPOINTS[name]
        size, start = api.plan(source).bytes if recipe == "size" else None, time.perf_counter()
        compiled = qcompile.compile(source, seed=args.seed, size=size, **RECIPES[recipe])
        seconds = time.perf_counter() - start
        model, processor = load_pretrained(source, torch.float32), transformers.AutoProcessor.from_pretrained(source)
        totals = torch.zeros(4, dtype=torch.float64)
        for call in (calls := real_calls(name, model, processor, args)):
            exact, actual = model(**call).logits, compiled(**call).logits.float()
            kl = F.kl_div(actual.log_softmax(-1), exact.log_softmax(-1), reduction="sum", log_target=True)
            totals += torch.tensor([kl, exact.shape[:-1].numel(), actual.dist(exact) ** 2, exact.square().sum()])
        figures = (
            f"{totals[0] / totals[1]:.4f} | {(totals[2] / totals[3]).sqrt():.4f} | {compiled.report.bytes / 1e6:.1f}"
        )
        print(f"| {name} | {recipe} | {figures} | {seconds:.0f} |", flush=True)
        for call in calls if name == "whisper" else ():
            pair = call["decoder_input_ids"][0], compiled.generate(call["input_features"])[0]
            original, ours = (processor.decode(ids, skip_special_tokens=True) for ids in pair)
            print(f"    the same:{ours}" if ours == original else f"    original:{original}\n    compiled:{ours}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--speech", type=Path, default=Path("/usr/share/pocketsphinx/test/data/librivox"))
    parser.add_argument("--models", nargs="+", choices=CHECKPOINTS, default=list(CHECKPOINTS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if "whisper" in args.models and not any(args.speech.glob("*.wav")):
        parser.error(f"{args.speech} has no .wav file. Install pocketsphinx-testdata, or pass --speech.")
    print("| model | recipe | KL | relative error | MB | seconds |", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in args.models:
            for recipe in args.recipes:
                pool.submit(measure, name, recipe, args).result()


if __name__ == "__main__":
    main()
