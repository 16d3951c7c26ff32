"""Attention in which each query sees every key, on the native kernel: an encoder's, or a decoder's over its result."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from qcompile.codegen.cpu.layout import FLOAT_TYPES
from qcompile.codegen.spec import AttentionSpec
from qcompile.ir import ops
from qcompile.ir.nodes import args_of, replace_node
from qcompile.ir.ops import qc
from qcompile.ir.program import copy_graph, shape_of, type_of
from qcompile.ir.state import State
from qcompile.runtime.cpu.instructions import BLOCK, SLOT_BYTES, FixedKeys, Floats, Integers
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.library import require_memory
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.cpu.states import fixed_heads

_LEAST_SCORES = 64 * 64  # of one head; with fewer, laying out the keys takes longer than the kernel saves
_LARGE = 4 << 20  # bytes, from which huge pages are cleared sooner than small ones are mapped


class KeyStore:
    """Holds the keys and values `[B, G, S, width]` of some layers, in the cache's layout. `padding` is `[B, S]`."""

    def __init__(
        self,
        library: ctypes.CDLL,
        layers: Sequence[AttentionSpec],
        dtype: torch.dtype,
        tensors: Sequence[State],
        padding: Tensor,
    ) -> None:
        (batch, length), mask = padding.shape, (padding != 0).long()
        self.heads, page_bytes = fixed_heads(layers, dtype)
        size = batch * -(-length // BLOCK) * (BLOCK * SLOT_BYTES + page_bytes)
        self._memory = zeroed_pages(size, huge=True) if size >= _LARGE else mask.new_zeros(size, dtype=torch.uint8)
        kind = list(FLOAT_TYPES).index(dtype)
        self.native = FixedKeys(self._memory.data_ptr(), page_bytes, kind, batch, length, not mask.all())
        for heads, pair in zip(self.heads, tensors, strict=True):
            k, v = (x.float() if x.stride(3) == 1 else x.float().contiguous() for x in pair)
            views = Integers(mask.data_ptr(), *mask.stride()), *(Floats(x.data_ptr(), *x.stride()[:3]) for x in (k, v))
            library.qc_store_keys(ctypes.byref(self.native), ctypes.byref(heads), *views, torch.get_num_threads())


def with_native_attention(module: fx.GraphModule, kernel: CppKernel) -> fx.GraphModule:
    """Make a forward graph's attention native where it has no mask but padding. `kernel` has the library."""
    if not any(map(_is_served, module.graph.nodes)):
        return module
    fused = fx.GraphModule(module, copy_graph(module.graph))
    for node in list(filter(_is_served, fused.graph.nodes)):
        q, k, v, padding, _, scale, _, _, softcap, *_ = args_of(node)
        spec = AttentionSpec(shape_of(q)[1], shape_of(k)[1], shape_of(k)[3], shape_of(v)[3], scale, 0, softcap)
        fused.add_module(f"native_{node.name}", _Attention(spec, kernel))
        with fused.graph.inserting_before(node):
            replace_node(node, fused.graph.call_module(f"native_{node.name}", (q, k, v, padding)))
    fused.recompile()
    return fused


def _is_served(node: fx.Node) -> bool:
    if node.target is not qc.attention.default or type_of(node).dtype != torch.float32:
        return False
    _, _, _, _, mask, _, causal, window, _, *terms = args_of(node)
    return not (mask or causal or window or any(terms))


class _Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, kernel: CppKernel) -> None:
        super().__init__()
        self._spec, self._kernel = spec, kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None) -> Tensor:
        spec, library, (batch, heads, length, _) = self._spec, self._kernel.library, q.shape
        is_short = length * k.shape[2] < _LEAST_SCORES or length < BLOCK
        if torch.compiler.is_compiling() or is_short or not batch or q.requires_grad or k.requires_grad:
            return ops.attention(q, k, v, padding, None, spec.scale, False, 0, spec.softcap)
        real = q.new_ones(()) if padding is None else padding[:, -k.shape[2] :]
        store = KeyStore(library, [spec], torch.float32, [(k, v)], real.expand(batch, k.shape[2]))
        q, out = q if q.stride(3) == 1 else q.contiguous(), q.new_empty(batch, length, heads, spec.value_width)
        arguments = ctypes.byref(store.native), ctypes.byref(store.heads[0]), Floats(q.data_ptr(), *q.stride()[:3])
        require_memory(library.qc_attend(*arguments, length, out.data_ptr(), torch.get_num_threads()))
        return out.transpose(1, 2)
