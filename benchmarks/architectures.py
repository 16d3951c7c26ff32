"""Compare the `float` preset with the original, for a tiny random model of every type that transformers registers.

python benchmarks/architectures.py --output sweep.jsonl            every type
python benchmarks/architectures.py --output sweep.jsonl --retry    again, for the lines that were not right
python benchmarks/architectures.py --only llama,t5 --verbose       some types, with each call's error and tracebacks

A type is fast if every call ran on the graph, and `generate` in the native step. The own code may run a picture's tower
and its prompt, but not the steps after it. The column "no own code" counts the fast types that keep none at all.
An encoder-decoder is fast if `generate` decodes natively. Its forward call with labels always runs its own code.

Only calls that the original runs are counted. The exit status is 1 if a line is WRONG or a traceback.
"""

import argparse
import copy
import gc
import json
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from tiny_models import KINDS, WINDOW, Inputs, NotRunnableError, boxes, logits_of, tiny_model, with_pictures
from torch import Tensor

import qcompile

VERDICTS = FAST, SLOW, REFUSED, WRONG, TRACEBACK, NOT_RUNNABLE = (
    *("right and fast", "right on a slow path", "refused", "WRONG", "traceback", "not runnable"),
)
SLOW_PATH = re.compile("the KV cache|the native decode step|generated kernels|own code(?! must see)")  # in a report
KEPT = re.compile("the graph, for (?!some calls)")  # own code is kept for such calls, whether or not any is made
TOWER = "the graph, for a prompt with pictures"
WHOLE_PROMPT = ("the graph, for some calls", "the encoder's graph, for some calls")  # a picture may cause these
TOLERANCE = 1e-3
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "num_beams": 1}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}

Call = dict[str, Any]


@dataclass
class Line:
    kind: str
    type: str
    verdict: str = NOT_RUNNABLE
    why: str = ""
    one_graph: bool | None = None
    no_own_code: bool = False  # it is fast, and its report names no call at all that the model's own code would serve
    pictures: bool = False
    errors: dict[str, float] = field(default_factory=dict)  # of each call that both models ran
    failures: dict[str, tuple[str, str]] = field(default_factory=dict)  # the verdict and cause of each bad call
    left_out: dict[str, str] = field(default_factory=dict)  # the calls that the original fails on
    seconds: dict[str, float] = field(default_factory=dict)  # of CPU time, for each stage

    def __str__(self) -> str:
        notes = [{True: "one graph", False: "not one graph", None: ""}[self.one_graph]]
        if self.errors:
            notes += [f"{len(self.errors)} calls", "text only" * (self.kind == "image-text" and not self.pictures)]
        notes += [f"{sum(self.seconds.values()):.1f} s"]
        return f"{self.kind:10} {self.type:26} {self.verdict:20} ({', '.join(filter(None, notes))}) {self.why}".rstrip()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = sum(os.times()[:4])  # with the C++ compiler's
        try:
            yield
        finally:
            self.seconds[stage] = round(self.seconds.get(stage, 0) + sum(os.times()[:4]) - start, 2)


