"""Attention in which each query sees every key, on the native kernel: an encoder's, or a decoder's over its result."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from qcompile.codegen.cpu.layout import FLOAT_TYPES
from qcompile.codegen.spec import AttentionSpec
from qcompile.ir import ops
from qcompile.ir.nodes import args_of, replace_node
from qcompile.ir.ops import qc
from qcompile.ir.program import copy_graph, shape_of, type_of
from qcompile.ir.state import State
from qcompile.runtime.cpu.instructions import BLOCK, FixedKeys, Floats
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.library import Library, attention_part, require_memory
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.cpu.states import fixed_heads, with_shorts
from qcompile.system.threads import thread_count

_ROUNDED_LENGTH = 512  # below it, attention is too small a share of the time to give up any precision for
_LARGE = 4 << 20  # bytes, from which huge pages are cleared sooner than small ones are mapped


class KeyStore:
    """Holds the keys and values `[B, G, S, width]` of some layers, in the cache's layout. `padding` is `[B, S]`."""

    def __init__(
        self,
        library: Library,
        layers: Sequence[AttentionSpec],
        dtype: torch.dtype,
        tensors: Sequence[State],
        padding: Tensor,
    ) -> None:
        (batch, length), mask = padding.shape, (padding != 0).contiguous()
        self.heads, page_bytes = fixed_heads(layers, dtype)
        size = batch * -(-length // BLOCK) * page_bytes
        self._memory = zeroed_pages(size, huge=True) if size >= _LARGE else mask.new_zeros(size, dtype=torch.uint8)
        self.tables = (self._memory.data_ptr() + torch.arange(0, size, page_bytes, device="cpu")).view(batch, -1)
        self.native = FixedKeys(self.tables.data_ptr(), list(FLOAT_TYPES).index(dtype), batch, length)
        for heads, pair in zip(self.heads, tensors, strict=True):
            k, v = map(_with_plain_rows, pair)
            views = mask.data_ptr(), _floats(k), _floats(v)
            store = _entry_points(library, heads.bits).qc_store_keys
            store(ctypes.byref(self.native), ctypes.byref(heads), *views, thread_count())


def with_native_attention(module: fx.GraphModule, kernel: CppKernel, rounds: bool) -> fx.GraphModule:
    """Make a forward graph's attention native where it has no mask but padding.

    `kernel` is any of the graph's, for its library. With `rounds`, attention may multiply in 16-bit integers, and long
    attention in int8.
    """
    if not any(map(_is_served, module.graph.nodes)):
        return module
    fused = fx.GraphModule(module, copy_graph(module.graph))
    for node in list(filter(_is_served, fused.graph.nodes)):
        q, k, v, padding, _, scale, _, _, softcap, *_ = args_of(node)
        spec = AttentionSpec(shape_of(q)[1], shape_of(k)[1], shape_of(k)[3], shape_of(v)[3], scale, 0, softcap)
        fused.add_module(f"native_{node.name}", _Attention(spec, kernel, rounds))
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
    def __init__(self, spec: AttentionSpec, kernel: CppKernel, rounds: bool) -> None:
        super().__init__()
        self._spec, self._kernel = with_shorts(spec, kernel.library.isa) if rounds else spec, kernel
        self._rounds = rounds and not (spec.softcap or spec.key_width % 16 or spec.value_width % 16)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None) -> Tensor:
        spec, (batch, _, keys, _) = self._spec, k.shape
        is_short = min(q.shape[2], keys) < BLOCK  # then laying out the keys takes longer than the kernel saves
        if torch.compiler.is_compiling() or is_short or not batch or any(x.requires_grad for x in (q, k, v)):
            return ops.attention(q, k, v, padding, None, spec.scale, False, 0, spec.softcap)
        real = (q.new_ones(()) if padding is None else padding[:, -keys:]).ne(0).expand(batch, keys)
        attend = rounded_attention if self._rounds and min(q.shape[2], keys) >= _ROUNDED_LENGTH else stored_attention
        return attend(self._kernel.library, spec, q, k, v, real)


def stored_attention(library: Library, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, real: Tensor) -> Tensor:
    """`ops.attention` with the padding `real [B, S]`, in float32 or, by `spec.cache_bits`, in 16-bit integers."""
    store, q = KeyStore(library, [spec], torch.float32, [(k, v)], real), _with_plain_rows(q)
    out = q.new_empty(len(q), q.shape[2], spec.heads, spec.value_width)
    arguments = ctypes.byref(store.native), ctypes.byref(store.heads[0]), _floats(q), q.shape[2], out.data_ptr()
    require_memory(_entry_points(library, spec.cache_bits).qc_attend(*arguments, thread_count()))
    return out.transpose(1, 2)


def rounded_attention(library: Library, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, real: Tensor) -> Tensor:
    """`stored_attention` with int8 products, in each head where the kernel finds that they cost little precision."""
    (q, k, v), (heads,) = map(_with_plain_rows, (q, k, v)), fixed_heads([spec], torch.float32)[0]
    out = q.new_empty(len(q), q.shape[2], spec.heads, spec.value_width)
    served = q.new_empty(len(q), spec.heads, dtype=torch.bool)
    real = (real != 0).contiguous()
    queries, keys = (len(q), _floats(q), q.shape[2]), (_floats(k), _floats(v), k.shape[2], real.data_ptr())
    results = out.data_ptr(), served.data_ptr(), thread_count()
    attend = _entry_points(library, spec.cache_bits).qc_attend_rounded
    require_memory(attend(ctypes.byref(heads), *queries, *keys, *results))
    if not served.any():
        return stored_attention(library, spec, q, k, v, real)
    if not served.all():
        rows, own = (~served).nonzero(as_tuple=True)
        shared, one_head = own // (spec.heads // spec.kv_heads), replace(spec, heads=1, kv_heads=1)
        operands = q[rows, own, None], k[rows, shared, None], v[rows, shared, None], real[rows]
        out[rows, :, own] = stored_attention(library, one_head, *operands)[:, 0]
    return out.transpose(1, 2)


def _entry_points(library: Library, bits: int) -> ctypes.CDLL:
    """Either build stores keys of any kind. One attends over float32, and the other over 16-bit integers."""
    return library[attention_part(16 * (bits == 16), is_forward=True)]


def _with_plain_rows(x: Tensor) -> Tensor:
    return x.float() if x.stride(3) == 1 else x.float().contiguous()


def _floats(x: Tensor) -> Floats:
    return Floats(x.data_ptr(), *x.stride()[:3])
