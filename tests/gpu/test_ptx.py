"""The interpreter rejects inline PTX, so these tests run it on a model of its few instructions, from the PTX manual."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from gpu.cases import DEVICE, Layer

from qcompile.codegen.spec import LinearSpec
from qcompile.codegen.triton.configs import Regime
from qcompile.codegen.triton.layout import planes
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.codegen.triton.ptx import TURN, Conversion
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.runtime.gpu.target import run


def fma(dtype, *registers):
    a, b, c = (torch.from_numpy(register.copy().view(np.int16)).view(dtype).double() for register in registers)
    return (a * b + c).to(dtype).view(torch.int16).numpy().view(np.uint32)


def lop3(a, b, c, table):
    minterms = [
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table[0] >> i & 1
    ]
    return np.bitwise_or.reduce(minterms)


def prmt(a, b, selector):
    source = np.stack([a, b], 1).view(np.uint8)
    return source[:, [selector[0] >> shift & 7 for shift in (0, 4, 8, 12)]].copy().view(np.uint32)[:, 0]


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "lop3.b32": lop3,
    "prmt.b32": prmt,
    "setp.ne.b32": np.not_equal,
    "shf.r.wrap.b32": lambda low, high, n: ((high.astype(np.uint64) << 32 | low) >> (n & 31)).astype(np.uint32),
    "fma.rn.f16x2": partial(fma, torch.float16),
    "fma.rn.bf16x2": partial(fma, torch.bfloat16),
}


def execute(lines, constraints, *operands):
    """As `pack=2` does: two 16-bit elements share a register, and two 32-bit ones take one each."""
    inputs = []
    for operand in operands:
        inputs += list(np.ascontiguousarray(operand).reshape(-1, 2).view(np.uint32).T)
    assert len(constraints.split(",")) == 1 + len(inputs)
    registers = {f"${index + 1}": value for index, value in enumerate(inputs)}
    for line in lines:
        if line.startswith(".reg"):
            continue
        guard, opcode, rest = re.fullmatch(r"(?:@(\w+) )?(\S+) (.*);", line).groups()
        target, *names = rest.split(", ")
        values = [np.full_like(inputs[0], int(name, 16)) if name[:2] == "0x" else registers[name] for name in names]
        result = INSTRUCTIONS[opcode](*values)
        registers[target] = np.where(registers[guard], result, registers[target]) if guard else result
    return np.ascontiguousarray(registers["$0"]).view(np.int16)


def bits_of(tensor):
    return tensor.view(torch.int16).numpy()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_code_less_every_zero_is_exact(bits, dtype):
    conversion = Conversion(bits, dtype)
    codes, zeros = torch.cartesian_prod(torch.arange(2**bits), torch.arange(2**bits))[torch.randperm(4**bits)].T
    fields = []
    for plane in planes(bits):  # each code at a random field among junk, so neighbours also differ in their turns
        at = torch.randint(plane.fields, codes.shape) * plane.bits
        words = torch.randint(2**16, codes.shape) & ~(plane.mask << at) | (codes >> plane.low & plane.mask) << at
        fields.append(execute(TURN.lines, TURN.constraints, words.short().numpy(), (at - plane.low).int().numpy()))
    centre = conversion.centre
    result = execute(centre.lines, centre.constraints, bits_of((zeros + conversion.offset).to(dtype)), *fields)
    assert torch.equal(torch.from_numpy(result).view(dtype).long(), codes - zeros)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, every other test runs this source")
@pytest.mark.parametrize(
    ("bits", "group", "zero", "rows"),
    [(4, 128, Zero.INTEGER, 1), (7, 32, Zero.FLOAT, 7), (8, 64, Zero.INTEGER, 3), (1, 128, Zero.IMPLIED, 70)],
)
def test_the_source_for_a_real_gpu(bits, group, zero, rows, monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    calls = []

    def inline_asm(text, constraints, arguments, dtype, is_pure, pack):
        calls.append(pack)
        lines = [line.strip() for line in text.splitlines()[1:-1]]
        result = execute(lines, constraints, *(argument.handle.data for argument in arguments))
        data = result.view(np.float16 if dtype == tl.float16 else np.int16).reshape(arguments[0].handle.data.shape)
        return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, [*data.shape]))

    monkeypatch.setattr(tl, "inline_asm_elementwise", inline_asm)
    spec = LinearSpec(IntEncoding(20, 600, bits, group, zero), torch.float16)
    layer = Layer(spec)
    layer.check(layer.input(rows), partial(run, spec, plan(spec, Regime.of(rows), PLATFORMS["sm_80"])))
    assert set(calls) == {2}
