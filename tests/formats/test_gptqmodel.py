"""GPTQModel writes GPTQ checkpoints for qcompile, and reads its GPTQ and AWQ exports, alone and under transformers."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import DOWN, UP, assert_one_rounding, read_weights, saved, small_model
from models import relative_error, tokens

import qcompile
from qcompile import Scheme

IDS = tokens(8, 40)


@pytest.mark.skipif(not importlib.util.find_spec("gptqmodel"), reason="needs the peers extra")
def test_both_ways(tmp_path):
    """One test, since the peer's process is slow to start."""
    model = small_model(dtype=torch.float16)
    with torch.no_grad():  # groups with no negative weight have a zero point of 0
        model.get_submodule(UP).weight[::3, :].abs_().mul_(0.3)
    source, ours = saved(model, tmp_path / "float"), {}

    def export(name, format, scheme, allow=(), **settings):
        ours[name] = qcompile.compile(source, scheme, target=format, kernels="reference", **settings)
        ours[name].export(tmp_path / name, format, allow=allow)

    export("ours-v1", "gptq", Scheme(4, 32, symmetric=True), ignore=DOWN)
    with pytest.warns(qcompile.QCompileWarning, match="vLLM has dropped g_idx"):
        ordered = {"calibration": IDS, "method": "gptq", "act_order": "group", "rotate": ()}
        export("ours-v2", "gptq", Scheme(3, 32), "g_idx", **ordered)
    export("ours-awq", "awq", Scheme(4, 32), ignore=DOWN)
    source = saved(small_model("gpt_neox", dtype=torch.float16), tmp_path / "neox")
    with pytest.warns(qcompile.QCompileWarning, match="vLLM has dropped the act.scales"):
        export("ours-awq-neox", "awq", Scheme(4, 32))

    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "intermediate_size": 64}
    source = saved(small_model("gpt_oss", dtype=torch.float16, **sizes), tmp_path / "mixture")
    with pytest.warns(qcompile.QCompileWarning, match="transformers cannot load|interleaved"):
        export("ours-experts", "gptq", Scheme(4, 32, symmetric=True), "interleaved", method="rtn")

    with pytest.raises(qcompile.QCompileError, match="target='mxfp4'"):
        ours["ours-experts"].export(tmp_path / "refused", "gptq")

    torch.save(IDS, tmp_path / "ids.pt")
    command = [sys.executable, Path(__file__).with_name("gptqmodel_peer.py"), tmp_path]
    settings = {"GPTQMODEL_CPU_WORKERS": "2", "GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCHDYNAMO_DISABLE": "1"}
    peer = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | settings)
    assert peer.returncode == 0, peer.stderr[-3000:]
    results = torch.load(tmp_path / "results.pt")

    for name, model in ours.items():
        # GPTQModel's own loader leaves GPT-NeoX's head empty: checkpoints call it embed_out, and the class lm_head.
        readers = {"ours-awq-neox": ["transformers"], "ours-experts": ["logits"]}
        for reader in readers.get(name, ["logits", "transformers"]):
            assert relative_error(results[name][reader], model(IDS).logits) < 5e-3, (name, reader)
    for name in ("ours-v1", "ours-v2", "theirs-v1", "theirs-v2"):
        weights = read_weights(tmp_path / name)
        assert_one_rounding(weights, results[name]["weights"], torch.float16)
        assert name == "ours-v1" or (weights[UP].unflatten(1, (-1, 32)) >= 0).all(-1).any()
    for name in ("theirs-v1", "theirs-v2"):
        model = qcompile.load(tmp_path / name, exact_activations=True)
        assert relative_error(model(IDS).logits, results[name]["logits"]) < 5e-3
        assert bool(model.report.permutations["fused"]) == (name == "theirs-v1")
