"""A model of the few PTX instructions that qcompile writes, from the PTX manual. Triton's interpreter has none."""

import re
from functools import partial

import numpy as np
import torch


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
    nibbles = selector[:, None] >> np.array([0, 4, 8, 12], np.uint32) & 15
    chosen = np.take_along_axis(source, (nibbles & 7).astype(np.intp), 1)
    return np.where(nibbles & 8, (chosen >> 7) * np.uint8(255), chosen).view(np.uint32)[:, 0]  # 8 copies the sign


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "lop3.b32": lop3,
    "prmt.b32": prmt,
    "setp.ne.b32": np.not_equal,
    "shf.r.wrap.b32": lambda low, high, n: ((high.astype(np.uint64) << 32 | low) >> (n & 31)).astype(np.uint32),
    "fma.rn.f16x2": partial(fma, torch.float16),
    "fma.rn.bf16x2": partial(fma, torch.bfloat16),
}


def execute(lines, constraints, *operands, pack=2):
    """Take `pack` elements at a time. Two 16-bit elements share a register, and 32-bit ones take one each."""
    inputs = []
    for operand in operands:
        inputs += list(np.ascontiguousarray(operand).reshape(-1, pack).view(np.uint32).T)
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
