"""The CPU quota that Linux's control groups give this process, as `docker --cpus` and Kubernetes's limits set it."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """The cores' worth of time that a process may use: the least that any group above it allows, or infinity."""
    return min(map(_quota, _folders(_text(process / "cgroup"), process / "mountinfo")), default=math.inf)


def _quota(folder: Path) -> float:
    """Version 2 has the quota and its period in one file, and version 1 in two. No limit is "max" or -1."""
    text = _text(folder / "cpu.max") or f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
    numbers = re.fullmatch(r"([1-9][0-9]*)\s+([1-9][0-9]*)\s*", text)
    return int(numbers[1]) / int(numbers[2]) if numbers else math.inf


@functools.lru_cache(1)
def _folders(memberships: str, mounts: Path) -> list[Path]:
    """The folders of the process's groups, and of those of their parents that are mounted."""
    folders: list[Path] = []
    for controllers, name in re.findall(r"^[0-9]+:([^:\n]*):(.*)$", memberships, re.MULTILINE):
        if controllers and "cpu" not in controllers.split(","):
            continue
        group, found = PurePosixPath(name), list(_mounts(_text(mounts), "cgroup" if controllers else "cgroup2"))
        below = [(top, group.relative_to(root)) for root, top in found if group.is_relative_to(root)]
        within = [top / x for top, path in below if ".." not in path.parts for x in (path, *path.parents)]
        folders += within or [top for _, top in found]  # a container may name its group from another root
    return folders


def _mounts(table: str, kind: str) -> Iterator[tuple[str, Path]]:
    """The group that each mount of the CPU controller shows, and where it does."""
    for root, top, options in re.findall(rf"^(?:\S+ ){{3}}(\S+) (\S+) .* - {kind} \S* (\S+)$", table, re.MULTILINE):
        if kind == "cgroup2" or "cpu" in options.split(","):
            yield _unescaped(root), Path(_unescaped(top))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), path)


def _text(path: Path) -> str:
    """Empty for a file that is missing, as on other systems or in a group with no limit, or that is forbidden."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
