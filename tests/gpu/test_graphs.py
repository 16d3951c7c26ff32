"""Sessions, their graphs and the forward call, on a real or a simulated GPU."""

import gc
import re
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu.devices import real_or_simulated
from models import VOCABULARY, language_model, relative_error, tokens

import qcompile
from qcompile import QCompileError
from qcompile.codegen.spec import AttentionSpec
from qcompile.errors import KernelBuildError, QCompileWarning
from qcompile.runtime.gpu import angles, attention, paged_step
from qcompile.runtime.gpu.counters import counters
from qcompile.runtime.gpu.launch import platform_of
from qcompile.runtime.gpu.pages import PagedCache

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning")
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
NEW = {"max_new_tokens": 3, "eos_token_id": None}


@pytest.fixture(scope="module")
def device():
    with real_or_simulated() as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention.PagedSpec, "splits", lambda *_: 2)
        yield gpu


@pytest.fixture(scope="module")
def original():
    return language_model("llama", **SMALL)


@pytest.fixture(scope="module")
def shared(device, original):
    return qcompile.compile(original, "float", rotate=(), device="cuda")


def drop_steps(model):
    """Let go of all that the model keeps for generate."""
    vars(model._engine).pop("decoder", None)
    model._engine._step_at.cache_clear()


@pytest.fixture
def model(shared):
    """The compiled model with no graphs yet. Its kernels have had their checks, which are most of the time here."""
    drop_steps(shared)
    shared._engine.slowed.clear(), shared._bound.slowed.clear()
    return shared


@pytest.fixture
def gpu(device):
    device.captures = device.replays = 0
    for name in vars(device).keys() & {"launches", "syncs", "workspaces"}:
        getattr(device, name).clear()
    return device


def generates_as(model, original, ids, **options):
    expected = original.generate(ids, **NEW | options)
    return torch.equal(model.generate(ids.cuda(), **NEW | options).cpu(), expected)


def step(session, ids, at):
    inputs = ids[:, at], torch.arange(ids.shape[1]).expand_as(ids)[:, at]
    return session.advance(inputs[0].cuda(), inputs[1])


def test_a_second_generate_captures_nothing_and_keeps_no_pages(gpu, model, original):
    assert generates_as(model, original, tokens(1, 3)) and gpu.captures == 1
    gc.collect()
    held, gpu.replays = torch.cuda.memory_allocated(), 0
    assert generates_as(model, original, tokens(1, 62), max_new_tokens=5)  # which goes on into a second page
    assert gpu.captures == 1 and gpu.replays >= 4
    assert torch.cuda.memory_allocated() == held


def test_a_session_never_waits_and_attends_in_one_launch(gpu, model):
    ids, mask = tokens(2, 5).cuda(), torch.tensor([[0, 1, 1], [1, 1, 1]])
    for _ in range(2):  # the first round checks the kernels
        gpu.syncs.clear()
        session = model._engine.decoder.open(2, 6)
        session.advance(ids[:, :3], tokens(2, 3), mask)
        gpu.launches.clear()
        session.advance(ids[:, 3:4], tokens(2, 1))
    assert gpu.syncs == []
    (at,) = [index for index, name in enumerate(gpu.launches) if name.startswith("decode")]
    assert gpu.launches[at - 1] == gpu.launches[at + 1] and "mm" in gpu.launches[at - 1]
    assert "aten::cos" not in gpu.launches


def test_a_session_on_the_reference_kernels_never_waits(gpu, original):
    model, ids = qcompile.compile(original, "float", rotate=(), device="cuda", kernels="reference"), tokens(1, 1).cuda()
    session = model._engine.decoder.open(1, 2)
    gpu.syncs.clear()
    assert session.advance(ids, tokens(1, 1)).is_cuda and gpu.syncs == []


