"""`/v1/chat/completions` and `/v1/completions`: from a body to the scheduler's requests, and back."""

import asyncio
import threading
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response

from qcompile.model import CompiledModel
from qcompile.runtime.options import GenerationOptions
from qcompile.serve.grammar import STACK_BYTES, Grammar, Grammars
from qcompile.serve.http.answers import Answers, Choice, Update
from qcompile.serve.http.failures import ApiError, JsonResponse
from qcompile.serve.http.options import options_for
from qcompile.serve.http.protocol import (
    MAX_CHOICES,
    ChatBody,
    CompletionBody,
    Generation,
    check_characters,
    check_ids,
    check_length,
    prompts_of,
)
from qcompile.serve.http.service import CHAT, COMPLETIONS, Events, Service
from qcompile.serve.http.shapes import ChatShape, CompletionShape, Json
from qcompile.serve.pieces import TextReader
from qcompile.serve.prompts import Prompter
from qcompile.serve.replies import ReplyReader
from qcompile.serve.request import Request
from qcompile.serve.scheduler import Scheduler

_THREADS = 4  # that make prompts, so that a large picture or grammar holds up no other request
_COMPLETION_TOKENS = 16  # OpenAI's default

B = TypeVar("B", bound=Generation)
Shape = ChatShape | CompletionShape


