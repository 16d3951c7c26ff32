"""The whole models of `gpu.py`: a random Llama and a hybrid, quantized, beside the same in bf16 under transformers.

Both Llamas are slow to prepare, mostly in Python. So the baseline compiles in a second process while this one
quantizes, and each is timed while the other is idle.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cache, partial
from unittest import mock

import torch
import transformers
from gpu_run import Run, Sizes
from torch import Tensor

import qcompile
from qcompile.cli.timing import Stopwatch

_BASELINE = "bf16 under torch.compile"
_SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}  # Llama 2's generation config


def time_model(run: Run, *, is_quick: bool) -> None:
    sizes, work = run.sizes, f"a token of a {run.sizes.layers}-layer Llama"
    compiled = ours = theirs = None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        warming = other.submit(_baseline_token, sizes)
        with run.attempt(work, "qcompile"):
            compiled = _quantized(run)
            _check(compiled, _prompt(sizes, 1))
            if not warming.done():  # leave a figure, in case the baseline outlasts the run
                run.timed(f"{work}, on a busy machine", "qcompile", _token(compiled.generate, sizes))
                wait([warming])
            ours = run.timed(work, "qcompile", _token(compiled.generate, sizes))
        with run.attempt(work, _BASELINE):
            warming.result()
            theirs = run.timed(work, _BASELINE, other.submit(_baseline_token, sizes).result())
        run.compare(work, ours, _BASELINE, theirs, 2.2)
        if is_quick or compiled is None:
            return

        for name, batch, settings in (("sampled", 1, _SAMPLING), (f"batch {sizes.batch}", sizes.batch, {})):
            with run.attempt(f"{work}, {name}", "qcompile"):
                _check(compiled, _prompt(sizes, batch))
                taken = run.timed(f"{work}, {name}", "qcompile", _token(compiled.generate, sizes, batch, **settings))
                run.compare(f"{work}, {name}", taken, "one greedy row", ours)

        length = sizes.prefill_rows[-1]
        work, ours, theirs = f"the first token after a prompt of {length}", None, None
        with run.attempt(work, "qcompile"):
            _check(compiled, _prompt(sizes, 1, length))
            ours = run.timed(work, "qcompile", _first_token(compiled.generate, sizes, length))
        with run.attempt(work, "bf16"):
            theirs = run.timed(work, "bf16", other.submit(_baseline_first_token, sizes, length).result())
        run.compare(work, ours, "bf16", theirs)


def time_hybrid(run: Run) -> None:
    """The baseline is transformers' own code, uncompiled, with whichever packages of fused kernels are installed."""
    sizes, length, name = run.sizes, run.sizes.prefill_rows[-1], "a hybrid"
    with run.attempt(name, "qcompile or bf16"):
        model = _random(_hybrid_config(sizes), run.dtype)
        compiled = qcompile.compile(model, method="rtn", kernels="triton", device=run.device)
        _check(compiled, _prompt(sizes, 1))
        timers = {
            f"a token of {name}": partial(_token, sizes=sizes),
            f"the first token of {name} after a prompt of {length}": partial(_first_token, sizes=sizes, length=length),
        }
        for work, timer in timers.items():
            ours = run.timed(work, "qcompile", timer(compiled.generate))
            run.compare(work, ours, "bf16", run.timed(work, "bf16", timer(model.generate)))


def _hybrid_config(sizes: Sizes) -> transformers.PreTrainedConfig:
    heads, layers = sizes.hidden // 128, max(2, sizes.layers)
    kinds = ["linear_attention" if (layers - 1 - layer) % 4 else "full_attention" for layer in range(layers)]
    return transformers.Qwen3_5TextConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=layers,
        layer_types=kinds,
        num_attention_heads=max(1, heads // 2),
        num_key_value_heads=max(1, heads // 8),
        linear_num_key_heads=max(1, heads // 2),
        linear_num_value_heads=heads,
        max_position_embeddings=4096,
        eos_token_id=None,
    )


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _llama(sizes: Sizes, dtype: torch.dtype) -> transformers.PreTrainedModel:
    config = transformers.LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.hidden // 128,
        max_position_embeddings=4096,
        eos_token_id=None,
    )
    return _random(config, dtype)


def _random(config: transformers.PreTrainedConfig, dtype: torch.dtype) -> transformers.PreTrainedModel:
    with torch.device(_device()), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        for gain in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            gain.uniform_(0.5, 1.5)  # a gain of ones would be left out of the kernels
    return model


def _quantized(run: Run) -> qcompile.CompiledModel:
    """The default scheme with the rotations that calibration starts from. GPTQ would change only the codes."""
    model = _llama(run.sizes, run.dtype)
    return qcompile.compile(model, method="rtn", rotate=("R2", "R4", "online"), kernels="triton", device=run.device)


def _prompt(sizes: Sizes, batch: int, length: int | None = None) -> Tensor:
    return torch.randint(sizes.vocabulary, (batch, length or sizes.short_prompt), device=_device())


def _check(compiled: qcompile.CompiledModel, prompt: Tensor) -> None:
    """The replayed step must agree with the forward pass, which has no cache, no graph and other kernels."""
    result = compiled.generate(prompt, max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    decoded, forward = result.logits[-1], compiled(result.sequences[:, :-1]).logits[:, -1]
    if not (error := (decoded - forward).norm() / decoded.norm()) < 0.2:
        raise ValueError(f"the decode step's logits differ from the forward pass's by {float(error):.2g} of their size")


def _arrivals(generate: Callable[..., object], prompt: Tensor, sizes: Sizes, **settings: object) -> list[list[float]]:
    """The times of a few calls. Only the best counts, since the early ones compile and capture."""
    clocks = [Stopwatch() for _ in range(min(3, sizes.repeats))]
    for clock in clocks:
        generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **settings)
    return [clock.times for clock in clocks]


def _token(generate: Callable[..., object], sizes: Sizes, batch: int = 1, **settings: object) -> float:
    """Microseconds for each token in the second half of a call.

    In the first few, the baseline records its CUDA graph again, since transformers gives each call a new cache.
    """
    calls = _arrivals(generate, _prompt(sizes, batch), sizes, max_new_tokens=sizes.new_tokens, **settings)
    count = sizes.new_tokens // 2
    return min(times[-1] - times[-1 - count] for times in calls) / count * 1e6


def _first_token(generate: Callable[..., object], sizes: Sizes, length: int) -> float:
    calls = _arrivals(generate, _prompt(sizes, 1, length), sizes, max_new_tokens=1)
    return min(times[1] - times[0] for times in calls) * 1e6


@cache
def _baseline(sizes: Sizes) -> transformers.PreTrainedModel:
    return _llama(sizes, torch.bfloat16)


def _baseline_token(sizes: Sizes) -> float:
    """With a static cache on a GPU, transformers compiles the step with mode="reduce-overhead", for CUDA graphs."""
    model = _baseline(sizes)
    with mock.patch.object(model, "get_compiled_call", wraps=model.get_compiled_call) as compiling:
        microseconds = _token(partial(model.generate, cache_implementation="static"), sizes)
    if model.device.type == "cuda" and not compiling.called:
        raise RuntimeError("transformers did not compile the baseline")
    return microseconds


def _baseline_first_token(sizes: Sizes, length: int) -> float:
    return _first_token(_baseline(sizes).generate, sizes, length)
