import json
import os
import platform
import pty
import subprocess
import sys

import pytest

QUICK = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.1", "--benchmark-autosave")
# Burns CPU time, not wall time, so the estimate is the same however busy the machine is.
BURN = """
import subprocess, sys, threading, time, pytest

def burn(seconds=0.005):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
    return "done"
"""


@pytest.fixture
def run(pytester):
    def run(source, *flags):
        pytester.makepyfile(test_it=BURN + source)
        return pytester.runpytest(*flags)

    return run


def value(record, metric="energy"):
    return record["metrics"][metric]["value"]


def test_the_stored_record_and_the_table(run, saved):
    source = """
def test_it(energybench):
    assert energybench.pedantic(burn, kwargs={"seconds": 0.004}, units={"token": 8, "letter": len}) == "done"
    energy = energybench.result.metrics["energy_per_token"]
    assert energy.low <= energy.value <= energy.high and energy.unit == "J"
    energybench.extra_info["mine"] = 1
"""
    result = run(source, *QUICK, "--energybench-watts-per-core=20")
    result.assert_outcomes(passed=1, warnings=0)
    result.stdout.fnmatch_lines(["*estimated at 20 W*", "test *est. energy*", "test_it*mJ/token*±*W*ms*"])
    record, (row,) = saved()["test_it"], saved.runs()[0]["benchmarks"]
    assert value(record) == pytest.approx(0.08, rel=0.1)
    assert value(record, "energy_per_token") == pytest.approx(value(record) / 8)
    assert value(record, "energy_per_letter") == pytest.approx(value(record) / 4)
    assert value(record, "power") * value(record, "time") == pytest.approx(value(record))
    assert (record["schema"], record["outcome"], record["warnings"]) == (1, "passed", [])
    assert (record["meter"]["kind"], record["meter"]["estimated"]) == ("estimate", True)
    assert row["stats"]["min"] <= value(record, "time") <= row["stats"]["max"]
    assert row["extra_info"]["mine"] == 1


def test_the_estimate_counts_threads_and_children_and_not_sleep_or_setup(run, saved):
    source = """
CHILD = "import sys, time\\nfor line in sys.stdin:\\n u = time.process_time() + 0.02\\n while time.process_time() < u: pass\\n print(flush=True)"

def test_thread(energybench):
    def work():
        thread = threading.Thread(target=burn, args=(0.02,))
        thread.start(), thread.join()
    energybench(work)

def test_living_child(energybench):
    with subprocess.Popen([sys.executable, "-uc", CHILD], stdin=-1, stdout=-1, bufsize=0) as child:
        energybench(lambda: (child.stdin.write(b"\\n"), child.stdout.readline()))

def test_sleep(energybench):
    energybench(lambda: (burn(0.02), time.sleep(0.02)))

def test_setup(energybench):
    energybench.pedantic(burn, setup=lambda: (burn(0.03), ((0.02,), {}))[1])

def test_window(energy_meter):
    with energy_meter.window() as window:
        subprocess.run([sys.executable, "-Sc", "import time\\nwhile time.process_time() < 0.3: pass"])
        window.units["token"] = 15
    assert window.result.metrics["energy_per_token"].value == pytest.approx(0.2, rel=0.15)
"""  # noqa: E501
    run(source, *QUICK).assert_outcomes(passed=5)
    for name in ("test_thread", "test_living_child", "test_sleep", "test_setup"):
        assert value(saved()[name]) == pytest.approx(0.2, rel=0.15), name


def test_a_count_that_varies_is_taken_from_every_call(run, saved):
    source = """
def test_it(energybench):
    import itertools
    counts = itertools.cycle([1, 3])
    energybench.pedantic(lambda: burn(0.0005) and next(counts), units={"token": lambda count: count})
"""
    run(source, *QUICK)
    assert value(saved()["test_it"]) / value(saved()["test_it"], "energy_per_token") == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("flags", [(), ("--energybench", "--benchmark-disable")])
def test_unmeasured_the_work_runs_once(run, flags):
    source = """
def test_once(energybench, energy_meter):
    calls = []
    assert energybench.pedantic(lambda: calls.append("call") or 7, setup=lambda: calls.append("setup")) == 7
    with energy_meter.window() as window:
        window.units["token"] = 3
    assert calls == ["setup", "call"]
    assert not energybench.result and not window.result and not energybench.enabled

def test_reads_a_figure(energybench):
    energybench(burn)
    assert energybench.result.metrics["energy"].value < 0
"""
    run(source, *flags).assert_outcomes(passed=1, skipped=1, warnings=0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[energybench.pedantic(burn, name='one') for _ in 'ab']", "*two calls named 'one'*"),
        ("energybench.pedantic(burn, name='a::b')", "*'a::b' cannot name a call*"),
        ("energybench.pedantic(burn, units={'token': 0})", "the count of 'token' is 0*"),
        ("energybench.pedantic(burn, units={'token': lambda _: 0})", "the count of 'token' is 0*"),
        ("energybench.pedantic(burn, units={'token': float('nan')})", "the count of 'token' is nan*"),
        ("energybench.result", "*no result yet*"),
    ],
)
def test_misuse_is_named(run, body, message):
    result = run(f"def test_it(energybench):\n    {body}", *QUICK)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([message])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--energybench-meter=nvm", "--energybench-meter: unknown meter 'nvm'. Did you mean 'nvml'?"),
        ("--energybench-max-time=soon", "--energybench-max-time: 'soon' is not a positive amount in s*"),
        ("--energybench-watts-per-core=-1", "--energybench-watts-per-core: '-1' is not a positive amount*"),
        ("--energybench-gpus=0", "*names GPUs, which the estimate meter cannot see*"),
        ("--energybench-report=out.pdf", "*out.pdf*"),
        ("-pno:benchmark", "*Remove `-p no:benchmark`*"),
    ],
)
def test_a_bad_option_is_a_usage_error(run, flag, message):
    result = run("", "--energybench", "--energybench-meter=estimate", flag)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {message}"])


