import copy
import os
from dataclasses import replace

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """One cache for the run and all its workers, so that the user's own is left alone."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("QCOMPILE_CACHE", str(shared / "kernels"))


_CAPTURED = {}


def _once(capture):
    def cached(model):
        if any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in model.modules()):
            return capture(model)
        tensors = {**model.state_dict(), **dict(model.named_buffers())}
        values = [(name, x.dtype, x.device, x.double().cpu().numpy().tobytes()) for name, x in tensors.items()]
        key = capture, type(model), model.config.to_json_string(), model.config._attn_implementation, *values
        key += tuple(name for name, _ in model.named_parameters())  # which shows the ties
        if key not in _CAPTURED:
            _CAPTURED[key] = capture(copy.deepcopy(model))
        found = _CAPTURED[key]
        return replace(found, program=found.program.copy()) if hasattr(found, "program") else found.copy()

    return cached


@pytest.fixture(scope="module", autouse=True)
def shared_captures(request):
    """torch.export is most of a test's time, so equal language models are traced once, unless a module opts out."""
    from qcompile import driver
    from qcompile.formats import skeleton

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("traces"):
            patch.setattr(driver, "capture_language_model", _once(driver.capture_language_model))
            patch.setattr(skeleton, "capture_empty_language_model", _once(skeleton.capture_empty_language_model))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
