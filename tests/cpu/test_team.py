"""Teams on each kind of threads, and how they adapt to slow and shared cores. Times here are made up."""

import ctypes
import ctypes.util
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path

import pytest

from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa, load
from qcompile.system import openmp

MS = 1_000_000


@pytest.fixture
def team():
    library = load(Toolchain.find(chosen_isa()).build(Path(__file__).with_name("team.cpp").read_text()))
    library.qc_use_openmp.argtypes, library.qc_use_openmp.restype = [c_void_p], ctypes.c_bool
    library.forget()
    return library


@pytest.fixture(params=["torch's OpenMP", "LLVM's OpenMP", "own pool"])
def threaded(request, team):
    runtime = openmp.RUNTIME if request.param.startswith("torch") else None
    if request.param.startswith("LLVM"):  # whose entry points are those of Intel's, on Windows
        runtime = ctypes.CDLL(ctypes.util.find_library("omp") or pytest.skip("libomp is not installed"))
    assert team.qc_use_openmp(runtime and runtime._handle) == (runtime is not None)
    return team


def counts_right(team, threads, tasks, rounds=6):
    counts = (c_int * (tasks * (rounds + 1)))()
    size = team.count_rounds(threads, tasks, rounds, counts)
    return 1 <= size <= threads and list(counts) == [number for number in range(rounds + 1) for _ in range(tasks)]


def observe(team, end, length, lost, work):
    team.observe(len(lost), c_int64(end), c_int64(length), *((c_int64 * len(x))(*x) for x in (lost, work)))


def run_lengths(team, size, tasks):
    team.run_lengths(size, tasks, lengths := (c_int * size)())
    return list(lengths)


def test_each_task_runs_once_between_barriers(threaded):
    for threads, tasks in [(1, 5), (2, 101), (3, 2), (7, 3), (7, 100)]:
        threaded.forget()
        assert counts_right(threaded, threads, tasks)
    threaded.forget()
    for turn in range(1, 20):
        observe(threaded, turn * MS, 2 * MS, [0] * 3, [900, 200, 500])
    assert run_lengths(threaded, 3, 16) == [9, 2, 5] and counts_right(threaded, 3, 16)


def test_the_others_take_the_tasks_of_a_late_thread(threaded):
    takers = (c_int * 50)()
    assert threaded.share_with_a_latecomer(3, 50, takers) == 3
    assert set(takers) <= {1, 2}


def test_callers_that_overlap_get_a_pool_each(team):
    team.qc_use_openmp(None)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda turn: counts_right(team, 2 + turn % 2, 40), range(60)))


FORK_AND_EXIT = """
import ctypes, os, sys, threading, time
team = ctypes.CDLL(sys.argv[1])
def size(): return team.share_with_a_latecomer(3, 9, (ctypes.c_int * 9)())
assert size() == 3
if not os.fork(): os._exit(size() != 3)
time.sleep(0.02)  # after which the workers are asleep
assert os.wait()[1] == 0 and size() == 3
threading.Thread(target=lambda: [size() for _ in iter(int, 1)], daemon=True).start()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_pool_survives_a_fork_and_an_exit_during_a_call(team):
    subprocess.run([sys.executable, "-S", "-W", "ignore", "-c", FORK_AND_EXIT, team._name], check=True, timeout=60)


def test_runs_end_as_early_as_they_can(team):
    chance = random.Random(0)
    for size in (2, 3, 8, 24, 64):
        team.forget()
        rates = [1000, 400, *(chance.choice([1000, 1000, 800, 400]) for _ in range(size - 2))]
        for turn in range(1, 40):
            observe(team, turn * 20 * MS, 2 * MS, [0] * size, rates)
        for tasks in (0, 1, 3, size, 18, 96, 1537):
            lengths = run_lengths(team, size, tasks)
            ends = sorted(count / rate for rate in rates for count in range(1, tasks + 1))
            assert sum(lengths) == tasks and min(lengths) >= 0
            assert max(x / rate for x, rate in zip(lengths, rates, strict=True)) <= 1.02 * [0, *ends][tasks]


def test_noise_and_stalls_leave_shares_even_and_a_core_can_recover(team):
    chance = random.Random(0)
    for turn in range(1, 200):
        is_stalled = turn % 10 == 0
        work = [300 if is_stalled else 1000, *(chance.randint(900, 1100) for _ in range(7))]
        observe(team, turn * 20 * MS, 4 * MS, [2 * MS * is_stalled, *[0] * 7], work)
        assert run_lengths(team, 8, 800) == [100] * 8
    for work, share in [(500, 53), (1000, 100)]:
        for _ in range(30):
            observe(team, 5000 * MS, 2 * MS, [0] * 8, [work, *[1000] * 7])
        assert run_lengths(team, 8, 800)[0] == pytest.approx(share, abs=1)


@pytest.mark.parametrize(
    ("lost", "left"),
    [([0.5, *[0] * 15], 15), ([0.6] * 16, 8), ([0.7, 0.7], 1), ([0.01] * 16, 16), ([0.3, 0.3], 2)],
    ids=["a shared core", "two programs", "two threads on one core", "a hypervisor", "a fractional quota"],
)
def test_only_threads_that_cost_more_than_they_save_are_left_out(team, lost, left):
    size, now = len(lost), 0
    while team.allowed(size, c_int64(now)) == size and now < 3000 * MS:
        observe(team, now := now + 100 * MS, 100 * MS, [int(x * 100 * MS) for x in lost], [0] * size)
    assert [team.allowed(size, c_int64(now + later * MS)) for later in (100, 300)] == [left, size]


def test_a_full_team_is_tried_less_often_while_it_keeps_losing(team):
    now, pauses = 0, []
    for calm in (0, 0, 0, 0, 1000):
        observe(team, now := now + (calm + 100) * MS, 100 * MS, [90 * MS] * 2, [0, 0])
        pauses.append(next(x for x in range(0, 9000, 100) if team.allowed(2, c_int64(now + x * MS)) == 2))
        now += pauses[-1] * MS
    assert pauses == [200, 400, 800, 800, 200]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows counts cycles")
def test_no_time_seems_lost_where_a_threads_clock_moves_in_ticks(team):
    with ThreadPoolExecutor(1) as caller:  # each thread tries the clock once
        caller.submit(team.time_a_wait, c_int64(1000 * MS), c_int64(2 * MS), gained := (c_int64 * 2)()).result()
    assert gained[0] >= gained[1] >= 2 * MS
