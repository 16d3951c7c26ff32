"""The races of `gpu.py` between single layers."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpu_layer import PUBLISHED, Layer, Work, build, llama_layers
from gpu_run import Run

from qcompile.codegen.triton.configs import Regime
from qcompile.codegen.triton.plan import plan
from qcompile.runtime.gpu.launch import platform_of


@dataclass(frozen=True)
class Entry:
    """A contender, which is a method of `Layer`, on one kind of layer."""

    work: Work
    rows: int
    contender: str = "qcompile"


@dataclass(frozen=True)
class Race:
    ours: Entry
    theirs: Entry
    peer: str  # the name of `theirs` in the results
    bar: float | None = None


def _against_peer(work: Work, rows: int, peer: str, bar: float | None = None) -> Race:
    return Race(Entry(work, rows), Entry(replace(work.bare(), activation_bits=0), rows, peer), peer, bar)


def _against_ours(work: Work, rows: int, name: str, other: Work, bar: float | None = None) -> Race:
    return Race(Entry(work, rows), Entry(other, rows), name, bar)


def time_headline_kernels(run: Run) -> None:
    four = Work(run.sizes.square, run.sizes.square)
    three, two = replace(four, bits=3), replace(four, bits=2)
    fewer_bits = [_against_ours(three, 1, "4 bits", four, 1), _against_ours(two, 1, "3 bits", three, 1)]
    _race(run, [_against_peer(four, 1, "cublas", 2.5), *fewer_bits])


def time_kernels(run: Run) -> None:
    sizes, peers = run.sizes, ["tinygemm"]
    if run.device.type == "cuda" and importlib.util.find_spec("gemlite"):
        peers.append("gemlite")
    else:
        run.record("skipped", "GemLite is not run: it needs a GPU and `pip install gemlite`", contender="gemlite")
    layers, few_rows = llama_layers(sizes), (1, sizes.batch)
    bare = [work.bare() for work in layers[:-1]]
    squares = [Work(sizes.square, sizes.square, bits) for bits in (4, 3, 2)]
    integers = [Work(sizes.hidden, sizes.hidden, w, activation_bits=a) for w, a in ((8, 8), (4, 8), (4, 4))]
    trellis_bars = dict.fromkeys(few_rows, 0.9) | {sizes.prefill_rows[-1]: 0.85}
    lists = [
        [_against_ours(work, rows, "nothing fused", work.bare()) for work in layers for rows in few_rows],
        [_against_peer(work, rows, peer, 1) for work in bare for rows in few_rows for peer in peers],
        [_against_ours(x, rows, "groups of 128", replace(x, group=128)) for x in squares for rows in few_rows],
        [
            _against_ours(replace(work, encoding="trellis"), rows, "integer codes", work, bar)
            for work in squares
            for rows, bar in trellis_bars.items()
        ],
        [
            _against_ours(replace(work, encoding=name), rows, "integer codes", work)
            for rows in trellis_bars
            for name, (bits, _) in PUBLISHED.items()
            for work in [Work(sizes.square, sizes.square, bits)]
        ],
        [_against_peer(work, rows, "cublas", 0.85) for work in bare for rows in sizes.prefill_rows],
        [_against_peer(work, rows, "cublas") for work in squares for rows in (sizes.batch, 64)],
        [_against_peer(work, rows, "cublas", 1) for work in integers for rows in (1, *sizes.prefill_rows)],
    ]
    _race(run, [race for races in lists for race in races[: sizes.most_cases]])


def _race(run: Run, races: Sequence[Race]) -> None:
    """Build all the kernels at once, then time each entry once."""
    generated = [x for race in races for x in (race.ours, race.theirs) if x.contender == "qcompile"]
    build(run, (plan(x.work.spec(run.dtype), Regime.of(x.rows), platform_of(run.device)) for x in generated))
    times: dict[Entry, float | None] = {}
    for race in races:
        for entry in (race.ours, race.theirs):
            if entry not in times:
                times[entry] = _time(run, entry)
        run.compare(race.ours.work.name(race.ours.rows), times[race.ours], race.peer, times[race.theirs], race.bar)


def _time(run: Run, entry: Entry) -> float | None:
    name, contender = entry.work.name(entry.rows), entry.contender
    with run.attempt(name, contender):
        layer = Layer(run, entry.work, entry.rows)
        return run.timed(name, contender, layer.measure(getattr(layer, contender)(), is_peer=contender != "qcompile"))
    return None
