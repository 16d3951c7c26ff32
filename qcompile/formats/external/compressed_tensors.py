"""Read and write compressed-tensors. `pack-quantized` packs codes along each row, and zero points down each column.
`int-quantized`, which vLLM wants for 8-bit layers with int8 inputs, has a signed byte for each.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.checkpoint import Checkpoint, Load, encoding_of, g_idx, packed_layer, unpack
from qcompile.formats.external.encoding_limits import IntLimits
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.settings import Settings, UnsupportedError
from qcompile.formats.external.sites import Site
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.words import from_words, order_of, word_bytes
from qcompile.formats.external.writing import Writer
from qcompile.formats.pretrained.tensors import FLOATS
from qcompile.ir import ops
from qcompile.ir.encodings import IntEncoding, PackedWeight, Zero
from qcompile.ir.encodings.bits import pack_bits, to_words, word_count
from qcompile.ir.layers import Mixing, QuantizedLayer
from qcompile.ir.program import Constant
from qcompile.ir.rounding import Rounding

_WORDS, _BYTES, _MIXED = "pack-quantized", "int-quantized", "mixed-precision"
_INT8_INPUTS = {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
_DENSE_SINCE = (0, 18)  # before this version, a word held a whole number of codes
_INTEGERS = (torch.int32, torch.int64)


class CompressedTensorsReader(Reader):
    def check_settings(self) -> None:
        self.settings.one_of("format", (_WORDS, _BYTES, _MIXED))
        if self.settings.data.get("kv_cache_scheme"):
            raise UnsupportedError("it quantizes the KV cache (kv_cache_scheme), and not token by token")
        self.settings.part("sparsity_config").one_of("format", ("dense",), "dense")
        self.groups = list(self.settings.parts("config_groups").values())
        for group in self.groups:
            if group.data.get("output_activations"):
                raise UnsupportedError("it quantizes output_activations, and qcompile rounds only inputs")
            for key, value in _INT8_INPUTS.items() if group.data.get("input_activations") else ():
                group.part("input_activations").one_of(key, (value,))
            group.part("weights").one_of("type", ("int",), "int")
        formats = [self._format_of(group) for group in self.groups]
        self.marker = "weight_scale" if _BYTES in formats else "weight_packed"

    def _format_of(self, group: Settings) -> str:
        return group.one_of("format", (_WORDS, _BYTES), _BYTES if self.settings.data["format"] == _BYTES else _WORDS)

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
            any(cls.__name__ in targets for cls in type(self.skeleton.model.get_submodule(name)).__mro__),
        )
        return fits.index(True) if any(fits) else None

    def _selects(self, targets: list[str], name: str) -> bool:
        return self._rank(targets, name) is not None

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        ranked = [(rank, x) for x in self.groups if (rank := self._rank(x.texts("targets"), name)) is not None]
        if not ranked or self._selects(self.settings.texts("ignore"), name):
            raise QCompileError(f"it has {name}.{self.marker}, but its config leaves that layer in float")
        group = min(ranked, key=lambda found: found[0])[1]
        weights = group.part("weights")
        is_grouped = weights.one_of("strategy", ("group", "channel")) == "group"
        group_size = weights.group_size(site.columns) if is_grouped else site.columns
        form = IntEncoding(site.rows, site.columns, weights.one_of("num_bits", range(1, 9)), group_size)
        read = self._in_bytes if self._format_of(group) == _BYTES else self._in_words
        layer = packed_layer(*read(name, weights, form), self._order(name, weights, form))
        rounding = Rounding.of(8, None, site.columns) if group.data.get("input_activations") else None
        return replace(layer, rounding=rounding)

    def _order(self, name: str, weights: Settings, form: IntEncoding) -> Tensor | None:
        key = f"{name}.weight_g_idx"
        if key not in self.tensors and weights.data.get("actorder") not in ("group", "dynamic", True):
            return None
        return order_of(self.tensors.take(key, [form.columns], _INTEGERS).load(), form.group_size, key)

    def _in_bytes(self, name: str, weights: Settings, form: IntEncoding) -> tuple[IntEncoding, Load]:
        tensors, grid, half = self.tensors, (form.rows, form.groups), 2 ** (weights.one_of("num_bits", range(2, 9)) - 1)
        codes = tensors.take(f"{name}.weight", (form.rows, form.columns), [torch.int8])
        scales = tensors.take(f"{name}.weight_scale", grid, FLOATS)
        is_symmetric = weights.get("symmetric", bool, True)
        zeros = None if is_symmetric else tensors.take(f"{name}.weight_zero_point", grid, [torch.int8])

        def unsigned(signed: Constant) -> Tensor:
            values = signed.load().short() + half
            if values.min() < 0 or values.max() >= 2 * half:
                raise QCompileError(
                    f"The checkpoint's layer {name} has values of more than its config's {form.bits} bits."
                )
            return values

        def load() -> PackedWeight:
            return form.pack(unsigned(codes), scales.load(), unsigned(zeros) if zeros else None)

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
        return tuple(map(int, re.findall(r"\d{1,9}", self.settings.get("version", str, "0"))[:2])) < _DENSE_SINCE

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
            for name, module in self.skeleton.model.named_modules():
                if not self._selects(rule.texts("targets"), name) or self._selects(rule.texts("ignore"), name):
                    continue
                if not (site := self.sites.get(name)):
                    raise UnsupportedError(f"{rule.path} transforms {name or 'the model'}, which is not a linear")
                layer = layers.get(name) or self.float_layer(name)
                if rule in places["input"]:
                    layers[name] = replace(layer, before=(mixing(name, rule, site.columns), *layer.before))
                else:
                    width = site.columns if isinstance(module, torch.nn.Embedding) else site.rows
                    layers[name] = replace(layer, after=(*layer.after, mixing(name, rule, width)))


class CompressedTensorsWriter(Writer):
    limits = Limits(
        (IntLimits(bits=tuple(range(2, 9)), int8_inputs=True, served_bits=(4, 8), served_zeros=(4, 8), humming=True),),
        scale_dtype=None,
        positive_scales=True,
        g_idx=True,
        hadamard=True,
        readers="transformers",
    )

    def layer_tensors(self, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        layer = checkpoint.layers[name]
        (codes, scales, zeros), stored = unpack(layer), encoding_of(layer)
        yield "weight_scale", scales.to(dtype) if torch.equal(scales.to(dtype).float(), scales.float()) else scales
        if _storage(stored.bits, bool(layer.rounding)) == _BYTES:
            half = 2 ** (stored.bits - 1)
            yield "weight", (codes.short() - half).to(torch.int8)
            points = (zeros - half).to(torch.int8)
        else:
            yield "weight_packed", to_words(codes, stored.bits)
            yield "weight_shape", torch.tensor(codes.shape)
            points = to_words(zeros.T, stored.bits).T
        if stored.zero is not Zero.IMPLIED:
            yield "weight_zero_point", points
        if layer.order is not None:
            yield "weight_g_idx", g_idx(layer)
        for number, block in enumerate(layer.before):
            assert isinstance(block, int)
            yield f"{_transform_name(number, block)}_input.weight", ops.hadamard(torch.eye(block), block).sign()

    def quantization_config(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
        schemes: dict[tuple[Any, ...], list[str]] = {}
        rotated: dict[tuple[int, Mixing], list[str]] = {}
        for name, group_size in checkpoint.group_sizes().items():
            stored = encoding_of(layer := checkpoint.layers[name])
            key = stored.bits, group_size, stored.zero is Zero.IMPLIED, layer.order is not None, bool(layer.rounding)
            schemes.setdefault(key, []).append(name)
            for step in enumerate(layer.before):
                rotated.setdefault(step, []).append(name)

        groups: dict[str, Any] = {}
        for (bits, group_size, symmetric, is_ordered, is_rounded), names in schemes.items():
            weights = {
                "type": "int",
                "num_bits": bits,
                "symmetric": symmetric,
                "strategy": "channel" if group_size == -1 else "group",
                "group_size": None if group_size == -1 else group_size,
                "actorder": "group" if is_ordered else None,
                "dynamic": False,
            }
            group = {"targets": names if len(schemes) > 1 else ["Linear"], "weights": weights}
            inputs = {"input_activations": _INT8_INPUTS} if is_rounded else {}
            groups[f"group_{len(groups)}"] = {**group, "format": _storage(bits, is_rounded), **inputs}
        formats = {group["format"] for group in groups.values()}
        transforms = {}
        for (number, block), names in sorted(rotated.items(), reverse=True):  # the last that is listed runs first
            online = {"targets": names, "location": "input", "inverse": False, "ignore": []}
            rules = [online, online | {"location": "weight_input", "inverse": True}]
            transforms[_transform_name(number, block)] = {"type": "hadamard", "head_dim": block, "apply": rules}
        return {
            "quant_method": "compressed-tensors",
            "format": _MIXED if len(formats) > 1 else formats.pop(),
            "quantization_status": "compressed",
            "version": "{}.{}.0".format(*_DENSE_SINCE),
            "config_groups": groups,
            "ignore": skeleton.float_linears(checkpoint),
            "transform_config": {"config_groups": transforms} if transforms else {},
        }


def _from_spaced_words(words: Tensor, bits: int, count: int) -> Tensor:
    shifts = torch.arange(32 // bits, dtype=torch.int32) * bits
    return (words[..., None] >> shifts & (2**bits - 1)).flatten(1)[:, :count].to(torch.uint8)


def _storage(bits: int, is_rounded: bool) -> str:
    return _BYTES if is_rounded and bits == 8 else _WORDS


def _transform_name(number: int, block: Mixing) -> str:
    return f"R4_{block}" + "_again" * number
