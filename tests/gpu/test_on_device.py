"""What a user does with `device="cuda"`, from end to end, on a real or a simulated GPU."""

import copy
import gc
import json

import pytest
import torch
from gpu.devices import real_or_simulated
from models import language_model, randomize, relative_error, tokens
from tokenizer import ids_of, tiny_tokenizer
from torch import nn

import qcompile
from qcompile import QCompileError, Scheme
from qcompile.backend import backend, report
from qcompile.cli import main

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning", "ignore:The model runs its own code")
GREEDY = {"max_new_tokens": 4, "eos_token_id": None}


@pytest.fixture
def gpu():
    with real_or_simulated() as device:
        yield device


def kernels_of(made):
    return {layer.kernel for layer in made.layers}


def llama(dtype=torch.float32):
    return language_model(dtype=dtype, num_hidden_layers=1).requires_grad_(False)


def test_a_language_model_runs_generates_and_moves(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("qcompile.codegen.triton.attention.PagedSpec.splits", lambda *_: 2)  # the interpreter is slow
    model, ids = llama(torch.bfloat16), tokens(1, 5)
    q = qcompile.compile(model, Scheme(8, 64), device="cuda")
    out = q.generate(ids.cuda(), **GREEDY, return_dict_in_generate=True, output_logits=True)
    assert out.sequences.is_cuda and gpu.replays
    expected = model.double()(out.sequences.cpu()).logits
    assert relative_error(torch.stack(out.logits, 1).cpu(), expected[:, 4:-1]) < 0.03
    logits = q(out.sequences).logits
    assert logits.is_cuda and relative_error(logits.cpu(), expected) < 0.03 and kernels_of(q.report) == {"triton"}

    q.save(tmp_path)
    assert torch.equal(qcompile.load(tmp_path, device="cuda")(out.sequences).logits, logits)
    on_cpu = qcompile.load(tmp_path, kernels="reference")(out.sequences.cpu()).logits
    assert relative_error(logits.cpu(), on_cpu) < 0.02


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "NVFP4A16", "Q4_K"])
def test_published_encodings_are_solved_and_run_on_the_gpu(gpu, scheme, tmp_path):
    model, x = randomize(nn.Sequential(nn.Linear(256, 16), nn.GELU())).requires_grad_(False), torch.randn(1, 256)
    q = qcompile.compile(model, scheme, (x,), method="rtn", rotate=(), device="cuda")
    y = q(x.cuda()).cpu()
    assert relative_error(y, model(x)) < 0.2 and kernels_of(q.report) == {"triton"}
    q.save(tmp_path)
    assert relative_error(y, qcompile.load(tmp_path, kernels="reference")(x)) < 1e-4


def test_a_graph_moves_to_the_gpu_and_back(gpu):
    model, x = randomize(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 16))), torch.randn(3, 32)
    q = qcompile.compile(model, Scheme(4, 32), (x,), exact_activations=True)
    before = q(x)
    assert q.to("cuda") is q and q.device == torch.device("cuda:0") and kernels_of(q.report) == {"triton"}
    assert relative_error(q(x.cuda()).cpu(), before) < 1e-5
    gc.collect()
    used = torch.cuda.memory_allocated()
    assert torch.equal(q.cpu()(x), before) and not kernels_of(q.report) & {"triton"}
    gc.collect()
    assert torch.cuda.memory_allocated() < used


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "gptq", "rotate": ("R1", "R2", "R4"), "act_order": "group"},
        {"method": "awq", "rotate": ("R1",), "act_order": "none", "learn": ("rotations", "scales")},
        {"scheme": "W4A4KV4", "method": "rtn", "rotate": ("R1", "R3", "R4")},
        {"calibration": None, "method": "hqq"},
    ],
)
def test_calibration_on_the_gpu_is_as_good_as_on_the_cpu(gpu, settings, monkeypatch):
    monkeypatch.setattr("qcompile.pipeline.learned_rotations._STEPS", 2)
    monkeypatch.setattr("qcompile.passes.learn_scales._STEPS", 2)
    model, ids = llama(), tokens(4, 16, seed=1)
    settings = {"scheme": Scheme(4, 16), "calibration": list(tokens(4, 32)), "kernels": "reference"} | settings
    errors = []
    for device in ("cpu", "cuda"):
        assert gpu.launches == []
        q = qcompile.compile(model, device=device, **settings)
        errors.append(relative_error(q(ids.to(device)).logits.cpu(), model(ids).logits))
    assert errors[1] == pytest.approx(errors[0], rel=0.1) and model.device.type == "cpu"


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.high = nn.Sequential(nn.Linear(32, 32), nn.GELU()), nn.Linear(32, 16)
        self.gain, self.factor = nn.Parameter(torch.ones(32)), 2.0
        self.register_buffer("shift", torch.randn(32))

    def forward(self, x):
        y = self.body(x) * self.gain + self.shift
        return self.high(y) * self.factor if x.mean() > 0 else y


