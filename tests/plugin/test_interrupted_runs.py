"""Killed runs, full disks, broken contexts and rival runs."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import pytest_benchmark

from pytest_energybench.results.storage import save_run
from pytest_energybench.system import device
from pytest_energybench.system.writing import write_whole

QUICK = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.05")
GATE = ("--benchmark-compare", "--energybench-compare-fail=energy:900%")
DONE = "import ctypes, os, signal, time, pytest\ndef test_done(energybench): energybench(sum, range(1000))\n"


def start(pytester, *flags):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *flags]
    return subprocess.Popen(command, cwd=pytester.path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def full(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("death", "flags"),
    [
        ("os.kill(os.getpid(), signal.SIGINT)", ()),
        ("os.kill(os.getpid(), signal.SIGTERM)", ()),
        ("os.kill(os.getpid(), signal.SIGKILL)", ()),
        ("ctypes.string_at(0)", ()),
        ("time.sleep(60)", ("--timeout=2", "--timeout-method=thread")),
    ],
    ids=["ctrl-c", "sigterm", "sigkill", "segfault", "hang"],
)
def test_finished_results_survive_as_a_partial_run_that_is_no_baseline(pytester, saved, death, flags):
    pytester.makepyfile(f"{DONE}def test_dies(energybench): energybench(lambda: {death})")
    assert pytester.runpytest_subprocess(*QUICK, "--benchmark-save=night", *flags).ret != 0
    gate = (*QUICK, "-k", "test_done", "--energybench-compare-fail=energy:900%")
    pytester.runpytest(*gate, "--benchmark-compare").stderr.fnmatch_lines(["*no baseline*0001_night*(partial)*"])
    (run,) = saved.runs()
    assert run["energybench"]["partial"]
    assert list(saved()) == ["test_done"]
    pytester.runpytest_subprocess(*gate, "--benchmark-compare=0001").assert_outcomes(passed=1, deselected=1)
    assert len(list(pytester.path.glob(".benchmarks/*/*"))) == 1


def test_a_hung_call_times_out_alone(pytester):
    pytester.makepyfile(f"import time\ndef test_hangs(energybench): energybench(time.sleep, 60)\n{DONE}")
    pytester.runpytest_subprocess(*QUICK, "--timeout=1").assert_outcomes(passed=1, failed=1)


def test_runs_that_save_at_once_all_land(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda number: save_run(tmp_path, "same", str(number)), range(40)))
    assert sorted(path.name for path in paths) == [f"{number:04}_same.json" for number in range(1, 41)]
    assert sorted(int(path.read_text()) for path in tmp_path.iterdir()) == list(range(40))


def test_a_full_disk_spoils_no_earlier_run_and_loses_no_result(pytester, saved, monkeypatch):
    pytester.makepyfile(DONE)
    pytester.runpytest(*QUICK, "--benchmark-save=first")
    before = saved.runs()

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        result = pytester.runpytest(*QUICK, "--benchmark-save=second")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*could not be saved*No space left*"])
    assert saved.runs() == before
    pytester.runpytest(*QUICK).stdout.fnmatch_lines(["*stored the 1 results*0002_second_partial.json"])


def test_a_full_disk_leaves_the_earlier_json_and_report_whole(pytester, monkeypatch):
    pytester.makepyfile(DONE)
    names = (
        ["run.md", "out/run.json"]
        if tuple(map(int, pytest_benchmark.__version__.split(".")[:2])) >= (5, 3)
        else ["run.md"]
    )
    flags = ["--energybench-report=run.md", *(f"--benchmark-json={name}" for name in names[1:])]
    assert pytester.runpytest(*QUICK, *flags).ret == pytest.ExitCode.OK
    before = {name: (pytester.path / name).read_text() for name in names}
    monkeypatch.setattr(os, "fsync", full)
    result = pytester.runpytest(*QUICK, *flags)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    for name, text in before.items():
        result.stdout.fnmatch_lines([f"*ERROR*{name}*No space left*"])
        assert (pytester.path / name).read_text() == text
    assert not list(pytester.path.rglob("*.tmp"))


def test_a_written_file_keeps_its_link_and_its_mode_and_a_pipe_stays_a_pipe(tmp_path):
    target, link, pipe = tmp_path / "target", tmp_path / "link", tmp_path / "pipe"
    target.touch(0o640)
    link.symlink_to(target)
    write_whole(link, "new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o640)
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(pipe.read_text)
        write_whole(pipe, "piped")
    assert read.result() == "piped"


def test_a_run_that_exits_early_with_0_is_partial_and_fails_its_gate(pytester, saved, monkeypatch):
    leaves = "def test_leaves():\n    if 'LEAVE' in os.environ: pytest.exit('enough', 0)\n"
    pytester.makepyfile(f"{DONE}{leaves}def test_later(energybench): energybench(sum, range(1000))")
    pytester.runpytest(*QUICK, "--benchmark-autosave")
    monkeypatch.setenv("LEAVE", "")
    result = pytester.runpytest(*QUICK, *GATE, "--benchmark-autosave")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*ended before it reached *test_later*"])
    assert [run["energybench"]["partial"] for run in saved.runs()] == [False, True]


def test_a_run_that_xdist_gives_up_on_is_partial(pytester, saved):
    pytester.makepyfile(f"{DONE}def test_dies(): os._exit(1)\ndef test_never_runs(): pass")
    pytester.runpytest_subprocess(*QUICK, "-n1", "--max-worker-restart=0", "--benchmark-autosave")
    assert saved.runs()[0]["energybench"]["partial"]
    assert list(saved()) == ["test_done"]


def test_selecting_tests_under_xdist_makes_none_vanish(pytester, saved):
    pytester.makepyfile(f"{DONE}def test_other(energybench): energybench(sum, range(1000))\ndef test_plain(): pass")
    pytester.runpytest(*QUICK, "--benchmark-autosave")
    result = pytester.runpytest_subprocess(
        *QUICK, *GATE, "-n1", "--benchmark-only", "--benchmark-autosave", "-k", "not other"
    )
    result.assert_outcomes(passed=1, skipped=1)
    marks = saved.runs()[-1]["energybench"]
    assert (marks["vanished"], marks["partial"]) == ([], False)


POISON = """
import pytest
from pytest_energybench.system import device

