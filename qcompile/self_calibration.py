"""`calibration="self"`: text that the model writes, sampled from its own distribution at 8 bits."""

import torch
from torch import Tensor

from qcompile.calibration.data import ROW_LENGTH, TEXT_ROWS
from qcompile.companions import Companions
from qcompile.errors import QCompileError
from qcompile.ir.program import Program
from qcompile.model import CompiledModel
from qcompile.passes.quantize_linears import quantize_linears
from qcompile.passes.recipe import Recipe
from qcompile.progress import track
from qcompile.runtime.bind import Machine
from qcompile.scheme import Scheme

_BATCH = 16


def written_rows(program: Program, machine: Machine, seed: int) -> list[Tensor]:
    """Each row grows from a random token, so that the rows differ in subject. A stop token ends none of them."""
    if (limits := program.signature.language_model) is None:
        raise QCompileError("calibration='self' needs a causal language model. Pass samples, or calibration=None.")
    draft = program.copy()
    quantize_linears(draft, Recipe(Scheme(8, symmetric=True), device=machine.device))
    writer = CompiledModel(draft, Companions(), machine)
    length, rows = min(ROW_LENGTH, limits.context or ROW_LENGTH), list[Tensor]()
    on_gpu = machine.device.type == "cuda"
    with torch.random.fork_rng([machine.device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[machine.device.index].manual_seed(seed)
        for starts in track(torch.randint(limits.vocabulary, (TEXT_ROWS, 1)).split(_BATCH), "Writing calibration text"):
            rows += writer.generate(starts, max_new_tokens=length - 1, do_sample=True, top_k=0).cpu().split(1)
    return rows
