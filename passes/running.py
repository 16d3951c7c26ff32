"""Run passes. The graph is verified and dumped after each."""

from collections.abc import Callable, Sequence
from typing import Any

from qcompile.ir.program import Program
from qcompile.ir.verify import verify
from qcompile.system.dump import dump

Pass = Callable[[Program, Any], None]
"""Changes a program in place. The second argument is the `Recipe`, or in `Stage.DEVICE` a `Lowering`."""


def run_passes(program: Program, settings: Any, passes: Sequence[Pass]) -> None:
    for step in passes:
        step(program, settings)
        verify(program, name_of(step))
        dump(f"{name_of(step)}.txt", program.__str__)


def name_of(step: Pass) -> str:
    return getattr(step, "__name__", type(step).__name__).strip("<>")
