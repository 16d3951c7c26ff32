"""The target whose kernels are generated C++."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property

import torch
from torch import Tensor

from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.layout import ENCODINGS, FLOAT_TYPES, Coding, is_widened, layout_of, table_of
from qcompile.codegen.cpu.part import PLAIN_REPACK, REPACK
from qcompile.codegen.cpu.source import in_groups, kernel_source, rounds_activations, symbol_of
from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa, load, next_isa
from qcompile.codegen.spec import AttentionSpec, FloatFormat, Format, KernelSpec, LinearSpec, RowSpec, Weight, format_of
from qcompile.errors import KernelBuildError, warn
from qcompile.ir.encodings import PackedWeight, TrellisEncoding
from qcompile.runtime.cpu.check import Built, require_agreement
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.cpu.library import (
    CORE,
    PIXELS,
    SAMPLER,
    SCAN,
    Library,
    Part,
    attention_part,
    product_part,
    require_memory,
    shared_library,
)
from qcompile.runtime.cpu.memory import Arena
from qcompile.runtime.cpu.states import with_shorts
from qcompile.runtime.cpu.tuner import tiled
from qcompile.runtime.target import WIDENED, Kernel, Target, kernel_name
from qcompile.system.threads import core_count, thread_count

# The names of the tensors that may stand for each field of `Stored`, in native/repack.h.
_STORED = (
    *(("codes",), ("scales", "scale_codes"), ("zeros", "offsets", "offset_codes")),
    *(("units",), ("offset_units",), ("levels",)),
)


class CppTarget(Target):
    """Builds kernels with the system's compiler, for the best instruction set whose kernels pass their check."""

    encodings = ENCODINGS

    def __init__(self, isa: Isa | None = None, flags: tuple[str, ...] = ()) -> None:
        self._isa, self._flags = isa or chosen_isa(), flags
        self._arena = Arena()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CppTarget, ()  # a copy loads the library for itself

    @cached_property
    def _toolchain(self) -> Toolchain:
        found = Toolchain.find(self._isa)
        return replace(found, flags=(*found.flags, *self._flags))

    @property
    def _library(self) -> Library:
        return shared_library(self._toolchain)

    def pack(self, weight: Weight) -> tuple[Tensor, ...]:
        repacked = self._arena.take(layout_of(format_of(weight)).nbytes)
        self._pack_into(repacked, weight)
        return (repacked,)

    def pack_experts(self, weights: Sequence[Weight]) -> tuple[Tensor, ...]:
        repacked = self._arena.take(len(weights) * layout_of(format_of(weights[0])).stride).view(len(weights), -1)
        for place, weight in zip(repacked, weights, strict=True):
            self._pack_into(place, weight)
        return (repacked,)

    def _pack_into(self, repacked: Tensor, weight: Weight) -> None:
        if (
            isinstance(weight, PackedWeight)
            and isinstance(form := weight.encoding, TrellisEncoding)
            and is_widened(form)
        ):
            weight = form.widen(weight.tensors)
        tensors = {"codes": weight} if isinstance(weight, Tensor) else weight.tensors
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        self._repack(format_of(weight), tensors, repacked, restore=False)

    def repacking_key(self, formats: Iterable[Format]) -> list[str]:
        """Names that change with the source, the compiler and the flags of the native code that repacks these."""
        parts = {_repacker(x) for x in set(formats) if self.reads(x)}
        return sorted(self._toolchain.build(part.source).name for part in parts)

    def unpack(self, weight_format: Format, stored: Sequence[Tensor]) -> Weight:
        if isinstance(weight_format, FloatFormat):
            weight = torch.zeros(weight_format.rows, weight_format.columns, dtype=weight_format.dtype, device="cpu")
            self._repack(weight_format, {"codes": weight}, stored[0].contiguous(), restore=True)
            return weight
        if isinstance(weight_format, TrellisEncoding) and is_widened(weight_format):
            widened = self.unpack(weight_format.widened, stored)
            assert isinstance(widened, PackedWeight)
            return weight_format.narrow(widened.tensors)
        types = weight_format.tensor_types()
        tensors = {name: torch.zeros(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in types.items()}
        self._repack(weight_format, tensors, stored[0].contiguous(), restore=True)
        return PackedWeight(weight_format, tensors)

    def _repack(self, weight_format: Format, tensors: Mapping[str, Tensor], repacked: Tensor, *, restore: bool) -> None:
        """Copy a weight's `tensors` to the kernels' layout in `repacked`, or with `restore` copy them back."""
        if restore and "table" in tensors:
            tensors["table"].view(torch.uint8).copy_(repacked[: tensors["table"].nbytes])
        elif not restore and (table := table_of(weight_format)):
            ctypes.memmove(repacked.data_ptr(), table, len(table))
        if isinstance(weight_format, TrellisEncoding):
            tensors = {**tensors, "levels": torch.tensor(weight_format.levels, dtype=torch.uint8, device="cpu")}
        pointers = [next((tensors[name].data_ptr() for name in names if name in tensors), None) for names in _STORED]
        layout, stored = layout_of(weight_format).native(), (ctypes.c_void_p * len(pointers))(*pointers)
        repack = self._library[REPACK if restore else _repacker(weight_format)].qc_repack
        require_memory(repack(layout, stored, repacked.data_ptr(), restore, thread_count()))

    def build(self, specs: Sequence[KernelSpec]) -> dict[KernelSpec, Kernel]:
        specs = list(dict.fromkeys(specs))
        for spec in specs:
            _check(spec)
        refused = {}
        while True:
            try:
                built = self._checked(specs)
                break
            except KernelBuildError as error:
                if self._isa.is_proven:
                    raise
                refused[f"the {self._isa.label} kernels"] = str(error)
            self._isa = next_isa(self._isa)
            vars(self).pop("_toolchain", None)
        self.refused = {**self.refused, **refused}
        for what, why in refused.items():
            warn(f"Running on {self._isa.label} and not on {what}, which is slower: {why}.")
        return {kernel.spec: tiled(kernel, binaries[:2]) for kernel, binaries in built}

    def start_step(
        self, attention: Iterable[AttentionSpec], cache_dtype: torch.dtype, *, rounds: bool, scans: bool
    ) -> None:
        """Begin to build the parts that a step will probably need, beside the kernels."""
        cache_type = list(FLOAT_TYPES).index(cache_dtype) if cache_dtype in FLOAT_TYPES else 0
        bits = {(with_shorts(x, self._isa) if rounds else x).cache_bits for x in attention}
        spare = [SAMPLER] if core_count() > 2 else []  # greedy decoding does without it
        self._library.start(*[SCAN] * scans, *(attention_part(x, cache_type) for x in bits), *spare)

    def _checked(self, specs: Sequence[KernelSpec]) -> list[Built]:
        built = self._built(specs)
        if not self._isa.is_proven:
            portable = CppTarget(Isa.PORTABLE, ("-O0",))  # which builds in half the time
            require_agreement(built, self.pack, portable._built, portable.pack)
        return built

    def _built(self, specs: Sequence[KernelSpec]) -> list[Built]:
        toolchain, known = self._toolchain, self._library.groups
        groups = [known.get(group[0], group) if len(group) == 1 else group for group in in_groups(specs)]
        groups.sort(key=_build_cost, reverse=True)
        known |= {spec: group for group in groups if len(group) > 1 for spec in group}
        repackers = dict.fromkeys(_repacker(spec.weight) for spec in specs if not isinstance(spec, RowSpec))
        with ThreadPoolExecutor(core_count()) as pool:
            start = cache(lambda source: pool.submit(toolchain.build, source))
            library, sources = start(CORE.source), [start(kernel_source(*group)) for group in groups]
            for part in repackers:
                start(part.source)
            found = {}
            for group, source in zip(groups, sources, strict=True):
                for index, spec in enumerate(group):
                    found[spec] = (path := source.result()), index, (own := _parts_of(spec, load(path), index))
                    for part in own:  # which only the built kernel can name
                        start(part.source)
        self._library.need(*(part for *_, own in found.values() for part in own), CORE, *repackers)
        built = []
        for spec in specs:
            path, index, own = found[spec]
            descriptor = ctypes.cast(getattr(load(path), symbol_of("qc_kernel", index)), ctypes.c_void_p).value or 0
            mark = f" {WIDENED}" if not isinstance(spec, RowSpec) and is_widened(spec.weight) else ""
            name = kernel_name(f"cpp {self._isa.label}{mark}", spec, rounds_activations(spec))
            others = () if isinstance(spec, RowSpec) or self._isa.is_proven else (*own, _repacker(spec.weight))
            binaries = library.result(), path, *(start(part.source).result() for part in others)
            built.append((CppKernel(spec, name, self._library, descriptor, own), binaries))
        return built


def _build_cost(group: Sequence[KernelSpec]) -> int:
    """Roughly. The longest builds start first, so that all cores end together."""
    return len(group) + 3 * any(map(rounds_activations, group))


def _repacker(weight_format: Format) -> Part:
    return PLAIN_REPACK if layout_of(weight_format).coding in (Coding.PLAIN, Coding.FP8) else REPACK


def _parts_of(spec: KernelSpec, binary: ctypes.CDLL, index: int) -> tuple[Part, ...]:
    if not isinstance(spec, LinearSpec):
        return ()
    return product_part(getattr(binary, symbol_of("qc_product", index))()), *[PIXELS] * bool(spec.patches)


def _check(spec: KernelSpec) -> None:
    if spec.dtype != torch.float32:
        raise KernelBuildError(f"the CPU kernels compute in float32, not {spec.dtype}; cast the model to float32")
    if not isinstance(spec, RowSpec) and (dtype := layout_of(spec.weight).dtype) not in FLOAT_TYPES:
        raise KernelBuildError(f"the CPU kernels cannot read {dtype} weights; cast the model to float32")
