"""GGUF's block types, against the gguf package's dequantizer."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from weights import published, with_table

from qcompile import QCompileError
from qcompile.formats.external.gguf import blocks
from qcompile.formats.external.gguf.blocks import BLOCK_TYPES, encoding_for, from_blocks, to_blocks, type_for
from qcompile.ir.encodings import IntEncoding, Zero


def random_bytes(kind, rows, columns):
    data = np.random.default_rng(kind).integers(0, 256, gguf.quant_shape_to_byte_shape((rows, columns), kind), np.uint8)
    if kind is Type.MXFP4:
        data[:, ::17] %= 250  # the highest exponents overflow
    return data


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales include NaN
@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_any_bytes_give_the_packages_weights_and_come_back_unchanged(kind, monkeypatch):
    monkeypatch.setattr(blocks, "_STEP", 5 * 768)
    weight = from_blocks(kind, data := random_bytes(kind, 13, 768))
    assert weight.encoding == encoding_for(kind, 13, 768) and type_for(weight.encoding) is kind
    np.testing.assert_array_equal(weight.dequantize().numpy(), gguf.dequantize(data, kind))
    if kind is Type.NVFP4:  # of its scales' codes, 127 and those with a sign are spare
        data.reshape(-1, 36)[:, :4] %= 127
    elif "scales" in weight.tensors:  # a writer refuses NaN there
        data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])[:, [1, 3]] &= 0xBF
    np.testing.assert_array_equal(to_blocks(from_blocks(kind, data), "weight").numpy(), data)


@pytest.mark.parametrize(
    ("bits", "group_size", "zero", "kind"),
    [(4, 64, Zero.INTEGER, "Q4_1"), (5, 160, Zero.FLOAT, "Q5_1"), (8, 128, Zero.IMPLIED, "Q8_0")],
)
def test_longer_groups_and_zero_points_are_written(bits, group_size, zero, kind):
    stored = IntEncoding(3, 160, bits, group_size, zero)
    codes, zeros = (torch.randint(2**bits, (3, count), dtype=torch.uint8) for count in (160, stored.groups))
    weight = stored.pack(codes, torch.randint(-31, 32, zeros.shape) / 64, zeros)  # whose offsets need no rounding
    assert type_for(stored) is Type[kind]
    assert np.array_equal(gguf.dequantize(to_blocks(weight, "weight").numpy(), Type[kind]), weight.dequantize())


def test_what_no_type_holds():
    others = [IntEncoding(2, 64, 3, 32), IntEncoding(2, 64, 8, 32), IntEncoding(2, 64, 4, 16)]
    others += [IntEncoding(2, 48, 4, 32), with_table(2, 64, 4, 32, Zero.IMPLIED), published(2, 256)["fp8_row"]]
    assert not any(map(type_for, others))
    weight = from_blocks(Type.NVFP4, np.zeros((2, 36), np.uint8))
    with pytest.raises(QCompileError, match="up has a scale for the whole tensor"):
        to_blocks(weight.with_tensors(units=torch.full((2, 1), 0.5)), "up")
