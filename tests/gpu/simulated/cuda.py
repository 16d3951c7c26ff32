"""The device, and what `torch.cuda` offers of it: streams, events, graphs and generators, as in torch 2.11.

Work is done as soon as it is asked for. Only copies to and from pinned memory stay in flight until the host waits.
"""

import ctypes
import threading
import time
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from gpu.simulated.memory import GPU, LOCK, Block, Fault, block_of, native

_HostGenerator = torch.Generator
_GENERATORS = weakref.WeakValueDictionary()  # by the address of their C++ side, which is all that an op is given


def current():
    if Device.active is None:
        raise AssertionError("Torch not compiled with CUDA enabled")
    return Device.active


@dataclass(eq=False)
class Transfer:
    """A copy in flight between the device and pinned memory."""

    pinned: torch.Tensor
    value: torch.Tensor
    is_to_host: bool

    def spoil(self):
        """Until it lands, the host may see anything in the elements that it changes."""
        if self.is_to_host and (dtype := self.pinned.dtype) != torch.bool:
            junk = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
            self.pinned.masked_fill_(self.pinned != self.value, junk)

    def land(self):
        if self.is_to_host:
            self.pinned.copy_(self.value)
        elif not self.pinned.isclose(self.value, 0, 0, equal_nan=True).all():
            raise Fault("the host wrote to pinned memory while a copy from it was in flight")


class Device:
    """What `simulated` yields. A test may clear the lists, or set `memory` and `lag`."""

    active = None

    def __init__(self, arch, shared_bytes, processors, compiles):
        self.arch, self.shared_bytes, self.processors, self.compiles = arch, shared_bytes, processors, compiles
        self.capability = int(arch[3:]) if arch.startswith("sm_") else 0
        self.launches = []  # the name of each kernel, op ("aten::add") and copy ("copy to host") that has run
        self.syncs = []  # the name of each call in which the host waited for the device
        self.captures = 0  # that were begun
        self.replays = 0
        self.spills = {}  # with `compiles`: the bytes that a thread spills, for each kernel that does
        self.workspaces = set()  # cuBLAS keeps one for each thread and stream
        self.memory = 16 * 2**30  # beyond which an allocation fails
        self.lag = 1  # how many times an event says that it is not done
        self.default_stream, self.capture_stream, self.generator = Stream(), Stream(), None
        self.underway, self.in_flight, self.thread = [], [], threading.local()
        self.being_written = set()  # the addresses of the allocations that an early launch would overlap writes to

    @property
    def stream(self):
        return getattr(self.thread, "stream", self.default_stream)

    def is_capturing(self):
        return self.stream.graph is not None

    def allocated(self, tensor, is_set):
        if Block.allocated > self.memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if not is_set:
            block_of(tensor).spoil()
        if self.is_capturing():
            self.stream.graph.blocks.append(block_of(tensor))
        return tensor

    def launch(self, name, run, tensors, generator=None):
        """Run a launch, or add it to the graph that is being captured. `run` returns the next `being_written`."""
        if (graph := self.stream.graph) is None:
            self.being_written = run()
            return self.launches.append(name)
        graph.require_valid()
        graph.nodes.append((name, run, [weakref.ref(block_of(x)) for x in tensors if x.numel()]))
        graph.draws_from += [generator] if generator else []

    def forbid_in_capture(self, what, streams=()):
        """Fail, and spoil the capture, if it is of one of `streams` or its mode forbids this thread such calls."""
        hit = [graph for graph in self.underway if graph.forbids() or any(x.graph is graph for x in streams)]
        for graph in hit:
            graph.error = graph.error or what
        if hit:
            raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({what})")

    def use_cublas(self):
        thread = threading.get_ident()
        if all(thread != owner for owner, _ in self.workspaces) and self.is_capturing():
            self.forbid_in_capture("cublasCreate, for this thread's first product", [self.stream])
        self.workspaces.add((thread, self.stream))

    def block(self, what, stream=None):
        stream = stream or self.stream
        self.forbid_in_capture(what, [stream])
        self.syncs.append(what)
        self.land(stream.transfers)

    def synchronize(self, device=None):
        self.forbid_in_capture("synchronize", [graph.stream for graph in self.underway])
        self.syncs.append("synchronize")
        self.land(self.in_flight)

    def transfer(self, target, source, is_to_host):
        if is_to_host:
            transfer = Transfer(target, torch.empty_like(target).copy_(source), True)
        else:
            transfer = Transfer(source, source.clone(), False)
            target.copy_(source)
        transfer.spoil()
        self.in_flight.append(transfer)
        self.stream.transfers = {x for x in self.in_flight if x in self.stream.transfers} | {transfer}

    def land(self, transfers):
        with LOCK, torch.inference_mode():
            done = [x for x in self.in_flight if x in transfers]
            self.in_flight = [x for x in self.in_flight if x not in done]
            for transfer in done:
                transfer.land()
            for transfer in self.in_flight:  # a later copy to the same place may have begun
                transfer.spoil()


