"""The interpreter rejects inline PTX, so these tests run it on a model of its few instructions, from the PTX manual."""

import pytest
import torch
from gpu import cases
from gpu.cases import DEVICE, Layer
from gpu.simulated import ptx, simulated
from gpu.simulated.ptx import execute

from qcompile.codegen.spec import LinearSpec
from qcompile.codegen.triton.layout import planes
from qcompile.codegen.triton.ptx import TURN, WEAVE, Conversion
from qcompile.ir.encodings import IntEncoding, Zero


def bits_of(tensor):
    return tensor.view(torch.int16).numpy()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_code_less_every_zero_is_exact(bits, dtype):
    conversion = Conversion(planes(IntEncoding(1, 1, bits, 1)), dtype)
    codes, zeros = torch.cartesian_prod(torch.arange(2**bits), torch.arange(2**bits))[torch.randperm(4**bits)].T
    fields = []
    for plane in conversion.planes:  # each code at a random field among junk, so neighbours differ in their turns
        at = torch.randint(plane.fields, codes.shape) * plane.bits
        words = torch.randint(2**16, codes.shape) & ~(plane.mask << at) | (codes >> plane.low & plane.mask) << at
        fields.append(execute(TURN.lines, TURN.constraints, words.short().numpy(), (at - plane.low).int().numpy()))
    centre = conversion.centre
    result = execute(centre.lines, centre.constraints, bits_of((zeros + conversion.offset).to(dtype)), *fields)
    assert torch.equal(torch.from_numpy(result).view(dtype).long(), codes - zeros)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_fp8_code_is_exact(dtype):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127])  # those two are NaN
    code = Conversion(planes(IntEncoding(1, 1, 8, 1)), dtype).from_fp8
    result = execute(code.lines, code.constraints, (codes | torch.randint(256, codes.shape) << 8).short().numpy())
    assert torch.equal(torch.from_numpy(result).view(dtype), codes.byte().view(torch.float8_e4m3fn).to(dtype))


def test_levels_are_woven_from_their_own_words_in_any_layout():
    (low, high), at = torch.randint(2**31, (2, 64)).int(), torch.randint(4, (64,)).int()
    result = execute(WEAVE.lines, WEAVE.constraints, low.numpy(), high.numpy(), (0x40 + 0x11 * at).numpy())
    assert torch.equal(torch.from_numpy(result), (low >> 8 * at & 255 | (high >> 8 * at & 255) << 8).short())


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, every other test runs this source")
@pytest.mark.parametrize(
    ("bits", "group", "zero", "rows"),
    [(4, 128, Zero.INTEGER, 1), (7, 32, Zero.FLOAT, 7), (8, 64, Zero.INTEGER, 3), (1, 128, Zero.IMPLIED, 70)],
)
def test_the_source_for_a_real_gpu(bits, group, zero, rows, monkeypatch):
    calls = []
    monkeypatch.setattr(ptx, "execute", lambda *args, pack: calls.append(args) or execute(*args, pack=pack))
    monkeypatch.setattr(cases, "DEVICE", torch.device("cuda"))
    with simulated("sm_80"):
        layer = Layer(LinearSpec(IntEncoding(20, 600, bits, group, zero), torch.float16))
        layer.target.checks_first_use = False
        layer.check(layer.input(rows))
    assert calls