def text_calls(inputs: Inputs) -> dict[str, Call]:
    """Calls that differ in each way that the model's signature allows."""
    model, accepted, base = inputs.model, inputs.accepted, inputs.call(3, 11)
    ids = base["input_ids"]
    left, right = padded(inputs, base, slice(3)), padded(inputs, base, slice(-3, None))
    calls = {
        "plain": base,
        "batch 1": inputs.call(1, 7),
        "length 1": inputs.call(2, 1),
        "one token": inputs.call(1, 1),
        "past the window": inputs.call(2, 4 * WINDOW + 5),
        "left padding": left,
        "right padding": right,
        "no mask": without(base, "attention_mask"),
        "pad ids and no mask": without(right, "attention_mask"),
        "int32 ids": base | {"input_ids": ids.int()},
        "bool mask": left | {"attention_mask": left["input_ids"] != inputs.setting("pad_token_id", default=0)},
    }
    if "position_ids" in accepted:
        positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
        restarted = base | {"position_ids": positions % 6}
        calls["shifted positions"] = base | {"position_ids": positions + torch.tensor([[5], [0], [2]])}
        calls["restarted positions"] = restarted
        calls["restarted, no mask"] = without(restarted, "attention_mask")
        calls["restarted, no mask or cache"] = without(restarted, "attention_mask") | {"use_cache": False}
    if "token_type_ids" in accepted:
        types = (ids % 2) * (inputs.setting("type_vocab_size", default=2) > 1)
        calls["token types"] = base | {"token_type_ids": types}
    if "pixel_values" in accepted and (marks := [name for name in accepted if name.endswith("token_type_ids")]):
        calls["a processor's token types"] = base | dict.fromkeys(marks, torch.zeros_like(ids))
    if "bbox" in accepted:
        calls["boxes"] = base | {"bbox": boxes(ids)}
    if "logits_to_keep" in accepted:
        calls["logits_to_keep"] = base | {"logits_to_keep": 2}
    if "decoder_input_ids" in base:
        calls["labels"] = without(right, "decoder_input_ids") | {"labels": base["decoder_input_ids"]}
    elif model.can_generate():
        calls["labels"] = right | {"labels": ids.masked_fill(right["input_ids"] != ids, -100)}
    if model.can_generate():
        calls["generate"] = without(inputs.call(1, 7), "decoder_input_ids") | GREEDY
        calls["generate, padded"] = without(left, "decoder_input_ids") | GREEDY
    return calls


def picture_calls(inputs: Inputs) -> dict[str, Call]:
    calls = {
        "picture": inputs.call(3, 11),
        "one picture": inputs.call(1, 7),
        "taller picture": inputs.call(2, 9, scale=2),
    }
    if "input_ids" in inputs.accepted:
        calls["picture, padded"] = padded(inputs, calls["picture"], slice(3))
    if inputs.model.can_generate():
        calls["generate, picture"] = without(calls["one picture"], "decoder_input_ids") | GREEDY
        if "picture, padded" in calls:
            calls["generate, picture, padded"] = without(calls["picture, padded"], "decoder_input_ids") | GREEDY
    return calls


def padded(inputs: Inputs, call: Call, columns: slice) -> Call:
    """With padding in every row but the first."""
    ids, mask = call["input_ids"].clone(), torch.ones_like(call["input_ids"])
    ids[1:, columns], mask[1:, columns] = inputs.setting("pad_token_id", default=0), 0
    return call | {"input_ids": ids} | ({"attention_mask": mask} if "attention_mask" in call else {})


def without(call: Call, name: str) -> Call:
    return {key: value for key, value in call.items() if key != name}


@torch.no_grad()
def run(model: Any, call: Call) -> Any:
    torch.manual_seed(0)
    return (model.generate if "max_new_tokens" in call else model)(**copy.deepcopy(call))


def distance(found: Tensor, expected: Tensor, real: Tensor | None = None) -> float:
    """The largest error of a row, relative to a typical row. Another shape, or a NaN, is infinitely far."""
    if found.shape != expected.shape:
        return torch.inf
    found, expected = (torch.atleast_2d(x if real is None else x[real]).double() for x in (found, expected))
    errors = torch.where(found == expected, 0, found - expected).norm(dim=-1)
    typical = expected.where(expected.abs() < 1e30, 0).norm(dim=-1).mean()  # some models rule tokens out
    return (errors.max() / typical.clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf).item()


def forward_error(call: Call, found: Any, expected: Any) -> float:
    logits, real = logits_of(expected), None
    if logits.ndim == 3 and "attention_mask" in call and "encoder_last_hidden_state" not in expected:
        mask = call["attention_mask"]
        real = F.pad(mask.long(), (logits.shape[1] - mask.shape[1], 0), value=1).bool()  # aligned at the end
    error = distance(logits_of(found), logits, real)
    if "labels" in call and expected.get("loss") is not None:
        return max(error, distance(found["loss"], expected["loss"]) if "loss" in found else torch.inf)
    return error


