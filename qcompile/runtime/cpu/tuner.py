"""Choose a linear's tiling: by the cost model, or by timing under `QCOMPILE_TUNE=1`. Timed results are cached."""

import json
import os
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

import torch

from qcompile.codegen.cpu.layout import layout_of
from qcompile.codegen.cpu.tiling import Tiling, alternatives, modelled_tiling
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import LinearSpec
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.system.code_cache import cached_file, cached_path
from qcompile.system.threads import thread_count

_GAIN = 0.97  # a smaller gain than this may be noise, and the model's choice stands
_TURNS = 7


def tiled(kernel: CppKernel, binaries: Iterable[Path]) -> CppKernel:
    """Give the kernel its tiling. The names of its `binaries` identify their source in the cache of tuned results."""
    spec, processor = kernel.spec, torch.cpu.get_capabilities()
    if not isinstance(spec, LinearSpec):
        return kernel
    sizes = (processor.get(f"{level}_cache_size", 0) for level in ("l1d", "l2"))  # which some systems do not tell
    kernel = replace(kernel, tiling=modelled_tiling(spec, *sizes))
    key = repr(([path.name for path in binaries], spec, processor.get("cpu_name"), kernel.tiling, thread_count()))
    if os.environ.get("QCOMPILE_TUNE") != "1" and not cached_path(key, ".json").exists():
        return kernel
    found = cached_file(key, ".json", lambda path: path.write_text(json.dumps(asdict(_fastest(kernel, spec)))))
    return replace(kernel, tiling=Tiling(**json.loads(found.read_text())))


def _fastest(kernel: CppKernel, spec: LinearSpec) -> Tiling:
    """Time the alternatives for one field at a time, each at the numbers of rows where it matters."""
    spec = replace(spec, experts=0, fan=1, patches=None)
    rows, columns = spec.weight.rows, spec.weight.columns
    weight = zeroed_pages(layout_of(spec.weight).nbytes, huge=True).zero_()
    with torch.device("cpu"):
        bias, gain = torch.ones(rows, dtype=torch.float32), torch.ones(columns, dtype=torch.float32)
        operands = Operands((weight,), bias, gain, gain, torch.arange(columns, dtype=torch.int32))

    def seconds(tiling: Tiling, count: int) -> float:
        candidate, x = replace(kernel, spec=spec, tiling=tiling), gain.repeat(count, 1)
        with_residual = operands._replace(residual=bias[: spec.outputs].repeat(count, 1) if spec.residual else None)
        start = time.perf_counter()
        candidate(x, with_residual)
        return time.perf_counter() - start

    best = kernel.tiling
    for field, counts in (("chunk_spans", (8, 128)), ("block_rows", (256,)), ("direct_rows", (2, 4, 6, 8, 12))):
        tilings = [best, *(replace(best, **{field: value}) for value in alternatives(spec)[field])]
        turns = [[[seconds(tiling, count) for count in counts] for tiling in tilings] for _ in range(_TURNS)]
        least = torch.tensor(turns, device="cpu").amin(0)
        ratio, index = (least / least[0]).mean(1).min(0)
        best = tilings[index] if ratio < _GAIN else best
    return best
