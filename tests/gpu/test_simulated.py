"""The simulated device catches each kind of planted fault, and counts what a GPU would do."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from gpu.simulated import TARGETS, Fault, simulated
from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from qcompile.codegen.triton.platform import INTERPRETER, PLATFORMS
from qcompile.codegen.triton.source import Source
from qcompile.runtime.gpu.launch import load, platform_of


@triton.jit
def double(x, out):
    at = tl.program_id(0) * 2 + tl.arange(0, 2)
    tl.store(out + at, tl.load(x + at) * 2)


@triton.jit
def read_early(x, out, signals_first: tl.constexpr = False):
    if signals_first:
        tl.extra.cuda.gdc_launch_dependents()
    value = tl.load(x)
    tl.extra.cuda.gdc_wait()
    tl.store(out, value)


@triton.jit
def follow(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


@triton.jit
def square(x, out, precision: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a = tl.load(x + at)
    tl.store(out + at, tl.dot(a * a + 0.5, a, input_precision=precision).to(a.dtype))


@pytest.fixture
def gpu():
    with simulated("sm_90") as device:
        yield device


def numbers():
    return torch.arange(4.0, device="cuda")


def captured(work, **settings):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **settings):
        result = work()
    return graph, result


def recorded():
    (event := torch.cuda.Event()).record()
    return event


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).exception()


@pytest.mark.parametrize("arch", TARGETS)
def test_the_runtime_sees_the_named_gpu_and_then_none(arch):
    with simulated(arch):
        assert torch.cuda.is_available() and platform_of(numbers().device) == PLATFORMS[arch]
    assert not torch.cuda.is_available() and platform_of(torch.device("cpu")) == INTERPRETER
    assert torch.accelerator.current_accelerator() is None
    with pytest.raises(AssertionError, match="not compiled with CUDA"):
        numbers()


def test_values_gradients_and_copies_are_the_cpus(gpu):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3)), torch.randn(2, 4)
    moved = copy.deepcopy(copy.deepcopy(model).cuda())
    for each, given in ((model, x), (moved, x.cuda())):
        each(given)[:, 1:].exp().sum().backward()
    assert moved[0].weight.grad.is_cuda and torch.equal(moved[0].weight.grad.cpu(), model[0].weight.grad)
    assert copy.deepcopy(numbers()).tolist() == [0, 1, 2, 3] and torch.empty(3, device="cuda").isnan().all()


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_a_softmax_from_float16_to_float32(gpu, softmax):
    x = torch.randn(4).half().requires_grad_()
    expected, actual = (softmax(x.to(device), 0, torch.float32)[1].cpu() for device in ("cpu", "cuda"))
    assert actual == expected and torch.equal(*(torch.autograd.grad(y, x)[0] for y in (actual, expected)))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.ones(()).add_(x[0]),
        lambda x: torch.cat([x, torch.ones(4)]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: torch.ones(4).normal_(generator=torch.Generator("cuda")),
        lambda x: double[(2,)](torch.ones(4), x),
        lambda x: x.numpy(),
    ],
)
def test_a_tensor_on_the_wrong_device(gpu, fault):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=r"device|cpu tensor"):
        fault(numbers())


def test_launches_are_counted(gpu):
    x = numbers()
    gpu.launches.clear()
    out = torch.empty_like(x).view(2, 2).T[None].expand(3, 2, 2)
    assert gpu.launches == []

    def work():
        double[(2,)](x, out)
        return (out * torch.tensor(3.0)).contiguous()

    work()
    assert gpu.launches == ["double", "aten::mul", "aten::copy_"] and gpu.syncs == []
    graph, _ = captured(work)
    assert len(gpu.launches) == 3
    graph.replay()
    assert gpu.launches == ["double", "aten::mul", "aten::copy_"] * 2 and (gpu.captures, gpu.replays) == (1, 1)


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "to pageable memory": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "to the device": lambda x: torch.tensor([1.0], device="cuda"),
    "one element": lambda x: x.__setitem__(0, 1.0),
    "a list of indices": lambda x: x[[0, 2]],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "a mask": lambda x: x[x > 1],
    "equal": lambda x: torch.equal(x, x),
    "the stream": lambda x: torch.cuda.current_stream().synchronize(),
    "an event": lambda x: recorded().synchronize(),
    "the device": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_counted_and_spoils_a_capture(gpu, wait):
    wait(x := numbers())
    assert len(gpu.syncs) == 1
    with pytest.raises(RuntimeError, match="previous error"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # noqa: SIM117
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            wait(x)
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_a_staged_copy_does_not_wait_but_cannot_be_captured(gpu):
    torch.ones(4).to("cuda", non_blocking=True)
    assert gpu.syncs == []
    with pytest.raises(RuntimeError, match="copy to device"):
        captured(lambda: torch.ones(4).to("cuda", non_blocking=True))


def test_nothing_runs_in_a_capture_and_a_replay_reads_the_same_addresses(gpu):
    x, out, factors = numbers(), numbers(), [3]

    def work():
        x.add_(1)
        double[(2,)](x * factors[0], out)
        return out + torch.arange(4, device="cuda")

    graph, result = captured(work)
    assert x.tolist() == out.tolist() == [0, 1, 2, 3] and result.isnan().all()
    factors[0] = 100
    graph.replay()
    graph.replay()
    assert result.tolist() == [12, 19, 26, 33]


@pytest.mark.parametrize("use", [lambda x, out: out.copy_(x[1:2]), lambda x, out: double[(2,)](x, out)])
def test_a_stale_address(gpu, use):
    held, out = [numbers()], numbers()
    graph, _ = captured(lambda: use(held[0], out))
    graph.replay()
    held[0] = numbers()
    with pytest.raises(Fault, match="has been freed"):
        graph.replay()


def test_a_replay_overwrites_what_a_later_graph_of_its_pool_holds(gpu):
    x, pool = numbers(), torch.cuda.graph_pool_handle()
    (first, a), (second, b) = (captured(lambda: x * 2 + 1, pool=pool) for _ in range(2))
    first.replay()
    second.replay()
    assert a.tolist() == b.tolist() == [1, 3, 5, 7]
    first.replay()
    assert b.isnan().all()
    del first, second
    with pytest.raises(RuntimeError, match="use_count > 0"):
        captured(x.neg, pool=pool)


def test_a_kernel_outside_live_memory(gpu):
    page, out = numbers() + 7, numbers()
    table = torch.tensor([page.data_ptr()], device="cuda")
    follow[(1,)](table, out)
    assert out[0] == 7
    with pytest.raises(Fault, match="outside every live tensor"):
        double[(3,)](page, out)
    del page
    with pytest.raises(Fault, match="outside every live tensor"):
        follow[(1,)](table, out)


def test_memory_before_the_wait_for_the_previous_kernel(gpu):
    a, b, c, early = numbers(), numbers(), numbers(), functools.partial(read_early[(1,)], launch_pdl=True)
    early(a, b)
    early(a, c)
    early(b, c)
    with pytest.raises(Fault, match="writes, before gdc_wait"):
        double[(2,)](a, b, launch_pdl=True)
    for write in (lambda: a.add_(1), lambda: a.copy_(b), lambda: early(b, a), lambda: (a.zero_(), early(b, c, True))):
        graph, _ = captured(lambda write=write: (write(), early(a, c)))
        with pytest.raises(Fault, match="may still be writing"):
            graph.replay()
    with simulated("sm_89"), pytest.raises(TritonError, match="needs sm_90"):
        read_early[(1,)](a, b)


def test_a_kernel_that_depends_on_the_order_of_its_programs(gpu):
    results = [torch.ones(6, device="cuda") for _ in range(2)]
    for x in results:
        double[(2,)](x, x[2:])
    assert sorted(x[-1].item() for x in results) == [2, 4]


def test_bfloat16_and_tf32(gpu):
    x = torch.randn(16, 16)
    for dtype, precision, least, most in [
        (torch.bfloat16, None, 0, 2**-8),
        (torch.float32, "ieee", 0, 1e-6),
        (torch.float32, "tf32", 1e-5, 1e-2),
    ]:
        a = x.to(dtype)
        square[(1,)](a.cuda(), out := torch.empty_like(a, device="cuda"), precision)
        expected = (a * a + 0.5).double() @ a.double()
        assert least <= (out.cpu() - expected).abs().max() / expected.abs().max() < most


def test_pinned_memory_is_right_only_after_a_wait(gpu):
    x, host, stream = numbers() + 1, torch.zeros(2, 4, pin_memory=True), torch.cuda.current_stream()
    host[0].copy_(x, non_blocking=True)
    event = recorded()
    host[1].copy_(x, non_blocking=True)
    assert not event.query() and host.isnan().all()
    assert event.query() and host[0].tolist() == [1, 2, 3, 4] and host[1].isnan().all() and gpu.syncs == []
    torch.cuda.Stream().synchronize()
    assert host[1].isnan().all()
    stream.synchronize()
    assert host[1].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(("lag", "polls"), [(0, 0), (1, 2), (5, 2)])
def test_an_event_that_is_asked_about_again_is_one_poll(gpu, lag, polls):
    gpu.lag, event = lag, recorded()
    event.query()
    assert gpu.polls == []
    for _ in range(2):
        event.record()
        while not event.query():
            pass
        assert event.query()
    assert len(gpu.polls) == polls and gpu.syncs == []


def test_the_generator_after_a_capture_that_failed(gpu):
    x, default = numbers(), torch.cuda.default_generators[0]
    for recover in (lambda: captured(x.neg), lambda: default.graphsafe_set_state(default.clone_state())):
        with pytest.raises(RuntimeError, match="previous error"):
            captured(x.tolist)
        assert torch.cuda.current_stream() is not gpu.default_stream
        torch.manual_seed(0)
        with pytest.raises(RuntimeError, match="outside graph capture"):
            x.uniform_()
        x.uniform_(generator=torch.Generator("cuda"))
        recover()
        x.uniform_()


def test_a_draw_in_a_capture_from_another_generator(gpu):
    x, own = numbers(), torch.Generator("cuda")
    with pytest.raises(RuntimeError, match="not in capture mode"):
        captured(lambda: x.uniform_(generator=own))


def test_another_thread_during_a_capture(gpu):
    x, stream = numbers(), torch.cuda.Stream()

    def on_that_stream():
        with torch.cuda.stream(stream):
            x.add_(1)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="relaxed"):
        assert in_another_thread(x.tolist) is None and in_another_thread(on_that_stream) is None
        assert "outside graph capture" in str(in_another_thread(x.uniform_))
    assert x[0] == 0
    graph.replay()
    assert x[0] == 1
    for work, mode in ((torch.cuda.synchronize, "relaxed"), (x.tolist, "global")):
        with pytest.raises(RuntimeError, match="previous error"):
            captured(lambda work=work: in_another_thread(work), capture_error_mode=mode)


def test_cublas_has_a_workspace_for_each_thread_and_stream(gpu):
    x = numbers().view(2, 2)
    with pytest.raises(RuntimeError, match="cublasCreate"):
        captured(lambda: x @ x)
    x @ x
    captured(lambda: x @ x)
    assert in_another_thread(lambda: x @ x) is None and len(gpu.workspaces) == 2


def test_memory_is_counted(gpu):
    free = torch.cuda.mem_get_info()[0]
    x = torch.empty(1000, device="cuda")
    assert torch.cuda.mem_get_info()[0] == free - 4000
    del x
    assert torch.cuda.mem_get_info()[0] == free


BUILT = """
import triton
import triton.language as tl


