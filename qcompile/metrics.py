"""How far a quantized model is from its original."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.calibration.data import read_samples
from qcompile.calibration.distance import POSITIONS, RelativeError, divergence, mean_divergence
from qcompile.errors import QCompileError, located_at
from qcompile.frontend.calls import is_language_model, named_arguments, on_example
from qcompile.frontend.example import is_encoder_decoder, lacks_decoder_input
from qcompile.frontend.media import word_mask
from qcompile.frontend.own_code.usage import copied
from qcompile.frontend.state import device_of, evaluating
from qcompile.ir.interpreter import same_draws
from qcompile.ir.signature import flatten
from qcompile.system.progress import track

LanguageModel = Callable[[Tensor], Any]
"""Maps token ids `[1, L]` to logits `[1, L, V]`, or to an output that has them as `.logits`."""

_ANSWER = 128  # tokens, at most


@dataclass(frozen=True)
class Accuracy:
    kl: float  # KL(original || quantized) over the whole vocabulary, in nats, averaged over all positions
    top1_agreement: float  # the share of positions where both put the same token first
    perplexity: float  # over every token of a row but its first
    original_perplexity: float
    tokens: int


@dataclass(frozen=True)
class Comparison:
    """The figures that suit a model. The others are `None`."""

    samples: int
    worst_sample: str  # its place in the data
    worst_error: float  # its own KL divergence or relative error
    kl: float | None = None  # for a model that generates. An encoder-decoder's is on the original's greedy answer
    relative_error: float | None = None  # for any other: that of its worst output, over all samples
    top1_agreement: float | None = None  # for logits: the share of positions or samples with the same first choice
    cosine: float | None = None  # for an encoder: the mean similarity of its first output's vectors
    same_answers: int | None = None  # for an encoder-decoder: how many samples get the original's greedy answer


@torch.no_grad()
def accuracy(original: LanguageModel, quantized: LanguageModel, rows: Sequence[Tensor]) -> Accuracy:
    """Score each row of token ids as a text of its own. Only one row's logits are held at a time."""
    tokens = sum(map(len, rows))
    if tokens <= len(rows):
        raise QCompileError("There is nothing to predict in a text of fewer than 2 tokens. Give a longer one.")
    kl = agreed = loss = original_loss = 0.0
    for row in track(rows, "Scoring"):
        expected, actual = _logits(original, row), _logits(quantized, row)
        _require_same_vocabulary(expected, actual)
        kl, agreed = kl + divergence(expected, actual), agreed + float(_agreements(expected, actual).sum())
        loss, original_loss = loss + _loss(actual, row), original_loss + _loss(expected, row)
    predicted = tokens - len(rows)
    return Accuracy(kl / tokens, agreed / tokens, _exp(loss / predicted), _exp(original_loss / predicted), tokens)


@torch.no_grad()
def compare(original: Any, quantized: Any, samples: Any, tokenizer: Any = None) -> Comparison:
    """Score any model on `samples`, which may be whatever `compile` takes as `calibration`, with its `tokenizer`."""
    tokenizer = getattr(quantized, "tokenizer", None) if tokenizer is None else tokenizer
    read = read_samples(samples, tokenizer, original, lambda: getattr(quantized, "processor", None))
    errors, overall = list[tuple[float, str]](), RelativeError()
    parts: dict[str, list[Tensor]] = defaultdict(list)  # the values whose mean is each figure
    same_answers: list[bool] = []
    for sample in track(read, "Scoring"):
        args, kwargs = sample.call_of(original)
        named = named_arguments(original, args, kwargs)
        with located_at(sample.origin), on_example(named), evaluating(original):
            if has_logits(original) and lacks_decoder_input(original, named):
                answer, other = (_answer(model, original.config, named) for model in (original, quantized))
                same_answers.append(torch.equal(answer, other.to(answer.device)))
                kwargs |= {"decoder_input_ids": answer[:, :-1]}
                is_real = answer[:, :-1] != (getattr(original.generation_config, "pad_token_id", None) or 0)
                named["decoder_attention_mask"] = is_real.index_fill(1, answer.new_zeros(1), True)
            results = [_result(model, args, kwargs) for model in (original, quantized)]
        expected, actual = (scored_outputs(original, named, result) for result in results)
        if has_logits(original):
            _require_same_vocabulary(expected[0], actual[0])
            errors.append((error := mean_divergence([(expected[0], actual[0])]), sample.origin))
            parts["kl"].append(torch.full((len(expected[0]),), error))
        else:
            errors.append((RelativeError().add(expected, actual).value, sample.origin))
            overall.add(expected, actual)
        is_classifier = has_logits(original) or getattr(results[0], "logits", None) is not None
        if expected and actual and expected[0].shape == actual[0].shape and expected[0].ndim in (2, 3):
            if is_classifier and expected[0].shape[-1] > 1:
                parts["top1_agreement"].append(_agreements(expected[0], actual[0]))
            elif getattr(results[0], "last_hidden_state", None) is not None:
                parts["cosine"].append(F.cosine_similarity(expected[0].float(), actual[0].to(expected[0]).float(), -1))
    figures: dict[str, Any] = {
        name: float(torch.cat([x.flatten().cpu() for x in values]).double().mean()) for name, values in parts.items()
    }
    figures |= {} if has_logits(original) else {"relative_error": overall.value}
    worst, origin = max(errors)
    return Comparison(len(read), origin, worst, **figures, same_answers=sum(same_answers) if same_answers else None)


