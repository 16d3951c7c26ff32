import itertools

import pytest
import torch
from weights import published, random_published, same_weight, with_table

from qcompile.ir.encodings import EncodingError, IntEncoding, TableEncoding, Zero
from qcompile.ir.encodings.levels import E4M3, E8M0, look_up, nearest_code

ENCODINGS = [
    kind(6, 21, bits, 8, zero) for kind, bits, zero in itertools.product((IntEncoding, with_table), (1, 3, 8), Zero)
]


def random_weight(encoding):
    codes, zeros = (torch.randint(2**encoding.bits, (6, count)) for count in (21, 3))
    return encoding.pack(codes, torch.randn(6, 3), zeros)


def test_a_weight_holds_the_tensors_and_the_bytes_that_its_encoding_states():
    for encoding in ENCODINGS:
        tensors = random_weight(encoding).tensors
        assert {name: (x.shape, x.dtype) for name, x in tensors.items()} == encoding.tensor_types()
        assert sum(x.nbytes for x in tensors.values()) == encoding.nbytes
        assert encoding.holding(tensors).encoding == encoding


def test_rows_can_be_selected_and_stacked_again():
    for encoding in ENCODINGS:
        weight, order = random_weight(encoding), torch.tensor([4, 0, 0, 5])
        assert torch.equal(weight[order].dequantize(), weight.dequantize()[order])
        assert same_weight(encoding.stack([weight[:1], weight[1:]]), weight)


def test_stacking_widens_the_scales_and_refuses_two_tables():
    narrow, wide = (random_weight(IntEncoding(6, 21, 3, 8, Zero.FLOAT, x)) for x in (torch.float16, torch.float32))
    both = narrow.encoding.stack([narrow, wide])
    assert both.encoding == IntEncoding(12, 21, 3, 8, Zero.FLOAT, torch.float32)
    assert torch.equal(both.dequantize(), torch.cat([narrow.dequantize(), wide.dequantize()]))

    weights = [random_weight(TableEncoding(6, 21, 1, 8, levels=(-1.0, top))) for top in (1.0, 2.0)]
    with pytest.raises(EncodingError, match="differ in their table"):
        weights[0].encoding.stack(weights)


def test_no_level_is_nearer_than_that_of_the_nearest_code():
    for encoding in ENCODINGS:
        values, levels = torch.randn(200) * 2**encoding.bits, encoding.level(torch.arange(2.0**encoding.bits))
        errors = (encoding.level(encoding.nearest(values)) - values).abs()
        torch.testing.assert_close(errors, (levels - values[:, None]).abs().amin(1))


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(TypeError, match="already an encoding named 'int'"):
        type("Other", (IntEncoding,), {"name": "int"})


@pytest.mark.parametrize("encoding", published(6, 512).values(), ids=published(6, 512))
def test_a_published_encoding_keeps_its_tensors_through_selection_and_stacking(encoding):
    weight = random_published(encoding)
    assert {name: (x.shape, x.dtype) for name, x in weight.tensors.items()} == encoding.tensor_types()
    assert same_weight(encoding.stack([weight[:1], weight[1:]]), weight)
    assert torch.equal(weight[torch.tensor([4, 0])].dequantize(), weight.dequantize()[[4, 0]])


def test_the_small_floats_are_those_of_torch():
    codes = torch.arange(256, dtype=torch.uint8)
    for table, dtype in (E4M3, torch.float8_e4m3fn), (E8M0, torch.float8_e8m0fnu):
        theirs = codes.view(dtype).float()
        assert torch.equal(look_up(table, codes)[theirs.isfinite()], theirs[theirs.isfinite()])
    values = torch.randn(5000) * torch.logspace(-3, 3, 5000)
    rounded = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(look_up(E4M3, nearest_code(E4M3, values)), rounded)
