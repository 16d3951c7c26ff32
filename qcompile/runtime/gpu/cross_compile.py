"""A script: compiles the kernels that stdin lists, with no GPU, and prints where Triton put each result.

It has a process to itself, because Triton cannot compile in one that imported it under `TRITON_INTERPRET=1`.
"""

import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def main() -> None:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def build(job: dict[str, Any]) -> dict[str, Any]:
        signature = job["signature"]
        aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if "*" in kind}
        source = ASTSource(job["function"], signature, attrs=aligned)
        kernel = triton.compile(source, target=GPUTarget("cuda", job["capability"], 32), options=job["options"])
        cubin = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
        return {"cubin": cubin, "shared": kernel.metadata.shared, "cuobjdump": triton.knobs.nvidia.cuobjdump.path}

    jobs = [job | {"function": runpy.run_path(job["path"])[job["name"]]} for job in json.load(sys.stdin)]
    with ThreadPoolExecutor(int(sys.argv[1])) as pool:
        print(json.dumps(list(pool.map(build, jobs))))


if __name__ == "__main__":
    main()
