"""The thread count under quotas and affinity masks. The control groups are made up."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from models import language_model, tokens

import qcompile
from qcompile.errors import QCompileError
from qcompile.system import cgroups, openmp, threads

V1 = "rw - cgroup cgroup rw,cpu,cpuacct"
V2 = "rw,nosuid shared:9 master:2 - cgroup2 cgroup2 rw,nsdelegate"
TREES = {  # /proc/self/cgroup; the group that is mounted, and how; the limits below the mount; the cores
    "v2 in a namespace": ("0::/", "/", V2, {".": "150000 100000"}, 1.5),
    "v2 with no limit": ("0::/a", "/", V2, {"a": "max 100000"}, math.inf),
    "v2 under a tighter parent": ("0::/a/b/c", "/", V2, {"a": "50000 50000", "a/b/c": "400000 100000"}, 1),
    "v2 beside a sibling": ("0::/a/b", "/", V2, {"a/b": "300000 100000", "a/c": "100000 100000"}, 3),
    "v2 outside its namespace": ("0::/../x", "/", V2, {".": "200000 100000", "../x": "100000 100000"}, 2),
    "v1 on a host": ("3:cpuset:/z\n2:cpu,cpuacct:/a:b\n0::/z", "/", V1, {"a:b": "50000 100000", "z": "1000 9000"}, 0.5),
    "v1 with no limit": ("2:cpu,cpuacct:/", "/", V1, {".": "-1 100000"}, math.inf),
    "v1 in docker": ("2:cpu,cpuacct:/docker/f0", "/docker/f0", V1, {".": "200000 100000"}, 2),
    "v1 below a container's root": ("2:cpu:/pod/1/job", "/pod/1", V1, {".": "800000 100000", "job": "5000 2000"}, 2.5),
    "v1 named from another root": ("2:cpu:/", "/docker/f0", V1, {".": "400000 100000"}, 4),
    "v1 of another controller": ("2:cpu:/", "/", "rw - cgroup cgroup rw,cpuset", {".": "1000 1000"}, math.inf),
    "damaged": ("junk\n0::/a/b", "/", V2, {".": "300000 100000", "a": "100000 0", "a/b": "what now"}, 3),
}


@pytest.mark.parametrize("tree", TREES)
def test_the_quota_is_the_least_of_the_groups_above(tmp_path, tree):
    memberships, root, kind, limits, cores = TREES[tree]
    top = tmp_path / "my groups"
    escaped = str(top).replace("\\", "\\134").replace(" ", "\\040")
    (tmp_path / "cgroup").write_text(f"{memberships}\n")
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/sda rw\n36 27 0:32 {root} {escaped} {kind}\n")
    for name, limit in limits.items():
        (top / name).mkdir(parents=True, exist_ok=True)
        files = zip(("cpu.cfs_quota_us", "cpu.cfs_period_us"), limit.split(), strict=True)
        for file, text in [("cpu.max", limit)] if kind == V2 else files:
            (top / name / file).write_text(f"{text}\n")
    assert cgroups.cpu_quota(tmp_path) == cores
    assert cgroups.cpu_quota(tmp_path / "another system") == math.inf


@pytest.fixture
def machine(monkeypatch, request):
    """One with 16 cores and no quota, whose limits are read at each call. torch has 8 threads."""
    state, before = SimpleNamespace(quota=math.inf, cores=16), torch.get_num_threads()
    monkeypatch.delenv("QCOMPILE_CORES")
    monkeypatch.setattr(threads, "_latest", threads._Latest())
    monkeypatch.setattr(threads, "_LIFETIME", 0)
    monkeypatch.setattr(threads, "cpu_quota", lambda: state.quota)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    if "affinity" not in request.node.name:
        monkeypatch.setattr(threads, "_allowed_cores", lambda: state.cores)
    torch.set_num_threads(8)
    yield state
    torch.set_num_threads(before)


def test_torchs_count_is_lowered_to_the_limits_and_never_raised(machine, monkeypatch):
    for machine.quota, count in [(0.1, 1), (1, 1), (1.1, 1), (1.5, 2), (4, 4), (12, 8), (math.inf, 8)]:
        assert threads.thread_count() == count
    assert threads.core_count() == 16 and threads.threads_left_out() is None
    machine.quota, machine.cores = 4, 3
    assert threads.threads_left_out() == ("5 of 8 threads", "the process may run on 3 cores")
    assert threads.core_count() == 3
    monkeypatch.setenv("QCOMPILE_CORES", "6")
    assert threads.thread_count() == 6
    for bad in ("0", "1.5", "-2", "all"):
        monkeypatch.setenv("QCOMPILE_CORES", bad)
        with pytest.raises(QCompileError, match=r"QCOMPILE_CORES.*whole number"):
            threads.thread_count()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize(("is_bound", "count"), [(False, 1), (True, 6)])
def test_a_new_affinity_counts_unless_openmp_set_it(machine, monkeypatch, is_bound, count):
    runtime = SimpleNamespace(omp_get_proc_bind=lambda: is_bound, omp_get_num_procs=lambda: 6)
    monkeypatch.setattr(openmp, "RUNTIME", runtime if is_bound else openmp.RUNTIME)
    seen = []

    def pinned():
        threads.thread_count()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        seen.append(threads.thread_count())

    (thread := threading.Thread(target=pinned)).start()
    thread.join()
    assert seen == [count]


def test_torchs_own_ops_keep_to_the_quota_during_a_call_and_the_report_says_so(machine):
    machine.quota, seen = 1, []

    def watching(_, scores):
        seen.append(torch.get_num_threads())
        return scores

    model = qcompile.compile(language_model("llama", num_hidden_layers=1), kernels="reference")
    model.generate(tokens(1, 4), max_new_tokens=2, logits_processor=[watching], eos_token_id=None)
    with pytest.raises(QCompileError):
        model(torch.zeros(0))
    assert seen == [1, 1] and torch.get_num_threads() == 8
    assert "skipped 7 of 8 threads: the CPU quota is 1 core" in model.report.summary()
    machine.quota = math.inf
    assert "threads" not in model.report.summary()


def test_the_limit_reaches_mkl_and_no_other_thread(machine):
    def counts():
        lines = torch.__config__.parallel_info().splitlines()
        return {torch.get_num_threads(), *(int(x.split()[-1]) for x in lines if "mkl_get_max_threads" in x)}

    def on_a_new_thread(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    @threads.within_cpu_limits
    def call():
        seen = counts(), on_a_new_thread(counts)
        on_a_new_thread(lambda: torch.set_num_threads(3))  # as a user may, while a server runs
        return seen

    machine.quota = 2
    assert call() == ({2}, {8})
    assert (counts(), on_a_new_thread(counts)) == ({8}, {3})
