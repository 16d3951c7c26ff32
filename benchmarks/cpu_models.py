"""Whole models on the CPU, beside llama.cpp's Q4_0 and transformers in bf16.

    python benchmarks/cpu_models.py prepare WORK --llama-cpp FOLDER [--model 1b]
    python benchmarks/cpu_models.py speed WORK --llama-cpp FOLDER [--only decode] [--artifact DIR]
    python benchmarks/cpu_models.py transformers | rewrites | start | memory WORK

`prepare` fills the folder WORK with all that the others measure, and keeps what is already there. FOLDER is a checkout
of llama.cpp, built natively in `build`; its converter needs the sentencepiece package. Peers take turns within each
round, on the same number of threads, and each figure is the median over the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import qcompile
from qcompile.cli.timing import Stopwatch, without_lookup
from qcompile.codegen.spec import LinearSpec, RowTransform
from qcompile.runtime.batch import Batch
from qcompile.runtime.cpu import CppTarget, NativeSession
from qcompile.runtime.step import derive_step
from qcompile.runtime.step_graph import Step

SMALL = "HuggingFaceTB/SmolLM2-135M"
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_1B |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}


@dataclass(frozen=True)
class Work:
    """The rate is that of the new tokens, or of the prompt where there are none."""

    prompt: int
    new: int
    batch: int = 1


WORK = {"decode": Work(1, 128), "prefill": Work(512, 0), "deep": Work(2048, 128), "batch": Work(1, 128, 8)}


def run(*command: object, **options: Any) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def save_original(work: Path, name: str) -> None:
    if (work / "original").exists():
        return
    if name == "1b":
        config = transformers.LlamaConfig(**LLAMA_1B, max_position_embeddings=8192)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model.save_pretrained(work / "original")
    transformers.AutoTokenizer.from_pretrained(SMALL if name == "1b" else name).save_pretrained(work / "original")


def gguf_files(work: Path, llama: Path, name: str, types: Sequence[str]) -> dict[str, Path]:
    """llama.cpp's own files of a model, by type. Those that `work` lacks are made."""
    files, wide = {kind: work / f"{kind.lower()}.gguf" for kind in types}, work / "16.gguf"
    if missing := [kind for kind, file in files.items() if not file.exists()]:
        save_original(work, name)
        run(sys.executable, llama / "convert_hf_to_gguf.py", work / "original", "--outfile", wide)
        for kind in missing:
            run(llama / "build/bin/llama-quantize", wide, work / "partial.gguf", kind, torch.get_num_threads())
            (work / "partial.gguf").rename(files[kind])
        wide.unlink()
    return files


def prepare(arguments: argparse.Namespace) -> None:
    work, large = arguments.work, arguments.model == "1b"
    save_original(work, arguments.model)
    gguf_files(work, arguments.llama_cpp, arguments.model, ["Q4_0"])
    # Every step that "auto" may add to a token's time. Random weights have nothing to calibrate, so no act-order.
    recipe = {"method": "rtn"} if large else {"calibration": arguments.calibration, "act_order": "group"}
    recipe["rotate"] = ("online", "R2", "R4")
    if not (arguments.artifact or (work / "artifact").exists()):
        qcompile.compile(work / "original", **recipe).save(work / "artifact")


def generate_rate(model: Any, work: Work) -> float:
    """Tokens a second through `generate`, choosing each token included."""
    ids, clock = torch.randint(100, 10000, (work.batch, work.prompt)), Stopwatch()
    options = {"max_new_tokens": work.new + 1, "do_sample": False, "eos_token_id": None, "streamer": clock}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options, **without_lookup(model))
    start, first, last = clock.times[0], clock.times[1], clock.times[work.new + 1]
    return work.batch * (work.new / (last - first) if work.new else work.prompt / (first - start))


