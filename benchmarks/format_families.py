"""Write and read compressed-tensors, GPTQ and AWQ for tiny mixtures, hybrids and vision-language models.

    python benchmarks/format_families.py write WORK [TYPE ...]      # our exports, in the other libraries
    python benchmarks/format_families.py read WORK [TYPE ...]       # llm-compressor's and AutoAWQ's files, in qcompile
    python benchmarks/format_families.py gptqmodel WORK [TYPE ...]  # after write: GPTQModel reads, and quantizes
    python benchmarks/format_families.py read-gptq WORK [TYPE ...]  # after gptqmodel: its files, in qcompile
    python benchmarks/format_families.py refusals WORK              # seconds to accept or refuse, at real sizes

Each figure is the relative error of the logits, on a prompt with a picture if the model takes one. GPTQModel has a run
of its own, since importing it patches transformers.
"""

import argparse
import contextlib
import functools
import inspect
import io
import os
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import format_peers as peers
import torch
import transformers
from tiny_models import Inputs, tiny_model, with_pictures
from torch import Tensor

import qcompile.api
from qcompile import QCompileError, Scheme
from qcompile.formats.external import skeleton
from qcompile.pipeline.request import Request

MIXTURES = ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3", "glm4_moe", "granitemoe", "gpt_oss")
HYBRIDS = ("qwen3_5_text", "qwen3_next", "lfm2", "lfm2_moe", "granitemoehybrid", "nemotron_h", "mamba2")
PICTURES = (
    "llava",
    "gemma3",
    "mistral3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
)
QUANTIZED_BY_GPTQMODEL = ("mixtral", "qwen2_moe", "gpt_oss", "qwen3_next")
_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
REAL_SIZES = {  # a default config has the sizes of one published model
    "llama-70b": ("llama", _LLAMA_70B | {"num_key_value_heads": 8, "vocab_size": 128256}),
    "deepseek-v3": ("deepseek_v3", {}),
    "qwen3-next": ("qwen3_next", {}),
    "qwen3.5": ("qwen3_5", {}),
    "mistral-3": ("mistral3", {}),
}
EXACT = {"kernels": "reference"}


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def float_model(work: Path, family: str) -> tuple[Path, dict[str, Tensor]]:
    """A saved tiny model, and a call of it."""
    if not (folder := work / family / "float").exists():
        is_causal = (
            family not in PICTURES
            and family in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        )
        model = tiny_model("causal" if is_causal else "image-text", family)
        call = (Inputs(model) if is_causal else with_pictures(model)).call(2, 12)
        model.save_pretrained(folder)
        torch.save(call, folder.with_name("call.pt"))
    return folder, torch.load(folder.with_name("call.pt"))


def logits(model: Any, call: dict[str, Tensor]) -> Tensor:
    dtype = next(x.dtype for x in model.parameters() if x.is_floating_point())
    with torch.no_grad():
        return model(**{k: x.to(dtype) if x.is_floating_point() else x for k, x in call.items()}).logits.float()


def show(family: str, what: str, pair: Callable[[], tuple[Tensor, Tensor]]) -> None:
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            actual, expected = pair()
        result = f"{float(actual.dist(expected) / expected.norm()):.1e}"
    except Exception as error:  # noqa: BLE001  (any failure of another library is a result)
        result = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else '':.200}"
    print(f"{family:18} {what:52} {result}", flush=True)


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def capturing_once() -> Any:
    """Within this, a class is captured once for each family. Most of a tiny model's export is that capture."""
    graphs, capture = {}, skeleton.capture_empty_language_model

    def once(model: Any) -> Any:
        if (key := (type(model), *((name, x.shape, x.dtype) for name, x in model.state_dict().items()))) not in graphs:
            graphs[key] = capture(model)
        return graphs[key].copy()

    return mock.patch.object(skeleton, "capture_empty_language_model", once)


def write(work: Path, family: str) -> None:
    source, call = float_model(work, family)
    settings = {"calibration": Inputs(None).text(4, 32), "method": "awq", "rotate": ("R2",)}
    with warnings.catch_warnings(action="ignore"):
        model = qcompile.compile(source, Scheme(4, 32, symmetric=True), target="gptq", **settings, **EXACT)
    torch.save(ours := logits(model, call), work / family / "ours.pt")
    readers = {
        "compressed-tensors": {
            "compressed-tensors": peers.in_compressed_tensors,
            "transformers": peers.in_transformers,
        },
        "awq": {"AutoAWQ's unpacking": peers.in_autoawq},
        "gptq": {},
        "dense": {"transformers": peers.in_transformers},
    }
    for format, loaders in readers.items():
        with warnings.catch_warnings(record=True, action="always", category=qcompile.QCompileWarning) as caught:
            model.export(folder := fresh(work / family / f"ours-{format}"), format, allow="interleaved")
        for reader, load in loaders.items():
            is_warned = reader == "transformers" and any("transformers cannot" in str(x.message) for x in caught)
            what = f"{format} in {reader}" + " (warned of)" * is_warned
            show(family, what, lambda load=load, folder=folder: (logits(load(folder), call), ours))


