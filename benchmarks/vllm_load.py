"""The half of `vllm_check.py` that runs in vLLM's environment. It takes the folders that the other half wrote.

vLLM is told that it runs on each of several GPUs, and keeps its tensors on the CPU. Its own code then reads the config,
builds its model, picks each layer's scheme and kernel, and loads the weights. Its CUDA kernels cannot run, so the check
stops there: the loaded codes are decoded, and compared with what vLLM loads from a float export of the same weights.
"""

import json
import logging
import math
import os
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

import humming.device
import torch
import vllm
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from vllm import config, distributed
from vllm.model_executor.layers.quantization import dequant_linear
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.scalar_type import ScalarType
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum

TOLERANCE = 0.005  # the float export and some of vLLM's scales are rounded to bfloat16
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
GPUS = {"A100": (8, 0), "H100": (9, 0), "B200": (10, 0)}
# The questions that vLLM asks of its compiled library, which needs a GPU's driver, and the least capability for a yes.
CUTLASS = {"cutlass_scaled_mm_supports_fp8": 89, "cutlass_scaled_mm_supports_block_fp8": 90}
CUTLASS |= {"cutlass_group_gemm_supported": 90, "cutlass_scaled_mm_supports_fp4": 100}


class Gpu(Platform):
    """Answers vLLM's questions as a CUDA device does."""

    _enum, device_name, device_type, dispatch_key, dist_backend = PlatformEnum.CUDA, "cpu", "cpu", "CPU", "gloo"
    name = "H100"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*GPUS[cls.name])

    @classmethod
    def get_device_name(cls, device_id=0):
        return cls.name

    @classmethod
    def get_cuda_runtime_major(cls):
        return 13

    @classmethod
    def supports_fp8(cls):
        return cls.has_device_capability(89)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **kwargs):
        return AttentionBackendEnum["TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"].get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        return mock.MagicMock()  # the real ones need FlashAttention's library, and hold no weights

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 128


class Kernels:
    """Stands in for the compiled library. vLLM looks kernels up as it builds a model, and calls none before it runs."""

    def __getattr__(self, name):
        def kernel(capability):
            return capability >= CUTLASS[name]

        return kernel


def load(folder):
    """Build vLLM's model and load a checkpoint into it, up to where the weights are laid out for the kernels."""
    for name in json.loads((folder / "config.json").read_text())["architectures"]:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())  # which saves a subprocess
    model_config = config.ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    loading = config.LoadConfig(use_tqdm_on_load=False)
    settings = config.VllmConfig(model_config, device_config=config.DeviceConfig("cpu"), load_config=loading)
    loader = get_model_loader(loading)
    with config.set_current_vllm_config(settings), set_default_torch_dtype(model_config.dtype):
        model = loader.create_model(settings, model_config)
        loader.load_weights(model, model_config)
    return model


