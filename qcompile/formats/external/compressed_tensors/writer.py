"""Write compressed-tensors."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qcompile.formats.external.checkpoint import Checkpoint, encoding_of, g_idx, unpack
from qcompile.formats.external.compressed_tensors import BYTES, DENSE_SINCE, FP8, MIXED, MXFP4, NAIVE, NVFP4, WORDS
from qcompile.formats.external.encoding_limits import EncodingLimits, Fp8Limits, IntLimits
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.names import experts_pattern
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.small_floats import PER_ROW, PER_TENSOR, Block, fp8_tensors, shared_scales
from qcompile.formats.external.writing import Writer
from qcompile.ir import ops
from qcompile.ir.encodings import Fp8Encoding, Mxfp4Encoding, Nvfp4Encoding, Zero
from qcompile.ir.encodings.bits import to_words
from qcompile.ir.layers import Mixing, QuantizedLayer
from qcompile.system.transformers_private import becomes_linears

_FP4 = {  # each encoding's format, and what the config says of its weights
    Nvfp4Encoding.name: (NVFP4, {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}),
    Mxfp4Encoding.name: (MXFP4, {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
}


class CompressedTensorsWriter(Writer):
    limits = Limits(
        (
            IntLimits(bits=tuple(range(2, 9)), int8_inputs=True, served_bits=(4, 8), served_zeros=(4, 8), humming=True),
            Fp8Limits(),
            EncodingLimits(Nvfp4Encoding, block=16),
            EncodingLimits(Mxfp4Encoding, block=32),
        ),
        scale_dtype=None,
        positive_scales=True,
        g_idx=True,
        hadamard=True,
        towers=True,
        symmetric_experts=True,
        readers="transformers",
    )

    converts_floats = False  # in this format, transformers takes any tensor that it must convert for a quantized one

    def why_not_transformers(self, checkpoint: Checkpoint, skeleton: Skeleton) -> str | None:
        classes = {
            name: skeleton.class_of(name.rpartition(".")[0]) for name, x in checkpoint.sites.items() if x.experts
        }
        stacks = {
            name: x for name, x in checkpoint.layers.items() if name in classes and not becomes_linears(classes[name])
        }
        groups = checkpoint.group_sizes()
        if not all(map(skeleton.is_mapped, stacks)):
            return "it has no rule to join the experts of this architecture"
        if any(encoding_of(x).zero is not Zero.IMPLIED for x in stacks.values()):
            return "it takes no zero points in experts, which symmetric=True leaves out"
        if any(
            encoding_of(x).name == Nvfp4Encoding.name or (_is_in_bytes(x) and not _is_fp8(x)) for x in stacks.values()
        ):
            return "its experts must be packed integers, FP8 or MXFP4"
        if len({json.dumps(_scheme(x, groups[name])) for name, x in stacks.items()}) > 1:
            return "it takes one scheme for the experts of all layers"
        if not skeleton.loads_packed(checkpoint.layers):
            return "this class initializes the float weights of its linears, even of packed ones"
        return None

    def other_reader(self, checkpoint: Checkpoint, skeleton: Skeleton) -> str | None:
        return "llm-compressor"

    def layer_tensors(self, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        stored = encoding_of(layer := checkpoint.layers[name])
        if isinstance(stored, Fp8Encoding):
            codes, scales = fp8_tensors(layer, name)
            yield "weight", codes
            yield "weight_scale", _narrowed(scales[0] if Block.of(stored) == PER_TENSOR else scales, dtype)
        elif stored.name in _FP4:
            yield from _fp4_tensors(layer, name)
        else:
            yield from _integer_tensors(layer, dtype)
        for number, block in enumerate(layer.before):
            assert isinstance(block, int)
            yield f"{_transform_name(number, block)}_input.weight", ops.hadamard(torch.eye(block), block).sign()

    def quantization_config(self, checkpoint: Checkpoint, skeleton: Skeleton) -> dict[str, Any]:
        schemes: dict[str, list[str]] = {}
        rotated: dict[tuple[int, Mixing], list[str]] = {}
        for name, group_size in checkpoint.group_sizes().items():
            schemes.setdefault(json.dumps(_scheme(layer := checkpoint.layers[name], group_size)), []).append(name)
            for step in enumerate(layer.before):
                rotated.setdefault(step, []).append(name)

        groups = {
            f"group_{number}": {
                "targets": _targets(schemes[scheme], skeleton) if len(schemes) > 1 else ["Linear"],
                **json.loads(scheme),
            }
            # transformers reads all experts by one group, the first. With too many bits it fails, with too few it errs.
            for number, scheme in enumerate(sorted(schemes, key=lambda x: -json.loads(x)["weights"]["num_bits"]))
        }
        formats = {group["format"] for group in groups.values()}
        transforms = {}
        for (number, block), names in sorted(rotated.items(), reverse=True):  # the last that is listed runs first
            online = {"targets": _targets(names, skeleton), "location": "input", "inverse": False, "ignore": []}
            rules = [online, online | {"location": "weight_input", "inverse": True}]
            transforms[_transform_name(number, block)] = {"type": "hadamard", "head_dim": block, "apply": rules}
        return {
            "quant_method": "compressed-tensors",
            "format": MIXED if len(formats) > 1 else formats.pop(),
            "quantization_status": "compressed",
            "version": "{}.{}.0".format(*DENSE_SINCE),
            "config_groups": groups,
            "ignore": skeleton.float_linears(checkpoint) + [f"re:{x}" for x in skeleton.float_towers(checkpoint)],
            "transform_config": {"config_groups": transforms} if transforms else {},
        }


def _targets(layers: list[str], skeleton: Skeleton) -> list[str]:
    """Name layers for a config. transformers finds the scheme of experts only by an expression that mentions them."""
    names, stacks = [], dict[str, set[str]]()
    for layer in layers:
        if piece := skeleton.piece(layer):
            roles = {name.rpartition(".")[2] for name in skeleton.names_of(layer)} if piece.expert == 0 else ()
            stacks.setdefault(piece.stack.rpartition(".")[0], set()).update(roles)
        else:
            names += skeleton.names_of(layer)
    return names + [rf"re:{experts_pattern(x)}\.(\d+\.)?({'|'.join(sorted(roles))})$" for x, roles in stacks.items()]


def _is_fp8(layer: QuantizedLayer) -> bool:
    return isinstance(layer.weight.format, Fp8Encoding)


def _integer_tensors(layer: QuantizedLayer, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    (codes, scales, zeros), stored = unpack(layer), encoding_of(layer)
    yield "weight_scale", _narrowed(scales, dtype)
    if _is_in_bytes(layer):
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


def _fp4_tensors(layer: QuantizedLayer, name: str) -> Iterator[tuple[str, Tensor]]:
    tensors = layer.weight.load().tensors
    yield "weight_packed", tensors["codes"]
    if (units := tensors.get("units")) is None:
        yield "weight_scale", tensors["scale_codes"]
    else:
        yield "weight_scale", tensors["scale_codes"].view(torch.float8_e4m3fn)
        yield "weight_global_scale", shared_scales(units, len(units), name)[0].reciprocal()


def _narrowed(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Give scales the model's type, if it holds them."""
    return scales.to(dtype) if torch.equal(scales.to(dtype).float(), scales.float()) else scales


