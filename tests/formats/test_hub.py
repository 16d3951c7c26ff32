"""Hub ids, against a hub of our own on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
import transformers
from checkpoints import UP, edited, saved, small_model
from huggingface_hub import ModelCard, constants, hf_api

import qcompile
from qcompile.cli import main
from qcompile.cli.flags import RecipeFlags, RunFlags
from qcompile.cli.subject import open_any
from qcompile.formats.opening import open_quantized
from qcompile.formats.pretrained.loading import assets_of
from qcompile.integrations.auto_loading import from_pretrained

COMMIT, OLDER = "a" * 40, "b" * 40
HINT = "Access to this model is restricted. Ask for it on the model's page."
QUICK = {"method": "rtn", "rotate": (), "kernels": "reference"}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folders` by id, with `ID@v1` as an older commit. It refuses other ids as their names say."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        name, (action, revision, *file) = "/".join(parts[:2]), parts[2:] or ["revision", "main"]
        if name == "org/gated":
            return self.reply(403, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": HINT})
        if name not in self.server.folders:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = {"main": COMMIT, "v1": OLDER}.get(revision, revision)
        if (folder := self.server.folders.get({COMMIT: name, OLDER: f"{name}@v1"}.get(commit))) is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "revision":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self.reply(200, json.dumps(info).encode())
        if (path := "/".join(file)) and path not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "tree":
            tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": digests[x]} for x in files]
            return self.reply(200, json.dumps(tree).encode())
        self.server.fetched.add(path)
        self.server.revisions.add(revision)
        return self.reply(200, files[path], {"X-Repo-Commit": commit, "ETag": digests[path]})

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
    server.folders, server.fetched, server.revisions = {}, set(), set()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.delattr("huggingface_hub.errors")  # a new process lacks this attribute until something imports it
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


def test_a_missing_revision_is_named(hub, tmp_path, capsys):
    hub.folders["org/model"] = tmp_path
    with pytest.raises(qcompile.QCompileError, match=r"Revision Not Found.*v9"):
        from_pretrained("org/model", revision="v9")
    for call in (qcompile.compile, qcompile.load):
        for name, revision, message in [
            ("org/model", "v9", "Revision Not Found.*v9"),
            ("org/model@main", "v1", "Give only one"),
            ("org/model", 1, "revision=1 is not possible"),
            (tmp_path, "v1", "is on this machine, so it has no revision 'v1'"),
        ]:
            with pytest.raises(qcompile.QCompileError, match=message):
                call(name, revision=revision)
    for command in ("quantize --dry-run", f"quantize --target gguf -o {tmp_path}/out", "inspect", "chat", "bench"):
        with pytest.raises(SystemExit, match=r"^1$"):
            main([*command.split(), "org/model", "--revision", "v9"])
        assert "Revision Not Found" in capsys.readouterr().err


def test_a_target_refuses_before_any_weight_is_downloaded(hub, tmp_path):
    hub.folders["org/model"] = saved(small_model(), tmp_path / "model")
    with pytest.raises(qcompile.QCompileError, match="short last group"):
        qcompile.compile("org/model", qcompile.Scheme(4, 48), target="awq")
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


def test_fp8_weights_are_never_taken_for_float_ones(hub, tmp_path):
    """ModelOpt's checkpoints may say that they are quantized only in a file of their own, which may also get lost."""

    def quantize(tensors):
        tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"].mul(64).to(torch.float8_e4m3fn)
        tensors[f"{UP}.weight_scale"] = torch.tensor(1 / 64)

    hub.folders["org/model"] = folder = edited(saved(small_model(), tmp_path / "float"), tmp_path / "fp8", quantize)
    with pytest.raises(qcompile.QCompileError, match=f"such as {UP}.weight, but its config has no quantization_config"):
        qcompile.compile(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(qcompile.QCompileError, match="org/model is already quantized"):
        qcompile.compile("org/model")
    assert "model.safetensors" not in hub.fetched


def with_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(name)
    return folder


UNNEEDED = ["consolidated.safetensors", "pytorch_model.bin", "model-Q8_0.gguf", "onnx/model.onnx", "figure.png"]
UNNEEDED += ["original/consolidated.pth", "original/tokenizer.model", "4bit/config.json", "4bit/model.safetensors"]


def test_a_revision_gives_every_file_from_one_commit_and_is_recorded(hub, tmp_path, monkeypatch):
    old = with_files(saved(source := small_model(), tmp_path / "old"), *UNNEEDED)
    (old / "README.md").write_text("---\nlicense: mit\n---\nThe older card.")
    hub.folders |= {"org/model": saved(small_model(vocab_size=90), tmp_path / "new"), "org/model@v1": old}
    (model := qcompile.compile("org/model", revision="v1", **QUICK)).save(tmp_path / "artifact")
    assert hub.revisions == {OLDER} and hub.fetched.isdisjoint(UNNEEDED)
    assert json.loads((tmp_path / "artifact" / "qcompile.json").read_text())["commit"] == OLDER

    subject = open_any(str(tmp_path / "artifact"), RecipeFlags(), RunFlags("cpu", "reference"))
    name, original = subject.original(None, torch.float32, torch.device("cpu"))
    assert name == f"org/model@{OLDER}" and torch.equal(original.lm_head.weight, source.lm_head.weight)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("org/model", revision="v1")
    assert assets_of(theirs, None, is_given=False).commit == OLDER  # the only weights in the cache
    theirs = transformers.AutoModelForCausalLM.from_pretrained("org/model")
    assert [assets_of(theirs, None, is_given=False, revision=x).commit for x in (None, "main")] == [None, COMMIT]

    model.export(export := tmp_path / "export", "awq")
    card = ModelCard.load(export / "README.md")
    assert (card.data.base_model, card.data.license) == ("org/model", "mit")
    assert OLDER in card.text and "The older card." in card.text

    hub.folders |= {"org/awq": old, "org/awq@v1": with_files(export, *UNNEEDED)}
    hub.fetched.clear()
    assert open_quantized("org/awq", "v1").path.name == OLDER and hub.fetched.isdisjoint(UNNEEDED)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export", "org/awq", "--revision", "v1", "--format", "dense", "-o", str(tmp_path / "dense")])
    card = ModelCard.load(tmp_path / "dense" / "README.md")
    assert card.data.base_model == "org/model" and f"Codes taken from | org/awq@{OLDER}" in card.text
    assert open_any("org/model", RecipeFlags(revision="v1"), RunFlags("cpu", "reference")).source.commit == OLDER


def test_an_adapter_and_its_base_each_have_their_revision(hub, tmp_path):
    peft = pytest.importorskip("peft")
    hub.folders |= {"org/model": tmp_path, "org/model@v1": saved(base := small_model(), tmp_path / "base")}
    base.name_or_path = "org/model"
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(base, settings, revision="v1")).save_pretrained(tmp_path / "lora", True, None, False)
    hub.folders |= {"org/lora": with_files(tmp_path / "empty", "README.md"), "org/lora@v1": tmp_path / "lora"}
    merged = qcompile.compile("org/lora", "float", revision="v1", kernels="reference")
    plain = qcompile.compile("org/model@v1", "float", kernels="reference")
    plain.load_adapter("org/lora@v1")
    ids = torch.arange(8)[None]
    for model in (merged, plain):
        torch.testing.assert_close(model(ids).logits, tuned(ids).logits, atol=1e-4, rtol=1e-4)
    assert hub.revisions == {OLDER} and (merged.name_or_path, merged._assets.commit) == ("org/lora", OLDER)