def llama_rate(folder: Path, model: Path, flash: str, work: Work) -> float:
    common = ("-m", model, "-t", torch.get_num_threads(), "-fa", flash)
    if work.batch > 1:
        sizes = ("-npp", work.prompt, "-ntg", work.new, "-npl", work.batch, "-c", 256 * work.batch)
        output = run(folder / "build/bin/llama-batched-bench", *common, *sizes, "--output-format", "jsonl")
        return next(json.loads(line)["speed_tg"] for line in output.splitlines() if line.startswith("{"))
    sizes = ("-p", 0, "-n", work.new, "-d", work.prompt - 1) if work.new else ("-p", work.prompt, "-n", 0)
    return json.loads(run(folder / "build/bin/llama-bench", *common, *sizes, "-r", 1, "-o", "json"))[0]["avg_ts"]


def race(title: str, contenders: dict[str, Callable[[], float]], rounds: int) -> None:
    """Prints the rates, and the first contender's over the best of the others'."""
    results = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    rates = {name: [result[name] for result in results] for name in contenders}
    ours, *peers = (statistics.median(values) for values in rates.values())
    print(f"{title}: {ours / max(peers):.2f} x")
    for name, values in rates.items():
        print(f"  {name:<36}{statistics.median(values):>9,.1f} tokens/s ({min(values):,.1f} to {max(values):,.1f})")


def beside_llama(model: Any, llama: Path, file: Path, names: Sequence[str], rounds: int) -> None:
    """Races `model` against llama.cpp on `file`, at each of the `WORK` that is named."""
    generate_rate(model, Work(16, 4))  # llama.cpp warms up too
    for name in names:
        contenders = {"qcompile": partial(generate_rate, model, WORK[name])}
        for flash in ("on", "off"):
            contenders[f"llama.cpp, flash attention {flash}"] = partial(llama_rate, llama, file, flash, WORK[name])
        race(f"{name} beside {file.name}, {WORK[name]}", contenders, rounds)


def speed(arguments: argparse.Namespace) -> None:
    model = qcompile.load(arguments.artifact or arguments.work / "artifact")
    beside_llama(model, arguments.llama_cpp, arguments.work / "q4_0.gguf", arguments.only, arguments.rounds)


def beside_transformers(arguments: argparse.Namespace) -> None:
    original = transformers.AutoModelForCausalLM.from_pretrained(arguments.work / "original", dtype=torch.bfloat16)
    models = {"qcompile": qcompile.load(arguments.work / "artifact"), "transformers bf16": original}
    for model in models.values():
        generate_rate(model, Work(16, 4))
    for name in ("decode", "prefill"):
        race(name, {key: partial(generate_rate, model, WORK[name]) for key, model in models.items()}, arguments.rounds)


def session_with(step: Step, change: Callable[[RowTransform], RowTransform], capacity: int) -> Batch:
    """A session over the same weights, with each linear's prologue changed. Only its speed means anything."""
    calls = [call for call in step.module.modules() if isinstance(getattr(call, "spec", None), LinearSpec)]
    specs = [replace(call.spec, prologue=change(call.spec.prologue)) for call in calls]
    kernels = CppTarget().build(specs)
    for call, spec in zip(calls, specs, strict=True):
        call.kernel = kernels[spec]
    return Batch(partial(NativeSession, replace(step)), 1, capacity)


def rewrites(arguments: argparse.Namespace) -> None:
    """Where weights lie in memory matters more than these do. So one copy is run with and without, token by token."""
    step, token = derive_step(qcompile.load(arguments.work / "artifact")._engine.bound), torch.tensor([[100]])
    changes = {
        "everything": lambda prologue: prologue,
        "R4": lambda prologue: prologue if prologue.norm else replace(prologue, hadamard=0),
        "group act-order": lambda prologue: replace(prologue, permute=False),
    }
    added: dict[str, list[float]] = {name: [] for name in list(changes)[1:]}
    for _ in range(arguments.rounds):
        sessions = {name: session_with(step, change, 128) for name, change in changes.items()}
        seconds: dict[str, list[float]] = {name: [] for name in changes}
        for position in torch.arange(128).view(-1, 1, 1):
            for name, session in sessions.items():
                start = time.perf_counter()
                session.advance(token, position)
                seconds[name].append(time.perf_counter() - start)
        for name, values in added.items():
            values.append(
                statistics.median(a / b - 1 for a, b in zip(seconds["everything"], seconds[name], strict=True))
            )
    for name, values in added.items():
        print(f"{name}: {statistics.median(values):+.1%} decode time ({min(values):+.1%} to {max(values):+.1%})")


