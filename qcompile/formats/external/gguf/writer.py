"""Write GGUF for llama.cpp, which has a fixed graph for each architecture. Codes go unchanged into blocks of 32."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.assets import Assets, is_tokenizer_file
from qcompile.formats.external.checkpoint import Checkpoint, encoding_of
from qcompile.formats.external.encoding_limits import IntLimits
from qcompile.formats.external.gguf.vocabulary import Vocabulary
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.recover import Template
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.words import in_float16
from qcompile.formats.external.writing import GGUF_SUFFIX, Writer
from qcompile.ir.encodings import GroupedEncoding, PackedWeight, Zero
from qcompile.ir.encodings.bits import pack_bits
from qcompile.ir.program import Program
from qcompile.report import Skip, some
from qcompile.system.progress import track

_BLOCK = 32
_Type, _Arch, _Tensor = gguf.GGMLQuantizationType, gguf.MODEL_ARCH, gguf.MODEL_TENSOR
_ARCHITECTURES = {"llama": _Arch.LLAMA, "mistral": _Arch.LLAMA, "qwen2": _Arch.QWEN2, "qwen3": _Arch.QWEN3}
_FLOAT_TYPES = {torch.float32: _Type.F32, torch.float16: _Type.F16, torch.bfloat16: _Type.BF16}


class GgufWriter(Writer):
    limits = Limits(
        (
            IntLimits(
                bits=(4, 5), symmetric_bits=(8,), zeros=(Zero.INTEGER, Zero.FLOAT), block=_BLOCK, short_groups=True
            ),
        ),
        packs_tables=True,
        served=False,
    )

    def check_architecture(self, config: Any) -> None:
        if (arch := _ARCHITECTURES.get(config.model_type)) is None:
            written = f"GGUF is written for {', '.join(_ARCHITECTURES)}"
            raise QCompileError(f"it is of type {config.model_type!r}, and {written}. Pick another format")
        rope = config.rope_parameters["rope_type"]
        window = getattr(config, "sliding_window", None) or config.max_position_embeddings
        differences = {
            f"hidden_act={config.hidden_act!r}": config.hidden_act != "silu",
            f"sliding_window={window}": window < config.max_position_embeddings,
            f"rope_type={rope!r}": rope
            not in (("default", "linear", "llama3") if arch is _Arch.LLAMA else ("default",)),
            "attention_bias=True": arch is _Arch.QWEN3 and config.attention_bias,
        }
        for setting in (setting for setting, differs in differences.items() if differs):
            raise QCompileError(f"its config has {setting}, which llama.cpp would not apply. Pick another format")

    def vocabulary(self, assets: Assets) -> Vocabulary:
        try:
            return Vocabulary.of(assets)
        except QCompileError as error:
            raise QCompileError(
                f"llama.cpp could not chat with this model: {str(error).rstrip('.')}. Compile it with a tokenizer= "
                "that it has, or pick another format. export with allow='no_vocabulary' writes a file for token ids."
            ) from None

    def checkpoint(self, template: Template, program: Program, assets: Assets) -> Checkpoint:
        checkpoint = super().checkpoint(template, program, assets)
        if not checkpoint.carried:
            return checkpoint
        skip = Skip(some("tensor", list(checkpoint.carried)), "llama.cpp refuses tensors that it does not know")
        return replace(checkpoint, carried={}).with_skips(skip)

    def write(
        self, checkpoint: Checkpoint, skeleton: Skeleton, assets: Assets, vocabulary: Any, path: Path
    ) -> list[Skip]:
        # The files whose content is not in GGUF's metadata, such as a licence.
        others = {name: x for name, x in assets.files.items() if name not in ("config.json", "generation_config.json")}
        others = {name: x for name, x in others.items() if not (vocabulary and is_tokenizer_file(name))}
        if path.suffix == GGUF_SUFFIX:
            _write_file(checkpoint, skeleton, assets, vocabulary, path)
            why = "a GGUF file has no place for them. Export to a folder"
            return [Skip(some("file", list(others), 20), why)] if others else []
        path.mkdir()
        _write_file(checkpoint, skeleton, assets, vocabulary, path / f"model{GGUF_SUFFIX}")
        Assets(others).write(path)
        return []


def _write_file(checkpoint: Checkpoint, skeleton: Skeleton, assets: Assets, vocabulary: Any, path: Path) -> None:
    config = skeleton.model.config
    arch = _ARCHITECTURES[config.model_type]
    names, copies = gguf.get_tensor_name_map(arch, config.num_hidden_layers), skeleton.copies(checkpoint)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[arch])
    contents: list[Callable[[], Tensor]] = []
    weights: dict[gguf.GGMLQuantizationType, int] = {}

    def add(name: str, shape: tuple[int, ...], kind: gguf.GGMLQuantizationType, content: Callable[[], Tensor]) -> None:
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        like = torch.zeros((), dtype=torch.uint8).expand(byte_shape).numpy()
        writer.add_tensor_info(name, like.shape, like.dtype, like.nbytes, kind)
        contents.append(content)
        weights[kind] = weights.get(kind, 0) + (len(shape) > 1)

    for name in (name for name in skeleton.state if name not in copies):
        role, own_name = names.get_type_and_name(name, try_suffixes=(".weight", ".bias"))  # type: ignore[misc]
        shape = tuple(skeleton.state[name].shape)
        rows = torch.arange(shape[0])
        if arch is _Arch.LLAMA and role in (_Tensor.ATTN_Q, _Tensor.ATTN_K):  # its rotary pairs are neighbours
            rows = rows.view(-1, 2, head // 2).mT.flatten()
        add(own_name, shape, *_content(checkpoint, name, rows))
    if config.rope_parameters["rope_type"] != "default":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head, 2, dtype=torch.float64) / head)
        factors = (plain / skeleton.model.base_model.rotary_emb.inv_freq).float()
        add(f"{gguf.TENSOR_NAMES[_Tensor.ROPE_FREQS]}.weight", (head // 2,), _Type.F32, lambda: factors)

    usual = max(weights, key=weights.__getitem__)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual is _Type.F32 else f"MOSTLY_{usual.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_name(Path(assets.source or path.stem).name)
    _add_sizes(writer, config, head)
    _add_sampling(writer, assets.json("generation_config.json"))
    if vocabulary:
        vocabulary.write(writer)
    else:
        writer.add_tokenizer_model("none")
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for content in track(contents, "Writing"):
            writer.write_tensor_data(content().contiguous().view(torch.uint8).numpy())
    finally:
        writer.close()


def _add_sampling(writer: gguf.GGUFWriter, generation: dict[str, Any]) -> None:
    keys = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p"} if generation.get("do_sample") else {}
    for name, key in (keys | {"repetition_penalty": "penalty_repeat"}).items():
        if generation.get(name) is not None:
            writer.add_float32(f"general.sampling.{key}", generation[name])
    if keys and generation.get("top_k") is not None:
        writer.add_int32("general.sampling.top_k", generation["top_k"])


def _add_sizes(writer: gguf.GGUFWriter, config: Any, head: int) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _content(checkpoint: Checkpoint, name: str, rows: Tensor) -> tuple[gguf.GGMLQuantizationType, Callable[[], Tensor]]:
    if value := checkpoint.floats.get(name):
        dtype = value.type.dtype if len(value.type.shape) > 1 and value.type.dtype in _FLOAT_TYPES else torch.float32
        return _FLOAT_TYPES[dtype], lambda: value.stored()[rows].to(dtype)
    stored = encoding_of(layer := checkpoint.layers[name.removesuffix(".weight")])
    kind = _Type[f"Q{stored.bits}_{int(stored.zero is not Zero.IMPLIED)}"]
    return kind, lambda: _blocks(stored, layer.weight.load()[rows], name)


def _blocks(stored: GroupedEncoding, weight: PackedWeight, name: str) -> Tensor:
    """Lay out blocks: a scale, an offset if there are zero points, the codes' fifth bits if any, and their low bits."""
    codes, scales, zeros = stored.unpack(weight.tensors)
    codes = codes.unflatten(1, (-1, _BLOCK))
    group = torch.arange(codes.shape[1]) * _BLOCK // stored.group_size
    numbers = [in_float16(scales, name)]
    if stored.zero is not Zero.IMPLIED:
        numbers.append((-zeros * scales.float()).half())
    parts = [x[:, group, None].contiguous().view(torch.uint8) for x in numbers]
    if stored.bits == 8:
        return torch.cat([*parts, codes ^ 128], -1)  # as signed bytes
    if stored.bits == 5:
        parts.append(pack_bits(codes >> 4, 1))
    low, high = (codes & 15).chunk(2, -1)
    return torch.cat([*parts, low | high << 4], -1)
