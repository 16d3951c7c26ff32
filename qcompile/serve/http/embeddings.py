"""`/v1/embeddings`. sentence-transformers tokenizes and pools, around the compiled encoder."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from starlette.responses import Response
from torch import Tensor

from qcompile.serve.http.failures import ApiError, JsonResponse
from qcompile.serve.http.protocol import (
    MAX_INPUTS,
    EmbeddingBody,
    check_characters,
    check_ids,
    check_length,
    prompts_of,
)
from qcompile.serve.http.service import EMBEDDINGS, Service

_BATCH_TOKENS = 4096  # with padding. Other requests get their turn between two batches, and a hang-up is noticed there
_UNCUT = {"text": {"truncation": False, "verbose": False}}

Features = dict[str, Any]


class EmbeddingService(Service):
    """Serves a `SentenceTransformer` whose transformer is compiled. One thread runs it, and its tokenizer too."""

    def __init__(self, encoder: Any, name: str, adapters: Mapping[str, str], *, max_waiting: int = 256) -> None:
        self._encoder, self._model = encoder.eval(), encoder.transformers_model
        super().__init__(self._model, name, adapters, 1, max_waiting)
        self.handlers = {EMBEDDINGS: self._answer}
        self._prompt = encoder.prompts.get(encoder.default_prompt_name)
        self._width = self._pool.submit(self._embed, ["A warm-up."], name).result().shape[1]

    @property
    def context(self) -> int:
        return self._encoder.max_seq_length

    async def _answer(self, content: bytes) -> Response:
        body = EmbeddingBody.parse(content)
        name, inputs = self.known(body.model), prompts_of(body.input, "input", MAX_INPUTS)
        if (body.dimensions or 0) > self._width:
            raise ApiError(f"dimensions is {body.dimensions}, and the model has {self._width}.", "dimensions")
        if not all(inputs) or len(set(map(type, inputs))) > 1:
            raise ApiError("input must hold only texts or only lists of token ids, and none may be empty.", "input")
        with self.place_in_queue():
            lengths = await self.on_thread(lambda: list(map(self._length, inputs)))
            vectors = torch.empty(len(inputs), self._width)
            for rows in _batches(lengths):
                vectors[rows] = await self.on_thread(self._embed, [inputs[row] for row in rows], name)
            self.metrics.prompt_tokens.labels(name).inc(sum(lengths))
            return await self.on_thread(_response, vectors, body, name, sum(lengths))

    def _length(self, given: str | list[int]) -> int:
        if isinstance(given, str):
            check_characters(len(given), self.context)
            length = self._features([given])["input_ids"].shape[-1]
        else:
            check_ids(given, len(self._encoder.tokenizer), "input")
            length = len(given)
        check_length(length, self.context)
        return length

    def _features(self, inputs: list[Any]) -> Features:
        if isinstance(inputs[0], str):
            # Given bare strings, the library would open one that looks like a picture's path or URL.
            texts = [{"text": text} for text in inputs]
            return self._encoder.preprocess(texts, prompt=self._prompt, processing_kwargs=_UNCUT)
        return dict(self._encoder.tokenizer.pad({"input_ids": inputs}, return_tensors="pt", verbose=False))

    @torch.inference_mode()
    def _embed(self, inputs: list[Any], name: str) -> Tensor:
        if adapters := self.adapters[name]:
            self._model.enable_adapters()
            self._model.set_adapter(adapters)
        elif len(self.adapters) > 1:
            self._model.disable_adapters()
        features = self._features(inputs)
        placed = {key: x.to(self._model.device) if isinstance(x, Tensor) else x for key, x in features.items()}
        return self._encoder(placed)["sentence_embedding"][:, : self._encoder.truncate_dim].float().cpu()


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Group the inputs' indices by length, so that little is padding."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while order:
        count = max(1, _BATCH_TOKENS // max(1, lengths[order[0]]))
        yield order[:count]
        order = order[count:]


def _response(vectors: Tensor, body: EmbeddingBody, name: str, tokens: int) -> Response:
    if body.dimensions:  # vectors of length 1 keep that length, as OpenAI's do
        is_unit = bool(((vectors.norm(dim=1) - 1).abs() < 0.01).all())
        vectors = F.normalize(vectors[:, : body.dimensions]) if is_unit else vectors[:, : body.dimensions]
    rows = vectors.numpy().astype("<f4")
    is_base64 = body.encoding_format == "base64"
    encoded = [base64.b64encode(row.tobytes()).decode() for row in rows] if is_base64 else rows.tolist()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(encoded)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JsonResponse({"object": "list", "data": data, "model": name, "usage": usage})
