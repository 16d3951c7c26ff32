"""The native scan and convolution, against their definitions in float64."""

import torch
from models import language_model, relative_error, tokens
from recurrences import convolved, random_cuts, scan_case, scanned
from sessions import batch_on

import qcompile
from qcompile.ir.ops import qc
from qcompile.runtime.cpu.recurrences import native_scan
from qcompile.runtime.cpu.session import NativeSession
from qcompile.runtime.step import derive_step


def test_a_scan_of_each_form_on_each_instruction_set(target):
    for seed in range(48):
        operands, _ = scan_case(seed, length=131 if seed < 6 else None)
        assert relative_error(native_scan(target._library)(*operands), scanned(*operands)) < 1e-5, seed


def with_recurrences(convolve, scan):
    """A language model whose embeddings go through convolutions and scans, at widths that fill no whole vector."""
    model, generator = language_model("llama", num_hidden_layers=1), torch.Generator().manual_seed(0)
    taps = [torch.randn(288, size, generator=generator) / size for size in (1, 5)]
    bias, rates = torch.randn(288, generator=generator), torch.rand(4, 5, 67, generator=generator)

    def recur(module, args, y):
        x = convolve(convolve(y.repeat(1, 1, 6), taps[0], None).float(), taps[1], bias).float()
        q, k = (x[..., at : at + 10].unflatten(2, (2, 5)).tanh() / 3 for at in (0, 10))
        v, logs = x[..., 20:].unflatten(2, (4, 67)), -x[..., :20].unflatten(2, (4, 5, 1)).abs()
        for steps, factors in ((logs[:, :, :, :1], None), (logs, None), (-v[:, :, :, None].abs(), rates)):
            for beta in (None, x[..., 7:11].sigmoid()):
                y = y + scan(q, k, v, steps, factors, beta).float().flatten(2)[..., 220:]
                y = y + scan(k, q, v, steps, factors, beta).float().flatten(2)[..., :48]
        return y

    model.model.embed_tokens.register_forward_hook(recur)
    model.generation_config.use_cache = False
    return model


def test_any_split_into_native_steps_gives_the_whole_sequence():
    ids, positions = tokens(3, 100), torch.arange(100).repeat(3, 1)
    expected = with_recurrences(convolved, scanned)(ids).logits.detach()
    step = derive_step(qcompile.compile(with_recurrences(qc.causal_conv, qc.scan), "float")._engine.bound)
    threads = torch.get_num_threads()
    try:
        for seed, parts in enumerate([[slice(t, t + 1) for t in range(7)], *(random_cuts(100, x) for x in range(5))]):
            torch.set_num_threads(1 + seed % 3)
            session = batch_on(NativeSession, step, *ids.shape)
            for part in parts:
                actual = session.advance(ids[:, part], positions[:, part])
                assert relative_error(actual, expected[:, part.stop - 1]) < 1e-5, (seed, part)
    finally:
        torch.set_num_threads(threads)