def spread(scales, like):
    """Repeat each scale or zero point `[N, G]` over its group."""
    return scales.float().repeat_interleave(like.shape[1] // scales.shape[1], 1)


def decode(parts, layer, shape):
    """The matrix that vLLM's kernels compute with, from one linear's or one expert's parameters."""
    if "qweight" in parts:
        is_awq = parts["qweight"].shape[1] < shape[0]
        bits = 32 * parts["qweight"].numel() // shape.numel()
        kind = ScalarType.uint(bits, None)
        if is_awq:
            codes, zeros = (unpack_quantized_values_into_int32(parts[x], kind, 1) for x in ("qweight", "qzeros"))
            codes, zeros = (x.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T for x in (codes, zeros))
            return (codes - spread(zeros, codes)) * spread(parts["scales"].T, codes)
        codes = unpack_quantized_values_into_int32(parts["qweight"], kind, 0).T  # vLLM ignores GPTQ's zero points
        return (codes - 2 ** (bits - 1)) * spread(parts["scales"].T, codes)
    codes, scales = (
        parts.get("weight_packed", parts.get("weight")),
        parts.get("weight_scale", parts.get("weight_scale_inv")),
    )
    if codes.dtype == torch.int32:
        bits = 32 * codes.numel() // shape.numel()
        codes = unpack_from_int32(codes, bits, shape).float()
        if "weight_zero_point" in parts:
            codes -= spread(unpack_from_int32(parts["weight_zero_point"], bits, scales.shape, packed_dim=0), codes)
        return codes * spread(scales, codes)
    if codes.dtype == torch.uint8:
        codes = break_fp4_bytes(codes, torch.float32)
        if scales.dtype == torch.uint8:
            return codes * spread(scales.view(torch.float8_e8m0fnu), codes)
        return codes * spread(scales, codes) / parts["weight_global_scale"].max()
    widths = getattr(layer, "logical_widths", None) or [shape[0] // scales.numel()] * scales.numel()
    fields = {"logical_widths": widths, "weight_block_size": getattr(layer, "weight_block_size", None)}
    return dequant_linear._dequantize(
        SimpleNamespace(weight=codes, weight_scale=scales, params_dtype=torch.float32, **fields)
    )


def errors(model, dense):
    """Give the relative error of each of the float model's parameters, or of each expert in it."""
    own = dict(model.named_parameters(remove_duplicate=False))
    for name, expected in dense.named_parameters():
        if not expected.any():
            continue  # such as the scales of a KV cache, which neither checkpoint has
        found = own.get(name)
        if found is None or found.dtype != expected.dtype:
            prefix, layer = name.removesuffix("weight"), model.get_submodule(name.rpartition(".")[0])
            parts = {key.removeprefix(prefix): x.data for key, x in own.items() if key.startswith(prefix)}
            if expected.ndim == 2:
                found = decode(parts, layer, expected.shape)
            else:
                each = [{key: x[e] for key, x in parts.items() if x.numel()} for e in range(len(expected))]
                found = torch.stack([decode(x, layer, expected.shape[1:]) for x in each])
        elif found.numel() == distributed.get_tp_group().world_size * expected.numel() > expected.numel():
            continue  # a small float layer that vLLM splits only in a float model
        yield float((found.double().dist(expected) / expected.double().norm()).nan_to_num(math.inf)), name


def kernels_of(model):
    """The short names of the kernels that vLLM chose."""
    names = set()
    for layer in model.modules():
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        for x in vars(method).values() if method and "Unquantized" not in type(method).__name__ else ():
            names |= set(
                re.findall(
                    r"^(\w+?)(?:Linear)?(?:Kernel|Experts\w*)$", (x if isinstance(x, type) else type(x)).__name__
                )
            )
    return "+".join(sorted(names)) or "loads"


def check(folder, gpu, rank=0, ranks=1):
    """Return vLLM's kernels or its refusal, and the largest error of a weight that it loaded."""
    group = distributed.get_tp_group()
    Gpu.name, group.rank_in_group, group.world_size = gpu, rank, ranks
    dense = load(folder / "dense")
    try:
        model = load(folder / "export")
    except (ValueError, AssertionError, RuntimeError, KeyError, AttributeError) as error:
        return f"refused ({type(error).__name__}: {' '.join(str(error).split()):.160})", None
    return kernels_of(model), max(errors(model, dense))


def report(folder):
    """Print what vLLM made of an export on each GPU, and give each way in which that was not as qcompile said."""
    warnings = " ".join(json.loads((folder / "warnings.json").read_text()))
    results = {gpu: check(folder, gpu) for gpu in GPUS}
    if json.loads((folder / "dense" / "config.json").read_text()).get("num_attention_heads", 2) % 2 == 0:
        results["2 H100s"] = check(folder, "H100", rank=1, ranks=2)
    error, name = max((worst for _, worst in results.values() if worst), default=(None, ""))
    print(folder.name + (f", error {error:.4f}" if name else "") + ", with a warning" * bool(warnings))
    for answer in dict.fromkeys(answer for answer, _ in results.values()):
        print(f"    {', '.join(gpu for gpu in results if results[gpu][0] == answer)}: {answer}", flush=True)
    if name and error > TOLERANCE and "wrong output" not in warnings:
        yield f"{folder.name}: {name} is off by {error:.3f}"
    if not (warnings or all(results[gpu][1] for gpu in GPUS)):
        yield f"{folder.name}: refused, with no warning from qcompile"


def main():
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    current_platform.__class__, torch.ops._C = Gpu, Kernels()
    torch.cuda.Stream, torch.cuda.Event = torch.cpu.Stream, torch.cpu.Event
    type(humming.device.current_device).sm_version = property(lambda _: Gpu.get_device_capability().to_int())
    settings = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
    with tempfile.TemporaryDirectory() as scratch, config.set_current_vllm_config(settings):
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
    print(f"vLLM {vllm.__version__}")
    failures = [failure for folder in sys.argv[1:] for failure in report(Path(folder))]
    raise SystemExit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