def generate_error(found: Any, expected: Any) -> float:
    """Step by step. The tokens may part at a near tie, after which nothing more can be compared."""
    if found.sequences.shape != expected.sequences.shape or len(found.logits) != len(expected.logits):
        return torch.inf
    start, error = expected.sequences.shape[1] - len(expected.logits), 0.0
    if not torch.equal(found.sequences[:, :start], expected.sequences[:, :start]):
        return torch.inf
    for step, logits in enumerate(expected.logits):
        error = max(error, distance(found.logits[step], logits))
        ours, theirs = (x.sequences[:, start + step, None] for x in (found, expected))
        if not torch.equal(ours, theirs):
            gap = (logits.gather(1, ours) - logits.gather(1, theirs)).abs().max() / logits.std()
            return max(error, gap.nan_to_num(torch.inf, torch.inf).item())
    return error


def cause(error: BaseException, verbose: bool = False) -> str:
    if verbose:
        traceback.print_exception(error)
    name = "" if isinstance(error, qcompile.QCompileError | NotRunnableError) else f"{type(error).__name__}: "
    return name + " ".join(str(error).split())[:160]


def expectations(line: Line, model: Any, verbose: bool) -> dict[str, tuple[Call, Any]]:
    """Each call that the original runs, with its result. Some models have a state, so copies are called."""
    pictures = with_pictures(copy.deepcopy(model)) if "image" in line.kind else None
    calls = text_calls(inputs) if "input_ids" in (inputs := Inputs(model)).accepted else {}
    line.pictures, original, expected = pictures is not None, copy.deepcopy(model), {}
    if pictures and calls:
        try:
            run(copy.deepcopy(model), calls["plain"])
        except (RuntimeError, TypeError, ValueError, AttributeError):  # it needs a picture in every call
            calls = text_calls(pictures)
    for name, call in (calls | (picture_calls(pictures) if pictures else {})).items():
        try:
            result = run(original, call)
            values = torch.stack(result.logits) if "max_new_tokens" in call else logits_of(result)
            if values.isnan().any():
                raise NotRunnableError("its logits are not numbers")
            expected[name] = call, result
        except Exception as error:  # noqa: BLE001  (whatever transformers raises is recorded)
            line.left_out[name] = cause(error, verbose and not expected)
    if not expected:
        raise NotRunnableError(next(iter(line.left_out.values()), "it takes inputs of another kind"))
    return expected


def asking(attempt: Callable[..., Any], words: str, **asked: Any) -> Any:
    """As a user would: the arguments are passed only if a refusal asks for them."""
    try:
        return attempt()
    except qcompile.QCompileError as error:
        if words not in str(error):
            raise
    return attempt(**asked)


def slow_notes(compiled: Any) -> list[str]:
    notes = (f"{skip.what}: {skip.why}" for skip in compiled.report.skipped)
    return [note[:240] for note in notes if SLOW_PATH.search(note)]


def was_met(note: str, compiled: Any, text_notes: list[str]) -> bool:
    """Whether a call took the slow path of this note. `text_notes` were there before the first call with a picture."""
    if note.startswith(WHOLE_PROMPT):
        return note in text_notes
    # Only where the graph is a language model's does the report also say when the model's own `generate` has run.
    return not KEPT.match(note) or (note.startswith("the graph, for generate") and not compiled._limits)


