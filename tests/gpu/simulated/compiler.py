"""A script: for each launch on a line of stdin, it compiles the kernel as Triton would there, and prints what it needs.

It has a process to itself, because Triton cannot compile in one that imported it under `TRITON_INTERPRET=1`.
"""

import json
import os
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.errors import TritonError


class Pointer:
    def __init__(self, dtype, address):
        self.dtype, self.data_ptr = dtype, lambda: address


def build(path, name, arguments, options, target):
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda index: 0)
    driver.get_current_target = lambda: GPUTarget(**target)
    triton.runtime.driver.set_active(driver)
    arguments = [Pointer(*x) if isinstance(x, list) else x for x in arguments]
    kernel = runpy.run_path(path)[name].warmup(*arguments, grid=(1,), **options)
    if target["backend"] == "cuda":
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", kernel.metadata_group[f"{name}.cubin"]]
        listing, patterns = subprocess.check_output(command, text=True), (r"REG:(\d+)", r"STACK:(\d+)")
    else:
        listing, patterns = kernel.asm["amdgcn"], (r"\.vgpr_count: +(\d+)", r"\.private_segment_fixed_size: +(\d+)")
    registers, spills = (int(re.search(pattern, listing)[1]) for pattern in patterns)
    return {
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", 0) or 0,
        "threads": kernel.metadata.num_warps * target["warp_size"],
        "registers": registers,
        "spills": spills,
    }


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Triton prints some of its errors
    for line in sys.stdin:
        try:
            answer = build(*json.loads(line))
        except Exception as error:  # noqa: BLE001
            answer = {"error": f"{type(error).__name__}: {error}", "is_tritons": isinstance(error, TritonError)}
        print(json.dumps(answer), file=answers, flush=True)