def poison(now):
    if now == {when!r}:
        device.context_error = lambda: "CUDA error: an illegal memory access was encountered"

@pytest.fixture
def tensors():
    poison("setup")
    yield
    poison("teardown")

def test_poisons(energybench, tensors):
    poison("call")
    energybench(sum, range(1000))
"""


@pytest.mark.parametrize(
    ("when", "outcomes"), [("setup", {"errors": 1}), ("call", {"failed": 1}), ("teardown", {"passed": 1, "errors": 1})]
)
def test_a_poisoned_context_stops_the_run_and_says_how_to_go_on(pytester, monkeypatch, when, outcomes):
    monkeypatch.setattr(device, "context_error", device.context_error)  # to have it put back
    pytester.makepyfile(POISON.format(when=when) + DONE)
    result = pytester.runpytest(*QUICK)
    result.assert_outcomes(**outcomes)
    result.stdout.fnmatch_lines(["this test poisoned the CUDA context*illegal memory access*--deselect*test_poisons*"])


def test_under_xdist_a_poisoned_worker_is_replaced_and_no_later_test_is_blamed(pytester, saved):
    pytester.makepyfile(POISON.format(when="call") + DONE)
    result = pytester.runpytest_subprocess(*QUICK, "-n1", "--benchmark-autosave", "--junitxml=junit.xml")
    result.assert_outcomes(failed=1, passed=1)
    assert {name: record["outcome"] for name, record in saved().items()} == {
        "test_poisons": "failed",
        "test_done": "passed",
    }
    assert not saved.runs()[0]["energybench"]["partial"]
    assert (pytester.path / "junit.xml").read_text().count("<testcase") == 2
    result.stdout.fnmatch_lines(["*replacing crashed worker*"])


HOLDS = """
import os, pathlib, time
def test_holds(energybench):
    pathlib.Path(f"began-{os.getpid()}").touch()
    time.sleep(float(os.environ["HOLD_S"]))
    energybench(sum, range(1000))
"""


def test_a_second_run_waits_for_the_sensor_and_a_killed_holder_leaves_no_lock(pytester, monkeypatch):
    pytester.makepyfile(HOLDS)
    monkeypatch.setenv("HOLD_S", "60")
    with start(pytester, *QUICK) as first:
        wait_for((pytester.path / f"began-{first.pid}").exists)
        monkeypatch.setenv("HOLD_S", "0")
        with start(pytester, *QUICK) as second:
            waiting = next(line for line in second.stdout if "waiting" in line)
            began_early = (pytester.path / f"began-{second.pid}").exists()
            first.kill()
            assert "1 passed" in second.stdout.read()
    assert f"process {first.pid} is measuring" in waiting
    assert not began_early


@pytest.mark.rig
@pytest.mark.parametrize(("death", "flags"), [(signal.SIGKILL, ()), (signal.SIGINT, ()), (signal.SIGKILL, ("-n1",))])
@pytest.mark.thorough
def test_the_monitor_process_never_outlives_pytest(pytester, gpus, death, flags):
    gpus("a100")
    pytester.makepyfile("""
        import pathlib, time
        def test_long(energybench): energybench(lambda: (pathlib.Path("began").touch(), time.sleep(60)))
    """)
    with start(pytester, "--energybench", "--energybench-gpus=0", *flags) as process:
        wait_for((pytester.path / "began").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        (monitor,) = [child for child in children if "pytest_energybench.measure.monitor" in child.cmdline()]
        process.send_signal(death)
        process.communicate(timeout=40)

    def gone():
        try:
            return monitor.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(gone)