class Stream:
    device, device_index = GPU, 0

    def __init__(self, device=None, priority=0):
        self.graph, self.transfers, self.asked, self.cuda_stream = None, set(), None, id(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.transfers = self.transfers | event.transfers
        if event.graph in current().underway:  # this stream joins the capture
            self.graph = event.graph
            self.graph.streams.append(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        current().block("Stream.synchronize", self)

    def query(self):
        if self.asked is None or self.asked.transfers is not self.transfers:
            self.asked = self.record_event()
        return self.asked.query()

    def __enter__(self):
        self.before = current().stream
        set_stream(self)
        return self

    def __exit__(self, *error):
        set_stream(self.before)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.is_timed, self.graph, self.transfers, self.time, self.lag = enable_timing, None, set(), None, 0

    def record(self, stream=None):
        stream = stream or current().stream
        self.graph, self.transfers, self.time, self.lag = stream.graph, stream.transfers, time.time(), current().lag

    def wait(self, stream=None):
        (stream or current().stream).wait_event(self)

    def query(self):
        current().forbid_in_capture("an event's query", [self])
        self.lag -= 1
        if self.lag < 0:
            current().land(self.transfers)
        return self.lag < 0

    def synchronize(self):
        current().block("Event.synchronize", self)
        self.lag = 0

    def elapsed_time(self, end):
        if not (self.is_timed and end.is_timed and self.time and end.time):
            raise ValueError("Both events must be created with 'enable_timing=True', and recorded")
        return (end.time - self.time) * 1000


def set_stream(stream):
    current().thread.stream = stream


@contextmanager
def stream(chosen):
    before = current().stream
    set_stream(chosen or before)
    try:
        yield
    finally:
        set_stream(before)


class _State(_HostGenerator):
    is_capturing = False


class _Either(type(_HostGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_Either):
    """A handle to a state. A capture marks the state, and only a capture that succeeds clears the mark."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return _HostGenerator(device)
        if current().is_capturing():
            raise RuntimeError("Cannot construct a new CUDAGeneratorImpl during CUDA graph capture.")
        self = super().__new__(cls)
        self.state, _GENERATORS[self._cdata] = _State(), self
        native().move_generator(ctypes.c_void_p(self._cdata))
        return self

    @classmethod
    def state_for(cls, given):
        """The state that an op draws from."""
        if given is not None and given.device.type != "cuda":
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{given.device.type}'")
        state = (current().generator if given is None else _GENERATORS[given._cdata]).state
        require_mode(state)
        return state

    def manual_seed(self, seed):
        self.state.manual_seed(seed)
        return self

    def set_state(self, state):
        self.state.set_state(state)
        return self

    def get_state(self):
        return self.state.get_state()

    def seed(self):
        return self.state.seed()

    def initial_seed(self):
        return self.state.initial_seed()

    def clone_state(self):
        return Generator(GPU).set_state(self.get_state())

    def graphsafe_get_state(self):
        return Generator(GPU).graphsafe_set_state(self)

    def graphsafe_set_state(self, other):
        self.state = other.state
        return self


def require_mode(state):
    if current().is_capturing() and not state.is_capturing:
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
    if state.is_capturing and not current().is_capturing():
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")


class Pool:
    """Memory that graphs share. Once nothing holds it, torch refuses to capture into it again."""

    def __init__(self):
        self.graphs, self.holds = [], 0  # weak references, in the order of capture; captures that did not end well

    def add(self, graph):
        if self.graphs and not self.holds and not any(x() and x().is_ready for x in self.graphs):
            raise RuntimeError("it->second->use_count > 0 INTERNAL ASSERT FAILED: the pool's graphs are all gone")
        self.graphs.append(weakref.ref(graph))
        self.holds += 1

    def release(self):
        self.holds -= 1

    def after(self, graph):
        return [x() for x in self.graphs[self.graphs.index(weakref.ref(graph)) + 1 :] if x()]


class CUDAGraph:
    """Nothing runs in a capture. A replay runs each launch again on the addresses that it had."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.nodes, self.blocks, self.states, self.draws_from, self.is_ready, self.error = [], [], [], [], False, None

    def register_generator_state(self, generator):
        self.states.append(generator.state)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        gpu = current()
        if self.is_ready:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self.register_generator_state(gpu.generator)
        for state in self.states:
            state.is_capturing = True
        if gpu.stream is gpu.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if gpu.is_capturing():
            raise torch.AcceleratorError("CUDA error: the operation cannot be performed in the present state")
        self.stream, self.streams, self.shared = gpu.stream, [gpu.stream], pool or Pool()
        self.shared.add(self)
        self.mode, self.thread, self.stream.graph = capture_error_mode, threading.get_ident(), self
        gpu.underway.append(self)
        gpu.captures += 1

    def forbids(self):
        return self.mode == "global" or (self.mode == "thread_local" and self.thread == threading.get_ident())

    def require_valid(self):
        if self.error:
            message = f"CUDA error: operation failed due to a previous error during capture ({self.error})"
            raise torch.AcceleratorError(message)

    def capture_end(self):
        if current().stream is not self.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        current().underway.remove(self)
        for stream in self.streams:
            stream.graph = None
        self.require_valid()
        for state in self.states:
            state.is_capturing = False
        self.is_ready = True
        self.shared.release()

    def pool(self):
        return self.shared

    def replay(self):
        gpu = current()
        if not self.is_ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if gpu.is_capturing():
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        for state in self.draws_from:
            require_mode(state)
        with LOCK, torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for later in self.shared.after(self):
                for block in later.blocks:  # which may lie where this graph's temporaries do
                    block.spoil()
            for name, run, blocks in self.nodes:
                if None in [block() for block in blocks]:
                    raise Fault(f"a replay of {name} uses the address of a tensor that has been freed")
                gpu.launch(name, run, [])
            gpu.replays += 1


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """As in torch, this waits for the whole device first, and leaves the stream current if the capture fails."""
    gpu, before = current(), current().stream
    gpu.synchronize()
    set_stream(stream or gpu.capture_stream)
    cuda_graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        cuda_graph.capture_end()
        set_stream(before)
