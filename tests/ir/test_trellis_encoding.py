"""The trellis encoding, against the formula and the tables that docs/artifact.md publishes."""

import re
from pathlib import Path

import pytest
import torch
from weights import same_weight

from qcompile.ir.encodings import EncodingError, TrellisEncoding

SPECIFICATION = (Path(__file__).parents[2] / "docs" / "artifact.md").read_text().split("#### Trellis codes")[1]


def published_table(bits):
    runs = [run.split(" to ") for run in re.search(rf"^\| {bits} \| (.*) \|$", SPECIFICATION, re.M)[1].split(", ")]
    upper = [number + 0.5 for run in runs for number in range(int(run[0]), int(run[-1]) + 1)]
    return [-level for level in reversed(upper)] + upper


@pytest.mark.parametrize("bits", TrellisEncoding.BITS)
def test_weights_follow_the_published_formula(bits):
    table = published_table(bits)
    for columns, group in (75, 20), (5, 5):
        encoding = TrellisEncoding(3, columns, bits, group)
        codes, scales = torch.randint(2**bits, (3, columns)), torch.randn(3, encoding.groups).half()
        weight, expected = encoding.pack(codes, scales), torch.empty(3, columns)
        for row, row_codes in enumerate(codes.tolist()):
            u = [code & 1 for code in row_codes] + [0] * 24  # negative indices find the zeros
            for c, code in enumerate(row_codes):
                index = 4 * (code >> 1) + 2 * (u[c] ^ u[c - 8] ^ u[c - 16] ^ u[c - 24]) + u[c - 16]
                expected[row, c] = scales[row, c // group].item() * table[index]
        assert torch.equal(weight.dequantize(), expected)
        assert same_weight(encoding.stack([weight[:1], weight[1:]]), weight)
    assert [level - encoding.implied_zero for level in encoding.levels] == table


@pytest.mark.parametrize(("bits", "error"), [(2, 0.0872), (3, 0.0242), (4, 0.00641), (5, 0.00165), (6, 0.000421)])
def test_the_best_path_has_the_documented_error_on_a_gaussian(bits, error):
    encoding, steps = TrellisEncoding(1, 1, bits, 1), 128
    x = torch.special.ndtri((torch.randperm(steps * 512) + 0.5) / (steps * 512)).view(steps, -1, 1)
    levels = (torch.tensor(encoding.levels) - encoding.implied_zero) / encoding.spread
    subsets = [
        sum((window & taps).bit_count() % 2 << 1 - i for i, taps in enumerate(encoding.TAPS)) for window in range(16)
    ]
    costs = torch.tensor([0] + [torch.inf] * 7).expand(512, 8)  # of each history of three path bits
    for values in x:
        misses = (values - levels).square().unflatten(1, (-1, 4)).amin(1)
        costs = (costs.repeat_interleave(2, 1) + misses[:, subsets]).unflatten(1, (2, 8)).amin(1)
    assert costs.amin(1).mean() / steps == pytest.approx(error, rel=0.03)


def test_stored_zero_points_and_other_widths_are_refused():
    with pytest.raises(EncodingError, match="no zero points"):
        TrellisEncoding.from_stored(
            4, 8, {"bits": 4, "group_size": 8}, {"scales": torch.half, "zeros": torch.uint8}, {}
        )
    for bits in 1, 7:
        with pytest.raises(EncodingError, match=f"2 to 6 bits, not {bits}"):
            TrellisEncoding.from_stored(4, 8, {"bits": bits, "group_size": 8}, {"scales": torch.half}, {})