def test_own_code_moves_to_the_gpu_and_back(gpu):
    model, x = randomize(Branching()).requires_grad_(False), torch.randn(3, 32) + 1
    q = qcompile.compile(model, Scheme(8, 32), (x,), exact_activations=True)
    q.factor = model.factor = 3.0
    before = q(x)
    q.to("cuda")
    for each in (x, -x):
        assert relative_error(q(each.cuda()).cpu(), model(each)) < 0.01
    assert kernels_of(q.report) == {"triton"} and q.shift.is_cuda
    assert torch.equal(copy.deepcopy(q).cpu()(x), before) and q.device.type == "cuda"
    q.body.register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.raises(QCompileError, match="Move the model first"):
        q.cpu()


def test_own_code_is_calibrated_on_the_gpu(gpu):
    model, x = randomize(Branching()).requires_grad_(False).cuda(), torch.randn(40, 32, device="cuda") + 1
    q = qcompile.compile(model, Scheme(8, 32), calibration=[(x,), (-x,)])
    assert q.device.type == "cuda" and relative_error(q(x[:1].abs()), model(x[:1].abs())) < 0.01


def test_the_backend(gpu):
    torch.compiler.reset()
    model, x = randomize(nn.Sequential(nn.Linear(32, 32), nn.GELU())).cuda(), torch.randn(3, 32, device="cuda")
    fast = torch.compile(model, backend=backend, options={"scheme": "W8A16"})
    with torch.no_grad():
        assert relative_error(fast(x), model(x)) < 0.01 and kernels_of(report(fast)) == {"triton"}
        model[0].weight[3, 5] += 2
        assert relative_error(fast(x), model(x)) < 0.01
    torch.compiler.reset()


def test_the_backend_fuses_the_norms_of_heads_into_attention(gpu, monkeypatch):
    monkeypatch.setattr("qcompile.runtime.gpu.target.TritonKernel._check", lambda *_: None)  # the interpreter is slow
    torch.compiler.reset()
    model = language_model("qwen3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1).cuda()
    fast, ids = torch.compile(model, backend=backend, options={"scheme": "W8A16"}), tokens(1, 4).cuda()
    with torch.no_grad():
        assert relative_error(fast(ids, use_cache=False).logits, model(ids).logits) < 0.03
    assert "prefill_2x16_fp32" in gpu.launches and "row_rms_16_fp32" not in gpu.launches
    torch.compiler.reset()


def test_the_command(gpu, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("qcompile.pipeline.self_calibration.ROW_LENGTH", 3)
    monkeypatch.setattr("qcompile.cli.measure.isolated", lambda _, function, *args: function(*args))  # in this process
    monkeypatch.setattr("qcompile.cli.measure._COPY_BYTES", 1024)
    monkeypatch.setattr("qcompile.codegen.triton.attention.PagedSpec.splits", lambda *_: 2)
    monkeypatch.setattr("qcompile.runtime.gpu.target.TritonKernel._check", lambda *_: None)

    def run(*arguments):
        gpu.launches.clear()
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments), "--json"])
        result = capsys.readouterr()
        assert stop.value.code == 0 and gpu.launches, result.err
        return json.loads(result.out)

    model, source, artifact, text = llama(), tmp_path / "model", tmp_path / "artifact", tmp_path / "text.txt"
    model.save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    text.write_text("The quick brown fox jumps over the lazy dog. " * 8)
    plain = ("--device", "cuda", "--kernels", "reference")  # the interpreter is slow
    made = run("quantize", source, "-o", artifact, "--bits", 8, "--method", "gptq", "--rotate", "none", *plain)
    assert made["calibration_tokens"] == 32 * 3  # which the model wrote
    expected = model.generate(torch.tensor([[1, *ids_of("Hi")]]), max_new_tokens=3)[0, 3:].tolist()
    assert run("generate", artifact, "Hi", "--raw", "-n", 3)["token_ids"] == expected  # the default is the GPU
    assert run("eval", artifact, "--text", text, "--rows", 1, "--length", 8, *plain)["kl"] < 1e-3
    assert run("bench", artifact, "--new-tokens", 2, "--repeats", 1, *plain)["quantized"]["peak_bytes"] > 0