def test_ids_outside_the_table_are_clamped_in_a_session_and_refused_in_a_call(gpu, model):
    wild, tame = torch.tensor([[-5, 10**9, VOCABULARY]]), torch.tensor([[0, VOCABULARY - 1, VOCABULARY - 1]])
    first, second = (model._engine.decoder.open(1, 3) for _ in range(2))
    for at in (slice(0, 2), slice(2, 3)):
        assert torch.equal(step(first, wild, at), step(second, tame, at))
    assert model._engine.decoder.open(1, 3).advance(tame.cuda(), wild).isfinite().all()
    with pytest.raises(QCompileError, match="outside an embedding table"):
        model(wild.cuda())


def test_angles_are_computed_where_their_table_would_be_large(gpu, model, original, monkeypatch):
    monkeypatch.setattr(angles, "_MOST_BYTES", 1000)
    assert generates_as(model, original, tokens(1, 3)) and gpu.launches.count("aten::cos") >= 3


def test_sessions_that_share_a_graph_share_no_state(gpu, model, original):
    texts = [tokens(1, 4, seed) for seed in (1, 2)]
    sessions = [model._engine.decoder.open(1, 4) for _ in texts]
    modes = [torch.inference_mode, torch.enable_grad, lambda: torch.cuda.stream(torch.cuda.Stream()), torch.no_grad]
    logits = []
    for at, mode in enumerate(modes):
        with mode():
            logits.append([step(session, ids, slice(at, at + 1)) for session, ids in zip(sessions, texts, strict=True)])
    assert (gpu.captures, gpu.replays) == (1, 7)
    for index, ids in enumerate(texts):
        actual = torch.stack([both[index] for both in logits], 1).cpu()
        assert relative_error(actual, original(ids).logits.detach()) < 1e-4


def test_few_graphs_are_kept_and_they_go_with_the_model(gpu, model, monkeypatch):
    monkeypatch.setattr(paged_step, "_KEPT_GRAPHS", 2)
    captures = []
    for batch in (1, 2, 1, 3, 1, 2):
        step(session := model._engine.decoder.open(batch, 1), tokens(batch, 1), slice(1))
        captures.append(gpu.captures)
    assert captures == [1, 2, 2, 3, 3, 4]
    graphs = list(map(weakref.ref, session.session._step._graphs.values()))
    del session
    drop_steps(model)
    gc.collect()
    assert [graph() for graph in graphs] == [None, None]
    step(model._engine.decoder.open(1, 1), tokens(1, 1), slice(1))  # in a new pool, since the last one has ended


def test_the_capturing_thread_has_a_context_before_it_asks_for_cublas(gpu, model, monkeypatch):
    """Torch warns in a thread that has none, and `torch.cuda.device(0)` gives it none."""
    calls = []
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    handle = torch.cuda.current_blas_handle
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: calls.append("handle") or handle())
    step(model._engine.decoder.open(1, 1), tokens(1, 1), slice(1))
    assert calls == [torch.device("cuda", 0), "handle"]


def during_capture(monkeypatch, work):
    decode = paged_step.decode

    def interrupted(*args):
        if torch.cuda.is_current_stream_capturing():
            work(args[2])
        return decode(*args)

    monkeypatch.setattr(paged_step, "decode", interrupted)


def test_sampling_works_after_a_capture_that_failed(gpu, model, original, monkeypatch):
    stream, ids = torch.cuda.current_stream(), tokens(1, 3)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", QCompileWarning)
        during_capture(patch, lambda sequences: sequences.tolist())
        assert generates_as(model, original, ids, do_sample=True, top_k=1) and generates_as(model, original, ids)
    (message,) = [str(x.message) for x in caught if x.category is QCompileWarning]
    assert "cannot be captured" in message and re.search("stream is capturing|during CUDA graph capture", message)
    assert "a CUDA graph" in [skip.what for skip in model.report.skipped]
    assert (gpu.captures, gpu.replays) == (1, 0) and torch.cuda.current_stream() is stream
    assert torch.rand(2, device="cuda").isfinite().all()


