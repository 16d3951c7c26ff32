import pytest

from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.toolchain import supported_isas
from qcompile.runtime.cpu import CppTarget


@pytest.fixture(params=Isa, ids=lambda isa: isa.label)
def target(request, monkeypatch):
    """A target for each instruction set, which is also what `qcompile.compile` then uses."""
    if request.param not in supported_isas():
        pytest.skip(f"this processor lacks {request.param.label}")
    monkeypatch.setenv("QCOMPILE_CPU_ISA", request.param.label)
    return CppTarget()
