"""The attention kernels and their paged cache, against float64."""

import pytest
import torch
from gpu.cases import BFLOAT16, DEVICE
from roundings import cached

from qcompile.codegen.spec import AttentionSpec
from qcompile.codegen.triton.attention import HeadTransform, PagedSpec, attention_sources
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.errors import KernelBuildError
from qcompile.runtime.gpu import attention
from qcompile.runtime.gpu.launch import platform_of
from qcompile.runtime.gpu.pages import PagedCache
from qcompile.runtime.gpu.resources import measure

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def hadamard(size):
    if size & size - 1:
        first = 1 << size.bit_length() - 1
        return torch.block_diag(hadamard(first), hadamard(size - first))
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs).double() / size**0.5


def transformed(spec, x, gain, cos, sin):
    transform, x = spec.transform, x.double()
    if transform.norm_eps is not None:
        x = x / (x.square().mean(-1, keepdim=True) + transform.norm_eps).sqrt() * gain
    if half := transform.rope // 2:
        low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        x = torch.cat([torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin, rest], -1)
    return (x @ hadamard(x.shape[-1]) if transform.hadamard else x).to(spec.dtype).double()


def attend(spec, inputs, real):
    layer, angles = spec.attention, (inputs.cos, inputs.sin)
    q, k = transformed(spec, inputs.q, inputs.q_gain, *angles), transformed(spec, inputs.k, inputs.k_gain, *angles)
    k, v = (cached(x, layer.cache_bits).to(spec.dtype) if layer.cache_bits else x for x in (k, inputs.v))
    k, v = (x.double().repeat_interleave(spec.group, 1) for x in (k, v))
    scores = q @ k.mT * layer.scale
    scores = layer.softcap * (scores / layer.softcap).tanh() if layer.softcap else scores
    slots, counts = torch.arange(real.shape[1]), real.cumsum(1)[:, None]
    age = slots[:, None] - slots
    visible = real[:, None, None] & (age >= 0) & (age < (layer.window or len(age)))
    if layer.chunk:
        chunks = (slots - (counts == 0).sum(2, keepdim=True)) // layer.chunk
        visible = visible & (chunks[..., None] == chunks[:, :, None])
    if layer.slopes:
        scores = scores - inputs.slopes[:, None, None] * (counts[..., None] - counts[:, :, None])
    if layer.biases:
        scores = scores + inputs.biases[:, age.clamp(0, layer.biases - 1)]
    weights = scores.exp() * visible
    sink = inputs.sinks.double().exp()[:, None, None] if layer.sinks else 0
    return (weights / (weights.sum(-1, keepdim=True) + sink)).nan_to_num() @ v


def random_inputs(spec, batch, length):
    """Queries and keys as slices of one linear's result, values that must be copied, and angles that broadcast."""
    layer, transform = spec.attention, spec.transform
    merged = torch.randn(batch, length, layer.heads + layer.kv_heads, layer.key_width).to(spec.dtype).transpose(1, 2)
    v = (torch.randn(batch, layer.kv_heads, length, 2 * layer.value_width) + 1).to(spec.dtype)[..., ::2]
    turns = torch.randn(batch, 1, length, transform.rope)
    angles = [x.to(transform.angle_dtype) for x in (turns.cos(), turns[0, 0].sin()) if transform.rope]
    gains = [1 + torch.randn(layer.key_width) / 4 for _ in "qk"]
    terms = torch.randn(layer.heads), torch.rand(layer.heads) / 4, torch.randn(layer.heads, layer.biases)
    return attention.Inputs(*merged.split([layer.heads, layer.kv_heads], 1), v, *gains, *angles or [None] * 2, *terms)


def run(spec, inputs, real, cuts):
    """Append the tokens in pieces, to the second layer of pages that lie in reverse order and are full of NaN."""
    cache, outputs = PagedCache(*real.shape, 256 + spec.page_bytes, DEVICE), []
    cache.pages.fill_(255)
    cache._tables.copy_(cache._tables.flip(1))
    cache.set_padding(real.to(DEVICE))
    for start, end in zip([0, *cuts], cuts, strict=False):
        cache.start_at(start)
        cut = {
            name: x[..., start:end, :]
            for name in ("q", "k", "v", "cos", "sin")
            if (x := getattr(inputs, name)) is not None
        }
        new = [x if x is None else x.to(DEVICE) for x in inputs._replace(**cut)]
        kernel = attention.decode if end - start == 1 else attention.prefill
        outputs.append(kernel(spec, platform_of(DEVICE), cache.sequences, 256, attention.Inputs(*new)).cpu())
    assert (cache.pages[..., :256] == 255).all()
    return torch.cat(outputs, 2)