@triton.jit
def product(x, out):
    i, k = tl.arange(0, 64), tl.arange(0, {size})
    y = tl.dot(tl.load(x + i[:, None] * {size} + k[None, :]), tl.load(x + k[:, None] * 64 + i[None, :]))
    tl.store(out + i[:, None] * 64 + i[None, :], y)


@triton.jit
def normalize(x):
    values = tl.load(x + tl.arange(0, {size}))
    tl.store(x + tl.arange(0, {size}), values / tl.sum(values))
"""


def built(name, size):
    """A kernel that can be built: it has a file to itself, and takes no `constexpr`."""
    return load(Source(name, BUILT.format(size=size), (), (), ()))[(1,)]


def test_shared_memory_beyond_the_named_gpus():
    def multiply(depth):
        x, out = torch.ones(64 * 512, device="cuda").half(), torch.empty(64, 64, device="cuda")
        built("product", depth)(x, out)
        assert (out == depth).all()

    with simulated("sm_80", compiles=True):
        multiply(512)
        with pytest.raises(TritonError, match="K >= 16"):  # which the interpreter allows
            multiply(8)
    with simulated("sm_86", compiles=True), pytest.raises(OutOfResources, match=r"shared memory.*101376"):
        multiply(512)


def test_registers_beyond_the_gpus():
    with simulated("sm_80", compiles=True) as gpu:
        x = torch.ones(2**16, device="cuda")
        built("normalize", 2**8)(x, num_warps=32)
        assert gpu.spills == {}
        built("normalize", 2**16)(x, num_warps=32)
        assert gpu.spills["normalize"] > 0
        with pytest.raises(OutOfResources, match="threads"):
            built("normalize", 2**16)(x, num_warps=32, maxnreg=128)


def test_a_build_for_amd():
    with simulated("gfx942", compiles=True):
        built("normalize", 4)(x := torch.ones(4, device="cuda"))
        assert x.tolist() == [0.25] * 4
        with pytest.raises(KeyError, match="launch_pdl"):
            built("normalize", 4)(x, launch_pdl=True)
