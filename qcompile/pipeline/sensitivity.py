"""Measure each layer's `Sensitivity`, by a few backward passes through the original graph or the model's own code."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from qcompile.algorithms.allocation import Sensitivity
from qcompile.calibration.batch import Batch
from qcompile.calibration.split import probing_split
from qcompile.frontend.calls import named_arguments
from qcompile.frontend.example import Call
from qcompile.frontend.own_code.copies import eager_mode, filled_copy
from qcompile.frontend.own_code.usage import copied
from qcompile.frontend.state import tensors_of
from qcompile.ir.interpreter import Placement, run_with_gradients, same_draws
from qcompile.ir.nodes import layer_name, layers_of, set_operand, weight_of
from qcompile.ir.ops import EMBEDDINGS
from qcompile.ir.program import Constant, Program, constant_of
from qcompile.metrics import has_logits, scored_outputs
from qcompile.system.progress import track
from qcompile.system.torch_private import base_of, tree_map_only

PASSES = 6
_MOST_TOKENS, _FEWEST_TOKENS = 512, 64  # in one pass
_ACTIVATION_BYTES = 1 << 30  # that a pass should keep
_KEPT_BYTES = 10  # for each input and output of a layer, and each token


def tokens_and_bytes(programs: Sequence[Program]) -> tuple[int, int]:
    """The tokens of one backward pass, and about how many bytes of activations it keeps."""
    linears = [x for program in programs for x in layers_of(program) if _is_product(x)]
    each = max(1, _KEPT_BYTES * sum(sum(constant_of(weight_of(x)).type.shape[-2:]) for x in linears))
    tokens = min(max(_ACTIVATION_BYTES // each, _FEWEST_TOKENS), _MOST_TOKENS)
    return tokens, tokens * each


class Probes:
    """Collects the sensitivities of some layers, by name. `tables` are those among them that have a row a token."""

    def __init__(self, model: nn.Module, names: Collection[str], tables: Collection[str], seed: int) -> None:
        self.found: dict[str, Sensitivity] = {}
        self._model, self._names, self._tables = model, names, tables
        self._generator, self._is_first = torch.Generator().manual_seed(seed), True

    @torch.enable_grad()
    def through_graph(self, program: Program, batches: Sequence[Batch], device: torch.device) -> None:
        """Each weight is in memory only while it is in use: the backward pass loads it again."""
        program, placement, signature = program.copy(), Placement.in_float32(program, device), program.signature
        anchor = torch.zeros((), requires_grad=True)
        for layer in (x for x in layers_of(program) if layer_name(x) in self._names):
            weight = constant_of(node := weight_of(layer))
            load = functools.partial(lambda weight: placement(weight.load()).detach(), weight)
            record = self._recorder(layer, load)
            probed = replace(weight, load=functools.partial(_Probe.apply, anchor, load, record))
            set_operand(layer, layer.args.index(node), probed)
        keys, logits = signature.result.tensor_keys, 0 if signature.language_model else None
        if logits is None and has_logits(self._model) and "logits" in keys:
            logits = keys.index("logits")
        for batch in self._passes(probing_split(batches, signature, PASSES, tokens_and_bytes([program])[0]), device):
            with torch.autograd.graph.saved_tensors_hooks(_without_weight, _with_weight):
                outputs = run_with_gradients(program, [x.clone() for x in batch.inputs], device)
            outputs = outputs if logits is None else [outputs[logits]]
            if (mask := batch.mask) is not None:
                outputs = [y[mask] if y.shape[:2] == mask.shape else y for y in outputs]
            self._backward(outputs, logits is not None)

    def through_code(
        self,
        template: nn.Module,
        constants: Mapping[str, Constant],
        programs: Sequence[Program],
        calls: Sequence[Call],
        placement: Placement,
    ) -> None:
        """Own code needs real parameters for its gradients, so this holds the whole model in float."""
        with eager_mode():
            values = {x: placement(x.stored()) for x in dict.fromkeys(constants.values())}
            model = filled_copy(template, {name: values[x] for name, x in constants.items()}, placement)
            layers = [x for program in programs for x in layers_of(program) if layer_name(x) in self._names]
            # A tied table has one gradient, which counts as its head's.
            users = {constants.get(weight_of(x).meta["name"]): x for x in sorted(layers, key=_is_product)}
            tensors = tensors_of(model)
            for source, layer in users.items():
                if source:
                    self._hook(tensors[weight_of(layer).meta["name"]], source, layer)
            tokens = tokens_and_bytes(programs)[0]
            spaced = [calls[index * len(calls) // PASSES] for index in range(PASSES)]
            for call in self._passes(spaced, placement.device):
                args, kwargs = tree_map_only(Tensor, placement, copied((call.args, _shortened(call.kwargs, tokens))))
                named = named_arguments(model, args, kwargs)
                with torch.enable_grad():
                    result = model(*args, **kwargs)
                    self._backward(scored_outputs(self._model, named, result), has_logits(self._model))

    def _hook(self, parameter: Tensor, source: Constant, layer: Node) -> None:
        weight = constant_of(weight_of(layer))

        def as_matrix(x: Tensor) -> Tensor:
            is_transposed = weight is source.transposed
            return x.mT if is_transposed else x if weight is source else x.flatten(1)

        def on_gradient(parameter: Tensor) -> None:
            assert parameter.grad is not None
            record(as_matrix(parameter.grad.to_dense()))
            parameter.grad = None

        record = self._recorder(layer, lambda: as_matrix(parameter))
        parameter.requires_grad_().register_post_accumulate_grad_hook(on_gradient)

    def _recorder(self, layer: Node, load: Callable[[], Tensor]) -> Callable[[Tensor], None]:
        name = layer_name(layer)

        def record(gradient: Tensor) -> None:
            if name not in self.found:
                self.found[name] = Sensitivity(load(), centres=name in self._tables, solves=_is_product(layer))
            self.found[name].add(gradient, is_first=self._is_first)

        return record

    def _passes(self, inputs: Sequence[Any], device: torch.device) -> Iterator[Any]:
        with same_draws(device):  # `Sensitivity` draws there
            for each in track(inputs, "Measuring each layer's effect"):
                yield each
                self._is_first = False

    def _backward(self, outputs: Sequence[Tensor], are_logits: bool) -> None:
        """Send back a random gradient whose covariance is the Hessian of the KL, or of the squared error."""
        outputs, gradients = [y for y in outputs if y.requires_grad], []
        for y in outputs:
            if are_logits:
                chances = y.detach().float().softmax(-1).flatten(0, -2).nan_to_num_()
                draws = torch.rand(len(chances), 1, generator=self._generator, device="cpu").to(chances)
                labels = torch.searchsorted(chances.cumsum(1), draws).clamp_(max=y.shape[-1] - 1)
                gradients.append(chances.scatter_add_(1, labels, -torch.ones_like(draws)).view_as(y).to(y))
            else:
                noise = torch.randn(y.shape, generator=self._generator, device="cpu").to(y)
                gradients.append(noise.where(y.isfinite(), 0.0))
        if outputs:
            torch.autograd.backward(outputs, gradients)


def _is_product(layer: Node) -> bool:
    return layer.target not in EMBEDDINGS


def _shortened(kwargs: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """Cut a call of plain text to about `tokens`."""
    tensors = {name: x for name, x in kwargs.items() if isinstance(x, Tensor)}
    if tensors.keys() != {"input_ids", "attention_mask"}:
        return dict(kwargs)
    rows = max(1, tokens // tensors["input_ids"].shape[1])
    return {**kwargs, **{name: x[:rows, :tokens] for name, x in tensors.items()}}


class _Probe(torch.autograd.Function):
    """Loads a weight, and hands its gradient to `record` as soon as it is known."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, load: Callable[[], Tensor], record: Callable[[Tensor], None]) -> Tensor:
        ctx.load, ctx.record = load, record
        return load()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.record(gradient)
        return None, None, None


def _without_weight(saved: Tensor) -> Any:
    """Save a probed weight, or a view of one, as the way to load it."""
    whole = saved if base_of(saved) is None else base_of(saved)
    if (load := getattr(whole.grad_fn, "load", None)) is None:
        return saved.detach()
    return load, saved.shape, saved.stride(), saved.storage_offset() - whole.storage_offset()


def _with_weight(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    load, shape, stride, offset = packed
    return (whole := load()).as_strided(shape, stride, whole.storage_offset() + offset)
