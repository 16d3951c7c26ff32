"""The device, and what `torch.cuda` offers of it: streams, events, graphs and generators, as in torch 2.11.

Work is done as soon as it is asked for. Only a copy to pinned memory stays in flight until the host waits.
"""

import ctypes
import threading
import time
import weakref

import torch
from gpu.simulated.memory import GPU, LOCK, Fault, block_of, native

_HostGenerator = torch.Generator
_GENERATORS = weakref.WeakValueDictionary()  # by the address of their C++ side, which is all that an op is given


def current():
    assert Device.active, "Torch not compiled with CUDA enabled"
    return Device.active


class Device:
    """What `simulated` yields. A test may clear the lists, or set `lag`."""

    active = None

    def __init__(self, platform, compiles):
        self.platform, self.compiles = platform, compiles
        self.launches = []  # the name of each kernel, op ("aten::add") and copy ("copy to host") that has run
        self.syncs = []  # the name of each call in which the host waited for the device
        self.polls = []  # "Event.query", for each recording of an event that the host had to ask about more than once
        self.captures = 0  # that were begun
        self.replays = 0
        self.spills = {}  # with `compiles`: the bytes that a thread spills, for each kernel that does
        self.workspaces = set()  # cuBLAS keeps one for each thread and stream
        self.lag = 1  # how many times an event says that it is not done
        self.default_stream, self.thread = Stream(), threading.local()
        self.generator = Generator(GPU).manual_seed(torch.initial_seed())
        self.underway = []  # the graphs that are being captured
        self.in_flight = []  # the `Transfer`s that the host has not waited for
        self.being_written = set()  # the addresses of the allocations that an early launch would overlap writes to

    @property
    def stream(self):
        return getattr(self.thread, "stream", self.default_stream)

    def is_capturing(self):
        return self.stream.graph is not None

    def launch(self, name, run, tensors):
        """Run a launch, or add it to the graph that is being captured. `run` returns the next `being_written`."""
        if graph := self.stream.graph:
            graph.require_valid()
            graph.nodes.append((name, run, [weakref.ref(block_of(x)) for x in tensors if x.numel()]))
        else:
            self.being_written = run()
            self.launches.append(name)

    def forbid_in_capture(self, what, graphs):
        """Fail during the capture of any of `graphs`, or of any in the "global" mode, and spoil those captures."""
        spoiled = [graph for graph in self.underway if graph in graphs or graph.mode == "global"]
        for graph in spoiled:
            graph.error = graph.error or what
        if spoiled:
            raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({what})")

    def use_cublas(self):
        thread = threading.get_ident()
        if all(thread != owner for owner, _ in self.workspaces) and self.is_capturing():
            self.forbid_in_capture("cublasCreate, for this thread's first product", [self.stream.graph])
        self.workspaces.add((thread, self.stream))

    def wait(self, what, awaited):
        """Block the host until a stream or an event is done."""
        self.forbid_in_capture(what, [awaited.graph])
        self.syncs.append(what)
        self.land(awaited.transfers)

    def synchronize(self, device=None):
        self.forbid_in_capture("synchronize", self.underway)
        self.syncs.append("synchronize")
        self.land(self.in_flight)

    def start(self, transfer):
        transfer.spoil()
        self.in_flight.append(transfer)
        self.stream.transfers = self.stream.transfers.intersection(self.in_flight) | {transfer}

    def land(self, transfers):
        with LOCK, torch.inference_mode():
            done = [x for x in self.in_flight if x in transfers]
            self.in_flight = [x for x in self.in_flight if x not in done]
            for transfer in done:
                transfer.pinned.copy_(transfer.value)
            for transfer in self.in_flight:  # a later copy to the same place may have begun
                transfer.spoil()


class Stream:
    device = GPU

    def __init__(self, device=None, priority=0):
        self.graph, self.transfers, self.cuda_stream = None, frozenset(), id(self)

    def wait_event(self, event):
        self.transfers |= event.transfers

    def synchronize(self):
        current().wait("Stream.synchronize", self)


class Event:
    def __init__(self, enable_timing=False):
        self.graph, self.transfers, self.lag, self.queries = None, frozenset(), 0, 0

    def record(self, stream=None):
        stream = stream or current().stream
        self.graph, self.transfers, self.time = stream.graph, stream.transfers, time.perf_counter()
        self.lag, self.queries = current().lag, 0

    def query(self):
        current().forbid_in_capture("Event.query", [self.graph])
        self.queries += 1
        if self.queries == 2 and self.lag:
            current().polls.append("Event.query")
        if is_done := self.queries > self.lag:
            current().land(self.transfers)
        return is_done

    def synchronize(self):
        current().wait("Event.synchronize", self)
        self.lag = 0

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


class _State(_HostGenerator):
    is_capturing = False


class _Either(type(_HostGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_Either):
    """A handle to a state. A capture marks the default one's state, and only a capture that succeeds clears it."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return _HostGenerator(device)
        self = super().__new__(cls)
        self.state, _GENERATORS[self._cdata] = _State(), self
        native().move_generator(ctypes.c_void_p(self._cdata))
        return self

    def manual_seed(self, seed):
        self.state.manual_seed(seed)
        return self

    def clone_state(self):
        clone = Generator(GPU)
        clone.state.set_state(self.state.get_state())
        return clone

    def graphsafe_get_state(self):
        return Generator(GPU).graphsafe_set_state(self)

    def graphsafe_set_state(self, other):
        self.state = other.state
        return self


def random_state(generator):
    """The state that an op draws from, when it is given this generator or None."""
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    state = (current().generator if generator is None else _GENERATORS[generator._cdata]).state
    if current().is_capturing() and not state.is_capturing:
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
    if state.is_capturing and not current().is_capturing():
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    return state


class CUDAGraph:
    """Nothing runs in a capture. A replay runs each launch again on the addresses that it had.

    A pool of memory is a list of weak references to the graphs that share it, in the order of their capture.
    """

    def __init__(self):
        self.nodes, self.blocks, self.is_ready, self.error = [], [], False, None

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        gpu = current()
        if gpu.stream is gpu.default_stream or gpu.is_capturing():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream, and one at a time.")
        if pool and not any(graph() and graph().is_ready for graph in pool):
            raise RuntimeError("it->second->use_count > 0 INTERNAL ASSERT FAILED: the pool's graphs are all gone")
        self.pool, self.mode, self.state = [] if pool is None else pool, capture_error_mode, gpu.generator.state
        self.pool.append(weakref.ref(self))
        self.state.is_capturing, gpu.stream.graph = True, self
        gpu.underway.append(self)
        gpu.captures += 1

    def require_valid(self):
        if self.error:
            raise torch.AcceleratorError(f"CUDA error: failed due to a previous error during capture ({self.error})")

    def capture_end(self):
        if current().stream.graph is not self:
            raise RuntimeError("Capture must end on the same stream it began on.")
        current().underway.remove(self)
        current().stream.graph = None
        self.require_valid()
        self.state.is_capturing, self.is_ready = False, True

    def replay(self):
        if not self.is_ready or current().is_capturing():
            raise RuntimeError("Called CUDAGraph::replay in a capture, or without a preceding successful capture.")
        with LOCK, torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for later in self.pool[self.pool.index(weakref.ref(self)) + 1 :]:
                for block in later().blocks if later() else ():  # which may lie where this graph's temporaries do
                    block.spoil()
            for name, run, blocks in self.nodes:
                if None in [block() for block in blocks]:
                    raise Fault(f"a replay of {name} uses the address of a tensor that has been freed")
                current().launch(name, run, [])
            current().replays += 1