def padding(length):
    """Sequences of three lengths: one is whole, one begins late and has holes, and one is empty."""
    real = torch.ones(3, length, dtype=torch.bool)
    real[1, : length // 3] = real[1, 2 * length // 3 :: 4] = real[2] = False
    return real


@pytest.mark.parametrize("dtype", [F16, BFLOAT16])
@pytest.mark.parametrize(
    ("layer", "transform", "cuts", "splits"),
    [
        (AttentionSpec(2, 2, 16, 16, 0.25), HeadTransform(None, 16, F16, 16), [1, 2, 5, 6], 2),
        (AttentionSpec(3, 1, 80, 24, 0.1), HeadTransform(1e-2, 20, F32, 64), [63, 64, 65, 67, 68], 2),
        (AttentionSpec(17, 1, 12, 12, 0.3, window=1), HeadTransform(1e-2), [3, 4], 1),
        (AttentionSpec(1, 1, 16, 256, 0.3, window=70), HeadTransform(), [140, 150, 151, 152], 3),
        (AttentionSpec(2, 1, 16, 16, 3.0, softcap=2.0), HeadTransform(), [70, 71], 1),
        (AttentionSpec(2, 1, 16, 16, 0.3, chunk=7, sinks=True, biases=5), HeadTransform(), [20, 21, 22, 30], 1),
        (AttentionSpec(2, 2, 16, 16, 0.3, window=4, chunk=6, slopes=True), HeadTransform(), [12, 13, 14], 1),
        (AttentionSpec(17, 1, 264, 16, 0.1, sinks=True, slopes=True), HeadTransform(None, 8, F32), [2, 3], 1),
    ],
)
def test_any_pieces_of_padded_text_match_float64(layer, transform, cuts, splits, dtype, monkeypatch):
    monkeypatch.setattr(PagedSpec, "splits", lambda *_: splits)
    spec, real = PagedSpec(layer, dtype, transform), padding(cuts[-1])
    inputs, room = random_inputs(spec, *real.shape), 2 * torch.finfo(dtype).eps
    actual = run(spec, inputs, real, cuts)
    torch.testing.assert_close(actual.double(), attend(spec, inputs, real), rtol=room, atol=room)
    assert not actual[2].any()


@pytest.mark.parametrize(
    ("bits", "widths", "cuts"), [(4, (22, 16), [1, 66, 67]), (8, (64, 22), [5, 6, 9]), (4, (266, 8), [2, 3])]
)
def test_a_packed_cache_matches_float64(bits, widths, cuts, monkeypatch):
    monkeypatch.setattr(PagedSpec, "splits", lambda *_: 2)
    spec, real = PagedSpec(AttentionSpec(2, 1, *widths, 0.25, cache_bits=bits), F32), padding(cuts[-1])
    inputs = random_inputs(spec, *real.shape)
    actual = run(spec, inputs, real, cuts)
    torch.testing.assert_close(actual.double(), attend(spec, inputs, real), rtol=1e-4, atol=1e-4)


def test_a_latent_fits_the_shared_memory_of_a_small_gpu():
    spec, platform = PagedSpec(AttentionSpec(128, 1, 576, 512, 0.1), BF16), PLATFORMS["sm_86"]
    (decode,) = measure([attention_sources(spec, platform).decode], platform)
    assert decode.shared_bytes <= 64 * 1024 and not decode.spill_bytes


def test_many_splits_are_merged_in_several_steps(monkeypatch):
    monkeypatch.setattr(PagedSpec, "splits", lambda *_: 5)
    spec, real = PagedSpec(AttentionSpec(8, 1, 16, 256, 0.5), F32), torch.ones(1, 50, dtype=torch.bool)
    assert "low += 2\n" in attention_sources(spec, platform_of(DEVICE)).decode.text
    inputs = random_inputs(spec, *real.shape)
    actual = run(spec, inputs, real, [49, 50])
    torch.testing.assert_close(actual.double(), attend(spec, inputs, real), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bits", [0, 4])
def test_pages_that_torch_lays_out_are_those_that_the_kernels_write(bits):
    spec = PagedSpec(AttentionSpec(2, 2, 22, 16, 0.25, cache_bits=bits), F16)
    k, v = (torch.randn(1, 2, 64, width, device=DEVICE).half() for width in (22, 16))
    cache = PagedCache(1, 64, spec.page_bytes, DEVICE)
    page = cache.pages.copy_(attention.as_pages(spec, k, v))
    laid_out = page.clone()
    cache.start_at(5)
    attention.decode(
        spec, platform_of(DEVICE), cache.sequences, 0, attention.Inputs(*(x[:, :, 5:6] for x in (k, k, v)))
    )
    assert torch.equal(page, laid_out)


@pytest.mark.parametrize(("bits", "faulty"), [(0, "prefill"), (4, "decode")])
def test_the_first_use_check(bits, faulty, monkeypatch):
    monkeypatch.setattr(PagedSpec, "splits", lambda *_: 2)
    layer = AttentionSpec(2, 1, 16, 16, 0.25, window=100, cache_bits=bits)
    arguments = PagedSpec(layer, F16, HeadTransform(1e-6, 8, F16, 16)), platform_of(DEVICE), DEVICE, True
    attention.check.__wrapped__(*arguments)
    kernel = getattr(attention, faulty)
    monkeypatch.setattr(attention, faulty, lambda *args: kernel(*args).flip(1))
    with pytest.raises(KernelBuildError, match=f"{faulty}_2x16_fp16 disagrees with the oracle"):
        attention.check.__wrapped__(*arguments)


@pytest.mark.parametrize(
    ("arch", "width", "dtype", "bits"), [("sm_90", 128, BF16, 0), ("sm_86", 256, F16, 4), ("sm_75", 64, F32, 0)]
)
def test_the_kernels_fit_the_gpu(arch, width, dtype, bits):
    layer, platform = AttentionSpec(32, 8, width, width, 0.1, cache_bits=bits), PLATFORMS[arch]
    spec = PagedSpec(layer, dtype, HeadTransform(rope=width, angle_dtype=dtype, hadamard=width if bits else 0))
    prefill, decode = measure(attention_sources(spec, platform)[1:], platform)
    assert max(prefill.shared_bytes, decode.shared_bytes) <= platform.shared_bytes and not decode.spill_bytes
    assert prefill.widest_load == decode.widest_load == 16
    assert prefill.tensor_cores == decode.tensor_cores == platform.has_tensor_cores
