"""What each rank of `test_ranks` runs: the command with its arguments, and then the library."""

import os
import sys
from pathlib import Path

import torch

import qcompile
from qcompile.cli import main
from qcompile.passes import solve

folder, rank, seen = Path(sys.argv[1]), os.environ["RANK"], []
real = solve.Moments.of


def watched(rows, *others):
    if rank == "1" and len(seen) == 3 and os.environ.get("FAIL"):
        os._exit(9)
    seen.append(sum(map(len, rows)))
    (folder / f"seen{rank}").write_text(" ".join(map(str, seen)))
    return real(rows, *others)


solve.Moments.of = watched
try:
    main(sys.argv[2:])
except SystemExit as ending:
    if ending.code:
        raise
solve.Moments.of = real

torch.manual_seed(0)
model, x = torch.nn.Linear(16, 8), torch.randn(2, 16)  # one batch, too small to share, so one rank has no data
compiled = qcompile.compile(model, calibration=[x], method="gptq", kernels="reference")
compiled.save(folder / "both")
assert compiled._ranks.size == 2 and torch.equal(qcompile.load(folder / "both", kernels="reference")(x), compiled(x))
