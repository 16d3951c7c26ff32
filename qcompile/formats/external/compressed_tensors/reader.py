"""Read compressed-tensors."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Load, packed_layer
from qcompile.formats.external.compressed_tensors import (
    BYTES,
    DENSE_SINCE,
    FP8,
    MIXED,
    MXFP4,
    MXFP8,
    NAIVE,
    NVFP4,
    WORDS,
)
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.settings import Settings, UnsupportedError
from qcompile.formats.external.sites import Site
from qcompile.formats.external.small_floats import PER_ROW, PER_TENSOR, Block, read_fp8, read_mxfp4, read_nvfp4
from qcompile.formats.external.words import from_words, order_of, word_bytes
from qcompile.formats.pretrained.tensors import FLOATS
from qcompile.ir.encodings import IntEncoding, PackedWeight, Zero
from qcompile.ir.encodings.bits import pack_bits, word_count
from qcompile.ir.layers import Mixing, QuantizedLayer
from qcompile.ir.program import Constant
from qcompile.ir.rounding import Rounding

_TYPES = {  # those of the weights in each format
    **dict.fromkeys((WORDS, BYTES), ("int",)),
    **dict.fromkeys((FP8, MXFP8, NVFP4, MXFP4), ("float",)),
    NAIVE: ("int", "float"),
}
_FP4_GROUPS = {NVFP4: 16, MXFP4: 32}
_INTEGERS = (torch.int32, torch.int64)


class CompressedTensorsReader(Reader):
    def check_settings(self) -> None:
        self.halves_experts = self.settings.data.get("provider") == "auto-round"
        groups = self.settings.parts("config_groups").values()
        self.groups = [group for group in groups if group.data.get("weights")]
        self.settings.one_of("format", (*_TYPES, MIXED) if self.groups else (*_TYPES, MIXED, "dense"))
        self.settings.part("sparsity_config").one_of("format", ("dense",), "dense")
        if self.settings.data.get("kv_cache_scheme"):
            self.leave_in_float("the KV cache", "the checkpoint has a kv_cache_scheme")
        for group in groups:
            if group.data.get("output_activations"):
                self.leave_in_float(f"the outputs of {group.path}", "qcompile rounds only inputs")
            if group.data.get("input_activations") and not _rounding(group, 1):
                self.leave_in_float(f"the inputs of {group.path}", "only dynamic int8 and FP8 are read")
        for group in self.groups:
            group.part("weights").one_of("type", _TYPES[self._format_of(group)], "int")
        is_packed = all(self._format_of(group) in (WORDS, *_FP4_GROUPS) for group in self.groups)
        self.marker = "weight_packed" if is_packed else "weight_scale"

    def _format_of(self, group: Settings) -> str:
        """A group's format. Older checkpoints give one only for the whole model, and none if it has several."""
        whole, weights = self.settings.one_of("format", (*_TYPES, MIXED)), group.part("weights")
        if whole == MIXED and weights.data.get("type") == "float":
            whole = FP8 if weights.data.get("num_bits") == 8 else NVFP4
        return group.one_of("format", _TYPES, WORDS if whole == MIXED else whole)

    def layers(self) -> dict[str, QuantizedLayer]:
        layers = super().layers()
        for group_name, group in self.settings.part("transform_config").parts("config_groups").items():
            self._add_transforms(group_name, group, layers)
        return layers

    def _rank(self, targets: list[str], name: str) -> int | None:
        """How closely one of the targets names a module: 0 by its name, 1 by an expression, 2 by its class."""
        names = set(self.skeleton.names_of(name))
        expressions = [target.removeprefix("re:") for target in targets if target.startswith("re:")]
        fits = (
            not names.isdisjoint(targets),
            any(self.settings.matches(expression, known) for expression in expressions for known in names),
            any(cls.__name__ in targets for cls in self.skeleton.class_of(name).__mro__),
        )
        return fits.index(True) if any(fits) else None

    def _selects(self, targets: list[str], name: str) -> bool:
        return self._rank(targets, name) is not None

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        ranked = [(rank, x) for x in self.groups if (rank := self._rank(x.texts("targets"), name)) is not None]
        if not ranked or self._selects(self.settings.texts("ignore"), name):
            raise QCompileError(f"it has {name}.{self.marker}, but its config leaves that layer in float")
        group = min(ranked, key=lambda found: found[0])[1]
        format, weights = self._format_of(group), group.part("weights")
        read = self._floats_in if weights.one_of("type", _TYPES[format], "int") == "float" else self._integers_in
        return replace(read(format, name, site, weights), rounding=_rounding(group, site.columns))

    def _floats_in(self, format: str, name: str, site: Site, weights: Settings) -> QuantizedLayer:
        weights.one_of("symmetric", (True,), True)
        weights.one_of("num_bits", (4 if format in _FP4_GROUPS else 8,), 8)
        if format in _FP4_GROUPS:
            weights.one_of("group_size", (_FP4_GROUPS[format],))
        if format == NVFP4:
            return read_nvfp4(self.tensors, name, site, ".weight_packed", ".weight_global_scale", divides=True)
        if format == MXFP4:
            return read_mxfp4(self.tensors, name, site, ".weight_packed", ".weight_scale")
        match weights.one_of("strategy", ("tensor", "channel", "group", "block")):
            case "group":
                block = Block(1, weights.group_size(site.columns))
            case "block":
                block = Block(*weights.sizes("block_structure", required=True))
            case strategy:
                block = PER_ROW if strategy == "channel" else PER_TENSOR
        return read_fp8(self.tensors, name, site, ".weight_scale", block)

    def _integers_in(self, format: str, name: str, site: Site, weights: Settings) -> QuantizedLayer:
        strategies = ("group", "channel") if format == WORDS else ("group", "channel", "tensor")
        is_grouped = weights.one_of("strategy", strategies) == "group"
        group_size = weights.group_size(site.columns) if is_grouped else site.columns
        form = IntEncoding(site.rows, site.columns, weights.one_of("num_bits", range(1, 9)), group_size)
        read = self._in_words if format == WORDS else self._in_bytes
        return packed_layer(*read(name, weights, form), self._order(name, weights, form))

    def _order(self, name: str, weights: Settings, form: IntEncoding) -> Tensor | None:
        key = f"{name}.weight_g_idx"
        if key not in self.tensors and weights.data.get("actorder") not in ("group", "dynamic", True):
            return None
        return order_of(self.tensors.take(key, [form.columns], _INTEGERS).load(), form.group_size, key)

    def _in_bytes(self, name: str, weights: Settings, form: IntEncoding) -> tuple[IntEncoding, Load]:
        tensors, grid, half = self.tensors, (form.rows, form.groups), 2 ** (weights.one_of("num_bits", range(2, 9)) - 1)
        codes = tensors.take(f"{name}.weight", (form.rows, form.columns), [torch.int8])
        shape = (1,) if weights.data.get("strategy") == "tensor" else grid
        scales = tensors.take(f"{name}.weight_scale", shape, FLOATS)
        is_symmetric = weights.get("symmetric", bool, True)
        zeros = None if is_symmetric else tensors.take(f"{name}.weight_zero_point", shape, [torch.int8])

        def unsigned(signed: Constant) -> Tensor:
            values = signed.load().short() + half
            if values.min() < 0 or values.max() >= 2 * half:
                raise QCompileError(
                    f"The checkpoint's layer {name} has values of more than its config's {form.bits} bits."
                )
            return values

        def load() -> PackedWeight:
            return form.pack(
                unsigned(codes), scales.load().expand(grid), unsigned(zeros).expand(grid) if zeros else None
            )

        form = replace(form, zero=Zero.INTEGER if zeros else Zero.IMPLIED, scale_dtype=scales.type.dtype)
        return form, load

    def _in_words(self, name: str, weights: Settings, form: IntEncoding) -> tuple[IntEncoding, Load]:
        tensors, rows, columns, bits = self.tensors, form.rows, form.columns, form.bits
        if (shape := tensors.take(f"{name}.weight_shape", [2], _INTEGERS).load().tolist()) != [rows, columns]:
            raise QCompileError(f"{name}.weight_shape is {shape}, but its config implies {[rows, columns]}")

        spaced = self._is_spaced(tensors.take(f"{name}.weight_packed"), columns, bits)
        count = (lambda n: -(-n // (32 // bits))) if spaced else (lambda n: word_count(n, bits))
        decode = _from_spaced_words if spaced else from_words
        words = tensors.take(f"{name}.weight_packed", (rows, count(columns)), [torch.int32])
        scales = tensors.take(f"{name}.weight_scale", (rows, form.groups), FLOATS)
        zeros = None
        if not weights.get("symmetric", bool, True):
            zeros = tensors.take(f"{name}.weight_zero_point", (count(rows), form.groups), [torch.int32])

        def load() -> PackedWeight:
            codes = pack_bits(decode(words.load(), bits, columns), bits) if spaced else word_bytes(words.load())
            # At one bit this format's symmetric zero point is 1, and ours is a half, so it is stored.
            points = decode(zeros.load().T, bits, rows).T if zeros else torch.ones(rows, form.groups)
            return form.with_codes(codes, scales.load(), points)

        zero = Zero.INTEGER if zeros or bits == 1 else Zero.IMPLIED
        form = replace(form, zero=zero, scale_dtype=scales.type.dtype)
        return form, load

    def _is_spaced(self, words: Constant, columns: int, bits: int) -> bool:
        """Whether codes stop at the end of each word. The width tells, except in the narrowest layers."""
        dense, spaced = word_count(columns, bits), -(-columns // (32 // bits))
        if dense != spaced or 32 % bits == 0:
            return dense != spaced and words.type.shape[-1:] == (spaced,)
        return tuple(map(int, re.findall(r"\d{1,9}", self.settings.get("version", str, "0"))[:2])) < DENSE_SINCE

    def _add_transforms(self, group_name: str, group: Settings, layers: dict[str, QuantizedLayer]) -> None:
        """Add the online transforms. Those at `weight_input` and `weight_output` are already in the weights."""
        rules = list(group.parts("apply").values())
        locations = ("input", "output", "weight_input", "weight_output", "q_attn", "k_cache")
        places = {where: [rule for rule in rules if rule.one_of("location", locations) == where] for where in locations}
        if not any(places[where] for where in ("input", "output", "q_attn", "k_cache")):
            return
        kind = group.one_of("type", ("hadamard", "random-hadamard"))
        queries, keys = ([rule.data | {"location": None} for rule in places[where]] for where in ("q_attn", "k_cache"))
        if queries != keys:  # one rotation of both leaves every score as it was, so neither needs to run
            raise UnsupportedError(f"{group.path} does not rotate queries and keys alike")
        # Equal matrices are stored once, under any one of the layers that use them.
        pattern = re.compile(rf"\.{re.escape(group_name)}_(?:{'|'.join(locations)})\.(weight|perm)")
        found = {key: match[1] for key in self.tensors.file_keys if (match := pattern.search(key))}
        stored = {(part, self.tensors.take(key).type.shape[:1]): key for key, part in found.items()}

        def tensor(name: str, rule: Settings, part: str, shape: tuple[int, ...]) -> Tensor:
            own = f"{name}.{group_name}_{rule.data['location']}.{part}"
            return self.tensors.take(own if own in found else stored.get((part, shape[:1]), own), shape).load()

        def mixing(name: str, rule: Settings, width: int) -> Mixing:
            size = group.get("head_dim", int, width)
            if size < 1 or width % size:
                raise QCompileError(
                    f"{group.path}.head_dim is {size}, which does not divide the {width} channels of {name}"
                )
            is_sylvester, is_permuted = size & (size - 1) == 0, group.get("randomize", bool, False)
            if kind == "hadamard" and is_sylvester and not is_permuted:
                return size
            matrix = tensor(name, rule, "weight", (size, size)).float() / math.sqrt(size)
            if is_permuted:
                order = tensor(name, rule, "perm", (size,)).long()
                if not torch.equal(order.sort().values, torch.arange(size)):
                    raise QCompileError(f"the perm of {group.path} is not a permutation")
                matrix = matrix[order][:, order]
            return matrix.T.contiguous() if rule.get("inverse", bool, False) else matrix

        for rule in places["input"] + places["output"]:
            for name in [*dict(self.skeleton.model.named_modules()), *(k for k, x in self.sites.items() if x.stack)]:
                if not self._selects(rule.texts("targets"), name) or self._selects(rule.texts("ignore"), name):
                    continue
                if not (site := self.sites.get(name)):
                    raise UnsupportedError(f"{rule.path} transforms {name or 'the model'}, which is not a linear")
                layer = layers.get(name) or self.float_layer(name)
                if rule in places["input"]:
                    layers[name] = replace(layer, before=(mixing(name, rule, site.columns), *layer.before))
                else:
                    width = site.columns if issubclass(self.skeleton.class_of(name), torch.nn.Embedding) else site.rows
                    layers[name] = replace(layer, after=(*layer.after, mixing(name, rule, width)))


def _rounding(group: Settings, width: int) -> Rounding | None:
    """How a group of layers rounds inputs of this width. `None` if it does not, or in a way that qcompile lacks."""
    inputs = group.part("input_activations")
    is_plain = inputs.data.get("dynamic") is True and inputs.get("symmetric", bool, True)
    is_known = inputs.get("num_bits", int, 8) == 8 and inputs.data.get("strategy") in ("token", "group")
    if not (group.data.get("weights") and is_plain and is_known) or inputs.data.get("scale_dtype") == "torch.uint8":
        return None
    size = inputs.group_size(width) if inputs.data["strategy"] == "group" else None
    is_fp8 = inputs.one_of("type", ("int", "float"), "int") == "float"
    return Rounding.fp8(size, width) if is_fp8 else Rounding.of(8, size, width)


def _from_spaced_words(words: Tensor, bits: int, count: int) -> Tensor:
    shifts = torch.arange(32 // bits, dtype=torch.int32) * bits
    return (words[..., None] >> shifts & (2**bits - 1)).flatten(1)[:, :count].to(torch.uint8)
