"""The options of one `torch.compile` call, and what all of its graphs share."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import nn

from qcompile import api
from qcompile.backend.cache import LayerCache
from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError, refuse_unknown
from qcompile.passes.recipe import Learn, Rotation
from qcompile.pipeline.made_up import is_open
from qcompile.pipeline.made_up_inputs import names_its_inputs
from qcompile.pipeline.options import Options, checked_passes
from qcompile.pipeline.patterns import select
from qcompile.pipeline.request import Request
from qcompile.report import Report
from qcompile.runtime.bind import Machine, Repacked, machine_for
from qcompile.scheme import FLOAT_BITS

_DYNAMOS_OWN = (
    "model",
    "revision",
    "example_inputs",
    "example_kwargs",
    "dynamic_shapes",
    "device",
    "inplace",
    "size",
    "target",
    "tensor_parallel",
    "unknown",
)


class _Samples(list[Any]):
    """A list that compares by identity. Dynamo compares two models' options with `==`, which fails on tensors."""

    def __eq__(self, other: object) -> bool:
        return self is other


def _refuse_whole_model_steps(options: Options) -> None:
    if options.kv_bits < FLOAT_BITS or Rotation.R3 in (options.rotations or ()):
        raise QCompileError(
            "Under torch.compile the model keeps its own KV cache. For kv_bits and R3, use qcompile.compile."
        )
    if Learn.ROTATIONS in options.learn:
        raise QCompileError("learn='rotations' needs the whole model as one graph. Use qcompile.compile.")


class Settings:
    _live: ClassVar[WeakValueDictionary[int, "Settings"]] = WeakValueDictionary()

    @classmethod
    def of(cls, options: Mapping[str, Any] | None) -> "Settings":
        """Find the settings by the id of `options`, which Dynamo passes with each graph and the settings keep alive."""
        found = cls._live.get(id(options))
        if found is None or [*map(id, (options or {}).values())] != [*map(id, found._given_values)]:
            found = cls._live[id(options)] = cls(options)
        return found

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        parameters = inspect.signature(api.compile).parameters
        known = [name for name in parameters if name not in _DYNAMOS_OWN]
        for name in options or ():
            if name in _DYNAMOS_OWN:
                raise QCompileError(f"The option {name!r} has no meaning under torch.compile. Use qcompile.compile.")
        refuse_unknown("The backend", {name: None for name in options or () if name not in known}, known)
        if isinstance(options, dict) and type(data := options.get("calibration")) in (list, tuple):
            options["calibration"] = _Samples(data)  # type: ignore[arg-type]
        elif isinstance(options, dict) and isinstance(data, torch.Tensor | np.ndarray | Mapping):
            options["calibration"] = _Samples([data])
        self._options, self._given_values = options, list((options or {}).values())
        self._given = given = {name: x.default for name, x in parameters.items()} | dict(options or {})
        self.calibrated = given["calibration"] is not None
        self.extra_passes = checked_passes(given["extra_passes"])
        self._asked = replace(Options.of(given), self_contained=True)
        _refuse_whole_model_steps(self._asked)
        self._samples: list[Sample] | None = None
        self._tried = WeakSet[nn.Module]()
        self.layers = LayerCache()
        self.repacked: dict[torch.device, Repacked] = {}

    def makes_up_data(self, model: nn.Module) -> bool:
        """Whether to calibrate `model` on made-up data now. That is done once, if it says what its inputs are."""
        is_due = not self.calibrated and is_open(self._asked) and names_its_inputs(model) and model not in self._tried
        self._tried.add(model)
        return is_due

    def machine(self, device: torch.device) -> Machine:
        self.repacked.setdefault(device, WeakKeyDictionary())
        return machine_for(device, self._given["kernels"], self._given["exact_activations"])

    def options(self, layers: Sequence[str], is_whole: bool, report: Report) -> Options:
        """Match the patterns against `layers`. If these are one graph's only, a pattern may be meant for another."""
        asked = self._asked
        idle = [] if is_whole else [x for x in (*asked.ignore, *asked.overrides) if not select(x, layers)]
        for pattern in idle:
            report.skip(f"the pattern {pattern!r}", "it matches no layer of one of the compiled function's graphs")
        ignore = tuple(pattern for pattern in asked.ignore if pattern not in idle)
        overrides = {pattern: scheme for pattern, scheme in asked.overrides.items() if pattern not in idle}
        return replace(asked, ignore=ignore, overrides=overrides).for_layers(layers)

    def request(self, model: nn.Module, options: Options, device: torch.device) -> Request:
        """The request that calibrates `model`. The data is read only once, since it may be a generator."""
        given = self._given | {"model": model, "device": device}
        request = Request.of(given, samples=self._samples, layers_only=True)
        self._samples = request.samples
        return replace(request, options=options)
