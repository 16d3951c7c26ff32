"""`past_key_values`: a batch's states, with the text that they stand for.

The text makes the cache safe to reuse. A call is compared with it, and whatever the states lack is run again: after a
crop that a window or a recurrence cannot undo, after a change of adapters, or where the caller has edited the text.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, StaticCache

from qcompile.errors import NotCapturedError, QCompileError
from qcompile.runtime.batch import Batch, PicturesRead
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.session import LEAST_UNSAVED, SAVED_BEFORE_END, Tokens

_MOST_PARTS = 256


class KVCache(Cache):
    """The cache of a compiled model. It has transformers' methods for cropping, copying and reordering."""

    def __init__(self, text: Tokens | None = None) -> None:
        super().__init__(layers=[])
        self._parts = [] if text is None else [text.map(torch.clone)]  # [B, L] each. They may go on past `_length`
        self._length = 0 if text is None else text.ids.shape[1]
        self._batch: Batch | None = None  # the states of a beginning of the text
        self._decoder: weakref.ref[Decoder] | None = None  # which computed them
        self.pictures: PicturesRead | None = None
        self.assistant: Any = None  # what an assistant model has read, as an `AssistantCache`

    @classmethod
    def require(cls, given: object) -> None:
        """Refuse what is neither one of these, nor an empty cache of transformers."""
        if not isinstance(given, cls) and not (type(given) in (DynamicCache, StaticCache) and _is_empty(given)):
            raise NotCapturedError(
                f"This model did not fill the {type(given).__name__} in 'past_key_values', and its own keys lie in "
                "another basis. Pass the cache that it returned, an empty DynamicCache, or None."
            )

    @classmethod
    def of(cls, given: Any) -> Self:
        """A new cache for `None`. An empty cache of transformers becomes one, since its owner expects it to fill."""
        if given is None:
            return cls()
        cls.require(given)
        if not isinstance(given, cls):
            given.__class__ = cls
            given.reset()
        return given

    @property
    def text(self) -> Tokens:
        """The tokens `[B, length]`, on the host. There must be some."""
        return self._all_text().cut(0, self._length)

    @property
    def batch(self) -> Batch:
        """The states, after `resume` or `take_over`."""
        assert self._batch is not None
        return self._batch

    def _all_text(self) -> Tokens:
        self._parts = [Tokens.joined([part.map(Tensor.cpu) for part in self._parts])]
        return self._parts[0]

    def shared_length(self, text: Tokens) -> int:
        """Count the first slots in which all rows of `text` are the cache's. `text` may repeat each row."""
        if self.batch_size < 1 or len(text.ids) % self.batch_size:
            return 0
        length = min((own := self._all_text()).ids.shape[1], text.ids.shape[1])
        own = own.cut(0, length).map(lambda x: x[:, None])
        text = text.cut(0, length).map(lambda x: x.unflatten(0, (self.batch_size, -1)))
        is_same = (own.mask == text.mask) & (~text.mask | (own.ids == text.ids) & (own.positions == text.positions))
        return int(is_same.flatten(0, 1).all(0).cumprod(0).sum())

    def keeps_pictures(self, decoder: Decoder, text: Tokens, capacity: int, keep: int = 1) -> bool:
        """Whether the states hold a prompt with pictures, from which `resume` can go on with these arguments."""
        if not (self.pictures and self._batch and self._decoder and self._decoder() is decoder):
            return False
        if min(capacity, decoder.limits.context or capacity) + int(self.pictures.shift.max()) > decoder.end_position:
            return False
        shared, session = min(self.shared_length(text), text.ids.shape[1] - keep), self._batch.session
        return all(session.resumable(x, shared) >= self.pictures.length for x in self._batch.sequences)

    def resume(self, decoder: Decoder, text: Tokens, capacity: int, keep: int = 1) -> Tensor:
        """Make this the cache of `text [B, T]`, which is on the host. Gives the last `keep` logits, `[B * keep, V]`."""
        (size, length), shared = text.ids.shape, self.shared_length(text)
        if self.pictures and not self.keeps_pictures(decoder, text, capacity, keep):
            raise QCompileError(
                f"The first {self.pictures.length} tokens in past_key_values were a prompt with pictures or sound, and "
                "this call would have to run some of those again. Pass the pictures or the sound again too, or reset "
                "the cache."
            )
        if self._batch is None or self._decoder is None or self._decoder() is not decoder or not shared:
            self._batch = None  # which frees its memory first
            self._batch, self._decoder = decoder.open(size, capacity), weakref.ref(decoder)
        elif len(self._batch.sequences) != size:
            self.batch_repeat_interleave(size // self.batch_size)
        batch, floor = self._batch, self.pictures.length if self.pictures else 0
        # A token that is run alone reads a rounded cache in another way. So of a prompt, at least two are run.
        batch.go_back(min(shared, length - keep if shared < length else max(floor, length - max(keep, 2))))
        if capacity > length:
            batch.require_room(size, capacity)
        self._parts, self._length = [text.map(torch.clone)], min(self._length, shared)  # a call that fails adds nothing
        saved = max((x.length for x in batch.sequences[0].saved), default=0)
        point = max(batch.length, length - max(keep, SAVED_BEFORE_END))
        if batch.session.forgets and point - saved >= LEAST_UNSAVED:
            if point > batch.length:
                self._run(text.cut(batch.length, point), 0, text)
            batch.save()
        logits, self._length = self._run(text.cut(batch.length), keep, text), length
        return logits

    def take_over(self, decoder: Decoder, batch: Batch, text: Tokens, pictures: PicturesRead) -> None:
        """Start again from a `batch` whose `text` the own code has run."""
        batch.save()
        self._batch, self._decoder, self.pictures = batch, weakref.ref(decoder), pictures
        self._parts, self._length = [text], batch.length

    def advance(self, step: Callable[[Tensor, Tensor], Tensor], ids: Tensor, positions: Tensor) -> Tensor:
        """Add a token that `generate` has chosen. `step` advances the `batch`."""
        shift = self.pictures.shift if self.pictures else 0
        self._parts.append(Tokens(ids.clone(), positions - shift))
        if len(self._parts) > _MOST_PARTS:  # joined where they are, since a copy to the host would wait
            self._parts[1:] = [Tokens.joined(self._parts[1:])]
        logits = step(ids, positions)
        self._length += 1
        return logits

    def _run(self, new: Tokens, keep: int, text: Tokens) -> Tensor:
        assert self._batch is not None
        shift = self.pictures.shift if self.pictures else 0
        return self._batch.advance(new.ids, new.positions + shift, new.real, keep, int(text.positions.max()))

    # transformers' interface:

    def __bool__(self) -> bool:
        """Loops ask `if past_key_values`, which would count the layers that this cache does not show."""
        return self._length > 0

    is_initialized = property(__bool__)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    @property
    def batch_size(self) -> int:
        return len(self._parts[0].ids) if self._parts else -1

    def crop(self, length: int) -> None:
        """Keep the first `length` tokens. A negative number drops that many from the end, and 0 changes nothing."""
        self._length = int(min(length, self._length) if length > 0 else self._length + length)
        if self._length <= 0:
            self.reset()

    def reset(self) -> None:
        self.__dict__ = KVCache().__dict__

    def batch_select_indices(self, indices: Any) -> None:
        if not self._parts:
            return
        rows = torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()]
        self._parts = [self._all_text().map(lambda x: x[rows])]
        self._batch = self._batch and self._batch.forked(rows.tolist())
        self.pictures = self.pictures and self.pictures._replace(shift=self.pictures.shift[rows])

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(0, self.batch_size), device="cpu").repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """The copy shares the full pages, and has a session of its own, so that another thread can use it."""
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__ | {"_parts": list(self._parts), "_batch": None}
        if self._batch and self._decoder and (decoder := self._decoder()):
            twin._batch = self._batch.forked(range(self.batch_size))
            twin._batch.session = decoder.session(1)
        return twin

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the text alone, and the next call runs that again."""
        states = dict.fromkeys(("_batch", "_decoder", "assistant"))
        return vars(self) | states | {"_parts": self._parts and [self._all_text()]}

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise QCompileError(
            "past_key_values is the cache of a compiled graph, which a model's own code cannot read. Leave it out, and "
            "pass the whole text."
        )

    get_mask_sizes = has_previous_state = update

    def __repr__(self) -> str:
        return f"KVCache(batch={max(0, self.batch_size)}, length={self._length})"


def _is_empty(cache: Any) -> bool:
    try:
        return not cache.get_seq_length()
    except ValueError:  # it has only recurrent layers
        return not cache.has_previous_state()
