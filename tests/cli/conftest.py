from types import SimpleNamespace

import pytest
import torch
from models import language_model
from tokenizer import tiny_tokenizer

import qcompile
from qcompile.cli import main

TEXT = "".join(
    f"Line {number} says that {number} times {number % 7} is {number * (number % 7)}.\n" for number in range(40)
)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A float model's folder, a text, and an artifact of that model calibrated on that text."""
    home = tmp_path_factory.mktemp("cli")
    model = language_model(num_hidden_layers=1, tie_word_embeddings=False)
    model.save_pretrained(home / "model")
    tiny_tokenizer().save_pretrained(home / "model")
    (home / "text.txt").write_text(TEXT)
    settings = {"method": "gptq", "rotate": ("R1", "R4"), "act_order": "static", "kernels": "reference"}
    compiled = qcompile.compile(home / "model", qcompile.Scheme(4, 16), calibration=home / "text.txt", **settings)
    compiled.save(home / "artifact")
    paths = {name: home / name for name in ("model", "artifact")}
    return SimpleNamespace(**paths, text=home / "text.txt", original=model, compiled=compiled)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and gives its exit status, stdout and stderr."""
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = torch.get_num_threads()

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        result = capsys.readouterr()
        assert stop.value.code == status, result.err
        return result

    yield run
    torch.set_num_threads(threads)
