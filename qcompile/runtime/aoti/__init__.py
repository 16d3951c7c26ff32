"""Ahead-of-time packages: AOTInductor archives with a model's kernels and weights inside. See `docs/aoti.md`."""

from qcompile.runtime.aoti.package import Package, load
from qcompile.runtime.aoti.writing import export

__all__ = ["Package", "export", "load"]
