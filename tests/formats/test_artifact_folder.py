"""Saving is atomic, and replaces nothing but an artifact."""

import itertools
import os
import shutil
import sys
import threading

import pytest
import torch
from artifacts import Function, contents, sign
from filelock import FileLock

from qcompile.errors import QCompileError
from qcompile.formats.artifact import check_destination, constants, is_artifact, load, save
from qcompile.formats.assets import Assets
from qcompile.frontend.capture import capture_module


def version(number, **files):
    model = Function(lambda self, x: x * self.a + self.b, a=torch.full((4,), number), b=torch.full((4,), -number))
    files = {name.replace("__", "/"): str(number).encode() for name in ("config.json", *files)}
    return capture_module(model, (torch.ones(2, 4),), {}).program, Assets(files)


@pytest.fixture(scope="module")
def old():
    return version(1.0, only_old=1)


@pytest.fixture(scope="module")
def new():
    return version(2.0, templates__only_new=1)


def identity(program, assets):
    return [constant.load().tolist() for constant in program.constants()], dict(assets.files)


def left_by_a_kill(artifact, folder, copies, stride):
    """Save, and before each `stride`-th use of the file system, copy what a kill at that point would leave.

    It runs in a child, because an audit hook cannot be removed.
    """
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return [path / folder.name for path in sorted(copies.iterdir())]
    try:
        count, copying = itertools.count(), threading.Lock()

        def audit(event, _):
            is_use = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod")
            if is_use and not copying.locked() and (step := next(count)) % stride == 0:
                with copying:
                    shutil.copytree(folder.parent, copies / f"{step:04}")

        sys.addaudithook(audit)
        save(*artifact, folder)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("over_old", [True, False])
def test_a_killed_save_leaves_the_old_artifact_or_the_new(old, new, tmp_path, monkeypatch, over_old):
    monkeypatch.setattr(constants, "SHARD_BYTES", 16)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it guards against a power cut, and is slow on some disks
    save(*new, tmp_path / "clean")
    (out := tmp_path / "home" / "out").parent.mkdir()
    if over_old:
        save(*old, out)
    found = []
    for folder in [*left_by_a_kill(new, out, tmp_path / "copies", 1 if over_old else 4), out]:
        found.append(identity(*load(folder)) if folder.exists() else None)
        save(*new, folder)  # the next save clears up
        assert contents(folder) == contents(tmp_path / "clean") and os.listdir(folder.parent) == ["out"]
    assert len(found) > (50 if over_old else 12)
    assert [state for state, _ in itertools.groupby(found)] == [identity(*old) if over_old else None, identity(*new)]


def test_a_full_disk_leaves_the_old_artifact(old, new, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    save(*old, tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(QCompileError, match=r"Cannot save to .*No space left"):
        save(*new, tmp_path)
    assert contents(tmp_path) == before


def test_replacing_drops_the_old_files_and_keeps_the_users_own(old, new, tmp_path):
    save(*old, tmp_path)
    (tmp_path / "README.md").write_text("mine")
    save(*new, tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine" and not (tmp_path / "only_old").exists()
    assert identity(*load(tmp_path)) == identity(*new)


def test_the_current_folder_a_link_and_the_home_folder_are_destinations(old, new, tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path / "real")
    monkeypatch.setenv("HOME", str(tmp_path))
    for artifact, name in ((old, "."), (new, tmp_path / "link"), (old, "~/real")):
        save(*artifact, name)
        assert identity(*load(tmp_path / "real")) == identity(*load(name)) == identity(*artifact)
    assert (tmp_path / "link").is_symlink()


def test_every_file_has_the_usual_permissions(old, tmp_path):
    save(*old, tmp_path / "out")
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


@pytest.mark.parametrize(
    ("files", "destination", "message"),
    [
        ({"out/model.safetensors": ""}, "out", "not empty and is not a qcompile artifact"),
        ({"out/qcompile.json": '{"bits": 4}'}, "out", "will not be replaced"),
        ({"out/qcompile.json": '{"format": "qcompile", "version": 99}'}, "out", "format version 99"),
        ({"out": ""}, "out", "out is not a folder"),
        ({"out": ""}, "out/inside", "out is not a folder"),
        ({}, "x" * 300, "Cannot save to"),
    ],
)
def test_other_destinations_are_refused_early_and_left_alone(old, tmp_path, files, destination, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(QCompileError, match=message):
        check_destination(tmp_path / destination)
    with pytest.raises(QCompileError, match=message):
        save(*old, tmp_path / destination)
    assert contents(tmp_path) == before


def test_an_unwritable_place_is_refused_early(tmp_path, monkeypatch):
    def denied(*_, **__):  # permissions do not bind root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "mkdir", denied)
    with pytest.raises(QCompileError, match="Permission denied"):
        check_destination(tmp_path / "a" / "b")


def test_checking_a_destination_creates_nothing(tmp_path):
    check_destination(tmp_path / "a" / "b")
    assert not os.listdir(tmp_path) and not is_artifact(tmp_path / "a" / "b")


def test_two_saves_to_one_folder_do_not_mix(old, new, tmp_path):
    save(*old, tmp_path)
    with FileLock(tmp_path / ".qcompile-lock"), pytest.raises(QCompileError, match="Another process is saving"):
        save(*new, tmp_path)
    assert identity(*load(tmp_path)) == identity(*old)


def test_replacing_never_writes_or_deletes_through_a_link(old, new, tmp_path):
    outside, folder = tmp_path / "outside", tmp_path / "out"
    outside.mkdir()
    (outside / "only_new").write_text("keep")
    save(*old, folder)
    (folder / "templates").symlink_to(outside)
    with pytest.raises(QCompileError, match="leads out of the folder"):
        save(*new, folder)
    sign(folder, lambda manifest: manifest["files"].append({"name": "templates/only_new", "bytes": 4, "sha256": ""}))
    with pytest.raises(QCompileError, match="leads out of the folder"):
        save(*old, folder)
    assert contents(outside) == {"only_new": b"keep"}


@pytest.mark.parametrize("name", ["../up", "/root", "graph.json", "a/b/c", ".qcompile-next"])
def test_a_companion_cannot_leave_the_folder_or_take_another_files_place(old, tmp_path, name):
    with pytest.raises(QCompileError, match="cannot be saved"):
        save(old[0], Assets({name: b""}), tmp_path / "out")
    assert not os.listdir(tmp_path)
