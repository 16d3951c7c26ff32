"""Each command gives what the library gives."""

import io
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from artifacts import contents
from tokenizer import ids_of, tiny_tokenizer

import qcompile
from qcompile.cli.plot import figure
from qcompile.report import Layer, Report

REFERENCE = ("--kernels", "reference")
ROOT = Path(qcompile.__file__).parents[1]


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "qcompile", "quantize", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "--calibration" in done.stdout
    assert "typer" in done.stderr and "torch" not in done.stderr


def test_quantize_writes_what_compile_would(cli, files, tmp_path):
    recipe = ["--group-size", 16, "--method", "gptq", "--rotate", "R1,R4", "--act-order", "static"]
    result = cli("quantize", files.model, "-o", tmp_path, "--calibration", files.text, *recipe, *REFERENCE, "--json")
    assert json.loads(result.out) == files.compiled.report.to_dict()
    assert contents(tmp_path) == contents(files.artifact)


def test_quantize_calibrates_on_the_models_own_text_unless_told_not_to(cli, files, tmp_path):
    arguments = ("quantize", files.model, "-o", tmp_path, "--rotate", "none", *REFERENCE)
    assert "calibration: 4,096 tokens" in cli(*arguments, "--method", "gptq").out
    assert "calibration: 0 tokens" in cli(*arguments, "--calibration", "none").out


def test_a_dry_run_shows_each_layers_scheme_and_writes_nothing(cli, files, tmp_path):
    scheme = ["--scheme", "W3A16", "--group-size", 24, "--head-bits", 6, "--ignore", "*.q_proj", "--ignore", "*.k_proj"]
    overrides = [
        "--override",
        "*.down_proj=8",
        "--override",
        "*.up_proj=2:-1",
        "--override",
        "re:.*(?=o_).*j=W4A16_ASYM",
    ]
    result = cli("quantize", files.model, "-o", tmp_path / "out", "--dry-run", "--json", *scheme, *overrides)
    schemes = {layer["name"].rpartition(".")[2]: layer["scheme"].split() for layer in json.loads(result.out)["layers"]}
    assert not schemes.keys() & {"q_proj", "k_proj"} and schemes["lm_head"][0] == "W6"
    assert schemes["v_proj"] == ["W3", "g24", "sym"] and schemes["down_proj"] == ["W8", "g24", "sym"]
    assert schemes["up_proj"] == ["W2", "per-row", "sym"] and schemes["o_proj"][::2] == ["W4", "asym"]
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "prompt", "settings"),
    [
        ([], "[user]Hi é\n[assistant]", {}),
        (["--system", "Be brief"], "[system]Be brief\n[user]Hi é\n[assistant]", {}),
        (["--raw", "--temperature", 0], "Hi é", {}),
        (["--raw", "--repetition-penalty", 2], "Hi é", {"repetition_penalty": 2.0}),
        (["--raw", "--top-p", 0.8, "--seed", 5], "Hi é", {"do_sample": True, "top_p": 0.8}),
    ],
)
def test_generate_prints_the_continuation_of_the_right_prompt(cli, files, flags, prompt, settings):
    result = cli("generate", files.artifact, "Hi é", "-n", 9, *flags, *REFERENCE)
    ids = torch.tensor([[1, *ids_of(prompt)]])
    torch.manual_seed(5)
    expected = files.compiled.generate(ids, max_new_tokens=9, **settings)[0, ids.shape[1] :]
    assert result.out == tiny_tokenizer().decode(expected, skip_special_tokens=True) + "\n"
    assert f"{len(expected)} tokens" in result.err and "tokens/s" in result.err and "kernels: reference" in result.err


def test_generate_keeps_a_spelled_token_as_text_unless_it_is_raw(cli, files):
    counts = [
        json.loads(cli("generate", files.artifact, "</s>", "-n", 1, "--json", *flags, *REFERENCE).out)["prompt_tokens"]
        for flags in ([], ["--raw"])
    ]
    assert counts == [1 + len("[user]</s>\n[assistant]"), 2]


