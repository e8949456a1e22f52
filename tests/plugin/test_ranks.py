"""Collectives: one pytest for each rank, over gloo, on simulated cards whose true energy is known."""

import dataclasses
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import rig

pytestmark = [pytest.mark.rig, pytest.mark.thorough]
PRELUDE = """
import datetime, os, pytest, rig, torch, torch.distributed as dist

RANK = int(os.environ["RANK"])
gpu, COST = rig.Gpu(int(os.environ["LOCAL_RANK"])), float(os.environ.get("COST", 1))

@pytest.fixture(scope="module", autouse=True)
def group():
    meeting = dict(init_method=os.environ["STORE"], rank=RANK, world_size=2) if "STORE" in os.environ else {}
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60), **meeting)
    yield
    dist.destroy_process_group()

def all_reduce(seconds=0.02):
    '''The cards draw unlike powers, and the host runs ahead of them.'''
    gpu.launch(200 + 100 * RANK, seconds * COST)
    dist.all_reduce(total := torch.ones(1))
    return int(total)

def test_all_reduce(energybench):
    assert energybench.pedantic(all_reduce, sync=gpu.synchronize) == 2
    assert len(energybench.result.meter.devices) == 2
"""
JOULES = (200 + 300) * 0.02
NO_HEAT = {"leak_w_per_k": 0, "creep_share": 0}
PYTEST = ("-m", "pytest", "--energybench", "-p", "no:cacheprovider", "--tb=short")
GATE = ("--benchmark-compare", "--energybench-compare-fail=energy:10%")