def test_a_tag_downloads_only_its_gguf_files(hub, tmp_path, monkeypatch):
    parts = [f"Q8_0/m[1]-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
    others = ["m-Q4_K_M.gguf", "m-Q6_K-00001-of-00002.gguf", "mmproj-Q8_0.gguf", "config.json"]
    hub.folders["org/gguf"] = with_files(tmp_path / "repo", *parts, *others)
    for name, message in {
        "org/gguf": "several GGUF models. Name one of Q4_K_M, Q6_K, Q8_0, as in 'org/gguf:Q",
        "org/gguf:Q4_K": "no GGUF model named 'Q4_K'",
        "org/gguf:Q6_K": "m-Q6_K-00002-of-00002.gguf is missing",
    }.items():
        with pytest.raises(qcompile.QCompileError, match=message):
            qcompile.load(name)
    for name in ("org/gguf", "org/gguf:Q8_0", tmp_path / "repo", tmp_path / "repo" / others[0]):
        with pytest.raises(qcompile.QCompileError, match=r"is a GGUF model.*qcompile\.load"):
            qcompile.compile(name)
    assert not hub.fetched
    found = open_quantized("org/gguf:q8_0")
    assert found.path.read_text() == parts[0] and hub.fetched == set(parts)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_quantized("org/gguf:Q8_0").path == found.path
    assert open_quantized(f"{tmp_path}/repo:Q4_K_M").path == tmp_path / "repo" / others[0]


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


def test_a_hub_id_can_be_a_process_s_first_use_of_the_hub_client(tmp_path):
    """The client imports its parts lazily, and every other test has loaded them all."""
    repository = tmp_path / "models--org--model"
    (repository / "snapshots" / OLDER).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(OLDER)
    code = "from qcompile.formats.pretrained.source import Source; print(Source.of('org/model').commit)"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == OLDER
