"""A script: compiles the kernels that stdin lists, with no GPU, and prints where Triton put each result.

It has a process to itself, because Triton cannot compile in one that imported it under `TRITON_INTERPRET=1`.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def build(job: dict[str, Any]) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = job["signature"]
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if "*" in kind}
    module = {"__name__": "kernel"}
    exec(compile(Path(job["path"]).read_text(encoding="utf-8"), job["path"], "exec"), module)
    source = ASTSource(module[job["name"]], signature, attrs=aligned)
    kernel = triton.compile(source, target=GPUTarget(*job["target"]), options=job["options"])
    code = next(path for name, path in kernel.metadata_group.items() if name.endswith((".cubin", ".amdgcn")))
    usage = {"shared": kernel.metadata.shared, "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0}
    return {"code": code, **usage, "cuobjdump": triton.knobs.nvidia.cuobjdump.path}


if __name__ == "__main__":
    with ThreadPoolExecutor(int(sys.argv[1])) as pool:
        for built in pool.map(build, json.load(sys.stdin)):
            print(json.dumps(built), flush=True)
