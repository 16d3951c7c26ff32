"""`Source`: where a model's files are. A hub id is tied to one commit, so that all its files belong together."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeGuard
from weakref import WeakKeyDictionary

from torch import nn

from qcompile.errors import QCompileError, with_hub_hint

_HUB_ID = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_NAME = re.compile(rf"(?:hf\.co/)?(?P<id>{_HUB_ID})(?:@(?P<revision>[^:@]+))?(?::(?P<tag>[^:@]+))?")
_SNAPSHOT = re.compile(r"models--(.+)/snapshots/([0-9a-f]{40})$")


def is_hub_id(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(re.fullmatch(_HUB_ID, name, re.ASCII))


@contextmanager
def hub_errors(problem: str, remedy: str) -> Iterator[None]:
    """Turn another library's error in the block into a `QCompileError`, quoted between `problem` and `remedy`."""
    try:
        yield
    except QCompileError:
        raise
    except Exception as error:  # the hub client, safetensors, tokenizers and transformers share no base class
        raise QCompileError(f"{problem} {with_hub_hint(error)} {remedy}.") from error


@dataclass(frozen=True)
class Source(os.PathLike[str]):
    """A local path, or a repository of the hub. As a text it is `name@commit:tag`, which `of` takes back."""

    name: str
    commit: str | None = None  # `None` for a local path, and where it is not known
    tag: str | None = None  # which of several GGUF models
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # such as `token`

    @classmethod
    def of(cls, name: object, revision: object = None, **options: Any) -> Self:
        """Parse a user's name for a model, and look up its commit. The errors are the hub client's."""
        if isinstance(name, cls) and revision is None:
            return name
        if not isinstance(name, str | os.PathLike):
            raise QCompileError(f"A saved model is named by a path or a hub id, not by a {type(name).__name__}.")
        if not isinstance(revision, str | None) or revision == "":
            raise QCompileError(f"revision={revision!r:.60} is not possible: give a branch, a tag or a commit's hash.")
        folder, _, tag = (path := os.path.expanduser(name)).rpartition(":")
        if os.path.exists(path) or os.path.isdir(folder):
            if revision not in (None, "main"):
                raise QCompileError(f"{path} is on this machine, so it has no revision {revision!r}. Leave that out.")
            return cls(path) if os.path.exists(path) else cls(folder, tag=tag)
        if not (match := _NAME.fullmatch(path)):
            raise FileNotFoundError("it does not exist, and is not of the form of a hub id.")
        if len(revisions := {revision, match["revision"]} - {None}) > 1:
            raise QCompileError(f"{path} names its revision, and {revision!r} is another. Give only one.")
        return cls(match["id"], _commit(match["id"], next(iter(revisions), None), options), match["tag"], options)

    def __str__(self) -> str:
        return self.name + (f"@{self.commit}" if self.commit else "") + (f":{self.tag}" if self.tag else "")

    __fspath__ = __str__

    @property
    def shown(self) -> str:
        """The name for messages."""
        return str(replace(self, commit=None))

    @property
    def is_local(self) -> bool:
        return os.path.exists(self.name)

    @property
    def arguments(self) -> dict[str, Any]:
        """What `from_pretrained` and the hub client take, besides the name."""
        return {"revision": self.commit, **self.options}

    def fetch(self, name: str, subfolder: str | None = None) -> Path | None:
        """The local path of one file, downloaded if need be. `None` if there is no such file."""
        from transformers.utils import cached_file

        arguments = {"subfolder": subfolder or "", **self.arguments}
        found = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **arguments)
        return Path(found) if found else None

    def download(self, names: Iterable[str]) -> Path:
        """Download these files of a repository, and return their folder."""
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(self.name, allow_patterns=list(map(glob.escape, names)), **self.arguments))

    def listing(self) -> tuple[dict[str, int], Exception | None]:
        """The size of each file of a repository. If the hub gives no list: those in the cache, and the error."""
        from huggingface_hub import list_repo_tree

        try:
            if self.options.get("local_files_only"):
                raise ConnectionError("local_files_only is set, and the model is not in the cache.")
            entries = list_repo_tree(self.name, recursive=True, revision=self.commit, token=self.options.get("token"))
            sizes, problem = {x.path: x.size for x in entries if hasattr(x, "size")}, None
        except Exception as error:  # noqa: BLE001  (the hub client and its HTTP library each raise their own kinds)
            files = (x for x in folder.rglob("*") if x.is_file()) if (folder := self.folder()) else ()
            sizes, problem = {x.relative_to(folder or "").as_posix(): x.stat().st_size for x in files}, error
        return {name: size for name, size in sizes.items() if "/." not in f"/{name}"}, problem

    def folder(self) -> Path | None:
        """The folder that holds as many of its files as are on this machine, if there is one."""
        if self.is_local:
            return Path(self.name)
        commit = self.commit or _cached_commit(self.name, None, self.options)
        folder = _snapshots(self.name, self.options) / (commit or "")
        return folder if commit and folder.is_dir() else None

    def published(self) -> Self | None:
        """The same files under their hub id. A local folder has one only if it lies in the hub's cache."""
        if is_hub_id(self.name) and not self.is_local:
            return self
        match = _SNAPSHOT.search(Path(self.name).as_posix())
        return match and type(self)(match[1].replace("--", "/"), match[2])


