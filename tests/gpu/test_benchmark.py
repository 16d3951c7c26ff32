import json
import runpy
import shutil
from pathlib import Path

from qcompile.codegen.triton import configs
from qcompile.codegen.triton.configs import Regime

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_a_smoke_run_tunes_and_fills_the_table(tmp_path, capsys, monkeypatch):
    copy = Path(shutil.copy(configs.SHIPPED, tmp_path))
    script = runpy.run_path(str(SCRIPT))
    script["main"](["--smoke", "--tune", "--configs", str(copy)])

    output = capsys.readouterr().out
    rows = [line.split(" | ") for line in output.splitlines() if line.endswith(("met |", "MISSED |"))]
    peers = [row[2] for row in rows if row[2] != "gemlite"]
    assert peers == ["cublas", "4 bits", "4 bits", "tinygemm", "tinygemm", *["cublas"] * 7, "torch.compile"]
    assert all(f"{bits} bits by A{inputs}" in output for bits, inputs in ((8, 8), (4, 8), (4, 4)))
    assert "Passed over" not in output

    assert json.loads(copy.read_text())["sm_80"]["heavy"] == json.loads(configs.SHIPPED.read_text())["sm_80"]["heavy"]
    monkeypatch.setattr(configs, "SHIPPED", copy)
    layer = script["Layer"]((128, 128), 3, script["SMOKE"])
    assert f"with {configs.choose(layer.spec, Regime.GEMV1, layer.target.platform)}" in output.split("3 bits, gemv1")[1]
    odd = configs.Config(1, 32, 1, 7)
    configs.record(layer.spec, Regime.GEMV1, layer.target.platform, odd, copy)
    assert configs.choose(layer.spec, Regime.GEMV1, layer.target.platform) == odd