def test_nvml_by_name_is_a_usage_error_where_it_is_missing(run, monkeypatch):
    import pynvml

    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    run("", "--energybench", "--energybench-meter=nvml").stderr.fnmatch_lines(["*NVML is not available*"])


@pytest.mark.parametrize("meter", ["auto", "estimate"])
def test_the_estimate_never_stands_in_for_a_gpu(run, saved, monkeypatch, meter):
    monkeypatch.setattr("pytest_energybench.system.device.uuids_in_use", lambda: ("0000-no-such-card",))
    result = run("def test_it(energybench): energybench(burn)", *QUICK, f"--energybench-meter={meter}")
    result.assert_outcomes(failed=1)
    result.stdout.re_match_lines([".*(NVML is not available|matches no GPUs|sees only the CPU)"])
    assert not saved.runs()


def test_options_work_as_ini_keys(run, pytester, saved):
    keys = ["= true", "_meter = estimate", "_max_time = 0.05", "_watts_per_core = 3"]
    pytester.makeini("[pytest]\n" + "\n".join(f"energybench{key}" for key in keys))
    run("def test_it(energybench): energybench(burn)", "--benchmark-autosave")
    assert saved()["test_it"]["meter"]["watts_per_core"] == 3


def test_the_stock_tools_work_on_our_runs_and_plain_benchmarks_run_beside(run, pytester, saved):
    source = """
@pytest.mark.benchmark(group="g")
@pytest.mark.parametrize("thing", [object()], ids=["odd"])
def test_ours(energybench, thing): energybench(burn)
def test_plain(benchmark): benchmark.pedantic(burn, rounds=2)
def test_other(): assert burn()
"""
    run(source, *QUICK, "--benchmark-json=out.json", "--benchmark-only").assert_outcomes(passed=2, skipped=1)
    rows = {row["name"]: row for row in json.loads((pytester.path / "out.json").read_text())["benchmarks"]}
    assert rows["test_ours[odd]"]["group"] == "g"
    assert "energybench" in rows["test_ours[odd]"]["extra_info"]
    assert saved()["test_plain"] is None

    again = run(source, *QUICK, "--benchmark-compare", "--benchmark-histogram=plot", "--benchmark-compare-fail=min:9")
    again.assert_outcomes(passed=3)
    again.stdout.fnmatch_lines(["*against 0001*", "*test_ours*%*"])
    assert list(pytester.path.glob("plot*.svg"))
    stock = pytester.run(sys.executable, "-m", "pytest_benchmark", "compare")
    stock.stdout.fnmatch_lines(["test_ours*(0001*"])
    stock.stdout.fnmatch_lines(["test_ours*(0002*"])


def test_switched_off_it_imports_nothing_heavy_and_collects_no_data(pytester):
    pytester.makeconftest("from pytest_energybench import engine, kernel")
    pytester.makefile(".json", data='{"workload": "w", "entries": []}')
    pytester.makepyfile("""
        import sys
        def test_it(energybench):
            assert energybench(sum, [1, 2]) == 3
            assert not {"torch", "numpy", "pydantic", "pynvml", "yaml", "psutil"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_named_file_that_is_not_ours_is_an_error_and_a_walked_one_is_not(pytester):
    pytester.makefile(".json", package='{"name": "left-pad"}')
    assert pytester.runpytest("--energybench").ret == pytest.ExitCode.NO_TESTS_COLLECTED
    pytester.runpytest("--energybench", "package.json").stdout.fnmatch_lines(["*package.json: not recognised*"])


def test_a_long_item_shows_progress_on_a_terminal(pytester):
    pytester.makepyfile("import time\ndef test_it(energy_meter):\n    with energy_meter.window(): time.sleep(2.3)")
    command = [sys.executable, "-m", "pytest", "--energybench", "--energybench-meter=estimate"]
    ours, theirs = pty.openpty()
    subprocess.run(command, stdout=theirs, check=True)
    assert b"measuring, 2 s" in os.read(ours, 2**16)
    os.close(ours), os.close(theirs)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's heap that shrinks")
def test_work_on_the_cpu_is_not_charged_for_faulting_its_memory_back_in(pytester):
    pytester.makepyfile("""
        import resource
        def test_temporaries(energybench):
            faults = []
            def call():
                temporaries = [b"x" * 2**20 for _ in range(8)]
                del temporaries
                faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
            energybench(call)
            assert (faults[-1] - faults[1]) / len(faults) < 100  # of 2,048 pages
    """)
    pytester.runpytest_subprocess("--energybench", "--energybench-max-time=0.2").assert_outcomes(passed=1)