def test_two_threads_generate_at_once(gpu, model, original, monkeypatch):
    """One captures, while the other prefills and samples. Then the other captures too."""
    is_capturing, has_sampled = threading.Event(), threading.Event()

    def pause(_):
        is_capturing.set()
        assert has_sampled.wait(60)

    def second():
        assert is_capturing.wait(60)
        try:
            sampled = model.generate(tokens(2, 3, 1).cuda(), max_new_tokens=1, do_sample=True, top_k=1).cpu()
        finally:
            has_sampled.set()
        expected = original.generate(tokens(2, 3, 1), max_new_tokens=1)
        return torch.equal(sampled, expected) and generates_as(model, original, tokens(2, 3, 1))

    during_capture(monkeypatch, pause)
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(generates_as, model, original, tokens(1, 3)), pool.submit(second)]
        assert [result.result() for result in results] == [True, True]
    assert gpu.captures == 2
    assert sum(stream is not gpu.default_stream for _, stream in gpu.workspaces) == 1


@pytest.mark.parametrize("is_padded", [False, True])
def test_the_forward_call_makes_no_mask(gpu, model, original, is_padded, monkeypatch):
    ids, mask = tokens(2, 7), torch.ones(2, 7, dtype=torch.bool)
    mask[0, :2] = mask[1, 5:] = not is_padded
    inputs = [ids.cuda(), mask.cuda()] if is_padded else [ids.cuda()]
    model(*inputs)
    monkeypatch.delattr(attention.ops, "attention")
    gpu.launches.clear(), gpu.syncs.clear()
    logits = model(*inputs).logits
    assert len(gpu.syncs) == 1  # the check of the ids
    assert "prefill_2x16_fp32" in gpu.launches and not {"aten::tril", "aten::where"} & set(gpu.launches)
    assert relative_error(logits.cpu()[mask], original(ids, mask).logits.detach()[mask]) < 1e-4


def test_attention_that_fails_its_check_runs_on_plain_torch(gpu, original, monkeypatch):
    model, ids = qcompile.compile(original, "float", rotate=(), device="cuda"), tokens(1, 3)
    monkeypatch.setattr(attention, "check", attention.check.__wrapped__)
    monkeypatch.setattr(PagedCache, "set_padding", lambda *_: None)
    with pytest.warns(QCompileWarning, match="prefill_2x16_fp32 disagrees"):
        model(ids.cuda())
    assert relative_error(model(ids.cuda()).logits.cpu(), original(ids).logits.detach()) < 1e-4
    with pytest.warns(QCompileWarning, match="prefill_2x16_fp32 disagrees"):
        assert generates_as(model, original, ids)
    assert {"the fused attention kernels", "the native decode step"} <= {skip.what for skip in model.report.skipped}


def test_attention_that_fails_its_check_leaves_the_streams_counters_at_zero(gpu, monkeypatch):
    spec, device = attention.PagedSpec(AttentionSpec(1, 1, 16, 16, 0.0), torch.float32), torch.device("cuda", 0)
    launch = attention.launch

    def miscounting(source, grid, arguments):
        return arguments["counters"].add_(1) if "counters" in arguments else launch(source, grid, arguments)

    monkeypatch.setattr(attention, "launch", miscounting)
    with pytest.raises(KernelBuildError, match="decode_1x16_fp32 disagrees"):
        attention.check(spec, platform_of(device), device, True)
    assert not counters(device, 1).any()


def test_the_check_of_one_head_does_not_race_with_an_early_start(gpu):
    """One token of one head is contiguous as it is, so no other reason puts a launch before the kernel's."""
    spec, device = attention.PagedSpec(AttentionSpec(1, 1, 16, 16, 0.0), torch.float32), torch.device("cuda", 0)
    attention.check.__wrapped__(spec, platform_of(device), device, True)
