"""A temporary folder that only this user can enter, so that libraries may be loaded from it."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

# Windows deletes no library that is loaded, so there another process finishes the work after this one has ended.
_SWEEPER = """
import os, shutil, sys, time
for _ in range(300):
    time.sleep(0.2)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
"""


class PrivateFolder:
    """Made at first use and removed at exit. A forked child gets its own, since it may outlive its parent."""

    def __init__(self) -> None:
        self._made: tuple[Path, tuple[int, ...]] | None = None
        self._lock = threading.Lock()

    def existing(self) -> Path | None:
        """The folder, unless it has gone. After a cleaner of old files has removed it, anyone can take its name."""
        with suppress(OSError):
            if (made := self._made) and _marks(made[0]) == made[1]:
                return made[0]
        return None

    def get(self) -> tuple[Path, bool]:
        """The folder, and whether this call made it."""
        with self._lock:
            if folder := self.existing():
                return folder, False
            folder = Path(tempfile.mkdtemp(prefix="qcompile-")).absolute()
            self._made = folder, _marks(folder)
            Finalize(None, self._remove, exitpriority=0)  # unlike `atexit`, this also runs in multiprocessing's workers
            return folder, True

    def _remove(self) -> None:
        if folder := self.existing():
            shutil.rmtree(folder, ignore_errors=True)
        if folder := self.existing():
            nowhere = subprocess.DEVNULL
            command = [sys.executable, "-I", "-S", "-c", _SWEEPER, str(folder)]
            subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd=folder.parent)


def _marks(folder: Path) -> tuple[int, ...]:
    status = folder.lstat()
    return os.getpid(), status.st_dev, status.st_ino, status.st_uid, status.st_mode
