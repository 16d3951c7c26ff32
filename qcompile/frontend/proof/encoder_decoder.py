"""The proof for an encoder-decoder's `generate`: its encoder alone, and then its decoder a few tokens at a time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from qcompile.frontend.calls import forward_parameters, has_custom_generate
from qcompile.frontend.proof.arguments import WasRead, passing, unreadable
from qcompile.frontend.proof.comparison import Comparison
from qcompile.frontend.proof.conventions import padding_id_of
from qcompile.ir.encoder_decoder import (
    ENCODED,
    ENCODER_MASK,
    LOGITS,
    TOKEN_MASK,
    TOKEN_POSITIONS,
    TOKENS,
    hide_padding,
    take_positions,
)
from qcompile.ir.language import EncoderDecoder, Positions
from qcompile.ir.program import type_of

_SETTINGS = ("decoder_", "output_", "encoder_outputs", "past_key_values", "use_cache", "return_dict", "labels")


def proved_encoder_decoder(comparison: Comparison, inputs: Sequence[Tensor]) -> EncoderDecoder | None:
    """Compare the graph with the calls that `generate` makes, on `inputs`. `None` if they differ, or it makes none."""
    model: Any = comparison.model
    signature = comparison.program.signature
    named = {spec.name: x for spec, x in zip(signature.inputs, inputs, strict=True)}
    generates = hasattr(model, "get_encoder") and getattr(model, "can_generate", bool)()
    is_flat = set(named) <= set(signature.arguments.keys) and {LOGITS, ENCODED} <= set(signature.result.tensor_keys)
    if not (generates and is_flat and TOKENS in named and named[TOKENS].ndim == 2) or has_custom_generate(model):
        return None
    named[TOKENS] = named[TOKENS].where(named[TOKENS] != (pad := padding_id_of(model) or 0), int(pad == 0))
    return _Trials(comparison, named).run()


class _Trials:
    def __init__(self, comparison: Comparison, tensors: Mapping[str, Tensor]) -> None:
        self._comparison, self._tensors, self._signature = comparison, tensors, comparison.program.signature
        self._model: Any = comparison.model
        self._arguments = self._signature.arguments.fill(iter(tensors.values()))

    def run(self) -> EncoderDecoder | None:
        for ignored in [()] if ENCODER_MASK in self._tensors else [(ENCODER_MASK,), ()]:
            if (encoded := self._expect(self._encode, ignored)) is not None:
                break
        else:
            return None
        mask = torch.ones_like(self._tensors[TOKENS])
        mask[0, : mask.shape[1] // 2] = 0
        padded = {TOKEN_MASK: mask}
        if not self._agrees(encoded, {}):
            return None
        hides_padding = self._agrees(encoded, padded)
        shifted = padded | {TOKEN_POSITIONS: Positions(skips_padding=True).of(mask, mask)}
        takes_positions = TOKEN_POSITIONS in forward_parameters(self._model) and self._agrees(encoded, shifted)
        return EncoderDecoder(ignored, self._ignored_by_decoder(encoded), hides_padding, takes_positions)

    def _expect(self, function: Callable[..., Tensor], *args: Any) -> Tensor | None:
        with suppress(WasRead):
            return self._comparison.expect(function, *args)
        return None

    def _encode(self, unread: Sequence[str]) -> Tensor:
        given = {name: x for name, x in self._arguments.items() if not name.startswith(_SETTINGS)}
        return self._model.get_encoder()(**given | unreadable(unread), return_dict=True).last_hidden_state

    def _decode(self, encoded: Tensor, more: Mapping[str, Tensor], unread: Sequence[str] = ()) -> Tensor:
        """The logits of a prompt and then of single tokens, from the model's cache. `more` has a value for each."""
        from transformers.modeling_outputs import BaseModelOutput

        given = {name: x for name, x in self._arguments.items() if name == ENCODER_MASK or name not in self._tensors}
        given |= {"encoder_outputs": BaseModelOutput(encoded), "use_cache": True, "return_dict": True}
        text, start, logits = {TOKENS: self._tensors[TOKENS], **more}, 0, []
        for end in range(max(1, text[TOKENS].shape[1] - 2), text[TOKENS].shape[1] + 1):
            new = {name: x[:, 0 if name == TOKEN_MASK else start : end] for name, x in text.items()}
            result = self._model(**given | new | unreadable(unread))
            given["past_key_values"], start = result.past_key_values, end
            logits.append(result.logits)
        return torch.cat(logits, 1)

    def _agrees(self, encoded: Tensor, more: Mapping[str, Tensor]) -> bool:
        def variant(graph: fx.Graph) -> None:
            inputs = dict(zip(self._tensors, graph.find_nodes(op="placeholder"), strict=True))
            for name in more:
                with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                    (added := graph.placeholder(name)).meta["type"] = type_of(inputs[TOKENS])
                (hide_padding if name == TOKEN_MASK else take_positions)(graph, inputs[TOKENS], added)

        if (logits := self._expect(self._decode, encoded, more)) is None:
            return False
        real = more.get(TOKEN_MASK, torch.ones_like(self._tensors[TOKENS]))
        inputs = [real.to(x.dtype) if name == TOKEN_MASK else x for name, x in self._tensors.items()]
        if (outputs := self._comparison.run([*inputs, *more.values()], variant)) is None:
            return False
        results, real = dict(zip(self._signature.result.tensor_keys, outputs, strict=True)), real.bool().cpu()
        if not results[LOGITS].shape[:2] == logits.shape[:2] == real.shape:
            return False
        return self._comparison.agree([results[LOGITS][real], results[ENCODED]], [logits[real], encoded])

    def _ignored_by_decoder(self, encoded: Tensor) -> tuple[str, ...]:
        """Which of the encoder's arguments have no effect. `generate` passes them on to each call."""
        expected = self._expect(self._decode, encoded, {})

        def are_ignored(names: Sequence[str]) -> bool:
            logits = self._expect(self._decode, encoded, {}, names)
            return logits is not None and expected is not None and self._comparison.agree([logits], [expected])

        parameters = forward_parameters(self._model).items()
        names = [name for name, x in parameters if x.default is None and not name.startswith(_SETTINGS)]
        return tuple(passing([x for x in names if x != ENCODER_MASK or x not in self._tensors], are_ignored))
