"""Bad input gives one line on stderr and a status of 1, before any model is quantized or any kernel built."""

import re
import shutil

import pytest
import torch
from models import language_model

import qcompile
from qcompile import model


@pytest.fixture(scope="module")
def places(files, tmp_path_factory):
    home = tmp_path_factory.mktemp("bad")
    (home / "empty").mkdir()
    (home / "one.txt").write_text("a")
    (home / "bad.jsonl").write_text('"a"\n{"text": }\n')
    language_model(num_hidden_layers=1, vocab_size=90).save_pretrained(home / "other")
    shutil.copytree(files.artifact, home / "damaged")
    (home / "damaged" / "graph.json").write_text("{}")
    plain = qcompile.compile(torch.nn.Linear(4, 4), "float", example_inputs=(torch.ones(2, 4),), kernels="reference")
    plain.save(home / "plain")
    return {"home": home, "model": files.model, "artifact": files.artifact, "text": files.text}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize {model}", "Pass -o DIR"),
        ("quantize {model} -o {model}", "not a qcompile artifact"),
        ("quantize {model} -o {text}/out", "is not a folder"),
        ("quantize {home}/empty -o {home}/out", "cannot be loaded"),
        ("quantize {home}/missing -o {home}/out", "cannot be loaded"),
        ("quantize {artifact} -o {home}/out", "already compiled"),
        ("quantize {model} -o {home}/out --bits 9", "bits=9"),
        ("quantize {model} -o {home}/out --group-size 0", "group_size=0"),
        ("quantize {model} -o {home}/out --scheme W4A61", "'W4A16'"),
        ("quantize {model} -o {home}/out --scheme float --bits 4", "leave out --bits"),
        ("quantize {model} -o {home}/out --method gtpq", "'gptq'"),
        ("quantize {model} -o {home}/out --method gptq --calibration none", "needs calibration"),
        ("quantize {model} -o {home}/out --rotate R1,R9", "R9"),
        ("quantize {model} -o {home}/out --override 8", "PATTERN=SCHEME"),
        ("quantize {model} -o {home}/out --ignore lm_haed", "lm_head"),
        ("quantize {model} -o {home}/out --calibration slef", "no calibration file 'slef'"),
        ("quantize {model} -o {home}/out --calibration {home}/bad.jsonl", "bad.jsonl, line 2"),
        ("quantize {model} -o {home}/out --tokenizer {home}/empty", "tokenizer .* cannot be loaded"),
        ("quantize {model} -o {home}/out --device gpu", "device='gpu'"),
        ("quantize {model} -o {home}/out --kernels fast", "kernels='fast'"),
        ("generate {artifact} Hi --bits 3", "already quantized, so --bits"),
        ("generate {artifact} Hi --top-p 2", "top_p=2"),
        ("generate {artifact} Hi --greedy --top-k 3", "Greedy decoding takes no"),
        ("generate {artifact} Hi --raw --system x", "--system needs a chat template"),
        ("generate {artifact} Hi -n 500", "context of 128"),
        ("generate {artifact} Hi --seed " + "9" * 30, "too large"),
        ("generate {artifact} ", "prompt is empty"),
        ("generate {model} " + "x" * 200, "context of 128"),
        ("generate {home}/other Hi", "has no tokenizer"),
        ("generate {home}/damaged Hi", "graph.json"),
        ("generate {home}/plain Hi", "not a causal language model"),
        ("eval {artifact} --text {home}/missing.txt", "no file"),
        ("eval {artifact} --text {home}/one.txt", "fewer than 2 tokens"),
        ("eval {artifact} --text {home}/bad.jsonl", "not JSON"),
        ("eval {artifact} --text {text} --length 500", "context of 128"),
        ("eval {artifact} --text {text} --original {home}/other", "one vocabulary"),
        ("eval {artifact} --text {text} --original {artifact}", "takes the float model"),
        ("bench {artifact} --prompt-tokens 128", "most is 127"),
        ("bench {artifact} --original {home}/empty", "cannot be loaded"),
        ("bench {artifact} --original {home}/other", "one vocabulary"),
        ("inspect {model}", "not a qcompile artifact"),
        ("inspect {artifact} --plot {home}/missing/plot.png", "cannot be written"),
        ("inspect {artifact} --plot {home}/plot.doc", "cannot be written"),
        ("inspect {home}/plain --plot {home}/plot.png", "no error to plot"),
    ],
    ids=lambda text: text[:60],
)
def test_one_clear_message(cli, places, monkeypatch, command, message):
    monkeypatch.setattr(model, "bind", lambda *_: pytest.fail("a model was built"))
    result = cli(*(word.format(**places) for word in command.split(" ")), status=1)
    (line,) = (line for line in result.err.splitlines() if line and "Loading weights" not in line)
    assert re.match(f"error: .*{message}", line) and not result.out
    assert not (places["home"] / "out").exists()


def test_a_misspelt_flag_is_a_usage_error(cli, files):
    assert "--bits" in cli("quantize", files.model, "--bit", 4, status=2).err
