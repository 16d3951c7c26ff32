"""How a call of a causal language model maps to its graph, `(input_ids, attention_mask, position_ids) -> logits`.

Models differ in what they make of an argument that is left out. Capture finds each model's convention by running it.
"""

import re
import sys
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Self

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.errors import NotCapturedError, QCompileError

MEDIA = re.compile(r"\w*(pixel_values|input_features|input_values|_patches)\w*")  # as processors name them
TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")


# The structs and `Documents` are written to artifacts as they are, so a rename changes the format.
class Positions(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a model counts positions when it is given none."""

    skips_padding: bool = False  # they count only the tokens that the mask shows
    padding_id: int | None = None  # as in RoBERTa: they skip this token, and start at `padding_id + 1`

    def of(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        if self.padding_id is not None:
            return (real := ids != self.padding_id).cumsum(-1) * real + self.padding_id
        counted = mask != 0 if self.skips_padding and mask is not None else torch.ones_like(ids)
        return counted.cumsum(-1).sub(1).clamp(min=0)


class Documents(Enum):
    """What a model does with no mask, where positions jump or start again as they do between packed documents."""

    JOINED = "joined"  # each token sees all earlier ones
    APART = "apart"  # it sees only its own document
    APART_WITHOUT_CACHE = "apart_without_cache"  # the same, but only under `use_cache=False`


class TokenTypes(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a model does with `token_type_ids`, which its graph does not take."""

    lookup: int | None = None  # which of the graph's lookups reads them, in order; `None` if the model ignores them
    is_added: bool = False  # their rows are added to that lookup's own, as in GPT-2, and do not replace them


class EncoderDecoder(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Says that the calls which an encoder-decoder's `generate` makes give what its graph gives."""

    encoder_ignores: tuple[str, ...] = ()  # the tensor arguments that the encoder takes and never reads
    decoder_ignores: tuple[str, ...] = ()  # likewise for `forward`, when it is given the encoder's result
    hides_padding: bool = False  # a mask on the decoder's tokens hides keys, and moves no position
    takes_positions: bool = False  # positions for those tokens replace the graph's own


class Case(Enum):
    """The kinds of call that a graph may not support. Artifacts store the names, and messages show the values."""

    FORWARD = "a direct call"
    NO_MASK = "a call with no attention_mask"
    NO_POSITIONS = "a call with no position_ids"
    LABELS = "a call with labels"
    EXTRAS = "the results that the config asks for besides the logits"


@dataclass(frozen=True)
class LanguageModel:
    """A causal language model's limits, and its conventions for positions and labels."""

    vocabulary: int  # the number of token ids
    context: int | None
    positions: Positions = field(default_factory=Positions)
    label_shift: int = 1  # the logits at position `i` are scored against label `i + label_shift`
    longest_text: int | None = None  # the length up to which `generate` matches the model's own; it may be 0
    uncaptured: frozenset[Case] = frozenset()
    zero_inputs: tuple[str, ...] = ()  # arguments that the graph lacks, and that say nothing if they are all zeros
    counts_padding: bool = False  # in `generate`, where a token's position is then its column in the batch

    def without_zeros(self, named: dict[str, Any]) -> dict[str, Any]:
        """Drop such arguments, which a processor returns for text alone, and those that are `None`."""
        given = {name: named[name] for name in self.zero_inputs if name in named}
        zeros = [name for name, x in given.items() if x is None or (isinstance(x, Tensor) and not x.any())]
        return {name: x for name, x in named.items() if name not in zeros}

    def for_pictures(self) -> Self:
        """The limits of a prompt that the model's own code runs: a picture's tokens may lie outside the table."""
        return replace(self, vocabulary=sys.maxsize)

    def check_ids(self, ids: Tensor) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self.vocabulary)]):
            raise QCompileError(
                f"The token id {int(outside[0])} is outside the model's vocabulary, 0 to {self.vocabulary - 1}. "
                "Tokenize with the model's own tokenizer."
            )

    def require(self, case: Case) -> None:
        if case in self.uncaptured:
            raise NotCapturedError(f"The model's graph does not give the original's result for {case.value}.")

    def inputs(self, ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[Tensor]:
        """The graph's three inputs. A missing mask or missing positions get the model's own defaults."""
        self.require(Case.FORWARD)
        if mask is None:
            self.require(Case.NO_MASK)
        if positions is None:
            self.require(Case.NO_POSITIONS)
            positions = self.positions.of(ids, mask if mask is not None and mask.shape == ids.shape else None)
        positions = positions.expand_as(ids) if positions.shape == ids[:1].shape else positions
        return [ids, torch.ones_like(ids) if mask is None else (mask != 0).long(), positions]

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        scored, targets = logits[:, : logits.shape[1] - self.label_shift], labels[:, self.label_shift :]
        return F.cross_entropy(scored.flatten(0, 1).float(), targets.flatten().to(logits.device, torch.int64))
