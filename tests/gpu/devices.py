"""A CUDA device for a test: the machine's own if it has one, and otherwise a simulated H100."""

from contextlib import contextmanager

import pytest
import torch
from gpu.simulated import simulated


class RealDevice:
    """Counts captures and replays. A test that asks for any other count is skipped from there on."""

    def __init__(self):
        self.captures = self.replays = 0

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip(f"only the simulated device has {name}")


@contextmanager
def real_or_simulated():
    if not torch.cuda.is_available():
        with simulated("sm_90") as gpu:
            yield gpu
        return

    gpu, graph = RealDevice(), torch.cuda.CUDAGraph
    begin, replay = graph.capture_begin, graph.replay

    def counting(method, name):
        def counted(*args, **kwargs):
            setattr(gpu, name, getattr(gpu, name) + 1)
            return method(*args, **kwargs)

        return counted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "capture_begin", counting(begin, "captures"))
        patch.setattr(graph, "replay", counting(replay, "replays"))
        yield gpu
