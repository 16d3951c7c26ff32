"""Every way to install gives the whole package, even from a clone without symbolic links."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LINKED = ("passes", "codegen")


def clone(folder, has_links=False):
    """With `core.symlinks=false`, git writes a link as a text file that holds its target."""
    for name in ("qcompile", *LINKED):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in LINKED:
        (link := folder / "qcompile" / name).unlink()
        link.symlink_to(f"../{name}") if has_links else link.write_text(f"../{name}")
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def source_files(source):
    own = {name for name in files_in(source / "qcompile") if name.partition("/")[0] not in LINKED}
    return own | {f"{top}/{name}" for top in LINKED for name in files_in(source / top)}


def python(*arguments, cwd):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build(kind, source):
    python("-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')", cwd=source)
    return next((source / "dist").iterdir())


@pytest.mark.parametrize("start", ["no links", "links", "sdist"])
def test_a_wheel_holds_exactly_the_files_of_the_source(start, tmp_path):
    source = clone(tmp_path / "clone", has_links=start == "links")
    expected = source_files(source)
    target = build("sdist", source) if start == "sdist" else source
    python(
        "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", target, cwd=tmp_path
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = [name.removeprefix("qcompile/") for name in wheel.namelist() if ".dist-info/" not in name]
    assert sorted(names) == sorted(expected)


def test_an_editable_install_finds_the_top_level_folders(tmp_path):
    source = clone(tmp_path / "clone")
    shutil.unpack_archive(build("editable", source), tmp_path / "site", "zip")
    for name in ("qcompile", *LINKED):  # with no other packages in sight, these could not import what they need
        (source / name / "__init__.py").write_text("")
    script = (
        "import importlib.util, site, sys; site.addsitedir('site'); print(importlib.util.find_spec(sys.argv[1]).origin)"
    )
    for name in ("passes.analysis", "codegen.cpu"):
        found = python("-I", "-S", "-c", script, f"qcompile.{name}", cwd=tmp_path)
        assert Path(found.strip()) == source.joinpath(*name.split("."), "__init__.py")
