"""`qcompile generate`."""

import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from qcompile.cli.flags import Json, ModelOrArtifact, RecipeFlags, RunFlags
from qcompile.cli.output import print_json
from qcompile.cli.speculation import SpeculationFlags
from qcompile.cli.timing import TextStream
from qcompile.errors import QCompileError, first_line, located_at
from qcompile.loading import start_early
from qcompile.system.collector import gc_paused
from qcompile.system.progress import note

_NEW_TOKENS = 256

System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for the chat.")]
Adapter = Annotated[
    str | None, typer.Option(metavar="LORA", help="A LoRA's folder or hub id, to run on the quantized model.")
]


@dataclass(frozen=True)
class SamplingFlags:
    sample: Annotated[
        bool | None, typer.Option("--sample/--greedy", help="Default: the model's. The next four imply --sample.")
    ] = None
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None
    top_k: Annotated[int | None, typer.Option(help="0 is no limit.")] = None
    top_p: Annotated[float | None, typer.Option(help="From 0 to 1.")] = None
    min_p: Annotated[float | None, typer.Option(help="From 0 to 1.")] = None
    repetition_penalty: Annotated[float | None, typer.Option(help="1 is none.")] = None

    def arguments(self) -> dict[str, Any]:
        """The sampling arguments of `generate`."""
        filters = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        filters = {name: value for name, value in filters.items() if value is not None}
        is_greedy = self.sample is False or (self.sample is None and self.temperature == 0)
        if is_greedy and filters and filters != {"temperature": 0}:
            raise QCompileError("Greedy decoding takes no --temperature, --top-k, --top-p or --min-p. Leave them out.")
        mode = {"do_sample": False} if is_greedy else {"do_sample": True, **filters} if filters or self.sample else {}
        return mode if self.repetition_penalty is None else mode | {"repetition_penalty": self.repetition_penalty}


def generate(
    model: ModelOrArtifact,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - to read it from stdin.")],
    *,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            "--max-new-tokens", "-n", min=1, help=f"Default: {_NEW_TOKENS}, or what the context has room for."
        ),
    ] = None,
    system: System = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A picture to ask about. Can be repeated.")
    ] = None,
    adapter: Adapter = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop after this. Can be repeated.")] = None,
    json: Json = False,
    sampling: SamplingFlags,
    speculation: SpeculationFlags,
    recipe: RecipeFlags,
    run: RunFlags,
) -> None:
    """Answer a prompt, through the model's chat template if it has one."""
    options = sampling.arguments()
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not prompt:
        raise QCompileError("The prompt is empty. Give some text.")

    start_early(model, run.device, run.kernels)
    with gc_paused(freeze=True):
        import torch

        from qcompile.calibration.pictures import read_picture
        from qcompile.cli.subject import kernel_names, open_subject
        from qcompile.runtime.generate import checked_request
        from qcompile.runtime.options import GenerationOptions
        from qcompile.serve.pieces import TextReader
        from qcompile.serve.prompts import Prompter

        GenerationOptions(**options)  # checks them
        with located_at("--image"):
            pictures = [read_picture(file, Path()) for file in image or ()]
        subject = open_subject(model, recipe, run)
        tokenizer = subject.tokenizer(quick=not (stop or pictures))
    if pictures:
        processor = subject.picture_processor()
    else:  # a processor is slow to load
        processor = None if raw or tokenizer.chat_template else subject.find_processor()
    prompter = Prompter(tokenizer, processor)
    if is_chat := prompter.has_template and not raw:
        inputs = _chat_inputs(prompter, prompt, system, pictures)
    elif system is not None:
        cause = "--raw turns it off" if raw else "this model has none"
        raise QCompileError(f"--system needs a chat template, and {cause}. Put the text in the prompt.")
    elif pictures:
        inputs = _raw_picture_inputs(processor, prompt, pictures)
    else:
        inputs = {"input_ids": torch.tensor([prompter.text(prompt)], dtype=torch.int64)}
    ids = inputs.pop("input_ids")
    room = subject.limits.context - ids.shape[1] if subject.limits.context else _NEW_TOKENS
    limit = max_new_tokens or max(1, min(_NEW_TOKENS, room))
    options |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": limit}
    options |= {"stop_strings": stop, "tokenizer": tokenizer} if stop else {}
    checked_request(subject.limits.for_pictures() if pictures else subject.limits, {}, (), options)

    options |= speculation.arguments(run)
    compiled = subject.build()
    if adapter is not None:
        compiled.load_adapter(adapter)
    if run.seed is not None:
        torch.manual_seed(run.seed)
    if is_chat:
        options["eos_token_id"] = prompter.stop_ids(compiled.generation_defaults().get("eos_token_id")) or None
    pieces: list[str] = []
    reader = TextReader(tokenizer, () if is_chat else ids[0].tolist(), stop_ids=options.get("eos_token_id") or ())
    stream = TextStream(reader, pieces.append if json else partial(print, end="", flush=True))
    started = time.perf_counter()
    tokens = compiled.generate(**inputs | options, streamer=stream)[0, ids.shape[1] :].tolist()
    if pictures:  # their prompt has been run by the time that the streamer is given it
        stream.times[0] = started

    rate, kernels = stream.decode_rate, kernel_names(compiled)
    if json:
        speed = {"prefill_seconds": stream.prefill_seconds, "tokens_per_second": rate, "kernels": kernels}
        print_json({"text": "".join(pieces), "token_ids": tokens, "prompt_tokens": ids.shape[1], **speed})
    else:
        print(flush=True)
    count = f"{len(tokens)} tokens" + (" (the limit)" if len(tokens) == limit else "")
    pace = f" at {rate:.1f} tokens/s" if rate else ""
    note(f"{count}{pace}, after a prompt of {ids.shape[1]} in {stream.prefill_seconds:.2f} s; kernels: {kernels}")


def _chat_inputs(prompter: Any, prompt: str, system: str | None, pictures: list[Any]) -> dict[str, Any]:
    """The inputs for a prompt as a chat. The pictures come before it, unless it marks their places."""
    import torch

    from qcompile.calibration.chats import Chat
    from qcompile.calibration.pictures import with_pictures

    turns = {"system": system, "user": prompt}
    chat = Chat([{"role": role, "content": text} for role, text in turns.items() if text is not None])
    rendered = prompter.chat(with_pictures(chat, pictures, Path()).messages)
    return {"input_ids": torch.tensor([rendered.ids], dtype=torch.int64), **rendered.media}


def _raw_picture_inputs(processor: Any, prompt: str, pictures: list[Any]) -> dict[str, Any]:
    """The processor's result. The pictures come before the prompt, unless that marks their places."""
    mark = str(getattr(processor, "image_token", ""))
    text = prompt if mark in prompt else mark * len(pictures) + prompt
    if mark and text.count(mark) != len(pictures):
        raise QCompileError(f"The prompt has {mark} {text.count(mark)} times, but --image gives {len(pictures)}.")
    try:
        return dict(processor(images=pictures, text=text, return_tensors="pt"))
    except (TypeError, ValueError) as error:
        raise QCompileError(f"The model's processor refuses this prompt: {first_line(error)}") from error
