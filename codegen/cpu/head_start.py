"""Build the library's core and its usual repacker before torch has been imported and can describe the processor."""

import os
import re
import shutil
import threading
from contextlib import suppress

from qcompile.codegen.cpu.compiler import installed_commands
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.part import CORE, PLAIN_REPACK
from qcompile.codegen.cpu.toolchain import Toolchain
from qcompile.errors import KernelBuildError
from qcompile.system.code_cache import cache_folder, can_write

_ARM_FEATURES = {"asimd": "neon", "asimddp": "dot"}  # from Linux's names to those of `Isa`


def start_building() -> None:
    (thread := threading.Thread(target=_build)).start()
    thread.join(0.1)  # for the compiler to start. Beside an import, the thread would wait for the GIL at each file


def _build() -> None:
    """Guess the toolchain from Linux's list of features. A wrong guess costs only time, and errors come again later."""
    with suppress(KernelBuildError, OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
        names = next((line.split() for line in file if re.match(r"(flags|Features)\s*:", line)), [])
        has = {_ARM_FEATURES.get(name, name.replace("_", "")) for name in names}
        asked = os.environ.get("QCOMPILE_CPU_ISA")
        isas = [isa for isa in Isa if has.issuperset(isa.features) and (not asked or asked == isa.label)]
        if isas and not os.environ.get("CXX") and shutil.which("c++") and can_write(cache_folder()):
            toolchain = Toolchain.of(next(installed_commands()), isas[0])
            for source in (CORE.source, PLAIN_REPACK.source):
                toolchain.build(source)