def _is_in_bytes(layer: QuantizedLayer) -> bool:
    return bool(layer.rounding) and encoding_of(layer).bits == 8


def _scheme(layer: QuantizedLayer, group_size: int) -> dict[str, Any]:
    """A layer's entry of `config_groups`, without its targets. `group_size` is -1 for one group a row."""
    stored, block = encoding_of(layer), PER_ROW
    weights: dict[str, Any]
    if isinstance(stored, Fp8Encoding):
        format, weights = FP8 if layer.rounding else NAIVE, _fp8_strategy(block := Block.of(stored))
    elif stored.name in _FP4:
        format, weights = _FP4[stored.name]
    else:
        format = BYTES if _is_in_bytes(layer) else WORDS
        weights = {"type": "int", **_grouped(max(group_size, 0), "channel")}
        weights["actorder"] = None if layer.order is None else "group"
    fixed = {"type": "float", "num_bits": stored.bits, "symmetric": stored.zero is Zero.IMPLIED, "dynamic": False}
    scheme = {"weights": fixed | weights, "format": format}
    if rounding := layer.rounding:
        is_grouped = rounding.group_size < stored.columns or rounding.group_size == block.columns
        inputs = {"type": "float" if rounding.is_fp8 else "int", "num_bits": 8, "symmetric": True, "dynamic": True}
        scheme["input_activations"] = inputs | _grouped(rounding.group_size * is_grouped, "token")
    return scheme


def _fp8_strategy(block: Block) -> dict[str, Any]:
    if block.rows > 1:
        return {"strategy": "block", "block_structure": list(block)}
    return _grouped(block.columns, "channel" if block.rows else "tensor")


def _grouped(size: int, otherwise: str) -> dict[str, Any]:
    return {"strategy": "group" if size else otherwise, "group_size": size or None}


def _transform_name(number: int, block: Mixing) -> str:
    return f"R4_{block}" + "_again" * number