def seconds_to_output(*command: object, **environment: str) -> float:
    start, words = time.perf_counter(), [sys.executable, *map(str, command)]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
    ) as child:
        if not child.stdout.read(1):
            sys.exit(f"{words} printed nothing")
        seconds = time.perf_counter() - start
        child.communicate()
    return seconds


def start(arguments: argparse.Namespace) -> None:
    artifact = arguments.work / "artifact"
    command = ("-m", "qcompile", "generate", artifact, "The capital of France is", "--max-new-tokens", 4)
    imports = (
        "import sys, torch, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1]); print(flush=True)"
    )
    with tempfile.TemporaryDirectory() as cache:
        generate = partial(seconds_to_output, *command, QCOMPILE_CACHE=cache)
        print(f"first token with an empty cache: {generate():.1f} s")
        pairs = [(generate(), seconds_to_output("-c", imports, artifact)) for _ in range(arguments.rounds)]
    warm, bare = map(statistics.median, zip(*pairs, strict=True))
    print(f"warm: {warm:.1f} s, {warm - bare:+.1f} s beside importing torch and loading the tokenizer")


_DECODE = """
import sys, psutil, torch, qcompile
class Watch:
    most = psutil.Process().memory_info()
    def put(self, tokens):
        if tokens.ndim == 1:  # a new token, and not the prompt
            self.most = max(self.most, psutil.Process().memory_info())
    def end(self): pass
model, watch = qcompile.load(sys.argv[1]), Watch()
model.generate(torch.arange(512)[None], max_new_tokens=128, do_sample=False, eos_token_id=None, streamer=watch)
print(watch.most.rss, watch.most.shared, *sys.modules)
"""
_IMPORT = """
import importlib.util, sys, psutil, torch
for name in sys.argv[1:]:
    if name not in sys.modules and name.partition(".")[0] in ("qcompile", "torch") and importlib.util.find_spec(name):
        importlib.import_module(name)
print((memory := psutil.Process().memory_info()).rss, memory.shared)
"""


def memory(arguments: argparse.Namespace) -> None:
    """The peak while decoding 128 tokens after 512, less the KV cache and a process with the same imports (Linux)."""
    artifact, config = arguments.work / "artifact", transformers.AutoConfig.from_pretrained(arguments.work / "original")
    resident, shared, *modules = run(sys.executable, "-c", _DECODE, artifact).split()
    bare, bare_shared = map(int, run(sys.executable, "-c", _IMPORT, *modules).split())
    cache = 640 * config.num_hidden_layers * config.num_key_value_heads * 2 * config.head_dim * torch.bfloat16.itemsize
    size, held = sum(path.stat().st_size for path in artifact.iterdir()), int(resident) - bare - cache
    code = int(shared) - bare_shared
    print(f"resident {int(resident) / 1e6:.0f} MB, of which {bare / 1e6:.0f} imports and {cache / 1e6:.0f} KV cache")
    print(f"the rest, {held / 1e6:.0f} MB, is {held / size:.2f} x the artifact's {size / 1e6:.0f} MB")
    print(f"without {code / 1e6:.0f} MB of libraries' code that was paged in, {(held - code) / size:.2f} x")


def main() -> None:
    tasks = {
        task.__name__.removeprefix("beside_"): task
        for task in (prepare, speed, beside_transformers, rewrites, start, memory)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("work", type=Path)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--model", default=SMALL, help="a hub id, or 1b for a random Llama of Llama-3.2-1B's shape")
    parser.add_argument("--calibration", default="self", help="a text file; by default the model writes its own")
    parser.add_argument("--artifact", type=Path, help="for prepare and speed: time this one, and make none")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.task in ("prepare", "speed") and not arguments.llama_cpp:
        parser.error(f"{arguments.task} needs --llama-cpp")
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads")
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
