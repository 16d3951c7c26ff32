"""The GPU back end: generated Triton kernels, and decoding under a CUDA graph. Triton is imported on first use."""

from qcompile.runtime.gpu.resources import KernelResources, kernel_resources

__all__ = ["KernelResources", "kernel_resources"]
