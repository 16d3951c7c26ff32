"""`gpu.py --tune`: from each layer's shipped tile, climb to the fastest of its neighbours."""

import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

from gpu_layer import Layer, Work, build, llama_layers
from gpu_run import Run

from qcompile.codegen.spec import LinearSpec, RowTransform
from qcompile.codegen.triton import configs
from qcompile.codegen.triton.configs import Config, Regime
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.stage import Plan
from qcompile.errors import KernelBuildError
from qcompile.runtime.gpu import stages
from qcompile.runtime.gpu.launch import building

_MOST_STEPS = 3
_LEAST_GAIN = 1.015  # a smaller one may be noise


def tune(run: Run, seconds: float) -> None:
    """Tune the layers of the headline ratios first, and write each winner to `configs.SHIPPED` when it is found."""
    sizes, deadline = run.sizes, time.monotonic() + seconds
    four, *fewer_bits = (Work(sizes.square, sizes.square, bits) for bits in (4, 3, 2))
    layers = llama_layers(sizes)
    cases = [(work, 1) for work in (four, *layers, *fewer_bits)]
    cases += [(work, sizes.batch) for work in layers]
    cases += [(work, rows) for rows in (*reversed(sizes.prefill_rows), 4, 64) for work in layers[:-1]]
    for index, (work, rows) in enumerate(cases := cases[: sizes.most_cases]):
        if time.monotonic() >= deadline:
            left = [work.name(rows) for work, rows in cases[index:]]
            run.record("skipped", f"There is no time to tune {len(left)} more cases", untuned=left)
            return
        with run.attempt(work.name(rows), "tuning"):
            _climb(Layer(run, work, rows), Regime.of(rows), deadline)


def _climb(layer: Layer, regime: Regime, deadline: float) -> None:
    run, spec, platform = layer.run, layer.spec, layer.target.platform
    best = shipped = configs.choose(spec, regime, platform)
    times: dict[Config, float | None] = {}
    for _ in range(min(_MOST_STEPS, run.sizes.repeats)):
        near = dict.fromkeys([best, *(x for x in _neighbours(best, regime, spec) if configs.fits(spec, x, platform))])
        new = [config for config in near if config not in times][: run.sizes.most_cases]
        plans = {config: plan(spec, regime, platform, config) for config in new}
        build(run, plans.values())
        times |= {config: _time(layer, config, plans[config]) for config in new}
        if not (working := {config: taken for config, taken in times.items() if taken is not None}):
            raise KernelBuildError("no tile works")
        previous, fastest = best, min(working, key=working.__getitem__)
        if best not in working or working[fastest] * _LEAST_GAIN < working[best]:
            best = fastest
        configs.record(spec, regime, platform, best, configs.SHIPPED)
        if best == previous or time.monotonic() >= deadline:
            break
    text = f"{layer.name}: {times[best]:.1f} us with {best}, the best of {len(times)}"
    run.record("tuned", text, work=layer.name, config=asdict(best), microseconds=times[best], shipped=times[shipped])


def _time(layer: Layer, config: Config, planned: Plan) -> float | None:
    """A tile that cannot be built is passed over. One that gives a wrong result is a failure."""
    calls = [partial(stages.run, layer.spec, planned, layer.x, operands) for operands in layer.operands]
    fields = {"work": layer.name, "config": asdict(config)}
    try:
        with building("it cannot be built"):
            calls[0]()
    except KernelBuildError as error:
        layer.run.record("skipped", f"{layer.name}: passed over {config}, as {error}", **fields, error=str(error))
        return None
    with layer.run.attempt(layer.name, str(config)):
        microseconds = layer.measure(calls)
        layer.run.record("tile", None, **fields, microseconds=microseconds)
        return microseconds
    return None


def _neighbours(config: Config, regime: Regime, spec: LinearSpec) -> Iterator[Config]:
    """The configs one change away: about 16, which that many cores compile at once."""
    changes: list[dict[str, int]] = [{"stages": config.stages + more} for more in (1, -1, 2)]
    if spec.prologue != RowTransform() and regime.value <= 16:
        changes.append({"joins": not config.joins})
    if regime is not Regime.GEMM:
        changes += [{"programs": programs} for programs in (0, config.programs // 2, 2 * config.programs or 4)]
    for factor in (2, 0.5):
        rows, outputs, warps = (int(size * factor) for size in (config.rows, config.outputs, config.warps))
        changes += [{"outputs": outputs}, {"warps": warps}, {"outputs": outputs, "warps": warps}]
        if regime.value <= 4:
            lanes = int(config.lanes / factor)
            changes += [{"lanes": lanes}, {"lanes": lanes, "outputs": outputs}]
        elif regime.value >= 64 and 16 <= rows <= min(regime.value, 256):
            changes += [{"rows": rows}, {"rows": rows, "outputs": int(config.outputs / factor)}]
    for x in (replace(config, **change) for change in changes):
        is_balanced = 1 <= x.warps <= 8 and 16 * x.warps <= x.outputs * x.lanes <= 64 * x.warps
        has_room = x.rows * x.outputs * x.lanes <= 4096 * x.warps  # the sums take at most 128 registers of a thread
        if is_balanced and has_room and x.stages >= 1 and x.outputs >= 4 and (x.lanes == 1 or x.rows * x.lanes <= 16):
            yield x
