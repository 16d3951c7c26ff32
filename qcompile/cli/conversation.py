"""The turns of `qcompile chat` so far, and their KV cache."""

import importlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qcompile.calibration.chats import Message, text_part
from qcompile.cli.timing import TextStream
from qcompile.errors import QCompileError
from qcompile.model import CompiledModel
from qcompile.runtime.past import cache_among, cache_name, is_ours
from qcompile.serve.prompts import ChatPrompt, Prompter
from qcompile.serve.replies import Delta, ReplyReader
from qcompile.system.progress import note


class Conversation:
    """`opening` has the messages that are never dropped, and `options` are `generate`'s."""

    def __init__(
        self,
        model: CompiledModel,
        prompter: Prompter,
        opening: list[Message],
        options: Mapping[str, Any],
        context: int | None,
        max_new_tokens: int,
    ) -> None:
        self.prompter, self._model, self._opening = prompter, model, opening
        self._context, self._max_new_tokens = context, max_new_tokens
        self._stop_ids = prompter.stop_ids(model.generation_defaults().get("eos_token_id"))
        self._options = {**options, "eos_token_id": self._stop_ids or None, "return_dict_in_generate": True}
        self._rereads = self._has_warned = False
        # The cache between turns is one of transformers' classes, so that is imported while the user types.
        self._importing = threading.Thread(target=importlib.import_module, args=["qcompile.runtime.kv_cache"])
        self._importing.start()
        self.reset()

    def reset(self) -> None:
        self._turns: list[Message] = []  # the user's and the assistant's, in pairs
        self._cache: Any = None

    def answer(
        self, text: str, pictures: list[Any], write: Callable[[Delta], None], is_interrupted: Callable[[], bool]
    ) -> str | None:
        """Answer a message, and keep both. Gives a remark if the answer was cut short."""
        self._importing.join()
        parts = [*({"type": "image", "image": picture} for picture in pictures), text_part(text)]
        turns, prompt = self._fitted([*self._turns, {"role": "user", "content": parts if pictures else text}])
        limit = min(self._max_new_tokens, self._context - len(prompt.ids)) if self._context else self._max_new_tokens
        reader, reply = ReplyReader(self.prompter.tokenizer, prompt, stop_ids=self._stop_ids), Delta()

        def keep(delta: Delta) -> None:
            nonlocal reply
            reply += delta
            write(delta)

        if self._rereads and not self._has_warned:
            self._has_warned = True
            note("warning: this model generates with its own code, so each turn reads the whole conversation again.")
        ids = torch.tensor([prompt.ids])
        cache, self._cache = self._cache, None  # a failure may leave it in any state
        result = self._model.generate(
            **prompt.media,
            **self._options,
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            **{cache_name(): cache},
            streamer=TextStream(reader, keep),
            stopping_criteria=[lambda ids, *_, **__: torch.full([1], is_interrupted(), device=ids.device)],
        )
        self._rereads = not is_ours(cache := cache_among(result))  # another cache is not compared with the next prompt
        self._cache = None if self._rereads else cache
        thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        self._turns = [*turns, {"role": "assistant", "content": reply.content, **thought}]
        if reader.is_stopped:
            return None
        if is_interrupted():
            return "Stopped."
        cause = "the limit of -n" if limit == self._max_new_tokens else "the end of the context"
        return f"The answer stopped after {limit} tokens, at {cause}."

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], ChatPrompt]:
        """Drop the oldest turns if the answer has no room. Half the context is freed, since all is then read again."""
        prompt, context, dropped = self.prompter.chat(self._opening + turns), self._context, 0
        if context is None or len(prompt.ids) + min(self._max_new_tokens, context // 4) <= context:
            return turns, prompt
        while len(turns) > 1 and len(prompt.ids) > context // 2:
            turns, dropped = turns[2:], dropped + 1
            prompt = self.prompter.chat(self._opening + turns)
        if len(prompt.ids) >= context:
            raise QCompileError(
                f"This message makes a prompt of {len(prompt.ids)} tokens, which leaves no room in the model's context "
                f"of {context}. Shorten it."
            )
        if dropped:
            self._cache = None
            oldest = "turn is" if dropped == 1 else f"{dropped} turns are"
            note(f"The context of {context} tokens is full, so the oldest {oldest} forgotten.")
        return turns, prompt
