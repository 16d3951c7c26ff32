"""A causal model with one choice of adapters, as a server runs it: through its graph, or else through its own code."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.frontend.calls import call_on_tokens
from qcompile.ir.language import TOKEN_INPUTS
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.engine import Engine
from qcompile.runtime.own_code.cache_map import NoHandoverError
from qcompile.runtime.own_code.handover import Handover
from qcompile.runtime.own_code.runner import OwnCode
from qcompile.runtime.prompt import Prompt, RunPrompt
from qcompile.runtime.text_sessions import UncachedSession


class Served:
    """Raises `QCompileError` unless the model is a causal language model."""

    def __init__(self, engine: Engine | None, own: OwnCode | None, dtype: torch.dtype, device: torch.device) -> None:
        self._own, self._dtype, self._handover = own, dtype, None
        limits = engine.signature.language_model if engine else None
        if engine and limits and limits.longest_text != 0 and (own is None or own.matches_graph()):
            self.decoder = engine.decoder
            self._handover = Handover(own, self.decoder) if own and own.has_code else None
        elif own and own.has_code and (limits := own.stored.language_model or limits):
            own.slowed.warn(
                "the KV cache", "the model is not one graph, so the server runs the whole text for each token"
            )
            limits = replace(limits, longest_text=None)
            self.decoder = Decoder(limits, device, lambda _: UncachedSession(self._own_logits, device))
        else:
            raise QCompileError("Only a causal language model can be served for generation.")

    def _own_logits(self, *tokens: Tensor) -> Tensor:
        assert self._own is not None
        model, named = self._own.model, dict(zip(TOKEN_INPUTS, tokens, strict=True))
        return self._own.run(lambda **inputs: call_on_tokens(model, inputs).logits, named, self._dtype)

    @property
    def end_position(self) -> int:
        """The first position that a text with pictures cannot reach."""
        return self._handover.decoder.end_position if self._handover else 0

    def read_pictures(self, prompt: Prompt, inputs: Mapping[str, Any]) -> RunPrompt:
        """Run a prompt on the own code, with the processor's other `inputs`."""
        try:
            if self._handover is None:
                raise NoHandoverError("it has no graph for text, or no code of its own for pictures")
            return self._handover.run_prompt(prompt, prompt.ids.shape[1] + 1, inputs, self._dtype)
        except NoHandoverError as error:
            raise QCompileError(f"This model cannot be served with pictures: {error}.") from error
