"""Two ranks under torchrun, on this machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import language_model, tokens

import qcompile
from qcompile.cli import main
from qcompile.metrics import accuracy


def test_two_ranks_share_the_samples_and_resume_after_one_dies(tmp_path):
    model = language_model()
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"input_ids": x}) + "\n" for x in tokens(16, 32).tolist()))
    command = ["quantize", str(tmp_path / "model"), "--calibration", str(tmp_path / "data.jsonl"), "--group-size", "16"]
    command += ["--method", "gptq", "--rotate", "R1", "--kernels", "reference", "--device", "cpu", "--json", "-o"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [*launcher, "--nproc-per-node=2", Path(__file__).with_name("ranks.py"), tmp_path, *command, tmp_path / "two"]
    env = os.environ | {"QCOMPILE_CACHE": str(tmp_path / "cache"), "PYTHONPATH": os.pathsep.join(sys.path)}

    failed = subprocess.run(job, env=env | {"FAIL": "1"}, capture_output=True, text=True, timeout=600)
    assert failed.returncode and not (tmp_path / "two").exists()
    done = subprocess.run(job, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Resuming" in done.stderr, done.stderr
    assert json.loads(done.stdout)["calibration_tokens"] == 512  # and so only one rank printed
    seen = [(tmp_path / f"seen{rank}").read_text().split() for rank in (0, 1)]
    assert seen == [["256"] * 6, ["224"] * 6]  # one row is held out

    with pytest.raises(SystemExit, match="0"):
        main([*command, str(tmp_path / "one")])
    rows = list(tokens(32, 32, seed=1))
    with torch.no_grad():
        one, two = (accuracy(model, qcompile.load(tmp_path / x, kernels="reference"), rows).kl for x in ("one", "two"))
    assert two == pytest.approx(one, rel=0.05)