def compare(line: Line, model: Any, expected: dict[str, tuple[Call, Any]], kernels: str, verbose: bool) -> None:
    """Fills in the line's verdict."""

    @contextmanager
    def trying(name: str, stage: str) -> Iterator[None]:
        try:
            with line.timing(stage):
                yield
        except Exception as error:  # noqa: BLE001  (finding these is the purpose)
            line.failures[name] = (
                REFUSED if isinstance(error, qcompile.QCompileError) else TRACEBACK,
                cause(error, verbose),
            )

    def check(name: str, found: Any, call: Call, result: Any) -> None:
        error = generate_error(found, result) if "max_new_tokens" in call else forward_error(call, found, result)
        line.errors[name] = error
        if error > TOLERANCE:
            line.failures[name] = WRONG, f"error {error:.2g}"

    first, first_result = next(iter(expected.values()))
    compiled, slow = None, []
    with trying("compile", "compile"):
        compiled = asking(
            lambda **given: qcompile.compile(model, "float", kernels=kernels, **given),
            "example_",
            example_kwargs=first,
        )
    if compiled is not None:
        line.one_graph = compiled.graph_module is not None
        text_notes: list[str] = []
        for name, (call, result) in expected.items():
            with trying(name, "calls"):
                check(name, run(compiled, call), call, result)
            if line.kind != "image-text" or "picture" not in name:
                text_notes = slow_notes(compiled)
        with trying("reloaded", "reload"), tempfile.TemporaryDirectory() as folder:
            compiled.save(folder)
            found = asking(
                lambda **given: run(qcompile.load(folder, kernels=kernels, **given), first), "model=", model=model
            )
            check("reloaded", found, first, first_result)
        slow = [note for note in slow_notes(compiled) if was_met(note, compiled, text_notes)]
        if model.config.is_encoder_decoder:
            slow = [note for note in slow if not note.startswith(WHOLE_PROMPT)]
        has_tower = line.kind == "image-text" and any(note.startswith(TOWER) for note in slow_notes(compiled))
        if has_tower and "generate, picture" not in expected:
            slow.append("the original generates from none of the pictures that were tried")

    for verdict in (WRONG, TRACEBACK, REFUSED):
        if bad := {name: why for name, (found, why) in line.failures.items() if found == verdict}:
            line.verdict, line.why = verdict, f"{'; '.join(bad)}: {next(iter(bad.values()))}"
            return
    line.verdict, line.why = FAST if line.one_graph and not slow else SLOW, next(iter(slow), "")
    line.no_own_code = line.verdict == FAST and not slow_notes(compiled)


def judge(kind: str, model_type: str, kernels: str = "auto", verbose: bool = False) -> Iterator[Line]:
    """The line that stands if the process dies before the next one. The last is the result."""
    yield (line := Line(kind, model_type))
    try:
        with line.timing("build"):
            model = tiny_model(kind, model_type)
        with line.timing("original"):
            expected = expectations(line, model, verbose)
    except Exception as error:  # noqa: BLE001  (whatever transformers raises is recorded)
        yield replace(line, why=cause(error, verbose))
        return
    yield replace(line, verdict=TRACEBACK)
    compare(line, model, expected, kernels, verbose)
    yield line


def child(pipe: Connection, kind: str, model_type: str, options: argparse.Namespace) -> None:
    os.dup2(2 if options.verbose else os.open(os.devnull, os.O_WRONLY), 1)  # some models print
    resource.setrlimit(resource.RLIMIT_DATA, (int(options.memory * 2**30),) * 2)
    signal.alarm(options.timeout)
    for line in judge(kind, model_type, options.kernels, options.verbose):
        pipe.send(line)