def read(work: Path, family: str) -> None:
    source, call = float_model(work, family)
    writers = {"llm-compressor": peers.by_llm_compressor, "AutoAWQ": peers.by_autoawq}
    if family in PICTURES:
        writers["llm-compressor"] = functools.partial(peers.by_llm_compressor, quantizes_towers=True)
    if family in MIXTURES or "moe" in family:
        writers["llm-compressor-3D"] = functools.partial(peers.by_llm_compressor, repacks=True)

    def pair(name: str) -> tuple[Tensor, Tensor]:
        theirs = writers[name](source, folder := fresh(work / family / name))
        return logits(qcompile.load(folder, **EXACT), call), logits(theirs, call)

    for name in writers:
        show(family, f"{name}'s files in qcompile", functools.partial(pair, name))


def gptqmodel(work: Path, family: str) -> None:
    os.environ |= {"GPTQMODEL_CPU_WORKERS": "2", "GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCHDYNAMO_DISABLE": "1"}
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    (source, call), ours = float_model(work, family), torch.load(work / family / "ours.pt")

    def loaded(folder: Path, backend: Any = BACKEND.TORCH) -> Tensor:
        model = GPTQModel.load(str(peers.with_tokenizer(folder)), device="cpu", backend=backend, dtype=torch.float16)
        return logits(model.model, call)

    def through_transformers(format: str, config: Any) -> tuple[Tensor, Tensor]:
        settings = {"device_map": "cpu", "quantization_config": config, "dtype": torch.float16}
        return logits(peers.in_transformers(work / family / f"ours-{format}", **settings), call), ours

    def quantized() -> tuple[Tensor, Tensor]:
        order = {"desc_act": True, "act_group_aware": False}
        settings = QuantizeConfig(bits=4, group_size=32, sym=False, **order, offload_to_disk=False, device="cpu")
        model = GPTQModel.load(str(peers.with_tokenizer(source)), settings)
        rows = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in Inputs(None).text(8, 64)]
        model.quantize(rows, batch_size=len(rows), backend=BACKEND.TORCH)
        model.save(str(folder := fresh(work / family / "GPTQModel")))
        torch.save(theirs := loaded(folder), work / family / "GPTQModel.pt")
        return theirs, logits(peers.in_transformers(source), call)

    if family in PICTURES:  # GPTQModel's own loader wants the real model's processor
        configs = {
            "gptq": transformers.GPTQConfig(4, backend="torch"),
            "awq": transformers.AwqConfig(backend="torch_awq"),
        }
        for format, config in configs.items():
            show(family, f"{format} in transformers", functools.partial(through_transformers, format, config))
        return
    show(family, "gptq in GPTQModel", lambda: (loaded(work / family / "ours-gptq"), ours))
    show(family, "awq in GPTQModel", lambda: (loaded(work / family / "ours-awq", BACKEND.AWQ_TORCH), ours))
    if family in QUANTIZED_BY_GPTQMODEL:
        show(family, "GPTQModel's own, from the float model", quantized)


def read_gptq(work: Path, family: str) -> None:
    if (theirs := work / family / "GPTQModel.pt").exists():
        ours = functools.partial(qcompile.load, work / family / "GPTQModel", **EXACT)
        call = float_model(work, family)[1]
        show(family, "GPTQModel's files in qcompile", lambda: (logits(ours(), call), torch.load(theirs)))


def refusals(work: Path, name: str) -> None:
    """Time `target=` on a model whose weights take no memory, up to where it is accepted or refused."""
    kind, sizes = REAL_SIZES[name]
    model = skeleton.Skeleton(transformers.AutoConfig.for_model(kind, **sizes), torch.bfloat16).model
    weights, layers = sum(x.numel() for x in model.parameters()), model.config.get_text_config().num_hidden_layers
    for scheme in (qcompile.api.DEFAULT_SCHEME, Scheme(4, 96)):
        given = inspect.signature(qcompile.compile).bind(model, scheme, target="compressed-tensors")
        given.apply_defaults()
        start, verdict = time.process_time(), "accepted"
        try:
            with warnings.catch_warnings(action="ignore"):
                Request.of(given.arguments)
        except QCompileError as error:
            verdict = f"refused ({error!s:.140})"
        print(
            f"{name:16} {weights / 1e9:4.0f}B, {layers} layers: {time.process_time() - start:4.1f} s, {verdict}",
            flush=True,
        )


def main() -> None:
    tasks = {"write": write, "read": read, "gptqmodel": gptqmodel, "read-gptq": read_gptq, "refusals": refusals}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("work", type=Path)
    parser.add_argument("families", nargs="*")
    arguments = parser.parse_args()
    is_timed = arguments.task == "refusals"
    for family in arguments.families or (REAL_SIZES if is_timed else [*MIXTURES, *HYBRIDS, *PICTURES]):
        try:
            with contextlib.nullcontext() if is_timed else capturing_once():
                tasks[arguments.task](arguments.work, family)
        except QCompileError as error:
            print(f"{family:18} refused: {error}", flush=True)


if __name__ == "__main__":
    main()