class LanguageService(Service):
    """Serves a causal language model. The keywords are the scheduler's."""

    def __init__(
        self,
        model: CompiledModel,
        prompter: Prompter,
        name: str,
        adapters: Mapping[str, str],
        *,
        cache_bytes: int | None = None,
        max_running: int = 32,
        max_waiting: int = 256,
        **speculation: Any,
    ) -> None:
        threading.stack_size(STACK_BYTES)  # of threads that start from now on. Only what they use takes memory
        super().__init__(model, name, adapters, _THREADS, max_running + max_waiting)
        self._prompter, self._tokenizer = prompter, prompter.tokenizer
        self._config = {name: x for name, x in model.generation_defaults().items() if x is not None}
        self._most_choices = min(MAX_CHOICES, max_running + max_waiting)
        self.scheduler = Scheduler(
            model, cache_bytes=cache_bytes, max_running=max_running, max_waiting=max_waiting, **speculation
        )
        ends = GenerationOptions(eos_token_id=self._config.get("eos_token_id", self._tokenizer.eos_token_id)).stop_ids
        self._text_ends, self._reply_ends = (  # a config may name a token that the model cannot write
            [x for x in ids if 0 <= x < self.scheduler.vocabulary]
            for ids in (ends, prompter.stop_ids(ends) if prompter.has_template else ends)
        )
        self._grammars = Grammars(self._tokenizer, self.scheduler.vocabulary, self._reply_ends)
        self.metrics.watch(lambda: self.scheduler.load)
        self.handlers = {
            CHAT: partial(self._answer, ChatBody, self._chat),
            COMPLETIONS: partial(self._answer, CompletionBody, self._completion),
        }
        if prompter.takes_pictures:
            self.body_limit *= 4

    @property
    def context(self) -> int:
        return self.scheduler.context

    def close(self) -> None:
        super().close()
        self.scheduler.close()

    async def _answer(
        self, kind: type[B], prepare: Callable[[B], tuple[list[Choice], Shape]], content: bytes
    ) -> Response | Events:
        start, body = time.perf_counter(), kind.parse(content)
        name = self.known(body.model)
        answers = Answers(body.stream, self.metrics, name, start)

        def begin() -> Shape:
            choices, shape = prepare(body)
            answers.submit(self.scheduler, choices)
            return shape

        try:
            with self.place_in_queue():
                shape = await self.on_thread(begin)
        except asyncio.CancelledError:
            answers.cancel()
            raise
        head = {"id": f"{shape.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        if body.stream:
            has_usage = bool(body.stream_options and body.stream_options.include_usage)
            return self._events(answers, shape, head | {"object": shape.chunk}, has_usage)
        async with aclosing(self._written(answers, shape)) as groups:
            written = sorted([x async for group in groups for x in group], key=lambda choice: choice["index"])
        return JsonResponse(head | {"object": shape.whole, "choices": written, "usage": answers.usage()})

    async def _events(self, answers: Answers, shape: Shape, head: Json, has_usage: bool) -> Events:
        head = head | {"usage": None} if has_usage else head
        async with aclosing(self._written(answers, shape)) as groups:
            async for group in groups:
                yield [head | {"choices": [choice]} for choice in group]
        if has_usage:
            yield [head | {"choices": [], "usage": answers.usage()}]

    async def _written(self, answers: Answers, shape: Shape) -> AsyncGenerator[list[Json], None]:
        def write(updates: list[Update]) -> list[Json]:
            return list(filter(None, map(shape.choice, updates)))

        async with aclosing(answers.updates()) as groups:
            async for updates in groups:
                is_slow = shape.is_slow and any(update.is_first for update in updates)
                if written := await self.on_thread(write, updates) if is_slow else write(updates):
                    yield written

    def _chat(self, body: ChatBody) -> tuple[list[Choice], Shape]:
        self._check(body, 1)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        messages, tools = [x.plain() for x in body.messages], None if body.tool_choice == "none" else body.tools
        check_characters(_characters(messages, tools, body.chat_template_kwargs), self.context)
        prompt = self._prompter.chat(messages, tools, body.chat_template_kwargs)
        wanted = msgspec.to_builtins(body.response_format)
        grammar = self._grammars.compile(prompt, wanted, body.tool_choice, body.parallel_tool_calls)
        ends = self._ends(body, grammar, self._reply_ends)
        settings = {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "media": prompt.media,
        }
        choices = [
            Choice(
                copy,
                prompt.ids,
                self._request(body, prompt.ids, copy, ends, grammar, **settings),
                ReplyReader(self._tokenizer, prompt, body.stops, ends, grammar),
                is_copy=copy > 0,
            )
            for copy in range(body.n)
        ]
        return choices, ChatShape(body, self._tokenizer, ends)

    def _completion(self, body: CompletionBody) -> tuple[list[Choice], Shape]:
        prompts = prompts_of(body.prompt, "prompt", self._most_choices)
        self._check(body, len(prompts))
        grammar = self._grammars.compile(None, msgspec.to_builtins(body.response_format))
        ends, choices = self._ends(body, grammar, self._reply_ends if grammar else self._text_ends), list[Choice]()
        for ids in map(self._ids, prompts):
            default = max(1, min(max(_COMPLETION_TOKENS, body.min_tokens), self.context - len(ids)))
            settings = {
                "max_tokens": default if body.max_tokens is None else body.max_tokens,
                "logprobs": body.logprobs,
            }
            for copy in range(body.n):
                scored: list[Any] = []
                on_prompt = scored.extend if body.echo and body.logprobs is not None else None
                request = self._request(body, ids, copy, ends, grammar, on_prompt=on_prompt, **settings)
                reader = TextReader(self._tokenizer, ids, body.stops, ends)
                choices.append(Choice(len(choices), ids, request, reader, is_copy=copy > 0, scored_prompt=scored))
        return choices, CompletionShape(body, self._tokenizer, prompts)

    def _ids(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            check_characters(len(prompt), self.context)
            prompt = self._prompter.text(prompt)
        check_length(len(prompt), self.context)
        check_ids(prompt, self.scheduler.vocabulary, "prompt")
        return prompt

    def _check(self, body: Generation, prompts: int) -> None:
        if body.n * prompts > self._most_choices:
            raise ApiError(f"A request may ask for {self._most_choices} choices, not {body.n * prompts}.", "n")
        check_ids(body.logit_bias, self.scheduler.vocabulary, "logit_bias")

    @staticmethod
    def _ends(body: Generation, grammar: Grammar | None, usual: list[int]) -> list[int]:
        if grammar and (body.ignore_eos or body.min_tokens):
            field = "ignore_eos" if body.ignore_eos else "min_tokens"
            raise ApiError(f"{field} cannot go with a schema, which decides where the answer ends.", field)
        return [] if body.ignore_eos else usual

    def _request(
        self, body: Generation, ids: Sequence[int], copy: int, ends: list[int], grammar: Grammar | None, **settings: Any
    ) -> Callable[..., Request]:
        if settings["max_tokens"] is not None and body.min_tokens > settings["max_tokens"]:
            raise ApiError("min_tokens is more than max_tokens, or than the context has room for.", "min_tokens")
        options = options_for(body, self._config, len(ids), ends, grammar)
        seed = None if body.seed is None else (body.seed + copy) % 2**63
        return partial(
            Request, ids, options=options, seed=seed, adapters=self.adapters[self.known(body.model)], **settings
        )


def _characters(messages: list[Json], *others: object) -> int:
    """About the length of a chat's text, without its pictures."""

    def words(content: Any) -> Any:
        return [x for x in content if x.get("type") != "image_url"] if isinstance(content, list) else content

    return len(msgspec.json.encode([[x | {"content": words(x["content"])} for x in messages], others]).decode())
