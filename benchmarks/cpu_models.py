"""Whole models on the CPU, beside llama.cpp's Q4_0 and transformers in bf16.

    python benchmarks/cpu_models.py prepare WORK --llama-cpp FOLDER [--model 1b]
    python benchmarks/cpu_models.py speed WORK --llama-cpp FOLDER [--only decode] [--artifact DIR]
    python benchmarks/cpu_models.py kl WORK --text FILE [--artifact DIR]
    python benchmarks/cpu_models.py transformers | rewrites | memory WORK
    python benchmarks/cpu_models.py start WORK [--artifact DIR]

`prepare` fills the folder WORK with all that the others measure, and keeps what is already there. FOLDER is a checkout
of llama.cpp, built natively in `build`; its converter needs the sentencepiece package. Peers take turns within each
round, on the same number of threads, and each figure is the median over the rounds. To hold both sides to AVX2, set
QCOMPILE_CPU_ISA=avx2, and give a llama.cpp that was built with -DGGML_NATIVE=OFF -DGGML_AVX2=ON.
"""

import argparse
import ctypes
import json
import os
import shutil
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
from qcompile.calibration.data import text_rows
from qcompile.cli.timing import Stopwatch, without_lookup
from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa, load_threaded
from qcompile.codegen.spec import LinearSpec, RowTransform
from qcompile.formats.artifact import load as load_artifact
from qcompile.formats.artifact import save as save_artifact
from qcompile.metrics import accuracy
from qcompile.runtime.batch import Batch
from qcompile.runtime.cpu import CppTarget, NativeSession, memory_bandwidth
from qcompile.runtime.step import derive_step
from qcompile.runtime.step_graph import Step
from qcompile.system.threads import thread_count

SMALL = "HuggingFaceTB/SmolLM2-135M"
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_1B |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
Limits = dict[str, Callable[[], float]]


@dataclass(frozen=True)
class Work:
    """The rate is that of the new tokens, or of the prompt where there are none."""

    prompt: int
    new: int
    batch: int = 1


WORK = {"decode": Work(1, 128), "prefill": Work(512, 0), "deep": Work(4096, 128), "batch": Work(1, 128, 8)}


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
    if not (arguments.artifact or (work / "artifact").exists()):
        calibration = arguments.calibration
        if large and calibration != "self":  # four short rows give the same recipe in a few minutes
            tokenizer = transformers.AutoTokenizer.from_pretrained(work / "original")
            calibration = torch.stack(text_rows(Path(calibration), tokenizer, 4)[0])[:, :128]
        qcompile.compile(work / "original", calibration=calibration).save(work / "artifact")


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


def race(title: str, contenders: dict[str, Callable[[], float]], rounds: int, limits: Limits | None = None) -> None:
    """Prints the rates, and the first contender's over the best of the others' and over each of the `limits`."""
    results = [{name: measure() for name, measure in (contenders | (limits or {})).items()} for _ in range(rounds)]
    rates = {name: [result[name] for result in results] for name in results[0]}
    ours, *peers = (statistics.median(rates[name]) for name in contenders)
    print(f"{title}: {ours / max(peers):.2f} x")
    for name, values in rates.items():
        rate = statistics.median(values)
        share = f", of which {ours / rate:.0%} is reached" * (name not in contenders)
        print(f"  {name:<36}{rate:>9,.1f} tokens/s ({min(values):,.1f} to {max(values):,.1f}){share}")


def int8_peak(narrow: bool) -> float:
    """Products a second, by cpu_peak.cpp."""
    source = Path(__file__).with_name("cpu_peak.cpp").read_text(encoding="utf-8")
    multiply = load_threaded(Toolchain.find(chosen_isa()).build(source)).qc_multiply
    multiply.restype, multiply.argtypes = ctypes.c_double, (ctypes.c_bool, ctypes.c_int64, ctypes.c_int)

    def rate() -> float:
        start = time.perf_counter()
        return multiply(narrow, 10_000_000, thread_count()) / (time.perf_counter() - start)

    return max(rate() for _ in range(5))


def limits_of(model: Any, work: Work) -> Limits:
    """The rates at which the machine would do a dense Llama's work, if only its memory or its multipliers counted."""
    config = model.config
    width, layers = config.hidden_size, config.num_hidden_layers
    keys = config.num_key_value_heads * width // config.num_attention_heads
    if not work.new:  # the last layer needs only its keys and values, but for one token
        weights = (layers - 1) * width * (2 * width + 2 * keys + 3 * config.intermediate_size) + width * 2 * keys
        products = weights + (layers - 1) * width * work.prompt
        return {
            "the int8 peak": lambda: int8_peak(narrow=False) / products,
            "the peak with sums in 16 bits": lambda: int8_peak(narrow=True) / products,
        }
    cache = work.batch * layers * 2 * keys * 2 * (work.prompt + work.new / 2)
    return {"the memory's bandwidth": lambda: work.batch * memory_bandwidth() / (model.report.bytes + cache)}


def beside_llama(model: Any, llama: Path, file: Path, names: Sequence[str], rounds: int) -> None:
    """Races `model` against llama.cpp on `file`, at each of the `WORK` that is named."""
    generate_rate(model, Work(16, 4))  # llama.cpp warms up too
    for name in names:
        contenders = {"qcompile": partial(generate_rate, model, WORK[name])}
        for flash in ("on", "off"):
            contenders[f"llama.cpp, flash attention {flash}"] = partial(llama_rate, llama, file, flash, WORK[name])
        race(f"{name} beside {file.name}, {WORK[name]}", contenders, rounds, limits_of(model, WORK[name]))


