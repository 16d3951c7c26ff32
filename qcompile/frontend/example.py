"""The call that a model is captured on: the caller's, a calibration sample, or one made up from its config."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.calibration.samples import Sample
from qcompile.errors import QCompileError
from qcompile.frontend.calls import forward_parameters, is_language_model, named_arguments, on_example, positional_names
from qcompile.frontend.capture import Captured, CaptureError
from qcompile.frontend.proof.language import proved_language_model
from qcompile.frontend.proof.modules import proved_module
from qcompile.frontend.proof.short import briefly_proved
from qcompile.frontend.state import device_of, evaluating, float_type
from qcompile.ir.language import TOKEN_INPUTS, Positions
from qcompile.ir.signature import flatten
from qcompile.system.libraries import is_diffusers_model

_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}  # what transformers takes them for when they are left out
_BATCH, _LENGTH = 2, 8


@dataclass(frozen=True, eq=False)
class Call:
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    is_made_up: bool = False

    @property
    def is_unknown(self) -> bool:
        """Whether there is no example at all. The model's layers are then found one by one."""
        return self.is_made_up and not self.kwargs


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def example_for(model: nn.Module, given: Mapping[str, Any], samples: Sequence[Sample]) -> Call | None:
    """Choose the call to capture. It is `None` for a causal language model, which is captured on tokens."""
    args, kwargs, dynamic_shapes = given["example_inputs"], given["example_kwargs"], given["dynamic_shapes"]
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = None, args
    args = (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, tuple | list | None) or not isinstance(kwargs, Mapping | None):
        raise QCompileError("example_inputs is a tuple of one call's arguments, and example_kwargs a dict of them.")
    if is_language_model(model) and {*TOKEN_INPUTS, "use_cache"}.issuperset(kwargs or ()) and dynamic_shapes is None:
        return None
    generates, made_up = getattr(model, "can_generate", bool)(), _made_up_inputs(model)
    if made_up and not args and kwargs and not flatten(kwargs, skip_objects=True)[1]:  # only switches are given
        made_up |= kwargs
    elif args is not None or kwargs is not None:
        return _completed(model, Call(args or (), dict(kwargs or {}), dynamic_shapes))
    is_text = samples and len(samples[0].args) < 2 and made_up.keys() >= {"input_ids", *samples[0].kwargs}
    failure = None
    if made_up and (not samples or (is_text and samples[0].tensors()[0].ndim <= 2 and dynamic_shapes is None)):
        call = Call((), made_up, dynamic_shapes, is_made_up=True)
        if _needs_decoder_input(model, call, generates):
            call = _with_decoder_input(model, call)
        if (failure := _failure(model, call)) is None:
            return call
    if samples:
        first, named = samples[0].call_of(model)
        return _completed(model, Call(first, {**named, **(kwargs or {})}, dynamic_shapes), generates)
    if is_diffusers_model(model):
        return Call(is_made_up=True)
    tried = f", and the inputs that it made up do not suit this one ({failure!s:.200})" if failure else ""
    raise QCompileError(
        f"qcompile must see the model called once{tried}. Pass example_inputs=(x, ...), or calibration."
    )


def _completed(model: nn.Module, call: Call, generates: bool = False) -> Call:
    if is_diffusers_model(model):
        return _with_float_timestep(model, call)
    if not _needs_decoder_input(model, call, generates):
        return call
    if failure := _failure(model, completed := _with_decoder_input(model, call)):
        raise QCompileError(
            f"The model fails on the example, with the decoder_input_ids that qcompile made up: {failure!s:.200}. Pass "
            "example_kwargs that it accepts, with the decoder's inputs among them."
        ) from failure
    return completed


def _with_float_timestep(model: nn.Module, call: Call) -> Call:
    """Make a single time step a float tensor, so that one graph serves every step of every scheduler."""
    named = named_arguments(model, call.args, call.kwargs)
    step = named.get("timestep")
    if not (isinstance(step, int | float) or (isinstance(step, Tensor) and not step.ndim)):
        return call
    named["timestep"] = torch.as_tensor(step, dtype=torch.float32, device=device_of(model))
    args = tuple(map(named.pop, positional_names(model, len(call.args))[: len(call.args)]))
    return call if _failure(model, changed := replace(call, args=args, kwargs=named)) else changed