def test_generate_reads_stdin_fills_the_context_and_stops_at_a_string(cli, files, monkeypatch):
    def run(*flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbf" + b"ab" * 58)))
        return json.loads(cli("generate", files.artifact, "-", "--raw", "--json", *flags, *REFERENCE).out)

    whole = run()
    assert (whole["prompt_tokens"], len(whole["token_ids"])) == (117, 11) and whole["tokens_per_second"] > 0
    stop = whole["text"][2:4]
    assert run("--stop", stop)["text"] == whole["text"].partition(stop)[0] + stop


def test_generate_quantizes_a_float_model_on_the_spot(cli, files):
    result = json.loads(cli("generate", files.model, "Hi", "--raw", "-n", 6, "--bits", 2, "--json", *REFERENCE).out)
    compiled, ids = qcompile.compile(files.model, qcompile.Scheme(2), kernels="reference"), [1, *ids_of("Hi")]
    assert result["token_ids"] == compiled.generate(torch.tensor([ids]), max_new_tokens=6)[0, 3:].tolist()


def test_generate_runs_an_artifact_in_a_new_process_without_the_models_code(files):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "qcompile",
        "generate",
        files.artifact,
        "Hi",
        "--raw",
        "-n",
        "5",
    ]
    done = subprocess.run([*command, "--device", "cpu"], capture_output=True, text=True, check=True, cwd=ROOT)
    expected = qcompile.load(files.artifact).generate(torch.tensor([[1, *ids_of("Hi")]]), max_new_tokens=5)[0, 3:]
    assert done.stdout == tiny_tokenizer().decode(expected, skip_special_tokens=True) + "\n"
    assert "kernels: cpp" in done.stderr
    assert "transformers.modeling_utils" not in done.stderr and "qcompile.pipeline.auto" not in done.stderr


def test_generate_leaves_nothing_frozen_for_triton_at_exit(files):
    pytest.importorskip("triton")
    script = "import atexit, gc, triton; atexit.register(lambda: print(gc.get_freeze_count()))"
    script += "; import qcompile.cli; qcompile.cli.main()"
    command = [sys.executable, "-c", script, "generate", files.artifact, "Hi", "-n", "1", *REFERENCE]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert done.stdout.splitlines()[-1] == "0"


def test_a_missing_compiler_is_one_warning(cli, files, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path))
    result = cli("generate", files.artifact, "Hi", "-n", 2)
    assert result.err.count("warning: ") == 1 and "kernels: reference" in result.err


