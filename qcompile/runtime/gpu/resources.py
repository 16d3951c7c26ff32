"""Read the registers, memory and instructions that each kernel uses from its machine code. No GPU is needed."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcompile.codegen.spec import KernelSpec, RowSpec, is_readable
from qcompile.codegen.triton.attention import PagedSpec, attention_sources
from qcompile.codegen.triton.configs import Regime
from qcompile.codegen.triton.layout import ENCODINGS
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.platform import PLATFORMS, Platform
from qcompile.codegen.triton.recurrence import RecurrenceSpec, recurrence_source
from qcompile.codegen.triton.rowwise import RowwiseSpec, rowwise_kernel
from qcompile.codegen.triton.source import Source
from qcompile.codegen.triton.stage import sources_of
from qcompile.errors import KernelBuildError, QCompileError
from qcompile.runtime.gpu.launch import WORKERS
from qcompile.system.code_cache import cached_source

StepSpec = PagedSpec | RecurrenceSpec | RowwiseSpec
"""The spec of a kernel that has no weight."""

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")


@dataclass(frozen=True)
class KernelResources:
    """What one compiled kernel uses."""

    name: str
    registers: int  # for each thread
    spill_bytes: int  # a thread's stack
    shared_bytes: int
    tensor_cores: bool
    widest_load: int  # from global memory, in bytes
    loop_instructions: int  # in the main loop, or 0 if there is none
    loop_blocking_loads: int  # loads from global memory in that loop that are not prefetched
    tensor_memory: int = 0  # the columns that it takes of sm_100's 512


def kernel_resources(specs: Sequence[KernelSpec], arch: str, others: Sequence[StepSpec] = ()) -> list[KernelResources]:
    """Build and measure the kernels of `specs` for `arch`, such as "sm_90". Encodings with no kernel are skipped."""
    if arch not in PLATFORMS:
        raise QCompileError(f"{arch!r} is not a known GPU architecture. Use one of {', '.join(PLATFORMS)}.")
    platform = PLATFORMS[arch]
    specs = [spec for spec in specs if isinstance(spec, RowSpec) or is_readable(spec.weight, ENCODINGS)]
    stages = (plan(spec, regime, platform) for spec in dict.fromkeys(specs) for regime in Regime)
    sources = [*map(sources_of, stages), *(_sources(spec, platform) for spec in others)]
    return measure(list(dict.fromkeys(source for each in sources for source in each)), platform)


def _sources(spec: StepSpec, platform: Platform) -> Sequence[Source]:
    if isinstance(spec, PagedSpec):
        return attention_sources(spec, platform)
    return [
        rowwise_kernel(spec, platform).source if isinstance(spec, RowwiseSpec) else recurrence_source(spec, platform)
    ]


def measure(sources: Sequence[Source], platform: Platform) -> list[KernelResources]:
    built = _cross_compile(sources, platform)
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(
            pool.map(_read_nvidia if platform.capability else _read_amd, (source.name for source in sources), built)
        )


def _cross_compile(sources: Sequence[Source], platform: Platform) -> list[dict[str, Any]]:
    """Compile into Triton's cache, on all cores."""
    if importlib.util.find_spec("triton") is None:
        raise QCompileError("Building GPU kernels needs Triton. Run `pip install triton`, which works on Linux.")
    target = ("cuda", platform.capability) if platform.capability else ("hip", platform.name)
    try:
        jobs = [
            {
                "path": str(cached_source(source.text, ".py")),
                "name": source.name,
                "signature": source.signature,
                "options": dict(source.options),
                "target": [*target, platform.warp_size],
            }
            for source in sources
        ]
    except KernelBuildError as error:
        raise QCompileError(f"No GPU kernel can be built: {error}.") from error
    script = Path(__file__).with_name("cross_compile.py")
    done = subprocess.run(
        [sys.executable, "-P", str(script), str(WORKERS)],
        input=json.dumps(jobs),
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise QCompileError(f"Triton could not build for {platform.name}:\n{done.stderr[-2000:]}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def _read_nvidia(name: str, built: dict[str, Any]) -> KernelResources:
    command = [built["cuobjdump"], "-res-usage", "-sass", built["code"]]
    tools = {"NVDISASM_PATH": str(Path(built["cuobjdump"]).parent)}
    listing = subprocess.run(command, env=os.environ | tools, capture_output=True, text=True, check=True).stdout
    usage = {key: int(value) for key, value in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in _INSTRUCTION.findall(listing)]

    branches = ((at, re.search(r"0x\w+", operands)) for at, opcode, operands in code if opcode.startswith("BRA"))
    jumps = [(int(target[0], 16), at) for at, target in branches if target]
    loop = _main_loop([[opcode for at, opcode, _ in code if start <= at <= end] for start, end in jumps if start < end])
    loads = [opcode for _, opcode, _ in code if opcode.startswith(("LDG.", "LDGSTS."))]
    widths = (re.search(r"\.[US]?(8|16|64|128)\b", opcode) for opcode in loads)
    return KernelResources(
        name,
        registers=usage["REG"],
        spill_bytes=usage["STACK"],
        shared_bytes=built["shared"],
        tensor_cores=any(_is_dot(opcode) for _, opcode, _ in code),
        widest_load=max((int(width[1]) // 8 if width else 4 for width in widths), default=0),
        loop_instructions=len(loop),
        loop_blocking_loads=sum(opcode.startswith("LDG.") for opcode in loop),
        tensor_memory=built["tensor_memory"],
    )


def _read_amd(name: str, built: dict[str, Any]) -> KernelResources:
    listing = Path(built["code"]).read_text(encoding="utf-8")
    usage = {key: int(value) for key, value in re.findall(r"; (TotalNumVgprs|ScratchSize): (\d+)", listing)}
    lines = re.findall(r"^(?:(\.LBB\w+):|\t([a-z]\w+) *(\S*))", listing, re.MULTILINE)  # a label, or an instruction
    labels = {label: at for at, (label, _, _) in enumerate(lines) if label}
    loops = [lines[labels[target] : at] for at, (_, _, target) in enumerate(lines) if target in labels]
    loop = _main_loop([[opcode for _, opcode, _ in each if opcode] for each in loops])
    widths = re.findall(r"\t(?:global|buffer)_load_dword(?:x(\d))?", listing)
    return KernelResources(
        name,
        registers=usage["TotalNumVgprs"],
        spill_bytes=usage["ScratchSize"],
        shared_bytes=built["shared"],
        tensor_cores="v_mfma" in listing,
        widest_load=max((4 * int(words or 1) for words in widths), default=0),
        loop_instructions=len(loop),
        loop_blocking_loads=sum(opcode.startswith(("global_load", "buffer_load")) for opcode in loop),
    )


def _main_loop(loops: list[list[str]]) -> list[str]:
    """The opcodes of the longest loop that uses tensor cores, or else of the longest."""
    return max(loops, key=lambda loop: (any(map(_is_dot, loop)), len(loop)), default=[])


def _is_dot(opcode: str) -> bool:
    return opcode.startswith("v_mfma") or ("MMA" in opcode.split(".")[0] and "FMA" not in opcode)
