"""Hub ids, against a hub of our own on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
import transformers
from checkpoints import edited, saved, small_model
from huggingface_hub import constants, hf_api

import qcompile
from qcompile.integrations.auto_loading import from_pretrained

COMMIT = "a" * 40
HINT = "Access to this model is restricted. Ask for it on the model's page."
QUICK = {"method": "rtn", "rotate": (), "kernels": "reference"}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folders` by id, and refuses every other id in the way that its name says."""

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        name, (action, revision, *file) = "/".join(parts[:2]), parts[2:] or ["revision", "main"]
        if name == "org/gated":
            return self.reply(403, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": HINT})
        if (folder := self.server.folders.get(name)) is None:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", COMMIT):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "revision":
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            return self.reply(200, json.dumps(info).encode())
        if (path := "/".join(file)) and path not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if action == "tree":
            tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": digests[x]} for x in files]
            return self.reply(200, json.dumps(tree).encode())
        self.server.fetched.add(path)
        return self.reply(200, files[path], {"X-Repo-Commit": COMMIT, "ETag": digests[path]})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folders, server.fetched, url = {}, set(), f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("call", [qcompile.compile, qcompile.load])
def test_the_hubs_reason_is_shown(call, hub, monkeypatch):
    with pytest.raises(qcompile.QCompileError, match=HINT):
        call("org/gated")
    with pytest.raises(qcompile.QCompileError, match=r"private.*(token|authenticated)"):
        call("org/absent")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(qcompile.QCompileError, match=r"offline|outgoing traffic"):
        call("org/other")


def test_a_missing_revision_is_named(hub, tmp_path):
    hub.folders["org/model"] = tmp_path
    with pytest.raises(qcompile.QCompileError, match=r"Revision Not Found.*v9"):
        from_pretrained("org/model", revision="v9")


@pytest.mark.filterwarnings("ignore:The checkpoint .* does not use")
def test_files_and_tensors_come_from_a_hub_id_and_back_from_an_uploaded_artifact(hub, tmp_path, monkeypatch):
    extra = {"mtp.weight": torch.ones(2, 2)}
    folder = edited(saved(small_model(), tmp_path / "float"), tmp_path / "repo", tensors=lambda x: x.update(extra))
    for name in ("LICENSE", "1_Pooling/config.json", "original/consolidated.pth"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    hub.folders |= {"org/model": folder, "org/artifact": tmp_path / "artifact"}
    qcompile.compile("org/model", **QUICK).save(tmp_path / "artifact")
    assert "original/consolidated.pth" not in hub.fetched
    models = [qcompile.load("org/artifact", kernels="reference")]
    assert "the file original/consolidated.pth" in [skip.what for skip in models[0].report.skipped]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    models.append(qcompile.compile(transformers.AutoModelForCausalLM.from_pretrained("org/model"), **QUICK))
    assert any("cannot be listed" in skip.why for skip in models[1].report.skipped)
    for model in models:
        assert {"LICENSE", "1_Pooling/config.json"} < model._assets.files.keys()
        assert model._assets.tensors.keys() == extra.keys()
