"""The options of one `torch.compile` call, and what all of its graphs share."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import nn

from qcompile import api
from qcompile.backend.rewrites import Rewrites
from qcompile.calibration.data import read_samples
from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError
from qcompile.formats.pretrained.loading import assets_of, tokenizer_of
from qcompile.passes.recipe import Learn, Recipe, Rotation
from qcompile.pipeline import arguments
from qcompile.pipeline.patterns import exceptions, select
from qcompile.report import Report
from qcompile.runtime.bind import Machine, Repacked
from qcompile.scheme import FLOAT_BITS

_DYNAMOS_OWN = (
    "model",
    "example_inputs",
    "example_kwargs",
    "dynamic_shapes",
    "device",
    "inplace",
    "target",
    "tensor_parallel",
    "unknown",
)


class _Samples(list[Any]):
    """Dynamo compares the options of two compiled models with `==`, which fails on tensors. This goes by identity."""

    def __eq__(self, other: object) -> bool:
        return self is other


def _refuse_whole_model_steps(recipe: Recipe) -> None:
    if recipe.kv_bits < FLOAT_BITS or Rotation.R3 in recipe.rotations:
        raise QCompileError(
            "Under torch.compile the model keeps its own KV cache. For kv_bits and R3, use qcompile.compile."
        )
    if Learn.ROTATIONS in recipe.learn:
        raise QCompileError("learn='rotations' needs the whole model as one graph. Use qcompile.compile.")


class Settings:
    _live: ClassVar[WeakValueDictionary[int, "Settings"]] = WeakValueDictionary()

    @classmethod
    def of(cls, options: Mapping[str, Any] | None) -> "Settings":
        """Dynamo passes the same object with each graph. The settings hold it, so its id is not reused."""
        found = cls._live.get(id(options))
        if found is None or [*map(id, (options or {}).values())] != [*map(id, found._values)]:
            found = cls._live[id(options)] = cls(options)
        return found

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        parameters = inspect.signature(api.compile).parameters
        known = {name: parameter.default for name, parameter in parameters.items() if name not in _DYNAMOS_OWN}
        for name in options or ():
            if name in _DYNAMOS_OWN:
                raise QCompileError(f"The option {name!r} has no meaning under torch.compile. Use qcompile.compile.")
        arguments.refuse_unknown("The backend", {name: None for name in options or () if name not in known}, known)
        if isinstance(options, dict) and type(data := options.get("calibration")) in (list, tuple):
            options["calibration"] = _Samples(data)  # type: ignore[arg-type]
        elif isinstance(options, dict) and isinstance(data, torch.Tensor | np.ndarray | Mapping):
            options["calibration"] = _Samples([data])
        self._options, self._values = options, list((options or {}).values())
        self._given = given = known | dict(options or {})
        self.calibrated = given["calibration"] is not None
        self.writes_text = isinstance(given["calibration"], str) and given["calibration"] == "self"
        self.extra_passes = arguments.passes(given["extra_passes"])
        choices = given["scheme"], given["method"], given["rotate"], given["act_order"], given["learn"], given["seed"]
        self._recipe = replace(arguments.recipe_for(*choices, self.calibrated), self_contained=True)
        self._ignore, self._overrides = arguments.layer_rules(given["ignore"], given["overrides"], self._recipe)
        _refuse_whole_model_steps(self._recipe)
        self._samples: list[Sample] | None = None
        self.rewrites = Rewrites()
        self.repacked: dict[torch.device, Repacked] = {}

    def machine(self, device: torch.device) -> Machine:
        self.repacked.setdefault(device, WeakKeyDictionary())
        return arguments.machine_for(device, self._given["kernels"], self._given["exact_activations"])

    def recipe(self, layers: Sequence[str], is_whole: bool, device: torch.device, report: Report) -> Recipe:
        """Where `layers` are only those of one graph, a pattern that matches none may be meant for another."""
        ignore, overrides = self._ignore, self._overrides
        if not is_whole:
            idle = [pattern for pattern in (*ignore, *overrides) if not select(pattern, layers)]
            for pattern in idle:
                report.skip(f"the pattern {pattern!r}", "it matches no layer of one of the compiled function's graphs")
            ignore = tuple(pattern for pattern in ignore if pattern not in idle)
            overrides = {pattern: scheme for pattern, scheme in overrides.items() if pattern not in idle}
        return replace(self._recipe, exceptions=exceptions(layers, ignore, overrides), device=device)

    def samples(self, model: nn.Module) -> list[Sample]:
        """Read once, since the source may be a generator."""
        if self._samples is None:
            is_given = self._given["tokenizer"] is not None
            tokenizer = self._given["tokenizer"] if is_given else tokenizer_of(model)
            columns = arguments.strings("calibration_column", self._given["calibration_column"])
            context = tokenizer, model, assets_of(model, tokenizer, is_given=is_given).processor, columns
            self._samples = [] if self.writes_text else read_samples(self._given["calibration"], *context)
        return self._samples
