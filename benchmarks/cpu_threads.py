"""Decode and prefill speed under a CPU quota of one core, with one slow core, and with one shared core.

    python benchmarks/cpu_threads.py ARTIFACT [--rounds 5] [--new-tokens 128] [--prompt-tokens 512] [--only NAME...]

It needs Linux, and two or more threads. Each measurement is a forked process. For the quota, that process joins a new
control group below this one's, which takes root or a delegated group. A core is made slow by a timer, whose handler
takes part of every 40 microseconds from one thread. A core is shared by tying a busy process to it.

The cases take turns within each round, and figures are medians. The exit status is 1 if the quota costs more than 10%
of one thread's speed or cannot be set, or if any case changes a logit.
"""

import argparse
import contextlib
import ctypes
import hashlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

import qcompile
from qcompile.cli.timing import Stopwatch, without_lookup
from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa, load

SLOWING = """
#include <signal.h>
#include <time.h>

static long long now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

extern "C" __attribute__((visibility("default"))) int slow_down(int thread) {
  struct sigaction action = {};
  action.sa_handler = [](int) { for (const long long start = now(); now() < start + 10000;) {} };
  action.sa_flags = SA_RESTART;
  sigevent event = {};
  event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = SIGUSR1, event._sigev_un._tid = thread;
  timer_t timer;
  const itimerspec period = {{0, 40000}, {0, 40000}};
  return sigaction(SIGUSR1, &action, nullptr) || timer_create(CLOCK_MONOTONIC, &event, &timer) ||
         timer_settime(timer, 0, &period, nullptr);
}
"""
ONE, ALL, QUOTA, SLOW_ALONE, SLOW = "one thread", "all threads", "quota", "slow core alone", "one slow core"
CASES = (ONE, ALL, QUOTA, "affinity", SLOW_ALONE, SLOW, "one shared core")


class Result(NamedTuple):
    decode: float
    prefill: float
    logits: str  # a hash


def slowing() -> ctypes.CDLL:
    return load(Toolchain.find(chosen_isa()).build(SLOWING))


@contextlib.contextmanager
def group_with_one_core() -> Iterator[Path]:
    """Raises `OSError` without the right to make one, or where version 2 gives child groups no CPU controller."""
    own = {x.split(":")[1]: x.split(":", 2)[2] for x in Path("/proc/self/cgroup").read_text().splitlines()}
    v1 = next((x for x in own if "cpu" in x.split(",")), "")
    (group := Path(f"/sys/fs/cgroup/{v1}/{own[v1]}/qcompile-{os.getpid()}")).mkdir()
    try:
        limit = (group / "cpu.cfs_period_us").read_text() if v1 else "100000 100000"
        (group / ("cpu.cfs_quota_us" if v1 else "cpu.max")).write_text(limit)
        yield group
    finally:
        group.rmdir()


@contextlib.contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
            yield
        finally:
            process.kill()


def busiest_thread(among: Callable[[int], bool]) -> int:
    return max((x for x in psutil.Process().threads() if among(x.id)), key=lambda x: x.user_time).id


def timed(prompt: int, steps: int) -> tuple[Stopwatch, torch.Tensor]:
    ids, watch = torch.randint(1000, (1, prompt), generator=torch.Generator().manual_seed(0)), Stopwatch()
    settings = {"do_sample": False, "eos_token_id": None, "streamer": watch, **without_lookup(MODEL)}
    return watch, MODEL.generate(ids, max_new_tokens=steps, **settings)


def measured(case: str, group: Path | None) -> Result:
    """Runs in a new process, and leaves it changed."""
    if case in (ONE, SLOW_ALONE):
        torch.set_num_threads(1)
    if case == "affinity":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if group:
        (group / "cgroup.procs").write_text(str(os.getpid()))
    if case in (QUOTA, "affinity"):
        time.sleep(0.6)  # until the limits are read again
    timed(1, 16)
    if case in (SLOW_ALONE, SLOW):
        thread = busiest_thread(lambda id: (id == threading.get_native_id()) == (case == SLOW_ALONE))
        if slowing().slow_down(thread):
            raise OSError("the timer cannot be set")
    timed(1, 16)
    decode, tokens = timed(1, ARGUMENTS.new_tokens + 1)
    prefill = ARGUMENTS.prompt_tokens / timed(ARGUMENTS.prompt_tokens, 1)[0].prefill_seconds
    logits = MODEL.generate(tokens[:, :24], max_new_tokens=4, output_logits=True, return_dict_in_generate=True).logits
    return Result(decode.decode_rate, prefill, hashlib.sha256(torch.cat(logits).numpy()).hexdigest())


def run(case: str) -> Result:
    setting = {QUOTA: group_with_one_core, "one shared core": busy_neighbour}.get(case, contextlib.nullcontext)
    with setting() as group, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measured, case, group).result()


def show(results: dict[str, list[Result]], threads: int) -> bool:
    """Print the table, and give whether the quota met its bar."""
    rates = {case: [statistics.median(x[kind] for x in found) for kind in (0, 1)] for case, found in results.items()}
    if rates.keys() >= {ONE, ALL, SLOW_ALONE}:
        speeds = [(slow / one, team) for slow, one, team in zip(rates[SLOW_ALONE], rates[ONE], rates[ALL], strict=True)]
        rates["(all at the slow core's pace)"] = [team * speed for speed, team in speeds]
        rates["(the sum of the cores' speeds)"] = [team * (threads - 1 + speed) / threads for speed, team in speeds]
    print(f"{threads} threads, {chosen_isa().label}\n\n| tokens/s | decode | of one thread | prefill | of one thread |")
    print("| --- " * 5 + "|")
    for case, found in rates.items():
        cells = (f"{rate:,.1f} | {rate / one:.2f}" for rate, one in zip(found, rates[ONE], strict=True))
        print(f"| {case} | {' | '.join(cells)} |")
    return all(rate >= 0.9 * one for rate, one in zip(rates.get(QUOTA, rates[ONE]), rates[ONE], strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    ARGUMENTS = parser.parse_args()
    if torch.get_num_threads() < 2:
        parser.error("torch has one thread. Unset OMP_NUM_THREADS.")
    cases, is_complete = list(dict.fromkeys([ONE, *ARGUMENTS.only])), True
    try:
        with group_with_one_core() if QUOTA in cases else contextlib.nullcontext():
            pass
    except OSError as error:
        print(f"No quota can be set ({error}). Run as root, or run `qcompile bench` under `docker run --cpus 1`.")
        cases, is_complete = [x for x in cases if x != QUOTA], False
    MODEL = qcompile.load(ARGUMENTS.artifact)
    slowing(), timed(ARGUMENTS.prompt_tokens, 2)  # these build what they need
    MODEL.generate(torch.ones(1, 2, dtype=torch.int64), max_new_tokens=1, return_dict_in_generate=True)
    rounds = [{case: run(case) for case in cases} for _ in range(ARGUMENTS.rounds)]
    is_fast = show({case: [x[case] for x in rounds] for case in cases}, torch.get_num_threads())
    is_same = len({result.logits for x in rounds for result in x.values()}) == 1
    print(f"\nThe logits {'have the same bits in every case' if is_same else 'DIFFER between cases'}.")
    sys.exit(not (is_complete and is_fast and is_same))
