"""What a LoRA on every linear adds to decoding and to a prompt, and how long loading and switching take.

    python benchmarks/lora.py [MODEL] [--rank 16] [--scheme W4A16] [--threads N] [--device cuda] [--peft]

MODEL is a float model or an artifact. The base and the adapter take turns, and each figure is the median over the
rounds. `--peft` also times PEFT on the float model. `--cpu-time` counts only this thread's time, for a busy machine.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import qcompile
from qcompile.cli.timing import without_lookup
from qcompile.formats.artifact import is_artifact

PROMPT, NEW = 256, 64


def write_adapter(model: qcompile.CompiledModel, rank: int, folder: Path) -> int:
    """Write a random LoRA for every linear but the head, as PEFT does. Returns its number of parameters."""
    tensors = {}
    for layer in (layer for layer in model.report.layers if layer.shape[0] != model.config.vocab_size):
        tensors[f"base_model.model.{layer.name}.lora_A.weight"] = 0.02 * torch.randn(rank, layer.shape[1])
        tensors[f"base_model.model.{layer.name}.lora_B.weight"] = 0.02 * torch.randn(layer.shape[0], rank)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return sum(x.numel() for x in tensors.values())


class Timer:
    """A streamer that records the clock at each step."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.times = clock, list[float]()

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(self.clock())

    def end(self) -> None:
        pass

    def steps(self, model: Any, prompt: int, new: int) -> list[float]:
        """The seconds of the prompt, and of each token after the first."""
        ids, self.times = torch.randint(100, (1, prompt), device=model.device), []
        options = {"max_new_tokens": new, "eos_token_id": None, "do_sample": False, **without_lookup(model)}
        model.generate(input_ids=ids, **options, streamer=self)
        return [end - start for start, end in zip(self.times, self.times[1:], strict=False)]

    def seconds(self, work: Callable[[], object]) -> float:
        start = self.clock()
        work()
        return self.clock() - start


def compare(name: str, model: Any, timer: Timer, rounds: int, new: int) -> None:
    tokens, prompts = ([], []), ([], [])
    for _ in range(rounds + 1):  # the first is not counted
        for index, switch in enumerate((model.disable_adapters, model.enable_adapters)):
            switch()
            tokens[index].append(statistics.mean(timer.steps(model, 1, new)[1:]))
            prompts[index].append(timer.steps(model, PROMPT, 1)[0] / PROMPT)
    for what, (base, adapted) in {"decode": tokens, "prompt": prompts}.items():
        added = statistics.median(y / x - 1 for x, y in zip(base[1:], adapted[1:], strict=True))
        rates = [1 / statistics.median(times[1:]) for times in (base, adapted)]
        print(f"{name} {what}: {rates[0]:,.1f} tokens/s alone, {rates[1]:,.1f} with the adapter, {added:+.1%} in time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--scheme", default="W4A16")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peft", action="store_true")
    parser.add_argument("--cpu-time", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    timer = Timer(time.thread_time if arguments.cpu_time else time.perf_counter)
    if is_artifact(arguments.model):
        model = qcompile.load(arguments.model, arguments.device)
    else:
        model = qcompile.compile(arguments.model, arguments.scheme, method="rtn", device=arguments.device)
    with tempfile.TemporaryDirectory() as folder:
        count = write_adapter(model, arguments.rank, Path(folder))
        print(f"rank {arguments.rank}: {count / 1e6:.2f}M parameters, on {model.report.bytes / 1e6:.1f} MB of weights")
        print(f"load_adapter: {timer.seconds(lambda: model.load_adapter(folder, 'a')):.2f} s")
        compare("qcompile", model, timer, arguments.rounds, NEW)
        model.load_adapter(folder, "b")
        print(f"set_adapter: {timer.seconds(lambda: model.set_adapter('a')) * 1e3:.2f} ms")
        if arguments.peft:
            peer = transformers.AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=torch.float32)
            peer.to(arguments.device).load_adapter(folder)
            compare("PEFT in float32", peer, timer, 2, NEW // 4)


if __name__ == "__main__":
    main()