@dataclasses.dataclass
class Job:
    pytester: pytest.Pytester

    def write(self, source=""):
        self.pytester.makepyfile(test_job=PRELUDE + textwrap.dedent(source))
        return self

    def under_torchrun(self, *flags):
        port = free_port()
        launcher = (
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        )
        return self.pytester.run(sys.executable, *launcher, *PYTEST, *flags, timeout=120)

    def by_hand(self, *flags, hosts=None):
        """Each rank's exit status and output. `hosts` are the variables of a host for each rank."""
        store, ranks = self.pytester.path / f"store-{free_port()}", []
        for rank in range(2):
            place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0 if hosts else rank, "STORE": store.as_uri()}
            variables = {
                **os.environ,
                **(hosts[rank] if hosts else {}),
                **{key: str(one) for key, one in place.items()},
            }
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            ranks.append(subprocess.Popen([sys.executable, *PYTEST, *flags], env=variables, **output))
        outputs = [process.communicate(timeout=120)[0] for process in ranks]
        print(*outputs)
        return [process.returncode for process in ranks], outputs


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def job(pytester, gpus, monkeypatch):
    gpus("h100", "h100", **NO_HEAT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return Job(pytester).write()


def energy(record):
    return record["metrics"]["energy"]["value"]


def test_under_torchrun_there_is_one_record_of_all_the_cards_and_one_saved_run(job, saved):
    job.write("""
        def test_window(energy_meter):
            with energy_meter.window(sync=gpu.synchronize):
                for _ in range(100):
                    all_reduce()

        def test_with_a_setup(energybench):
            energybench.pedantic(lambda: all_reduce(0.1), setup=dist.barrier, sync=gpu.synchronize)

        def test_kernel(energybench):
            def summed(x):
                return dist.all_reduce(x)
            def gathered(x):
                dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
                x.copy_(sum(parts))
            energybench.kernel(summed, (torch.randn(2**20),), reference=gathered, mutates="x")
    """)
    assert job.under_torchrun("--benchmark-autosave").ret == 0
    assert len(saved.runs()) == 1
    records = saved()
    assert energy(records["test_all_reduce"]) == pytest.approx(JOULES, rel=0.01)
    assert energy(records["test_window"]) == pytest.approx(100 * JOULES, rel=0.03)
    assert energy(records["test_with_a_setup"]) == pytest.approx(5 * JOULES, rel=0.03)
    assert records["test_all_reduce"]["method"] == {"ranks": "2"}
    assert records["test_kernel"]["details"]["correctness"] == "checked"


def test_every_ranks_exit_status_follows_the_one_verdict(job, monkeypatch):
    assert job.by_hand("--benchmark-autosave")[0] == [0, 0]
    assert job.by_hand(*GATE)[0] == [0, 0]
    monkeypatch.setenv("COST", "1.5")
    statuses, (_, followers) = job.by_hand(*GATE)
    assert statuses == [1, 1]
    assert "it failed on rank 0: regressed: energy +" in followers


def test_ranks_on_other_hosts_add_their_own_cards(job, saved, rig_library, tmp_path):
    hosts = []
    for serial, name in enumerate(("h100", "a100"), start=1):
        (folder := tmp_path / name).mkdir()
        shutil.copy(rig_library, folder)
        card = dataclasses.replace(rig.all_cards()[name], serial=serial, limit_w=400, **NO_HEAT)
        hosts.append(rig.start(folder, [card]) | {"ENERGYBENCH_LOCK_DIR": str(folder)})
    assert job.by_hand("--benchmark-autosave", hosts=hosts)[0] == [0, 0]
    record = saved()["test_all_reduce"]
    assert energy(record) == pytest.approx(JOULES, rel=0.01)
    assert [one["energy"]["value"] for one in record["meter"]["devices"]] == pytest.approx([4, 6], rel=0.015)


def test_a_rank_that_fails_or_dies_fails_the_run_at_once_and_what_was_measured_is_kept(job, saved):
    job.write("""
        import itertools

        def test_fails_before(energybench):
            assert RANK == 0, "only here"
            energybench.pedantic(all_reduce, sync=gpu.synchronize)

        def test_fails_after(energybench):
            energybench.pedantic(all_reduce, sync=gpu.synchronize)
            assert RANK == 0

        def test_dies(energybench):
            calls = itertools.count()
            def work():
                return os._exit(9) if RANK and next(calls) > 30 else gpu.launch(200, 0.02)
            energybench.pedantic(work, sync=gpu.synchronize)

        def test_never_runs(energybench):
            energybench.pedantic(all_reduce, sync=gpu.synchronize)
    """)
    statuses, (leaders, _) = job.by_hand("--benchmark-autosave")
    assert statuses == [1, 9]
    assert "on rank 1, this test failed before it was measured: AssertionError: only here" in leaders
    assert "another rank has died" in leaders
    assert "3 failed, 1 passed" in leaders
    outcomes = {name: record["outcome"] for name, record in saved().items()}
    assert outcomes == {"test_all_reduce": "passed", "test_fails_after": "failed"}
    assert saved.runs()[0]["energybench"]["partial"]


def test_the_manuals_example_counts_every_ranks_cpu_time(job, saved):
    manual = (Path(__file__).parents[2] / "docs/long-runs.md").read_text()
    spins = """
def test_spins(energybench):
    def spin():
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
    energybench(spin)
    energybench.pedantic(spin, setup=spin)
"""
    job.pytester.makepyfile(test_job="import time\n" + re.findall(r"```python\n(.*?)```", manual, re.S)[0] + spins)
    assert job.under_torchrun("--energybench-meter=estimate", "--benchmark-autosave").ret == 0
    assert saved()["test_all_reduce"]["method"] == {"ranks": "2"}
    for name in ("test_spins", "test_spins#2"):
        assert energy(saved()[name]) == pytest.approx(2 * 10 * 0.002, rel=0.1)


def test_ranks_with_other_tests_do_not_start(job):
    result = job.write("if RANK: del test_all_reduce\ndef test_both(energybench): dist.barrier()").under_torchrun()
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*no energy test is run, as rank 1 has other ones*"])


@pytest.mark.parametrize(("flag", "words"), [("--energybench-against=.", "cannot take turns"), ("-n2", "Drop -n")])
def test_what_ranks_cannot_do_is_refused_at_once(pytester, monkeypatch, flag, words):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    result = pytester.runpytest("--energybench", flag)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert words in result.stderr.str()
