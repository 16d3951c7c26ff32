"""Resume an interrupted run: find its journal on disk, check that it is for this run, and delete it afterwards."""

import functools
import hashlib
import inspect
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from logging import Logger
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock, Timeout

from qcompile.calibration.journal import Journal
from qcompile.calibration.ranks import ALONE
from qcompile.errors import warn
from qcompile.frontend.state import is_streamed, tensors_of
from qcompile.ir.weights import checksum_of
from qcompile.pipeline import distributed
from qcompile.pipeline.job import Job
from qcompile.pipeline.request import Request
from qcompile.system.code_cache import cache_folder, can_write
from qcompile.system.progress import note
from qcompile.system.torch_private import tree_leaves, tree_structure

_KEPT_SECONDS = 14 * 24 * 3600
_DEPTH = 6  # to which attributes are followed
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))


def is_journalled(request: Request) -> bool:
    """Whether a run keeps a journal. Only rounding a model that is in memory is too quick and small to need one."""
    return request.is_calibrated or is_streamed(request.model) or request.output is not None


def journal_folder() -> Path | None:
    """The folder of the journals, or `None` if it cannot be written."""
    return folder if can_write(folder := cache_folder() / "runs") else None


@contextmanager
def journal_for(job: Job, checksum: int) -> Iterator[Journal]:
    """Open the run's journal. It is deleted if the block ends well, so the block must finish with its weights."""
    if not is_journalled(request := job.request):
        yield Journal()
        return
    key, is_command = _key(job, checksum), request.output is not None
    ranks = distributed.join(key, request.machine.device, is_command) if request.is_calibrated or is_command else ALONE
    folder = journal_folder()
    with ExitStack() as held:
        path = None
        if ranks.rank == 0:
            path = _claim(folder, request, held)
        if path is None:
            place = folder or Path(tempfile.gettempdir())
            yield Journal(held.enter_context(tempfile.TemporaryFile(dir=place)), place, ranks)
            return
        with path.open("a+b") as file:
            journal = Journal(file, folder, ranks)
            if journal.begin(key):
                note(f"Resuming from {path}.")
            yield journal
        path.unlink()


def kept_bytes(request: Request) -> int:
    """The size of the journal that this run will reuse or replace."""
    return path.stat().st_size if (folder := journal_folder()) and (path := _path(folder, request)).exists() else 0


def _path(folder: Path, request: Request) -> Path:
    """The model's journal. It has only one, so that changing the options leaves none behind."""
    shapes = [(name, *x.shape) for name, x in tensors_of(request.model).items()]
    return folder / f"{_digest(request.assets.source, shapes)[:32]}.journal"


def _claim(folder: Path | None, request: Request, held: ExitStack) -> Path | None:
    if folder is None:
        why = f"{cache_folder()} cannot be written. Set QCOMPILE_CACHE to a folder that can"
        warn(f"This run cannot be resumed if it is interrupted: {why}.")
    if folder is None or request.extra_passes:  # nothing tells whether a function has changed
        return None
    for old in folder.glob("*.journal"):
        with suppress(OSError), FileLock(old.with_suffix(".lock"), timeout=0):
            if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                old.unlink()
    path = _path(folder, request)
    try:
        held.enter_context(FileLock(path.with_suffix(".lock"), timeout=0))
    except Timeout:
        note("Another process is quantizing this model, so this run cannot be resumed if it is interrupted.")
        return None
    return path


def _key(job: Job, checksum: int) -> str:
    """Hash all that the result depends on, except the threads and ranks, which change only its last bits."""
    request = job.request
    options = {name: sorted(map(str, x)) if isinstance(x, frozenset) else x for name, x in vars(job.options).items()}
    calls: list[object] = [(sample.args, sample.kwargs) for sample in request.samples]
    calls += [(request.call.args, request.call.kwargs)] if request.call else []
    data = [_plain(leaf) for leaf in tree_leaves(calls)], str(tree_structure(calls))
    machine = request.machine.device.type, request.machine.kernels, request.machine.exact_activations
    classes = sorted(_source_of(cls) for cls in {type(module) for module in request.model.modules()})
    seen = {id(module) for module in request.model.modules()}
    attributes = (item for module in request.model.modules() for item in vars(module).items())
    settings = [(name, _setting(x, seen, _DEPTH)) for name, x in attributes if name not in _TORCHS_OWN]
    model = (
        checksum,
        settings,
        [str(program) for program in job.programs],
        classes,
        request.assets.files.get("config.json"),
    )
    return _digest(model, options, data, (request.writes_text, job.made_up), machine, torch.__version__, _own_source())


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, checksum_of(value)
    return value if isinstance(value, int | float | str | None) else type(value).__qualname__


def _setting(value: object, seen: set[int], depth: int) -> object:
    """The numbers and strings in an attribute, its containers and its objects, the same in every process."""
    if isinstance(value, int | float | str | None):
        return value
    if not depth or id(value) in seen or isinstance(value, torch.Tensor | ModuleType | Logger):
        return type(value).__qualname__
    if isinstance(value, list | tuple):
        return [_setting(x, seen, depth - 1) for x in value]
    if isinstance(value, set | frozenset):
        return sorted(ascii(_setting(x, seen, depth - 1)) for x in value)
    if isinstance(value, Mapping):
        return [_setting(list(item), seen, depth) for item in value.items()]
    if isinstance(value, type) or inspect.isroutine(value):
        return getattr(value, "__qualname__", None)
    seen.add(id(value))
    return type(value).__qualname__, _setting(getattr(value, "__dict__", None), seen, depth - 1)


def _source_of(cls: type) -> str:
    """Hash a class's source file, since own code has no graph that would show a change to it."""
    with suppress(TypeError, OSError):
        return _digest(Path(inspect.getfile(cls)).read_bytes())
    return cls.__qualname__


@functools.cache
def _own_source() -> str:
    package = Path(__file__).parents[1]
    return _digest([path.read_bytes() for path in sorted({*package.glob("*.py"), *package.glob("*/**/*.py")})])


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()
