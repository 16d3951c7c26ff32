"""The measurements of `qcompile bench`. Each model runs in a separate process, to isolate its peak memory."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from qcompile.cli.flags import RunFlags
from qcompile.cli.subject import kernel_names
from qcompile.cli.timing import Stopwatch, without_lookup
from qcompile.errors import KernelBuildError, QCompileError
from qcompile.formats import artifact
from qcompile.formats.pretrained.loading import load_pretrained
from qcompile.ir.ops import EMBEDDINGS
from qcompile.ir.program import constant_of, is_constant
from qcompile.ir.split_model import programs_of
from qcompile.model import CompiledModel
from qcompile.runtime.cpu import memory_bandwidth
from qcompile.system.progress import note

_COPY_BYTES = 2**29  # well past a GPU's L2


@dataclass(frozen=True)
class Work:
    prompt_tokens: int
    new_tokens: int
    batch: int
    repeats: int
    vocabulary: int


@dataclass(frozen=True)
class Speed:
    runs_on: str
    decode_tokens_per_second: float  # over the whole batch, as is the next
    prefill_tokens_per_second: float
    bytes_per_second: float  # of weights, in decoding. A table that is only looked up does not count.
    peak_bytes: int  # resident, the interpreter included; or allocated on the GPU
    bytes: int


def isolated(description: str, function: Callable[..., Speed], *arguments: Any) -> Speed:
    """Run `function` in a new process. Except on Windows, a spawned one would inherit this one's peak memory."""
    note(f"{description}...")  # a progress bar would take a core's time from it
    method = "spawn" if sys.platform == "win32" else "forkserver"
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise QCompileError(
                f"{description} ended abruptly, as when memory runs out. Lower --batch, or pass --alone."
            ) from error


def quantized(folder: str, work: Work, run: RunFlags) -> Speed:
    program, assets = artifact.load(folder)
    # With no checksum, no weights are written to the cache while this is timed. `folder` may be a temporary one too.
    model = CompiledModel(program, replace(assets, checksum=None), run.start())
    nodes = (node for part in programs_of(program) for node in part.graph.nodes if is_constant(node))
    read = {constant_of(node) for node in nodes if any(user.target not in EMBEDDINGS for user in node.users)}
    return _speed(model, kernel_names(model), work, sum(constant.nbytes for constant in read), program.report.bytes)


def original(source: str, dtype: torch.dtype, work: Work, run: RunFlags) -> Speed:
    model: Any = load_pretrained(source, dtype).to(run.start().device)
    tables = {module for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    read = {weight for module in model.modules() if module not in tables for weight in module.parameters(False)}
    name = f"transformers {str(dtype).removeprefix('torch.')}"
    return _speed(model, name, work, sum(x.nbytes for x in read), sum(x.nbytes for x in model.parameters()))


def _speed(model: Any, runs_on: str, work: Work, read_bytes: int, size: int) -> Speed:
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(work.vocabulary, (work.batch, work.prompt_tokens), generator=generator).to(model.device)

    def timed(ids: torch.Tensor, steps: int) -> Stopwatch:
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "eos_token_id": None}
        greedy, watch = greedy | without_lookup(model), Stopwatch()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps, streamer=watch, **greedy)
        return watch

    timed(prompt, 1), timed(prompt[:, :1], 2)  # builds whatever is built on first use
    prefill = statistics.median(timed(prompt, 1).prefill_seconds for _ in range(work.repeats))
    steps = statistics.median(timed(prompt[:, :1], work.new_tokens + 1).decode_rate or 0 for _ in range(work.repeats))
    return Speed(runs_on, steps * work.batch, prompt.numel() / prefill, steps * read_bytes, _peak(model.device), size)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def bandwidth(device: torch.device) -> float | None:
    """The bytes a second that the device's memory can move, if that can be measured."""
    if device.type == "cuda":
        return _copy_rate(device)
    try:
        return memory_bandwidth()
    except KernelBuildError as error:
        note(f"warning: The machine's memory bandwidth is not measured: {error}.")
        return None


def _copy_rate(device: torch.device) -> float:
    source, target = torch.zeros(2, _COPY_BYTES, dtype=torch.uint8, device=device)

    def seconds(copies: int) -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / copies

    return 2 * _COPY_BYTES / min(seconds(20) for _ in range(3))  # each byte is read, then written
