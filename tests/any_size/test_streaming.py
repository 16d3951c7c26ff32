"""Checkpoints that stay in their files, and the estimate."""

import json
import shutil

import pytest
import torch
from models import language_model, tokens
from torch.utils.flop_counter import FlopCounterMode

import qcompile
from qcompile import QCompileError, QCompileWarning, Scheme, api
from qcompile.cli import main
from qcompile.formats.artifact.shards import Shard
from qcompile.formats.pretrained.loading import load_pretrained, open_pretrained
from qcompile.frontend.capture import CaptureError
from qcompile.frontend.deferred import Deferred
from qcompile.frontend.proof.language import proved_language_model
from qcompile.frontend.proof.short import briefly_proved
from qcompile.pipeline import job, timing

SETTINGS = {"scheme": Scheme(4, 16), "rotate": ("R1", "R2"), "method": "rtn", "kernels": "reference"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    language_model().save_pretrained(folder := tmp_path_factory.mktemp("llama"), max_shard_size="50KB")
    return folder


@pytest.fixture
def reads(monkeypatch):
    keys, read = [], Shard.read
    monkeypatch.setattr(Shard, "read", lambda self, key: keys.append(key) or read(self, key))
    return keys


@pytest.mark.filterwarnings("error::qcompile.QCompileWarning")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe", "zamba2"])
def test_each_parameter_is_what_transformers_loads(family, tmp_path):
    language_model(family).save_pretrained(tmp_path, max_shard_size="50KB")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    opened, loaded = open_pretrained(tmp_path), load_pretrained(tmp_path)
    assert all(isinstance(x, Deferred) for x in opened.parameters() if x.ndim > 1)
    assert [name for name, _ in opened.named_parameters()] == [name for name, _ in loaded.named_parameters()]
    for name, value in loaded.state_dict().items():
        torch.testing.assert_close(opened.state_dict()[name].clone(), value, rtol=0, atol=0)
    assert opened.generation_config.to_diff_dict() == loaded.generation_config.to_diff_dict()


def test_a_streamed_model_gives_the_bytes_of_one_in_memory(folder, tmp_path):
    qcompile.compile(load_pretrained(folder), **SETTINGS).save(tmp_path / "memory")
    qcompile.compile(folder, **SETTINGS).save(tmp_path / "streamed")
    api.compile_to(tmp_path / "direct", folder, **SETTINGS)
    assert len({(tmp_path / name / "qcompile.json").read_bytes() for name in ("memory", "streamed", "direct")}) == 1


def test_a_pickled_checkpoint_streams_too(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    torch.save(language_model().state_dict(), tmp_path / "pytorch_model.bin")
    opened = open_pretrained(tmp_path)
    assert isinstance(opened.lm_head.weight, Deferred)
    assert torch.equal(opened(tokens()).logits, language_model()(tokens()).logits)


def test_a_dry_run_reads_no_linear_and_gives_the_size(folder, reads, capsys, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "quantize",
                str(folder),
                "--dry-run",
                "--json",
                "--group-size",
                "16",
                "--rotate",
                "R1,R2",
                "--method",
                "rtn",
            ]
        )
    plan = json.loads(capsys.readouterr().out)
    assert not [key for key in reads if "proj" in key]
    assert plan["bytes"] == qcompile.compile(folder, **SETTINGS).report.bytes
    assert plan["peak_memory_bytes"] > plan["disk_bytes"] > plan["bytes"]


def test_a_dry_run_proves_one_block_of_each_kind():
    model = language_model(num_hidden_layers=5)
    model.model.layers[3].self_attn.scaling *= 2  # a kind of its own, which only the graph shows
    brief, whole = briefly_proved(model), proved_language_model(model)
    assert [skip.what for skip in brief.program.report.skipped] == ["the proof of 3 repeated blocks"]
    assert 0.4 < brief.unproved < 0.6
    assert (brief.program.signature, brief.gaps) == (whole.program.signature, whole.gaps)
    assert str(brief.program) == str(whole.program)


def test_a_dry_run_proves_every_block_once_the_first_shows_a_fault():
    model = language_model(num_hidden_layers=5)
    model.model.norm.register_forward_hook(lambda _, args, y: y if torch.compiler.is_exporting() else -y)
    with pytest.raises(CaptureError, match="differs"):
        briefly_proved(model)


def test_the_estimated_time_follows_the_arithmetic(monkeypatch):
    """At one second for each flop and none for all else, a phase takes what torch's own counter gives."""
    monkeypatch.setattr(timing._Speed, "on", lambda device: timing._Speed(flop=1, element=0, call=0, factor=0))
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 32))
    samples = [torch.ones(2, 5, 64), torch.ones(3, 30, 64)]
    with FlopCounterMode(display=False) as counter:
        list(map(model, samples))
    plan = api.plan(model, calibration=samples, method="gptq", rotate=())
    assert plan.phase_seconds["output error"] == pytest.approx(2 * counter.get_total_flops())
    assert plan.seconds > plan.phase_seconds["calibration"] > counter.get_total_flops()
    assert "\ntime: about " in plan.summary()


def test_a_fixed_length_is_not_counted_twice():
    def peak(**settings):
        return api.plan(model, calibration=[torch.ones(1, 2048, 64)] * 4, method="gptq", **settings).peak_memory_bytes

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64))
    assert peak(dynamic_shapes=({0: torch.export.Dim.AUTO},)) == pytest.approx(peak(), abs=2e8)


def test_too_little_memory_or_disk_is_refused_before_a_weight_is_read(folder, reads, monkeypatch, tmp_path):
    monkeypatch.delattr(job.Job, "check")
    with monkeypatch.context() as patch:
        patch.setenv("QCOMPILE_MEMORY", "0.00001")
        with pytest.raises(QCompileError, match=r"more memory, and 0\.0 MB is free"):
            qcompile.compile(folder, **SETTINGS)
        with pytest.warns(QCompileWarning, match="would be refused"):
            api.plan(folder, **SETTINGS)
        patch.setenv("QCOMPILE_MEMORY", "0.01")
        patch.setenv("LOCAL_WORLD_SIZE", "1000")
        with pytest.raises(QCompileError, match="1000 ranks"):
            qcompile.compile(folder, **SETTINGS)
    (tmp_path / "cache" / "runs").mkdir(parents=True)
    (tmp_path / "cache" / "runs" / "of-another-model.journal").write_bytes(bytes(10**7))
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(QCompileError, match="of disk at"):
        api.compile_to(tmp_path / "out", folder, **SETTINGS)
    assert not [key for key in reads if "proj" in key] and not (tmp_path / "out").exists()