def _commit(name: str, revision: str | None, options: Mapping[str, Any]) -> str:
    """Ask the hub for a revision's commit. The cache answers where the hub cannot."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    cached = _cached_commit(name, revision, options)
    if cached and hub.is_offline_mode():
        return cached
    known = {key: x for key, x in options.items() if key in ("token", "cache_dir", "local_files_only")}
    try:
        return hub.resolve_revision(name, revision=revision or "main", **known).resolved
    except errors.HfHubHTTPError as error:  # such as a rate limit, or a token that has expired
        if not cached or isinstance(error, errors.RevisionNotFoundError):
            raise
        return cached


def _cached_commit(name: str, revision: str | None, options: Mapping[str, Any]) -> str | None:
    import huggingface_hub as hub
    from huggingface_hub import errors

    with suppress(errors.RevisionResolutionError, errors.HFValidationError):
        cache = options.get("cache_dir")
        return hub.resolve_revision(name, revision=revision, cache_dir=cache, local_files_only=True).resolved
    return None


def _snapshots(name: str, options: Mapping[str, Any]) -> Path:
    from huggingface_hub import constants

    cache = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
    return cache / "--".join(["models", *name.split("/")]) / "snapshots"


OPENED = WeakKeyDictionary[nn.Module, Source]()
"""Where qcompile opened each float model. transformers keeps only the name."""


def source_of(model: nn.Module, revision: object = None) -> Source | None:
    """Where a model's weights came from. The caller may know the `revision` of one that qcompile did not open."""
    name = str(getattr(model, "name_or_path", None) or "")
    if os.path.isdir(name):
        return Source.of(os.path.abspath(name), revision)
    if revision is not None:
        if not name:
            raise QCompileError("revision is for a model from the hub, and this one has no hub id. Leave it out.")
        with hub_errors(f"The revision {revision!r:.60} of {name} cannot be found:", "Leave it out, or put it right"):
            return Source.of(name, revision)
    return (OPENED.get(model) or Source(name, _loaded_commit(name))) if name else None


def _loaded_commit(name: str) -> str | None:
    """The commit that transformers has loaded, if the cache holds only one version of the repository's weights."""
    if not is_hub_id(name):
        return None
    weights = {
        folder.name: files
        for folder in sorted(_snapshots(name, {}).glob("*"), key=lambda folder: folder.stat().st_mtime)
        if (files := frozenset(x.resolve() for x in folder.iterdir() if x.suffix in (".safetensors", ".bin")))
    }
    if len(set(weights.values())) != 1:
        return None
    return main if (main := _cached_commit(name, None, {})) in weights else list(weights)[-1]
