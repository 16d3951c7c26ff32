"""The GPU back end: generated Triton kernels, and decoding under a CUDA graph. Triton is imported on first use."""

from qcompile.runtime.gpu.graph_session import GraphSession
from qcompile.runtime.gpu.resources import KernelResources, kernel_resources
from qcompile.runtime.gpu.target import TritonTarget

__all__ = ["GraphSession", "KernelResources", "TritonTarget", "kernel_resources"]
