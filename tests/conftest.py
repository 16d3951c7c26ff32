import contextlib
import dataclasses
import gc
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is first imported
# Tracing caches each op's shapes. That pays from about six layers on, and makes a test's model take half as long again.
os.environ.setdefault("TORCH_FAKE_TENSOR_DISPATCH_CACHE", "0")
os.environ.setdefault("QCOMPILE_CORES", "256")  # a test that asks for 7 threads gets them, on any machine
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    """`QCOMPILE_SIMULATE=sm_90 pytest tests/gpu` runs the tests as on a machine that has that GPU.

    `QCOMPILE_EMULATE=neon-i8mm pytest tests/cpu` runs the native code as on that ARM processor.
    """
    if arch := os.environ.get("QCOMPILE_SIMULATE"):
        from gpu.simulated import simulated

        config.add_cleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(simulated(arch))
    if label := os.environ.get("QCOMPILE_EMULATE"):
        from cpu.emulated import MODELS, emulated

        config.add_cleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(emulated({isa.label: isa for isa in MODELS}[label]))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Run each test under one huge frame, which makes tracing about a fifth faster.

    CPython keeps frames in chunks of 16 KB, and maps and unmaps one whenever a call crosses the end of the last.
    A frame of just over 1 MB gets a chunk of 2 MB, and all the test's frames fit in the rest.
    """

    def run():
        return item.config.pluginmanager.get_plugin("runner").pytest_runtest_protocol(item, nextitem)

    run.__code__ = run.__code__.replace(co_stacksize=2**17)
    return run()


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """One cache for the run and all its workers, so that the user's own is left alone."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("QCOMPILE_CACHE", str(shared / "kernels"))


@pytest.fixture(scope="session", autouse=True)
def fast_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec("triton"):
            from gpu.fast_interpreter import hasten

            hasten(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def proven_instruction_sets():
    """A wrong kernel must fail its test, and not give way to another instruction set's."""
    from qcompile.codegen.cpu.isa import Isa

    with pytest.MonkeyPatch.context() as patch:
        for isa in Isa:
            patch.setattr(isa, "is_proven", True)
        yield


_CAPTURED = {}


def _once(capture):
    def cached(model):
        if any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in model.modules()):
            return capture(model)
        from qcompile.frontend.state import constants_of, use_constants

        constants = constants_of(model)
        first = {constant: name for name, constant in reversed(constants.items())}  # which shows the ties
        key = (
            capture.__name__,
            type(model),
            model.config.to_json_string(),
            model.config._attn_implementation,
            model.device,
        )
        key += tuple((name, x.type, first[x]) for name, x in constants.items())
        key += tuple(map(type, model.modules()))
        if key not in _CAPTURED:
            _CAPTURED[key] = capture(model)
        found = _CAPTURED[key]
        use_constants(program := getattr(found, "program", found).copy(), constants)
        return dataclasses.replace(found, program=program) if hasattr(found, "program") else program

    return cached


@pytest.fixture(scope="module", autouse=True)
def shared_captures(request):
    """torch.export is most of a test's time, so each language model's config is traced once, bar an opt-out."""
    from qcompile.formats.external import skeleton
    from qcompile.frontend import capture, example
    from qcompile.frontend.proof import language

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("traces"):
            for module in (capture, language, skeleton):
                patch.setattr(module, "capture_empty_language_model", _once(module.capture_empty_language_model))
            patch.setattr(example, "proved_language_model", _once(example.proved_language_model))
        yield


@pytest.fixture(autouse=True)
def short_collections():
    """With the peers imported, a full collection takes half a second, and tracing sets off many.

    So a test should not call `gc.unfreeze`, which makes the next test pay for one.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_drafts(monkeypatch):
    """For a test that counts steps or cached tokens, which would follow the timings that steer lookup."""
    monkeypatch.setattr("qcompile.runtime.speculation.speculator._LOOKUP_TOKENS", 0)


@pytest.fixture
def steps(monkeypatch, no_drafts):
    """The kind of session and the count of positions, for each step that runs."""
    from qcompile.runtime.cpu import NativeSession
    from qcompile.runtime.session import Session

    seen, run, repeat = [], Session.run, NativeSession.repeat

    def repeating(self, *arguments):
        if (logits := repeat(self, *arguments)) is not None:
            seen.append((type(self), 1))
        return logits

    def recording(self, runs, tokens):
        seen.append((type(self), runs[0].count))
        return run(self, runs, tokens)

    monkeypatch.setattr(Session, "run", recording)
    monkeypatch.setattr(NativeSession, "repeat", repeating)
    return seen


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report what was frozen as leaked
