"""Capture tiny, deep models of transformers twice: with repeated calls copied, and with each one traced in full.

    python benchmarks/repeats.py causal              every type of that kind
    python benchmarks/repeats.py image vit swin      some types

It prints both CPU times, and fails if the two programs differ in any way.
"""

import argparse
import difflib
import sys
import time
from contextlib import nullcontext
from unittest import mock

import torch
import transformers
from tiny_models import KINDS, Inputs, tiny_model

from qcompile.frontend import capture
from qcompile.frontend.calls import is_language_model
from qcompile.ir.program import constant_of, is_constant


def described(program):
    """All that a program holds, as lines of text."""
    constants = {constant: index for index, constant in enumerate(program.constants())}
    lines = [repr(program.signature), repr(program.report)]
    for node, line in zip(program.graph.nodes, str(program).splitlines(), strict=True):
        facts = {key: node.meta[key] for key in ("origin", "size", "condition", "is_assumed") if key in node.meta}
        lines.append(f"{line} {facts} {constants[constant_of(node)] if is_constant(node) else ''}")
    return lines


def in_full():
    return mock.patch.object(capture, "copying_repeats", nullcontext)


def captured(model, *args, **kwargs):
    """The lines of a model's program, or why it has none. A language model needs no arguments."""
    try:
        if args or kwargs:
            return described(capture.capture_module(model, args, kwargs).program)
        return described(capture.capture_empty_language_model(model))
    except capture.CaptureError as error:
        return [str(error)]


def compare(kind, model_type, repeats):
    """Print a row, and return whether the programs are the same."""
    try:
        model = tiny_model(kind, model_type, repeats)
        with torch.no_grad():
            model(**(call := Inputs(model, "whole" if kind == "image" else None).call(2, 13)))
    except Exception as error:  # noqa: BLE001  (some types cannot be shrunk)
        print(f"| {model_type} | the model itself fails: {type(error).__name__} | | |", flush=True)
        return True
    results, seconds = [], []
    for way in (nullcontext, in_full):  # the first also fills sympy's caches for the second
        start = time.process_time()
        with way():
            results.append(captured(model) if is_language_model(model) else captured(model, **call))
        seconds.append(time.process_time() - start)
    changes = list(difflib.unified_diff(*results, n=0, lineterm=""))
    outcome = "DIFFERENT" if changes else f"the same {len(results[0])} lines" if results[0][1:] else "the same refusal"
    print(f"| {model_type} | {outcome} | {seconds[0]:.1f} | {seconds[1]:.1f} |", *changes[2:12], sep="\n", flush=True)
    return not changes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--repeats", type=int, default=2, help="how often each type of layer occurs")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print("| type | programs | seconds | seconds in full |")
    same = [compare(args.kind, name, args.repeats) for name in args.types or KINDS[args.kind]]
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