def _needs_decoder_input(model: nn.Module, call: Call, generates: bool) -> bool:
    """Whether `decoder_input_ids` must be made up. Some decoders derive them from the encoder's inputs."""
    named = named_arguments(model, call.args, call.kwargs)
    is_lacking = lacks_decoder_input(model, named) and isinstance(next(iter(named.values()), None), Tensor)
    return is_lacking and (generates or _failure(model, call) is not None)


def _with_decoder_input(model: nn.Module, call: Call) -> Call:
    first = next(iter((*call.args, *call.kwargs.values())))
    ids = _random_ids(model, len(first), _LENGTH - 3).to(first.device)
    return replace(call, kwargs={**call.kwargs, "decoder_input_ids": ids})


def lacks_decoder_input(model: Any, named: Mapping[str, Any]) -> bool:
    if not (is_encoder_decoder(model) and "decoder_input_ids" in forward_parameters(model)):
        return False
    return all(named.get(name) is None for name in ("decoder_input_ids", "decoder_inputs_embeds", "labels"))


@torch.no_grad()
def _failure(model: nn.Module, call: Call) -> BaseException | None:
    try:
        with evaluating(model), on_example({}):
            model(*call.args, **call.kwargs)
    except QCompileError as error:
        return error.__cause__ or error
    return None


def _random_ids(model: Any, batch: int, length: int) -> Tensor:
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", 2)
    return torch.randint(vocabulary, (batch, length), generator=torch.Generator().manual_seed(length))


def _made_up_inputs(model: Any) -> dict[str, Tensor]:
    """Random arguments for a transformers model of text, images or sound. Empty for any other model."""
    name, config = getattr(model, "main_input_name", None), getattr(model, "config", None)
    shape: tuple[int, ...]
    if name == "input_ids" and hasattr(config, "get_text_config"):
        ids, accepted = _random_ids(model, _BATCH, _LENGTH), forward_parameters(model)
        others = ["attention_mask", *["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 0)]
        named = {name: ids} | {x: torch.full_like(ids, _DEFAULTS[x]) for x in others if x in accepted}
        return {key: x.to(model.device) for key, x in named.items()}
    if name == "pixel_values" and hasattr(config, "num_channels"):
        size = getattr(config, "image_size", 224)
        shape = (config.num_channels, *((size, size) if isinstance(size, int) else size))  # type: ignore[union-attr]
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)  # type: ignore[union-attr]
    elif name == "input_values":
        shape = (16000,)
    else:
        return {}
    values = torch.randn(_BATCH, *shape, generator=torch.Generator().manual_seed(0))
    return {name: values.to(model.device, float_type(model))}


def capture_and_prove(model: nn.Module, call: Call | None, *, is_dry: bool = False) -> Captured:
    """Capture and prove a causal language model, or any other model on its `call`."""
    if call is None:
        return briefly_proved(model) if is_dry else proved_language_model(model)
    if call.is_unknown:
        raise CaptureError("There is no example to capture. Pass example_inputs, or calibration.")
    if call.is_made_up and (fuller := _with_positions(model, call) or _with_sound_mask(model, call)):
        with suppress(CaptureError):  # then that is no input, and the graph has the model's own default
            captured = proved_module(model, (), fuller)
            if not any(name in gap for gap in captured.gaps for name in ("no position_ids", "no attention_mask")):
                return captured
    return proved_module(model, call.args, call.kwargs, call.dynamic_shapes)


def _with_sound_mask(model: nn.Module, call: Call) -> dict[str, Any] | None:
    sound, is_taken = call.kwargs.get("input_values"), "attention_mask" in forward_parameters(model)
    if sound is None or not is_taken or call.dynamic_shapes is not None or is_encoder_decoder(model):
        return None
    masked = {**call.kwargs, "attention_mask": torch.ones_like(sound, dtype=torch.int64)}
    return None if _failure(model, Call((), masked)) else masked


def _with_positions(model: nn.Module, call: Call) -> dict[str, Any] | None:
    ids, is_taken = call.kwargs.get("input_ids"), "position_ids" in forward_parameters(model)
    if ids is None or not is_taken or call.dynamic_shapes is not None or is_encoder_decoder(model):
        return None
    positioned = {**call.kwargs, "position_ids": Positions().of(ids, None)}
    positioned = {name: positioned[name] for name in TOKEN_INPUTS if name in positioned} | positioned  # those first
    return None if _failure(model, Call((), positioned)) else positioned
