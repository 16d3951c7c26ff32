"""Count the instructions that the linears' inner loops execute, for each instruction set.

    python benchmarks/cpu_instructions.py [--sets avx2 neon-dotprod] [--formats "4 bits"] [--clang ziglang]

Each loop runs under QEMU, which logs every instruction. No branch of these loops depends on a vector, so x86's vector
instructions are replaced by `nop`, and the sets that QEMU lacks are counted like the others. It needs qemu-user, g++
and g++-aarch64-linux-gnu, on x86 Linux.
"""

import argparse
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from qcompile.codegen.cpu import NATIVE
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.layout import TILE
from qcompile.codegen.cpu.source import kernel_source
from qcompile.codegen.cpu.toolchain import Toolchain
from qcompile.codegen.spec import FloatFormat, Format, LinearSpec
from qcompile.ir.encodings import IntEncoding, Iq4Encoding, KQuantEncoding, TrellisEncoding, Zero

ROWS, COLUMNS = 2 * TILE, 2048
BLOCK = 120  # rows of activations that share one expansion of the weight
FORMATS: dict[str, Format] = {
    "4 bits": IntEncoding(ROWS, COLUMNS, 4, 64),
    "2 bits": IntEncoding(ROWS, COLUMNS, 2, 64),
    "5 bits": IntEncoding(ROWS, COLUMNS, 5, 64),
    "8 bits": IntEncoding(ROWS, COLUMNS, 8, COLUMNS, Zero.IMPLIED),
    "Q4_K": KQuantEncoding.of(ROWS, COLUMNS, 4),
    "IQ4_XS": Iq4Encoding.of(ROWS, COLUMNS),
    "3-bit trellis": TrellisEncoding(ROWS, COLUMNS, 3, 64),
    "float16": FloatFormat(ROWS, COLUMNS, torch.float16),
}


def counts(isa: Isa, form: Format, clang: str | None, folder: Path) -> tuple[float, float]:
    """The instructions for each weight and row of activations: with one row, and with `BLOCK` rows."""
    machine = "aarch64" if isa.is_arm else "x86_64"
    gcc = f"{machine}-linux-gnu-g++"
    with mock.patch.dict(os.environ, CXX=f"{clang} -target {machine}-linux-gnu -w -g0" if clang else gcc):
        toolchain = Toolchain.find(isa)
    compiler = [*toolchain.compiler.command.words, *(flag for flag in toolchain.flags if flag != "-shared")]
    source, assembly, program, log = (folder / name for name in ("loops.cpp", "loops.s", "loops", "log"))
    source.write_text(kernel_source(LinearSpec(form, torch.float32)) + Path(__file__).with_suffix(".cpp").read_text())
    subprocess.run([*compiler, f"-I{NATIVE}", "-S", source, "-o", assembly], check=True)
    text = re.sub(r"^\s*\.addrsig.*", "", assembly.read_text(), flags=re.MULTILINE)
    if not isa.is_arm:
        text = re.sub(r"(^[ \t]+|; )(\{vex\}\s+)?[vk]\w+[^;\n]*", r"\1nop", text, flags=re.MULTILINE)
    assembly.write_text(text)
    subprocess.run([gcc, "-static", assembly, "-o", program], check=True)

    singly = {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}  # its old name and its new one
    command = [f"qemu-{machine}", "-cpu", "max", "-d", "exec,nochain", "-D", log, program]
    strip = int(subprocess.run(command, env=os.environ | singly, stdout=subprocess.PIPE, check=True).stdout)
    with log.open() as lines:
        runs = itertools.groupby(line.endswith(" mark\n") for line in lines)
        _, one, expansion, many, _ = (len(list(run)) / (ROWS * COLUMNS) for is_mark, run in runs if not is_mark)
    return one, many / strip + expansion / BLOCK


def main() -> None:
    sets = {isa.label: isa for isa in Isa}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sets", nargs="+", choices=sets, default=list(sets))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--clang", help="clang++ or ziglang, to compile with in place of GCC")
    arguments = parser.parse_args()
    print(f"Instructions for each weight and row: with one row / with {BLOCK} rows.\n")
    print("| set |", " | ".join(arguments.formats), "|\n|", "--- |" + " --- |" * len(arguments.formats))
    with tempfile.TemporaryDirectory() as folder:
        for label in arguments.sets:
            found = (counts(sets[label], FORMATS[name], arguments.clang, Path(folder)) for name in arguments.formats)
            print(f"| `{label}` |", " | ".join(f"{one:.3f} / {many:.3f}" for one, many in found), "|", flush=True)


if __name__ == "__main__":
    main()