def test_eval_matches_float64_arithmetic(cli, files):
    arguments = ("eval", files.artifact, "--text", files.text, "--rows", 3, "--length", 100, *REFERENCE)
    result = json.loads(cli(*arguments, "--json").out)
    ids = ids_of(files.text.read_text())
    rows = torch.tensor(ids[: len(ids) // 100 * 100]).view(-1, 100)
    rows = rows[:: len(rows) // 3][:3]
    with torch.no_grad():
        p, q = (model(rows).logits.double().log_softmax(-1) for model in (files.original, files.compiled))
    expected = {
        "kl": F.kl_div(q, p, log_target=True, reduction="sum").item() / 300,
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
        "perplexity": F.nll_loss(q[:, :-1].mT, rows[:, 1:]).exp().item(),
        "original_perplexity": F.nll_loss(p[:, :-1].mT, rows[:, 1:]).exp().item(),
        "tokens": 300,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert f"{result['kl']:.4f}" in cli(*arguments).out


def test_eval_of_the_float_preset_finds_no_difference(cli, files):
    result = json.loads(cli("eval", files.model, "--text", files.text, "--scheme", "float", "--json", *REFERENCE).out)
    assert abs(result["kl"]) < 1e-6 and result["tokens"] == len(files.text.read_text())


def test_eval_asks_for_an_original_that_has_moved(cli, files, tmp_path):
    shutil.copytree(files.model, tmp_path / "model")
    cli("quantize", tmp_path / "model", "-o", tmp_path / "out", "--calibration", "none", *REFERENCE)
    shutil.rmtree(tmp_path / "model")
    arguments = ("eval", tmp_path / "out", "--text", files.text, "--rows", 1, *REFERENCE)
    assert "--original names another" in cli(*arguments, status=1).err
    assert "perplexity" in cli(*arguments, "--original", files.model).out


def test_inspect_prints_the_report(cli, files):
    expected = files.compiled.report
    assert str(expected) in cli("inspect", files.artifact).out
    assert json.loads(cli("inspect", files.artifact, "--json").out) == expected.to_dict() | {"source": str(files.model)}


def test_inspect_plots_each_layers_error_and_outliers(cli, files, tmp_path):
    cli("inspect", files.artifact, "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    layers = files.compiled.report.layers
    errors, bits, outliers = figure(files.compiled.report).axes
    for axes, field in (errors, "error"), (bits, "bits"):
        heights = [bar.get_height() for bar in sorted(axes.patches, key=lambda bar: bar.get_x())]
        assert heights == [getattr(x, field) for x in layers]
    for line, field in zip(outliers.lines, ("outliers_before", "outliers_after"), strict=True):
        drawn = [value for value in line.get_ydata() if not math.isnan(value)]
        assert len(drawn) >= 7 and drawn == [getattr(x, field) for x in layers if getattr(x, field)]


def test_a_plot_without_calibration_says_so_and_takes_any_name():
    drawn = figure(Report(layers=[Layer(r"_$\bad{$", (1, 1), "W4", "rtn", 0.5)]))
    drawn.savefig(io.BytesIO(), format="svg")
    assert "no calibration data" in drawn.axes[2].texts[0].get_text()


def test_inspect_builds_gpu_kernels_without_a_gpu(cli, tmp_path):
    pytest.importorskip("triton")
    layer = torch.nn.Linear(64, 32, bias=False, dtype=torch.bfloat16)
    qcompile.compile(layer, example_inputs=(layer.weight[:2],), method="rtn", kernels="reference").save(tmp_path)
    kernels = json.loads(cli("inspect", tmp_path, "--arch", "sm_90", "--json").out)["kernels"]
    assert kernels and all(0 < kernel["registers"] <= 255 and kernel["spill_bytes"] == 0 for kernel in kernels)
    assert "sm_90" in cli("inspect", tmp_path, "--arch", "sm_9", status=1).err


def test_bench_measures_both_models(cli, files):
    result = json.loads(cli("bench", files.artifact, "--new-tokens", 4, "--batch", 2, "--threads", 1, "--json").out)
    assert (result["prompt_tokens"], result["threads"]) == (127, 1) and result["limit_bytes_per_second"] > 0
    weights = dict(files.original.named_parameters())
    sizes = {"quantized": files.compiled.report.bytes, "original": 2 * sum(x.numel() for x in weights.values())}
    for name, size in sizes.items():
        speed = result[name]
        read = speed["bytes_per_second"] / (speed["decode_tokens_per_second"] / 2)
        assert speed["bytes"] == size and speed["peak_bytes"] > size and speed["prefill_tokens_per_second"] > 0
        table = weights["model.embed_tokens.weight"].numel() * (2 if name == "original" else 1)
        assert size - 1.3 * table < read <= size - table + 1
    assert result["quantized"]["runs_on"].startswith("cpp")


def test_generate_and_chat_answer_about_pictures(cli, files, tmp_path, monkeypatch):
    from vision import PICTURE, llava, llava_processor

    model, processor = llava(width=64), llava_processor()
    qcompile.compile(model, "float", tokenizer=processor, kernels="reference").save(tmp_path / "out")
    PICTURE.save(picture := tmp_path / "picture.png")
    for flags, text in (([], "<s>[user]<image><image>What?"), (["--raw"], "<s><image><image>What?")):
        inputs = processor(images=[PICTURE] * 2, text=text, add_special_tokens=False, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        flags = *flags, "--image", picture, "--image", picture, "-n", 4, "--greedy", "--json", "--kernels", "reference"
        found = json.loads(cli("generate", tmp_path / "out", "What?", *flags).out)
        assert (found["token_ids"], found["prompt_tokens"]) == (expected.tolist(), inputs["input_ids"].shape[1])
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"/image {picture}\nWhat?\nSo?\n"))
    answers, text = cli("chat", tmp_path / "out", "-n", 4, "--greedy", *REFERENCE).out, "<s>[user]<image>What?"
    for _ in range(2):
        inputs = processor(images=[PICTURE], text=text, add_special_tokens=False, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answer = processor.decode(expected, skip_special_tokens=True)
        assert answers.startswith(answer + "\n")
        answers, text = answers[len(answer) + 1 :], f"{text}[assistant]{answer}[user]So?"
    assert "takes no pictures" in cli("generate", files.artifact, "What?", "--image", picture, status=1).err
    assert "--image: there is no file" in cli("generate", tmp_path / "out", "What?", "--image", "no", status=1).err