def has_logits(model: Any) -> bool:
    """Whether a model's output is logits over a vocabulary, from which it generates."""
    return is_language_model(model) or (is_encoder_decoder(model) and getattr(model, "can_generate", bool)())


def scored_outputs(model: Any, named: Mapping[str, Any], result: object) -> list[Tensor]:
    """The tensors of a call's `result` that say how good it is, without padding: the logits `[L, V]`, or else all."""
    tensors, mask = flatten(result, skip_objects=True)[1], named.get("attention_mask")
    if has_logits(model):
        logits = getattr(result, "logits", None)
        tensors = [next(y for y in tensors if y.ndim > 2) if logits is None else logits]
        if is_encoder_decoder(model):
            mask = named.get("decoder_attention_mask")
        elif isinstance(named.get("input_ids"), Tensor) and (mask is None or mask.shape == named["input_ids"].shape):
            mask = word_mask(model, named)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        tensors = [y[mask.to(y.device) != 0] if y.ndim > 2 and y.shape[:2] == mask.shape else y for y in tensors]
    return [tensors[0].flatten(0, -2)] if has_logits(model) else tensors


def _logits(model: LanguageModel, row: Tensor) -> Tensor:
    output = model(row[None].to(getattr(model, "device", row.device)))
    return (output if isinstance(output, Tensor) else output.logits)[0]


def _result(model: Any, args: Any, kwargs: Any) -> Any:
    """Call a model with the same random numbers as any other, and with inputs of its own to write to."""
    args, kwargs = copied((args, kwargs))
    with same_draws(device_of(model)):
        return model(*args, **kwargs)


def _answer(model: Any, config: Any, inputs: Mapping[str, Any]) -> Tensor:
    """An encoder-decoder's greedy answer, with the tokens that start its decoder."""
    longest = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    settings = {"max_length": min(_ANSWER, (longest or 2 * _ANSWER) // 2), "do_sample": False, "num_beams": 1}
    return model.generate(**inputs, **settings, return_dict_in_generate=True)["sequences"]


def _require_same_vocabulary(expected: Tensor, actual: Tensor) -> None:
    if expected.shape != actual.shape:
        raise QCompileError(
            f"The original has a vocabulary of {expected.shape[1]:,}, and the quantized model {actual.shape[1]:,}. "
            "Compare it with the model that it was made from."
        )


def _agreements(expected: Tensor, actual: Tensor) -> Tensor:
    return expected.argmax(-1).cpu() == actual.argmax(-1).cpu()


def _loss(logits: Tensor, row: Tensor) -> float:
    """The summed cross-entropy of each token of `row` but its first."""
    pairs = zip(logits[:-1].split(POSITIONS), row[1:].to(logits.device).split(POSITIONS), strict=True)
    return float(sum(F.cross_entropy(x.float(), ids.long(), reduction="sum").double() for x, ids in pairs))


def _exp(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
