"""A vision-language model's speed and error beside transformers' in float32, and beside its language model alone.

python benchmarks/pictures.py [MODEL] [--picture FILE] [--cpu-time]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw

import qcompile
from qcompile.cli.timing import without_lookup

NEW_TOKENS, ROUNDS = 32, 3
QUESTION = "Describe the shapes in this picture and their colors."
TEXT = (
    "The river rose during the night, and by morning the lower fields were under a foot of brown water. She keeps the "
    "spare key behind the third flower pot, although everyone in the street knows about it. A compiler turns a program "
    "into another that gives the same results, and is usually faster. Tickets for the evening concert go on sale on "
    "Monday, and children under twelve pay half."
)


class Times(list[float]):
    """A streamer that notes when each token comes."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock

    def put(self, tokens: torch.Tensor) -> None:
        self.append(self.clock())

    def end(self) -> None:
        pass


def timed(model: Any, inputs: dict[str, Any], clock: Callable[[], float]) -> tuple[float, float]:
    """The seconds to the first token, and the tokens a second after it."""
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, **without_lookup(model)}
    times, start = Times(clock), clock()
    model.generate(**inputs, **options, streamer=times)
    return times[1] - start, (NEW_TOKENS - 1) / (times[-1] - times[1])


def divergence(model: Any, original: Any, inputs: dict[str, Any], count: int) -> float:
    """The mean KL divergence over the last `count` positions."""
    found, expected = (x(**inputs).logits[0, -count:].float().log_softmax(-1) for x in (model, original))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def shapes() -> Image.Image:
    draw = ImageDraw.Draw(picture := Image.new("RGB", (400, 300), "white"))
    draw.ellipse((40, 60, 200, 220), fill="red")
    draw.rectangle((240, 80, 370, 210), fill="blue")
    return picture


def language_model_of(model: Any) -> Any:
    alone = transformers.AutoModelForCausalLM.from_config(model.config.get_text_config(), dtype=torch.float32)
    alone.model.load_state_dict(model.get_decoder().state_dict())
    alone.lm_head = model.lm_head
    return alone.eval()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--picture", type=Image.open, help="by default, two shapes")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine: use one thread, and count its time")
    options = parser.parse_args()
    clock = time.thread_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)

    original = transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    whole, alone = qcompile.compile(original), qcompile.compile(language_model_of(original))
    processor = whole.processor
    processor.image_processor.do_image_splitting = False  # one tile, for processors that would cut the picture up
    question = [{"type": "image", "image": options.picture or shapes()}, {"type": "text", "text": QUESTION}]
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    picture = dict(processor.apply_chat_template([{"role": "user", "content": question}], **settings))
    text = dict(whole.tokenizer(TEXT, return_tensors="pt"))
    answer = original.generate(**picture, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)
    answered = picture | {"input_ids": answer, "attention_mask": torch.ones_like(answer)}

    rows = {
        "picture, transformers": (original, picture),
        "picture, qcompile": (whole, picture),
        "text, transformers": (original, text),
        "text, qcompile": (whole, text),
        "text, qcompile, the language model alone": (alone, text),
    }
    for model, inputs in rows.values():
        if model is not original:
            model.generate(**inputs, max_new_tokens=2)
    rounds = [[timed(model, inputs, clock) for model, inputs in rows.values()] for _ in range(ROUNDS)]
    print(
        "| prompt and model | prompt tokens | first token, s | tokens/s after it | KL divergence |\n"
        + "| --- " * 5
        + "|"
    )
    for (name, (model, inputs)), results in zip(rows.items(), zip(*rounds, strict=True), strict=True):
        first, rate = map(statistics.median, zip(*results, strict=True))
        scored = (answered, NEW_TOKENS) if inputs is picture else (text, text["input_ids"].shape[1])
        error = "" if model is original else f"{divergence(model, original, *scored):.3f}"
        print(f"| {name} | {inputs['input_ids'].shape[1]} | {first:.2f} | {rate:.0f} | {error} |")
    print(f"\n{whole.report.bytes / 1e6:.0f} MB, {whole.report.quantized_fraction:.1%} of parameters quantized")


if __name__ == "__main__":
    main()
