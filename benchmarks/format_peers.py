"""The other libraries' side of `format_families.py`: each writes and reads a checkpoint with its own code."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import VOCABULARY
from torch import Tensor, nn

from qcompile.system.transformers_private import Conversions

ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def class_in(folder: Path) -> Any:
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def tensors_in(folder: Path) -> dict[str, Tensor]:
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def with_tokenizer(folder: Path) -> Path:
    """Give a folder a tokenizer, without which GPTQModel opens no model."""
    words = tokenizers.models.WordLevel({str(x): x for x in range(VOCABULARY)}, unk_token="0")
    special = {"pad_token": "0", "bos_token": "1", "eos_token": "2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special).save_pretrained(
        folder
    )
    return folder


def in_transformers(folder: Path, **settings: Any) -> nn.Module:
    model, loading = class_in(folder).from_pretrained(folder, output_loading_info=True, **settings)
    if lost := [*loading["missing_keys"], *loading["unexpected_keys"]]:
        raise KeyError(f"transformers has no place or no value for {len(lost)} tensors, such as {min(lost)}")
    return model.requires_grad_(False)


def _halved(model: Any) -> Any:
    """Reorder interleaved experts so that to separate their gate and up cuts them in halves, as GPTQModel does."""
    for module in (
        x for x in model.modules() if not getattr(x, "is_concatenated", True) and hasattr(x, "gate_up_proj")
    ):
        for x in (module.gate_up_proj, module.gate_up_proj_bias):
            x.data = x.data.unflatten(-1, (2, -1)).mT.flatten(-2)
    return model


def _interleaved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn the halves of each expert's matrix and bias into its gate and up."""
    for gate in [name for name in tensors if ".experts." in name and ".gate_proj." in name]:
        whole = torch.cat([tensors[gate], tensors[up := gate.replace("gate_proj", "up_proj")]])
        tensors[gate], tensors[up] = whole[::2], whole[1::2]
    return tensors


def linearized(folder: Path) -> tuple[Any, dict[str, Tensor]]:
    """The folder's class as llm-compressor holds it, with a linear for each matrix of an expert, and its tensors."""
    from llmcompressor.modeling.moe.linearize import linearize_moe

    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = class_in(folder)(config).to(config.dtype).eval().requires_grad_(False)
    rules, _ = Conversions(model), linearize_moe(model)
    named = {rules.renamed(name): x for name, x in tensors_in(folder).items()}
    return model, {re.sub(r"(?<=\d\.)w[123](?=\.)", lambda x: ROLES[x[0]], name): x for name, x in named.items()}


def _filled(model: Any, tensors: dict[str, Tensor]) -> Any:
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    if lost := [*(name for name in missing if name not in model.all_tied_weights_keys), *unexpected]:
        raise KeyError(f"there is no place or no value for {len(lost)} tensors, such as {min(lost)}")
    return model


def in_compressed_tensors(folder: Path, ignore: Sequence[str] = ()) -> nn.Module:
    """Load with compressed-tensors' own matching of targets and its own decompression."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, tensors = linearized(folder)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(
        {k: x for k, x in settings.items() if k in QuantizationConfig.model_fields}
    )
    config.ignore += ignore  # llm-compressor writes a checkpoint's names there, and the reader matches the modules'
    apply_quantization_config(model, config, run_compressed=False)
    (compressor := ModelCompressor(quantization_config=config)).compress_model(model)
    compressor.decompress_model(_filled(model, tensors))
    return model


def in_autoawq(folder: Path) -> nn.Module:
    """Load with AutoAWQ's unpacking. Its own loader does not run with transformers 5."""
    from awq.utils.packing_utils import dequantize_gemm

    model, tensors = linearized(folder)
    size = json.loads((folder / "config.json").read_text())["quantization_config"]["group_size"]
    for layer in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        words, zeros, scales = (tensors.pop(f"{layer}.{part}") for part in ("qweight", "qzeros", "scales"))
        tensors[f"{layer}.weight"] = dequantize_gemm(words, zeros, scales.float(), 4, min(size, len(words))).T
    is_interleaved = any(name.endswith("experts.0.gate_proj.bias") for name in tensors)
    return _filled(model, _interleaved(tensors) if is_interleaved else tensors)


def by_llm_compressor(
    source: Path, folder: Path, *, repacks: bool = False, quantizes_towers: bool = False
) -> nn.Module:
    """Round a float checkpoint with llm-compressor, with zero points, and return what its reader makes of the files."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import linearize_moe, repack_moe
    from llmcompressor.modifiers.quantization import QuantizationModifier

    linearize_moe(model := class_in(source).from_pretrained(source))
    linears = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear)}
    is_tower = re.compile("vis(ual|ion)|projector").search
    ignore = [name for name, x in linears.items() if x.in_features % 32 or x.out_features % 32 or "lm_head" in name]
    ignore += [name for name in linears if is_tower(name) and not quantizes_towers]
    weights = QuantizationArgs(num_bits=4, group_size=32, strategy="group", symmetric=False)
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups, ignore=ignore), processor=_Nothing())
    model.save_pretrained(
        apart := folder.with_name(f"{folder.name}-apart") if repacks else folder, save_compressed=True
    )
    if repacks:
        repack_moe(model).save_pretrained(folder)
    return in_compressed_tensors(apart, ignore)


class _Nothing:
    """Stands in for a processor, which rounding to nearest does not use."""


def by_autoawq(source: Path, folder: Path) -> nn.Module:
    """Round a float checkpoint's text blocks, pack them with AutoAWQ's `WQLinear_GEMM`, and unpack them again."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from llmcompressor.modeling.moe.linearize import linearize_moe

    rules = Conversions(model := class_in(source).from_pretrained(source))
    tensors = dict(linearize_moe(_halved(model)).state_dict())
    for name, x in model.named_modules():
        is_text = ".layers." in name and not re.search("vis(ual|ion)", name)
        if isinstance(x, nn.Linear) and is_text and not (x.in_features % 32 or x.out_features % 32):
            low, high = tensors.pop(f"{name}.weight").unflatten(1, (-1, 32)).aminmax(dim=-1)
            scales = ((high.clamp(min=0) - low.clamp(max=0)) / 14).half().float()
            zeros = (-low.clamp(max=0) / scales).ceil()
            packed = WQLinear_GEMM.from_linear(x, 4, 32, False, scales.T.contiguous(), zeros.T.contiguous())
            tensors |= {f"{name}.{part}": getattr(packed, part) for part in ("qweight", "qzeros", "scales")}
    folder.mkdir()
    save_file({rules.renamed(k, reverse=True): x.clone() for k, x in tensors.items()}, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 32}
    (folder / "config.json").write_text(json.dumps(config))
    return in_autoawq(folder)
