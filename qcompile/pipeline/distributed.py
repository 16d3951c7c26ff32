"""Share one calibration among the ranks of a job, under `torchrun` or in the caller's process group.

They meet in the job's store and form groups of their own, so the caller's default group is neither needed nor touched.
"""

import functools
import itertools
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qcompile.calibration.ranks import ALONE, Ranks
from qcompile.errors import QCompileError, first_line, warn
from qcompile.system import torch_private

_JOIN_TIMEOUT = timedelta(minutes=2)  # for the other ranks to call `compile` at all
_STEP_TIMEOUT = timedelta(hours=2)  # for them to finish a step. One that has died is noticed at once
_MEETINGS = itertools.count()


class SharedRanks(Ranks):
    """Several ranks that work together. Tensors on a GPU go through NCCL, and the rest through gloo."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self._store, self._saves = rank, size, store, Counter[str]()
        self._groups: dict[str, Any] = {
            "cpu": dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, _STEP_TIMEOUT)
        }
        if device.type == "cuda":
            self._groups["cuda"] = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, _STEP_TIMEOUT)  # type: ignore[arg-type]

    def summed(self, x: Tensor) -> Tensor:
        with _other_ranks_errors():
            self._groups[x.device.type].allreduce([x := x.contiguous()]).wait()
        return x

    def joined(self, x: Tensor) -> Tensor:
        lengths = self.summed(torch.eye(self.size, dtype=torch.int64)[self.rank] * len(x))
        whole, start = x.new_zeros(int(lengths.sum())), int(lengths[: self.rank].sum())
        whole[start : start + len(x)] = x
        return self.summed(whole)

    def from_first(self, content: bytes) -> bytes:
        if not (length := int(self.summed(torch.tensor(0 if self.rank else len(content))))):
            return b""
        buffer = bytearray(length if self.rank else content)
        with _other_ranks_errors():
            self._groups["cpu"].broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0).wait()
        return bytes(buffer)

    def write_once(self, folder: str | os.PathLike[str], write: Callable[[], None]) -> None:
        place = f"saved/{socket.gethostname()}/{Path(folder).expanduser().absolute()}"
        self._saves[place] += 1
        key = f"{place}/{self._saves[place]}"
        with _other_ranks_errors():
            is_first = self._store.add(key, 1) == 1
        if is_first:
            try:
                write()
            except BaseException:
                self._store.set(f"{key}/done", "no")
                raise
            self._store.set(f"{key}/done", "yes")
            return
        with _other_ranks_errors():
            self._store.wait([f"{key}/done"], _STEP_TIMEOUT)
            if self._store.get(f"{key}/done") != b"yes":
                raise QCompileError(f"Another rank could not save to {folder}. Its message says why.")


@contextmanager
def _other_ranks_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = first_line(error)
        raise QCompileError(f"Another rank has failed ({cause:.200}). Start the job again, and it resumes.") from error


def join(key: str, device: torch.device, is_command: bool) -> Ranks:
    """Find the ranks that are doing the work with this `key`: all of the job's, or else only this one.

    A program may well compile on one rank alone, or another model on each, so only the command insists on the others.
    """
    with _other_ranks_errors():
        if (job := _job(is_command)) is None:
            return ALONE
        store, rank, size = job
        store = dist.PrefixStore(f"qcompile/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_MEETINGS)}", store)
        store.set(f"key/{rank}", key)
        if store.add("arrived", 1) == size:
            is_alike = all(store.get(f"key/{other}") == key.encode() for other in range(size))
            store.compare_set("verdict", "", "shared" if is_alike else "they differ in their model, data or options")
        with suppress(dist.DistStoreError):
            store.wait(["verdict"], _STEP_TIMEOUT if is_command else _JOIN_TIMEOUT)
        if (verdict := store.compare_set("verdict", "", "the others did not come").decode()) == "shared":
            return SharedRanks(store, rank, size, device)
    if is_command:
        raise QCompileError(f"The ranks cannot share the work: {verdict}. Give each the same command and files.")
    warn(f"This rank calibrates on its own: {verdict}.")
    return ALONE


def _job(is_command: bool) -> tuple[Any, int, int] | None:
    """The job's store, this rank's number and the world size, or `None` if this process is alone."""
    if not dist.is_available():
        return None
    if dist.is_initialized():
        size = dist.get_world_size()
        return (torch_private.default_store(), dist.get_rank(), size) if size > 1 else None
    # Without torchrun's own store, the first rank would host one, and wait there for all the others.
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or (is_command and "MASTER_ADDR" in os.environ)
    return _from_environment() if has_store and int(os.environ.get("WORLD_SIZE", 1)) > 1 else None


@functools.cache
def _from_environment() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://"))
