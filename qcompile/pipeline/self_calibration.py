"""Generate calibration data with a draft of the model: free text, or answers to its encoder's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.calibration.data import ROW_LENGTH, TEXT_ROWS
from qcompile.calibration.journal import Journal, Result
from qcompile.calibration.samples import Sample
from qcompile.frontend.calls import named_arguments
from qcompile.frontend.example import lacks_decoder_input
from qcompile.ir.language import LanguageModel
from qcompile.passes.recipe import Context
from qcompile.runtime.bind import Kernels, Machine
from qcompile.scheme import Scheme
from qcompile.system.progress import track

WRITTEN_ROWS = 16  # of full length, at a time
_SMALL = 30_000_000  # weights
_ANSWER = 48  # tokens

Writer = Callable[[], Any]
"""Builds the draft. A resumed run finds the text in its journal, and does not call this."""


def draft_for(weights: int, machine: Machine, *, is_brief: bool) -> tuple[Scheme | None, Machine]:
    """The draft's scheme and kernels. A small model writes a brief text in float sooner than kernels can be built."""
    if is_brief and (weights <= _SMALL or machine.generator is Kernels.REFERENCE):
        return None, Machine(kernels=Kernels.REFERENCE) if weights <= _SMALL else machine
    return Scheme(8, symmetric=True), machine


def draft_bytes(weights: int, machine: Machine) -> int:
    """The size of the draft that writes a brief text."""
    return weights if draft_for(weights, machine, is_brief=True)[0] else 4 * weights


def written_rows(
    writer: Writer, limits: LanguageModel, context: Context, seed: int, shape: tuple[int, int] | None = None
) -> list[Tensor]:
    """Sample rows of text. Each starts from a random token, so that subjects differ, and none ends at a stop token."""
    rows, length = shape or (TEXT_ROWS, ROW_LENGTH)
    length, device = min(length, limits.context or length), context.device

    def write() -> Result:
        draft, written, on_gpu = writer(), list[Tensor](), device.type == "cuda"
        settings = {"max_new_tokens": length - 1, "do_sample": True, "top_k": 0, "eos_token_id": None}
        with torch.random.fork_rng([device] if on_gpu else []):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            firsts = torch.randint(limits.vocabulary, (rows, 1)).split(WRITTEN_ROWS * ROW_LENGTH // length)
            for ids in track(firsts, "Writing calibration text"):
                written.append(draft.generate(ids, attention_mask=torch.ones_like(ids), **settings).cpu())
        return None, [{"rows": torch.cat(written)}]

    return list(context.journal.keep(write).tensors(0)["rows"].split(1))


def with_answers(writer: Writer, model: nn.Module, samples: Sequence[Sample], journal: Journal) -> list[Sample]:
    """Complete the samples that have only an encoder's inputs with what the model generates from them."""
    calls = {x: named_arguments(model, x.args_for(model.forward), x.kwargs) for x in samples}
    asked = [sample for sample, named in calls.items() if lacks_decoder_input(model, named)]
    length = min(_ANSWER, getattr(getattr(model, "config", None), "max_target_positions", 2 * _ANSWER) // 2)

    def write() -> Result:
        draft, greedy = writer(), {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
        found = (draft.generate(**calls[x], max_new_tokens=length, **greedy) for x in track(asked, "Writing answers"))
        return None, [{str(index): answer["sequences"] for index, answer in enumerate(found)}]

    answers = journal.keep(write).tensors(0) if asked else {}
    done = {
        sample: replace(sample, kwargs={**sample.kwargs, "decoder_input_ids": answers[str(index)]}, tokenized=False)
        for index, sample in enumerate(asked)
    }
    return [done.get(sample, sample) for sample in samples]
