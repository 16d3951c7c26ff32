"""One run of `gpu.py`: its device, its sizes, and the record of its results."""

import json
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Sizes:
    square: int  # the side of the headline's weight
    hidden: int
    intermediate: int
    layers: int
    vocabulary: int
    short_prompt: int
    new_tokens: int
    batch: int
    prefill_rows: tuple[int, ...]
    cycled_bytes: float  # of copies of a weight, so that L2 holds none of them when its turn comes
    fewest_calls: int  # in a timed graph, so that the graph's own launch does not count
    repeats: int
    most_cases: int | None = None  # of each list of layers or tiles


FULL = Sizes(8192, 4096, 11008, 32, 32000, 8, 128, 8, (256, 2048), 300e6, 24, 9)
SMOKE = Sizes(128, 128, 128, 1, 64, 1, 2, 2, (17,), 0, 1, 1, most_cases=2)


class Run:
    """Prints each result and appends it to `output` at once, so that a run that is cut short leaves its figures."""

    def __init__(self, sizes: Sizes, output: Path) -> None:
        self.sizes, self.failures = sizes, 0
        self.device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float16  # the interpreter has no bf16
        self._output, self._start = output, time.monotonic()
        output.parent.mkdir(parents=True, exist_ok=True)

    def record(self, kind: str, text: str | None, **fields: object) -> None:
        """Append one line to the file, and print `text` if there is any."""
        seconds = round(time.monotonic() - self._start, 1)
        with self._output.open("a", encoding="utf-8") as file:
            print(json.dumps({"kind": kind, "seconds": seconds, **fields}), file=file)
        if text:
            print(f"[{seconds:4.0f} s] {text}", flush=True)

    def timed(self, work: str, contender: str, microseconds: float) -> float:
        text = f"{work}: {contender} takes {microseconds:.1f} us"
        self.record("time", text, work=work, contender=contender, microseconds=microseconds)
        return microseconds

    def compare(self, work: str, ours: float | None, peer: str, theirs: float | None, bar: float | None = None) -> None:
        """Record qcompile's speed-up, unless either side has failed. `bar` is the project's target for an H100."""
        if ours is None or theirs is None:
            return
        ratio = theirs / ours
        is_met = None if bar is None else ratio >= bar
        verdict = "" if bar is None else f"; the bar of {bar:g} is {'met' if is_met else 'MISSED'}"
        text = f"{work}: {ratio:.2f} times as fast as {peer}{verdict}"
        self.record("ratio", text, work=work, peer=peer, ratio=ratio, bar=bar, met=is_met)

    @contextmanager
    def attempt(self, work: str, contender: str) -> Iterator[None]:
        """Record an error in the block as a failure, and go on after it."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.failures += 1
            trace = traceback.format_exc()
            text = f"{work}: {contender} FAILED\n{trace}"
            self.record("failure", text, work=work, contender=contender, error=repr(error), traceback=trace)
