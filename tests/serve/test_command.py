"""`qcompile serve`: what it refuses before it loads a model, and how it ends."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from serve.running import PATIENCE, old_completions

from qcompile.cli import main

pytestmark = old_completions


@pytest.fixture
def error_of(capsys, monkeypatch, tmp_path):
    """The command's error, for a folder that holds no model."""
    monkeypatch.delenv("QCOMPILE_API_KEY", raising=False)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def run(*flags):
        with pytest.raises(SystemExit, match="1"):
            main(["serve", str(tmp_path), "--port", "0", *flags])
        return capsys.readouterr().err

    return run


def test_flags_are_checked_before_the_model(error_of):
    for flags, cause in (
        (["--host", "0.0.0.0"], "needs a key"),
        (["--api-key", ""], "not empty"),
        (["--cache-memory", "4"], "not a size"),
        (["--cache-memory", "0GB"], "not a size"),
        (["--adapter", "folder"], "not NAME=LORA"),
        (["--adapter", "a=./missing"], "neither a folder"),
        (["--adapter", "a=.", "--adapter", "a=."], "twice"),
        (["--adapter", "a=.", "--served-model-name", "a"], "names both"),
        (["--cache-memory", "1.5GiB"], "cannot be loaded"),
    ):
        assert cause in error_of(*flags)


def test_a_port_in_use(error_of):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in error_of("--port", str(taken.getsockname()[1]))


def test_a_missing_extra_is_named(error_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in error_of()


def test_sigterm_finishes_the_requests_under_way(chat_files):
    flags = ["--port", "0", "--kernels", "reference", "--threads", "1", "--served-model-name", "tiny"]
    command = [sys.executable, "-m", "qcompile", "serve", chat_files.artifact, "--cache-memory", "50MB", *flags]
    environment = os.environ | {"QCOMPILE_API_KEY": "sesame", "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line)))
            with openai.OpenAI(base_url=url, api_key="sesame", max_retries=0, timeout=PATIENCE) as client:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
                extra = {"ignore_eos": True, "stream_options": {"include_usage": True}}
                stream = client.completions.create(
                    model="tiny", prompt="my secret", max_tokens=400, stream=True, extra_body=extra
                )
                next(stream)
                process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].usage.completion_tokens == 400
            assert process.wait(PATIENCE) == 0 and "secret" not in process.stderr.read()
        finally:
            process.kill()