def speed(arguments: argparse.Namespace) -> None:
    model = qcompile.load(arguments.artifact or arguments.work / "artifact")
    beside_llama(model, arguments.llama_cpp, arguments.work / "q4_0.gguf", arguments.only, arguments.rounds)


def kl(arguments: argparse.Namespace) -> None:
    """The KL divergence of both contenders from the float32 model. llama.cpp's weights meet unrounded activations."""
    work = arguments.work
    original = transformers.AutoModelForCausalLM.from_pretrained(work / "original", dtype=torch.float32)
    rows = text_rows(arguments.text, transformers.AutoTokenizer.from_pretrained(work / "original"), arguments.rows)[0]
    ours = qcompile.load(arguments.artifact or work / "artifact")
    for name, model in ("qcompile", ours), ("Q4_0", qcompile.load(work / "q4_0.gguf", exact_activations=True)):
        print(f"{name}: KL {accuracy(original, model, rows).kl:.4f} in {model.report.bytes / 1e6:.0f} MB")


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
        call.order = torch.arange(spec.weight.columns, dtype=torch.int32) if spec.prologue.permute else None
    return Batch(partial(NativeSession, replace(step)), 1, capacity)


def rewrites(arguments: argparse.Namespace) -> None:
    """Where weights lie in memory matters more than these do. So one copy is run with and without, token by token.

    Act-order is added to the default artifact as a permutation that moves nothing. That is as much work as any other,
    and leaves the activations as they are, so the guard has the same work too.
    """
    model = qcompile.load(arguments.artifact or arguments.work / "artifact")
    step, prompt = derive_step(model._engine.bound), model.tokenizer("Long ago,", return_tensors="pt").input_ids
    tokens = model.generate(prompt, do_sample=True, max_length=128, eos_token_id=None).view(-1, 1, 1)  # likely text
    changes = {
        "default": lambda prologue: prologue,
        "no R4": lambda prologue: prologue if prologue.norm else replace(prologue, hadamard=0),
        "act-order": lambda prologue: replace(prologue, permute=bool(prologue.hadamard)),
    }
    pairs = {"R4": ("default", "no R4"), "group act-order": ("act-order", "default")}
    added: dict[str, list[float]] = {name: [] for name in pairs}
    for _ in range(arguments.rounds):
        sessions = {name: session_with(step, change, 128) for name, change in changes.items()}
        seconds: dict[str, list[float]] = {name: [] for name in changes}
        for token, position in zip(tokens, torch.arange(128).view(-1, 1, 1), strict=True):
            for name, session in sessions.items():
                start = time.perf_counter()
                session.advance(token, position)
                seconds[name].append(time.perf_counter() - start)
        for name, (more, less) in pairs.items():
            added[name].append(statistics.median(a / b - 1 for a, b in zip(seconds[more], seconds[less], strict=True)))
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


_LOAD = """
import sys, qcompile
model = qcompile.load(sys.argv[1])
import torch
print(model.generate(torch.arange(5)[None], max_new_tokens=1), flush=True)
"""


def start(arguments: argparse.Namespace) -> None:
    """From a process's start to its first token, beside a process that only imports torch."""
    with tempfile.TemporaryDirectory(dir=arguments.work) as name:
        folder = (scratch := Path(name)) / "artifact"
        save_artifact(*load_artifact(arguments.artifact or arguments.work / "artifact"), folder)  # as this code does
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
        seconds = partial(seconds_to_output, QCOMPILE_CACHE=str(scratch / "cache"), **bytecode)
        generate = ("-m", "qcompile", "generate", folder, "The capital of France is", "--max-new-tokens", 4)
        commands = {
            "import torch": ("-c", "import torch; print(flush=True)"),
            "cold": generate,
            "warm": generate,
            "warm, by qcompile.load": ("-c", _LOAD, folder),
        }
        seconds(*generate)  # which writes the bytecode
        rounds = []
        for _ in range(arguments.rounds):
            shutil.rmtree(scratch / "cache")
            rounds.append([seconds(*command) for command in commands.values()])
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for label, median in zip(commands, medians, strict=True):
        print(f"{label}: {median:.2f} s ({median - medians[0]:+.2f})")


_DECODE = """
import sys, psutil, torch, qcompile
class Watch:
    most = psutil.Process().memory_info()
    def put(self, tokens):
        if tokens.ndim == 1:  # a new token, and not the prompt
            self.most = max(self.most, psutil.Process().memory_info())
    def end(self): pass
model, watch = qcompile.load(sys.argv[1]), Watch()
options = dict(do_sample=False, eos_token_id=None, prompt_lookup_num_tokens=0)
model.generate(torch.arange(512)[None], max_new_tokens=128, streamer=watch, **options)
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
        for task in (prepare, speed, kl, beside_transformers, rewrites, start, memory)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("work", type=Path)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--model", default=SMALL, help="a hub id, or 1b for a random Llama of Llama-3.2-1B's shape")
    parser.add_argument("--calibration", default="self", help="a text file; by default the model writes its own")
    parser.add_argument("--artifact", type=Path, help="take this one, and make none")
    parser.add_argument("--text", type=Path, help="for kl: the text to score")
    parser.add_argument("--rows", type=int, default=16, help="for kl: of 512 tokens")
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
