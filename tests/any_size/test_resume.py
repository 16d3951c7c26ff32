"""A run that is interrupted, and run again."""

from types import SimpleNamespace

import pytest
import torch
from models import language_model, tokens

import qcompile
from qcompile import Scheme
from qcompile.passes import solve

DATA = tokens(8, 24)
GPTQ = {"scheme": Scheme(4, 16), "calibration": DATA, "method": "gptq", "rotate": ("R1", "R4"), "act_order": "group"}


class Runs:
    def __init__(self, folder, monkeypatch):
        self.folder, self.count, self.limit = folder, 0, None
        monkeypatch.setenv("QCOMPILE_CACHE", str(folder / "cache"))
        real = solve._round

        def counted(*arguments):
            if self.count == self.limit:
                raise KeyboardInterrupt
            self.count += 1
            return real(*arguments)

        monkeypatch.setattr(solve, "_round", counted)

    def run(self, model, settings):
        """The artifact's checksums, and how many matrices were solved."""
        self.count = 0
        qcompile.compile(model, **settings, kernels="reference").save(self.folder / "out")
        assert not self.journals
        return (self.folder / "out" / "qcompile.json").read_text(), self.count

    def interrupt(self, model, settings, limit):
        self.limit = limit
        with pytest.raises(KeyboardInterrupt):
            self.run(model, settings)
        self.limit = None

    @property
    def journals(self):
        return list((self.folder / "cache" / "runs").glob("*.journal"))


@pytest.fixture
def runs(tmp_path, monkeypatch):
    return Runs(tmp_path, monkeypatch)


def untraceable():
    model = language_model(num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, y: y if y.isfinite().all() else None)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", GPTQ),
        ("llama", {"scheme": Scheme(4, 16), "calibration": "self", "rotate": "R2", "learn": ("rotations", "scales")}),
        ("mixtral", GPTQ),
        ("own code", GPTQ),
    ],
)
def test_a_resumed_run_writes_the_same_bytes(family, settings, runs, capsys, monkeypatch):
    for name, value in {
        "pipeline.self_calibration.ROW_LENGTH": 8,
        "passes.learn_scales._STEPS": 4,
        "pipeline.learned_rotations._STEPS": 8,
    }.items():
        monkeypatch.setattr(f"qcompile.{name}", value)
    model = language_model(family) if family != "own code" else untraceable()
    expected, total = runs.run(model, settings)
    runs.interrupt(model, settings, total - 2)
    found, count = runs.run(model, settings)
    assert found == expected and 2 <= count <= 5 and count < total
    assert "Resuming" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["weight", "data", "option", "cut", "damage"])
def test_what_no_longer_holds_is_not_used(change, runs):
    model, settings = language_model(), dict(GPTQ)
    runs.interrupt(model, settings, 5)
    content = (journal := runs.journals[0]).read_bytes()
    if change == "weight":
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight[3, 4] += 0.5
    elif change in ("data", "option"):
        settings |= {"calibration": DATA.roll(1, 1)} if change == "data" else {"seed": 1}
    else:
        journal.write_bytes(content[:-9] + (b"" if change == "cut" else bytes(x ^ 1 for x in content[-9:])))
    (found, count), (expected, total) = runs.run(model, settings), runs.run(model, settings)
    assert found == expected and count == (total - 4 if change in ("cut", "damage") else total)


_OUTSIDE = {}


class Ordered(torch.nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.layers, self.settings = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3)), settings

    def forward(self, x):
        x = x if x.sum() > 0 else -x
        for index in _OUTSIDE["order"]:
            x = self.layers[index](x.clamp(min=self.settings.floors[0]))
        return x


@pytest.mark.parametrize("change", ["nested attribute", "order", "nothing"])
def test_a_change_that_no_graph_shows_is_noticed(change, runs, monkeypatch):
    monkeypatch.setitem(_OUTSIDE, "order", [0, 1, 2])
    model = Ordered(SimpleNamespace(floors=[0.0]))
    settings = {"scheme": Scheme(4, 16), "calibration": [torch.randn(64, 32)], "method": "gptq", "rotate": ()}
    with pytest.warns(qcompile.QCompileWarning, match="own code"):
        runs.interrupt(model, settings, 2)
        model.settings = SimpleNamespace(floors=[-1.0 if change == "nested attribute" else 0.0])
        _OUTSIDE["order"] = [1, 0, 2] if change == "order" else [0, 1, 2]
        (found, count), (expected, _) = runs.run(model, settings), runs.run(model, settings)
    assert found == expected and count == (1 if change == "nothing" else 3)


def test_a_cache_that_cannot_be_written_costs_only_the_resuming(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path / "file"))
    with pytest.warns(qcompile.QCompileWarning, match="cannot be resumed"):
        assert qcompile.compile(language_model(), **GPTQ, kernels="reference").report.quantized_fraction > 0.9