def sweep(types: list[tuple[str, str]], options: argparse.Namespace) -> Iterator[Line]:
    """Each type has a process, forked from this one after it has paid for the imports and the first capture."""
    if len(types) > 1:
        list(judge("causal", "llama", options.kernels))
    gc.freeze()  # or each child's collector would copy the parent's pages
    context, waiting = multiprocessing.get_context("fork"), types[::-1]
    running: dict[Any, tuple[Any, Line]] = {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            reader, writer = context.Pipe(duplex=False)
            (process := context.Process(target=child, args=(writer, *waiting[-1], options), daemon=True)).start()
            writer.close()
            running[reader] = process, Line(*waiting.pop())
        for reader in wait(list(running)):
            try:
                running[reader] = running[reader][0], reader.recv()
            except EOFError:
                process, line = running.pop(reader)
                process.join()
                if code := process.exitcode:
                    line.why = "it ran out of time" if code == -signal.SIGALRM else f"its process ended with {code}"
                yield line
    gc.unfreeze()


def chosen(options: argparse.Namespace) -> list[tuple[str, str]]:
    types = []
    for kind in options.kinds:
        names = [name for name in KINDS[kind] if name in (options.only or KINDS[kind]) and name != "qcompile"]
        if options.sample:  # a draw that changes little when transformers gains a type
            names = sorted(names, key=lambda name: random.Random(f"{options.seed} {kind} {name}").random())
        types += [(kind, name) for name in names[: options.sample]]
    return types


def print_counts(lines: list[Line]) -> None:
    print(f"\n| kind | {' | '.join(VERDICTS)} | one graph | no own code |\n|{' --- |' * (len(VERDICTS) + 3)}")
    groups = {kind: [x for x in lines if x.kind == kind] for kind in KINDS} | {"all": lines}
    for kind, group in groups.items():
        counts = Counter(x.verdict for x in group)
        cells = [kind, *(counts[verdict] for verdict in VERDICTS), sum(bool(x.one_graph) for x in group)]
        cells.append(sum(x.no_own_code for x in group))
        print(f"| {' | '.join(map(str, cells))} |")
    right, runnable = sum(x.verdict in (FAST, SLOW) for x in lines), sum(x.verdict != NOT_RUNNABLE for x in lines)
    stages = sum((Counter(x.seconds) for x in lines), Counter[str]())
    print(f"\n{right} of {runnable} runnable types are right ({right / max(runnable, 1):.1%}).")
    print("CPU seconds:", ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in stages.items()))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kinds", type=lambda x: x.split(","), default=list(KINDS), help=f"of {','.join(KINDS)}")
    parser.add_argument("--only", type=lambda x: x.split(","), default=[], help="model types, such as llama,t5")
    parser.add_argument("--sample", type=int, metavar="N", help="draw N types of each kind")
    parser.add_argument("--seed", type=int, default=0, help="for --sample")
    parser.add_argument("--kernels", default="auto", help="as for qcompile.compile")
    parser.add_argument("--jobs", type=int, default=1, help="types to run at once")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one type")
    parser.add_argument("--memory", type=float, default=6, help="GiB for one type")
    parser.add_argument("--output", type=Path, help="a .jsonl file that gains a line for each result")
    parser.add_argument("--resume", action="store_true", help="leave out the types that --output has")
    parser.add_argument("--retry", action="store_true", help="leave out the types that --output has as right")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks, and each call's error")
    options = parser.parse_args()
    if unknown := {*options.kinds} - {*KINDS} or {*options.only}.difference(*(KINDS[x] for x in options.kinds)):
        parser.error(f"no such kind, or no such type of these kinds: {', '.join(sorted(unknown))}")
    if (options.resume or options.retry) and not options.output:
        parser.error("--resume and --retry need --output")
    if options.output and options.output.exists() and not (options.resume or options.retry):
        parser.error(f"{options.output} exists: pass --resume or --retry, or name another file")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def main() -> int:
    options = arguments()
    torch.set_num_threads(1)  # a forked child cannot use its parent's thread pool
    if not options.verbose:
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    rows = options.output.read_text().splitlines() if options.output and options.output.exists() else []
    lines = {(x.kind, x.type): x for x in (Line(**json.loads(row)) for row in rows)}  # the latest of each
    types = chosen(options)
    done = {key for key, x in lines.items() if not options.retry or x.verdict in (FAST, SLOW)}
    for line in sweep([key for key in types if key not in done], options):
        lines[line.kind, line.type] = line
        print(line, flush=True)
        if options.verbose:
            for name, result in (
                line.errors | line.failures | {x: f"left out: {y}" for x, y in line.left_out.items()}
            ).items():
                print(f"    {name}: {result}", flush=True)
        if options.output:
            with options.output.open("a") as file:
                print(json.dumps(asdict(line)), file=file)
    print_counts(results := [lines[key] for key in types])
    return int(any(x.verdict in (WRONG, TRACEBACK) for x in results))


if __name__ == "__main__":
    sys.exit(main())
