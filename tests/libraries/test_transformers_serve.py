"""`transformers serve` opens an artifact, and answers as `generate` does."""

import json

import pytest
import torch
from models import language_model
from tokenizer import ids_of, tiny_tokenizer

import qcompile

pytest.importorskip("openai")  # whose types that server uses


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    import uvicorn
    from fastapi.testclient import TestClient
    from transformers.cli.serve import Serve

    model = language_model(num_hidden_layers=1, tie_word_embeddings=False)
    q = qcompile.compile(model, tokenizer=tiny_tokenizer(), rotate=("R1", "R4"))
    q.save(folder := tmp_path_factory.mktemp("served") / "out")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", lambda server: None)  # its app is called in this process instead
        command = Serve(str(folder), device="cpu")
    with TestClient(command.server.config.app) as http:
        yield q, str(folder), http


def test_two_turns_whole_and_streamed(served):
    q, name, http = served

    def expected(prompt):
        ids = torch.tensor([[1, *ids_of(prompt)]])
        return q.tokenizer.decode(q.generate(ids, max_new_tokens=6)[0, ids.shape[1] :], skip_special_tokens=True)

    body = {"model": name, "max_tokens": 6, "messages": [{"role": "user", "content": "Hi"}]}
    first = http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
    assert first and first == expected("[user]Hi\n[assistant]")

    body["messages"] += [{"role": "assistant", "content": first}, {"role": "user", "content": "So?"}]
    lines = http.post("/v1/chat/completions", json=body | {"stream": True}).text.splitlines()
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    second = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert second == expected(f"[user]Hi\n[assistant]{first}\n[user]So?\n[assistant]")
